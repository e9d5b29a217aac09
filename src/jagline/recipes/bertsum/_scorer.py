"""A trained summariser on raw files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import pyarrow as pa
from torch import nn

import jagline as jl
from jagline.formats import MemoryRows
from jagline.recipes import Encoded, Encoder, MemoryStore, Scorer, own_test_split, read_versioned, say, write_json
from jagline.recipes.bertsum._documents import read_documents
from jagline.recipes.bertsum._layout import Layout
from jagline.recipes.bertsum._model import SentenceScorer
from jagline.recipes.bertsum._options import Options, Packing, Reading, Scoring
from jagline.recipes.bertsum._packer import VERSION, Packer
from jagline.recipes.bertsum._rouge import rouge_for
from jagline.recipes.bertsum._rows import as_rows
from jagline.recipes.bertsum._selection import TEXT_COLUMNS, Scored, scored_documents, summaries
from jagline.recipes.bertsum._stores import encoder_folder, having_summaries, labelled, packed, report_gaps, run_setup

SCORING_BATCH = 8

SELECTION = "selection.json"
_USUAL_COUNT = 3
_MOST_SENTENCES_IN_WINDOWS = 5000
_ROWS_AT_ONCE = 1024


class Summariser(Scorer):
    schema = pa.schema({"id": pa.string(), "summary": pa.string()})
    batch_size = SCORING_BATCH

    def __init__(self, run: jl.Run, scoring: Scoring) -> None:
        super().__init__(run, scoring)
        packing, options = Packing(**run_setup(run)["packing"]), Options(**run.settings["options"])
        most = scoring.max_sentences or (_MOST_SENTENCES_IN_WINDOWS if scoring.windows else packing.max_sentences)
        packing = replace(packing, windows=packing.windows or scoring.windows, max_sentences=most)
        self.options, self.encoder = options, Encoder(encoder_folder(run.path))
        self.packer = Packer(packing, Layout.of(self.encoder, packing.max_tokens))
        self._reading = replace(
            Reading.of(scoring),
            text_column=scoring.text_column or options.text_column,
            summary_column=scoring.summary_column or options.summary_column,
        )
        self.count = scoring.sentences or options.sentences or _saved_count(run)
        self.blocking = (scoring.blocking or options.blocking) == "trigram"

    def build_model(self) -> nn.Module:
        network = self.encoder.model(pretrained=False)
        return SentenceScorer(network, self.options, marker_last=self.packer.layout.marker_last)

    def evaluate(self, paths: Sequence[str]) -> dict[str, Any]:
        paths = paths or [str(own_test_split(self.run).path)]
        store = having_summaries(labelled(paths, self._reading, self.packer))
        rouge = rouge_for(self.packer.packing.language)
        totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for batch, documents in self._scored(store, "oracle"):
            references = [document.reference for document in documents]
            for system, chosen in self._systems(documents, batch["oracle"].tolist()).items():
                for name, mean in rouge.mean(references, chosen).items():
                    totals[system][name] += mean * len(batch) / len(store)
        scores = {system: dict(means) for system, means in totals.items()}
        return {"rows": len(store)} | scores.pop("model") | {"sentences": self.count, "baselines": scores}

    def encode_files(self, paths: Sequence[str]) -> Encoded:
        store = packed(paths, self._reading, self.packer, need_summary=False)
        report_gaps(store, "empty", "cut")
        return Encoded(store)

    def encode_rows(self, rows: MemoryRows) -> Encoded:
        read = read_documents([rows.file()], replace(self._reading, mapping=None), need_summary=False)
        documents = [replace(each, id=each.id or str(number)) for number, each in enumerate(read, 1)]
        return Encoded(MemoryStore([as_rows(documents, self.packer.packing, self.packer.layout)]))

    def predictions(self, encoded: Encoded) -> Iterator[Any]:
        if not len(encoded.store):
            yield self.schema.empty_table()
            return
        for batch, documents in self._scored(encoded.store, "id"):
            chosen = summaries(documents, self.count, blocking=self.blocking)
            yield {"id": batch["id"], "summary": pa.array(map("\n".join, chosen), pa.string())}

    def _systems(self, documents: list[Scored], oracles: list[list[bool]]) -> dict[str, list[list[str]]]:
        systems = {"model": summaries(documents, self.count, blocking=self.blocking)}
        for count in sorted({1, 2, 3, self.count}):
            systems[f"lead-{count}"] = [document.text(document.eligible[:count]) for document in documents]
        systems["oracle"] = [
            document.text(list(compress(document.eligible, taken)))
            for document, taken in zip(documents, oracles, strict=True)
        ]
        return systems

    def _scored(self, store: jl.Store | MemoryStore, column: str) -> Iterator[tuple[pa.RecordBatch, list[Scored]]]:
        scores, done = self.outputs(Encoded(store)), 0
        for whole in store.batches([*TEXT_COLUMNS, column]):
            for start in range(0, len(whole), _ROWS_AT_ONCE):
                batch = whole.slice(start, _ROWS_AT_ONCE)
                yield batch, list(scored_documents(batch, scores[done : done + len(batch)]))
                done += len(batch)


def save_count(run: jl.Run, count: int, rouge1_by_count: dict[int, float]) -> None:
    content = {"format": "jagline-selection", "version": VERSION, "sentences": count, "rouge1": rouge1_by_count}
    write_json(run.path / SELECTION, content)


def _saved_count(run: jl.Run) -> int:
    if not (run.path / SELECTION).exists():
        count = int(run.metrics.get("sentences", _USUAL_COUNT))
        say(f"{run.url or run.path} is unfinished; summaries have {count} sentences unless you pass --sentences")
        return count
    count = read_versioned(run.path / SELECTION, "selection", VERSION).get("sentences", 0)
    if not isinstance(count, int) or count < 1:
        raise jl.JaglineError(f"{run.path / SELECTION} is damaged: it has no number of sentences; pass --sentences")
    return count
