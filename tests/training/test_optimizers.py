"""Optimisers, lists of them, and hooks on gradients act as they do in a plain loop."""

import pytest
import torch
import toys
from ported import CLASSES, CROSS_ENTROPY, LABELS, batches, by_fit, by_hand, distance, perceptron
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import register_optimizer_step_post_hook
from toys import Crash, Net, adam, assert_close, assert_same_bits, crash_after, plain_steps, sgd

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


@pytest.mark.parametrize("kind", ["own", "global", "profiler"])
def test_an_optimisers_hooks_and_the_profiler_see_each_step(tmp_path, kind):
    model, calls = toys.Net(), []
    optimizer = toys.sgd(model.parameters())

    def fit():
        store = toys.store(tmp_path / "store", 12)
        jl.fit(model, toys.BCE, store, out=tmp_path / "run", optimizer=optimizer, batch_size=4)

    if kind == "profiler":
        with torch.profiler.profile(acc_events=True) as profiler:
            fit()
        calls = [event for event in profiler.events() if event.name == "Optimizer.step#SGD.step"]
    else:
        register = optimizer.register_step_pre_hook if kind == "own" else register_optimizer_step_post_hook
        with register(lambda *_: calls.append(1)):
            fit()
    assert len(calls) == 3


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad])
@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.filterwarnings("error:Detected call of")
def test_a_direct_step_has_the_bits_of_torchs_own_step(tmp_path, kind, decay, monkeypatch):
    store, weights, calls, own = toys.store(tmp_path / "store", 60), [], [], kind._init_group
    monkeypatch.setattr(kind, "_init_group", lambda *given: calls.append(1) or own(*given))
    for is_hooked in (False, True):
        first, *others = (model := toys.Net()).parameters()
        how = {"lr": 0.02, "weight_decay": decay, "fused": kind is torch.optim.Adagrad}
        optimizer = kind([{"params": others}, {"params": [first], "betas": (0.4, 0.9), "eps": 0.01}], **how)
        if is_hooked:
            optimizer.register_step_post_hook(lambda *_: None)
        schedule = jl.Scheduler(lambda optimizer: schedulers.ExponentialLR(optimizer, 0.9), every="step")
        jl.fit(
            model, toys.BCE, store, out=tmp_path / str(is_hooked), optimizer=optimizer, batch_size=4, schedule=schedule
        )
        assert (len(calls) > 2) == is_hooked
        weights.append((model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
