"""`FieldVectors`: the first layer of a model on `Features`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jagline.features._encoder import CONTEXT, Layout
from jagline.loading._padding import without_padding
from jagline.nn import CandidateAttention
from jagline.tables._embedding import Embedding

_SEGMENTS = 8
_HIDDEN = "ids are hidden"  # in a batch, so that they are not hidden twice


class FieldVectors(Embedding):
    """A table that turns a batch of `Features` into a vector for each field: [rows, fields, dim].

    A field with several entries gets their sum. A vector goes through a linear layer. A history shares its item's rows,
    and is pooled by the item's attention to its real entries. In training, ids are hidden by the layout's `turnover`.

    Args:
        layout: `features.layout`.
        std: The deviation of the first vectors. Larger ones are noise that rare ids never unlearn.
        smooth: Add a learnt curve over each numeric field's buckets, so that neighbouring buckets learn together.
        weighted: Multiply each entry's vector by its value.
    """

    def __init__(
        self,
        layout: Layout,
        dim: int,
        *,
        std: float = 0.01,
        smooth: bool = True,
        weighted: bool = True,
        split: bool = False,
    ) -> None:
        super().__init__(layout.table_rows, dim, std=std, split=split)
        self.layout, self.weighted = layout, weighted
        self.turnover = Turnover(layout) if any(layout.turnover) else None
        self.curves = BucketCurves(layout, dim, std) if smooth and layout.buckets else None
        self.projections = nn.ModuleList(_projection(width, dim, std) for width in layout.vector_widths)
        self.attentions = nn.ModuleList(CandidateAttention(dim) for _ in layout.history_items)

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        batch = batch if self.turnover is None else self.turnover(batch)
        parts = [self._indexed(batch)] if self.layout.indexed_fields else []
        if self.layout.vector_widths:
            vectors = batch["vectors"].split(list(self.layout.vector_widths), dim=1)
            parts += [layer(vector)[:, None] for layer, vector in zip(self.projections, vectors, strict=True)]
        for number, (attention, item) in enumerate(zip(self.attentions, self.layout.history_items, strict=True)):
            parts.append(self._attended(attention, batch, f"history_{number}", parts[0][:, item])[:, None])
        return parts[0] if len(parts) == 1 else torch.cat([part.to(parts[0].dtype) for part in parts], dim=1)

    def lookup(self, rows: Tensor) -> Tensor:
        """The vectors of these table rows."""
        vectors = super().forward(rows)
        return vectors if self.turnover is None else self.turnover.hold(vectors, rows)

    def _attended(self, attention: Any, batch: Mapping[str, Any], name: str, items: Tensor) -> Tensor:
        def own() -> Tensor:
            return attention(batch[name].with_values(self.lookup(batch[name].values)), items)

        if CONTEXT not in batch:
            return own()
        shared = attention._shared(self.lookup(batch[CONTEXT][name].values), items)
        # One of the two histories is empty, and gives zeros. A traced graph cannot know which.
        return shared + own() if torch.compiler.is_compiling() or len(batch[name].values) else shared

    def _indexed(self, batch: Mapping[str, Any]) -> Tensor:
        vectors, table_rows = self._sums(batch)
        if "index" in batch.get(CONTEXT, ()):
            more_vectors, more_rows = self._sums(batch[CONTEXT])
            vectors, table_rows = vectors + more_vectors, table_rows + more_rows
        return vectors if self.curves is None else self.curves(vectors, table_rows)

    def _sums(self, batch: Mapping[str, Any]) -> tuple[Tensor, Any]:
        """Each field's sum of vectors, and for the curves its sum of table rows: a numeric field has only one."""
        index, fields = batch["index"], self.layout.indexed_fields
        if self.layout.one_per_field:
            return self.lookup(index.values).view(-1, fields, self.dim), index.values.view(-1, fields)
        slots = index.row_ids * fields + batch["field"].values
        values = batch["value"].values if self.weighted else None
        vectors = self.sum_by(index.values, slots, len(index) * fields, values).view(-1, fields, self.dim)
        if self.curves is None and self.turnover is None:
            return vectors, 0
        table_rows = summed_table_rows(self.layout, batch)
        return vectors if self.turnover is None else self.turnover.hold(vectors, table_rows), table_rows


