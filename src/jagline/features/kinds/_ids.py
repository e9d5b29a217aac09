"""The kinds whose cells are ids: categories, lists and histories. They all share one vocabulary."""

import json
import re
import string
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import ColumnSample, matches, share
from jagline.features._spelling import (
    Spelling,
    as_lists,
    flat,
    guess_padding,
    guess_separator,
    is_printed,
    sampled_lists,
    separator_of,
    shaped_like,
)
from jagline.features.kinds._field import Field, NotPlain, Slot
from jagline.formats._chunk import Chunk, column_key
from jagline.formats._input_file import MAX_ROW_ENTRIES
from jagline.formats._keys import hash_text
from jagline.formats._memory import json_value
from jagline.util._errors import JaglineError
from jagline.util._messages import say

MISSING_KEY, _UNKNOWN_KEY = 0, 1
# Substitutions that give a time one spelling, whether a typed column or a text file held it.
_TIME_SPELLINGS = (
    (r"^(.{10})T([0-9])", r"\1 \2"),
    (r"( [0-9:.]+[-+][0-9]{2}):([0-9]{2})$", r"\1\2"),
    (r"( [0-9:.]+)(Z|\+0000)$", r"\1"),
    (r"(:[0-9]{2}(\.[0-9]*[1-9])?)\.?0*([-+][0-9]{4})?$", r"\1\3"),
    (r"( [0-9]{2}:[0-9]{2}):00([-+]|$)", r"\1\2"),
    (r" 00:00$", ""),
)
_PRINTED_LIST = re.compile(r"""(?s)(\w*\(?[\[{(])\s*(np\.\w+\()?(['"]?)[^\s\]})].*?(\][^\]]*|[})])""")
_MARKS_OF_PRINTING = re.compile(r"""[][{}()'"]""")
_MARKS_OF_LISTS = re.compile(r"[][{}]")
_SAMPLED_IDS = 20
_SHAPE = str.maketrans(string.ascii_letters + string.digits, "a" * 52 + "9" * 10)


@dataclass(frozen=True, kw_only=True)
class IdField(Field):
    """A field whose `derive` gives the text of ids, or lists of it. Their keys are counted for the vocabulary.

    Args:
        numeral: How training wrote an id of digits as a float, such as `.1f` for `7.0`. A raw export reads that too.
        no_break: Training had no-break spaces, which a raw export then reads too.
        examples: Training cells of different shapes, to check a raw export on. They are kept with the ids' text.
    """

    spelling: Spelling = Spelling()
    numeral: str = ""
    no_break: bool = False
    examples: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def id_column(self) -> str:
        """The column whose ids these are."""
        return self.name

    @cached_property
    def seed(self) -> int:
        """Of its ids' hashes, which keeps columns apart. A history has its item column's."""
        return int(hash_text(pa.array([column_key(self.id_column)]))[0])

    def values(self, parsed: Any) -> tuple[Any, pa.Array]:
        text = self.derive(parsed)
        return shaped_like(text, hash_text(flat(text), self.seed, empty=MISSING_KEY)), text

    def encode(self, values: np.ndarray, slot: Slot) -> np.ndarray:
        return slot.look_up(values, np.int32(slot.missing))

    def coarsened(self, values: np.ndarray, slot: Slot) -> np.ndarray:
        return np.where(self.encode(values, slot) == slot.unknown, np.uint64(_UNKNOWN_KEY), values)

    def row_names(self, slot: Slot) -> dict[int, str] | None:
        return None if self.is_list else {row: text for text, row in slot.ids().items()}

    def _rows_by_spelling(self, known: dict[str, int], slot: Slot, missing: int) -> dict[str, int]:
        """The table row of each spelling that a raw export reads, for a piece of the vocabulary."""
        numbers = {text: row for text, row in known.items() if _is_whole(text)}
        if self.spelling.digits:
            padded = (text for text in list(numbers) if len(text) == self.spelling.digits)
            numbers |= {text.lstrip("0") or "0": known[text] for text in padded}
        rows = {each: row for text, row in (numbers | known).items() for each in self._other_spellings(text)}
        rows |= numbers | known | {"": missing}
        if self.spelling.lower_case:
            rows |= {spell(text): row for text, row in known.items() for spell in (str.title, str.upper)}
        return rows | {word: rows.get(own, slot.unknown) for word, own in self.spelling.aliases.items()}

    def _other_spellings(self, text: str) -> list[str]:
        """How else training may have written an id, the likeliest first."""
        if not text.isascii():
            return [unicodedata.normalize("NFD", text), *([text.replace(" ", "\u00a0")] * self.no_break)]
        if not (self.numeral and _is_whole(text) and len(text) < 16):
            return [text.replace(" ", "\u00a0")] * self.no_break
        # R writes as few digits as it can, so its ids have no one format.
        formats = [self.numeral, *([".0e", ".1e", ".2e", ".3e", ".4e"] * self.numeral.endswith("e"))]
        return [each for spec in formats if str(int(float(each := format(float(text), spec)))) == text]

    def _as_written(self, text: str) -> str:
        return next(iter(self._other_spellings(text)), text) if self.numeral else text

    def _sampled_ids(self, slot: Slot) -> list[str]:
        known = map(self._as_written, slot.ids(_SAMPLED_IDS))
        return [*known, "unknown-id", *islice(self.spelling.aliases, 0, None, 5)]


