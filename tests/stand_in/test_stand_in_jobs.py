"""Jobs with models of one's own on the stand-in device, and mistakes that it must catch."""

import inspect

import pytest
import torch
import toys
from device_job_checks import LOSSES, OPTIMIZERS, DeviceJobChecks, Mixed
from own_model_checks import HABITS, OwnModelChecks
from stand_in_device import NAME
from toys import BCE, Net

import jagline as jl

STEPS = 3


class TestOwnModels(OwnModelChecks):
    pass


class TestJobs(DeviceJobChecks):
    test_the_float16_loss_scale_backs_off_as_on_the_cpu = None  # this device's autocast casts nothing


@pytest.fixture
def fit(tmp_path):
    def run(model, loss, **options):
        usual = {"optimizer": OPTIMIZERS["adam"], "batch_size": 20, "steps": STEPS, "clip": 0.3, "device": NAME}
        return jl.fit(model, loss, toys.store(tmp_path / "train", 60), out=tmp_path / "run", **usual | options)

    return run


@pytest.mark.parametrize("habit", [name for name in HABITS if name != "all frozen at first"])  # which has a hook
def test_a_habit_causes_no_wait(fit, counts, habit):
    model, loss, options = HABITS[habit]()
    assert (fit(model, loss, **options).step, counts.waits) == (STEPS, {})


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_over_uneven_slices_causes_no_wait(fit, counts, loss):
    assert (fit(Mixed(), LOSSES[loss], slices=3, schedule=jl.Schedule("linear")).step, counts.waits) == (STEPS, {})


@pytest.mark.parametrize(("events", "waits"), [(["checkpoint"], 0), (["checkpoint", "step"], STEPS)])
def test_a_callback_causes_a_wait_only_if_it_wants_each_step(fit, counts, events, waits):
    def callback(event):
        seen.append(event.kind)

    seen, callback.events = [], events
    fit(Net(), BCE, callbacks=[callback])
    assert (set(seen), counts.waits.total()) == (set(events), waits)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda output, batch: output * torch.ones(len(output)), RuntimeError, "on the same device"),
        (lambda output, batch: torch.ones(()).mul_(output.sum()), RuntimeError, "on the same device"),
        (lambda output, batch: output * batch["label"].numpy().mean(), TypeError, "tensor to numpy"),
    ],
)
def test_what_a_gpu_refuses_is_refused(fit, loss, error, message):
    with pytest.raises(error, match=message):
        fit(Net(), loss)


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, batch: output * output[0].item(),
        lambda output, batch: output * output.tolist()[0],
        lambda output, batch: output * batch["label"][batch["label"] > 0].sum(),
        lambda output, batch: output * torch.ones(len(output)).to(output.device),
    ],
)
def test_a_wait_in_a_step_is_listed_by_its_line(fit, counts, loss):
    fit(Net(), loss)
    assert counts.waits == {f"test_stand_in_jobs.py:{inspect.getsourcelines(loss)[1]}": STEPS}
