"""Ragged batches that are padded and replayed as graphs, against ordinary steps on the batches as they are."""

from functools import partial

import numpy as np
import pytest
import torch
from own_model_checks import REPLAYED, WITHOUT, log_of
from torch import nn
from torch.nn.functional import cross_entropy
from toys import BCE, assert_close

import jagline as jl

IDS = 300  # so many that a step leaves most rows alone
ADAM = partial(torch.optim.Adam, lr=0.02, eps=1e-3)  # a smaller `eps` turns a rounding error into a whole step


def ragged_store(path, rows=48):
    """Two unrelated list columns, the next id of each entry, and a list of lists."""
    generator = np.random.default_rng(0)

    def ids(most):
        return generator.integers(IDS, size=generator.integers(most + 1)).tolist()

    def row(history):
        following = [id % 7 if id % 5 else -100 for id in history]
        return {
            "ids": history,
            "next": following,
            "tags": ids(3),
            "nested": [ids(2), ids(3)],
            "label": float(sum(history) % 2),
        }

    return jl.write(path, (row(ids(9)) for _ in range(rows)))


class Pooling(nn.Module):
    """Gives `combine(model, vectors, batch)`, a vector for each row, to a linear layer."""

    def __init__(self, combine):
        super().__init__()
        torch.manual_seed(0)
        self.combine, self.table, self.head = combine, jl.Embedding(IDS, 4, std=0.5), nn.Linear(4, 1)
        self.table.row_decay = torch.full((IDS,), 0.1)
        self.attention, self.norm = jl.nn.CandidateAttention(4, [4]), nn.BatchNorm1d(4)
        self.register_buffer("gate", torch.zeros(1))

    def forward(self, batch):
        return self.head(self.combine(self, self.table(batch["ids"]), batch))[:, 0]


def every_operation(model, vectors, batch):
    tags, nested = model.table.sum(batch["tags"]), model.table(batch["nested"])
    masked = (vectors.padded().tanh() * vectors.mask[..., None]).sum(1)
    pooled = jl.nn.pool(vectors, "max") + jl.nn.pool(nested.with_values(jl.nn.pool(nested.values, "mean")))
    return model.norm(pooled + masked) + model.attention(vectors, tags)


class NextId(nn.Module):
    """Logits for each entry."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.ages, self.head = jl.Embedding(IDS, 4, std=0.5), nn.Embedding(9, 4), nn.Linear(4, 7)

    def forward(self, batch):
        vectors = self.table(batch["ids"])
        vectors = vectors.with_values(vectors.values + self.ages(vectors.positions))
        logits = self.head(jl.nn.causal_attention(vectors, vectors, vectors).values)
        jl.log("size", logits.abs())
        return vectors.with_values(logits)


def unreduced(output, batch):
    return cross_entropy(output.values, batch["next"].values, reduction="none")


PADDED = {
    "every operation": lambda: (Pooling(every_operation), BCE, {"slices": 2}),
    "torch's loss for each entry": lambda: (NextId(), nn.CrossEntropyLoss(), {"target": "next"}),
    "own loss for each entry": lambda: (NextId(), unreduced, {"target": "next"}),
}


def pooled(change):
    def combine(model, vectors, batch):
        return jl.nn.pool(vectors.with_values(change(model, vectors.values)))

    return Pooling(combine), BCE, {}


def drawn_ids(model, values):
    ids = torch.randint(IDS, (2 * len(values),), device=values.device)
    return values + model.table(ids).view(-1, 2, 4).sum(1)


def tiny_penalty(output, batch):
    return {"next": unreduced(output, batch), "size": 1e-7 * output.values.square().mean()}


# Jobs whose result padding would change, and what jagline should say of each.
UNPADDED = {
    "mean of the values": (lambda: pooled(lambda model, x: x - x.mean(0)), "would change the loss"),
    "BatchNorm over entries": (lambda: pooled(lambda model, x: model.norm(x)), "would change the loss"),
    "term that is off at first": (lambda: pooled(lambda model, x: x + model.gate * x.sum(0)), "would change the loss"),
    "drawn ids": (lambda: pooled(drawn_ids), "would change the rows of table that are updated"),
    "mean over the width": (
        lambda: (Pooling(lambda model, vectors, batch: vectors.padded().mean(1)), BCE, {}),
        "would change the loss",
    ),
    "own count": (
        lambda: (NextId(), lambda output, batch: jl.Loss(unreduced(output, batch).sum(), len(output.values)), {}),
        "would change the count of the loss",
    ),
    "tiny penalty": (lambda: (NextId(), tiny_penalty, {}), "would change the gradients"),
}


class PaddingChecks:
    """The fixture `device` names the device."""

    @pytest.fixture
    def fit(self, tmp_path, device):
        train = ragged_store(tmp_path / "train")

        def fit(make, out, **more):
            model, loss, options = make()
            options = {"optimizer": ADAM, "batch_size": 16, "steps": 5, "device": device} | options | more
            return jl.fit(model, loss, train, out=tmp_path / out, **options)

        return fit

    @pytest.mark.parametrize("name", PADDED)
    def test_padded_replays_give_the_results_of_ordinary_steps(self, fit, name):
        padded, ordinary = fit(PADDED[name], "padded", compile=True), fit(PADDED[name], "ordinary")
        assert (REPLAYED in log_of(padded), WITHOUT in log_of(padded)) == (True, False), log_of(padded)
        assert_close(padded.path, ordinary.path, 2e-5)
        for key in {"loss", "gradient_norm", "size"} & ordinary.history[-1].keys():
            assert padded.history[-1][key] == pytest.approx(ordinary.history[-1][key], 1e-4)

    @pytest.mark.parametrize("name", UNPADDED)
    def test_a_model_that_padding_would_change_is_not_padded(self, fit, name):
        make, reason = UNPADDED[name]
        with torch.compiler.set_stance("force_eager"):
            compiled, ordinary = fit(make, "compiled", compile=True, steps=2), fit(make, "ordinary", steps=2)
        assert (log_of(compiled).count(WITHOUT), reason in log_of(compiled)) == (1, True), log_of(compiled)
        assert_close(compiled.path, ordinary.path, 1e-6)
