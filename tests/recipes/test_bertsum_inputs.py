"""From the user's files to stores."""

import csv
import gzip
import hashlib
import json
import shutil
import tarfile
import textwrap

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from bertsum_samples import WORDS, documents, story, write_jsonl
from pyarrow import feather
from tiny_encoders import tiny_encoder

import jagline as jl
from jagline.formats import reading_as
from jagline.pipeline._packing import pack as pack_with
from jagline.pipeline._packing import prepare
from jagline.recipes import Data
from jagline.recipes.bertsum import recipe
from jagline.recipes.bertsum._packing import split_sentences

ROWS = [*documents(3), {"text": 'The café "Nord" shut on Friday; nobody, it seems, knew.', "summary": "Café shut."}]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("bert"), words=WORDS)


@pytest.fixture
def pack(encoder, tmp_path):
    def run(*paths, out="store", **options):
        options = recipe.Options(encoder=str(encoder), **options)
        return pack_with(recipe, [str(path) for path in paths], tmp_path / out, options, None)

    return run


def rows_of(store, without=("id",)):
    return pa.Table.from_batches(store.batches()).drop_columns(list(without)).to_pylist()


def write_stories(folder, rows, names=None, encoding="utf-8"):
    folder.mkdir()
    for name, row in zip(names or range(len(rows)), rows, strict=True):
        (folder / f"{name}.story").write_text(story(row), encoding)
    return folder


def write_separated(path, header, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *(row.values() for row in ROWS)])
    return path


def test_every_format_gives_the_same_rows(pack, tmp_path):
    expected = rows_of(pack(write_jsonl(tmp_path / "a.jsonl", ROWS)))
    assert expected[3]["sentences"] == [ROWS[3]["text"]]
    stories = write_stories(tmp_path / "stories", ROWS)
    with tarfile.open(tmp_path / "stories.tgz", "w:gz") as archive:
        archive.add(stories, "cnn")
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "part-1")
    (tmp_path / "part-0").write_bytes((tmp_path / "a.parquet").read_bytes())
    (tmp_path / "lines.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    shard = [
        {"src": [line.split() for line in row["sentences"]], "tgt": [row["reference"].split()]} for row in expected
    ]
    (tmp_path / "shard.json").write_text(json.dumps(shard, indent=1))
    pq.write_table(pa.Table.from_pylist(shard), tmp_path / "shard.parquet")
    for path in [
        stories,
        write_stories(tmp_path / "windows", ROWS, encoding="cp1252"),
        write_separated(tmp_path / "a.csv", ["article", "highlights"]),
        write_separated(tmp_path / "b.csv", ["Text", "Summary"], "cp1252", delimiter=";"),
        write_separated(tmp_path / "c.txt", ["Document", "Abstract"], "utf-16", delimiter="\t"),
        *(
            tmp_path / name
            for name in ("stories.tgz", "a.parquet", "part-0", "part-1", "lines.gz", "shard.json", "shard.parquet")
        ),
    ]:
        assert rows_of(pack(path)) == expected, path


def test_a_list_of_sentences_is_one_document_however_it_was_saved(pack, tmp_path):
    frame = pd.DataFrame({"text": [["It's late, she said", "We left"], ["Rain"]], "summary": ["We left.", "Rain."]})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    for name in ("a.parquet", "a.csv"):
        assert [row["sentences"] for row in rows_of(pack(tmp_path / name))] == frame.text.tolist()
    frame = frame.assign(text=[[["We", "left"], ["Rain"]]] * 2)
    frame.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(jl.JaglineError, match="line 2: text is a list of lists.*JSON Lines"):
        pack(tmp_path / "a.csv")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    assert pack(tmp_path / "a.jsonl")[0]["sentences"] == ["We left", "Rain"]


@pytest.mark.parametrize("between", ["\t", ","])
def test_a_table_with_unknown_columns_is_not_taken_for_prose(pack, tmp_path, between):
    (path := tmp_path / "a.txt").write_text("".join(f"{row['text']}{between}{row['summary']}\n" for row in ROWS[:3]))
    with pytest.raises(jl.JaglineError, match="a.txt has no column named 'text'.*--columns.*for prose, put spaces"):
        pack(path)
    with reading_as(columns=["text", "summary"]):
        assert [row["reference"] for row in rows_of(pack(path))] == [row["summary"] for row in ROWS[:3]]
    path.write_text(path.read_text().replace(between, " "))
    assert len(pack(path)) == 1


def test_one_known_name_makes_a_header(pack, tmp_path):
    (tmp_path / "a.csv").write_text("article,en,2020\nIt rained.,en,1\n")
    assert pack(tmp_path / "a.csv")[0]["sentences"] == ["It rained."]


def test_columns_with_other_names_can_be_named(pack, tmp_path):
    path = write_separated(tmp_path / "a.csv", ["long", "short"])
    with pytest.raises(jl.JaglineError, match="a.csv has no column.*--text-column"):
        pack(path)
    assert pack(path, text_column="long", summary_column="short")[0]["reference"] == ROWS[0]["summary"]


