"""Which documents train, validate and test."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.loading._derived import derived
from jagline.recipes import Data, HoldOut, Source, Splits
from jagline.recipes.bertsum._documents import lists_by_split
from jagline.recipes.bertsum._options import Packing
from jagline.recipes.bertsum._packing import MODEL_COLUMNS, has_summary, report_gaps
from jagline.util._messages import say

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 8, 2000


class DocumentHoldOut(HoldOut):
    noun = "documents"

    def sources(self, given: dict[str, Source], data: Data) -> dict[str, Source]:
        """`--mapping` has a list of stories for each split, which picks among the training files."""
        train = given["train"]
        lists, sources = lists_by_split(train.options.mapping), {}
        for role in given.keys() | lists.keys():
            source = given.get(role, train)
            # Other files that are given for a split are taken whole.
            mapping = lists.get(role) if source.paths == train.paths else None
            sources[role] = replace(source, options=replace(source.options, mapping=mapping))
        return sources

    def splits(self, packed: Splits, data: Data, preprocessor: Any) -> Splits:
        for store, paths in ((packed.train, data.train), (packed.valid, data.valid), (packed.test, data.test)):
            if store is not None:
                require_summaries(store, ", ".join(paths or data.train))
        if packed.valid is not None:
            return replace(packed, valid=with_summaries(packed.valid))
        if not data.hold_out:
            return packed
        return super().splits(replace(packed, train=with_summaries(packed.train)), data, preprocessor)

    def share_of(self, rows: int) -> float:
        wanted = min(max(self.share * rows, _FEWEST_HELD_OUT), _MOST_HELD_OUT)
        return min(wanted / rows, 0.25)


def require_summaries(store: Any, name: str) -> None:
    """Refuse input that has no summary at all, and name the documents that lack a summary or a text."""
    if not has_summary(store).any():
        raise jl.JaglineError(
            f"no document in {name} has a summary. A story gives each of its summary's sentences under an @highlight "
            "line; for a table, name the column with --summary-column; for summaries in files of their own, give their "
            "folder too, beside that of the documents, and its name with --summary-folder"
        )
    report_gaps(store, "empty", "unlabelled")


def with_summaries(store: Any) -> Any:
    def batches() -> Iterator[pa.RecordBatch]:
        return (batch.filter(pc.not_equal(batch["reference"], "")) for batch in store.batches())

    return store if has_summary(store).all() else derived(store, "the documents that have a summary", batches)


def for_training(store: jl.Store, packing: Packing, name: str) -> jl.Store:
    """The rows that pass the training filters, without their text."""
    columns = [*MODEL_COLUMNS, "rouge", "oracle"]

    def batches() -> Iterator[pa.RecordBatch]:
        return (batch.filter(batch["trainable"]).select(columns) for batch in store.batches([*columns, "trainable"]))

    kept = derived(store, "the documents to train on", batches)
    needs = f"a summary and {packing.min_sentences} or more sentences of at least {packing.min_words} words"
    if not len(kept):
        raise jl.JaglineError(f"no document in {name} has {needs}; lower --min-sentences or --min-words")
    if not any(pc.any(pc.list_flatten(batch["oracle"])).as_py() for batch in kept.batches(["oracle"])):
        raise jl.JaglineError(
            f"no summary in {name} shares a word with its document. If the text is not English, "
            "pass its --language; otherwise check --summary-column"
        )
    if len(kept) < len(store):
        say(f"training on the {len(kept):,} of {len(store):,} documents that have {needs}")
    return kept
