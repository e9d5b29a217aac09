"""The graph, its layers, the link samples and the scores, each against plain code."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from sklearn.metrics import precision_recall_fscore_support
from tiny_encoders import tiny_encoder

import jagline as jl
from jagline.recipes._text import PretrainedEncoder
from jagline.recipes.narrative._design import Design, StoryReading
from jagline.recipes.narrative._graph import RELATIONS, Node, discourse_relation, edges_between
from jagline.recipes.narrative._model import AsGraph, EdgeScore, NodeReader, RelationalConv, sample_links, with_inverses
from jagline.recipes.narrative._task import Decisions, best_threshold, choose_thresholds, score


def reading(task, labels=()):
    return StoryReading(task=task, labels=labels, tokenizer="", context=0, max_tokens=32)


def random_edges(rng, nodes, density):
    possible = np.array([edge for edge in product(range(nodes), range(8), range(nodes)) if edge[0] != edge[2]])
    return possible.reshape(-1, 3).astype(np.int64)[rng.random(len(possible)) < density]


def as_set(edges):
    return set(map(tuple, edges.tolist()))


def test_the_edges_of_a_story():
    lines = [(1, "A.", "Mia"), (2, "But then B.", "Mia"), (2, "But then B.", "Tom"), (4, "After D.", "MIA")]
    lines += [(5, "E.", ""), (6, "F.", "")]
    edges = edges_between([Node(line=line, sentence=text, character=name) for line, text, name in lines])
    assert {(source, RELATIONS[kind], end) for source, kind, end in edges} == {
        *[(0, "next", 1), (0, "next", 2), (3, "next", 4), (4, "next", 5)],
        *[(0, "before", 1), (0, "before", 2)],
        *[(0, "cnext", 1), (0, "cnext", 3), (1, "cnext", 3)],
    }
    long = edges_between([Node(line=line, sentence="A.", character="Mia") for line in range(1000)])
    assert len(long) < 5000


@pytest.mark.parametrize(
    ("sentence", "relation"),
    [
        ("Then he left.", "before"),
        ("AFTER lunch he left.", "after"),
        ("Meanwhile she slept.", "simultaneous"),
        ("But he ran because it rained.", "reason"),
        ("It rained, so he ran.", "result"),
        ("However, he left.", "contrast"),
        ("The butter was so soft that afternoon.", None),
    ],
)
def test_the_longest_connective_decides(sentence, relation):
    assert discourse_relation(sentence) == (relation and RELATIONS.index(relation))


@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_the_layer_equals_a_dense_reference(density):
    torch.manual_seed(0)
    edges = torch.from_numpy(random_edges(np.random.default_rng(0), 7, density))
    layer, nodes = RelationalConv(5, 8).double(), torch.randn(7, 5, dtype=torch.float64, requires_grad=True)
    adjacency = torch.zeros(8, 7, 7, dtype=torch.float64)  # [relation, destination, source]
    adjacency[edges[:, 1], edges[:, 2], edges[:, 0]] = 1
    degrees = adjacency.sum((0, 2)).clamp(min=1)
    expected = nodes @ layer.own.weight.T + layer.own.bias
    for relation in range(8):
        expected = expected + (adjacency[relation] / degrees[:, None]) @ nodes @ layer.relations[relation]
    found = layer(nodes, edges, 1 / degrees[edges[:, 2]])
    torch.testing.assert_close(found, expected)
    inputs = [nodes, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in (found, expected)))


def test_inverses_share_out_what_their_end_sends_and_padding_counts_for_nothing():
    edges = torch.tensor([[0, 0, 1], [0, 1, 2], [1, 0, 2], [0, 0, 0]])
    found, norms = with_inverses(edges, torch.tensor([1, 0.5, 0.5, 0]), 3)
    assert found.tolist() == [*edges.tolist(), [1, 8, 0], [2, 9, 0], [2, 8, 1], [0, 8, 0]]
    assert norms.tolist() == [1, 0.5, 0.5, 0, 0.5, 0.5, 1, 0]


@pytest.mark.parametrize("diagonal", [False, True])
def test_the_edge_score_is_a_bilinear_form(diagonal):
    torch.manual_seed(0)
    scorer, nodes = EdgeScore(4, 8, diagonal=diagonal), torch.randn(5, 4)
    torch.nn.init.normal_(scorer.bias)
    edges = random_edges(np.random.default_rng(0), 5, 0.2)
    matrices = scorer.weight.diag_embed() if diagonal else scorer.weight
    expected = [nodes[source] @ matrices[kind] @ nodes[end] + scorer.bias[kind] for source, kind, end in edges]
    torch.testing.assert_close(scorer(nodes, torch.from_numpy(edges)), torch.stack(expected))


def test_no_negative_is_an_edge_or_a_loop_and_no_hidden_edge_is_shown():
    rng = np.random.default_rng(0)
    for nodes in [*rng.integers(1, 9, 400), 140]:
        edges = random_edges(rng, nodes, rng.choice([0, 0.02, 0.2, 0.9, 0.99, 1]) if nodes < 100 else 0.003)
        hide = rng.choice([0.2, 0.5, 1])
        shown, hidden, negatives = sample_links(edges, nodes, rng, hide=hide, negatives=5)
        assert not as_set(negatives) & as_set(edges)
        assert all(source != end and max(source, end) < nodes for source, _, end in negatives)
        assert not as_set(hidden) & as_set(shown)
        assert sorted([*shown.tolist(), *hidden.tolist()]) == edges.tolist()
        assert len(hidden) <= min(hide * len(edges) + 1e-9, len(negatives)) and len(negatives) <= 5 * len(hidden)
        if len(negatives):
            assert ((negatives[:, None] != hidden).sum(2).min(1) == 1).all()  # each is one change from a hidden edge


def test_a_graph_with_no_possible_negative_hides_nothing():
    edges = random_edges(np.random.default_rng(0), 3, 1)
    shown, hidden, negatives = sample_links(edges, 3, np.random.default_rng(0), hide=0.5, negatives=5)
    assert (len(shown), len(hidden), len(negatives)) == (48, 0, 0)


def test_relations_are_hidden_by_their_shares_and_each_part_is_changed_as_often():
    rng = np.random.default_rng(0)
    edges = np.array([(0, 0, 1), *((node, 1, node + 1) for node in range(8)), (4, 7, 6)])
    kinds, parts = Counter(), Counter()
    for _ in range(2000):
        _, (hidden,), negatives = sample_links(edges, 20, rng, hide=0.1, negatives=5)
        assert len(as_set(negatives)) == 5
        kinds[hidden[1]] += 1 / 2000
        parts[(negatives[0] != hidden).argmax()] += 1 / 2000
    assert kinds == pytest.approx({0: 0.5 / 0.75, 1: 0.2 / 0.75, 7: 0.05 / 0.75}, abs=0.03)
    assert parts == pytest.approx(dict.fromkeys(range(3), 1 / 3), abs=0.03)


def test_the_transform_samples_afresh_in_training_and_the_same_in_validation(tmp_path):
    rng = np.random.default_rng(0)
    sizes = [4, 1, 6, 5]
    graphs = [random_edges(rng, nodes, 0.15) for nodes in sizes]
    rows = [{"key": key, "splits": [1] * sizes[key], "edges": edges} for key, edges in enumerate(graphs)]
    store = jl.write(tmp_path / "graphs", rows, ragged=["edges"])
    firsts = np.cumsum([0, *sizes])
    whole = as_set(np.concatenate([edges + firsts[row] * np.array([1, 0, 1]) for row, edges in enumerate(graphs)]))
    design = Design(
        reading=reading("link"),
        encoder="",
        freeze=True,
        layers=2,
        direction="both",
        dim=4,
        dropout=0,
        edge_score="",
        hide=0.2,
        negatives=5,
    )
    seen = {True: [], False: []}

    def transform(batch, ctx):
        graph = AsGraph(design)(batch, ctx)
        hidden, negatives = (as_set(graph["candidates"][graph["labels"] == label]) for label in (1, 0))
        shown = as_set(graph["edges"])
        assert hidden and not hidden & shown and hidden | shown == whole and not negatives & whole
        assert all(np.searchsorted(firsts, a, "right") == np.searchsorted(firsts, b, "right") for a, _, b in negatives)
        degrees = Counter(end for _, _, end in shown)
        assert graph["norms"].tolist() == pytest.approx([1 / degrees[end] for end in graph["edges"][:, 2].tolist()])
        seen[ctx.training].append(graph["candidates"].tolist())
        return graph["norms"][:, None]

    how = {"batch_size": 4, "epochs": 3, "shuffle": False, "optimizer": lambda weights: torch.optim.SGD(weights)}
    jl.fit(
        torch.nn.Linear(1, 1), lambda out, _: out, store, valid=store, transform=transform, out=tmp_path / "r", **how
    )
    assert seen[True][0] != seen[True][1] != seen[True][2]
    assert seen[False][0] == seen[False][1] == seen[False][2]


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlnet"])
def test_a_node_s_vector_does_not_depend_on_its_batch(tmp_path, kind):
    reader = NodeReader(PretrainedEncoder(tiny_encoder(tmp_path, kind)), pretrained=True).eval()
    lengths = torch.tensor([60, 3, 9, 4, 100, 9])
    tokens = jl.Ragged.from_lengths(torch.arange(lengths.sum()) % 40 + 9, lengths)
    splits = lengths - torch.tensor([5, 0, 2, 1, 50, 3])
    alone = [reader({"tokens": tokens[[row]], "splits": splits[[row]]}) for row in range(6)]
    padded = reader.read(tokens.padded(reader.encoder.config.pad_token_id), tokens.mask, splits)
    for found in (reader({"tokens": tokens, "splits": splits}), padded):
        torch.testing.assert_close(found, torch.cat(alone), atol=1e-5, rtol=1e-4)


def test_scores_equal_scikit_learn_s():
    rng = np.random.default_rng(0)
    truth = rng.random((300, 8)) < 0.3
    logits, thresholds = rng.normal(truth, 1), rng.normal(0, 0.5, 8)
    decisions = Decisions(logits.ravel(), truth.ravel(), np.tile(np.arange(8), 300))
    found = score(decisions, thresholds, reading("custom", list("abcdefgh")))
    expected = precision_recall_fscore_support(truth, logits >= thresholds, average="micro")
    assert [found[name] for name in ("precision", "recall", "f1", "rows")] == pytest.approx([*expected[:3], 300])
    links = score(decisions, thresholds, reading("link"))
    precision, recall, f1, _ = precision_recall_fscore_support(truth, logits >= thresholds)
    assert [links["relations"][name]["f1"] for name in RELATIONS] == pytest.approx(f1)
    assert links["f1"] == pytest.approx(2 / (1 / precision.mean() + 1 / recall.mean()))
    first = links["relations"]["next"]
    assert first["accuracy"] == pytest.approx(np.mean((logits >= thresholds)[:, 0] == truth[:, 0]))
    assert first["majority_accuracy"] == pytest.approx(1 - truth[:, 0].mean())
    always = precision_recall_fscore_support(truth[:, 0], np.ones(300, bool), average="binary")
    assert first["always_edge_f1"] == pytest.approx(always[2])


def test_thresholds_give_the_best_f1():
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 1.5, 20_000)
    truth = rng.random(20_000) < 1 / (1 + np.exp(-logits))

    def f1(threshold):
        return 2 * (truth & (logits >= threshold)).sum() / (truth.sum() + (logits >= threshold).sum())

    assert f1(best_threshold(logits, truth)) > max(map(f1, np.arange(-3, 3, 0.01))) - 0.003
    assert -3.12 < best_threshold(np.repeat([-3.12, -2.98], 50), np.repeat([False, True], 50)) < -2.98
    columns = [-5, -3, 3, 5, -7.0], [False, True, False, True, True], [0, 0, 1, 1, 2]
    decisions = Decisions(*(np.repeat(column, [5, 5, 5, 5, 1]) for column in columns))
    each, shared = (choose_thresholds(decisions, reading("custom", "abc"), each=each) for each in (True, False))
    assert -5 < each[0] < -3 and 3 < each[1] < 5 and each[2] == shared[0] == shared[1]
