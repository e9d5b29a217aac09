"""Looking at a trained model, for `eval` and the report: the columns' importance, and panels."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

import jagline as jl
from jagline.features import Features
from jagline.features._targets import Target
from jagline.features._targets._ranking import ndcg
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task import BATCH_ENTRIES, batch_bounds
from jagline.recipes import FeaturePreprocessor
from jagline.recipes._class_panels import class_panels
from jagline.recipes._days import scores_by_day
from jagline.recipes._stores import whole_column
from jagline.recipes.ctr._evaluation import FieldRows, Scores, Values, scores_by, scores_on
from jagline.recipes.ctr._model import Batch, entry_fields
from jagline.recipes.ctr._task import SCORING_BATCH, entries_of
from jagline.recipes.panels import Bars, Curves, Panel, Sample, Table
from jagline.util._messages import say
from jagline.util._scored import Scored

_IMPORTANCE_ROWS, _IMPORTANCE_REPEATS = 20_000, 5
_COLUMNS_IN_FULL, _LEAST_SCREENED, _LEAST_OF_A_CLASS = 32, 200, 20

_ROWS, _OUTPUTS = 50_000, 1 << 22
_MOST_FIELDS = 100
_SHUFFLED_ROWS, _REPEATS = 200_000, 3  # rows to score for the importance, over all columns and repeats
_SHUFFLED_ENTRIES = 1 << 23
_MOST_IN_A_TABLE = 20
_ALIKE = 1e-4  # logits within this range count as all the same
_WORDS = {"auc": "AUC", "logloss": "log loss", "rmse": "RMSE", "mae": "MAE", "ndcg@10": "NDCG@10"}
_SCORED = ("label", "weight", "group")

_ROC_POINTS = 200
_BINS = 10
_DEPTHS = (1, 2, 3, 5, 10, 20)
_ERROR_SHARES = (1, 5, 25, 50, 75, 95, 99)  # per cent
_MOST_GRADES = 31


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
    return importance(features, score, _take_at_most(features, store, rows, 32 * BATCH_ENTRIES), _IMPORTANCE_REPEATS)


def _take_at_most(features: Features, store: Any, rows: np.ndarray, entries: int) -> Batch:
    """These rows or, if their lists are long, an even share of them with about this many entries."""
    probe = rows[:: -(-len(rows) // 256)]
    total = entries_of(jl.take(store, probe), len(probe)).mean() * len(rows)
    return jl.take(store, _in_groups(features, store, rows[:: max(1, math.ceil(total / entries))]))


def _in_groups(features: Features, store: Any, rows: np.ndarray) -> np.ndarray:
    """These rows, or for ranking as many of the store's rows that make up whole groups."""
    return _of_some_groups(whole_column(store, "group"), len(rows)) if features.target.whole_groups else rows


def _of_some_groups(groups: np.ndarray, count: int) -> np.ndarray:
    """The rows of the groups with the lowest ids, which are hashes. The last group is cut to make `count` rows."""
    last = np.partition(groups, count - 1)[count - 1]
    cut = np.random.default_rng(0).permutation(np.flatnonzero(groups == last))
    return np.sort(np.concatenate([np.flatnonzero(groups < last), cut])[:count])


def importance(
    features: Features, score: Callable[[Batch], Tensor], batch: Batch, repeats: int
) -> dict[str, dict[str, float]]:
    """For each column, how much worse the headline metric is when it is shuffled among the rows, with a spread.

    Each shuffle scores all columns again, which would be quadratic in the columns. So a wide table's columns are first
    tried on a share of the rows that shrinks with their number, and only the 32 that matter most are tried on all.
    """
    columns, found = list(dict.fromkeys(features.field_columns)), {}
    if len(columns) > 2 * _COLUMNS_IN_FULL:
        found = _falls(features, score, _some_rows(features, batch, _COLUMNS_IN_FULL / len(columns)), columns, 2)
        columns = list(found)[:_COLUMNS_IN_FULL]
    return _largest_first(found | _falls(features, score, batch, columns, repeats))


def _falls(
    features: Features, score: Callable[[Batch], Tensor], batch: Batch, columns: list[str], repeats: int
) -> dict[str, dict[str, float]]:
    target, rng, scored = features.target, np.random.default_rng(0), _scored_columns(batch)
    if not target.whole_groups:
        scored.pop("group", None)  # which spares the time of gauc

    def headline(rows: Batch) -> Any:
        return target._evaluate(score(rows).double().numpy(), scored.get, with_references=False)[target.headline]

    is_loss = not getattr(whole := headline(batch), "best", 1)
    name = f"{target.headline}_{'rise' if is_loss else 'drop'}"
    orders = [torch.from_numpy(rng.permutation(len(batch["label"]))) for _ in range(repeats)]
    found = {}
    for column in columns:
        scores = (headline(shuffled(features, batch, column, order)) for order in orders)
        falls = [each - whole if is_loss else whole - each for each in scores]
        found[column] = {name: float(np.mean(falls)), "spread": float(np.std(falls, ddof=1))}
    return _largest_first(found)


