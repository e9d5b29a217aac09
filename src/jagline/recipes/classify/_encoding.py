"""What is learned from the training rows before the model: the classes, and pixel statistics or a vocabulary."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats._keys import KeyCounts, hash_text
from jagline.loading._derived import derived
from jagline.recipes.classify._rows import Form
from jagline.util._files import read_versioned, write_json

FILE = "classify.json"
_VERSION = 1
_MOST_WORDS = 200_000


@dataclass(frozen=True, kw_only=True)
class Encoding:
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
    """From counts of each byte, which are exact, so the result does not depend on the store's layout."""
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
