"""The file that gives the feature ids of feed rows their fields: lines such as `city<BEL>paris<TAB>17`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats import Chunk, input_files, read_lines
from jagline.formats._keys import KeyIndex
from jagline.util._errors import JaglineError

MAX_FIELDS = 10_000
UNLISTED = "(not in the feature index)"

_LINE = r"^(?P<field>[^\x07\t]*)(?:\x07.*)?\t *0*(?P<id>[0-9]{1,20})$"


@dataclass(frozen=True, eq=False)
class FieldLookup:
    """The field of each number: of a feature id in feed rows, or of a field's own number in libffm."""

    numbers: np.ndarray
    fields: np.ndarray

    @classmethod
    def empty(cls) -> "FieldLookup":
        return cls(np.empty(0, np.uint64), np.empty(0, np.int16))

    def find(self, numbers: np.ndarray) -> np.ndarray:
        """int16 fields, with -1 for a number that is not listed."""
        return self._fields_or_none[self._index.find(numbers)]

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.numbers)

    @cached_property
    def _fields_or_none(self) -> np.ndarray:
        return np.append(self.fields, np.int16(-1))


def read_feature_index(path: Path) -> tuple[list[str], FieldLookup]:
    """The fields in order of first appearance, and the field of each id."""
    names: dict[str, int] = {}
    pieces = [_parse(chunk, names) for file in input_files(path) for chunk in read_lines(file)]
    if not pieces:
        raise JaglineError(f"the feature index {path} is empty")
    ids, fields = (np.concatenate(column) for column in zip(*pieces, strict=True))
    order = np.argsort(ids, kind="stable")
    ids, fields = ids[order], fields[order]
    repeats = np.append(False, ids[1:] == ids[:-1])
    if (conflicts := repeats & (fields != np.roll(fields, 1))).any():
        raise JaglineError(f"the feature index {path} puts id {ids[conflicts][0]} in two fields; keep one")
    return list(names), FieldLookup(ids[~repeats], fields[~repeats])


def _parse(chunk: Chunk, names: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
    parts = pc.extract_regex(chunk.columns["line"], _LINE)
    digits = parts.field("id")
    wrong = pc.or_(parts.is_null(), pc.greater(pc.utf8_lpad(digits, 20, "0"), str(2**64 - 1)))
    if pc.any(wrong).as_py():
        raise JaglineError(
            f"{chunk.where(pc.index(wrong, True).as_py())}: a line of a feature index is a field's name, "
            "a BEL byte (0x07), a value, a tab and an id below 2^64; correct it or --feature-index"
        )
    encoded = parts.field("field").dictionary_encode()
    numbers = [names.setdefault(name, len(names)) for name in encoded.dictionary.to_pylist()]
    if len(names) > MAX_FIELDS:
        raise JaglineError(f"{chunk.file} names over {MAX_FIELDS:,} fields; end each field's name with a BEL byte")
    return digits.cast(pa.uint64()).to_numpy(), np.array(numbers, np.int16)[encoded.indices.to_numpy()]
