"""The report's panels that depend on a label's kind: how its predictions compare with the truth."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jagline.features._targets import Target
from jagline.features._targets._ranking import ndcg
from jagline.recipes._class_panels import class_panels
from jagline.recipes.panels import Curves, Panel, Table
from jagline.util._scored import Scored

_ROC_POINTS = 200
_BINS = 10
_DEPTHS = (1, 2, 3, 5, 10, 20)
_ERROR_SHARES = (1, 5, 25, 50, 75, 95, 99)  # per cent
_MOST_GRADES = 31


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
