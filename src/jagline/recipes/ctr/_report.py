"""The recipe's panels of a run's report: ROC, calibration, and unknown ids by field."""

from collections.abc import Iterator

import numpy as np

import jagline as jl
from jagline.recipes.ctr._features import Features
from jagline.recipes.ctr._stores import features_folder
from jagline.recipes.ctr._training import SCORING_BATCH
from jagline.recipes.panels import Bars, Curves, Panel, Sample

_ROWS = 50_000
_ROC_POINTS = 200
_BINS = 10
_MOST_FIELDS = 100


def panels(sample: Sample) -> Iterator[Panel]:
    rows = sample.pick(_ROWS)
    source = f"{len(rows):,} of {len(sample.store):,} rows" if len(rows) < len(sample.store) else f"{len(rows):,} rows"
    logits = sample.predict(rows, batch_size=SCORING_BATCH).double()
    clicked = jl.take(sample.store, rows, columns=["label"])["label"].numpy() > 0.5
    if logits.isfinite().all():
        if clicked.any() and not clicked.all():
            yield _roc(logits.numpy(), clicked, source)
        yield _calibration(logits.sigmoid().numpy(), clicked, source)
    yield _unknown_ids(sample, rows, source)


def _roc(scores: np.ndarray, clicked: np.ndarray, source: str) -> Curves:
    order = np.argsort(-scores)
    thresholds = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))  # rows that tie pass together
    false, true = (np.append(0, side[order].cumsum()[thresholds]) / side.sum() for side in (~clicked, clicked))
    shown = np.unique(np.searchsorted(false + true, np.linspace(0, 2, _ROC_POINTS)))  # evenly along the curve
    return Curves(
        title="ROC",
        note=f"AUC {np.trapezoid(true, false):.4f} on {source}.",
        x="false positive rate",
        y="true positive rate",
        lines={"true positive rate": list(zip(false[shown].round(6), true[shown].round(6), strict=True))},
        diagonal=True,
    )


def _calibration(chances: np.ndarray, clicked: np.ndarray, source: str) -> Curves:
    """Bins of equal counts, since most of a click model's scores lie near 0."""
    bins = np.searchsorted(np.quantile(chances, np.arange(1, _BINS) / _BINS), chances)
    points = [(chances[bins == number].mean(), clicked[bins == number].mean()) for number in np.unique(bins)]
    return Curves(
        title="Calibration",
        note=f"Mean score {chances.mean():.4g}, click rate {clicked.mean():.4g}, on {source}.",
        x="mean score",
        y="click rate",
        lines={"click rate": points},
        diagonal=True,
    )


def _unknown_ids(sample: Sample, rows: np.ndarray, source: str) -> Bars:
    """The table's rows 2f and 2f + 1 stand for a missing and an unknown id of field f."""
    features = Features.load(features_folder(sample.run.path))
    names, columns = features.fields, ["index"] if features.one_per_field else ["index", "field"]
    given, unknown = np.zeros((2, len(names)))
    for start in range(0, len(rows), SCORING_BATCH):
        batch = jl.take(sample.store, rows[start : start + SCORING_BATCH], columns=columns)
        index = batch["index"].values.numpy()
        fields = (batch["index"].positions if features.one_per_field else batch["field"].values).long().numpy()
        given += np.bincount(fields[index != 2 * fields], minlength=len(names))
        unknown += np.bincount(fields[index == 2 * fields + 1], minlength=len(names))
    rates = sorted(zip(names, unknown / given.clip(min=1), strict=True), key=lambda pair: -pair[1])
    cut = f" These are the worst {_MOST_FIELDS} of {len(names):,} fields." if len(names) > _MOST_FIELDS else ""
    return Bars(
        title="Unknown ids",
        note=f"The share of a field's values that training never saw, or saw too rarely, on {source}.{cut}",
        bars=rates[:_MOST_FIELDS],
        percent=True,
    )
