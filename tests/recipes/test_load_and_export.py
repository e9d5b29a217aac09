"""`jl.load` and `jagline export`, on one tiny run of each recipe."""

import functools
import json
import pickle
import shutil
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scored_runs
import torch
from click_logs import libffm_like
from scored_runs import MAKERS, assert_same, flat, onnx_outputs, train, write_jsonl

import jagline as jl
from jagline.recipes._text import PretrainedEncoder
from jagline.recipes.ctr._task import ClickForm
from jagline.remote._cache import Cache

each_recipe = pytest.mark.parametrize("name", MAKERS)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return functools.cache(lambda name: MAKERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def model(case):
    return functools.cache(lambda name: jl.load(case(name).run))


@pytest.fixture(scope="module")
def exported(case):
    @functools.cache
    def export(name):
        run = case(name).run
        jl.export(run, run.parent / "written")
        return (run.parent / "written").rename(run.parent / "moved")

    return export


@each_recipe
def test_dicts_score_as_the_command_scores_their_file(name, case, model, command, tmp_path):
    run, rows, file, _ = case(name)
    command("predict", run, file, "--out", tmp_path / "out.parquet")
    written = jl.Predictions(pq.read_table(tmp_path / "out.parquet"))
    assert_same(model(name).predict(rows), written)
    assert_same(model(name)(iter(rows)), written)
    assert_same(model(name)(pd.DataFrame(rows)), written)
    assert model(name)(file) == model(name)([str(file)]) == written
    nothing = model(name)([]).to_arrow()
    assert len(nothing) == 0
    assert nothing.schema == written.to_arrow().select(nothing.column_names).schema


@pytest.mark.parametrize("name", ["ctr", "din", "bertsum", "texts", "narrative"])
def test_frames_and_tables_score_as_their_file(name, case, model):
    file = case(name).file
    frame, wanted = pd.read_csv(file), model(name)(file)  # ids with a gap among them become floats
    for rows in (frame, pl.read_csv(file), pl.scan_csv(file), pa.Table.from_pandas(frame), frame.to_dict("records")):
        assert_same(model(name)(rows), wanted)
    assert len(model(name)(frame[:0])) == 0


@pytest.mark.parametrize("name", ["ctr", "din", "texts", "images"])
def test_a_row_scores_alike_alone_and_among_others(name, case, model):
    rows = case(name).rows[:3]
    alone = [model(name)(row)[0]["score"] for row in rows]
    assert alone == pytest.approx(model(name)(rows)["score"], abs=1e-5)


@each_recipe
def test_rows_in_memory_leave_no_trace(name, case, tmp_path, capfd):
    run, rows, _, labelled = case(name)
    copy = shutil.copytree(run, tmp_path / "elsewhere")
    state, entries = torch.get_rng_state(), len(Cache().items())
    capfd.readouterr()
    loaded = jl.load(copy, device="cpu", batch_size=2)
    for needed_once in ("model.safetensors", "encoder", "features"):
        if (copy / needed_once).exists():
            (copy / needed_once).rename(tmp_path / needed_once)
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(loaded.predict, [rows] * 3)
    assert all(other == first for other in others)
    assert loaded.evaluate(labelled)["rows"] > 0
    assert capfd.readouterr() == ("", "")
    assert len(Cache().items()) == entries
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for module in loaded.module.modules())


@pytest.mark.parametrize("name", ["ctr", "bertsum", "texts", "images"])
def test_evaluating_rows_equals_evaluating_the_same_test_split(name, case, model, command):
    scores = model(name).evaluate(case(name).labelled)
    assert scores == model(name).evaluate() == command("eval", case(name).run, "--json").json


def test_any_recipe_with_a_score_ranks_by_joining_the_rows(case, model):
    candidates = pd.DataFrame({"text": ["Boat", "The mayor", "Boat", "Rope and wind"]})
    scores = model("texts")(candidates)["score"]
    for given in (candidates, candidates.to_dict("records")):
        ranked = model("texts").rank({"id": 7}, given, top=3)
        assert ranked["candidate"].tolist() == np.argsort(-scores, kind="stable")[:3].tolist()
        assert ranked["score"].tolist() == scores[ranked["candidate"]].tolist()
    with pytest.raises(jl.JaglineError, match="rank sorts by the column `score`"):
        model("bertsum").rank({}, candidates)


