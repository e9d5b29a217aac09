"""The classifiers on standardised images or padded texts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.recipes import OnnxForm, Port
from jagline.recipes.classify._model import input_size
from jagline.recipes.classify._rows import FILE, Encoding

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


def form_of(task: Any) -> OnnxForm:
    encoding = task.preprocessor.encoding
    return _TextForm(encoding) if encoding.form.kind == "text" else _ImageForm(encoding)


class _LabelForm(OnnxForm):
    files = (FILE,)

    def __init__(self, encoding: Encoding) -> None:
        shape = ("rows", len(encoding.classes))
        self.outputs = [
            Port("probabilities", "float32", shape, "The probability of each of the classes."),
            Port("logits", "float32", shape, "The same, before the softmax."),
        ]
        steps = ["label is the class with the highest probability, and score is that probability."]
        self.postprocessing = {"classes": encoding.classes, "steps": steps}

    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> Tensor:
        return outputs["logits"]


class _ImageForm(_LabelForm):
    def __init__(self, encoding: Encoding) -> None:
        super().__init__(encoding)
        channels, height, width = encoding.form.shape
        self._shape = (channels, *input_size(height, width))
        self.inputs = [Port("image", "float32", ("rows", *self._shape), "Standardised pixels, channels first.")]
        scale = {"mean": encoding.mean, "deviation": encoding.deviation}
        self.preprocessing = {"channels": channels, "size": [height, width]} | scale | {"steps": _IMAGE_STEPS}

    def feed(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        return {"image": batch["image"]}

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        return {"image": torch.from_numpy(rng.standard_normal((len(lengths), *self._shape), np.float32))}

    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        logits = model.layers(inputs["image"])
        return logits.softmax(1), logits


class _TextForm(_LabelForm):
    def __init__(self, encoding: Encoding) -> None:
        super().__init__(encoding)
        self._table_rows = len(encoding.words) + 1
        self.inputs = [
            Port("words", "int64", ("rows", "length"), "Each word's row of the table.", padding="0, on the right"),
            Port("lengths", "int64", ("rows",), "The number of real words in each text, at least 1."),
        ]
        self.preprocessing = {"max_words": encoding.form.max_words, "steps": _TEXT_STEPS, "hashes": self.HASHES}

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
