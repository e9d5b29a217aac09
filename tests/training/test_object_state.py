"""State outside the weights reaches the workers, survives a resume and comes back, or is refused by name."""

import itertools
import json
import random
from collections import defaultdict

import numpy as np
import ported
import pytest
import torch
from ported import INPUTS, LABELS, Sharpened, batches, by_fit, by_hand, descent, distance, perceptron
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, get_worker_info
from toys import Crash, crash_after

import jagline as jl


def interrupted(out, build, step=7, **options):
    """`build()` gives new objects for `by_fit`, as a new process has them."""
    options = {"epochs": 2, "checkpoint_every": 3} | options
    with pytest.raises((Crash, jl.WorkerError), match="Crash|^$"):
        by_fit(out, **build(), callbacks=[crash_after(step)], **options)
    return by_fit(out, **build(), **options)


def test_what_the_script_sets_in_a_module_or_a_class_reaches_the_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(ported, "SHARPNESS", 4.0)
    monkeypatch.setattr(Sharpened, "floor", 0.3)
    ours = by_fit(tmp_path, perceptron(Sharpened()), workers=2)
    assert distance(ours, by_hand(perceptron(Sharpened()))) < 1e-5
    torch.testing.assert_close(jl.predict(ours, batches(), workers=2), ours(INPUTS).detach())


class ReadsALibrary(nn.Module):
    def forward(self, x):
        return x * getattr(json, "scale", 1)


def test_what_does_not_reach_the_workers_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(json, "scale", 3, raising=False)
    with pytest.raises(jl.JaglineError, match="did not reach their processes"):
        by_fit(tmp_path, perceptron(ReadsALibrary()), workers=2)


class Forgetful(nn.Module):
    scale = 1.0

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "scale"}

    def forward(self, x):
        return x * self.scale


def test_verify_compares_with_the_users_own_objects_and_leaves_them_alone():
    model, untouched = perceptron(Forgetful()), perceptron()
    model[1].scale = 3.0
    verdict = jl.verify(
        model, ported.CROSS_ENTROPY, batches(), optimizer=(adam := torch.optim.Adam(model.parameters()))
    )
    assert not verdict and verdict.checks["2 workers"] and not verdict.checks["a plain loop"]
    assert distance(model, untouched) == 0 and not adam.state


class Stateful(nn.Module):
    """Each kind of state is a habit of its own."""

    calls = 0

    def __init__(self, habit):
        super().__init__()
        self.habit, self.rows, self.level, self.sizes = habit, 0, 0.0, {"last": 0}
        self.register_buffer("mean", torch.zeros(8), persistent=False)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        if not self.training:
            return x
        match self.habit:
            case "steps":
                self.calls += 1
                self.level += 0.3 * (self.calls % 4 == 0)
                return x * min(1, self.calls / 8) + self.level
            case "rows":
                self.rows += len(x)
                return x
            case "buffer of rows":
                self.seen += len(x)
                return x
            case "mean":
                shifted = x - self.mean.clone()
                self.mean.mul_(0.8).add_(0.2 * x.detach().mean(0))
                return shifted
            case "dict":
                self.sizes["last"] += 1
                return x / self.sizes["last"]
            case "scratch":
                self.last, self.noise = x, torch.distributions.Normal(x, 1.0)
                return self.noise.mean
        return x


@pytest.mark.parametrize("cut", [{}, {"slices": 3}], ids=str)
@pytest.mark.parametrize("habit", ["steps", "rows", "buffer of rows", "mean", "dict", "scratch"])
def test_state_that_a_forward_pass_changes_is_the_plain_loops(tmp_path, habit, cut):
    ours = interrupted(tmp_path, lambda: {"model": perceptron(Stateful(habit))}, **cut)
    plain = by_hand(perceptron(Stateful(habit)), epochs=2)
    assert distance(ours, plain) < 1e-5
    for name in ("calls", "rows", "level", "sizes", "mean", "seen"):
        torch.testing.assert_close(getattr(ours[1], name), getattr(plain[1], name))


def note_the_step(event):
    event.model.noted = [*getattr(event.model, "noted", []), event.kind][-2:]


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x / (1 + self.calls / 10)


