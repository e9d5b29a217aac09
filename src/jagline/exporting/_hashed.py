"""A look-up of many keys inside an ONNX graph, in 14 bytes a key, where ONNX's own table takes hundreds.

Keys are hashed to 64 bits, and sorted into buckets by their hash. A look-up compares the few hashes from the start of
its bucket on. ONNX has no hash of text, so this takes onnxruntime's own operator, which also hashes the stored keys.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jagline.exporting._form import open_session
from jagline.util._errors import import_extra

RUNTIME_DOMAIN = "com.microsoft"
_SEEDS = (1, 2)  # each gives 32 bits
_KEYS_IN_A_BUCKET = 2


def hashed_lookup(graph: Any, value: str, pieces: Iterable[Mapping[Any, int]], unknown: int, *, is_text: bool) -> str:
    """As `RawGraph.lookup`."""
    op, (keys, rows, starts) = graph.op, _buckets(pieces, unknown, is_text=is_text)
    flat = op("Reshape", value, [-1, 1])
    high, low = (graph.cast(op("MurmurHash3", flat, **_attributes(seed)), np.int64) for seed in _SEEDS)
    first = graph.cast(
        op("Gather", starts, op("Div", op("Mul", op("Add", high, 1 << 31), len(starts)), 1 << 32)), np.int64
    )
    places = op("Min", op("Add", first, np.arange(np.diff(starts, append=len(keys)).max())), len(keys) - 1)
    is_found = op("Equal", op("Gather", keys, places), op("Add", op("Mul", high, 1 << 32), op("Mod", low, 1 << 32)))
    place = op("GatherElements", places, op("ArgMax", marks := graph.cast(is_found, np.int32), axis=1), axis=1)
    has_one = graph.cast(op("ReduceMax", marks, [1]), np.bool_)
    found = op("Where", has_one, graph.cast(op("Gather", rows, place), np.int64), unknown)
    return op("Reshape", found, op("Shape", value), allowzero=1)


def _attributes(seed: int) -> dict[str, Any]:
    return {"domain": RUNTIME_DOMAIN, "seed": seed, "positive": 0}


def _buckets(pieces: Iterable[Mapping[Any, int]], unknown: int, *, is_text: bool) -> tuple[np.ndarray, ...]:
    """The hashes in order, their rows, and the place at which each bucket starts."""
    session, key_parts, row_parts = _hasher(is_text=is_text), [], []
    for piece in pieces:
        if kept := {key: row for key, row in piece.items() if row != unknown}:
            high, low = session.run(None, {"keys": np.array(list(kept), object if is_text else np.float32)})
            key_parts.append(high.astype(np.int64) << 32 | low.view(np.uint32))
            row_parts.append(np.fromiter(kept.values(), np.int32, len(kept)))
    keys, rows = np.concatenate(key_parts), np.concatenate(row_parts)
    del key_parts, row_parts
    order = keys.argsort(kind="stable")
    keys, rows = keys[order], rows[order]
    del order
    is_first = np.append(True, keys[1:] != keys[:-1])  # words such as NULL are in every piece
    keys, rows = keys[is_first], rows[is_first]
    count = len(keys) // _KEYS_IN_A_BUCKET + 1
    sizes = np.bincount(((keys >> 32) + (1 << 31)) * count >> 32, minlength=count)
    return keys, rows, (sizes.cumsum() - sizes).astype(np.int32)


def _hasher(*, is_text: bool) -> Any:
    onnx = import_extra("onnx", "onnx")
    helper, kinds = onnx.helper, onnx.TensorProto
    nodes = [helper.make_node("MurmurHash3", ["keys"], [f"hash {seed}"], **_attributes(seed)) for seed in _SEEDS]
    keys = helper.make_tensor_value_info("keys", kinds.STRING if is_text else kinds.FLOAT, [None])
    hashes = [helper.make_tensor_value_info(node.output[0], kinds.INT32, [None]) for node in nodes]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
    model = helper.make_model(helper.make_graph(nodes, "hash", [keys], hashes), opset_imports=opsets, ir_version=8)
    return open_session(model.SerializeToString())
