"""The preprocessor: images brought to one shape or texts as hashed words, each with its label as text."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats import input_files, write_table
from jagline.formats._keys import KeyCounts, hash_text
from jagline.loading._derived import derived, joined_stores
from jagline.pipeline._preprocessor import Dependencies
from jagline.recipes import Preprocessor, Source
from jagline.recipes._copies import CopiesTogether
from jagline.recipes._stores import saved_settings
from jagline.recipes.classify._options import Options
from jagline.recipes.classify._reading import (
    dependencies,
    find_form,
    read_memory_rows,
    read_rows,
    record_batches,
    unknown_label,
)
from jagline.recipes.classify._rows import Form, ReadSettings
from jagline.util._errors import import_extra
from jagline.util._files import read_versioned, write_json
from jagline.util._messages import say

VERSION = 1  # of a store's columns and metadata
FILE, _FILE_VERSION = "classify.json", 1
_LEARNT = ("classes", "mean", "deviation", "words")
_MOST_WORDS = 200_000
_MOST_HELD_OUT = 10_000
_TEST_FILE = re.compile(r"/(test|t10k)[/_.-][^/]*(/[^/]*)?$")
_CLASSES = 10


@dataclass(frozen=True)
class ExamplePreprocessor(Preprocessor):
    """Turns images or texts into rows, which depend on `form` alone. Only a run keeps the other fields.

    Args:
        classes: The training labels, once they are known. Any other label in a later file is a bad row.
        mean: Of each channel's pixels, as is `deviation`.
        words: Hashes in ascending order. Word `i` has row `i + 1` of the table, and row 0 is for all others.
        has_learnt: Whether the last three are filled in, which the task has done once rows have been held out.
    """

    form: Form
    classes: list[str] | None = None
    mean: Sequence[float] = ()
    deviation: Sequence[float] = ()
    words: Sequence[int] = ()
    has_learnt: bool = False

    @classmethod
    def fit(cls, source: Source) -> Self:
        form = find_form(source.paths, ReadSettings.of(_chosen_form(source.options), source))
        if "label_end" in form.seen:
            say(f"the label is the {form.seen['label_end']} column")
        elif form.kind == "text":
            say(f"the text is the column {form.text or form.seen['text']}, and the label is {form.seen['label']}")
        return cls(form)

    @classmethod
    def fit_and_write(cls, source: Source, out: Path, metadata: Mapping[str, Any]) -> tuple[Self, jl.Store]:
        fitted, store = super().fit_and_write(source, out, metadata)
        if source.purpose != "pack":
            _training_classes(store, source)
        else:
            _warn_of_respelt_classes(_labels_in(store))
        return fitted, store

    @classmethod
    def inherit(cls, source: Source, like: jl.Store | jl.Run | None, resumed: jl.Run | None) -> Self | None:
        if like is not None or not source.stores:
            return super().inherit(source, like, resumed)
        first, options = source.stores[0], source.options
        form = _form_of(first)
        if options.height_and_width() not in (None, form.size) or options.channels not in (None, form.channels):
            raise jl.JaglineError(
                f"{first.url or first.path} holds {form.describe()}; give --size and --channels to pack"
            )
        return cls(form, _training_classes(cls(form).reuse(source), source))

    @classmethod
    def load(cls, owner: jl.Store | jl.Run, options: Any) -> Self:
        if isinstance(owner, jl.Store):
            return cls(_form_of(owner), _labels_in(owner))
        if not (path := owner.path / FILE).is_file():
            raise jl.JaglineError(f"{owner.path} has no {FILE}, so it is not a run of the classify recipe")
        values = read_versioned(path, "classify", _FILE_VERSION)
        try:
            return cls(Form.from_json(values["form"]), **{name: values[name] for name in _LEARNT}, has_learnt=True)
        except (KeyError, TypeError) as error:
            raise jl.JaglineError(f"{path} is damaged ({error!r}); copy the run again") from error

    def save(self, folder: Path) -> None:
        if self.has_learnt:
            values = {"form": asdict(self.form)} | {name: getattr(self, name) for name in _LEARNT}
            write_json(folder / FILE, {"format": "jagline-classify", "version": _FILE_VERSION} | values)

    def learn(self, train: jl.Store, min_count: int) -> Self:
        """Add the vocabulary or the pixel statistics. That reads all rows, so it is cached, as a one-row store."""

        def batches() -> Iterator[pa.RecordBatch]:
            if self.form.kind == "text":
                yield pa.record_batch({"words": pa.array([_frequent_words(train, min_count)], pa.list_(pa.int64()))})
            else:
                mean, deviation = _pixel_statistics(train, self.form.shape)
                yield pa.record_batch({"mean": [mean], "deviation": [deviation]})

        (learnt,) = next(derived(train, "its vocabulary or pixel statistics", batches, min_count).batches()).to_pylist()
        return replace(self, **learnt, has_learnt=True)

    @property
    def learnt_hash(self) -> str:
        learnt = json.dumps([getattr(self, name) for name in _LEARNT])
        return f"{hash_text(pa.array([learnt]))[0]:016x}"

    @property
    def fingerprint(self) -> str:
        return json.dumps([VERSION, asdict(self.form), self.learnt_hash])

    def encode(self, source: Source) -> Iterator[pa.RecordBatch]:
        # A store that is packed --like another takes its shape, and may well have other labels.
        classes = None if source.purpose == "pack" or not source.labelled else self.classes
        settings = replace(ReadSettings.of(self.form, source), classes=classes)
        parts = read_rows(source.paths, settings) if source.rows is None else read_memory_rows(source.rows, settings)
        return record_batches(parts, settings)

    def write(self, source: Source, out: Path, metadata: Mapping[str, Any]) -> jl.Store:
        if not source.scoring:
            for path in source.paths:
                _warn_of_test_files(path)
        metadata = {**metadata, "version": VERSION, "form": asdict(ReadSettings.of(self.form, source).form)}
        return jl.write(out, self.encode(source), metadata=metadata, overwrite=True)

    def reuse(self, source: Source) -> jl.Store:
        for store in source.stores:
            if (own := _form_of(store).describe()) != self.form.describe():
                raise jl.JaglineError(
                    f"{store.url or store.path} holds {own}, where {self.form.describe()} are needed. "
                    "Give the raw files instead, or pack them with --like and the training store or run"
                )
        store = joined_stores(source.stores)
        if source.labelled and self.classes and (unknown := set(_labels_in(store)) - set(self.classes)):
            raise jl.JaglineError(f"{source.name}: {unknown_label(min(unknown), self.classes)}; pack it without those")
        return store

    @classmethod
    def depends_on(cls, source: Source, fitted: Self | None) -> Dependencies:
        settings = ReadSettings.of(_chosen_form(source.options) if fitted is None else fitted.form, source)
        files, names = dependencies(source.paths, settings)
        return Dependencies(files, [asdict(settings.form), names], names=True)

    def describe(self, store: jl.Store) -> str:
        return f"{len(store):,} {self.form.describe()}, in {len(_labels_in(store)):,} classes"


class RowHoldOut(CopiesTogether[ExamplePreprocessor]):
    """The vocabulary and the pixel statistics are learnt after the packed rows are divided, by the task."""

    content = ("image", "words")

    def share_of(self, rows: int) -> float:
        if rows < 10:
            return 0  # which is refused as too few
        return 0.25 if rows < 200 else min(0.1, _MOST_HELD_OUT / rows)


def _chosen_form(options: Options) -> Form:
    return Form(
        kind="text" if options.text_column else None,
        size=options.height_and_width(),
        channels=options.channels,
        interleaved=options.interleaved,
        max_words=options.max_words,
        text=options.text_column,
    )


def _form_of(store: jl.Store) -> Form:
    return Form.from_json(saved_settings(store, "classify", VERSION)["form"])


def _labels_in(store: jl.Store) -> list[str]:
    """The distinct labels in order, with 2 before 10."""
    found = {label for batch in store.batches(["label"]) for label in pc.unique(batch["label"]).to_pylist()}
    return sorted(found, key=lambda label: (label.zfill(20) if label.isdecimal() else label, label))


def _pixel_statistics(train: jl.Store, shape: tuple[int, int, int]) -> tuple[list[float], list[float]]:
    """Each channel's mean and deviation. Counts of bytes are exact, so the store's layout makes no difference."""
    counts, levels = np.zeros((shape[0], 256), np.int64), np.arange(256)
    for batch in train.batches(["image"]):
        pixels = batch["image"]
        while not pa.types.is_uint8(pixels.type):
            pixels = pixels.storage if isinstance(pixels, pa.ExtensionArray) else pixels.flatten()
        images = pixels.to_numpy().reshape(len(batch), *shape)
        for channel, total in enumerate(counts):
            total += np.bincount(images[:, channel].ravel(), minlength=256)
    shares = counts / counts.sum(1, keepdims=True)
    mean = (shares * levels).sum(1)
    deviation = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    return mean.round(6).tolist(), np.where(deviation > 1e-3, deviation, 1).round(6).tolist()


def _frequent_words(train: jl.Store, min_count: int) -> list[int]:
    counts = KeyCounts()
    for batch in train.batches(["words"]):
        counts.add(batch["words"].flatten().to_numpy().view(np.uint64))
    keys, times = counts.frequent(min_count)
    commonest = np.argsort(-times.astype(np.int64), kind="stable")[:_MOST_WORDS]
    return np.sort(keys[commonest].view(np.int64)).tolist()


def _training_classes(store: jl.Store, source: Source) -> list[str]:
    """The store's labels. A single one, or a new one in each row, means that the wrong column was read."""
    classes = _labels_in(store)
    if len(classes) < 2:
        raise jl.JaglineError(
            f"every row of {source.name} has the label {classes[0]!r}. Name the right column with --label; put images "
            "in a folder for each class, or give the list that labels them"
        )
    if len(store) >= 20 and len(classes) == len(store):
        raise jl.JaglineError(f"no two rows of {source.name} have the same label; name the right column with --label")
    _warn_of_respelt_classes(classes)
    return classes


