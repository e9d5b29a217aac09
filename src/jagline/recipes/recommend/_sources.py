"""The sources of candidates, and the `Snapshot` that holds what they have learnt from the events up to one moment.

Ages and half-lives are counted in horizons, so the same settings suit a shop's fortnight and a news site's hour.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import safetensors.numpy

from jagline.interactions._attributes import Attributes
from jagline.interactions._catalog import Catalog
from jagline.interactions._lists import Lists, is_first
from jagline.interactions._windows import Events
from jagline.util._files import read_versioned, write_json
from jagline.util._sparse_matrix import SparseMatrix

if TYPE_CHECKING:
    from jagline.recipes.recommend._funnel import Funnel

VERSION = 1  # of what a run of this recipe keeps
_FEWEST_TAKERS = 3  # the neighbours of a rarer item would spell out a history, and an export must not
_LONGEST_UNTIMED = 2000
_LONGEST_PROFILE = 400  # of a user's items, the latest and most taken, which bounds what one user costs


def decay(ages: np.ndarray, half_life: float) -> np.ndarray:
    return np.exp2(ages * (-1 / half_life))


class Activity:
    """Some users' histories, summed up for each pair of a user and an item.

    Attributes:
        pairs: [users, items], with the number of events.
        first, last: The ages of each pair's first and last event.
        traits: [users, traits of users].
    """

    def __init__(self, history: Lists, ages: np.ndarray, traits: SparseMatrix) -> None:
        self.history, self.ages, self.traits, self.owners = history, ages, traits, history.row_ids
        self._order = order = np.argsort(self.owners << 32 | history.values, kind="stable")
        self._starts = starts = np.flatnonzero(is_first(self.owners[order], history.values[order]))
        counts, firsts = np.diff(starts, append=len(order)), order[starts]
        self.pairs = SparseMatrix.of(self.owners[firsts], history.values[firsts], counts, len(history))
        self.latest_events = order[starts + counts - 1]
        self.first, self.last = ages[firsts], ages[self.latest_events]

    def recent(self, half_life: float) -> np.ndarray:
        """For each pair, its events, of which older ones count less."""
        return np.add.reduceat(decay(self.ages[self._order], half_life), self._starts)

    @cached_property
    def profile(self) -> SparseMatrix:
        whole = self.pairs.with_values(np.log1p(self.recent(4)))
        return whole.top(_LONGEST_PROFILE) if self.history.lengths.max() > _LONGEST_PROFILE else whole

    @cached_property
    def user_ages(self) -> tuple[np.ndarray, np.ndarray]:
        """The ages of each user's first and last event, which are NaN for a new user."""
        ages, lengths, starts = np.append(self.ages, np.nan), self.history.lengths, self.history.starts
        return ages[np.where(lengths, starts, -1)], ages[np.where(lengths, starts + lengths - 1, -1)]

    def trait_shares(self, item_traits: SparseMatrix, count: int) -> SparseMatrix:
        """[users, traits of items]: the share of each user's profile that has the trait."""
        totals = np.bincount(self.profile.rows, self.profile.values, len(self.profile)).clip(min=1e-30)
        return self.profile.with_values(self.profile.values / totals[self.profile.rows]).times(item_traits, count)


class CandidateSource:
    """Scores items for some users. As a rule that is a product of what they have done and a matrix that is learnt.

    Attributes:
        name: The prefix of its scores in `eval`.
        count: How many candidates it gives each user.
        by_item: Its matrix has a row for each item.
    """

    name: str
    count, by_item = 50, False

    def learn(self, past: Activity, snapshot: Snapshot) -> SparseMatrix | None:
        return None

    def scores(self, users: Activity, funnel: Funnel) -> SparseMatrix:
        """[users, items]. Only an item with a score above 0 can be a candidate."""
        raise NotImplementedError


class OwnItems(CandidateSource):
    """What the user has taken before, by how often and how lately."""

    name, count = "own", 100

    def scores(self, users: Activity, funnel: Funnel) -> SparseMatrix:
        return users.pairs.with_values(users.recent(4).clip(min=1e-30))


