"""The task: a story's labels or hidden edges, their thresholds and scores, the report's panels and the ONNX form."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

import jagline as jl
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._scorer import Encoded, Scorer
from jagline.recipes import Data, OnnxForm, Port, Setup, Splits, Task, Training
from jagline.recipes._stores import count_entries, rows_where, settings_version, whole_column
from jagline.recipes._text import ENCODER, refuse_if_finished, shortened
from jagline.recipes.narrative._design import PRETRAINING, RUN_VERSION, UNLABELLED, VERSION, Design, StoryReading
from jagline.recipes.narrative._graph import RELATIONS
from jagline.recipes.narrative._model import AsGraph, NodeReader, StoryModel, labelled, loss_for, with_vectors
from jagline.recipes.narrative._options import Options
from jagline.recipes.narrative._preprocessor import StoryHoldOut, StoryPreprocessor, for_role, scoring_batch
from jagline.recipes.panels import Graph, Panel, Sample
from jagline.util._estimates import of_totals
from jagline.util._files import read_versioned, write_json
from jagline.util._messages import say

THRESHOLDS = "thresholds.json"
_LEAST_POSITIVES = 5
_LOGITS = np.arange(-160, 161) * 0.05  # the thresholds that are tried
_SMOOTHING = np.exp(-0.5 * (np.arange(-9, 10) / 3) ** 2)
_FEW_STORIES = 500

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


class Decisions(NamedTuple):
    """Yes-or-no questions, flat: each one's logit, its true answer, and which label or relation it asks about."""

    logits: np.ndarray
    truth: np.ndarray
    kinds: np.ndarray

    @classmethod
    def of(cls, output: Mapping[str, Tensor]) -> "Decisions":
        if "relations" in output:
            return cls(output["logits"].numpy(), output["labels"].numpy() > 0, output["relations"].numpy())
        logits, labels = (part.numpy() for part in labelled(output))
        return cls(logits.ravel(), labels.ravel() > 0, np.tile(np.arange(logits.shape[1]), len(logits)))


def kinds_of(reading: StoryReading) -> Sequence[str]:
    return RELATIONS if reading.task == "link" else reading.labels


