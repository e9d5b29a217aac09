"""The `ctr` recipe: click-through rate models over rows of (index, field, value) entries."""

from jagline.recipes import Recipe, deferred
from jagline.recipes.ctr import _options

recipe = Recipe(
    summary="Click-through rate: Wide, Deep, Wide&Deep, DeepFM or DCN-v2, on Criteo, libsvm, libffm or tables.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    prepare=deferred(__name__, "_training.prepare"),
    load=deferred(__name__, "_scorer.ClickScorer"),
    pack=deferred(__name__, "_stores.pack"),
    generate=deferred(__name__, "_synthetic.generate"),
    report=deferred(__name__, "_report.panels"),
    export=deferred(__name__, "_export.ClickForm"),
)

__all__ = ["recipe"]
