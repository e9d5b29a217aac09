"""Each kind of input file, as `jagline pack narrative` reads it."""

import gzip
import json
from itertools import count

import h5py
import numpy as np
import pandas as pd
import pytest
from tiny_encoders import tiny_encoder

import jagline as jl
from jagline.recipes._text import PretrainedEncoder
from jagline.recipes.narrative._design import LABELS
from jagline.recipes.narrative._graph import NARRATOR, appearances

TABLE = """story,line,sentence,character,calm,tense
a,1,Mia cooked soup.,Mia,1,0
a,2,"Then Tom came, late.",Tom,0,1
a,2,"Then Tom came, late.",Mia,0,0
b,1,Zoë slept.,Zoë,1,1
"""
OWN = ("--labels", "calm,tense")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"), words=["mia", "tom", "cooked", "soup", "ate"])


@pytest.fixture
def pack(tmp_path, command, encoder):
    numbers = count()

    def run(content, *options, name="input", status=0):
        path, out = tmp_path / name, tmp_path / f"store-{next(numbers)}"
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        result = command("pack", "narrative", path, "--out", out, "--encoder", encoder, *options, status=status)
        return result.err if status else list(map(jl.Store(out).__getitem__, range(len(jl.Store(out)))))

    return run


def nodes(story):
    return list(zip(story["line"], story["character"], strict=True))


def flags(story):
    return np.array(story["labels"]).tolist()


def names(story, task):
    return [{label for label, flag in zip(LABELS[task], row, strict=True) if flag == 1} for row in flags(story)]


def content(stories):
    return [(story["story"], nodes(story), story["tokens"], flags(story), str(story["edges"])) for story in stories]


def test_a_table_of_nodes(pack, encoder):
    first, second = pack(TABLE, *OWN, "--context", 1)
    assert nodes(first) == [(1, "Mia"), (2, "Tom"), (2, "Mia")] and flags(first) == [[1, 0], [0, 1], [0, 0]]
    assert np.array(first["edges"]).tolist() == [[0, 0, 1], [0, 0, 2], [0, 1, 2], [0, 2, 1], [0, 2, 2]]
    assert nodes(second) == [(1, "Zoë")] and not len(second["edges"])
    tokens, decode = first["tokens"][2], PretrainedEncoder(encoder).tokenizer.decode
    assert decode(tokens[first["splits"][2] :], skip_special_tokens=True) == "mia : mia cooked soup."


@pytest.mark.parametrize(
    "variant",
    [
        gzip.compress(TABLE.replace("\n", "\r\n").encode("utf-16")),
        ("My stories\n\n" + TABLE.replace(",", ";").replace("came;", "came,")).encode("cp1252"),
        TABLE.replace("story,line,sentence,character,calm", "Story ID,Line,Sentence,CHARACTER,Calm"),
        TABLE.replace("Mia cooked soup.,Mia", "Mia\u00a0cooked  soup.,Mia").replace("ë", "e\u0308"),
        "\n".join(TABLE.splitlines()[row] for row in (0, 2, 4, 3, 1)),
        'story,sentence,char,labels\na,Mia cooked soup.,Mia,{calm}\na,"Then Tom came, late.",Tom,c("tense")\n'
        "a,\"Then Tom came, late.\",Mia,[]\nb,Zoë slept.,Zoë,\"('calm', 'tense')\"\n",
        'id\tsentence\tchar\tlabels\na\tMia cooked soup.\tMia\tCalm\na\tThen Tom came, late.\tTom\t["tense"]\n'
        "a\tThen Tom came, late.\tMia\t\nb\tZoë slept.\tZoë\tcalm|tense\n",
        "x_id\tx_text\ttense\tcalm\na__sent1\tMia cooked soup.//No Context//Mia\t0\t1\n"
        "a__sent2\tThen Tom came, late.//Mia cooked soup.//Tom\t1\t0\n"
        "a__sent2\tThen Tom came, late.//Mia cooked soup.//Mia\t0\t0\nb__sent1\tZoë slept.//No Context//Zoë\t1\t1\n",
    ],
    ids=[
        "utf-16",
        "semicolons",
        "names",
        "spaces and accents",
        "shuffled",
        "printed lists",
        "label names",
        "packed text",
    ],
)
def test_other_spellings_of_the_table_give_the_same_graphs(pack, variant):
    assert content(pack(variant, *OWN)) == content(pack(TABLE, *OWN))


