"""A perceptron that gives one number, and the Dice activation."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from jagline.util._errors import JaglineError, choices

Activation = Literal["prelu", "dice", "sigmoid"]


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


def perceptron(width: int, hidden: Sequence[int], activation: Activation = "prelu") -> nn.Sequential:
    """Layers from [rows, width], through the `hidden` widths, to [rows, 1]. `activation` may be "dice" or "sigmoid"."""
    activations: dict[str, Callable[[int], nn.Module]] = {
        "prelu": nn.PReLU,
        "dice": Dice,
        "sigmoid": lambda _: nn.Sigmoid(),
    }
    if activation not in activations:
        raise JaglineError(f"unknown activation {activation!r}; {choices(activation, list(activations))}")
    widths = [width, *hidden]
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [_linear(inputs, outputs), activations[activation](outputs)]
    return nn.Sequential(*layers, _linear(widths[-1], 1))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)  # torch's own first weights are too small for SGD through sigmoids
    nn.init.zeros_(layer.bias)
    return layer
