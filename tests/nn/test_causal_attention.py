"""`causal_attention` against padded attention with a mask."""

import math

import pytest
import torch
from threads import same_on_any_threads

import jagline as jl
from jagline.nn import _layers
from jagline.nn._cpu_attention import attend

LENGTHS = [3, 0, 17, 1, 4, 5, 0, 40, 8, 9, 2]


def random_rows(lengths, *shape):
    return jl.Ragged.from_lengths(torch.randn(sum(lengths), *shape, dtype=torch.float64, requires_grad=True), lengths)


def padded_attention(queries, keys, values):
    scores = torch.einsum("rqhw,rkhw->rhqk", queries.padded(), keys.padded()) / math.sqrt(queries.values.shape[2])
    allowed = torch.ones(scores.shape[2:], dtype=torch.bool).tril() & queries.mask[:, None, None]
    weights = scores.masked_fill(~allowed, -1e9).softmax(3)
    return torch.einsum("rhqk,rkhw->rqhw", weights, values.padded())[queries.mask]


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("lengths", [LENGTHS, [0, *[2, 1] * 30, 50, *[0] * 900], [1], [6, 6], [0, 0], []])
def test_results_and_gradients_equal_the_padded_ones(lengths, as_on_a_gpu, monkeypatch):
    torch.manual_seed(0)
    inputs = random_rows(lengths, 2, 4), random_rows(lengths, 2, 4), random_rows(lengths, 2, 3)
    if as_on_a_gpu:
        monkeypatch.setattr(_layers, "_exact_groups", lambda _: _layers._bounded_groups(inputs[0]))
    ours, plain = jl.nn.causal_attention(*inputs), padded_attention(*inputs)
    assert ours.lengths.tolist() == lengths
    torch.testing.assert_close(ours.values, plain)
    if sum(lengths):
        leaves = [rows.values for rows in inputs]
        torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), leaves) for each in (ours.values, plain)))


@pytest.mark.parametrize(("causal", "dropout"), [(True, 0.0), (True, 0.3), (False, 0.0), (False, 0.3)])
def test_the_cpus_kernel_equals_plain_attention_with_the_same_dropout(causal, dropout):
    torch.manual_seed(0)
    rows = jl.Ragged.from_lengths(torch.randn(20 * sum(LENGTHS), 3, 2, 41, requires_grad=True), 20 * LENGTHS)

    def ours(*inputs):
        torch.manual_seed(1)
        return attend(rows, *inputs, causal=causal, dropout=dropout)

    def with_gradient(result, **options):
        return result, *torch.autograd.grad(result.sin().sum(), rows.values, **options)

    places = torch.eye(41)[rows.positions, None].expand(-1, 2, -1)  # as values, these show which weights are kept
    kept = rows.with_values(ours(0 * places, places, places) > 0).padded()[..., :40].transpose(1, 2)
    queries, keys, values = rows.padded().permute(2, 0, 3, 1, 4)
    allowed = rows.mask[:, None, None] & torch.ones(40, 40, dtype=torch.bool).tril(0 if causal else 40)
    weights = (queries @ keys.mT / 41**0.5).masked_fill(~allowed, -1e9).softmax(3) * kept / (1 - dropout)
    plain = with_gradient((weights @ values).transpose(1, 2)[rows.mask], create_graph=True)
    found = same_on_any_threads(lambda: with_gradient(ours(*rows.values.unbind(1))))
    torch.testing.assert_close(found, plain, rtol=1e-4, atol=1e-5)
    found = with_gradient(ours(*rows.values.unbind(1)), create_graph=True)
    second = (torch.autograd.grad(each[1].square().sum(), rows.values) for each in (found, plain))
    torch.testing.assert_close(*second, rtol=1e-3, atol=1e-3)
    assert kept.sum() / (allowed & rows.mask[:, None, :, None]).sum() / 2 == pytest.approx(1 - dropout, abs=0.01)


@pytest.mark.parametrize("lengths", [[0, 0], [], [2, 0, 1]])
def test_the_cpus_kernel_takes_empty_rows_and_any_strides(lengths):
    rows = jl.Ragged.from_lengths(torch.randn(4, 2, sum(lengths)).permute(2, 1, 0), lengths)
    torch.testing.assert_close(jl.nn.causal_attention(rows, rows, rows).values, padded_attention(rows, rows, rows))


def test_on_a_device_no_value_is_read_and_one_long_row_does_not_pad_the_rest():
    rows = random_rows([2000, *[2] * 1000], 2, 4).to("meta")  # where reading a value raises
    attended = jl.nn.causal_attention(rows, rows, rows).values
    assert torch.autograd.grad(attended.sum(), rows.values)[0].shape == (4000, 2, 4)
    assert sum(len(members) * width for members, width in _layers._bounded_groups(rows)) < 16 * 4000


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_entry_depends_on_the_earlier_ones_of_its_row_alone(dtype):
    rows = random_rows([3, 0, 6, 1, 9], 2)
    jacobian = torch.autograd.functional.jacobian(
        lambda values: jl.nn.causal_attention(*[rows.with_values(values)] * 3).values,
        rows.values.to(dtype),
        vectorize=dtype == torch.float32,
    )
    same_row = rows.row_ids[:, None] == rows.row_ids
    assert torch.equal(jacobian.abs().sum((1, 3)) > 0, same_row.tril())


def test_dropout_keeps_the_mean():
    torch.manual_seed(0)
    ones = jl.Ragged.from_lengths(torch.ones(5000, 1), [5] * 1000)
    dropped = jl.nn.causal_attention(ones, ones, ones, dropout=0.5).values
    assert dropped.std() > 0.3 and dropped.mean() == pytest.approx(1, abs=0.05)


def test_other_rows_and_other_shapes_are_refused():
    rows = random_rows([2, 1], 4)
    with pytest.raises(jl.JaglineError, match="the same lengths"):
        jl.nn.causal_attention(rows, rows, random_rows([1, 2], 4))
    with pytest.raises(jl.JaglineError, match="takes three Ragged"):
        jl.nn.causal_attention(rows, rows.values, rows)
