"""Which column of a table is the label, and what kind each of the others is, judged from the first rows."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import ID_COLUMNS, Chunk, column_key
from jagline.recipes.ctr._holdout import Keep, RowPicker
from jagline.recipes.ctr._inputs import Inputs
from jagline.recipes.ctr._schema import (
    CRITEO_CATEGORIES,
    CRITEO_COLUMNS,
    CRITEO_COUNTS,
    LABEL_NAMES,
    Field,
    Schema,
    with_names,
)

SAMPLE_ROWS = 10_000
_SAMPLE_BYTES = 16 << 20  # of one column, so that long cells cannot make the sample huge
_MAX_SPARSE_CELLS = 5_000_000
_SPARSE_RATIO = 100

_CRITEO_KINDS = {column_key(name): Field(name, "numeric") for name in CRITEO_COUNTS} | {
    column_key(name): Field(name, "categorical") for name in CRITEO_CATEGORIES
}
_NAME_OF_CODE = re.compile(r".*(id|idx|code|zip|category|type)|user|item|ad|doc|product|site|app|campaign|c[0-9]+")
_NAME_OF_AMOUNT = re.compile(r".*(paid|bid|valid|grid|acid)")
_AMOUNT_WITH_UNIT = r"^-?([$€£¥] ?-?[0-9][0-9,.]*|[0-9][0-9,.]*( ?[%$€£¥]| [A-Za-z]{1,3}))$"
_UNNAMED = re.compile(r"column1|unnamed:0|index|indexlevel0")


@dataclass
class _Sample:
    """One column's first cells."""

    name: str
    pieces: list[pa.Array] = field(default_factory=list)
    numbers: int = 0
    words: int = 0
    size: int = 0
    holds_lists: bool = False

    def add(self, chunk: Chunk, name: str, rows: np.ndarray) -> None:
        if self.size >= _SAMPLE_BYTES:
            return
        text = chunk.text(name)
        sizes = pc.binary_length(text).to_numpy() * rows
        rows = rows & (self.size + np.cumsum(sizes) - sizes < _SAMPLE_BYTES)
        self.size += int(sizes[rows].sum())
        self.pieces.append(text.filter(rows))
        self.holds_lists |= pa.types.is_nested(chunk.columns[name].type)
        numbers, words = chunk.is_number(name)
        self.numbers += int(numbers[rows].sum())
        self.words += int(words[rows].sum())

    def filled(self) -> pa.Array:
        cells = pa.concat_arrays(self.pieces)
        return cells.filter(pc.not_equal(cells, ""))

    @property
    def mostly_numbers(self) -> bool:
        """A stray word among numbers is a fault to report, not a reason to call them all categories."""
        return self.numbers > 0 and self.words <= max(self.numbers >= 10, self.numbers // 50)


def infer_table(chunks: Iterator[Chunk], inputs: Inputs, keep: Keep) -> Schema | None:
    """None if there are no rows."""
    if (first := next(chunks, None)) is None:
        return None
    criteo = inputs.format == "criteo" or (inputs.format == "auto" and _is_criteo(first, inputs.label))
    positions = CRITEO_COLUMNS if criteo else () if first.has_header else tuple(first.columns)
    named = (by_position(chunk, positions, "label", criteo, need_label=True) for chunk in chain([first], chunks))
    flagged = {column_key(name): flag for flag, listed in inputs.column_flags().items() for name in listed}
    unread = {key for key, flag in flagged.items() if flag == "--ignore"}
    if criteo and not inputs.label:
        unread |= _CRITEO_KINDS.keys() - flagged.keys()
    samples, names = _take_samples(named, unread, keep)
    header = replace(first, columns=names, has_header=True)

    label = _find_label(header, inputs, has_names=bool(criteo or first.has_header))
    _check_labels(first.file, samples.pop(column_key(label)))
    group = header.require(inputs.group, remedy="Correct --group") if inputs.group else None
    for flag, listed in inputs.column_flags().items():
        for name in listed:
            header.require(name, remedy=f"Correct {flag}")
    if column_key(label) in flagged:
        raise JaglineError(f"{label!r} is the label, so {flagged[column_key(label)]} cannot name it; see --label")

    fields, ignored = [], {}
    # By name, so that the order of the file's columns makes no difference.
    for key in sorted(samples, key=lambda key: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), key)):
        sample = samples[key]
        if criteo and key in _CRITEO_KINDS and key not in flagged:
            fields.append(_CRITEO_KINDS[key])
        elif reason := "by --ignore" if flagged.get(key) == "--ignore" else key not in flagged and _useless(sample):
            ignored[sample.name] = reason
        else:
            fields.append(_field(sample, flagged.get(key)))
    if not fields:
        raise JaglineError(f"{first.file} has no column to learn from besides the label {label!r}")
    format = "criteo" if criteo else "table"
    return Schema(format=format, fields=tuple(fields), label=label, group=group, positions=positions, ignored=ignored)


