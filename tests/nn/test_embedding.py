import copy

import numpy as np
import pytest
import torch
from torch import nn

import jagline as jl
from jagline.nn._row_gradients import RowGradient, merge, merge_with_torch
from jagline.nn._row_updates import rule_for, update_rows
from jagline.nn._threads import in_parts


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


@pytest.mark.parametrize("how", [merge, merge_with_torch])
@pytest.mark.parametrize("seed", range(5))
def test_merged_rows_equal_a_dense_sum(how, seed):
    torch.manual_seed(seed)
    dense, parts = torch.zeros(50, 4, dtype=torch.float64), []
    for count in (0, 300, 17):
        ids, picks, factors = torch.randint(50, (count,)), torch.randint(6, (count,)), torch.rand(count).double()
        each, shared = torch.randn(count, 4).double(), torch.randn(6, 4).double()
        parts += [RowGradient(ids.int(), each), RowGradient(ids, shared, picks, factors)]
        dense.index_add_(0, ids, each + shared[picks] * factors[:, None])
    merged = how(parts)
    assert len(merged.rows.unique()) == len(merged.rows)
    torch.testing.assert_close(torch.zeros_like(dense).index_copy(0, merged.rows, merged.values), dense)


OPTIMIZERS = {
    "sgd": lambda weight: torch.optim.SGD([weight], lr=0.1),
    "adagrad": lambda weight: torch.optim.Adagrad([weight], lr=0.1, lr_decay=0.1, initial_accumulator_value=0.2),
    "adam": lambda weight: torch.optim.Adam([weight], lr=0.1, weight_decay=0.3),
    "adamw": lambda weight: torch.optim.AdamW([weight], lr=0.1, weight_decay=0.3, betas=(0.8, 0.9)),
    "adamax": lambda weight: torch.optim.Adamax([weight], lr=0.1, weight_decay=0.3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("compiled", [True, False])
def test_touched_rows_move_as_under_torch_and_the_others_stay(name, compiled):
    """The reference is torch's own step on the whole table, with the untouched rows and their state then put back."""
    torch.manual_seed(0)
    start = torch.randn(12, 5, dtype=torch.float64)
    ours = nn.Parameter(start.clone() if compiled else start.T.contiguous().T)  # kernels need contiguous rows
    theirs = nn.Parameter(start.clone())
    optimizer, reference = OPTIMIZERS[name](ours), OPTIMIZERS[name](theirs)
    for _ in range(6):
        touched, values = torch.randperm(12)[:4], torch.randn(4, 5, dtype=torch.float64)
        group = optimizer.param_groups[0]
        update_rows(rule_for(optimizer, group), ours, RowGradient(touched, values), 0.5, group, optimizer.state[ours])

        before = copy.deepcopy(reference.state[theirs]) | {"weight": theirs.detach().clone()}
        theirs.grad = torch.zeros_like(theirs).index_copy(0, touched, values * 0.5)
        reference.step()
        untouched = ~torch.isin(torch.arange(12), touched)
        for key, tensor in (reference.state[theirs] | {"weight": theirs.detach()}).items():
            if key != "step":
                tensor[untouched] = before[key][untouched] if key in before else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)
    torch.testing.assert_close(optimizer.state[ours], reference.state[theirs], rtol=0, atol=1e-12)


@torch.no_grad()
def test_a_weight_of_another_shape_may_be_put_in():
    table, ids = jl.Embedding(10, 4), torch.arange(50)
    table.weight = torch.nn.Parameter(torch.randn(50, 30))
    assert torch.equal(table(ids), table.weight)
    assert torch.equal(table.sum(jl.Ragged.from_lengths(ids, [1] * 50)), table.weight)


def test_threads_share_the_rows_without_changing_a_bit():
    def stepped(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        table, ids = jl.Embedding(50_000, 3), torch.randperm(50_000)[:20_001]
        optimizer = torch.optim.Adam(table.parameters())
        (group,), gradient = optimizer.param_groups, RowGradient(ids, torch.randn(len(ids), 3))
        update_rows(rule_for(optimizer, group), table.weight, gradient, 1.0, group, {})
        with torch.no_grad():
            assert torch.equal(table(ids), table.weight[ids])
        return table.weight

    before = torch.get_num_threads()
    try:
        assert torch.equal(stepped(1), stepped(3))
        with pytest.raises(ZeroDivisionError):
            in_parts(lambda part: 1 / part.start, 20_000)
    finally:
        torch.set_num_threads(before)
