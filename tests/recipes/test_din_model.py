"""The ragged model against plain padded code."""

import numpy as np
import pytest
import torch
from torch import nn

import jagline as jl
from jagline.nn._layers import Dice
from jagline.recipes.din import _model
from jagline.recipes.din._batches import pick_ages
from jagline.recipes.din._model import InterestModel, weights_from
from jagline.recipes.din._options import Options

LENGTHS = [3, 0, 7, 1, 0, 12]


def plain_dice(inputs, alpha, mean, variance):
    p = torch.sigmoid((inputs - mean) / torch.sqrt(variance + 1e-8))
    return p * inputs + (1 - p) * alpha * inputs


def plain_layers(layers, inputs, real):
    for layer in layers:
        if isinstance(layer, Dice):
            by_batch = inputs[real].mean(0), inputs[real].var(0, correction=0)
            inputs = plain_dice(
                inputs, layer.alpha, *(by_batch if layer.training else (layer.running_mean, layer.running_var))
            )
        elif isinstance(layer, nn.PReLU):
            inputs = torch.where(inputs > 0, inputs, layer.weight * inputs)
        else:
            inputs = layer(inputs)
    return inputs


def plain_logits(model, batch):
    categories = torch.stack([model.categories.weight[row].sum(0) for row in batch["categories"]])
    vectors = torch.cat([model.items.weight[batch["items"]], categories], 1)
    rows, candidates = batch["candidates"].shape
    history, mask = (x.repeat_interleave(candidates, 0) for x in (batch["history"].padded(), batch["history"].mask))
    h, query = vectors[history], vectors[batch["candidates"].flatten()]
    scores = torch.ones(mask.shape, dtype=h.dtype)
    if model.attention is not None:
        q = query[:, None].expand_as(h)
        scores = plain_layers(model.attention.layers, torch.cat([h, q, h - q, h * q], 2), mask)[..., 0]
        scores = scores / h.shape[2] ** 0.5
        if model.attention.age_steps is not None:
            ages = (mask.sum(1, keepdim=True) - 1 - torch.arange(mask.shape[1])).clamp(min=0)
            scores = scores + model.attention.age_steps.cumsum(0)[torch.log2((ages + 1.0) ** 2).long()]
    weights = (scores.masked_fill(~mask, -1e9).softmax(1) if model.normalise else scores) * mask
    interest = model.interest((weights[..., None] * h).sum(1))
    features = torch.cat([interest, query] + [interest * query] * model.product, 1)
    logits = plain_layers(model.head, features, torch.ones(len(features), dtype=torch.bool)).view(rows, candidates)
    return logits + model.item_bias.weight[batch["items"][batch["candidates"]], 0]


def make(lengths=LENGTHS, **options):
    torch.manual_seed(0)
    model = InterestModel(Options(dim=4, hidden="6,5", attention_hidden="7,3", item_dropout=0, **options), 20, 5)
    for parameter in model.double().parameters():
        nn.init.normal_(parameter, std=0.5)
    history = jl.Ragged.from_lengths(torch.randint(9, (sum(lengths),)), lengths)
    return model, {
        "items": torch.randperm(21)[:9],
        "categories": jl.Ragged.from_lengths(torch.randint(5, (12,)), [1, 2, 0, 3, 1, 1, 0, 2, 2]),
        "history": history,
        "age": history.lengths[history.row_ids] - 1 - history.positions,
        "share": None,
        "candidates": torch.randint(9, (len(lengths), 3)),
    }


@pytest.mark.parametrize("attention", ["softmax", "unnormalised"])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "sigmoid", "no_recency": True, "no_product": True},
        {"activation": "prelu"},
        {"activation": "dice"},
        {"model": "base"},
    ],
)
def test_logits_and_gradients_equal_the_padded_model(options, attention, monkeypatch):
    model, batch = make(attention=attention, **options)
    ours, plain = model(batch), plain_logits(model, batch)
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-10)
    gradients = (torch.autograd.grad(logits.sin().sum(), list(model.parameters())) for logits in (ours, plain))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-9)

    model.eval()
    monkeypatch.setattr(_model, "PAIRS_AT_ONCE", 4)  # so that the batch is scored in parts
    torch.testing.assert_close(model(batch), plain_logits(model, batch), rtol=0, atol=1e-10)


def test_the_kernels_weigh_sampled_entries_by_their_ages_and_shares():
    torch.manual_seed(0)
    model, batch = InterestModel(Options(dim=4, item_dropout=0), 20, 5), make()[1]
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    batch |= {"age": batch["age"] * 3, "share": 1 + 5 * torch.rand(sum(LENGTHS))}
    assert model._has_kernels(torch.empty(0, 8))
    torch.testing.assert_close(model(batch), model.double()(batch).float())


def test_dice_trains_on_batch_statistics_and_scores_on_running_ones():
    torch.manual_seed(0)
    dice, inputs = Dice(3).double(), torch.randn(50, 3).double() * 4 + 2
    nn.init.normal_(dice.alpha)
    mean, variance = inputs.mean(0), inputs.var(0, correction=0)
    torch.testing.assert_close(dice(inputs), plain_dice(inputs, dice.alpha, mean, variance))
    running = 0.1 * mean, 0.9 + 0.1 * inputs.var(0)
    torch.testing.assert_close(dice.eval()(inputs), plain_dice(inputs, dice.alpha, *running))


@pytest.mark.parametrize("lengths", [[0, 0], [0], [1]])
@pytest.mark.parametrize("activation", ["prelu", "dice"])
def test_a_batch_with_hardly_any_history_trains(lengths, activation):
    model, batch = make(lengths, activation=activation)
    model(batch).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@pytest.mark.parametrize("normalise", [True, False])
def test_an_entry_with_a_share_counts_as_that_many(normalise):
    once = jl.Ragged.from_lengths(torch.tensor([[0.3], [-1.0]]), [2])
    spelt_out = jl.Ragged.from_lengths(torch.tensor([[0.3], [0.3], [0.3], [-1.0]]), [4])
    shared = weights_from(once, torch.tensor([3.0, 1.0]), normalise=normalise)
    each = weights_from(spelt_out, None, normalise=normalise)
    torch.testing.assert_close(shared, torch.stack([each[:3].sum(0), each[3]]))


@pytest.mark.parametrize("limit", [1, 5, 8])
def test_a_sampled_history_weighs_every_entry_once_on_average(limit):
    lengths = np.tile([0, 3, 8, 9, 21], 4000)
    ages, shares = pick_ages(lengths, limit, np.random.default_rng(0))
    assert ages.lengths.tolist() == np.minimum(lengths, limit).tolist()
    for length in (3, 8, 9, 21):
        mine = lengths[ages.row_ids] == length
        weights = np.bincount(ages.values[mine], shares[mine]) / 4000
        np.testing.assert_allclose(weights, np.ones(length), atol=0.25 if limit == 1 else 0.15)
        assert (weights[: limit // 2] == 1).all()
