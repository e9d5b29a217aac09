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
from functools import cache
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from jagline import JaglineError
from jagline.recipes._text import PretrainedEncoder, split_line
from jagline.recipes.bertsum._documents import Document
from jagline.recipes.bertsum._options import PackingOptions
from jagline.recipes.bertsum._rouge import Overlap, Rouge, Words, rouge_for
from jagline.util._errors import import_extra

VERSION = 2  # of a store's columns, and of what a run keeps; version 1 has no words
CUES, WORD_CUES = 2, 3
REPEATS = 3  # a word's targets say whether the reference has it at least once, twice and three times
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
WORD_COLUMNS = {  # an entry for each token, which counts only if one of ROUGE's words starts there
    "words": pa.list_(pa.int32()),  # the word's number in the document, or -1
    "word_cues": pa.list_(pa.list_(pa.float32(), WORD_CUES)),
    "word_targets": pa.list_(pa.list_(pa.bool_(), REPEATS + 1)),  # the last is for the pair with the next word
}
MODEL_COLUMNS = ["tokens", "windows", "lengths", "cues"]

_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_FULL_STOP = re.compile(r"[.!?][\"'\u201d\u2019)]*$")
_WRAPPED_WIDTHS = range(40, 121)
_LARGEST_DEFAULT = 4096  # tokens in a window; attention's memory grows with the square of this
_LONGEST_WORD = 100  # bounds the work on text with no spaces, such as an encoded image
_TASK_DOCUMENTS, _TASK_CHARACTERS = 128, 1 << 20  # the most that another process is sent at once
_WORTH_STARTING = 8  # fewer tasks are done before other processes would be ready
_function: list[Callable[[Any], Any]] = []  # in a worker; it is sent once, as it holds a whole tokenizer
T = TypeVar("T")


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


def in_groups(items: Iterable[T], size: Callable[[T], int], room: int) -> Iterator[list[T]]:
    """The items in order, as many in each list as fit in `room`. With a room of 5, sizes 2, 3, 9 give [2, 3], [9]."""
    group: list[T] = []
    used = 0
    for item in items:
        if group and used + size(item) > room:
            yield group
            group, used = [], 0
        group.append(item)
        used += size(item)
    if group:
        yield group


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

    def windows(self, sentences: Iterable[str]) -> Iterator[list["Sentence"]]:
        """Each window's whole sentences. Only a sentence longer than a window is cut."""
        return in_groups(map(self._sentence, sentences), lambda each: len(each.tokens), self.window)

    def _sentence(self, text: str) -> "Sentence":
        own = _parsed(self.tokenizer_json).encode(text, add_special_tokens=False)
        room = self.window - len(self.before) - len(self.after)
        spans = enumerate(own.offsets[:room], len(self.before))
        places = {character: place for place, span in spans for character in range(*span)}
        # Without markers, a sentence of characters that the tokenizer drops would have no vector.
        return Sentence(text, [*self.before, *own.ids[:room], *self.after] or [0], places)


class Sentence(NamedTuple):
    text: str
    tokens: list[int]  # with markers
    places: dict[int, int]  # of each character's token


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


def as_rows(
    documents: Sequence[Document], packing: PackingOptions, windowing: Windowing, *, with_words: bool
) -> pa.RecordBatch:
    schema = pa.schema([*SCHEMA, *WORD_COLUMNS.items()]) if with_words else SCHEMA
    return pa.RecordBatch.from_pylist([_row(each, packing, windowing, with_words) for each in documents], schema)


