"""How a model is called on a batch."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from jagline.loading._batches import Pair
from jagline.runs._layout import STEPS_BEFORE_DOUBLING, LossScale
from jagline.util._numbers import Number, number_type, upload

Forward = Callable[[Any, Any], Any]


def call_model(model: nn.Module, batch: Any) -> Any:
    """The default: `model(x)` for a Dataset of `(x, y)`, and otherwise `model(batch)`."""
    return model(batch.x) if isinstance(batch, Pair) else model(batch)


def add_hint(error: Exception, forward: Forward, batch: Any) -> None:
    """Add a note on how jagline calls the model and the loss, if the error suggests that they expected tensors."""
    kind, first = type(batch).__name__, "..."
    is_about_the_batch = kind in str(error) or "positional argument" in str(error) or "tuple" in str(error)
    if not (isinstance(error, (TypeError, AttributeError)) and is_about_the_batch):
        return
    if isinstance(batch, Pair):
        error.add_note(
            "jagline: for rows of (x, y) the calls are model(x), or forward(model, batch) if you give one, and "
            "loss(output, batch). The loss is given y alone if its second parameter is named y, target or labels"
        )
        return
    if isinstance(batch, Mapping) and batch:
        kind, first = f"dict of {', '.join(map(str, batch))}", f"batch[{next(iter(batch))!r}]"
    call, remedy = "forward(model, batch)", ""
    if forward is call_model:
        call = "model(batch)"
        remedy = f" To call the model another way, pass forward=lambda model, batch: model({first}), or model(**batch)."
    error.add_note(
        f"jagline: the calls are {call} and loss(output, batch), where the batch is a {kind}.{remedy} "
        "A loss function takes its target from the batch"
    )


# --- Lower precision: autocast, and the loss scale that keeps float16 gradients from vanishing.


Precision = Literal["float32", "bfloat16", "float16"]


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "float32" else torch.autocast(device.type, getattr(torch, precision))


class Scaling(Protocol):
    @property
    def factor(self) -> Number:
        """What the loss is multiplied by before the backward pass."""


@dataclass(frozen=True)
class NoScaling:
    factor: float = 1.0


class DeviceLossScale:
    """`LossScale`'s rule in tensors. The host's copy, which is the one saved, follows as it reads each outcome."""

    def __init__(self, start: LossScale, device: torch.device) -> None:
        self.factor = upload(start.factor, number_type(device), device)
        self._good_steps = upload(start.good_steps, torch.int64, device)

    def advance(self, *, succeeded: Tensor, overflowed: Tensor) -> None:
        doubles = self._good_steps.add_(succeeded) == STEPS_BEFORE_DOUBLING
        self._good_steps.masked_fill_(doubles | overflowed, 0)
        self.factor.copy_((self.factor / 2).clamp(min=1).where(overflowed, self.factor * (1 + doubles)))


# --- Random numbers that depend on a place in the job, and never on which worker got there.


class Generator(torch.Generator):
    """A torch generator that also has the methods of a numpy one, such as `integers` and `choice`."""

    @cached_property
    def numpy(self) -> np.random.Generator:
        return np.random.default_rng(self.initial_seed())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.numpy, name)


@dataclass(frozen=True)
class Context:
    """The second argument of a `transform`.

    Args:
        rng: The transform's own generator: pass it to torch as `generator=`, or call numpy's methods on it. In training
            it is seeded by (seed, step, slice); otherwise by the batch's number, so every validation draws the same.
        step: The number of steps before this one.
    """

    rng: Generator
    _: KW_ONLY
    step: int
    epoch: int
    training: bool


def generator_from(seed: int) -> Generator:
    generator = Generator()
    generator.manual_seed(seed)
    return generator


def seed_globals(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed also visits every back end, which takes far longer
    if (kind := device.type) == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif kind != "cpu":
        torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def keeping_globals(device: torch.device) -> Iterator[None]:
    """Leave the caller's generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
