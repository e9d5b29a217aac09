"""How a column is read, judged from its name and its first cells."""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import ColumnSample, share
from jagline.features._schema import Field
from jagline.features._times import time_fields
from jagline.formats._chunk import ID_COLUMNS, column_key
from jagline.util._errors import JaglineError
from jagline.util._messages import say

_NAME_OF_CODE = re.compile(
    r".*(id|idx|code|zip|category|type)|(c|cat|cate|categorical|category|sparse)[0-9]+"
    r"|user|item|ad|doc|product|site|app|campaign|brand|customer|shop|store|seller|advertiser|publisher|author"
)
_NAME_OF_AMOUNT = re.compile(r".*(paid|bid|valid|grid|acid)")
_AMOUNT_WITH_UNIT = r"^-?([$€£¥] ?-?[0-9][0-9,.]*|[0-9][0-9,.]*( ?[%$€£¥]| [A-Za-z]{1,3}))$"
_UNNAMED = re.compile(r"column1|unnamed:0|index|indexlevel0")
_NUMBER = r"^([-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|(?i:nan))$"
_SEPARATORS = "|\x02;^, "  # of a list's items, in order of preference
_PADDINGS = ("0", "-1", "pad", "<pad>", "[pad]", "__pad__")
_FEWEST_BUCKETS = 12  # with no more values than this, each has a bucket, which is as good as a category
_MOST_PHRASES = 100
ITEM_MARKS = "[]'\" "  # pandas writes a list as ['a', 'b']


def useless(sample: ColumnSample) -> str:
    """Why the column is not worth a field, if it is not."""
    key, cells = column_key(sample.name), sample.cells
    if not len(cells):
        return "empty in the first rows"
    distinct = len(sample.distinct) / len(cells)
    if key in map(column_key, ID_COLUMNS) and distinct > 0.9:
        return "identifies the row"
    is_counter = distinct == 1 or key == "indexlevel0"  # the index of frames that were joined has repeats
    if _UNNAMED.fullmatch(key) and is_counter and share(cells, r"^[0-9]+$") == 1:
        return "numbers the rows"
    return ""


def flagged_field(sample: ColumnSample, flag: str, item: str | None = None) -> Field:
    """As the user's flag says. `item` is a history's."""
    if flag == "--numeric":
        return Field(sample.name, "numeric")
    if flag == "--categorical":
        return _category(sample)
    separator = next((mark for mark in _SEPARATORS if _contain(sample.cells, mark)), "")
    if flag == "--vector":
        if not len(sample.cells):
            raise JaglineError(
                f"{sample.name} is empty in the first rows, so its width is unknown; --ignore it instead"
            )
        return _vector(sample, separator or "|")
    if not separator and not sample.holds_lists:
        say(f"warning: no cell of {sample.name} in the first rows lists several ids, so later ones are split at '|'")
    separator = separator or "|"
    kind = "history" if flag == "--history" else "multi-valued"
    return Field(sample.name, kind, separator, padding=_padding(sample, separator), item=item)  # type: ignore[arg-type]


def guessed_fields(sample: ColumnSample) -> list[Field]:
    """Whole numbers may be amounts or ids. Where nothing tells which, the model is given both readings."""
    name, cells = sample.name, sample.cells
    if not sample.holds_lists and (times := time_fields(sample)):
        return times
    separator = "|" if sample.holds_lists else _inner_separator(sample)
    if separator and (sample.holds_lists or not sample.mostly_numbers or separator in "|;"):
        if _is_vector(sample, separator):
            return [_vector(sample, separator)]
        return [Field(name, "multi-valued", separator, padding=_padding(sample, separator))]
    if sample.mostly_numbers:
        if sample.fractions:
            return [Field(name, "numeric")]
        integers = cells.filter(pc.match_substring_regex(cells, r"^-?[0-9]+(\.0+)?$"))
        if len(integers) >= sample.numbers and _are_codes(name, integers):  # no one writes a code as 1,200
            return [_category(sample)]
        if len(sample.distinct) > _FEWEST_BUCKETS:
            return [Field(name, "numeric"), _category(sample)]
        return [Field(name, "numeric")]
    # Reading these as numbers fails with the line and the remedy, which is better than a category for each price.
    if share(cells, _AMOUNT_WITH_UNIT) > 0.9 and len(sample.distinct) > 20:
        return [Field(name, "numeric")]
    return [_category(sample)]


