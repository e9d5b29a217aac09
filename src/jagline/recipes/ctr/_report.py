"""The recipe's panels of a run's report: ROC, calibration, the columns' importance, scores by value, unknown ids."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

import jagline as jl
from jagline.features import Features
from jagline.recipes import FeaturePreprocessor
from jagline.recipes.ctr import _inspection
from jagline.recipes.ctr._defaults import SCORING_BATCH
from jagline.recipes.panels import Bars, Curves, Panel, Sample, Table
from jagline.util._messages import say

_ROWS = 50_000
_ROC_POINTS = 200
_BINS = 10
_MOST_FIELDS = 100
_SHUFFLED_ROWS, _REPEATS = 200_000, 3  # rows to score for the importance, over all columns and repeats
_SHUFFLED_ENTRIES = 1 << 23
_MOST_VALUES = 20
_ALIKE = 1e-4  # logits within this range count as all the same


def panels(sample: Sample) -> Iterator[Panel]:
    preprocessor, rows = FeaturePreprocessor.load(sample.run, None), sample.pick(_ROWS)
    features = preprocessor.features
    source = f"{len(rows):,} of {len(sample.store):,} rows" if len(rows) < len(sample.store) else f"{len(rows):,} rows"
    score = partial(_inspection.logits_of, sample.model.eval(), device=sample.model.bias.device, size=SCORING_BATCH)
    parts = np.split(rows, range(SCORING_BATCH, len(rows), SCORING_BATCH))
    logits = torch.cat([score(jl.take(sample.store, part)) for part in parts]).double()
    batch = jl.take(sample.store, rows, columns=[name for name in sample.store.schema if "history_" not in name])
    if logits.isfinite().all():
        _warn_if_alike(logits.view(len(rows), -1))
        yield from _curves(features.labels, logits, batch, source)
        if len(columns := set(features.field_columns)) <= _MOST_FIELDS:
            picked = sample.pick(min(5000, _SHUFFLED_ROWS // (_REPEATS * len(columns))))
            few = _inspection.take_at_most(sample.store, picked, _SHUFFLED_ENTRIES)
            found = _inspection.importance(features, score, few, _REPEATS)
            if len(columns) > 1 and np.isfinite([each["auc_drop"] for each in found.values()]).all():
                yield _importance(found, len(few["label"]))
                yield from _by_value(preprocessor, list(found), logits, batch, source)
    if features.layout.indexed_fields:
        yield _unknown_ids(features, batch, source)


def _warn_if_alike(logits: torch.Tensor) -> None:
    if len(logits) > 1 and (logits.amax(0) - logits.amin(0) < _ALIKE).any():
        say(
            "warning: the model gives all rows the same score, so it has learnt nothing. Try a lower --lr or "
            "--embedding-l2, or more training, and check the columns that are listed above"
        )


def _curves(names: list[str], logits: torch.Tensor, batch: Mapping[str, Any], source: str) -> Iterator[Curves]:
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


def _by_value(
    preprocessor: FeaturePreprocessor, columns: list[str], logits: torch.Tensor, batch: Mapping[str, Any], source: str
) -> Iterator[Table]:
    """A table of scores by value, for the first of the columns that has few values."""
    for column in columns:
        if 1 < preprocessor._value_count(batch, column) <= _MOST_VALUES:
            scores = _inspection.scores_by(
                preprocessor.features, logits, batch, preprocessor._column_values(batch, column)
            )
            names = ["rows", "auc", "logloss", "calibration_error"]
            yield Table(
                title=f"Scores by {column}",
                note=f"On {source}. jagline eval --by does this for any column.",
                columns=[column, "rows", "AUC", "log loss", "calibration error"],
                rows=[
                    [value, *(round(own[name], 4) if np.isfinite(own[name]) else None for name in names)]
                    for value, own in scores.items()
                ],
            )
            return


def _unknown_ids(features: Features, batch: Mapping[str, Any], source: str) -> Bars:
    """The table's rows 2f and 2f + 1 stand for a missing and an unknown id of field f."""
    names, index = features.fields[: features.layout.indexed_fields], batch["index"].values.numpy()
    fields = (batch["index"].positions if features.layout.one_per_field else batch["field"].values).long().numpy()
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
