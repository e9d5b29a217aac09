"""The threshold from which each label is predicted, and the scores of the decisions that follow."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.recipes.narrative._design import PRETRAINING, VERSION, Design, StoryReading
from jagline.recipes.narrative._graph import RELATIONS
from jagline.recipes.narrative._model import AsGraph, StoryModel, labelled
from jagline.recipes.narrative._preprocessor import scoring_batch, split_off
from jagline.util._files import read_versioned, write_json
from jagline.util._messages import say

THRESHOLDS = "thresholds.json"
_LEAST_POSITIVES = 5
_LOGITS = np.arange(-160, 161) * 0.05  # the thresholds that are tried
_SMOOTHING = np.exp(-0.5 * (np.arange(-9, 10) / 3) ** 2)
_FEW_STORIES = 500


class Decisions(NamedTuple):
    """Yes-or-no questions, flat: each one's logit, its true answer, and which label or relation it asks about."""

    logits: np.ndarray
    truth: np.ndarray
    kinds: np.ndarray

    @classmethod
    def of(cls, output: Mapping[str, Tensor]) -> "Decisions":
        if "relations" in output:
            return cls(output["logits"].numpy(), output["labels"].numpy() > 0, output["relations"].numpy())
        logits, labels = (part.numpy() for part in labelled(output))
        return cls(logits.ravel(), labels.ravel() > 0, np.tile(np.arange(logits.shape[1]), len(logits)))


def kinds_of(reading: StoryReading) -> Sequence[str]:
    return RELATIONS if reading.task == "link" else reading.labels