def test_din_knows_its_users_and_ranks_for_them(case, tmp_path):
    (tmp_path / "items.json").write_text('{"new": ["c2"], "5": ["d0"]}')
    rows = [{"user": "u4", "item": "new"}, {"user": "nobody", "item": 5}, {"user": "u7", "item": 5}]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    for options in ({}, {"items": str(tmp_path / "items.json")}, {"top": 3}):
        loaded = jl.load(case("din").run, **options)
        assert_same(loaded(rows), loaded(file))
    assert loaded({"history": []})["rank"].tolist() == [1, 2, 3]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"top": 3}])
def test_later_dicts_of_histories_score_as_the_first_ones_do(case, options):
    histories = [
        "3 6 9",
        "3  6",
        "3|6",
        "3\n6",
        [3, "6", "new"],
        ["3.0", 6],
        ["3 6"],
        "0 3",
        "NA 3",
        "1e1",
        [],
        "",
        None,
        [True],
    ]
    cases = [[{"history": history, "item": 5}] for history in histories]
    cases += [[{"history": [3], "item": item}, {"history": "4 7", "item": "new"}] for item in (12, "12.0", " 12", 12.0)]
    cases += [[{"User": user, "history": [3], "item": 5}] for user in ("u4", 7, None)]
    loaded = jl.load(case("din").run, **options)
    for rows in cases:
        rows = [{name: cell for name, cell in row.items() if name != "item" or not options} for row in rows]
        usual, _, later = loaded(iter(rows)), loaded(rows), pickle.loads(pickle.dumps(loaded(rows)))
        assert (later, later.unknown) == (usual, usual.unknown), rows
    with pytest.raises(jl.JaglineError, match="the limit is 100,000"):
        loaded({"history": [3] * 100_001} | ({} if options else {"item": 5}))


def test_columns_keep_the_kinds_of_training(tmp_path):
    cells = [[row % 2, row % 2 == 1, ["7", "x", "12"][row % 3], row % 5 / 2] for row in range(60)]
    file = scored_runs.write_csv(tmp_path / "train.csv", [["label", "member", "shop", "price"], *cells])
    loaded = jl.load(train("ctr", file, tmp_path / "run", "--model", "wide"))
    rows = [{"member": False, "shop": 7, "price": "0"}, {"member": np.True_, "shop": "x", "price": 0.5}]
    assert_same(loaded(rows), loaded(file)[:2])
    assert_same(loaded(pd.read_csv(file)), loaded(file))


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%fZ"])
def test_times_and_whole_floats_are_the_categories_of_their_text(tmp_path, spelling):
    times = pd.to_datetime(["2024-05-01 00:00:00", "2024-05-01 10:30:00", "2024-05-02 00:00:10"] * 20)
    frame = pd.DataFrame({"label": [0, 1, 1] * 20, "seen": times, "version": ["1.0", "beta"] * 30})
    frame.to_csv(file := tmp_path / "train.csv", index=False, date_format=spelling)
    loaded = jl.load(train("ctr", file, tmp_path / "run", "--model", "wide"))
    wanted = loaded(file)
    assert len(set(wanted["score"])) == 6
    zoned = frame.assign(seen=times.tz_localize("UTC"))
    for rows in (frame, zoned, pl.from_pandas(frame), frame.to_dict("records"), zoned.to_dict("records")):
        assert_same(loaded(rows), wanted)
    assert_same(loaded({"seen": np.datetime64("2024-05-01", "ns"), "version": 1.0}), wanted[:1])


def test_a_dict_without_a_history_scores_alike_beside_one_that_has_it(case, model):
    rows = [{"user": "u4", "item": 5}, {"user": "u4", "item": 5, "history": []}, {"item": 5, "history": "3 6"}]
    alone = [model("din")(row)[0]["score"] for row in rows]
    assert alone[0] != pytest.approx(alone[1], abs=1e-4)
    assert model("din")(rows)["score"] == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("ctr", {"city": ["Oslo"] * 2}),
        ("din", {"history": [[3], [6]], "item": [1, 2]}),
        ("texts", {"text": ["a", "b"]}),
    ],
)
def test_a_dict_of_columns_is_not_taken_for_one_row(model, name, columns):
    with pytest.raises(jl.JaglineError, match="a dict is one row"):
        model(name)(columns)


