"""`Funnel`: from some users to their candidates, with the ranker's inputs for each."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features.kinds import Vector
from jagline.interactions._filters import Filters
from jagline.interactions._lists import Lists, is_first, positions_in
from jagline.interactions._windows import Events
from jagline.recipes.recommend._sources import SOURCES, Activity, NewItems, Snapshot, decay
from jagline.util._sparse_matrix import SparseMatrix

_POPULAR = {"popular": 50, "trending": 20, "newcomers": 20}  # sources alike for all users, and their candidates
_NEW_FOR_A_TRAIT = 200
_TASTE_OF_ALL = 0.1  # for a trait that every item has, by which a user of whom nothing is known gets new items too
_USERS_AT_ONCE = 128


@dataclass(frozen=True)
class Candidates:
    """`pairs` is [users, items]. The ranker's `inputs` and the sources' `scores` have a value for each pair."""

    pairs: SparseMatrix
    inputs: dict[str, Any]
    scores: dict[str, np.ndarray]

    def by_source(self, name: str) -> np.ndarray:
        """The source's order. What it does not propose follows by popularity, with scores from -1 to 0."""
        own = self.scores[name].astype(np.float64)
        return np.where(own > 0, own, self.scores["popular"] - 1.0)

    def best(self, scores: np.ndarray, top: int) -> Lists:
        """The places of each user's best pairs, in order. Ties go to the more popular item."""
        order = np.lexsort((-self.scores["popular"], -scores, self.pairs.rows))
        lengths = np.diff(self.pairs.offsets)
        return Lists(order[positions_in(lengths) < top], np.minimum(lengths, top))


