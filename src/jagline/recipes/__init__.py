"""What a recipe is, and the helpers that recipes share.

A recipe is a `Recipe`, registered under the entry point group `jagline.recipes`.
"""

from typing import TYPE_CHECKING

from jagline._errors import import_extra
from jagline._files import read_versioned, write_json
from jagline._lazy import deferred, lazy_exports
from jagline._messages import say

if TYPE_CHECKING:
    from jagline.recipes._encoders import Encoder
    from jagline.recipes._options import Training, widths
    from jagline.recipes._protocol import Data, Recipe, Scorer, Scoring, Setup
    from jagline.recipes._stores import held_out, joined, open_stores, own_test_split

__all__ = [
    "Data",
    "Encoder",
    "Recipe",
    "Scorer",
    "Scoring",
    "Setup",
    "Training",
    "deferred",
    "held_out",
    "import_extra",
    "joined",
    "open_stores",
    "own_test_split",
    "read_versioned",
    "say",
    "widths",
    "write_json",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_encoders": ["Encoder"],
            "_options": ["Training", "widths"],
            "_protocol": ["Data", "Recipe", "Scorer", "Scoring", "Setup"],
            "_stores": ["held_out", "joined", "open_stores", "own_test_split"],
        },
    )
