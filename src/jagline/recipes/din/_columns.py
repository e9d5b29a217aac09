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
# Dates that can be read in one way only, as 01/02/2024 cannot.
_PLAIN_DATES = [day + hour for day in ("%d.%m.%Y", "%d %b %Y", "%b %d, %Y") for hour in ("", " %H:%M", " %H:%M:%S")]
_SOUNDS_LIKE_TIME = re.compile(r"time|(?<!candi)date|^ts_|_at$", re.IGNORECASE)


def names_for(role: Role, inputs: Inputs) -> list[str]:
    chosen = getattr(inputs, f"{role}_column", None)
    return [*([chosen] if chosen else []), *_NAMES[role].split()]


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
    text = chunk.text(name)
    chunk.reject(pc.binary_length(text).to_numpy() == 0, lambda row: f"{name} is empty")
    return text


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