def test_wide_polars_numbers_paths_and_devices_are_taken(case, model):
    frame = pl.DataFrame(
        {"id": pl.Series([2**70], dtype=pl.Int128)} | dict.fromkeys(["city", "price", "tags", "user_id"], "")
    )
    assert jl.load(case("ctr").run, device=torch.device("cpu"))(frame)[0]["id"] == str(2**70)
    picture = case("images").run.parent / "five.png"
    assert_same(model("images")({"image": picture}), model("images")({"image": str(picture)}))


@pytest.mark.parametrize("option", [{"blocking": True}, {"blocking": "Trigram"}, {"sentences": "2"}, {"windows": "no"}])
def test_an_option_of_the_wrong_kind_is_refused(case, option):
    with pytest.raises(jl.JaglineError, match=f"{next(iter(option))} must be"):
        jl.load(case("bertsum").run, **option)


def test_the_current_folder_is_not_replaced(tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    for write in (lambda: jl.export(case("ctr").run, "."), lambda: jl.write(".", [{"a": 1}])):
        with pytest.raises(jl.JaglineError, match="is the current folder"):
            write()


def test_sparse_rows_are_given_as_lines(tmp_path):
    file = libffm_like(tmp_path / "clicks.txt", 60)
    loaded = jl.load(train("ctr", file, tmp_path / "run", "--hidden", 4))
    assert_same(loaded({"line": line} for line in file.read_text().splitlines()), loaded(file))
    with pytest.raises(jl.JaglineError, match="give each as a line"):
        loaded({"3": 1})


def test_predictions_read_as_rows_or_as_columns(case, model):
    found = model("ctr")(case("ctr").rows)
    assert found[-1] == {"id": "e", "score": found["score"][4]} == found[3:][1]
    assert "score" in found
    assert list(found) == found.to_pylist() == pl.DataFrame(found).to_dicts()
    assert pd.DataFrame(found).equals(found.to_pandas())


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("ctr", [{"price": 1}, {"price": "dear"}], "<rows>, line 2: price is 'dear', which is not a number"),
        ("ctr", [[1, 2]], "row 1 is a list, and not a dict"),
        ("ctr", 3, "cannot read rows from a int"),
        ("ctr", {}, "the rows have no columns"),
        ("ctr", {"colour": "red"}, "<rows> has none of the training columns"),
        ("din", {"history": [1]}, "<rows> has no column named 'item'"),
        ("images", [{"image": np.zeros((8, 8))}, {}], "<rows>, line 2: the image is missing"),
        ("images", {"image": np.full((8, 8), -1.5)}, "pixels run from 0 to 255"),
        ("images", {"image": np.zeros((2, 8, 8, 3))}, "is no grey or RGB image"),
    ],
)
def test_bad_rows_are_named(name, rows, message, model):
    with pytest.raises(jl.JaglineError, match=message):
        model(name)(rows)


