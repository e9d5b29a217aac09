"""A trained story model on raw files."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

import jagline as jl
from jagline.formats import MemoryRows
from jagline.recipes import Encoded, Encoder, MemoryStore, Scorer, own_test_split, read_versioned, say, write_json
from jagline.recipes.narrative._batches import AsGraph
from jagline.recipes.narrative._design import ENCODER, VERSION, Design
from jagline.recipes.narrative._model import StoryModel
from jagline.recipes.narrative._options import Options, Scoring
from jagline.recipes.narrative._packing import Packer
from jagline.recipes.narrative._reader import NodeReader
from jagline.recipes.narrative._scores import Decisions, decide, kinds_of, score
from jagline.recipes.narrative._stores import entries, for_role, graphs
from jagline.recipes.narrative._vectors import with_vectors

THRESHOLDS = "thresholds.json"
_BATCH_NODES = 1024
_ROWS_AT_ONCE = 1 << 16
_NODE_COLUMNS = {"story": pa.string(), "line": pa.int32(), "sentence": pa.string(), "character": pa.string()}


class StoryScorer(Scorer):
    def __init__(self, run: jl.Run, scoring: Scoring) -> None:
        super().__init__(run, scoring)
        self.design, self.encoder = Design.of_run(run), Encoder(run.path / ENCODER)
        self.thresholds, labels = _load_thresholds(run, self.design), self.design.reading.labels
        self.schema = pa.schema(
            [*_NODE_COLUMNS.items(), *((label, pa.float64()) for label in labels)]
            + [(f"{label}_predicted", pa.int8()) for label in labels]
        )
        self._tokenising = threading.Lock()  # each call of the tokenizer changes its settings
        # A spaCy model is code, so its name is never taken from a run.
        usual = "none" if run.settings["options"]["find_characters"].lower() == "none" else Options.find_characters
        self._packer = Packer(
            design=self.design,
            encoder=self.encoder,
            find_characters=scoring.find_characters or usual,
            skip_bad_rows=scoring.skip_bad_rows,
        )

    def build_model(self) -> nn.Module:
        return StoryModel(self.design, NodeReader(self.encoder, pretrained=False))

    def evaluate(self, paths: Sequence[str]) -> dict[str, Any]:
        reading = self.design.reading
        store = (
            for_role(graphs(paths, self._packer), "test", reading.task, paths) if paths else own_test_split(self.run)
        )
        decisions = Decisions.of(self._outputs(store))
        if not len(decisions.logits):
            raise jl.JaglineError(f"no story here has enough edges to hide a share of {self.design.hide}")
        return score(decisions, self.thresholds, reading)

    def encode_files(self, paths: Sequence[str]) -> Encoded:
        return Encoded(graphs(paths, self._without_labels()), AsGraph(self.design))

    def encode_rows(self, rows: MemoryRows) -> Encoded:
        with self._tokenising:
            return Encoded(MemoryStore(self._without_labels().batches([rows.file()])), AsGraph(self.design))

    def predictions(self, encoded: Encoded) -> Iterator[pa.Table]:
        store, reading = encoded.store, self.design.reading
        logits = self._outputs(store)["logits"]
        chances = (logits.softmax(1) if reading.task == "sentiment" else logits.sigmoid()).double().numpy()
        chosen = decide(logits.numpy(), self.thresholds, reading.task).astype(np.int8)
        table = pa.concat_tables(map(_nodes, store.batches(["story", "place", "line", "sentence", "character"])))
        for number, label in enumerate(reading.labels):
            table = table.append_column(label, pa.array(chances[:, number]))
        for number, label in enumerate(reading.labels):
            table = table.append_column(f"{label}_predicted", pa.array(chosen[:, number]))
        order = pc.sort_indices(table["place"])
        for start in range(0, len(order), _ROWS_AT_ONCE):
            yield table.drop_columns("place").take(order[start : start + _ROWS_AT_ONCE])

    def batch_size_for(self, encoded: Any) -> int:
        return scoring_batch(encoded.store)

    def _without_labels(self) -> Packer:
        reading = self.design.reading
        if reading.task == "link":
            raise jl.JaglineError(
                f"{self.run.url or self.run.path} was trained on links, so it has no labels to predict; "
                "score it with `jagline eval`, or train another task from it with --init"
            )
        return replace(self._packer, design=replace(self.design, reading=replace(reading, labels=[])))

    def _outputs(self, store: jl.Store | MemoryStore) -> dict[str, Tensor]:
        if self.design.freeze and isinstance(store, jl.Store) and isinstance(self.model, StoryModel):
            store = with_vectors(store, self.model.reader, workers=self.scoring.workers, device=self.scoring.device)
        return self.outputs(Encoded(store, AsGraph(self.design)))


def scoring_batch(store: jl.Store) -> int:
    """How many of the store's stories to score at once."""
    return max(1, round(_BATCH_NODES * len(store) / entries(store, "line")))


def save_thresholds(run: jl.Run, design: Design, logits: np.ndarray) -> None:
    chances = dict(zip(kinds_of(design.reading), torch.from_numpy(logits).sigmoid().tolist(), strict=True))
    write_json(run.path / THRESHOLDS, {"format": "jagline-thresholds", "version": VERSION, "thresholds": chances})
    if len(set(chances.values())) == 1:
        say(f"threshold: {next(iter(chances.values())):.3f}")
    else:
        say("thresholds: " + ", ".join(f"{name} {chance:.3f}" for name, chance in chances.items()))


def _load_thresholds(run: jl.Run, design: Design) -> np.ndarray:
    names, path = kinds_of(design.reading), run.path / THRESHOLDS
    if not path.exists():
        if design.reading.task != "sentiment":
            say(f"{run.url or run.path} has no {THRESHOLDS} until its training ends; using 0.5")
        return np.zeros(len(names))
    saved = read_versioned(path, "thresholds", VERSION).get("thresholds")
    chances = [saved.get(name) if isinstance(saved, dict) else None for name in names]
    if not all(isinstance(chance, (int, float)) and 0 <= chance <= 1 for chance in chances):
        raise jl.JaglineError(f"{path} must give a threshold from 0 to 1 for each of {', '.join(names)}")
    return torch.tensor(chances, dtype=torch.float64).logit().numpy()


def _nodes(batch: pa.RecordBatch) -> pa.Table:
    stories = batch["story"].take(pc.list_parent_indices(batch["line"]))
    return pa.table(
        {"story": stories} | {name: batch[name].flatten() for name in batch.schema.names if name != "story"}
    )
