"""The preprocessor, which turns documents into a store, and the rule for which of them train, validate and test."""

import hashlib
import json
import random
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats import write_table
from jagline.loading._derived import derived, joined_stores
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._preprocessor import Dependencies
from jagline.recipes import Data, HoldOut, Preprocessor, Source, Splits
from jagline.recipes._text import ENCODER, Encoder, has_own_columns
from jagline.recipes.bertsum._documents import Document, lists_by_split, read_documents
from jagline.recipes.bertsum._options import Inputs, Options, Packing, Scoring
from jagline.recipes.bertsum._packing import (
    MODEL_COLUMNS,
    VERSION,
    Layout,
    as_rows,
    counting_gaps,
    document_batches,
    has_summary,
    no_gaps,
    numbered,
    report_gaps,
)
from jagline.util._files import require_version
from jagline.util._messages import say

_MOST_SENTENCES_IN_WINDOWS = 5000
_NAMING_OPTIONS = ("text_column", "summary_column", "summary_folder")

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 8, 2000

_WORDS = ("city", "council", "river", "bridge", "school", "market", "winter", "report", "plan", "vote", "water")


class DocumentPreprocessor(Preprocessor):
    """Nothing is learnt from the documents: the options and the encoder's tokenizer decide every row.

    Args:
        encoder_name: As the user gave it. `encoder` itself may come from the copy in a run or a store.
        inputs: The names of the columns and folders. Each source has its own `--mapping`.
    """

    def __init__(self, encoder_name: str, encoder: Encoder, packing: Packing, inputs: Inputs) -> None:
        self.encoder_name, self.encoder, self.packing, self.inputs = encoder_name, encoder, packing, inputs
        self.layout = Layout.of(encoder, packing.max_tokens)

    @classmethod
    def fit(cls, source: Source) -> Self:
        return cls._of(source.options, None)

    @classmethod
    def inherit(cls, source: Source, like: jl.Store | jl.Run | None, resumed: jl.Run | None) -> Self:
        options, stores = source.options, _checked_stores(source)
        if like is not None:
            earlier = _run_setup(like) if isinstance(like, jl.Run) else _checked(like, like.metadata)
            named = f"{'--like' if source.packing else '--init'} {like.url or like.path}"
            options = _with_encoder_of(options, earlier, named)
        elif stores:
            options = _with_choices_of(options, stores[0].metadata)
        return cls._of(options, resumed or like)

    @classmethod
    def load(cls, owner: jl.Store | jl.Run, options: Scoring) -> Self:
        assert isinstance(owner, jl.Run)  # training always inherits
        earlier = _run_setup(owner)
        packing, trained = Packing(**earlier["packing"]), Options(**owner.settings["options"])
        most = options.max_sentences or (_MOST_SENTENCES_IN_WINDOWS if options.windows else packing.max_sentences)
        packing = replace(packing, windows=packing.windows or options.windows, max_sentences=most)
        names = {name: getattr(options, name) or getattr(trained, name) for name in _NAMING_OPTIONS}
        return cls(earlier["encoder"], _kept_encoder(owner), packing, Inputs(**names))

    @classmethod
    def _of(cls, options: Options, encoder_owner: jl.Store | jl.Run | None) -> Self:
        name = options.encoder or Encoder.DEFAULT
        encoder = Encoder(name) if encoder_owner is None else _kept_encoder(encoder_owner)
        return cls(
            name, encoder, Packing.of(options), Inputs(**{key: getattr(options, key) for key in _NAMING_OPTIONS})
        )

    def save(self, folder: Path) -> None:
        self.encoder.save(folder / ENCODER)

    @property
    def fingerprint(self) -> str:
        values = [self.row_settings, asdict(self.inputs), self.encoder.config.to_json_string()]
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()

    def encode(self, source: Source) -> Iterator[pa.RecordBatch]:
        return document_batches(self._documents(source), self.packing, self.layout)

    def write(self, source: Source, out: Path, metadata: Mapping[str, Any]) -> jl.Store:
        """The metadata counts the documents that are empty, have no summary or were cut, and names the first few."""
        gaps = no_gaps()
        metadata = {**metadata, **self.row_settings, "encoder": self.encoder_name, "gaps": gaps}
        batches = counting_gaps(self._documents(source), self.packing, self.layout, gaps)
        store = jl.write(
            out, _not_empty(batches, source.name) if source.packing else batches, overwrite=True, metadata=metadata
        )
        if source.packing:
            report_gaps(store, "empty")
        return store

    def in_memory(self, source: Source) -> MemoryStore:
        """In this process, where `encode` may start others."""
        return MemoryStore([as_rows(list(self._documents(source)), self.packing, self.layout)])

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
        packing = asdict(replace(self.packing, max_tokens=self.layout.window))
        return {"version": VERSION, "packing": packing, "tokenizer": self.layout.fingerprint}

    def _documents(self, source: Source) -> Iterator[Document]:
        return numbered(_stored_documents(source) if source.stores else read_documents(source, self.inputs))