class Turnover(nn.Module):
    """Trains a model for the ids that it has not met yet, in the fields where new ones keep coming.

    Left alone, a field's row for unknown ids learns from the rare ids of training, which new ids are not like. So in
    training, known ids are made unknown as often as new ones come. And that row is held still: the rest of the model
    learns to do without the id, and a new id's own row, which starts as a copy, starts with no habits.
    """

    rates: Tensor
    is_held: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout, rates = layout, torch.tensor(layout.turnover)
        is_held = torch.zeros(2 * len(rates) + 1, dtype=torch.bool)  # the last stands for all other table rows
        is_held[1::2] = rates > 0
        self.register_buffer("rates", rates, persistent=False)
        self.register_buffer("is_held", is_held, persistent=False)

    def forward(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """The batch with some ids hidden. A row's fields share one draw, since a new item also has a new title."""
        if not self.training or _HIDDEN in batch:
            return batch
        index, ids = batch["index"], batch["index"].values
        draws = torch.rand(len(index), device=ids.device)
        if self._layout.one_per_field:
            fields = torch.arange(self._layout.indexed_fields, device=ids.device)
            ids, draws = ids.view(len(index), len(fields)), draws[:, None]
        else:  # a list's further entries have draws of their own
            fields, draws = batch["field"].values.long(), draws[index.row_ids]
            is_further = (fields == fields.roll(1)) & (index.positions > 0)
            draws = torch.where(is_further, torch.rand_like(draws), draws)
        is_hidden = (draws < self.rates[fields]) & (ids != 2 * fields)
        rows = torch.where(is_hidden, (2 * fields + 1).to(ids.dtype), ids).view(-1)
        return {**batch, "index": index.with_values(rows), _HIDDEN: True}

    def hold(self, vectors: Tensor, rows: Tensor) -> Tensor:
        """The vectors of these table rows, with no gradient for the rows that are held still."""
        if not self.training:
            return vectors
        return torch.where(self.is_held[rows.clamp(max=len(self.is_held) - 1)][..., None], vectors.detach(), vectors)


def summed_table_rows(layout: Layout, batch: Mapping[str, Any]) -> Tensor:
    """[rows, indexed fields]: each field's sum of table rows, which for a field with one entry is its table row."""
    index, fields = batch["index"], layout.indexed_fields
    if layout.one_per_field:
        return index.values.view(-1, fields)
    slots, ids = index.row_ids * fields + batch["field"].values, without_padding(index.values.long())
    return slots.new_zeros(len(index) * fields).index_add(0, slots, ids).view(-1, fields)


def table_rows_with_context(layout: Layout, batch: Mapping[str, Any]) -> Tensor:
    """As `summed_table_rows`, with the fields that all of a ranking's candidates share."""
    table_rows = summed_table_rows(layout, batch).long()
    return table_rows + summed_table_rows(layout, batch[CONTEXT]) if "index" in batch.get(CONTEXT, ()) else table_rows


def entry_fields(layout: Layout, batch: Mapping[str, Any]) -> Tensor:
    """The field of each entry of the batch's `index`."""
    return batch["index"].positions if layout.one_per_field else batch["field"].values


class BucketCurves(nn.Module):
    """For each field of ordered buckets, a piecewise linear curve from a bucket's place to a vector."""

    fields: Tensor
    firsts: Tensor
    steps: Tensor
    starts: Tensor

    def __init__(self, layout: Layout, dim: int, std: float) -> None:
        super().__init__()
        fields, firsts, counts = torch.tensor(layout.buckets, device="cpu").T
        buffers = {"fields": fields, "firsts": firsts, "steps": _SEGMENTS / (counts - 1).clamp(min=1)}
        for name, values in (buffers | {"starts": torch.arange(_SEGMENTS)}).items():
            self.register_buffer(name, values.contiguous(), persistent=False)
        self.slopes = nn.Parameter(torch.randn(len(fields), _SEGMENTS, dim) * std)

    def forward(self, vectors: Tensor, table_rows: Tensor) -> Tensor:
        """Adds to [rows, fields, dim] vectors, given their [rows, fields] table rows. A missing number adds nothing."""
        # Fields go first from the start: onnxruntime before 1.32 crashes on a transposed operand of no rows.
        buckets = (table_rows.index_select(1, self.fields) - self.firsts).T.contiguous()[..., None]
        covered = (buckets * self.steps[:, None, None] - self.starts).clamp(0, 1) - 0.5  # how much of each segment
        covered = covered * (buckets >= 0)
        curves = (covered.to(self.slopes.dtype) @ self.slopes).transpose(0, 1)
        return vectors.index_add(1, self.fields, curves.to(vectors.dtype))


def _projection(width: int, dim: int, std: float) -> nn.Linear:
    layer = nn.Linear(width, dim, bias=False)
    nn.init.normal_(layer.weight, std=std / width**0.5)
    return layer
