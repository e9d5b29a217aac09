"""Documents to a store."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

import jagline as jl
from jagline.recipes import say_progress
from jagline.recipes.bertsum._documents import Document
from jagline.recipes.bertsum._layout import Layout
from jagline.recipes.bertsum._options import Packing
from jagline.recipes.bertsum._parallel import in_order
from jagline.recipes.bertsum._rows import SCHEMA, as_rows

VERSION = 1  # of a store's columns, and of what a run keeps

_TASK_DOCUMENTS, _TASK_CHARACTERS = 128, 1 << 20
_PROGRESS_SECONDS = 5
_PLACES_KEPT = 5


@dataclass(frozen=True)
class Packer:
    packing: Packing
    layout: Layout

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides a document's row."""
        packing = asdict(replace(self.packing, max_tokens=self.layout.window))
        return {"recipe": "bertsum", "version": VERSION, "packing": packing, "tokenizer": self.layout.fingerprint}

    def write(self, documents: Iterable[Document], out: Path, **more: Any) -> jl.Store:
        """Every document gets a row. The metadata holds `more`, and the count and first places of each kind of gap."""
        gaps: dict[str, dict[str, Any]] = {kind: {"count": 0, "places": []} for kind in ("empty", "unlabelled", "cut")}
        metadata = self.identity | more | {"gaps": gaps}
        return jl.write(out, self._batches(documents, gaps), overwrite=True, metadata=metadata)

    def _batches(self, documents: Iterable[Document], gaps: dict[str, dict[str, Any]]) -> Iterator[pa.RecordBatch]:
        places: deque[str] = deque()
        done, shown = 0, time.monotonic()
        for batch in in_order(partial(as_rows, packing=self.packing, layout=self.layout), _tasks(documents, places)):
            for row in batch.select(["reference", "eligible", "lengths"]).to_pylist():
                where, scored = places.popleft(), len(row["lengths"])
                found = {"empty": not scored, "unlabelled": not row["reference"], "cut": scored < len(row["eligible"])}
                for kind, gap in gaps.items():
                    gap["count"] += found[kind]
                    if found[kind] and len(gap["places"]) < _PLACES_KEPT:
                        gap["places"].append(where)
            done += len(batch)
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                say_progress(f"packing: {done:,} documents so far")
                shown = time.monotonic()
            yield batch
        if not done:
            yield pa.RecordBatch.from_pylist([], SCHEMA)
        say_progress(f"packed {done:,} document{'s' * (done != 1)}")


def _tasks(documents: Iterable[Document], places: deque[str]) -> Iterator[list[Document]]:
    task: list[Document] = []
    size = 0
    for number, document in enumerate(documents, 1):
        places.append(document.where)
        task.append(replace(document, id=document.id or str(number)))
        size += len(document.text) if isinstance(document.text, str) else sum(map(len, document.text))
        if len(task) == _TASK_DOCUMENTS or size > _TASK_CHARACTERS:
            yield task
            task, size = [], 0
    if task:
        yield task