def best_threshold(logits: np.ndarray, truth: np.ndarray) -> float:
    """The logit at which F1 peaks. The curve is smoothed, since its highest point on a small set is mostly noise."""
    if not truth.any():
        return 0.0
    bins = np.searchsorted(_LOGITS, logits, side="right")
    hits, chosen = (np.bincount(bins, own, len(_LOGITS) + 1)[::-1].cumsum()[::-1][1:] for own in (truth, None))
    curve = np.pad(2 * hits / (chosen + truth.sum()), len(_SMOOTHING) // 2, mode="edge")
    smooth = np.convolve(curve, _SMOOTHING / _SMOOTHING.sum(), "valid")
    raw = curve[len(_SMOOTHING) // 2 :][: len(_LOGITS)]
    smooth[raw < raw.max() - 1 / np.sqrt(truth.sum()) / 4] = 0  # but a narrow peak that is well above the noise is real
    best = np.flatnonzero(smooth >= smooth.max() - 1e-9)
    return float(_LOGITS[best[np.abs(_LOGITS[best]).argmin()]])


def choose_thresholds(decisions: Decisions, reading: StoryReading, *, each: bool) -> np.ndarray:
    """A threshold, as a logit, for each label or relation. One with few positives takes the shared threshold."""
    logits, truth, kinds = decisions
    thresholds = np.full(len(kinds_of(reading)), best_threshold(logits, truth))
    if each or reading.task == "link":  # the link task's score is a mean over relations
        for kind in np.flatnonzero(np.bincount(kinds[truth]) >= _LEAST_POSITIVES):
            thresholds[kind] = best_threshold(logits[kinds == kind], truth[kinds == kind])
    return thresholds


def decide(logits: np.ndarray, thresholds: np.ndarray, task: str) -> np.ndarray:
    """Which labels are predicted, from [nodes, labels] logits. Sentiment has one label for each node."""
    return np.eye(logits.shape[1], dtype=bool)[logits.argmax(1)] if task == "sentiment" else logits >= thresholds


def score(decisions: Decisions, thresholds: np.ndarray, reading: StoryReading) -> dict[str, Any]:
    """Precision, recall and F1: micro-averaged for labels; for sentiment and links, from means over the classes."""
    logits, truth, kinds = decisions
    names = kinds_of(reading)
    if reading.task == "link":
        chosen = logits >= thresholds[kinds]
    else:
        chosen = decide(logits.reshape(-1, len(names)), thresholds, reading.task).ravel()
    hits, predicted, true, total = (
        np.bincount(kinds, own, len(names)) for own in (chosen & truth, chosen, truth, None)
    )
    precision, recall = hits / predicted.clip(min=1), hits / true.clip(min=1)
    each = {
        name: _with_f1(precision[kind], recall[kind]) | {"positives": int(true[kind])}
        for kind, name in enumerate(names)
    }
    if reading.task not in PRETRAINING:
        whole = _with_f1(hits.sum() / max(predicted.sum(), 1), hits.sum() / max(true.sum(), 1))
        return {"rows": len(logits) // len(names)} | whole | {"labels": each}
    whole = _with_f1(*(values[true > 0].sum() / max((true > 0).sum(), 1) for values in (precision, recall)))
    if reading.task == "sentiment":
        return {"rows": int(true.sum())} | whole | {"accuracy": float(hits.sum() / true.sum()), "labels": each}
    for kind, name in enumerate(names):
        count = max(total[kind], 1)
        each[name] |= {
            "candidates": int(total[kind]),
            "always_edge_f1": float(2 * true[kind] / (true[kind] + count)),
            "accuracy": float((total[kind] - predicted[kind] - true[kind] + 2 * hits[kind]) / count),
            "majority_accuracy": float(max(true[kind], total[kind] - true[kind]) / count),
        }
    return {"rows": len(logits)} | whole | {"relations": each}


def validation_scores(
    output: Mapping[str, Tensor], columns: Any, *, reading: StoryReading, each: bool
) -> dict[str, float]:
    """The scores at the best thresholds for these stories. The first score picks the model to keep."""
    decisions = Decisions.of(output)
    scores = score(decisions, choose_thresholds(decisions, reading, each=each), reading)
    figures = {name: scores[name] for name in ("f1", "precision", "recall")}
    if reading.task != "link":
        return figures
    # The mean over relations swings with a few edges of a rare one.
    losses = np.logaddexp(0, np.where(decisions.truth, -decisions.logits, decisions.logits))
    return {"logloss": float(losses.mean()) if len(losses) else float("nan")} | figures


def _with_f1(precision: float, recall: float) -> dict[str, Any]:
    f1 = 2 * precision * recall / (precision + recall) if precision + recall else 0.0
    return {"precision": float(precision), "recall": float(recall), "f1": float(f1)}


def choose_and_save_thresholds(
    run: jl.Run, model: StoryModel, *, train: jl.Store, valid: jl.Store | None, each: bool, device: str
) -> None:
    """After training, choose the thresholds on the validation stories, and keep them in the run."""
    design = Design.of_run(run)
    if valid is None:
        say("no --valid: thresholds are chosen on training stories")
        valid = train if len(train) <= _FEW_STORIES else split_off(train)[1]
    output = jl.predict(model, valid, batch_size=scoring_batch(valid), transform=AsGraph(design), device=device)
    logits = torch.from_numpy(choose_thresholds(Decisions.of(output), design.reading, each=each))
    thresholds = dict(zip(kinds_of(design.reading), logits.sigmoid().tolist(), strict=True))
    write_json(run.path / THRESHOLDS, {"format": "jagline-thresholds", "version": VERSION, "thresholds": thresholds})
    if len(set(thresholds.values())) == 1:
        say(f"threshold: {next(iter(thresholds.values())):.3f}")
    else:
        say("thresholds: " + ", ".join(f"{name} {threshold:.3f}" for name, threshold in thresholds.items()))


def saved_thresholds(run: jl.Run, reading: StoryReading) -> np.ndarray:
    """The run's threshold for each label or relation, as a logit."""
    names, path = kinds_of(reading), run.path / THRESHOLDS
    if not path.exists():
        if reading.task != "sentiment":
            say(f"{run.url or run.path} has no {THRESHOLDS} until its training ends; using 0.5")
        return np.zeros(len(names))
    saved = read_versioned(path, "thresholds", VERSION).get("thresholds")
    thresholds = [saved.get(name) if isinstance(saved, dict) else None for name in names]
    if not all(isinstance(threshold, (int, float)) and 0 <= threshold <= 1 for threshold in thresholds):
        raise jl.JaglineError(f"{path} must give a threshold from 0 to 1 for each of {', '.join(names)}")
    return torch.tensor(thresholds, dtype=torch.float64).logit().numpy()
