"""Safetensors files, read and written a piece at a time.

The library takes whole tensors, holds the GIL while it writes them, and the pages of a file that it maps count towards
a process's memory. A file is the length of its JSON header as 8 bytes, the header, then the tensors' bytes.
"""

import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from jagline.util._files import explaining_os_errors, start_syncing

# Gives a split table's rows in pieces, or None for a local tensor.
TensorStream = Callable[[Tensor], Iterable[Tensor] | None]

_PIECE_BYTES = 16 << 20
_TYPES = {"F32": np.float32, "F64": np.float64}


class TensorFile(NamedTuple):
    """The content of a safetensors file."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def pieces(rows: int, row_bytes: int, multiple_of: int = 1) -> Iterator[range]:
    """Consecutive ranges that cover the rows, each small enough to hold in memory."""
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
            raw = file.read(len(piece) * width * dtype.itemsize)
            mine = np.frombuffer(raw, dtype).reshape(-1, width)[first::stride]
            kept[piece.start // stride :][: len(mine)] = mine
    return torch.from_numpy(kept)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], stream: TensorStream, metadata: Mapping[str, str] | None = None
) -> str:
    """Write and fsync the file, and return its checksum. Tied tensors are written under each of their names."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.nbytes
        header[name] = {"dtype": _type_name(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    parts = (part for name in names for part in stream(tensors[name]) or [tensors[name]])
    digest, opening = xxhash.xxh3_128(), memoryview(len(text).to_bytes(8, "little") + text)
    with path.open("wb") as file:
        for block in chain([opening], chain.from_iterable(map(_blocks, parts))):
            digest.update(block)
            if file.write(block) == _PIECE_BYTES:
                start_syncing(file.fileno())
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def tensor_checksum(tensor: Tensor, stream: TensorStream) -> str:
    """A checksum of the tensor's type, its shape, and the bytes that would be written."""
    digest = xxhash.xxh3_128(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for block in chain.from_iterable(map(_blocks, stream(tensor) or [tensor])):
        digest.update(block)
    return digest.hexdigest()


def _blocks(tensor: Tensor) -> Iterator[memoryview]:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    for piece in pieces(len(flat), flat.dtype.itemsize):
        yield flat[piece.start : piece.stop].cpu().view(torch.uint8).numpy().data


@cache
def _type_name(dtype: torch.dtype) -> str:
    """The format's name for a type, such as "F32", as the library writes it."""
    sample = safetensors.torch.save({"x": torch.zeros(1, dtype=dtype, device="cpu")})
    return _read_header(io.BytesIO(sample))["x"]["dtype"]


def _read_header(file: BinaryIO) -> dict[str, Any]:
    return json.loads(file.read(int.from_bytes(file.read(8), "little")))
