"""What training settles about the input, and prediction then holds to: the format, the label and the fields."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jagline import JaglineError
from jagline.formats import Chunk, column_key

Kind = Literal["numeric", "categorical", "multi-valued"]

SPARSE_FORMATS = ("libsvm", "libffm", "feed")
LABEL_NAMES = ("label", "click", "clicked", "is_click", "is_clicked", "clk", "target", "y")


CRITEO_COUNTS = tuple(f"I{number}" for number in range(1, 14))
CRITEO_CATEGORIES = tuple(f"C{number}" for number in range(1, 27))
CRITEO_COLUMNS = ("label", *CRITEO_COUNTS, *CRITEO_CATEGORIES)


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind = "multi-valued"
    separator: str = "|"
    """Between the items of a multi-valued cell."""
    integer_codes: bool = False
    """Some categories are whole numbers, so that `7.0`, as pandas may write it, is `7`."""
    booleans: bool = False
    """The categories are true and false, whose case then makes no difference."""
    times: bool = False
    """The categories are dates or times, which a typed column spells in other ways than a text file."""


@dataclass(frozen=True, kw_only=True)
class Schema:
    format: str
    fields: tuple[Field, ...]
    label: str = "label"
    group: str | None = None
    positions: tuple[str, ...] = ()
    """The names of the columns of a file without a header."""
    ignored: dict[str, str] = field(default_factory=dict)
    """Columns of the training file that are not used, and why."""

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Schema":
        fields = tuple(Field(**described) for described in content["fields"])
        return replace(cls(**content), fields=fields, positions=tuple(content["positions"]))

    def essence(self) -> "Schema":
        """Without what cannot change the encoded rows: the spelling of names, and unused columns."""
        fields = tuple(replace(each, name=column_key(each.name)) for each in self.fields)
        group = self.group and column_key(self.group)
        return replace(self, fields=fields, label=column_key(self.label), group=group, ignored={})


def with_names(chunk: Chunk, positions: tuple[str, ...], label: str, *, need_label: bool) -> Chunk:
    """A chunk of a file without a header, its columns named by position. The label's column may be left out."""
    old = list(chunk.columns)
    while len(old) > len(positions) and not any(chunk.text(old[-1]).to_pylist()):  # rows end in a separator
        old.pop()
    new = [name for name in positions if name != label or len(old) >= len(positions)]
    if len(old) != len(new):
        raise JaglineError(
            f"{chunk.where(0)}: rows have {len(old)} columns and no header, but {len(positions)} are expected, "
            f"or {len(positions) - 1} without the label; check that this is the right file and --format"
        )
    if need_label and len(new) < len(positions):
        raise JaglineError(
            f"{chunk.file} has {len(old)} columns and so no label, which training and evaluation need; "
            "it can be used with jagline predict"
        )
    pairs = list(zip(old, new, strict=True))
    marks = {name: chunk.decimal_marks[was] for was, name in pairs if was in chunk.decimal_marks}
    return replace(chunk, columns={name: chunk.columns[was] for was, name in pairs}, decimal_marks=marks)
