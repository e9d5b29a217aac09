"""The check that slices give the whole batch's update, on models that could mislead it."""

import copy
import random

import pytest
import torch
from ported import by_fit, by_hand, distance, perceptron
from torch import nn
from torch.nn import functional

import jagline as jl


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
