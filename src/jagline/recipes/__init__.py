"""The parts that a recipe is written with: `Recipe.from_parts` joins a `Preprocessor` and a `Task`.

The packages in here are the shipped recipes.
"""

from importlib import import_module
from typing import Any

# The names load on first use. lazy_loader cannot do that here, since their modules lie outside this package.
_MODULES = {
    "Data": "jagline.pipeline._recipe",
    "FeatureHoldOut": "jagline.recipes._features",
    "FeaturePreprocessor": "jagline.recipes._features",
    "HoldOut": "jagline.pipeline._preprocessor",
    "OnnxForm": "jagline.exporting._form",
    "Port": "jagline.exporting._form",
    "Preprocessor": "jagline.pipeline._preprocessor",
    "Recipe": "jagline.pipeline._recipe",
    "Scoring": "jagline.pipeline._options",
    "Setup": "jagline.pipeline._recipe",
    "Source": "jagline.formats._raw_input",
    "Splits": "jagline.pipeline._preprocessor",
    "Task": "jagline.pipeline._task",
    "Training": "jagline.pipeline._options",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
