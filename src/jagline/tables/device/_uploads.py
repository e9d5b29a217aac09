"""Small tensors that the host works out and that seldom change, kept on the device."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from jagline.util._numbers import upload


class Uploads:
    """`get(key)` is `make(key)` on the device. A key's first use must not be inside a CUDA graph's capture."""

    def __init__(self, make: Callable[[Any], Any], dtype: torch.dtype, device: torch.device) -> None:
        self._cached = lru_cache(maxsize=64)(lambda key: upload(make(key), dtype, device))
        self._in_graphs: list[Tensor] = []  # a graph holds addresses alone, so these must outlive the cache

    def get(self, key: Hashable) -> Tensor:
        tensor = self._cached(key)
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self._in_graphs.append(tensor)
        return tensor
