"""`jl.verify` finds the first difference between runs, and names its cause."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys
from toys import BCE, Net, adam, assert_same_bits, sgd

import jagline as jl
from jagline.tools._verify import _TrialRuns


class Unseeded(Net):
    def forward(self, batch):
        return super().forward(batch) + np.random.default_rng().normal()


class HiddenGenerator(Net):
    """Its state is inside a library's object, where `fit` does not look."""

    def __init__(self):
        super().__init__()
        self.bits = np.random.PCG64(0)

    def forward(self, batch):
        return super().forward(batch) + np.random.Generator(self.bits).normal()


class UnsavedRate(torch.optim.SGD):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.steps = array("i", [0])

    def step(self):
        self.steps[0] += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps[0]
        super().step()


@pytest.mark.parametrize(
    ("make", "optimizer", "check", "step", "cause"),
    [
        (Unseeded, adam, "one worker again", 0, "generator that has no seed"),
        (HiddenGenerator, toys.sgd, "2 workers", 0, "carried from one slice to the next"),
        (Net, UnsavedRate, "killed and resumed", 3, "where fit cannot see it"),
    ],
)
def test_verify_names_the_first_difference_and_its_cause(make, optimizer, check, step, cause):
    model = make()
    verdict = jl.verify(model, BCE, list(toys.rows(90)), optimizer=optimizer, batch_size=16)
    assert not verdict
    assert [name for name, same in verdict.checks.items() if not same] == [check]
    assert (verdict.step, verdict.parameter) == (step, "table.weight")
    assert cause in str(verdict)
    assert_same_bits(model, make())


HOW = {"optimizer": sgd, "batch_size": 20}


def halve_the_rate(event):
    if event.kind == "step":
        event.optimizer.param_groups[0]["lr"] /= 2


def test_verify_runs_callbacks(train):
    verdict = jl.verify(Net(), BCE, train, callbacks=[halve_the_rate], **HOW)
    assert not verdict and verdict.checks == {"one worker again": True, "2 workers": False}
    assert "callbacks run on worker 0 alone" in verdict.cause


def test_a_loss_that_differs_on_slices_without_any_noise_is_a_failure(train, monkeypatch):
    first_steps = _TrialRuns.first_steps

    def with_another_loss(trials, slices, steps):  # as if fit had not noticed that a loss compares rows
        return SimpleNamespace(history=[{"loss": slices}]), first_steps(trials, slices, steps)[1]

    monkeypatch.setattr(_TrialRuns, "first_steps", with_another_loss)
    verdict = jl.verify(Net(), BCE, train, steps=2, **HOW)
    assert not verdict and not verdict.checks["one slice"] and "jl.WholeBatch" in verdict.cause
    verdict = jl.verify(torch.nn.Sequential(Net(), torch.nn.Dropout()), BCE, train, steps=2, **HOW)
    assert verdict and "Dropout" in verdict.slices


def among_rows(output, batch):
    return -output.log_softmax(0)


@pytest.mark.parametrize(
    ("model", "loss", "cause"),
    [
        (Net(), jl.WholeBatch(among_rows), None),
        (Net(noisy=True), BCE, "BatchNorm (layers.1)"),
        (Net(), among_rows, None),
    ],
    ids=["whole", "batchnorm", "among rows"],
)
def test_verify_says_why_the_objective_depends_on_the_slices(train, model, loss, cause):
    verdict = jl.verify(model, loss, train, steps=2, hooks=[jl.WeightAverage()], **HOW)
    assert verdict and (verdict.slices is None if cause is None else cause in verdict.slices)
    assert ("note:" in str(verdict)) == bool(cause) and verdict.checks["a plain loop"]
