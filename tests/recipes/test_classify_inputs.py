import gzip
import io
import shutil
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import jagline as jl
from jagline.formats._keys import hash_text
from jagline.pipeline._packing import pack, prepare
from jagline.recipes import Data, Source
from jagline.recipes.classify import recipe
from jagline.recipes.classify._preprocessor import ExamplePreprocessor
from jagline.recipes.classify._reading import word_keys

LABELS = np.repeat([0, 1, 2], 8)


def pictures(channels=1, height=6, width=6):
    images = np.random.default_rng(0).integers(100, 256, (len(LABELS), channels, height, width), np.uint8)
    images[..., 0, :] = images[..., -1, :] = 0
    return images


def write_idx(path, array):
    content = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.astype("u1").tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_folders(root, images, names=("ant", "bee", "cat")):
    paths = [root / names[label] / f"{number}.png" for number, label in enumerate(LABELS)]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(path)
    return paths


def packed(*paths, **options):
    return prepare(recipe, Data(train=list(map(str, paths))), recipe.Options(**options)).train


def assert_holds(store, images, labels=LABELS):
    batch = jl.take(store, range(len(store)))
    assert batch["label"] == list(map(str, labels))
    assert batch["image"].numpy().dtype == np.uint8
    np.testing.assert_array_equal(batch["image"].numpy(), images)


@pytest.mark.parametrize("given", ["images", "both", "folder", "archive"])
def test_idx_images_find_their_labels(tmp_path, given):
    (folder := tmp_path / "data").mkdir()
    images = write_idx(folder / "train-images-idx3-ubyte.gz", pictures(1, 4, 6)[:, 0])
    labels = write_idx(folder / "train-labels-idx1-ubyte", LABELS)
    paths = {"images": [images], "both": [labels, images], "folder": [folder]}.get(given)
    assert_holds(packed(*paths or [shutil.make_archive(tmp_path / "all", "gztar", folder)]), pictures(1, 4, 6))


def test_a_changed_labels_file_is_read_again_and_a_wrong_one_refused(tmp_path):
    images, labels = write_idx(tmp_path / "a-images.idx3-ubyte", pictures()[:, 0]), tmp_path / "a-labels.idx1-ubyte"
    with pytest.raises(jl.JaglineError, match="no labels file beside it"):
        packed(images)
    for order in (LABELS, LABELS[::-1]):
        write_idx(labels, order)
        assert_holds(packed(images), pictures(), order)
    write_idx(labels, LABELS[1:])
    with pytest.raises(jl.JaglineError, match="24 images but 23 labels"):
        packed(images)
    write_idx(labels, LABELS)
    images.write_bytes(images.read_bytes()[:-40])
    with pytest.raises(jl.JaglineError, match="ends within image 23 of 24"):
        packed(images)


@pytest.mark.parametrize("layout", ["last", "first", "header", "semicolons", "floats", "fractions", "words"])
def test_pixel_tables(tmp_path, layout):
    pixels, names = pictures().reshape(-1, 36), [f"pixel{number}" for number in range(36)]
    words = np.array(["ant", "bee", "cat"])[LABELS]
    columns, how = {
        "last": ([pixels, LABELS], {}),
        "first": ([LABELS, pixels], {}),
        "header": ([np.arange(24), LABELS, pixels], {"header": ",".join(["ID", "Label", *names]), "comments": ""}),
        "semicolons": ([pixels, LABELS], {"delimiter": ";"}),
        "floats": ([pixels, LABELS], {"fmt": "%.18e"}),
        "fractions": ([pixels / 255, LABELS], {"fmt": "%.4f"}),
        "words": ([pixels, words], {}),
    }[layout]
    np.savetxt(tmp_path / "a.csv", np.column_stack(columns), **{"fmt": "%s", "delimiter": ","} | how)
    assert_holds(packed(tmp_path / "a.csv"), pictures(), words if layout == "words" else LABELS)


