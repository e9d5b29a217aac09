"""Stories as a store with a row for each graph, and the rule for which of them train, validate and test."""

import json
import random
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats._raw_input import RowShare
from jagline.loading._derived import AnyStore, derived
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._preprocessor import Dependencies
from jagline.recipes import Data, Preprocessor, Source, Splits
from jagline.recipes._copies import CopiesTogether
from jagline.recipes._stores import count_entries, rows_where, saved_settings, whole_column
from jagline.recipes._text import PretrainedEncoder, has_own_columns
from jagline.recipes.narrative._design import (
    LABELS,
    UNLABELLED,
    VERSION,
    Design,
    StoryReading,
    digest,
    lexicon_labeller,
    own_labels,
    settle,
)
from jagline.recipes.narrative._graph import Node, Story, check_size, earlier_appearances, edges_between
from jagline.recipes.narrative._options import Options, Scoring
from jagline.recipes.narrative._stories import PlainStories, read_stories
from jagline.util._messages import say

_STORIES_AT_ONCE = 512
_SCORING_NODES = 1024
_COLUMNS = {
    "story": pa.string(),
    "partition": pa.string(),
    "key": pa.int64(),  # a hash of the tokens: it finds a story in two splits, and seeds its fixed link samples
    "labelled": pa.int32(),  # the number of labelled nodes
    "edges": pa.list_(pa.list_(pa.int32(), 3)),
    # The rest have an entry for each node.
    "place": pa.list_(pa.int64()),
    "line": pa.list_(pa.int32()),
    "sentence": pa.list_(pa.string()),
    "character": pa.list_(pa.string()),
    "tokens": pa.list_(pa.list_(pa.int32())),
    "splits": pa.list_(pa.int32()),  # how many of a node's tokens are its sentence's
}

_PARTITIONS = {"train": ("train", "dev"), "valid": ("dev",), "test": ("test", "dev")}  # the first that is there
_HELD_OUT_SHARES = (0.1, 0.2, 0.35, 0.5, 0.75, 0.9)  # the first that leaves stories on both sides
_MOST_HELD_OUT = 2000

_CHARACTERS = ("Mia", "Tom")
_WORDS = ("then", "but", "because", "she", "he", "won", "lost", "loved", "the", "game", "friend", "home")


