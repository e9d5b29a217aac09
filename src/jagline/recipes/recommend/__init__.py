"""The `recommend` recipe: each user's items for the days ahead, from sources of candidates and a ranker."""

from jagline.recipes import Recipe
from jagline.recipes.recommend import _options

recipe = Recipe.from_parts(
    "recommend",
    summary="Each user's top items for the days ahead, from a log of events and tables of users and items.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    preprocessor=f"{__name__}._inputs:LogAndRequests",
    hold_out=f"{__name__}._training:WholeLog",
    task=f"{__name__}._task:RecommendTask",
    generate=f"{__name__}._training:generate",
    report=f"{__name__}._evaluation:panels",
    export=f"{__name__}._task:RankerForm",
    continues=True,
)

__all__ = ["recipe"]
