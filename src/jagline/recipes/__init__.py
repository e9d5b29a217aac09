"""What a recipe is, and the helpers that recipes share.

A recipe is a `Recipe`, registered under the entry point group `jagline.recipes`. `Recipe.from_parts` makes one of a
`Preprocessor`, a `HoldOut` and a `Task`.
"""

from typing import TYPE_CHECKING

from jagline.util._errors import import_extra
from jagline.util._files import read_versioned, require_version, write_json
from jagline.util._lazy import lazy_exports
from jagline.util._messages import say, say_progress

if TYPE_CHECKING:
    from jagline.exporting._form import OnnxForm, Port
    from jagline.formats._raw_input import Source
    from jagline.loading._memory_store import MemoryStore
    from jagline.pipeline._features import FeatureHoldOut, FeaturePreprocessor
    from jagline.pipeline._hold_out import HoldOut
    from jagline.pipeline._option_set import OptionSet
    from jagline.pipeline._options import Training, widths
    from jagline.pipeline._preprocessor import Dependencies, Preprocessor
    from jagline.pipeline._recipe import Data, Recipe, Scoring, Setup
    from jagline.pipeline._scorer import Encoded, Scorer
    from jagline.pipeline._serving import Serving
    from jagline.pipeline._stores import (
        Splits,
        announce_held_out,
        derived,
        held_out,
        joined,
        open_stores,
        own_test_split,
    )
    from jagline.pipeline._task import Task
    from jagline.recipes._encoders import Encoder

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
            "jagline.pipeline._features": ["FeatureHoldOut", "FeaturePreprocessor"],
            "jagline.pipeline._hold_out": ["HoldOut"],
            "jagline.pipeline._preprocessor": ["Dependencies", "Preprocessor"],
            "jagline.pipeline._serving": ["Serving"],
            "jagline.pipeline._task": ["Task"],
            "jagline.exporting._form": ["OnnxForm", "Port"],
            "jagline.pipeline._option_set": ["OptionSet"],
            "jagline.pipeline._options": ["Training", "widths"],
            "jagline.pipeline._recipe": ["Data", "Recipe", "Scoring", "Setup"],
            "jagline.pipeline._scorer": ["Encoded", "Scorer"],
            "jagline.pipeline._stores": [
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