def test_wrong_options_and_plain_runs_are_explained(case, tmp_path):
    run = case("ctr").run
    with pytest.raises(jl.JaglineError, match="did you mean 'batch_size'"):
        jl.load(run, batchsize=3)
    with pytest.raises(jl.JaglineError, match="has no checkpoint '5'; choose 8, last or best"):
        jl.load(run, checkpoint=5)

    class Line(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"][:, None])[:, 0]

    rows = [{"x": float(x), "label": 2.0 * x} for x in range(6)]
    plain = jl.fit(Line(1, 1), torch.nn.MSELoss(), rows, out=tmp_path, optimizer=torch.optim.Adam, batch_size=3)
    for use in (jl.load, lambda run: jl.export(run, tmp_path / "out")):
        with pytest.raises(jl.JaglineError, match=r"not trained by a recipe.*load_weights"):
            use(plain.path)


def test_predict_refuses_a_transform_that_drops_rows():
    class Same(torch.nn.Module):
        def forward(self, batch):
            return batch["x"]

    rows = [{"x": x, "y": x} for x in range(6)]
    for transform in (lambda batch, ctx: {"x": batch["y"][1:]}, lambda batch, ctx: batch | {"x": batch["x"][1:]}):
        with pytest.raises(jl.JaglineError, match="the transform left 5 of a batch's 6 rows"):
            jl.predict(Same(), rows, transform=transform)


@each_recipe
def test_onnxruntime_equals_pytorch(name, case, model, exported):
    _, rows, file, _ = case(name)
    served = jl.load(exported(name))
    for some in (rows, rows[:1], rows[1:3], file):
        assert_same(served(some), model(name)(some), 1e-4)
    assert not list(served.module.parameters())

    description = json.loads((exported(name) / "export.json").read_text())
    outputs, wanted = onnx_outputs(exported(name), served.inputs(rows)), model(name)(rows)
    if name in ("ctr", "din"):
        assert outputs["score"] == pytest.approx(wanted["score"], abs=1e-4)
    elif name in ("texts", "images"):
        classes = np.array(description["postprocessing"]["classes"])
        assert classes[outputs["probabilities"].argmax(1)].tolist() == list(map(str, wanted["label"]))
        assert outputs["probabilities"].max(1) == pytest.approx(wanted["score"], abs=1e-4)
    elif name == "narrative":
        assert outputs["probabilities"][[0, 3, 1, 2], 0] == pytest.approx(wanted["glad"], abs=1e-4)
    assert description["check"]["largest_difference"] < 1e-4
    assert b"site-packages" not in (exported(name) / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("name", "metric"), [("din", "auc"), ("bertsum", "rouge1"), ("texts", "accuracy"), ("narrative", "f1")]
)
def test_compare_finds_an_export_as_good_as_its_run_and_a_broken_run_worse(
    name, metric, case, model, exported, command, tmp_path
):
    run, _, _, labelled = case(name)
    rows = write_jsonl(tmp_path / "rows.jsonl", labelled[4:])
    found, scores = command("compare", run, exported(name), rows, "--json").json, model(name).evaluate(rows)
    assert (found["metric"], found["old"], found["new"]) == (metric, scores[metric], pytest.approx(scores[metric]))
    assert (found["low"], found["high"]) == pytest.approx((0, 0))
    assert scores[f"{metric}_low"] < scores[metric] < scores[f"{metric}_high"]
    broken = scored_runs.with_weights(run, tmp_path / "broken", float("nan"))
    assert "NaN" in command("compare", run, broken, rows, status=1).err


@each_recipe
def test_the_batch_size_changes_no_prediction(name, case, model, exported):
    run, rows, file, _ = case(name)
    for source, size in ((run, 1), (run, 3), (exported(name), 2)):
        small = jl.load(source, batch_size=size)
        assert_same(small(file), model(name)(file), 1e-4)
        assert_same(small(rows), model(name)(rows), 1e-4)


@each_recipe
def test_a_loaded_export_outlives_its_replacement(name, case, exported, tmp_path):
    _, rows, _, labelled = case(name)
    loaded, same = jl.load(shutil.copytree(exported(name), tmp_path / "served")), jl.load(exported(name))
    shutil.copytree(exported("din" if name == "ctr" else "ctr"), tmp_path / "served", dirs_exist_ok=True)
    assert loaded(rows) == same(rows)
    shutil.rmtree(tmp_path / "served")
    assert loaded.evaluate(labelled) == same.evaluate(labelled)


REPLACING = """
import itertools, pathlib, shutil, sys, time
from jagline.util._files import staged_folder

for source in itertools.cycle(sys.argv[2:]):
    with staged_folder(pathlib.Path(sys.argv[1])) as folder:
        shutil.copytree(source, folder, dirs_exist_ok=True)
    print(flush=True)
    time.sleep(0.003)
"""


def test_an_export_that_another_process_keeps_replacing_loads_whole(case, exported, tmp_path):
    names, seen = ("ctr", "din"), []
    wanted = {name: jl.load(exported(name))(case(name).rows) for name in names}
    arguments = [sys.executable, "-c", REPLACING, tmp_path / "served", *map(exported, names)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as replacer:
        try:
            replacer.stdout.readline()
            while len(seen) < 20 or len(set(seen)) < 2:
                assert replacer.poll() is None
                loaded = jl.load(tmp_path / "served")
                seen.append(name := repr(loaded).removeprefix("Model(").partition(",")[0])
                assert loaded(case(name).rows) == wanted[name]
        finally:
            replacer.kill()


def test_an_export_is_read_in_place_if_the_cache_cannot_be_written(case, exported, tmp_path, monkeypatch):
    wanted = jl.load(exported("din"))(case("din").rows)
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "file" / "cache"))
    assert jl.load(exported("din"))(case("din").rows) == wanted


