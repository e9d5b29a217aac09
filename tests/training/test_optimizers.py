"""Optimisers, schedulers and hooks on gradients act as they do in a plain loop."""

import pytest
import torch
from ported import CLASSES, CROSS_ENTROPY, LABELS, batches, by_fit, by_hand, descent, distance, perceptron
from torch import nn
from torch.optim import lr_scheduler as schedulers

import jagline as jl

IDS = torch.randint(30, (60, 2), generator=torch.Generator().manual_seed(0))


def hooked():
    model = perceptron()
    model[0].weight.register_hook(lambda gradient: gradient * 0)
    model[2].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    model[2].bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.sign_() is None or None)
    return model


@pytest.mark.parametrize("cut", [{}, {"slices": 3}, {"workers": 2}, {"workers": 2, "exact": True}], ids=str)
def test_hooks_on_parameters_see_the_whole_batchs_gradient(tmp_path, cut):
    ours = by_fit(tmp_path, hooked(), **cut)
    assert distance(ours, by_hand(hooked())) < 1e-5
    assert torch.equal(ours[0].weight, perceptron()[0].weight)


def test_a_hook_on_a_table_is_called_or_refused(tmp_path):
    def model(**options):
        torch.manual_seed(0)
        table = jl.Embedding(30, 2, **options)
        table.weight.register_hook(lambda gradient: gradient * (torch.arange(30) > 9)[:, None])
        return nn.Sequential(table, nn.Flatten(), nn.Linear(4, CLASSES))

    assert (
        distance(by_fit(tmp_path / "run", model(), data=batches(IDS), slices=2), by_hand(model(), data=batches(IDS)))
        < 1e-6
    )
    with pytest.raises(jl.JaglineError, match="a hook on its weight would not be called"):
        by_fit(tmp_path / "split", model(split=True), data=batches(IDS))


class RowWise(torch.optim.Optimizer):
    """A sparse gradient's rows are normalised, and a dense gradient is not."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for weight in self.param_groups[0]["params"]:
            gradient = weight.grad.to_dense()
            weight -= 0.1 / self.steps * (nn.functional.normalize(gradient) if weight.grad.is_sparse else gradient)


class Looked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(30, CLASSES))

    def forward(self, ids):
        return nn.functional.embedding(ids, self.weight, sparse=True).sum(1)


@pytest.mark.parametrize("cut", [{}, {"workers": 2}], ids=str)
@pytest.mark.parametrize("make", [lambda: nn.EmbeddingBag(30, CLASSES, sparse=True), Looked])
def test_an_own_optimiser_gets_sparse_gradients_and_keeps_its_attributes(tmp_path, make, cut):
    def model():
        torch.manual_seed(0)
        return make()

    how = {"data": batches(IDS), "optimizer": RowWise}
    by_fit(tmp_path, model(), **how, **cut)
    assert distance(by_fit(tmp_path, model(), epochs=2, **how, **cut), by_hand(model(), epochs=2, **how)) < 1e-5


def test_an_optimisers_state_comes_back_from_workers_and_from_a_finished_run(tmp_path):
    plain = perceptron()
    by_hand(plain, optimizer=torch.optim.Adam(plain.parameters(), 0.02), epochs=2)
    for second in ("a", "b"):  # the first stage is finished already when "b" is trained
        ours = perceptron()
        adam = torch.optim.Adam(ours.parameters(), 0.02)
        by_fit(tmp_path / "first", ours, optimizer=adam, workers=2)
        assert distance(by_fit(tmp_path / second, ours, optimizer=adam), plain) < 1e-5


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


class Averaging(torch.optim.SGD):
    """As a schedule-free optimiser does, it has other weights for use than for training."""

    @torch.no_grad()
    def shift(self, by):
        for weight in self.param_groups[0]["params"]:
            weight += by

    def eval(self):
        self.shift(0.5)

    def train(self):
        self.shift(-0.5)


def test_an_optimiser_with_modes_is_validated_and_kept_in_evaluation_mode(tmp_path):
    ours, plain = (
        by_fit(tmp_path, perceptron(), optimizer=lambda each: Averaging(each, 0.05), valid=batches()),
        perceptron(),
    )
    optimizer = Averaging(plain.parameters(), 0.05)
    by_hand(plain, optimizer=optimizer)
    optimizer.eval()
    assert distance(ours, plain) < 1e-5
    expected = CROSS_ENTROPY(plain(batches().dataset.tensors[0]), LABELS).item()
    assert jl.Run(tmp_path).metrics["loss"] == pytest.approx(expected, rel=1e-5)
