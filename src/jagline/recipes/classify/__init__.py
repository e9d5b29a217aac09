"""The `classify` recipe: one label for each image or text, by the reference networks."""

from jagline.recipes import Recipe
from jagline.recipes.classify import _options

recipe = Recipe.from_parts(
    "classify",
    summary="Images or text to a label: the MNIST network, VGG-16, ResNet-32, ResNet-50 or an LSTM.",
    Options=_options.Options,
    Scoring=_options.Scoring,
    preprocessor=f"{__name__}._preprocessor:ExamplePreprocessor",
    hold_out=f"{__name__}._preprocessor:RowHoldOut",
    task=f"{__name__}._task:Classification",
    generate=f"{__name__}._preprocessor:generate",
    report=f"{__name__}._task:panels",
    export=f"{__name__}._task:form_of",
)

__all__ = ["recipe"]
