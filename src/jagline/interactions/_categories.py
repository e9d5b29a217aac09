"""Items' categories from a JSON map, a table or Amazon's metadata."""

import ast
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import BadRows, Chunk, InputFile, read_lines, read_table
from jagline.formats._ids import as_ids
from jagline.formats._json import parse_json
from jagline.interactions._columns import Columns, all_names, names_for, without_positions
from jagline.interactions._layouts import first_chunk, item_notation
from jagline.interactions._lists import lengths_of
from jagline.interactions._options import Inputs

_NO_CATEGORY = "(no genres listed)"  # MovieLens's empty cell
_NO_RECORD = "this is not a record of plain values with an item, such as 'asin', or it is past a limit on size"


def read_categories(file: InputFile, inputs: Inputs, bad_rows: BadRows) -> Iterator[pa.Table]:
    """Tables of (item, category) pairs."""
    inputs = without_positions(inputs, ("user", "item", "time", "rating", "history", "label"))
    file.columns = ()  # as those positions do, --columns describes the interactions
    notation = item_notation(file, inputs)
    if notation == "map":
        yield _from_records(_read_map(file).items(), inputs)
    elif notation == "python":
        for chunk in read_lines(file, bad_rows=bad_rows):
            yield _from_records(_python_records(chunk, inputs), inputs)
    else:
        described = False
        for chunk in _table(file, inputs, bad_rows):
            columns = Columns(chunk, inputs)
            items = columns.ids(columns.find("item") or chunk.find("id") or columns.require("item"))
            if name := columns.item_categories():
                described = True
                yield pairs_in(chunk, items, name, inputs)
            elif not chunk.has_optional_keys:
                columns.require("category")
        if not described:
            raise JaglineError(f"{file.name} gives no categories; if it has such a column, pass --category-column")


def pairs_in(chunk: Chunk, items: pa.Array, column: str, inputs: Inputs) -> pa.Table:
    """The pairs of a column whose cells are lists, or text such as `a|b`."""
    lists = chunk.lists(column, "|").filter(chunk.usable)
    items = items.filter(chunk.usable)
    if pc.any(pc.starts_with(pc.list_flatten(lists), "[")).as_py():  # lists within lists, or lists written into cells
        nested = ([_decoded(name) for name in names] for names in lists.to_pylist())
        return _from_records(zip(items.to_pylist(), nested, strict=True), inputs)
    return _pairs(items, lists, inputs)


def _table(file: InputFile, inputs: Inputs, bad_rows: BadRows) -> Iterator[Chunk]:
    with suppress(JaglineError):  # Parquet has no lines
        sample = first_chunk(lambda **options: read_lines(file, **options))
        if sample is not None and pc.all(pc.match_substring_regex(sample.text("line"), r"^\w+::.*::")).as_py():
            return map(_as_movies, read_table(file, separator="::", header=False, bad_rows=bad_rows))
    return read_table(file, header=True, expected=[*all_names(inputs), "id", "tags"], bad_rows=bad_rows)


def _as_movies(chunk: Chunk) -> Chunk:
    first, *_, last = chunk.columns.values()
    chunk.columns = {"item": first, "genres": last}
    return chunk


def _read_map(file: InputFile) -> dict[str, Any]:
    content = parse_json(file.read_text(), file.name)
    if not isinstance(content, dict):
        raise JaglineError(f"{file.name} is not a JSON map from items to categories; correct it or --items")
    for item, categories in content.items():
        if isinstance(categories, dict):
            raise JaglineError(f"{file.name}: item {item!r} has an object; give each item a category or a list of them")
    return content


def _python_records(chunk: Chunk, inputs: Inputs) -> Iterator[tuple[Any, Any]]:
    """Amazon's metadata of 2014 is written as Python literals. They are parsed, and nothing in them is run."""
    item_names, category_names = names_for("item", inputs), names_for("category", inputs)
    for row, line in enumerate(chunk.text("line").to_pylist()):
        record = _literal(line)
        if not isinstance(record, dict) or not (items := [record[name] for name in item_names if name in record]):
            chunk.bad_rows.add(chunk.where(row), _NO_RECORD)
        else:
            yield items[0], next((record[name] for name in category_names if name in record), None)


def _literal(text: str) -> Any:
    """None unless the text is plain values. They pass through JSON to meet its limits."""
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError, JaglineError):
        with warnings.catch_warnings(action="ignore"):  # stray backslashes in titles
            value = ast.literal_eval(text)
        return parse_json(json.dumps(value, default=str), "")
    return None


def _decoded(name: str) -> Any:
    inner = _literal(name) if name.startswith("[") else None
    return name if inner is None else inner


def _from_records(records: Iterable[tuple[Any, Any]], inputs: Inputs) -> pa.Table:
    items, lists = [], []
    for item, categories in records:
        items.append(_text(item))
        lists.append([name for name in _leaves(categories) if name])
    return _pairs(pa.array(items, pa.string()), pa.array(lists, pa.list_(pa.string())), inputs)


def _leaves(value: Any) -> Iterable[str]:
    if isinstance(value, list):
        return chain.from_iterable(map(_leaves, value))
    return [] if value is None else map(_text, str(value).split("|"))


def _text(value: Any) -> str:
    return str(value).strip()


def _pairs(items: pa.Array, lists: pa.Array, inputs: Inputs) -> pa.Table:
    lengths = lengths_of(lists)
    owners = items.take(np.repeat(np.arange(len(items)), lengths))
    pairs = pa.table({"item": as_ids(owners), "category": as_ids(lists.flatten())})
    if inputs.categories == "last":
        pairs = pairs.take(np.cumsum(lengths)[lengths > 0] - 1)
    return pairs.filter(pc.not_equal(pairs["category"], _NO_CATEGORY))
