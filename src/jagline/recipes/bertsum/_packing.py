"""Documents as a store's rows: sentences, their tokens in windows, and each sentence's targets."""

import hashlib
import math
import os
import re
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline import JaglineError
from jagline.loading._memory_store import MemoryStore
from jagline.recipes._text import PretrainedEncoder, split_line
from jagline.recipes.bertsum._documents import Document
from jagline.recipes.bertsum._options import PackingOptions
from jagline.recipes.bertsum._rouge import Overlap, Words, rouge_for
from jagline.util._errors import import_extra
from jagline.util._messages import say, say_progress

_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_FULL_STOP = re.compile(r"[.!?][\"'\u201d\u2019)]*$")
_WRAPPED_WIDTHS = range(40, 121)

_LARGEST_DEFAULT = 4096  # attention's memory grows with the square of this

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

Gaps = dict[str, dict[str, Any]]  # for each kind of gap, a count of documents and the places of the first few

_GAPS = {
    "empty": "no text, so the summary is empty",
    "unlabelled": "no summary, so left out",
    "cut": "longer than the encoder's window, so the end is not scored (--windows reads it)",
}
_TASK_DOCUMENTS, _TASK_CHARACTERS = 128, 1 << 20
_PROGRESS_SECONDS = 5
_PLACES_KEPT = 5


_WORTH_STARTING = 8  # fewer tasks are done before other processes would be ready
_function: list[Callable[[Any], Any]] = []  # in a worker; it is sent once, as it holds a whole tokenizer


def split_sentences(text: str, language: str) -> list[str]:
    """A text's sentences. A line break ends one, except within a paragraph that was wrapped to a fixed width."""
    lines = (line for paragraph in _PARAGRAPH_BREAK.split(text) for line in _unwrapped(paragraph))
    return [sentence for line in lines for sentence in split_line(line, language)]


def _unwrapped(paragraph: str) -> list[str]:
    """A paragraph's lines, joined again where a line seems to end only because it was full."""
    lines = [line.strip() for line in paragraph.strip().splitlines()]
    width = max(map(len, lines), default=0)
    if width not in _WRAPPED_WIDTHS or not _FULL_STOP.search(lines[-1]):
        return lines
    joined = [[lines[0]]]
    for line in lines[1:]:
        before = joined[-1][-1]
        if len(before) + len(line.partition(" ")[0]) >= 0.8 * width and not _FULL_STOP.search(before):
            joined[-1].append(line)
        else:
            joined.append([line])
    return [" ".join(parts) for parts in joined]


class Windows(NamedTuple):
    sentences: list[list[int]]
    """Each sentence's tokens, markers included."""
    sizes: list[int]
    """How many sentences each window holds."""


@dataclass(frozen=True)
class Windowing:
    """Turns sentences into an encoder's tokens, in windows of at most `window` tokens.

    Each sentence is wrapped in markers as the tokenizer wraps a whole text: `[CLS] ... [SEP]`, or `... <sep> <cls>`.
    """

    tokenizer_json: str
    before: tuple[int, ...]
    after: tuple[int, ...]
    marker_last: bool
    window: int

    @classmethod
    def of(cls, encoder: PretrainedEncoder, max_tokens: int | None) -> "Windowing":
        if not hasattr(encoder.tokenizer, "backend_tokenizer"):
            raise JaglineError(f"the encoder {encoder.source!r} has no tokenizer.json; choose one that has")
        tokenizer = _parsed(encoder.tokenizer.backend_tokenizer.to_str())
        sample = tokenizer.encode("a")
        own = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        before, after = tuple(sample.ids[: own[0]]), tuple(sample.ids[own[-1] + 1 :])
        limit = _positions(encoder)
        window = max_tokens or min(limit or _LARGEST_DEFAULT, _LARGEST_DEFAULT)
        if limit is not None and window > limit:
            raise JaglineError(
                f"--max-tokens is {window}, and the encoder takes at most {limit}; "
                "lower it, and pass --windows to read longer documents"
            )
        if window <= len(before) + len(after):
            raise JaglineError(f"--max-tokens {window} leaves no room beside a sentence's markers; raise it")
        return cls(tokenizer.to_str(), before, after, not before or encoder.tokenizer.cls_token_id in after, window)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.window} {self.tokenizer_json}".encode()).hexdigest()[:32]

    def fill(self, sentences: Sequence[str], *, many: bool) -> Windows:
        """Put whole sentences into one window, or into `many`. Only a sentence longer than a window is cut."""
        tokenizer = _parsed(self.tokenizer_json)
        room = self.window - len(self.before) - len(self.after)
        windows, left = Windows([], []), 0
        for sentence in sentences:
            own = tokenizer.encode(sentence, add_special_tokens=False).ids[:room]
            # Without markers, a sentence of characters that the tokenizer drops would have no vector.
            tokens = [*self.before, *own, *self.after] or [0]
            if len(tokens) > left:
                if windows.sizes and not many:
                    break
                windows.sizes.append(0)
                left = self.window
            windows.sentences.append(tokens)
            windows.sizes[-1] += 1
            left -= len(tokens)
        return windows


