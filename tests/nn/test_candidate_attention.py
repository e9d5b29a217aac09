"""`CandidateAttention` against a loop over the rows."""

import math

import pytest
import torch

import jagline as jl
from jagline.nn._attention import _age_step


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


def test_an_age_has_the_step_that_saved_models_were_trained_with():
    ages = torch.arange(1 << 17)
    assert torch.equal(_age_step(ages), (2 * torch.log2(ages + 1.001)).long().clamp(max=31))


def test_an_unknown_activation_is_refused():
    with pytest.raises(jl.JaglineError, match="unknown activation 'relu'"):
        jl.nn.CandidateAttention(4, activation="relu")
