"""The `bertsum` recipe: extractive summaries from a pretrained encoder's sentence vectors (Liu, 2019)."""

from jagline.recipes import Recipe
from jagline.recipes.bertsum import _options

recipe = Recipe.from_parts(
    "bertsum",
    summary="Extractive summaries with a pretrained encoder, on .story files, tables or BertSum's JSON shards.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    preprocessor=f"{__name__}._preprocessor:DocumentPreprocessor",
    hold_out=f"{__name__}._preprocessor:DocumentHoldOut",
    task=f"{__name__}._task:Summarisation",
    generate=f"{__name__}._preprocessor:generate",
    report=f"{__name__}._task:panels",
    export=f"{__name__}._task:SummaryForm",
)

__all__ = ["recipe"]
