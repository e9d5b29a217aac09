"""Locks on files. The system drops one when its holder dies, so a killed job never blocks the next."""

import errno
import fcntl
import math
import os
import time
import weakref
from functools import cache
from pathlib import Path
from typing import Self

from jagline.util._messages import say

LOCK_SECONDS = 2.0  # how long to wait for a job that was just killed to let go

_POLL_SECONDS = 0.02
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    """A held lock, until `release`, the end of a `with` block, or the end of its process.

    Attributes:
        is_enforced: False on a file system that has no locks, where it keeps nobody out.
    """

    def __init__(self, descriptor: int, *, is_enforced: bool) -> None:
        self._file, self.is_enforced = os.fdopen(descriptor, "rb", buffering=0), is_enforced
        _held.add(self)

    def release(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def try_lock(path: Path, *, seconds: float = 0.0, shared: bool = False, create: bool = True) -> Lock | None:
    """None if another holds it for all of `seconds`. Without `create`, a missing file is a FileNotFoundError."""
    flags, deadline = (os.O_RDONLY if shared else os.O_RDWR) | (os.O_CREAT if create else 0), time.monotonic() + seconds
    while True:
        descriptor = os.open(path, flags, 0o666)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), path.stat()):  # its last holder may have removed it
                return Lock(descriptor, is_enforced=True)
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                _warn_of_no_locks(os.fstat(descriptor).st_dev)
                return Lock(descriptor, is_enforced=False)
            os.close(descriptor)
            raise
        os.close(descriptor)
        if time.monotonic() >= deadline:
            return None
        time.sleep(_POLL_SECONDS)


def lock(path: Path) -> Lock:
    """Wait as long as it takes."""
    held = try_lock(path, seconds=math.inf)
    assert held is not None
    return held


@cache
def _warn_of_no_locks(file_system: int) -> None:
    say("warning: a file system in use has no locks (flock), so nothing keeps two jobs there from using one folder")


def _leave_locks_to_the_parent() -> None:
    """A forked child shares them, and would keep them after its parent was killed."""
    for held in list(_held):
        held.release()


_held: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_locks_to_the_parent)
