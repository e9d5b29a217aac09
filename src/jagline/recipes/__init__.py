"""What a recipe is, and the helpers that recipes share.

A recipe is a `Recipe`, registered under the entry point group `jagline.recipes`. `Recipe.from_parts` makes one of a
`Preprocessor`, a `HoldOut` and a `Task`.
"""

from typing import TYPE_CHECKING

from jagline._errors import import_extra
from jagline._files import read_versioned, require_version, write_json
from jagline._lazy import deferred, lazy_exports
from jagline._messages import say, say_progress

if TYPE_CHECKING:
    from jagline.formats._raw_input import Source
    from jagline.loading._memory_store import MemoryStore
    from jagline.recipes._encoders import Encoder
    from jagline.recipes._onnx._form import OnnxForm, Port
    from jagline.recipes._option_set import OptionSet
    from jagline.recipes._options import Training, widths
    from jagline.recipes._pipeline._features import FeatureHoldOut, FeaturePreprocessor
    from jagline.recipes._pipeline._hold_out import HoldOut
    from jagline.recipes._pipeline._preprocessor import Dependencies, Preprocessor
    from jagline.recipes._pipeline._serving import Serving
    from jagline.recipes._pipeline._task import Task
    from jagline.recipes._protocol import Data, Recipe, Scoring, Setup
    from jagline.recipes._scorer import Encoded, Scorer
    from jagline.recipes._stores import (
        Splits,
        announce_held_out,
        derived,
        held_out,
        joined,
        open_stores,
        own_test_split,
    )

__all__ = [
    "Data",
    "Dependencies",
    "Encoded",
    "Encoder",
    "FeatureHoldOut",
    "FeaturePreprocessor",
    "HoldOut",
    "MemoryStore",
    "OnnxForm",
    "OptionSet",
    "Port",
    "Preprocessor",
    "Recipe",
    "Scorer",
    "Scoring",
    "Serving",
    "Setup",
    "Source",
    "Splits",
    "Task",
    "Training",
    "announce_held_out",
    "deferred",
    "derived",
    "held_out",
    "import_extra",
    "joined",
    "open_stores",
    "own_test_split",
    "read_versioned",
    "require_version",
    "say",
    "say_progress",
    "widths",
    "write_json",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_encoders": ["Encoder"],
            "jagline.formats._raw_input": ["Source"],
            "jagline.loading._memory_store": ["MemoryStore"],
            "_pipeline._features": ["FeatureHoldOut", "FeaturePreprocessor"],
            "_pipeline._hold_out": ["HoldOut"],
            "_pipeline._preprocessor": ["Dependencies", "Preprocessor"],
            "_pipeline._serving": ["Serving"],
            "_pipeline._task": ["Task"],
            "_onnx._form": ["OnnxForm", "Port"],
            "_option_set": ["OptionSet"],
            "_options": ["Training", "widths"],
            "_protocol": ["Data", "Recipe", "Scoring", "Setup"],
            "_scorer": ["Encoded", "Scorer"],
            "_stores": [
                "Splits",
                "announce_held_out",
                "derived",
                "held_out",
                "joined",
                "open_stores",
                "own_test_split",
            ],
        },
    )
