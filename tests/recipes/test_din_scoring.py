"""A din run scores rows alike through every way in, and reports columns that it does not know."""

import json
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import scored_runs
from scored_runs import assert_same, onnx_outputs, write_csv, write_jsonl

import jagline as jl
from jagline.interactions._catalog import Catalog

pytestmark = pytest.mark.usefixtures("without_rank_graphs")


@pytest.fixture
def file(tmp_path):
    def written(lines, name="data.csv"):
        (tmp_path / name).write_text("".join(line + "\n" for line in lines))
        return tmp_path / name

    return written


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return scored_runs.din(tmp_path_factory.mktemp("din")).run


def test_a_row_of_empty_cells_never_shifts_the_scores(command, file, run, tmp_path):
    """A candidate is needed, so such a row is an error there; to rank, it is an empty history."""
    out = tmp_path / "out.csv"
    pairs = file(["history,item", "3 6,9", ",", "", "4 7,10", ","])
    assert "line 3: item is empty" in command("predict", run, pairs, "--out", out, status=2).err
    command("predict", run, file(["id,history", "a,3 6", ",", "", "c,4 7", ","]), "--top", 1, "--out", out)
    found = pd.read_csv(out, keep_default_na=False)
    assert found[["row", "id"]].to_numpy().tolist() == [[1, "a"], [2, ""], [3, "c"]]
    assert found["item"][1] == int(jl.load(run, top=1)({"history": []})["item"][0])


