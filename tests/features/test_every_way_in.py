"""Random tables score alike from CSV, JSON lines, Parquet of either float width, frames, dicts and an export."""

import json
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jagline as jl

WORDS = ["a", "NA", "São Paulo", "x,y", 'say "hi"', "007", "7", "日本", "true"]


def random_table(seed, rows=150):
    rng = np.random.default_rng(seed)

    def some(values):
        return [None if rng.random() < 0.15 else value for value in values]

    return pa.table(
        {
            "click": rng.integers(2, size=rows),
            "share": some((rng.integers(10, size=rows) / 10).tolist()),
            "amount": some((rng.lognormal(size=rows) * 10.0 ** rng.integers(-3, 6)).tolist()),
            "visits": some(rng.integers(-3, 40, rows).tolist()),
            "shop_id": some(rng.integers(5, 12, rows).tolist()),
            "word": some(rng.choice(WORDS, rows).tolist()),
            "member": some((rng.random(rows) < 0.5).tolist()),
            "tags": some(rng.choice(list("pqrs"), rng.integers(4)).tolist() for _ in range(rows)),
            "image": some(rng.normal(size=(rows, 3)).tolist()),
            "time": some(pd.to_datetime(rng.integers(1.7e9, 1.71e9, rows), unit="s").to_pydatetime()),
        }
    )


def ways_in(table, folder):
    rows, frame = table.to_pylist(), table.to_pandas()  # in which whole numbers beside a missing one become floats
    narrow = {pa.float64(): pa.float32(), pa.list_(pa.float64()): pa.list_(pa.float32())}
    pq.write_table(table, folder / "wide.parquet")
    pq.write_table(
        table.cast(pa.schema({f.name: narrow.get(f.type, f.type) for f in table.schema})), folder / "narrow.parquet"
    )
    pd.DataFrame(rows).to_csv(folder / "rows.csv", index=False)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    respelt = [row | {"word": row["word"] and f" {unicodedata.normalize('NFD', row['word'])} "} for row in rows]
    files = [folder / name for name in ("wide.parquet", "narrow.parquet", "rows.csv", "rows.jsonl")]
    return files, [table, frame, pl.from_arrow(table), rows, respelt]


@pytest.mark.parametrize("seed", range(4))
def test_random_tables_score_alike_through_every_way_in(tmp_path, seed):
    files, in_memory = ways_in(table := random_table(seed), tmp_path)
    run = jl.train("ctr", train=files[seed], out=tmp_path / "run", epochs=2, hidden="8", init_std=0.3)
    models = [jl.load(run, strict=True)]
    if seed == 1:
        jl.export(run, tmp_path / "export")
        models.append(jl.load(tmp_path / "export"))
    expected = np.asarray(models[0](files[seed])["score"])
    assert len(set(expected)) == len(table)
    for model in models:
        for rows in (*files, *in_memory):
            np.testing.assert_allclose(model(rows)["score"], expected, atol=1e-5, err_msg=str(rows)[:80])
        singly = [model(row)["score"][0] for row in table.slice(0, 20).to_pylist()]
        np.testing.assert_allclose(singly, expected[:20], atol=1e-5)