def test_state_comes_back_from_workers_as_one_process_leaves_it(tmp_path):
    how = {"valid": batches(), "epochs": 2, "hooks": [note_the_step]}
    one = by_fit(tmp_path / "one", perceptron(Counting()), **how)
    two = interrupted(tmp_path / "two", lambda: {"model": perceptron(Counting())}, workers=2, **how)
    assert one[1].calls == two[1].calls == 20 and two.noted == ["step", "validation"]
    jl.Run(tmp_path / "one").load_weights(one, checkpoint="last")
    jl.Run(tmp_path / "two").load_weights(two, checkpoint="last")
    assert distance(one, two) < 1e-5


class Carrying(nn.Module):
    """It carries a state from batch to batch, as truncated backpropagation does."""

    hidden = None

    def forward(self, x):
        if self.hidden is not None and len(self.hidden) == len(x):
            x = x + self.hidden.detach() / 2
        self.hidden = x
        return x


def test_a_carried_hidden_state_is_resumed_and_is_refused_on_slices(tmp_path):
    ours = interrupted(tmp_path / "run", lambda: {"model": perceptron(Carrying())})
    assert distance(ours, by_hand(perceptron(Carrying()), epochs=2)) < 1e-6
    with pytest.raises(jl.JaglineError, match=r"model\.1\.hidden changes in the forward pass"):
        by_fit(tmp_path / "cut", perceptron(Carrying()), slices=2)


class Ticking(nn.Module):
    def __init__(self, ticks):
        super().__init__()
        self.ticks = ticks

    def forward(self, x):
        return x / next(self.ticks)


def test_an_iterator_is_resumed_if_it_counts_and_is_otherwise_refused(tmp_path):
    ours = interrupted(tmp_path / "count", lambda: {"model": perceptron(Ticking(itertools.count(1)))})
    assert distance(ours, by_hand(perceptron(Ticking(itertools.count(1))), epochs=2)) < 1e-6
    with pytest.raises(jl.JaglineError, match=r"model\.1\.ticks held a cycle"):
        interrupted(tmp_path / "cycle", lambda: {"model": perceptron(Ticking(itertools.cycle([1, 2])))})
    with pytest.raises(jl.JaglineError, match=r"model\.1\.ticks is an iterator"):
        by_fit(tmp_path / "cut", perceptron(Ticking(itertools.count(1))), slices=2)


class Prior(nn.Module):
    prior = None

    def forward(self, x):
        shift = 0 if self.prior is None else self.prior.mean
        self.prior = torch.distributions.Normal(x.detach().mean(), 1.0)
        return x - shift


def test_state_that_a_checkpoint_cannot_hold_is_refused_by_name(tmp_path):
    with pytest.raises(jl.JaglineError, match=r"model\.1\.prior held a Normal"):
        interrupted(tmp_path, lambda: {"model": perceptron(Prior())})


class WithMomentum(nn.Module):
    """It moves a frozen copy after the trained layer in each forward pass, as MoCo does."""

    def __init__(self):
        super().__init__()
        self.own, self.copy = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)

    def forward(self, x):
        self.copy.weight.data = 0.7 * self.copy.weight.data + 0.3 * self.own.weight.data
        return self.own(x) + self.copy(x)


def test_a_weight_that_the_forward_pass_changes_is_refused_on_slices_and_left_as_it_was(tmp_path):
    def build():
        torch.manual_seed(0)
        return perceptron(WithMomentum())

    with pytest.raises(jl.JaglineError, match="cannot be cut into slices.*weight.* changes in the forward pass.* hook"):
        by_fit(tmp_path, model := build(), slices=2)
    assert distance(model, build()) == 0
    assert distance(by_fit(tmp_path, model), by_hand(build())) < 1e-6


class Warming:
    def __init__(self):
        self.share = 0.0

    def __call__(self, output, y):
        self.share = min(1.0, self.share + 0.1)
        return nn.functional.cross_entropy(output, y) * self.share

    def state_dict(self):
        return {"share": self.share}

    def load_state_dict(self, state):
        self.share = state["share"]


def warming_closure():
    calls = 0

    def loss(output, y):
        nonlocal calls
        calls += 1
        return nn.functional.cross_entropy(output, y, reduction="none") * min(1, calls / 10)

    return loss


@pytest.mark.parametrize("cut", [{}, {"slices": 3}], ids=str)
@pytest.mark.parametrize("make", [Warming, warming_closure])
def test_a_losss_state_is_resumed(tmp_path, make, cut):
    ours = interrupted(tmp_path, lambda: {"model": perceptron(), "loss": make()}, **cut)
    assert distance(ours, by_hand(perceptron(), Warming(), epochs=2)) < 1e-5