def by_position(chunk: Chunk, positions: tuple[str, ...], label: str, criteo: bool, *, need_label: bool) -> Chunk:
    """The chunk with its columns' true names, where the file has none or a Criteo file has its own."""
    if chunk.has_header and not (criteo and len(chunk.columns) in (39, 40) and not chunk.find("I1", "C1")):
        return chunk
    if not positions:
        raise JaglineError(f"{chunk.file} seems to have no header line, unlike the first training file; add one")
    return with_names(chunk, positions, label, need_label=need_label)


def _is_criteo(chunk: Chunk, label: str | None) -> bool:
    if chunk.has_header:
        return all(chunk.find(name) for name in CRITEO_COLUMNS[1:])
    if label not in (None, "label") or len(chunk.columns) not in (39, 40, 41):
        return False
    # Columns 2 to 13 are counts whether or not the label is there.
    return sum(not chunk.is_number(name)[1][0] for name in list(chunk.columns)[1:13]) > 6


def _take_samples(
    chunks: Iterable[Chunk], unread: set[str], keep: Keep
) -> tuple[dict[str, _Sample], dict[str, pa.Array]]:
    """Samples by column key, and an empty column for each name."""
    samples: dict[str, _Sample] = {}
    picker, wanted, first_file, filled = RowPicker(keep), SAMPLE_ROWS, None, 0
    for chunk in chunks:
        first_file = first_file or chunk.file
        rows = picker.pick(len(chunk))
        rows &= np.cumsum(rows) <= wanted
        keys = [column_key(name) for name in chunk.columns]
        wanted -= int(rows.sum())
        if chunk.format == "jsonl":
            read = [name for key, name in zip(keys, chunk.columns, strict=True) if key not in unread]
            lengths = (pc.binary_length(chunk.text(name)).to_numpy()[rows] for name in read)
            filled += int(sum(map(np.count_nonzero, lengths)))
            _check_density(chunk.file, len({*samples, *keys} - unread), SAMPLE_ROWS - wanted, filled)
        counts = Counter(keys)
        for key, name in zip(keys, chunk.columns, strict=True):
            if key not in samples and chunk.file != first_file and chunk.format != "jsonl":
                continue  # a column that the first file lacks
            sample = samples.setdefault(key, _Sample(name, [pa.array([], pa.string())]))
            if counts[key] > 1:
                raise JaglineError(f"{chunk.file}: {name!r} and another column differ only in case or spacing")
            if key not in unread:
                sample.add(chunk, name, rows)
        if not wanted:
            break
    return samples, {sample.name: sample.pieces[0] for sample in samples.values()}


def _check_density(file: str, keys: int, rows: int, filled: int) -> None:
    """Every row is packed with every field, so a small file whose keys are really values would grow enormous."""
    if rows * keys > max(_MAX_SPARSE_CELLS, _SPARSE_RATIO * filled):
        raise JaglineError(
            f"{file} has {keys:,} different keys, each of which would be a field of every row, but its first "
            f"{rows:,} rows fill under 1 in {_SPARSE_RATIO} of those cells; put such keys in one list, as in "
            '"tags": ["color=red", "size=9"], or write libsvm rows'
        )


