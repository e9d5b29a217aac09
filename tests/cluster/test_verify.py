from array import array

import numpy as np
import pytest
import torch
import toys
from toys import BCE, Net, adam, assert_same_bits

import jagline as jl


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
