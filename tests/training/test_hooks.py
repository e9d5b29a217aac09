"""Hooks, `WeightAverage` and `Unfreeze`, against the plain loop."""

import copy
import json

import pytest
import torch
import toys
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from toys import BCE, Crash, Net, adam, assert_close, assert_same_bits, crash_after, plain_steps, sgd

import jagline as jl


@pytest.mark.parametrize("decay", [0.8, None])
@pytest.mark.parametrize("validated", [False, True])
def test_the_average_is_validated_and_kept_and_the_weights_train_on(fit, train, valid, decay, validated):
    ours, plain = Net(), Net()
    how = {"valid": valid, "validation": jl.Validation(every_steps=4)} if validated else {"checkpoint_every": 4}
    run = fit(ours, hooks=[jl.WeightAverage(decay, start=2)], **how)
    average, by_step = AveragedModel(plain, multi_avg_fn=decay and get_ema_multi_avg_fn(decay)), {}
    for step in plain_steps(plain, train, sgd(plain.parameters())):
        if step > 2:
            average.update_parameters(plain)
        by_step[step] = copy.deepcopy(average.module)
    kept = by_step[json.loads((run.path / "summary.json").read_text())["kept_step"]]
    assert_close(ours, kept, 1e-5)
    assert run.metrics == (pytest.approx(jl.evaluate(kept, valid, loss=BCE)) if validated else {})
    run.load_weights(ours, checkpoint="last")
    assert_close(ours, plain, 1e-5)


def test_an_infinite_mask_survives_averaging(fit):
    model, mask = Net(), torch.tensor([0, -torch.inf])
    model.register_buffer("mask", mask.clone())
    fit(model, hooks=[jl.WeightAverage(0.9)], steps=3)
    assert torch.equal(model.mask, mask)


def test_unfreezing_equals_the_plain_loop_and_the_callers_model_is_not_left_frozen(fit, train):
    ours, plain = Net(), Net()
    fit(ours, hooks=[jl.Unfreeze({"table": 5, "layers": 9, "layers.2": 0, "layers.0.bias": 99})])
    plain.requires_grad_(False).layers[2].requires_grad_(True)
    for step in plain_steps(plain, train, sgd(plain.parameters())):
        plain.table.requires_grad_(step >= 5)
        plain.layers[0].weight.requires_grad_(step >= 9)
    assert_close(ours, plain, 1e-5)
    assert all(parameter.requires_grad for parameter in ours.parameters())


def test_a_hook_may_add_a_group_and_change_a_rate_under_a_schedule(fit, train):
    def hook(event):
        if event.kind == "step" and event.step == 4:
            event.optimizer.add_param_group({"params": event.model.table.requires_grad_().parameters(), "lr": 1.0})
            event.optimizer.param_groups[0]["lr"] /= 3

    ours, plain = Net(), Net()
    how = {"optimizer": sgd(ours.layers.parameters()), "schedule": lambda *_: 0.5, "checkpoint_every": 6, "hooks": hook}
    with pytest.raises(Crash):
        fit(ours, callbacks=[crash_after(8)], **how)
    fit(ours, **how)
    optimizer = torch.optim.SGD(plain.layers.parameters(), lr=0.15)
    for step in plain_steps(plain, train, optimizer):
        if step == 4:
            optimizer.add_param_group({"params": plain.table.parameters(), "lr": 0.5})
            optimizer.param_groups[0]["lr"] /= 3
    assert_close(ours, plain, 1e-5)
    with pytest.raises(jl.JaglineError, match=r"unfroze table\.weight, which the optimiser does not have"):
        fit(ours, "other", **how | {"hooks": jl.Unfreeze({"table": 2})})


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer: optimizer.param_groups[0].update(weight_decay=0.1),
        lambda optimizer: (optimizer.load_state_dict(optimizer.state_dict()), optimizer.param_groups[0].update(lr=0.1)),
    ],
    ids=["decay", "reloaded"],
)
def test_a_hooks_change_of_the_optimiser_reaches_the_tables(fit, train, change):
    ours, plain = Net(), Net()
    fit(ours, hooks=[lambda event: event.step == 4 and change(event.optimizer)])
    for step in plain_steps(plain, train, optimizer := sgd(plain.parameters())):
        if step == 4:
            change(optimizer)
    assert_close(ours, plain, 1e-5)


def test_a_hooks_random_numbers_are_the_same_on_every_worker_and_after_a_resume(fit):
    def noise(event):
        if event.kind in ("step", "validation"):
            event.model.layers[0].bias.data.add_(torch.randn(8), alpha=0.01)

    how = {"hooks": [noise], "exact": True, "steps": 4, "checkpoint_every": 2}
    with pytest.raises(Crash):
        fit(Net(), "two", callbacks=[crash_after(3)], **how)
    assert_same_bits(fit(Net(), "one", **how).path, fit(Net(), "two", workers=2, **how).path)


def test_a_hooks_state_that_cannot_be_saved_is_refused_at_the_first_step(fit):
    class Remembering(list):
        def __call__(self, event):
            self.append(event.step)

        def state_dict(self):
            return {"steps": set(self)}

        def load_state_dict(self, state):
            self[:] = state["steps"]

    with pytest.raises(jl.JaglineError, match="a set cannot be saved") as error:
        fit(Net(), hooks=[hook := Remembering()])
    assert hook == [0, 1] and "Remembering" in str(error.value)


def test_a_callbacks_backward_pass_does_not_train_the_tables(fit, train):
    def saliency(event):
        event.model(jl.take(train, range(9))).sum().backward()

    assert_same_bits(fit(Net(), "probed", callbacks=[saliency]).path, fit(Net()).path)


def test_a_hook_hears_of_each_event_and_may_stop_the_run(fit, valid):
    heard = []

    def hook(event):
        heard.append((event.kind, event.step, sorted(event.scores)))
        if event.step == 2:
            event.stop()

    assert fit(Net(), hooks=[hook], valid=valid).step == 2
    loss = ["loss"]
    assert heard == [("start", 0, []), ("step", 1, loss), ("step", 2, loss), ("validation", 2, loss), ("end", 2, [])]


def test_a_plateau_an_average_and_unfreezing_survive_a_kill_on_other_workers(fit, valid, tmp_path):
    def job(name, **more):
        plateau = jl.Scheduler(lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, patience=1, threshold=0.1))
        hooks = [jl.WeightAverage(0.7), jl.Unfreeze({"table": 4, "layers.0": 13})]
        how = {"valid": valid, "validation": jl.Validation(every_steps=2), "checkpoint_every": 4, "exact": True}
        return fit(Net(noisy=True), name, optimizer=adam, schedule=plateau, hooks=hooks, **how, **more)

    unbroken = job("unbroken")
    with pytest.raises(jl.WorkerError, match="SIGKILL"):
        job("killed", workers=2, callbacks=[lambda event: event.step == 11 and toys.kill_once(tmp_path / "once")])
    resumed = job("killed", workers=3)
    rates = [[line["lr"] for line in run.history] for run in (unbroken, resumed)]
    assert rates[0] == rates[1] and rates[0][0] > rates[0][3] > rates[0][-1]
    assert_same_bits(unbroken.path, resumed.path)
    assert_same_bits(*(max(run.path.glob("checkpoints/step-*")) for run in (unbroken, resumed)))
