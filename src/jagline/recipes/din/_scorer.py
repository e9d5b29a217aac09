"""A trained run on raw files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from torch import nn

import jagline as jl
from jagline.formats import InputFile, MemoryRows
from jagline.recipes import Encoded, Scorer, own_test_split, say
from jagline.recipes.din._batches import Batch, Expander, as_ragged
from jagline.recipes.din._catalog import UNKNOWN, Catalog, TableRows
from jagline.recipes.din._columns import names_for
from jagline.recipes.din._examples import COPIED
from jagline.recipes.din._given import given_rows, listed_items, with_known_histories
from jagline.recipes.din._histories import HISTORIES, Histories, Rows, prefixes
from jagline.recipes.din._lists import Lists, arrow_lists, positions_in
from jagline.recipes.din._model import InterestModel
from jagline.recipes.din._options import Options, Scoring
from jagline.recipes.din._packing import VOCABULARY, Reading, packed
from jagline.recipes.din._ranking import Ranker
from jagline.recipes.din._splits import labelled
from jagline.recipes.din._training import METRICS, SCORING_BATCH, build_model

_RANKING_BATCH = 64
_RANKED = {
    "row": pa.int64(),
    "rank": pa.int64(),
    "item": pa.string(),
    "score": pa.float64(),
    "because": pa.list_(pa.string()),
    "weights": pa.list_(pa.float64()),
}


@dataclass(frozen=True, kw_only=True)
class _Expanded(Encoded):
    rows: Rows


class InterestScorer(Scorer):
    def __init__(self, run: jl.Run, scoring: Scoring) -> None:
        super().__init__(run, scoring)
        self.options, self.vocabulary = Options(**run.settings["options"]), Catalog(run.path / VOCABULARY)
        inputs = replace(
            self.options.inputs, items=scoring.items, format=scoring.format, skip_bad_rows=scoring.skip_bad_rows
        )
        self._reading, self._ranks = Reading(inputs=inputs, like=self.vocabulary), scoring.top is not None
        self.batch_size = _RANKING_BATCH if self._ranks else SCORING_BATCH
        self.schema = pa.schema(_RANKED if self._ranks else {"score": pa.float64()})

    def build_model(self) -> nn.Module:
        return build_model(self.options, self.vocabulary)

    def evaluate(self, paths: Sequence[str]) -> dict[str, Any]:
        if self._ranks:
            raise jl.JaglineError("--top is an option of predict, not of eval")
        rows = labelled(paths, self._reading) if paths else Rows.open(own_test_split(self.run).path)
        return self.scores(self._expanded(rows), METRICS)

    def evaluate_rows(self, rows: MemoryRows) -> dict[str, Any]:
        return self.evaluate_file(self._file(rows))

    def encode_files(self, paths: Sequence[str]) -> Encoded:
        return self._expanded(packed(paths, self._predicting))

    def encode_rows(self, rows: MemoryRows) -> Encoded:
        if not self._ranks and len(rows.names) > 1:  # a history alone lacks its item, which is said later
            rows.refuse_columns()
        rows = with_known_histories(rows, self._predicting)
        return self._expanded(given_rows(self._file(rows), self._predicting, self._described))

    def predictions(self, encoded: Any) -> Iterator[dict[str, Any]]:
        if self._ranks:
            yield self._best_items(encoded)
        else:
            yield _copied(encoded.rows) | {"score": self.outputs(encoded)[:, 0].double().sigmoid().numpy()}

    @cached_property
    def _predicting(self) -> Reading:
        known = self.run.path / HISTORIES
        users = Histories(known) if known.is_dir() else None
        return replace(self._reading, purpose="rank" if self._ranks else "score", users=users)

    @cached_property
    def _described(self) -> list[Catalog]:
        users, inputs = self._predicting.users, self._reading.inputs
        return [*([users.catalog] if users else []), *([listed_items(inputs)] if inputs.items else [])]

    @cached_property
    def _ranker(self) -> Ranker:
        if not isinstance(self.model, InterestModel):
            raise jl.JaglineError("an export scores given candidates; for --top, give the run that it was made from")
        return Ranker(self.model, TableRows.of(self.vocabulary, self.vocabulary), self.scoring)

    def _file(self, rows: MemoryRows) -> InputFile:
        histories, categories = (names_for(role, self._reading.inputs) for role in ("history", "category"))
        return rows.joined(dict.fromkeys(histories, " ") | dict.fromkeys(categories, "|")).file()

    def _best_items(self, encoded: Any) -> dict[str, Any]:
        rows, expander, store = encoded.rows, encoded.transform, encoded.rows.histories.store

        def with_seen(batch: Batch, ctx: jl.Context) -> Batch:
            """The whole history counts as seen, whatever --max-history leaves of it."""
            seen = prefixes(store, batch["history"].numpy(), batch["position"].numpy())
            table_rows = Lists(expander.table_rows.items[seen.values], seen.lengths)
            return expander(batch, ctx) | {"seen": as_ragged(table_rows)}

        found = self.outputs(Encoded(rows.store, with_seen), self._ranker)
        best, because = Lists.from_ragged(found["item"]), Lists.from_ragged(found["because"].values)
        return {
            "row": best.row_ids + 1,
            **{name: column.take(best.row_ids) for name, column in _copied(rows).items()},
            "rank": positions_in(best.lengths) + 1,
            "item": self.vocabulary.ids.take(best.values),
            "score": found["logit"].values.double().sigmoid().numpy(),
            "because": arrow_lists(rows.histories.catalog.ids.take(because.values), because.lengths),
            "weights": Lists(found["weights"].values.values.double().numpy().round(6), because.lengths).to_arrow(),
        }

    def _expanded(self, rows: Rows) -> _Expanded:
        expander = Expander(rows, self.vocabulary, self.options)
        if unknown := int((expander.table_rows.items == UNKNOWN).sum()):
            say(f"unknown items: {unknown:,}; they are scored by their categories, if the rows or --items give any")
        if users := rows.store.metadata.get("unknown_users"):
            say(f"rows with an unknown user: {users:,}; their history is empty")
        return _Expanded(rows.store, expander, rows=rows)


def _copied(rows: Rows) -> dict[str, pa.Array]:
    """The input's ids and users, if it has any."""
    names = [name for name in COPIED if name in rows.store.schema]
    table = pa.Table.from_batches(rows.store.batches(names)) if names else {}
    return {name: table[name] for name in names if pc.max(pc.binary_length(table[name])).as_py()}
