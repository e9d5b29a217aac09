"""The click models against loops over each row's entries."""

from itertools import combinations

import pytest
import torch

import jagline as jl
from jagline.features import Layout
from jagline.recipes.ctr._model import ClickModel, FinalMLP, MixtureOfExperts
from jagline.recipes.ctr._options import Options

ROWS, DIM = 30, 4


def batch_of(lengths, fields, *, one_per_field=False):
    entries = sum(lengths)
    columns = {
        "index": torch.randint(ROWS, (entries,), dtype=torch.int32),
        "field": (torch.arange(entries) % fields if one_per_field else torch.randint(fields, (entries,))).short(),
        "value": torch.ones(entries).double() if one_per_field else torch.rand(entries).double(),
    }
    return {name: jl.Ragged.from_lengths(values, lengths) for name, values in columns.items()}


def plain_logit(model, options, fields, ids, field_numbers, values):
    deep, parts = model.deep, []
    if model.wide is not None:
        parts.append((model.wide.weight[ids, 0] * values).sum())
    if deep is not None:
        entries = deep.vectors.weight[ids]
        if options.field_embeddings:
            entries = torch.cat([entries, deep.pool.field_vectors.weight[field_numbers.long()]], 1)
        entries = entries if options.ignore_values else entries * values[:, None]
        by_field = [entries[field_numbers == field].sum(0) for field in range(fields)]
        if options.pooling == "field":
            inputs = torch.cat(by_field)
        elif options.pooling == "attention":
            inputs = (deep.pool.attention(entries).softmax(0) * entries).sum(0)
        else:
            reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[options.pooling]
            inputs = reduce(entries, 0) if len(entries) else entries.sum(0)
        if options.pooling in ("mean", "attention"):
            inputs = inputs * 16
        crossed = inputs
        for cross in getattr(deep, "crosses", []):
            crossed = inputs * (cross.weight @ crossed + cross.bias) + crossed
        pairs = combinations(by_field if fields > 1 else entries, 2) if options.model == "deepfm" else []
        parts.append(deep.layers(crossed)[0] + sum(first @ second for first, second in pairs))
    return model.bias + (sum(parts) if model.shares is None else model.shares @ torch.stack(parts))


@pytest.mark.parametrize(
    "choices",
    [
        *({"model": name} for name in ("wide", "deep", "widedeep", "deepfm", "dcnv2")),
        *({"model": "deep", "pooling": how} for how in ("sum", "mean", "max", "attention")),
        {"model": "widedeep", "pooling": "sum", "field_embeddings": True, "ignore_values": True, "combine": "learned"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("fields", "one_per_field"), [(3, False), (1, False), (3, True)])
def test_logits_equal_a_loop_over_entries(choices, fields, one_per_field):
    torch.manual_seed(0)
    options = Options(dim=DIM, hidden="6,5", init_std=0.1, **choices)
    model = ClickModel(options, Layout(table_rows=ROWS, indexed_fields=fields, one_per_field=one_per_field)).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    batch = batch_of([3] * 4 if one_per_field else [5, 0, 1, 7], fields, one_per_field=one_per_field)
    expected = torch.stack([plain_logit(model, options, fields, *row) for row in zip(*batch.values(), strict=True)])
    found = model(batch)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(logits.square().sum(), model.parameters()) for logits in (found, expected))
    )
    with torch.no_grad():  # this takes the compiled lookups
        torch.testing.assert_close(model(batch), expected)


def randomised(module):
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def test_mmoe_equals_a_loop_over_tasks_and_experts():
    head, vectors = randomised(MixtureOfExperts(Options(hidden="6,5", experts=3), 8, 2)), torch.randn(1, 2, 4).double()
    experts, gates = head.experts(vectors.flatten(1)).view(3, 2), head.gates(vectors.flatten(1)).view(2, 3)
    mixed = [sum(share * expert for share, expert in zip(gate.softmax(0), experts, strict=True)) for gate in gates]
    expected = torch.cat([tower(own) for tower, own in zip(head.towers, mixed, strict=True)])
    torch.testing.assert_close(head(vectors)[0], expected)


def test_finalmlp_equals_its_formula():
    head, vectors = randomised(FinalMLP(Options(hidden="5"), 8, 2)), torch.randn(1, 2, 4).double()
    first, second = (head.streams[side](vectors.flatten() * 2 * head.gates[side].sigmoid()) for side in (0, 1))
    bilinear = torch.stack([first @ matrix @ second / 5 for matrix in head.bilinear.chunk(2, dim=1)])
    torch.testing.assert_close(head(vectors)[0], head.linear(torch.cat([first, second])) + bilinear)
