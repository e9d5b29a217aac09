"""The loss, the batches and the ranking against plain code."""

from collections import Counter

import numpy as np
import pytest
import torch
from threads import same_on_any_threads
from torch import nn
from torch.overrides import TorchFunctionMode

import jagline as jl
from jagline.interactions._catalog import Catalog
from jagline.pipeline._packing import prepare as prepare_with
from jagline.recipes import Data
from jagline.recipes.sasrec import _cpu_loss, _loss, _model, recipe

ITEMS = 30
SEQUENCES = [np.random.default_rng(user).permutation(ITEMS)[: 1 + user % 14].tolist() for user in range(42)]


def prepare(folder, sequences=SEQUENCES, **options):
    """An item's id sorts as its number does, so its table row is that number plus 1."""
    lines = (f"u{user} " + " ".join(f"i{item:03}" for item in items) for user, items in enumerate(sequences))
    (folder / "log.txt").write_text("\n".join(lines))
    (folder / "items.csv").write_text("item,category\n" + "".join(f"i{n:03},a{n % 3}|b{n % 2}\n" for n in range(20)))
    options = {"dim": 8, "dropout": 0.0, "item_dropout": 0.0, "items": folder / "items.csv"} | options
    setup = prepare_with(recipe, Data(train=[str(folder / "log.txt")]), recipe.Options(**options))
    torch.manual_seed(0)
    model = setup.build_model()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return setup, model


def whole_batch(setup, store, *, seed=0):
    context = jl.Context(np.random.default_rng(seed), step=0, epoch=0, training=store is setup.train)
    return setup.transform(jl.take(store, np.arange(len(store))), context)


def item_vectors(setup, model):
    categories = Catalog.open(setup.files["vocabulary"]).category_rows.to_ragged()
    vectors = model.items.weight[1:] + torch.stack([model.categories.weight[row].sum(0) for row in categories])
    return vectors / vectors.norm(dim=1, keepdim=True)


def plain_states(model, vectors):
    """One history through torch's own transformer layer."""
    states = model.norm(vectors + model.ages.weight[: len(vectors)].flip(0))
    for ours in model.layers:
        layer = nn.TransformerEncoderLayer(8, 2, 32, dropout=0, activation="gelu")
        layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = ours.project.weight, ours.project.bias
        layer.self_attn.out_proj, layer.norm1, layer.norm2 = ours.merge, ours.first_norm, ours.second_norm
        layer.linear1, _, layer.linear2 = ours.feed_forward
        states = layer(states, torch.ones(len(states), len(states), dtype=torch.bool).triu(1))
    return states / states.norm(dim=1, keepdim=True) / model.options.temperature


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "as on a GPU"])
@pytest.mark.parametrize("keep_seen", [False, True])
def test_the_loss_and_its_gradients_equal_the_plain_cross_entropy(tmp_path, monkeypatch, keep_seen, dtype):
    monkeypatch.setattr(_loss, "LOGITS_AT_ONCE", 1)  # so that there are several parts
    monkeypatch.setattr(_cpu_loss, "_LOGITS_AT_ONCE", 1)
    setup, model = prepare(tmp_path, max_history=4, keep_seen=keep_seen)
    model.to(dtype)
    vectors, losses = item_vectors(setup, model), []
    for items in SEQUENCES:
        for end in range(len(items) - 2, 1, -4):  # the last two are held out
            window = items[max(0, end - 5) : end]
            logits = plain_states(model, vectors[window[:-1]]) @ vectors.T
            for place, target in enumerate(window[1:]):
                seen = torch.tensor([] if keep_seen else window[: place + 1], dtype=torch.int64)
                losses.append(-logits[place].index_fill(0, seen, -torch.inf).log_softmax(0)[target])
    ours, plain = model(whole_batch(setup, setup.train))["loss"], sum(losses)
    assert ours.count == len(losses) == sum(max(0, len(items) - 3) for items in SEQUENCES)
    torch.testing.assert_close(ours.sum, plain)
    gradients = (torch.autograd.grad(total / len(losses), list(model.parameters())) for total in (ours.sum, plain))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("queries", "negatives", "dim", "length"), [(1, 1, 1, 1), (205, 500, 48, 9), (99, 97, 33, 999)]
)
def test_the_kernels_sums_equal_the_plain_ones_on_any_number_of_threads(queries, negatives, dim, length):
    torch.manual_seed(0)
    vectors = nn.functional.normalize(torch.randn(queries + negatives, dim))
    biases = torch.rand(negatives).index_fill(0, torch.tensor(0), _cpu_loss.MASKED_LOGIT)
    inputs = vectors[:queries] * length, vectors[queries:], biases, torch.randn(queries)
    items = torch.randint(negatives + 9, (2 * queries + 3,))  # some are no negatives
    masked = _cpu_loss.Masked(items[:queries], items[queries:], torch.arange(queries), 1 + torch.arange(queries) % 3, 3)
    ours = same_on_any_threads(lambda: _cpu_loss.softmax_sums_on_cpu(*inputs, masked))
    plain = _loss.softmax_sums(*(each.double() for each in inputs), masked)
    torch.testing.assert_close(ours, plain, check_dtype=False, rtol=1e-4, atol=1e-5 * length * (1 + length / 100))


def test_no_position_sees_a_later_item(tmp_path):
    _, model = prepare(tmp_path, max_history=9)
    history = jl.Ragged.from_lengths(torch.randn(15, 8), [9, 6])
    for changed in range(9):
        other = history.values.index_fill(0, torch.tensor(changed), 1.0)
        differs = (model.states(history) != model.states(history.with_values(other))).any(1)
        assert differs.nonzero()[:, 0].tolist() == list(range(changed, 9))


