import threading

import pytest
import torch

import jagline as jl
from jagline.training import _matmul
from jagline.training._state import exact_kernels


@pytest.fixture
def shared(monkeypatch):
    """Gives torch three threads, and lists the products that are computed in blocks."""
    calls, in_blocks, threads = [], _matmul._Products._in_blocks, torch.get_num_threads()
    monkeypatch.setattr(_matmul._Products, "_in_blocks", lambda *given: calls.append(given[1]) or in_blocks(*given))
    torch.set_num_threads(3)
    yield calls
    torch.set_num_threads(threads)


def weights_after_exact_training(out):
    torch.manual_seed(0)
    layers = torch.nn.Linear(300, 517), torch.nn.Dropout(0.1), torch.nn.Linear(517, 1)
    model, rows = (
        torch.nn.Sequential(*layers),
        torch.utils.data.TensorDataset(torch.randn(512, 300), torch.randn(512, 1)),
    )
    jl.fit(model, torch.nn.MSELoss(), rows, optimizer=torch.optim.Adam, batch_size=512, steps=4, exact=True, out=out)
    return torch.nn.utils.parameters_to_vector(model.parameters())


def test_exact_gives_one_threads_bits_on_several(shared, tmp_path):
    on_several = weights_after_exact_training(tmp_path / "several")
    assert set(shared) == {torch.mm, torch.addmm}
    torch.set_num_threads(1)
    shared.clear()
    assert torch.equal(weights_after_exact_training(tmp_path / "one"), on_several)
    assert not shared


def test_a_shape_whose_blocks_give_other_bits_stays_on_one_thread(shared, monkeypatch):
    monkeypatch.setattr(
        _matmul._Products, "_in_blocks", lambda self, product, a, b: shared.append(1) or a[:, :1] * b[:1]
    )
    left, right = torch.randn(256, 256), torch.randn(256, 256)
    with exact_kernels(torch.device("cpu")):
        first = left @ right
        assert all(torch.equal(left @ right, first) for _ in range(12))
    assert len(shared) == 1  # the trial


def test_other_threads_and_later_code_get_torchs_own_kernels(shared):
    left = torch.randn(256, 256)

    def multiply():
        for _ in range(12):
            left @ left

    with pytest.raises(RuntimeError, match="cannot be multiplied") as failure, exact_kernels(torch.device("cpu")):
        (other := threading.Thread(target=multiply)).start()
        other.join()
        left @ left[1:]
    multiply()
    assert failure.traceback and not shared
