"""Random tables, with every kind of column in its usual spellings, are read alike by every way in and every recipe."""

import csv
import json
import unicodedata
from datetime import UTC, datetime

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jagline as jl
from jagline.features import Features
from jagline.interactions._histories import HistoryRows

pytestmark = pytest.mark.usefixtures("without_rank_graphs")

WORDS = ["a", "São Paulo", "x,y", 'say "hi"', "007", "7", "日本", "true"]
TAGS = ["p", "q", "oat milk", "é", "it's"]
IDS = {"plain": str, "float": "{}.0".format, "exponent": "{:.6e}".format}
LISTS = {
    "bar": lambda items: "|".join(map(str, items)),
    "caret": lambda items: "^".join(map(str, items)),
    "comma": lambda items: ", ".join(map(str, items)),
    "python": str,
    "json": lambda items: json.dumps(items, indent=1),
    "braces": lambda items: "{" + ",".join(map(str, items)) + "}",
    "scalars": lambda items: str(list(np.array(items))),
}
NUMBER_LISTS = LISTS | {
    "numpy": lambda items: str(np.array(items, int)),
    "spaces": lambda items: " ".join(map(str, items)),
}
TIMES = {
    "iso": str,
    "hours": lambda moment: moment.strftime("%Y-%m-%d %-H:%M"),
    "us": lambda moment: moment.strftime("%-m/%-d/%Y %-I:%M %p"),
    "digits": lambda moment: moment.strftime("%Y%m%d%H%M"),
    "seconds": lambda moment: str(int(moment.replace(tzinfo=UTC).timestamp())),
    "millis": lambda moment: str(int(moment.replace(tzinfo=UTC).timestamp() * 1000)),
    "serial": lambda moment: f"{moment.replace(tzinfo=UTC).timestamp() / 86_400 + 25_569:.8f}",
}


def random_columns(rng, rows):
    """Each column's typed values, and how a text file spells one."""

    def picks(pool):
        return [pool[number] for number in rng.integers(len(pool), size=rows)]

    def lists(pool):
        return [[pool[number] for number in rng.integers(len(pool), size=rng.integers(4))] for _ in range(rows)]

    def moments(step):
        return [
            datetime.fromtimestamp(step * count, UTC).replace(tzinfo=None)
            for count in rng.integers(1.7e9 / step, 1.71e9 / step, rows).tolist()
        ]

    columns = {
        "share": ((rng.integers(10, size=rows) / 10).tolist(), str),
        "amount": ((rng.lognormal(size=rows) * 10.0 ** rng.integers(-3, 6)).tolist(), str),
        "visits": (picks([*range(-3, 20), 2**24, 2**24 + 1]), str),
        "word": (picks(WORDS), lambda word: unicodedata.normalize("NFC", word)),
        "zip": (picks([530_017, 10_022, 4_100_220]), "{:07}".format),
        "image": (rng.normal(size=(rows, 3)).tolist(), str),
        "signup_date": (moments(86_400), lambda moment: moment.strftime("%Y%m%d")),
        "long_codes": (
            [rng.integers(1000, 1009, 30).tolist() for _ in range(rows)],
            lambda items: repr(np.array(items)),
        ),
        "float_codes": (lists([1, 20, 300]), lambda items: str(np.array(items, float))),
        "tuple_codes": (lists(list("abc")), lambda items: str(tuple(items))),
        "r_id": (picks([100_000, 15_000_000, 3]), {100_000: "1e+05", 15_000_000: "1.5e+07", 3: "3"}.get),
        "city": (picks(["New York", "Oslo"]), lambda city: city.replace(" ", "\u00a0")),
        "seen": (lists(range(5, 12)), str),
        "item": (picks(range(5, 12)), str),
    }
    for no, yes in (("False", "True"), ("f", "t"), ("N", "Y")):
        columns[f"flag_{yes}"] = (picks([False, True]), (no, yes).__getitem__)
    columns |= {f"{name}_id": (picks(range(5, 12)), IDS[name]) for name in IDS}
    columns |= {f"{name}_tags": (lists(TAGS), spell) for name, spell in LISTS.items()}
    columns |= {f"{name}_codes": (lists(range(95, 105)), NUMBER_LISTS[name]) for name in ("numpy", "spaces", "scalars")}
    return columns | {f"{name}_datetime": (moments(60), spell) for name, spell in TIMES.items()}


def raw_feeds(session, spelt, typed):
    """The text file's own cells. ONNX cannot read dates from text, so those are given as seconds."""
    feeds = {}
    for port in session.get_inputs():
        cells, values = [row[port.name] for row in spelt], [row[port.name] for row in typed]
        if port.type == "tensor(string)":
            feeds[port.name] = np.array(cells, object)
        elif port.name == "image":
            feeds[port.name] = np.array([value or [np.nan] * 3 for value in values])
        else:
            seconds = [
                value.replace(tzinfo=UTC).timestamp() if isinstance(value, datetime) else np.nan for value in values
            ]
            feeds[port.name] = (
                pd.to_numeric(pd.Series(cells), errors="coerce").fillna(pd.Series(seconds)).to_numpy(float)
            )
    return feeds