@cache
def _parsed(tokenizer_json: str) -> Any:
    tokenizer = import_extra("tokenizers", "text").Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "[SEP]" in a document is text
    return tokenizer


def _positions(encoder: PretrainedEncoder) -> int | None:
    """The most tokens that the encoder takes, or None if its positions are relative and have no limit."""
    import torch

    count = getattr(encoder.config, "max_position_embeddings", None)
    if count is None or count < 1:
        return None
    with torch.device("meta"):
        model = encoder.model(pretrained=False)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return count if padding is None else count - padding - 1  # RoBERTa's positions start after the padding id


def as_rows(documents: Sequence[Document], packing: PackingOptions, windowing: Windowing) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist([_row(document, packing, windowing) for document in documents], SCHEMA)


def has_summary(store: jl.Store | MemoryStore) -> np.ndarray:
    """True for each row that has a reference summary."""
    masks = [pc.not_equal(batch["reference"], "") for batch in store.batches(["reference"])]
    return pa.chunked_array(masks, pa.bool_()).to_numpy()


def _row(document: Document, packing: PackingOptions, windowing: Windowing) -> dict[str, Any]:
    sentences, summary = document.text, document.summary
    if isinstance(sentences, str):
        sentences = split_sentences(sentences, packing.language)
    if isinstance(summary, str):
        summary = [sentence for line in summary.splitlines() for sentence in split_line(line, packing.language)]
    long_enough = [number for number, text in enumerate(sentences) if len(text.split()) >= packing.min_words]
    eligible = (long_enough or list(range(len(sentences))))[: packing.max_sentences]
    texts = [_cut(sentences[number], packing.max_words) for number in eligible]
    windows = windowing.fill([text.lower() for text in texts] if packing.lowercase else texts, many=packing.windows)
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


def no_gaps() -> Gaps:
    return {kind: {"count": 0, "places": []} for kind in _GAPS}


def document_batches(
    documents: Iterable[Document], packing: PackingOptions, windowing: Windowing, gaps: Gaps
) -> Iterator[pa.RecordBatch]:
    """A row for every document, made on all cores. Documents that lack something are added to `gaps` as they go by."""
    done, shown = 0, time.monotonic()
    for batch, places in _in_order(partial(_rows_and_places, packing=packing, windowing=windowing), _tasks(documents)):
        for where, row in zip(places, batch.select(["reference", "eligible", "lengths"]).to_pylist(), strict=True):
            scored = len(row["lengths"])
            found = {"empty": not scored, "unlabelled": not row["reference"], "cut": scored < len(row["eligible"])}
            for gap in (gaps[kind] for kind in gaps if found[kind]):
                gap["count"] += 1
                gap["places"] = [*gap["places"], where][:_PLACES_KEPT]
        done += len(batch)
        if time.monotonic() - shown > _PROGRESS_SECONDS:
            say_progress(f"packing: {done:,} documents so far")
            shown = time.monotonic()
        yield batch
    if not done:
        yield pa.RecordBatch.from_pylist([], SCHEMA)


def _rows_and_places(
    documents: list[Document], packing: PackingOptions, windowing: Windowing
) -> tuple[pa.RecordBatch, list[str]]:
    return as_rows(documents, packing, windowing), [document.where for document in documents]


def report_gaps(store: jl.Store | MemoryStore, *kinds: str) -> None:
    """Name the first few documents with each of these kinds of gap, from the store's metadata."""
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


def _in_order(function: Callable[[Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
    """As `map`, on every core. Only a few tasks are read ahead, so memory stays bounded."""
    loky = import_extra("loky", "text")
    cores, tasks = loky.cpu_count(), iter(tasks)
    first = list(islice(tasks, _WORTH_STARTING))
    if cores == 1 or len(first) < _WORTH_STARTING:
        yield from map(function, chain(first, tasks))
        return
    pool = loky.ProcessPoolExecutor(cores, initializer=_start, initargs=(function, os.getpid()))
    try:
        pending: deque[Any] = deque()
        for task in chain(first, tasks):
            pending.append(pool.submit(_apply, task))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown()


def _start(function: Callable[[Any], Any], parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    _function.append(function)


def _apply(task: Any) -> Any:
    return _function[0](task)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