class Funnel:
    """A snapshot, ready for users. Its `catalog` has the snapshot's items, and then the rest of the table of items.

    No input of a pair depends on the filters or on the other candidates, so neither changes its score.

    Args:
        events: Where known users' histories are looked up. They must end where the snapshot does.
        listed: As `Filters` takes it.
    """

    def __init__(
        self, snapshot: Snapshot, events: Events | None, listed: np.ndarray | None, *, keep_seen: bool
    ) -> None:
        self.snapshot, self.matrices, known, items = snapshot, dict(snapshot.matrices), snapshot.catalog, snapshot.items
        self.catalog = snapshot.all_items
        self.width, self.filters = len(self.catalog), Filters(self.catalog, listed, keep_seen=keep_seen)
        self.events = events and events.renumbered(self.catalog)
        untaken = (0, self.width - len(known))
        self._statistics = {
            name: np.pad(values, untaken, constant_values=np.nan if name.startswith("item_") else 0)
            for name, values in snapshot.statistics.items()
        }
        for name in (source.name for source in SOURCES if source.by_item):  # an untaken item has no neighbours
            matrix = self.matrices[name]
            self.matrices[name] = replace(matrix, offsets=np.pad(matrix.offsets, untaken, "edge"))
        self._item_rows, self._trait_count = items.find(self.catalog.keys), len(items.trait_keys)
        self._traits = traits = items.traits(items.cells(self._item_rows), self.width)
        self._has_trait = traits.with_values(np.ones(len(traits.values)))
        sizes, demand = np.bincount(traits.columns, minlength=self._trait_count), self._statistics["long_run"]
        self._rarity = np.append(np.log(self.width / sizes.clip(min=1)), 1)
        self._usual_shares = np.bincount(traits.columns, demand[traits.rows], self._trait_count) / demand.sum()
        # An item's promise is how much more than others the items with its traits are taken.
        logs = np.log1p(demand / demand.mean())
        effects = np.bincount(traits.columns, (logs - logs.mean())[traits.rows], self._trait_count) / (sizes + 10)
        self._promise = np.exp(np.bincount(traits.rows, effects[traits.columns], self.width).clip(-10, 10))

    @cached_property
    def new_items_by_trait(self) -> SparseMatrix:
        is_new = ~(self._statistics["item_age"] > 1) & self.filters.is_allowed & (self._item_rows >= 0)
        new, traits = np.flatnonzero(is_new), self._traits.where(is_new[self._traits.rows])
        traits = traits.transposed(self._trait_count)
        rows, items = np.append(traits.rows, np.full(len(new), self._trait_count)), np.append(traits.columns, new)
        weights = self._rarity[rows] * self._promise[items]
        return SparseMatrix.of(rows, items, weights, len(self._rarity)).top(_NEW_FOR_A_TRAIT)

    @cached_property
    def _by_popularity(self) -> dict[str, np.ndarray]:
        allowed, statistics = self.filters.is_allowed, self._statistics
        orders = {name: np.lexsort((-self._promise, -statistics["popular"], -statistics[name])) for name in _POPULAR}
        return {name: order[allowed[order]] for name, order in orders.items()}

    def tastes(self, users: Activity) -> SparseMatrix:
        """[users, traits of items and one more]: the share of their next items that each trait is expected to have."""
        count, own = len(users.pairs), users.trait_shares(self._has_trait, self._trait_count)
        of_peers = users.traits.times(self.matrices[NewItems.name], self._trait_count)
        trust = (items := np.diff(users.pairs.offsets)) / (items + 2)
        everyone = SparseMatrix.of(np.arange(count), np.full(count, self._trait_count), _TASTE_OF_ALL, count)
        parts = [
            own.with_values(own.values * trust[own.rows]),
            of_peers.with_values(of_peers.values * (1 - trust)[of_peers.rows]),
        ]
        return SparseMatrix.sum_of([*parts, everyone])

    def usable(self, order: str) -> str:
        """A source that the filters rule out, as they may `own`, gives way to popularity."""
        return "popular" if order in {each.name for each in SOURCES} - {each.name for each in self.sources} else order

    def in_parts(self, batches: Iterable[pa.RecordBatch], top: int = 10) -> Iterator[tuple[pa.RecordBatch, Candidates]]:
        """A few users at a time, with their candidates."""
        for batch in batches:
            for start in range(0, len(batch), _USERS_AT_ONCE):
                yield (rows := batch.slice(start, _USERS_AT_ONCE)), self.candidates(rows, top)

    def candidates(self, rows: pa.RecordBatch, top: int = 10, only: np.ndarray | None = None) -> Candidates:
        """`rows` are requests, or have just their `group`. With `only`, those are the candidates of the one row."""
        table, keys = self.snapshot.users, rows["group"].to_numpy().view(np.uint64)
        is_hidden = rows["is_hidden"].to_numpy(zero_copy_only=False) if "is_hidden" in rows.schema.names else False
        cells = table.cells(np.where(is_hidden, -1, table.find(keys)), rows)
        traits = table.traits(cells, len(rows))
        users = Activity(*self._histories(rows, keys), traits.with_values(np.ones(len(traits.values))))
        found = {source.name: source.scores(users, self) for source in self.sources}
        if only is None:
            excluded = {"exclude": Lists.from_arrow(rows["exclude"])} if "exclude" in rows.schema.names else {}
            seen = Lists(users.pairs.columns, np.diff(users.pairs.offsets))
            pairs = self._proposed(found, self.filters.hidden(excluded, seen), top)
        else:
            pairs = SparseMatrix.of(np.zeros(len(only)), only, 0, 1)
        scores = {name: self._statistics[name][pairs.columns] for name in _POPULAR}
        scores |= {name: each.at(pairs, self.width) for name, each in found.items()}
        inputs: dict[str, Any] = {name: values[pairs.columns] for name, values in self._statistics.items()}
        for name in (name for name in ("similar", "next", "peers") if name in found):
            best = found[name].top(1)
            highest = np.bincount(best.rows, best.values, len(rows)).clip(min=1e-9)
            inputs |= {name: scores[name], f"{name}_of_best": scores[name] / highest[pairs.rows]}
        inputs |= _habits(users, pairs, self.width) | self._tastes_for(users, pairs)
        when = self.snapshot.now, self.snapshot.horizon
        inputs |= {name: each.take(pairs.rows) for name, each in table.for_ranker("user", cells, *when).items()}
        items = self.snapshot.items
        inputs |= items.for_ranker("item", items.cells(self._item_rows[pairs.columns]), *when)
        return Candidates(pairs, inputs, scores)

    @cached_property
    def sources(self) -> list[Any]:
        users, items = self.snapshot.users, self.snapshot.items
        has = {"own": self.filters.keep_seen, "peers": users.fields, "new_items": items.table}
        return [source for source in SOURCES if has.get(source.name, True)]

    def _histories(self, rows: pa.RecordBatch, keys: np.ndarray) -> tuple[Lists, np.ndarray]:
        """Each row's items and their ages. A history without times is taken to have ended a little while ago."""
        snapshot, items, times = self.snapshot, Lists.empty(len(rows), np.int32), Lists.empty(len(rows), float)
        if self.events is not None:
            items, times = self.events.of_users(self.events.find(keys))
        if "history" in rows.schema.names and (has_own := rows["has_history"].to_numpy(zero_copy_only=False)).any():
            given, own_times = Lists.from_arrow(rows["history"]), Lists.from_arrow(rows["times"]).values
            guessed = snapshot.now - snapshot.usual_ages.take(given.ages, mode="clip") * snapshot.horizon
            numbers, own_times = self.catalog.find(given.values), np.where(np.isnan(own_times), guessed, own_times)
            order = np.lexsort((own_times, given.row_ids))
            items, times = (
                Lists(values[order], given.lengths).filter(numbers[order] >= 0).where(has_own, stored)
                for values, stored in ((numbers, items), (own_times, times))
            )
        now = np.full(len(rows), snapshot.now)  # or the user's last event, if that is later
        np.maximum.at(now, owners := times.row_ids, times.values)
        return items, (now[owners] - times.values) / snapshot.horizon

    def _proposed(self, found: Mapping[str, SparseMatrix], hidden: Lists, top: int) -> SparseMatrix:
        """Each source's best items among those that pass the filters. The popular ones fill any list."""
        count, parts = len(hidden), []
        barred = SparseMatrix.of(hidden.row_ids, hidden.values, 0, count)
        lists = [(found[source.name], source.count) for source in self.sources]
        for name, order in self._by_popularity.items():
            lengths = np.minimum(max(_POPULAR[name], top) + hidden.lengths, len(order))
            places = positions_in(lengths)
            scores = SparseMatrix.of(np.arange(count).repeat(lengths), order[places], len(order) - places, count)
            lists.append((scores, _POPULAR[name]))
        for scores, wanted in lists:
            passes = (scores.values > 0) & self.filters.is_allowed[scores.columns]
            if len(hidden.values):
                passes &= barred.places_of(scores, self.width) < 0
            parts.append(scores.where(passes).top(max(wanted, top)))
        return SparseMatrix.sum_of(parts)

    def _tastes_for(self, users: Activity, pairs: SparseMatrix) -> dict[str, np.ndarray]:
        """For each column of the table of items, how much more than others the user likes the candidate's values."""
        if (items := self.snapshot.items).table is None:
            return {}
        starts = self._traits.offsets[pairs.columns]
        lengths = self._traits.offsets[pairs.columns + 1] - starts
        entries, owners = starts.repeat(lengths) + positions_in(lengths), np.arange(len(starts)).repeat(lengths)
        traits, fields = self._traits.columns[entries], len(items.fields)
        shares = self.tastes(users).at(SparseMatrix.of(pairs.rows[owners], traits, 0, len(pairs)), len(self._rarity))
        cells, size = owners * fields + self._traits.values[entries].astype(np.int64), len(starts) * fields
        lifts = np.bincount(cells, shares / (self._usual_shares[traits] + 0.001), size)
        lifts = lifts / np.bincount(cells, minlength=size).clip(min=1)
        liking = _TASTE_OF_ALL + np.bincount(owners, shares * self._rarity[traits], len(starts))
        by_field = {
            f"taste_{n}": lifts[n::fields] for n, each in enumerate(items.fields) if not isinstance(each, Vector)
        }
        return by_field | {"attributes": liking * self._promise[pairs.columns]}


