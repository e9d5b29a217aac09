"""One document as a row of a store."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.loading._memory_store import MemoryStore
from jagline.recipes.bertsum._documents import Document
from jagline.recipes.bertsum._layout import Layout
from jagline.recipes.bertsum._options import Packing
from jagline.recipes.bertsum._oracle import Overlap, Words
from jagline.recipes.bertsum._rouge import rouge_for
from jagline.recipes.bertsum._sentences import split_line, split_sentences

VERSION = 1  # of a store's columns, and of what a run keeps
CUES = 2
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "sentences": pa.list_(pa.string()),  # all of them, so that a store can be packed again in another way
        "reference": pa.string(),  # the summary, with a sentence on each line
        "trainable": pa.bool_(),
        "eligible": pa.list_(pa.int32()),  # the numbers of those that pass the filters; the first few are scored
        "tokens": pa.list_(pa.int32()),
        "windows": pa.list_(pa.int32()),  # scored sentences in each
        # The rest have an entry for each scored sentence.
        "lengths": pa.list_(pa.int32()),
        "cues": pa.list_(pa.list_(pa.float32(), CUES)),
        "rouge": pa.list_(pa.float32()),
        "oracle": pa.list_(pa.bool_()),
    }
)
MODEL_COLUMNS = ["tokens", "windows", "lengths", "cues"]

_LONGEST_WORD = 100  # bounds the work on text with no spaces, such as an encoded image


def as_rows(documents: Sequence[Document], packing: Packing, layout: Layout) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist([_row(document, packing, layout) for document in documents], SCHEMA)


def has_summary(store: jl.Store | MemoryStore) -> np.ndarray:
    """A boolean for each row."""
    masks = [pc.not_equal(batch["reference"], "") for batch in store.batches(["reference"])]
    return pa.chunked_array(masks, pa.bool_()).to_numpy()


def _row(document: Document, packing: Packing, layout: Layout) -> dict[str, Any]:
    sentences, summary = document.text, document.summary
    if isinstance(sentences, str):
        sentences = split_sentences(sentences, packing.language)
    if isinstance(summary, str):
        summary = [sentence for line in summary.splitlines() for sentence in split_line(line, packing.language)]
    long_enough = [number for number, text in enumerate(sentences) if len(text.split()) >= packing.min_words]
    eligible = (long_enough or list(range(len(sentences))))[: packing.max_sentences]
    texts = [_cut(sentences[number], packing.max_words) for number in eligible]
    windows = layout.fill([text.lower() for text in texts] if packing.lowercase else texts, many=packing.windows)
    scored = len(windows.sentences)

    rouge, reference = rouge_for(packing.language), "\n".join(summary)
    words = [rouge.tokenize(text) for text in texts]
    overlap = Overlap(words[:scored], rouge.tokenize(reference))
    oracle = (overlap.greedy if packing.oracle == "greedy" else overlap.exhaustive)(packing.oracle_sentences)
    return {
        "id": document.id,
        "sentences": sentences,
        "reference": reference,
        "trainable": bool(reference) and len(long_enough) >= packing.min_sentences,
        "eligible": eligible,
        "tokens": list(chain.from_iterable(windows.sentences)),
        "windows": windows.sizes,
        "lengths": list(map(len, windows.sentences)),
        "cues": _cues(words, scored),
        "rouge": overlap.alone().tolist(),
        "oracle": [number in oracle for number in range(scored)],
    }


def _cut(sentence: str, max_words: int) -> str:
    return " ".join(sentence[: max_words * _LONGEST_WORD].split()[:max_words])


def _cues(sentences: Sequence[Words], scored: int) -> list[list[float]]:
    """Two measures of how a sentence's words recur in other sentences, those past the window included.

    Each is shifted to about zero. Words of up to three letters are mostly function words, and are left out.
    """
    spread = Counter(chain.from_iterable(map(set, sentences)))
    cues = []
    for words in sentences[:scored]:
        counts = sorted(spread[word] for word in set(words) if len(word) > 3 or not word.isascii()) or [1]
        mean_log = sum(map(math.log, counts)) / len(counts)
        recurring = sum(count > 1 for count in counts) / len(counts)
        cues.append([mean_log - 0.7, 2 * recurring - 1])
    return cues
