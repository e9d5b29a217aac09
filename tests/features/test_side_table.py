"""`SideTable`: reading a table by its key, and looking rows up."""

import json

import pandas as pd
import pyarrow as pa
import pytest

import jagline as jl
from jagline.features._side_table import SideTable, key_field_of, read_whole

USERS = pd.DataFrame({"User ID": [7, None, 9, None], "city": ["Oslo", "Rome", "Pisa", "Bern"]})


def read(data, key):
    name = (whole := read_whole(data, [key])).require(key)
    return SideTable.of(whole, key_field_of(whole, name), name)


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl", "frame", "arrow"])
def test_keys_match_as_ids_in_every_format(form, tmp_path):
    USERS.to_csv(tmp_path / "users.csv", index=False, sep=";")
    USERS.to_parquet(tmp_path / "users.parquet")
    USERS.to_json(tmp_path / "users.jsonl", orient="records", lines=True)
    given = {"frame": USERS, "arrow": pa.table(USERS)}.get(form, tmp_path / f"users.{form}")
    read(given, "user_id").save(tmp_path / "saved")
    table = SideTable.load(tmp_path / "saved")
    assert (table.key, table.keys.to_pylist()) == ("User ID", ["7", "9"])
    rows = table.find(pa.array(["9.0", "", "7", "8", "NULL"]))
    assert table.take(rows)["city"].to_pylist() == ["Pisa", None, "Oslo", None, None]


def test_a_repeated_key_is_named(tmp_path):
    (tmp_path / "users.csv").write_text("user,age\n5,1\n7,2\n8,3\n7.0,4\n5,5\n")
    with pytest.raises(jl.JaglineError, match="has the user '7' in lines 3 and 5, and 1 more repeats"):
        read(tmp_path / "users.csv", "user")


def test_a_header_of_words_is_known_above_words(tmp_path):
    (tmp_path / "shops.csv").write_text("shop,city\nnorth,oslo\nsouth,rome\n")
    assert len(read(tmp_path / "shops.csv", "shop")) == 2
    (tmp_path / "bare.csv").write_text("1,2.5\n2,3.5\n")
    with pytest.raises(jl.JaglineError, match="no header line; add one"):
        read(tmp_path / "bare.csv", "shop")


def test_codes_keep_their_zeros_and_namibia_its_key():
    assert read([{"shop": "007"}, {"shop": "123"}], "shop").find(pa.array(["7"])).tolist() == [0]
    assert read([{"code": "NO"}, {"code": "NA"}], "code").find(pa.array(["NA"])).tolist() == [1]


def test_files_may_differ_in_their_types_and_columns(tmp_path):
    pd.DataFrame({"item": [1], "price": [2.5]}).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.jsonl").write_text(json.dumps({"item": "2", "Price": 3, "tags": ["x", "y"]}) + "\n")
    (tmp_path / "c.jsonl").write_text(json.dumps({"item": "3", "tags": None}) + "\n")
    table = read(tmp_path, "item")
    assert table.columns["price"].to_pylist() == ["2.5", "3", None]
    assert table.columns["tags"].to_pylist() == [None, ["x", "y"], None]