def test_json_lines_with_lists_of_labels_and_rows_without_flags(pack):
    rows = [{"story": 1, "sentence": "A.", "character": "Mia", "labels": labels} for labels in (["tense"], [])]
    assert flags(pack("\n".join(map(json.dumps, rows)), *OWN)[0]) == [[0, 1], [0, 0]]
    first, _ = pack(TABLE.replace("Tom,0,1", "Tom,,"), *OWN)
    assert flags(first) == [[1, 0], [-1, -1], [0, 0]] and first["labelled"] == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Tom,0,1", "Tom,0,maybe", "line 3: tense is 'maybe'"),
        ("Tom,0,1", "Tom,0,", "line 3: tense is empty"),
        ('late.",Mia', 'early.",Mia', "line 4: an earlier row gives sentence 2"),
        ("b,1,", "b,1.5,", "line 5: line must be the sentence's number"),
        ("Zoë slept.", "", "line 5: the sentence is empty"),
    ],
)
def test_a_bad_row_is_named_or_skipped(pack, old, new, message):
    assert message in pack(TABLE.replace(old, new), *OWN, status=2)
    assert sum(len(story["line"]) for story in pack(None, *OWN, "--skip-bad-rows")) == 3


def test_a_storys_id_is_read_as_any_id_is(pack):
    (story,) = pack("story,sentence\n7,Mia cooked.\n7.0,She ate.\n", "--task", "link")
    assert (story["story"], story["line"]) == ("7", [1, 2])
    assert "line 2: the story id is empty" in pack("story,sentence\nNULL,Mia cooked.\n", status=2)


def test_an_id_that_never_repeats_is_not_taken_for_the_story(pack):
    rows = "".join(f"{number},Mia ate.,Mia\n" for number in range(20))
    assert "id never repeats" in pack("id,sentence,character\n" + rows, status=2)
    assert len(pack("story,sentence,character\n" + rows)) == 20


def test_lists_in_a_table_of_stories_are_read_alike_from_any_format(pack, tmp_path):
    frame = pd.DataFrame({"sentences": [["Al ran, fast", "Bo sat"]], "characters": [["Al", "Bo"]]})
    frame.to_parquet(tmp_path / "a.parquet")
    for story in (*pack(frame.to_csv(index=False), name="a.csv"), *pack(None, name="a.parquet")):
        assert (story["sentence"], story["character"]) == (["Al ran, fast", "Bo sat"], ["Al", "Bo"])
    frame.assign(characters=[[["Cy", "Di"], []]]).to_parquet(tmp_path / "a.parquet")
    assert nodes(pack(None, name="a.parquet")[0]) == [(1, "Cy"), (1, "Di"), (2, "")]


def test_files_that_cannot_be_stories(pack):
    assert "for prose, put spaces" in pack("who\tsaid\nAl\tI ran.\nBo\tI sat.\n", status=2)
    assert "no column for sad" in pack(TABLE, "--labels", "calm,sad", status=2)
    assert "no column named 'sentences'" in pack("a,b\nx,y\n", name="other.csv", status=2)
    assert "there are no stories" in pack("\n", status=2)
    assert "--labels takes different names" in pack(TABLE, "--labels", "calm,Calm", status=2)
    assert "--task custom needs" in pack(TABLE, "--task", "custom", status=2)


def annotations(motives, emotions, partition="dev"):
    mia = {"app": True, "motiv": dict(enumerate(motives)), "emotion": dict(enumerate(emotions))}
    silent = {"app": True, "motiv": {}, "emotion": {}}
    lines = {
        "2": {"text": "Tom ate.", "characters": {"Mia": silent | {"app": False}, "Tom": silent}},
        "1": {"text": "Mia cooked soup.", "characters": {"Mia": mia}},
    }
    return json.dumps({"s1": {"partition": partition, "title": "Soup", "lines": lines}}, indent=1)


