"""Starting workers on this machine, and watching them until the job ends or one of them fails.

The supervisor needs no torch. A command that has not imported it saves those seconds, which matter when packing.
"""

from __future__ import annotations

import fcntl
import gc
import importlib
import math
import mmap
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import cloudpickle

from jagline.cluster._launchers import LOOPBACK, OWN_WORKER, member_name
from jagline.cluster._status import MAY_EXIT, STATUS_BYTES, STOP_SIGNALS, Activity, Status, Watchdog
from jagline.util._errors import JaglineError, WorkerError
from jagline.util._machine import reuse_freed_memory, threads_for_each

if TYPE_CHECKING:
    import torch

    from jagline.cluster._group import Group

# --- A worker process. The supervisor starts worker 0, which imports torch once and then forks the others.

_NEVER = timedelta(days=365)  # the supervisor decides when a wait is too long, since it can see who is late


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    """What the workers inherit from the supervisor. The integers are file descriptors, except `servers`."""

    lifeline: int  # a pipe that nobody writes to, and that closes when the supervisor dies
    statuses_file: int  # the shared memory of every worker's `Status`
    exits: int  # where worker 0 reports the exit codes of the others, its children
    reports: list[int]  # a pipe for each worker's result or `Failure`
    rendezvous: str  # the path of torch's FileStore
    devices: list[str]
    servers: int
    logs: Path | None
    preload: list[str]


@dataclass(frozen=True)
class Failure:
    message: str
    trace: str
    deliberate: bool  # a JaglineError, which the same job would raise again
    while_waiting: bool  # then the cause is probably another worker's death


def log_path(folder: Path, rank: int, workers: int = 1) -> Path:
    return folder / (f"worker-{rank}.log" if rank < workers else f"server-{rank - workers}.log")


def main(orders: Connection) -> NoReturn:
    """The entry point of worker 0, which forks the other workers."""
    setup: WorkerSetup = orders.recv()
    _signal_when_closed(setup.lifeline)
    payload = [orders.recv_bytes()]  # in a list, so that it can be freed once it is loaded
    orders.close()
    for module in ("jagline.cluster._group", "jagline.cluster._pickling", *setup.preload):
        importlib.import_module(module)
    gc.freeze()  # later collections pass over the modules, so the forked workers go on sharing their pages
    gc.enable()
    children = {}
    for rank in range(1, len(setup.devices)):
        children[rank] = os.fork()
        if children[rank] == 0:
            _work(rank, setup, payload, [])
    exits = Connection(setup.exits, readable=False)
    reapers = [threading.Thread(target=_reap, args=(*child, exits), daemon=True) for child in children.items()]
    for reaper in reapers:
        reaper.start()
    _work(0, setup, payload, reapers)


def _signal_when_closed(lifeline: int) -> None:
    """Have Linux kill the whole process group with the supervisor, even workers that are stopped or stuck."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _reap(rank: int, pid: int, exits: Connection) -> None:
    with suppress(OSError):
        exits.send((rank, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _heartbeat(status: Status, lifeline: int) -> NoReturn:
    line = Connection(lifeline, writable=False)
    while not line.poll(0.1):
        status.heartbeats += 1
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _work(rank: int, setup: WorkerSetup, payload: list[bytes], reapers: list[threading.Thread]) -> NoReturn:
    from jagline.cluster._pickling import dumps

    for other, descriptor in enumerate(setup.reports):
        if other != rank:
            os.close(descriptor)
    report = Connection(setup.reports[rank], readable=False)
    status = Status(mmap.mmap(setup.statuses_file, 0), rank)
    status.pid = os.getpid()
    threading.Thread(target=_heartbeat, args=(status, setup.lifeline), daemon=True).start()
    for number in STOP_SIGNALS:  # a scheduler may signal every process of a job
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: setattr(status, "stop_signal", status.stop_signal or number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        if rank and setup.logs is not None:
            _redirect_output(log_path(setup.logs, rank, len(setup.devices) - setup.servers))
        result = _run(rank, setup, payload, status)
        status.tick(Activity.NO_TIMEOUT)
        _flush()
        report.send_bytes(dumps(result))
    except BaseException as error:
        waiting = status.activity == Activity.WAITING
        _flush()
        report.send(Failure(str(error), traceback.format_exc(), isinstance(error, JaglineError), waiting))
    # Leaving now would break the others' connections, and could bury the cause under their errors.
    while status.stop_signal != MAY_EXIT:
        time.sleep(0.01)
    for reaper in reapers:
        reaper.join()
    os._exit(0)


def _run(rank: int, setup: WorkerSetup, payload: list[bytes], status: Status) -> Any:
    import torch
    import torch.distributed as dist

    from jagline.cluster._group import Group, connect

    device, size = torch.device(setup.devices[rank]), len(setup.devices)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    apply_settings, pickled_job = pickle.loads(payload.pop())
    if apply_settings is None:
        torch.set_num_threads(threads_for_each(size, torch.get_num_threads()))
    else:
        apply_settings()
    reuse_freed_memory()
    job = pickle.loads(pickled_job)
    del pickled_job
    if size == 1:
        return job(Group(device, status))
    store = dist.FileStore(setup.rendezvous, size)  # unlike TCPStore, it opens no port
    store.set_timeout(_NEVER)
    with status.doing(Activity.WAITING):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_NEVER)
    return job(connect(lambda rank, hosts: device, status, _NEVER))


def _redirect_output(path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _flush() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()


# --- The supervisor.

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
    devices: Sequence[torch.device | str],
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
        caller: The caller's status, whose stop signal is passed on to the workers.
        logs: A folder for the output of all workers but the first.
        preload: Modules to import once for all workers.
    """
    if "torch" in sys.modules:
        from jagline.cluster._pickling import dumps, torch_settings

        payload = dumps((torch_settings(len(devices) + servers), dumps(job)))
    else:
        payload = pickle.dumps((None, cloudpickle.dumps(job)))
    names = [member_name(rank, len(devices), servers) for rank in range(len(devices) + servers)]
    with _start_workers([*map(str, devices), *["cpu"] * servers], servers, payload, logs, list(preload)) as workers:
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
def _start_workers(
    devices: list[str], servers: int, payload: bytes, logs: Path | None, preload: list[str]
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
        setup = WorkerSetup(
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
                orders.writer.send(setup)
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
                raise WorkerError(f"{who} {_describe_exit(workers.exit_code(rank))} at step {step}") from None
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


def _describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return "ended without a result" + ("" if code is None else f", with exit status {code},")
    name = {member.value: member.name for member in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + (", as happens when memory runs out," if -code == signal.SIGKILL else "")
