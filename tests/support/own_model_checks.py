"""Models and losses with the habits of a plain loop, on a device, against the CPU or against ordinary steps."""

from functools import partial

import numpy as np
import pytest
import torch
import toys
from device_job_checks import OPTIMIZERS, fit_on_host, optimizer_state
from torch import nn
from toys import BCE, Net, assert_close, assert_same_bits, mean_bce

import jagline as jl

WITHOUT = "training without CUDA graphs, since "
REPLAYED = "replayed as CUDA graphs"


class OwnMean(Net):
    def forward(self, batch):
        return mean_bce(super().forward(batch), batch)


class Counting(Net):
    calls = 0

    def forward(self, batch):
        self.calls += self.training
        return super().forward(batch) * (1 + 1 / (1 + self.calls))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor([0.5]))

    def forward(self, output, batch):
        return (output * self.temperature - batch["label"]).square()


def with_gradient_hook():
    model = Net()
    model.layers[0].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    return model


class Probabilities(Net):
    def forward(self, batch):
        return super().forward(batch).sigmoid()


# Each makes a model, a loss and options.
HABITS = {
    "scalar loss": lambda: (Net(), mean_bce, {"slices": 3}),
    "own mean loss": lambda: (OwnMean(), lambda output, batch: output, {"slices": 3}),
    "step counter": lambda: (Counting(), BCE, {"slices": 3}),
    "loss with parameters": lambda: (Net(), Tempered(), {"slices": 2}),
    "gradient hook": lambda: (with_gradient_hook(), BCE, {"slices": 3}),
    "all frozen at first": lambda: (Net(), BCE, {"hooks": [jl.Unfreeze({"table": 2, "layers": 3})]}),
    "BCELoss": lambda: (Probabilities(), nn.BCELoss(), {"slices": 2}),
}


def fixed_store(path):
    """Lists of one length. With batches of 32, each epoch ends in a short one."""
    ids = np.random.default_rng(0).integers(toys.IDS, size=(207, 3)).tolist()
    return jl.write(path, (row | {"ids": three} for row, three in zip(toys.rows(207), ids, strict=True)))


class OwnModelChecks:
    """The fixture `device` names the device."""

    @pytest.fixture
    def fit(self, tmp_path):
        train = toys.store(tmp_path / "train", 50)

        def fit(habit, out, device, **more):
            model, loss, options = HABITS[habit]()
            options = {"optimizer": OPTIMIZERS["momentum"], "batch_size": 20, "steps": 5} | options | more
            run = fit_on_host if device == "cpu" else partial(jl.fit, device=device)
            return run(model, loss, train, out=tmp_path / out, **options)

        return fit

    @pytest.mark.parametrize("habit", HABITS)
    def test_a_habit_trains_as_in_one_slice_on_the_cpu(self, fit, device, habit):
        ours, theirs = fit(habit, "device", device), fit(habit, "host", "cpu", slices=1)
        assert_close(ours.path, theirs.path, 2e-5)
        assert ours.history[-1]["loss"] == pytest.approx(theirs.history[-1]["loss"], 1e-4)

    @pytest.mark.parametrize("habit", ["step counter", "loss with parameters", "all frozen at first"])
    def test_a_resume_has_the_bits_of_an_unbroken_run(self, fit, device, habit):
        fit = partial(fit, habit, device=device, exact=True, slices=2, optimizer=OPTIMIZERS["adam"])
        fit("resumed", steps=3)
        assert_same_bits(fit("resumed").path, fit("unbroken").path)

    def test_bce_loss_trains_under_autocast(self, fit, device):
        ours, theirs = fit("BCELoss", "device", device, precision="bfloat16"), fit("BCELoss", "host", "cpu")
        assert_close(ours.path, theirs.path, 0.02)


GAIN = 1.0


class Scaled(Net):
    def __init__(self):
        super().__init__(noisy=True)
        self.pair, self.factors, self.named = (1.0, 2.0), [1.0], {"gain": 1.0}
        self.register_buffer("gain", torch.ones(1))
        self.extra = lambda: 1.0

    def forward(self, batch):
        factor = self.pair[0] * self.factors[0] * self.named["gain"] * self.extra() * GAIN
        return super().forward(batch) * factor * self.gain


def closure_changer(model):
    factor = 1.0
    model.extra = lambda: factor

    def change():
        nonlocal factor
        factor = 0.5

    return change


