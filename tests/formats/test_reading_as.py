"""`reading_as`, and columns named by their position."""

import zipfile

import pytest

from jagline import JaglineError
from jagline.formats import input_files, read_table, reading_as
from jagline.formats._cache import cached


def chunks_of(path, **options):
    return [chunk for file in input_files(path) for chunk in read_table(file, **options)]


def columns_of(path, **options):
    (chunk,) = chunks_of(path, **options)
    assert chunk.has_header
    return {name: chunk.text(name).to_pylist() for name in chunk.columns}


@pytest.mark.parametrize("header", [None, True, False])
def test_given_names_apply_to_text_without_a_header(tmp_path, header):
    (path := tmp_path / "a.csv").write_text("ann,hat\nbob,cap\n")
    with reading_as(columns=["user", "item"]):
        assert columns_of(path, header=header) == {"user": ["ann", "bob"], "item": ["hat", "cap"]}


def test_a_real_header_is_kept(tmp_path):
    (later := tmp_path / "later.csv").write_text("Item,User\nhat,ann\n")
    (side := tmp_path / "side.csv").write_text("sku,genre,price\nhat,wool,3\n")
    with reading_as(columns=["user", "item"]):
        assert columns_of(later) == {"Item": ["hat"], "User": ["ann"]}
        assert list(columns_of(side, expected=["sku", "genre"])) == ["sku", "genre", "price"]


def test_a_wrong_count_of_names_and_both_remedies(tmp_path):
    (path := tmp_path / "a.csv").write_text("ann,hat\nbob,cap\n")
    right = {"user": ["ann", "bob"], "item": ["hat", "cap"]}
    with reading_as(columns=["click", "user", "item"]):
        with pytest.raises(JaglineError, match=r"rows of 2 cells, but --columns names 3.*first line"):
            chunks_of(path)
        with reading_as(columns=["user", "item"]):
            assert columns_of(path) == right
        path.write_text("user,item\n" + path.read_text())
        assert columns_of(path) == right


def test_options_reach_the_members_of_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "1,Москва\n0,Тверь\n".encode("cp1251"))
    with reading_as(encoding="Windows-1251", columns=["click", "city"]):
        assert columns_of(tmp_path / "a.zip") == {"click": ["1", "0"], "city": ["Москва", "Тверь"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "klingon"}, "not a known text encoding"),
        ({"encoding": "base64"}, "not a known text encoding"),
        ({"columns": ["a", "a"]}, "twice"),
        ({"columns": ["a", ""]}, "name 2 of --columns is empty"),
        ({"columns": "a,b"}, "not one string"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises(JaglineError, match=message), reading_as(**options):
        pass


def test_options_are_part_of_the_cache_key(tmp_path):
    (path := tmp_path / "a.csv").write_text("1,2\n")

    def entry(**options):
        with reading_as(**options):
            return cached(path, {}, lambda folder: None, what="a test")

    assert entry() == cached(path, {}, lambda folder: None, what="a test")
    assert entry(encoding="cp1251") == entry(encoding="windows-1251")
    assert len({entry(), entry(encoding="cp1251"), entry(columns=["a", "b"]), entry(columns=["b", "a"])}) == 4


def test_positions_name_the_columns_of_any_table(tmp_path):
    (path := tmp_path / "a.csv").write_text("user,item,column_1\n1,2,3\n")
    (chunk,) = chunks_of(path)
    assert [chunk.find(f"column_{number}") for number in range(5)] == [None, "column_1", "item", None, None]


def test_a_position_is_one_key_in_all_chunks_of_json(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1, "b": 2}\n{"b": 3, "a": 4}\n{"a": 5, "c": 66}\n')
    assert [chunk.find("column_2") for chunk in chunks_of(path, block_bytes=17)] == ["b", "b", None]
