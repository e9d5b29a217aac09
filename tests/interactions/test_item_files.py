"""The files of `--items`, which give items their categories."""

import json

import pytest
from interaction_logs import categories_of, read, sequences, write

import jagline as jl
from jagline.interactions._histories import HistoryRows

ITEM_FILES = {
    "map": '{"i1": ["a", "b"], "i2": "c", "i3": [], "other": ["z"]}',
    "indented map": json.dumps({"i1": ["a", "b"], "i2": ["c"]}, indent=1),
    "movies.csv": 'movieId,title,genres\ni1,"One, The",a|b\ni2,Two,c\ni3,Three,(no genres listed)\n',
    "movies.dat": "i1::One, The::a|b\ni2::Two::c\n",
    "long": "Item ID\tCategory\ni1\ta\ni2\tc\ni1\tb\n",
    "lists in cells": "id,categories\ni1,\"['a', 'b']\"\ni2,['c']\n",
    "other printed lists": "id,categories\ni1,\"{a,b}\"\ni2,['c' nan]\n",
    "amazon, python": "{'asin': 'i1', 'title': \"it's\", 'categories': [['a'], ['a', 'b']]}\n"
    "{'asin': 'i2', 'categories': [['c']]}\n{'asin': 'i3'}\n",
    "amazon, json": '{"asin": "i1", "categories": [["a"], ["a", "b"]]}\n{"asin": "i2", "categories": [["c"]]}\n',
}


@pytest.mark.parametrize("layout", ITEM_FILES)
def test_every_layout_of_items_gives_the_same_categories(tmp_path, layout):
    log = write(tmp_path, sequences())
    write(tmp_path, ITEM_FILES[layout], "items")
    assert categories_of(read(log, items=tmp_path / "items")) == {"i1": ["a", "b"], "i2": ["c"]}
    if layout != "long":
        assert categories_of(read(log, items=tmp_path / "items", categories="last")) == {"i1": ["b"], "i2": ["c"]}
    if layout not in ("movies.dat", "lists in cells", "other printed lists"):
        assert categories_of(read(tmp_path)) == {"i1": ["a", "b"], "i2": ["c"]}


def test_metadata_is_never_run(tmp_path):
    write(tmp_path, f"{{'asin': 'i1', 'categories': open({str(tmp_path / 'ran')!r}, 'w')}}\n", "meta")
    with pytest.raises(jl.JaglineError, match="meta, line 1: this is not a record of plain values"):
        read(write(tmp_path, sequences()), items=tmp_path / "meta")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "items", ['{"7": %s}' % ("[" * 40 + "]" * 40), "{'asin': 0x%s}" % ("f" * 5000)], ids=["deep", "long"]
)
def test_item_files_past_a_limit_are_refused(tmp_path, items):
    with pytest.raises(jl.JaglineError, match=r"items.*limit"):
        read(write(tmp_path, "1 7 8 9\n2 8 7\n"), items=write(tmp_path, items, "items"))


@pytest.mark.parametrize("pattern", ["i{0}\tFilm {0}\t{1}", "i{0},The film,{1},1999"])
def test_a_table_of_items_needs_no_header(file, pack, tmp_path, pattern):
    log = [file(sequences(), "log.txt"), "--items", file(pattern.format(*row) for row in enumerate(["a|b", "c", "a"]))]
    assert "--category-column column_" in pack(*log, status=2)[0]
    said, _ = pack(*log, "--category-column", "column_3")
    assert "not used: 'column_2'" in said
    assert categories_of(HistoryRows.of(jl.Store(tmp_path / "store"))) == {"i0": ["a", "b"], "i1": ["c"], "i2": ["a"]}


@pytest.mark.parametrize("text", ["item,price,genres\ni1,3,a", "{'asin': 'i1', 'price': 3, 'categories': ['a']}"])
def test_what_a_file_of_items_leaves_out_is_said(file, pack, text):
    said, _ = pack(file(sequences(), "log.txt"), "--items", file([text]))
    assert "data.csv that are not used: 'price'" in said and "warning: 1 of 30 items have categories" in said


@pytest.mark.parametrize("text", ["item,genres\n7,a\n42,b\n310,a", '{"7": "a", "42": "b", "310.0": "a"}'])
def test_items_that_lost_their_zeros_are_found(file, pack, tmp_path, text):
    assert "3 of 3 items have" in pack(file(["ann 007 042", "bob 310 007 042"], "log.txt"), "--items", file([text]))[0]
    assert categories_of(HistoryRows.of(jl.Store(tmp_path / "store"))) == {"007": ["a"], "042": ["b"], "310": ["a"]}
