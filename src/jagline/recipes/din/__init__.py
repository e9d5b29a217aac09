"""The `din` recipe: the Deep Interest Network, which weighs a history's items by their bearing on a candidate."""

from jagline.recipes import Recipe, deferred
from jagline.recipes.din import _options

recipe = Recipe(
    summary="Deep Interest Network on behaviour histories: logs, Amazon reviews, sequences or Paddle's rows.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    prepare=deferred(__name__, "_training.prepare"),
    load=deferred(__name__, "_scorer.InterestScorer"),
    pack=deferred(__name__, "_packing.pack"),
    generate=deferred(__name__, "_synthetic.generate"),
    report=deferred(__name__, "_report.panels"),
    export=deferred(__name__, "_export.InterestForm"),
)

__all__ = ["recipe"]