def test_pixels_in_one_column(tmp_path):
    pixels = pictures().reshape(24, -1).tolist()
    pq.write_table(pa.table({"image": pixels, "label": LABELS}), tmp_path / "a.parquet")
    assert_holds(packed(tmp_path / "a.parquet"), pictures())
    lines = [f"{label},{' '.join(map(str, row))}" for label, row in zip(LABELS, pixels, strict=True)]
    (tmp_path / "a.csv").write_text("\n".join(["emotion,pixels", *lines, "1,2 3"]))
    with pytest.raises(jl.JaglineError, match="line 26: pixels has 2 pixels"):
        packed(tmp_path / "a.csv")
    assert_holds(packed(tmp_path / "a.csv", skip_bad_rows=True), pictures())
    for cell, problem in (("[0 1 2 ... 7 8 9]", "cut when it was saved"), ("0 x" + " 0" * 34, "has 'x' for a pixel")):
        (tmp_path / "a.csv").write_text("\n".join(["emotion,pixels", *lines, f"1,{cell}"]))
        with pytest.raises(jl.JaglineError, match=f"line 26: .*{problem}"):
            packed(tmp_path / "a.csv")


def test_pixel_tables_that_need_an_option(tmp_path):
    path, images = tmp_path / "a.csv", pictures(3, 4, 5)
    rows = np.column_stack([images.transpose(0, 2, 3, 1).reshape(24, -1), LABELS])
    np.savetxt(path, rows, "%d", ",")
    with pytest.raises(jl.JaglineError, match="--size HEIGHTxWIDTH"):
        packed(path, label="last")
    assert_holds(packed(path, size="4x5", interleaved=True), images)
    rows[4, 7] = 256
    np.savetxt(path, rows, "%d", ",")
    with pytest.raises(jl.JaglineError, match="line 5: column_8 is '256'"):
        packed(path, size="4x5")
    assert len(packed(path, size="4x5", skip_bad_rows=True)) == 23
    np.savetxt(path, np.tile(LABELS[:, None], 37), "%d", ",")
    with pytest.raises(jl.JaglineError, match="first column or the last"):
        packed(path)


@pytest.mark.parametrize("labels", [[LABELS], [LABELS * 0 + 19, LABELS + 90]])
def test_cifar_files_give_images_and_their_fine_labels(tmp_path, labels):
    images = pictures(3, 32, 32)
    content = np.column_stack([*labels, images.reshape(24, -1)]).astype("u1").tobytes()
    (tmp_path / "data_batch_1.bin").write_bytes(content)
    (tmp_path / "batches.meta.txt").write_text("ant\nbee\ncat\n")
    setup = prepare(recipe, Data(train=[str(tmp_path)]), recipe.Options())
    assert_holds(setup.train, images, labels[-1])
    assert (setup.settings["model"], setup.settings["augment"]) == ("resnet32", "mirror")
    (tmp_path / "data_batch_1.bin").write_bytes(content[:-5])
    with pytest.raises(jl.JaglineError, match="ends within image 24"):
        packed(tmp_path)


def test_image_folders(tmp_path):
    root, images = tmp_path / "pets", pictures(3)
    write_folders(root, images)
    (root / "notes.txt").write_text("taken in May")
    setup = prepare(recipe, Data(train=[str(root)]), recipe.Options())
    assert_holds(setup.train, images, np.array(["ant", "bee", "cat"])[LABELS])
    assert setup.settings["augment"] == "shift"
    assert packed(shutil.make_archive(tmp_path / "pets", "zip", root)).fingerprint == setup.train.fingerprint
    (root / "cat").rename(root / "cow")
    assert packed(root)[23]["label"] == "cow"
    (root / "cow/broken.jpg").write_bytes(b"")
    with pytest.raises(jl.JaglineError, match="broken.jpg: it is not an image"):
        packed(root)
    assert len(packed(root, skip_bad_rows=True)) == 24


@pytest.mark.parametrize("kind", [np.float32, np.int32])
def test_pixels_without_a_known_range_are_refused(tmp_path, kind):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(np.ones((8, 8), kind)).save(tmp_path / name / "scan.tif")
    with pytest.raises(jl.JaglineError, match="scan.tif: .*save it with 8 or 16 bits"):
        packed(tmp_path)


def test_accents_and_ligatures_give_one_word_however_they_are_spelled():
    keys = word_keys(pa.array(["caf\u00e9 \ufb01n", "plain", "cafe\u0301 fin"]), 5).to_pylist()
    assert keys[0] == keys[2] and keys[0][0] == hash_text(pa.array(["caf\u00e9"])).view(np.int64)[0]


