"""The kernel of `predict --top` against the model's own scores of every pair."""

import numpy as np
import pytest
import torch

from jagline.interactions._lists import Lists
from jagline.recipes.din import _shortlists
from jagline.recipes.din._model import InterestModel
from jagline.recipes.din._options import Options

ITEMS, LENGTHS = 150, np.array([1, 70, 5, 32])


@pytest.mark.parametrize(
    "options", [{}, {"dim": 5, "hidden": "7,3", "attention_hidden": "11,13", "no_product": True, "no_recency": True}]
)
def test_the_best_items_are_those_of_scoring_every_pair(options, monkeypatch):
    monkeypatch.setattr(_shortlists, "_SCORES_IN_A_TASK", 1)  # so that the best are merged from several tasks
    torch.manual_seed(0)
    options, rng = Options(**options), np.random.default_rng(0)
    model = InterestModel(options, ITEMS, 0).eval().requires_grad_(False)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.8 if parameter.ndim == 1 else 0.3)
    items = model.embed(torch.arange(ITEMS) % 100, None)  # the last 50 tie with the first 50
    vectors, biases, weights = items.vectors.numpy(), items.biases.numpy(), model.dense_weights().numpy()
    histories = Lists(rng.integers(ITEMS, size=LENGTHS.sum()), LENGTHS)
    hidden = Lists(np.append(rng.integers(ITEMS, size=30), np.arange(2, ITEMS)), np.array([0, 30, 0, ITEMS - 2]))
    candidates = np.arange(1, ITEMS)

    found = _shortlists.CatalogModel(options, vectors, biases, weights).best(vectors, histories, candidates, hidden, 40)
    for row, places in enumerate(histories.to_ragged()):
        logits = model.score_shared(items.pick(places), items.pick(torch.arange(100)))[0].numpy()
        left = np.setdiff1d(candidates, hidden.take([row]).values)
        assert found.take([row]).values.tolist() == left[np.argsort(-logits[left % 100], kind="stable")[:40]].tolist()
