"""Choosing devices, and joining a job whose processes were started by a launcher, by Ray or by hand."""

import errno
import ipaddress
import itertools
import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Literal, TypeVar

import torch
import torch.distributed as dist

from jagline.cluster._group import Group, HorovodGroup, connect
from jagline.cluster._launchers import (
    LOOPBACK,
    OWN_WORKER,
    Cluster,
    LauncherEnvironment,
    host_and_port,
    launcher_environment,
    member_name,
)
from jagline.cluster._status import Activity, Status
from jagline.util._errors import JaglineError, WorkerError, import_extra, require_count
from jagline.util._files import explaining_os_errors
from jagline.util._messages import say

# --- Which device each worker uses.

DeviceChoice = str | int | torch.device | Sequence[str | int | torch.device]


def assign_devices(choice: DeviceChoice, workers: int) -> list[torch.device]:
    """A device for each worker. If there are more workers than GPUs, they take the GPUs in turn and share them.

    `choice` is "auto" (GPUs if there are any), a device, or a list of GPUs such as [2, 3] or "cuda:2,cuda:3". Under a
    launcher, counting starts at this process's local rank, so that its processes do not all score on the first GPU.
    """
    require_count("workers", workers)
    devices, launcher = _devices_in(choice), launcher_environment()
    first = (launcher.local_rank or 0) if launcher else 0
    return [devices[(first + worker) % len(devices)] for worker in range(workers)]


def claim_device(choice: DeviceChoice, local_rank: int) -> torch.device:
    """The device of a worker that someone else started, by its rank on its machine. A GPU becomes the current one."""
    devices = _devices_in(choice)
    device = devices[local_rank % len(devices)]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _devices_in(choice: DeviceChoice) -> list[torch.device]:
    if choice == "auto":
        choice = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(choice, str):
        choice = choice.split(",")
    devices = [_parse(item) for item in (choice if isinstance(choice, Sequence) else [choice])]
    if not devices:
        raise JaglineError("the list of devices is empty; use 'auto', 'cpu', 'cuda', or GPUs such as '0,1'")
    if all(device.type == "cpu" for device in devices):
        return [torch.device("cpu")]
    gpus = torch.cuda.device_count()
    if devices == [torch.device("cuda")]:
        devices = [torch.device("cuda", index) for index in range(max(gpus, 1))]
    for device in devices:
        if device.type == "cuda" and (device.index or 0) >= gpus:
            raise JaglineError(f"there is no device {device}: torch sees {gpus} GPUs; use the device 'cpu'")
        if device.type != "cuda" and device.type != getattr(torch.accelerator.current_accelerator(True), "type", None):
            raise JaglineError(f"the device {device} is not available here; use the device 'cpu'")
    return [torch.device(device.type, device.index or 0) for device in devices]


def _parse(item: str | int | torch.device) -> torch.device:
    if isinstance(item, int) or (isinstance(item, str) and item.strip().isdigit()):
        return torch.device("cuda", int(item))
    try:
        return torch.device(item.strip() if isinstance(item, str) else item)
    except (RuntimeError, TypeError):
        raise JaglineError(f"unknown device {item!r}; use 'auto', 'cpu', 'cuda', or GPUs such as '0,1'") from None


# --- The roll call: checking through a key-value store that all processes of one start are there.
#
# The store may outlive a start, as torchrun's does, and nothing in the environment tells two starts apart: each agent
# counts restarts for itself. So process 0 calls the roll under a random name, and the others answer with random tokens.
# A process goes on only when the roster holds its own token, which no earlier start's roster can.

T = TypeVar("T")

_POLL_SECONDS = 0.02
_NOTICE_SECONDS = 15.0
_REPLY_SECONDS = 5.0  # for a request that is made at the deadline
_SHOWN_NAMES = 8


class Deadline:
    """One deadline for a whole rendezvous. A long wait is announced, and both messages say for whom and where."""

    def __init__(self, where: str, timeout: float) -> None:
        self._where, self._timeout = where, timeout
        self._started, self._announced = time.monotonic(), False

    def until(self, done: Callable[[], bool], missing: Callable[[], Sequence[str]]) -> None:
        """Poll until `done()`. `missing` is called only for messages, since it may take a request for each rank."""
        while not self.reply_to(done):
            waited = time.monotonic() - self._started
            if waited > self._timeout and (whom := self._describe_missing(missing)):
                raise WorkerError(
                    f"waited {self._timeout:g} s in vain for {whom}. Check that all processes were started and can "
                    "reach that place; if some take longer to start or to pack, raise the timeout (--timeout)"
                )
            is_due = waited > min(_NOTICE_SECONDS, self._timeout / 2) and not self._announced
            if is_due and (whom := self._describe_missing(missing)):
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

    def _describe_missing(self, missing: Callable[[], Sequence[str]]) -> str | None:
        names = self.reply_to(missing)
        more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
        return f"{', '.join(names[:_SHOWN_NAMES])}{more} at {self._where}" if names else None


