import bz2
import gzip
import io
import lzma
import os
import subprocess
import sys
import tarfile
import zipfile

import pyarrow as pa
import pytest

from jagline import JaglineError
from jagline.formats import input_files, read_lines

TEXT = "".join(f"line {number} of São Paulo's café, 5 €\n" for number in range(3000))
COMPRESSORS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def texts(paths):
    return [file.read_text() for file in input_files(paths)]


def tar_of(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zip_of(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def test_folders_and_globs_are_read_in_natural_order_without_markers(tmp_path):
    for name in ["part-10", "part-2", "sub/part-1", "_SUCCESS", ".part-2.crc", "README.md"]:
        saved(tmp_path / "data" / name, name.encode())
    assert texts(tmp_path / "data") == ["part-2", "part-10", "sub/part-1"]
    assert texts([f"{tmp_path}/data/**/part-*"]) == ["part-2", "part-10", "sub/part-1"]
    assert texts([tmp_path / "data/sub", tmp_path / "data/part-2"]) == ["sub/part-1", "part-2"]
    assert texts(f"{tmp_path}/data/**") == texts(tmp_path / "data")


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent.csv", "does not exist"), ("*.tsv", "no file matches"), ("empty", "no data files"), ("pipe", "is a pipe")],
)
def test_a_path_without_data_is_named(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(JaglineError, match=message) as caught:
        texts(tmp_path / name)
    assert name in str(caught.value)


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_compression_is_recognised_by_content(tmp_path, kind):
    packed = COMPRESSORS[kind](TEXT.encode())
    assert texts(saved(tmp_path / "data.txt", packed + packed)) == [TEXT + TEXT]


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_cut_compressed_file_is_named(tmp_path, kind):
    with pytest.raises(JaglineError, match=r"cut\.bin is cut short or damaged"):
        texts(saved(tmp_path / "cut.bin", COMPRESSORS[kind](TEXT.encode())[:-20]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_numbered_lines(tmp_path, encoding, line_end):
    lines = TEXT.split("\n")[:150]
    (file,) = input_files(saved(tmp_path / "data.txt", line_end.join(["", *lines]).encode(encoding)))
    chunks = list(read_lines(file, block_bytes=101))
    assert [line for chunk in chunks for line in chunk.columns["line"].to_pylist()] == lines
    assert [number for chunk in chunks for number in chunk.lines] == list(range(2, 152))


@pytest.mark.parametrize("pack", [tar_of, lambda members: gzip.compress(tar_of(members)), zip_of])
def test_archives_are_read_without_writing_their_members(tmp_path, pack):
    large = b"0123456789abcde\n" * 600_000
    members = {"../a.txt": b"one", "b/._hidden": b"no", "b/c.gz": gzip.compress(b"two"), "d.txt": large}
    path = saved(tmp_path / "in" / "archive", pack(members))
    files = list(input_files(path))
    assert [file.name for file in files] == [f"{path}/{name}" for name in ("../a.txt", "b/c.gz", "d.txt")]
    assert [file.read_text() for file in files] == ["one", "two", large.decode()]
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


@pytest.mark.parametrize(("pack", "size"), [(tar_of, 1024), (tar_of, 1100), (tar_of, 1700), (zip_of, 100)])
def test_a_cut_archive_is_not_taken_for_a_shorter_one(tmp_path, pack, size):
    with pytest.raises(JaglineError, match="archive is cut short or damaged"):
        texts(saved(tmp_path / "archive", pack({"a": b"x" * 300, "b": b"y" * 300})[:size]))


def test_a_spreadsheet_and_a_binary_file_get_a_remedy(tmp_path):
    with pytest.raises(JaglineError, match="save it as CSV"):
        texts(saved(tmp_path / "book.xlsx", zip_of({"[Content_Types].xml": b"<Types/>"})))
    with pytest.raises(JaglineError, match="not a text file"):
        texts(saved(tmp_path / "image", bytes([0, 0, 7, 9]) * 100))


def test_an_endless_line_is_refused(tmp_path):
    (file,) = input_files(saved(tmp_path / "long.gz", gzip.compress(b"a\n" + b"x" * (17 << 20), 1)))
    with pytest.raises(JaglineError, match=r"long\.gz, line 2: .* 16 MiB"):
        list(read_lines(file))


def test_a_file_that_unpacks_without_end_is_refused(tmp_path):
    (file,) = input_files(saved(tmp_path / "bomb", COMPRESSORS["zstd"](b"a\n" * (4 << 20)) * 100))
    with pytest.raises(JaglineError, match="bomb unpacks to over 500 times"), file.open() as stream:
        while stream.read(1 << 22):
            pass


def test_reading_files_does_not_import_torch():
    script = "import sys; from jagline.formats import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("kind", ["symbolic", "hard", "zip"])
def test_links_in_an_archive_are_counted_and_not_followed(tmp_path, capsys, kind):
    outside, absent, path = saved(tmp_path / "outside", b"outside"), tmp_path / "absent", tmp_path / "archive"
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            (link := zipfile.ZipInfo("link")).external_attr = 0o120777 << 16
            archive.writestr(link, str(outside))
            archive.writestr(zipfile.ZipInfo(str(absent)), "")
    else:
        with tarfile.open(path, "w") as archive:
            link = tarfile.TarInfo("link")
            link.type, link.linkname = tarfile.LNKTYPE if kind == "hard" else tarfile.SYMTYPE, str(outside)
            archive.addfile(link)
            archive.addfile(tarfile.TarInfo(str(absent)))
    assert [file.read_text() for file in input_files(path)] == [""] and not absent.exists()
    assert "are not followed: 1, such as link" in capsys.readouterr().err


def test_a_folder_named_like_a_licence_is_data(tmp_path):
    for name in ("license/a.txt", "passport/b.txt", "passport/LICENSE"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert [file.read_text() for file in input_files(tmp_path)] == ["license/a.txt", "passport/b.txt"]
