"""The preprocessor, which turns documents into a store, and the rule for which of them train, validate and test."""

import hashlib
import json
import random
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats import write_table
from jagline.loading._derived import AnyStore, derived, joined_stores
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._preprocessor import Dependencies
from jagline.recipes import Data, Preprocessor, Source, Splits
from jagline.recipes._copies import CopiesTogether
from jagline.recipes._stores import rows_where, saved_settings
from jagline.recipes._text import PretrainedEncoder, has_own_columns
from jagline.recipes.bertsum._documents import Document, lists_by_split, read_documents
from jagline.recipes.bertsum._options import DocumentInputs, Options, PackingOptions, Scoring
from jagline.recipes.bertsum._packing import MODEL_COLUMNS, VERSION, WORD_COLUMNS, Windowing, as_rows, rows_on_all_cores
from jagline.util._messages import say, say_progress

_MOST_SENTENCES_IN_WINDOWS = 5000
_NAMING_OPTIONS = ("text_column", "summary_column", "summary_folder")
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 8, 2000
_PROGRESS_SECONDS = 5
_GAPS = {  # what a document may lack
    "empty": "no text, so the summary is empty",
    "unlabelled": "no summary, so left out",
    "cut": "longer than the encoder's window, so the end is not scored (--windows reads it)",
}
_PLACES_KEPT = 5
_WORDS = ("city", "council", "river", "bridge", "school", "market", "winter", "report", "plan", "vote", "water")