class Jittered(TensorDataset):
    def __init__(self, generator):
        super().__init__(INPUTS, LABELS)
        self.generator = generator

    def __getitem__(self, row):
        is_torchs = isinstance(self.generator, torch.Generator)
        return INPUTS[row] + float(
            torch.rand((), generator=self.generator) if is_torchs else self.generator.random()
        ), LABELS[row]


GENERATORS = [
    np.random.default_rng,
    np.random.RandomState,
    random.Random,
    lambda seed: torch.Generator().manual_seed(seed),
]


@pytest.mark.parametrize("generator", GENERATORS)
def test_a_data_sets_own_generator_is_the_plain_loops_through_a_resume(tmp_path, generator):
    ours = interrupted(tmp_path, lambda: {"model": perceptron(), "data": DataLoader(Jittered(generator(3)), 12)})
    assert distance(ours, by_hand(perceptron(), data=DataLoader(Jittered(generator(3)), 12), epochs=2)) < 1e-6


def test_a_data_sets_own_generator_gives_the_same_bits_on_any_workers_and_loaders(tmp_path):
    def build(loaders=0):
        return {"model": perceptron(), "data": DataLoader(Jittered(np.random.default_rng(3)), 12, num_workers=loaders)}

    ours = interrupted(tmp_path / "two", build, workers=2, exact=True)
    assert distance(ours, by_fit(tmp_path / "one", **build(1), epochs=2, exact=True)) == 0


class Fading(TensorDataset):
    reads = 0

    def __getitem__(self, row):
        self.reads += 1
        return INPUTS[row] * (1 + self.reads / 100), LABELS[row]


def test_a_data_set_that_counts_its_reads_is_resumed_and_is_refused_on_slices(tmp_path):
    def build():
        return {"model": perceptron(), "data": DataLoader(Fading(INPUTS), 12)}

    assert distance(interrupted(tmp_path / "run", build), by_hand(**build(), epochs=2)) < 1e-6
    with pytest.raises(jl.JaglineError, match=r"train\.reads changes as batches are made.*jl\.progress"):
        by_fit(tmp_path / "cut", **build(), slices=2)


class ByProgress(TensorDataset):
    def __getitem__(self, row):
        return INPUTS[row] * (1 + jl.progress().epoch) * self.scale, LABELS[row]


class Annealed(nn.Module):
    def forward(self, x):
        return x * (jl.progress().step + 1) / jl.progress().total_steps


def set_the_scale(worker):
    get_worker_info().dataset.scale = 0.5


