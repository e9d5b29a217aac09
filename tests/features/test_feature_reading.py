"""Raw rows to stores, through `Features`."""

import csv
import gzip
import io
import itertools
import json
import math
import random
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline import JaglineError
from jagline.features import FeatureOptions as Inputs
from jagline.features import Features, _reader
from jagline.features._samples import RowSample
from jagline.features._splits import sample_keys
from jagline.features.kinds._numbers import bucket_edges, bucket_numbers
from jagline.formats._raw_input import Source

EVERY_ID = Inputs(min_count=1)


def made_up_rows(count=120):
    rng = random.Random(0)
    return [
        {
            "id": 2**64 - 1 - number,
            "click": rng.randrange(2),
            "shop": rng.choice(["007", "07", "7"]),
            "city": rng.choice(["NA", "São Paulo", "New York", ""]),
            "price": round(rng.uniform(-20, 900), 2),
            "tags": rng.sample("abcde", rng.randrange(4)),
        }
        for number in range(count)
    ]


ROWS = made_up_rows()


def as_csv(rows, separator=",", header=True):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerows([rows[0]] if header else [])
    writer.writerows(["|".join(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows)
    return text.getvalue()


def as_parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([row | {"id": np.uint64(row["id"])} for row in rows]), buffer)
    return buffer.getvalue()


def changed(column, change):
    return [row | {column: change(row[column])} for row in ROWS]


def criteo_lines(counts):
    return [
        "\t".join([str(n % 2), *[count] * 13, *[f"{0xABC00000 + n % 3:08x}"] * 25, ""])
        for n, count in enumerate(counts)
    ]


class Folder:
    def __init__(self, path):
        self.path, self.numbers = path, itertools.count()

    def save(self, content):
        path = self.path / f"file-{next(self.numbers)}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def out(self):
        return self.path / f"store-{next(self.numbers)}"

    def fit(self, content, inputs=EVERY_ID, part=None):
        source = self.source(content, options=inputs, part=part)
        fitted = Features._fit_and_pack(source, self.out(), {})
        source.bad_rows.report()
        return fitted

    def pack(self, features, content, need_label=False, part=None):
        return features._pack(
            self.source(content, purpose="validate" if need_label else "predict", part=part), self.out(), {}
        )

    def source(self, content, **how):
        paths = content if isinstance(content, list) else [self.save(content)]
        return Source(paths=list(map(str, paths)), **how)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def columns(store):
    return pa.Table.from_batches(store.batches()).to_pydict()


def test_kinds_are_inferred_and_shown(folder):
    features, store = folder.fit(as_csv(ROWS))
    assert features.describe().splitlines()[1:6] == [
        "  label:        click",
        "  numeric:      price",
        "  categorical:  city, shop",
        "  multi-valued: tags (split at '|')",
        "  ignored:      id (identifies the row)",
    ]
    assert features.fields == ["city", "price", "shop", "tags"] and not features.layout.one_per_field
    assert store.schema == {
        "index": "list<int32>",
        "field": "list<int16>",
        "value": "list<float32>",
        "label": "float32",
    }
    assert len(lineage := store.metadata["vocabulary_lineage"]) == 1
    assert store.metadata == {
        "features": features.fingerprint,
        "vocabulary_lineage": lineage,
        "unknown": dict.fromkeys(features.fields, 0),
        "unknown_shares": {"city": 0, "shop": 0, "tags": 0},
        "counts": {"rows": len(ROWS), "clicks": sum(int(row["click"]) for row in ROWS)},
    }


def test_each_token_has_a_table_row_of_its_own(folder):
    features, store = folder.fit(as_csv(ROWS), Inputs(min_count=1, ignore=("price",)))
    packed, pairs = columns(store), set()
    for row, index, fields in zip(ROWS, packed["index"], packed["field"], strict=True):
        tokens = [(0, row["city"]), (1, row["shop"]), *((2, tag) for tag in row["tags"] or [""])]
        assert fields == [field for field, _ in tokens]
        pairs |= set(zip(tokens, index, strict=True))
    assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))
    assert max(dict(pairs).values()) == features.layout.table_rows - 1
    assert packed["label"] == [row["click"] for row in ROWS]


