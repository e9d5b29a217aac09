"""Putting a model's weights into its ONNX file, straight from the disk.

protobuf would hold them three times to write them, and onnxruntime twice to check them. So large weights wait in a
second file while an export is made.
"""

import mmap
from pathlib import Path
from typing import Any

import numpy as np

from jagline.exporting._folder import ENCODED_MODEL, MODEL, WEIGHTS
from jagline.util._errors import import_extra

LARGEST_IN_MEMORY = 1 << 24  # bytes of weights
LARGEST_IN_ONE_FILE = 1 << 30  # a protobuf file ends at 2 GiB
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the numbers of these fields in onnx.proto
_BLOCK = 1 << 22


def needs_second_file(model: Path, size: int) -> bool:
    """Whether a model with `size` bytes of weights is saved without them, at least until `join_weights`."""
    return size > LARGEST_IN_ONE_FILE or (size > LARGEST_IN_MEMORY and model.name == MODEL)


def add_weights(tensor: Any, values: np.ndarray, weights: Path) -> None:
    """Put a tensor's values at the end of the second file."""
    with weights.open("ab") as file:
        file.write(bytes(-file.tell() % mmap.PAGESIZE))
        for key, value in {"location": WEIGHTS, "offset": file.tell(), "length": values.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        values.tofile(file)
    tensor.data_location = tensor.EXTERNAL


def join_weights(folder: Path) -> None:
    """Move the second file's weights into the folder's models, if it has such a file and they fit."""
    models = [folder / name for name in (MODEL, ENCODED_MODEL) if (folder / name).exists()]
    if (weights := folder / WEIGHTS).exists() and all(
        each.stat().st_size <= LARGEST_IN_ONE_FILE for each in (weights, *models)
    ):
        for model in models:
            _join(model, weights)
        weights.unlink()


def _join(path: Path, weights: Path) -> None:
    onnx = import_extra("onnx", "onnx")
    model, waiting = onnx.load(path, load_external_data=False), []
    for place, tensor in reversed(list(enumerate(model.graph.initializer))):
        if tensor.data_location == tensor.EXTERNAL:
            where = onnx.external_data_helper.ExternalDataInfo(tensor)
            head = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type).SerializeToString()
            head += _start_of(_RAW_DATA, size := int(where.length))
            waiting.append((_start_of(_INITIALIZER, len(head) + size) + head, int(where.offset or 0), size))
            del model.graph.initializer[place]
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    with path.open("wb") as out, weights.open("rb") as source:
        whole = len(graph) + sum(len(head) + size for head, _, size in waiting)
        out.writelines([model.SerializeToString(), _start_of(_GRAPH, whole), graph])
        for head, offset, size in waiting:
            out.write(head)
            source.seek(offset)
            out.writelines(source.read(min(_BLOCK, size - done)) for done in range(0, size, _BLOCK))


def _start_of(field: int, size: int) -> bytes:
    """What protobuf writes before a field of `size` bytes: its number, then the size in groups of seven bits."""
    *first, last = (size >> shift & 0x7F for shift in range(0, max(1, size.bit_length()), 7))
    return bytes([field << 3 | 2, *(group | 0x80 for group in first), last])