def test_progress_is_known_in_the_model_and_in_loader_processes(tmp_path):
    dataset, plain = ByProgress(INPUTS), perceptron()
    dataset.scale, optimizer = 1.0, descent(plain.parameters())
    data = DataLoader(dataset, 12, num_workers=1, worker_init_fn=set_the_scale)
    ours = interrupted(tmp_path, lambda: {"model": perceptron(Annealed())}, data=data, slices=2)
    for step, (x, y) in enumerate([*batches(), *batches()]):
        optimizer.zero_grad()
        ported.CROSS_ENTROPY(plain[1:](plain[0](x * (1 + step // 5) / 2) * (step + 1) / 10), y).backward()
        optimizer.step()
    assert distance(ours, plain) < 1e-5 and jl.progress() == (0, 0, 1)
    torch.testing.assert_close(
        jl.predict(ours, batches()), plain[1:](plain[0](INPUTS) * 1.1).detach(), atol=1e-4, rtol=0
    )


def test_a_transform_may_draw_from_the_global_generators(tmp_path):
    store = jl.write(tmp_path / "rows", [{"x": x, "label": y} for x, y in zip(INPUTS, LABELS, strict=True)])

    def noisy(batch, ctx):
        return batch | {"x": batch["x"] + torch.randn_like(batch["x"]) * np.random.rand()}

    how = {"batch_size": 6, "transform": noisy, "forward": lambda model, batch: model(batch["x"]), "exact": True}
    one, two = (by_fit(tmp_path / str(n), perceptron(nn.Dropout(0.3)), data=store, workers=n, **how) for n in (1, 2))
    assert distance(one, two) == 0


def test_torchs_seed_decides_the_order_and_the_dropout(tmp_path):
    def trained(name, seed):
        model = perceptron(nn.Dropout(0.3))
        torch.manual_seed(seed)
        return by_fit(tmp_path / name, model, data=batches(shuffle=True))

    assert distance(trained("a", 1), trained("b", 1)) == 0 < distance(trained("c", 1), trained("d", 2))
    with pytest.raises(jl.JaglineError, match="torch's seed: was 1, now 2"):
        trained("a", 2)


def test_workers_alone_do_not_change_a_model_with_batchnorm(tmp_path, capsys):
    one, two = (by_fit(tmp_path / str(n), perceptron(nn.BatchNorm1d(8), nn.Dropout(0.3)), workers=n) for n in (1, 2))
    assert distance(one, two) < 1e-6 and "pass slices=2" in capsys.readouterr().err


def test_a_callback_that_changes_a_setting_on_one_worker_is_refused(tmp_path):
    def less_dropout(event):
        event.model[1].p = 0.1

    with pytest.raises(jl.JaglineError, match=r"a callback changed model\.1\.p.*hooks="):
        by_fit(tmp_path, perceptron(nn.Dropout(0.3)), callbacks=[less_dropout], workers=2)


def resumed(out, build):
    with pytest.raises(Crash):
        by_fit(out, **build(), epochs=2, checkpoint_every=3, callbacks=[crash_after(7)])
    assert jl.Run(out).checkpoints[-1] == 6
    return by_fit(out, **build(), epochs=2)


class HookedOnFirstUse(nn.Linear):
    is_hooked = False

    def forward(self, x):
        if not self.is_hooked:
            self.inner.register_forward_hook(lambda module, inputs, output: output * 2)
            self.is_hooked = True
        return self.inner(super().forward(x))


def test_a_hook_that_is_installed_on_first_use_is_installed_once(tmp_path):
    def build():
        torch.manual_seed(1)
        layer = HookedOnFirstUse(8, 8)
        layer.inner = nn.Tanh()
        return {"model": perceptron(layer), "slices": 3}

    assert distance(resumed(tmp_path, build), by_hand(build()["model"], epochs=2)) < 1e-6


class Lookahead(torch.optim.Optimizer):
    """Its `state_dict` is that of the inner optimiser, and lacks the slow weights."""

    def __init__(self, parameters):
        self.inner, self.state, self.steps = descent(parameters), defaultdict(dict), 0
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for weight in self.param_groups[0]["params"] if self.steps % 2 else ():
            weight.copy_(self.state[weight].setdefault("slow", weight.clone()).lerp_(weight, 0.5))


def test_a_wrapping_optimisers_own_state_is_resumed(tmp_path):
    ours = resumed(tmp_path, lambda: {"model": perceptron(), "optimizer": Lookahead})
    assert distance(ours, by_hand(perceptron(), optimizer=Lookahead, epochs=2)) < 1e-6


@pytest.mark.parametrize("at_start_too", [False, True])
def test_a_layer_that_a_hook_replaced_is_replaced_again_or_the_resume_is_refused(tmp_path, at_start_too):
    def hook(event):
        if (event.kind, event.step) == ("step", 2) or (at_start_too and event.kind == "start" and event.step >= 2):
            event.model[1] = nn.ReLU()

    def build():
        return {"model": perceptron(), "hooks": [hook]}

    if at_start_too:
        assert distance(resumed(tmp_path / "broken", build), by_fit(tmp_path / "whole", **build(), epochs=2)) == 0
    else:
        with pytest.raises(jl.JaglineError, match="replaced a layer or a torch hook of model.*'start'"):
            resumed(tmp_path, build)


class Curriculum(Dataset):
    def __init__(self):
        self.scale, self.cache = 1.0, {}

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, row):
        self.cache.setdefault(row, object())
        return INPUTS[row] * self.scale, LABELS[row]


def test_what_a_hook_set_in_a_data_set_is_resumed_beside_a_cache(tmp_path):
    def build():
        rows = Curriculum()

        def hook(event):
            if (event.kind, event.step) == ("step", 2):
                rows.scale = 3.0

        return {"model": perceptron(), "data": DataLoader(rows, 12), "hooks": [hook]}

    whole = by_fit(tmp_path / "whole", **build(), epochs=2)
    assert distance(resumed(tmp_path / "broken", build), whole) == 0
    assert distance(whole, by_hand(perceptron(), data=batches(), epochs=2)) > 1e-3
