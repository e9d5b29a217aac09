"""From a log to what `fit` is given: the candidates of earlier windows, and `ctr`'s setup for ranking those."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jagline as jl
from jagline.features._timestamps import DAY, shown_moment
from jagline.formats import reading_as
from jagline.formats._cache import cached
from jagline.formats._keys import hash_integers
from jagline.formats._roles import ITEM, USER
from jagline.interactions._attributes import Attributes
from jagline.interactions._histories import HISTORIES, HistoryRows
from jagline.interactions._lists import is_list
from jagline.interactions._options import LogOptions
from jagline.interactions._popularity import Repeats
from jagline.interactions._split import SPLIT, Split
from jagline.interactions._summaries import Summaries
from jagline.interactions._windows import (
    Events,
    Window,
    chosen_horizon,
    hits_in,
    repeated_share,
    users_of,
    windows_before,
    without_strays,
)
from jagline.loading._derived import cached_for, derived
from jagline.pipeline._packing import prepare
from jagline.pipeline._run_records import COLUMNS
from jagline.recipes import Data, HoldOut, Setup, Source, Splits, Training, ctr
from jagline.recipes._recommending import describe_repeats, options_to_keep
from jagline.recipes.recommend._evaluation import choose_order
from jagline.recipes.recommend._inputs import SERVED, TABLES, WINDOW, as_ctr_run
from jagline.recipes.recommend._sources import VERSION
from jagline.store._manifest import MANIFEST
from jagline.util._files import checksum
from jagline.util._messages import quietly, say, say_progress

_FEWEST_WINDOWS, _MOST_WINDOWS, _MOST_USERS = 4, 10, 3000  # the last is for each window
_ENOUGH_LISTS, _WHOLE_LISTS = 10_000, 4000  # beyond the second number, a share of each list's misses is left out
_LEAST_UNTAKEN = 30  # hits among the items that nobody had taken, for the ranker to learn their worth
# The rankers are small, since a request scores some 200 rows. On few lists an ensemble validates no better.
_RANKERS: dict[str, Any] = {"ensemble": {"buckets": 48}, "deep": {"buckets": 24, "dropout": 0.0, "embedding_l2": 0.0}}
_LISTS_FOR_ENSEMBLE = 2000


class WholeLog(HoldOut):
    """The task cuts the log by time. A continued run learns from the latest windows of the whole chain's events."""

    def sources(self, given: dict[str, Source], data: Data) -> dict[str, Source]:
        if data.valid:
            raise jl.JaglineError("recommend validates on a window of the log; give the files of --valid to --train")
        return given

    def splits(self, packed: Splits, data: Data, preprocessor: Any) -> Splits:
        return packed


