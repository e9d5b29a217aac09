"""Learning-rate schedules and torch schedulers, against the plain loop."""

import pytest
from ported import by_fit, descent, distance, perceptron
from torch.optim import lr_scheduler as schedulers
from toys import BCE, STEPS, Crash, Net, assert_close, crash_after, plain_steps, sgd

import jagline as jl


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
    how = {"schedule": jl.Scheduler(make, every=every), "checkpoint_every": 2, "valid": valid}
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


@pytest.mark.parametrize("schedule", [jl.Schedule("linear"), None])
def test_a_scheduler_that_is_left_over_is_refused(tmp_path, schedule):
    optimizer = descent((model := perceptron()).parameters())
    schedulers.LambdaLR(optimizer, lambda step: min(step / 3, 1))
    with pytest.raises(jl.JaglineError, match="changed the optimiser's rate from 0.05 to 0"):
        by_fit(tmp_path, model, optimizer=optimizer, schedule=schedule)


@pytest.mark.parametrize(
    ("make", "every"),
    [
        (lambda optimizer: schedulers.StepLR(optimizer, 1, 0.2), "epoch"),
        (lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 3), "epoch"),
        (lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 15), "step"),
        (lambda optimizer: schedulers.LambdaLR(optimizer, lambda epoch: 0.5**epoch), "epoch"),
        (lambda optimizer: schedulers.LambdaLR(optimizer, lambda current_step: 0.9**current_step), "step"),
        (lambda optimizer: schedulers.MultiStepLR(optimizer, [2]), None),
        (lambda optimizer: schedulers.LambdaLR(optimizer, lambda n: 0.9**n), None),
    ],
)
def test_a_schedulers_interval_is_taken_from_it_or_asked_for(tmp_path, make, every):
    if every is None:
        with pytest.raises(jl.JaglineError, match='every="step"'):
            by_fit(tmp_path, perceptron(), schedule=jl.Scheduler(make), epochs=3)
        return
    ours = by_fit(tmp_path / "open", perceptron(), schedule=jl.Scheduler(make), epochs=3)
    assert (
        distance(ours, by_fit(tmp_path / "said", perceptron(), schedule=jl.Scheduler(make, every=every), epochs=3)) == 0
    )


@pytest.mark.parametrize(
    ("schedule", "fault"),
    [
        (
            jl.Scheduler(lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: max(0, 1 - step / 5))),
            "stay at 0",
        ),
        (lambda step, total: max(0, 1 - step / 5), "stay at 0"),
        (jl.Scheduler(lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 5), every="step"), "climb again"),
        (jl.Scheduler(lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, total_steps=5)), "no rate for step 6"),
    ],
)
def test_a_run_whose_schedule_has_ended_is_not_lengthened(tmp_path, schedule, fault):
    short = by_fit(tmp_path / "run", perceptron(), schedule=schedule)
    with pytest.raises(jl.JaglineError, match=f"cannot be lengthened.*{fault}.*jl.Continue"):
        by_fit(tmp_path / "run", perceptron(), schedule=schedule, epochs=3)
    more = by_fit(tmp_path / "more", perceptron(), schedule=schedule, init=jl.Continue(tmp_path / "run"))
    assert jl.Run(tmp_path / "run").finished and distance(more, short) > 1e-3


def test_a_warm_up_that_is_a_share_stretches_with_the_run(tmp_path, train):
    options = {
        "out": tmp_path,
        "optimizer": sgd,
        "batch_size": 20,
        "schedule": jl.Schedule(warmup=0.5),
        "logging": jl.Logging(every=1),
    }
    jl.fit(Net(), BCE, train, steps=2, **options)
    assert [line["lr"] for line in jl.fit(Net(), BCE, train, steps=8, **options).history] == pytest.approx(
        [0.3, 0.3, 0.225] + [0.3] * 5
    )
