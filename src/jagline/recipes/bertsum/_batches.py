"""Documents to a store's batches, on every core, and the count of those that lack something."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

import jagline as jl
from jagline.loading._memory_store import MemoryStore
from jagline.recipes.bertsum._documents import Document
from jagline.recipes.bertsum._layout import Layout
from jagline.recipes.bertsum._options import Packing
from jagline.recipes.bertsum._parallel import in_order
from jagline.recipes.bertsum._rows import SCHEMA, as_rows
from jagline.util._messages import say, say_progress

Gaps = dict[str, dict[str, Any]]  # for each kind of gap, a count of documents and the places of the first few

_GAPS = {
    "empty": "no text, so the summary is empty",
    "unlabelled": "no summary, so left out",
    "cut": "longer than the encoder's window, so the end is not scored (--windows reads it)",
}
_TASK_DOCUMENTS, _TASK_CHARACTERS = 128, 1 << 20
_PROGRESS_SECONDS = 5
_PLACES_KEPT = 5


def numbered(documents: Iterable[Document]) -> Iterator[Document]:
    """A document without an id gets its number, from 1."""
    for number, document in enumerate(documents, 1):
        yield replace(document, id=document.id or str(number))


def document_batches(documents: Iterable[Document], packing: Packing, layout: Layout) -> Iterator[pa.RecordBatch]:
    """Every document gets a row."""
    done, shown = 0, time.monotonic()
    for batch in in_order(partial(as_rows, packing=packing, layout=layout), _tasks(documents)):
        done += len(batch)
        if time.monotonic() - shown > _PROGRESS_SECONDS:
            say_progress(f"packing: {done:,} documents so far")
            shown = time.monotonic()
        yield batch
    if not done:
        yield pa.RecordBatch.from_pylist([], SCHEMA)


def no_gaps() -> Gaps:
    return {kind: {"count": 0, "places": []} for kind in _GAPS}


def counting_gaps(
    documents: Iterable[Document], packing: Packing, layout: Layout, gaps: Gaps
) -> Iterator[pa.RecordBatch]:
    """As `document_batches`, and adds to `gaps` as the rows go by."""
    places: deque[str] = deque()  # of the documents that have been read, and whose rows are yet to come

    def noting_places() -> Iterator[Document]:
        for document in documents:
            places.append(document.where)
            yield document

    for batch in document_batches(noting_places(), packing, layout):
        for row in batch.select(["reference", "eligible", "lengths"]).to_pylist():
            where, scored = places.popleft(), len(row["lengths"])
            found = {"empty": not scored, "unlabelled": not row["reference"], "cut": scored < len(row["eligible"])}
            for gap in (gaps[kind] for kind in gaps if found[kind]):
                gap["count"] += 1
                if len(gap["places"]) < _PLACES_KEPT:
                    gap["places"].append(where)
        yield batch


def report_gaps(store: jl.Store | MemoryStore, *kinds: str) -> None:
    if isinstance(store, MemoryStore):
        return
    for kind in kinds:
        count, places = (store.metadata["gaps"][kind][key] for key in ("count", "places"))
        if count:
            more = f"; and {count - len(places):,} more" if count > len(places) else ""
            say(f"{_GAPS[kind]}: {'; '.join(places)}{more}")


def _tasks(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """The documents in groups that are worth sending to another process."""
    task: list[Document] = []
    size = 0
    for document in documents:
        task.append(document)
        size += len(document.text) if isinstance(document.text, str) else sum(map(len, document.text))
        if len(task) == _TASK_DOCUMENTS or size > _TASK_CHARACTERS:
            yield task
            task, size = [], 0
    if task:
        yield task
