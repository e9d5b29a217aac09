"""The `narrative` recipe: labels for the characters of stories, from a graph of sentences and characters."""

from jagline.recipes import Recipe
from jagline.recipes.narrative import _options

recipe = Recipe.from_parts(
    "narrative",
    summary="Emotions and motives of story characters: an encoder and an R-GCN over each story's graph.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    preprocessor=f"{__name__}._preprocessor:StoryPreprocessor",
    hold_out=f"{__name__}._preprocessor:StoryHoldOut",
    task=f"{__name__}._task:StoryTask",
    generate=f"{__name__}._preprocessor:generate",
    report=f"{__name__}._task:panels",
    export=f"{__name__}._task:StoryForm",
)

__all__ = ["recipe"]
