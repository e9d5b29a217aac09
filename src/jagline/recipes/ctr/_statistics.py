"""The statistics of ids in a `ctr` run: whether it has them, where they start from, and which rows they count."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jagline as jl
from jagline.features import Features, Statistics
from jagline.features._counts import TABLE_ROWS, countable_fields
from jagline.features._learnt import ROW_KEYS, RowKeys, load_keys, own_keys, repeats, save_keys
from jagline.features._statistics import FILE
from jagline.loading._derived import cached_for
from jagline.recipes import Data, Splits
from jagline.recipes._features import are_training_files, given_stores
from jagline.recipes._stores import whole_column
from jagline.recipes.ctr._options import Options
from jagline.util._messages import say

MOST_ROWS = 2_000_000  # with statistics by default: in a larger log, the ids' vectors have enough to learn from
_SAME_ROWS = 0.5
_HELD_OUT = "held-out-keys"  # a folder in a run, with the keys of the validation rows that its statistics count


class RunStatistics(NamedTuple):
    statistics: Statistics | None
    """Of the training rows alone, for the model that trains and validates."""
    train: jl.Store
    files: dict[str, Path]


def wants_statistics(options: Options, features: Features, rows: int, data: Data) -> bool:
    """The value of `--statistics` for a model that is settled. An earlier run's weights decide, if there is one."""
    if earlier := _run_of_same_model(options, data):
        had = bool(earlier.settings["options"].get("statistics"))
        if options.statistics not in (None, had):
            raise jl.JaglineError(
                f"the model of {earlier.url or earlier.path} takes {'' if had else 'no '}statistics; leave out "
                f"--{'no-' if had else ''}statistics, or start a new run"
            )
        return had
    if options.statistics and not options.model_kind.head:
        raise jl.JaglineError(f"--model {options.model} has no layers to take --statistics; name another model")
    if options.statistics is not None:
        return options.statistics
    if not (options.model == "ensemble" and countable_fields(features)):
        return False
    if data.training.shuffle_shards:
        say("no statistics of ids: they would read all the shards before the first step; --statistics keeps them")
        return False
    if rows > MOST_ROWS or features.layout.table_rows > TABLE_ROWS:
        say(f"no statistics of ids: with {rows:,} rows they cost more than they give; --statistics keeps them")
        return False
    return True


def _run_of_same_model(options: Options, data: Data) -> jl.Run | None:
    """The earlier run, unless `--init` takes some of its weights into another model."""
    return data.earlier if data.earlier and data.earlier.settings["options"]["model"] == options.model else None


def statistics_of(run: jl.Run) -> Statistics | None:
    return Statistics._read(run.path / FILE) if FILE in run._config["files"] else None


def held_out_keys(run: jl.Run) -> list[RowKeys]:
    return load_keys(run.path / _HELD_OUT)


def for_training(
    options: Options, features: Features, splits: Splits, data: Data, without: Sequence[int]
) -> RunStatistics:
    """A first run has no statistics of the fields `without`."""
    earlier = statistics_of(data.earlier) if data.earlier else None
    if not options.statistics or (earlier is None and _run_of_same_model(options, data)):
        return RunStatistics(None, splits.train, {})
    if data.resumed and earlier:
        statistics = earlier
    else:
        share = _share_counted(features, splits, data) if earlier else 0
        if earlier and data.init and share > _SAME_ROWS:  # which would otherwise count twice
            earlier, share = earlier._emptied(), 0
        statistics = Statistics._counted(features, splits.train, earlier, repeated=share > 0, without=without)
    if not statistics.width:
        if not data.resumed:
            say("no statistics of ids: they need a column with one id in each row, and ids that come again")
        return RunStatistics(None, splits.train, {})
    statistics = replace(statistics, _held_out=None)
    say(statistics._description(features))
    files = {} if data.resumed else _files(statistics, features, splits, data)
    train = statistics._training_rows(features, splits.train)
    if splits.valid and not data.valid and statistics._may_have_counted(splits.valid):
        statistics = Statistics._counted(features, splits.train, statistics._emptied())  # or they see their own labels
    return RunStatistics(statistics, train, files)


def _share_counted(features: Features, splits: Splits, data: Data) -> float:
    """The share of the training rows that the earlier run has counted, as it has even if it did not finish."""
    if (earlier := data.earlier) is None or are_training_files(earlier, data.train):
        return float(earlier is not None)
    counted = load_keys(earlier.path)
    return max(repeats(features, store, counted).get("share", 0) for store in given_stores(splits, data))


def _files(statistics: Statistics, features: Features, splits: Splits, data: Data) -> dict[str, Path]:
    """The finished model also counts the rows that were held out of the training files, which are often the latest."""
    held_out = None if data.valid else splits.valid

    def build(folder: Path) -> None:
        if held_out is None:
            statistics.save(folder)
            return
        statistics._with_held_out(features, held_out).save(folder)
        keys = own_keys(held_out)
        if not len(keys.keys) and "time" in held_out.schema:  # a part of a packed store, which has all its rows' keys
            times = whole_column(held_out, "time")
            keys = RowKeys.joined(list(map(own_keys, given_stores(splits, data))))
            keys = keys.where((keys.times >= np.fmin.reduce(times)) & (keys.times <= np.fmax.reduce(times)))
        (folder / _HELD_OUT).mkdir()
        save_keys(folder / _HELD_OUT / ROW_KEYS, [keys])

    settings = {"statistics": statistics._digest, "held out": held_out and held_out.fingerprint}
    folder = cached_for(splits.train, settings, build, what="its run's statistics")
    return {path.name: path for path in sorted(folder.iterdir())}
