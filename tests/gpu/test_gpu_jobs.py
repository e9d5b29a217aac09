"""`fit` on one GPU: against the CPU, without waits, and exact."""

import os
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
import toys
from device_job_checks import LOSSES, OPTIMIZERS, DeviceJobChecks, Mixed, fit_on_host
from launched import free_port, run_together
from own_model_checks import HABITS, OwnModelChecks
from torch import nn
from toys import BCE, Net, adam, assert_close, assert_same_bits

import jagline as jl
from jagline.tables import _tables
from jagline.training import _loop


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return toys.store(tmp_path_factory.mktemp("data") / "train", 2003)


class TestOnCuda(DeviceJobChecks):
    pass


class TestOwnModels(OwnModelChecks):
    pass


class Padding(Mixed):
    def forward(self, batch):
        return super().forward(batch) + (self.table(batch["ids"]).padded() * batch["ids"].mask[..., None]).sum((1, 2))


@pytest.fixture
def steps(monkeypatch):
    """The numbers of the steps that were taken. In each, a wait for the GPU raises."""
    taken, take = [], _loop.Loop._run_step

    def watched(loop, step):
        taken.append(step.number)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return take(loop, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(_loop.Loop, "_run_step", watched)
    return taken


@pytest.mark.parametrize("habit", [name for name in HABITS if name != "all frozen at first"])  # which has a hook
def test_a_habit_causes_no_wait(tmp_path, store, steps, habit):
    model, loss, options = HABITS[habit]()
    jl.fit(model, loss, store, out=tmp_path, optimizer=adam, batch_size=100, steps=6, device="cuda", **options)
    assert len(steps) == 6


@pytest.mark.parametrize(
    ("optimizer", "loss", "more"),
    [
        ("sgd", "plain", {}),
        ("momentum", "counted", {"slices": 2}),
        ("adagrad", "classes", {"exact": True}),
        ("adam", "named", {"slices": 2}),
        ("adamw", "plain", {"precision": "float16"}),
        ("adamax", "counted", {"precision": "bfloat16"}),
    ],
)
@pytest.mark.parametrize("triton", [True, False])
def test_no_step_waits_for_the_gpu(tmp_path, store, monkeypatch, steps, optimizer, loss, more, triton):
    if not triton:
        monkeypatch.setattr(_tables, "find_spec", lambda name: None)
    options = {"optimizer": OPTIMIZERS[optimizer], "batch_size": 100, "clip": 0.3, "schedule": jl.Schedule("linear")}
    jl.fit(Padding(), LOSSES[loss], store, out=tmp_path, device="cuda", steps=6, **options | more)
    assert len(steps) == 6


def test_threads_and_staging_change_no_batch(tmp_path, store):
    seen = []

    def loss(output, batch):
        seen.append((batch["number"].tolist(), batch["ids"].tolist(), batch["user"]))
        return output

    run = jl.fit(Net(), loss, store, out=tmp_path, optimizer=adam, batch_size=7, steps=300, device="cuda")
    batches = map(run.loader().batch_at, range(300))
    assert seen == [(batch["number"].tolist(), batch["ids"].tolist(), batch["user"]) for batch in batches]


class Convolution(nn.Sequential):
    def __init__(self, dtype):
        torch.manual_seed(0)
        super().__init__(nn.Conv2d(3, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(36, 1))
        self.to(dtype, memory_format=torch.channels_last)

    def forward(self, batch):
        return super().forward(batch["image"].to(self[0].weight.dtype))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.bfloat16, 0.05)])
def test_other_types_and_layouts_train_as_on_the_cpu(tmp_path, dtype, tolerance):
    data = [{"image": image, "label": float(image.sum() > 0)} for image in torch.randn(32, 3, 4, 4)]
    options = {"optimizer": OPTIMIZERS["adam"], "batch_size": 8}
    ours = jl.fit(Convolution(dtype), BCE, data, out=tmp_path / "gpu", device="cuda", **options)
    assert_close(ours.path, fit_on_host(Convolution(dtype), BCE, data, out=tmp_path / "cpu", **options).path, tolerance)


EXACT = {"optimizer": adam, "batch_size": 500, "steps": 12, "clip": 0.3, "exact": True, "device": "cuda"}


@pytest.mark.parametrize(("split", "loss"), [(False, "plain"), (False, "named"), (True, "counted")])
def test_exact_gives_the_same_bits_on_two_workers_and_through_a_resume(tmp_path, store, capfd, split, loss):
    fit = partial(jl.fit, loss=LOSSES[loss], train=store, valid=store, **EXACT)
    one = fit(Net(noisy=True, split=split), out=tmp_path / "one")
    fit(Net(noisy=True, split=split), out=tmp_path / "two", workers=2, steps=5)
    two = fit(Net(noisy=True, split=split), out=tmp_path / "two")
    assert_same_bits(*(run.path / "checkpoints" / "step-000000012" for run in (one, two)))
    assert one.history[-1]["valid_loss"] == two.history[-1]["valid_loss"]
    assert ("2 workers share one GPU" in capfd.readouterr().err) == (torch.cuda.device_count() == 1)


