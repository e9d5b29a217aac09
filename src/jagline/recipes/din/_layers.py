"""Dice, and attention over the real entries of histories."""

from itertools import pairwise

import torch
from torch import Tensor, nn

import jagline as jl
from jagline.recipes.din._options import Activation

_AGE_STEPS = 32


class Dice(nn.Module):
    """p * x + (1 - p) * alpha * x, where p is the sigmoid of x standardised over the batch, or by running averages."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, inputs: Tensor) -> Tensor:
        by_batch = self.training and len(inputs) > 1  # a slice's histories may all be empty
        gate = nn.functional.batch_norm(inputs, self.running_mean, self.running_var, training=by_batch, eps=1e-8)
        return inputs * torch.addcmul(self.alpha, gate.sigmoid(), 1 - self.alpha)


def perceptron(widths: list[int], activation: Activation) -> nn.Sequential:
    """From `widths[0]` inputs, through hidden layers of the other widths, to one number."""
    layers: list[nn.Module] = []
    for inputs, width in pairwise(widths):
        layers += [linear(inputs, width), _activation(activation, width)]
    return nn.Sequential(*layers, linear(widths[-1], 1))


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)  # torch's own start is too small for SGD through sigmoids
    nn.init.zeros_(layer.bias)
    return layer


def _activation(name: Activation, width: int) -> nn.Module:
    return nn.Sigmoid() if name == "sigmoid" else nn.PReLU(width) if name == "prelu" else Dice(width)


class Attention(nn.Module):
    """A score for each history entry h and each candidate q of its row: a perceptron over [h, q, h - q, h * q]."""

    def __init__(self, width: int, hidden: list[int], activation: Activation, *, recency: bool) -> None:
        super().__init__()
        self.layers = perceptron([4 * width, *hidden], activation)
        self.scale = width**-0.5
        # Each step adds to those before it, so an age beyond any in training counts as the oldest that was seen.
        self.age_steps = nn.Parameter(torch.zeros(_AGE_STEPS)) if recency else None

    def forward(self, entries: Tensor, rows: Tensor, ages: Tensor, candidates: Tensor) -> Tensor:
        """[entries, candidates], from [entries, width] vectors, each one's row, and [rows, candidates, width]."""
        first, *rest = self.layers
        # The first layer is linear, so all but the product's part is worked out per entry or per row, not per pair.
        on_entry, on_candidate, on_difference, on_product = first.weight.chunk(4, dim=1)  # type: ignore[operator]
        of_entries = nn.functional.linear(entries, on_entry + on_difference)
        of_candidates = nn.functional.linear(candidates, on_candidate - on_difference, first.bias)  # type: ignore[arg-type]
        products = candidates.index_select(0, rows) * entries[:, None]
        hidden = of_candidates.index_select(0, rows).add_(of_entries[:, None]).flatten(0, 1)
        hidden = torch.addmm(hidden, products.flatten(0, 1), on_product.T)
        for layer in rest:
            hidden = layer(hidden)
        scores = hidden.view(products.shape[:2]) * self.scale
        if self.age_steps is None:
            return scores
        return scores + self.age_steps.cumsum(0).index_select(0, age_step(ages))[:, None]


def age_step(ages: Tensor) -> Tensor:
    return (2 * torch.log2(ages + 1.001)).long().clamp(max=_AGE_STEPS - 1)


def weights_from(scores: jl.Ragged, shares: Tensor | None, *, normalise: bool) -> Tensor:
    """[entries, candidates]. An entry that stands for several counts as that many."""
    if shares is not None:
        shares = shares[:, None]
        scores = scores.with_values(scores.values + shares.log() if normalise else scores.values * shares)
    return (jl.nn.softmax(scores) if normalise else scores).values
