"""Work on every core, with the results in order."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from jagline.util._errors import import_extra

Task = TypeVar("Task")
Result = TypeVar("Result")

_WORTH_STARTING = 8  # fewer tasks are done before other processes would be ready
_function: list[Callable[[Any], Any]] = []  # in a worker; it is sent once, as it holds a whole tokenizer


def in_order(function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """As `map`. Only a few tasks are read ahead, so memory stays bounded."""
    loky = import_extra("loky", "bertsum")
    cores, tasks = loky.cpu_count(), iter(tasks)
    first = list(islice(tasks, _WORTH_STARTING))
    if cores == 1 or len(first) < _WORTH_STARTING:
        yield from map(function, chain(first, tasks))
        return
    pool = loky.ProcessPoolExecutor(cores, initializer=_start, initargs=(function, os.getpid()))
    try:
        pending: deque[Any] = deque()
        for task in chain(first, tasks):
            pending.append(pool.submit(_apply, task))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown()


def _start(function: Callable[[Any], Any], parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    _function.append(function)


def _apply(task: Any) -> Any:
    return _function[0](task)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
