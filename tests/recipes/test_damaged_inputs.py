"""Every parser of ours, on seeded mutations of a valid file and on random bytes: rows, or a JaglineError.

Parquet and the tables beneath these readers are also covered in tests/formats.
"""

import gzip
import io
import json
import random
import struct
import tarfile
import zipfile
from functools import partial

import pytest

from jagline import JaglineError
from jagline.cli._main import with_config_file
from jagline.features._sparse import read_feature_index
from jagline.features._spelling import Spelling
from jagline.formats import BadRows, input_files, read_table
from jagline.formats._sparse import read_sparse, sparse_format
from jagline.interactions._catalog import Collector
from jagline.interactions._categories import read_categories
from jagline.interactions._examples import ExampleReader
from jagline.interactions._logs import EventReader
from jagline.interactions._options import LogOptions
from jagline.interactions._reading import ChunkReader, Reading
from jagline.recipes import Source
from jagline.recipes.bertsum._documents import read_documents, story_names
from jagline.recipes.bertsum._options import DocumentInputs
from jagline.recipes.classify._options import ExampleInputs
from jagline.recipes.classify._reading import read_rows
from jagline.recipes.classify._rows import Form, ReadSettings
from jagline.recipes.narrative._design import LABELS, StoryReading
from jagline.recipes.narrative._options import Options as StoryOptions
from jagline.recipes.narrative._stories import PlainStories, read_stories

TRIALS = 50
PIECES = [
    *(bytes([byte]) for byte in b"\"',;:|\t\n\r{}[]\\\0\x07\xff\xc3 #-.019a"),
    *(b"null", b"[]", b"{}", b"\\ud83d", b"1e999", b"9" * 30, b"\xef\xbb\xbf", b"\xcc\x81", b"\n\n", b"[" * 50),
]


def file_at(path):
    return next(input_files(path))


def tables(path, skip):
    return [len(chunk) for file in input_files(path) for chunk in read_table(file, bad_rows=BadRows(skip=skip))]


def sparse(path, skip):
    chunks = read_sparse(file_at(path), sparse_format(file_at(path)) or "libsvm", bad_rows=BadRows(skip=skip))
    return [chunk.labels("label") for chunk in chunks]


def interactions(path, skip):
    source = Source(paths=[str(path)], options=LogOptions(skip_bad_rows=skip))
    reading = Reading(source=source, inputs=source.options)
    reader = ChunkReader(reading)
    events, examples = EventReader(Collector(), reader.cells), ExampleReader(Collector(), reader.cells, reading)
    _, parts = reader.chunks()
    return [list(examples.from_chunk(part) if part.kind == "rows" else events.from_chunk(part)) for part in parts]


def categories(path, skip):
    return list(read_categories(file_at(path), LogOptions(), Spelling(), BadRows(skip=skip)))


def documents(path, skip):
    found = read_documents(Source(paths=[str(path)], options=DocumentInputs(skip_bad_rows=skip)), DocumentInputs())
    return ["".join([*document.text, *document.summary]).encode() for document in found]


def stories(path, skip, labels=("calm",)):
    reading = StoryReading(task="plutchik", labels=list(labels), context=2, max_tokens=32, tokenizer="")
    source = Source(options=StoryOptions(skip_bad_rows=skip))
    found = read_stories(file_at(path), source, reading, vocabulary=9, plain=PlainStories("none"))
    return [struct.pack("i", node.line) + (node.sentence + node.character).encode() for s in found for node in s.nodes]


def examples(path, skip, beside=None):
    for name, content in (beside or {}).items():
        (path.parent / name).write_bytes(content)
    reading = ReadSettings.of(Form(max_words=9), Source(options=ExampleInputs(skip_bad_rows=skip)))
    return list(read_rows([str(path.parent / "images-idx3" if "images-idx3" in (beside or {}) else path)], reading))


def tar_of(content):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("a.csv")).size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()[:2048]


def zip_of(content):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.csv"), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