def _warn_of_respelt_classes(classes: list[str]) -> None:
    """`Town` and `town.` beside `town` are usually slips. They are not merged, since `A` and `a` may be two classes."""
    first_spellings: dict[str, str] = {}
    for name in classes:
        first = first_spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            say(f"warning: the labels {first!r} and {name!r} are two classes; if they are one, spell them alike")
            return


def _warn_of_test_files(path: str) -> None:
    """MNIST's and CIFAR's downloads hold both splits in one folder."""
    names = [file.name.removeprefix(str(Path(path))) for file in input_files(path)]
    of_tests = [name for name in names if _TEST_FILE.search(name)]
    if 0 < len(of_tests) < len(names):
        say(f"warning: {path} seems to hold test data too, such as {of_tests[-1]}; all of it is read as one set")


def generate(folder: Path, options: Options, rows: int | None) -> list[Path]:
    """Random images or texts of the shape that each reference model is known for, for `bench`."""
    model = options.model
    generator = np.random.default_rng(0)
    labels = np.arange(rows or (256 if model == "resnet50" else 2000)) % _CLASSES
    if model == "lstm":
        texts = [
            " ".join(f"w{word:.0f}" for word in 5000 ** generator.random(generator.integers(20, 400))) for _ in labels
        ]
        write_table(folder / "texts.csv", [{"text": texts, "label": labels}])
        return [folder / "texts.csv"]
    shape = {"resnet50": (256, 256, 3), "resnet32": (32, 32, 3), "vgg16": (32, 32, 3)}.get(model, (28, 28))
    for number, label in enumerate(labels):
        (folder / str(label)).mkdir(exist_ok=True)
        image = import_extra("PIL.Image", "images").fromarray(generator.integers(256, size=shape, dtype=np.uint8))
        image.save(folder / str(label) / f"{number}.png", compress_level=0)
    return [folder]