@dataclass(frozen=True, kw_only=True)
class Category(IdField):
    """One id in each cell.

    Args:
        times: The ids are dates or times, which a typed column spells in other ways than a text file.
    """

    times: bool = False

    kind = "categorical"
    option = "categorical"
    precedence = 100  # whatever is of no other kind
    steps = (
        "A categorical cell is one id. With times, it is written as 2024-05-01 13:30:05.25+0200, without whichever of "
        "these is zero: the offset, the fraction, then the seconds, then the whole time of day."
    )

    @classmethod
    def guess(cls, sample: ColumnSample) -> list[Field]:
        return [cls.named(sample)]

    @classmethod
    def named(cls, sample: ColumnSample) -> Self:
        times = share(sample.cells, r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9]{2}.*)?$") > 0.5
        return cls(
            name=sample.name,
            spelling=Spelling.of(sample.rows, sample.whole_column),
            **_as_trained(sample, sample.distinct),
            times=times,
        )

    def parse(self, chunk: Chunk, name: str) -> pa.Array:
        return self._with_times(self.spelling.ids(chunk, name))

    def normalize(self, text: pa.Array) -> pa.Array:
        """As `parse`, for text that stands in no file."""
        return self._with_times(self.spelling.normalize(text))

    def _with_times(self, ids: pa.Array) -> pa.Array:
        for pattern, replacement in _TIME_SPELLINGS if self.times else ():
            ids = pc.replace_substring_regex(ids, pattern, replacement)
        return ids

    def parse_values(self, cells: list[Any]) -> list[str]:
        if self.times:
            raise NotPlain
        return _plain_ids(plain_texts(cells), self.spelling)

    def to_onnx(self, graph: Any, slot: Slot) -> str:
        meaning = "An id."
        if self.spelling.flags or self.spelling.lower_case:
            meaning += " Write true, True or TRUE, and likewise false."
        if self.times:
            meaning += " Write a time as 2024-05-01 13:30:05. Leave out zero seconds, and a time of day of 00:00."
        text = graph.input(self.name, "string", ("rows",), f"{meaning} An empty string is missing.")
        pieces = (self._rows_by_spelling(known, slot, slot.missing) for known in slot.id_pieces())
        return graph.op("Unsqueeze", graph.lookup(text, pieces, slot.unknown), [1])

    def _rows_by_spelling(self, known: dict[str, int], slot: Slot, missing: int) -> dict[str, int]:
        rows = super()._rows_by_spelling(known, slot, missing)
        if self.times:  # as files spell them
            whole = {text + " 00:00:00"[len(text) - 10 :]: row for text, row in rows.items() if len(text) in (10, 16)}
            rows |= whole | {text.replace(" ", "T"): row for text, row in (rows | whole).items()} | rows
        return rows

    def raw_sample(self, rng: np.random.Generator, count: int, slot: Slot) -> np.ndarray:
        return rng.choice(np.array([*self._sampled_ids(slot), ""], object), count)