@pytest.mark.parametrize("name", ["bare.csv", "bare.txt"])
def test_a_table_without_a_header_by_names_or_by_positions(pack, tmp_path, name):
    rows = [{"text": "Порт снова открыли, говорит «Вестник»", "summary": "Порт открыт"}, *ROWS[:2]]
    expected = rows_of(pack(write_jsonl(tmp_path / "a.jsonl", rows)))
    with (tmp_path / name).open("w", encoding="cp1251", newline="") as file:
        csv.writer(file).writerows(row.values() for row in rows)
    with reading_as(encoding="cp1251", columns=["text", "summary"]):
        assert rows_of(pack(tmp_path / name)) == expected
    with reading_as(encoding="cp1251"):
        assert rows_of(pack(tmp_path / name, text_column="column_1", summary_column="column_2")) == expected
    headed = write_separated(tmp_path / name, ["long", "short"])
    assert len(pack(headed, text_column="column_1", summary_column="column_2")) == len(ROWS)


def write_pairs(root, folders=("Articles", "Summaries"), names=("{}.txt", "{}.txt")):
    """Two topics, whose files have the same names."""
    for number, row in enumerate(ROWS):
        for folder, name, text in zip(folders, names, row.values(), strict=True):
            (topic := root / folder / f"topic{number // 2}").mkdir(parents=True, exist_ok=True)
            (topic / name.format(number % 2)).write_text(text)
    return root


def test_twin_folders_are_paired_by_name(pack, tmp_path):
    expected = rows_of(pack(write_jsonl(tmp_path / "a.jsonl", ROWS)))
    news = write_pairs(tmp_path / "News Summary", ("News Articles", "Summaries"))
    other = write_pairs(tmp_path / "other", ("docs", "gold"), ("doc{}.txt", "{}_summary.md"))
    archives = [shutil.make_archive(tmp_path / name, "zip", other, name) for name in ("gold", "docs")]
    whole = shutil.make_archive(tmp_path / "news", "gztar", news)
    for paths in ([news], [news / "Summaries", news / "News Articles"], [whole], archives):
        assert rows_of(pack(*paths)) == expected, paths
    alone = rows_of(pack(news / "News Articles"))
    assert [row["reference"] for row in alone] == [""] * len(ROWS)


def test_unpaired_files_are_said_and_unclear_folders_refused(pack, tmp_path, capsys):
    news = write_pairs(tmp_path / "news", ("long", "Summaries"))
    (news / "Summaries/topic0/0.txt").rename(news / "Summaries/topic0/9.txt")
    assert [row["reference"] for row in rows_of(pack(news))] == ["", *(row["summary"] for row in ROWS[1:])]
    said = capsys.readouterr().err
    assert f"documents with no summary of the same name: 1, such as {news}/long/topic0/0.txt" in said
    assert f"summaries with no document of the same name: 1, such as {news}/Summaries/topic0/9.txt" in said
    shutil.copytree(news / "long", news / "titles")
    with pytest.raises(jl.JaglineError, match="of long or of titles beside it; give that folder and just the one"):
        pack(news)
    assert len(pack(news / "long", news / "Summaries")) == len(ROWS)


def test_a_folder_of_summaries_can_be_named_and_a_renamed_one_is_read_again(encoder, tmp_path):
    def references(**options):
        options = recipe.Options(encoder=str(encoder), **options)
        return [row["reference"] for row in rows_of(prepare(recipe, Data(train=[str(news)]), options).train_in_full)]

    news = write_pairs(tmp_path / "news", ("long", "summaries"))
    assert references() == [row["summary"] for row in ROWS]
    (news / "summaries").rename(news / "short")
    with pytest.raises(jl.JaglineError, match="no document in .* has a summary.*--summary-folder"):
        references()
    assert references(summary_folder="short") == [row["summary"] for row in ROWS]


def test_a_table_without_rows_is_not_packed(pack, tmp_path):
    for content in ("", "text,summary\n"):
        (tmp_path / "a.csv").write_text(content)
        with pytest.raises(jl.JaglineError, match=r"a\.csv holds no documents"):
            pack(tmp_path / "a.csv")


def test_a_bad_row_is_named_and_can_be_skipped(pack, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    path.write_text(path.read_text() + '{"text": \n')
    with pytest.raises(jl.JaglineError, match="a.jsonl, line 5.*--skip-bad-rows"):
        pack(path)
    assert len(pack(path, skip_bad_rows=True)) == len(ROWS)


def test_no_part_of_a_highlight_reaches_the_article(pack, tmp_path):
    (tmp_path / "a.story").write_bytes(b"One.\r\n\r\n@highlight\r\n\r\nTwo. Three\r\n\r\n@highlight\r\n\r\nFour")
    row = pack(tmp_path / "a.story")[0]
    assert (row["id"], row["sentences"], row["reference"]) == ("a.story", ["One."], "Two.\nThree\nFour")


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Li joined the U.S. Army on Jan. 3.", "Why?", "Nobody knows."],
        ['"We missed it," she said.', '"But we will be back.'],
        ["He called it “a disgrace.”", "Then he left."],
    ],
)
def test_sentences_keep_their_spelling(sentences):
    assert split_sentences(" ".join(sentences), "en") == sentences


