"""The `narrative` recipe: labels for the characters of stories, from a graph of sentences and characters."""

from jagline.recipes import Recipe, deferred
from jagline.recipes.narrative import _options

recipe = Recipe(
    summary="Emotions and motives of story characters: an encoder and an R-GCN over each story's graph.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    prepare=deferred(__name__, "_training.prepare"),
    load=deferred(__name__, "_scorer.StoryScorer"),
    pack=deferred(__name__, "_stores.pack"),
    generate=deferred(__name__, "_synthetic.generate"),
    report=deferred(__name__, "_report.panels"),
    export=deferred(__name__, "_export.StoryForm"),
)

__all__ = ["recipe"]
