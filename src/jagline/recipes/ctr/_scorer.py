"""A trained click model on raw files."""

from collections.abc import Iterator, Sequence
from typing import Any

import jagline as jl
from jagline.recipes import own_test_split, say
from jagline.recipes.ctr._features import Features
from jagline.recipes.ctr._options import Options, Scoring
from jagline.recipes.ctr._stores import encoded, features_folder
from jagline.recipes.ctr._training import SCORING_BATCH, build_model, metrics_for

_FIELDS_SHOWN = 6


class ClickScorer:
    def __init__(self, run: jl.Run, scoring: Scoring) -> None:
        self._run, self._skip = run, scoring.skip_bad_rows
        self._features = Features.load(features_folder(run.path))
        self._model = build_model(Options(**run.settings["options"]), self._features)
        run.load_weights(self._model)
        batch_size = SCORING_BATCH if scoring.batch_size is None else scoring.batch_size
        self._how: dict[str, Any] = {"workers": scoring.workers, "device": scoring.device, "batch_size": batch_size}

    def evaluate(self, paths: Sequence[str]) -> dict[str, Any]:
        store = encoded(paths, self._features, skip_bad_rows=self._skip) if paths else own_test_split(self._run)
        _report_unknown(store)
        return {"rows": len(store)} | jl.evaluate(self._model, store, metrics=metrics_for(self._features), **self._how)

    def predict(self, paths: Sequence[str]) -> Iterator[dict[str, Any]]:
        store = encoded(paths, self._features, need_label=False, skip_bad_rows=self._skip)
        _report_unknown(store)
        scores = jl.predict(self._model, store, **self._how).double().sigmoid().numpy()
        if "id" not in store.schema or not len(store):
            yield {"score": scores}
            return
        start = 0
        for batch in store.batches(["id"]):
            yield {"id": batch["id"], "score": scores[start : start + len(batch)]}
            start += len(batch)


def _report_unknown(store: jl.Store) -> None:
    counts = sorted(((count, field) for field, count in store.metadata["unknown"].items() if count), reverse=True)
    if counts:
        more = f" and {len(counts) - _FIELDS_SHOWN} more fields" if len(counts) > _FIELDS_SHOWN else ""
        listed = ", ".join(f"{field} {count:,}" for count, field in counts[:_FIELDS_SHOWN])
        say(f"unknown or rare ids in {len(store):,} rows: {listed}{more}")
