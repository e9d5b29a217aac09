"""The `din` recipe: the Deep Interest Network, which weighs a history's items by their bearing on a candidate."""

from jagline.recipes import Recipe
from jagline.recipes.din import _options

recipe = Recipe.from_parts(
    "din",
    summary="Deep Interest Network on behaviour histories: logs, Amazon reviews, sequences or Paddle's rows.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    preprocessor="jagline.recipes._histories:Interactions",
    hold_out="jagline.recipes._hold_out:PairHoldOut",
    task=f"{__name__}._task:InterestTask",
    generate="jagline.recipes._histories:generate_sequences",
    report=f"{__name__}._ranking:panels",
    export=f"{__name__}._export:InterestForm",
    continues=True,
)

__all__ = ["recipe"]
