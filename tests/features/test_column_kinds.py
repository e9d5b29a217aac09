"""Which kind a column is taken for, and what a new kind has to provide."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow.compute as pc
import pytest

import jagline as jl
from jagline.features import FeatureOptions, Features
from jagline.features._samples import SAMPLE_ROWS, share
from jagline.features.kinds import KINDS, Bucketed, NotPlain


def log_of(folder, name="log.csv", **columns):
    frame = pd.DataFrame(columns)
    frame.assign(click=np.arange(len(frame)) % 2).to_csv(folder / name, index=False)
    return folder / name


def ids_of(features):
    return sorted(features.ids()["id"].to_pylist())


def table_rows(features, rows):
    return features.batch(rows)["index"].tolist()


@pytest.fixture
def own_kind():
    @dataclass(frozen=True, kw_only=True)
    class Percent(Bucketed):
        kind = "percent"

        @classmethod
        def guess(cls, sample):
            return [cls(name=sample.name)] if share(sample.cells, "%$") == 1 else []

        def parse(self, chunk, name):
            return pc.utf8_rtrim(chunk.text(name), "%").cast("float64").to_numpy()

        def numbers_to_onnx(self, graph):
            text = graph.input(self.name, "string", ("rows",), "Such as 12%.")
            pieces = graph.op("StringSplit", text, outputs=2, delimiter="%")
            return graph.cast(graph.op("Gather", pieces, 0, axis=1), np.float64)

        def raw_sample(self, rng, count, slot):
            return np.array([f"{number}%" for number in rng.integers(100, size=count)], object)

    yield
    KINDS.pop("percent", None)


def test_a_new_kind_is_one_class_that_trains_and_exports(tmp_path, own_kind):
    rebates = np.random.default_rng(0).integers(100, size=600)
    pd.DataFrame({"rebate": [f"{n}%" for n in rebates], "click": rebates > 50}).to_csv(
        tmp_path / "log.csv", index=False
    )
    run = jl.train("ctr", train=tmp_path / "log.csv", out=tmp_path / "run", epochs=3, model="wide", lr=0.3)
    assert "percent:      rebate" in Features.load(run.path).describe()
    rows = [{"rebate": "3%"}, {"rebate": "97.5%"}]
    low, high = scores = jl.load(run)(rows)["score"]
    assert low < 0.2 < 0.8 < high
    jl.export(run, tmp_path / "export", raw=True)
    served, raw = jl.load(tmp_path / "export"), onnxruntime.InferenceSession(tmp_path / "export" / "model.onnx")
    for found in (
        served(rows)["score"],
        served(rows)["score"],
        raw.run(None, {"rebate": np.array(["3%", "97.5%"], object)})[0],
    ):
        np.testing.assert_allclose(found, scores, atol=1e-5)
    del KINDS["percent"]
    with pytest.raises(jl.JaglineError, match="kind 'percent'; import the code"):
        jl.load(run)


@pytest.mark.parametrize("options", [FeatureOptions(), FeatureOptions(format="libffm")], ids=["table", "libffm"])
def test_the_tallies_of_separate_files_merge_into_those_of_them_all(tmp_path, options, monkeypatch):
    monkeypatch.setattr("jagline.features._samples._MOST_KEPT_ROWS", 200)
    rng, files = np.random.default_rng(0), []
    for number, rows in enumerate([900, 40, 500]):
        ids = rng.zipf(1.3, rows)
        vectors = list(map(str, rng.normal(number, size=(rows, 2)).tolist()))
        files.append(
            log_of(
                tmp_path,
                f"{number}.txt",
                shop=[f"s{n}" for n in ids],
                price=rng.normal(number, size=rows),
                image=vectors,
            )
        )
        if options.format == "libffm":
            files[-1].write_text("".join(f"{n % 2} {n % (2 + number)}:{n}:1\n" for n in ids))
    whole = Features.fit(files, format=options.format)._encoder
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("jagline.formats._pieces.LEAST_BYTES", 1000)
    monkeypatch.setattr("jagline.features._vocabulary.IDS_MERGED_AT_ONCE", 50)
    merged = Features.fit(files, format=options.format)._encoder
    assert merged.schema == whole.schema and merged.table_digest == whole.table_digest


@pytest.mark.parametrize(
    ("name", "is_id"),
    [(name, True) for name in ("job_id", "club_id", "imdbId", "pubid", "spa_id", "Arrival ID")]
    + [(name, False) for name in ("bid", "max_bid", "winningBid", "maxbid", "amount_paid", "is_valid")],
)
def test_names_of_ids(name, is_id):
    features = Features.fit(pd.DataFrame({name: range(30), "click": [0, 1] * 15}))
    assert features.fields == ([name] if is_id else [name, f"{name} (categorical)"])


@pytest.mark.parametrize("word", ["\\\\N", "unknown", "--"])
def test_a_word_that_stands_for_missing_numbers(tmp_path, word):
    prices = [word if row % 8 == 0 else f"{row % 7}.25" for row in range(200)]
    features = Features.fit(log_of(tmp_path, price=prices))
    assert "numeric:      price" in features.describe() and not ids_of(features)
    assert table_rows(features, [{"price": word}, {"price": None}]) == [[0], [0]]


@pytest.mark.parametrize("start", [0, SAMPLE_ROWS])
def test_codes_among_numbers_make_a_category_wherever_they_begin(tmp_path, start):
    log = log_of(tmp_path, diagnosis=["428", "250.83"] * (start // 2 + 500) + ["V57", "E909"] * 4)
    assert ids_of(Features.fit(log)) == ["250.83", "428", "E909", "V57"]
    with pytest.raises(jl.JaglineError, match="a code among numbers; train with --categorical diagnosis$"):
        Features.fit(log, numeric="diagnosis")
    assert len(ids_of(Features.fit(log, categorical="diagnosis"))) == 4


@pytest.mark.parametrize("null", ["\\N", "NULL", "NA", "None"])
def test_a_missing_category_is_one_from_a_file_a_frame_and_a_dict(tmp_path, null):
    features = Features.fit(log := log_of(tmp_path, device=[null, "pc", "tablet"] * 10))
    assert ids_of(features) == ["pc", "tablet"] and table_rows(features, pd.read_csv(log)) == table_rows(features, log)
    assert table_rows(features, [{"device": null}, {"device": None}]) == [[0], [0]]


@pytest.mark.parametrize("words", [("f", "t"), ("No", "Yes"), (0, 1)])
def test_flags_are_read_in_any_usual_words(tmp_path, words):
    features = Features.fit(log_of(tmp_path, mobile=words * 10))
    later = [{"mobile": cell} for cell in (False, True, "n", "Y", "0", "1")]
    assert table_rows(features, later) == table_rows(features, [{"mobile": word} for word in words]) * 3


def test_ids_get_lost_zeros_back_or_else_a_warning(tmp_path):
    features = Features.fit(log := log_of(tmp_path, article_id=["0530017", "0410022", "7410022"] * 5))
    with warnings.catch_warnings(action="error"):
        assert table_rows(features, pd.read_csv(log)) == table_rows(features, log)
    features = Features.fit(log := log_of(tmp_path, article_id=["053", "0410022"] * 5))
    with pytest.warns(UserWarning, match="other leading zeros, such as 53 for 053"):
        features.batch(pd.read_csv(log))
    assert table_rows(features, pd.read_csv(log, dtype=str)) == table_rows(features, log)


def test_sparse_vectors_as_spark_prints_them(tmp_path):
    printed = ["(4,[1,3],[1.5,2.0])", "[1.0,0.5,0.0,3.0]", "(4,[],[])"] * 5
    dense = [[0, 1.5, 0, 2], [1, 0.5, 0, 3], [0.0] * 4]
    features = Features.fit(log := log_of(tmp_path, features=printed))
    assert features.layout.vector_widths == (4,)
    assert (
        features.batch(log)["vectors"][:3].tolist()
        == features.batch([{"features": each} for each in dense])["vectors"].tolist()
    )


def test_grades_in_libsvm_need_a_threshold(tmp_path):
    (log := tmp_path / "rows.txt").write_text("".join(f"{row % 5} {row}:1\n" for row in range(20)))
    with pytest.raises(jl.JaglineError, match="--positive") as error:
        Features.fit(log)
    assert "--skip-bad-rows" not in str(error.value)
    features = Features.fit(log, positive=re.search(r"--positive '(\d)'", str(error.value))[1])
    assert [row["label"] for row in features.encode(log)] == [0, 0, 1, 1, 1] * 4


def test_groups_need_a_qid(tmp_path):
    (log := tmp_path / "rows.txt").write_text("1 3:1\n0 4:1\n")
    with pytest.raises(jl.JaglineError, match="no qid.*sizes in .*query"):
        Features.fit(log, group="qid")
    assert Features.fit(log).fields == ["features"]
    log.write_text("1 qid:7 3:1\n0 qid:8 4:1\n")
    assert len({row["group"] for row in Features.fit(log, group="qid").encode(log)}) == 2


def test_a_list_past_the_limit_is_refused_on_the_fast_path_too():
    encoder = Features.fit([{"tags": "a|b", "click": 1}, {"tags": "a", "click": 0}])._encoder
    keys = encoder.dict_keys(frozenset(["tags"]))
    assert len(encoder.encode_values([{"tags": ["a"] * 100_000}], keys)["index"][0]) == 100_000
    with pytest.raises(NotPlain):
        encoder.encode_values([{"tags": ["a"] * 100_001}], keys)


@pytest.mark.parametrize(
    ("cells", "ids"),
    [
        ([*range(1, 14), "K", "PK"] * 4, {"K", "PK"}),
        ([*range(1, 14), "X", ""] * 4, {"X"}),
        ([*range(400, 460)] * 9 + ["POST", "DOT"] * 2, {"POST", "DOT"}),
        ([*range(400, 460)] * 9 + ["ABC-123"] * 3, {"ABC-123"}),
        (["NA", "US", "DE", "FR"] * (SAMPLE_ROWS // 4) + [""], {"NA"}),
        (["001", "002"] * (SAMPLE_ROWS // 2) + ["1", "1"], {"001", "1"}),
    ],
)
def test_categories_that_look_like_something_else_keep_their_ids(tmp_path, cells, ids):
    assert ids <= set(ids_of(Features.fit(log_of(tmp_path, grade=cells))))


def test_an_id_that_lost_digits_in_a_dict_is_refused():
    features = Features.fit([{"item_id": 2**60, "click": 0}, {"item_id": 2**60 + 1, "click": 1}])
    with pytest.raises(jl.JaglineError, match="lost digits"):
        features.batch({"item_id": float(2**60 + 1)})


def test_an_id_that_names_each_event_is_no_feature():
    rows = [{"event_id": f"e{n}", "request_id": f"r{n // 2}", "user": f"u{n}", "click": n % 2} for n in range(200)]
    assert Features.fit(rows).fields == ["request_id", "user"]


@pytest.mark.parametrize("column", ["x", "y"])
def test_a_point_is_not_guessed_to_mean_another_thing_than_in_training(tmp_path, column):
    (tmp_path / "first.csv").write_text("x,y\n1.234,2.345\n2.5,0.5\n")
    other = "y" if column == "x" else "x"
    (tmp_path / "later.csv").write_text(f"{column};{other}\n1.234;2,5\n987;1,5\n")
    Features.fit(tmp_path / "first.csv", label="y", task="regression").save(tmp_path / "saved")
    with pytest.raises(jl.JaglineError, match=f"{column} is '1.234', whose point was a decimal mark"):
        Features.load(tmp_path / "saved").encode(tmp_path / "later.csv")


def test_a_spreadsheet_s_days_are_not_read_as_seconds_after_training_on_dates():
    features = Features.fit([{"date": f"2024-05-{day:02}", "click": day % 2} for day in range(1, 20)])
    with pytest.raises(jl.JaglineError, match="date is '45413', which is not a time like those of the first rows"):
        features.batch([{"date": 45413}])
