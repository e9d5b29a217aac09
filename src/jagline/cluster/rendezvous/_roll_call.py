"""Finding out, through a key-value store, that all processes of one start are there.

The store may outlive a start, as torchrun's does, and nothing in the environment tells two starts apart: each agent
counts restarts for itself. So process 0 calls the roll under a random name, and the others answer with random tokens.
A process goes on only when the roster holds its own token, which no earlier start's roster can.
"""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

import torch.distributed as dist

from jagline.util._errors import WorkerError
from jagline.util._messages import say

T = TypeVar("T")

_POLL_SECONDS = 0.02
_NOTICE_SECONDS = 15.0
_REPLY_SECONDS = 5.0  # for a request that is made at the deadline
_SHOWN_NAMES = 8


class Waiting:
    """One deadline for a whole rendezvous. A long wait is announced, and both messages say for whom and where."""

    def __init__(self, where: str, timeout: float) -> None:
        self._where, self._timeout = where, timeout
        self._started, self._announced = time.monotonic(), False

    def until(self, done: Callable[[], bool], missing: Callable[[], Sequence[str]]) -> None:
        """`missing` is only asked for a message, since it may take a request for each rank."""
        while not self.reply_to(done):
            waited = time.monotonic() - self._started
            if waited > self._timeout and (whom := self._whom(missing)):
                raise WorkerError(
                    f"waited {self._timeout:g} s in vain for {whom}. Check that all processes were started and can "
                    "reach that place; if some take longer to start or to pack, raise the timeout (--timeout)"
                )
            is_due = waited > min(_NOTICE_SECONDS, self._timeout / 2) and not self._announced
            if is_due and (whom := self._whom(missing)):
                self._announced = True
                say(f"waiting up to {self._timeout:g} s for {whom}")
            time.sleep(min(1.0, _POLL_SECONDS + waited / 20))

    def reply_to(self, request: Callable[[], T]) -> T:
        """`request()`, within the deadline. It runs in a thread: torch's store waits for ever for a silent host."""
        reply: Future[T] = Future()

        def ask() -> None:
            try:
                reply.set_result(request())
            except Exception as error:
                reply.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        left = self._started + self._timeout - time.monotonic()
        if not wait([reply], min(max(left, _REPLY_SECONDS), threading.TIMEOUT_MAX)).done:
            raise WorkerError(
                f"waited {self._timeout:g} s in vain for a reply from {self._where}. Check that its machine is up and "
                "reachable; if another program listens there, choose another port"
            )
        return reply.result()

    def _whom(self, missing: Callable[[], Sequence[str]]) -> str | None:
        names = self.reply_to(missing)
        more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
        return f"{', '.join(names[:_SHOWN_NAMES])}{more} at {self._where}" if names else None


def roll_call(store: dist.Store, rank: int, names: Sequence[str], waiting: Waiting) -> dist.Store:
    """Returns a part of the store that this start alone uses. `names` has one for each rank."""
    token = call = secrets.token_hex(16)
    others = range(1, len(names))

    def absent() -> list[str]:
        return [names[other] for other in others if not store.check([f"{call}/{other}"])]

    def is_on_the_roster() -> bool:
        nonlocal call
        if store.check(["call"]) and (latest := store.get("call").decode()) != call:
            call = latest
            store.set(f"{call}/{rank}", token)
        return store.check([f"{call}/roster"]) and token in store.get(f"{call}/roster").decode()

    def awaited() -> Sequence[str]:
        is_open = call != token and not store.check([f"{call}/roster"])
        return (is_open and absent()) or names[:1]

    if rank:
        waiting.until(is_on_the_roster, awaited)
    else:
        answers = [f"{call}/{other}" for other in others]
        store.set("call", call)
        waiting.until(lambda: store.check(answers), absent)
        store.set(f"{call}/roster", " ".join(store.get(answer).decode() for answer in answers))
    return dist.PrefixStore(call, store)
