"""What was made of the input, in words."""

import textwrap
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._encoder import Encoder
from jagline.features._schema import SPARSE_FORMATS, Field, Label
from jagline.formats._chunk import column_key
from jagline.util._errors import JaglineError

_NAMES_SHOWN = 60
_TITLES = {"time": "times", "numeric": "numeric", "categorical": "categorical", "multi-valued": "multi-valued"}
_TITLES |= {"vector": "vectors", "history": "histories"}


def describe(encoder: Encoder) -> str:
    schema = encoder.schema
    if encoder.hash_buckets:
        ids = f"ids hashed into {encoder.hash_buckets:,} rows"
    else:
        ids = f"{len(encoder.vocabulary):,} ids in the vocabulary"
    count = "1 field" if len(schema.fields) == 1 else f"{len(schema.fields)} fields"
    lines = [f"format {schema.format}: {count}, {ids}"]
    if schema.format in SPARSE_FORMATS:
        if schema.group:
            lines.append(_listing("group", [schema.group]))
        if schema.format == "feed" and len(schema.fields) == 1:
            lines.append("  to give the features their fields, pass --feature-index FILE")
        return "\n".join([*lines, "  if the format is wrong, pass --format"])
    listings = {"label": list(map(_label, schema.labels))}
    for title, name in (("weight", schema.weight), ("group", schema.group), ("ordered by", schema.time)):
        listings[title] = [name] if name else []
    for kind, title in _TITLES.items():
        listings[title] = [_field(each) for each in schema.fields if each.kind == kind]
    listings["ignored"] = [f"{name} ({reason})" for name, reason in schema.ignored.items()]
    lines += [_listing(title, names) for title, names in listings.items() if names]
    flags = "--label, --numeric, --categorical, --multi-valued, --vector, --time-column, --ignore"
    return "\n".join([*lines, f"  to correct this: {flags}"])


def value_names(encoder: Encoder, column: str, ids: Callable[[], pa.Table]) -> tuple[int, dict[int, str]]:
    """The number of the column's field, and what each of that field's table rows stands for."""
    single = {
        column_key(each.name): (number, each) for number, each in reversed(list(enumerate(encoder.schema.fields)))
    }
    number, field = single.get(column_key(column), (0, None))
    if field is None or field.kind not in ("categorical", "numeric"):
        raise JaglineError(
            f"encoded rows, such as a run's test split, keep the values of categorical and numeric columns alone, and "
            f"{column!r} is none of these; give the raw files"
        )
    names = {2 * number: "", 2 * number + 1: "(unknown or rare)"}
    if field.kind == "categorical":
        own = ids().filter(pc.field("field") == encoder.schema.field_names[number])
        return number, names | dict(zip(own["row"].to_pylist(), own["id"].to_pylist(), strict=True))
    first, edges = encoder.buckets[number]
    lowest = f"below {edges[0]:g}" if len(edges) else "any number"
    return number, names | {first: lowest} | {first + 1 + place: f"from {edge:g}" for place, edge in enumerate(edges)}


def _label(label: Label) -> str:
    return label.name if label.test is None else f"{label.name} (positive if {label.test} {label.positive})"


def _field(field: Field) -> str:
    if field.kind == "vector":
        return f"{field.name} ({field.width} numbers)"
    if field.kind not in ("multi-valued", "history"):
        return field.name
    item = f"of {field.item}, " if field.item else ""
    padding = f", without the padding {field.padding}" if field.padding else ""
    return f"{field.name} ({item}split at {field.separator!r}{padding})"


def _listing(title: str, names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    text = ", ".join(names[:_NAMES_SHOWN]) + more
    return textwrap.fill(text, 100, initial_indent=f"  {title + ':':14}", subsequent_indent=" " * 16)
