"""Ids and lists, as the programs that save them spell them."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from jagline import JaglineError
from jagline.features._samples import ColumnSample
from jagline.features._spelling import EARLIER_SPELLING, Spelling, guess_separator, separator_of
from jagline.formats import MemoryRows, read_table


def chunk_of(cells):
    return next(read_table(MemoryRows(pa.table({"c": cells})).file()))


def lists(cells, separators=","):
    return Spelling().lists(chunk_of(cells), "c", separators).to_pylist()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[(cell, "3") for cell in ("3", " 3.0", "3.0e+00", "3.e+00", "3.000000000000000000e+00")],
        *[
            ("1e+05", "100000"),
            ("1.2345678E7", "12345678"),
            ("-1.2e+07", "-12000000"),
            ("1e+11", "100000000000"),
            ("7.", "7"),
        ],
        *[(cell, cell) for cell in ("1e5", "12345e67", "007", "2.5", "1.25e+01", "Nan", "NA")],
        *[(cell, "") for cell in ("\\N", "NULL", "nan", "<NA>")],
        ("Sa\u0303o\u00a0Paulo", "São Paulo"),
    ],
)
def test_ids(cell, expected):
    assert Spelling().ids(chunk_of([cell]), "c").to_pylist() == [expected]


@pytest.mark.parametrize(
    "cell", ["7.31204E+17", "1.2E+11", "1.23E+10", "1.2345679e+08", "1.23457e+06", "7.312040000000000000e+17", 2.0**60]
)
def test_ids_that_lost_digits_are_refused(cell):
    with pytest.raises(JaglineError, match="lost digits") as error:
        Spelling().ids(chunk_of([cell]), "c")
    assert "--skip-bad-rows" not in str(error.value)
    with pytest.raises(JaglineError, match="lost digits"):
        lists([[cell]])
    assert len(EARLIER_SPELLING.ids(chunk_of([cell]), "c")) == 1


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        (["t", "f"], ["true", "FALSE", "1", "Yes", "other"], ["t", "f", "t", "t", "other"]),
        (["Y", "N", ""], ["true", "n"], ["Y", "N"]),
        (["True", "False", "unknown"], ["true", "f", "unknown"], ["True", "False", "unknown"]),
        (["t", ""], ["True", "false"], ["t", "f"]),
        (["0", "1"], ["true", "N"], ["1", "0"]),
        (["0", "1", "2"], ["true"], ["true"]),
        (["None", "NA", "Gold"], ["None", "NA"], ["None", ""]),
        (["M", "F"], ["false", "F"], ["false", "F"]),
        (["0530017", "4100220"], ["530017", "530017.0", "x1", ""], ["0530017", "0530017", "x1", ""]),
        (["007", "07", "7"], ["7", "07"], ["7", "07"]),
        (["NA", "US"], ["NA", "None"], ["", ""]),
        (["NA", "US", ""], ["NA", "None"], ["NA", ""]),
    ],
)
def test_later_cells_are_read_as_training_spelt_them(training, later, expected):
    assert Spelling.of(pa.array(training)).normalize(pa.array(later)).to_pylist() == expected


PRINTERS = {
    "python": str,
    "tuple": lambda items: str(tuple(items)),
    "json": json.dumps,
    "indented": lambda items: json.dumps(items, indent=2),
    "compact": lambda items: json.dumps(items, separators=",:"),
    "numpy": lambda items: str(np.array(items)),
    "numpy repr": lambda items: repr(np.array(items)),
    "numpy scalars": lambda items: str(list(np.array(items))),
    "postgres": lambda items: "{" + ",".join(json.dumps(item, ensure_ascii=False) for item in items) + "}",
    "r": lambda items: "c(" + ", ".join(map(json.dumps, items)) + ")",
}


@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize("pool", [range(95, 112), ["oat milk", "it's", 'a "b"', "x, y", "é😀", "[z]", "p|q", "b"]])
def test_printed_lists_give_their_items(printer, pool):
    rng = random.Random(0)
    expected = [rng.choices(pool, k=length) for length in (3, 0, 1, 2, 40, 1, 5)]
    cells = list(map(PRINTERS[printer], expected))
    sample = ColumnSample.of(chunk_of(cells), "c")
    for separators in {separator_of(sample), guess_separator(sample), "|", " "}:
        assert lists(cells, separators) == [list(map(str, items)) for items in expected]


@pytest.mark.parametrize(
    ("cell", "separators", "expected"),
    [
        ("{112,107}", " ", ["112", "107"]),
        ("[oat milk, tea]", ",", ["oat milk", "tea"]),
        ("[oat milk]", ",", ["oat milk"]),
        ("WrappedArray(a, b)", "|", ["a", "b"]),
        ("tensor([1, 2], dtype=torch.int32)", "|", ["1", "2"]),
        ("[1.0, nan, None, 2.0]", ",", ["1", "None", "2"]),
        ("[[1, 2], [3]]", ",", ["1", "2", "3"]),
        ("'a','b'", ",", ["a", "b"]),
        ("109^111 7", "^ ", ["109", "111", "7"]),
        ("(no genres listed)", "|", ["(no genres listed)"]),
        ("[PAD]|a|[PAD]", "|", ["[PAD]", "a", "[PAD]"]),
        ("[PAD] a [PAD]", " ", ["[PAD]", "a", "[PAD]"]),
        ("['wait ... what', 'b']", ",", ["wait ... what", "b"]),
        ("\\N", "|", []),
        ("character(0)", ",", []),
        ("{0a1b2c3d-0000-4000-8000-0123456789ab}", ",", ["0a1b2c3d-0000-4000-8000-0123456789ab"]),
        ("{a}|{b}", "|", ["{a}", "{b}"]),
    ],
)
def test_lists(cell, separators, expected):
    assert lists([cell], separators) == [expected]


@pytest.mark.parametrize(
    "cell",
    [
        str(np.arange(2000)),
        repr(np.arange(2000)),
        str(np.array(["a"] * 2000)),
        "[1, 2, 3, ...",
        "[1, 2, ...]",
        "[1, 2, 3",
    ],
)
def test_a_list_that_was_cut_is_refused(cell):
    with pytest.raises(JaglineError, match="was cut when it was saved"):
        lists([cell])


@pytest.mark.parametrize(
    "cells", [["{campaign}", "{ad}"], ['{"a": 1, "b": 2}'] * 2, ["(none)", "(not set, yet)"], ["[0,10]", "(10,20]"]]
)
def test_single_values_in_brackets_are_no_lists(cells):
    assert guess_separator(ColumnSample.of(chunk_of(cells * 30), "c")) == ""


def test_a_range_among_rs_lists_is_refused():
    with pytest.raises(JaglineError, match="join each list's items with '|'"):
        lists(["c(1, 5)", "1:4"])
    assert lists(["1|5", "1|2|3|4"], "|") == [["1", "5"], ["1", "2", "3", "4"]]
