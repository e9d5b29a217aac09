"""Schedulers, several optimisers, hooks and logged values, each against the plain loop."""

import copy
import json

import pytest
import torch
import toys
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from toys import BCE, Crash, Net, adam, assert_close, assert_same_bits, crash_after, mean_bce, sgd

import jagline as jl

STEPS = 18  # three epochs of six


@pytest.fixture
def fit(tmp_path, train):
    def run(model, name="run", loss=BCE, **options):
        options = {"optimizer": sgd, "batch_size": 20, "steps": STEPS} | options
        return jl.fit(model, loss, train, out=tmp_path / name, **options)

    return run


def plain_steps(model, train, *optimizers):
    """Yields the number of steps done."""
    for step, batch in enumerate(map(jl.Loader(train, 20, shuffle=True).batch_at, range(STEPS)), 1):
        model.zero_grad()
        mean_bce(model(batch), batch).backward()
        for optimizer in optimizers:
            optimizer.step()
        yield step


def warm_then_cosine(optimizer):
    parts = [schedulers.LinearLR(optimizer, total_iters=4), schedulers.CosineAnnealingLR(optimizer, 14)]
    return schedulers.SequentialLR(optimizer, parts, [4])


def warm_then_steps(optimizer, milestones=(2, 8)):
    parts = [schedulers.LinearLR(optimizer, total_iters=4), schedulers.MultiStepLR(optimizer, milestones)]
    return schedulers.SequentialLR(optimizer, parts, [4])


class Delayed(schedulers.LRScheduler):
    """It holds another scheduler, as the common warm-up wrappers do."""

    def __init__(self, optimizer):
        self.inner = schedulers.StepLR(optimizer, 5, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 1:
            self.inner.step()
        return self.inner.get_last_lr()


class Harmonic(schedulers.LRScheduler):
    """It holds a function, which cannot be saved."""

    def __init__(self, optimizer):
        self.factor = lambda step: 1 / (1 + step)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.factor(self.last_epoch) for rate in self.base_lrs]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("make", "every"),
    [
        (lambda optimizer: schedulers.OneCycleLR(optimizer, 0.5, total_steps=STEPS), None),
        (lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)), None),
        (lambda optimizer: schedulers.MultiStepLR(optimizer, [3, 11]), "step"),
        (lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 3, 2), "step"),
        (lambda optimizer: schedulers.CyclicLR(optimizer, 0.1, 0.4, 3, mode="triangular2"), None),
        (warm_then_cosine, None),
        (warm_then_steps, "step"),
        (Delayed, "step"),
        (lambda optimizer: schedulers.ChainedScheduler([Harmonic(optimizer)]), "step"),
        (lambda optimizer: schedulers.ExponentialLR(optimizer, 0.5), "epoch"),
        (lambda optimizer: schedulers.StepLR(optimizer, 1), "validation"),
    ],
)
def test_a_scheduler_steps_as_in_a_plain_loop_through_a_resume(fit, train, valid, make, every):
    how = {"schedule": jl.Scheduler(make, every=every), "checkpoint_every": 1, "valid": valid}
    ours, plain = Net(), Net()
    how["optimizer"] = sgd(ours.parameters())
    for step in (3, 7, 13):
        with pytest.raises(Crash):
            fit(ours, callbacks=[crash_after(step)], **how)
    fit(ours, **how).load_weights(ours, checkpoint="last")
    scheduler = make(optimizer := sgd(plain.parameters()))
    for step in plain_steps(plain, train, optimizer):
        if every in (None, "step") or step % 6 == 0:
            scheduler.step()
    assert_close(ours, plain, 1e-5)


def test_other_settings_inside_a_sequence_of_schedulers_are_refused(fit):
    fit(Net(), schedule=jl.Scheduler(warm_then_steps, every="step"), steps=2)
    with pytest.raises(jl.JaglineError, match=r"schedule.*milestones"):
        fit(Net(), schedule=jl.Scheduler(lambda optimizer: warm_then_steps(optimizer, [3, 8]), every="step"))