def test_a_line_break_ends_a_sentence_unless_the_paragraph_was_wrapped():
    sentences = split_sentences(documents(1, sentences=12)[0]["text"], "en")
    assert len(sentences) == 12
    for width in (60, 72, 80):
        wrapped = "A title\n" + textwrap.fill(" ".join(sentences), width)
        assert split_sentences(wrapped, "en") == ["A title", *sentences]
    unpunctuated = [sentence.rstrip(".") for sentence in sentences]
    assert split_sentences("\n".join(unpunctuated), "en") == unpunctuated


def test_the_oracle_comes_after_filtering_and_truncation(pack, tmp_path):
    sentences = [
        "Mayor vote tax law.",
        "Boat rope wind gull tide sand mayor vote tax law.",
        "Boat rope wind gull tax law.",
        "Pier net sail mast wave boat.",
        "Mayor vote tax law boat rope.",
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": " ".join(sentences), "summary": sentences[0]}])

    def oracle(**options):
        row = pack(path, oracle_sentences=1, **options)[0]
        return [number for number, taken in zip(row["eligible"], row["oracle"], strict=False) if taken]

    assert oracle(min_words=1) == [0]
    assert oracle() == oracle(oracle="exhaustive") == oracle(max_tokens=32, windows=True) == [4]
    assert oracle(max_sentences=3) == oracle(max_tokens=32) == [1]
    assert oracle(max_sentences=3, max_words=6) == [2]


def test_lowercasing_changes_the_tokens_and_not_the_text(tmp_path):
    cased = str(tiny_encoder(tmp_path / "roberta", "roberta", WORDS))

    def row(text, **options):
        path = write_jsonl(tmp_path / "a.jsonl", [{"text": text}])
        return pack_with(recipe, [str(path)], tmp_path / "store", recipe.Options(encoder=cased, **options), None)[0]

    lowered = row("Boat ROPE.", lowercase=True)
    assert lowered["sentences"] == ["Boat ROPE."]
    assert lowered["tokens"] == row("boat rope.")["tokens"] != row("Boat ROPE.")["tokens"]


def test_the_store_is_the_same_on_any_number_of_cores(pack, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", documents(1100, sentences=2))
    stores = []
    for cores in ("1", "2"):
        monkeypatch.setenv("LOKY_MAX_CPU_COUNT", cores)
        stores.append(pack(path, out=cores))
    one, two = ([shard.read_bytes() for shard in sorted(store.path.glob("*.arrow"))] for store in stores)
    assert one == two
    assert [pa.ipc.open_file(shard).read_all().num_rows for shard in one] == [1100]


def test_mapping_files_split_one_folder_of_stories(pack, encoder, tmp_path, capsys):
    urls = [f"http://example.com/{number}" for number in range(7)]
    names = [hashlib.sha1(url.encode()).hexdigest() for url in urls]
    stories = write_stories(tmp_path / "stories", documents(6), names[:6])
    (tmp_path / "urls").mkdir()
    for split, some in (("train", urls[:3]), ("valid", urls[3:4]), ("test", urls[4:])):
        (tmp_path / "urls" / f"mapping_{split}.txt").write_text("\r\n".join(some))
    options = recipe.Options(encoder=str(encoder), mapping=tmp_path / "urls")
    setup = prepare(recipe, Data(train=[str(stories)], hold_out=True), options)
    assert len(setup.train) == 3
    assert [row["id"] for row in rows_of(setup.valid, ())] == [f"{names[3]}.story"]
    assert {row["id"] for row in rows_of(setup.test, ())} == {f"{name}.story" for name in names[4:6]}
    assert "1 of the 3 stories in" in capsys.readouterr().err
    assert pack(stories, mapping=tmp_path / "urls" / "mapping_test.txt").fingerprint == setup.test.fingerprint
    with pytest.raises(jl.JaglineError, match="no file in .* is named after a URL in .*mapping_test.txt"):
        pack(write_stories(tmp_path / "other", ROWS), mapping=tmp_path / "urls" / "mapping_test.txt")


def test_real_stories_and_shards(pack, real_data):
    for name, count in (("valid.tar.gz", 300), ("bertsum-shard.json", 6)):
        rows = rows_of(pack(real_data / "cnn" / name, windows=True, max_sentences=5))
        assert len(rows) == count
        assert all(row["reference"] and "@highlight" not in "".join(row["sentences"]) for row in rows)
        assert sum(any(row["oracle"]) for row in rows) > 0.8 * count


def test_a_table_under_a_title_is_not_taken_for_prose(pack, tmp_path):
    (tmp_path / "a.txt").write_text("News of May\n\ntext\tsummary\nThe cafe\u0301 shut.\tShut.\n")
    (row,) = rows_of(pack(tmp_path / "a.txt"))
    assert (row["sentences"], row["reference"]) == (["The caf\u00e9 shut."], "Shut.")
