"""Metrics: the built-in ones, the `Metric` interface that wraps every kind, and whether higher or lower is better."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from inspect import signature
from typing import Any, Literal, Protocol

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from jagline.loading._batches import to_device
from jagline.loading._ragged import Ragged
from jagline.loading._sampler import Snapshot
from jagline.training._losses import IGNORED
from jagline.training.evaluation._outputs import (
    OWN_METRIC,
    Pairing,
    Probe,
    Scale,
    pairings_of,
    squeezed_shape,
    tensor_of,
    undo_flattening,
)
from jagline.util._auc import auc_by_group
from jagline.util._errors import JaglineError, choices


class Metric:
    """The interface of all metrics. This base class wraps a function `metric(outputs, columns)`.

    Each worker calls `reset`, then `summarise` on its own batches. Worker 0 gives each to `add`, then calls `result`.
    """

    needs_outputs = True  # of the whole set at once, in `result`
    needs_each_output = False  # one batch at a time, in `add`
    needs_batch = False  # all of a batch's columns, and not only its target

    def __init__(self, given: Any, name: str) -> None:
        self.given, self.name = given, name

    def summarise(self, output: Any, target: Callable[[], Any]) -> Any:
        return None

    def reset(self, loss: Any, probe: Callable[[], Probe]) -> None:
        """Begin a pass over the set. `probe` reruns one batch, to find out how to interpret the outputs."""
        self._loss, self._probe = loss, probe

    def add(self, summary: Any, output: Any, batch: Any, target: Callable[[], Any]) -> None:
        pass

    def result(self, outputs: Any, columns: Mapping[str, Any]) -> Any:
        return self.given(outputs, columns)


# --- Built-in metrics. Each keeps a small summary of every batch, so the outputs themselves need not be kept.

Summaries = dict[tuple[Pairing, Scale], Tensor | str | None]  # a str is an error message; None, a NaN output

_SUGGESTED_NAMES = ("auc", "gauc", "gauc:COLUMN", "logloss", "accuracy", "f1", "mse", "mae", "hr@10", "ndcg@10", "mrr")
_REGRESSION_METRICS = ("mse", "mae")
_SCALE_DEPENDENT_METRICS = ("logloss", "accuracy", "f1")  # other metrics use only the scores' order
_COUNT_EVERY_TARGET = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


class _BuiltIn(Metric):
    """A metric that is chosen by name.

    One batch may not show whether the outputs are logits or probabilities, or which axis holds the classes. So each
    batch is summarised under every interpretation that it allows, and `result` picks one for the whole set.
    """

    needs_outputs = False

    def __init__(self, given: str, name: str | None) -> None:
        self._kind, self._group = given.partition(":")[0], group_column(given)
        super().__init__(given, name or self._kind)
        self._batches: list[Summaries] = []
        if top := re.fullmatch("(hr|ndcg)@([1-9][0-9]*)", given):
            self._summary: Callable[[Tensor, Tensor], Tensor] = partial(_RANKED[top[1]], top=int(top[2]))
        elif self._group is not None or given in _SUMMARIES:
            self._summary = _SUMMARIES[self._kind]
        else:
            raise JaglineError(f"unknown metric {given!r}; {choices(given, _SUGGESTED_NAMES)}")

    def reset(self, loss: Any, probe: Callable[[], Probe]) -> None:
        self._loss, self._probe, self._batches = loss, probe, []

    def add(self, summary: Any, output: Any, batch: Any, target: Callable[[], Any]) -> None:
        self._batches.append(summary)

    def summarise(self, output: Any, target: Callable[[], Any]) -> Summaries:
        """Summarise one batch under each (pairing, scale) that its shapes and values allow."""
        outputs, targets = tensor_of(output), tensor_of(target())
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            raise JaglineError(
                "built-in metrics need a numeric target, and a model that returns logits or a dict with 'logits'; "
                f"for anything else, {OWN_METRIC}"
            )
        outputs, targets = undo_flattening(outputs, targets)
        if not (pairings := pairings_of(outputs, targets)):
            raise JaglineError(
                f"outputs of shape {tuple(outputs.shape)} do not fit targets of shape {tuple(targets.shape)}; give "
                "both the same axes in the same order, with any classes on the outputs' last axis or axis 1"
            )
        summaries: Summaries = {}
        for pairing in pairings[:1] if self._kind in _REGRESSION_METRICS else pairings:
            scores, labels = self._drop_padding(*pairing.apply(outputs, targets))
            scales: list[Scale] = _scales_of(scores) if self._kind in _SCALE_DEPENDENT_METRICS else ["logits"]
            for scale in scales:
                try:
                    summaries[pairing, scale] = self._summary_of(scores, labels, scale)
                except JaglineError as error:  # it is raised only if this interpretation is chosen
                    summaries[pairing, scale] = str(error)
        return summaries

    def result(self, outputs: Any, columns: Mapping[str, Any]) -> float:
        """The score of the whole set. The probe is run only if several interpretations fit every batch."""
        batches, self._batches, probe = self._batches, [], self._probe
        interpretations = [each for each in batches[0] if all(each in batch for batch in batches)]
        if not (pairings := list(dict.fromkeys(pairing for pairing, _ in interpretations))):
            raise JaglineError(f"the outputs fit the targets in different ways in different batches; {OWN_METRIC}")
        pairing = probe().pairing(pairings) if len(pairings) > 1 else pairings[0]
        if len(pairings) > 1:
            probe().refuse_other_padding(pairing, self._ignore_index())
        values = {
            scale: self._value([batch[each, scale] for batch in batches], columns)
            for each, scale in interpretations
            if each == pairing
        }
        if len(set(values.values())) == 1:
            return values["logits"]
        if (scale := probe().scale(pairing)) is None and "probabilities" in values:
            raise JaglineError(
                f"all outputs lie in 0 to 1, and nothing shows whether {self._kind} should read them as probabilities "
                "or as logits; give the loss, nn.BCELoss() or nn.BCEWithLogitsLoss(), or return {'logits': ...}"
            )
        return values.get(scale or "logits", values["logits"])

    def _drop_padding(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Flat outputs and targets, or [n, classes] and n classes, without the positions that are padding."""
        if outputs.ndim > targets.ndim:
            counted = (targets >= 0) & (targets != self._ignore_index())
            if self._loss is not None:  # a loss that takes a label beyond the classes, such as 255, ignores it
                counted &= targets < outputs.shape[-1]
            return outputs[counted], targets[counted]
        outputs, targets = outputs.reshape(-1), targets.reshape(-1)
        if self._kind in _REGRESSION_METRICS:
            return outputs, targets
        counted = targets.double() != IGNORED
        if self._summary is _binary:  # padding is dropped last, together with its groups
            return outputs.masked_fill(~counted, 0), targets
        return outputs[counted], targets[counted]

    def _summary_of(self, scores: Tensor, labels: Tensor, scale: Scale) -> Tensor | None:
        if self._kind in _REGRESSION_METRICS:
            return self._summary(scores.double(), labels)
        if scores.ndim == 1 and self._kind == "accuracy" and not scores.is_floating_point():  # the chosen classes
            return _sum_and_count(scores.long().clamp(min=0) == labels.long().clamp(min=0))
        if scores.ndim == 1 and self._kind in _SCALE_DEPENDENT_METRICS and (labels > 1).any():
            raise JaglineError(
                f"with one output for each label, {self._kind} is for labels of 0 and 1, and these go up to "
                f"{labels.max().item()}; return a score for each class, or {OWN_METRIC}"
            )
        return None if scores.isnan().any() else self._summary(_as_logits(scores.double(), scale), labels)

    def _value(self, summaries: list[Any], columns: Mapping[str, Any]) -> float:
        for refusal in (summary for summary in summaries if isinstance(summary, str)):
            raise JaglineError(refusal)
        if any(summary is None for summary in summaries):
            return math.nan
        if self._summary is _binary:
            scores, labels = torch.cat(summaries, 1).numpy()
            counted = labels != IGNORED
            groups = None if self._group is None else _group_numbers(columns[self._group], len(scores))[counted]
            return auc_by_group(scores[counted], labels[counted] > 0.5, groups)
        totals = torch.stack(summaries).sum(0)
        if self._kind in _REGRESSION_METRICS:
            others, marked, (near_the_mark, _) = totals
            totals = others + marked if near_the_mark or type(self._loss) in _COUNT_EVERY_TARGET else others
        return _f1(*totals) if self._kind == "f1" else (totals[0] / totals[1]).item()

    def _ignore_index(self) -> int:
        return index if isinstance(index := getattr(self._loss, "ignore_index", None), int) else IGNORED