VARIANTS = {
    "bom and crlf": lambda: as_csv(ROWS).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 tsv": lambda: as_csv(ROWS, "\t").encode("utf-16"),
    "windows-1252": lambda: as_csv(ROWS).encode("cp1252"),
    "decomposed accents": lambda: unicodedata.normalize("NFD", as_csv(ROWS)).replace(" ", "\u00a0"),
    "gzip": lambda: gzip.compress(as_csv(ROWS).encode()),
    "decimal commas": lambda: as_csv(changed("price", lambda price: str(price).replace(".", ",")), ";"),
    "title and blank rows": lambda: "Clicks in May\n\n" + as_csv(ROWS).replace("\n", "\n,,,,,\n"),
    "header case": lambda: as_csv([{f" {name.upper()} ": cell for name, cell in row.items()} for row in ROWS]),
    "column order": lambda: as_csv([dict(reversed(row.items())) for row in ROWS]),
    "row numbers": lambda: as_csv([{"": number} | row for number, row in enumerate(ROWS)]),
    "yes and no": lambda: as_csv(changed("click", ["no", "Yes"].__getitem__)),
    "minus one": lambda: as_csv(changed("click", [-1, 1].__getitem__)),
    "lists as pandas writes them": lambda: as_csv(changed("tags", str)),
    "json lines": lambda: "\n".join(json.dumps(row) for row in changed("click", bool)),
    "json without empty keys": lambda: "\n".join(
        json.dumps({name: cell for name, cell in row.items() if cell not in ("", [])}) for row in ROWS
    ),
    "parquet": lambda: as_parquet(ROWS),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_variants_give_the_clean_files_store(folder, variant):
    clean, store = folder.fit(as_csv(ROWS))[1], folder.fit(VARIANTS[variant]())[1]
    assert columns(store) == columns(clean)


@pytest.mark.parametrize("part", [None, {"side": "train", "share": 0.3}])
@pytest.mark.parametrize("form", [as_csv, lambda rows: "\n".join(map(json.dumps, rows))], ids=["csv", "jsonl"])
def test_blocks_files_and_parsing_once_make_no_difference(folder, form, part, monkeypatch):
    inputs = Inputs(min_count=30, group="shop")
    whole, store = folder.fit(form(ROWS), inputs, part)
    files = [folder.save(form(ROWS[:1])), folder.save(""), folder.save(form(ROWS[1:50])), folder.save(form(ROWS[50:]))]
    monkeypatch.setattr(_reader, "BLOCK_BYTES", 300)
    pieced, _ = folder.fit(files, inputs, part)
    assert pieced.fingerprint == whole.fingerprint and pieced.ids() == whole.ids()
    monkeypatch.setattr(_reader, "BLOCK_BYTES", 170)
    assert folder.pack(pieced, files, need_label=True, part=part).fingerprint == store.fingerprint


def test_a_hold_out_partitions_the_rows_and_is_not_fitted(folder):
    content = "label,id,word\n" + "".join(f"{n % 2},{n},w{n}\n" for n in range(1000))
    features, _ = folder.fit(content, part={"side": "train", "share": 0.2})
    train, valid = (folder.pack(features, content, part={"side": side, "share": 0.2}) for side in ("train", "valid"))
    assert sorted(map(int, columns(train)["id"] + columns(valid)["id"])) == list(range(1000))
    assert 150 < len(valid) < 250
    assert (train.metadata["unknown"], valid.metadata["unknown"]) == ({"word": 0}, {"word": len(valid)})


def test_unseen_and_rare_ids_go_to_their_fields_unknown_row_and_are_counted(folder):
    features, _ = folder.fit("label,a,b\n" + "1,x,y\n" * 5 + "0,rare,y\n", Inputs())
    store = folder.pack(features, "a,b\nx,y\nrare,x\nnew,y\n,y\n")
    known, rare, new, empty = columns(store)["index"]
    assert rare[0] == new[0] and len({*known, *rare, empty[0]}) == 5
    assert store.metadata["unknown"] == {"a": 2, "b": 1}


def test_prediction_keeps_the_kinds_of_training_and_needs_no_label(folder):
    features, trained = folder.fit(as_csv(ROWS))
    rows = [number for number, row in enumerate(ROWS) if row["shop"] == "7"]
    later = [
        {"extra": "x", **{name.title(): cell for name, cell in reversed(ROWS[n].items()) if name != "click"}}
        | {"Shop": 7.0}
        for n in rows
    ]
    packed = columns(folder.pack(features, as_csv(later)))
    assert packed["index"] == [columns(trained)["index"][number] for number in rows]
    assert packed["id"] == [str(ROWS[number]["id"]) for number in rows] and "label" not in packed
    with pytest.raises(JaglineError, match="no column named 'click'"):
        folder.pack(features, as_csv(later), need_label=True)
    with pytest.raises(JaglineError, match="lacks 'price', which training always had"):
        folder.pack(features, "city,shop,tags\nNA,7,a\n")
    with pytest.raises(JaglineError, match="holds libsvm rows"):
        folder.pack(features, "1 3:1\n0 4:1\n")


def test_flags_correct_the_inferred_kinds(folder):
    inputs = Inputs(label="Won", numeric=("shop",), categorical=("price,tags",), multi_valued=("city",), group="Shop")
    features, store = folder.fit(as_csv(ROWS).replace("click", "won"), inputs)
    assert "numeric:      shop\n  categorical:  price, tags\n  multi-valued: city (split at ' ')" in features.describe()
    assert len(set(zip(columns(store)["group"], (row["shop"] for row in ROWS), strict=True))) == 3


def test_negative_empty_and_huge_counts_give_finite_features(folder):
    features, store = folder.fit("\n".join(criteo_lines(["-3", "-1", "0", "", "7", "9" * 30, "1e999"])))
    packed = columns(store)
    assert features.describe().startswith("format criteo: 39 fields") and features.layout.one_per_field
    assert set(packed) == {"index", "label"} and [len(row) for row in packed["index"]] == [39] * 7
    assert len({index[features.fields.index("I1")] for index in packed["index"]}) == 7
    assert np.min(packed["index"]) >= 0 and np.max(packed["index"]) < features.layout.table_rows


def test_criteo_rows_load_without_a_label_or_with_a_header(folder):
    lines = criteo_lines(["", "2", "3"])
    features, store = folder.fit("\n".join(lines))
    header = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    unlabelled = "\n".join(line[2:] for line in lines)
    for content in (unlabelled, "\n".join(["\t".join(header), *lines]).replace("\t", ",")):
        assert columns(folder.pack(features, content))["index"] == columns(store)["index"]
    with pytest.raises(JaglineError, match="39 columns and so no label"):
        folder.fit(unlabelled)


BIG_IDS = [2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**64 - 2, 2**64 - 1]


@pytest.mark.parametrize(
    ("header", "line"), [("", "1 {}:1"), ("", "1 0:{}:1"), ("label,item\n", "1,{}"), ("", '{{"label":1,"item":{}}}')]
)
def test_64_bit_ids_are_accepted_and_stay_distinct(folder, header, line):
    _, store = folder.fit(header + "\n".join(map(line.format, BIG_IDS)))
    assert len({index for (index,) in columns(store)["index"]}) == len(BIG_IDS)


def test_libsvm_keeps_values_and_squashes_large_ones(folder):
    features, store = folder.fit(
        "# c\r\n+1 qid:1 0:0.25 9:-100 # c\r\n-1 qid:2\r\n1 qid:1 9:1e300", Inputs(group="qid")
    )
    packed = columns(store)
    assert (features.fields, packed["label"], packed["field"]) == (["features"], [1, 0, 1], [[0, 0], [], [0]])
    assert packed["value"] == [pytest.approx([0.25, -1 - math.log(100)]), [], pytest.approx([1 + math.log(1e300)])]
    assert packed["group"][0] == packed["group"][2] != packed["group"][1]


def test_libffm_ids_belong_to_their_field(folder):
    features, store = folder.fit("1 7:5:1 2:5:1\n0 7:5:1 7:6:1\n")
    assert features.fields == ["field 2", "field 7"] and columns(store)["field"] == [[1, 0], [1, 1]]
    assert len(set(columns(store)["index"][0])) == 2
    later = folder.pack(features, "9:5:1 2:6:1\n")
    assert columns(later)["field"] == [[0]]
    assert later.metadata["unknown"] == {"field 2": 1, "field 7": 0, "(fields not seen in training)": 1}


def test_saved_features_hold_the_feature_index(folder):
    index = folder.save("city\aparis\t17\nage\a30\t3\ncity\arome\t18\n")
    rows = "1\t42\tu7\td9\t3:1\t17:0.25\t0:0\n0\t1\tu7\td2\t18:1\t99:1\n"
    features, store = folder.fit(rows, Inputs(min_count=1, feature_index=index))
    assert features.fields[:2] == ["city", "age"] and "group" in store.schema
    assert columns(store)["field"] == [[1, 0], [0, 2]]
    features.save(folder.path / "run")
    index.unlink()
    assert folder.pack(Features.load(folder.path / "run"), rows, need_label=True).fingerprint == store.fingerprint
    with pytest.raises(JaglineError, match="line 2: a line of a feature index"):
        folder.fit(rows, Inputs(feature_index=folder.save("a\ab\t1\nno id\n")))


def test_saved_features_load_equal_and_damage_is_noticed(folder):
    features, store = folder.fit(as_csv(ROWS))
    features.save(folder.path)
    loaded = Features.load(folder.path)
    assert loaded.describe() == features.describe()
    assert folder.pack(loaded, as_csv(ROWS), need_label=True).fingerprint == store.fingerprint
    arrays = folder.path / "features.safetensors"
    for damaged in (arrays.read_bytes()[:-4] + b"oops", b"cut"):
        arrays.write_bytes(damaged)
        with pytest.raises(JaglineError, match="missing or damaged"):
            Features.load(folder.path)


def test_hashing_bounds_the_table_and_knows_no_unknown_id(folder):
    features, _ = folder.fit("label,word\n1,a\n0,b\n", Inputs(hash_buckets=8))
    store = folder.pack(features, "word\n" + "".join(f"w{n}\n" for n in range(200)))
    assert {index for (index,) in columns(store)["index"]} == set(range(2, 10)) and features.layout.table_rows == 10
    assert store.metadata["unknown"] == {"word": 0}


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (criteo_lines(["1"])[0], "1\t2\t3"),
        (criteo_lines(["1"])[0], criteo_lines(["one"])[0]),
        (criteo_lines(["1"])[0], "7" + criteo_lines(["1"])[0]),
        ("1 3:1", "1 3:x"),
        ('{"label": 1, "a": "x"}', '{"a": "x"}'),
    ],
    ids=["short", "count", "label", "libsvm", "jsonl"],
)
def test_a_malformed_line_is_named_and_leaves_no_store_unless_skipped(folder, capsys, good, bad):
    features, clean = folder.fit("\n".join([good] * 30))
    content = "\n".join([*[good] * 20, bad, *[good] * 10])
    path, before = folder.save(content), set(folder.path.iterdir())
    with pytest.raises(JaglineError, match=f"{path}, line 21: "):
        folder.pack(features, [path], need_label=True)
    with pytest.raises(JaglineError, match=f"{path}, line 21: "):
        folder.fit([path])
    assert set(folder.path.iterdir()) == before
    assert columns(folder.fit(content, Inputs(min_count=1, skip_bad_rows=True))[1]) == columns(clean)
    assert "skipped 1 bad row" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "there are no rows in"),
        ("label,a\n", {}, "there are no rows in"),
        ("won,a\n1,x\n", {}, "Name the column to predict with --label"),
        ("1,x\n0,y\n", {}, "no header line.*--label"),
        ("label,a\n1,x\n0,y\n-1,z\n", {}, "holds -1, 0 and 1"),
        ("label,city\n1,x\n", {"ignore": ("cty",)}, "did you mean 'city'.*--ignore"),
        ("label,a\n1,x\n", {"ignore": ("a",)}, "no column to learn from"),
        ("label,a\n1,x\n", {"ignore": ("a",), "numeric": ("A",)}, "both --ignore and --numeric"),
        ("label,a\n1,x\n", {"min_count": 0}, "--min-count must be"),
        ("label,a\n" + "".join(f"1,{n}.5 kg\n" for n in range(30)), {}, "line 2: a is '0.5 kg'.*--categorical a"),
        ("1 3:1\n", {"label": "y"}, "--label names a table's column"),
    ],
)
def test_bad_input_names_the_remedy(folder, content, options, message):
    with pytest.raises(JaglineError, match=message):
        folder.fit(content, Inputs(**options))