class DocumentPreprocessor(Preprocessor):
    """Turns documents into rows. It learns nothing from them: the options and the tokenizer decide every row.

    Args:
        encoder_name: As the user gave it. `encoder` itself may come from the copy in a run or a store.
        inputs: The names of the columns and folders. Each source has its own `--mapping`.
        with_words: The model scores words too, so as to choose a summary as a whole.
    """

    def __init__(
        self,
        encoder_name: str,
        encoder: PretrainedEncoder,
        packing: PackingOptions,
        inputs: DocumentInputs,
        *,
        with_words: bool,
    ) -> None:
        self.encoder_name, self.encoder, self.packing, self.inputs = encoder_name, encoder, packing, inputs
        self.windowing, self.with_words = Windowing.of(encoder, packing.max_tokens), with_words
        self._rows = partial(as_rows, packing=packing, windowing=self.windowing, with_words=with_words)

    @classmethod
    def fit(cls, source: Source) -> Self:
        return cls._of(source.options, None, None)

    @classmethod
    def inherit(cls, source: Source, like: jl.Store | jl.Run | None, resumed: jl.Run | None) -> Self:
        options, stores = source.options, _checked_stores(source)
        if like is not None:
            options = _with_choices_of(options, earlier := saved_settings(like, "bertsum", VERSION))
            if options.encoder != earlier.get("encoder", options.encoder):
                named = f"{'--like' if source.purpose == 'pack' else '--init'} {like.url or like.path}"
                raise jl.JaglineError(f"{named} has the encoder {earlier['encoder']!r}; leave out --encoder")
        elif stores:
            options = _with_choices_of(options, stores[0].metadata)
        return cls._of(options, resumed or like, resumed or (like if source.purpose == "pack" else None))

    @classmethod
    def load(cls, owner: jl.Store | jl.Run, options: Scoring) -> Self:
        assert isinstance(owner, jl.Run)  # training always inherits
        earlier = saved_settings(owner, "bertsum", VERSION)
        packing, trained = PackingOptions(**earlier["packing"]), Options(**owner.settings["options"])
        most = options.max_sentences or (_MOST_SENTENCES_IN_WINDOWS if options.windows else packing.max_sentences)
        packing = replace(packing, windows=packing.windows or options.windows, max_sentences=most)
        names = {name: getattr(options, name) or getattr(trained, name) for name in _NAMING_OPTIONS}
        encoder, inputs = PretrainedEncoder.load(owner), DocumentInputs(**names)
        return cls(earlier["encoder"], encoder, packing, inputs, with_words=_has_words(owner))

    @classmethod
    def _of(cls, options: Options, encoder_owner: jl.Store | jl.Run | None, model: jl.Store | jl.Run | None) -> Self:
        """The rows have words if those of `model` have, or without one, unless a summary's length is fixed."""
        name = options.encoder or PretrainedEncoder.DEFAULT
        encoder = PretrainedEncoder(name) if encoder_owner is None else PretrainedEncoder.load(encoder_owner)
        inputs = DocumentInputs(**{key: getattr(options, key) for key in _NAMING_OPTIONS})
        with_words = not options.sentences if model is None else _has_words(model)
        return cls(name, encoder, PackingOptions.of(options), inputs, with_words=with_words)

    def save(self, folder: Path) -> None:
        self.encoder.save(folder)

    @property
    def fingerprint(self) -> str:
        values = [self.row_settings, asdict(self.inputs), self.encoder.config.to_json_string()]
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()

    def write(self, source: Source, out: Path, metadata: Mapping[str, Any]) -> jl.Store:
        """The metadata counts the documents that are empty, have no summary or were cut, and names the first few."""
        gaps = {kind: {"count": 0, "places": []} for kind in _GAPS}
        metadata = {**metadata, **self.row_settings, "encoder": self.encoder_name, "gaps": gaps}
        store = jl.write(out, self._batches(source, gaps), overwrite=True, metadata=metadata)
        if source.purpose == "pack":
            report_gaps(store, "empty")
        return store

    def in_memory(self, source: Source) -> MemoryStore:
        """The rows are made in this process, whereas `write` may start others."""
        return MemoryStore([self._rows(list(self._documents(source)))])

    def reuse(self, source: Source) -> jl.Store | None:
        if all(self.row_settings.items() <= store.metadata.items() for store in _checked_stores(source)):
            return joined_stores(source.stores)
        say(f"{source.name} is packed again, for another tokenizer or other options")
        return None

    @classmethod
    def depends_on(cls, source: Source, fitted: Self | None) -> Dependencies:
        mapping = source.options.mapping
        return Dependencies([] if mapping is None else [mapping], has_own_columns(source), names=True)

    def describe(self, store: jl.Store) -> str:
        labelled = int(has_summary(store).sum())
        return f"{len(store):,} documents, {labelled:,} of them with a summary"

    @property
    def row_settings(self) -> dict[str, Any]:
        """All that decides a document's row, as a store's metadata has it."""
        packing = asdict(replace(self.packing, max_tokens=self.windowing.window))
        version = {"version": VERSION, "words": True} if self.with_words else {"version": 1}
        return version | {"packing": packing, "tokenizer": self.windowing.fingerprint}

    def _batches(self, source: Source, gaps: dict[str, Any]) -> Iterator[pa.RecordBatch]:
        """A row for every document. Those that lack something are added to `gaps` as they go by."""
        done, shown = 0, time.monotonic()
        for documents, batch in rows_on_all_cores(self._documents(source), self._rows):
            rows = batch.select(["reference", "eligible", "lengths"]).to_pylist()
            for document, row in zip(documents, rows, strict=True):
                scored = len(row["lengths"])
                found = {"empty": not scored, "unlabelled": not row["reference"], "cut": scored < len(row["eligible"])}
                for gap in (gaps[kind] for kind in gaps if found[kind]):
                    gap["count"] += 1
                    gap["places"] = [*gap["places"], document.where][:_PLACES_KEPT]
            done += len(batch)
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                say_progress(f"packing: {done:,} documents so far")
                shown = time.monotonic()
            yield batch
        if not done:
            if source.purpose == "pack":
                raise jl.JaglineError(f"{source.name} holds no documents")
            yield self._rows([])

    def _documents(self, source: Source) -> Iterator[Document]:
        """The source's documents, where one without an id gets its number, from 1."""
        documents = _stored_documents(source) if source.stores else read_documents(source, self.inputs)
        return (replace(each, id=each.id or str(number)) for number, each in enumerate(documents, 1))


