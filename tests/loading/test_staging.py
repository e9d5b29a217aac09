"""Packing batches into one buffer for a GPU, and gathering them on several threads."""

import copy
import threading
import time
from collections import namedtuple

import pytest
import torch
from torch.utils import _pytree as pytree

import jagline as jl
from jagline.loading._batches import to_device
from jagline.loading._prefetch import in_threads, prefetched
from jagline.loading._staging import Packing, Stager
from jagline.training.step._capacities import Sample, capacities_for

CPU = torch.device("cpu")
Pair = namedtuple("Pair", "left right")


def batch(seed, lengths=(2, 0, 3)):
    torch.manual_seed(seed)
    inner = jl.Ragged.from_lengths(torch.randint(9, (5,), dtype=torch.int16), lengths)
    return {
        "nested": jl.Ragged.from_lengths(inner, [1, 2]),
        "pair": Pair(torch.rand(()).bfloat16(), [torch.rand(3) < 0.5, torch.empty(0, 2)]),
        "transposed": torch.rand(2, 3, dtype=torch.float64).T,
        "gaps": torch.rand(6)[::2],
        "repeated": torch.rand(1).expand(4),
        "number": 7,
    }


def test_batches_come_out_as_they_went_in():
    batches = [batch(0), batch(1) | {"text": ["a", "b"], "sparse": torch.eye(2).to_sparse()}]
    for wanted, staged in zip(batches, Stager(CPU).stage(batches), strict=True):
        found = staged.to(CPU)
        assert found.get("text") == wanted.pop("text", None)
        found.pop("text", None)
        assert pytree.tree_structure(found) == pytree.tree_structure(wanted)
        torch.testing.assert_close(pytree.tree_leaves(found), pytree.tree_leaves(wanted), rtol=0, atol=0)
        assert found["transposed"].stride() == wanted["transposed"].stride()
    assert list(staged.objects) == ["batch['text']", "batch['sparse']"]


def test_layouts_differ_wherever_a_graph_could():
    first, *others = Stager(CPU).stage([batch(0), batch(1), batch(0, (1, 0, 4)), batch(0) | {"number": 8}])
    assert [other.layout == first.layout for other in others] == [True, False, False]


def test_editing_a_column_touches_no_other_and_no_copy():
    (staged,) = Stager(CPU).stage([batch(0)])
    duplicate, found = copy.deepcopy(staged), staged.to(CPU)
    loss = (torch.ones(3, requires_grad=True) * found["gaps"]).sum()
    found["repeated"].zero_()
    loss.backward()
    assert torch.equal(duplicate.to(CPU)["repeated"], batch(0)["repeated"])


def test_threads_keep_the_order_and_pass_errors_on():
    def slow(number):
        time.sleep(0.002 * (number % 3))
        return 1 / (number - 9)

    results = in_threads(slow, range(20), 4)
    assert [next(results) for _ in range(9)] == [1 / (number - 9) for number in range(9)]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_loading_threads_use_the_gpu_of_the_thread_that_starts_them(monkeypatch):
    """With a stand-in for CUDA's current device, which each thread has for itself."""
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "gpu", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: setattr(current, "gpu", gpu))
    torch.cuda.set_device(3)
    gathered = in_threads(lambda _: torch.cuda.current_device(), range(4), 2)
    assert list(prefetched(((gpu, torch.cuda.current_device()) for gpu in gathered), 1)) == [(3, 3)] * 4


def test_ragged_is_a_pytree_whose_structure_ignores_its_lengths():
    rows, other = jl.Ragged.from_lengths(torch.arange(4.0), [1, 3]), jl.Ragged.from_lengths(torch.ones(2), [2])
    assert pytree.tree_structure(rows.to("meta")) == pytree.tree_structure(other)
    assert pytree.tree_map_only(torch.Tensor, torch.clone, {"rows": rows})["rows"].tolist() == rows.tolist()

    class Pool(torch.nn.Module):
        def forward(self, rows):
            return jl.nn.pool(rows) + rows.padded(width=2).sum(1)

    assert torch.export.export(Pool(), (rows,)).module()(rows).tolist() == [0, 9]


def test_rows_moved_to_a_device_know_their_longest_until_their_offsets_change():
    moved = jl.Ragged.from_lengths(torch.arange(4.0), [1, 3]).to("meta")  # where no value can be read
    assert moved.padded().shape == moved.with_values(moved.values * 2).mask.shape == (2, 3)
    moved.offsets.add_(0)
    with pytest.raises(RuntimeError, match="meta"):
        moved.padded()


def test_a_batch_moves_with_the_objects_in_it():
    class Graph:
        def to(self, device):
            return device.type

    ragged = jl.Ragged.from_lengths(torch.ones(2), [2])
    moved = to_device({"graph": Graph(), "pair": (torch.ones(1), ragged), "text": ["a"]}, torch.device("meta"))
    assert (moved["graph"], moved["text"]) == ("meta", ["a"])
    assert moved["pair"][0].is_meta
    assert moved["pair"][1].offsets.is_meta


def two_columns(first, second):
    ids, tags = (jl.Ragged.from_lengths(torch.arange(count), [count - 1, 1]) for count in (first, second))
    return {"ids": ids, "weights": ids.values / 2, "tags": tags}


def test_the_same_bytes_unpack_with_padding_and_without():
    capacities = {"batch['ids'].values": 7, "batch['weights']": 7, "batch['tags'].values": 5}
    fitting, too_long = Stager(CPU).stage([two_columns(3, 5), two_columns(3, 6)], [capacities])
    padded = fitting.with_padding({"batch['ids']": 4}).to(CPU)
    assert padded["ids"].values.tolist() == (2 * padded["weights"]).tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert padded["ids"].padded(-1).tolist() == [[0, 1, -1, -1], [2, -1, -1, -1]]
    assert (fitting.to(CPU)["ids"].values.tolist(), too_long.padded_layout) == ([0, 1, 2], None)


def test_several_columns_share_a_few_sets_of_capacities():
    sizes = [(first * scale, second * scale) for scale in (1, 20, 400) for first in (7, 9, 8) for second in (5, 6, 4)]
    samples = [Sample(0, 0, range(2), Packing(two_columns(*size)).layout) for size in sizes]
    choices = capacities_for(samples, most=3)
    layouts = [sample.layout.padded(choices) for sample in samples]
    assert len(set(layouts)) == 3
    assert all(
        max(size) <= max(layout.capacities) <= 71 + 2 * max(size) for size, layout in zip(sizes, layouts, strict=True)
    )
