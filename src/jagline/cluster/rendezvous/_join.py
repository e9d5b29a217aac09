"""Joining a job whose processes someone else started: a launcher, Ray, or the user by hand."""

import itertools
import json
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from jagline.cluster._devices import DeviceChoice, claim_device
from jagline.cluster._group import Group
from jagline.cluster._options import Cluster, host_and_port, member_name
from jagline.cluster._status import Activity, Status
from jagline.cluster.backends._horovod import HorovodGroup
from jagline.cluster.backends._torch import connect
from jagline.cluster.rendezvous._environment import LOOPBACK, OWN_WORKER, LauncherEnvironment, launcher_environment
from jagline.cluster.rendezvous._roll_call import Waiting, roll_call
from jagline.cluster.rendezvous._tcp_store import Hosting, is_loopback, tcp_store
from jagline.util._errors import JaglineError, WorkerError
from jagline.util._files import explaining_os_errors

_CALLS = itertools.count()  # each call of `fit` hands out the roles again, and has a file of its own


def is_launched(cluster: Cluster) -> bool:
    return cluster.role is not None or launcher_environment() is not None or _is_initialised()


@contextmanager
def joined(
    cluster: Cluster, workers: int, device: DeviceChoice, timeout: float, shared: Path | None
) -> Iterator[Group]:
    """All processes of the job, servers last. `shared` is a folder for their rendezvous if they have no address."""
    status, launcher = Status(), launcher_environment()
    world: Group | None = None

    def own_device(rank: int, hosts: list[str]) -> torch.device:
        if rank >= len(hosts) - cluster.servers:
            return torch.device("cpu")
        named = launcher.local_rank if launcher else None
        return claim_device(device, hosts[:rank].count(hosts[rank]) if named is None else named)

    with ExitStack() as cleanup:
        try:
            status.tick(Activity.WAITING)
            if launcher is not None and launcher.name == "horovodrun":
                world = HorovodGroup(claim_device(device, launcher.local_rank or 0), status)
            else:
                if not _is_initialised():
                    _initialise(cluster, workers, launcher, shared, timeout, cleanup)
                world = connected = connect(own_device, status, _as_timedelta(timeout))
                cleanup.push(lambda kind, error, trace: connected.close(failed=error is not None))
            status.tick(Activity.NO_TIMEOUT)
            _check_size(world.size, workers, cluster.servers)
            yield world
        except RuntimeError as error:
            if status.activity != Activity.WAITING:
                raise
            reason = re.sub(r"^\[\S+\] ", "", str(error)).partition("\n")[0]
            if world is None:
                raise WorkerError(f"the job's processes did not all meet: {reason}") from None
            raise WorkerError(
                f"{member_name(world.rank, world.size - cluster.servers, cluster.servers)} lost the others at step "
                f"{status.step}: a worker or server died, or was silent for {timeout:g} s. Start the job again to "
                f"resume. ({reason})"
            ) from None


def _is_initialised() -> bool:
    return OWN_WORKER not in os.environ and dist.is_initialized() and dist.get_world_size() > 1


def _check_size(size: int, workers: int, servers: int) -> None:
    if size <= servers or workers not in (1, size - servers):
        raise JaglineError(
            f"the launcher started {size} processes, which is not {workers} workers and {servers} servers"
        )


def _initialise(
    cluster: Cluster,
    workers: int,
    launcher: LauncherEnvironment | None,
    shared: Path | None,
    timeout: float,
    cleanup: ExitStack,
) -> None:
    store: dist.Store
    if cluster.address is not None:
        host, port = host_and_port(cluster.address)
        size, local, waiting = workers + cluster.servers, is_loopback(host), Waiting(cluster.address, timeout)
        store = dist.PrefixStore(f"jagline/{next(_CALLS)}", tcp_store(host, port, "may", waiting, one_machine=local))
        rank = _take_rank(store, cluster, workers)
        names = [member_name(other, workers, cluster.servers) for other in range(size)]
    else:
        assert launcher is not None
        rank, size, local = launcher.rank, launcher.size, launcher.one_machine
        store, waiting = _launchers_store(launcher, shared, timeout)
        names = [f"{launcher.name}'s rank {other} of {size}" for other in range(size)]
    if local and "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        cleanup.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
    store = roll_call(store, rank, names, waiting)
    store.set_timeout(_as_timedelta(timeout))
    _require_reachable(store, rank, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_as_timedelta(timeout))
    cleanup.callback(dist.destroy_process_group)


def _launchers_store(launcher: LauncherEnvironment, shared: Path | None, timeout: float) -> tuple[dist.Store, Waiting]:
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        host, port = host_and_port(f"{_bracketed(os.environ['MASTER_ADDR'])}:{os.environ['MASTER_PORT']}")
        waiting = Waiting(f"{host}:{port} (MASTER_ADDR and MASTER_PORT)", timeout)
        hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # torchrun's agent is listening there
        hosting: Hosting = "not" if hosted or launcher.rank else "must"
        store = tcp_store(host, port, hosting, waiting, one_machine=launcher.one_machine)
        return dist.PrefixStore(f"jagline/{launcher.job}", store), waiting
    if shared is None:
        raise JaglineError(f"under {launcher.name} with a remote run folder, set MASTER_ADDR and MASTER_PORT")
    with explaining_os_errors(f"use {shared} as a run folder"):
        shared.mkdir(parents=True, exist_ok=True)
    file = shared / f".rendezvous-{re.sub(r'[^0-9A-Za-z]+', '-', launcher.job)}-{next(_CALLS)}"
    return dist.FileStore(str(file), launcher.size), Waiting(f"the file {file}", timeout)


def _require_reachable(store: dist.Store, rank: int, size: int) -> None:
    """gloo has the others connect to whatever this machine's name resolves to here, which may be loopback."""
    host, address = socket.gethostname(), "127.0.0.1"
    with suppress(OSError):
        address = str(socket.getaddrinfo(host, None)[0][4][0])
    store.set(f"host/{rank}", json.dumps([host, is_loopback(address) and "GLOO_SOCKET_IFNAME" not in os.environ]))
    hosts = dict(json.loads(store.get(f"host/{other}")) for other in range(size))
    if len(hosts) > 1 and (unreachable := [name for name, only_local in hosts.items() if only_local]):
        raise JaglineError(
            f"on {unreachable[0]}, its own name means loopback, where other machines cannot reach it; set "
            "GLOO_SOCKET_IFNAME there to the interface of the cluster's network, such as eth0"
        )


def _as_timedelta(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, 1e8))


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def _take_rank(store: dist.Store, cluster: Cluster, workers: int) -> int:
    ours = f"{workers} workers and {cluster.servers} servers"
    if (agreed := store.compare_set("sizes", "", ours).decode()) != ours:
        raise JaglineError(f"the job at {cluster.address} has {agreed}, and this process was told {ours}")
    first, count = (workers, cluster.servers) if cluster.role == "server" else (0, workers)
    if (number := store.add(str(cluster.role), 1) - 1) >= count:
        raise JaglineError(f"the job at {cluster.address} already has its {count} {cluster.role}s")
    return first + number