def _has_words(owner: jl.Store | jl.Run) -> bool:
    return saved_settings(owner, "bertsum", VERSION).get("words", False)


def _stored_documents(source: Source) -> Iterator[Document]:
    for store in _checked_stores(source):
        for batch in store.batches(["id", "sentences", "reference"]):
            for row in batch.to_pylist():
                yield Document(row["id"], row["id"], row["sentences"], row["reference"].splitlines())


def _with_choices_of(options: Options, earlier: dict[str, Any]) -> Options:
    """The options, with a store's or a run's choice wherever they hold a default."""
    theirs = earlier["packing"] | {"encoder": earlier.get("encoder", options.encoder)}
    if options.encoder not in (None, theirs["encoder"]):
        del theirs["max_tokens"]  # which the other encoder may not take
    untouched = [field.name for field in fields(Options) if getattr(options, field.name) == field.default]
    return replace(options, **{name: theirs[name] for name in untouched if name in theirs})


def _checked_stores(source: Source) -> list[jl.Store]:
    """The source's stores. A newer one is refused, and so is `--mapping`, which picks among files."""
    for store in source.stores:
        saved_settings(store, "bertsum", VERSION)
        if source.options.mapping is not None:
            raise jl.JaglineError(
                f"--mapping picks among .story files, and {store.url or store.path} is a store; give it to pack"
            )
    return list(source.stores)


class DocumentHoldOut(CopiesTogether[DocumentPreprocessor]):
    noun, content = "documents", ("tokens",)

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

    def splits(self, packed: Splits, data: Data, preprocessor: DocumentPreprocessor) -> Splits:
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


def require_summaries(store: jl.Store | MemoryStore, name: str) -> None:
    """Refuse input that has no summary at all, and name the documents that lack a summary or a text."""
    if not has_summary(store).any():
        raise jl.JaglineError(
            f"no document in {name} has a summary. A story gives each of its summary's sentences under an @highlight "
            "line; for a table, name the column with --summary-column; for summaries in files of their own, give their "
            "folder too, beside that of the documents, and its name with --summary-folder"
        )
    report_gaps(store, "empty", "unlabelled")


def report_gaps(store: jl.Store | MemoryStore, *kinds: str) -> None:
    """Name the first few documents with each of these kinds of gap, from the store's metadata."""
    for kind in kinds if isinstance(store, jl.Store) else ():
        count, places = (store.metadata["gaps"][kind][key] for key in ("count", "places"))
        if count:
            more = f"; and {count - len(places):,} more" if count > len(places) else ""
            say(f"{_GAPS[kind]}: {'; '.join(places)}{more}")


def has_summary(store: jl.Store | MemoryStore) -> np.ndarray:
    """True for each row that has a reference summary."""
    masks = [pc.not_equal(batch["reference"], "") for batch in store.batches(["reference"])]
    return pa.chunked_array(masks, pa.bool_()).to_numpy()


def with_summaries(store: AnyStore) -> AnyStore:
    return rows_where(store, has_summary(store), "the documents that have a summary")


def for_training(store: jl.Store, packing: PackingOptions, name: str) -> jl.Store:
    """The rows that pass the training filters, without their text."""
    columns = [*MODEL_COLUMNS, "rouge", "oracle", *(name for name in WORD_COLUMNS if name in store.schema)]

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


def generate(folder: Path, options: object, rows: int | None) -> list[Path]:
    """Made-up articles for `bench`: 10 to 40 sentences of 8 to 30 words, as in news. The summary is two of them."""
    rng = random.Random(0)
    articles = [
        [" ".join(rng.choices(_WORDS, k=rng.randint(8, 30))).capitalize() + "." for _ in range(rng.randint(10, 40))]
        for _ in range(rows or 200)
    ]
    summaries = [" ".join(rng.sample(sentences, 2)) for sentences in articles]
    write_table(path := folder / "articles.jsonl", [{"text": list(map(" ".join, articles)), "summary": summaries}])
    return [path]