TABLE = b"a,b\n1,x\n2,y\n"
IMAGES, IDX_LABELS = struct.pack(">4I8B", 0x803, 2, 2, 2, *range(8)), struct.pack(">2I2B", 0x801, 2, 0, 1)
PIXELS = "".join(f"{row % 2},200,{row},{'7,' * 13}7\n" for row in range(3))
NOTES = {"Al": {"app": True, "emotion": {"a": {"plutchik": ["joy:3"]}}}}
ANNOTATIONS = json.dumps({"s": {"partition": "dev", "lines": {"1": {"text": "Al ran.", "characters": NOTES}}}})
# A file's name, the reader, and valid content.
CASES = [
    ("array.json", tables, '[{"a": 1, "b": ["x"]},\n{"a": {"c": 2}}]'),
    ("utf16.csv", tables, TABLE.decode().encode("utf-16")),
    ("table.gz", tables, gzip.compress(TABLE, mtime=0)),
    ("table.tar", tables, tar_of(TABLE)),
    ("table.zip", tables, zip_of(TABLE)),
    ("libsvm", sparse, "1 qid:7 3:1 17:0.25 # a\n0 qid:7 2:1e-3\n"),
    ("libffm", sparse, "1 0:3:1 4:17:0.25\n0 1:2:1\n"),
    ("feed", sparse, "1\t42\tu\td\t3:1\t17:0.25\n0\t42\tv\te\t2:1\n"),
    ("feature-index", lambda path, skip: read_feature_index(path), "city\aparis\t17\nage\a9\t3\n"),
    ("job.toml", lambda path, skip: with_config_file(["train", "ctr", "--config", str(path)]), 'a = [1]\nb = "c"\n'),
    ("log.csv", interactions, "user,item,date,genres\nu,7,2020-01-02,a|b\nu,8,2020-01-03 10:00,['c']\n"),
    ("log.txt", interactions, "user item time\nu 7 1\nu 8 2\n"),
    ("ratings.dat", interactions, "1::7::4::1500000000\n1::8::3::1500000001\n"),
    ("sequences", interactions, "# users\nu1 7 8 9\nu2 8 7\n"),
    ("rows.csv", interactions, "history,item,label\n7 8,9,1\n\"['7', '9']\",8,0\n"),
    ("paddle", interactions, "7 8;1 2;9;1;1\n7;1;8;2;0\n"),
    ("items.json", categories, '{"7": ["a", ["b"]], "8": 3}'),
    ("metadata", categories, "{'asin': '7', 'categories': [['a', 'b']]}\n{'asin': 8}\n"),
    ("movies.dat", categories, "7::A (1990)::a|b\n8::B::c\n"),
    ("a.story", documents, "It rained.\n\n@highlight\n\nRain\n"),
    ("documents.txt", documents, 'id,text,summary\n1,"It rained, hard.",Rain.\n'),
    ("shard.json", documents, '[{"src": [["it", "rained"], ["so"]], "tgt": [["rain"]]}]'),
    ("urls.txt", lambda path, skip: story_names(path), "http://example.com/a\n" + "0a" * 20 + ".story\n"),
    ("nodes.csv", stories, "story,line,sentence,character,calm\na,1,Al ran.,Al,1\na,2,Bo sat.,Bo,\n"),
    ("packed.tsv", stories, "id\ttext\tlabels\na__sent1\tAl ran.//None//Al\tcalm\n"),
    ("stories.jsonl", stories, '{"sentences": ["Al ran.", "Bo sat."], "characters": [["Al"], ["Bo"]]}\n'),
    ("stories.txt", stories, 'Al ran. "Stop," he said.\n\nBo sat.\n'),
    ("annotations.json", partial(stories, labels=LABELS["plutchik"]), ANNOTATIONS),
    ("images-idx3", partial(examples, beside={"labels-idx1": IDX_LABELS}), IMAGES),
    ("labels-idx1", partial(examples, beside={"images-idx3": IMAGES}), IDX_LABELS),
    ("cifar.bin", examples, (b"\1" + bytes(range(256)) * 12) * 2),
    ("pixels.csv", examples, "label," + ",".join(f"p{place}" for place in range(16)) + "\n" + PIXELS),
    ("bare-pixels.csv", examples, PIXELS),
    ("pixel-lists.csv", examples, "label,pixels\n1,0 9 8 7\n0,1 2 3 4\n"),
    ("list.txt", partial(examples, beside={"a.png": b"?"}), "a.png 1\na.png 0\n"),
    ("texts.csv", examples, 'id,text,label\n1,"good, this",yes\n2,bad,no\n'),
]


def damaged(valid, rng):
    if rng.random() < 0.1:
        return valid[: rng.choice([0, 4])] + rng.randbytes(rng.randrange(200))
    content = bytearray(valid)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(content) + 1), rng.randrange(len(valid))
        removed = rng.choice([0, 0, 1, 1, 2, 5, 12, len(content)])
        content[at : at + removed] = rng.choice([b"", valid[other : other + 12], *rng.sample(PIECES, 3)])
    return bytes(content)


@pytest.mark.parametrize(("name", "read", "valid"), CASES, ids=[case[0] for case in CASES])
def test_damage_ends_in_a_result_or_an_error_that_names_the_file(tmp_path, name, read, valid):
    path, rng = tmp_path / name, random.Random(name)
    valid = valid if isinstance(valid, bytes) else valid.encode()
    path.write_bytes(valid)
    assert read(path, False)
    for trial in range(TRIALS):
        path.write_bytes(content := damaged(valid, rng))
        try:
            read(path, trial % 2 == 1)
        except JaglineError as error:
            assert str(tmp_path) in str(error), content
        except Exception as error:
            error.add_note(f"the file holds {content!r}")
            raise
