import json
import time

import pytest
import toys
from tiny_encoders import tiny_encoder
from toys import BCE, Net, adam, assert_same_bits

import jagline as jl
from jagline.recipes.bertsum._preprocessor import _WORDS


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return toys.store(tmp_path_factory.mktemp("data") / "train", 103)


@pytest.mark.parametrize(("mode", "phases"), [("train", 5), ("loader", 1), ("inference", 2)])
def test_whole_epochs_count_every_row_once_and_leave_the_model_alone(train, mode, phases):
    model = Net(noisy=True)
    result = jl.bench(
        model, BCE, train, optimizer=adam(model.parameters()), batch_size=20, epochs=2, mode=mode, slices=2
    )
    assert (result.rows, result.steps) == (206, 12)
    assert result.spread[0] <= result.rows_per_second == pytest.approx(206 / result.seconds)
    assert sum(result.shares.values()) == pytest.approx(1)
    assert sum(share > 0 for share in result.shares.values()) == phases
    assert (result.loss is not None) == (mode == "train")
    assert_same_bits(model, Net(noisy=True))


def test_workers_and_servers_count_the_rows_that_were_not_rejected_and_reach_the_same_loss(train):
    def reject(batch, ctx):
        return None if 0 in batch["number"] else batch

    options = {"optimizer": adam, "batch_size": 20, "epochs": 1, "shuffle": False, "exact": True, "transform": reject}
    alone = jl.bench(Net(), BCE, train, **options)
    shared = jl.bench(Net(split=True), BCE, train, workers=2, cluster=jl.Cluster(servers=1), **options)
    assert (shared.rows, shared.loss, shared.workers, shared.servers) == (103 - 5, alone.loss, 2, 1)


def test_padding_waste_and_the_model_alone(tmp_path):
    reads = []

    def count(batch, ctx):
        reads.append(ctx.step)
        return batch

    rows = [row | {"ids": [1] * (1 + 3 * (row["number"] % 2))} for row in toys.rows(40)]
    result = jl.bench(
        Net(), BCE, rows, optimizer=adam, batch_size=4, steps=30, shuffle=False, mode="model", transform=count
    )
    assert (result.rows, result.padding_waste) == (120, 1 - 5 / 8)
    assert max(reads) < 8


def test_a_slow_transform_is_named_as_the_limit(train):
    def slow(batch, ctx):
        time.sleep(0.15)
        return batch

    result = jl.bench(Net(), BCE, train, optimizer=adam, batch_size=20, steps=3, untimed_steps=1, transform=slow)
    assert result.limit.startswith("Waiting for data limits this job")


def test_the_command_sweeps_plots_profiles_and_catches_regressions(command, tmp_path):
    job = ("bench", "ctr", "--generated-rows", 500, "--hidden", 8, "--epochs", 1, "--sweep-batch-sizes", "64,200")
    saved, plot, trace = tmp_path / "old.json", tmp_path / "rates.svg", tmp_path / "trace.json"
    result = command(*job, "--json", saved, "--plot", plot, "--profile", trace)
    assert "generated" in result.err
    assert result.out.count("limits this job") == 2
    old = json.loads(saved.read_text())
    assert [(each["batch_size"], each["rows"], each["steps"]) for each in old["sweep"]] == [(64, 500, 8), (200, 500, 3)]
    assert "<svg" in plot.read_text()
    assert any(event["name"] == "aten::baddbmm" for event in json.loads(trace.read_text())["traceEvents"])

    again = command(*job, "--json", "--against", saved, "--speed-tolerance", 1, "--loss-tolerance", 0).json
    assert [each["loss"] for each in again["sweep"]] == [each["loss"] for each in old["sweep"]]
    old["sweep"][0]["loss"] /= 2
    old["sweep"][1]["rows_per_second"] *= 1e6
    saved.write_text(json.dumps(old))
    errors = command(*job, "--against", saved, status=1).err
    assert "the loss rose" in errors
    assert "the rate fell" in errors
    assert "rows was 500, now 499" in command(*job[:3], 499, *job[4:], "--against", saved, status=2).err


def test_din_runs_on_generated_sequences(command):
    result = command("bench", "din", "--generated-rows", 2000, "--steps", 3, "--batch-size", 16, "--json").json
    assert result["rows"] == 48
    assert 0 < result["padding_waste"] < 1


@pytest.mark.parametrize("recipe", ["bertsum", "narrative"])
def test_the_text_recipes_run_on_generated_data(command, tmp_path, recipe):
    sizes = ("--generated-rows", 7, "--batch-size", 4, "--epochs", 1, "--untimed-steps", 1)
    result = command("bench", recipe, "--encoder", tiny_encoder(tmp_path, words=_WORDS), *sizes, "--json").json
    assert (result["rows"], result["steps"]) == (7, 2) and result["loss"] > 0


@pytest.mark.parametrize(
    ("model", "workers"),
    [
        pytest.param(model, workers, marks=[pytest.mark.long] * (workers > 1 or model not in ("mnist", "lstm")))
        for model in ("mnist", "vgg16", "resnet32", "resnet50", "lstm")
        for workers in (1, 2)
    ],
)
def test_each_reference_model_sees_exactly_its_rows(command, model, workers):
    sizes = ("--generated-rows", 11, "--batch-size", 4, "--epochs", 1, "--untimed-steps", 1)
    result = command("bench", "classify", "--model", model, "--workers", workers, *sizes, "--json").json
    assert (result["rows"], result["steps"], result["workers"]) == (11, 3, workers)
    assert result["loss"] > 0
