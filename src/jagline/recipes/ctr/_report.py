"""Looking at a trained model, for `eval` and the report: scores by value, the columns' importance, and curves."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

import jagline as jl
from jagline.features import Features
from jagline.features.kinds import IdField, Slot
from jagline.formats._chunk import column_key
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task import BATCH_ENTRIES, Encoded, batch_bounds
from jagline.recipes import FeaturePreprocessor
from jagline.recipes._days import scores_by_day
from jagline.recipes.ctr._model import Batch, entry_fields
from jagline.recipes.ctr._task import SCORING_BATCH, entries_of
from jagline.recipes.panels import Bars, Curves, Panel, Sample, Table
from jagline.util._messages import say

_MOST_VALUES = 1000
_IMPORTANCE_ROWS, _IMPORTANCE_REPEATS = 20_000, 5
_COLUMNS_IN_FULL, _LEAST_SCREENED, _LEAST_OF_A_CLASS = 32, 200, 20

_ROWS = 50_000
_ROC_POINTS = 200
_BINS = 10
_MOST_FIELDS = 100
_SHUFFLED_ROWS, _REPEATS = 200_000, 3  # rows to score for the importance, over all columns and repeats
_SHUFFLED_ENTRIES = 1 << 23
_MOST_IN_A_TABLE = 20
_ALIKE = 1e-4  # logits within this range count as all the same
_HEADINGS = {"auc": "AUC", "logloss": "log loss", "calibration_error": "calibration error"}
_HEADINGS |= {"mean_score": "mean score", "mean_label": "mean label"}
_SCORED = ("label", "weight", "group")

Scores = dict[str, float]


class Values(NamedTuple):
    """A column's distinct values as text, and each row's place among them."""

    names: list[str]
    places: np.ndarray
    are_ordered: bool = False


def scores_by_column(features: Features, encoded: Encoded, logits: np.ndarray, column: str) -> dict[str, Scores]:
    """For `eval --by`. Raw files give each row's cell. Rows that were encoded earlier have only its id or bucket."""
    store = encoded.store
    if "by" in store.schema:
        cells = pa.Table.from_batches(store.batches(["by"]))["by"]
        distinct = pc.unique(cells).sort()
        values = Values(distinct.to_pylist(), pc.index_in(cells, distinct).to_numpy())
    else:
        batch = jl.take(store, range(len(store)), columns=[name for name in ("index", "field") if name in store.schema])
        if (found := _column_values(features, features._slots(), batch, column)) is None:
            raise jl.JaglineError(
                "encoded rows, such as a run's test split, keep the values of categorical and numeric columns alone, "
                f"and {column!r} is none of these; give the raw files"
            )
        values = found
    scores = _scores_by(features, logits, encoded._column, values)
    if len(values.names) > len(scores):
        say(f"{column} has {len(values.names):,} values; these are the {len(scores):,} commonest")
    return scores


def _column_values(features: Features, slots: list[Slot], batch: Batch, column: str) -> Values | None:
    """For the rows of an encoded batch, the ids or buckets of the column's first field. None if it has none."""
    keys = list(map(column_key, features.field_columns))
    if column_key(column) not in keys:
        return None
    slot = slots[field := keys.index(column_key(column))]
    kind = features._schema.fields[field]
    if (names := kind.row_names(slot)) is None:
        return None
    names |= {slot.missing: "", slot.unknown: "(unknown or rare)"}
    rows = batch["index"].values[entry_fields(features.layout, batch) == field]
    distinct, places = np.unique(rows.numpy(), return_inverse=True)
    return Values([names[row] for row in distinct.tolist()], places, are_ordered=not isinstance(kind, IdField))


def _scores_by(
    features: Features, logits: np.ndarray, column: Callable[[str], Any], values: Values
) -> dict[str, Scores]:
    """`rows` and the scores for each of the commonest values: numbers and ranges in order, others by count."""
    columns = {name: found for name in _SCORED if (found := column(name)) is not None}
    counts = np.bincount(values.places)
    rows_of = np.split(np.argsort(values.places, kind="stable"), np.cumsum(counts)[:-1])
    shown = np.argsort(-counts, kind="stable")[:_MOST_VALUES].tolist()
    with suppress(ValueError):
        shown = sorted(shown, key=None if values.are_ordered else lambda place: float(values.names[place] or "-inf"))
    return {values.names[place]: _scores_on(features, logits, columns, rows_of[place]) for place in shown}