class SimilarItems(CandidateSource):
    """EASE (Steck, 2019): a ridge regression of each item on all the others, among the items that are taken most."""

    name, by_item = "similar", True
    _ITEMS, _WEIGHTS_KEPT, _RIDGE = 3000, 300, 200

    def learn(self, past: Activity, snapshot: Snapshot) -> SparseMatrix:
        width, profile = len(snapshot.catalog), past.profile
        demand = np.bincount(profile.columns, profile.values.clip(max=0.7), width)
        common = np.sort(np.argsort(-demand, kind="stable")[: self._ITEMS])
        places, size = np.full(width, -1), len(common)
        places[common] = np.arange(size)
        taken = SparseMatrix.of(profile.rows, places[profile.columns], np.sqrt(profile.values), len(profile))
        taken = taken.where(taken.columns >= 0)
        together, gram = taken.transposed(size).times(taken, size), self._RIDGE * np.eye(size)
        gram[together.rows, together.columns] += together.values
        inverse = np.linalg.inv(gram)
        inverse /= -inverse.diagonal()
        np.fill_diagonal(inverse, 0)
        rows = np.arange(size).repeat(kept := min(size, self._WEIGHTS_KEPT))
        columns = np.argpartition(-np.abs(inverse), kept - 1)[:, :kept].ravel()
        return SparseMatrix.of(common[rows], common[columns], inverse[rows, columns], width)

    def scores(self, users: Activity, funnel: Funnel) -> SparseMatrix:
        return users.profile.times(funnel.matrices[self.name], funnel.width)


class NextItems(CandidateSource):
    """What others took just after, or just before, the user's latest items. It reaches uncommon items too."""

    name, count, by_item = "next", 30, True
    _STEPS, _NEIGHBOURS, _LATEST = np.array([1, 2, 3, 4, 5, -1, -2, -3]), 50, 30

    def learn(self, past: Activity, snapshot: Snapshot) -> SparseMatrix:
        items, width, events = past.history.values, len(snapshot.catalog), np.arange(len(past.ages))
        near = (events[:, None] + self._STEPS).clip(0, len(events) - 1).astype(np.int32)
        is_usable = (past.owners[near] == past.owners[:, None]) & (items[near] != items[:, None])
        weights = is_usable * (np.where(self._STEPS > 0, 1, 0.5) / np.sqrt(np.abs(self._STEPS))).astype(np.float32)
        around = SparseMatrix(np.arange(0, near.size + 1, len(self._STEPS)), items[near].ravel(), weights.ravel())
        recency = decay(past.ages, 8)
        shares = recency / (np.bincount(items, recency)[items] + 5)
        events_of_items = SparseMatrix.of(events, items, shares, len(events)).transposed(width)
        return events_of_items.times(around, width, self._NEIGHBOURS)

    def scores(self, users: Activity, funnel: Funnel) -> SparseMatrix:
        latest = users.history.latest(self._LATEST)
        profile = SparseMatrix.of(latest.row_ids, latest.values, 1 / (1 + latest.ages), len(latest))
        return profile.times(funnel.matrices[self.name], funnel.width)


class Peers(CandidateSource):
    """What users with the same traits take more often than others do. It needs no history."""

    name = "peers"

    def learn(self, past: Activity, snapshot: Snapshot) -> SparseMatrix:
        return _favoured(past, past.pairs.with_values(decay(past.last, 2)), len(snapshot.catalog), snapshot)

    def scores(self, users: Activity, funnel: Funnel) -> SparseMatrix:
        return users.traits.times(funnel.matrices[self.name], funnel.width)


class NewItems(CandidateSource):
    """Items that are new, or were never taken, by the traits that the user and their peers like."""

    name, count = "new_items", 30

    def learn(self, past: Activity, snapshot: Snapshot) -> SparseMatrix:
        """[traits of users, traits of items]."""
        items, count = snapshot.items, len(snapshot.items.trait_keys)
        traits = items.traits(items.cells(items.find(snapshot.catalog.keys)), len(snapshot.catalog))
        shares = past.trait_shares(traits.with_values(np.ones(len(traits.values))), count)
        lately = shares.with_values(shares.values * decay(past.user_ages[1], 2)[shares.rows])
        return _favoured(past, lately, count, snapshot)

    def scores(self, users: Activity, funnel: Funnel) -> SparseMatrix:
        return funnel.tastes(users).top(20).times(funnel.new_items_by_trait, funnel.width)


def _favoured(past: Activity, taken: SparseMatrix, width: int, snapshot: Snapshot) -> SparseMatrix:
    """For each trait of users, by how much more than chance explains its users have `taken` each column."""
    traits, count = past.traits, len(snapshot.users.trait_keys)
    presence = decay(past.user_ages[1], 2)
    sizes = np.bincount(traits.columns, presence[traits.rows], count)
    traits = traits.where(sizes[traits.columns] >= 5)  # so that no trait tells what one user did
    found = traits.transposed(count).times(taken, width)
    usual, size = (np.bincount(taken.columns, taken.values, width) / presence.sum())[found.columns], sizes[found.rows]
    excess = found.values / size - usual - 2 * np.sqrt((usual + 1 / size) / size)
    return found.with_values(excess).where(excess > 0).top(200)


SOURCES = (OwnItems(), SimilarItems(), NextItems(), Peers(), NewItems())


