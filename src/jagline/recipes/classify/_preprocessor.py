"""The preprocessor: images brought to one shape or texts as hashed words, each with its label as text."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats import input_files, write_table
from jagline.loading._derived import joined_stores
from jagline.pipeline._preprocessor import Dependencies
from jagline.recipes import Data, HoldOut, Preprocessor, Source
from jagline.recipes._text import saved_settings
from jagline.recipes.classify._options import Options
from jagline.recipes.classify._reading import (
    VERSION,
    dependencies,
    find_form,
    read_memory_rows,
    read_rows,
    record_batches,
    unknown_label,
)
from jagline.recipes.classify._rows import Encoding, Form, ReadSettings, labels_in
from jagline.util._errors import import_extra
from jagline.util._messages import say

_MOST_HELD_OUT = 10_000
_TEST_FILE = re.compile(r"/(test|t10k)[/_.-][^/]*(/[^/]*)?$")

_CLASSES = 10


@dataclass(frozen=True)
class ExamplePreprocessor(Preprocessor):
    """Turns images or texts into rows, which depend on `form` alone. Only a run keeps the other fields.

    Args:
        classes: The training labels, once they are known. Any other label in a later file is a bad row.
        encoding: The pixel statistics or the vocabulary, which the task learns after rows have been held out.
    """

    form: Form
    classes: list[str] | None = None
    encoding: Encoding | None = None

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
            _warn_of_respelt_classes(labels_in(store))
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
            return cls(_form_of(owner), labels_in(owner))
        encoding = Encoding.load(owner.path)
        return cls(encoding.form, encoding.classes, encoding)

    def save(self, folder: Path) -> None:
        if self.encoding is not None:
            self.encoding.save(folder)

    @property
    def fingerprint(self) -> str:
        return json.dumps([VERSION, asdict(self.form), self.classes, self.encoding and self.encoding.fingerprint])

    def encode(self, source: Source) -> Iterator[pa.RecordBatch]:
        # A store that is packed --like another takes its shape, and may well have other labels.
        classes = None if source.purpose == "pack" or not source.labelled else self.classes
        settings = replace(ReadSettings.of(self.form, source), classes_known=classes is not None)
        parts = read_rows(source.paths, settings) if source.rows is None else read_memory_rows(source.rows, settings)
        return record_batches(parts, settings, classes)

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
        if source.labelled and self.classes and (unknown := set(labels_in(store)) - set(self.classes)):
            raise jl.JaglineError(f"{source.name}: {unknown_label(min(unknown), self.classes)}; pack it without those")
        return store

    @classmethod
    def depends_on(cls, source: Source, fitted: Self | None) -> Dependencies:
        settings = ReadSettings.of(_chosen_form(source.options) if fitted is None else fitted.form, source)
        files, names = dependencies(source.paths, settings)
        return Dependencies(files, [asdict(settings.form), names], names=True)

    def describe(self, store: jl.Store) -> str:
        return f"{len(store):,} {self.form.describe()}, in {len(labels_in(store)):,} classes"


class RowHoldOut(HoldOut[ExamplePreprocessor]):
    def sources(self, given: dict[str, Source], data: Data) -> dict[str, Source]:
        """The packed rows are divided. The vocabulary and the pixel statistics are learnt after that, by the task."""
        return given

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


def _training_classes(store: jl.Store, source: Source) -> list[str]:
    """The store's labels. A single one, or a new one in each row, means that the wrong column was read."""
    classes = labels_in(store)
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
