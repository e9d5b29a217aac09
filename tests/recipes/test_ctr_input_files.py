"""Ordinary files that are easy to misread. Each is read rightly, or its message has a remedy, which is followed."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

import jagline as jl
from jagline.exporting._form import open_session
from jagline.features import Features

ROWS = 40
rng = np.random.default_rng(0)
CLICK, SHOP = rng.integers(2, size=ROWS), rng.choice(["north", "south", "east"], ROWS)


@pytest.fixture
def train(command, tmp_path):
    def run(data, *options, status=0, name="rows.csv"):
        path = tmp_path / name
        if isinstance(data, str):
            path.write_text(data)
        elif data is not None:
            pd.DataFrame(data).to_csv(path, index=False)
        job = ("--train", path, "--out", tmp_path / "run", "--resume", "never", "--hidden", 4, "--min-count", 1)
        return command(
            "train", "ctr", *job, *options, *(() if "--valid" in options else ("--steps", 2)), status=status
        ).err

    return run


def features_in(tmp_path):
    return Features.load(tmp_path / "run")


def ids_of(tmp_path, field):
    return sorted(row["id"] for row in features_in(tmp_path).ids().to_pylist() if row["field"] == field)


def labels_in(tmp_path):
    return features_in(tmp_path).encode(tmp_path / "rows.csv").batches(["label"]).__next__()["label"].to_pylist()


def test_partition_columns_are_read(train, tmp_path):
    table = pa.table({"click": CLICK, "shop": SHOP, "colour": ["red", "green"] * 20})
    ds.write_dataset(table, tmp_path / "clicks", format="parquet", partitioning=["shop"], partitioning_flavor="hive")
    ds.write_dataset(table, tmp_path / "clicks" / "_temporary", format="parquet")
    (tmp_path / "clicks" / "_committed_123").write_text("{}")
    train(None, name="clicks")
    assert ids_of(tmp_path, "shop") == ["east", "north", "south"]
    assert sum(features_in(tmp_path).ids()["count"].to_pylist()) == 2 * ROWS


@pytest.mark.parametrize("spell", [str, lambda cell: " ".join(map(str, cell)), None], ids=["list", "spaces", "parquet"])
def test_lists_of_floats_are_vectors(train, tmp_path, spell):
    vectors = np.random.default_rng(0).normal(size=(ROWS, 4)).round(5)
    frame = pd.DataFrame({"label": CLICK, "vector": [(spell or list)(row) for row in vectors.tolist()]})
    name = "rows.csv" if spell else "rows.parquet"
    frame.to_csv(tmp_path / name, index=False) if spell else frame.to_parquet(tmp_path / name)
    assert "vector (4 numbers)" in train(None, name=name)
    found = features_in(tmp_path).batch(tmp_path / name)["vectors"]
    np.testing.assert_allclose(found, (vectors - vectors.mean(0)) / vectors.std(0), atol=1e-5)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("separator", ["^", ";", " ", ",", "|"])
def test_a_list_is_split_at_any_usual_separator_and_loses_its_padding(train, tmp_path, separator, padded):
    generator = np.random.default_rng(1)
    lists = [list(map(str, generator.integers(7001, 7009, generator.integers(1, 5)))) for _ in range(ROWS)]
    cells = [separator.join(items + ["0"] * (4 - len(items)) * padded) for items in lists]
    train({"click": CLICK, "seen_items": cells})
    assert ids_of(tmp_path, "seen_items") == list(map(str, range(7001, 7009)))


def test_ids_that_are_numbers_are_categories_and_a_doubtful_column_gets_both_readings(train, tmp_path):
    numbers = {name: rng.integers(100_000, 100_030, ROWS) for name in ("brand", "customer", "categorical_1", "rank")}
    train({"click": CLICK} | numbers)
    assert features_in(tmp_path).fields == ["brand", "categorical_1", "customer", "rank", "rank (categorical)"]
    assert ids_of(tmp_path, "brand") == sorted(set(map(str, numbers["brand"])))


@pytest.mark.parametrize(("name", "column"), [("conversion", CLICK * (np.arange(ROWS) % 2)), ("dwell", CLICK * 9)])
def test_a_column_that_gives_the_label_away_is_named(train, tmp_path, name, column):
    rows = {"shop": SHOP, "click": CLICK, name: column}
    advice = re.search(rf"warning: {name} .*(--ignore \w+)", train(rows))[1]
    assert "warning" not in train(rows, *advice.split())
    assert features_in(tmp_path).fields == ["shop"]


@pytest.mark.parametrize(
    ("cells", "given", "positive"),
    [
        (np.array(["low", "high"])[CLICK], "high", CLICK),
        (np.array(["none", "click"])[CLICK], "click", CLICK),
        (np.array(["<=50K", ">50K"])[CLICK], ">50K", CLICK),
        (np.arange(ROWS) % 5 + 1, "4", np.arange(ROWS) % 5 >= 3),
        (np.arange(ROWS) % 5 + 1, "<3", np.arange(ROWS) % 5 < 2),
    ],
)
def test_positive_names_a_class_or_a_threshold(train, tmp_path, cells, given, positive):
    rows = {"shop": SHOP, "outcome": cells}
    message = train(rows, "--label", "outcome", status=2)
    assert "--skip-bad-rows" not in message
    train(rows, "--label", "outcome", "--positive", re.search(r"such as --positive '?([^'\n]+)", message)[1])
    train(rows, "--label", "outcome", "--positive", given)
    assert labels_in(tmp_path) == positive.astype(float).tolist()


@pytest.mark.parametrize("options", [(), ("--label", "click")])
def test_a_header_of_mostly_digits_is_found(train, tmp_path, options):
    train({"click": CLICK} | {name: rng.integers(6, size=ROWS) for name in ("311", "312", "640", "420_7")}, *options)
    assert labels_in(tmp_path) == CLICK.tolist()


def test_an_index_without_a_name_loads_as_in_pandas(train, tmp_path):
    train("click,shop\n" + "".join(f"{7000 + 3 * n},{CLICK[n]},{SHOP[n]}\n" for n in range(ROWS)))
    assert features_in(tmp_path).fields == ["shop"] and labels_in(tmp_path) == CLICK.tolist()


@pytest.mark.parametrize("options", [(), ("--label", "column_1")])
def test_vowpal_wabbit_lines_are_refused_as_such(train, options):
    message = train("0 |w 3:0.848 4:0.968\n1 |w 7:0.150 10:0.700\n" * 9, *options, name="rows.vw", status=2)
    assert "Vowpal Wabbit" in message and "--" not in message.splitlines()[-1]


def test_one_class_is_named_in_training_rows_and_in_validation_rows(train, tmp_path):
    assert "every training row has the same click" in train({"click": [1] * ROWS, "shop": SHOP})
    pd.DataFrame({"click": [0] * ROWS, "shop": SHOP}).to_csv(tmp_path / "valid.csv", index=False)
    message = train({"click": CLICK, "shop": SHOP}, "--valid", tmp_path / "valid.csv")
    assert "every validation row has the same click" in message and "lowest validation logloss" in message


def test_a_row_of_empty_cells_is_scored_in_its_place(train, tmp_path):
    train({"click": CLICK, "shop": SHOP, "size": np.arange(ROWS) / 7})
    (tmp_path / "new.csv").write_text("shop,size\nnorth,1\n,\n\nsouth,2\n,\n,\n")
    rows = [{"shop": "north", "size": 1}, {"shop": None, "size": None}, {"shop": "south", "size": 2}]
    model = jl.load(tmp_path / "run")
    assert list(model(tmp_path / "new.csv")["score"]) == pytest.approx(list(model(rows)["score"]))


def test_a_misspelt_column_is_a_warning_once_and_with_strict_an_error(command, train, tmp_path, recwarn):
    train({"click": CLICK, "shop": SHOP, "size": np.arange(ROWS) / 7})
    model, row = jl.load(tmp_path / "run"), {"shpo": "north", "size": 1}
    assert model(row)["score"] == model(row)["score"]
    assert [("'shop'" in str(each.message), "'shpo'" in str(each.message)) for each in recwarn] == [(1, 0), (0, 1)]
    with pytest.raises(jl.JaglineError, match="lacks 'shop'.*'shpo'"):
        jl.load(tmp_path / "run", strict=True)(row)
    pd.DataFrame([row]).to_csv(tmp_path / "new.csv", index=False)
    predict = ("predict", tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "scores.csv")
    assert "lacks 'shop'" in command(*predict, status=2).err
    assert "'shpo'" in command(*predict, "--allow-missing", "--strict", status=2).err


def test_a_json_key_that_first_comes_in_a_later_file_is_read_or_named(train, tmp_path):
    (tmp_path / "days").mkdir()
    (tmp_path / "days" / "1.jsonl").write_text('{"click": 1, "shop": "a"}\n{"click": 0, "shop": "b"}\n' * 5001)
    (tmp_path / "days" / "2.jsonl").write_text('{"click": 1, "shop": "a", "late": "x"}\n' * 3)
    assert re.search("'late'.*--categorical", train(None, name="days"))
    train(None, "--categorical", "late", name="days")
    assert ids_of(tmp_path, "late") == ["x"]


def test_a_file_without_a_header_takes_names_or_positions(train, tmp_path):
    text = "".join(f"{SHOP[n]},{n % 7},{CLICK[n]}\n" for n in range(ROWS))
    assert "--columns" in train(text, status=2)
    train(text, "--label", "column_3", "--ignore", "column_2")
    assert features_in(tmp_path).fields == ["column_1"]
    train(text, "--columns", "shop,size,click")
    assert features_in(tmp_path).fields == ["shop", "size"]
    assert jl.load(tmp_path / "run").evaluate(tmp_path / "rows.csv")["rows"] == ROWS


DAYS = pd.date_range("2024-05-06", periods=ROWS // 2).repeat(2)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *(
            ("ts", DAYS.strftime(spelling))
            for spelling in ("%m/%d/%Y", "%d-%m-%Y %H:%M", "%d %b %Y", "%b %d, %Y", "%Y%m%d.0")
        ),
        *((name, DAYS.as_unit("s").asi8) for name in ("request_ts", "logged_at", "created")),
    ],
)
@pytest.mark.parametrize("ignored", [False, True])
def test_dates_in_any_usual_spelling_divide_the_rows(name, cells, ignored):
    frame = pd.DataFrame({"click": CLICK, "shop": SHOP, name: cells})
    features = Features.fit(
        frame, valid_from="2024-05-21", **({"time_column": name, "ignore": name} if ignored else {})
    )
    assert (
        len(features.encode(frame, split="train"))
        == len(features.encode(frame.drop(columns="click"), split="train"))
        == 30
    )


def test_dates_whose_day_and_month_could_be_swapped_need_their_format(train, tmp_path):
    rows = {"click": CLICK, "day": [f"{1 + n // 4:02}/05/2024" for n in range(ROWS)]}
    train(rows, *re.search(r"as in (--time-column .*);", train(rows, status=2))[1].replace("'", "").split())
    assert features_in(tmp_path).fields == ["day", "day (weekday)"]


def test_a_printed_list_keeps_items_that_hold_separators(tmp_path):
    frame = pd.DataFrame({"click": CLICK, "tags": [["Paris, TX"], ["New York", "a|b"]] * 20})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    assert sorted(Features.fit(tmp_path / "rows.csv").ids()["id"].to_pylist()) == ["New York", "Paris, TX", "a|b"]


def test_a_label_by_position_is_checked_and_a_missing_weight_is_named(command, train, tmp_path):
    train("".join(f"{CLICK[n]},{n % 2},{SHOP[n]}\n" for n in range(ROWS)), "--label", "column_1")
    job = ("train", "ctr", "--train", tmp_path / "rows.csv", "--init", tmp_path / "run", "--out", tmp_path / "next")
    assert "--label is column_2" in command(*job, "--label", "column_2", status=2).err
    train({"click": CLICK, "shop": SHOP, "w": 2}, "--weight", "w")
    with pytest.raises(jl.JaglineError, match="lacks 'w'"):
        jl.load(tmp_path / "run", strict=True).evaluate(pd.DataFrame({"click": CLICK, "shop": SHOP}))


def test_whole_numbers_are_read_alike_with_marks_between_their_thousands(tmp_path):
    frame = pd.DataFrame({"click": CLICK, "price": np.arange(ROWS) + 0.25, "visits": np.arange(ROWS) // 2 * 99_001})
    frame.assign(visits=frame["visits"].map("{:,}".format)).to_csv(tmp_path / "rows.csv", index=False)
    assert Features.fit(tmp_path / "rows.csv").fingerprint == Features.fit(frame).fingerprint


def test_a_bare_positive_means_the_same_in_a_log_that_is_sorted_by_its_label():
    def labels(stars, positive):
        rows = pa.table({"stars": np.repeat(stars, 100_000), "shop": ["a"] * 100_000 * len(stars)})
        features = Features.fit(rows, label="stars", positive=positive)
        return features.encode(rows.take([0, 100_000])).collate(range(2))["label"].tolist()

    assert labels([1, 5], "4") == [0, 1]
    with pytest.raises(jl.JaglineError, match="'=4' or --positive '>=4'"):
        labels([5, 4], "4")
    assert labels([5, 4], "=4") == [0, 1]
    assert labels([5, 4], ">=4") == [1, 1]


def test_a_candidates_id_is_no_date():
    rows = [{"candidate": 1_700_000_000 + number, "click": number % 2} for number in range(50)]
    assert not any("weekday" in name for name in Features.fit(rows).fields)


def test_a_raw_export_takes_booleans_as_pandas_and_spreadsheets_write_them(train, tmp_path):
    train({"premium": CLICK > 0, "click": CLICK})
    jl.export(tmp_path / "run", tmp_path / "raw", raw=True)
    cells = ["True", "False", "true", "FALSE"]
    (found,) = open_session(tmp_path / "raw/model.onnx").run(["score"], {"premium": np.array(cells, object)})
    assert found == pytest.approx(jl.load(tmp_path / "run")([{"premium": cell} for cell in cells])["score"], abs=1e-6)
    assert found[0] != found[1]
