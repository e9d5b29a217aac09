"""Items' categories from a JSON map, a table or Amazon's metadata."""

import ast
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.features._spelling import Spelling
from jagline.formats import BadRows, Chunk, InputFile, read_lines, read_table
from jagline.formats._chunk import column_key
from jagline.formats._json import parse_json
from jagline.formats._roles import CATEGORY, HISTORY, ITEM, TAGS, USER
from jagline.interactions._layouts import (
    ROLES,
    LogChunk,
    item_notation,
    names_for,
    required_ids,
    sample_of,
    say_unused,
    without_positions,
)
from jagline.interactions._lists import lengths_of
from jagline.interactions._options import LogOptions

_NO_CATEGORY = "(no genres listed)"  # MovieLens's empty cell
_NO_RECORD = "this is not a record of plain values with an item, such as 'asin', or it is past a limit on size"


def read_categories(file: InputFile, inputs: LogOptions, spelling: Spelling, bad_rows: BadRows) -> Iterator[pa.Table]:
    """Tables of (item, category) pairs, with items in the log's `spelling`. A notice names the other columns."""
    # Positions and --columns are meant for the log, except for --category-column and a list of names with no user.
    inputs = without_positions(inputs, [role for role in ROLES if role is not CATEGORY])
    if {*map(column_key, file.columns)} & {*map(column_key, names_for(inputs, USER, HISTORY))}:
        file.columns = ()
    notation, described = item_notation(file, inputs), False
    if notation == "map":
        yield _from_records(_read_map(file).items(), inputs, spelling)
        return
    unused: dict[str, None] = {}
    if notation == "python":
        for chunk in read_lines(file, bad_rows=bad_rows):
            described = True
            yield _from_records(_python_records(chunk, inputs, unused), inputs, spelling)
    for chunk in _table(file, inputs, bad_rows) if notation is None else ():
        columns = LogChunk(chunk, inputs)
        item = columns.find(ITEM) or chunk.find("id") or (None if chunk.has_header else "column_1")
        item = item or columns.require(ITEM, "Give its column of items that name in the header")
        if category := columns.item_categories():
            described = True
            yield pairs_in(chunk, required_ids(chunk, item, spelling), category, inputs)
        elif not chunk.has_header:
            raise JaglineError(
                f"{file.name} has no header with the names 'item' and 'category'. Add one or, if the items are in the "
                f"first column, say where the categories are, as in --category-column {list(chunk.columns)[-1]}"
            )
        elif not chunk.has_optional_keys:
            columns.require(CATEGORY)
        unused |= dict.fromkeys(name for name in chunk.columns if name not in (item, category))
    if not described:
        raise JaglineError(f"{file.name} gives no categories; if it has such a column, pass --category-column")
    say_unused(file.name, unused)


def pairs_in(chunk: Chunk, items: pa.Array, column: str, inputs: LogOptions) -> pa.Table:
    """The (item, category) pairs of a column whose cells are lists, or text such as `a|b`."""
    lists = Spelling().lists(chunk, column, "|").filter(chunk.usable)
    items = items.filter(chunk.usable)
    if pc.any(pc.starts_with(pc.list_flatten(lists), "[")).as_py():  # JSON's lists within lists
        nested = ([_decoded(name) for name in names] for names in lists.to_pylist())
        return _from_records(zip(items.to_pylist(), nested, strict=True), inputs, Spelling(nulls=()))
    return _pairs(items, lists, inputs)


def _table(file: InputFile, inputs: LogOptions, bad_rows: BadRows) -> Iterator[Chunk]:
    """A first line is a header only if it names the items or the categories. As a row, it would match no item."""
    lines = sample_of(partial(read_lines, file))
    if lines is not None and pc.all(pc.match_substring_regex(lines.text("line"), r"^\w+::.*::")).as_py():
        return map(_as_movies, read_table(file, separator="::", header=False, bad_rows=bad_rows))
    table = partial(read_table, file, expected=[*names_for(inputs, *ROLES, TAGS), "id"])
    sample, names = sample_of(partial(table, header=True)), names_for(without_positions(inputs), ITEM, CATEGORY, TAGS)
    return table(header=sample is not None and sample.find(*names, "id") is not None, bad_rows=bad_rows)


def _as_movies(chunk: Chunk) -> Chunk:
    """MovieLens's movies.dat has the item first and the genres last."""
    first, *_, last = chunk.columns
    return replace(
        chunk, columns={{first: "item", last: "genres"}.get(name, name): cells for name, cells in chunk.columns.items()}
    )


def _read_map(file: InputFile) -> dict[str, Any]:
    content = parse_json(file.read_text(), file.name)
    if not isinstance(content, dict):
        raise JaglineError(f"{file.name} is not a JSON map from items to categories; correct it or --items")
    for item, categories in content.items():
        if isinstance(categories, dict):
            raise JaglineError(f"{file.name}: item {item!r} has an object; give each item a category or a list of them")
    return content


def _python_records(chunk: Chunk, inputs: LogOptions, unused: dict[str, None]) -> Iterator[tuple[Any, Any]]:
    """Amazon's metadata of 2014 is written as Python literals. They are parsed, and nothing in them is run."""
    item_names, category_names = names_for(inputs, ITEM), names_for(inputs, CATEGORY)
    for row, line in enumerate(chunk.text("line").to_pylist()):
        record = _literal(line)
        if not isinstance(record, dict) or not (items := [record[name] for name in item_names if name in record]):
            chunk.bad_rows.add(chunk.where(row), _NO_RECORD)
        else:
            unused |= dict.fromkeys(name for name in record if name not in item_names and name not in category_names)
            yield items[0], next((record[name] for name in category_names if name in record), None)


def _literal(text: str) -> Any:
    """Parse a Python literal, or return None. The value passes through JSON, whose limits on size then apply."""
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError, JaglineError):
        with warnings.catch_warnings(action="ignore"):  # stray backslashes in titles
            value = ast.literal_eval(text)
        return parse_json(json.dumps(value, default=str), "")
    return None


def _decoded(name: str) -> Any:
    inner = _literal(name) if name.startswith("[") else None
    return name if inner is None else inner


def _from_records(records: Iterable[tuple[Any, Any]], inputs: LogOptions, spelling: Spelling) -> pa.Table:
    items, lists = [], []
    for item, categories in records:
        items.append(_text(item))
        lists.append([name for name in _leaves(categories) if name])
    return _pairs(spelling.normalize(pa.array(items, pa.string())), pa.array(lists, pa.list_(pa.string())), inputs)


def _leaves(value: Any) -> Iterable[str]:
    if isinstance(value, list):
        return chain.from_iterable(map(_leaves, value))
    return [] if value is None else map(_text, str(value).split("|"))


def _text(value: Any) -> str:
    return str(value).strip()


def _pairs(items: pa.Array, lists: pa.Array, inputs: LogOptions) -> pa.Table:
    lengths = lengths_of(lists)
    owners = items.take(np.repeat(np.arange(len(items)), lengths))
    pairs = pa.table({"item": owners, "category": Spelling().normalize(lists.flatten())})
    if inputs.categories == "last":
        pairs = pairs.take(np.cumsum(lengths)[lengths > 0] - 1)
    return pairs.filter(pc.invert(pc.is_in(pairs["category"], pa.array(["", _NO_CATEGORY]))))
