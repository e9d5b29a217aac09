"""Joining a job whose processes someone else started: a launcher, Ray, or the user by hand."""

import ipaddress
import itertools
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from jagline._errors import JaglineError, WorkerError
from jagline._files import explaining_os_errors
from jagline.cluster._devices import DeviceChoice, claim_device
from jagline.cluster._group import Group
from jagline.cluster._options import Cluster, host_and_port, member_name
from jagline.cluster._status import Activity, Status
from jagline.cluster.backends._horovod import HorovodGroup
from jagline.cluster.backends._torch import connect
from jagline.cluster.rendezvous._environment import LOOPBACK, OWN_WORKER, LauncherEnvironment, launcher_environment

_JOINS = itertools.count()  # each call has a rendezvous of its own
_RENDEZVOUS_SECONDS = 3600  # the others may still be packing, or waiting for a machine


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
                    _initialise(cluster, workers, launcher, shared, cleanup)
                world = connect(own_device, status, timedelta(seconds=min(timeout, 1e8)))
                cleanup.callback(world.close)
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
    cluster: Cluster, workers: int, launcher: LauncherEnvironment | None, shared: Path | None, cleanup: ExitStack
) -> None:
    limit, call = timedelta(seconds=_RENDEZVOUS_SECONDS), next(_JOINS)
    store: dist.Store
    if cluster.address is not None:
        host, port = host_and_port(cluster.address)
        store = dist.PrefixStore(f"jagline/{call}", _store_at(host, port))
        rank, size, local = _take_rank(store, cluster, workers), workers + cluster.servers, _is_loopback(host)
    else:
        assert launcher is not None
        rank, size, local = launcher.rank, launcher.size, launcher.one_machine
        store = dist.PrefixStore(f"jagline/{launcher.job}/{call}", _launchers_store(launcher, shared, call))
    if local and "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        cleanup.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
    store.set_timeout(limit)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    cleanup.callback(dist.destroy_process_group)


def _launchers_store(launcher: LauncherEnvironment, shared: Path | None, call: int) -> dist.Store:
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # torchrun's agent is listening there
        return _store_at(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), may_host=not (hosted or launcher.rank)
        )
    if shared is None:
        raise JaglineError(f"under {launcher.name} with a remote run folder, set MASTER_ADDR and MASTER_PORT")
    with explaining_os_errors(f"use {shared} as a run folder"):
        shared.mkdir(parents=True, exist_ok=True)
    return dist.FileStore(str(shared / f".meet-{re.sub(r'[^0-9A-Za-z]+', '-', launcher.job)}-{call}"), launcher.size)


@cache  # kept for the life of the process, since a slower member may still be reading from it
def _store_at(host: str, port: int, *, may_host: bool = True) -> dist.Store:
    """The key-value store at an address. If this process can, it hosts it, on that address alone."""
    limit = timedelta(seconds=_RENDEZVOUS_SECONDS)
    if may_host:
        with suppress(OSError):  # the address is another machine's, or another process was first
            family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            listener = socket.create_server((host, port), family=family).detach()
            return dist.TCPStore(host, port, None, True, limit, wait_for_workers=False, master_listen_fd=listener)
    return dist.TCPStore(host, port, None, False, limit)


def _take_rank(store: dist.Store, cluster: Cluster, workers: int) -> int:
    ours = f"{workers} workers and {cluster.servers} servers"
    if (agreed := store.compare_set("sizes", "", ours).decode()) != ours:
        raise JaglineError(f"the job at {cluster.address} has {agreed}, and this process was told {ours}")
    first, count = (workers, cluster.servers) if cluster.role == "server" else (0, workers)
    if (number := store.add(str(cluster.role), 1) - 1) >= count:
        raise JaglineError(f"the job at {cluster.address} already has its {count} {cluster.role}s")
    return first + number


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
