"""A trained run on raw files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.recipes import own_test_split, say
from jagline.recipes.din._batches import Batch, Expander, as_ragged
from jagline.recipes.din._catalog import UNKNOWN, Catalog, TableRows
from jagline.recipes.din._examples import COPIED
from jagline.recipes.din._histories import HISTORIES, Histories, Rows, prefixes
from jagline.recipes.din._lists import Lists, arrow_lists, positions_in
from jagline.recipes.din._options import Options, Scoring
from jagline.recipes.din._packing import VOCABULARY, Reading, packed
from jagline.recipes.din._ranking import Ranker
from jagline.recipes.din._splits import labelled
from jagline.recipes.din._training import METRICS, SCORING_BATCH, build_model

_RANKING_BATCH = 64


class InterestScorer:
    def __init__(self, run: jl.Run, scoring: Scoring) -> None:
        self._run, self._scoring = run, scoring
        self._options = Options(**run.settings["options"])
        self._vocabulary = Catalog(run.path / VOCABULARY)
        self._model = build_model(self._options, self._vocabulary)
        run.load_weights(self._model)
        inputs = replace(
            self._options.inputs, items=scoring.items, format=scoring.format, skip_bad_rows=scoring.skip_bad_rows
        )
        self._reading = Reading(inputs=inputs, like=self._vocabulary)
        usual = SCORING_BATCH if scoring.top is None else _RANKING_BATCH
        batch_size = usual if scoring.batch_size is None else scoring.batch_size
        self._how: dict[str, Any] = {"workers": scoring.workers, "device": scoring.device, "batch_size": batch_size}

    def evaluate(self, paths: Sequence[str]) -> dict[str, Any]:
        if self._scoring.top is not None:
            raise jl.JaglineError("--top is an option of predict, not of eval")
        rows = labelled(paths, self._reading) if paths else Rows.open(own_test_split(self._run).path)
        scores = jl.evaluate(self._model, rows.store, metrics=METRICS, transform=self._expander(rows), **self._how)
        return {"rows": len(rows.store)} | scores

    def predict(self, paths: Sequence[str]) -> Iterator[dict[str, Any]]:
        known = self._run.path / HISTORIES
        users = Histories(known) if known.is_dir() else None
        ranking = self._scoring.top is not None
        rows = packed(paths, replace(self._reading, purpose="rank" if ranking else "score", users=users))
        yield self._best_items(rows) if ranking else self._scores(rows)

    def _scores(self, rows: Rows) -> dict[str, Any]:
        logits = jl.predict(self._model, rows.store, transform=self._expander(rows), **self._how)
        return _copied(rows) | {"score": logits[:, 0].double().sigmoid().numpy()}

    def _best_items(self, rows: Rows) -> dict[str, Any]:
        expander, store = self._expander(rows), rows.histories.store

        def with_seen(batch: Batch, ctx: jl.Context) -> Batch:
            """The whole history counts as seen, whatever --max-history leaves of it."""
            seen = prefixes(store, batch["history"].numpy(), batch["position"].numpy())
            table_rows = Lists(expander.table_rows.items[seen.values], seen.lengths)
            return expander(batch, ctx) | {"seen": as_ragged(table_rows)}

        ranker = Ranker(self._model, TableRows.of(self._vocabulary, self._vocabulary), self._scoring)
        found = jl.predict(ranker, rows.store, transform=with_seen, **self._how)
        best, because = Lists.from_ragged(found["item"]), Lists.from_ragged(found["because"].values)
        return {
            "row": best.row_ids + 1,
            **{name: column.take(best.row_ids) for name, column in _copied(rows).items()},
            "rank": positions_in(best.lengths) + 1,
            "item": self._vocabulary.ids.take(best.values),
            "score": found["logit"].values.double().sigmoid().numpy(),
            "because": arrow_lists(rows.histories.catalog.ids.take(because.values), because.lengths),
            "weights": Lists(found["weights"].values.values.double().numpy().round(6), because.lengths).to_arrow(),
        }

    def _expander(self, rows: Rows) -> Expander:
        expander = Expander(rows, self._vocabulary, self._options)
        if unknown := int((expander.table_rows.items == UNKNOWN).sum()):
            say(f"unknown items: {unknown:,}; they are scored by their categories, if the rows or --items give any")
        if users := rows.store.metadata.get("unknown_users"):
            say(f"rows with an unknown user: {users:,}; their history is empty")
        return expander


def _copied(rows: Rows) -> dict[str, pa.Array]:
    """The input's ids and users, if it has any."""
    names = [name for name in COPIED if name in rows.store.schema]
    table = pa.Table.from_batches(rows.store.batches(names)) if names else {}
    return {name: table[name] for name in names if pc.max(pc.binary_length(table[name])).as_py()}
