"""`export --raw`: ONNX nodes from raw columns to a model's inputs, put in front of that model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from jagline.exporting._exporter import Case, check, described
from jagline.exporting._folder import ENCODED_MODEL, MODEL, RAW_VERSION, WEIGHTS
from jagline.exporting._form import OnnxForm, Port, open_session
from jagline.exporting._one_file import add_weights
from jagline.util._errors import JaglineError, import_extra
from jagline.util._machine import return_free_memory

_OPSET = 20  # the first with StringSplit
_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 2
_INNER = "model/"
_UNKNOWN = "unknown"  # the last output, so that the others keep their places
_LARGEST_FILE = 2**31 - 1  # protobuf's limit
_ROOM_FOR_NAMES = 1 << 24  # of the nodes and their values
_LARGE_CONSTANT = 1 << 12  # bytes
_BYTES_PER_KEY = 12  # besides its text: two tags, the text's length and a row
_MOST_PLAIN_KEYS = 10_000  # of a column, in the standard operator that any runtime has
_CHECKED_ROWS = (1, 40)
_SPELLING = (
    "Spell each id as training did: without white space at its ends, in Unicode NFC, with spaces for no-break spaces, "
    "and with 7 for 7.0. Any other spelling is an unknown id."
)


class RawGraph:
    """Builds the nodes. A value is known by its name; an array or a number in its place becomes a constant.

    Attributes:
        ports: The raw inputs.
    """

    def __init__(self) -> None:
        self._onnx = import_extra("onnx", "onnx")
        self.ports: list[Port] = []
        self._nodes: list[tuple[str, list[str], list[str], dict[str, Any]]] = []
        self._bytes = 0  # counted here, since protobuf cannot even measure a message above its limit
        self._constants: dict[str, np.ndarray] = {}
        self.id_columns: dict[str, tuple[str, int]] = {}  # a [rows, 1] value, and what it equals at an unknown id

    def input(self, name: str, type: str, shape: tuple[int | str, ...], meaning: str) -> str:
        """A raw input, described as a `Port` is. One that is asked for twice is made once."""
        port = Port(name, type, shape, meaning)
        if port.name not in (each.name for each in self.ports):
            self.ports.append(port)
        return port.name

    def op(self, kind: str, *inputs: Any, outputs: int = 1, result: int = 0, **attributes: Any) -> str:
        """Any ONNX operator. Of its `outputs`, the one numbered `result` is returned."""
        names = [f"raw/{len(self._nodes)}_{kind}_{number}" for number in range(outputs)]
        self._nodes.append((kind, list(map(self._named, inputs)), names, attributes))
        return names[result]

    def cast(self, value: str, dtype: Any) -> str:
        """To a numpy type."""
        return self.op("Cast", value, to=self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def lookup(self, value: str, pieces: Iterable[Mapping[Any, int]], unknown: int) -> str:
        """int64, for strings or float32 numbers of any shape. Each key's row comes in pieces, not all of them empty."""
        rows, pieces = dict[Any, int](), iter(pieces)
        while len(rows) <= _MOST_PLAIN_KEYS and (piece := next(pieces, None)) is not None:
            rows |= {key: row for key, row in piece.items() if row != unknown or key not in rows}
        is_text = isinstance(next(iter(rows)), str)
        if len(rows) > _MOST_PLAIN_KEYS:
            return hashed_lookup(self, value, chain([rows], pieces), unknown, is_text=is_text)
        self._grow(_BYTES_PER_KEY * len(rows) + (sum(len(key.encode()) for key in rows) if is_text else 0))
        keys = {"keys_strings" if is_text else "keys_floats": list(rows)}
        table: dict[str, Any] = keys | {"values_int64s": list(rows.values()), "default_int64": unknown}
        return self.op("LabelEncoder", value, domain=_ML_DOMAIN, **table)

    def note_ids(self, column: str, rows: str, unknown: int, *, is_list: bool) -> None:
        """For the output `unknown`: a column's table rows, as [rows, values], and the row of an unknown id."""
        if is_list:
            rows, unknown = self.op("ReduceMax", self.cast(self.op("Equal", rows, unknown), np.int64), [1]), 1
        self.id_columns[column] = rows, unknown

    def output_name(self, name: str) -> str:
        return self.output_name(f"output_{name}") if name in (port.name for port in self.ports) else name

    def write(self, feeds: dict[str, str], model: Path, path: Path) -> dict[str, str]:
        """Save these nodes, then the ONNX file `model`, whose inputs are `feeds`. Returns its outputs' new names.

        Weights that `model` keeps in a second file stay there.
        """
        onnx, helper = self._onnx, self._onnx.helper
        self._grow(model.stat().st_size)
        inner = onnx.version_converter.convert_version(onnx.load(model, load_external_data=False), _OPSET)
        outputs = {each.name: self.output_name(each.name) for each in inner.graph.output}
        if self.id_columns:
            rows, unknown = zip(*self.id_columns.values(), strict=True)
            inputs = [self.op("Concat", *rows, axis=1), self._named(unknown)]
            self._nodes.append(("Equal", inputs, [self.output_name(_UNKNOWN)], {}))
        whole = onnx.compose.add_prefix(inner, _INNER, inplace=True)
        graph = whole.graph
        before = [
            *(helper.make_node(*node[:3], **node[3]) for node in self._nodes),
            *(helper.make_node("Identity", [value], [_INNER + name]) for name, value in feeds.items()),
        ]
        after = [helper.make_node("Identity", [_INNER + name], [new]) for name, new in outputs.items()]
        nodes = [*before, *graph.node, *after]
        for each, name in zip(graph.output, outputs.values(), strict=True):
            each.name = name
        del graph.node[:], graph.input[:]
        graph.node.extend(nodes)
        for name, array in self._constants.items():
            if array.nbytes > _LARGE_CONSTANT and array.dtype != object and (weights := path.parent / WEIGHTS).exists():
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                add_weights(graph.initializer.add(name=name, dims=array.shape, data_type=kind), array, weights)
            else:
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        for port in self.ports:
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(object if port.type == "string" else port.type))
            graph.input.append(helper.make_tensor_value_info(port.name, kind, port.shape))
        if self.id_columns:
            shape = ("rows", len(self.id_columns))
            graph.output.append(helper.make_tensor_value_info(self.output_name(_UNKNOWN), onnx.TensorProto.BOOL, shape))
        whole.opset_import.append(helper.make_opsetid(_ML_DOMAIN, _ML_OPSET))
        if any(node.domain == RUNTIME_DOMAIN for node in before):
            whole.opset_import.append(helper.make_opsetid(RUNTIME_DOMAIN, 1))
        path.write_bytes(whole.SerializeToString())
        self._constants.clear()
        return outputs

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        self._grow((array := np.asarray(value)).nbytes)
        self._constants[name := f"raw/constant_{len(self._constants)}"] = array
        return name

    def _grow(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _LARGEST_FILE - _ROOM_FOR_NAMES:
            raise JaglineError("the ids would make the ONNX file larger than its limit of 2 GiB; leave out --raw")


def make_raw(
    form: OnnxForm,
    graph: RawGraph,
    feeds: dict[str, str],
    folder: Path,
    description: dict[str, Any],
    inputs_for: Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]],
) -> None:
    """Put the graph in front of the model in `folder`, which stays beside the new one for `jl.load`.

    Args:
        feeds: The graph's value for each of the model's inputs.
        inputs_for: The model's inputs for raw columns, as jagline reads them. The graph is checked against this.
    """
    (folder / MODEL).rename(folder / ENCODED_MODEL)
    names = graph.write(feeds, folder / ENCODED_MODEL, folder / MODEL)
    return_free_memory()  # before the check builds its own index of the ids

    def cases() -> Iterator[Case]:
        encoded = open_session(folder / ENCODED_MODEL)
        for count in _CHECKED_ROWS:
            columns = form._raw_sample(np.random.default_rng(count), count)
            wanted = dict(zip(names.values(), encoded.run(list(names), inputs_for(columns)), strict=True))
            yield Case(columns, wanted, lambda outputs: {name: outputs[name] for name in names.values()})

    checked = check(folder / MODEL, graph.ports, list(cases()), "Leave out --raw", peer="jagline's own reading")
    outputs = [replace(port, name=names[port.name]) for port in form.outputs]
    if graph.id_columns:
        meaning = "For each of id_columns, whether the row has an id there that the model does not know."
        outputs.append(Port(graph.output_name(_UNKNOWN), "bool", ("rows", len(graph.id_columns)), meaning))
    description |= described(graph.ports, outputs) | {
        "id_columns": list(graph.id_columns),
        "version": RAW_VERSION,
        "opset": _OPSET,
        "raw": True,
        "preprocessing": {
            "steps": [_SPELLING, "Each input's meaning says how its lists and missing values are given."]
        },
    }
    description["check"]["largest_difference"] += checked["largest_difference"]


# --- A look-up of many keys in 14 bytes a key, where ONNX's own table takes hundreds.
#
# Keys are hashed to 64 bits, and sorted into buckets by their hash. A look-up compares the few hashes from the start of
# its bucket on. ONNX has no hash of text, so this takes onnxruntime's own operator, which also hashes the stored keys.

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
