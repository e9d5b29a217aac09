"""The models proper. Each maps field vectors, [rows, fields, dim], to logits, [rows, tasks]."""

from collections.abc import Sequence
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

import jagline as jl
from jagline.recipes.ctr._options import Options
from jagline.util._option_set import widths


def head_for(options: Options, fields: int, dim: int, tasks: int) -> nn.Module:
    if options.has_own_model:
        return OwnHead(options.model or "", fields, dim, tasks)
    kinds: dict[Any, Any] = {"deepfm": DeepFM, "dcnv2": CrossNetwork, "finalmlp": FinalMLP, "mmoe": MixtureOfExperts}
    return kinds.get(options.model, Deep)(options, fields * dim, tasks)


class Deep(nn.Module):
    """Hidden layers over the fields side by side."""

    def __init__(self, options: Options, width: int, tasks: int) -> None:
        super().__init__()
        sizes = [width, *widths("--hidden", options.hidden or "")]
        self.layers = nn.Sequential(*_hidden_layers(sizes, options), nn.Linear(sizes[-1], tasks, bias=False))

    def forward(self, vectors: Tensor) -> Tensor:
        return self.layers(vectors.flatten(1))


class DeepFM(Deep):
    """Adds the dot products of all pairs of fields (Guo et al., 2017)."""

    def forward(self, vectors: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # a compiler fuses the plain formula, and an export needs it
            inputs, pairs = vectors.flatten(1), (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        else:
            inputs, pairs = _PairwiseProducts.apply(vectors.flatten(1), vectors.shape[1])
        return self.layers(inputs) + pairs[:, None]


class CrossNetwork(Deep):
    """DCN-v2: full-rank cross layers under the hidden ones (Wang et al., 2021)."""

    def __init__(self, options: Options, width: int, tasks: int) -> None:
        super().__init__(options, width, tasks)
        self.crosses = nn.ModuleList(nn.Linear(width, width) for _ in range(options.cross_layers))

    def forward(self, vectors: Tensor) -> Tensor:
        crossed = inputs = vectors.flatten(1)
        for cross in self.crosses:
            crossed = inputs * cross(crossed) + crossed
        return self.layers(crossed)


class FinalMLP(nn.Module):
    """Two streams of hidden layers, each behind a learnt gate, joined by a bilinear form (Mao et al., 2023)."""

    def __init__(self, options: Options, width: int, tasks: int) -> None:
        super().__init__()
        sizes = [width, *widths("--hidden", options.hidden or "")]
        self.gates = nn.Parameter(torch.zeros(2, width))
        self.streams = nn.ModuleList(nn.Sequential(*_hidden_layers(sizes, options)) for _ in range(2))
        self.linear = nn.Linear(2 * sizes[-1], tasks, bias=False)
        self.bilinear = nn.Parameter(torch.zeros(sizes[-1], tasks * sizes[-1]))

    def forward(self, vectors: Tensor) -> Tensor:
        gated = (vectors.flatten(1) * 2 * gate.sigmoid() for gate in self.gates)
        first, second = (stream(inputs) for stream, inputs in zip(self.streams, gated, strict=True))
        # Scaled down, since each of its many weights takes a step as large as any other weight's.
        products = (first @ self.bilinear).unflatten(1, (-1, second.shape[1])) * second[:, None] / second.shape[1]
        return self.linear(torch.cat([first, second], dim=1)) + products.sum(2)


class MixtureOfExperts(nn.Module):
    """MMoE: each task mixes shared experts by a gate of its own, under its own hidden layers (Ma et al., 2018).

    The experts share out the first hidden layer's width, and each task's tower has the other layers.
    """

    def __init__(self, options: Options, width: int, tasks: int) -> None:
        super().__init__()
        first, *rest = widths("--hidden", options.hidden or "") or [width]
        self.shape = (options.experts, max(1, first // options.experts))
        self.experts = nn.Sequential(*_hidden_layers([width, self.shape[0] * self.shape[1]], options))
        self.gates = nn.Linear(width, tasks * options.experts)
        sizes = [self.shape[1], *rest]
        self.towers = nn.ModuleList(
            nn.Sequential(*_hidden_layers(sizes, options), nn.Linear(sizes[-1], 1, bias=False)) for _ in range(tasks)
        )

    def forward(self, vectors: Tensor) -> Tensor:
        inputs = vectors.flatten(1)
        shares = self.gates(inputs).unflatten(1, (len(self.towers), -1)).softmax(2)
        mixed = shares @ self.experts(inputs).unflatten(1, self.shape)
        return torch.cat([tower(mixed[:, task]) for task, tower in enumerate(self.towers)], dim=1)


class OwnHead(nn.Module):
    """The user's `module:Class`, built as `Class(fields, dim)`, or with several labels `Class(fields, dim, tasks)`."""

    def __init__(self, name: str, fields: int, dim: int, tasks: int) -> None:
        super().__init__()
        try:
            kind = resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise jl.JaglineError(
                f"--model {name} cannot be imported ({error}); the module must be installed, or in the current folder"
            ) from error
        arguments = (fields, dim) if tasks == 1 else (fields, dim, tasks)
        try:
            self.own, self._name, self._tasks = kind(*arguments), name, tasks
        except TypeError as error:
            wanted = "fields, dim" if tasks == 1 else "fields, dim, tasks"
            raise jl.JaglineError(f"--model {name} must be a torch module that takes ({wanted}): {error}") from error

    def forward(self, vectors: Tensor) -> Tensor:
        logits = self.own(vectors)
        logits = logits[:, None] if logits.ndim == 1 else logits
        if logits.ndim != 2 or logits.shape[1] != self._tasks:
            raise jl.JaglineError(
                f"--model {self._name} must give a logit for each row and label, [rows, {self._tasks}], "
                f"and gives the shape {list(logits.shape)}"
            )
        return logits


class _PairwiseProducts(torch.autograd.Function):
    """For rows of `fields` vectors side by side, the sum of the dot products of all pairs: the factorisation machine.

    The vectors are passed through, so that this gradient is added to theirs as it is computed. Autograd's own backward
    pass would write five tensors of their size.
    """

    @staticmethod
    def forward(context: Any, vectors: Tensor, fields: int) -> tuple[Tensor, Tensor]:
        sums = vectors.unflatten(1, (fields, -1)).sum(1)
        context.save_for_backward(vectors, sums)
        return vectors, (sums.square().sum(1) - torch.linalg.vector_norm(vectors, dim=1).square()) / 2

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (vectors, sums), passed, of_pairs = context.saved_tensors, gradients[0], gradients[1][:, None]
        total = passed.addcmul_(vectors, of_pairs, value=-1)  # the first layer's gradient, which nothing else holds
        total.unflatten(1, (-1, sums.shape[1])).add_((of_pairs * sums)[:, None])
        return total, None


class _BatchNorm(nn.BatchNorm1d):
    """Uses its running statistics on a single row, as an epoch's last slice can be, where torch would refuse."""

    def forward(self, values: Tensor) -> Tensor:
        if self.training and len(values) < 2:
            return nn.functional.batch_norm(values, self.running_mean, self.running_var, self.weight, self.bias)
        return super().forward(values)


def _hidden_layers(sizes: Sequence[int], options: Options) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers.append(nn.Linear(inputs, outputs))
        if options.batch_norm:
            layers.append(_BatchNorm(outputs))
        layers += [nn.ReLU(inplace=True), nn.Dropout(options.dropout) if options.dropout else nn.Identity()]
    return layers
