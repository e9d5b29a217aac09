"""`Layout`: what a model must know of encoded rows."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The shape of the batches that a `Features` gives. Its fields are those of `index`, then vectors, then histories.

    Args:
        table_rows: The rows of the one table that all fields share.
        indexed_fields: How many fields have their table rows in the batch's `index`, a `Ragged`.
        one_per_field: Each row has each of those fields once, in order. Otherwise the batch has `field` and `value`
            for each entry of `index`.
        buckets: For each field of ordered buckets: its number, its first table row, and how many rows it has.
        vector_widths: The widths of the vectors, which stand side by side in the batch's `vectors`.
        history_items: For each history, `history_0` and so on, the number of its item's field.
    """

    table_rows: int
    indexed_fields: int
    one_per_field: bool
    buckets: tuple[tuple[int, int, int], ...] = ()
    vector_widths: tuple[int, ...] = ()
    history_items: tuple[int, ...] = ()
    _lineage: tuple[str, ...] = field(default=(), compare=False, repr=False)  # of the vocabulary, for `fit` to check

    @property
    def fields(self) -> int:
        """The number of fields of all kinds."""
        return self.indexed_fields + len(self.vector_widths) + len(self.history_items)
