"""The recipe's options: how the input is read, and the model."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jagline import JaglineError, recipes
from jagline.util._option_set import OptionSet

LARGEST_SIDE = 2048


@dataclass(frozen=True, kw_only=True)
class ExampleInputs(OptionSet):
    """What may differ from one file to the next, and so is an option of `eval` and `predict` too."""

    label: str | None = None
    """A table's label column: its name, or first or last."""
    image_root: Path | None = None
    """The folder that the paths in an image list start from. By default the list's own, else the current one."""
    skip_bad_rows: bool = False
    """Leave out bad rows and images, and say how many and where. Predictions then no longer line up with the input."""


@dataclass(frozen=True, kw_only=True)
class Options(ExampleInputs):
    model: Literal["auto", "mnist", "vgg16", "resnet32", "resnet50", "lstm"] = "auto"
    """The model. auto is lstm for text, resnet50 above 64 pixels a side, else mnist for grey images, else resnet32."""
    augment: Literal["auto", "none", "shift", "mirror", "warp"] = "auto"
    """How training images vary. mirror shifts and mirrors; warp shifts, turns and scales. auto mirrors CIFAR alone."""
    size: str | None = None
    """The size at which images are stored, as 64 or HEIGHTxWIDTH. By default their own, up to 256 for image files."""
    channels: int | None = None
    """1 for grey or 3 for colour. By default, as the images are."""
    interleaved: bool = False
    """A table's colour pixels come as RGBRGB, and not as a red, a green and a blue plane."""
    text_column: str | None = None
    """A table's text column, or several to join, such as title,body."""
    max_words: int = 400
    """Keep this many words from the start of each text."""
    min_count: int = 2
    """Words seen less often in training share one vector."""
    dim: int = 128
    """The width of the word vectors and the LSTM."""
    pooling: Literal["max", "last"] = "max"
    """What stands for a text: each LSTM output's maximum over the words, or the final state."""

    def __post_init__(self) -> None:
        self.height_and_width()
        if self.channels not in (None, 1, 3):
            raise JaglineError(f"--channels is 1 for grey or 3 for colour, not {self.channels}")
        self.require_at_least(1, "max_words", "min_count", "dim")

    def height_and_width(self) -> tuple[int, int] | None:
        if self.size is None:
            return None
        sides = re.fullmatch(r"([0-9]+)(?:x([0-9]+))?", self.size.strip().lower())
        height, width = (int(sides[1]), int(sides[2] or sides[1])) if sides else (0, 0)
        if not 1 <= min(height, width) <= max(height, width) <= LARGEST_SIDE:
            raise JaglineError(f"--size takes sides of 1 to {LARGEST_SIDE}, such as 64 or 48x64, not {self.size!r}")
        return height, width


@dataclass(frozen=True, kw_only=True)
class Scoring(ExampleInputs, recipes.Scoring):
    pass
