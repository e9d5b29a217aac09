"""`export --raw`: ONNX nodes from raw columns to a model's inputs, put in front of that model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from jagline.exporting._form import Port
from jagline.util._errors import JaglineError, import_extra

OPSET = 20  # the first with StringSplit
_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 2
_INNER = "model/"
_LARGEST_FILE = 2**31 - 1
SPELLING = (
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
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def input(self, port: Port) -> str:
        """A raw input. One that is asked for twice is made once."""
        if port.name not in (each.name for each in self.ports):
            self.ports.append(port)
        return port.name

    def op(self, kind: str, *inputs: Any, outputs: int = 1, result: int = 0, **attributes: Any) -> str:
        """Any ONNX operator. Of its `outputs`, the one numbered `result` is returned."""
        names = [f"raw/{len(self._nodes)}_{kind}_{number}" for number in range(outputs)]
        self._nodes.append(self._onnx.helper.make_node(kind, list(map(self._named, inputs)), names, **attributes))
        return names[result]

    def cast(self, value: str, dtype: Any) -> str:
        """To a numpy type."""
        return self.op("Cast", value, to=self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def lookup(self, value: str, rows: dict[Any, int], unknown: int) -> str:
        """int64, for strings or float32 numbers of any shape. `rows` must not be empty."""
        keys = {"keys_strings" if isinstance(next(iter(rows)), str) else "keys_floats": list(rows)}
        table: dict[str, Any] = keys | {"values_int64s": list(rows.values()), "default_int64": unknown}
        return self.op("LabelEncoder", value, domain=_ML_DOMAIN, **table)

    def lists(self, value: str, separator: str, rows: dict[str, int], unknown: int) -> str:
        """[rows] strings as [rows, items] table rows, with -1 for an empty item. The last column is all -1."""
        items = self.op("StringSplit", value, outputs=2, delimiter="" if separator == " " else separator)
        return self.op("Pad", self.lookup(items, rows | {"": -1}, unknown), [0, 0, 0, 1], -1)

    def write(self, feeds: dict[str, str], model: Path, path: Path) -> dict[str, str]:
        """Save these nodes, then the ONNX file `model`, whose inputs are `feeds`. Returns its outputs' new names.

        Weights that `model` keeps in a second file stay there.
        """
        onnx, helper = self._onnx, self._onnx.helper
        inner = onnx.version_converter.convert_version(onnx.load(model, load_external_data=False), OPSET)
        taken = {port.name for port in self.ports}
        outputs = {each.name: f"output_{each.name}" if each.name in taken else each.name for each in inner.graph.output}
        whole = onnx.compose.add_prefix(inner, _INNER, inplace=True)
        graph = whole.graph
        before = [
            *self._nodes,
            *(helper.make_node("Identity", [value], [_INNER + name]) for name, value in feeds.items()),
        ]
        after = [helper.make_node("Identity", [_INNER + name], [new]) for name, new in outputs.items()]
        nodes = [*before, *graph.node, *after]
        for each, name in zip(graph.output, outputs.values(), strict=True):
            each.name = name
        del graph.node[:], graph.input[:]
        graph.node.extend(nodes)
        graph.initializer.extend(self._constants)
        for port in self.ports:
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(object if port.type == "string" else port.type))
            graph.input.append(helper.make_tensor_value_info(port.name, kind, port.shape))
        whole.opset_import.append(helper.make_opsetid(_ML_DOMAIN, _ML_OPSET))
        if whole.ByteSize() > _LARGEST_FILE:
            raise JaglineError("the ids' text would make the ONNX file larger than its limit of 2 GiB; leave out --raw")
        path.write_bytes(whole.SerializeToString())
        return outputs

    def described(self) -> list[dict[str, Any]]:
        """The inputs, for `export.json`."""
        return list(map(asdict, self.ports))

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        self._constants.append(
            self._onnx.numpy_helper.from_array(np.asarray(value), f"raw/constant_{len(self._constants)}")
        )
        return self._constants[-1].name
