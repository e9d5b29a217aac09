"""LightGBM's `.query` files, and libsvm rows that are a table of numbers."""

import gzip
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jagline as jl
from jagline.features import Features
from jagline.formats import input_files

LIBSVM = "2 1:0.5 7:3\n0 1:0.25\n\n# a comment\n1 7:2.5\n0 1:0.75 7:1\n3 1:2 7:4\n"
TABLE = "2\t0.5\t3\n0\t0.25\t0\n1\t0\t2.5\n0\t0.75\t1\n3\t2\t4\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(**files):
    for name, text in files.items():
        (path := Path(name)).parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())


def groups_of(data, **options):
    rows = Features.fit(data, task="ranking", **options).encode(data)
    return pd.factorize(jl.take(rows, range(len(rows)))["group"].numpy())[0].tolist()


@pytest.mark.parametrize(
    ("data", "sizes", "text"),
    [
        ("a.txt", "a.txt.query", LIBSVM),
        ("a.txt.gz", "a.txt.query", LIBSVM),
        ("a.tsv.gz", "a.tsv.query.gz", TABLE),
        ("a.tsv.gz", "a.tsv.gz.query", "label\ta\tb\n" + TABLE),
    ],
)
def test_sizes_beside_a_file_give_its_groups_and_a_change_is_noticed(data, sizes, text):
    write(**{data: text, sizes: "2\r\n3\r\n"})
    assert groups_of(data) == [0, 0, 1, 1, 1]
    write(**{sizes: "1\n0\n3\n1"})
    assert groups_of(data) == [0, 1, 1, 1, 2]


def test_equal_files_keep_their_groups_apart_however_they_are_named(tmp_path):
    write(**{f"all/{name}.txt{end}": text for name in "ab" for end, text in (("", LIBSVM), (".query", "2\n3\n"))})
    for paths in ("all", "all/*", "all/*.txt", sorted(Path("all").iterdir()), f"file://{tmp_path}/all/*.txt"):
        assert groups_of(paths) == [0, 0, 1, 1, 1, 2, 2, 3, 3, 3]


def test_sizes_that_do_not_fit_are_refused_but_prediction_needs_none():
    write(**{"a.txt": LIBSVM})
    with pytest.raises(jl.JaglineError, match=r"line 1: the row has no qid.*sizes in a\.txt\.query"):
        groups_of("a.txt")
    for sizes, cause in {
        "2\n2": "add up to 4 rows, but a.txt has 5",
        "6": "add up to 6",
        "2\n-3": "line 2: '-3'",
    }.items():
        write(**{"a.txt.query": sizes})
        with pytest.raises(jl.JaglineError, match=cause):
            groups_of("a.txt")
    write(**{"a.txt.query": "2\n3", "new.txt": "1:0.5\n7:2\n", "new.txt.query": "9"})
    assert len(Features.fit("a.txt", task="ranking").encode("new.txt")) == 2
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.txt")
        archive.write("a.txt.query")
    with pytest.raises(jl.JaglineError, match="unpack it first"):
        groups_of("a.zip")


def test_a_skipped_row_moves_no_other_into_another_group():
    write(**{"a.txt": LIBSVM.replace("0 1:0.25", "oops 1:0.25"), "a.txt.query": "2\n3"})
    assert groups_of("a.txt", skip_bad_rows=True) == [0, 1, 1, 1]
    write(**{"a.txt": LIBSVM.replace("1:0.25", "1:oops")})
    with pytest.raises(jl.JaglineError, match=r"line 2: '1:oops' is not index:value.*value$"):
        groups_of("a.txt", skip_bad_rows=True)


def test_libsvm_rows_of_a_few_numbers_are_a_table_and_those_of_ids_are_not():
    values = np.random.default_rng(0).random((300, 2)).round(2) * (np.arange(300) % 3 > 0)[:, None]
    lines = [" ".join(f"{index}:{value}" for index, value in zip((1, 7), row, strict=True) if value) for row in values]
    write(**{"a.txt": "".join(f"{row % 4} qid:{row // 5} {line}\n" for row, line in enumerate(lines))})
    Features.fit("a.txt", task="ranking").save("saved")
    features, table = Features.load("saved"), pd.DataFrame(values, columns=["feature_1", "feature_7"])
    assert features.fields == list(table) and len(features.layout.buckets) == 2
    wanted = features.batch(table)["index"].tolist()
    assert features.batch("a.txt")["index"].tolist() == wanted and len(set(map(tuple, wanted))) > 10
    with pytest.warns(match="does not know: 'feature_9'"):
        assert features.batch({"line": f"{lines[1]} 9:1"})["index"].tolist() == wanted[1:2]
    assert Features.fit("a.txt", task="ranking", ignore="feature_1").fields == ["feature_7"]
    write(**{"ids.txt": "".join(f"{row % 4} qid:{row // 5} {row % 7}:1\n" for row in range(50))})
    assert Features.fit("ids.txt", task="ranking").fields == Features.fit("a.txt", positive="2").fields == ["features"]


@pytest.mark.parametrize("paths", ["all", "all/a.txt", "all/*"])
def test_lightgbms_other_files_are_named_and_are_no_rows(paths, capsys):
    write(**{"all/a.txt": LIBSVM, "all/a.txt.weight": "1\n2\n1\n1\n1\n", "all/a.txt.init": "0\n" * 5})
    assert [file.name for file in input_files(paths)] == ["all/a.txt"]
    assert re.search(r"a\.txt\.weight is not read .*--weight\n.*a\.txt\.init is not read", capsys.readouterr().err)
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("all/a.txt.weight")
    with pytest.raises(jl.JaglineError, match="unpack it first"):
        list(input_files("a.zip"))
