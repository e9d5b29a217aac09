"""Text in each encoding that is read without an option, and in others with `--encoding`."""

import bz2
import gzip
import io
import random

import numpy as np
import pyarrow as pa
import pytest

from jagline import JaglineError
from jagline.formats import InputFile, input_files, read_lines, read_table, reading_as

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
WESTERN = ["id,é\n1,2\n", "x,y\n€5,“a”\n", "ÅÄÖ,ßüé\n" * 3, "city,n\nMálaga,1\nZürich,2\n"]
RUSSIAN = "\n".join(["город,n", "Москва,1", "Тверь,0", ""])
JAPANESE = "label,text\n1,東京は晴れ。\n0,大阪\n"


def text_of(content, size=1 << 20):
    file = InputFile("file", lambda: pa.BufferReader(content))
    return [line for chunk in read_lines(file, block_bytes=size) for line in chunk.columns["line"].to_pylist()]


def read(path, **options):
    with reading_as(**options):
        return next(input_files(path)).read_text()


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_tiny_files_give_their_text_and_only_windows_1252_a_notice(encoding, capsys):
    for text in WESTERN if encoding == "cp1252" else [*WESTERN, RUSSIAN, JAPANESE, "😀😀,1\n"]:
        assert text_of(text.encode(encoding)) == text.splitlines()
        assert ("--encoding" in capsys.readouterr().err) == (encoding == "cp1252" and not text.isascii())


@pytest.mark.parametrize(
    ("text", "encoding"), [("é", "utf-16-le"), ("£,°,½\n", "cp1252"), (RUSSIAN, "utf-32-le"), ("a,b\0\n", "utf-8")]
)
def test_text_that_could_be_binary_is_refused_until_its_encoding_is_named(tmp_path, text, encoding):
    (path := tmp_path / "a.csv").write_bytes(text.encode(encoding))
    with pytest.raises(JaglineError, match="--encoding"):
        read(path)
    assert read(path, encoding=encoding) == text


def test_random_tables_give_their_text_in_every_encoding():
    rng = random.Random(0)
    western = ["Málaga", "Zürich", "São", "€5", "“hi”", "£9", "3.5", "a8f3c2", "user_7"]
    for trial in range(40):
        cells = [*rng.sample(western + ["Łódź", "東京", "Тверь", "😀"] * (trial % 2), 3), "0", "1"]
        rows = [["id", "city", "label"], *(rng.choices(cells, k=3) for _ in range(rng.choice([2, 30, 300])))]
        lines = list(map(rng.choice(",;\t\1").join, rows))
        for encoding in UNICODE if trial % 2 else [*UNICODE, "cp1252"]:
            assert text_of("\n".join(lines).encode(encoding)) == lines, encoding


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("size", [1000, 1 << 20])
@pytest.mark.parametrize("last", ["café,2", "ÿþ and café,2"])
def test_a_first_accent_may_come_late(encoding, size, last):
    assert text_of(("plain,1\n" * 50_000 + last).encode(encoding), size)[-2:] == ["plain,1", last]


@pytest.mark.parametrize("encoding", UNICODE)
def test_the_sample_may_end_within_a_character(encoding):
    for shift in range(4):
        lines = ["x" * shift + "é", *["😀東😀 قط,1"] * 8000]
        assert text_of("\n".join(lines).encode(encoding)) == lines


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8_r"),
        (JAPANESE, "shift_jis"),
        ("a,大阪\n", "shift_jis"),
        (JAPANESE, "gb18030"),
    ],
)
@pytest.mark.parametrize("top", ["", "plain,1\n" * 300_000], ids=["early", "late"])
def test_other_encodings_are_never_misread_in_silence(tmp_path, capsys, text, encoding, top):
    (path := tmp_path / "a.csv").write_bytes((top + text).encode(encoding))
    try:
        read(path)
        told = capsys.readouterr().err
    except JaglineError as error:
        told = str(error)
    assert "a.csv" in told and "--encoding" in told
    assert read(path, encoding=encoding) == top + text and not capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["iso2022_jp", "utf-16-be", "utf-16", "utf-8-sig", "cp037"])
def test_a_named_encoding_need_not_extend_ascii(tmp_path, capsys, encoding):
    text = "a,b\n" if encoding == "cp037" else JAPANESE
    (path := tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read(path, encoding=encoding) == text and not capsys.readouterr().err


@pytest.mark.parametrize("named", ["cp1251", "utf-16-le", "cp037"])
@pytest.mark.parametrize("encoding", ["ascii", "utf-8", "utf-8-sig", "utf-16"])
def test_a_named_encoding_gives_way_to_unicode(tmp_path, encoding, named):
    text = "a,b\n" if encoding == "ascii" else RUSSIAN
    (path := tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read(path, encoding=named) == text


@pytest.mark.parametrize("top", ["plain,1\n" * 40_000, "plain,1\n" * 300_000, "ID3001\1a\n"], ids=len)
def test_a_named_encoding_gives_way_to_utf_8_whatever_lies_above_the_first_accent(tmp_path, top):
    (path := tmp_path / "a.csv").write_bytes((top + "é").encode())
    assert read(path, encoding="cp1251") == top + "é"


@pytest.mark.parametrize("named", [None, "cp1251"])
@pytest.mark.parametrize("stored", [bytes, gzip.compress, bz2.compress])
def test_bytes_that_break_the_encoding_are_placed(tmp_path, stored, named):
    (path := tmp_path / "a.csv").write_bytes(stored("é,1\n".encode() * 20_000 + b"caf\xe9,2\n" + b"a,3\n" * 600_000))
    with pytest.raises(JaglineError, match=r"not valid utf-8 at byte 100,004, in .*caf.*--encoding"):
        read(path, encoding=named)


def test_a_file_that_is_read_twice_gets_one_notice(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_bytes("city,n\nMálaga,1\n".encode("cp1252"))
    for _ in range(2):
        with reading_as():
            assert [len(chunk) for file in input_files([path, path]) for chunk in read_table(file)] == [1, 1]
        assert capsys.readouterr().err.count("is read as Windows-1252: 'álaga,1'") == 1


def test_binary_files_are_refused_and_a_stray_nul_is_not():
    np.save(array := io.BytesIO(), np.arange(100))
    for content in (
        random.Random(0).randbytes(5000),
        bytes(100),
        array.getvalue(),
        np.arange(100, dtype=np.int32).tobytes(),
    ):
        with pytest.raises(JaglineError, match="file is not a text file"):
            text_of(content)
    assert text_of(b"a,b\0\n" + b"c,dd\n" * 30) == ["a,b\0", *["c,dd"] * 30]
