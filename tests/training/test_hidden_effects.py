"""What first weights, random draws, hooks and wrappers could hide from `fit`'s checks and checkpoints."""

import copy
import random
from collections import defaultdict

import pytest
import torch
from ported import INPUTS, LABELS, batches, by_fit, by_hand, descent, distance, perceptron
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from toys import Crash, crash_after

import jagline as jl


def resumed(out, build):
    with pytest.raises(Crash):
        by_fit(out, **build(), epochs=2, checkpoint_every=3, callbacks=[crash_after(7)])
    assert jl.Run(out).checkpoints[-1] == 6
    return by_fit(out, **build(), epochs=2)


class Centred(nn.Module):
    """Its rows depend on one another, which each kind hides at first."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.gate = kind, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        if self.kind == "gate":
            return x - self.gate * x.mean(0)
        if self.kind == "coin":
            return x - x.mean(0) * (1 + random.random())
        return x + x[torch.randperm(len(x))].flip(0)


class Momentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)
        self.key = copy.deepcopy(self.query).requires_grad_(False)

    def forward(self, x):
        for query, key in zip(self.query.parameters(), self.key.parameters(), strict=True):
            key.data = 0.9 * key.data + 0.1 * query.data
        return self.query(x) + self.key(x)


@pytest.mark.parametrize("kind", ["gate", "coin", "permutation", "momentum"])
def test_a_step_that_cannot_be_cut_is_refused_although_its_first_one_hides_that(tmp_path, kind):
    model = perceptron(Momentum() if kind == "momentum" else Centred(kind))
    before = copy.deepcopy(model)
    with pytest.raises(jl.JaglineError, match="cannot be cut into slices"):
        by_fit(tmp_path, model, slices=3)
    assert distance(model, before) == 0


def masked_mean(model, batch):
    kept = (batch[0][:, 0] > 0.5).float()
    return (functional.cross_entropy(model(batch[0]), batch[1], reduction="none") * kept).sum() / kept.sum().clamp(
        min=1
    )


def own(output, batch):
    return output


FORWARDS = {
    "a sum over len": (lambda m, b: functional.cross_entropy(m(b[0]), b[1], reduction="sum") / len(b[1]), own),
    "a masked mean": (masked_mean, own),
    "a penalty": (lambda m, b: functional.cross_entropy(m(b[0]), b[1]) + 0.1 * m[0].weight.pow(2).sum(), own),
    "an unused output": (
        lambda m, b: (m(b[0]), b[0] @ b[0].T),
        lambda output, batch: functional.cross_entropy(output[0], batch[1]),
    ),
    "a shared number": (
        lambda m, b: (m(b[0]), m[0].bias[:1].exp()),
        lambda output, batch: functional.cross_entropy(output[0] * output[1], batch[1]),
    ),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_forward_pass_that_does_more_gives_the_plain_loops_weights_on_slices(tmp_path, name):
    forward, loss = FORWARDS[name]
    ours = by_fit(tmp_path, perceptron(), loss, forward=forward, slices=3)
    assert distance(ours, by_hand(perceptron(), loss, forward=forward)) < 1e-6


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