def _habits(users: Activity, pairs: SparseMatrix, width: int) -> dict[str, np.ndarray]:
    """Counts and recencies of each user, and of the user with each candidate. A visit is a time with any events."""
    own, count, (first, last) = users.pairs, len(pairs), users.user_ages
    is_visit = is_first(users.owners, users.ages)
    visits, events = (np.bincount(users.owners, decay(users.ages, 4) * each, count) for each in (is_visit, 1))
    visit_numbers = np.cumsum(is_visit)
    latest_visits = visit_numbers[(users.history.starts + users.history.lengths - 1)[own.rows]]
    of_user = {
        "user_visits": visits,
        "user_events": events,
        "user_idle": last,
        "user_age": first.clip(max=8),
        "user_repeats": 1 - np.diff(own.offsets) / users.history.lengths.clip(min=1),
    }
    lately = users.recent(4)
    of_pair = {
        "own": lately,
        "own_just_now": users.recent(1),
        "own_count": own.values,
        "own_idle": users.last,
        "own_share": lately / (visits[own.rows] + 0.5),
        "own_visits_since": latest_visits - visit_numbers[users.latest_events],
        "own_overdue": users.last * (own.values - 1) / (users.first - users.last + 0.1),
    }
    places = own.places_of(pairs, width)
    return {name: values[pairs.rows] for name, values in of_user.items()} | {
        name: np.append(values, np.nan)[places] for name, values in of_pair.items()
    }
