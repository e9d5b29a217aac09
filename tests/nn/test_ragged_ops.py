import pytest
import torch

import jagline as jl

LENGTHS = [3, 0, 1, 5, 0]


def ragged(*shape):
    torch.manual_seed(0)
    return jl.Ragged.from_lengths(torch.randn(sum(LENGTHS), *shape, dtype=torch.float64, requires_grad=True), LENGTHS)


def assert_same_with_gradients(found, expected, leaf):
    torch.testing.assert_close(found, expected)
    direction = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(result, leaf, direction) for result in (found, expected)))


@pytest.mark.parametrize("shape", [(), (4,), (2, 3)])
@pytest.mark.parametrize("how", ["sum", "mean", "max"])
def test_pooling_equals_a_loop_over_rows(how, shape):
    rows = ragged(*shape)
    reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[how]
    expected = torch.stack([reduce(row, 0) if len(row) else row.new_zeros(shape) for row in rows])
    assert_same_with_gradients(jl.nn.pool(rows, how), expected, rows.values)


def test_a_maximum_of_zero_keeps_its_whole_gradient():
    values = torch.tensor([0.0, -1.0], requires_grad=True)
    jl.nn.pool(jl.Ragged.from_lengths(values, [2]), "max").sum().backward()
    assert values.grad.tolist() == [1, 0]


@pytest.mark.parametrize("shape", [(), (2,)])
def test_softmax_equals_a_loop_over_rows_even_for_huge_scores(shape):
    rows = ragged(*shape)
    huge = rows.with_values(rows.values + 5000)
    assert_same_with_gradients(jl.nn.softmax(huge).values, torch.cat([row.softmax(0) for row in rows]), rows.values)


def test_expand_repeats_each_rows_value():
    assert jl.nn.expand(torch.arange(5), ragged()).tolist() == [[0] * 3, [], [2], [3] * 5, []]
    with pytest.raises(jl.JaglineError, match="each of the 5 rows"):
        jl.nn.expand(torch.arange(4), ragged())