def test_the_voting_rules(pack):
    motives = [
        {"maslow": ["love", "esteem", "esteem"], "reiss": ["indep", "food"]},
        {"maslow": ["love", "spiritual growth"], "reiss": ["indep", "na"]},
        {"maslow": ["none", "spiritual growth"], "reiss": ["rest"]},
    ]
    emotions = [["joy:3", "trust:2", "fear:3", "anger:2"], ["joy:2", "trust:2", "anger:2"], ["anger:2"]]
    text = annotations(motives, [{"plutchik": chosen} for chosen in emotions])
    expected = {"maslow": {"love", "spiritual growth"}, "reiss": {"independence"}, "plutchik": {"joy", "anger"}}
    for task, labels in expected.items():
        (story,) = pack(text.encode("utf-16" if task == "reiss" else "utf-8-sig"), "--task", task)
        assert nodes(story) == [(1, "Mia"), (2, "Tom")] and story["labelled"] == 2
        assert names(story, task) == [labels, set()]
    assert pack(annotations([{"text": ["to eat"]}], [], "train"), "--task", "maslow")[0]["labelled"] == 0


def test_bad_annotations(pack):
    assert "story 's1': 'glee' is none of" in pack(annotations([], [{"plutchik": ["glee:2"]}]), status=2)
    assert "such as joy:2" in pack(annotations([], [{"plutchik": ["joy"]}]), status=2)
    assert "the key 'app' is missing" in pack(annotations([], []).replace('"app"', '"x"'), status=2)
    assert "not valid JSON" in pack(annotations([], [])[:-9], status=2)


@pytest.mark.parametrize(
    ("text", "lengths"),
    [
        ("Mr. Lee came, saw, and left. He ran.\nAnn slept, at last.\n", [2, 1]),
        ("Mr. Lee came,\nand left. He ran.\n\n\nAnn slept.\nShe woke.", [2, 2]),
        ('Mr. Lee came.\nHe ran.\nAnn said "no".\n', [3]),
        ("storyid,title,sentence1,sentence2\na,T,Lee came.,He ran.\nb,U,Ann slept.,\n", [2, 1]),
        ('{"text": "Lee came. He ran."}\n{"sentences": ["Ann slept. Well.", "She woke.", "Ah."]}', [2, 3]),
    ],
)
def test_plain_stories(pack, text, lengths):
    assert [len(story["line"]) for story in pack(text, "--find-characters", "none")] == lengths


def test_given_characters_and_lexicon_labels(pack):
    text = "Mia loved her wonderful soup. It was Monday. Tom hated it, and he told her."
    rows = [
        {"id": "named", "text": text, "characters": ["Mia", "Tom"]},
        {"text": text, "characters": [["Cook"], ["Cook", "Guest"], []]},
    ]
    named, listed = pack("\n".join(map(json.dumps, rows)), "--task", "sentiment")
    assert (named["story"], nodes(named)) == ("named", [(1, "Mia"), (2, ""), (3, "Tom"), (3, "Mia")])
    assert names(named, "sentiment") == [{"positive"}, {"neutral"}, {"negative"}, {"negative"}]
    assert (listed["story"], nodes(listed)) == ("2", [(1, "Cook"), (2, "Cook"), (2, "Guest"), (3, "")])
    assert nodes(pack(f'text,characters\n"{text}",Mia; Tom\n')[0]) == nodes(named)
    assert "3 sentences and 1 lists" in pack(json.dumps({"text": text, "characters": [["A"]]}), status=2)


def test_pronouns():
    story = ["Mia Lopez met my brother.", "He waved.", "She and I laughed.", "They left.", "Lopez saw Sam's boss."]
    assert appearances(story, ["Mia Lopez", "Brother", NARRATOR, "Sam's boss"]) == [
        ["Mia Lopez", NARRATOR, "Brother"],
        ["Brother"],
        ["Mia Lopez", NARRATOR],
        ["Mia Lopez", NARRATOR],
        ["Mia Lopez", "Sam's boss"],
    ]
    assert appearances(["Will will go.", "It will rain."], ["Will"]) == [["Will"], []]


def test_stories_without_characters_need_a_finder(pack):
    error = pack("Mia cooked. She ate.", "--find-characters", "no_such_model", status=2)
    assert "names no characters" in error and "--find-characters none" in error


