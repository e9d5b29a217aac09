"""The `sasrec` recipe: a causal transformer over a history, which picks the next item out of the whole catalog."""

from jagline.recipes import Recipe
from jagline.recipes.sasrec import _options

recipe = Recipe.from_parts(
    "sasrec",
    summary="Next-item recommendation with a causal transformer, on logs or sequences.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    preprocessor="jagline.recipes._histories:TimedHistories",
    hold_out="jagline.recipes._hold_out:TargetHoldOut",
    task=f"{__name__}._task:NextItemTask",
    generate="jagline.recipes._histories:generate_sequences",
    report=f"{__name__}._baselines:panels",
    export=f"{__name__}._export:NextItemForm",
    continues=True,
)

__all__ = ["recipe"]