def test_an_unknown_column_warns_once_and_is_an_error_if_strict(command, file, run, tmp_path):
    row = {"history": [3, 6], "item": "new", "categroy": "c1"}
    model = jl.load(run)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model(row), model([row, row])
    assert ["'categroy'" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(jl.JaglineError, match="'categroy'.*--strict"):
        jl.load(run, strict=True)(row)
    with pytest.raises(jl.JaglineError, match="no column named 'history'"):
        model({"histroy": [3, 6], "item": 9})

    predict = ["predict", run, file(["history,item,categroy", "3 6,new,c1"]), "--out", tmp_path / "out.csv"]
    assert [command(*predict).err.count("'categroy'") for _ in range(2)] == [1, 1]
    assert "'categroy'" in command(*predict, "--strict", status=2).err
    file(["history,item,category", "3 6,new,c1"])
    assert "warning" not in command(*predict, "--strict").err


def test_a_misspelt_history_is_not_replaced_by_the_users_in_silence(run):
    with pytest.warns(UserWarning, match="'histroy'"):
        jl.load(run)({"user": "u1", "histroy": [3, 6], "item": 9})


def test_a_loaded_model_outlives_its_files(run, tmp_path):
    row = {"user": "u1", "item": 9}
    model = jl.load(shutil.copytree(run, tmp_path / "run"))
    shutil.rmtree(tmp_path / "run")
    assert model(row) == jl.load(run)(row)


def test_random_rows_score_alike_through_every_way_in(run, tmp_path):
    jl.export(run, tmp_path / "export")
    model, exported = jl.load(run), jl.load(tmp_path / "export")
    for seed in range(4):
        rng = np.random.default_rng(seed)
        histories = [rng.integers(0, 70, length).tolist() for length in rng.integers(0, 9, 12)]  # some are unknown
        items, categories = rng.integers(0, 70, 12), rng.choice(["", "c1", "c2|d3", "other"], 12)
        categories = np.array([categories[list(items).index(item)] for item in items])  # the same for an item's rows
        dicts = [
            {"history": history, "item": item, "category": category}
            for history, item, category in zip(histories, items.tolist(), categories.tolist(), strict=True)
        ]
        wanted = model(dicts)
        assert len(set(wanted["score"])) > 6
        texts = [rng.choice([" ", "|", ", "]).join(map(str, history)) for history in histories]
        ways = [
            write_csv(tmp_path / f"{seed}.csv", [list(dicts[0]), *zip(texts, items, categories, strict=True)]),
            write_jsonl(tmp_path / f"{seed}.jsonl", dicts),
            pd.DataFrame(dicts),
            [row | {"history": json.dumps(row["history"]), "item": f"{row['item']}.0"} for row in dicts],
        ]
        for kind in (np.int32, np.float32, np.float64):
            frame = pd.DataFrame(dicts).assign(item=items.astype(kind), history=[np.array(h, kind) for h in histories])
            frame.to_parquet(path := tmp_path / f"{seed}-{kind.__name__}.parquet")
            ways += [frame, path]
        for rows in ways:
            assert_same(model(rows), wanted)
        assert_same(exported(dicts), wanted, 1e-5)
        assert_same(exported(ways[0]), wanted, 1e-5)


def test_cells_are_read_as_the_training_files_spelt_them(tmp_path):
    """Those had padding, names with spaces between bars, and ids with leading zeros."""
    names = ["red wine", "figs", "007", "042", "dark rye", "310"]
    rows = [[f"{n:03}", "|".join(["<pad>"] * 2 + (names * 2)[n % 6 :][:3]), names[n % 5], n % 2] for n in range(12)]
    data = write_csv(tmp_path / "rows.csv", [["user", "history", "item", "label"], *rows])
    model = jl.load(scored_runs.train("din", data, tmp_path / "run", "--dim", 4, "--lr", 0.05, steps=2))
    wanted = model({"history": ["red wine", "007"], "item": "042"})
    assert wanted["score"][0] != model({"history": ["red", "wine", "007"], "item": "042"})["score"][0]
    for history in ("red wine|7", "<pad>|red wine|007", "['red wine', 7.0]", "{red wine,NULL,007}", ["red wine", 7]):
        ask = [{"history": history, "item": 42}]
        for way in (ask, write_jsonl(tmp_path / "ask.jsonl", ask)):
            assert_same(model(way), wanted)
    jl.export(tmp_path / "run", tmp_path / "raw", raw=True)
    found = onnx_outputs(tmp_path / "raw", {"history": np.array(["<pad>|red wine|7"]), "item": np.array(["42"])})
    assert found["score"] == pytest.approx(wanted["score"], abs=1e-5)
    assert_same(model({"history": "red wine", "item": "figs"}), model({"history": ["red wine"], "item": "figs"}))


def test_a_raw_export_takes_lists_as_training_printed_them_or_with_spaces(tmp_path):
    rows = [[str([f"i{n % 5}", f"i{n % 3}"]), f"i{n % 4}", n % 2] for n in range(12)]
    data = write_csv(tmp_path / "rows.csv", [["history", "item", "label"], *rows])
    run = scored_runs.train("din", data, tmp_path / "run", "--dim", 4, "--lr", 0.05, steps=2)
    jl.export(run, tmp_path / "raw", raw=True)
    feed = {"history": np.array(["['i1', 'i4']", "i1 i4", "[]", ""]), "item": np.array(["i2"] * 4)}
    wanted = jl.load(run)([{"history": items, "item": "i2"} for items in (["i1", "i4"], [])])["score"]
    assert onnx_outputs(tmp_path / "raw", feed)["score"] == pytest.approx(np.repeat(wanted, 2), abs=1e-5)


def test_a_catalog_of_an_earlier_release_scores_as_it_did(run, tmp_path):
    """It has no settings, and may have ids that today's rules would spell otherwise, merge or refuse."""
    older = {"3": "3.00", "6": "1e+05", "9": "100000", "12": "7.31204E+17", "15": "NULL", "18": "np.int64(4)"}
    table = Catalog.open(run / "vocabulary").table
    shutil.copytree(run, copy := tmp_path / "run")
    ids = [older.get(text, text) for text in table["id"].to_pylist()]
    jl.write(copy / "vocabulary", table.set_column(0, "id", [ids]), metadata={"version": 1}, overwrite=True)
    rows = [{"history": " ".join(older), "item": item} for item in older]
    respelt = [{"history": f"[{', '.join(older.values())}]", "item": item} for item in older.values()]
    assert_same(jl.load(copy)(respelt), jl.load(run)(rows))
