"""The usual names of columns, and cells as ids and times."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import Chunk
from jagline.recipes.din._options import Inputs

Role = Literal["user", "item", "time", "rating", "category", "history", "label"]

# In order of preference. Case, spaces and underscores are ignored.
_NAMES: dict[Role, str] = {
    "user": "user user_id uid reviewer_id customer customer_id visitor visitor_id member_id session session_id",
    "item": "item item_id iid parent_asin asin movie_id movie product_id product article_id article sku book_id isbn "
    "song_id track_id video_id business_id candidate",
    "time": "timestamp unix_review_time time ts datetime event_time unix_time created_at date event_date",
    "rating": "rating overall stars",
    "category": "categories category category_id category_ids genres genre cate cate_id cat attributes",
    "history": "history hist sequence item_sequence items item_ids",
    "label": "label click clicked is_click clk",
}
HISTORY_MARKS = ",|;"
# Dates that can be read in one way only, as 01/02/2024 cannot.
_PLAIN_DATES = [day + hour for day in ("%d.%m.%Y", "%d %b %Y", "%b %d, %Y") for hour in ("", " %H:%M", " %H:%M:%S")]
_SOUNDS_LIKE_TIME = re.compile(r"time|(?<!candi)date|^ts_|_at$", re.IGNORECASE)


def names_for(role: Role, inputs: Inputs) -> list[str]:
    chosen = getattr(inputs, f"{role}_column", None)
    return [*([chosen] if chosen else []), *_NAMES[role].split()]


def all_names(inputs: Inputs) -> list[str]:
    return [name for role in _NAMES for name in names_for(role, inputs)]


def find(chunk: Chunk, role: Role, inputs: Inputs) -> str | None:
    return chunk.find(*names_for(role, inputs))


def require(chunk: Chunk, role: Role, inputs: Inputs) -> str:
    remedy = f"Name it with --{role}-column" if hasattr(inputs, f"{role}_column") else ""
    return find(chunk, role, inputs) or chunk.require(names_for(role, inputs)[0], remedy=remedy)


def find_time(chunk: Chunk, inputs: Inputs) -> str | None:
    """Without times the order of rows counts, so a column that may hold them is not passed over in silence."""
    if (found := find(chunk, "time", inputs)) is None:
        for name in filter(_SOUNDS_LIKE_TIME.search, chunk.columns):
            raise JaglineError(f"{chunk.file}: if {name!r} holds the times, pass --time-column; if not, rename it")
    return found


def ids(chunk: Chunk, name: str) -> pa.Array:
    text = plain_ids(chunk.text(name))
    chunk.reject(pc.binary_length(text).to_numpy() == 0, lambda row: f"{name} is empty")
    return text


def plain_ids(text: pa.Array) -> pa.Array:
    """`7.0`, as pandas may write it, is `7`."""
    if not pc.any(pc.ends_with(text, ".0")).as_py():
        return text
    return pc.replace_substring_regex(text, r"^(-?[0-9]+)\.0$", r"\1")


def id_lists(chunk: Chunk, name: str, marks: str = HISTORY_MARKS) -> pa.Array:
    """Cells such as `7 12`, or `['7', '12']` as pandas writes a list. Each of `marks` parts ids as a space does."""
    if not pa.types.is_nested(chunk.columns[name].type):
        text = chunk.text(name)
        if pc.any(listed := pc.match_substring_regex(text, r"(?s)^\[.*\]$")).as_py():
            text = pc.if_else(
                listed, pc.replace_substring_regex(text, r"""^\[['"]?|['"]?\]$|['"]?,?\s+['"]?|['"],['"]""", " "), text
            )
        for mark in marks:
            text = pc.replace_substring(text, mark, " ")
        chunk.columns = {**chunk.columns, name: text}
    lists = chunk.lists(name, " ")
    return pa.ListArray.from_arrays(lists.offsets, plain_ids(lists.values))


def marks_outside(items: pa.Array, marks: str = HISTORY_MARKS) -> str:
    """The marks that no id contains, and that can therefore part ids."""
    return "".join(mark for mark in marks if not pc.any(pc.match_substring(items, mark)).as_py())


def times(chunk: Chunk, name: str, time_format: str | None) -> np.ndarray:
    """Numbers as they are, and dates as seconds since 1970. A date without a zone is in UTC."""
    text = chunk.text(name)
    seconds = np.full(len(chunk), np.nan)
    is_date = np.ones(len(chunk), bool) if time_format else chunk.is_number(name)[1]
    if is_date.any():
        seconds[is_date] = _seconds(text.filter(is_date), time_format)
    if is_date.sum() <= len(chunk) // 2:
        seconds = chunk.numbers(name)
    wanted = (
        f"--time-format {time_format}" if time_format else "a number or an ISO date (for others, see --time-format)"
    )
    chunk.reject(~np.isfinite(seconds), lambda row: f"{name} is {text[row].as_py()[:40]!r}, which is not {wanted}")
    return seconds


def _seconds(dates: pa.Array, time_format: str | None) -> np.ndarray:
    if time_format is None:
        dates = pc.replace_substring(pc.replace_substring(dates, "/", "-"), " UTC", "Z")
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return dates.cast(pa.timestamp("us", zone)).cast(pa.int64()).to_numpy() / 1e6
    distinct = dates.dictionary_encode()
    parsed = np.array([_parse_date(date, time_format) for date in distinct.dictionary.to_pylist()])
    return parsed[distinct.indices.to_numpy()]


def _parse_date(text: str, time_format: str | None) -> float:
    for pattern in [time_format] if time_format else [None, *_PLAIN_DATES]:
        with suppress(ValueError):
            moment = datetime.strptime(text, pattern) if pattern else datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return math.nan
