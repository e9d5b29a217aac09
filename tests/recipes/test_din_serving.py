"""A din export that takes raw ids, and is loaded without torch."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import jagline as jl

HISTORIES = ["i1 i2 i3 i4 i5 i6", "", "0 0 i7", "i3 new 0", "new"]
ITEMS = ["i1", "i2", "new", "i4", "i5"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("din-served"), np.random.default_rng(0)
    users, items = np.tile(rng.integers(30, size=300), 2), np.tile(rng.permutation(300), 2)  # each is taken again
    log = {"user": users, "item": [f"i{n}" for n in items], "time": range(600)}
    pd.DataFrame(log).to_csv(folder / "log.csv", index=False)
    (folder / "items.json").write_text(json.dumps({f"i{n}": [f"c{n % 3}", "all"][: 1 + n % 2] for n in range(300)}))
    options = {"items": folder / "items.json", "max_history": 4, "padding": "0", "steps": 20, "lr": 0.03}
    run = jl.train("din", train=folder / "log.csv", out=folder / "run", **options)
    jl.export(run, folder / "export", raw=True, with_histories=True)
    return folder


def test_a_raw_export_scores_ids_as_the_run_does(folder):
    session = onnxruntime.InferenceSession(folder / "export" / "model.onnx")
    expected = jl.load(folder / "run")(pd.DataFrame({"history": HISTORIES, "item": ITEMS}))["score"]
    for rows in (slice(None), slice(1, 2)):
        (found,) = session.run(["score"], {"history": np.array(HISTORIES[rows]), "item": np.array(ITEMS[rows])})
        np.testing.assert_allclose(found, expected[rows], atol=1e-5)


@pytest.mark.parametrize("keep_seen", [True, False])
def test_a_run_and_an_export_recommend_the_best_of_all_scores(folder, keep_seen):
    items, histories = [f"i{n}" for n in range(300)], ["i1 i2 i3 i4 i5 i6", "i6 new i9 i9"]
    rows = [{"history": history, "exclude": "i9 i10"} for history in histories]
    expected, pairs = [], jl.load(folder / "run")
    for history in histories:
        scores = pd.Series(pairs(pd.DataFrame({"history": history, "item": items}))["score"], items)
        expected.append(scores.drop(["i9", "i10", *history.split() * (not keep_seen)], errors="ignore").nlargest(8))
    for name in ("run", "export"):
        found = jl.load(folder / name, top=8, keep_seen=keep_seen)(rows)
        assert list(found["item"]) == list(pd.concat(expected).index)
        np.testing.assert_allclose(found["score"], pd.concat(expected), atol=1e-5)


def test_no_graph_of_an_export_has_the_slow_prelu(folder):
    operators = {node.op_type for path in (folder / "export").glob("*.onnx") for node in onnx.load(path).graph.node}
    assert "Gemm" in operators and "PRelu" not in operators


def test_files_that_an_export_does_not_list_are_no_part_of_the_model(folder, tmp_path):
    copy = shutil.copytree(folder / "export", tmp_path / "export")
    described = json.loads((copy / "export.json").read_text())
    described["files"] = {name: digest for name, digest in described["files"].items() if "histories" not in name}
    (copy / "export.json").write_text(json.dumps(described))
    with pytest.raises(jl.JaglineError, match="knows its users"):
        jl.load(copy)({"user": 3, "item": "i2"})


def test_an_export_scores_histories_and_known_users_without_torch(folder):
    rows = [
        *({"history": history, "item": item} for history, item in zip(HISTORIES, ITEMS, strict=True)),
        {"user": 3, "item": "i2"},
    ]
    code = (
        "import os, sys, json, jagline as jl; model = jl.load('export')\n"
        "os.wait() if os.fork() else sys.exit()  # as a server's worker does, which must leave the model's files\n"
        f"found = [model({rows}), model('log.csv')]\n"
        "assert 'torch' not in sys.modules; print(json.dumps([each['score'].tolist() for each in found]))"
    )
    found = json.loads(
        subprocess.run([sys.executable, "-c", code], cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    )
    for scores, given in zip(found, (rows, folder / "log.csv"), strict=True):
        np.testing.assert_allclose(scores, jl.load(folder / "run")(given)["score"], atol=1e-5)
