"""The one rule for ids and for lists in cells, so that an id is the same whichever program saved it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import ColumnSample, matches, share
from jagline.formats._cells import as_ids, bytes_of, shown, string_buffers
from jagline.formats._chunk import FLAG_PAIRS, Chunk

# What R, pandas, databases and spreadsheets write for a missing value. The second kind can also be a real id, as `NA`
# is Namibia's.
NULLS = ("\\N", "\\\\N", "NULL", "null", "NaN", "nan", "<NA>", "#N/A")
NULLS_OR_IDS = ("NA", "N/A", "n/a", "None")
SEPARATORS = "|\x02;^, "  # of a list's items, in order of preference

# `1e+05`, `1.5E7` or numpy's `7.`. `1e5` has neither mark, and may be a hexadecimal id.
_EXPONENT = r"^-?([0-9](\.[0-9]+[eE]\+?|\.?[eE]\+)[0-9]{1,2}|(0|[1-9][0-9]{0,14})\.)$"
_MAX_EXACT = 2**53
_PADDINGS = ("0", "-1", "pad", "<pad>", "[pad]", "__pad__")
_MOST_PHRASES = 100
_SHORT_CODE = 4
_BETWEEN = "\x01"  # which no id holds

# A list as Python, JSON, numpy, torch, PostgreSQL, R or Spark prints it. A GUID in capitals or a JSON object in
# braces is no list, and neither is a remark in parentheses.
_PRINTED = (
    r"(?s)^(?:(?:array|tensor)\((\[.*\])[^\[\]]*\)|(\[.*\])|(\{.*\})|(?:c|[Ll]ist|set|WrappedArray|ArraySeq)(\(.*\))"
    r"|(?:character|integer|numeric)\(0\)"
    r"""|(\((?:(?:['"]|np\.).*,.*|[0-9][^()]*,[^()]*)?\)))$"""
)
_NOT_PRINTED = r"""^\{(\s*["'][^"']*["']\s*:|[0-9A-F]{8}-[-0-9A-F]{27}\}|[^{'"]*\}.)|^\[[^\['"]*\]."""
_CUT = r"(?s)^(\w+\()?\[(.*\.\.\.$|.*[\s,]\.\.\.[\s,\]]|[^\]]*,[^\])]*$)"
_INTERVAL = r"^(\([^,]+,[^,]+\]|\[[^,]+,[^,]+\))$"  # as `cut` labels its bins in pandas and R
_ONLY_NUMBERS = r"^[-+0-9.eEnaif\s\[\]]*$"
_QUOTED = r"""(?:\b(?:np\.\w+\(|[bu]))?(?:'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)")\)?"""
_ESCAPE = re.compile(r"""\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[ntr\\/'"])""")


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """How a column's cells become ids. An id is trimmed, has spaces for no-break spaces, and is empty if missing.

    Args:
        nulls: Words that stand for a missing id.
        digits: The length of every id that is all digits. Shorter ones get back the zeros that a program dropped.
        flags: The column's own words for false and true, which any other usual pair of words is read as.
        lower_case: Case makes no difference.
        unicode_form: How accents are stored.
        whole_numbers: `7.0` is `7`.
        exponents: `1e+05` is `100000`, and an id whose digits were rounded away is a bad row.
        printed: Which cells are lists as a program prints them: any usual form, those in square brackets, or none.
    """

    nulls: tuple[str, ...] = NULLS
    digits: int = 0
    flags: tuple[str, ...] = ()
    lower_case: bool = False
    unicode_form: Literal["NFC", "NFD"] = "NFC"
    whole_numbers: bool = True
    exponents: bool = True
    printed: Literal["any", "brackets", "none"] = "any"

    @classmethod
    def of(cls, cells: pa.Array, whole_column: Callable[[], Iterable[pa.Array]] = tuple) -> Self:
        """The spelling of a column with these first cells, the empty ones among them, or with these items of lists."""
        ids = set(pc.unique(as_ids(cells)).to_pylist())
        # A file has one way to leave a cell out, so a word such as `NA` beside another way is meant as an id.
        meant = [word for word in NULLS_OR_IDS if word in ids]
        if meant and ids.isdisjoint(("", *NULLS)):
            is_doubtful = meant[0] == "None" or are_short_codes(ids)  # which is worth a look at the later rows
            if not (is_doubtful and any(_among(later, ("", *NULLS)).any() for later in whole_column())):
                del meant[0]
        nulls = NULLS + tuple(word for word in NULLS_OR_IDS if word not in meant)
        ids.difference_update(("", *nulls))
        numbers = [text for text in ids if text.isascii() and text.isdigit()]
        is_padded = len(set(map(len, numbers))) == 1 and any(text[0] == "0" for text in numbers if len(text) > 1)
        if is_padded and len(numbers[0]) <= _SHORT_CODE:  # such as 001, which may well have 1 beside it
            short = rf"^[0-9]{{1,{len(numbers[0]) - 1}}}$"
            is_padded = not any(matches(later, short).any() for later in whole_column())
        return cls(nulls=nulls, digits=len(numbers[0]) if is_padded else 0, flags=_own_flags(ids))

    def ids(self, chunk: Chunk, name: str) -> pa.Array:
        """A column with one id in each cell."""
        text = chunk.text(name)
        self._reject_rounded(chunk, name, text, None)
        return self.normalize(text)

    def lists(self, chunk: Chunk, name: str, separators: str, padding: str | None = None) -> pa.Array:
        """A column of lists of ids, without missing ids and `padding`. Plain text is split at each of `separators`."""
        lists = self.items(chunk, name, separators)
        self._reject_rounded(chunk, name, lists.values, lists)
        ids = self.normalize(lists.values)
        if self.printed != "none" and (dropped := _among(ids, ("", padding or ""))).any():
            return as_lists(ids.filter(~dropped), _count_in_rows(lists, ~dropped))
        return pa.ListArray.from_arrays(lists.offsets, ids)

    def items(self, chunk: Chunk, name: str, separators: str) -> pa.Array:
        """A column of lists of text, as it was spelt. In `separators`, a space stands for any white space."""
        if pa.types.is_nested(chunk.columns[name].type):
            lists = chunk.lists(name)
        elif mark := _only_separator(text := chunk.text(name), separators):
            lists = with_column(chunk, name, text).lists(name, mark)
        else:
            if self.printed == "any":
                _reject_shortened(chunk, name, text)
            lists = with_column(chunk, name, self._marked(text, separators)).lists(name, _BETWEEN)
        if self.printed == "any":
            return lists
        return pa.ListArray.from_arrays(lists.offsets, pc.utf8_trim(lists.values, "[]'\" "))

    def normalize(self, text: pa.Array) -> pa.Array:
        """Strings as ids."""
        text = pc.ascii_lower(text) if self.lower_case else text
        data = bytes_of(text)
        if data.min(initial=0xFF) <= ord(".") or data.max(initial=0) >= 0x80:  # letters and digits need none of this
            text = as_ids(text) if self.whole_numbers else text
            if data.max() >= 0x80:
                text = pc.utf8_normalize(text, "NFD") if self.unicode_form == "NFD" else text
                text = pc.replace_substring(text, "\u00a0", " ")
            if self.exponents and (found := _with_exponent(text)) is not None:
                text = _replaced(text, found, [_written_out(cell) for cell in text.filter(found).to_pylist()])
        if self.nulls and _has_any(text, "nN") and (found := _among(text, self.nulls)).any():
            text = pc.if_else(found, "", text)  # each of these words has an n, which ids that are hashes lack
        if self.digits and (pc.min(pc.binary_length(text)).as_py() or 0) < self.digits:
            text = pc.if_else(pc.ascii_is_decimal(text), pc.ascii_lpad(text, self.digits, "0"), text)
        if self.flags:
            places = pc.index_in(pc.ascii_lower(text), pa.array(list(self.flag_words)))
            text = pc.coalesce(pa.array(list(self.flag_words.values())).take(places), text)
        return text

    @cached_property
    def aliases(self) -> dict[str, str]:
        """Words that stand for another id, or for none, as they are usually written."""
        cases = {spell(word): own for word, own in self.flag_words.items() for spell in (str, str.title, str.upper)}
        return dict.fromkeys(self.nulls, "") | cases

    @cached_property
    def flag_words(self) -> dict[str, str]:
        """The column's own word for each usual one in lower case."""
        pairs = (*FLAG_PAIRS, ("0", "1")) if self.flags else ()
        return {word: own for pair in pairs for word, own in zip(pair, self.flags, strict=True)}

    def _marked(self, text: pa.Array, separators: str) -> pa.Array:
        """The cells with `_BETWEEN` between their items."""
        gap = "|".join(r"[\s\pZ]+" if mark == " " else rf"\Q{mark}\E" for mark in separators)
        if self.printed == "any":
            printed = is_printed(text)
        else:
            printed = matches(text, r"(?s)^\[.*\]$") & (self.printed == "brackets")
        plain = pc.if_else(printed, "", text) if printed.any() else text
        if separators == " ":
            plain = pc.binary_join(pc.utf8_split_whitespace(plain), _BETWEEN)
        elif len(separators) == 1:
            plain = pc.replace_substring(plain, separators, _BETWEEN)
        elif separators:
            plain = pc.replace_substring_regex(plain, gap, _BETWEEN)
        if self.printed == "any" and _has_any(plain, "'\""):  # as in 'a','b'
            plain = pc.replace_substring_regex(plain, r"""(^|\x01)\s*(?:'([^'\x01]*)'|"([^"\x01]*)")""", r"\1\2\3")
        if not printed.any():
            return plain
        cells = text.filter(printed)
        if self.printed == "any":
            return pc.replace_with_mask(plain, printed, _marked_printed(cells, separators))
        quoted, bare = (pc.replace_substring_regex(cells, gap, _BETWEEN) for gap in (r"""['"][,\s]+['"]""", r"[,\s]+"))
        return pc.replace_with_mask(plain, printed, pc.if_else(matches(cells, "['\"]"), quoted, bare))

    def _reject_rounded(self, chunk: Chunk, name: str, text: pa.Array, lists: pa.Array | None) -> None:
        """Ids that have lost digits would merge with others. For a column of `lists`, `text` is their items."""
        if not self.exponents:
            return
        column = chunk.columns[name]
        column = pc.list_flatten(column) if pa.types.is_nested(column.type) else column
        if pa.types.is_floating(column.type):
            limit = _MAX_EXACT if column.type == pa.float64() else 2**24
            if (pc.max(pc.abs(column.cast(pa.float64()))).as_py() or 0) < limit:
                return
            lost = np.array([cell.lstrip("-").isdigit() and abs(int(cell)) > limit for cell in text.to_pylist()], bool)
        elif (found := _with_exponent(text)) is not None:
            lost = found.copy()
            lost[found] = [_is_rounded(cell) for cell in text.filter(found).to_pylist()]
        else:
            return
        if lost.any():
            example = shown(text.filter(lost)[0].as_py())
            chunk.reject(
                lost if lists is None else _count_in_rows(lists, lost) > 0,
                lambda row: (
                    f"{name} has the id {example}, which lost digits when it was kept as a floating-point number, as a "
                    "spreadsheet or pandas may do; take the ids from their source again, as text"
                ),
                skippable=False,
            )


# How ids and lists were read up to jagline 0.2. What was stored then goes on being read in this way.
EARLIER_SPELLING = Spelling(nulls=(), exponents=False, printed="brackets")


def are_short_codes(ids: set[str]) -> bool:
    """Whether most ids are a few capitals, as countries' are, so that `NA` may well be one of them."""
    return sum(len(text) <= 3 and text.isupper() and text.isalpha() for text in ids) > max(1, len(ids) / 2)


def is_printed(cells: pa.Array) -> np.ndarray:
    """True for each cell that is a list as a program prints it, such as `['a', 'b']` or `{1,2}`."""
    if not _has_any(cells, "])}"):
        return np.zeros(len(cells), bool)
    return matches(cells, _PRINTED) & ~matches(cells, _NOT_PRINTED)


def separator_of(sample: ColumnSample, marks: str = SEPARATORS) -> str:
    """For a column that is known to hold lists: the first of `marks` that its cells have, or "" if they have none."""
    cells = _filled(sample.cells)
    if len(cells) and is_printed(cells).all():  # an item in quotes may hold any mark
        cells = pc.replace_substring_regex(cells, _QUOTED, "item")
    counts = {mark: pc.sum(pc.match_substring(cells, mark)).as_py() or 0 for mark in marks}
    # A mark that is a hundred times rarer than another is part of an item.
    return next((mark for mark, count in counts.items() if 100 * count > max(counts.values())), "")


def guess_separator(sample: ColumnSample) -> str:
    """The separator if the column looks like one of lists, and otherwise ""."""
    cells = _filled(sample.cells)
    if sample.holds_lists or _share_with(cells, "|") >= 0.01:
        return "|"
    if _has_any(cells, ",") and share(cells, _INTERVAL) > 0.3:
        return ""
    # Braces and parentheses also stand around single values, as in `{campaign}`.
    if len(cells) and is_printed(cells).mean() > 0.9 and share(cells, r"^\[|,") > 0:
        return separator_of(sample, ",") or " "
    # A few phrases that come again and again, such as "Child under 18 never married", are categories.
    are_phrases = len(sample.distinct) <= min(_MOST_PHRASES, len(cells) / 20)
    for separator in SEPARATORS[1:-1] if are_phrases else SEPARATORS[1:]:
        if _share_with(cells, separator) >= 0.05:
            lists = sampled_lists(sample, separator)
            lengths = list(map(len, lists))
            # Items recombine, whereas the words of names such as "New York" and "Paris, Texas" do not.
            recombine = len({item for items in lists for item in items}) < len(set(map(tuple, lists)))
            varied = min(lengths) < max(lengths) and (recombine or sum(lengths) >= 4 * len(lengths))
            if varied or separator in "\x02^" or guess_padding(lists) or are_vectors(lists):
                return separator
    return ""


def sampled_lists(sample: ColumnSample, separators: str) -> list[list[str]]:
    """The items of the first cells, as they were spelt. A few hundred cells are enough where they are long."""
    if separators not in sample.split_lists:
        cells = _filled(sample.cells if sample.size < 1 << 20 else sample.cells[:300])
        marked = cells if sample.holds_lists else Spelling()._marked(cells, separators)
        split = (cell.split("|" if sample.holds_lists else _BETWEEN) for cell in marked.to_pylist())
        sample.split_lists[separators] = [list(filter(None, map(str.strip, items))) for items in split]
    return sample.split_lists[separators]


def guess_padding(lists: list[list[str]]) -> str | None:
    """A usual filler that stands in runs at one end of lists which are all equally long."""
    if len(lengths := set(map(len, lists)) - {0}) != 1 or min(lengths) < 2:
        return None
    lists = [[item.removesuffix(".0") for item in items] for items in lists if items]
    for ordered in (lists, [items[::-1] for items in lists]):
        fillers = Counter(items[-1] for items in ordered if items[-1].lower() in _PADDINGS)
        for filler, _ in fillers.most_common(1):
            if all(set(items[items.index(filler) :]) == {filler} for items in ordered if filler in items):
                return filler
    return None


def are_vectors(lists: list[list[str]]) -> bool:
    """Whether these are lists of one length, of numbers that are not all whole."""
    if len(lengths := set(map(len, lists)) - {0}) != 1 or min(lengths) < 2:
        return False
    items = pa.array([item for items in lists for item in items], pa.string())
    numbers = share(items, r"^([-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|(?i:nan))$") == 1
    return numbers and share(items, r"\.[0-9]*[1-9]|[0-9][eE]-") > 0


def as_lists(values: pa.Array | np.ndarray, lengths: np.ndarray) -> pa.Array:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return pa.ListArray.from_arrays(offsets, values)


def flat(column: pa.Array) -> pa.Array:
    """A column's values, whether or not they are in lists."""
    return column.flatten() if pa.types.is_nested(column.type) else column


def shaped_like(column: pa.Array, values: np.ndarray | pa.Array) -> Any:
    """Other values in the place of `flat(column)`."""
    return as_lists(values, column.value_lengths().to_numpy()) if pa.types.is_list(column.type) else values


def with_column(chunk: Chunk, name: str, cells: pa.Array) -> Chunk:
    """The chunk's rows with these cells as their one column. A row that it rejects is rejected in `chunk` too."""
    changed = replace(chunk, columns={name: cells})
    changed.usable = chunk.usable
    return changed


def without_nulls(text: pa.Array) -> pa.Array:
    """With an empty cell for each word that may stand for a missing one."""
    return pc.if_else(_among(text, NULLS + NULLS_OR_IDS), "", text)


def _only_separator(text: pa.Array, separators: str) -> str:
    """For speed: the one mark at which these cells split, or "" if they have several, or brackets or quotes."""
    data = bytes_of(text).tobytes()
    marks = [mark for mark in separators if mark == " " or mark.encode() in data]
    if len(marks) == 2 and data.isascii() and not any(space in data for space in b" \t\n\r\f"):
        marks = [mark for mark in marks if mark != " "]
    return marks[0] if len(marks) == 1 and not any(byte in data for byte in b"[{('\"\x01") else ""


def _reject_shortened(chunk: Chunk, name: str, text: pa.Array) -> None:
    """Lists that were not printed whole: numpy leaves out the middle, a database the end, and R writes `1:4`."""
    if not _has_any(text, "[("):
        return
    shortened = matches(text, _CUT)
    if shortened.any():  # the dots may be inside an item
        shortened = matches(pc.replace_substring_regex(text, _QUOTED, "item"), _CUT)
    if pc.any(pc.starts_with(text, "c(")).as_py():
        shortened |= matches(text, r"^[0-9]+:[0-9]+$")
    chunk.reject(
        shortened,
        lambda row: (
            f"{name} is {shown(text[row].as_py())}, a list that was cut when it was saved; save the table again as "
            "Parquet, or join each list's items with '|' first"
        ),
        skippable=False,
    )


def _marked_printed(cells: pa.Array, separators: str) -> pa.Array:
    """Printed lists with `_BETWEEN` after each item, and without their brackets and quotes."""
    # Most columns have Python's or JSON's usual form throughout, for which a plain search is many times quicker.
    for quote in ("'", '"', ""):
        item = rf"{quote}[^\\'\"]*{quote}" if quote else r"[-.\w]*\w"
        if matches(cells, rf"^\[({item}(, {item})*)?\]$").all():
            inside = pc.binary_slice(cells.cast("binary"), 1 + len(quote), -1 - len(quote)).cast("string")
            return pc.replace_substring(inside, f"{quote}, {quote}", _BETWEEN)
    inside = pc.utf8_slice_codeunits(pc.replace_substring_regex(cells, _PRINTED, r"\1\2\3\4\5"), 1, -1)
    # numpy puts only spaces between numbers. Elsewhere a space may be part of an item, as in `[oat milk, tea]`.
    spaced = ~matches(inside, ",") & (matches(inside, _ONLY_NUMBERS) | (" " in separators))
    marks = r",\[\]" + "".join(rf"\x{{{ord(mark):x}}}" for mark in separators if mark != " ")
    has_quotes = _has_any(inside, "'\"(")
    for wanted, gap in ((spaced, marks + r"\s"), (~spaced, marks)):
        if not wanted.any():
            continue
        if has_quotes:
            item = rf"(?s)[{gap}\s]*(?:{_QUOTED}|np\.\w+\(([^()]*)\)|([^{gap}]+)|$)"
            marked = pc.replace_substring_regex(inside.filter(wanted), item, r"\1\2\3\4" + _BETWEEN)
        else:
            marked = pc.replace_substring_regex(inside.filter(wanted), f"[{gap}]", _BETWEEN)
        inside = pc.replace_with_mask(inside, wanted, marked)
    if (escaped := matches(cells, r"""['"].*\\""")).any():
        inside = _replaced(inside, escaped, list(map(_unescaped, inside.filter(escaped).to_pylist())))
    return inside


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else {"n": "\n", "t": "\t", "r": "\r"}.get(code, code)

    # JSON writes a character beyond 16 bits as two escapes.
    return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _own_flags(ids: set[str]) -> tuple[str, ...]:
    """The column's words for false and true, if it has one such pair, or half of one, and little else."""
    by_word = {text.lower(): text for text in sorted(ids)}
    if by_word and by_word.keys() <= set(FLAG_PAIRS[0]):
        return FLAG_PAIRS[0]
    pairs = [pair for pair in (*FLAG_PAIRS, ("0", "1")) if not by_word.keys().isdisjoint(pair)]
    if len(pairs) != 1:
        return ()
    others = by_word.keys() - pairs[0]
    # Beside other letters or digits, as among the directions N, S and E, a letter or a digit is no flag.
    if others and (len(others) > 2 or not by_word.keys() >= set(pairs[0]) or min(map(len, others)) < 2):
        return ()
    return tuple(by_word.get(word, word) for word in pairs[0])


def _with_exponent(text: pa.Array) -> np.ndarray | None:
    """A mask of the cells such as `1e+05`, or None if there are none."""
    if bytes_of(text).min(initial=0xFF) > ord(".") or not _has_any(text, "+."):
        return None
    offsets, data = string_buffers(text)
    found = data.take(offsets[:-1], mode="clip") <= ord("9")  # a look at the first byte rules out words
    found[found] = matches(text.filter(found), _EXPONENT)
    return found if found.any() else None


def _written_out(cell: str) -> str:
    number = Decimal(cell)
    return str(int(number)) if number == int(number) else cell


def _is_rounded(cell: str) -> bool:
    """Whether digits were left out. R's `1.2e+07` is exact, unlike C's six digits and a spreadsheet's `1.2E+11`."""
    number = Decimal(cell)
    digits = len(number.normalize().as_tuple().digits)
    is_short = "+" in cell and int(number.as_tuple().exponent) > 0
    by_spreadsheet = "E" in cell and (digits > 1 or number.adjusted() >= 11)
    return abs(number) > _MAX_EXACT or (is_short and (digits >= 6 or by_spreadsheet))


def _has_any(text: pa.Array, marks: str) -> bool:
    data = bytes_of(text).tobytes()
    return any(mark in data for mark in marks.encode())


def _share_with(cells: pa.Array, mark: str) -> float:
    return pc.match_substring(cells, mark).true_count / len(cells) if _has_any(cells, mark) else 0.0


def _among(text: pa.Array, words: tuple[str, ...]) -> np.ndarray:
    """True for each cell that is one of the words. Only cells that are short enough are looked up."""
    found = np.diff(string_buffers(text)[0]) <= max(len(word.encode()) for word in words)
    if found.any():
        found[found] = pc.is_in(text.filter(found), pa.array(words, pa.string())).to_numpy(zero_copy_only=False)
    return found


def _count_in_rows(lists: pa.Array, is_counted: np.ndarray) -> np.ndarray:
    return np.bincount(pc.list_parent_indices(lists).to_numpy()[is_counted], minlength=len(lists))


def _filled(cells: pa.Array) -> pa.Array:
    return cells.filter(~missing) if (missing := _among(cells, NULLS + NULLS_OR_IDS)).any() else cells


def _replaced(text: pa.Array, mask: np.ndarray, cells: list[str]) -> pa.Array:
    return pc.replace_with_mask(text, mask, pa.array(cells, pa.string()))