@dataclass(frozen=True, kw_only=True)
class IdList(IdField):
    """Any number of ids in each cell. An empty list has the missing id.

    Args:
        separator: Between the items of a cell that is text.
        padding: An item that only fills lists up to one length.
        printing: If training's cells were printed lists: what opens a list, wraps an item, quotes an item, closes a
            list and may break its line, such as `[`, `np.str_(`, `'`, `]` and a newline. A raw export reads these too.
    """

    separator: str = "|"
    padding: str | None = None
    printing: tuple[str, ...] = ()

    kind = "multi-valued"
    option = "multi_valued"
    precedence = 30
    is_list = True
    steps = (
        "A multi-valued cell is split at its separator, and each item is an id, without the brackets and quotes of a "
        "printed list. Items that are missing, or the field's padding, are dropped. Every entry's value is 1."
    )

    @classmethod
    def guess(cls, sample: ColumnSample) -> list[Field]:
        separator = guess_list_separator(sample)
        return [cls.split_at(sample, separator)] if separator else []

    @classmethod
    def named(cls, sample: ColumnSample) -> Self:
        if not (separator := "|" if sample.holds_lists else separator_of(sample)):
            say(
                f"warning: no cell of {sample.name} in the first rows lists several ids, so later ones are split at '|'"
            )
        return cls.split_at(sample, separator or "|")

    @classmethod
    def split_at(cls, sample: ColumnSample, separator: str) -> Self:
        lists = sampled_lists(sample, separator)
        items = pa.array(list(chain.from_iterable(lists)), pa.string())
        has_empty = [""] * (len(sample.cells) < len(sample.rows) or not all(lists))
        return cls(
            name=sample.name,
            spelling=replace(Spelling.of(pa.concat_arrays([items, pa.array(has_empty, pa.string())])), flags=()),
            **_as_trained(sample, items),
            separator=separator,
            padding=guess_padding(lists),
            printing=() if sample.holds_lists else _printing(sample.cells[:100]),
        )

    def parse(self, chunk: Chunk, name: str) -> pa.Array:
        lists = self.spelling.lists(chunk, name, self.separator, self.padding)
        lengths, items = lists.value_lengths().to_numpy(), lists.flatten()
        if self.place == "history" or lengths.all():
            return lists
        places = np.insert(np.arange(len(items)), np.cumsum(lengths)[lengths == 0], len(items))
        return as_lists(pa.concat_arrays([items, pa.array([""])]).take(places), np.maximum(lengths, 1))

    def parse_values(self, cells: list[Any]) -> list[list[str]]:
        if not {str, list, type(None)}.issuperset(map(type, cells)):
            raise NotPlain
        lists = [cell.split(self.separator) if type(cell) is str else plain_texts(cell or []) for cell in cells]
        items = list(chain.from_iterable(lists))
        joined = "".join(items)
        if max(map(len, lists)) > MAX_ROW_ENTRIES or not joined.isprintable() or _MARKS_OF_PRINTING.search(joined):
            raise NotPlain
        ids = _plain_ids([item.strip() for item in items] if " " in joined else items, self.spelling)
        dropped = {"", self.padding}
        if ids is not items or not dropped.isdisjoint(ids):
            rest = iter(ids)
            lists = [[item for item in islice(rest, len(each)) if item not in dropped] for each in lists]
        return lists if self.place == "history" else [each or [""] for each in lists]

    def to_onnx(self, graph: Any, slot: Slot) -> str:
        rows = self._lists_to_onnx(graph, slot, "Ids")
        is_empty = graph.op("Less", graph.op("ReduceMax", rows, [1]), 0)
        return graph.op("Concat", rows, graph.op("Where", is_empty, slot.missing, -1), axis=1)

    def raw_sample(self, rng: np.random.Generator, count: int, slot: Slot) -> np.ndarray:
        ids = [text for text in (*self._sampled_ids(slot), self.padding) if text and self.separator not in text]
        opening, _, _, closing, breaks = self.printing or ("",) * 5
        ids = [self._printed_items(text)[0] for text in ids] if self.printing else ids
        gap = self.separator + breaks + " " * bool(breaks)
        lengths = rng.integers(2 * (opening == "("), 4, count)  # one item in parentheses is no tuple
        return np.array([opening + gap.join(rng.choice(ids, length)) + closing for length in lengths], object)

    def describe(self) -> str:
        item = f"of {self.id_column}, " if self.id_column != self.name else ""
        padding = f", without the padding {self.padding}" if self.padding else ""
        return f"{self.name} ({item}split at {self.separator!r}{padding})"

    def _lists_to_onnx(self, graph: Any, slot: Slot, what: str, *, or_spaces: bool = False) -> str:
        """[rows, items] table rows, whose last column is all padding. With `or_spaces`, spaces separate items too."""
        op, example = graph.op, " Or a list as training printed it." if self.printing else ""
        marks = repr(self.separator) + " or spaces" * or_spaces
        meaning = f"{what}, with {marks} between them.{example} An empty string has none."
        text = graph.input(self.name, "string", ("rows",), meaning)
        if self.printing:
            text = _between(graph, text, self.printing[0], self.printing[3])
            for mark in self.printing[4]:  # onnxruntime takes only spaces for white space
                text = op("StringSplit", text, outputs=2, delimiter=mark)
        items = op("StringSplit", text, outputs=2, delimiter="" if self.separator == " " else self.separator)
        # Splitting at white space no times trims an item. Each split adds an axis, padded with empty strings.
        words = op("StringSplit", items, outputs=2, delimiter="", **({} if or_spaces else {"maxsplit": 0}))
        trimmed = graph.lookup(
            words, (self._rows_by_spelling(known, slot, -1) for known in slot.id_pieces()), slot.unknown
        )
        return op("Pad", op("Flatten", trimmed, axis=1), [0, 0, 0, 1], -1)

    def _rows_by_spelling(self, known: dict[str, int], slot: Slot, missing: int) -> dict[str, int]:
        rows = super()._rows_by_spelling(known, slot, missing)
        rows |= dict.fromkeys([self.padding, self._as_written(self.padding)], -1) if self.padding else {}
        if self.printing:
            for split in (text for text in known if self.separator in text or _MARKS_OF_LISTS.search(text)):
                raise JaglineError(
                    f"ONNX cannot split the lists of {self.name}, since the id {split!r} holds their separator or a "
                    "bracket; leave out --raw, or train on lists that have '|' between their ids"
                )
            rows |= {printed: row for text, row in rows.items() for printed in self._printed_items(text)}
            rows |= {f"{kind}(0": -1 for kind in ("character", "integer", "numeric")}  # R's empty lists
        return rows

    def _printed_items(self, text: str) -> list[str]:
        """An id as it may stand in a printed list. PostgreSQL quotes only some items, and JSON may escape letters."""
        wrapper, quote = self.printing[1:3]
        quoted = [json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text)]
        if wrapper:
            return [f"{wrapper}{repr(text) if quote else text})"]
        return [*(quoted[::-1] if quote == "'" else quoted), text] if quote else [text, *quoted]


