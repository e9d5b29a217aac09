"""How many sentences a summary has: chosen after training, and kept in the run."""

import math
from typing import Any

import numpy as np

import jagline as jl
from jagline.recipes import Splits
from jagline.recipes.bertsum._model import SCORING_BATCH, SentenceScorer
from jagline.recipes.bertsum._packing import MODEL_COLUMNS, VERSION, has_summary
from jagline.recipes.bertsum._rouge import choose_count, rouge_for, scored_documents
from jagline.util._files import read_versioned, write_json
from jagline.util._messages import say

SELECTION = "selection.json"

_USUAL_COUNT = 3
_CHOOSING_DOCUMENTS = 2000


def choose_and_save_count(
    run: jl.Run, model: SentenceScorer, *, splits: Splits, language: str, blocking: bool, device: str
) -> None:
    store, name = (splits.train, "training") if splits.valid is None else (splits.valid, "validation")
    usable = np.flatnonzero(has_summary(store))
    most = _CHOOSING_DOCUMENTS if splits.valid is not None else _CHOOSING_DOCUMENTS // 10
    rows = usable[:: math.ceil(len(usable) / most)].tolist()
    scores = jl.predict(model, _Rows(store, rows), batch_size=SCORING_BATCH, device=device)
    documents = list(scored_documents(jl.take(store, rows), scores))
    count, tried = choose_count(documents, rouge_for(language), blocking=blocking)
    content = {"format": "jagline-selection", "version": VERSION, "sentences": count, "rouge1": tried}
    write_json(run.path / SELECTION, content)
    table = ", ".join(f"{number}: {score:.1f}" for number, score in tried.items())
    length = "1 sentence" if count == 1 else f"{count} sentences"
    say(f"summaries have {length}; ROUGE-1 on {len(rows):,} {name} documents was {table}")


def saved_count(run: jl.Run) -> int:
    if not (run.path / SELECTION).exists():
        count = int(run.metrics.get("sentences", _USUAL_COUNT))
        say(f"{run.url or run.path} is unfinished; summaries have {count} sentences unless you pass --sentences")
        return count
    count = read_versioned(run.path / SELECTION, "selection", VERSION).get("sentences", 0)
    if not isinstance(count, int) or count < 1:
        raise jl.JaglineError(f"{run.path / SELECTION} is damaged: it has no number of sentences; pass --sentences")
    return count


class _Rows:
    """Some of a store's rows, as a Dataset."""

    def __init__(self, store: jl.Store, rows: list[int]) -> None:
        self._store, self._rows = store, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> int:
        return self._rows[index]

    def collate(self, rows: list[int]) -> dict[str, Any]:
        return jl.take(self._store, rows, columns=MODEL_COLUMNS)