def test_the_test_split_of_a_run_that_was_replaced_is_refused(case, tmp_path):
    loaded = jl.load(shutil.copytree(case("ctr").run, tmp_path / "run"))
    shutil.rmtree(tmp_path / "run")
    shutil.copytree(case("texts").run, tmp_path / "run")
    with pytest.raises(jl.JaglineError, match="was replaced while it was in use; load it again"):
        loaded.evaluate()
    assert jl.load(tmp_path / "run").evaluate()["rows"] == 60


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("ctr", {"user_id": 1 / 5, "city": 0, "tags": 1 / 5}),
        ("din", {"history": 1 / 6, "item": 2 / 6}),
    ],
)
def test_predictions_give_the_shares_of_unknown_ids(name, shares, case, model, exported):
    _, rows, file, _ = case(name)
    for loaded in (model(name), jl.load(exported(name))):
        for given in (rows, rows, file):  # later dicts take a way of their own
            assert loaded(given).unknown == pytest.approx(shares)


def test_unknown_users_are_counted_where_their_history_is_needed(model):
    rows = [{"user": "u4", "item": 5}, {"user": "nobody", "item": 5}, {"user": "nobody", "item": 5, "history": [3]}]
    assert model("din")(rows).unknown == pytest.approx({"history": 0, "item": 0, "user": 1 / 3})


def test_long_histories_make_short_batches_with_the_same_scores(case):
    loaded, sizes = jl.load(case("din").run), []
    loaded.module.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0]["history"].values)))
    rows = [{"history": [row + 1] * 70_000, "item": row, "label": row % 2} for row in range(16)]
    scores, logloss = loaded(rows)["score"], loaded.evaluate(rows)["logloss"]
    assert set(sizes) == {8 * 70_000}
    assert scores[-1] == pytest.approx(loaded(rows[-1])["score"][0], abs=1e-6)
    assert logloss == pytest.approx(-np.log(np.where(np.arange(16) % 2, scores, 1 - scores)).mean(), rel=1e-4)


def test_the_description_alone_leads_from_a_row_to_its_score(exported, model):
    """Follows the steps in export.json, with nothing of jagline's."""
    wrap, golden = 2**64, 0x9E3779B97F4A7C15

    def mix(x):
        x = (x + golden) % wrap
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % wrap
        x = (x ^ x >> 27) * 0x94D049BB133111EB % wrap
        return x ^ x >> 31

    def hash_text(text, seed):
        data = text.encode()
        state, whole = (mix(seed) + golden * len(data)) % wrap, len(data) // 8 * 8
        for start in range(0, whole, 8):
            state = mix(state ^ int.from_bytes(data[start : start + 8], "little"))
        return mix(state ^ int.from_bytes(data[whole:], "big"))

    folder = exported("ctr") / "preprocessing" / "features"
    features = json.loads((folder / "features.json").read_text())
    vocabulary = safetensors.numpy.load_file(folder / "features.safetensors")["vocabulary"].tolist()
    fields = features["schema"]["fields"]
    (edges,) = (field["edges"] for field in fields if "edges" in field)
    for row in (
        {"user_id": "3", "city": "Springfield West", "price": 0.7, "tags": "a|new"},
        {"user_id": "", "city": "Málaga", "price": 99, "tags": "c"},
    ):
        entries = []
        for number, field in enumerate(fields):
            cell, seed = row[field["name"]], hash_text(field["name"].replace("_", ""), 0)
            if cell == "":
                entries.append((2 * number, number))
            elif field["kind"] == "numeric":
                entries.append((2 * len(fields) + sum(edge <= cell for edge in edges), number))
            else:
                first = 2 * len(fields) + len(edges) + 1
                for key in (hash_text(unicodedata.normalize("NFC", item), seed) for item in cell.split("|")):
                    entries.append((first + vocabulary.index(key) if key in vocabulary else 2 * number + 1, number))
        index, owners = np.array(entries).T[:, None]
        feed = {"index": index, "field": owners, "value": np.ones(index.shape, np.float32), "mask": index >= 0}
        assert onnx_outputs(exported("ctr"), feed)["score"] == pytest.approx(model("ctr")(row)["score"], abs=1e-4)


