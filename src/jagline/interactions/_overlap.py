"""Which events of a new file a chain holds already, where there are no times to tell.

A user's events in one file are a segment. One whose start repeats the end of the user's history overlaps it: after
`a b c`, the segment `b c d` adds only `d`. But people also take items again. So overlaps count only in a file that has
clearly more of them than chance gives: than the histories have when each is cut in two, and than their repeats explain.
"""

from collections import defaultdict

import numpy as np

from jagline.formats._keys import hash_integers
from jagline.interactions._examples import prefix_keys
from jagline.interactions._histories import Histories
from jagline.interactions._lists import Lists, is_first, occurrences_before, places_in

_BASE = 0x9E3779B97F4A7C15  # of the rolling hash; it is odd, so no power of it is 0
_INSIDE_IN_OLD_FILE, _TELLING_IN_OLD_FILE = 0.9, 0.2  # shares of a file's segments
_REPEATS_OF_THE_LAST = 0.25  # a day often starts where the last one ended, as when a purchase is sent back
_LONG = 5  # items of an overlap, which few people take again in the same order
_SURE_START = 3  # items; fewer are often the same in two people's sessions


class Overlaps:
    """Give every user's `old` and `new` items to `count`, and then to `held`. `files` has each new item's file."""

    def __init__(self) -> None:
        self._sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(9))
        self._repeats = self._events = 0

    def count(self, old: Lists, new: Lists, files: np.ndarray) -> None:
        histories, segments, files = _segments(old, new, files)
        overlap, is_inside = _compare(histories, segments)
        cut = np.minimum(segments.lengths, histories.lengths // 2)
        by_chance = _compare(histories.take(np.arange(len(cut)), histories.lengths - cut), histories.latest(cut))[0]
        is_telling = is_inside & ((segments.lengths > 1) | (overlap > 0))  # one item may just have been taken again
        facts = np.stack([segments.lengths, histories.lengths, cut, overlap, by_chance, is_inside, is_telling]) > 0
        facts = np.vstack([facts, overlap >= _LONG, by_chance >= _LONG])
        self._events += len(old.values)
        self._repeats += len(old.values) - len(np.unique(old.row_ids << 32 | old.values))
        for file in np.unique(files):
            self._sums[file] += facts[:, files == file].sum(1)

    def held(self, old: Lists, new: Lists, files: np.ndarray) -> np.ndarray:
        """True for each new item that the old ones include."""
        histories, segments, files = _segments(old, new, files)
        overlap, is_inside = _compare(histories, segments)
        counts = np.zeros(len(segments), np.int64)
        for file in np.unique(files):
            total, returning, cut, overlapping, by_chance, inside, telling, long, long_by_chance = self._sums[file]
            chance = max(by_chance / max(cut, 1), _REPEATS_OF_THE_LAST * self._repeats / max(self._events, 1))
            if overlapping == returning or is_beyond_chance(overlapping / returning, chance):
                counts = np.where(files == file, overlap, counts)
            elif long > 2 * long_by_chance:  # a file that starts a little early overlaps for a few users only
                counts = np.where((files == file) & (overlap >= _LONG), overlap, counts)
            if inside >= _INSIDE_IN_OLD_FILE * total and telling >= _TELLING_IN_OLD_FILE * total:  # an older day's file
                counts = np.where((files == file) & is_inside, segments.lengths, counts)
        return segments.positions < np.repeat(counts, segments.lengths)


def is_beyond_chance(share: float, chance: float) -> bool:
    return share > min(2 * chance, (1 + chance) / 2)


def are_inside(histories: Lists, segments: Lists) -> np.ndarray:
    """For each row, whether the history has the segment's items, one after the other."""
    return _compare(histories, segments)[1]


def _segments(old: Lists, new: Lists, files: np.ndarray) -> tuple[Lists, Lists, np.ndarray]:
    """Each segment's user's history, the segments, and their files."""
    starts = np.flatnonzero(is_first(new.row_ids, files))
    return old.take(new.row_ids[starts]), Lists(new.values, np.diff(starts, append=len(files))), files[starts]


def _compare(histories: Lists, segments: Lists) -> tuple[np.ndarray, np.ndarray]:
    """How many of each segment's items lie up to its history's end, and whether all of it is inside the history."""
    overlap, is_inside = np.zeros(len(segments), np.int64), np.zeros(len(segments), bool)
    rows, starts, lengths = _matches(segments, histories)  # a segment may reach further back than the history does
    whole = (lengths == histories.lengths[rows]) & (lengths > 1)
    first = np.flatnonzero(whole)[is_first(rows[whole])]
    overlap[rows[first]] = (starts + lengths)[first]
    rows, starts, lengths = _matches(histories, segments)
    at_end = starts + lengths == histories.lengths[rows]
    np.maximum.at(overlap, rows[at_end], lengths[at_end])
    is_inside[rows[lengths == segments.lengths[rows]]] = True
    return overlap, is_inside


def _matches(texts: Lists, patterns: Lists) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, start and length of each place from which a text equals its pattern, until one of them ends."""
    powers = np.cumprod(np.full(1 + max(texts.lengths.max(initial=0), patterns.lengths.max(initial=0)), _BASE, "u8"))

    def sums(lists: Lists) -> np.ndarray:
        return np.cumsum(np.append(np.uint64(0), hash_integers(lists.values) * powers[lists.positions]))

    rows, starts = texts.row_ids, texts.positions
    lengths = np.minimum(texts.lengths[rows] - starts, patterns.lengths[rows])
    in_text, in_pattern, here, there = sums(texts), sums(patterns), np.arange(len(rows)), patterns.starts[rows]
    shifted = (in_pattern[there + lengths] - in_pattern[there]) * powers[starts]
    found = ((in_text[here + lengths] - in_text[here]) * powers[0] == shifted) & (lengths > 0)
    return rows[found], starts[found], lengths[found]


def users_by_start(old: Histories, new: Histories) -> np.ndarray:
    """Keys for histories that name no user. One that starts with all of an `old` history takes that one's key."""
    wholes = np.concatenate([prefix_keys(lists)[1] for lists in old.item_keys()])
    order = np.argsort(wholes, kind="stable")
    wholes, found = wholes[order], []
    for lists in new.item_keys():
        prefixes = prefix_keys(lists)[0]
        is_old = places_in(wholes, prefixes) >= 0
        longest = np.zeros((2, len(lists)), np.uint64)  # for each history, the key and the length of its old start
        rows = lists.row_ids[is_old]
        last = np.flatnonzero(is_old)[np.roll(is_first(rows), -1)]
        longest[:, np.unique(rows)] = prefixes[last], lists.positions[last] + 1
        found.append(longest)
    starts, lengths = np.concatenate(found, axis=1)
    places = np.searchsorted(wholes, starts) + occurrences_before(starts)  # equal histories are taken one by one
    is_same = (places < np.searchsorted(wholes, starts, "right")) & (lengths > 0)
    is_same &= (lengths >= _SURE_START) | ((lengths > 1).mean() > 0.5)
    others = hash_integers(new.users, int(old.store.fingerprint[:15], 16))  # the made-up keys are alike on all days
    return np.where(is_same, old.users[order[places.clip(max=len(order) - 1)]], others)
