"""A run starts from another only with that run's features, or with ones that grew from them."""

import json

import pandas as pd
import pytest
import torch
from torch import nn

import jagline as jl
from jagline.features import Features, FieldVectors


def day(first):
    return [{"click": user % 2, "buy": user % 3 == 0, "user": f"u{user}"} for user in range(first, first + 8)] * 2


def fitted(rows, label="click", ignore="buy"):
    return Features.fit(rows, label=label, ignore=ignore)


class OwnTable(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.table = jl.Embedding(layout.table_rows, 1)

    def forward(self, batch):
        return self.table.sum(batch["index"])


def train(features, rows, out, init=None, model=OwnTable):
    model = model(features.layout)
    optimizer = torch.optim.Adagrad(model.parameters())
    return jl.fit(model, features.loss, rows, optimizer=optimizer, batch_size=8, steps=1, out=out, init=init)


@pytest.mark.filterwarnings("ignore:.*nearly gives")
@pytest.mark.parametrize("way", ["rows in memory", "a file", "FieldVectors over a Dataset"])
def test_refitted_features_are_refused_and_grown_ones_are_not(way, tmp_path):
    def start(features, out, init=None):
        if way == "rows in memory":
            return train(features, features.encode(day(0)), tmp_path / out, init)
        pd.DataFrame(day(0)).to_csv(tmp_path / "rows.csv", index=False)
        store = features.encode(tmp_path / "rows.csv")
        if way == "a file":
            return train(features, store, tmp_path / out, init)
        dicts = [store[row] | {"index": list(store[row]["index"])} for row in range(len(store))]
        return train(features, dicts, tmp_path / out, init, lambda of: nn.Sequential(FieldVectors(of, 1), nn.Flatten()))

    first = start(monday := fitted(day(0)), "first")
    for init in (jl.Continue(first), first.path):
        with pytest.raises(jl.JaglineError, match=r"Features.load\(folder\).grow"):
            start(fitted(day(3)), "refused", init)  # as many ids, so the shapes agree
    assert not (tmp_path / "refused" / "config.json").exists()

    start(fitted(day(0), label="buy", ignore="click"), "other label", first.path)
    monday.grow(day(3)).save(tmp_path / "tuesday")
    wednesday = Features.load(tmp_path / "tuesday").grow(day(6), forget_after=1)
    third = start(wednesday, "third", jl.Continue(first))
    with pytest.raises(jl.JaglineError, match="other ids"):
        start(monday.grow(day(20)), "sibling", jl.Continue(third))


@pytest.mark.filterwarnings("ignore:.*nearly gives")
def test_a_run_that_recorded_no_vocabulary_is_continued(tmp_path):
    features = fitted(day(0))
    config = train(features, features.encode(day(0)), tmp_path / "first").path / "config.json"
    content = json.loads(config.read_text())
    del content["vocabularies"]
    config.write_text(json.dumps(content))
    grown = features.grow(day(3))
    assert train(grown, grown.encode(day(3)), tmp_path / "next", jl.Continue(config.parent)).finished