def _find_label(header: Chunk, inputs: Inputs, *, has_names: bool) -> str:
    if inputs.label:
        return header.require(inputs.label, remedy="Correct --label")
    if found := header.find(*LABEL_NAMES):
        return found
    if not has_names:
        raise JaglineError(
            f"{header.file} is not in a known format, and seems to have no header line; add one, or name the label's "
            f"column with --label, from column_1 to column_{len(header.columns)}"
        )
    return header.require(*LABEL_NAMES[:2], "target", remedy="Name the column to predict with --label")


def _check_labels(file: str, sample: _Sample) -> None:
    if {"-1", "0", "1"} <= set(pc.unique(sample.filled()).to_pylist()):
        raise JaglineError(f"{file}: {sample.name} holds -1, 0 and 1, but a label has two values; use 0/1 or -1/1")


def _useless(sample: _Sample) -> str:
    """Why the column is not worth a field, if it is not."""
    key, cells = column_key(sample.name), sample.filled()
    if not len(cells):
        return "empty in the first rows"
    distinct = len(pc.unique(cells)) / len(cells)
    if key in map(column_key, ID_COLUMNS) and distinct > 0.9:
        return "identifies the row"
    if _UNNAMED.fullmatch(key) and distinct == 1 and _share(cells, r"^[0-9]+$") == 1:
        return "numbers the rows"
    return ""


def _field(sample: _Sample, flag: str | None) -> Field:
    cells = sample.filled()
    if flag == "--numeric":
        return Field(sample.name, "numeric")
    if flag == "--multi-valued" or (sample.holds_lists and not flag):
        return Field(sample.name, "multi-valued", next((mark for mark in "|;, " if _contain(cells, mark)), "|"))
    integers = cells.filter(pc.match_substring_regex(cells, r"^-?[0-9]+(\.0+)?$"))
    whole = sample.mostly_numbers and len(integers) == sample.numbers
    if not flag:
        if (separator := _inner_separator(cells)) and (not sample.mostly_numbers or separator in "|;"):
            return Field(sample.name, "multi-valued", separator)
        if sample.mostly_numbers and not (whole and _are_codes(sample.name, integers)):
            return Field(sample.name, "numeric")
        # Reading these as numbers fails with the line and the remedy, which is better than a category for each price.
        if _share(cells, _AMOUNT_WITH_UNIT) > 0.9 and len(pc.unique(cells)) > 20:
            return Field(sample.name, "numeric")
    return Field(
        sample.name,
        "categorical",
        integer_codes=whole or _share(cells, r"^-?[0-9]+\.0+$") > 0,
        booleans=_share(cells, "(?i)^(true|false)$") == 1,
        times=_share(cells, r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9]{2}.*)?$") > 0.5,
    )


def _are_codes(name: str, integers: pa.Array) -> bool:
    key = column_key(name)
    if _NAME_OF_CODE.fullmatch(key) and not _NAME_OF_AMOUNT.fullmatch(key):
        return True
    return _share(integers, r"^0[0-9]") > 0 or _share(integers, r"[0-9]{7}") > 0.9 or _share(integers, r"[0-9]{16}") > 0


def _inner_separator(cells: pa.Array) -> str | None:
    if _contain(cells, "|") >= 0.01:
        return "|"
    if _share(cells, r"^\[.*\]$") > 0.9:  # a list as pandas writes it
        return "," if _contain(cells, ",") else " "
    for separator in ";, ":
        if _contain(cells, separator) >= 0.05:
            lists = pc.split_pattern(cells, separator)
            lengths = pc.list_value_length(lists).to_numpy()
            # Items recombine, whereas the words of names such as "New York" and "Paris, Texas" do not.
            recombine = len(pc.unique(pc.utf8_trim_whitespace(lists.flatten()))) < len(pc.unique(cells))
            if lengths.min() < lengths.max() and (recombine or lengths.mean() >= 4):
                return separator
    return None


def _contain(cells: pa.Array, text: str) -> float:
    return float(pc.mean(pc.match_substring(cells, text)).as_py() or 0)


def _share(cells: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(cells, pattern)).as_py() or 0)