def _not_empty(batches: Iterator[pa.RecordBatch], name: str) -> Iterator[pa.RecordBatch]:
    count = 0
    for batch in batches:
        count += len(batch)
        yield batch
    if not count:
        raise jl.JaglineError(f"{name} holds no documents")


def _stored_documents(source: Source) -> Iterator[Document]:
    for store in _checked_stores(source):
        for batch in store.batches(["id", "sentences", "reference"]):
            for row in batch.to_pylist():
                yield Document(row["id"], row["id"], row["sentences"], row["reference"].splitlines())


def _with_choices_of(options: Options, earlier: dict[str, Any]) -> Options:
    """`options`, with a store's or a run's choice wherever they hold a default."""
    theirs = earlier["packing"] | {"encoder": earlier.get("encoder", options.encoder)}
    if options.encoder not in (None, theirs["encoder"]):
        del theirs["max_tokens"]  # which the other encoder may not take
    untouched = [field.name for field in fields(Options) if getattr(options, field.name) == field.default]
    return replace(options, **{name: theirs[name] for name in untouched if name in theirs})


def _with_encoder_of(options: Options, earlier: dict[str, Any], owner: str) -> Options:
    """As `_with_choices_of`, and any other encoder than the earlier one is refused."""
    options = _with_choices_of(options, earlier)
    if options.encoder != earlier.get("encoder", options.encoder):
        raise jl.JaglineError(f"{owner} has the encoder {earlier['encoder']!r}; leave out --encoder")
    return options


def _checked_stores(source: Source) -> list[jl.Store]:
    for store in source.stores:
        _checked(store, store.metadata)
        if source.options.mapping is not None:
            raise jl.JaglineError(
                f"--mapping picks among .story files, and {store.url or store.path} is a store; give it to pack"
            )
    return list(source.stores)


def _run_setup(run: jl.Run) -> dict[str, Any]:
    if run.settings.get("recipe") != "bertsum":
        raise jl.JaglineError(f"{run.url or run.path} is not a bertsum run")
    return _checked(run, run.settings["setup"])


def _checked(owner: jl.Store | jl.Run, settings: dict[str, Any]) -> dict[str, Any]:
    require_version(owner.path, "bertsum", settings["version"], VERSION)
    return settings


def _kept_encoder(owner: jl.Store | jl.Run) -> Encoder:
    if not (owner.path / ENCODER).is_dir():
        raise jl.JaglineError(f"{owner.path} has no {ENCODER} folder, so it is not a whole bertsum store or run")
    return Encoder(owner.path / ENCODER)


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


def generate(folder: Path, options: object, rows: int | None) -> list[Path]:
    """10 to 40 sentences of 8 to 30 words, about as in news. The summary is two of them."""
    rng = random.Random(0)
    articles = [
        [" ".join(rng.choices(_WORDS, k=rng.randint(8, 30))).capitalize() + "." for _ in range(rng.randint(10, 40))]
        for _ in range(rows or 200)
    ]
    summaries = [" ".join(rng.sample(sentences, 2)) for sentences in articles]
    write_table(path := folder / "articles.jsonl", [{"text": list(map(" ".join, articles)), "summary": summaries}])
    return [path]