def _row(document: Document, packing: PackingOptions, windowing: Windowing, with_words: bool) -> dict[str, Any]:
    sentences, summary = document.text, document.summary
    if isinstance(sentences, str):
        sentences = split_sentences(sentences, packing.language)
    if isinstance(summary, str):
        summary = [sentence for line in summary.splitlines() for sentence in split_line(line, packing.language)]
    long_enough = [number for number, text in enumerate(sentences) if len(text.split()) >= packing.min_words]
    eligible = (long_enough or list(range(len(sentences))))[: packing.max_sentences]
    texts = [_cut(sentences[number], packing.max_words) for number in eligible]
    every_window = windowing.windows(map(str.lower, texts) if packing.lowercase else texts)
    windows = list(every_window if packing.windows else islice(every_window, 1))
    read = list(chain.from_iterable(windows))
    tokens = [sentence.tokens for sentence in read]
    scored = len(tokens)

    rouge, reference = rouge_for(packing.language), "\n".join(summary)
    words = [rouge.tokenize(text) for text in texts]
    spread, wanted = Counter(chain.from_iterable(map(set, words))), rouge.tokenize(reference)
    overlap = Overlap(words[:scored], wanted)
    oracle = (overlap.greedy if packing.oracle == "greedy" else overlap.exhaustive)(packing.oracle_sentences)
    return {
        "id": document.id,
        "sentences": sentences,
        "reference": reference,
        "trainable": bool(reference) and len(long_enough) >= packing.min_sentences,
        "eligible": eligible,
        "tokens": list(chain.from_iterable(tokens)),
        "windows": list(map(len, windows)),
        "lengths": list(map(len, tokens)),
        "cues": _cues(words[:scored], spread),
        "rouge": overlap.alone().tolist(),
        "oracle": [number in oracle for number in range(scored)],
    } | (_word_columns(read, wanted, spread, len(words), rouge) if with_words else {})


def _word_columns(
    read: Sequence[Sentence], reference: Words, spread: Counter[str], sentences: int, rouge: Rouge
) -> dict[str, list[Any]]:
    """`spread` says in how many of the document's `sentences` each word is."""
    counts, pairs, numbers = Counter(reference), set(pairwise(reference)), dict[str, int]()
    columns: dict[str, list[Any]] = {name: [] for name in WORD_COLUMNS}
    for text, tokens, places in read:
        words = {places[start]: word for start, word in rouge.words_at(text).items() if start in places}
        following = dict(zip(words, list(words.values())[1:], strict=False))
        for place in range(len(tokens)):
            word = words.get(place, "")
            count, repeats = spread[word] or 1, [counts[word] > times for times in range(REPEATS)]
            columns["words"].append(numbers.setdefault(word, len(numbers)) if word else -1)
            columns["word_cues"].append([math.log(count), float(count == 1), count / sentences])
            columns["word_targets"].append([*repeats, (word, following.get(place)) in pairs])
    return columns


def _cut(sentence: str, max_words: int) -> str:
    return " ".join(sentence[: max_words * _LONGEST_WORD].split()[:max_words])


def _cues(sentences: Sequence[Words], spread: Counter[str]) -> list[list[float]]:
    """Two measures of how a sentence's words recur in other sentences, those past the window included.

    Each is shifted to about zero. Words of up to three letters are mostly function words, and are left out.
    """
    cues = []
    for words in sentences:
        counts = sorted(spread[word] for word in set(words) if len(word) > 3 or not word.isascii()) or [1]
        mean_log = sum(map(math.log, counts)) / len(counts)
        recurring = sum(count > 1 for count in counts) / len(counts)
        cues.append([mean_log - 0.7, 2 * recurring - 1])
    return cues


def rows_on_all_cores(
    documents: Iterable[Document], function: Callable[[list[Document]], pa.RecordBatch]
) -> Iterator[tuple[list[Document], pa.RecordBatch]]:
    """The documents in order, some at a time, with their rows. Few are read ahead, so memory stays bounded."""
    loky = import_extra("loky", "text")
    cores, tasks = loky.cpu_count(), in_groups(documents, _work, _TASK_CHARACTERS)
    first = list(islice(tasks, _WORTH_STARTING))
    if cores == 1 or len(first) < _WORTH_STARTING:
        yield from ((task, function(task)) for task in chain(first, tasks))
        return
    with loky.ProcessPoolExecutor(cores, initializer=_start, initargs=(function, os.getpid())) as pool:
        pending: deque[Any] = deque()
        for task in chain(first, tasks):
            pending.append((task, pool.submit(_apply, task)))
            if len(pending) > 2 * cores:
                oldest, rows = pending.popleft()
                yield oldest, rows.result()
        yield from ((task, rows.result()) for task, rows in pending)


def _work(document: Document) -> int:
    characters = len(document.text) if isinstance(document.text, str) else sum(map(len, document.text))
    return max(characters, _TASK_CHARACTERS // _TASK_DOCUMENTS)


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
