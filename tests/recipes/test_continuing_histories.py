"""`--continue-from` and `--vectors` for the recipes on histories."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from scored_runs import onnx_outputs

import jagline as jl
from jagline.interactions._catalog import Catalog

pytestmark = pytest.mark.usefixtures("without_rank_graphs")

SMALL = {"din": ["--dim", 4, "--hidden", 8, "--attention-hidden", 8], "sasrec": ["--dim", 8, "--layers", 1]}
each_recipe = pytest.mark.parametrize("recipe", SMALL)


@pytest.fixture
def day(command, tmp_path):
    """Trains on a log of these items, whose category is their tens. Later ids and categories sort first."""

    def trained(recipe, name, items, *options, after=None, categories=True, status=0):
        rng = np.random.default_rng(0)
        lines = (f"u{user} " + " ".join(f"i{99 - item}" for item in rng.permutation(items)[:6]) for user in range(30))
        (log := tmp_path / f"{name}.txt").write_text("\n".join(lines))
        (listed := tmp_path / "items.json").write_text(json.dumps({f"i{99 - n}": f"c{9 - n // 10}" for n in range(90)}))
        start = ["--continue-from", tmp_path / after] if after else SMALL[recipe]
        arguments = ["--train", log, *["--items", listed] * categories, *start, *options, "--out", tmp_path / name]
        return command(
            "train", recipe, *arguments, *["--steps", 2] * ("--steps" not in options), "--json", status=status
        )

    return trained


def vocabulary(run):
    catalog = Catalog.open(run / "vocabulary")
    return catalog.ids.to_pylist(), catalog.category_names.to_pylist()


def scores(recipe, run, history, items):
    if recipe == "din":
        return jl.load(run)([{"history": history, "item": item} for item in items])["score"].tolist()
    found = jl.load(run, top=100)({"history": history})
    return [dict(zip(found["item"], found["score"], strict=True))[item] for item in items]


def check_vectors(recipe, run, command):
    """They are those that the model scores with."""
    command("export", run, "--vectors", file := run.with_name("vectors.parquet"))
    table = pd.read_parquet(file)
    ids, vectors = table["id"].tolist(), torch.from_numpy(np.stack(table["vector"]))
    assert ids == vocabulary(run)[0]
    weights = load_file(run / "model.safetensors")
    own, categories = weights["items.weight"][1:], weights["categories.weight"][[0] * 10 + [1] * 5]
    wanted = torch.cat([own, categories], 1) if recipe == "din" else torch.nn.functional.normalize(own + categories)
    torch.testing.assert_close(vectors, wanted)


@each_recipe
def test_old_items_keep_their_rows_and_no_score_jumps(recipe, day, command, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    day(recipe, "first", range(10), "--lr", 0.1)
    result = day(recipe, "second", range(5, 15), "--lr", 1e-12, after="first")
    before = command("eval", first, second / "test", "--items", tmp_path / "items.json", "--json").json
    changes = result.json["continued"]
    assert (changes["added"], changes["forgotten"]) == (5, 0) and changes["before"].items() <= before.items()
    assert vocabulary(second) == (vocabulary(first)[0] + [f"i{n}" for n in range(85, 90)], ["c9", "c8"])
    old, new = (scores(recipe, run, "i99 i88 i93", ["i98", "i91"]) for run in (first, second))
    assert new == pytest.approx(old, abs=1e-5)

    shutil.rmtree(first)
    assert "resumed from step 2" in day(recipe, "second", range(5, 15), "--lr", 1e-12, "--steps", 3, after="first").err
    day(recipe, "third", range(5, 15), "--lr", 0.1, after="second")
    learnt = load_file(tmp_path / "third/model.safetensors")["items.weight"]
    assert len(learnt) == 16 and len(learnt.unique(dim=0)) == 16
    check_vectors(recipe, tmp_path / "third", command)
    assert "--dim: was" in day(recipe, "other", range(10), "--dim", 6, after="second", status=2).err


@each_recipe
def test_forgotten_items_are_unknown_and_new_ones_take_their_rows(recipe, day, command, tmp_path):
    day(recipe, "day-0", range(20), "--forget-after", 2)
    for number, items, expected in ((1, range(10, 20), (0, 0)), (2, range(10, 23), (3, 10))):
        changes = day(recipe, f"day-{number}", items, "--lr", 0.1, after=f"day-{number - 1}").json["continued"]
        assert (changes["added"], changes["forgotten"]) == expected
    run, known = tmp_path / "day-2", [f"i{n}" for n in range(77, 90)]
    assert vocabulary(run)[0] == known[3:] + known[:3] + [""] * 7

    command(
        "export", run, "--out", tmp_path / "export", "--vectors", tmp_path / "v.parquet", *["--raw"] * (recipe == "din")
    )
    assert sorted(pd.read_parquet(tmp_path / "v.parquet")["id"]) == known
    for model in (run, tmp_path / "export")[: 1 + (recipe == "sasrec")]:
        assert sorted(jl.load(model, top=100, keep_seen=True)({"history": "i88"})["item"]) == known
    assert scores(recipe, run, "i99 i88", ["i80"]) == scores(recipe, run, "never i88", ["i80"])
    if recipe == "din":
        feed = {"history": np.array(["i99 i88"] * 3), "item": np.array(["i98", "", "never"])}
        wanted = scores(recipe, run, "never i88", ["never"] * 3)
        assert onnx_outputs(tmp_path / "export", feed)["score"] == pytest.approx(wanted, abs=1e-5)
    else:
        assert command("eval", run, "--top", 13, "--json").json["popularity_hr@13"] == 1

    changes = day(recipe, "day-3", [*range(10, 23), *range(30, 38)], after="day-2").json["continued"]
    ids, categories = vocabulary(tmp_path / "day-3")
    assert (changes["added"], changes["forgotten"], len(ids)) == (8, 0, 21) and "" not in ids
    assert categories == ["c8", "c7", "c6"]


def test_the_other_recipe_is_refused_and_missing_or_late_categories_are_pointed_out(day, tmp_path):
    day("din", "with", range(10))
    assert "takes a run of sasrec" in day("sasrec", "a", range(10), after="with", status=2).err
    assert "takes a run of sasrec" in day("sasrec", "b", range(10), "--init", tmp_path / "with", status=2).err
    assert "5 new items have no category" in day("din", "a", range(5, 15), after="with", categories=False).err
    day("din", "without", range(10), categories=False)
    assert "categories are not used" in day("din", "b", range(5, 15), after="without").err