def test_images_of_any_size_and_mode_get_one_shape(tmp_path):
    for name, image in {
        "a/deep.png": Image.fromarray(np.full((9, 30), 100 << 8, np.uint16)),
        "a/grey.bmp": Image.new("L", (8, 8), 100),
        "b/clear.png": Image.new("RGBA", (8, 20), (0, 0, 0, 0)),
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name)
    assert_holds(packed(tmp_path), np.ones((3, 3, 8, 8)) * np.reshape([100, 100, 255], (3, 1, 1, 1)), "aab")
    assert packed(tmp_path, size="4x2", channels=1).schema["image"] == "uint8[1, 4, 2]"


@pytest.mark.parametrize("header, line", [("", "{0} {1}"), ("", "{0},{1}"), ("kind;File\n", "{1};{0}")])
def test_image_lists(tmp_path, header, line):
    images, listing = pictures(), tmp_path / "list.txt"
    paths = write_folders(tmp_path, images, ("an ant", "bee", "cat"))
    lines = [line.format(path.relative_to(tmp_path), label) for path, label in zip(paths, LABELS, strict=True)]
    listing.write_text(header + "\n".join(lines))
    assert_holds(packed(listing), images)
    Image.new("L", (6, 6)).save(paths[3])
    assert not packed(listing)[3]["image"].any()
    paths[3].unlink()
    with pytest.raises(jl.JaglineError, match=f"line {4 + bool(header)}: there is no image 'an ant/3.png'"):
        packed(listing)


def test_image_files_within_parquet(tmp_path):
    cells = []
    for image in pictures():
        Image.fromarray(image[0]).save(content := io.BytesIO(), "PNG")
        cells.append({"bytes": content.getvalue(), "path": "x.png"})
    pq.write_table(pa.table({"image": cells, "label": LABELS}), tmp_path / "a.parquet")
    assert_holds(packed(tmp_path / "a.parquet"), pictures())


@pytest.mark.parametrize(
    "header, line",
    [("Sentence,Label\n", '"{0}",{1}'), ("", "{1}\t{0}"), ("id;mood;said\n", "7;{1};{0}")],
)
def test_text_tables(tmp_path, header, line):
    rows = [("Fine, thanks", "so so"), ("what a day!", "glad"), ("not bad at all", "so so")]
    (tmp_path / "a").write_text(header + "\n".join(line.format(*row) for row in rows))
    batch = jl.take(packed(tmp_path / "a"), range(3))
    assert batch["label"] == [label for _, label in rows]
    assert batch["words"].tolist() == word_keys(pa.array([text for text, _ in rows]), 9).to_pylist()


def write_lines(path, header, line):
    """30 rows. `line` is formatted with each row's number `n` and its class `kind`."""
    path.write_text("\n".join([header, *(line.format(n=n, kind=["glad", "sad"][n % 2]) for n in range(30))]))
    return path


@pytest.mark.parametrize(
    ("header", "line", "problem", "remedy"),
    [
        ("town,age,label", "Town{n},{n},{kind}", "seldom has two words.*--text-column town", {"text_column": "town"}),
        ("text,sent", "a fine day,2024-05-01", "sent holds times.*--label sent", {"label": "sent"}),
        ("text,price", "a fine day,1{n}.5", "price seldom repeats.*--label price", {"label": "price"}),
        (",".join("abcdefghijklmnop") + ",label", "{n}," * 16 + "{kind}", "not those of pixels.*--size", {"size": "4"}),
    ],
)
def test_a_guess_that_makes_no_sense_is_refused_until_an_option_confirms_it(tmp_path, header, line, problem, remedy):
    path = write_lines(tmp_path / "a.csv", header, line)
    with pytest.raises(jl.JaglineError, match=problem):
        pack(recipe, [str(path)], tmp_path / "store", recipe.Options(), None)
    assert len(pack(recipe, [str(path)], tmp_path / "store", recipe.Options(**remedy), None)) == 30


def test_a_guess_that_makes_sense_is_taken(tmp_path):
    store = packed(write_lines(tmp_path / "a.csv", "mood,said", "{kind},day {n} was long"))
    assert store[1] == {"words": word_keys(pa.array(["day 1 was long"]), 9)[0].as_py(), "label": "sad"}