@dataclass(frozen=True)
class StoryPreprocessor(Preprocessor):
    """Turns stories into graphs. It learns nothing from them: the options and the tokenizer decide every row."""

    design: Design
    encoder: PretrainedEncoder
    find_characters: str
    _tokenising: threading.Lock = field(default_factory=threading.Lock)  # each call changes the tokenizer's settings

    @classmethod
    def fit(cls, source: Source) -> Self:
        return cls.inherit(source, None, None)

    @classmethod
    def inherit(cls, source: Source, like: jl.Store | jl.Run | None, resumed: jl.Run | None) -> Self:
        options, run = source.options, like if isinstance(like, jl.Run) else None
        store = like if isinstance(like, jl.Store) else next(iter(source.stores), None)
        if source.purpose == "pack" and run is not None and options.task is None and options.labels is None:
            options = replace(options, task=Design.of_run(run).reading.task)  # unlike --init, even a pre-training task
        return cls(*settle(options, store, run, resumed), options.find_characters)

    @classmethod
    def load(cls, owner: jl.Store | jl.Run, options: Scoring) -> Self:
        assert isinstance(owner, jl.Run)  # training always inherits
        # A spaCy model is code, so its name is never taken from a run.
        usual = "none" if owner.settings["options"]["find_characters"].lower() == "none" else Options.find_characters
        return cls(Design.of_run(owner), PretrainedEncoder.load(owner), options.find_characters or usual)

    def save(self, folder: Path) -> None:
        self.encoder.save(folder)

    @property
    def fingerprint(self) -> str:
        return digest([self.row_settings, self.find_characters, self.encoder.config.to_json_string()])

    def encode(self, source: Source) -> Iterator[pa.RecordBatch]:
        """A row for each story. Stories to predict get no `labels`."""
        reading = self._reading_for(source)
        reading = reading if source.labelled else replace(reading, labels=[])
        labels = {"labels": pa.list_(pa.list_(pa.int8(), len(reading.labels)))} if reading.labels else {}
        schema = pa.schema(_COLUMNS | labels)
        lexicon = lexicon_labeller() if reading.task == "sentiment" and reading.labels else None
        stories = self._stories(source)
        while some := list(islice(stories, _STORIES_AT_ONCE)):
            as_text = [story for story in some if story.edges is None]
            self._tokenise(as_text)
            for story in as_text:
                story.edges = edges_between(story.nodes)
                for node in story.nodes:
                    node.labels = lexicon(node.sentence) if lexicon else node.labels
            yield pa.RecordBatch.from_pylist([_row(story, reading) for story in some], schema)

    def in_memory(self, source: Source) -> MemoryStore:
        with self._tokenising:
            return super().in_memory(source)

    def reuse(self, source: Source) -> jl.Store:
        for store in source.stores:
            _require_packed_for(store, self._reading_for(source), labelled=source.labelled)
        if len({tuple(store.metadata["reading"]["labels"]) for store in source.stores}) > 1:
            raise jl.JaglineError(f"the stores {source.name} were packed for different tasks; give them one by one")
        return source.stores[0] if len(source.stores) == 1 else _joined_in_order(source.stores)

    @classmethod
    def depends_on(cls, source: Source, fitted: Self | None) -> Dependencies:
        return Dependencies(settings=has_own_columns(source), names=True)  # a file's suffix can tell a table from prose

    def describe(self, store: jl.Store) -> str:
        nodes, edges = count_entries(store, "line"), count_entries(store, "edges")
        return f"{len(store):,} stories, with {nodes:,} nodes and {edges:,} edges"

    @property
    def row_settings(self) -> dict[str, Any]:
        return {"version": VERSION, "encoder": self.design.encoder, "reading": asdict(self.design.reading)}

    def _reading_for(self, source: Source) -> StoryReading:
        if not source.labelled and self.design.reading.task == "link":
            raise jl.JaglineError(
                "this run was trained on links, so it has no labels to predict; "
                "score it with `jagline eval`, or train another task from it with --init"
            )
        return self.design.reading

    def _stories(self, source: Source) -> Iterator[Story]:
        """Each story that has nodes, with their places counted through all the files."""
        plain, vocabulary = PlainStories(self.find_characters), self.encoder.config.vocab_size
        done = empty = following = 0
        for file in source.files():
            start, before = following, done
            for story in read_stories(file, source, self.design.reading, vocabulary=vocabulary, plain=plain):
                if not story.nodes:
                    empty += 1
                    continue
                if story.edges is None:
                    try:
                        check_size(story.nodes)
                    except ValueError as error:
                        source.bad_rows.add(f"{file.name}, story {story.name!r}", str(error))
                        continue
                else:
                    self._adopt(story.nodes)
                    if done == before:  # ids of another vocabulary are valid ids too, and only a reader can tell
                        first = story.nodes[0].sentence
                        say(f"if {file.name} was tokenised for this encoder, this makes sense: {first!r}")
                for node in story.nodes:
                    node.place = following if node.place is None else start + node.place
                    following, done = max(following, node.place + 1), done + 1
                yield story
        if empty:
            say(f"left out {empty:,} stories in which no character appears")
        if not done:
            raise jl.JaglineError(f"there are no stories in {source.name}")

    def _tokenise(self, stories: list[Story]) -> None:
        """Set each node's tokens, from a pair of texts: its sentence, and its character with their earlier ones."""
        reading = self.design.reading
        nodes, seconds = [], []
        for story in stories:
            for node, earlier in zip(story.nodes, earlier_appearances(story.nodes, reading.context), strict=True):
                context = " ".join(story.nodes[number].sentence for number in earlier)
                nodes.append(node)
                seconds.append(f"{node.character}: {context}" if context else node.character)
        if not nodes:
            return
        sentences = [node.sentence for node in nodes]
        encoded = self.encoder.tokenizer(sentences, seconds, truncation=True, max_length=reading.max_tokens)
        for number, node in enumerate(nodes):
            parts = encoded.sequence_ids(number)
            node.tokens, node.split = encoded["input_ids"][number], parts.index(1) if 1 in parts else len(parts)

    def _adopt(self, nodes: list[Node]) -> None:
        """Fit ready tokens to the limit, keeping the closing one, and recover the sentences for predictions."""
        most = self.design.reading.max_tokens
        for node in nodes:
            tokens = node.tokens or []
            node.sentence = self.encoder.tokenizer.decode(tokens[: node.split], skip_special_tokens=True)
            node.tokens = tokens if len(tokens) <= most else tokens[: most - 1] + tokens[-1:]
            node.split = min(node.split, most)


def _require_packed_for(store: jl.Store, wanted: StoryReading, *, labelled: bool) -> None:
    packed = saved_settings(store, "narrative", VERSION)["reading"]
    ignored = () if labelled and wanted.labels else ("task", "labels")
    for name, value in asdict(wanted).items():
        if name not in ignored and packed[name] != value:
            difference = "another tokenizer" if name == "tokenizer" else f"{name} {packed[name]}, not {value}"
            raise jl.JaglineError(
                f"{store.url or store.path} was packed with {difference}. Give the raw files instead, or pack them "
                "again with the same options, or with --like and the training store or run"
            )


def _joined_in_order(stores: Sequence[jl.Store]) -> jl.Store:
    """The stores as one, with each one's nodes placed after those of the one before."""

    def batches() -> Iterator[pa.RecordBatch]:
        end = 0
        for store in stores:
            start = end
            for batch in store.batches():
                old = batch["place"]
                places = pc.add(old.flatten(), start)
                end = max(end, int(np.max(places)) + 1)
                moved = type(old).from_arrays(pc.subtract(old.offsets, old.offsets[0]), places)
                yield batch.set_column(batch.schema.get_field_index("place"), "place", moved)

    return derived(stores[0], "with the stories of further stores", batches, [store.fingerprint for store in stores])


