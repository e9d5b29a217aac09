"""Ragged batches that are padded and replayed as graphs, against ordinary steps on the batches as they are."""

import json
import re
from collections import defaultdict
from functools import partial
from unittest import mock

import numpy as np
import pytest
import scored_runs
import torch
from own_model_checks import REPLAYED, WITHOUT, log_of
from pyarrow import csv
from torch import nn
from torch.nn.functional import cross_entropy
from toys import BCE, assert_close, assert_same_bits, mean_bce

import jagline as jl
from jagline.training.step import _capacities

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
        self.other, self.table.row_decay = jl.Embedding(IDS, 4), torch.full((IDS,), 0.1)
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
    "own loss for each entry": lambda: (NextId(), unreduced, {"target": "next"}),  # as the remedy has it
}


def pooled(change):
    def combine(model, vectors, batch):
        return jl.nn.pool(vectors.with_values(change(model, vectors.values)))

    return Pooling(combine), BCE, {}


def drawn_ids(model, values):
    ids = torch.randint(IDS, (2 * len(values),), device=values.device)
    return values + model.table(ids).view(-1, 2, 4).sum(1)


def hidden_ids(model, vectors, batch):
    """The table cannot tell the padding in these ids, and would look up the copy of an id that is hidden."""
    ids = batch["ids"].values
    ids = ids.masked_fill(torch.rand(len(ids), device=ids.device) < 0.2, 0)
    return jl.nn.pool(vectors.with_values(model.other(ids[None])[0]))


def own_positions(model, vectors, batch):
    """Those of the padding lie past the end of `padded()`."""
    places = torch.arange(len(vectors.values), device=vectors.values.device) - vectors.offsets[vectors.row_ids]
    return jl.nn.pool(vectors.with_values(vectors.padded()[vectors.row_ids, places]))


def tiny_penalty(output, batch):
    return {"next": unreduced(output, batch), "size": 1e-7 * output.values.square().mean()}


# Jobs whose result padding would change, and what jagline should say of each.
UNPADDED = {
    "mean of the values": (lambda: pooled(lambda model, x: x - x.mean(0)), "would change the loss"),
    "BatchNorm over entries": (lambda: pooled(lambda model, x: model.norm(x)), "would change the loss"),
    "term that is off at first": (lambda: pooled(lambda model, x: x + model.gate * x.sum(0)), "would change the loss"),
    "drawn ids": (lambda: pooled(drawn_ids), "would change the rows of table that are updated"),
    "hidden ids": (lambda: (Pooling(hidden_ids), BCE, {}), "would change the rows of other that are updated"),
    "shuffled entries": (lambda: pooled(lambda model, x: x[torch.randperm(len(x), device=x.device)]), "would change"),
    "own positions": (
        lambda: (Pooling(own_positions), BCE, {}),
        "IndexError: index is given a place outside a size of 9",
    ),
    "mean over the width": (
        lambda: (Pooling(lambda model, vectors, batch: vectors.padded().mean(1)), BCE, {}),
        "would change the gradient of head.weight",
    ),
    "own count": (
        lambda: (NextId(), lambda output, batch: jl.Loss(unreduced(output, batch).sum(), len(output.values)), {}),
        "would change the count of the loss",
    ),
    "one number for each slice": (
        lambda: (pooled(lambda model, x: x)[0], mean_bce, {"slices": 2}),
        "only if the loss is unreduced",
    ),
    "exact with a hook": (
        lambda: (NextId(), unreduced, {"exact": True, "hooks": [lambda event: None]}),
        "its own hooks",
    ),
    "tiny penalty": (lambda: (NextId(), tiny_penalty, {}), "would change the gradients"),
}


def lengthened_at_step_ten(batch, ctx):
    ids = batch["ids"]
    return batch | {"ids": jl.Ragged(ids.values.repeat_interleave(4), 4 * ids.offsets)} if ctx.step == 10 else batch


def histories(count):
    generator = np.random.default_rng(0)
    return [generator.choice(IDS, generator.integers(4, 12), replace=False).tolist() for _ in range(count)]


def clicks(folder):
    rows = [
        {
            "item": ids[0],
            "seen": ids[4:],
            "tags": [f"t{id % 9}" for id in ids[7:]],
            "price": ids[1] / 7,
            "label": ids[0] % 2,
        }
        for ids in histories(96)
    ]
    log = scored_runs.write_jsonl(folder / "log.jsonl", rows)
    return ["--train", log, "--history", "seen:item", "--categorical", "item", "--hidden", 8, "--dropout", 0]


def interactions(folder, *options):
    (folder / "log.txt").write_text(
        "".join(f"u{user} {' '.join(map(str, ids))}\n" for user, ids in enumerate(histories(64)))
    )
    (folder / "items.json").write_text(
        json.dumps({item: [f"c{item % 3}", f"d{item % 4}"][: item % 3] for item in range(IDS)})
    )
    return ["--train", folder / "log.txt", "--items", folder / "items.json", "--item-dropout", 0, *options]


