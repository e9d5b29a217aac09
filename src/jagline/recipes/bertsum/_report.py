"""The recipe's panels of a run's report: the chosen sentences of a few articles, beside their references."""

from collections.abc import Iterator
from itertools import groupby

import jagline as jl
from jagline.recipes._text import shortened
from jagline.recipes.bertsum._options import Options
from jagline.recipes.bertsum._rouge import TEXT_COLUMNS, Scored, scored_documents
from jagline.recipes.bertsum._sentence_count import saved_count
from jagline.recipes.panels import MarkedText, Panel, Sample

_ARTICLES, _ROWS_TRIED = 3, 24
_MOST_SENTENCES, _LONGEST_SENTENCE = 25, 1000


def panels(sample: Sample) -> Iterator[Panel]:
    options = Options(**sample.run.settings["options"])
    count = options.sentences or saved_count(sample.run)
    tried = sample.pick(_ROWS_TRIED)
    rows = tried[jl.take(sample.store, tried, columns=["trainable"])["trainable"].numpy()][:_ARTICLES]
    rows = rows if len(rows) else tried[:_ARTICLES]
    batch = jl.take(sample.store, rows, columns=["id", *TEXT_COLUMNS])
    for row, name, document in zip(rows, batch["id"], scored_documents(batch, sample.predict(rows)), strict=True):
        chosen = document.best(count, blocking=options.blocking == "trigram")
        reference = [
            (shortened(line, _LONGEST_SENTENCE), 0) for line in document.reference.splitlines()[:_MOST_SENTENCES]
        ]
        yield MarkedText(
            title=f"Article {name or row + 1}",
            note=f"The summary is marked. The model scored {len(document.scores):,} of the article's "
            f"{len(document.sentences):,} sentences.",
            texts={"Text": list(_marked(document, chosen)), "Reference": reference},
        )


def _marked(document: Scored, chosen: list[int]) -> Iterator[tuple[str, float]]:
    """Of a long article, the beginning and the chosen sentences."""
    numbers = range(len(document.sentences))
    for shown, stretch in groupby(numbers, lambda number: number < _MOST_SENTENCES or number in chosen):
        if shown:
            for number in stretch:
                yield shortened(document.sentences[number], _LONGEST_SENTENCE), int(number in chosen)
        else:
            yield "[…]", 0