def roll_call(store: dist.Store, rank: int, names: Sequence[str], deadline: Deadline) -> dist.Store:
    """Wait for all ranks, and return a part of the store that only this start uses. `names` names each rank."""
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
        deadline.until(is_on_the_roster, awaited)
    else:
        answers = [f"{call}/{other}" for other in others]
        store.set("call", call)
        deadline.until(lambda: store.check(answers), absent)
        store.set(f"{call}/roster", " ".join(store.get(answer).decode() for answer in answers))
    return dist.PrefixStore(call, store)


# --- The key-value store at a job's address: hosting it, or connecting to whoever does.

Hosting = Literal["must", "may", "not"]  # "may": if the address is this machine's, and no other process was first

_REQUEST_LIMIT = timedelta(seconds=60)
_hosted: dict[tuple[str, int], dist.Store] = {}  # for the life of the process, since a slower member may still read


def tcp_store(host: str, port: int, hosting: Hosting, deadline: Deadline, *, one_machine: bool) -> dist.Store:
    if (host, port) not in _hosted and hosting != "not" and (listener := _listen(host, port, hosting, one_machine)):
        local = "localhost" if listener.getsockname()[0] in ("0.0.0.0", "::") else host
        _hosted[host, port] = dist.TCPStore(
            local, port, None, True, _REQUEST_LIMIT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    if (host, port) in _hosted:
        return _hosted[host, port]
    deadline.until(lambda: _is_listening(host, port), lambda: ["the process that listens"])
    return deadline.reply_to(lambda: dist.TCPStore(host, port, None, False, _REQUEST_LIMIT))


def is_loopback(host: str) -> bool:
    """Whether a host is spelt as loopback. Another name may be loopback on its own machine and real elsewhere."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _listen(host: str, port: int, hosting: Hosting, one_machine: bool) -> socket.socket | None:
    """Listen on the named address, or on all interfaces if other machines could not reach this one at that address.

    Debian maps a machine's own name to 127.0.1.1, and behind NAT the address is not the machine's at all.
    """
    family = socket.AF_INET
    try:
        family, *_, (address, *_) = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        is_only_local = is_loopback(str(address)) and not (is_loopback(host) or one_machine)
        return socket.create_server(("" if is_only_local else host, port), family=family)
    except OSError as error:
        if hosting == "may" or error.errno == errno.EADDRINUSE:
            return None
        is_foreign = error.errno == errno.EADDRNOTAVAIL or isinstance(error, socket.gaierror)
        if one_machine or not is_foreign:
            remedy = "set MASTER_ADDR to 127.0.0.1" if is_foreign else "choose another MASTER_PORT"
            raise JaglineError(f"cannot listen at {host}:{port}: {error.strerror}; {remedy}") from error
    return socket.create_server(("", port), family=family)


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=2):
        return True
    return False


# --- Joining.

_CALLS = itertools.count()  # each call of `fit` hands out the roles again, and has a file of its own


def is_launched(cluster: Cluster) -> bool:
    return cluster.role is not None or launcher_environment() is not None or _is_initialised()


@contextmanager
def join_cluster(
    cluster: Cluster, workers: int, device: DeviceChoice, timeout: float, shared: Path | None, patience: float = 0
) -> Iterator[Group]:
    """Join the job's processes, servers last. Without an address, they meet through a file in the folder `shared`.

    Once they have met, each waits for the others for `patience` seconds, or by default for `timeout`.
    """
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
                world = connected = connect(own_device, status, _as_timedelta(patience or timeout))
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
            who = member_name(world.rank, world.size - cluster.servers, cluster.servers)
            if patience:
                raise WorkerError(
                    f"{who} lost the others: one failed or died. Start the job again. ({reason})"
                ) from None
            raise WorkerError(
                f"{who} lost the others at step "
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
        size, local, deadline = workers + cluster.servers, is_loopback(host), Deadline(cluster.address, timeout)
        store = dist.PrefixStore(f"jagline/{next(_CALLS)}", tcp_store(host, port, "may", deadline, one_machine=local))
        rank = _take_rank(store, cluster, workers)
        names = [member_name(other, workers, cluster.servers) for other in range(size)]
    else:
        assert launcher is not None
        rank, size, local = launcher.rank, launcher.size, launcher.one_machine
        store, deadline = _launchers_store(launcher, shared, timeout)
        names = [f"{launcher.name}'s rank {other} of {size}" for other in range(size)]
    if local and "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        cleanup.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
    store = roll_call(store, rank, names, deadline)
    store.set_timeout(_as_timedelta(timeout))
    _require_reachable(store, rank, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_as_timedelta(timeout))
    cleanup.callback(dist.destroy_process_group)


def _launchers_store(launcher: LauncherEnvironment, shared: Path | None, timeout: float) -> tuple[dist.Store, Deadline]:
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        host, port = host_and_port(f"{_bracket_ipv6(os.environ['MASTER_ADDR'])}:{os.environ['MASTER_PORT']}")
        deadline = Deadline(f"{host}:{port} (MASTER_ADDR and MASTER_PORT)", timeout)
        hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # torchrun's agent is listening there
        hosting: Hosting = "not" if hosted or launcher.rank else "must"
        store = tcp_store(host, port, hosting, deadline, one_machine=launcher.one_machine)
        return dist.PrefixStore(f"jagline/{launcher.job}", store), deadline
    if shared is None:
        raise JaglineError(f"under {launcher.name} with a remote run folder, set MASTER_ADDR and MASTER_PORT")
    with explaining_os_errors(f"use {shared} as a run folder"):
        shared.mkdir(parents=True, exist_ok=True)
    file = shared / f".rendezvous-{re.sub(r'[^0-9A-Za-z]+', '-', launcher.job)}-{next(_CALLS)}"
    return dist.FileStore(str(file), launcher.size), Deadline(f"the file {file}", timeout)


def _require_reachable(store: dist.Store, rank: int, size: int) -> None:
    """Raise if a host's name means loopback there, since gloo would tell the other machines to connect to that."""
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


def _bracket_ipv6(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def _take_rank(store: dist.Store, cluster: Cluster, workers: int) -> int:
    ours = f"{workers} workers and {cluster.servers} servers"
    if (agreed := store.compare_set("sizes", "", ours).decode()) != ours:
        raise JaglineError(f"the job at {cluster.address} has {agreed}, and this process was told {ours}")
    first, count = (workers, cluster.servers) if cluster.role == "server" else (0, workers)
    if (number := store.add(str(cluster.role), 1) - 1) >= count:
        raise JaglineError(f"the job at {cluster.address} already has its {count} {cluster.role}s")
    return first + number


# --- Submitting a function to Ray Train.


def run_on_ray(
    address: str,
    job: Callable[[Cluster], T],
    *,
    workers: int,
    servers: int,
    gpus: bool,
    max_restarts: int,
    scratch: Path,
) -> T:
    """Call `job` in each worker of a `TorchTrainer` and each server, in this working folder. Returns worker 0's result.

    `scratch` is for Ray's own records. All of a trainer's processes get the same resources, so the servers, which need
    no GPU, are plain tasks of worker 0's, and end with it.
    """
    ray = import_extra("ray", "ray")
    train, torch_train = import_extra("ray.train", "ray"), import_extra("ray.train.torch", "ray")
    folder, cache = Path.cwd(), os.environ.get("JAGLINE_CACHE")

    def run(cluster: Cluster) -> T:
        if folder.is_dir():
            os.chdir(folder)
        if cache:
            os.environ["JAGLINE_CACHE"] = cache
        return job(cluster)

    def work() -> None:
        is_first, cluster, tasks = train.get_context().get_world_rank() == 0, Cluster(), []
        if servers:
            serving = Cluster(servers=servers, role="server", address=_leave_rays_group(ray.util.get_node_ip_address()))
            tasks = [ray.remote(max_retries=0, max_calls=1)(run).remote(serving) for _ in range(servers) if is_first]
            cluster = replace(serving, role="worker")
        result = run(cluster)
        ray.get(tasks)
        if is_first:
            results.put(result)

    is_callers = ray.is_initialized()
    try:
        ray.init(address=address, ignore_reinit_error=True)
    except (ConnectionError, ValueError) as error:
        raise JaglineError(f"cannot reach a Ray cluster at {address}: {error}") from error
    results = import_extra("ray.util.queue", "ray").Queue(actor_options={"num_cpus": 0})  # a trainer returns none
    trainer = torch_train.TorchTrainer(
        work,
        scaling_config=train.ScalingConfig(num_workers=workers, use_gpu=gpus),
        run_config=train.RunConfig(
            storage_path=str(scratch), failure_config=train.FailureConfig(max_failures=max_restarts)
        ),
    )
    try:
        trainer.fit()
        return results.get()
    except train.TrainingFailedError as error:
        raise WorkerError(f"the job failed on Ray: {error}") from None
    finally:
        if not is_callers:
            ray.shutdown()


def _leave_rays_group(host: str) -> str:
    """Close Ray's process group, which lacks the servers. Returns a free address of worker 0's for a new one."""
    with socket.create_server((host, 0)) as listener:
        chosen = [f"{host}:{listener.getsockname()[1]}"]
    if dist.is_initialized():
        dist.broadcast_object_list(chosen)
        dist.destroy_process_group()
    return chosen[0]