@pytest.mark.parametrize("negatives", [0, 5])
def test_training_does_not_depend_on_the_held_out_items(tmp_path, negatives):
    everything = [[*range(ITEMS), 0, 1]]
    changed = [[*items[:-2], 3, 4] if len(items) > 2 else items for items in SEQUENCES]
    losses = []
    for sequences in (SEQUENCES, changed):
        setup, model = prepare(tmp_path, sequences + everything, negatives=negatives)
        losses.append(model(whole_batch(setup, setup.train))["loss"])
    assert losses[0] == losses[1]


def test_the_correction_is_the_chance_of_being_drawn(tmp_path):
    setup, _ = prepare(tmp_path, [*SEQUENCES, [7] * 200], negatives=6)
    drawn, biases = Counter(), {}
    for seed in range(600):
        batch = whole_batch(setup, setup.train, seed=seed)
        negatives = batch["items"][1 : len(batch["biases"])].tolist()
        drawn.update(negatives)
        biases |= dict(zip(negatives, batch["biases"][1:].tolist(), strict=True))
    assert len(drawn) == ITEMS and drawn[8] > 3 * drawn[9]
    assert {row: drawn[row] / 600 for row in drawn} == pytest.approx(
        {r: np.exp(-b) for r, b in biases.items()}, abs=0.06
    )
    assert batch["target_biases"].tolist() == [biases[row] for row in batch["items"][batch["target"]].tolist()]


def test_so_many_negatives_that_all_are_drawn_give_the_full_loss(tmp_path):
    losses = []
    for negatives in (0, 5000):
        setup, model = prepare(tmp_path, negatives=negatives)
        losses.append(model(whole_batch(setup, setup.train))["loss"].sum)
    torch.testing.assert_close(*losses)


def test_a_sampled_step_touches_its_own_items_and_the_negatives_alone(tmp_path):
    setup, model = prepare(tmp_path, negatives=3)
    context = jl.Context(np.random.default_rng(0), step=0, epoch=0, training=True)
    batch = setup.transform(jl.take(setup.train, [0]), context)
    model(batch)["loss"].sum.backward()
    touched = model.items.weight.grad.any(1).nonzero()[:, 0].tolist()
    assert touched == sorted(batch["items"][1:].tolist()) and len(touched) <= 3 + len(batch["target"]) + 1


def test_ranks_and_top_items_equal_a_sort_of_all_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(_model, "LOGITS_AT_ONCE", 1)  # so that there are several blocks
    setup, model = prepare(tmp_path, max_history=5)
    batch, vectors = whole_batch(setup, setup.test), item_vectors(setup, model)
    ranked = model.eval()(batch)
    targets = batch.pop("target").tolist()
    top = model(batch | {"top": 20})
    for row, (seen, target) in enumerate(zip(batch["seen"].tolist(), targets, strict=True)):
        assert [*seen, target] in SEQUENCES
        scores = (plain_states(model, vectors[seen[-5:]])[-1] @ vectors.T).index_fill(0, torch.tensor(seen), -torch.inf)
        order = scores.argsort(descending=True)[: ITEMS - len(seen)].tolist()
        assert ranked["rank"][row] == order.index(target) + 1
        torch.testing.assert_close(ranked["losses"][row], -scores.log_softmax(0)[target], rtol=1e-4, atol=1e-4)
        assert top["item"][row].tolist() == [*order, -1, -1, -1][:20]
        torch.testing.assert_close(top["score"][row, :10], scores[order[:10]], rtol=1e-4, atol=1e-4)


class RoundedProducts(TorchFunctionMode):
    """As TF32 does, a matrix product keeps 10 bits of each operand's mantissa."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in ("matmul", "__matmul__"):
            arguments = [((each.view(torch.int32) + 4096) & -8192).view(torch.float32) for each in arguments]
        return function(*arguments, **options or {})


@torch.no_grad()
def test_ranks_agree_with_the_top_items_when_products_are_rounded(tmp_path, monkeypatch):
    monkeypatch.setattr(_model, "LOGITS_AT_ONCE", 1)
    setup, model = prepare(tmp_path)
    batch = whole_batch(setup, setup.test)
    with RoundedProducts():
        ranks, targets = model.eval()(batch)["rank"], batch.pop("target")
        best = model(batch | {"top": ITEMS})["item"]
    assert ranks.tolist() == ((best == targets[:, None]).nonzero()[:, 1] + 1).tolist()


@pytest.mark.parametrize("value", [0.0, 0.37, torch.nan])
def test_ties_count_against_the_model(tmp_path, value):
    setup, model = prepare(tmp_path, items=None)
    nn.init.constant_(model.items.weight, value)
    batch = whole_batch(setup, setup.test)
    assert (model.eval()(batch)["rank"] >= ITEMS - batch["seen"].lengths).all()


def test_the_defaults_follow_the_data(tmp_path):
    short = prepare(tmp_path, SEQUENCES[3::14] * 1000)[0]
    small = prepare(tmp_path, dim=None)[0]
    large = prepare(tmp_path, np.arange(60_000).reshape(-1, 300).tolist(), dim=None)[0]
    chosen = [(o.max_history, o.dim, o.temperature, o.negatives) for o in (small.options, large.options)]
    assert chosen == [(12, 128, 0.11, 0), (200, 64, 0.09, 4096)]
    assert large.defaults.batch_size < small.defaults.batch_size and large.defaults.epochs < small.defaults.epochs
    assert (short.defaults.lr, large.defaults.lr) == (0.004, 0.001)
