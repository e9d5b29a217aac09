"""The task: a network that gives each row a class, with the defaults, the report's panels and the ONNX form."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

import jagline as jl
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._scorer import Encoded, Scorer
from jagline.recipes import Data, OnnxForm, Port, Setup, Splits, Task, Training
from jagline.recipes._class_panels import class_panels
from jagline.recipes.classify._model import SMALL_SIDE, ImageNetwork, TextNetwork, Transform, input_size
from jagline.recipes.classify._options import Options
from jagline.recipes.classify._preprocessor import FILE, ExamplePreprocessor
from jagline.recipes.classify._rows import Form
from jagline.recipes.panels import Panel, Sample
from jagline.util._estimates import mean_of
from jagline.util._messages import say

_RESNET = Training(optimizer="sgd", lr=0.1, momentum=0.9, weight_decay=1e-4, warmup=0.02, schedule="cosine")
_DEFAULTS = {
    "mnist": Training(optimizer="adam", lr=0.003, schedule="cosine", batch_size=64, epochs=20, patience=8),
    "vgg16": Training(optimizer="adam", lr=0.001, schedule="cosine", batch_size=128, epochs=100, patience=25),
    "resnet32": replace(_RESNET, batch_size=128, epochs=100, patience=25),
    "resnet50": replace(_RESNET, lr=0.0125, batch_size=32, epochs=90, patience=25),
    "lstm": Training(optimizer="adam", lr=0.003, clip=5.0, batch_size=64, epochs=20, patience=3),
}
_FEWEST_STEPS, _FEWEST_STEPS_BETWEEN_VALIDATIONS = 300, 20
_SCORED_PIXELS = 1 << 18

_BATCHES = 8  # larger images come in smaller batches, so this bounds the work

_IMAGE_STEPS = [
    "Convert the image to grey or RGB, as channels says. Scale it to cover size (height, width), with bicubic "
    "resampling, and cut it to that around the centre.",
    "If the input is smaller than size, cut its centre out, starting at (size - input) // 2 on each side.",
    "From each channel's values, 0 to 255, subtract its mean, and divide by its deviation.",
]
_TEXT_STEPS = [
    "Put the text in Unicode NFKC and lower case, and replace <br>, <br/> and <br /> by a space.",
    "Split it at white space. Each character that is no letter, digit or combining mark is a word of its own, as is "
    "each Han, Hiragana, Katakana and Thai one. Keep the first max_words. An empty text has one word, the empty one.",
    "A word's row is the place, counted from 1, of hash_text(word, 0) as a signed number among words in "
    "preprocessing/classify.json. Every other word has row 0.",
]


class Classification(Task[ExamplePreprocessor, Options]):
    loss = nn.CrossEntropyLoss()
    metrics = ("logloss", "accuracy")  # the first picks the model, and accuracy on few rows is too coarse for that

    def __init__(
        self, preprocessor: ExamplePreprocessor, options: Options, run: jl.Run | None = None, scoring: Any = None
    ) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self._classes = classes = preprocessor.classes or []
        whole_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in classes)
        self._labels = pa.array(np.array(classes, np.int64) if whole_numbers else classes)
        self._model = options.model if run is None else run.settings["setup"]["model"]
        self.schema = pa.schema({"label": self._labels.type, "score": pa.float64()})
        self.batch_size = _scoring_batch(preprocessor.form)

    def setup(self, splits: Splits, data: Data) -> Setup:
        if not self.preprocessor.has_learnt:
            self.preprocessor = self.preprocessor.learn(splits.train, self.options.min_count)
        learnt, form = self.preprocessor, self.preprocessor.form
        if data.init is not None and self.options.model == "auto":
            self._model = data.init.settings["setup"]["model"]
        else:
            self._model = _choose_model(self.options.model, form)
        augment = _choose_augmentation(self.options.augment, form)
        detail = f"{len(learnt.words):,} words" if form.kind == "text" else f"augmentation {augment}"
        say(f"model {self._model}, {detail}")
        defaults = _training_defaults(self._model, len(splits.train), data.training)
        return replace(
            super().setup(splits, data),
            transform=Transform(learnt, augment),
            defaults=replace(defaults, valid_batch_size=self.batch_size),
            settings={"model": self._model, "augment": augment, "encoding": learnt.learnt_hash},
        )

    def build_model(self) -> nn.Module:
        learnt, classes = self.preprocessor, len(self._classes)
        if self._model == "lstm":
            return TextNetwork(len(learnt.words) + 1, self.options.dim, classes, self.options.pooling)
        channels, height, width = learnt.form.shape
        return ImageNetwork(self._model, (channels, *input_size(height, width)), classes)

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        ids = (batch["id"] for batch in store.batches(["id"])) if "id" in store.schema else ()
        has_ids = any(pc.any(pc.not_equal(each, "")).as_py() for each in ids)
        return Encoded(store, self._scoring_transform, copied=["id"] if has_ids else [])

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        """The mean score is the model's confidence, which should be near its accuracy."""
        parts, classes = [], pa.array(self._classes, pa.string())
        for rows, logits in scorer.stream(encoded):
            true = torch.tensor(pc.index_in(rows["label"], classes).fill_null(-1).to_numpy()).long()
            logs = logits.double().log_softmax(1)
            highest, chosen = logs.max(1)
            right = (chosen == true).double().masked_fill(highest.isnan(), math.nan)
            parts.append(torch.stack([true, right, -logs[range(len(logs)), true], highest.exp()]).numpy())
        labels, hits, losses, scores = (columns := np.concatenate(parts, 1))[:, columns[0] >= 0]
        if not len(labels):
            raise jl.JaglineError("no row has a label that the model knows")
        return {
            "rows": len(encoded.store),
            "accuracy": mean_of(hits),
            "logloss": mean_of(losses, best=0),
            "baseline_accuracy": float(np.bincount(labels.astype(int)).max() / len(labels)),  # the commonest class's
            "mean_score": float(scores.mean()),
        }

    def decode(self, outputs: Tensor) -> dict[str, Any]:
        scores, numbers = outputs.softmax(1).max(1)
        return {"label": self._labels.take(numbers.numpy()), "score": scores.double().numpy()}

    @cached_property
    def _scoring_transform(self) -> Transform:
        return Transform(self.preprocessor)