@dataclass(frozen=True, kw_only=True)
class History(IdList):
    """Earlier ids of the column `item`, oldest first. It may be empty."""

    item: str = ""

    kind = "history"
    option = "history"
    precedence = 1000
    place = "history"
    steps = "A history is split as a multi-valued cell is, may be empty, and has the ids and rows of its item's field."

    @property
    def id_column(self) -> str:
        return self.item

    def to_onnx(self, graph: Any, slot: Slot, *, or_spaces: bool = False) -> str:
        return self._lists_to_onnx(graph, slot, "Ids, oldest first", or_spaces=or_spaces)


def guess_list_separator(sample: ColumnSample) -> str:
    """As `guess_separator`, but commas and spaces also stand inside numbers, such as 1,200."""
    separator = guess_separator(sample)
    return separator if sample.holds_lists or not sample.mostly_numbers or separator in "|;" else ""


def plain_texts(cells: list[Any]) -> list[str]:
    """Text, whole numbers, flags and missing values as a JSON file would give them."""
    kinds = set(map(type, cells))
    return cells if kinds <= {str} else list(map(str if kinds == {int} else _plain_text, cells))


def _plain_text(cell: Any) -> str:
    value = cell if type(cell) is str else json_value(cell)
    if not isinstance(value, (str, int, type(None))):
        raise NotPlain
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _plain_ids(texts: list[str], spelling: Spelling) -> list[str]:
    """The part of `Spelling.normalize` that is the column's own. The encoder checks all fields at once for the rest."""
    aliases = spelling.aliases
    if spelling.unicode_form != "NFC":
        raise NotPlain
    if spelling.lower_case:
        texts = [text.encode().lower().decode() for text in texts]
    if spelling.flags:
        texts = [spelling.flag_words.get(text.lower(), text) for text in texts]
    if not aliases.keys().isdisjoint(texts):
        texts = [aliases.get(text, text) for text in texts]
    if spelling.digits:
        texts = [text.zfill(spelling.digits) if text.isascii() and text.isdigit() else text for text in texts]
    return texts


