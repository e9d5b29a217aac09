"""A container's limits."""

import pytest
import torch
import toys

import jagline as jl
from jagline.util import _machine


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def make(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(_machine, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(_machine, "_ROOT", tmp_path)

    return make


def test_a_quota_is_read_from_any_group_above_and_rounded_up(cgroups):
    cgroups("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"})
    assert list(_machine._quotas()) == [3]
    quotas = {"cpu/job/cpu.cfs_quota_us": 150000, "cpu/job/step/cpu.cfs_quota_us": -1}
    cgroups("4:cpu,cpuacct:/job/step", quotas | {name.replace("quota", "period"): 100000 for name in quotas})
    assert list(_machine._quotas()) == [2]


def test_a_containers_limit_bounds_the_memory_that_is_available(cgroups):
    used = dict.fromkeys(["job/memory.stat", "job/step/memory.stat"], "anon 300\nfile 600\nshmem 50\nanon_thp 7")
    cgroups("0::/job/step", used | {"job/memory.max": 1000, "job/step/memory.max": "max"})
    assert _machine.available_memory() == 650


def test_fit_keeps_within_the_cores_and_puts_the_threads_back(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    before, seen = torch.get_num_threads(), set()
    torch.set_num_threads(many := _machine.usable_cores() + 3)
    try:
        how = {"optimizer": toys.adam, "batch_size": 4, "callbacks": [lambda event: seen.add(torch.get_num_threads())]}
        jl.fit(toys.Net(), toys.BCE, toys.store(tmp_path / "rows", 8), out=tmp_path / "run", **how)
        assert (seen, torch.get_num_threads()) == ({_machine.usable_cores()}, many)
    finally:
        torch.set_num_threads(before)
