"""Which GPU each process takes. torch is told that it has two, and none is touched."""

import os
import sys

import pytest
import torch
from launched import free_port, run_together

from jagline.cluster._rendezvous import assign_devices


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.parametrize(
    ("choice", "workers", "expected"), [("auto", 1, [0]), ("cuda", 3, [0, 1, 0]), ("1", 2, [1, 1]), ([1, 0], 2, [1, 0])]
)
def test_workers_take_the_gpus_in_turn(choice, workers, expected):
    assert assign_devices(choice, workers) == [torch.device("cuda", index) for index in expected]


def test_scoring_under_a_launcher_uses_the_local_ranks_gpu(monkeypatch):
    for name, value in {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert [assign_devices(choice, 1)[0].index for choice in ("auto", "cuda:0")] == [1, 0]


JOINING = """
import os, sys, types, torch, jagline as jl
from jagline.cluster._rendezvous import join_cluster
torch.cuda.device_count, torch.cuda.set_device = lambda: 2, lambda device: None
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=device.index)
role = {"role": sys.argv[1], "address": sys.argv[2]} if sys.argv[1:] else {}
with join_cluster(jl.Cluster(servers=1, **role), 2, "cuda", 60, None) as world:
    print(world.rank, world.device, world.nccl)
"""


@pytest.mark.parametrize("by_hand", [True, False])
def test_workers_with_no_local_rank_take_a_gpu_each_and_servers_none(by_hand):
    port, script = free_port(), [sys.executable, "-c", JOINING]
    if by_hand:
        commands = [([*script, role, f"127.0.0.1:{port}"], {}) for role in ("worker", "server", "worker")]
    else:
        shared = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        commands = [(script, {"env": os.environ | shared | {"RANK": rank}}) for rank in "012"]
    assert sorted(out for out, _ in run_together(*commands)) == ["0 cuda:0 None\n", "1 cuda:1 None\n", "2 cpu None\n"]