def scoring_batch(store: jl.Store | MemoryStore) -> int:
    """How many of the store's stories to score at once."""
    return max(1, round(_SCORING_NODES * len(store) / count_entries(store, "line")))


def _row(story: Story, reading: StoryReading) -> dict[str, Any]:
    nodes = story.nodes
    names = ("place", "line", "sentence", "character", "tokens")
    row = {name: [getattr(node, name) for node in nodes] for name in names}
    return row | {
        "story": story.name,
        "partition": story.partition,
        "key": int(digest(row["tokens"]), 16) >> 1,
        "labelled": sum(node.labels is not None for node in nodes),
        "edges": story.edges,
        "splits": [node.split for node in nodes],
        "labels": [node.labels or [UNLABELLED] * len(reading.labels) for node in nodes],
    }


class StoryHoldOut(CopiesTogether[StoryPreprocessor]):
    """Divides stories by the partitions that their files name, or else at random. A story is never split."""

    noun, content = "stories", ("key",)

    def splits(self, packed: Splits, data: Data, preprocessor: StoryPreprocessor) -> Splits:
        reading, name = preprocessor.design.reading, ", ".join(data.train)
        train = for_role(packed.train, "train", reading, name)
        valid = None if packed.valid is None else for_role(packed.valid, "valid", reading, ", ".join(data.valid))
        test = None if packed.test is None else for_role(packed.test, "test", reading, ", ".join(data.test))
        if data.hold_out and {"train", "dev"} <= _partitions(packed.train, reading.task):
            valid = for_role(packed.train, "valid", reading, name, from_training_files=True)
        splits = super().splits(Splits(train, valid, test), data, preprocessor)
        learnt = whole_column(splits.train, "key")
        for split, store in (("validation", splits.valid), ("test", test)):
            if store is not None and (shared := np.isin(whole_column(store, "key"), learnt).sum()):
                say(f"warning: {shared:,} of the {len(store):,} {split} stories are also training stories")
        return splits

    def draw(self, numbers: np.ndarray) -> np.ndarray:
        for share in _HELD_OUT_SHARES:
            is_held = RowShare(min(share, _MOST_HELD_OUT / len(numbers)), held_out=True).has(numbers)
            if is_held.any() and not is_held.all():
                return is_held
        raise jl.JaglineError(f"there are too few stories, {len(numbers)}, to hold some out; pass --valid, or --epochs")


def for_role(
    store: AnyStore, role: str, reading: StoryReading, name: str, *, from_training_files: bool = False
) -> AnyStore:
    """The stories that have the task's labels and, where the files name several partitions, are in the role's.

    Stories with no partition are kept too, except `from_training_files`, where they are already trained on.
    """
    task = reading.task
    usable = _usable(store, task)
    if not usable.any():
        raise jl.JaglineError(
            f"no story in {name} has {task} labels. A table needs a row for each sentence and character, with a "
            f"column of 0 and 1 for each of {', '.join(reading.labels)}, or a column `labels` of names. Stories "
            "without labels can be predicted, or used with --task link or sentiment"
        )
    if not usable.all():
        say(f"left out {(~usable).sum():,} stories of {name} that have no {task} labels")
    present = _partitions(store, task)
    chosen = next((each for each in _PARTITIONS[role] if each in present), None) if len(present) > 1 else None
    if chosen is not None:
        usable &= np.isin(whole_column(store, "partition"), [chosen] if from_training_files else [chosen, ""])
        say(f"{role}: the {usable.sum():,} stories of the {chosen} partition of {name}")
    return rows_where(store, usable, "the stories for one task and partition")


def _usable(store: jl.Store | MemoryStore, task: str) -> np.ndarray:
    return np.ones(len(store), bool) if task == "link" else whole_column(store, "labelled") > 0


def _partitions(store: jl.Store | MemoryStore, task: str) -> set[str]:
    return set(whole_column(store, "partition")[_usable(store, task)]) - {""}


def generate(folder: Path, options: Options, rows: int | None) -> list[Path]:
    """Made-up stories for `bench`, of five sentences and two characters, with one label for each node."""
    labels = LABELS.get(options.task or "plutchik", ()) if options.labels is None else own_labels(options.labels)
    rng, path = random.Random(0), folder / "stories.jsonl"
    with path.open("w") as file:
        for story in range(rows or 500):
            for line in range(1, 6):
                sentence = " ".join([rng.choice(_CHARACTERS), *rng.choices(_WORDS, k=rng.randint(5, 12))]) + "."
                for character in _CHARACTERS:
                    node = {"story": story, "line": line, "sentence": sentence, "character": character}
                    print(json.dumps(node | {"labels": rng.sample(labels, min(1, len(labels)))}), file=file)
    return [path]
