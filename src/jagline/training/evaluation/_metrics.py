"""The kinds of metric, behind one interface, and which way a score is better."""

import io
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from inspect import signature
from typing import Any, Literal, Protocol

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from jagline.loading._batches import to_device
from jagline.training.evaluation._built_in import BuiltIn
from jagline.training.evaluation._reading import Pairing, Probe, pairings_of, squeezed, tensor_of
from jagline.util._errors import JaglineError

Direction = Literal["max", "min"]

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|(^|_)(err|nll|r?mse|rmsle|mae|s?mape|ppl|brier|wer|cer|bpc|bpb|eer|fid|kid|ece|lpips)($|_)",
    re.IGNORECASE,
)
_HIGHER_IS_BETTER = re.compile(
    r"auc|auroc|acc|f1|precision|recall|ndcg|mrr|bleu|rouge|corr|(^|_)(hr|hits?|m?ap|m?iou|dice|r2|psnr|ssim)($|[_@])",
    re.IGNORECASE,
)


class Accumulator(Protocol):
    """As torchmetrics has them. `update` is given the batch in place of the target if that is its parameter's name."""

    def reset(self) -> Any: ...

    def update(self, output: Any, target: Any, /) -> Any: ...

    def compute(self) -> Any: ...


MetricChoice = str | Callable[[Any, Mapping[str, Any]], Any] | Accumulator
Metrics = MetricChoice | Sequence[MetricChoice] | Mapping[str, MetricChoice] | None


class Metric:
    """This base calls a function on the outputs of the whole set.

    A worker `summarise`s each batch that it runs. Worker 0 is given each batch in order by `add`, then asks `result`.
    """

    needs_outputs = True  # of the whole set at once, in `result`
    needs_each_output = False  # one batch at a time, in `add`
    needs_batch = False  # all of a batch's columns, and not only its target

    def __init__(self, given: Any, name: str) -> None:
        self.given, self.name = given, name

    def summarise(self, output: Any, target: Callable[[], Any], loss: Any) -> Any:
        return None

    def reset(self, loss: Any, probe: Callable[[], Probe]) -> None:
        """Begin a pass. `probe` runs one batch again, to see how the outputs are to be read."""

    def add(self, summary: Any, output: Any, batch: Any, target: Callable[[], Any]) -> None:
        pass

    def result(self, outputs: Any, columns: Mapping[str, Any]) -> Any:
        return self.given(outputs, columns)


class _Summarised(Metric):
    needs_outputs = False

    def __init__(self, given: str, name: str | None) -> None:
        self._kind = BuiltIn(given)
        super().__init__(given, name or self._kind.name)
        self._summaries: list[Any] = []

    def summarise(self, output: Any, target: Callable[[], Any], loss: Any) -> Any:
        return self._kind.summarise(output, target(), loss)

    def reset(self, loss: Any, probe: Callable[[], Probe]) -> None:
        self._summaries, self._loss, self._probe = [], loss, probe

    def add(self, summary: Any, output: Any, batch: Any, target: Callable[[], Any]) -> None:
        self._summaries.append(summary)

    def result(self, outputs: Any, columns: Mapping[str, Any]) -> Any:
        summaries, self._summaries = self._summaries, []
        return self._kind.result(summaries, columns, self._loss, self._probe)


class _Accumulated(Metric):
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
        """Shape them as for a torch loss, and cast class labels to integers, which torchmetrics requires."""
        output, target = tensor_of(output), tensor_of(target)
        if not isinstance(output, Tensor) or not isinstance(target, Tensor):
            return output, target
        pairings = pairings_of(output, target)
        if squeezed(output.shape) == squeezed(target.shape):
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


def listed(metrics: Metrics) -> list[Metric]:
    if isinstance(metrics, Mapping):
        return [_metric(given, str(name)) for name, given in metrics.items()]
    is_one = isinstance(metrics, str) or callable(metrics) or hasattr(metrics, "compute")
    return [_metric(given, None) for given in ([] if metrics is None else [metrics] if is_one else metrics)]  # type: ignore[union-attr]


def _metric(given: Any, name: str | None) -> Metric:
    if all(hasattr(given, method) for method in ("reset", "update", "compute")):
        return _Accumulated(given, name or re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", type(given).__name__).lower())
    if callable(given):
        own_name = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
        return Metric(given, name or own_name.replace("<lambda>", "metric"))
    if not isinstance(given, str):
        raise JaglineError(
            f"unknown metric {given!r}; give a name, a function, or an object with reset, update and compute"
        )
    return _Summarised(given, name)


def for_a_trial(metric: Metric) -> Metric:
    """A copy for a dry run, since a function may remember its calls. Arrays and modules are shared, not copied."""
    shared: list[Any] = []

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, (Tensor, np.ndarray, nn.Module)):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return shared[number]

    with suppress(Exception), io.BytesIO() as file:  # one that cannot be copied is tried itself
        Pickler(file).dump(metric)
        file.seek(0)
        return Unpickler(file).load()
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
    """Where a score is best, if its metric or its name says."""
    for metric in metrics:
        if metric.name == name and (higher := getattr(metric.given, "higher_is_better", None)) is not None:
            return "max" if higher else "min"
        if metric.name == name and isinstance(metric.given, str):
            name = metric.given.partition(":")[0]
    return "min" if _LOWER_IS_BETTER.search(name) else "max" if _HIGHER_IS_BETTER.search(name) else None


@contextmanager
def as_one_process() -> Iterator[None]:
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