def group_column(given: str) -> str | None:
    name, _, column = given.partition(":")
    return (column or "group") if name == "gauc" else None


def _scales_of(scores: Tensor) -> list[Scale]:
    """The scales that these values could be on. Over classes, log-probabilities already work as logits."""
    scales: list[Scale] = ["logits"]
    if ((scores >= 0) & (scores <= 1 + 1e-6)).all():  # a mixture of probabilities may round to above 1
        scales.append("probabilities")
    if scores.ndim == 1 and (scores <= 0).all():
        scales.append("log-probabilities")
    return scales


def _as_logits(scores: Tensor, scale: Scale) -> Tensor:
    if scale == "logits":
        return scores
    probabilities = (scores if scale == "probabilities" else scores.exp()).clamp(1e-15, 1 - 1e-15)
    return probabilities.log() if scores.ndim == 2 else probabilities.logit()


def _binary(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.ndim == 2 and logits.shape[1] != 2:
        raise JaglineError(f"AUC is for two classes, and the model scores {logits.shape[1]}")
    return torch.stack([logits if logits.ndim == 1 else logits[:, 1] - logits[:, 0], labels.double()])


def _group_numbers(groups: Any, scores: int) -> np.ndarray:
    _, numbers = np.unique(np.asarray(groups.values if isinstance(groups, Ragged) else groups), return_inverse=True)
    if numbers.size != scores:
        raise JaglineError(f"gauc needs a group for each of the {scores} scores, and has {numbers.size}")
    return numbers.ravel()


def _sum_and_count(values: Tensor) -> Tensor:
    return torch.tensor([values.double().sum(), len(values)], dtype=torch.float64)


def _logloss(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.ndim == 2:
        return _sum_and_count(nn.functional.cross_entropy(logits, labels, reduction="none"))
    truth = labels.double().clamp(min=0)
    return _sum_and_count(nn.functional.binary_cross_entropy_with_logits(logits, truth, reduction="none"))


def _decisions(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return (logits.argmax(1), labels) if logits.ndim == 2 else ((logits > 0).long(), (labels > 0.5).long())


def _class_counts(logits: Tensor, labels: Tensor) -> Tensor:
    """For each class: its true positives, and the sum of its label count and its prediction count."""
    chosen, true = _decisions(logits, labels)
    count = partial(torch.bincount, minlength=logits.shape[1] if logits.ndim == 2 else 2)
    return torch.stack([count(true[chosen == true]), count(true) + count(chosen)])


def _f1(hits: Tensor, sizes: Tensor) -> float:
    """With two classes, the positive class's F1. With more, the mean F1 of the classes that occur."""
    each = 2 * hits.double() / sizes.clamp(min=1)
    return (each[1] if len(each) == 2 else each[sizes > 0].mean()).item()


def _errors(outputs: Tensor, targets: Tensor, power: int) -> Tensor:
    """Sums of errors, with targets of -100 kept apart: they are padding unless real targets come near -100."""
    if outputs.ndim == 2:
        raise JaglineError(f"mse and mae need one output for each target, and the model gives {outputs.shape[1]}")
    targets = targets.double()
    errors, marked = (outputs - targets).abs() ** power, targets == IGNORED
    parts = errors[~marked], errors[marked], targets[~marked] < IGNORED / 2
    return torch.stack(list(map(_sum_and_count, parts)))


def _ranks(scores: Tensor, true: Tensor) -> Tensor:
    """The true candidate's rank, from 1. Ties count against it, or a model that scores all alike would seem perfect."""
    if scores.ndim != 2:
        raise JaglineError(
            "hr, ndcg and mrr need scores of shape [rows, candidates], and the true one's place as target"
        )
    return (scores >= scores.gather(1, true[:, None])).sum(1).double()


def _hit_rate(scores: Tensor, true: Tensor, top: int) -> Tensor:
    return _sum_and_count(_ranks(scores, true) <= top)


def _ndcg(scores: Tensor, true: Tensor, top: int) -> Tensor:
    ranks = _ranks(scores, true)
    return _sum_and_count((ranks <= top) / (ranks + 1).log2())


_RANKED = {"hr": _hit_rate, "ndcg": _ndcg}
_SUMMARIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "auc": _binary,
    "gauc": _binary,
    "logloss": _logloss,
    "accuracy": lambda logits, labels: _sum_and_count(torch.eq(*_decisions(logits, labels))),
    "f1": _class_counts,
    "mse": partial(_errors, power=2),
    "mae": partial(_errors, power=1),
    "mrr": lambda scores, true: _sum_and_count(1 / _ranks(scores, true)),
}


# --- Metrics of the user's own, and which way a score is better.

Direction = Literal["max", "min"]

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|(^|_)(err|nll|r?mse|rmsle|mae|s?mape|ppl|brier|wer|cer|bpc|bpb|eer|fid|kid|ece|lpips)($|_)",
    re.IGNORECASE,
)
_HIGHER_IS_BETTER = re.compile(
    r"auc|auroc|f1|precision|recall|ndcg|mrr|bleu|rouge|quality|reward|kappa|spearman|pearson|jaccard|exact_match"
    r"|(?<!in)(acc(?![a-z])|accura|corr(?![a-z])|corr(ect|elat|coef))"
    r"|(^|_)(hr|hits?|m?ap|m?iou|dice|r2|mcc|psnr|ssim)($|[_@])",
    re.IGNORECASE,
)
_REVERSED = re.compile(r"(^|_)(neg|minus|free|gap|drop)($|_)|^1 ?-|(in|un)equality", re.IGNORECASE)  # "one_minus_auc"


class Accumulator(Protocol):
    """A metric in torchmetrics' style. If `update` names its second parameter `batch`, it gets the whole batch."""

    def reset(self) -> Any: ...

    def update(self, output: Any, target: Any, /) -> Any: ...

    def compute(self) -> Any: ...


MetricChoice = str | Callable[[Any, Mapping[str, Any]], Any] | Accumulator
Metrics = MetricChoice | Sequence[MetricChoice] | Mapping[str, MetricChoice] | None


class _AccumulatorMetric(Metric):
    needs_outputs, needs_each_output = False, True

    def __init__(self, given: Any, name: str) -> None:
        super().__init__(given, name)
        self.needs_batch = list(signature(given.update).parameters)[1:2] in (["batch"], ["columns"])
        packages = [type(part).__module__ for part in given.modules()] if isinstance(given, nn.Module) else []
        self._is_torchmetrics = any(package.startswith("torchmetrics.") for package in packages)
        self._classifies = any(package.startswith("torchmetrics.classification") for package in packages)
        kinds = {package.split(".")[1] for package in packages if package.startswith("torchmetrics.")}
        self._only_classifies = kinds - {"collections", "wrappers"} == {"classification"}
        self._has_classes_last = "torchmetrics.text.perplexity" in packages

    def reset(self, loss: Any, probe: Callable[[], Probe]) -> None:
        self._probe = probe
        self.given.reset()

    def add(self, summary: Any, output: Any, batch: Any, target: Callable[[], Any]) -> None:
        arguments = (output, batch if self.needs_batch else target())
        if self._is_torchmetrics and not self.needs_batch:
            arguments = self._as_tensors(*arguments)
        self.given.update(*to_device(arguments, torch.device(getattr(self.given, "device", "cpu"))))

    def result(self, outputs: Any, columns: Mapping[str, Any]) -> Any:
        return self.given.compute()

    def _as_tensors(self, output: Any, target: Any) -> tuple[Any, Any]:
        """Shape the output and the target as for a torch loss, and cast class labels to integers for torchmetrics."""
        output, target = tensor_of(output), tensor_of(target)
        if not isinstance(output, Tensor) or not isinstance(target, Tensor):
            return output, target
        pairings = pairings_of(output, target)
        if squeezed_shape(output.shape) == squeezed_shape(target.shape):
            output = output.reshape(target.shape)
            # torchmetrics takes any batch that lies within 0 to 1 for probabilities.
            may_mislead = self._only_classifies and output.is_floating_point() and ((output >= 0) & (output <= 1)).all()
            if may_mislead and self._probe().scale(Pairing()) == "logits":
                output = output.sigmoid()
        elif (self._classifies or self._has_classes_last) and output.ndim > 2 and pairings:
            pairing = self._probe().pairing(pairings) if len(pairings) > 1 else pairings[0]
            output, target = pairing.apply(output, target)
            output = (output if self._has_classes_last else output.movedim(-1, 1)).contiguous()
        return output, target.long() if self._classifies and (target == target.long()).all() else target


def as_metrics(metrics: Metrics) -> list[Metric]:
    if isinstance(metrics, Mapping):
        return [_metric(given, str(name)) for name, given in metrics.items()]
    is_one = isinstance(metrics, str) or callable(metrics) or hasattr(metrics, "compute")
    return [_metric(given, None) for given in ([] if metrics is None else [metrics] if is_one else metrics)]  # type: ignore[union-attr]


def _metric(given: Any, name: str | None) -> Metric:
    if all(hasattr(given, method) for method in ("reset", "update", "compute")):
        return _AccumulatorMetric(given, name or re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", type(given).__name__).lower())
    if callable(given):
        own_name = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
        return Metric(given, name or own_name.replace("<lambda>", "metric"))
    if not isinstance(given, str):
        raise JaglineError(
            f"unknown metric {given!r}; give a name, a function, or an object with reset, update and compute"
        )
    return _BuiltIn(given, name)


def dry_run_copy(metric: Metric) -> Metric:
    """A copy of the metric for a dry run, since a function may remember its calls. Arrays and modules are shared."""
    with suppress(Exception):  # a metric that cannot be copied is used itself
        shared = Tensor, np.ndarray, nn.Module
        return Snapshot(metric, lambda part: isinstance(part, shared), cloudpickle.Pickler).copy()
    return metric


def scores_of(metrics: Sequence[Metric], outputs: Any, columns: Mapping[str, Any]) -> dict[str, float]:
    scores: dict[str, float] = {}
    for metric in metrics:
        result = metric.result(outputs, columns)
        for key, value in (result if isinstance(result, Mapping) else {metric.name: result}).items():
            try:
                scores[f"{key}_{len(scores) + 1}" if key in scores else str(key)] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise JaglineError(
                    f"the metric {key!r} must give one number, or a dict of them, not {value!r}"
                ) from None
    return scores


def direction_of(name: str, metrics: Sequence[Metric] = ()) -> Direction | None:
    """Whether a score is best at its "max" or its "min", if the metric or the score's name says so."""
    for metric in metrics:
        if metric.name == name and (higher := getattr(metric.given, "higher_is_better", None)) is not None:
            return "max" if higher else "min"
        if metric.name == name and isinstance(metric.given, str):
            name = metric.given.partition(":")[0]
    if _REVERSED.search(name):
        return None
    return "min" if _LOWER_IS_BETTER.search(name) else "max" if _HIGHER_IS_BETTER.search(name) else None


@contextmanager
def hiding_process_group() -> Iterator[None]:
    """Hide the process group from user code that runs on worker 0 alone: torchmetrics would wait for the others."""
    real = torch.distributed.is_initialized if torch.distributed.is_available() else None
    if real is None or not real():
        yield
        return
    torch.distributed.is_initialized = lambda: False
    try:
        yield
    finally:
        torch.distributed.is_initialized = real
