"""The task: a story's labels or hidden edges, with the defaults, the report's panels and the ONNX form."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import compress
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
from jagline.recipes._stores import count_entries
from jagline.recipes._text import ENCODER, shortened
from jagline.recipes.narrative._design import UNLABELLED, VERSION, Design
from jagline.recipes.narrative._graph import RELATIONS
from jagline.recipes.narrative._model import AsGraph, NodeReader, StoryModel, loss_for, with_vectors
from jagline.recipes.narrative._options import Options
from jagline.recipes.narrative._preprocessor import StoryPreprocessor, for_role, scoring_batch
from jagline.recipes.narrative._scores import (
    THRESHOLDS,
    Decisions,
    choose_and_save_thresholds,
    decide,
    saved_thresholds,
    score,
    validation_scores,
)
from jagline.recipes.panels import Graph, Panel, Sample
from jagline.util._messages import say

_ROWS_AT_ONCE = 1 << 16
_NODE_COLUMNS = {"story": pa.string(), "line": pa.int32(), "sentence": pa.string(), "character": pa.string()}
_STORIES, _ROWS_TRIED = 2, 32
_USUAL_NODES, _MOST_NODES, _MOST_COLUMNS = 8, 20, 6
_LONGEST_SENTENCE = 300

_TOKENS = ("nodes", "tokens")
_STEPS = [
    "A node is one character in one sentence. The nodes of all stories follow one another, each story's by line.",
    "Encode a node as a pair of texts by preprocessing/encoder/tokenizer.json, cut to max_tokens. The first is its "
    "sentence. The second is its character, then, if they appeared before, a colon, a space and their last context "
    "sentences.",
    "Edges join nodes of one story, by the rules in the manual's page on the narrative recipe. "
    "jl.load(DIR).inputs(rows) applies them.",
]


class StoryTask(Task[StoryPreprocessor, Options]):
    """Labels nodes, or finds hidden edges. A trained run's `thresholds` has a logit for each label or relation."""

    def __init__(
        self, preprocessor: StoryPreprocessor, options: Options, run: jl.Run | None = None, scoring: Any = None
    ) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self.design, self.encoder = preprocessor.design, preprocessor.encoder
        labels = self.design.reading.labels
        self.schema = pa.schema(
            [*_NODE_COLUMNS.items(), *((label, pa.float64()) for label in labels)]
            + [(f"{label}_predicted", pa.int8()) for label in labels]
        )
        if run is not None:
            self.thresholds = saved_thresholds(run, self.design.reading)

    def build_model(self) -> nn.Module:
        return StoryModel(self.design, NodeReader(self.encoder, pretrained=False))

    def setup(self, splits: Splits, data: Data) -> Setup:
        design, encoder, train, valid = self.design, self.encoder, splits.train, splits.valid
        say(f"training for {design.reading.task} on {len(train):,} stories")
        loss = loss_for(design, train)
        reader = NodeReader(encoder, pretrained=data.init is None)
        if data.init is not None:
            data.init.load_weights(StoryModel(Design.of_run(data.init), reader))
        columns = ["vectors" if design.freeze else "tokens", "key" if design.reading.task == "link" else "labels"]
        if design.freeze:
            train = with_vectors(train, reader, device=data.device)
            valid = None if valid is None else with_vectors(valid, reader, device=data.device)
        each = self.options.thresholds == "each"
        finish = partial(choose_and_save_thresholds, train=train, valid=valid, each=each, device=data.device)
        return Setup(
            build_model=partial(StoryModel, design, reader),
            loss=loss,
            train=train,
            valid=valid,
            test=splits.test,
            metrics=[partial(validation_scores, reading=design.reading, each=each)],
            transform=AsGraph(design),
            batching=jl.Batching(columns=["edges", "splits", *columns], length_column="splits"),
            defaults=_training_defaults(design, train),
            settings={"version": VERSION} | asdict(design),
            parameter_groups=partial(_parameter_groups, options=self.options, width=encoder.config.hidden_size),
            finish=None if design.reading.task == "sentiment" else finish,
        )

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        return Encoded(store, AsGraph(self.design), batch_size=scoring_batch(store) if len(store) else None)

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        store: Any = encoded.store
        decisions = Decisions.of(self._outputs(scorer, for_role(store, "test", self.design.reading, "the input")))
        if not len(decisions.logits):
            raise jl.JaglineError(f"no story here has enough edges to hide a share of {self.design.hide}")
        return score(decisions, self.thresholds, self.design.reading)

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[pa.Table]:
        store, reading = encoded.store, self.design.reading
        logits = self._outputs(scorer, store)["logits"]
        probabilities = (logits.softmax(1) if reading.task == "sentiment" else logits.sigmoid()).double().numpy()
        chosen = decide(logits.numpy(), self.thresholds, reading.task).astype(np.int8)
        table = pa.concat_tables(map(_nodes, store.batches(["story", "place", "line", "sentence", "character"])))
        for name, column in zip(self.schema.names[len(_NODE_COLUMNS) :], [*probabilities.T, *chosen.T], strict=True):
            table = table.append_column(name, pa.array(column))
        order = pc.sort_indices(table["place"])
        for start in range(0, len(order), _ROWS_AT_ONCE):
            yield table.drop_columns("place").take(order[start : start + _ROWS_AT_ONCE])

    def _outputs(self, scorer: Scorer, store: jl.Store | MemoryStore) -> dict[str, Tensor]:
        """A frozen encoder's outputs for files come from the cache. An export runs its own encoder."""
        if self.design.freeze and isinstance(store, jl.Store) and isinstance(scorer.model, StoryModel):
            store = with_vectors(store, scorer.model.reader, workers=self.scoring.workers, device=self.scoring.device)
        return scorer.outputs(self.encoded(store))