def test_characters_found_by_spacy(pack, tmp_path):
    language = pytest.importorskip("spacy", reason="the spacy extra is not installed").blank("en")
    language.add_pipe("entity_ruler").add_patterns([{"label": "PERSON", "pattern": name} for name in ("Mia Li", "Mia")])
    language.to_disk(tmp_path / "model")
    (story,) = pack("Mia Li met my father. He hugged Mia. She smiled.", "--find-characters", tmp_path / "model")
    assert nodes(story) == [(1, "Mia Li"), (1, NARRATOR), (1, "Father"), (2, "Father"), (2, "Mia Li"), (3, "Mia Li")]


def write_inputs(path, tokenizer, **changes):
    with h5py.File(path, "w") as file:
        for name, sentences in (("s1", ["mia cooked soup", "tom ate"]), ("s2", ["soup"]), ("s3", [])):
            size = len(sentences)
            group = {"num_nodes": size, "sentiment": np.array([[0.8, 0.2, 0], [1, 0, 0]])[:size]}
            edges = {"edge_src": [0, 0], "edge_dest": [1, 1], "edge_types": [7, 0], "edge_norms": [0.5, 0.5]}
            group |= edges if size == 2 else dict.fromkeys(edges, ())
            encoded = tokenizer(sentences or ["x"], ["mia"] * (size or 1), padding="max_length", max_length=16)
            for key, ours in (("input_ids",) * 2, ("input_mask", "attention_mask"), ("token_type_ids",) * 2):
                group[f"maslow/{key}"] = encoded[ours][:size]
            group |= {"maslow/labels": np.eye(5, dtype=int)[:size], "maslow/word_embeddings": np.zeros((size, 16, 4))}
            for key, values in (group | (changes if size == 2 else {})).items():
                file[f"{name}/{key}"] = values


def test_ready_graphs_import(pack, tmp_path, encoder):
    tokenizer = PretrainedEncoder(encoder).tokenizer
    write_inputs(tmp_path / "input", tokenizer)
    first, second = pack(None, "--task", "maslow")
    assert first["tokens"] == tokenizer(["mia cooked soup", "tom ate"], ["mia", "mia"])["input_ids"]
    assert (first["story"], first["splits"], first["sentence"]) == ("s1", [5, 4], ["mia cooked soup", "tom ate"])
    assert np.array(first["edges"]).tolist() == [[0, 0, 1], [0, 7, 1]] and not len(second["edges"])
    assert names(first, "maslow") == [{"spiritual growth"}, {"esteem"}]
    assert names(pack(None, "--task", "sentiment")[0], "sentiment") == [{"positive"}, {"neutral"}]
    assert pack(None, "--task", "link")[0]["tokens"] == first["tokens"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge_dest": [1, 2]}, "joins node 0 to node 2"),
        ({"edge_dest": [1]}, "differ in length"),
        ({"maslow/labels": np.eye(4, dtype=int)[:2]}, "labels has the shape (2, 4)"),
        ({"maslow/input_ids": np.full((2, 16), 30_000)}, "--encoder must be the one"),
    ],
)
def test_bad_ready_graphs(pack, tmp_path, encoder, changes, message):
    write_inputs(tmp_path / "input", PretrainedEncoder(encoder).tokenizer, **changes)
    error = pack(None, "--task", "maslow", status=2)
    assert "row 1 (s1)" in error and message in error


def test_the_real_plutchik_table(real_data, command, encoder, tmp_path):
    result = command(
        "pack", "narrative", real_data / "stories/test.tsv.gz", "--out", tmp_path / "s", "--encoder", encoder
    )
    assert "2,358 stories, with 14,216 nodes" in result.err


def test_a_sentence_with_too_many_characters_is_a_bad_row(pack):
    crowd = "".join(f"c,1,All came.,Guest {number},0,0\n" for number in range(101))
    content = TABLE.replace("b,1,", crowd + "b,1,")
    assert "story 'c': sentence 1 has 101 characters" in pack(content, *OWN, status=2)
    assert [story["story"] for story in pack(content, *OWN, "--skip-bad-rows")] == ["a", "b"]