def _is_whole(text: str) -> bool:
    return text.isascii() and text.removeprefix("-").isdigit()


def _as_trained(sample: ColumnSample, ids: pa.Array) -> dict[str, Any]:
    """The settings of an `IdField` by which a raw export reads a column as training spelt it."""
    numeral = ""
    for cell in ids.filter(matches(ids, r"^-?[0-9]+\.0*$|^-?[0-9](\.[0-9]+)?[eE]\+[0-9]+$"))[:1].to_pylist():
        point, decimals, letter = re.findall(r"^-?[0-9]+(\.?)([0-9]*)([eE]?)", cell)[0]
        numeral = f"{'#' if point and not decimals else ''}.{len(decimals)}{letter or 'f'}"
    cells = (
        [] if sample.holds_lists else [cell.strip() for cell in sample.distinct[:1000].to_pylist() if len(cell) < 999]
    )
    by_shape = {frozenset(cell.translate(_SHAPE)): cell for cell in cells}
    return {
        "numeral": numeral,
        "no_break": share(ids, "\u00a0") > 0,
        "examples": tuple(by_shape.values())[:_SAMPLED_IDS],
    }


def _printing(cells: pa.Array) -> tuple[str, ...]:
    for cell in cells.filter(is_printed(cells)).to_pylist():
        if parts := _PRINTED_LIST.fullmatch(cell):
            opening, wrapper, quote, closing = parts.groups("")
            breaks = "\n" + "".join(mark for mark in "\r\t" if share(cells, mark))
            return opening, wrapper, quote, closing, breaks
    return ()


def _between(graph: Any, text: str, opening: str, closing: str) -> str:
    """ONNX nodes that take a list's brackets off, if it has them. The added marks make sure of two pieces."""

    def piece(whole: str, mark: str, number: int) -> str:
        marked = graph.op("StringConcat", whole, np.array([mark], object))
        return graph.op("Gather", graph.op("StringSplit", marked, outputs=2, delimiter=mark), number, axis=1)

    opened = graph.op("StringConcat", piece(text, opening, 0), piece(text, opening, 1))
    return piece(opened, closing[0], 0)
