"""The default `HoldOut` sets rows aside before the preprocessor is fitted, however the preprocessor reads them."""

from dataclasses import dataclass
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch import nn

import jagline as jl
from jagline.features import FeatureOptions
from jagline.formats import read_lines, read_table
from jagline.pipeline._packing import prepare
from jagline.recipes import Data, FeaturePreprocessor, HoldOut, Preprocessor, Recipe, Task

WORDS = [f"w{number}" for number in range(200)]


@dataclass(frozen=True)
class NoOptions:
    pass


@dataclass
class ByChunks(Preprocessor):
    """Encodes each row as whether `fit` has seen its word."""

    seen: list[str]

    @classmethod
    def fit(cls, source):
        return cls(list(cls.words(source)))

    def encode(self, source):
        words = list(self.words(source))
        yield pa.record_batch(
            {"number": [int(word[1:]) for word in words], "seen": [word in self.seen for word in words]}
        )

    @staticmethod
    def words(source):
        return (word for chunk in source.chunks(["word"]) for word in chunk.text("word").to_pylist())


class ByTables(ByChunks):
    @staticmethod
    def words(source):
        chunks = (chunk for file in source.files() for chunk in read_table(file, expected=["word"]))
        return (word for chunk in chunks for word in chunk.text("word").to_pylist())


class ByLines(ByChunks):
    @staticmethod
    def words(source):
        lines = (line for file in source.files() for chunk in read_lines(file) for line in chunk.text("line"))
        return (word for line in lines if (word := line.as_py()) != "word")


class ByFiles(ByChunks):
    @staticmethod
    def words(source):
        return (file.read_text().split()[-1] for file in source.files())


class FittedByFiles(ByChunks):
    @classmethod
    def fit(cls, source):
        return cls([word for file in source.files() for word in file.read_text().split()])


class Nothing(Task):
    loss = None

    def build_model(self):
        return nn.Identity()


def prepared(preprocessor, path, options=None, hold_out=HoldOut, **data):
    options = options or NoOptions()
    parts = {"Options": type(options), "preprocessor": preprocessor, "task": Nothing, "hold_out": hold_out}
    recipe = Recipe.from_parts(preprocessor.__name__, summary="", **parts)
    return prepare(recipe, Data(train=[str(path)], hold_out="valid" not in data, **data), options)


def assert_divided_before_fitting(setup):
    train, valid = (pa.Table.from_batches(store.batches()).to_pydict() for store in (setup.train, setup.valid))
    assert sorted(train["number"] + valid["number"]) == list(range(len(WORDS)))
    assert 10 <= len(valid["number"]) <= 30 and all(train["seen"]) and not any(valid["seen"])


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "words.csv").write_text("word\n" + "\n".join(WORDS))
    return path


@pytest.mark.parametrize("preprocessor", [ByChunks, ByTables, ByLines])
def test_the_preprocessor_has_not_seen_the_held_out_rows(preprocessor, table):
    assert_divided_before_fitting(prepared(preprocessor, table))


def test_files_of_several_formats_are_divided(tmp_path):
    pq.write_table(pa.table({"word": WORDS[:100]}), tmp_path / "1.parquet")
    (tmp_path / "2.jsonl").write_text("".join(f'{{"word": "{word}"}}\n' for word in WORDS[100:]))
    assert_divided_before_fitting(prepared(ByChunks, tmp_path))


def test_features_have_not_seen_the_held_out_ids(tmp_path):
    (path := tmp_path / "log.csv").write_text("label,user\n" + "".join(f"{n % 2},u{n}\n" for n in range(200)))
    setup = prepared(FeaturePreprocessor, path, FeatureOptions(min_count=1))
    assert len(setup.train) + len(setup.valid) == 200
    assert len(jl.take(setup.valid, range(len(setup.valid)))["index"].values.unique()) == 1  # the unknown id's row


def test_whole_files_are_held_out_as_the_refusal_advises(tmp_path):
    class Files(HoldOut):
        whole_files = True

    for word in WORDS:
        (tmp_path / f"{word}.txt").write_text(word)
    with pytest.raises(jl.JaglineError, match="Pass --valid, or --epochs; .* whole_files = True"):
        prepared(ByFiles, tmp_path)
    assert_divided_before_fitting(prepared(ByFiles, tmp_path, hold_out=Files))
    (valid := tmp_path.with_name("valid.txt")).write_text("w1")
    assert len(prepared(ByFiles, tmp_path, valid=[str(valid)]).train) == len(WORDS)


def test_a_fit_that_reads_around_the_division_is_refused(table):
    with pytest.raises(jl.JaglineError, match="can be held out"):
        prepared(FittedByFiles, table)


def test_too_few_rows_are_refused(tmp_path):
    (path := tmp_path / "words.csv").write_text("word\nw1\n")
    with pytest.raises(jl.JaglineError, match="too few to hold some out"):
        prepared(ByChunks, path)


def test_a_run_that_was_fitted_on_all_rows_is_resumed_on_them(table):
    older = SimpleNamespace(settings={"training": {"lr": 1}, "setup": {"preprocessor": ""}})
    assert jl.take(prepared(ByChunks, table, resumed=older).valid, [0])["seen"].all()
    newer = SimpleNamespace(settings=older.settings | {"setup": prepared(ByChunks, table).settings})
    assert_divided_before_fitting(prepared(ByChunks, table, resumed=newer))
