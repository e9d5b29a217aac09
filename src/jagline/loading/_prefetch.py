"""Making items ahead of their use, in threads. Packing uses this too, so it must not import torch."""

import queue
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_END = object()


def prefetched(items: Iterable[T], burst: int) -> Generator[T, None, None]:
    """The same items, made up to two bursts ahead. An exception arrives in its place; closing ends the thread.

    The thread wakes once for each `burst` of items, since each hand-over of the GIL costs both threads. It runs
    in a copy of the caller's context, so that its notices go where the caller's do, and on the caller's GPU.
    """
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    permits: queue.SimpleQueue[None] = queue.SimpleQueue()
    closed, use_callers_gpu = False, _gpu_setter()

    def produce() -> None:
        try:
            use_callers_gpu()
            for made, item in enumerate(items, 1):
                ready.put((item, None))
                if made % burst == 0 and not closed:
                    permits.get()
                if closed:
                    return
            ready.put((_END, None))
        except BaseException as error:
            ready.put((_END, error))

    def stop() -> None:
        nonlocal closed
        closed = True
        permits.put(None)
        if thread is not threading.current_thread():
            thread.join(timeout=5)  # not for ever: the thread may be stuck in a user's transform

    permits.put(None)
    thread = threading.Thread(target=copy_context().run, args=(produce,), name="jagline-prefetch", daemon=True)
    thread.start()
    # Also called at exit, so that the interpreter is not torn down around a running kernel.
    stop_once = weakref.finalize(thread, stop)
    try:
        taken = 0
        while True:
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            taken += 1
            if taken % burst == 0:
                permits.put(None)
            yield item
    finally:
        stop_once()


def in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map(function, items)`, with up to `threads` calls under way. They gain only while they release the GIL."""
    with ThreadPoolExecutor(threads, thread_name_prefix="jagline-gather", initializer=_gpu_setter()) as pool:
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _gpu_setter() -> Callable[[], None]:
    """A function that gives another thread this one's current GPU.

    Every thread starts on GPU 0, so pinning memory or leaving a stream there would make a context on that GPU.
    """
    torch = sys.modules.get("torch")  # packing runs without it
    gpu = torch.cuda.current_device() if torch is not None and torch.cuda.is_initialized() else 0
    return partial(torch.cuda.set_device, gpu) if torch is not None and gpu else lambda: None
