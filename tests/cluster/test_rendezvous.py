"""Processes of one start find each other, whatever earlier starts left in the store, or say who is missing."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from launched import free_port, run_together

import jagline as jl
from jagline.cluster._rendezvous import Deadline, _listen, roll_call

NAMES = ["first", "second", "third"]


def test_each_start_gets_a_part_of_the_store_to_itself():
    store = dist.HashStore()
    with pytest.raises(jl.WorkerError):  # a start that never completes leaves its call behind too
        roll_call(store, 0, NAMES, Deadline("here", 0.05))
    for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2]):
        with ThreadPoolExecutor(3) as pool:
            parts = list(pool.map(lambda rank: roll_call(store, rank, NAMES, Deadline("here", 60)), order))
        assert [part.add("arrived", 1) for part in parts] == [1, 2, 3]
    with pytest.raises(jl.WorkerError, match="for first at here"):  # the last roster does not hold a newcomer
        roll_call(store, 1, NAMES, Deadline("here", 0.1))


FIT = """
import torch, toys, jagline as jl
model = toys.Net()
model.register_buffer("edges", torch.eye(3).to_sparse(), persistent=False)
try:
    recovery = jl.Recovery(timeout=TIMEOUT)
    jl.fit(model, toys.BCE, list(toys.rows(8)), out="run", optimizer=toys.sgd, batch_size=4, recovery=recovery)
    print("trained")
except jl.JaglineError as error:
    print(error)
"""


def fitting(folder, variables, timeout=60, before=""):
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return [sys.executable, "-c", before + FIT.replace("TIMEOUT", str(timeout))], {"cwd": folder, "env": environment}


def test_workers_meet_whose_agents_have_counted_different_restarts(tmp_path):
    """In a store like an agent's, where an earlier start has left its keys."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
    earlier = dist.PrefixStore("jagline/job", store)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: roll_call(earlier, rank, NAMES[:2], Deadline("here", 60)), range(2)))
    old_call = earlier.get("call")
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "job"}
    workers = (fitting(tmp_path, shared | {"RANK": rank, "TORCHELASTIC_RESTART_COUNT": rank}) for rank in "01")
    assert [out for out, _ in run_together(*workers)] == ["trained\n"] * 2
    assert earlier.get("call") != old_call


def test_a_wait_ends_at_the_timeout_and_says_for_whom_and_where(tmp_path):
    ports = free_port(), free_port()
    shared = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
    (first, notice), (second, _), (third, _) = run_together(
        *(fitting(tmp_path, shared | {"RANK": str(rank), "MASTER_PORT": str(ports[rank])}, 1) for rank in (0, 1)),
        fitting(tmp_path, {"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, 1),
    )
    assert f"waited 1 s in vain for torchrun's rank 1 of 3, torchrun's rank 2 of 3 at 127.0.0.1:{ports[0]}" in first
    assert "waiting up to 1 s for torchrun's rank 1 of 3" in notice
    assert f"for the process that listens at 127.0.0.1:{ports[1]}" in second
    assert f"for srun's rank 1 of 2 at the file {tmp_path}/run/.rendezvous" in third


def test_a_wait_for_a_silent_listener_ends_too(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        ((out, _),) = run_together(fitting(tmp_path, variables, 1))
    assert f"in vain for a reply from 127.0.0.1:{port}" in out


def mpich(rank):
    """As inside a Slurm allocation, whose variables both ranks inherit."""
    slurm = {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_JOB_ID": "7"}
    return slurm | {"PMI_RANK": str(rank), "PMI_SIZE": "2", "MPI_LOCALRANKID": str(rank), "MPI_LOCALNRANKS": "2"}


def test_mpichs_ranks_train_a_model_with_a_sparse_buffer(tmp_path):
    assert [out for out, _ in run_together(*(fitting(tmp_path, mpich(rank)) for rank in (0, 1)))] == ["trained\n"] * 2
    assert (tmp_path / "run" / "logs" / "worker-1.log").exists()


def test_machines_that_gloo_could_not_reach_are_named(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    named = "import os, socket; socket.gethostname = lambda: '127.0.1.' + str(int(os.environ['PMI_RANK']) + 1)\n"
    commands = (fitting(tmp_path, mpich(rank) | {"MPI_LOCALNRANKS": "1"}, before=named) for rank in (0, 1))
    assert all("set GLOO_SOCKET_IFNAME there" in out for out, _ in run_together(*commands))


@pytest.mark.parametrize(
    ("host", "resolved", "hosting", "one_machine", "bound"),
    [
        ("127.0.0.1", "127.0.0.1", "must", False, "127.0.0.1"),
        ("node1", "127.0.1.1", "must", True, "node1"),
        ("node1", "127.0.1.1", "must", False, ""),
        ("behind-nat", "192.0.2.7", "must", False, ""),
        ("mistyped", "192.0.2.7", "must", True, jl.JaglineError),
        ("another-machine", "192.0.2.7", "may", False, None),
    ],
)
def test_the_host_listens_where_the_others_can_reach_it(monkeypatch, host, resolved, hosting, one_machine, bound):
    """No socket is opened: a test must not listen beyond loopback."""

    def create_server(address, family):
        if address[0] and not resolved.startswith("127."):
            raise OSError(99, "Cannot assign requested address")
        return address[0]

    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(socket.AF_INET, 1, 6, "", (resolved, 29500))])
    monkeypatch.setattr(socket, "create_server", create_server)
    if bound is jl.JaglineError:
        with pytest.raises(bound, match=r"set MASTER_ADDR to 127\.0\.0\.1"):
            _listen(host, 29500, hosting, one_machine)
    else:
        assert _listen(host, 29500, hosting, one_machine) == bound


LINGERING = """
import os, pathlib, time, toys, jagline as jl

def loss(output, batch):
    if os.environ["RANK"] == "1":
        raise toys.Crash
    return output.sum()

try:
    jl.fit(toys.Net(), loss, list(toys.rows(8)), out="run", optimizer=toys.sgd, batch_size=4)
except toys.Crash:
    while not pathlib.Path("told").exists():
        time.sleep(0.05)
except jl.WorkerError as error:
    print(error)
    pathlib.Path("told").touch()
"""


def test_a_rank_that_fails_and_stays_alive_does_not_keep_the_others_waiting(tmp_path):
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    options = (fitting(tmp_path, shared | {"RANK": rank})[1] for rank in "01")
    (told, _), _ = run_together(*(([sys.executable, "-c", LINGERING], each) for each in options))
    assert "lost the others at step 0" in told and "timed out" not in told.lower()