def test_a_table_without_a_header_is_read_by_position(folder):
    features, store = folder.fit("a,3,1\nb,4,0\na,5,1\n", Inputs(label="column_3", min_count=1))
    assert columns(folder.pack(features, "a,3\nb,4\na,5\n"))["index"] == columns(store)["index"]


def test_garbage_ends_in_a_store_or_a_jagline_error(folder):
    rng, outcomes = random.Random(0), set()
    samples = [as_csv(ROWS[:4]), "\n".join(map(json.dumps, ROWS[:3])), "1 0:3:1\n0 1:4:2\n", "1\t2\tu\td\t3:1\n"]
    for _ in range(120):
        content = list(rng.choice(samples))
        for _ in range(rng.randint(1, 5)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.randrange(9)] = rng.choices('",;:|\t\n{}[] 1é', k=rng.randrange(3))
        try:
            features, store = folder.fit("".join(content), Inputs(skip_bad_rows=rng.random() < 0.5))
            assert all(0 <= index < features.layout.table_rows for row in columns(store)["index"] for index in row)
            outcomes.add("store")
        except JaglineError:
            outcomes.add("error")
    assert outcomes == {"store", "error"}


@pytest.mark.parametrize("buckets", [5, 8, 100])
def test_buckets_are_few_and_a_frequent_value_has_its_own(buckets):
    values = np.append(np.random.default_rng(0).normal(size=5000), np.zeros(2000))
    edges = np.array(bucket_edges(values, buckets))
    numbers = bucket_numbers(edges, values)
    assert buckets // 2 < len(edges) < buckets
    np.testing.assert_array_equal(numbers, np.searchsorted(edges, values, "right"))
    assert set(values[numbers == numbers[-1]]) == {0}