def _category(sample: ColumnSample) -> Field:
    return Field(
        sample.name,
        "categorical",
        booleans=share(sample.cells, "(?i)^(true|false)$") == 1,
        times=share(sample.cells, r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9]{2}.*)?$") > 0.5,
    )


def _are_codes(name: str, integers: pa.Array) -> bool:
    key = column_key(name)
    if _NAME_OF_CODE.fullmatch(key) and not _NAME_OF_AMOUNT.fullmatch(key):
        return True
    return share(integers, r"^0[0-9]") > 0 or share(integers, r"[0-9]{7}") > 0.9 or share(integers, r"[0-9]{16}") > 0


def _inner_separator(sample: ColumnSample) -> str | None:
    cells = sample.cells
    if _contain(cells, "|") >= 0.01:
        return "|"
    if share(cells, r"(?s)^\[.*\]$") > 0.9:  # a list as pandas writes it
        return "," if _contain(cells, ",") else " "
    # A few phrases that come again and again, such as "Child under 18 never married", are categories.
    are_phrases = len(sample.distinct) <= min(_MOST_PHRASES, len(cells) / 20)
    for separator in _SEPARATORS[1:-1] if are_phrases else _SEPARATORS[1:]:
        if _contain(cells, separator) >= 0.05:
            lists = _lists(sample, separator)
            lengths = list(map(len, lists))
            # Items recombine, whereas the words of names such as "New York" and "Paris, Texas" do not.
            recombine = len({item for items in lists for item in items}) < len(set(map(tuple, lists)))
            varied = min(lengths) < max(lengths) and (recombine or sum(lengths) >= 4 * len(lengths))
            if varied or separator in "\x02^" or _padding(sample, separator) or _is_vector(sample, separator):
                return separator
    return None


def _lists(sample: ColumnSample, separator: str) -> list[list[str]]:
    """The items of the first cells. A few hundred are enough, and a vector's are long."""
    cells = sample.cells.to_pylist() if sample.size < 1 << 20 else sample.cells[:300].to_pylist()
    split = (cell.split(None if separator == " " else separator) for cell in cells)
    return [[bare for item in items if (bare := item.strip(ITEM_MARKS))] for items in split]


def _is_vector(sample: ColumnSample, separator: str) -> bool:
    """Lists of one length, of numbers that are not all whole."""
    lists = list(filter(None, _lists(sample, separator)))
    items = pa.array([item for items in lists for item in items], pa.string())
    one_length = len(set(map(len, lists))) == 1 and len(lists[0]) > 1
    return one_length and share(items, _NUMBER) == 1 and share(items, r"\.[0-9]*[1-9]|[0-9][eE]-") > 0


def _vector(sample: ColumnSample, separator: str) -> Field:
    widths = Counter(len(items) for items in _lists(sample, separator) if items)
    return Field(sample.name, "vector", separator, width=max(widths, key=widths.__getitem__, default=1))


def _padding(sample: ColumnSample, separator: str) -> str | None:
    """A usual filler that stands in runs at one end of lists which are all equally long."""
    lists = [[item.removesuffix(".0") for item in items] for items in _lists(sample, separator) if items]
    if len(set(map(len, lists))) != 1 or len(lists[0]) < 2:
        return None
    for ordered in (lists, [items[::-1] for items in lists]):
        fillers = Counter(items[-1] for items in ordered if items[-1].lower() in _PADDINGS)
        for filler, _ in fillers.most_common(1):
            if all(set(items[items.index(filler) :]) == {filler} for items in ordered if filler in items):
                return filler
    return None


def _contain(cells: pa.Array, text: str) -> float:
    return float(pc.mean(pc.match_substring(cells, text)).as_py() or 0)
