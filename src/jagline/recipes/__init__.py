"""What a recipe is, and the helpers that recipes share.

A recipe is a `Recipe`, registered under the entry point group `jagline.recipes`.
"""

from typing import TYPE_CHECKING

from jagline._errors import import_extra
from jagline._files import read_versioned, require_version, write_json
from jagline._lazy import deferred, lazy_exports
from jagline._messages import say

if TYPE_CHECKING:
    from jagline.recipes._encoders import Encoder
    from jagline.recipes._memory_store import MemoryStore
    from jagline.recipes._onnx._form import OnnxForm, Port
    from jagline.recipes._option_set import OptionSet
    from jagline.recipes._options import Training, widths
    from jagline.recipes._protocol import Data, Recipe, Scoring, Setup
    from jagline.recipes._scorer import Encoded, Scorer
    from jagline.recipes._stores import Splits, announce_held_out, held_out, joined, open_stores, own_test_split

__all__ = [
    "Data",
    "Encoded",
    "Encoder",
    "MemoryStore",
    "OnnxForm",
    "OptionSet",
    "Port",
    "Recipe",
    "Scorer",
    "Scoring",
    "Setup",
    "Splits",
    "Training",
    "announce_held_out",
    "deferred",
    "held_out",
    "import_extra",
    "joined",
    "open_stores",
    "own_test_split",
    "read_versioned",
    "require_version",
    "say",
    "widths",
    "write_json",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_encoders": ["Encoder"],
            "_memory_store": ["MemoryStore"],
            "_onnx._form": ["OnnxForm", "Port"],
            "_option_set": ["OptionSet"],
            "_options": ["Training", "widths"],
            "_protocol": ["Data", "Recipe", "Scoring", "Setup"],
            "_scorer": ["Encoded", "Scorer"],
            "_stores": ["Splits", "announce_held_out", "held_out", "joined", "open_stores", "own_test_split"],
        },
    )