def test_a_column_that_is_mostly_zero_keeps_its_tail():
    values = np.append(np.zeros(57_000), np.random.default_rng(0).lognormal(size=3000))
    sizes = np.bincount(bucket_numbers(np.array(bucket_edges(values, 20)), values))
    assert len(sizes) == 20 and sizes[0] == 57_000 and sizes[1:].max() < 200


def test_the_sample_of_numbers_spans_the_input_in_any_pieces():
    edges = []
    for pieces in (1, 37):
        sample = RowSample.within_budget(1, 1)
        for piece in np.array_split(np.arange(300_000.0), pieces):
            sample.add(piece, sample_keys(int(piece[0]), len(piece)))
        edges.append(bucket_edges(sample.values()[0], 4))
    assert edges[0] == edges[1] == pytest.approx([75_000, 150_000, 225_000], rel=0.03)


@pytest.mark.parametrize(
    ("train", "other", "format", "fields", "rows"),
    [
        ("criteo/valid.tsv.gz", "criteo/unlabelled.tsv.gz", "criteo", 39, (2500, 1000)),
        ("criteo/with-header.csv.gz", "criteo/test.tsv.gz", "criteo", 39, (1000, 4000)),
        ("criteo/train.libsvm.gz", "criteo/test.libsvm.gz", "libsvm", 1, (10_000, 10_000)),
        ("criteo/train.libffm", "criteo/test.libffm", "libffm", 18, (200, 200)),
        ("avazu/train.csv.gz", "avazu/train.csv.gz", "table", 22, (8999, 8999)),
    ],
)
def test_real_samples_pack(real_data, folder, train, other, format, fields, rows):
    features, store = folder.fit([real_data / train], Inputs())
    assert features.describe().startswith(f"format {format}:") and len(set(features.field_columns)) == fields
    assert (len(store), len(folder.pack(features, [real_data / other]))) == rows


@pytest.mark.parametrize("count", [0, 1, 2, 7, 64, 254])
def test_buckets_are_found_as_by_searchsorted(count):
    rng = np.random.default_rng(count)
    edges = np.sort(rng.normal(size=count)).astype(np.float32)
    values = np.concatenate([edges, rng.normal(size=500), [-np.inf, np.inf]]).astype(np.float32)
    assert bucket_numbers(edges, values).tolist() == np.searchsorted(edges, values, "right").tolist()
