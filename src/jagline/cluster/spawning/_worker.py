"""A worker process. The supervisor starts worker 0, which imports torch once and then forks the others."""

import fcntl
import gc
import importlib
import mmap
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from jagline.cluster._group import Group
from jagline.cluster._status import MAY_EXIT, STOP_SIGNALS, Activity, Status
from jagline.cluster.backends._torch import connect
from jagline.cluster.spawning._payload import dumps
from jagline.util._errors import JaglineError
from jagline.util._memory import reuse_freed_memory

_NEVER = timedelta(days=365)  # the supervisor decides when a wait is too long, since it can see who is late


@dataclass(frozen=True, kw_only=True)
class Wiring:
    """What the workers inherit. The numbers are file descriptors."""

    lifeline: int  # a pipe that nobody writes to, and that closes when the supervisor dies
    statuses_file: int  # the shared memory of every worker's `Status`
    exits: int  # where worker 0 reports the exit codes of the others, its children
    reports: list[int]  # a pipe for each worker's result or `Failure`
    rendezvous: str  # the path of torch's FileStore
    devices: list[torch.device]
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
    wiring: Wiring = orders.recv()
    _signal_when_closed(wiring.lifeline)
    payload = [orders.recv_bytes()]  # in a list, so that it can be freed once it is loaded
    orders.close()
    for module in wiring.preload:
        importlib.import_module(module)
    gc.freeze()  # later collections pass over the modules, so the forked workers go on sharing their pages
    gc.enable()
    children = {}
    for rank in range(1, len(wiring.devices)):
        children[rank] = os.fork()
        if children[rank] == 0:
            _work(rank, wiring, payload, [])
    exits = Connection(wiring.exits, readable=False)
    reapers = [threading.Thread(target=_reap, args=(*child, exits), daemon=True) for child in children.items()]
    for reaper in reapers:
        reaper.start()
    _work(0, wiring, payload, reapers)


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


def _work(rank: int, wiring: Wiring, payload: list[bytes], reapers: list[threading.Thread]) -> NoReturn:
    for other, descriptor in enumerate(wiring.reports):
        if other != rank:
            os.close(descriptor)
    report = Connection(wiring.reports[rank], readable=False)
    status = Status(mmap.mmap(wiring.statuses_file, 0), rank)
    status.pid = os.getpid()
    threading.Thread(target=_heartbeat, args=(status, wiring.lifeline), daemon=True).start()
    for number in STOP_SIGNALS:  # a scheduler may signal every process of a job
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: setattr(status, "stop_signal", status.stop_signal or number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        if rank and wiring.logs is not None:
            _redirect_output(log_path(wiring.logs, rank, len(wiring.devices) - wiring.servers))
        result = _run(rank, wiring, payload, status)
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


def _run(rank: int, wiring: Wiring, payload: list[bytes], status: Status) -> Any:
    device, size = wiring.devices[rank], len(wiring.devices)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    apply_settings, pickled_job = pickle.loads(payload.pop())
    apply_settings()
    reuse_freed_memory()
    job = pickle.loads(pickled_job)
    del pickled_job
    if size == 1:
        return job(Group(device, status))
    store = dist.FileStore(wiring.rendezvous, size)  # unlike TCPStore, it opens no port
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
