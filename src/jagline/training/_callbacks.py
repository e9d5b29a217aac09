"""The `Event` that callbacks and hooks receive, and two ready-made hooks."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn, optim

from jagline.runs._layout import WEIGHTS
from jagline.runs._weights import load_weights, model_tensors
from jagline.util._errors import JaglineError, choices, require_count

EventKind = Literal["start", "step", "validation", "checkpoint", "end"]


@dataclass(kw_only=True)
class Event:
    """Given to each callback, on worker 0 alone, and to each hook, on every worker. Only a hook may change the model
    or the optimiser. Only hooks are told of the "start", on a resume too, and only callbacks of a "checkpoint".

    A function that has an attribute `events`, such as `["checkpoint"]`, is given only those kinds. Unless one wants
    every "step", a GPU need not wait for each step's end.

    Args:
        kind: What just happened. A large checkpoint is written in the background, and reported once it is finished.
        step: The number of steps done; for a checkpoint, its own.
        model: As it was at `step`.
        scores: The step's losses, or the validation's scores.
        optimizer: Of several, one whose `param_groups` are all of theirs.
        path: The new checkpoint's folder, or else the run's.
    """

    kind: EventKind
    step: int
    model: nn.Module
    scores: dict[str, float]
    path: Path
    optimizer: optim.Optimizer
    _stopped: bool = field(default=False, init=False, repr=False)

    def stop(self) -> None:
        """After a step or a validation: finish the run here, with a last validation and checkpoint."""
        self._stopped = True


def subscribers_of(functions: Iterable[Any], kind: str) -> list[Any]:
    """The callbacks or hooks that subscribe to this kind of event."""
    return [function for function in functions if kind in _subscribed_kinds(function)]


def _subscribed_kinds(function: Any) -> Any:
    """The kinds in the function's `events` attribute. If that holds something else, such as past events, all kinds."""
    events = getattr(function, "events", None)
    events = [events] if isinstance(events, str) else events
    if not (isinstance(events, (list, tuple, set, frozenset)) and events and all(isinstance(e, str) for e in events)):
        return get_args(EventKind)
    for wrong in set(events) - set(get_args(EventKind)):
        raise JaglineError(f"there is no event {wrong!r}; {choices(wrong, get_args(EventKind))}")
    return events


class LateCheckpoint(Event):
    """A "checkpoint" event that arrives after training has moved on. Its `model` is a copy, loaded on first use."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._later_model = vars(self).pop("model")

    @cached_property
    def model(self) -> nn.Module:  # type: ignore[override]
        model = copy.deepcopy(self._later_model)
        load_weights(model, self.path / WEIGHTS)
        return model


# --- Ready-made hooks. They use nothing that a user's hook could not.


class WeightAverage:
    """A hook that averages the weights over the steps. The average is what is validated and kept.

    Args:
        decay: The share of the old average at each update; with None, all updates count alike.
        start: The number of steps before the first update. Until then the weights themselves are validated.
        every: Steps between updates. An update goes over all the weights, whole tables too.
    """

    events = ("start", "step")

    def __init__(self, decay: float | None = 0.999, *, start: int = 0, every: int = 1) -> None:
        if decay is not None and not 0 <= decay < 1:
            raise JaglineError(f"WeightAverage's decay must be at least 0 and below 1, not {decay!r}")
        require_count("WeightAverage's start", start, least=0)
        require_count("WeightAverage's every", every)
        self._decay, self._start, self._every = decay, start, every
        self._averages: list[Tensor] = []

    def __repr__(self) -> str:
        return f"WeightAverage({self._decay}, start={self._start}, every={self._every})"

    def __call__(self, event: Event) -> None:
        if event.kind == "start":
            weights = self._weights(event.model)
            if any(weight.is_meta for weight in weights):
                raise JaglineError("WeightAverage cannot reach the rows of a split table; build it without split=True")
            saved = self._averages if event.step > self._start else []  # otherwise the averages are from another run
            self._averages = [average.to(weight.device) for average, weight in zip(saved, weights, strict=False)]
        elif event.kind == "step":
            self._after_step(event.model, event.step)

    def _after_step(self, model: nn.Module, step: int) -> None:
        updates, steps_since_update = divmod(step - self._start - 1, self._every)
        if updates >= 0 and steps_since_update == 0:
            self._update(model, self._weights(model), earlier_updates=updates)

    def _update(self, model: nn.Module, weights: list[Tensor], *, earlier_updates: int) -> None:
        wide = [weight.to(torch.promote_types(weight.dtype, torch.float32)) for weight in weights]
        if earlier_updates == 0:
            self._averages = [weight.clone() for weight in wide]
            return
        torch._foreach_lerp_(self._averages, wide, self._share(earlier_updates))
        buffers = {buffer.data_ptr() for buffer in model.buffers() if buffer.layout == torch.strided}
        for average, weight in zip(self._averages, weights, strict=True):
            if weight.data_ptr() in buffers:  # a mask may hold -inf, and interpolating that gives NaN
                average.copy_(average.where(average.isfinite(), weight))

    def _share(self, earlier_updates: int) -> float:
        return 1 / (earlier_updates + 1) if self._decay is None else 1 - self._decay

    def _weights(self, model: nn.Module) -> list[Tensor]:
        """The floating-point weights and buffers, such as running statistics. Tied tensors appear once."""
        tensors = {id(tensor): tensor for tensor in model_tensors(model).values()}
        return [tensor.detach() for tensor in tensors.values() if tensor.is_floating_point()]

    @contextmanager
    def validating(self, model: nn.Module) -> Iterator[None]:
        """In the block, the model holds the average."""
        weights = self._weights(model) if self._averages else []
        trained = [weight.clone() for weight in weights]
        try:
            for weight, average in zip(weights, self._averages, strict=True):
                weight.copy_(average)
            yield
        finally:
            for weight, values in zip(weights, trained, strict=True):
                weight.copy_(values)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps."""
        return {"averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on a resume, before the "start" event."""
        self._averages = state["averages"]


class QueuedAverage(WeightAverage):
    """The loop updates it without an event, for which a GPU would have to wait until the step has ended."""

    events = ("start",)  # type: ignore[assignment]


class Unfreeze:
    """A hook that keeps parts of the model frozen until their step, and trains them from then on.

    Args:
        steps: By the name of a module or a parameter, such as `{"encoder": 500, "encoder.layer.11": 100}`. Where
            several names fit a parameter, the longest counts.
    """

    def __init__(self, steps: Mapping[str, int]) -> None:
        for name, step in steps.items():
            require_count(f"the step that unfreezes {name}", step, least=0)
        self._steps = dict(sorted(steps.items(), key=lambda item: len(item[0])))

    def __repr__(self) -> str:
        return f"Unfreeze({self._steps})"

    def __call__(self, event: Event) -> None:
        if event.kind == "start" or (event.kind == "step" and event.step in self._steps.values()):
            parts = {name: [*module.parameters()] for name, module in event.model.named_modules(remove_duplicate=False)}
            parts |= {name: [parameter] for name, parameter in event.model.named_parameters(remove_duplicate=False)}
            for name, step in self._steps.items():
                if name not in parts:
                    raise JaglineError(f"the model has no part named {name!r} to unfreeze; {choices(name, parts)}")
                for parameter in parts[name]:
                    parameter.requires_grad_(event.step >= step)
