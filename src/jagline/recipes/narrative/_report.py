"""The recipe's panels of a run's report: the graphs of a few stories, with the predicted labels."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

import jagline as jl
from jagline.recipes._text import shortened
from jagline.recipes.narrative._batches import AsGraph
from jagline.recipes.narrative._design import Design
from jagline.recipes.narrative._graph import RELATIONS
from jagline.recipes.narrative._packing import UNLABELLED
from jagline.recipes.narrative._scores import decide
from jagline.recipes.narrative._thresholds import saved_thresholds
from jagline.recipes.panels import Graph, Panel, Sample

_STORIES, _ROWS_TRIED = 2, 32
_USUAL_NODES, _MOST_NODES, _MOST_COLUMNS = 8, 20, 6
_LONGEST_SENTENCE = 300


def panels(sample: Sample) -> Iterator[Panel]:
    design = Design.of_run(sample.run)
    tried = sample.pick(_ROWS_TRIED)
    sizes = jl.take(sample.store, tried, columns=["line", "labelled"])
    order = np.lexsort((np.abs(sizes["line"].lengths.numpy() - _USUAL_NODES), sizes["labelled"].numpy() == 0))
    for row in tried[order[:_STORIES]].tolist():
        story = sample.store[row]
        captions = [""] * len(story["line"]) if design.reading.task == "link" else _captions(sample, row, design)
        yield _graph(story, captions)


def _captions(sample: Sample, row: int, design: Design) -> list[str]:
    """For each node, its predicted labels and any true ones."""
    output, reading = sample.predict([row], transform=AsGraph(design)), design.reading
    chosen = decide(output["logits"].numpy(), saved_thresholds(sample.run, reading), reading.task)

    def listed(flags: np.ndarray) -> str:
        return ", ".join(compress(reading.labels, flags)) or "none"

    return [
        f"\npredicted: {listed(predicted)}" + ("" if UNLABELLED in true else f"\ntrue: {listed(true)}")
        for predicted, true in zip(chosen, output["labels"].numpy(), strict=True)
    ]


def _graph(story: dict[str, Any], captions: Sequence[str]) -> Graph:
    lines, characters = story["line"][:_MOST_NODES], story["character"][:_MOST_NODES]
    sentences = dict(zip(lines, story["sentence"], strict=False))
    rows, usual_columns = list(sentences), list(dict.fromkeys(characters))
    places: list[tuple[int, int]] = []
    for line, character in zip(lines, characters, strict=True):
        row, column = rows.index(line), usual_columns.index(character) % _MOST_COLUMNS
        while (row, column) in places:
            column += 1
        places.append((row, column))
    edges = sorted(np.reshape(story["edges"], (-1, 3)).tolist(), key=lambda edge: edge[1])
    cut = f" These are the first {len(lines)} of {len(captions):,} nodes." if len(lines) < len(captions) else ""
    return Graph(
        title=f"Story {story['story']}",
        note=f"A node is a character in a sentence.{cut}",
        rows=[shortened(text, _LONGEST_SENTENCE) for text in sentences.values()],
        nodes=[
            (row, column, (character or "(nobody)") + caption)
            for (row, column), character, caption in zip(places, characters, captions, strict=False)
        ],
        edges=[(source, target, RELATIONS[kind]) for source, kind, target in edges if max(source, target) < len(lines)],
    )
