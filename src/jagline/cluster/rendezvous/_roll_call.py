"""Finding out, through a key-value store, that all processes of one start are there.

The store may outlive a start, as torchrun's does, and nothing in the environment tells two starts apart: each agent
counts restarts for itself. So process 0 calls the roll under a random name, and the others answer with random tokens.
A process goes on only when the roster holds its own token, which no earlier start's roster can.
"""

import secrets
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from jagline._errors import WorkerError
from jagline._messages import say

_POLL_SECONDS = 0.02
_NOTICE_SECONDS = 15.0
_SHOWN_NAMES = 8


class Waiting:
    """One deadline for a whole rendezvous. A long wait is announced, and both messages say for whom and where."""

    def __init__(self, where: str, timeout: float) -> None:
        self._where, self._timeout = where, timeout
        self._started, self._announced = time.monotonic(), False

    def until_all_are_there(self, missing: Callable[[], Sequence[str]]) -> None:
        while names := missing():
            waited = time.monotonic() - self._started
            more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
            whom = f"{', '.join(names[:_SHOWN_NAMES])}{more} at {self._where}"
            if waited > self._timeout:
                raise WorkerError(
                    f"waited {self._timeout:g} s in vain for {whom}. Check that all processes were started and can "
                    "reach that place; if some take longer to start or to pack, raise the timeout (--timeout)"
                )
            if waited > min(_NOTICE_SECONDS, self._timeout / 2) and not self._announced:
                self._announced = True
                say(f"waiting up to {self._timeout:g} s for {whom}")
            time.sleep(min(1.0, _POLL_SECONDS + waited / 20))


def roll_call(store: dist.Store, rank: int, names: Sequence[str], waiting: Waiting) -> dist.Store:
    """Returns a part of the store that this start alone uses. `names` has one for each rank."""
    token = call = secrets.token_hex(16)

    def absent() -> list[str]:
        return [name for other, name in enumerate(names) if other and not store.check([f"{call}/{other}"])]

    def answer() -> Sequence[str]:
        nonlocal call
        if not store.check(["call"]):
            return names[:1]
        if (latest := store.get("call").decode()) != call:
            call = latest
            store.set(f"{call}/{rank}", token)
        if not store.check([f"{call}/roster"]):
            return absent() or names[:1]
        return [] if token in store.get(f"{call}/roster").decode() else names[:1]

    if rank:
        waiting.until_all_are_there(answer)
    else:
        store.set("call", call)
        waiting.until_all_are_there(absent)
        store.set(f"{call}/roster", " ".join(store.get(f"{call}/{other}").decode() for other in range(1, len(names))))
    return dist.PrefixStore(call, store)
