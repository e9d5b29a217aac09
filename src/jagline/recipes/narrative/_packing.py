"""Stories as a store with a row for each graph."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa

import jagline as jl
from jagline.recipes import Source
from jagline.recipes._text import Encoder
from jagline.recipes.narrative._design import Reading, digest, lexicon_labeller
from jagline.recipes.narrative._graph import Node, Story, check_size, earlier_appearances, edges_between
from jagline.recipes.narrative._stories import PlainStories, read_stories
from jagline.util._messages import say

UNLABELLED = -1

_STORIES_AT_ONCE = 512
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


@dataclass(frozen=True)
class Packer:
    reading: Reading
    encoder: Encoder
    find_characters: str

    def batches(self, source: Source) -> Iterator[pa.RecordBatch]:
        """Stories to predict get no `labels`."""
        reading = self.reading if source.labelled else replace(self.reading, labels=[])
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

    def _stories(self, source: Source) -> Iterator[Story]:
        """Each story that has nodes, with their places counted through all the files."""
        plain, vocabulary = PlainStories(self.find_characters), self.encoder.config.vocab_size
        done = empty = following = 0
        for file in source.files():
            start, before = following, done
            for story in read_stories(file, source, self.reading, vocabulary=vocabulary, plain=plain):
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
        """A node's text is a pair: its sentence, and its character with any of their earlier sentences."""
        reading = self.reading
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
        most = self.reading.max_tokens
        for node in nodes:
            tokens = node.tokens or []
            node.sentence = self.encoder.tokenizer.decode(tokens[: node.split], skip_special_tokens=True)
            node.tokens = tokens if len(tokens) <= most else tokens[: most - 1] + tokens[-1:]
            node.split = min(node.split, most)


def count_entries(store: Any, column: str) -> int:
    return sum(len(batch[column].flatten()) for batch in store.batches([column]))


def _row(story: Story, reading: Reading) -> dict[str, Any]:
    nodes = story.nodes
    row = {
        name: [getattr(node, name) for node in nodes] for name in ("place", "line", "sentence", "character", "tokens")
    }
    return row | {
        "story": story.name,
        "partition": story.partition,
        "key": int(digest(row["tokens"]), 16) >> 1,
        "labelled": sum(node.labels is not None for node in nodes),
        "edges": story.edges,
        "splits": [node.split for node in nodes],
        "labels": [node.labels or [UNLABELLED] * len(reading.labels) for node in nodes],
    }
