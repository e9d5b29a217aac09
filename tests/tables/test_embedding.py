import sys

import numpy as np
import pytest
import torch
import warm_python

import jagline as jl
from jagline.tables._cpu import CpuKernels
from jagline.tables._protocols import RULES, RowGradient, UpdateSettings


def test_first_values_depend_on_the_seed_and_the_row_alone():
    torch.manual_seed(3)
    small, other = jl.Embedding(10, 6), jl.Embedding(10, 6)
    torch.manual_seed(3)
    large = jl.Embedding(20_000, 6)
    assert torch.equal(large.weight[:10], small.weight)
    assert not torch.equal(other.weight, small.weight)
    assert list(large.state_dict()) == ["weight"]
    assert large.weight.std().item() == pytest.approx(0.05, rel=0.02)
    assert np.abs(np.corrcoef(large.weight.detach().T) - np.eye(6)).max() < 0.03


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8])
@pytest.mark.parametrize("gradients", [True, False])
def test_lookups_equal_indexing(dtype, gradients):
    table, ids = jl.Embedding(9, 3), torch.tensor([[8, 0, 8], [1, 2, 3]]).T.to(dtype)
    ragged = jl.Ragged.from_lengths(ids.reshape(-1), [2, 0, 4])
    factors = torch.arange(6.0)
    with torch.set_grad_enabled(gradients):
        assert torch.equal(table(ids), table.weight[ids.long()])
        assert torch.equal(table(ids[0, 0]), table.weight[8])
        assert table(ids[:0]).shape == (0, 2, 3)
        assert torch.equal(table(ragged).padded()[2], table.weight[ragged[2].long()])
        expected = (table(ragged).padded() * ragged.with_values(factors).padded()[..., None]).sum(1)
        torch.testing.assert_close(table.sum(ragged, factors), expected)


@pytest.mark.parametrize("wrong", [-1, 9])
@pytest.mark.parametrize("gradients", [True, False])
def test_an_id_outside_the_table_is_named(wrong, gradients):
    table, ids = jl.Embedding(9, 3), jl.Ragged.from_lengths(torch.tensor([1, wrong]), [2])
    for call in (table, table.sum):
        with (
            torch.set_grad_enabled(gradients),
            pytest.raises(jl.JaglineError, match=f"id {wrong} is outside .* 9 rows"),
        ):
            call(ids)


def test_bad_arguments_are_refused():
    with pytest.raises(jl.JaglineError, match="whole numbers, not torch.float32"):
        jl.Embedding(3, 3)(torch.zeros(2))
    with pytest.raises(jl.JaglineError, match="rows must be"):
        jl.Embedding(0, 3)
    with torch.no_grad(), pytest.raises(jl.JaglineError, match="groups must be"):
        jl.Embedding(3, 3).sum_by(torch.tensor([0]), torch.tensor([2]), 2)


@torch.no_grad()
def test_a_weight_of_another_shape_may_be_put_in():
    table, ids = jl.Embedding(10, 4), torch.arange(50)
    table.weight = torch.nn.Parameter(torch.randn(50, 30))
    assert torch.equal(table(ids), table.weight)
    assert torch.equal(table.sum(jl.Ragged.from_lengths(ids, [1] * 50)), table.weight)


@pytest.mark.parametrize(("rule", "dim"), [("sgd", 3), ("adagrad", 1), ("adam", 3), ("adamax", 1)])
def test_threads_share_the_rows_without_changing_a_bit(rule, dim):
    def stepped(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        table, ids = jl.Embedding(50_000, dim), torch.randperm(50_000)[:20_003]
        settings = UpdateSettings.of(torch.optim.Adam(table.parameters()).param_groups[0])
        settings = RULES[rule].at_step(settings, 1) if rule.startswith("adam") else settings
        tensors = [table.weight.detach(), *(torch.zeros(50_000, dim) for _ in RULES[rule].state_names)]
        CpuKernels().update(RULES[rule], tensors, RowGradient(ids, torch.randn(len(ids), dim)), settings)
        with torch.no_grad():
            assert torch.equal(table(ids), table.weight[ids])
        return table.weight

    before = torch.get_num_threads()
    try:
        assert torch.equal(stepped(1), stepped(3))
    finally:
        torch.set_num_threads(before)


def test_a_table_on_the_meta_device_takes_no_memory_until_it_is_given_rows():
    with torch.device("meta"):
        huge, small = jl.Embedding(10**15, 64), jl.Embedding(5, 2)
    assert huge.weight.is_meta and huge.weight.shape == (10**15, 64) and not huge.split
    given = jl.Embedding(5, 2)
    small.load_state_dict(given.state_dict(), assign=True)
    assert torch.equal(small(torch.tensor([4, 1])), given.weight[[4, 1]])


@pytest.mark.parametrize("rows", [10**15, 10**18, 10**30])
def test_a_table_too_large_for_memory_is_explained(rows):
    with pytest.raises(jl.JaglineError, match=f"a table of {rows:,} rows of width 64 takes .* GiB.*split=True"):
        jl.Embedding(rows, 64)


def test_a_meta_table_too_large_for_memory_is_explained_when_it_moves():
    with torch.device("meta"):
        table = jl.Embedding(10**15, 64)
    with pytest.raises(jl.JaglineError, match="does not fit in memory"):
        table.to_empty(device="cpu")


_TRAIN_IN_LITTLE_MEMORY = """
import resource, sys
import psutil, torch
import jagline as jl

class Table(jl.Embedding):
    def forward(self, batch):
        return super().forward(batch["ids"])

model = Table(2**22, 64, split=sys.argv[2] == "split")  # 1 GiB
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (900 << 20), resource.RLIM_INFINITY))
try:
    rows, optimizer = [{"ids": 1}] * 8, torch.optim.Adam(model.parameters())
    jl.fit(model, lambda out, batch: out.sum(1), rows, out=sys.argv[1], optimizer=optimizer, batch_size=4, steps=1)
except jl.JaglineError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce a limit on address space")
@pytest.mark.parametrize(
    ("kind", "what"), [("whole", "the optimiser's state for"), ("split", "one process's share of")]
)
def test_what_training_cannot_allocate_for_a_table_is_explained(tmp_path, kind, what):
    done = warm_python.run([sys.executable, "-c", _TRAIN_IN_LITTLE_MEMORY, tmp_path / "run", kind])
    assert done.stdout.startswith(f"{what} a table of 4,194,304 rows of width 64 takes 1.0 GiB"), done.stderr