# Without noise, since padded and compiled steps draw other random numbers.
RECIPES = {
    "ctr": clicks,
    "din": lambda folder: interactions(folder, "--hidden", 8, "--attention-hidden", 8, "--sample-history", 4),
    "sasrec": lambda folder: interactions(folder, "--layers", 1, "--dropout", 0, "--negatives", 40),
}


def rated_films(real_data, folder):
    """Each rating with the film's genres and the user's 50 earlier films, as a click log."""
    ratings = csv.read_csv(real_data / "movielens" / "ratings.csv.gz").sort_by(
        [("userId", "ascending"), ("timestamp", "ascending")]
    )
    genres = {row["movieId"]: row["genres"] for row in csv.read_csv(real_data / "movielens" / "movies.csv").to_pylist()}
    seen, rows = defaultdict(list), []
    for row in ratings.to_pylist():
        user, film = row["userId"], row["movieId"]
        rows.append(
            {
                "user": user,
                "item": film,
                "genres": genres[film].split("|"),
                "seen": seen[user][-50:],
                "label": int(row["rating"] >= 4),
            }
        )
        seen[user].append(film)
    test = scored_runs.write_jsonl(folder / "test.jsonl", rows[::10])
    del rows[::10]
    return [
        "--train",
        scored_runs.write_jsonl(folder / "train.jsonl", rows),
        "--test",
        test,
        "--history",
        "seen:item",
        "--categorical",
        "user,item",
    ]


def check_real_job(name, real_data, folder, command, device, *options):
    """Train with `--compile` and without. Returns both results."""
    beauty = real_data / "amazon-beauty"
    data = ["--train", beauty / "sequences.txt.gz", "--items", beauty / "attributes.json"]
    job = ["train", name, *(rated_films(real_data, folder) if name == "ctr" else data), "--device", device, *options]
    graph = torch.get_device_module(device).CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        results = [command(*job, "--out", folder / flag[2:], flag, "--json") for flag in ("--compile", "--no-compile")]
    assert len({call.args[0] for call in replay.call_args_list}) <= 8
    assert replay.call_count >= 0.95 * jl.Run(folder / "compile").step
    return [result.json for result in results]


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
            log = log_of(fit(make, "compiled", compile=True, steps=1))
        assert (log.count(WITHOUT), reason in log) == (1, True), log

    def test_a_resumed_job_with_dropout_has_the_bits_of_an_unbroken_one(self, fit):
        """The resumed job runs its first steps one kernel at a time, where the other replays them. RMSprop keeps the
        update out of the graphs, as several workers do."""

        def make():
            model, loss, _ = pooled(lambda model, x: nn.functional.dropout(x, 0.3))
            return model, loss, {"optimizer": torch.optim.RMSprop, "exact": True, "slices": 2, "compile": True}

        fit(make, "resumed", steps=3)
        resumed, unbroken = fit(make, "resumed", steps=6), fit(make, "unbroken", steps=6)
        assert_same_bits(resumed.path, unbroken.path)
        assert (log_of(resumed).count(REPLAYED), log_of(unbroken).count(REPLAYED)) == (2, 1)

    def test_short_batches_have_a_graph_and_outliers_run_unpadded(self, fit, monkeypatch):
        def make():
            return *pooled(lambda model, x: x)[:2], {"batch_size": 20, "steps": 12, "transform": lengthened_at_step_ten}

        monkeypatch.setattr(_capacities, "_SAMPLED_STEPS", 10)
        padded, ordinary = fit(make, "padded", compile=True), fit(make, "ordinary")
        assert re.findall(r"from step (\d+)", log_of(padded)) == ["3", "8"]
        assert_close(padded.path, ordinary.path, 2e-5)

    def test_padding_ends_when_a_hook_changes_the_model(self, fit):
        def make():
            def centre(event):
                model.centres = model.centres or event.step == 3

            model, loss, _ = pooled(lambda model, x: x - x.mean(0) if model.centres else x)
            model.centres = False
            return model, loss, {"hooks": [centre]}

        with torch.compiler.set_stance("force_eager"):
            padded, ordinary = fit(make, "padded", compile=True), fit(make, "ordinary")
        before, _, after = log_of(padded).partition(WITHOUT)
        assert (REPLAYED in before, after.splitlines()[0]) == (True, "model.centres changes between steps")
        assert_close(padded.path, ordinary.path, 2e-5)

    @pytest.mark.parametrize("name", RECIPES)
    def test_a_recipe_is_replayed_with_the_results_of_ordinary_steps(self, tmp_path, command, device, name):
        job = ["train", name, *RECIPES[name](tmp_path), "--dim", 4, "--batch-size", 16, "--steps", 4, "--eps", 1e-3]
        for flag in ("--compile", "--no-compile"):
            assert WITHOUT not in command(*job, "--device", device, "--out", tmp_path / flag[2:], flag).err
        assert REPLAYED in log_of(jl.Run(tmp_path / "compile"))
        assert_close(tmp_path / "compile", tmp_path / "no-compile", 1e-4)
