"""`ClickModel`: the tables, and a head that maps their vectors, [rows, fields, dim], to logits, [rows, tasks]."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

import jagline as jl
from jagline.features import FieldVectors, Layout, Statistics, StatisticsLookup
from jagline.features._encoder import CONTEXT
from jagline.features._field_vectors import Turnover, entry_fields
from jagline.nn._dropout import Dropout
from jagline.recipes.ctr._ensemble import Ensemble, Inputs
from jagline.recipes.ctr._options import Options
from jagline.util._option_set import widths

Batch = Mapping[str, Any]
_USUAL_ENTRIES = 16

_LATEST_SHARE, _MOVED_SHARE = 0.25, 0.3


class ClickModel(nn.Module):
    """The sum of a bias, a wide part and a deep part, as far as the chosen model has them: [rows] or [rows, tasks].

    Args:
        options: With nothing left at None.
        revision: See `revision_of`.
        shift: Added to the first label's logit outside training.
        statistics: They are projected to one more field of the deep part. An ensemble takes them as they are.
        inputs: For an ensemble.
        buckets: If a number has more buckets than this, neighbours share a table row.
    """

    def __init__(
        self,
        options: Options,
        layout: Layout,
        tasks: int = 1,
        *,
        revision: int = 2,
        shift: float = 0,
        statistics: Statistics | None = None,
        inputs: Inputs | None = None,
        buckets: int = 0,
    ) -> None:
        super().__init__()
        self.layout, self.tasks, self.shift = layout, tasks, shift
        self.bias = nn.Parameter(torch.zeros(() if tasks == 1 else tasks))
        has_wide = "wide" in self.table_names(options, layout)
        self.wide = jl.Embedding(layout.table_rows, tasks, std=0) if has_wide else None
        self.deep: Any = None
        self.moved = MovedBuckets.merged(layout, buckets)
        if options.model == "ensemble":
            inputs = inputs or Inputs()
            self.deep, statistics = Ensemble(options, layout, tasks, statistics, inputs), None
            self.moved = MovedBuckets.to_latest(layout, inputs.times)
        elif options.model_kind.head:
            self.deep = _deep_part(options, layout, tasks, revision, more_fields=int(statistics is not None))
        self.statistics = None if statistics is None else _statistics_field(layout, statistics, options.dim or 0)
        self.turnover = Turnover(layout) if any(layout.turnover) else None
        learned = options.model == "widedeep" and options.combine == "learned" and has_wide
        self.shares = nn.Parameter(torch.ones(2)) if learned else None
        self._pairs_entries = options.model == "deepfm" and layout.fields == 1 and not layout.one_per_field

    @staticmethod
    def table_names(options: Options, layout: Layout) -> list[str]:
        """Those of `tables`."""
        has_wide = options.model_kind.has_wide_part and layout.indexed_fields > 0
        return [name for name, has in (("wide", has_wide), ("deep.vectors", options.model_kind.head)) if has]

    @property
    def tables(self) -> list[jl.Embedding]:
        """Those that have a row for each id."""
        return [table for table in (self.wide, getattr(self.deep, "vectors", None)) if table is not None]

    def forward(self, batch: Batch) -> Tensor:
        batch = batch if self.turnover is None else self.turnover(batch)
        batch = batch if self.moved is None else self.moved(batch)
        parts = []
        if self.wide is not None:
            parts.append(self._wide(self.wide, batch))
        if self.deep is not None:
            parts.append(self._deep(self.deep, batch))
        if self.shares is not None:
            parts = [share * part for share, part in zip(self.shares, parts, strict=True)]
        logits = sum(parts, self.bias)
        if self.shift and not self.training:
            logits = torch.cat([logits[:, :1] + self.shift, logits[:, 1:]], dim=1)
        return logits.squeeze(1) if self.tasks == 1 else logits

    def _wide(self, table: jl.Embedding, batch: Batch) -> Tensor:
        index, turnover = batch["index"], self.turnover if self.training else None
        if self.layout.one_per_field or turnover is not None:
            weights = table(index.values) if turnover is None else turnover.hold(table(index.values), index.values)
            if self.layout.one_per_field:
                return weights.view(-1, self.layout.indexed_fields, self.tasks).sum(1)
            return jl.nn.pool(index.with_values(weights * batch["value"].values[:, None]))
        sums = table.sum(batch["index"], batch["value"])
        return sums + self._wide(table, batch[CONTEXT]) if "index" in batch.get(CONTEXT, ()) else sums

    def _deep(self, deep: Any, batch: Batch) -> Tensor:
        if isinstance(deep, Ensemble):
            return deep(batch)
        if deep.pool is not None:
            entries, values = self._entries(deep.vectors, batch), self._values(deep.vectors, batch)
            pooled = deep.pool(entries, entry_fields(self.layout, batch), values)
            if self.layout.fields > self.layout.indexed_fields:
                pooled = torch.cat([pooled, deep.vectors(batch)[:, self.layout.indexed_fields :].flatten(1)], dim=1)
            if self.statistics is not None:
                pooled = torch.cat([pooled, self.statistics(batch).to(pooled.dtype)], dim=1)
            return deep(pooled[:, None])
        vectors = deep.vectors(batch)
        if self.statistics is not None:
            vectors = torch.cat([vectors, self.statistics(batch).to(vectors.dtype)[:, None]], dim=1)
        if not self._pairs_entries:
            return deep(vectors)
        # With one field, as in libsvm rows, the pairs are of its entries.
        entries, values = self._entries(deep.vectors, batch), self._values(deep.vectors, batch)
        squares = (entries.values if values is None else entries.values * values[:, None]).square().sum(1)
        pairs = (vectors[:, 0].square().sum(1) - jl.nn.pool(entries.with_values(squares))) / 2
        return deep.layers(vectors[:, 0]) + pairs[:, None]

    def _entries(self, table: FieldVectors, batch: Batch) -> jl.Ragged:
        return batch["index"].with_values(table.lookup(batch["index"].values))

    def _values(self, table: FieldVectors, batch: Batch) -> Tensor | None:
        return batch["value"].values if table.weighted and not self.layout.one_per_field else None


def _statistics_field(layout: Layout, statistics: Statistics, dim: int) -> nn.Module:
    """The weights start at 0, so that an input which is always 0 in training has no effect later."""
    projection = nn.Linear(statistics.width, dim, bias=False)
    nn.init.zeros_(projection.weight)
    return nn.Sequential(StatisticsLookup(layout, statistics), projection)


def _deep_part(options: Options, layout: Layout, tasks: int, revision: int, more_fields: int) -> nn.Module:
    """A head, with the layers that feed it as its children: checkpoints name them `deep.vectors` and `deep.pool`."""
    dim, std = options.dim or 0, options.init_std or 0
    by_field, unpooled_fields = options.pooling == "field", layout.fields + more_fields - layout.indexed_fields
    vectors = FieldVectors(layout, dim, std=std, smooth=revision > 1 and by_field, weighted=not options.ignore_values)
    pool = None if by_field else RowPool(options, layout.indexed_fields, scaled=revision > 1)
    fields, width = (layout.fields + more_fields, dim) if pool is None else (1, pool.width + unpooled_fields * dim)
    if options.has_own_model:
        head: nn.Module = OwnHead(options.model or "", fields, width, tasks)
    else:
        head = resolve_name(f"{__name__}:{options.model_kind.head}")(options, fields * width, tasks)
    head.add_module("vectors", vectors)
    head.add_module("pool", pool)
    return head


class RowPool(nn.Module):
    """One vector from all of a row's entries, whatever their fields.

    A mean of many small vectors is so near 0 that the first steps can switch every hidden unit off for good. So with
    `scaled`, a mean, weighted or not, is multiplied by a constant that brings it to about the size of a sum.
    """

    def __init__(self, options: Options, fields: int, *, scaled: bool) -> None:
        super().__init__()
        dim, self.how = options.dim or 0, options.pooling
        self._scale = max(fields, _USUAL_ENTRIES) if scaled and self.how in ("mean", "attention") else 1
        self.field_vectors = jl.Embedding(fields, dim, std=options.init_std or 0) if options.field_embeddings else None
        self.width = 2 * dim if options.field_embeddings else dim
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
        how = self.how if self.how in ("mean", "max") else "sum"
        return jl.nn.pool(vectors.with_values(entries), how) * self._scale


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
        layers += [nn.ReLU(inplace=True), Dropout(options.dropout) if options.dropout else nn.Identity()]
    return layers


class MovedBuckets(nn.Module):
    """Moves rows from one bucket of a number to another, so that a bucket has enough rows to learn from.

    It replaces a batch's table rows by those in `targets`: all of them, or in training alone a random `share`.
    """

    targets: Tensor

    def __init__(self, targets: np.ndarray, share: float | None = None) -> None:
        super().__init__()
        self._share = share
        self.register_buffer("targets", torch.tensor(targets), persistent=False)

    @classmethod
    def merged(cls, layout: Layout, most: int) -> Self | None:
        """Neighbouring buckets share their middle one's row, so that a field has at most this many."""
        if not (most and any(count > most for _, _, count in layout.buckets)):
            return None
        targets = _unmoved(layout)
        for _, first, count in layout.buckets:
            for run in np.array_split(targets[first : first + count], min(most, count)):
                run[:] = run[len(run) // 2]
        return cls(targets)

    @classmethod
    def to_latest(cls, layout: Layout, times: Sequence[int]) -> Self | None:
        """Every future row falls in a time's last bucket, which must not learn the chance labels of a few rows."""
        if not times:
            return None
        targets = _unmoved(layout)
        for field, first, count in layout.buckets:
            if field in times:
                targets[first + int(count * (1 - _LATEST_SHARE)) : first + count] = first + count - 1
        return cls(targets, _MOVED_SHARE)

    def forward(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        if "index" not in batch or not (self._share is None or self.training):
            return batch
        ids = batch["index"].values
        is_moved = (ids >= 0) & (ids < len(self.targets))
        if self._share is not None:
            is_moved &= torch.rand(len(ids), device=ids.device) < self._share
        targets = self.targets.index_select(0, ids.clamp(0, len(self.targets) - 1)).to(ids.dtype)
        own = {"index": batch["index"].with_values(torch.where(is_moved, targets, ids))}
        return {**batch, **own} | ({CONTEXT: self(batch[CONTEXT])} if CONTEXT in batch else {})


def _unmoved(layout: Layout) -> np.ndarray:
    return np.arange(max(first + count for _, first, count in layout.buckets))
