"""`Field`: what every kind of column provides."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

import numpy as np
import pyarrow as pa

from jagline.util._errors import JaglineError

if TYPE_CHECKING:
    from jagline.features._options import FeatureOptions
    from jagline.features._samples import ColumnSample
    from jagline.formats._chunk import Chunk

KINDS: dict[str, type[Field]] = {}
IDS_IN_A_PIECE = 1 << 15


class NotPlain(Exception):
    """Cells that `Field.parse_values` leaves to `Field.parse`."""


class Tally(Protocol):
    """What a field gathers from the training rows. The tallies of separate files merge into that of them all."""

    def add(self, values: np.ndarray, row_keys: np.ndarray) -> None: ...

    def merge(self, other: Self) -> None: ...


def in_pieces(ids: pa.Array, rows: Any) -> Iterator[dict[str, int]]:
    """For `Slot.id_pieces`. There is at least one piece."""
    for start in range(0, max(1, len(ids)), IDS_IN_A_PIECE):
        piece = slice(start, start + IDS_IN_A_PIECE)
        yield dict(zip(ids[piece].to_pylist(), rows[piece].tolist(), strict=True))


@dataclass(frozen=True)
class Slot:
    """A field's place in the table that all fields share.

    Args:
        missing: Its row for a missing cell. The next row is for unknown ids.
        first: The first of its own `table_rows`.
        look_up: The table rows of ids' keys, given the row for a missing id.
        id_pieces: Its vocabulary, from each id's text to its table row, in pieces, since it may have millions.
    """

    missing: int
    first: int
    look_up: Callable[[np.ndarray, Any], np.ndarray]
    id_pieces: Callable[[], Iterable[dict[str, int]]]

    def ids(self, most: int | None = None) -> dict[str, int]:
        """The vocabulary whole, or its first ids."""
        return dict(islice((pair for piece in self.id_pieces() for pair in piece.items()), most))

    @property
    def unknown(self) -> int:
        return self.missing + 1


@dataclass(frozen=True, kw_only=True)
class Field:
    """One reading of the column `name`. A column may have several, as a timestamp has its hour and its weekday.

    A cell goes through `parse`, `derive` and `encode`. The dataclass's attributes are all that is saved, so they are
    JSON values, tuples, or dataclasses that have a default. `Bucketed` and `IdField` do most of the work:

        @dataclass(frozen=True, kw_only=True)
        class Percent(Bucketed):
            kind = "percent"

            @classmethod
            def guess(cls, sample):
                return [cls(name=sample.name)] if share(sample.cells, "%$") == 1 else []

            def parse(self, chunk, name):
                return pc.utf8_rtrim(chunk.text(name), "%").cast("float64").to_numpy()

    Attributes:
        kind: Its name in saved features and in messages.
        option: The field of `FeatureOptions` that lists columns of this kind, if there is one.
        precedence: Kinds are asked to `guess` in this order, and the first to answer gets the column.
        place: Where its values go in a batch: in `index`, in `vectors`, or in a `history` of their own.
        is_list: A cell gives any number of values.
        steps: How it is encoded, in words, for those who serve an export without jagline.
    """

    name: str

    kind: ClassVar[str]
    option: ClassVar[str] = ""
    precedence: ClassVar[int] = 0
    place: ClassVar[Literal["index", "vectors", "history"]] = "index"
    is_list: ClassVar[bool] = False
    steps: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    @classmethod
    def guess(cls, sample: ColumnSample) -> list[Field]:
        """The column's fields if it is of this kind, and otherwise none."""
        return []

    @classmethod
    def named(cls, sample: ColumnSample) -> Self:
        """The field of a column that the user listed in `option`."""
        return cls(name=sample.name)

    def parse(self, chunk: Chunk, name: str) -> Any:
        """The column's cells. It is parsed once, by its first field, and cells that cannot be read are rejected."""
        raise NotImplementedError

    def parse_values(self, cells: list[Any]) -> Any:
        """A quicker `parse` for a service's few dicts. It raises `NotPlain` at any unusual or bad cell."""
        raise NotPlain

    def derive(self, parsed: Any) -> Any:
        """This field's values, from the parsed column."""
        return parsed

    def values(self, parsed: Any) -> tuple[Any, Any]:
        """What `derive` gives, as a column of parsed rows. For ids that is their keys, and second comes their text."""
        values = self.derive(parsed)
        return (
            pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.ndim == 2 else values
        ), None

    @property
    def sampled_width(self) -> int:
        """How many numbers of a row its tally samples."""
        return 0

    def tally(self, sampled_width: int) -> Tally | None:
        """What `fit` needs. `sampled_width` is that of all the fields in its place, which share a budget."""
        return None

    def fit(self, tally: Any, rows: int, options: FeatureOptions) -> Self:
        """The field with what it learns from its tally of all the training rows."""
        return self

    @property
    def table_rows(self) -> int:
        """How many rows of the table are its own, besides those of the vocabulary."""
        return 0

    def encode(self, values: np.ndarray, slot: Slot) -> np.ndarray:
        """The values as the model takes them: int32 table rows, or for the place `vectors` float32 [rows, width]."""
        raise NotImplementedError

    def coarsened(self, values: np.ndarray, slot: Slot) -> np.ndarray:
        """Values that `encode` as these do, and tell no more than that. An export's side tables hold them."""
        return values

    def to_onnx(self, graph: Any, slot: Slot) -> str:
        """Add nodes from the raw column to what `encode` gives, as [rows, values] with -1 for padding."""
        raise JaglineError(f"{self.name} is a {self.kind} column, which ONNX cannot read; leave out --raw")

    def raw_sample(self, rng: np.random.Generator, count: int, slot: Slot) -> np.ndarray:
        """Made-up cells for the input of `to_onnx`, spelt as training spelt them, with unknown and missing ones."""
        raise NotImplementedError

    def row_names(self, slot: Slot) -> dict[int, str] | None:
        """What each of its table rows stands for, if a cell has one row and that can be said in words."""
        return None

    def describe(self) -> str:
        return self.name


def from_json(kind: Any, content: Mapping[str, Any]) -> Any:
    """A dataclass from those of these JSON values that it has."""
    values = {}
    for each in (each for each in fields(kind) if each.name in content):
        value = content[each.name]
        value = from_json(type(each.default), value) if is_dataclass(each.default) else value
        values[each.name] = tuple(value) if isinstance(value, list) else value
    return kind(**values)
