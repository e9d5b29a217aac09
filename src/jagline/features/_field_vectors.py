"""`FieldVectors`: the first layer of a model on `Features`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jagline.features._encoder import CONTEXT, Layout
from jagline.nn import CandidateAttention
from jagline.tables._embedding import Embedding

_SEGMENTS = 8


class FieldVectors(Embedding):
    """A table that turns a batch of `Features` into a vector for each field: [rows, fields, dim].

    A field with several entries gets their sum. A vector goes through a linear layer. A history shares its item's rows,
    and is pooled by the item's attention to its real entries.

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
        self.curves = BucketCurves(layout, dim, std) if smooth and layout.buckets else None
        self.projections = nn.ModuleList(_projection(width, dim, std) for width in layout.vector_widths)
        self.attentions = nn.ModuleList(CandidateAttention(dim) for _ in layout.history_items)

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        parts = [self._indexed(batch)] if self.layout.indexed_fields else []
        if self.layout.vector_widths:
            vectors = batch["vectors"].split(list(self.layout.vector_widths), dim=1)
            parts += [layer(vector)[:, None] for layer, vector in zip(self.projections, vectors, strict=True)]
        for number, (attention, item) in enumerate(zip(self.attentions, self.layout.history_items, strict=True)):
            history = batch[f"history_{number}"]
            pooled = attention(history.with_values(self.lookup(history.values)), parts[0][:, item])
            if CONTEXT in batch:  # one of the two histories is empty
                shared = self.lookup(batch[CONTEXT][f"history_{number}"].values)
                pooled = pooled + attention._shared(shared, parts[0][:, item])  # type: ignore[operator]
            parts.append(pooled[:, None])
        return parts[0] if len(parts) == 1 else torch.cat([part.to(parts[0].dtype) for part in parts], dim=1)

    def lookup(self, rows: Tensor) -> Tensor:
        """The vectors of these table rows."""
        return super().forward(rows)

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
        if self.curves is None:
            return vectors, 0
        return vectors, slots.new_zeros(len(index) * fields).index_add(0, slots, index.values.long()).view(-1, fields)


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
