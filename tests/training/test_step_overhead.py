"""What makes a step quick must not show in its results."""

import subprocess
import sys

import pytest
import torch
import toys
from torch.optim.optimizer import register_optimizer_step_post_hook

import jagline as jl
from jagline.tables._protocols import square_sum


def test_the_sum_of_squares_is_torchs():
    torch.manual_seed(0)
    tensors = [torch.randn(size) for size in (0, 1, 63, 64, 65, 1000)]
    tensors += [torch.randn(()), torch.randn(9, 9)[:, ::2], torch.randn(5).double(), torch.randn(5).bfloat16()]
    wanted = [tensor.double().square().sum().item() for tensor in tensors]
    assert [square_sum([tensor]) for tensor in tensors] == pytest.approx(wanted, rel=1e-6)
    assert square_sum(tensors) == pytest.approx(sum(wanted), rel=1e-6)
    assert square_sum([torch.tensor([1.0, torch.inf])]) == torch.inf
    assert (
        square_sum([torch.tensor([1e22])]) == torch.inf
    )  # or Adam's state would overflow, and the step not be skipped


@pytest.mark.parametrize("kind", ["own", "global", "profiler"])
def test_an_optimisers_hooks_and_the_profiler_see_each_step(tmp_path, kind):
    model, calls = toys.Net(), []
    optimizer = toys.sgd(model.parameters())

    def fit():
        store = toys.store(tmp_path / "store", 12)
        jl.fit(model, toys.BCE, store, out=tmp_path / "run", optimizer=optimizer, batch_size=4)

    if kind == "profiler":
        with torch.profiler.profile(acc_events=True) as profiler:
            fit()
        calls = [event for event in profiler.events() if event.name == "Optimizer.step#SGD.step"]
    else:
        register = optimizer.register_step_pre_hook if kind == "own" else register_optimizer_step_post_hook
        with register(lambda *_: calls.append(1)):
            fit()
    assert len(calls) == 3


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_batching_adams_operations_changes_no_bit_and_is_undone(tmp_path, kind):
    store, weights = toys.store(tmp_path / "store", 60), []
    for foreach in (None, False):
        model = toys.Net()
        optimizer = kind(model.parameters(), lr=0.02, weight_decay=0.1, foreach=foreach)
        jl.fit(model, toys.BCE, store, out=tmp_path / str(foreach), optimizer=optimizer, batch_size=4)
        assert optimizer.param_groups[0]["foreach"] is foreach
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_log_says_where_the_time_went(tmp_path):
    store = toys.store(tmp_path / "store", 400)
    how = {"optimizer": toys.sgd, "batch_size": 4, "valid": store, "checkpoint_every": 50}
    (line,) = jl.fit(toys.Net(), toys.BCE, store, out=tmp_path / "run", **how).history
    phases = "data", "forward", "backward", "communication", "update", "validation", "saving"
    assert {name for name in line if name.startswith("seconds_")} == {f"seconds_{phase}" for phase in phases}


def test_cached_kernels_run_without_setting_up_the_compiler(tmp_path):
    code = "import sys, jagline as jl; next(iter(jl.Loader(sys.argv[1], 4, shuffle=True)))['ids'].padded()"
    code += "; import torch; from jagline.tables._protocols import square_sum; square_sum([torch.ones(3)])"
    store = toys.store(tmp_path / "store", 12)
    next(iter(jl.Loader(store, 4, shuffle=True)))["ids"].padded()
    square_sum([torch.ones(3)])
    command = [sys.executable, "-c", f"{code}; print('numba.np.linalg' in sys.modules)", store.path]
    assert subprocess.check_output(command, text=True) == "False\n"