def _scoring_batch(form: Form) -> int:
    return 256 if form.kind == "text" else min(256, max(16, _SCORED_PIXELS // math.prod(form.shape[1:])))


def _choose_model(chosen: str, form: Form) -> str:
    if chosen != "auto":
        if (chosen == "lstm") != (form.kind == "text"):
            raise jl.JaglineError(f"--model {chosen} cannot read {form.kind}; leave --model out for one that does")
        return chosen
    if form.kind == "text":
        return "lstm"
    if max(form.shape[1:]) > SMALL_SIDE:
        return "resnet50"
    return "mnist" if form.channels == 1 else "resnet32"


def _choose_augmentation(chosen: str, form: Form) -> str:
    """How training images vary. Mirroring ruins digits and letters, so only CIFAR's photographs get it by default."""
    if form.kind == "text":
        if chosen not in ("auto", "none"):
            raise jl.JaglineError(f"--augment {chosen} is for images, and the data is text")
        return "none"
    if chosen != "auto":
        return chosen
    if form.seen.get("format") == "cifar":
        return "mirror"
    return "warp" if form.channels == 1 and max(form.shape[1:]) <= SMALL_SIDE else "shift"


def _training_defaults(name: str, rows: int, chosen: Training) -> Training:
    """The model's usual settings, with smaller batches and more epochs where there are few rows."""
    usual = _DEFAULTS[name]
    assert usual.batch_size and usual.epochs and usual.lr
    batch_size = min(usual.batch_size, max(16, 2 ** round(math.log2(rows) / 2)))
    size = chosen.batch_size or batch_size
    steps = math.ceil(rows / size)
    open_ended = chosen.epochs is None and chosen.steps is None
    return replace(
        usual,
        batch_size=batch_size,
        lr=usual.lr * min(4, size / usual.batch_size) if usual.optimizer == "sgd" else usual.lr,
        epochs=max(usual.epochs, math.ceil(_FEWEST_STEPS / steps)),
        valid_every_epochs=math.ceil(_FEWEST_STEPS_BETWEEN_VALIDATIONS / steps) if open_ended else None,
    )


def panels(sample: Sample) -> Iterator[Panel]:
    """For a run's report: each class's accuracy, and which classes are confused."""
    learnt = ExamplePreprocessor.load(sample.run, None)
    classes, batch_size = learnt.classes or [], _scoring_batch(learnt.form)
    rows = sample.pick(_BATCHES * batch_size)
    source = f"{len(rows):,} of {len(sample.store):,} rows" if len(rows) < len(sample.store) else f"{len(rows):,} rows"
    chosen = sample.predict(rows, batch_size=batch_size, transform=Transform(learnt)).argmax(1).tolist()
    labels: list[str] = jl.take(sample.store, rows, columns=["label"])["label"]
    return class_panels(classes, labels, [classes[number] for number in chosen], source)


def form_of(task: Classification) -> OnnxForm:
    """The model for ONNX, on standardised images or on padded texts."""
    return (_TextForm if task.preprocessor.form.kind == "text" else _ImageForm)(task.preprocessor)


class _LabelForm(OnnxForm):
    files = (FILE,)

    def __init__(self, learnt: ExamplePreprocessor) -> None:
        shape = ("rows", len(learnt.classes or []))
        self.outputs = [
            Port("probabilities", "float32", shape, "The probability of each of the classes."),
            Port("logits", "float32", shape, "The same, before the softmax."),
        ]
        steps = ["label is the class with the highest probability, and score is that probability."]
        self.postprocessing = {"classes": learnt.classes, "steps": steps}

    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> Tensor:
        return outputs["logits"]


class _ImageForm(_LabelForm):
    def __init__(self, learnt: ExamplePreprocessor) -> None:
        super().__init__(learnt)
        channels, height, width = learnt.form.shape
        self._shape = (channels, *input_size(height, width))
        self.inputs = [Port("image", "float32", ("rows", *self._shape), "Standardised pixels, channels first.")]
        scale = {"mean": list(learnt.mean), "deviation": list(learnt.deviation)}
        self.preprocessing = {"channels": channels, "size": [height, width]} | scale | {"steps": _IMAGE_STEPS}

    def feed(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        return {"image": batch["image"]}

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        return {"image": torch.from_numpy(rng.standard_normal((len(lengths), *self._shape), np.float32))}

    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        logits = model.layers(inputs["image"])
        return logits.softmax(1), logits


class _TextForm(_LabelForm):
    def __init__(self, learnt: ExamplePreprocessor) -> None:
        super().__init__(learnt)
        self._table_rows = len(learnt.words) + 1
        self.inputs = [
            Port("words", "int64", ("rows", "length"), "Each word's row of the table.", padding="0, on the right"),
            Port("lengths", "int64", ("rows",), "The number of real words in each text, at least 1."),
        ]
        self.preprocessing = {"max_words": learnt.form.max_words, "steps": _TEXT_STEPS, "hashes": self.HASHES}

    def feed(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        return {"words": batch["words"].padded(), "lengths": batch["words"].lengths}

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        lengths = np.maximum(lengths, 1)
        words = torch.from_numpy(rng.integers(self._table_rows, size=lengths.sum()))
        return {"words": jl.Ragged.from_lengths(words, lengths.tolist())}

    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        words, lengths = inputs["words"], inputs["lengths"]
        states = self._lstm(model.lstm, model.word_vectors(words), lengths)
        logits = model.logits(self.ragged(states, torch.arange(words.shape[1]) < lengths[:, None]))
        return logits.softmax(1), logits
