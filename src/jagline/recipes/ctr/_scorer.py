"""A trained click model on raw files."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from torch import nn

import jagline as jl
from jagline.formats import InputFile, MemoryRows
from jagline.recipes import Encoded, MemoryStore, Scorer, own_test_split, say
from jagline.recipes.ctr._features import Features
from jagline.recipes.ctr._options import Options, Scoring
from jagline.recipes.ctr._stores import encoded, features_folder
from jagline.recipes.ctr._training import SCORING_BATCH, build_model, metrics_for

_FIELDS_SHOWN = 6


class ClickScorer(Scorer):
    schema = pa.schema({"score": pa.float64()})
    batch_size = SCORING_BATCH

    def __init__(self, run: jl.Run, scoring: Scoring) -> None:
        super().__init__(run, scoring)
        self.options, self.features = Options(**run.settings["options"]), Features.load(features_folder(run.path))
        self._skip = scoring.skip_bad_rows

    def build_model(self) -> nn.Module:
        return build_model(self.options, self.features)

    def evaluate(self, paths: Sequence[str]) -> dict[str, Any]:
        store = encoded(paths, self.features, skip_bad_rows=self._skip) if paths else own_test_split(self.run)
        _report_unknown(store)
        return self.scores(Encoded(store), metrics_for(self.features))

    def evaluate_rows(self, rows: MemoryRows) -> dict[str, Any]:
        return self.evaluate_file(self._file(rows))

    def encode_files(self, paths: Sequence[str]) -> Encoded:
        store = encoded(paths, self.features, need_label=False, skip_bad_rows=self._skip)
        _report_unknown(store)
        return Encoded(store)

    def encode_rows(self, rows: MemoryRows) -> Encoded:
        return Encoded(MemoryStore(self.features.encode(self._file(rows), skip_bad_rows=self._skip)))

    def predictions(self, encoded: Encoded) -> Iterator[dict[str, Any]]:
        store, scores = encoded.store, self.outputs(encoded).double().sigmoid().numpy()
        if "id" not in store.schema or not len(store):
            yield {"score": scores}
            return
        start = 0
        for batch in store.batches(["id"]):
            yield {"id": batch["id"], "score": scores[start : start + len(batch)]}
            start += len(batch)

    def _file(self, rows: MemoryRows) -> InputFile:
        if len(self.features.separators) < len(self.features.fields):
            rows.refuse_columns()
        if not self.features.is_sparse:
            return rows.joined(self.features.separators).file()
        lines = rows.cells("line") if "line" in rows.names else [""]
        if not all(isinstance(line, str) and len(line.strip().splitlines()) == 1 for line in lines):
            raise jl.JaglineError(
                'this run reads libsvm, libffm or feed rows; give each as a line of text, as in {"line": "3:1 17:0.5"}'
            )
        return InputFile(rows.name, partial(pa.BufferReader, "\n".join(line.strip("\r\n") for line in lines).encode()))


def _report_unknown(store: jl.Store) -> None:
    counts = sorted(((count, field) for field, count in store.metadata["unknown"].items() if count), reverse=True)
    if counts:
        more = f" and {len(counts) - _FIELDS_SHOWN} more fields" if len(counts) > _FIELDS_SHOWN else ""
        listed = ", ".join(f"{field} {count:,}" for count, field in counts[:_FIELDS_SHOWN])
        say(f"unknown or rare ids in {len(store):,} rows: {listed}{more}")
