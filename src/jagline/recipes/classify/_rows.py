"""What the readers are told and what they yield."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from jagline.formats import BadRows, InputFile
from jagline.recipes import Source


@dataclass(frozen=True, kw_only=True)
class Form:
    """How files become a store's rows. The training files decide it, and all later files are read to match."""

    kind: Literal["images", "text"] | None = None
    size: tuple[int, int] | None = None
    channels: int | None = None
    interleaved: bool = False
    max_words: int
    label: str | None = None
    text: str | None = None
    seen: Mapping[str, str] = field(default_factory=dict)
    """What the training files were like, such as which column held the text, for later files that leave it open."""

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Form":
        return cls(**{**values, "size": values["size"] and tuple(values["size"])})

    @property
    def shape(self) -> tuple[int, int, int]:
        assert self.channels is not None and self.size is not None
        return self.channels, *self.size

    def trained_column(self, role: Literal["text", "label"]) -> str:
        """The name that this column had in training. A position in a file without a header is no name."""
        return role if self.seen.get("header") == "no" else self.seen.get(role, role)

    def describe(self) -> str:
        if self.kind == "text":
            return f"texts of up to {self.max_words} words"
        channels, height, width = self.shape
        return f"{'grey' if channels == 1 else 'colour'} images of {height}x{width}"


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """What the readers need for one pass over a source. A pass that only looks ahead has `bad_rows` of its own."""

    form: Form
    source: Source
    bad_rows: BadRows
    classes: Sequence[str] | None = None  # if they are known, any other label is a bad row

    @classmethod
    def of(cls, form: Form, source: Source) -> "ReadSettings":
        form = replace(form, label=source.options.label or form.label)
        return cls(form=form, source=source, bad_rows=source.bad_rows)

    @property
    def need_label(self) -> bool:
        return self.source.labelled


@dataclass(kw_only=True)
class ExampleRows:
    """Consecutive examples.

    `content` is bytes of [rows, channels, height, width], strings, or image files that are not yet decoded. None in
    place of a file gives a black image.
    """

    content: np.ndarray | list[InputFile | None] | pa.Array
    labels: list[str] | None
    where: Callable[[int], str]
    usable: np.ndarray
    ids: list[str] | None = None
    seen: Mapping[str, str] = field(default_factory=dict)

    @property
    def kind(self) -> Literal["images", "text"]:
        return "text" if isinstance(self.content, pa.Array) else "images"
