"""A map over processes, for a Dataset whose rows are slow to make."""

import signal
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from jagline._errors import JaglineError

T = TypeVar("T")
R = TypeVar("R")


def in_processes(function: Callable[[T], R], items: Iterable[T], processes: int) -> Generator[R, None, None]:
    """`map(function, items)`, some items ahead. torch's pool sends tensors by shared memory, and notices deaths."""
    pool = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=items,
        num_workers=processes,
        collate_fn=_unchanged,
        worker_init_fn=_leave_signals_to_the_parent,
        generator=torch.Generator(),  # or starting it would draw from the model's
    )
    for result in pool:
        if isinstance(result, JaglineError):
            raise result
        yield result


class _Calls(Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self._function(item)
        except JaglineError as error:  # torch would bury its message in a traceback
            return error


def _unchanged(result: T) -> T:
    return result


def _leave_signals_to_the_parent(worker: int) -> None:
    """A scheduler signals every process of a job. The parent still needs batches until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
