"""A map over processes, for a Dataset whose rows are slow to make."""

import atexit
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterable
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from jagline.loading._dataset import DatasetSource
from jagline.util._errors import JaglineError

T = TypeVar("T")
R = TypeVar("R")


def in_processes(
    function: Callable[[T], R], items: Iterable[T], processes: int, source: DatasetSource | None = None
) -> Generator[R, None, None]:
    """`map(function, items)`, some items ahead. torch's pool sends tensors by shared memory, and notices deaths.

    Each process first calls the `worker_init_fn` that `source` came with, if any.
    """
    pool = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=items,
        num_workers=processes,
        collate_fn=_unchanged,
        worker_init_fn=partial(_prepare_process, _exit_flag(), source),
        # The other start methods, one of which is the default on macOS and from Python 3.14, run the user's script
        # again and pickle `function`.
        multiprocessing_context="fork",
        generator=torch.Generator(),  # without one, starting the pool would use up a number of the global generator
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


@cache
def _exit_flag() -> Any:
    """A byte of shared memory, which this process sets as it exits."""
    flag = multiprocessing.RawValue("b", 0)
    atexit.register(setattr, flag, "value", 1)  # registered after multiprocessing's own handler, so it runs before it
    return flag


def _prepare_process(parent_is_exiting: Any, source: DatasetSource | None, number: int) -> None:
    _leave_signals_to_the_parent(parent_is_exiting)
    if source is not None:
        object.__setattr__(get_worker_info(), "dataset", source.user_parts[0])  # torch's would be `_Calls`
        if source.start_loader is not None:
            source.start_loader(number)


def _leave_signals_to_the_parent(parent_is_exiting: Any) -> None:
    """A scheduler signals every process of a job, and the parent still needs batches until it has saved.

    But Python, as it exits, sends SIGTERM to the children that are left and waits for them. That one must be obeyed.
    """

    def on_terminate(number: int, frame: Any) -> None:
        if parent_is_exiting.value:
            os._exit(0)

    signal.signal(signal.SIGTERM, on_terminate)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