@pytest.mark.parametrize("layout", [{}, {"cluster": jl.Cluster(servers=1)}])
@pytest.mark.parametrize("split", [False, True])
def test_two_workers_train_as_the_cpu_does(tmp_path, store, layout, split):
    options = {"optimizer": OPTIMIZERS["adam"], "batch_size": 50, "steps": 5, "clip": 0.3, "slices": 2}
    model = Mixed(split=split)
    if layout and not split:
        model.wide = Mixed(split=True).wide
    ours = jl.fit(model, BCE, store, out=tmp_path / "gpu", device="cuda", workers=2, **options, **layout)
    assert_close(ours.path, fit_on_host(Mixed(), BCE, store, out=tmp_path / "cpu", **options).path, 3e-5)


def test_a_long_save_is_not_taken_for_a_frozen_worker(tmp_path, store):
    def slow(event):
        if (event.kind, event.step) == ("checkpoint", 2):
            time.sleep(32)

    options = {"optimizer": toys.sgd, "batch_size": 50, "steps": 4, "checkpoint_every": 2, "callbacks": [slow]}
    run = jl.fit(Net(), BCE, store, out=tmp_path, device="cuda", workers=2, recovery=jl.Recovery(timeout=30), **options)
    assert run.finished


BY_HAND = """
import sys, torch, toys, jagline as jl
cluster = jl.Cluster(servers=1, role=sys.argv[1], address=sys.argv[2])
options = {"out": "run", "optimizer": toys.sgd, "batch_size": 10, "workers": 2, "cluster": cluster}
jl.fit(toys.Net(split=True), toys.BCE, list(toys.rows(40)), **options)
print(torch.cuda.is_initialized())
"""


def test_a_server_started_by_hand_takes_no_gpu(tmp_path):
    address, how = (
        f"127.0.0.1:{free_port()}",
        {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}},
    )
    results = run_together(
        *(([sys.executable, "-c", BY_HAND, role, address], how) for role in ("server", "worker", "worker"))
    )
    assert [out.strip() for out, _ in results] == ["False", "True", "True"]
    whole = fit_on_host(Net(), BCE, list(toys.rows(40)), out=tmp_path / "cpu", optimizer=toys.sgd, batch_size=10)
    assert_close(tmp_path / "run", whole.path, 1e-5)


ONE_RANK_OF_NCCL = """
import datetime, torch, torch.distributed as dist
from jagline.cluster._status import Status
from jagline.cluster._group import connect
dist.init_process_group("gloo", store=dist.FileStore("store", 1), rank=0, world_size=1)
group = connect(lambda rank, hosts: torch.device("cuda", 0), Status(), datetime.timedelta(seconds=60))
group.nccl = dist.new_group(backend="nccl")
numbers = torch.arange(4, dtype=torch.uint8, device="cuda")
group.all_reduce_async(total := numbers.float())()
print(group.all_gather(numbers).tolist(), group.all_to_all(numbers[:0], [0], [0]).tolist(), total.tolist())
group.close(failed=FAILED)
"""


@pytest.mark.parametrize("failed", [False, True])
def test_nccl_takes_the_groups_collectives(tmp_path, failed):
    """With one rank, which is all that one GPU allows."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    out = subprocess.check_output(
        [sys.executable, "-c", ONE_RANK_OF_NCCL.replace("FAILED", str(failed))],
        cwd=tmp_path,
        env=os.environ | loopback,
        text=True,
    )
    assert out.splitlines()[-1] == "[[0, 1, 2, 3]] [] [0.0, 1.0, 2.0, 3.0]"


def test_exact_restores_the_callers_settings(tmp_path, store, monkeypatch):
    def settings():
        cublas = os.environ.get("CUBLAS_WORKSPACE_CONFIG")
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark, cublas

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    during = set()
    jl.fit(Net(), BCE, store, out=tmp_path, callbacks=[lambda event: during.add(settings())], **EXACT)
    assert (during, settings()) == ({(True, False, ":4096:8")}, (False, True, None))


def test_verify_runs_on_the_gpu(store):
    def loss(output, batch):
        assert output.is_cuda
        return output.square()

    assert jl.verify(Net(noisy=True), loss, store, optimizer=adam, batch_size=64, clip=0.3, device="cuda")


@pytest.mark.parametrize("mode", ["train", "loader", "model", "inference"])
def test_bench_measures_on_the_gpu(store, mode):
    result = jl.bench(Net(), BCE, store, optimizer=adam, batch_size=64, steps=30, device="cuda", mode=mode)
    assert (result.steps, result.rows, result.peak_gpu_memory > 0) == (30, 30 * 64, True)
    assert sum(result.shares.values()) == pytest.approx(1)
