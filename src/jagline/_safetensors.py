"""Tensors of a safetensors file that are too large to hold, read and written a piece at a time.

The library takes whole tensors, and the pages of a file that it maps count towards a process's memory. A file is the
length of its JSON header as 8 bytes, the header, then the tensors' bytes.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from jagline._files import explaining_os_errors

_PIECE_BYTES = 16 << 20
_TYPES = {"F32": np.float32, "F64": np.float64}


def pieces(rows: int, row_bytes: int, multiple_of: int = 1) -> Iterator[range]:
    size = max(1, _PIECE_BYTES // row_bytes // multiple_of) * multiple_of
    return (range(start, min(start + size, rows)) for start in range(0, rows, size))


def read_rows(path: Path, name: str, first: int, stride: int) -> Tensor:
    """Rows `first::stride` of a float matrix."""
    with explaining_os_errors(f"read {path}"), path.open("rb") as file:
        entry = _read_header(file)[name]
        (rows, width), dtype = entry["shape"], np.dtype(_TYPES[entry["dtype"]])
        file.seek(entry["data_offsets"][0], 1)
        kept = np.empty((len(range(first, rows, stride)), width), dtype)
        for piece in pieces(rows, width * dtype.itemsize, stride):
            mine = np.frombuffer(file.read(len(piece) * width * dtype.itemsize), dtype).reshape(-1, width)[
                first::stride
            ]
            kept[piece.start // stride :][: len(mine)] = mine
    return torch.from_numpy(kept)


def save_streaming(
    path: Path, tensors: Mapping[str, Tensor], streams: Mapping[str, tuple[Tensor, Iterable[Tensor]]]
) -> None:
    """Write `tensors` and, for each stream, the pieces of a float matrix whose shape and type a meta tensor gives."""
    whole = memoryview(safetensors.torch.save(dict(tensors)))
    start = 8 + int.from_bytes(whole[:8], "little")
    header, end = json.loads(bytes(whole[8:start])), len(whole) - start
    for name, (like, _) in streams.items():
        header[name] = {
            "dtype": f"F{8 * like.dtype.itemsize}",
            "shape": like.shape,
            "data_offsets": [end, end + like.nbytes],
        }
        end += like.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, whole[start:]])
        for _, stream in streams.values():
            file.writelines(piece.numpy().data for piece in stream)


def _read_header(file: BinaryIO) -> dict[str, Any]:
    return json.loads(file.read(int.from_bytes(file.read(8), "little")))
