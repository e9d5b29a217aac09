"""What training settles about the input, and prediction then holds to: the format, the labels and the fields."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from jagline.formats import Chunk
from jagline.formats._chunk import column_key
from jagline.util._errors import JaglineError

VERSION = 2
Kind = Literal["numeric", "categorical", "multi-valued", "time", "hour", "weekday", "vector", "history"]
BUCKETED_KINDS = ("numeric", "time", "hour", "weekday")
ID_KINDS = ("categorical", "multi-valued", "history")
SPARSE_FORMATS = ("libsvm", "libffm", "feed")
LABEL_NAMES = ("label", "click", "clicked", "is_click", "is_clicked", "clk", "target", "y")
CRITEO_COUNTS = tuple(f"I{number}" for number in range(1, 14))
CRITEO_CATEGORIES = tuple(f"C{number}" for number in range(1, 27))
CRITEO_COLUMNS = ("label", *CRITEO_COUNTS, *CRITEO_CATEGORIES)
_FIELD_KEYS_OF_VERSION_1 = ("name", "kind", "separator", "integer_codes", "booleans", "times")


@dataclass(frozen=True)
class Field:
    """One reading of the column `name`. A column may have several, as a timestamp has its hour and its weekday."""

    name: str
    kind: Kind = "multi-valued"
    separator: str = "|"
    """Between the items of a cell that holds a list."""
    integer_codes: bool = False
    """In version 1, `7.0` is `7` in such a field alone."""
    booleans: bool = False
    """The categories are true and false, whose case then makes no difference."""
    times: bool = False
    """The categories are dates or times, which a typed column spells in other ways than a text file."""
    padding: str | None = None
    """An item that only fills lists up to one length."""
    time_format: str | None = None
    width: int = 0
    """Of a vector."""
    item: str | None = None
    """For a history, the column whose ids it lists."""


@dataclass(frozen=True)
class Label:
    name: str
    test: str | None = None
    """How a cell is compared with `positive`: `=`, `>=`, `>`, `<=` or `<`. None for 0/1, yes/no and the like."""
    positive: str | None = None
    negative: str | None = None
    """With `=`, the other value if training had just two. Any third is then a bad row."""


@dataclass(frozen=True, kw_only=True)
class Schema:
    format: str
    fields: tuple[Field, ...]
    """Vectors come after the other kinds, and histories last."""
    labels: tuple[Label, ...] = (Label("label"),)
    group: str | None = None
    weight: str | None = None
    time: str | None = None
    """The column that orders the rows."""
    time_format: str | None = None
    positions: tuple[str, ...] = ()
    """The names of the columns of a file without a header."""
    ignored: dict[str, str] = field(default_factory=dict)
    """Columns of the training file that are not used, and why."""
    version: int = VERSION

    @property
    def indexed(self) -> tuple[Field, ...]:
        """The fields whose table rows make up `index`."""
        return tuple(each for each in self.fields if each.kind not in ("vector", "history"))

    @property
    def field_names(self) -> list[str]:
        """A column's first field has its name, and each other one its kind too."""
        seen: set[str] = set()
        names = []
        for each in self.fields:
            names.append(f"{each.name} ({each.kind})" if each.name in seen else each.name)
            seen.add(each.name)
        return names

    def item_of(self, history: Field) -> int:
        """The number of the field whose ids the history lists."""
        return [(each.name, each.kind) for each in self.fields].index((history.item or "", "categorical"))

    def essence(self) -> "Schema":
        """Without what cannot change the encoded rows: the spelling of names, and unused columns."""

        def key(name: str | None) -> Any:
            return name and column_key(name)

        return replace(
            self,
            fields=tuple(replace(each, name=key(each.name), item=key(each.item)) for each in self.fields),
            labels=tuple(replace(each, name=key(each.name)) for each in self.labels),
            group=key(self.group),
            weight=key(self.weight),
            time=key(self.time),
            ignored={},
        )

    def as_json(self) -> dict[str, Any]:
        """Version 1 keeps its own keys, since its fingerprint is a hash of them."""
        content = asdict(self)
        if self.version > 1:
            return content
        fields = [{key: each[key] for key in _FIELD_KEYS_OF_VERSION_1} for each in content["fields"]]
        kept = {key: content[key] for key in ("format", "group", "positions", "ignored")}
        return kept | {"fields": fields, "label": self.labels[0].name}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Schema":
        content = {"version": 1} | content
        labels = content.pop("labels") if content["version"] > 1 else [{"name": content.pop("label")}]
        return replace(
            cls(**content),
            fields=tuple(Field(**each) for each in content["fields"]),
            labels=tuple(Label(**each) for each in labels),
            positions=tuple(content["positions"]),
        )


def by_position(chunk: Chunk, positions: tuple[str, ...], labels: list[str], *, criteo: bool, labelled: bool) -> Chunk:
    """The chunk with its columns' true names, where the file has none or a Criteo file has its own."""
    if chunk.has_header and not (criteo and len(chunk.columns) in (39, 40) and not chunk.find("I1", "C1")):
        return chunk
    if not positions:
        raise JaglineError(
            f"{chunk.file} seems to have no header line, unlike the first training file; add one, or name its columns "
            "with --columns"
        )
    old = list(chunk.columns)
    while len(old) > len(positions) and not any(chunk.text(old[-1]).to_pylist()):  # rows end in a separator
        old.pop()
    new = [name for name in positions if name not in labels or len(old) >= len(positions)]
    if len(old) != len(new):
        raise JaglineError(
            f"{chunk.where(0)}: rows have {len(old)} columns and no header, but {len(positions)} are expected, "
            f"or {len(positions) - len(labels)} without the label; check that this is the right file and --format"
        )
    if labelled and len(new) < len(positions):
        raise JaglineError(
            f"{chunk.file} has {len(old)} columns and so no label, which training and evaluation need; "
            "it can be used with jagline predict"
        )
    pairs = list(zip(old, new, strict=True))
    marks = {name: chunk.decimal_marks[was] for was, name in pairs if was in chunk.decimal_marks}
    return replace(chunk, columns={name: chunk.columns[was] for was, name in pairs}, decimal_marks=marks)
