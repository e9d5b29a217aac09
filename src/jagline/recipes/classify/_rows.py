"""What the readers are told, and what they yield."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from jagline.formats import BadRows, InputFile


@dataclass(frozen=True, kw_only=True)
class Form:
    """How files become a store's rows. The training files settle it, and all later files are read to match."""

    kind: Literal["images", "text"] | None = None
    size: tuple[int, int] | None = None
    channels: int | None = None
    interleaved: bool = False
    max_words: int
    label: str | None = None
    text: str | None = None
    seen: Mapping[str, str] = field(default_factory=dict)
    """What the training files were like, for later files that leave it open."""

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Form":
        return cls(**{**values, "size": values["size"] and tuple(values["size"])})

    @property
    def shape(self) -> tuple[int, int, int]:
        assert self.channels is not None and self.size is not None
        return self.channels, *self.size

    def describe(self) -> str:
        if self.kind == "text":
            return f"texts of up to {self.max_words} words"
        channels, height, width = self.shape
        return f"{'grey' if channels == 1 else 'colour'} images of {height}x{width}"


@dataclass(frozen=True, kw_only=True)
class Reading:
    form: Form
    bad_rows: BadRows
    need_label: bool
    image_root: Path | None = None
    classes_known: bool = False


@dataclass(kw_only=True)
class Rows:
    """Consecutive examples: bytes of [rows, channels, height, width], image files not yet decoded, or strings."""

    content: np.ndarray | list[InputFile | None] | pa.Array
    labels: list[str] | None
    where: Callable[[int], str]
    usable: np.ndarray
    ids: list[str] | None = None
    seen: Mapping[str, str] = field(default_factory=dict)

    @property
    def kind(self) -> Literal["images", "text"]:
        return "text" if isinstance(self.content, pa.Array) else "images"
