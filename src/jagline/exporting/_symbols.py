"""Keeping the numbers of rows and entries, and the longest row's length, as symbols while a model is traced."""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from jagline.loading._ragged import Ragged, exporting_longest


@contextmanager
def symbolic_sizes() -> Iterator[None]:
    with _symbolic_len(), exporting_longest(_Longest()):
        yield


class _Longest:
    """One symbol for each tensor of offsets, so that the tracer knows that `padded()` and `mask` have one width."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, Any]] = {}

    def __call__(self, offsets: Tensor) -> Any:
        if id(offsets) not in self._known:
            length = nn.functional.pad(offsets.diff(), (1, 0)).max().item()
            # The tracer assumes this of every input's free size too. ONNX keeps no such assertion.
            torch._check(length >= 2)
            self._known[id(offsets)] = offsets, length
        return self._known[id(offsets)][1]


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Python's `len` turns a symbol into the example's number. torch.export replaces `min` and `max` in this way."""
    usual = builtins.len
    builtins.len = lambda sized, /: sized.__len__() if isinstance(sized, (Tensor, Ragged)) else usual(sized)
    try:
        yield
    finally:
        builtins.len = usual
