"""A container's CPU limit, and how threads wait."""

import pytest
import torch
import toys

import jagline as jl
from jagline import _cores


@pytest.mark.parametrize(
    ("version", "line", "outer", "inner"),
    [
        (0, "0::/job/step", ["250000 100000"], ["max 100000"]),
        (1, "4:cpu,cpuacct:/job/step", ["250000", "100000"], ["-1", "100000"]),
    ],
)
def test_a_quota_is_read_from_any_group_above_and_rounded_up(tmp_path, monkeypatch, version, line, outer, inner):
    pattern, _, files = _cores._CGROUPS[version]
    for folder, contents in (("job", outer), ("job/step", inner)):
        (tmp_path / folder).mkdir()
        for name, content in zip(files, contents, strict=True):
            (tmp_path / folder / name).write_text(f"{content}\n")
    monkeypatch.setattr(_cores, "_CGROUPS", [(pattern, tmp_path, files)])
    assert list(_cores._quotas(f"{line}\n")) == [3]


def test_fit_keeps_within_the_cores_and_puts_the_threads_back(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    before, seen = torch.get_num_threads(), set()
    torch.set_num_threads(many := _cores.usable_cores() + 3)
    try:
        how = {"optimizer": toys.adam, "batch_size": 4, "callbacks": [lambda event: seen.add(torch.get_num_threads())]}
        jl.fit(toys.Net(), toys.BCE, toys.store(tmp_path / "rows", 8), out=tmp_path / "run", **how)
        assert (seen, torch.get_num_threads()) == ({_cores.usable_cores()}, many)
    finally:
        torch.set_num_threads(before)


def test_threads_spin_briefly_on_a_busy_machine_unless_the_user_has_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(_cores, "_LOAD", tmp_path / "loadavg")
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    _cores._LOAD.write_text("0.0 0.0 0.0 1/90 7")
    assert not _cores.brief_spinning()
    _cores._LOAD.write_text("9.0 9.0 9.0 9000/9900 7")
    assert list(_cores.brief_spinning()) == ["GOMP_SPINCOUNT"]
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert not _cores.brief_spinning()
