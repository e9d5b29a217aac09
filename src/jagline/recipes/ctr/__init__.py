"""The `ctr` recipe: rankers over `jagline.features`, for clicks, amounts, classes and grades."""

from jagline.recipes import Recipe
from jagline.recipes.ctr import _options

recipe = Recipe.from_parts(
    "ctr",
    summary="Clicks, amounts, classes or an order, from a table or from Criteo, libsvm or libffm rows.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    preprocessor="jagline.recipes:FeaturePreprocessor",
    hold_out="jagline.recipes:FeatureHoldOut",
    task=f"{__name__}._task:ClickTask",
    generate=f"{__name__}._synthetic:generate",
    report=f"{__name__}._report:panels",
    export=f"{__name__}._task:ClickForm",
    continues=True,
)

__all__ = ["recipe"]
