"""The five models. Each maps rows of (index, field, value) entries to one logit a row."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import jagline as jl
from jagline.recipes import widths
from jagline.recipes.ctr._options import Options

_FIRST_DEVIATION = 0.01  # larger first vectors are noise that rare ids never unlearn


class ClickModel(nn.Module):
    """The sum of a bias, a wide part and a deep part, as far as the chosen model has them.

    With `one_per_field`, each row holds every field once, in order and with the value 1, so a lookup is already the
    concatenation of the fields.
    """

    def __init__(self, options: Options, table_rows: int, fields: int, *, one_per_field: bool) -> None:
        super().__init__()
        self.one_per_field = one_per_field
        self.bias = nn.Parameter(torch.zeros(()))
        self.wide = None if options.model in ("deep", "dcnv2") else jl.Embedding(table_rows, 1, std=0)
        self.deep = None if options.model == "wide" else Deep(options, table_rows, fields, one_per_field=one_per_field)
        learned = options.model == "widedeep" and options.combine == "learned"
        self.shares = nn.Parameter(torch.ones(2)) if learned else None

    def forward(self, batch: dict[str, Any]) -> Tensor:
        index, parts = batch["index"], []
        if self.wide is not None and self.one_per_field:
            parts.append(self.wide(index.values).view(len(index), -1).sum(1))
        elif self.wide is not None:
            parts.append(self.wide.sum(index, batch["value"]).squeeze(1))
        if self.deep is not None:
            parts.append(self.deep(batch))
        if self.shares is not None:
            parts = [share * part for share, part in zip(self.shares, parts, strict=True)]
        return sum(parts, self.bias)


class Deep(nn.Module):
    def __init__(self, options: Options, table_rows: int, fields: int, *, one_per_field: bool) -> None:
        super().__init__()
        self.fields, self.one_per_field, self.weighted = fields, one_per_field, not options.ignore_values
        self.interacts = options.model == "deepfm"
        self.vectors = jl.Embedding(table_rows, options.dim, std=_FIRST_DEVIATION)
        self.pool = None if options.pooling == "field" else RowPool(options, fields)
        width = fields * options.dim if self.pool is None else self.pool.width
        layers = options.cross_layers if options.model == "dcnv2" else 0
        self.crosses = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.layers = _perceptron([width, *widths("--hidden", options.hidden)], options.dropout)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        index = batch["index"]
        values = batch["value"].values if self.weighted and not self.one_per_field else None
        if self.pool is not None:
            fields = index.positions if self.one_per_field else batch["field"].values
            return self.layers(self.pool(self.vectors(index), fields, values)).squeeze(1)
        if self.one_per_field:
            by_field = self.vectors(index.values)
        else:
            slots = index.row_ids * self.fields + batch["field"].values
            by_field = self.vectors.sum_by(index.values, slots, len(index) * self.fields, values)
        inputs, pairs = by_field.view(len(index), -1), None
        if self.interacts and self.fields > 1 and torch.compiler.is_compiling():  # which fuses the plain formula
            vectors = inputs.unflatten(1, (self.fields, -1))
            pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        elif self.interacts and self.fields > 1:
            inputs, pairs = PairwiseProducts.apply(inputs, self.fields)
        elif self.interacts:  # one field: the pairs are of its entries
            entries = self.vectors(index.values) if values is None else self.vectors(index.values) * values[:, None]
            pairs = (inputs.square().sum(1) - jl.nn.pool(index.with_values(entries.square().sum(1)))) / 2
        crossed = inputs
        for cross in self.crosses:
            crossed = inputs * cross(crossed) + crossed
        logits = self.layers(crossed).squeeze(1)
        return logits if pairs is None else logits + pairs


class PairwiseProducts(torch.autograd.Function):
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


class RowPool(nn.Module):
    """One vector from all of a row's entries, whatever their fields."""

    def __init__(self, options: Options, fields: int) -> None:
        super().__init__()
        self.how = options.pooling
        self.field_vectors = (
            jl.Embedding(fields, options.dim, std=_FIRST_DEVIATION) if options.field_embeddings else None
        )
        self.width = options.dim * (1 + options.field_embeddings)
        if self.how == "attention":
            self.attention = nn.Sequential(
                nn.Linear(self.width, self.width), nn.Tanh(), nn.Linear(self.width, 1, bias=False)
            )

    def forward(self, vectors: jl.Ragged, fields: Tensor, values: Tensor | None) -> Tensor:
        entries = vectors.values
        if self.field_vectors is not None:
            entries = torch.cat([entries, self.field_vectors(fields)], 1)
        if values is not None:
            entries = entries * values[:, None]
        if self.how == "attention":
            entries = entries * jl.nn.softmax(vectors.with_values(self.attention(entries))).values
        return jl.nn.pool(vectors.with_values(entries), self.how if self.how in ("mean", "max") else "sum")


def _perceptron(sizes: Sequence[int], dropout: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True), nn.Dropout(dropout) if dropout else nn.Identity()]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], 1, bias=False))
