"""The preprocessor: stories as graphs, with the encoder's tokens for each node."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.loading._derived import derived
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._preprocessor import Dependencies
from jagline.recipes import Preprocessor, Source
from jagline.recipes._text import Encoder, has_own_columns
from jagline.recipes.narrative._design import ENCODER, VERSION, Design, Reading, digest, settle, version_checked
from jagline.recipes.narrative._options import Options, Scoring
from jagline.recipes.narrative._packing import Packer, count_entries


@dataclass(frozen=True)
class StoryPreprocessor(Preprocessor):
    """Nothing is learnt from the stories: the options and the encoder's tokenizer decide every row."""

    design: Design
    encoder: Encoder
    find_characters: str
    _tokenising: threading.Lock = field(default_factory=threading.Lock)  # each call changes the tokenizer's settings

    @classmethod
    def fit(cls, source: Source) -> Self:
        return cls._of(source.options, store=None, run=None)

    @classmethod
    def inherit(cls, source: Source, like: jl.Store | jl.Run | None, resumed: jl.Run | None) -> Self:
        options = source.options
        if isinstance(like, jl.Store):
            return cls._of(options, store=like, run=None)
        if source.packing and like is not None and options.task is None and options.labels is None:
            options = replace(options, task=Design.of_run(like).reading.task)  # unlike --init, even a pre-training task
        return cls._of(options, store=next(iter(source.stores), None), run=like)

    @classmethod
    def load(cls, owner: jl.Store | jl.Run, options: Scoring) -> Self:
        assert isinstance(owner, jl.Run)  # training always inherits
        # A spaCy model is code, so its name is never taken from a run.
        usual = "none" if owner.settings["options"]["find_characters"].lower() == "none" else Options.find_characters
        return cls(Design.of_run(owner), Encoder(owner.path / ENCODER), options.find_characters or usual)

    @classmethod
    def _of(cls, options: Options, *, store: jl.Store | None, run: jl.Run | None) -> Self:
        return cls(*settle(options, store, run), options.find_characters)

    def save(self, folder: Path) -> None:
        self.encoder.save(folder / ENCODER)

    @property
    def fingerprint(self) -> str:
        return digest([self.row_settings, self.find_characters, self.encoder.config.to_json_string()])

    def encode(self, source: Source) -> Iterator[pa.RecordBatch]:
        return Packer(self._reading_for(source), self.encoder, self.find_characters).batches(source)

    def in_memory(self, source: Source) -> MemoryStore:
        with self._tokenising:
            return super().in_memory(source)

    def reuse(self, source: Source) -> jl.Store:
        for store in source.stores:
            _require_packed_for(store, self._reading_for(source), labelled=source.labelled)
        if len({tuple(store.metadata["reading"]["labels"]) for store in source.stores}) > 1:
            raise jl.JaglineError(f"the stores {source.name} were packed for different tasks; give them one by one")
        return source.stores[0] if len(source.stores) == 1 else _joined_in_order(source.stores)

    @classmethod
    def depends_on(cls, source: Source, fitted: Self | None) -> Dependencies:
        return Dependencies(settings=has_own_columns(source), names=True)  # a file's suffix can tell a table from prose

    def describe(self, store: jl.Store) -> str:
        nodes, edges = count_entries(store, "line"), count_entries(store, "edges")
        return f"{len(store):,} stories, with {nodes:,} nodes and {edges:,} edges"

    @property
    def row_settings(self) -> dict[str, Any]:
        return {"version": VERSION, "encoder": self.design.encoder, "reading": asdict(self.design.reading)}

    def _reading_for(self, source: Source) -> Reading:
        if not source.labelled and self.design.reading.task == "link":
            raise jl.JaglineError(
                "this run was trained on links, so it has no labels to predict; "
                "score it with `jagline eval`, or train another task from it with --init"
            )
        return self.design.reading


def _require_packed_for(store: jl.Store, wanted: Reading, *, labelled: bool) -> None:
    packed = version_checked(store.metadata, store.path)["reading"]
    ignored = () if labelled and wanted.labels else ("task", "labels")
    for name, value in asdict(wanted).items():
        if name not in ignored and packed[name] != value:
            difference = "another tokenizer" if name == "tokenizer" else f"{name} {packed[name]}, not {value}"
            raise jl.JaglineError(
                f"{store.url or store.path} was packed with {difference}. Give the raw files instead, or pack them "
                "again with the same options, or with --like and the training store or run"
            )


def _joined_in_order(stores: Sequence[jl.Store]) -> jl.Store:
    """The stores as one, with each one's nodes placed after those of the one before."""

    def batches() -> Iterator[pa.RecordBatch]:
        end = 0
        for store in stores:
            start = end
            for batch in store.batches():
                old = batch["place"]
                places = pc.add(old.flatten(), start)
                end = max(end, int(np.max(places)) + 1)
                moved = type(old).from_arrays(pc.subtract(old.offsets, old.offsets[0]), places)
                yield batch.set_column(batch.schema.get_field_index("place"), "place", moved)

    return derived(stores[0], "with the stories of further stores", batches, [store.fingerprint for store in stores])
