"""The story model on padded nodes and a list of edges."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.recipes import OnnxForm, Port
from jagline.recipes._text import ENCODER
from jagline.recipes.narrative._graph import RELATIONS
from jagline.recipes.narrative._scores import THRESHOLDS

_TOKENS = ("nodes", "tokens")
_STEPS = [
    "A node is one character in one sentence. The nodes of all stories follow one another, each story's by line.",
    "Encode a node as a pair of texts by preprocessing/encoder/tokenizer.json, cut to max_tokens. The first is its "
    "sentence. The second is its character, then, if they appeared before, a colon, a space and their last context "
    "sentences.",
    "Edges join nodes of one story, by the rules in the manual's page on the narrative recipe. "
    "jl.load(DIR).inputs(rows) applies them.",
]


class StoryForm(OnnxForm):
    files = (ENCODER, THRESHOLDS)
    batch_size = 8

    def __init__(self, task: Any) -> None:
        encoder = task.encoder
        self._reading = reading = task.design.reading
        if reading.task == "link":
            raise jl.JaglineError(
                f"{task.run.url or task.run.path} was trained on links, so it has no labels to predict; "
                "train another task from it with --init, and export that"
            )
        self._vocabulary, self._padding = encoder.config.vocab_size, encoder.tokenizer.pad_token_id or 0
        self.inputs = [
            Port("input_ids", "int64", _TOKENS, "Each node's pair of texts.", f"{self._padding}, on the right"),
            Port("attention_mask", "int64", _TOKENS, "1 on real tokens.", padding="0"),
            Port("splits", "int64", ("nodes",), "Where the first token of each node's second text is."),
            Port("edges", "int64", ("edges", 3), "The source node, the relation and the destination node.", "0"),
            Port("norms", "float32", ("edges",), "1 over the number of edges into the destination.", padding="0"),
        ]
        shape = ("nodes", len(reading.labels))
        self.outputs = [
            Port("probabilities", "float32", shape, "The probability of each of the labels."),
            Port("logits", "float32", shape, "The same, before the sigmoid, or for sentiment the softmax."),
        ]
        sizes = {"context": reading.context, "max_tokens": reading.max_tokens}
        self.preprocessing = sizes | {"relations": list(RELATIONS), "steps": _STEPS}
        self.postprocessing = {"labels": list(reading.labels)} | (
            {"steps": ["The label with the highest probability is predicted."]}
            if reading.task == "sentiment"
            else {
                "thresholds": torch.from_numpy(task.thresholds).sigmoid().tolist(),
                "steps": ["A label is predicted if its probability is at least its threshold."],
            }
        )

    def feed(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        tokens, edges, norms = batch["tokens"], batch["edges"], batch["norms"]
        if not len(edges):
            edges, norms = edges.new_zeros(1, 3), norms.new_zeros(1)
        text = {"input_ids": tokens.padded(self._padding), "attention_mask": tokens.mask, "splits": batch["splits"]}
        return text | {"edges": edges, "norms": norms}

    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> dict[str, Tensor]:
        return {"logits": outputs["logits"]} | ({"labels": batch["labels"]} if "labels" in batch else {})

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        count, nodes = int(lengths.sum()) - int(lengths[0]), len(lengths)
        lengths = lengths.clip(1, self._reading.max_tokens)
        edges = torch.from_numpy(rng.integers([nodes, len(RELATIONS), nodes], size=(count + nodes - 1, 3)))
        ids = torch.from_numpy(rng.integers(self._vocabulary, size=lengths.sum()))
        return {
            "tokens": jl.Ragged.from_lengths(ids, lengths.tolist()),
            "splits": torch.from_numpy(rng.integers(1, lengths, endpoint=True)),
            "edges": edges,
            "norms": 1 / torch.bincount(edges[:, 2])[edges[:, 2]],
        }

    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        vectors = model.reader.read(inputs["input_ids"], inputs["attention_mask"] > 0, inputs["splits"])
        logits = model({"vectors": vectors, "edges": inputs["edges"], "norms": inputs["norms"]})["logits"]
        return logits.softmax(1) if self._reading.task == "sentiment" else logits.sigmoid(), logits