def _nodes(batch: pa.RecordBatch) -> pa.Table:
    """A row for each node, from a row for each story."""
    stories = batch["story"].take(pc.list_parent_indices(batch["line"]))
    return pa.table(
        {"story": stories} | {name: batch[name].flatten() for name in batch.schema.names if name != "story"}
    )


def _training_defaults(design: Design, train: jl.Store) -> Training:
    """The training settings that suit the number of nodes, and whether the encoder is frozen."""
    nodes = count_entries(train, "line")
    # Larger sets take larger steps; small ones are gone through more often, to reach a useful number of steps.
    step_nodes = (192 if design.freeze else 72) * min(8.0, max(1.0, math.sqrt(nodes / 15_000)))
    batch_size = max(1, round(step_nodes * len(train) / nodes))
    steps = math.ceil(len(train) / batch_size)
    usual = 12 if design.freeze else 2
    return Training(
        optimizer="adamw",
        lr=1e-3,
        weight_decay=0.01,
        schedule="linear",
        warmup=0.06,
        clip=1.0,
        batch_size=batch_size,
        epochs=max(min(usual, math.ceil(20_000 / steps)), math.ceil(200 / steps)),
        valid_every_epochs=min(max(steps, 25), 2000) / steps,
        valid_batch_size=scoring_batch(train),
        patience=5 if design.freeze else 3,
    )


def _parameter_groups(model: StoryModel, rate: float, *, options: Options, width: int) -> list[dict[str, Any]]:
    encoder_factor = options.encoder_lr_factor or min(0.2, 0.2 * (384 / width) ** 2)
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for name, parameter in trained if name.startswith("reader.") == in_encoder], "lr": own}
        for in_encoder, own in ((False, rate), (True, rate * encoder_factor))
    ]
    return [group for group in groups if group["params"]]


def panels(sample: Sample) -> Iterator[Panel]:
    """For a run's report: the graphs of a few stories, with the predicted labels."""
    design = Design.of_run(sample.run)
    tried = sample.pick(_ROWS_TRIED)
    sizes = jl.take(sample.store, tried, columns=["line", "labelled"])
    order = np.lexsort((np.abs(sizes["line"].lengths.numpy() - _USUAL_NODES), sizes["labelled"].numpy() == 0))
    for row in tried[order[:_STORIES]].tolist():
        story = sample.store[row]
        captions = [""] * len(story["line"]) if design.reading.task == "link" else _captions(sample, row, design)
        yield _graph(story, captions)


def _captions(sample: Sample, row: int, design: Design) -> list[str]:
    """For each node, its predicted labels and any true ones."""
    output, reading = sample.predict([row], transform=AsGraph(design)), design.reading
    chosen = decide(output["logits"].numpy(), saved_thresholds(sample.run, reading), reading.task)

    def listed(flags: np.ndarray) -> str:
        return ", ".join(compress(reading.labels, flags)) or "none"

    return [
        f"\npredicted: {listed(predicted)}" + ("" if UNLABELLED in true else f"\ntrue: {listed(true)}")
        for predicted, true in zip(chosen, output["labels"].numpy(), strict=True)
    ]


def _graph(story: dict[str, Any], captions: Sequence[str]) -> Graph:
    lines, characters = story["line"][:_MOST_NODES], story["character"][:_MOST_NODES]
    sentences = dict(zip(lines, story["sentence"], strict=False))
    rows, usual_columns = list(sentences), list(dict.fromkeys(characters))
    places: list[tuple[int, int]] = []
    for line, character in zip(lines, characters, strict=True):
        row, column = rows.index(line), usual_columns.index(character) % _MOST_COLUMNS
        while (row, column) in places:
            column += 1
        places.append((row, column))
    edges = sorted(np.reshape(story["edges"], (-1, 3)).tolist(), key=lambda edge: edge[1])
    cut = f" These are the first {len(lines)} of {len(captions):,} nodes." if len(lines) < len(captions) else ""
    return Graph(
        title=f"Story {story['story']}",
        note=f"A node is a character in a sentence.{cut}",
        rows=[shortened(text, _LONGEST_SENTENCE) for text in sentences.values()],
        nodes=[
            (row, column, (character or "(nobody)") + caption)
            for (row, column), character, caption in zip(places, characters, captions, strict=False)
        ],
        edges=[(source, target, RELATIONS[kind]) for source, kind, target in edges if max(source, target) < len(lines)],
    )


class StoryForm(OnnxForm):
    """The model for ONNX, on padded nodes and a list of edges."""

    files = (ENCODER, THRESHOLDS)
    batch_size = 8

    def __init__(self, task: StoryTask) -> None:
        encoder = task.encoder
        self._reading = reading = task.design.reading
        if reading.task == "link":
            assert task.run is not None  # only a trained run is exported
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
