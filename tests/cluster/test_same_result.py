"""Real worker processes give the result of one."""

import copy
import math
import os

import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import BCE, Crash, Net, adam, assert_close, assert_same_bits, plain_loop, sgd

import jagline as jl


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return toys.store(tmp_path_factory.mktemp("data") / "train", 203)


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    return toys.store(tmp_path_factory.mktemp("data") / "valid", 1003, seed=1)


class Rounded(Net):
    def forward(self, batch):
        output = super().forward(batch)
        return output if self.training else output.round(decimals=1)  # so that scores tie


@pytest.mark.parametrize(("counts", "exact"), [((2, 3, 4), True), ((3,), False)])
def test_dropout_batchnorm_and_a_table_under_adam_with_clipping(tmp_path, train, valid, counts, exact):
    from sklearn.metrics import roc_auc_score  # here, since every worker imports this module

    options = {
        "optimizer": adam,
        "batch_size": 50,
        "epochs": 3,
        "clip": 0.5,
        "valid": valid,
        "metrics": ["auc", "gauc:user"],
    }
    options |= {"exact": True} if exact else {"slices": 4}
    expected = jl.fit(alone := Rounded(noisy=True), BCE, train, out=tmp_path / "alone", **options)
    labels = jl.take(valid, range(1003))["label"]
    for workers in counts:
        run = jl.fit(shared := Rounded(noisy=True), BCE, train, out=tmp_path / str(workers), workers=workers, **options)
        assert_close(shared, alone, 0 if exact else 1e-5)
        assert run.metrics == pytest.approx(expected.metrics, rel=0, abs=0 if exact else 1e-3)
        scores = jl.predict(shared, valid, batch_size=50)
        assert run.metrics["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
        assert {path.name for path in (run.path / "logs").iterdir()} == {f"worker-{n}.log" for n in range(workers)}


@pytest.mark.parametrize(("rows", "workers"), [(511, 2), (512, 2), (513, 3)])
def test_predictions_are_shared_out_and_come_back_in_order(tmp_path, rows, workers):
    class Who(nn.Module):
        def forward(self, batch):
            return {"number": batch["number"], "ids": batch["ids"], "process": [os.getpid()] * len(batch["number"])}

    store = toys.store(tmp_path / "rows", rows)
    outputs = jl.predict(Who(), store, batch_size=128, workers=workers)
    assert outputs["number"].tolist() == list(range(rows))
    assert outputs["ids"].tolist() == [row["ids"] for row in toys.rows(rows)]
    assert len(set(outputs["process"]) - {os.getpid()}) == workers


def test_three_rows_train_and_evaluate_on_four_workers(tmp_path):
    data = list(toys.rows(3, seed=1))
    options = {"optimizer": adam, "batch_size": 8, "epochs": 2, "valid": data, "metrics": "logloss", "slices": 4}
    runs = [jl.fit(Net(noisy=True), BCE, data, out=tmp_path / str(count), workers=count, **options) for count in (1, 4)]
    assert_close(runs[0].path, runs[1].path, 1e-6)
    assert runs[0].metrics == pytest.approx(runs[1].metrics)


class Awkward(nn.Module):
    """Tied, frozen and unused weights, a branch and a table that few slices reach, and a layer whose gradient comes
    twice."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.rare_table = jl.Embedding(toys.IDS, 4), jl.Embedding(toys.IDS, 4)
        self.first, self.tied, self.rare, self.unused, self.frozen = (nn.Linear(4, 4) for _ in range(5))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.twice = nn.Linear(4, 4)
        self.double()

    def forward(self, batch):
        ids = batch["ids"].values
        vectors = self.frozen(self.tied(self.first(self.table(ids)).tanh()))
        for _ in range(2):
            vectors = checkpoint(self.twice, vectors, use_reentrant=True)
        if (rare := ids == 0).any():
            vectors = vectors.index_put((rare,), self.rare(self.rare_table(ids[rare])), accumulate=True)
        return batch["ids"].with_values(vectors.sum(1))


def two_terms(output, batch):
    return {"entries": (output.values - 1).square(), "whole": (jl.nn.pool(output, "mean") - batch["label"]).square()}


@pytest.mark.parametrize(
    ("workers", "slices", "size", "named"),
    [(2, 2, {"batch_size": 7}, False), (3, 5, {"token_budget": 1030}, True)],
)
def test_one_target_against_a_thousand_gives_the_whole_batch_gradient(tmp_path, workers, slices, size, named):
    generator = np.random.default_rng(0)
    lengths = [1000 if row % 9 == 0 else row % 2 for row in range(31)]
    rows = [{"ids": generator.integers(toys.IDS, size=length).tolist(), "label": 1.0} for length in lengths]
    data, model = jl.write(tmp_path / "rows", rows), Awkward()
    reference = copy.deepcopy(model)

    def loss(output, batch):
        return two_terms(output, batch) if named else two_terms(output, batch)["entries"]

    def plain_loss(output, batch):
        return sum(term.mean() for term in list(two_terms(output, batch).values())[: 1 + named])

    def decaying(parameters):  # an unused parameter that got a gradient of zero would shrink
        return torch.optim.SGD(parameters, lr=0.05, weight_decay=0.1)

    run = jl.fit(
        model,
        loss,
        data,
        out=tmp_path / "run",
        optimizer=decaying,
        epochs=2,
        workers=workers,
        slices=slices,
        clip=2.0,
        **size,
    )
    plain_loop(reference, plain_loss, data, decaying(reference.parameters()), steps=run.step, clip=2.0, **size)
    assert_close(model, reference, 1e-10)
    assert model.tied.weight is model.first.weight


def test_a_gradient_that_grows_after_its_bucket_was_sent_is_sent_again(tmp_path, train):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = nn.Linear(3, 3)

        def forward(self, batch):
            hidden = checkpoint(self.layer, batch["x"].requires_grad_(), use_reentrant=True)
            return checkpoint(self.layer, hidden, use_reentrant=True).sum(1)

    model, reference, options = Twice(), Twice(), {"batch_size": 20, "steps": 4}
    jl.fit(model, BCE, train, out=tmp_path, optimizer=sgd, workers=2, **options)
    assert_close(model, plain_loop(reference, toys.mean_bce, train, sgd(reference.parameters()), **options), 1e-6)


def test_rejected_empty_and_non_finite_slices_get_one_shared_decision(tmp_path, train):
    def transform(batch, ctx):
        second = batch["number"][0] % 20 > 0  # the second worker's slice
        if ctx.step == 1 or (ctx.step == 2 and second):
            return None
        return batch | {
            "labelled": not (ctx.step == 3 and second),
            "poison": math.nan if ctx.step == 4 and second else 1,
        }

    def loss(output, batch):
        losses = (output * batch["poison"] - batch["label"]).square()
        return losses if batch["labelled"] else losses[:0]

    model, reference = Net(), Net()
    run = jl.fit(
        model,
        loss,
        train,
        out=tmp_path,
        optimizer=sgd,
        batch_size=20,
        steps=6,
        shuffle=False,
        transform=transform,
        workers=2,
    )
    optimizer = sgd(reference.parameters())
    for rows in (range(20), range(40, 50), range(60, 70), range(100, 120)):
        batch = jl.take(train, rows)
        optimizer.zero_grad()
        (reference(batch) - batch["label"]).square().mean().backward()
        optimizer.step()
    assert_close(model, reference, 1e-6)
    assert run.history[-1]["skipped"] == 2


def test_four_workers_then_three_then_one_keep_the_batches_and_the_schedule(tmp_path, train):
    options = {"optimizer": adam, "batch_size": 30, "steps": 15, "exact": True, "checkpoint_every": 4}
    options |= {"schedule": jl.Schedule("cosine", warmup=3), "logging": jl.Logging(every=1)}
    for workers, last in ((4, 6), (3, 11)):
        with pytest.raises(jl.WorkerError, match=Crash.__name__):
            jl.fit(
                Net(noisy=True),
                BCE,
                train,
                out=tmp_path / "run",
                workers=workers,
                callbacks=[toys.crash_after(last)],
                **options,
            )
    with pytest.raises(jl.JaglineError, match="4 slices, so it cannot resume on 5 workers"):
        jl.fit(Net(noisy=True), BCE, train, out=tmp_path / "run", workers=5, **options)
    resumed, unbroken = (
        jl.fit(Net(noisy=True), BCE, train, out=tmp_path / name, **options) for name in ("run", "unbroken")
    )
    assert_same_bits(resumed.path, unbroken.path)
    assert [(line["step"], line["lr"], line["loss"]) for line in resumed.history] == [
        (line["step"], line["lr"], line["loss"]) for line in unbroken.history
    ]


def test_more_workers_than_slices_raise_the_slices_with_a_warning(tmp_path, train, capsys):
    model, reference = Net(), Net()
    jl.fit(Net(), BCE, train, out=tmp_path, optimizer=sgd, batch_size=30, steps=3)
    jl.fit(
        model, BCE, train, out=tmp_path, optimizer=sgd(model.parameters()), batch_size=30, steps=6, workers=2, slices=1
    )
    assert jl.fit(Net(), BCE, train, out=tmp_path, optimizer=sgd, batch_size=30, steps=6, workers=2, slices=1).finished
    assert "slices rises from 1 to 2" in capsys.readouterr().err
    assert_close(
        model, plain_loop(reference, toys.mean_bce, train, sgd(reference.parameters()), batch_size=30, steps=6), 1e-6
    )