def setup(task: Any, splits: Splits, data: Data) -> Setup:
    """`task` is a `RecommendTask`, whose options and tables this settles."""
    log, earlier, given = HistoryRows.of(splits.train), data.resumed or data.continued, task.options.keep_seen
    events = Events.of(log.histories, ", ".join(data.train))
    tested = None if splits.test is None else Events.of(HistoryRows.of(splits.test).histories, ", ".join(data.test))
    task.options = options_to_keep(task.options, log.store, data.resumed)
    task.options = replace(task.options, horizon=task.options.horizon or chosen_horizon(events))
    events = without_strays(events, task.horizon)
    end = float(events.times.max())
    test = Window(end - task.horizon * (splits.test is None), end)
    valid, train, lists = _windows(events, test, task.options.horizon)
    repeats = Repeats(repeated_share(events, valid), given=given)
    if earlier and given is None:  # its ranker has learnt one way or the other
        repeats = replace(repeats, given=earlier.settings["options"]["keep_seen"])
    else:
        say(describe_repeats(repeats))
    task.options = replace(task.options, keep_seen=repeats.keep_seen)
    tables = _tables(task, log.store.path, events.joined(tested) if tested else events, train[-1].start, data.continued)
    key = [log.histories.fingerprint, task.tables_id, task.horizon, repeats.keep_seen, valid]

    def write_lists(folder: Path) -> None:
        for name, windows in {"valid": [valid], "train": train}.items():
            if not len(rows := pa.concat_tables(_lists(task, events, windows, _WHOLE_LISTS / lists))):
                raise jl.JaglineError(
                    f"from {shown_moment(windows[-1].start)} to {shown_moment(windows[0].end)}, nobody took an item "
                    "that could have been recommended, so there is nothing to learn. Give a longer log or --horizon; "
                    "or --items, if the items are always new; or --keep-seen, if users only come back to their own"
                )
            pq.write_table(rows, folder / f"{name}.parquet")

    folder = cached_for(log.store, {"candidates": key}, write_lists, what="its windows' candidates")
    hits = pq.ParquetFile(folder / "train.parquet").read(["item_age", "list", "taken"])
    hits = hits.filter(hits["taken"].to_numpy() > 0)
    lists = len(hits["list"].unique())
    model = "ensemble" if lists >= _LISTS_FOR_ENSEMBLE else "deep"
    model = as_ctr_run(data.earlier).settings["options"]["model"] if data.earlier else model
    ranker = _ranker_setup(folder, data, model)
    settings = {
        "version": VERSION,
        "data": key,
        "tables": task.tables_id,
        "validation": valid,
        "learnt_until": max(valid.start, earlier.settings["setup"]["learnt_until"]) if earlier else valid.start,
        "ranks_untaken": bool(np.isnan(hits["item_age"].to_numpy()).sum() >= _LEAST_UNTAKEN),
        "ranker": {"options": asdict(ranker.options), "setup": dict(ranker.settings)},
        SPLIT: asdict(Split()),  # tells the next run of a chain that no event waits to be learnt
    }
    own = _defaults(len(ranker.train), lists, continued=data.continued is not None)
    usual = replace(ranker.defaults, patience=None) if model == "ensemble" else Training(optimizer="adam", lr=0.003)
    files = {name: path for name, path in ranker.files.items() if name != COLUMNS}
    last = partial(derived, log.store, "its last window", lambda: [users_of(events.between(*test))], key)
    return replace(
        Setup(**{each.name: getattr(ranker, each.name) for each in fields(Setup)}),
        test=last(metadata={WINDOW: test}) if splits.test is None else splits.test,
        metrics=[],  # these lists are samples, so their NDCG would mislead
        defaults=own._over(usual),
        parameter_groups=ranker.parameter_groups if model == "ensemble" else None,
        files=files | {HISTORIES: log.histories.store.path, TABLES: tables, SERVED: task.snapshot_folder(events)},
        settings=settings,
        finish=partial(choose_order, device=data.device),
    )


def _windows(events: Events, test: Window, horizon: str) -> tuple[Window, list[Window], int]:
    """The window that validates, those that train, and how many users' lists the latter give."""
    valid, *train = windows_before(events, test.start, horizon, 1 + _MOST_WINDOWS)
    users = [len(events.between(*each).users) for each in train]
    lists = np.cumsum(np.minimum(users, _MOST_USERS))
    train = train[: max(_FEWEST_WINDOWS, 1 + int(np.searchsorted(lists, _ENOUGH_LISTS)))]
    tests = f", and those after {shown_moment(test.start)} test" if test.start < test.end else ""
    say(
        f"the ranker learns from {len(train)} windows from {shown_moment(train[-1].start)} on; the events after "
        f"{shown_moment(valid.start)} validate{tests}"
    )
    if tests and 20 * (tested := len(events.between(*test).users)) < max(users):
        say(f"warning: the last window has {tested:,} users, and an earlier one {max(users):,}; check the latest times")
    return valid, train, int(lists[len(train) - 1])


def _tables(task: Any, log: Path, events: Events, start: float, continued: jl.Run | None) -> Path:
    """A continued run keeps the earlier one's columns, and its rows too unless it is given a newer table.

    `log` is the store of the training events, `events` has those of --test too, and `start` is the first window's.
    """
    inputs, spellings = replace(LogOptions.of(task.options), items=None), events.catalog.spellings
    paths = {"users": task.options.users, "items": task.options.items}

    def build(folder: Path) -> None:
        pairs = events.users[events.items.row_ids], events.catalog.keys[events.items.values]
        for (name, path), role, keys in zip(paths.items(), (USER, ITEM), (pairs, pairs[::-1]), strict=True):
            table = Attributes.load(continued.path / TABLES / name) if continued else Attributes()
            if path is not None and continued:
                table = table.renewed(path, role, inputs, spellings).with_own_traits()
            elif path is not None:
                table = Attributes.fit(path, role, inputs, spellings, Summaries(*keys, events.times, start))
            table.save(folder / name)

    key = {"tables": [repr(inputs), *map(bool, paths.values()), continued and continued.settings["setup"]["tables"]]}
    key["log"] = [events.digest, repr(spellings), start]
    folder = cached([log / MANIFEST, *filter(None, paths.values())], key, build, what="the tables of users and items")
    task.users, task.items = (Attributes.load(folder / name) for name in paths)
    task.tables_id = [checksum(file) for file in sorted(folder.iterdir())]
    task.users.report("users", events.users, must_match=True)
    task.items.report("items", events.catalog.keys, must_match=True)
    return folder


