"""Starting workers on this machine, and watching them until the job ends or one of them fails."""

import math
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from jagline.cluster._group import Group
from jagline.cluster._options import member_name
from jagline.cluster._status import MAY_EXIT, STATUS_BYTES, STOP_SIGNALS, Status
from jagline.cluster.rendezvous._environment import LOOPBACK, OWN_WORKER
from jagline.cluster.spawning._payload import dumps, torch_settings
from jagline.cluster.spawning._watchdog import Watchdog
from jagline.cluster.spawning._worker import Failure, Wiring, main
from jagline.util._errors import JaglineError, WorkerError

T = TypeVar("T")

_POLL_SECONDS = 0.1
_CAUSE_SECONDS = 3.0  # how long to wait for the first cause of a failure to show
# The caller's script is never imported again, so it needs no __main__ guard. Stop signals wait for their handlers.
# Garbage is not collected until the imports are done, which saves a fifth of their time.
_BOOTSTRAP = f"""\
import gc, signal, sys
gc.disable()
signal.pthread_sigmask(signal.SIG_BLOCK, {[int(number) for number in STOP_SIGNALS]})
from multiprocessing.connection import Connection
orders = Connection(int(sys.argv[1]), writable=False)
sys.path[:], sys.argv[:] = orders.recv()
from {main.__module__} import main
main(orders)
"""


def launch(
    job: Callable[[Group], T],
    devices: Sequence[torch.device],
    *,
    timeout: float,
    servers: int = 0,
    caller: Status | None = None,
    logs: Path | None = None,
    preload: Sequence[str] = (),
) -> T:
    """Run `job` in a process for each device and each server, and return worker 0's result. None outlives the call.

    Args:
        timeout: Seconds without progress after which a worker counts as frozen.
        caller: Its stop signal is passed on to the workers.
        logs: A folder for the output of all workers but the first.
        preload: Modules to import once for all workers.
    """
    payload = dumps((torch_settings(len(devices) + servers), dumps(job)))
    names = [member_name(rank, len(devices), servers) for rank in range(len(devices) + servers)]
    with _started([*devices, *[torch.device("cpu")] * servers], servers, payload, logs, list(preload)) as workers:
        del payload
        return _supervise(workers, names, Watchdog(workers.statuses, names, timeout), caller or Status())


class _Pipe(NamedTuple):
    reader: Connection
    writer: Connection


@dataclass
class _Workers:
    first: subprocess.Popen[bytes]
    statuses: list[Status]
    reports: list[Connection]
    exits: Connection

    def exit_code(self, rank: int) -> int | None:
        with suppress(subprocess.TimeoutExpired, EOFError):
            if rank == 0:
                return self.first.wait(_CAUSE_SECONDS)
            while self.exits.poll(_CAUSE_SECONDS):
                exited, code = self.exits.recv()
                if exited == rank:
                    return code
        return None

    def end(self, *, finished: bool) -> None:
        for status in self.statuses:
            status.stop_signal = MAY_EXIT
        if not finished:
            for status in self.statuses[1:]:
                if status.pid and self.first.poll() is None:  # worker 0 collects them, so that no zombie is left
                    with suppress(ProcessLookupError):
                        if os.getpgid(status.pid) == self.first.pid:
                            os.kill(status.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self.first.wait(_CAUSE_SECONDS if finished else 0.3)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.first.pid, signal.SIGKILL)
        self.first.wait()


@contextmanager
def _started(
    devices: list[torch.device], servers: int, payload: bytes, logs: Path | None, preload: list[str]
) -> Iterator[_Workers]:
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="jagline-", ignore_cleanup_errors=True))
        statuses_file = cleanup.enter_context(tempfile.TemporaryFile())
        statuses_file.truncate(len(devices) * STATUS_BYTES)
        memory = mmap.mmap(statuses_file.fileno(), 0)
        orders, lifeline, exits, *reports = (
            _Pipe(*map(cleanup.enter_context, Pipe(duplex=False))) for _ in range(3 + len(devices))
        )
        theirs = [orders.reader, lifeline.reader, exits.writer, *(pipe.writer for pipe in reports)]
        wiring = Wiring(
            lifeline=lifeline.reader.fileno(),
            statuses_file=statuses_file.fileno(),
            exits=exits.writer.fileno(),
            reports=[pipe.writer.fileno() for pipe in reports],
            rendezvous=f"{folder}/rendezvous",
            devices=devices,
            servers=servers,
            logs=logs,
            preload=preload,
        )
        first = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, str(orders.reader.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[*(end.fileno() for end in theirs), statuses_file.fileno()],
            env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, OWN_WORKER: "1"},
            start_new_session=True,  # a process group to kill as one, which the terminal's Ctrl-C does not reach
        )
        statuses = [Status(memory, rank) for rank in range(len(devices))]
        workers = _Workers(first, statuses, [pipe.reader for pipe in reports], exits.reader)
        finished = False
        try:
            for end in theirs:
                end.close()
            with suppress(BrokenPipeError):  # the supervision that follows reports how it died
                orders.writer.send(([str(entry) for entry in sys.path], sys.argv))
                orders.writer.send(wiring)
                orders.writer.send_bytes(payload)
            del payload
            yield workers
            finished = True
        finally:
            workers.end(finished=finished)


def _supervise(workers: _Workers, names: list[str], watchdog: Watchdog, caller: Status) -> Any:
    pending = dict(zip(workers.reports, range(len(workers.reports)), strict=True))
    results: dict[int, Any] = {}
    # A worker that fails inside a collective has probably lost another, whose own failure is given time to arrive.
    side_effect: WorkerError | None = None
    deadline = math.inf
    while pending and time.monotonic() < deadline:
        ready = wait(list(pending), _POLL_SECONDS)
        for report in [report for report in pending if report in ready]:
            rank = pending.pop(report)
            who, step = names[rank], workers.statuses[rank].step or workers.statuses[0].step  # a server counts none
            try:
                results[rank] = outcome = report.recv()
            except (EOFError, OSError):
                raise WorkerError(f"{who} {_manner_of_death(workers.exit_code(rank))} at step {step}") from None
            if isinstance(outcome, Failure):
                if outcome.deliberate:
                    raise JaglineError(f"{outcome.message} ({who}, step {step})")
                error = WorkerError(f"{who} failed at step {step}:\n\n{outcome.trace.rstrip()}")
                if not outcome.while_waiting:
                    raise error
                if side_effect is None:
                    side_effect, deadline = error, time.monotonic() + _CAUSE_SECONDS
        if caller.stop_signal:
            for status in workers.statuses:
                status.stop_signal = caller.stop_signal
        watchdog.check()
    if side_effect is not None:
        raise side_effect
    return results[0]


def _manner_of_death(code: int | None) -> str:
    if code is None or code >= 0:
        return "ended without a result" + ("" if code is None else f", with exit status {code},")
    name = {member.value: member.name for member in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + (", as happens when memory runs out," if -code == signal.SIGKILL else "")
