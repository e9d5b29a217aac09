import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline import JaglineError
from jagline.formats import write_table

BATCHES = [
    {"id": ["=1+1", 'a,"b"\nc'], "score": np.float32([0.1, -2])},
    pa.record_batch({"id": ["@SUM(x)"], "score": np.float32([np.nan])}),
]


def test_csv_keeps_formulas_as_text_and_numbers_as_numbers(tmp_path):
    assert write_table(tmp_path / "out.CSV", BATCHES) == 3
    with (tmp_path / "out.CSV").open(newline="") as file:
        assert list(csv.reader(file)) == [["id", "score"], ["'=1+1", "0.1"], ['a,"b"\nc', "-2"], ["'@SUM(x)", "nan"]]


def test_csv_gives_signed_ids_back_and_tells_of_formulas(tmp_path, capsys):
    ids = ["-9001", "-1.5", "-1e+05", "+4712345678", "-Xk3_f-a", "@ann", "-", None]
    formulas = ["=A1", "-2+3", "+cmd|' /C calc'!A0", "-SUM(1)", "\t=1", "-1\n=1"]
    for cells, expected in [(ids, [cell or "" for cell in ids]), (formulas, ["'" + cell for cell in formulas])]:
        write_table(tmp_path / "out.csv", [{"id": cells, "n": range(len(cells))}])
        with (tmp_path / "out.csv").open(newline="") as file:
            assert [row["id"] for row in csv.DictReader(file)] == expected
        assert ("write .parquet or .jsonl" in capsys.readouterr().err) == (cells is formulas)


def test_json_lines_are_strict_json(tmp_path):
    write_table(tmp_path / "out.jsonl", BATCHES)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert rows == [{"id": "=1+1", "score": 0.1}, {"id": 'a,"b"\nc', "score": -2}, {"id": "@SUM(x)", "score": None}]


def test_parquet_keeps_types(tmp_path):
    write_table(tmp_path / "out.parquet", BATCHES)
    table = pq.read_table(tmp_path / "out.parquet")
    assert table["id"].to_pylist() == ["=1+1", 'a,"b"\nc', "@SUM(x)"] and table["score"].type == pa.float32()


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet", "out.xlsx"])
def test_a_failure_leaves_the_old_file(tmp_path, name):
    (tmp_path / name).write_text("old")
    with pytest.raises(JaglineError, match="from row 4|end it in .csv"):
        write_table(tmp_path / name, [*BATCHES, {"other": [1]}])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