def _largest_first(found: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return dict(sorted(found.items(), key=lambda pair: -next(iter(pair[1].values()))))


def _some_rows(features: Features, batch: Batch, share: float) -> Batch:
    """About this share of the rows: whole groups, or some of each class of each label, since an AUC needs both."""
    labels = batch["label"].reshape(len(batch["label"]), -1).numpy()
    order = np.random.default_rng(1).permutation(len(labels))
    of_classes = [order[is_in][:_LEAST_OF_A_CLASS] for label in labels[order].T for is_in in (label > 0, label < 1)]
    rows = np.unique(np.concatenate([order[: max(_LEAST_SCREENED, round(share * len(order)))], *of_classes]))
    if features.target.whole_groups:
        rows = _of_some_groups(batch["group"].numpy(), len(rows))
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
    features = FeaturePreprocessor.load(sample.run, None).features
    rows = _in_groups(features, sample.store, sample.pick(min(_ROWS, _OUTPUTS // features.target.width)))
    source = f"{len(rows):,} of {len(sample.store):,} rows" if len(rows) < len(sample.store) else f"{len(rows):,} rows"
    score = partial(_logits_of, sample.model.eval(), device=sample.model.bias.device, size=SCORING_BATCH)
    parts = np.split(rows, range(SCORING_BATCH, len(rows), SCORING_BATCH))
    logits = torch.cat([score(jl.take(sample.store, part)) for part in parts]).double()
    batch = jl.take(sample.store, rows, columns=[name for name in sample.store.schema if "history_" not in name])
    if logits.isfinite().all():
        _warn_if_alike(logits.view(len(rows), -1))
        yield from label_panels(features.target, logits.numpy(), _scored_columns(batch), source)
        yield from _by_day(features, logits, batch, source)
        if len(columns := set(features.field_columns)) <= _MOST_FIELDS:
            picked = sample.pick(min(5000, _SHUFFLED_ROWS // (_REPEATS * len(columns))))
            few = _take_at_most(features, sample.store, picked, _SHUFFLED_ENTRIES)
            found = importance(features, score, few, _REPEATS)
            if len(columns) > 1 and np.isfinite([list(each.values()) for each in found.values()]).all():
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


def _importance(found: dict[str, dict[str, float]], rows: int) -> Table:
    metric, _, change = next(iter(next(iter(found.values())))).rpartition("_")
    return Table(
        title="Importance",
        note=f"The {change} in {_heading(metric)} when a column is shuffled among {rows:,} rows, and its "
        f"deviation over {_REPEATS} shuffles. jagline eval --importance uses more of both.",
        columns=["column", f"{_heading(metric)} {change}", "spread"],
        rows=[[name, *(round(value, 4) for value in each.values())] for name, each in found.items()],
    )


def _by_value(features: Features, columns: list[str], logits: Tensor, batch: Batch, source: str) -> Iterator[Table]:
    """A table of scores by value, for the first of the columns that has few values."""
    slots = features._slots()
    for column in columns:
        try:
            field = FieldRows.of(features, slots, column)
        except jl.JaglineError:  # the ids' text is not kept
            continue
        if field is None:
            continue
        rows = batch["index"].values[entry_fields(features.layout, batch) == field.field].numpy()
        if 1 < len(np.unique(rows)) <= _MOST_IN_A_TABLE:
            scores = scores_by(
                features.target, _condensed(features, logits, batch), Values().add(pa.array(rows)), field
            )
            shown = {value: _shown(features, own) for value, own in scores.items()}
            yield Table(
                title=f"Scores by {column}",
                note=f"On {source}. jagline eval --by does this for any column.",
                columns=[column, *next(iter(shown.values()))],
                rows=[[value, *own.values()] for value, own in shown.items()],
            )
            return


def _by_day(features: Features, logits: Tensor, batch: Batch, source: str) -> Iterator[Table]:
    def score(rows: np.ndarray) -> Scores:
        return _shown(features, scores_on(features.target, _condensed(features, logits, batch), rows))

    if (time := features._schema.time) and time.format.calendar and "time" in batch:  # and not plain counters
        yield from scores_by_day(batch["time"].numpy(), score, f"On {source}.")


def _shown(features: Features, scores: Scores) -> Scores:
    """The scores that a table has room for, by heading: those of all labels together, or else each one's headline."""
    target = features.target
    if target._are_alike:
        own = tuple(f"_{name}" for name in target.names) if len(target.labels) > 1 else ()
        names = [name for name in scores if not name.endswith(own) or name in ("mean_score", "mean_label")]
        return {_heading(name): scores[name] for name in names if not name.startswith(("baseline", "gauc"))}
    each = {f"{_heading(label.headline)}: {label.name}": f"{label.headline}_{label.name}" for label in target.labels}
    headings = {"rows": "rows", _heading(target.headline): target.headline} | each
    return {heading: scores[name] for heading, name in headings.items()}


def _heading(metric: str) -> str:
    return _WORDS.get(metric, metric.replace("_", " "))


def _scored_columns(batch: Batch) -> dict[str, np.ndarray]:
    return {name: batch[name].numpy() for name in _SCORED if name in batch}


def _condensed(features: Features, logits: Tensor, batch: Batch) -> dict[str, np.ndarray]:
    return _scored_columns(batch) | features.target._condensed(logits.numpy(), batch["label"].numpy())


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


# --- The panels that depend on a label's kind: how its predictions compare with the truth.


class _Rows(NamedTuple):
    """The rows that have one label. `predicted` is the first column of its predictions, and `suffix` ends titles."""

    label: Any
    predicted: Any
    labels: np.ndarray
    weights: np.ndarray
    groups: Any
    source: str
    suffix: str


def label_panels(
    target: Target, outputs: np.ndarray, columns: Mapping[str, np.ndarray], source: str
) -> Iterator[Panel]:
    """`columns` has `label`, and may have `weight` and `group`. `source` names the rows."""
    parts = zip(target._split(outputs), target._by_label(columns["label"], columns.get("weight")), strict=True)
    for own, (label, kept, labels, weights) in parts:
        if len(labels):
            groups = columns["group"][kept] if "group" in columns else None
            suffix = f": {label.name}" if len(target.labels) > 1 else ""
            yield from _PANELS[label.kind](
                _Rows(label, label.decode(own[kept])[0], labels, weights, groups, source, suffix)
            )


def _binary(rows: _Rows) -> Iterator[Panel]:
    if rows.labels.any() and not (rows.labels == 1).all():
        yield _roc(f"ROC{rows.suffix}", rows.predicted, rows.labels, rows.weights, rows.source)
    scores, clicks, shares = _binned(rows)
    yield Curves(
        title=f"Calibration{rows.suffix}",
        note=f"Mean score {scores @ shares:.4g}, click rate {clicks @ shares:.4g}, "
        f"calibration error {np.abs(scores - clicks) @ shares:.2g}, on {rows.source}.",
        x="mean score",
        y="click rate",
        lines={"click rate": list(zip(scores, clicks, strict=True))},
        diagonal=True,
    )


def _regression(rows: _Rows) -> Iterator[Panel]:
    scores, labels, shares = _binned(rows)
    yield Curves(
        title=f"Predicted against true{rows.suffix}",
        note=f"Mean score {scores @ shares:.4g} and mean label {labels @ shares:.4g}, on {rows.source}. "
        "Each point is a tenth of them.",
        x="mean score",
        y="mean label",
        lines={"mean label": list(zip(scores, labels, strict=True))},
        diagonal=True,
    )
    order = np.argsort(errors := rows.predicted - rows.labels)
    below = 100 * rows.weights[order].cumsum() / rows.weights.sum()
    yield Table(
        title=f"Errors{rows.suffix}",
        note=f"The score minus the label, in the label's unit, on {rows.source}.",
        columns=["share of the rows", "have an error of at most"],
        rows=[[f"{share}%", errors[order[np.searchsorted(below, share)]]] for share in _ERROR_SHARES],
    )


def _classes(rows: _Rows) -> Iterator[Panel]:
    names = np.array([*rows.label.classes, "(not in training)"], object)  # whose number is -1
    labels, chosen = names[rows.labels.astype(int)].tolist(), np.asarray(rows.predicted).tolist()
    return class_panels(list(names[: len(names) - (rows.labels.min() >= 0)]), labels, chosen, rows.source, rows.suffix)


def _ranking(rows: _Rows) -> Iterator[Panel]:
    scored = Scored(rows.predicted, rows.labels, rows.weights, rows.groups, range(len(rows.labels)))
    orders = {"the model": scored, "a random order": replace(scored, outputs=np.zeros(len(rows.labels)))}
    yield Curves(
        title=f"NDCG by depth{rows.suffix}",
        note=f"On {rows.source}, in {len(np.unique(rows.groups)):,} groups.",
        x="depth",
        y="NDCG",
        lines={name: [(depth, float(ndcg(own, depth))) for depth in _DEPTHS] for name, own in orders.items()},
    )
    grades, places, counts = np.unique(rows.labels, return_inverse=True, return_counts=True)
    if len(grades) <= _MOST_GRADES:
        means = np.bincount(places, rows.weights * rows.predicted) / np.bincount(places, rows.weights)
        yield Table(
            title=f"Scores by grade{rows.suffix}",
            note=f"On {rows.source}.",
            columns=["grade", "rows", "mean score"],
            rows=[[f"{grade:g}", *cells] for grade, *cells in zip(grades, counts, means, strict=True)],
        )


_PANELS: dict[str, Callable[[_Rows], Iterator[Panel]]] = {
    "binary": _binary,
    "regression": _regression,
    "classes": _classes,
    "ranking": _ranking,
}


def _binned(rows: _Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each bin's mean score, mean label and share of the weight. Bins hold equal counts, since scores are skewed."""
    bins = np.searchsorted(np.quantile(rows.predicted, np.arange(1, _BINS) / _BINS), rows.predicted)
    terms = (rows.predicted, rows.labels, 1)
    scores, labels, totals = (np.bincount(bins, rows.weights * each)[np.unique(bins)] for each in terms)
    return scores / totals, labels / totals, totals / totals.sum()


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