@pytest.mark.parametrize(
    ("seed", "missing", "trained_on"), [(0, "", 0), pytest.param(1, "NULL", 0, marks=pytest.mark.long), (2, "NA", 1)]
)
def test_random_tables_score_alike_through_every_way_in(tmp_path, seed, missing, trained_on):
    rng = np.random.default_rng(seed)
    columns = random_columns(rng, count := 150)
    typed = [
        {name: None if rng.random() < 0.1 else values[row] for name, (values, _) in columns.items()}
        | {"click": row % 2}
        for row in range(count)
    ]
    spelt = [
        {name: missing if row[name] is None else spell(row[name]) for name, (_, spell) in columns.items()}
        | {"click": row["click"]}
        for row in typed
    ]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([spelt[0], *map(dict.values, spelt)])
    pq.write_table(table := pa.Table.from_pylist(typed), tmp_path / "rows.parquet")
    narrow = {pa.float64(): pa.float32(), pa.list_(pa.float64()): pa.list_(pa.float32())}
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in typed))
    files = [tmp_path / f"rows.{ending}" for ending in ("csv", "parquet", "jsonl")]
    respelt = [row | {"word": row["word"] and f" {unicodedata.normalize('NFD', row['word'])} "} for row in typed]
    ways = [
        *files,
        table.to_pandas(),
        pd.read_csv(files[0], dtype={"word": str}),
        pl.from_arrow(table),
        typed,
        spelt,
        respelt,
    ]
    ways.append(table.cast(pa.schema({field.name: narrow.get(field.type, field.type) for field in table.schema})))
    if trained_on:  # a typed column says nothing of how text would spell it
        ways = [way for way in ways if way is not spelt and way is not files[0] and way is not ways[4]]

    job = {"history": "seen:item", "steps": 2, "hidden": "8", "dim": 4, "init_std": 0.1}
    job |= {"model": "ensemble", "init_std": 1} if seed % 2 else {}
    run = jl.train("ctr", train=files[trained_on], out=tmp_path / "run", **job)
    features, models = Features.load(run.path), [jl.load(run, strict=True)]
    ids = features.ids().to_pandas().groupby("field")["id"].agg(set)
    assert {name: ids[f"{name}_tags"] for name in LISTS} == dict.fromkeys(LISTS, frozenset(TAGS))
    assert {"16777216", "16777217"} <= ids["visits (categorical)"]
    assert all(f"{name}_datetime (hour)" in features.fields for name in TIMES)
    expected = models[0](files[trained_on])["score"]
    assert len(set(expected)) > count - 3 and expected.std() > 0.02
    if not trained_on:
        jl.export(run, tmp_path / "export", raw=True)
        models.append(jl.load(tmp_path / "export"))
        session = onnxruntime.InferenceSession(tmp_path / "export" / "model.onnx")
        np.testing.assert_allclose(session.run(["score"], raw_feeds(session, spelt, typed))[0], expected, atol=1e-5)
    for model in models:
        for number, rows in enumerate(ways):
            np.testing.assert_allclose(model(rows)["score"], expected, atol=1e-5, err_msg=f"way {number}")
        np.testing.assert_allclose([model(row)["score"][0] for row in typed[:8]], expected[:8], atol=1e-5)


@pytest.mark.parametrize("seed", range(len(NUMBER_LISTS)))
def test_ctr_and_din_find_the_same_ids_lists_and_order_of_time(tmp_path, command, seed):
    rng = np.random.default_rng(seed)
    spell_id, spell_list, spell_time = (list(each.values())[seed % len(each)] for each in (IDS, NUMBER_LISTS, TIMES))
    items, minutes = rng.permutation(np.arange(100, 160)).tolist(), rng.choice(10**5, 60, replace=False)
    histories = [rng.choice(items[:9], rng.integers(1, 5)).tolist() for _ in items]
    moments = [
        datetime.fromtimestamp(1_699_999_980 + 60 * minute, UTC).replace(tzinfo=None) for minute in minutes.tolist()
    ]
    common = {"item": list(map(spell_id, items))}
    pd.DataFrame(common | {"history": map(spell_list, histories), "label": [0, 1] * 30}).to_csv(
        tmp_path / "rows.csv", index=False
    )
    pd.DataFrame(common | {"user": "u", "time": map(spell_time, moments), "label": 1}).to_csv(
        tmp_path / "log.csv", index=False
    )

    def read_by_din(name):
        command("pack", "din", tmp_path / f"{name}.csv", "--out", tmp_path / name)
        rows = HistoryRows.of(jl.Store(tmp_path / name))
        ids = np.array(rows.histories.catalog.ids.to_pylist(), int)
        return rows.store, [ids[each["items"]].tolist() for each in rows.histories.store]

    features = Features.fit(tmp_path / "rows.csv", history="history:item", min_count=1)
    ids = {row["row"]: int(row["id"]) for row in features.ids().to_pylist()}
    store, stored = read_by_din("rows")
    assert [
        [ids[row] for row in each] for each in features.batch(tmp_path / "rows.csv")["history_0"].tolist()
    ] == histories
    assert [stored[row["history"]][: row["position"]] for row in store] == histories

    command("pack", "ctr", tmp_path / "log.csv", "--out", tmp_path / "ctr")
    by_ctr = [items[row] for row in np.argsort([row["time"] for row in jl.Store(tmp_path / "ctr")])]
    assert read_by_din("log")[1] == [by_ctr] == [[items[row] for row in np.argsort(minutes)]]