def test_a_databases_null_is_no_class(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\na,null\nb,run\nc,\\N\n")
    with pytest.raises(jl.JaglineError, match="line 4: the label is missing"):
        packed(path)
    assert jl.take(packed(path, skip_bad_rows=True), [0, 1])["label"] == ["null", "run"]


def test_texts_are_split_into_lower_case_words_and_marks():
    same = word_keys(pa.array(["It's<br />CAFÉ, 好吃", " it ' s cafe\u0301 , 好 吃 !!!", "", " "]), 7).to_pylist()
    assert same[0] == same[1] and len(set(same[0])) == 7
    assert same[2] == same[3] and len(same[2]) == 1


def later(tmp_path, trained_on, text, *, need_label=True):
    """A later file's rows, read as a run that was trained on the first would."""
    (tmp_path / "train.csv").write_text(trained_on)
    (tmp_path / "later.csv").write_text(text)
    preprocessor = ExamplePreprocessor.load(packed(tmp_path / "train.csv"), recipe.Options())
    source = Source(
        paths=[str(tmp_path / "later.csv")], options=recipe.Scoring(), purpose="evaluate" if need_label else "predict"
    )
    store = preprocessor.write(source, tmp_path / "later", {})
    return jl.take(store, range(len(store)))


def test_pixel_columns_go_by_their_numbers_and_others_are_passed_over(tmp_path):
    images = pictures(1, 4, 4)
    order = np.random.default_rng(0).permutation(16)
    rows = [["note", *(f"Pixel {place}" for place in order), "label", ""]]
    rows += [["ok", *image.ravel()[order], label, ""] for image, label in zip(images, LABELS, strict=True)]
    (tmp_path / "a.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    assert_holds(packed(tmp_path / "a.csv"), images)


@pytest.mark.parametrize(
    "cell", ['"[0, 1, 1, 0]"', '"0,1,1,0"', '"0 1,0 1,0 0"', '"{0,1,1,0}"', "[0. 1. 1. 0.]", "0|1|1|0"]
)
def test_lists_of_zeros_and_ones_keep_the_scale_of_training(tmp_path, cell):
    batch = later(tmp_path, "label,pixels\na,0 0.5 1 0\nb,1 1 0 0\n", f"label,pixels\na,{cell}\n")
    assert batch["image"].flatten().tolist() == [0, 255, 255, 0]


@pytest.mark.parametrize(("no", "yes"), [("No", "yes"), ("-1", "1.0"), ("FALSE", "1E+00")])
def test_two_classes_may_be_spelled_otherwise_later(tmp_path, no, yes):
    assert later(tmp_path, "text,label\na,0\nb,1\n", f"text,label\nc,{yes}\nd,{no}\n")["label"] == ["1", "0"]


def test_a_row_of_totals_is_no_class_and_ids_are_no_text(tmp_path):
    with pytest.raises(jl.JaglineError, match="line 5: the row has no text"):
        later(tmp_path, "id,text,label\n1,a,1\n2,b,0\n3,,1\nTotal,,2\n", "")
    with pytest.raises(jl.JaglineError, match="no column named 'text'"):
        later(tmp_path, "text,label\na,0\nb,1\n", "id\n7\n8\n", need_label=False)


def test_a_position_in_training_is_no_name_under_a_later_header(tmp_path):
    batch = later(tmp_path, "0\tso very dull\n1\tfine by me\n", "text,label\nfine,1\n")
    assert batch["label"] == ["1"] and batch["words"].tolist() == word_keys(pa.array(["fine"]), 9).to_pylist()


@pytest.mark.parametrize("layout", ["list", "columns", "paths"])
def test_an_empty_row_between_images_to_predict_is_a_black_image(tmp_path, layout):
    Image.new("L", (4, 4), 9).save(tmp_path / "a.png")
    header, row = {
        "list": ("pixels", " ".join("9" * 16)),
        "columns": (",".join(f"p{place}" for place in range(16)), ",".join("9" * 16)),
        "paths": ("path", "a.png"),
    }[layout]
    header, blank = f"label,{header}", "," * (header.count(",") + 1)
    batch = later(tmp_path, f"{header}\na,{row}\nb,{row}\n", f"{header}\na,{row}\n{blank}\nb,{row}\n", need_label=False)
    assert batch["image"].flatten(1).tolist() == [[9] * 16, [0] * 16, [9] * 16]