def test_a_plateau_follows_the_loss_unless_its_mode_suits_the_deciding_score(fit, train, valid):
    def plateau(optimizer, mode="min"):
        return schedulers.ReduceLROnPlateau(optimizer, mode, factor=0.5, patience=0, threshold=0.03)

    how = {"valid": valid, "metrics": "auc", "validation": jl.Validation(every_steps=2)}
    for mode, name in (("min", "valid_loss"), ("max", "valid_auc")):
        schedule = jl.Scheduler(lambda optimizer, mode=mode: plateau(optimizer, mode))
        history = fit(Net(), mode, schedule=schedule, **how).history
        scheduler = plateau(optimizer := sgd(Net().parameters()), mode)
        for line in history:
            assert line["lr"] == optimizer.param_groups[0]["lr"]
            scheduler.step(line[name])
        assert history[-1]["lr"] < 0.1
    with pytest.raises(jl.JaglineError, match="pass valid="):
        fit(Net(), schedule=jl.Scheduler(plateau))
    with pytest.raises(jl.JaglineError, match="monitor="):
        fit(Net(), schedule=schedule, valid=valid)
    with pytest.raises(jl.JaglineError, match=r'schedule.mode: was "min", now "max"'):
        fit(Net(), "min", schedule=schedule, **how)
    with pytest.raises(jl.JaglineError, match=r"jl.Scheduler\(lambda optimizer: ReduceLROnPlateau"):
        fit(Net(), schedule=scheduler)


def muon_and_others(model):
    matrices = [model.layers[0].weight, model.layers[2].weight]
    biases = [model.layers[0].bias, model.layers[2].bias]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(biases), torch.optim.Adagrad([model.table.weight])]


def test_a_list_of_optimisers_equals_stepping_each_through_a_resume(fit, train):
    ours, plain = Net(), Net()
    how = {
        "checkpoint_every": 5,
        "schedule": jl.Scheduler(lambda optimizer: schedulers.StepLR(optimizer, 4, 0.5), every="step"),
    }
    with pytest.raises(Crash):
        fit(ours, optimizer=muon_and_others(ours), callbacks=[crash_after(12)], **how)
    fit(ours, optimizer=muon_and_others(ours), **how)
    optimizers = muon_and_others(plain)
    each = [schedulers.StepLR(optimizer, 4, 0.5) for optimizer in optimizers]
    for _ in plain_steps(plain, train, *optimizers):
        for scheduler in each:
            scheduler.step()
    assert_close(ours, plain, 1e-3)  # Muon computes in bfloat16
    with pytest.raises(jl.JaglineError, match="two of the optimisers"):
        fit(ours, "twice", optimizer=lambda parameters: [sgd(parameters), adam(parameters)])


def test_a_list_of_optimisers_is_exact_with_a_split_table_on_two_workers(fit, tmp_path):
    for workers in (1, 2):
        model = Net(split=workers > 1)
        fit(model, str(workers), optimizer=muon_and_others(model), workers=workers, exact=True)
    assert_same_bits(tmp_path / "1", tmp_path / "2")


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


@pytest.mark.parametrize("how", [{}, {"slices": 3}, {"workers": 2}], ids=str)
def test_logged_values_are_means_that_never_reach_the_loss(fit, train, valid, tmp_path, how):
    def loss(output, batch):
        jl.log("label", batch["label"])
        jl.log("ids", jl.Loss(batch["ids"].values.sum(), len(batch["ids"].values)))
        jl.log("scalar", batch["label"].mean().item())
        jl.log("loss", output.sum() * torch.nan)
        return nn.functional.binary_cross_entropy_with_logits(output, batch["label"].float(), reduction="none")

    line = fit(Net(), loss=loss, valid=valid, **how).history[0]
    for prefix, store in (("", train), ("valid_", valid)):
        rows = jl.take(store, range(len(store)))
        assert [line[f"{prefix}label"], line[f"{prefix}scalar"]] == pytest.approx([rows["label"].mean().item()] * 2)
        assert line[f"{prefix}ids"] == pytest.approx(rows["ids"].values.double().mean().item())
        assert line[f"{prefix}logged_loss"] is None
    assert_close(tmp_path / "run", fit(Net(), "quiet", valid=valid).path, 1e-5)


def test_a_logged_value_is_as_it_was_when_it_was_logged(fit):
    def loss(output, batch):
        losses = output * 0 + 1
        jl.log("tensor", losses)
        jl.log("sum", jl.Loss(total := losses.sum(), len(losses)))
        losses += 1
        total += 1
        return losses

    (line,) = fit(Net(), loss=loss, steps=1).history
    assert (line["tensor"], line["sum"], line["loss"]) == (1, 1, 2)


def test_evaluation_without_a_loss_gives_the_logged_values(train):
    def forward(model, batch):
        jl.log("label", batch["label"])
        return model(batch)

    scores = jl.evaluate(toys.Net(), train, forward=forward, metrics=["auc"])
    assert scores["label"] == pytest.approx(sum(row["label"] for row in toys.rows(len(train))) / len(train))
