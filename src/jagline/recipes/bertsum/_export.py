"""The summariser on padded windows and sentences."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.recipes import OnnxForm, Port
from jagline.recipes._text import ENCODER
from jagline.recipes.bertsum._model import LstmHead, has_intervals, sentences_and_windows
from jagline.recipes.bertsum._packing import CUES
from jagline.recipes.bertsum._task import SELECTION

_TOKENS, _SENTENCES = ("windows", "tokens"), ("documents", "sentences")
_LONGEST_SAMPLE = 512
_STEPS = [
    "Split the text into sentences at line breaks and by the sentencex library, in the language.",
    "Keep the first max_sentences that have min_words words or more; if none has, the first max_sentences of all. Cut "
    "each to max_words words, and make it lower case if lowercase is true.",
    "Encode each sentence by preprocessing/encoder/tokenizer.json, without special tokens, and put the ids of before "
    "and after around it. Cut the ids between them so that the whole is at most max_tokens long.",
    "Fill a window with whole sentences of one document, up to max_tokens. If windows is true, go on in further "
    "windows; otherwise the rest is not scored.",
    "For the cues, take each kept sentence's words as ROUGE does: in English, by rouge-score with stemming. For each "
    "distinct word of the sentence that has over three letters or is not ASCII, count the kept sentences that hold "
    "it; if there is no such word, take one count of 1. "
    "The cues are mean(ln(count)) - 0.7 and 2 * mean(count > 1) - 1.",
]
_SELECTING = (
    "Take a document's sentences by falling score until the number in sentences is reached. If blocking is true, pass "
    "over one that shares three words in a row with one taken. The summary has them in document order."
)


class SummaryForm(OnnxForm):
    files = (ENCODER, SELECTION)
    outputs = (Port("scores", "float32", _SENTENCES, "A logit for each sentence.", padding="any number"),)

    def __init__(self, task: Any) -> None:
        preprocessor, self._options = task.preprocessor, task.options
        config, windowing = preprocessor.encoder.config, preprocessor.windowing
        self._vocabulary, self._windowing = config.vocab_size, windowing
        self._padding = getattr(config, "pad_token_id", None) or 0
        inputs = [
            Port("input_ids", "int64", _TOKENS, "The windows of all documents.", f"{self._padding}, on the right"),
            Port("attention_mask", "int64", _TOKENS, "1 on real tokens.", padding="0"),
        ]
        if has_intervals(config, self._options):
            inputs.append(
                Port("token_type_ids", "int64", _TOKENS, "0 and 1 in turn, for the sentences of a window.", "0")
            )
        inputs += [
            Port("sentence_window", "int64", _SENTENCES, "The window that holds each sentence.", padding="0"),
            Port("sentence_start", "int64", _SENTENCES, "Where it starts in its window.", padding="0"),
            Port("sentence_length", "int64", _SENTENCES, "Its tokens, markers included.", padding="0, on the right"),
        ]
        if self._options.cues == "all":
            inputs.append(Port("cues", "float32", (*_SENTENCES, CUES), "How its words recur.", "0"))
        self.inputs = inputs
        packing = asdict(preprocessor.packing)
        names = ("language", "min_words", "max_words", "max_sentences", "lowercase", "windows")
        markers = {"max_tokens": windowing.window, "before": list(windowing.before), "after": list(windowing.after)}
        self.preprocessing = {name: packing[name] for name in names} | markers | {"steps": _STEPS}
        self.postprocessing = {"sentences": task.count, "blocking": task.blocking, "steps": [_SELECTING]}

    def feed(self, batch: dict[str, Any]) -> dict[str, Any]:
        documents = batch["lengths"]
        sentences, windows, segments = sentences_and_windows(batch)
        owners = torch.repeat_interleave(batch["windows"].values.long())
        places = {"sentence_window": owners, "sentence_start": sentences.offsets[:-1] - windows.offsets[owners]}
        if not len(windows):  # every document is empty, and the encoder needs something to read
            windows = segments = jl.Ragged.from_lengths(torch.zeros(1, dtype=torch.int64), [1])
        return {name: self.padded(documents.with_values(values)) for name, values in places.items()} | {
            "input_ids": windows.padded(self._padding),
            "attention_mask": windows.mask,
            "token_type_ids": segments.padded(),
            "sentence_length": self.padded(documents),
            "cues": self.padded(batch["cues"]),
        }

    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> jl.Ragged:
        documents = batch["lengths"]
        return documents.with_values(outputs["scores"][documents.row_ids, documents.positions])

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        room = min(self._windowing.window, _LONGEST_SAMPLE)
        tokens = rng.integers(1, min(room, lengths[0] + 1), lengths.sum(), endpoint=lengths[0] == 0)
        sizes: list[list[int]] = []
        for document in np.split(tokens, np.cumsum(lengths)[:-1]):
            sizes.append([])
            left = 0
            for length in document.tolist():
                if length > left:
                    sizes[-1].append(0)
                    left = room
                sizes[-1][-1] += 1
                left -= length
        documents = jl.Ragged.from_lengths(torch.from_numpy(tokens), lengths.tolist())
        ids = torch.from_numpy(rng.integers(self._vocabulary, size=tokens.sum()))
        counts = torch.tensor([size for own in sizes for size in own], dtype=torch.int64)
        return {
            "tokens": jl.Ragged.from_lengths(ids, jl.nn.pool(documents)),
            "windows": jl.Ragged.from_lengths(counts, list(map(len, sizes))),
            "lengths": documents,
            "cues": documents.with_values(torch.from_numpy(rng.uniform(-1, 1, (len(tokens), CUES))).float()),
        }

    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        read = {port.name: inputs[port.name] for port in self.inputs if port.shape == _TOKENS}
        if model.encoder.config.model_type == "xlnet":  # the exporter fails on its 1.0 - mask, unless that is a float
            read["attention_mask"] = read["attention_mask"].float()
        vectors = self._sentence_vectors(model.encoder(**read).last_hidden_state, inputs)
        places = torch.arange(vectors.shape[1])
        mask = (inputs["sentence_length"] > 0) | (places == 0)  # a head needs a sentence, even in an empty document
        if isinstance(model.head, LstmHead):
            scores = model.head.scores(vectors, self._lstm(model.head.lstm, vectors, mask.long().sum(1)))
        else:
            scores = model.head(vectors, mask)
        word_cues = inputs["cues"] if "cues" in inputs else scores.new_zeros(*scores.shape, CUES)
        return (model.add_cues(scores, places.expand_as(scores), word_cues),)

    def _sentence_vectors(self, states: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """The model pools sentences that follow one another. These inputs can place a sentence anywhere."""
        window, start, length = (inputs[f"sentence_{name}"] for name in ("window", "start", "length"))
        first = window * states.shape[1] + start
        last = first + (length - 1).clamp(min=0)

        def at(values: Tensor, places: Tensor) -> Tensor:
            return torch.nn.functional.embedding(places, values.flatten(0, 1))

        if self._options.pooling == "marker":
            return at(states, last if self._windowing.marker_last else first)
        # A sentence's sum is the difference of two running sums. Centring keeps those small, and so precise.
        centres = states.mean(1, keepdim=True)
        running = (states - centres).cumsum(1)
        sums = at(running, last) - at(running, first) + at(states - centres, first)
        return sums / length.clamp(min=1)[..., None] + at(centres, window)