def test_commands_take_an_export(case, exported, command, tmp_path):
    run, folder = case("ctr").run, exported("ctr")
    data = run.parent / "train.jsonl"
    scores = command("eval", folder, data, "--skip-bad-rows", "--json").json
    assert flat(scores) == pytest.approx(
        flat(command("eval", run, data, "--json").json), abs=1e-3
    )  # rounding breaks ties
    assert "is an export, which holds one model" in command("eval", folder, data, "--checkpoint", 8, status=2).err
    assert "already an export" in command("export", folder, "--out", tmp_path / "again", status=2).err
    served, own = (jl.load(each, top=2)({"history": [1]}) for each in (exported("din"), case("din").run))
    assert served["item"].tolist() == own["item"].tolist() and served["score"] == pytest.approx(own["score"], abs=1e-4)


def test_only_an_export_is_replaced(case, exported, command, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    for out in (tmp_path, notes, case("ctr").run):
        assert "is not an export" in command("export", case("ctr").run, "--out", out, status=2).err
    earlier = shutil.copytree(exported("ctr"), tmp_path / "earlier")
    shutil.copy(notes, earlier)
    assert "notes.txt is no part of the export" in command("export", case("ctr").run, "--out", earlier, status=2).err
    assert notes.read_text() == (earlier / "notes.txt").read_text() == "mine"


def test_a_failed_check_keeps_the_earlier_export_and_writes_no_vectors(case, exported, command, tmp_path, monkeypatch):
    earlier = shutil.copytree(exported("ctr"), tmp_path / "earlier")
    before = (earlier / "model.onnx").read_bytes()
    monkeypatch.setattr(ClickForm, "graph", lambda form, model, inputs: (inputs["value"].sum(1) + model.bias,) * 2)
    failed = command("export", case("ctr").run, "--out", earlier, "--vectors", tmp_path / "ids.parquet", status=2)
    assert "differs from PyTorch" in failed.err
    assert (earlier / "model.onnx").read_bytes() == before
    assert list(tmp_path.iterdir()) == [earlier]


def test_a_missing_extra_is_named_before_any_work(case, tmp_path):
    run = case("ctr").run
    commands = [
        ["export", str(run), "--out", "out"],
        ["train", "ctr", "--train", str(run.parent / "train.jsonl"), "--out", "out", "--export"],
    ]
    script = (
        f"import sys; sys.modules['onnxruntime'] = None; from jagline.cli import main; print(*map(main, {commands}))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "2 2\n"
    assert result.stderr.count("pip install '.[onnx]'") == 2
    assert not list(tmp_path.iterdir())


def test_training_exports_each_kept_checkpoint(case, command, tmp_path):
    rows, data = case("ctr").rows, case("ctr").run.parent / "train.jsonl"
    job = ["--train", data, "--model", "wide", "--steps", 6, "--checkpoint-every", 2, "--lr", 0.2]
    command("train", "ctr", *job, "--out", tmp_path, "--export")
    exports = tmp_path / "exports"
    assert sorted(path.name for path in exports.iterdir()) == ["best", "step-000000004", "step-000000006"]
    fourth, last = (jl.load(tmp_path, checkpoint=step)(rows) for step in (4, "last"))
    assert fourth != last
    assert_same(jl.load(exports / "step-000000004")(rows), fourth, 1e-4)
    assert_same(jl.load(exports / "best")(rows), last, 1e-4)

    weights = tmp_path / "checkpoints" / "step-000000004" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    assert "is damaged" in command("export", tmp_path, "--checkpoint", 4, "--out", exports / "best", status=2).err


def test_training_with_an_encoder_shows_no_foreign_bar(tmp_path, capfd):
    scored_runs.tiny_encoder(tmp_path)
    capfd.readouterr()
    assert PretrainedEncoder(tmp_path).model(pretrained=True).training
    assert capfd.readouterr().err == ""