def change_global():
    global GAIN
    GAIN = 0.5


# From a model, a function that changes what its forward pass reads. And the name that jagline should give for that.
CHANGES = {
    "tuple": (lambda model: partial(setattr, model, "pair", (0.5, 2.0)), "model.pair"),
    "list": (lambda model: partial(setattr, model, "factors", [0.5]), "model.factors"),
    "list in place": (lambda model: partial(model.factors.__setitem__, 0, 0.5), "model.factors"),
    "dict": (lambda model: partial(setattr, model, "named", {"gain": 0.5}), "model.named"),
    "dict in place": (lambda model: partial(model.named.update, gain=0.5), "model.named['gain']"),
    "closure": (closure_changer, "factor"),
    "global": (lambda model: change_global, "GAIN"),
    "new buffer": (lambda model: lambda: setattr(model, "gain", model.gain * 0.5), "model.gain"),
}


def changed_after_step_four(changer, by="hooks"):
    """Makes the job for `replayed_and_ordinary`. The first replay is the third step."""

    def make():
        global GAIN
        GAIN, model = 1.0, Scaled()
        change = changer(model)

        def between_steps(event):
            if event.kind == "step" and event.step == 4:
                change()

        return model, BCE, {by: [between_steps]}

    return make


class Warming(Net):
    def forward(self, batch):
        return super().forward(batch) * (1 + jl.progress().step / 10)


def assert_same_training(first, second):
    assert_same_bits(*(max(run.path.glob("checkpoints/step-*")) for run in (first, second)))
    torch.testing.assert_close(optimizer_state(first), optimizer_state(second), rtol=0, atol=0)
    for key in ("loss", "skipped", "gradient_norm"):
        assert [line[key] for line in first.history] == [line[key] for line in second.history]


def replayed_and_ordinary(make, train, folder, device):
    """Runs the job that `make` returns with graphs and without. torch.compile is off, so that only graphs differ."""
    usual = {"optimizer": OPTIMIZERS["adam"], "batch_size": 32, "steps": 9, "clip": 0.3, "exact": True, "slices": 1}
    usual |= {"schedule": jl.Schedule("cosine"), "batching": jl.Batching(columns=["ids", "x", "label", "number"])}
    runs = []
    for name, compile in (("graphs", True), ("ordinary", False)):
        model, loss, options = make()
        with torch.compiler.set_stance("force_eager"):
            runs.append(
                jl.fit(model, loss, train, out=folder / name, device=device, compile=compile, **usual | options)
            )
    return runs


def log_of(run):
    return (run.path / "logs" / "worker-0.log").read_text()


class ReplayChecks:
    """The fixture `device` names the device."""

    @pytest.fixture
    def log_if_same(self, tmp_path, device):
        def run(make):
            runs = replayed_and_ordinary(make, fixed_store(tmp_path / "train"), tmp_path, device)
            assert_same_training(*runs)
            return log_of(runs[0])

        return run

    @pytest.mark.parametrize("habit", HABITS)
    def test_a_habit_has_the_bits_of_ordinary_steps(self, log_if_same, habit):
        log = log_if_same(HABITS[habit])
        assert (REPLAYED in log, WITHOUT in log) == (habit != "step counter", habit == "step counter"), log

    @pytest.mark.parametrize(("change", "by"), [*((name, "hooks") for name in CHANGES), ("list in place", "callbacks")])
    def test_a_python_value_that_changes_between_steps_ends_the_replays(self, log_if_same, change, by):
        changer, name = CHANGES[change]
        before, _, reason = log_if_same(changed_after_step_four(changer, by)).partition(WITHOUT)
        assert REPLAYED in before
        assert reason.splitlines()[0].endswith(f"{name} changes between steps")

    def test_a_tensor_on_the_device_may_change_in_place(self, log_if_same):
        log = log_if_same(changed_after_step_four(lambda model: lambda: model.gain.mul_(0.5)))
        assert (REPLAYED in log, WITHOUT in log) == (True, False), log

    @pytest.mark.parametrize(
        ("model", "reason"),
        [(Warming, "the model or the loss reads jl.progress()"), (Counting, "model.calls changes in a step")],
    )
    def test_a_model_that_knows_its_step_is_not_replayed(self, log_if_same, model, reason):
        log = log_if_same(lambda: (model(), BCE, {}))
        assert (REPLAYED in log, WITHOUT + reason in log) == (False, True), log
