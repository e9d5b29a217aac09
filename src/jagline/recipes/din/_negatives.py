"""Negatives: items that a user has not touched."""

import numpy as np

from jagline.interactions._lists import Lists, is_first


def untouched(touched: list[Lists], users: np.ndarray, draws: np.ndarray, items: int) -> np.ndarray:
    """For each draw in [0, 1), an item that is in none of its user's lists, all being equally likely; -1 if none is.

    `draws` has a row for each of `users`. The r-th free item is r plus the number of touched items that have at most r
    free ones below them: with 1 and 2 touched, the free item 1 (from 0) is 1 + 2 = 3. So nothing is drawn twice.
    """
    keys = np.sort(np.concatenate([lists.row_ids * items + lists.values for lists in touched]))
    keys = keys[is_first(keys)]
    starts = np.searchsorted(keys, np.arange(len(touched[0]) + 1) * items)
    counts = np.diff(starts)
    free_below = keys - (np.arange(len(keys)) - np.repeat(starts[:-1], counts))
    free = (items - counts[users])[:, None]
    ranks = (draws * free).astype(np.int64)
    skipped = np.searchsorted(free_below, users[:, None] * items + ranks, side="right") - starts[users][:, None]
    return np.where(free > 0, ranks + skipped, -1)
