"""The parts that a recipe is written with: `Recipe.from_parts` joins a `Preprocessor` and a `Task`.

The packages in here are the shipped recipes.
"""

from typing import TYPE_CHECKING

from jagline.util._lazy import lazy_exports

if TYPE_CHECKING:
    from jagline.exporting._form import OnnxForm, Port
    from jagline.formats._raw_input import Source
    from jagline.pipeline._features import FeatureHoldOut, FeaturePreprocessor
    from jagline.pipeline._hold_out import HoldOut, Splits
    from jagline.pipeline._options import Scoring, Training
    from jagline.pipeline._preprocessor import Preprocessor
    from jagline.pipeline._recipe import Data, Recipe, Setup
    from jagline.pipeline._scorer import Scorer
    from jagline.pipeline._task import Encoded, Task

__all__ = [
    "Data",
    "Encoded",
    "FeatureHoldOut",
    "FeaturePreprocessor",
    "HoldOut",
    "OnnxForm",
    "Port",
    "Preprocessor",
    "Recipe",
    "Scorer",
    "Scoring",
    "Setup",
    "Source",
    "Splits",
    "Task",
    "Training",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "jagline.exporting._form": ["OnnxForm", "Port"],
            "jagline.formats._raw_input": ["Source"],
            "jagline.pipeline._features": ["FeatureHoldOut", "FeaturePreprocessor"],
            "jagline.pipeline._hold_out": ["HoldOut", "Splits"],
            "jagline.pipeline._options": ["Scoring", "Training"],
            "jagline.pipeline._preprocessor": ["Preprocessor"],
            "jagline.pipeline._recipe": ["Data", "Recipe", "Setup"],
            "jagline.pipeline._scorer": ["Scorer"],
            "jagline.pipeline._task": ["Encoded", "Task"],
        },
    )
