"""`ClickModel`: the tables, and a head over their vectors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import jagline as jl
from jagline.features import FieldVectors, Layout
from jagline.recipes.ctr._heads import head_for
from jagline.recipes.ctr._options import Options, Revision

Batch = Mapping[str, Any]
_WITH_WIDE_PART = ("wide", "widedeep", "deepfm", "mmoe")
_USUAL_ENTRIES = 16


class Penalised(NamedTuple):
    """What the model gives in training, if it has a term to add to the mean loss."""

    logits: Tensor
    penalty: Tensor


class ClickModel(nn.Module):
    """The sum of a bias, a wide part and a deep part, as far as the chosen model has them: [rows] or [rows, tasks].

    Args:
        options: With nothing left at None.
        shift: Added to the first label's logit outside training.
    """

    whole_table_l2 = 0.0

    def __init__(
        self, options: Options, layout: Layout, tasks: int = 1, *, revision: Revision = Revision(), shift: float = 0
    ) -> None:
        super().__init__()
        self.layout, self.tasks, self.shift = layout, tasks, shift
        self.bias = nn.Parameter(torch.zeros(() if tasks == 1 else tasks))
        has_wide = "wide" in self.table_names(options, layout)
        self.wide = jl.Embedding(layout.table_rows, tasks, std=0) if has_wide else None
        self.deep = None if options.model == "wide" else _deep_part(options, layout, tasks, revision)
        learned = options.model == "widedeep" and options.combine == "learned" and has_wide
        self.shares = nn.Parameter(torch.ones(2)) if learned else None
        self._pairs_entries = options.model == "deepfm" and layout.fields == 1 and not layout.one_per_field

    @staticmethod
    def table_names(options: Options, layout: Layout) -> list[str]:
        """Those of `tables`."""
        has_wide = options.model in _WITH_WIDE_PART and layout.indexed_fields > 0
        return [name for name, has in (("wide", has_wide), ("deep.vectors", options.model != "wide")) if has]

    @property
    def tables(self) -> list[jl.Embedding]:
        """Those that have a row for each id."""
        return [table for table in (self.wide, getattr(self.deep, "vectors", None)) if table is not None]

    def forward(self, batch: Batch) -> Tensor | Penalised:
        logits = self._logits(batch)
        if not (self.training and self.whole_table_l2):
            return logits
        rows = torch.arange(self.layout.table_rows, device=logits.device, dtype=torch.int32)
        squares = sum(jl.Embedding.forward(table, rows).square().sum() for table in self.tables)
        return Penalised(logits, self.whole_table_l2 / 2 * squares)  # type: ignore[arg-type]

    def _logits(self, batch: Batch) -> Tensor:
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
        if self.layout.one_per_field:
            return table(batch["index"].values).view(-1, self.layout.indexed_fields, self.tasks).sum(1)
        return table.sum(batch["index"], batch["value"])

    def _deep(self, deep: Any, batch: Batch) -> Tensor:
        if deep.pool is not None:
            pooled = deep.pool(
                self._entries(deep.vectors, batch), self._fields(batch), self._values(deep.vectors, batch)
            )
            if self.layout.fields > self.layout.indexed_fields:
                pooled = torch.cat([pooled, deep.vectors(batch)[:, self.layout.indexed_fields :].flatten(1)], dim=1)
            return deep(pooled[:, None])
        vectors = deep.vectors(batch)
        if not self._pairs_entries:
            return deep(vectors)
        # With one field, as in libsvm rows, the pairs are of its entries.
        entries, values = self._entries(deep.vectors, batch), self._values(deep.vectors, batch)
        squares = (entries.values if values is None else entries.values * values[:, None]).square().sum(1)
        pairs = (vectors[:, 0].square().sum(1) - jl.nn.pool(entries.with_values(squares))) / 2
        return deep.layers(vectors[:, 0]) + pairs[:, None]

    def _entries(self, table: FieldVectors, batch: Batch) -> jl.Ragged:
        return batch["index"].with_values(table.lookup(batch["index"].values))

    def _fields(self, batch: Batch) -> Tensor:
        return batch["index"].positions if self.layout.one_per_field else batch["field"].values

    def _values(self, table: FieldVectors, batch: Batch) -> Tensor | None:
        return batch["value"].values if table.weighted and not self.layout.one_per_field else None


def _deep_part(options: Options, layout: Layout, tasks: int, revision: Revision) -> nn.Module:
    """A head, with the layers that feed it as its children: checkpoints name them `deep.vectors` and `deep.pool`."""
    dim, std = options.dim or 0, options.init_std or 0
    by_field = options.pooling == "field"
    vectors = FieldVectors(
        layout, dim, std=std, smooth=revision.curves and by_field, weighted=not options.ignore_values
    )
    pool = None if by_field else RowPool(options, layout.indexed_fields, scaled=revision.curves)
    if pool is None:
        head = head_for(options, layout.fields, dim, tasks)
    else:
        head = head_for(options, 1, pool.width + (layout.fields - layout.indexed_fields) * dim, tasks)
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
        return (
            jl.nn.pool(vectors.with_values(entries), self.how if self.how in ("mean", "max") else "sum") * self._scale
        )