def _scores_on(features: Features, logits: np.ndarray, columns: dict[str, np.ndarray], rows: np.ndarray) -> Scores:
    scores = features.target._evaluate(logits[rows], {name: each[rows] for name, each in columns.items()}.get)
    return {"rows": len(rows)} | {name: float(score) for name, score in scores.items()}


def _logits_of(model: Any, batch: Batch, *, device: Any, size: int, padded: bool = False) -> Tensor:
    """The model's outputs for labelled rows, `size` at a time or fewer where they have many entries."""
    columns = {name: column for name, column in batch.items() if hasattr(column, "to")}
    bounds = batch_bounds(entries_of(columns, len(batch["label"])), size, padded=padded)
    parts = (
        {name: column[start:stop].to(device) for name, column in columns.items()} for start, stop in pairwise(bounds)
    )
    with torch.no_grad():
        return torch.cat([model(part).cpu() for part in parts])


def importance_on(store: Any, features: Features, scorer: Scorer) -> dict[str, dict[str, float]]:
    """For `eval --importance`: `importance` on a sample of the store."""
    rows = np.sort(np.random.default_rng(0).permutation(len(store))[:_IMPORTANCE_ROWS])
    size = scorer.task.scoring.batch_size or scorer.task.batch_size
    score = partial(_logits_of, scorer.model, device=scorer.device, size=size, padded=scorer.is_export)
    return importance(features, score, _take_at_most(store, rows, 32 * BATCH_ENTRIES), _IMPORTANCE_REPEATS)


