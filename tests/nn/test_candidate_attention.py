"""`CandidateAttention` against a loop over the rows."""

import math
from functools import partial

import pytest
import torch

import jagline as jl
from jagline.nn._attention import _age_step
from jagline.nn._cpu_candidates import Operands, attend


def one_row(layer, entries, candidate):
    candidates = candidate.expand_as(entries)
    pairs = torch.cat([entries, candidates, entries - candidates, entries * candidates], 1)
    steps = [math.floor(math.log2(place**2)) for place in range(len(entries), 0, -1)]
    scores = layer.layers(pairs)[:, 0] / math.sqrt(len(candidate)) + layer.age_steps.cumsum(0)[steps]
    return scores.softmax(0) @ entries


@pytest.mark.parametrize("lengths", [[3, 0, 9, 1], [0, 0]])
def test_each_history_is_pooled_by_its_own_candidate(lengths):
    torch.manual_seed(0)
    layer = jl.nn.CandidateAttention(4, (6, 3)).double()
    torch.nn.init.normal_(layer.age_steps)
    history = jl.Ragged.from_lengths(torch.randn(sum(lengths), 4).double(), lengths)
    candidates = torch.randn(len(lengths), 4).double()
    expected = torch.stack([one_row(layer, *row) for row in zip(history, candidates, strict=True)])
    torch.testing.assert_close(layer(history, candidates), expected)


def drawn(width, lengths, k):
    """A layer, and the arguments of its kernels. Slopes of either sign and above 1 are among its weights."""
    torch.manual_seed(0)
    layer = jl.nn.CandidateAttention(width, (24, 8))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=1.0 if parameter.ndim == 1 else 0.3)
    vectors, candidates = (torch.randn(*shape, width, requires_grad=True) for shape in ([30], [len(lengths), k]))
    return layer, vectors, jl.Ragged.from_lengths(torch.randint(30, (sum(lengths),)), lengths), candidates


def with_gradients(pooled, inputs, **options):
    return pooled, *torch.autograd.grad(pooled.sin().sum(), inputs, **options)


@pytest.mark.parametrize(
    ("width", "lengths", "k"), [(5, [3, 0, 9, 1], 1), (16, [0, 0], 2), (24, [0, 700, 1, 0, 61, 300, 0], 3)]
)
def test_the_kernels_give_the_values_and_two_derivatives_of_a_loop_over_the_rows(width, lengths, k):
    layer, vectors, history, candidates = drawn(width, lengths, k)
    assert layer._suits_kernels(vectors, candidates)
    inputs = [vectors, candidates, *layer.parameters()]
    rows = zip(history, candidates, strict=True)
    plain = torch.stack([torch.stack([one_row(layer, vectors[places], each) for each in row]) for places, row in rows])
    plain = with_gradients(plain, inputs, create_graph=True)
    for create_graph in (False, True):
        ours = with_gradients(layer._by_kernels(vectors, history, candidates)[0], inputs, create_graph=create_graph)
        torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-4)
    second = (torch.autograd.grad(found[1].square().sum(), candidates) for found in (ours, plain))
    torch.testing.assert_close(*second, rtol=1e-3, atol=1e-4)
    with torch.no_grad():
        assert torch.equal(layer._by_kernels(vectors, history, candidates)[0], ours[0])


def test_threads_share_the_kernels_rows_without_changing_a_bit():
    history = drawn(8, [40, 0, 7] * 50, 2)[2]
    shapes = [(len(history.values),), (30, 8), (30, 8), (300, 8), (300, 8), (8, 8), (8,), (8, 8), (8,), (8,), (1, 8)]
    found, usual, inputs = [], torch.get_num_threads(), [torch.randn(shape, requires_grad=True) for shape in shapes]
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(with_gradients(attend(history, 2, inputs[0], Operands(*inputs[1:]))[0], inputs))
    finally:
        torch.set_num_threads(usual)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_hook_on_a_layer_is_obeyed():
    layer, vectors, history, candidates = drawn(8, [3, 5], 1)
    history = history.with_values(vectors[history.values])
    layer.layers[1].register_forward_hook(lambda module, inputs, output: output * 3)
    expected = torch.stack([one_row(layer, *row) for row in zip(history, candidates[:, 0], strict=True)])
    torch.testing.assert_close(layer(history, candidates[:, 0]), expected)


def test_a_subclass_may_give_its_own_scores():
    class Even(jl.nn.CandidateAttention):
        def scores(self, history, candidates, ages=None):
            return history.with_values(torch.zeros(len(history.values), 1))

    history = jl.Ragged.from_lengths(torch.randn(8, 8), [3, 5])
    torch.testing.assert_close(Even(8)(history, torch.randn(2, 8)), jl.nn.pool(history, "mean"))


def test_a_vectorised_jacobian_equals_the_looped_one():
    layer, vectors, history, candidates = drawn(8, [3, 5], 1)
    pooled = partial(layer, history.with_values(vectors[history.values]))
    found = (torch.autograd.functional.jacobian(pooled, candidates[:, 0], vectorize=each) for each in (True, False))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_an_age_has_the_step_that_saved_models_were_trained_with():
    ages = torch.arange(1 << 17)
    assert torch.equal(_age_step(ages), (2 * torch.log2(ages + 1.001)).long().clamp(max=31))


def test_an_unknown_activation_is_refused():
    with pytest.raises(jl.JaglineError, match="unknown activation 'relu'"):
        jl.nn.CandidateAttention(4, activation="relu")