def item_statistics(past: Activity, width: int) -> dict[str, np.ndarray]:
    """Demand is a share of the users of its time, so it stays comparable as a log grows. Three are sources too."""
    (first, last), pairs = past.user_ages, past.pairs

    def demand(ages: np.ndarray, of_users: np.ndarray, half_life: float, counted: Any = True) -> np.ndarray:
        users = max(1, decay(of_users, half_life).sum())
        return np.bincount(pairs.columns, decay(ages, half_life) * counted, width) / users

    oldest, newest, weights = np.zeros(width), np.full(width, np.inf), decay(past.last, 8)
    np.maximum.at(oldest, pairs.columns, past.first)
    np.minimum.at(newest, pairs.columns, past.last)
    again = np.bincount(pairs.columns, weights * (past.first > past.last), width)
    found = {
        "popular": demand(past.last, last, 0.5),
        "trending": demand(past.last, last, 0.1),
        "long_run": demand(past.last, last, 4),
        "newcomers": demand(first[pairs.rows], first, 1, first[pairs.rows] - past.first <= 1),
        "repeated": again / (np.bincount(pairs.columns, weights, width) + 3),
        "item_age": oldest.clip(max=8),
        "item_idle": newest,
    }
    found["surge"] = found["trending"] / (found["popular"] + 1 / len(last))
    found["season"] = found["popular"] / (found["long_run"] + 1 / len(last))
    return {name: values.astype(np.float32) for name, values in found.items()}


def _usual_ages(past: Activity) -> np.ndarray:
    """For a history without times: its events come in visits of the usual size, at the usual intervals."""
    starts = np.flatnonzero(is_first(past.owners, past.ages))
    gaps = -np.diff(past.ages[starts])[np.diff(past.owners[starts]) == 0]
    visits = np.arange(_LONGEST_UNTIMED) // round(len(past.ages) / len(starts))
    return (visits + 0.5) * (gaps.mean() if len(gaps) else 1.0)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """All that is learnt from the events up to `now`, the time of the last one. It names no user.

    Args:
        catalog: The items of those events.
        usual_ages: The usual age of a user's last event, of the one before, and so on.
    """

    catalog: Catalog
    users: Attributes
    items: Attributes
    horizon: float
    now: float
    usual_ages: np.ndarray
    statistics: dict[str, np.ndarray]
    matrices: dict[str, SparseMatrix]

    @classmethod
    def learn(cls, events: Events, users: Attributes, items: Attributes, horizon: float) -> Self:
        events, now = events.compacted(), float(events.times.max())
        traits = users.traits(users.cells(users.find(events.users)), len(events.users))
        past = Activity(events.items, (now - events.times) / horizon, traits.with_values(np.ones(len(traits.values))))
        statistics = item_statistics(past, len(events.catalog))
        snapshot = cls(events.catalog, users, items, horizon, now, _usual_ages(past), statistics, matrices={})
        is_shared = np.bincount(past.pairs.columns) >= _FEWEST_TAKERS
        for source in SOURCES:
            if (matrix := source.learn(past, snapshot)) is not None:
                if source.by_item:
                    matrix = matrix.where(is_shared[matrix.rows] & is_shared[matrix.columns])
                snapshot.matrices[source.name] = matrix
        return snapshot

    @cached_property
    def all_items(self) -> Catalog:
        """The catalog, followed by the items of the table that nobody has taken."""
        table, known = self.items.table, self.catalog
        untaken = [table.keys.filter(known.find(table.hashes) < 0)] if table else []
        return Catalog.of_ids(pa.concat_arrays([known.ids, *untaken]), known.spellings)

    def save(self, folder: Path) -> None:
        """Without the tables."""
        Catalog.of(self.catalog.table, self.catalog.spellings, folder / "items")
        arrays = self.statistics | {"usual_ages": self.usual_ages}
        for name, matrix in self.matrices.items():
            arrays |= {f"{name}.{part}": array for part, array in enumerate(matrix.arrays)}
        safetensors.numpy.save_file(arrays, folder / "snapshot.safetensors")
        content = {"horizon": self.horizon, "now": self.now, "matrices": list(self.matrices)}
        write_json(folder / "snapshot.json", {"format": "jagline-snapshot", "version": VERSION} | content)

    @classmethod
    def load(cls, folder: Path, users: Attributes, items: Attributes) -> Self:
        content = read_versioned(folder / "snapshot.json", "snapshot", VERSION)
        arrays = safetensors.numpy.load_file(folder / "snapshot.safetensors")
        matrices = {
            name: SparseMatrix(*(arrays.pop(f"{name}.{part}") for part in range(3))) for name in content["matrices"]
        }
        horizon, now, ages = content["horizon"], content["now"], arrays.pop("usual_ages")
        return cls(Catalog.open(folder / "items"), users, items, horizon, now, ages, arrays, matrices)
