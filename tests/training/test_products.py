import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import jagline as jl
from jagline.training import _products
from jagline.training._products import fast_products

LARGE = nn.Linear(300, 517)


@pytest.fixture(params=["torch", "onednn"])
def calls(request, monkeypatch):
    """Acts as a processor that prefers this library, and lists the shapes that the library is given."""
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    shapes, library, threads = [], getattr(_products, name := f"_by_{request.param}"), torch.get_num_threads()
    monkeypatch.setattr(_products, "prefers_onednn", lambda: request.param == "onednn")
    monkeypatch.setattr(_products, name, lambda *given: shapes.append(given[0].shape) or library(*given))
    yield shapes
    torch.set_num_threads(threads)


def laid_out(rows, columns):
    """A matrix by rows, by columns, and as a part of a wider one in both ways."""
    return [
        torch.randn(rows, columns),
        torch.randn(columns, rows).T,
        torch.randn(rows, columns + 3)[:, 1:-2],
        torch.randn(columns, rows + 3)[:, 3:].T,
    ]


@pytest.mark.parametrize("shape", [(256, 300, 517), (1031, 67, 261), (65, 1000, 299), (4099, 129, 33)])
@pytest.mark.parametrize("threads", [0, 2])
def test_a_product_of_any_shape_and_layout_equals_torchs(calls, shape, threads):
    rows, inner, columns = shape
    for left, right in zip(laid_out(rows, inner) * 2, laid_out(inner, columns) + laid_out(inner, columns)[::-1]):  # noqa: B905
        for bias in (torch.randn(columns), torch.randn(rows, 1)):
            with fast_products(LARGE, 256, threads):
                found = [left @ right, torch.addmm(bias, left, right), torch.addmm(bias, left, right, beta=2)]
            wanted = [left @ right, bias + left @ right, 2 * bias + left @ right]
            torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-5)
    assert calls or columns < 64 or not (threads or _products.prefers_onednn())


def weights_after_training(out, **how):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 517), nn.Tanh(), nn.Linear(517, 1))
    rows = torch.utils.data.TensorDataset(torch.randn(600, 300), torch.randn(600, 1))
    jl.fit(model, nn.MSELoss(), rows, optimizer=torch.optim.SGD, batch_size=600, steps=3, out=out, **how)
    return nn.utils.parameters_to_vector(model.parameters())


def test_exact_gives_the_same_bits_on_any_threads_and_the_weights_of_a_plain_job(calls, tmp_path):
    found = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(weights_after_training(tmp_path / str(threads), exact=True, slices=2))
    assert calls and torch.equal(*found)
    torch.testing.assert_close(weights_after_training(tmp_path / "plain"), found[0])


def test_ragged_batches_give_onednn_few_shapes(calls):
    with fast_products(LARGE, 32):
        for rows in range(520, 1024, 7):
            LARGE(torch.randn(rows, 300))
    assert len(set(calls)) == (8 if _products.prefers_onednn() else 0)


def test_small_models_other_threads_and_later_code_get_torchs_own_kernels(calls):
    left = torch.randn(256, 256)
    with fast_products(nn.Linear(64, 64), 64, 2):
        left @ left
    with pytest.raises(RuntimeError, match="cannot be multiplied"), fast_products(LARGE, 256, 2):
        (other := threading.Thread(target=lambda: left @ left)).start()
        other.join()
        left @ torch.randn(257, 256)
    left @ left
    assert not calls and not torch._C._dispatch_dump("aten::mm").count("CPU (inactive)")


def test_a_job_keeps_its_products_when_another_ends_beside_it_or_inside_it(calls):
    left = torch.randn(256, 256)

    def job():
        with fast_products(LARGE, 256, 1):
            left @ left

    with fast_products(LARGE, 256, 1), ThreadPoolExecutor(1) as pool:
        pool.submit(job).result()
        each = len(calls)
        job()
        left @ left
    assert len(calls) == 3 * each > 0


def test_other_threads_may_be_multiplying_when_a_job_ends(calls):
    left, done = torch.ones(8, 8), threading.Event()

    def multiply():
        sums = set()
        while not done.is_set():
            sums.add((left @ left).sum().item())
        return sums

    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(multiply) for _ in range(2)]
        for _ in range(30):
            with fast_products(LARGE, 256, 1):
                done.wait(0.002)
        done.set()
    assert [other.result() for other in others] == [{512.0}] * 2


def test_the_eager_parts_of_a_compiled_model_do_not_compile_the_products(calls):
    left, graphs = torch.randn(256, 256), []
    eager = torch.compiler.disable(lambda: left @ left, recursive=False)
    with fast_products(LARGE, 256, 1):
        torch.compile(lambda: eager(), backend=lambda graph, inputs: graphs.append(graph) or graph)()
    assert calls and not graphs
