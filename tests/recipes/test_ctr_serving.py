"""A click model in a service: raw exports, vectors, and `jl.load` without torch."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import toys
from ranking_logs import EVERY_INPUT, check_ranking, with_two_labels

import jagline as jl
from jagline.features import Features
from jagline.recipes._features import FeaturePreprocessor
from jagline.util._files import staged_folder


def log(rows, seed):
    """With a column that is read both ways, one that is named as an output, and missing values."""
    frame, rng = with_two_labels(rows, seed), np.random.default_rng(seed)
    frame = frame.assign(score=rng.integers(20 + seed, size=rows), member=rng.random(rows) < 0.5)
    frame["item"] = frame["item"].where(np.arange(rows) % 9 > 0, f"new{seed}")
    inputs = [name for name in frame if name not in ("click", "buy", "w")]
    return frame.astype(dict.fromkeys(inputs, object)).mask(
        pd.DataFrame({name: rng.random(rows) < 0.1 for name in inputs}).reindex(
            columns=frame.columns, fill_value=False
        ),
        None,
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    log(400, 0).to_parquet(folder / "log.parquet")
    run = jl.train(
        "ctr",
        train=folder / "log.parquet",
        out=folder / "run",
        **EVERY_INPUT,
        epochs=1,
        hidden="8",
        dim=4,
        init_std=0.3,
        batch_norm=True,
        statistics=True,
    )
    assert (run.path / "statistics.safetensors").exists()
    jl.export(run, folder / "export", raw=True, vectors=folder / "vectors.parquet")
    return folder


def as_raw(row):
    cells = {name: "|".join(row[name] or ()) for name in ("seen", "tags")}
    cells |= {
        "time": row["time"] and row["time"].timestamp(),
        "member": row["member"] if row["member"] is None else str(row["member"]).lower(),
    }
    return {name: cell for name, cell in (row | cells).items() if name not in ("click", "buy", "w")}


def expected_scores(folder, rows):
    return jl.load(folder / "run")(rows).to_pandas().to_numpy()


def test_a_raw_export_scores_raw_columns_as_the_run_does(folder):
    rows, described = log(200, 5).to_dict("records"), json.loads((folder / "export" / "export.json").read_text())
    assert "NFC" in described["preprocessing"]["steps"][0] and described["outputs"][0]["name"] == "output_score"
    session = onnxruntime.InferenceSession(folder / "export" / "model.onnx")
    for some in (rows, rows[:1], [dict.fromkeys(rows[0])]):
        inputs = {}
        for port in described["inputs"]:
            missing = "" if port["type"] == "string" else np.full(port["shape"][1:], np.nan)
            cells = [missing if (cell := as_raw(row)[port["name"]]) is None else cell for row in some]
            inputs[port["name"]] = np.array(cells, object if port["type"] == "string" else np.float64)
        np.testing.assert_allclose(session.run(None, inputs)[0], expected_scores(folder, some), atol=1e-5)


def test_an_export_is_loaded_and_scored_without_torch(folder):
    code = (
        "import sys, json, jagline as jl; model = jl.load('export')\n"
        "rows = [{'item': 'i3', 'spend': 1.5, 'id': 7}] * 2\n"
        "found = [model(given).to_pylist()[0] for given in (rows, rows, 'log.parquet')]\n"
        "assert 'torch' not in sys.modules; print(json.dumps(found))"
    )
    found = json.loads(
        subprocess.run(
            [sys.executable, "-W", "ignore", "-c", code], cwd=folder, stdout=subprocess.PIPE, check=True
        ).stdout
    )
    with pytest.warns(UserWarning, match="lacks"):
        expected = jl.load(folder / "run")({"item": "i3", "spend": 1.5, "id": 7})[0]
    assert found == [
        pytest.approx(each, abs=1e-5)
        for each in (expected, expected, jl.load(folder / "run")(folder / "log.parquet")[0])
    ]
    assert jl.load(folder / "export").evaluate(folder / "log.parquet")["rows"] == 400


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_long_list_is_not_padded_onto_the_other_rows(folder):
    code = (
        "import jagline as jl; rows = [{'item': 'i3', 'seen': ['i1'] * count} for count in [1] * 511 + [99_999]]\n"
        "print(*jl.load('export')(rows)['score_click'][[0, -1]], *open('/proc/self/status').read().split('VmHWM:')[1:])"
    )
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", code], cwd=folder, capture_output=True, check=True)
    short, long, kilobytes = map(float, result.stdout.split()[:3])
    assert long == pytest.approx(short, abs=1e-2)  # attention over one item, however often it is repeated
    assert kilobytes < 700_000


ODD_CELLS = {
    "item": [" i3 ", "i3.0", 7, 7.0, 7.5, True, "", "São Paulo", "\ud800", b"i3", ["i3"], np.str_("i3"), float("nan")],
    "spend": [0, -0.0, 1e300, 10**400, float("inf"), float("nan"), "1.5", "NA", "x", True, np.float32(0.7), [1]],
    "score": [3, 3.0, 3.5, "3", -0.0, np.int64(4), 1e12],
    "tags": [
        "a|b",
        "a||b",
        "a\nb",
        " a | b ",
        "'a'|",
        "['a', 'b']",
        "",
        [],
        ["a", None, ""],
        ("a",),
        [1, 2.0],
        "a|'\t'",
        np.array(["a"]),
    ],
    "seen": ["i1|i2", ["i1", "zz"], 5],
    "image": [[1, 2, 3, 4], [1, None, 3, 4], [1, 2], [], "1|2|3|4", np.ones(4, "f4"), [float("nan")] * 4],
    "time": [
        "2024-05-07",
        "2024-05-07T03:00:00+02:00",
        "2024/05/07",
        "20240507",
        1715000000,
        1715000000123,
        "",
        "soon",
    ],
    "member": ["TRUE", "false", 1, False],
    "id": [5, " a ", None, 2.5],
}


@pytest.mark.filterwarnings("ignore")
def test_the_short_way_for_dicts_equals_the_usual_one_or_declines(folder):
    features, rows = Features.load(folder / "run"), log(30, 5).to_dict("records")
    cases = [rows, *([rows[0] | {name: cell}] for name, cells in ODD_CELLS.items() for cell in cells)]
    cases += [[{name.upper(): cell for name, cell in rows[1].items() if name != "tags"}]]
    taken = 0
    for case in cases:
        case = [{name: cell for name, cell in row.items() if name.lower() not in ("click", "buy")} for row in case]
        if (short := FeaturePreprocessor(features)._dict_encoder(frozenset().union(*case), None)(case)) is not None:
            assert next(short.batches()).to_pydict() == next(features.encode(case).batches()).to_pydict(), case
            taken += len(case)
    assert taken > 65


def test_vectors_are_written_with_their_ids(command, folder, tmp_path):
    table, ids = pq.read_table(folder / "vectors.parquet"), Features.load(folder / "run").ids()
    assert table.select(["field", "id"]).to_pydict() == ids.select(["field", "id"]).to_pydict()
    weights = jl.load(folder / "run").module.deep.vectors.weight
    assert torch.equal(torch.tensor(table["vector"].to_pylist()), weights[ids["row"].to_pylist()])
    command("export", folder / "run", "--vectors", tmp_path / "alone.parquet")
    assert pq.read_table(tmp_path / "alone.parquet") == table


def test_hashed_ids_cannot_be_exported_raw_or_listed(command, tmp_path):
    (tmp_path / "log.csv").write_text("click,user\n1,a\n0,b\n")
    command(
        "train", "ctr", "--train", tmp_path / "log.csv", "--hash-buckets", 9, "--steps", 1, "--out", tmp_path / "run"
    )
    export = ("export", tmp_path / "run", "--out", tmp_path / "export")
    assert "hashes its ids" in command(*export, "--raw", status=2).err
    assert "hash their ids" in command(*export, "--vectors", tmp_path / "v.parquet", status=2).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "run"]


def test_an_export_says_which_run_it_came_from_and_when(folder, command):
    described, summary = (
        json.loads((folder / name).read_text()) for name in ("export/export.json", "run/summary.json")
    )
    origin = {"run": "run", "step": summary["step"], "model_version": summary["checksum"]}
    assert origin.items() <= described.items()
    written = (folder / "export" / "export.json").stat().st_mtime
    assert datetime.fromisoformat(described["exported"]).timestamp() == pytest.approx(written, abs=60)
    assert (origin | {"exported": described["exported"]}).items() <= command(
        "inspect", folder / "export", "--json"
    ).json.items()
    for file in (file for file in (folder / "export").rglob("*") if file.is_file()):
        assert str(folder.parent).encode() not in file.read_bytes(), file


@pytest.mark.filterwarnings("ignore:.*lacks")
def test_an_export_ranks_as_it_predicts_and_holds_its_table_once(folder, tmp_path):
    older = shutil.copytree(folder / "export", tmp_path / "older", ignore=shutil.ignore_patterns("ranking.onnx"))
    described = json.loads((older / "export.json").read_text())
    del described["files"]["ranking.onnx"]
    (older / "export.json").write_text(json.dumps(described))
    for export in (folder / "export", older):
        check_ranking(jl.load(export), log(40, 5).drop(columns=["click", "buy", "w"]), rounds=12)
    table = jl.load(folder / "run").module.deep.vectors.weight.detach().numpy().tobytes()
    assert table in (older / "encoded.onnx").read_bytes()
    assert table not in (folder / "export" / "ranking.onnx").read_bytes()


@pytest.fixture
def service(folder, tmp_path):
    """examples/serve.py over a copy of the export, at `tmp_path / "served"`. A call gives the JSON and the headers."""

    def call(path, rows=None):
        data = None if rows is None else json.dumps(rows).encode()
        request = urllib.request.Request(url + path, data, {"content-type": "application/json"})
        with opener.open(request, timeout=120) as response:
            return json.load(response), response.headers

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "serve:app", "--fd", str(listener.fileno()), "--no-access-log"],
            cwd=Path(__file__).parents[2] / "examples",
            env=os.environ | {"EXPORT": str(shutil.copytree(folder / "export", tmp_path / "served"))},
            pass_fds=[listener.fileno()],
        )
    yield call
    server.kill()
    server.wait()


def test_the_example_service_scores_over_http_and_outlives_a_broken_export(folder, service, tmp_path):
    def assert_scores():
        scores, headers = service("/score", list(map(as_raw, rows)))
        np.testing.assert_allclose(scores, expected_scores(folder, rows), atol=1e-5)
        assert json.loads(headers["Unknown-Shares"]) == pytest.approx(unknown)

    rows = log(40, 5).to_dict("records")
    unknown = jl.load(folder / "run")(rows).unknown
    assert unknown["item"] and unknown["score"]
    assert_scores()
    for bad in ({"itme": "i3"}, {"spend": "much"}, {"tags": ["a", "b"]}, {"member": True}):
        with pytest.raises(urllib.error.HTTPError, match="422"):
            service("/score", [bad])
    health = service("/health")[0]
    assert (health["status"], health["rows"], health["unknown"]) == ("ok", 40, pytest.approx(unknown))
    assert health["model_version"] == json.loads((folder / "run/summary.json").read_text())["checksum"]

    whole = (file := tmp_path / "served/model.onnx").read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    toys.wait_for(lambda: service("/health")[0]["status"] == "stale")
    assert "model.onnx does not match" in service("/health")[0]["problem"]
    assert_scores()
    file.write_bytes(whole)
    toys.wait_for(lambda: service("/health")[0]["status"] == "ok")


@pytest.mark.filterwarnings("ignore:.*does not know")
@pytest.mark.parametrize("each_anew", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_example_service_drops_no_request_in_ten_replacements(
    folder, service, tmp_path, command, monkeypatch, each_anew
):
    """The other model has fewer columns, and its weights in a file of their own."""
    monkeypatch.setattr("jagline.exporting._one_file.LARGEST_IN_ONE_FILE", 0)
    log(100, 1)[["click", "item", "spend"]].to_parquet(tmp_path / "log.parquet")
    other = jl.train("ctr", train=tmp_path / "log.parquet", out=tmp_path / "run", steps=2, hidden="64", init_std=0.3)
    shown = command("export", other.path, "--raw", "--out", tmp_path / "export", "--json").json
    assert (tmp_path / "export/model.onnx.data").stat().st_size and shown["run"] == "run" and shown["exported"]
    rows, first = log(5, 5).to_dict("records"), service("/health")[0]["model_version"]
    expected = {first: expected_scores(folder, rows), shown["model_version"]: jl.load(other)(rows)["score"]}
    request, seen, done = list(map(as_raw, rows)), set(), threading.Event()

    def client():
        while not done.wait(0.05):
            scores, headers = service("/score", request)
            np.testing.assert_allclose(scores, expected[headers["Model-Version"]], atol=1e-5)
            seen.add(headers["Model-Version"])

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            for source, version in [(tmp_path, shown["model_version"]), (folder, first)] * 5:
                if each_anew:
                    command("export", source / "run", "--raw", "--out", tmp_path / "served")
                else:
                    with staged_folder(tmp_path / "served") as staging:  # as `export` replaces it
                        shutil.copytree(source / "export", staging, dirs_exist_ok=True)
                toys.wait_for(lambda version=version: service("/health")[0]["model_version"] == version)
        finally:
            done.set()
    assert [each.result() for each in clients] and seen == expected.keys()
