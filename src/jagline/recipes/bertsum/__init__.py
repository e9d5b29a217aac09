"""The `bertsum` recipe: extractive summaries from a pretrained encoder's sentence vectors (Liu, 2019)."""

from jagline.recipes import Recipe, deferred
from jagline.recipes.bertsum import _options

recipe = Recipe(
    summary="Extractive summaries with a pretrained encoder, on .story files, tables or BertSum's JSON shards.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    prepare=deferred(__name__, "_training.prepare"),
    load=deferred(__name__, "_scorer.Summariser"),
    pack=deferred(__name__, "_stores.pack"),
    generate=deferred(__name__, "_synthetic.generate"),
    report=deferred(__name__, "_report.panels"),
    export=deferred(__name__, "_export.SummaryForm"),
)

__all__ = ["recipe"]