def _lists(task: Any, events: Events, windows: Sequence[Window], share: float) -> Iterator[pa.Table]:
    """The ranker's rows: the candidates that were taken, and a `share` of the others of the same users."""
    for number, window in enumerate(windows):
        say_progress(f"finding the candidates as of {shown_moment(window.start)}")
        funnel, count = task.funnel_of(events.until(window.start)), 0
        # Users are in the order of their hashes, so the first ones are a fair sample.
        some = users_of(events.between(*window))[: 5 * _MOST_USERS]
        # Hiding a tenth's attributes teaches the ranker to serve a visitor who is in no table.
        is_hidden = hash_integers(some["group"].to_numpy(), number) % 10 == 0
        for users, found in funnel.in_parts([some.append_column("is_hidden", pa.array(is_hidden))]):
            owners, taken = found.pairs.rows, hits_in(found.pairs, users, funnel.catalog)
            lists = hash_integers(users["group"].to_numpy(), number)[owners]
            is_drawn = hash_integers(funnel.catalog.keys[found.pairs.columns], lists) / 2.0**64 < share
            rows = pa.table(found.inputs | {"list": lists.view(np.int64), "taken": taken.astype(np.int8)})
            has_hit = np.bincount(owners, taken) > 0  # a list without one teaches no order
            yield rows.filter(taken | (is_drawn & has_hit[owners]))
            if (count := count + has_hit.sum()) >= _MOST_USERS:
                break


def _ranker_setup(lists: Path, data: Data, model: str) -> Any:
    """Every column's kind is named, so that none is guessed from its first rows."""
    files, kinds = {side: [str(lists / f"{side}.parquet")] for side in ("train", "valid")}, dict[str, Any]()
    for column in list(pq.read_schema(files["train"][0]))[:-2]:
        is_text = (column.type.value_type if is_list(column) else column.type) == pa.string()
        kind = (("vector", "multi_valued") if is_list(column) else ("numeric", "categorical"))[is_text]
        kinds[kind] = (*kinds.get(kind, ()), column.name)
    usual = {"task": "ranking", "label": "taken", "group": "list", "time_column": "none", "statistics": False}
    runs = {name: as_ctr_run(run) for name in ("init", "resumed", "continued") if (run := getattr(data, name))}
    data = replace(data, test=(), hold_out=False, **dict[str, Any](files | runs))
    options = ctr.recipe.Options(**usual, **kinds, **_RANKERS[model], model=model, dim=4, hidden="64,32")
    with quietly(), reading_as():
        return prepare(ctr.recipe, data, options)


def _defaults(rows: int, lists: int, *, continued: bool) -> Training:
    """With few users, more than two epochs learn the windows' own items by heart. A chain meets each window often."""
    epochs = 2 if continued else min(6, max(2, lists // 300))
    size = int(np.clip(2 ** round(np.log2(max(rows, 100) / 100)), 32, 2048))
    steps = {"epochs": epochs, "batch_size": size, "valid_every_epochs": 2, "valid_batch_size": 8192}
    return Training(schedule="linear", **steps)  # type: ignore[arg-type]


def generate(folder: Path, options: object, rows: int | None) -> list[Path]:
    """For `bench`: 100 days of events among 10,000 items, the first of which are the most popular."""
    generator, count = np.random.default_rng(0), rows or 100_000
    users, items = generator.integers(count // 25 + 1, size=count), (10_000 ** generator.random(count)).astype(int)
    times = 1_700_000_000 + generator.integers(100 * DAY, size=count)
    pq.write_table(pa.table({"user": users, "item": items, "time": times}), folder / "events.parquet")
    return [folder / "events.parquet"]
