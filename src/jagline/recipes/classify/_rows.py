"""What the readers are told and what they yield, and what training learns from the rows before the model."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats import BadRows, InputFile
from jagline.formats._keys import KeyCounts, hash_text
from jagline.loading._derived import derived
from jagline.recipes import Source
from jagline.util._files import read_versioned, write_json

FILE = "classify.json"
_VERSION = 1
_MOST_WORDS = 200_000


@dataclass(frozen=True, kw_only=True)
class Form:
    """How files become a store's rows. The training files decide it, and all later files are read to match."""

    kind: Literal["images", "text"] | None = None
    size: tuple[int, int] | None = None
    channels: int | None = None
    interleaved: bool = False
    max_words: int
    label: str | None = None
    text: str | None = None
    seen: Mapping[str, str] = field(default_factory=dict)
    """What the training files were like, such as which column held the text, for later files that leave it open."""

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Form":
        return cls(**{**values, "size": values["size"] and tuple(values["size"])})

    @property
    def shape(self) -> tuple[int, int, int]:
        assert self.channels is not None and self.size is not None
        return self.channels, *self.size

    def trained_column(self, role: Literal["text", "label"]) -> str:
        """The name that this column had in training. A position in a file without a header is no name."""
        return role if self.seen.get("header") == "no" else self.seen.get(role, role)

    def describe(self) -> str:
        if self.kind == "text":
            return f"texts of up to {self.max_words} words"
        channels, height, width = self.shape
        return f"{'grey' if channels == 1 else 'colour'} images of {height}x{width}"


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """What the readers need for one pass over a source. A pass that only looks ahead has `bad_rows` of its own."""

    form: Form
    source: Source
    bad_rows: BadRows
    classes_known: bool = False

    @classmethod
    def of(cls, form: Form, source: Source) -> "ReadSettings":
        form = replace(form, label=source.options.label or form.label)
        return cls(form=form, source=source, bad_rows=source.bad_rows)

    @property
    def need_label(self) -> bool:
        return self.source.labelled


@dataclass(kw_only=True)
class ExampleRows:
    """Consecutive examples.

    `content` is bytes of [rows, channels, height, width], strings, or image files that are not yet decoded. None in
    place of a file gives a black image.
    """

    content: np.ndarray | list[InputFile | None] | pa.Array
    labels: list[str] | None
    where: Callable[[int], str]
    usable: np.ndarray
    ids: list[str] | None = None
    seen: Mapping[str, str] = field(default_factory=dict)

    @property
    def kind(self) -> Literal["images", "text"]:
        return "text" if isinstance(self.content, pa.Array) else "images"


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """What training learns from the rows before the model: the classes, and pixel statistics or a vocabulary."""

    form: Form
    classes: list[str]
    mean: list[float] = field(default_factory=list)
    deviation: list[float] = field(default_factory=list)
    words: list[int] = field(default_factory=list)
    """Hashes in ascending order. Word `i` has row `i + 1` of the table, and row 0 is for all others."""

    @classmethod
    def fit(cls, train: jl.Store, form: Form, classes: list[str], min_count: int) -> "Encoding":
        """Learn the vocabulary or the pixel statistics. That reads all rows, so it is cached, as a one-row store."""

        def learn() -> Iterator[pa.RecordBatch]:
            if form.kind == "text":
                yield pa.record_batch({"words": pa.array([_frequent_words(train, min_count)], pa.list_(pa.int64()))})
            else:
                mean, deviation = _pixel_statistics(train, form.shape)
                yield pa.record_batch({"mean": [mean], "deviation": [deviation]})

        (learnt,) = next(derived(train, "its vocabulary or pixel statistics", learn, min_count).batches()).to_pylist()
        return cls(form=form, classes=classes, **learnt)

    @classmethod
    def load(cls, folder: Path) -> "Encoding":
        if not (folder / FILE).is_file():
            raise jl.JaglineError(f"{folder} has no {FILE}, so it is not a run of the classify recipe")
        values = read_versioned(folder / FILE, "classify", _VERSION)
        try:
            learned = {name: values[name] for name in ("classes", "mean", "deviation", "words")}
            return cls(form=Form.from_json(values["form"]), **learned)
        except (KeyError, TypeError) as error:
            raise jl.JaglineError(f"{folder / FILE} is damaged ({error!r}); copy the run again") from error

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, {"format": "jagline-classify", "version": _VERSION} | asdict(self))

    @property
    def fingerprint(self) -> str:
        learned = json.dumps([self.classes, self.mean, self.deviation, self.words])
        return f"{hash_text(pa.array([learned]))[0]:016x}"


def labels_in(store: jl.Store) -> list[str]:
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
