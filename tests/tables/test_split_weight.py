"""A split table's weight has no values, so computing with it is an error that says what to do."""

import copy
import pickle

import pytest
import torch
from torch import nn

import jagline as jl

ROWS = [{"ids": [row % 20, 3], "label": row % 20} for row in range(40)]


class Tied(nn.Module):
    def __init__(self, scores, *, split=True):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.scores = jl.Embedding(20, 4, split=split), nn.Linear(4, 20, bias=False), scores
        if scores is by_tied_layer:
            self.head.weight = self.table.weight

    def forward(self, batch):
        return self.scores(self, self.table.sum(batch["ids"]))


def fit(model, out, **options):
    loss = nn.CrossEntropyLoss()
    return jl.fit(model, loss, ROWS, out=out, optimizer=torch.optim.Adagrad, batch_size=10, steps=3, **options)


def by_transpose(model, hidden):
    return hidden @ model.table.weight.T


def by_tied_layer(model, hidden):
    return model.head(hidden)


def by_lookup(model, hidden):
    return hidden @ model.table(torch.arange(model.table.rows)).T


@pytest.mark.parametrize(
    "scores",
    [
        by_transpose,
        by_tied_layer,
        lambda model, hidden: hidden @ model.table.weight[:20].detach().T,
        lambda model, hidden: by_lookup(model, hidden) + model.table.weight.square().sum(),
    ],
    ids=["transpose", "tied layer", "slice", "penalty"],
)
def test_computing_with_the_weight_names_the_cause(scores, tmp_path):
    model = Tied(scores)
    with pytest.raises(jl.JaglineError, match=r"split jl.Embedding is used directly.*torch.arange\(table.rows\)"):
        fit(model, tmp_path)
    assert type(model.table.weight) is nn.Parameter


def test_both_remedies_train_to_the_same_weights(tmp_path):
    split, whole, copies = Tied(by_lookup), Tied(by_transpose, split=False), []

    def keep_copies(event):
        copies.extend([copy.deepcopy(split.table), pickle.loads(pickle.dumps(split.table))])

    fit(split, tmp_path / "split", callbacks=[keep_copies]).load_weights(split)
    fit(whole, tmp_path / "whole")
    torch.testing.assert_close(split.table.weight, whole.table.weight)
    assert {type(table.weight) for table in copies} == {nn.Parameter}