def best_threshold(logits: np.ndarray, truth: np.ndarray) -> float:
    """The logit at which F1 peaks. The curve is smoothed, since its highest point on a small set is mostly noise."""
    if not truth.any():
        return 0.0
    bins = np.searchsorted(_LOGITS, logits, side="right")
    hits, chosen = (np.bincount(bins, own, len(_LOGITS) + 1)[::-1].cumsum()[::-1][1:] for own in (truth, None))
    curve = np.pad(2 * hits / (chosen + truth.sum()), len(_SMOOTHING) // 2, mode="edge")
    smooth = np.convolve(curve, _SMOOTHING / _SMOOTHING.sum(), "valid")
    raw = curve[len(_SMOOTHING) // 2 :][: len(_LOGITS)]
    smooth[raw < raw.max() - 1 / np.sqrt(truth.sum()) / 4] = 0  # but a narrow peak that is well above the noise is real
    best = np.flatnonzero(smooth >= smooth.max() - 1e-9)
    return float(_LOGITS[best[np.abs(_LOGITS[best]).argmin()]])


def choose_thresholds(decisions: Decisions, reading: StoryReading, *, each: bool) -> np.ndarray:
    """A threshold, as a logit, for each label or relation. One with few positives takes the shared threshold."""
    logits, truth, kinds = decisions
    thresholds = np.full(len(kinds_of(reading)), best_threshold(logits, truth))
    if each or reading.task == "link":  # the link task's score is a mean over relations
        for kind in np.flatnonzero(np.bincount(kinds[truth]) >= _LEAST_POSITIVES):
            thresholds[kind] = best_threshold(logits[kinds == kind], truth[kinds == kind])
    return thresholds


def decide(logits: np.ndarray, thresholds: np.ndarray, task: str) -> np.ndarray:
    """Which labels are predicted, from [nodes, labels] logits. Sentiment has one label for each node."""
    return np.eye(logits.shape[1], dtype=bool)[logits.argmax(1)] if task == "sentiment" else logits >= thresholds


def score(
    decisions: Decisions, thresholds: np.ndarray, reading: StoryReading, stories: np.ndarray | None = None
) -> dict[str, Any]:
    """Precision, recall and F1: micro-averaged for labels; for sentiment and links, from means over the classes.

    `stories` has the number of each decision's story, for the scores' intervals.
    """
    logits, truth, kinds = decisions
    names = kinds_of(reading)
    if reading.task == "link":
        chosen = logits >= thresholds[kinds]
    else:
        chosen = decide(logits.reshape(-1, len(names)), thresholds, reading.task).ravel()
    cells = kinds if stories is None else stories * len(names) + kinds
    size = (cells.max(initial=0) // len(names) + 1) * len(names)
    counts = [np.bincount(cells, own, size).reshape(-1, len(names)) for own in (chosen & truth, chosen, truth, None)]
    hits, predicted, true, total = (each.sum(0) for each in counts)

    def overall(name: str, totals: np.ndarray) -> float:
        own = totals.reshape(3, -1)
        own = own[:, true > 0] if reading.task in PRETRAINING else own.sum(1, keepdims=True)
        means = (own[0] / own[1:].clip(min=1)).sum(1) / max(own.shape[1], 1)
        return (_with_f1(*means) | {"accuracy": float(own[0].sum() / max(own[2].sum(), 1))})[name]

    precision, recall = hits / predicted.clip(min=1), hits / true.clip(min=1)
    each = {
        name: _with_f1(precision[kind], recall[kind]) | {"positives": int(true[kind])}
        for kind, name in enumerate(names)
    }
    figures = ["precision", "recall", "f1", *(["accuracy"] if reading.task == "sentiment" else [])]
    whole: dict[str, Any] = {name: of_totals(partial(overall, name), np.hstack(counts[:3])) for name in figures}
    if reading.task == "sentiment":
        whole["baseline_accuracy"] = float(true.max() / max(true.sum(), 1))  # of always the commonest class
    else:
        whole["baseline_f1"] = overall("f1", np.concatenate([true, total, true]))  # of always yes
    if reading.task != "link":
        return {"rows": len(logits) // len(names)} | whole | {"labels": each}
    for kind, name in enumerate(names):
        count = max(total[kind], 1)
        each[name] |= {
            "candidates": int(total[kind]),
            "always_edge_f1": float(2 * true[kind] / (true[kind] + count)),
            "accuracy": float((total[kind] - predicted[kind] - true[kind] + 2 * hits[kind]) / count),
            "majority_accuracy": float(max(true[kind], total[kind] - true[kind]) / count),
        }
    return {"rows": len(logits)} | whole | {"relations": each}


def validation_scores(
    output: Mapping[str, Tensor], columns: Any, *, reading: StoryReading, each: bool
) -> dict[str, float]:
    """The scores at the best thresholds for these stories. The first score picks the model to keep."""
    decisions = Decisions.of(output)
    scores = score(decisions, choose_thresholds(decisions, reading, each=each), reading)
    figures = {name: scores[name] for name in ("f1", "precision", "recall")}
    if reading.task != "link":
        return figures
    # The mean over relations swings with a few edges of a rare one.
    losses = np.logaddexp(0, np.where(decisions.truth, -decisions.logits, decisions.logits))
    return {"logloss": float(losses.mean()) if len(losses) else float("nan")} | figures


def _with_f1(precision: float, recall: float) -> dict[str, Any]:
    f1 = 2 * precision * recall / (precision + recall) if precision + recall else 0.0
    return {"precision": float(precision), "recall": float(recall), "f1": float(f1)}


def choose_and_save_thresholds(
    run: jl.Run, model: StoryModel, *, train: jl.Store, valid: jl.Store | None, each: bool, device: str
) -> None:
    """After training, choose the thresholds on the validation stories, and keep them in the run."""
    design = Design.of_run(run)
    if valid is None:
        say("no --valid: thresholds are chosen on training stories")
        some = StoryHoldOut().draw(np.arange(len(train))) if len(train) > _FEW_STORIES else np.ones(len(train), bool)
        valid = rows_where(train, some, "the stories that choose the thresholds")
    output = jl.predict(model, valid, batch_size=scoring_batch(valid), transform=AsGraph(design), device=device)
    logits = torch.from_numpy(choose_thresholds(Decisions.of(output), design.reading, each=each))
    thresholds = dict(zip(kinds_of(design.reading), logits.sigmoid().tolist(), strict=True))
    write_json(run.path / THRESHOLDS, {"format": "jagline-thresholds", "version": VERSION, "thresholds": thresholds})
    if len(set(thresholds.values())) == 1:
        say(f"threshold: {next(iter(thresholds.values())):.3f}")
    else:
        say("thresholds: " + ", ".join(f"{name} {threshold:.3f}" for name, threshold in thresholds.items()))


def saved_thresholds(run: jl.Run, reading: StoryReading) -> np.ndarray:
    """The run's threshold for each label or relation, as a logit."""
    names, path = kinds_of(reading), run.path / THRESHOLDS
    if not path.exists():
        if reading.task != "sentiment":
            refuse_if_finished(run, THRESHOLDS)
            say(f"{run.url or run.path} has no {THRESHOLDS} until its training ends; using 0.5")
        return np.zeros(len(names))
    saved = read_versioned(path, "thresholds", VERSION).get("thresholds")
    thresholds = [saved.get(name) if isinstance(saved, dict) else None for name in names]
    if not all(isinstance(threshold, (int, float)) and 0 <= threshold <= 1 for threshold in thresholds):
        raise jl.JaglineError(f"{path} must give a threshold from 0 to 1 for each of {', '.join(names)}")
    return torch.tensor(thresholds, dtype=torch.float64).logit().numpy()


class StoryTask(Task[StoryPreprocessor, Options]):
    """Labels nodes, or finds hidden edges. A trained run's `thresholds` has a logit for each label or relation."""

    _main_metric, _answer_columns = "f1", ("sentence", "labels")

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
            settings={"version": settings_version(data.resumed, RUN_VERSION)} | asdict(design),
            parameter_groups=partial(_parameter_groups, options=self.options, width=encoder.config.hidden_size),
            finish=None if design.reading.task == "sentiment" else finish,
        )

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        return Encoded(store, AsGraph(self.design), batch_size=scoring_batch(store) if len(store) else None)

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        store: Any = encoded.store
        reading, parts, stories, first = self.design.reading, [], [], 0
        encoded = self._with_vectors(scorer, for_role(store, "test", reading, "the input"))
        for rows, output in scorer.stream(encoded):
            parts.append(Decisions.of(output))
            of_nodes = first + pc.list_parent_indices(rows["splits"]).to_numpy()
            if reading.task == "link":
                stories.append(of_nodes[output["sources"].numpy()])
            else:
                stories.append(of_nodes[output["labels"][:, 0].numpy() != UNLABELLED].repeat(len(reading.labels)))
            first += len(rows)
        decisions = Decisions(*map(np.concatenate, zip(*parts, strict=True)))
        if not len(decisions.logits):
            raise jl.JaglineError(f"no story here has enough edges to hide a share of {self.design.hide}")
        return score(decisions, self.thresholds, reading, np.concatenate(stories))

    def learnt_share(self, encoded: Encoded) -> float:
        """Of a training file that has a partition for testing, `evaluate` takes only that."""
        return 0.0 if "test" in whole_column(encoded.store, "partition") else super().learnt_share(encoded)

    def _fingerprint(self, store: jl.Store | MemoryStore) -> str:
        design = self.design
        asked = (design.hide, design.negatives) if design.reading.task == "link" else design.reading.labels
        return f"{design.reading.task} {asked} {super()._fingerprint(store)}"

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[pa.Table]:
        store, reading = encoded.store, self.design.reading
        logits = scorer.outputs(self._with_vectors(scorer, store))["logits"]
        probabilities = (logits.softmax(1) if reading.task == "sentiment" else logits.sigmoid()).double().numpy()
        chosen = decide(logits.numpy(), self.thresholds, reading.task).astype(np.int8)
        table = pa.concat_tables(map(_nodes, store.batches(["story", "place", "line", "sentence", "character"])))
        for name, column in zip(self.schema.names[len(_NODE_COLUMNS) :], [*probabilities.T, *chosen.T], strict=True):
            table = table.append_column(name, pa.array(column))
        order = pc.sort_indices(table["place"])
        for start in range(0, len(order), _ROWS_AT_ONCE):
            yield table.drop_columns("place").take(order[start : start + _ROWS_AT_ONCE])

    def _with_vectors(self, scorer: Scorer, store: jl.Store | MemoryStore) -> Encoded:
        """A frozen encoder's outputs for files come from the cache. An export runs its own encoder."""
        if self.design.freeze and isinstance(store, jl.Store) and isinstance(scorer.model, StoryModel):
            store = with_vectors(store, scorer.model.reader, workers=self.scoring.workers, device=self.scoring.device)
        return self.encoded(store)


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