def _take_at_most(store: Any, rows: np.ndarray, entries: int) -> Batch:
    """These rows or, if their lists are long, an even share of them with about this many entries."""
    probe = rows[:: -(-len(rows) // 256)]
    total = entries_of(jl.take(store, probe), len(probe)).mean() * len(rows)
    return jl.take(store, rows[:: max(1, math.ceil(total / entries))])


def importance(
    features: Features, score: Callable[[Batch], Tensor], batch: Batch, repeats: int
) -> dict[str, dict[str, float]]:
    """For each column, the mean fall in AUC when it is shuffled among the rows, and its deviation over the repeats.

    Each shuffle scores all columns again, which would be quadratic in the columns. So a wide table's columns are first
    tried on a share of the rows that shrinks with their number, and only the 32 that matter most are tried on all.
    """
    columns, found = list(dict.fromkeys(features.field_columns)), {}
    if len(columns) > 2 * _COLUMNS_IN_FULL:
        found = _falls(features, score, _some_rows(batch, _COLUMNS_IN_FULL / len(columns)), columns, 2)
        columns = list(found)[:_COLUMNS_IN_FULL]
    return _largest_first(found | _falls(features, score, batch, columns, repeats))


def _falls(
    features: Features, score: Callable[[Batch], Tensor], batch: Batch, columns: list[str], repeats: int
) -> dict[str, dict[str, float]]:
    targets = {name: batch[name] for name in ("label", "weight") if name in batch}
    whole, rng = features.metrics(score(batch), targets)["auc"], np.random.default_rng(0)
    orders = [torch.from_numpy(rng.permutation(len(batch["label"]))) for _ in range(repeats)]
    found = {}
    for column in columns:
        batches = (shuffled(features, batch, column, order) for order in orders)
        falls = [whole - features.metrics(score(each), targets)["auc"] for each in batches]
        found[column] = {"auc_drop": float(np.mean(falls)), "spread": float(np.std(falls, ddof=1))}
    return _largest_first(found)


def _largest_first(found: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return dict(sorted(found.items(), key=lambda pair: -pair[1]["auc_drop"]))


def _some_rows(batch: Batch, share: float) -> Batch:
    """About this share of the rows, with some of each class of each label, since an AUC needs both."""
    labels = batch["label"].reshape(len(batch["label"]), -1).numpy()
    order = np.random.default_rng(1).permutation(len(labels))
    of_classes = [order[is_in][:_LEAST_OF_A_CLASS] for label in labels[order].T for is_in in (label > 0, label < 1)]
    rows = np.unique(np.concatenate([order[: max(_LEAST_SCREENED, round(share * len(order)))], *of_classes]))
    return {name: column[torch.from_numpy(rows)] for name, column in batch.items() if hasattr(column, "to")}


def shuffled(features: Features, batch: Batch, column: str, order: Tensor) -> Batch:
    """The batch in which row i has the cell of row `order[i]`, in every field that is read from the column."""
    layout, changed = features.layout, dict(batch)
    moved = torch.tensor([name == column for name in features.field_columns])
    indexed, vectors, histories = moved.split(
        [layout.indexed_fields, len(layout.vector_widths), len(layout.history_items)]
    )
    if indexed.any() and layout.one_per_field:
        index = batch["index"].values.view(len(order), -1)
        changed["index"] = batch["index"].with_values(torch.where(indexed, index[order], index).flatten())
    elif indexed.any():
        fields, rows = batch["field"].values.long(), batch["index"].row_ids.long()
        rows = torch.where(indexed[fields], order.argsort()[rows], rows)
        entries, lengths = (rows * len(indexed) + fields).argsort(stable=True), rows.bincount(minlength=len(order))
        for name in ("index", "field", "value"):
            changed[name] = jl.Ragged.from_lengths(batch[name].values[entries], lengths)
    if vectors.any():
        own = vectors.repeat_interleave(torch.tensor(layout.vector_widths))
        changed["vectors"] = torch.where(own, batch["vectors"][order], batch["vectors"])
    for number in histories.nonzero()[:, 0].tolist():
        changed[f"history_{number}"] = batch[f"history_{number}"][order]
    return changed


def panels(sample: Sample) -> Iterator[Panel]:
    features, rows = FeaturePreprocessor.load(sample.run, None).features, sample.pick(_ROWS)
    source = f"{len(rows):,} of {len(sample.store):,} rows" if len(rows) < len(sample.store) else f"{len(rows):,} rows"
    score = partial(_logits_of, sample.model.eval(), device=sample.model.bias.device, size=SCORING_BATCH)
    parts = np.split(rows, range(SCORING_BATCH, len(rows), SCORING_BATCH))
    logits = torch.cat([score(jl.take(sample.store, part)) for part in parts]).double()
    batch = jl.take(sample.store, rows, columns=[name for name in sample.store.schema if "history_" not in name])
    if logits.isfinite().all():
        _warn_if_alike(logits.view(len(rows), -1))
        yield from _curves(features.labels, logits, batch, source)
        yield from _by_day(features, logits, batch, source)
        if len(columns := set(features.field_columns)) <= _MOST_FIELDS:
            picked = sample.pick(min(5000, _SHUFFLED_ROWS // (_REPEATS * len(columns))))
            few = _take_at_most(sample.store, picked, _SHUFFLED_ENTRIES)
            found = importance(features, score, few, _REPEATS)
            if len(columns) > 1 and np.isfinite([each["auc_drop"] for each in found.values()]).all():
                yield _importance(found, len(few["label"]))
                yield from _by_value(features, list(found), logits, batch, source)
    if features.layout.indexed_fields:
        yield _unknown_ids(features, batch, source)


def _warn_if_alike(logits: Tensor) -> None:
    if len(logits) > 1 and (logits.amax(0) - logits.amin(0) < _ALIKE).any():
        say(
            "warning: the model gives all rows the same score, so it has learnt nothing. Try a lower --lr or "
            "--embedding-l2, or more training, and check the columns that are listed above"
        )


def _curves(names: list[str], logits: Tensor, batch: Batch, source: str) -> Iterator[Curves]:
    weights = batch["weight"].double().numpy() if "weight" in batch else np.ones(len(logits))
    columns = (each.double().reshape(len(logits), -1).T.numpy() for each in (logits, batch["label"]))
    for name, scores, labels in zip(names, *columns, strict=True):
        given, suffix = ~np.isnan(labels) & (weights > 0), f": {name}" if len(names) > 1 else ""
        scores, labels, own = scores[given], labels[given], weights[given]
        if labels.any() and not (labels == 1).all():
            yield _roc(f"ROC{suffix}", scores, labels, own, source)
        if given.any():
            yield _calibration(f"Calibration{suffix}", torch.from_numpy(scores).sigmoid().numpy(), labels, own, source)


def _roc(title: str, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, source: str) -> Curves:
    order = np.argsort(-scores)
    thresholds = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))  # rows that tie pass together
    sides = (weights * (1 - labels), weights * labels)
    false, true = (np.append(0, side[order].cumsum()[thresholds]) / side.sum() for side in sides)
    shown = np.unique(np.searchsorted(false + true, np.linspace(0, 2, _ROC_POINTS)).clip(max=len(false) - 1))
    return Curves(
        title=title,
        note=f"AUC {np.trapezoid(true, false):.4f} on {source}.",
        x="false positive rate",
        y="true positive rate",
        lines={"true positive rate": list(zip(false[shown].round(6), true[shown].round(6), strict=True))},
        diagonal=True,
    )


def _calibration(title: str, chances: np.ndarray, labels: np.ndarray, weights: np.ndarray, source: str) -> Curves:
    """Bins of equal counts, since most of a click model's scores lie near 0."""
    bins = np.searchsorted(np.quantile(chances, np.arange(1, _BINS) / _BINS), chances)
    scores, clicks, totals = (np.bincount(bins, weights * each)[np.unique(bins)] for each in (chances, labels, 1))
    whole = totals.sum()
    return Curves(
        title=title,
        note=f"Mean score {scores.sum() / whole:.4g}, click rate {clicks.sum() / whole:.4g}, "
        f"calibration error {np.abs(scores - clicks).sum() / whole:.2g}, on {source}.",
        x="mean score",
        y="click rate",
        lines={"click rate": list(zip(scores / totals, clicks / totals, strict=True))},
        diagonal=True,
    )


def _importance(found: dict[str, dict[str, float]], rows: int) -> Table:
    return Table(
        title="Importance",
        note=f"How much the AUC falls when a column is shuffled among {rows:,} rows, and its deviation over "
        f"{_REPEATS} shuffles. jagline eval --importance uses more of both.",
        columns=["column", "AUC drop", "spread"],
        rows=[[name, round(each["auc_drop"], 4), round(each["spread"], 4)] for name, each in found.items()],
    )


def _by_value(features: Features, columns: list[str], logits: Tensor, batch: Batch, source: str) -> Iterator[Table]:
    """A table of scores by value, for the first of the columns that has few values."""
    slots = features._slots()
    for column in columns:
        try:
            values = _column_values(features, slots, batch, column)
        except jl.JaglineError:  # the ids' text is not kept
            continue
        if values is not None and 1 < len(values.names) <= _MOST_IN_A_TABLE:
            scores = _scores_by(features, logits.numpy(), _scored_columns(batch).get, values)
            yield Table(
                title=f"Scores by {column}",
                note=f"On {source}. jagline eval --by does this for any column.",
                columns=[column, "rows", *_HEADINGS.values()],
                rows=[[value, own["rows"], *map(own.get, _HEADINGS)] for value, own in scores.items()],
            )
            return


def _by_day(features: Features, logits: Tensor, batch: Batch, source: str) -> Iterator[Table]:
    def score(rows: np.ndarray) -> Scores:
        scores = _scores_on(features, logits.numpy(), _scored_columns(batch), rows)
        return {heading: scores[name] for name, heading in _HEADINGS.items()}

    if (time := features._schema.time) and time.format.calendar and "time" in batch:  # and not plain counters
        yield from scores_by_day(batch["time"].numpy(), score, f"On {source}.")


def _scored_columns(batch: Batch) -> dict[str, np.ndarray]:
    return {name: batch[name].numpy() for name in _SCORED if name in batch}


def _unknown_ids(features: Features, batch: Batch, source: str) -> Bars:
    """The table's rows 2f and 2f + 1 stand for a missing and an unknown id of field f."""
    names, index = features.fields[: features.layout.indexed_fields], batch["index"].values.numpy()
    fields = entry_fields(features.layout, batch).long().numpy()
    given, unknown = (
        np.bincount(fields[own], minlength=len(names)) for own in (index != 2 * fields, index == 2 * fields + 1)
    )
    rates = sorted(zip(names, unknown / given.clip(min=1), strict=True), key=lambda pair: -pair[1])
    cut = f" These are the worst {_MOST_FIELDS} of {len(names):,} fields." if len(names) > _MOST_FIELDS else ""
    return Bars(
        title="Unknown ids",
        note=f"The share of a field's values that training never saw, or saw too rarely, on {source}.{cut}",
        bars=rates[:_MOST_FIELDS],
        percent=True,
    )
