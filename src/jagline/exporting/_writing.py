"""A model's `OnnxForm` to an ONNX file, by torch's exporter."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jagline.exporting._folder import OPSET
from jagline.exporting._form import OnnxForm, Port
from jagline.exporting._runtime import feed_for
from jagline.exporting._session import onnxruntime
from jagline.exporting._symbols import symbolic_sizes
from jagline.util._errors import JaglineError, import_extra

TRACED_LENGTHS = (6, 2, 4)  # tracing would fix an axis of size 0 or 1
LARGEST_IN_ONE_FILE = 1 << 30  # bytes of weights; a protobuf file ends at 2 GiB

_NOISY_LOGGERS = ("torch", "torch.onnx", "torch.export", "onnxscript", "onnx_ir", "transformers")


def require_onnx() -> None:
    onnxruntime()
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx")


def write_onnx(form: OnnxForm, model: nn.Module, path: Path) -> None:
    """Large weights go to a second file, whose name ends in `.data`."""
    feed = feed_for(form, form.sample(np.random.default_rng(0), np.array(TRACED_LENGTHS)))
    free = [
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(port.shape) if isinstance(size, str)}
        for port in form.inputs
    ]
    inputs = {name: torch.from_numpy(array) for name, array in feed.items()}
    try:
        program = convert(_Graph(form, model).eval(), inputs, free, [port.name for port in form.outputs])
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise JaglineError(f"torch cannot export this model to ONNX: {reason}. jl.load still scores the run") from error
    save(program, [*form.inputs, *form.outputs], path)


def convert(graph: nn.Module, inputs: dict[str, Tensor], free: list[dict[int, Any]], outputs: list[str]) -> Any:
    """torch's ONNX program for a module that takes the inputs as one list. `free` has each input's free axes."""
    from jagline.exporting._operators import translations  # which needs the onnx extra

    # With gradients on, torch's transformer layers avoid a fused kernel that ONNX lacks.
    with _silenced(), torch.enable_grad():
        return torch.onnx.export(
            graph,
            (list(inputs.values()),),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(free,),
            opset_version=OPSET,
            verbose=False,
            custom_translation_table=translations(),
        )


def save(program: Any, ports: list[Port], path: Path) -> None:
    """Name the free axes as the ports do, and drop the stack traces, which hold this machine's paths."""
    graph, shape = program.model.graph, import_extra("onnxscript", "onnx").ir.Shape
    for value, port in zip([*graph.inputs, *graph.outputs], ports, strict=True):
        value.shape = shape(port.shape)
    graph.metadata_props.clear()
    taken = {port.name for port in ports}
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:  # the tracer names a result after its operator, and a column may have that name
            if value.name in taken and not value.is_graph_output():
                value.name += ".computed"
    size = sum(value.const_value.nbytes for value in graph.initializers.values())
    program.save(path, external_data=size > LARGEST_IN_ONE_FILE)


class _Graph(nn.Module):
    def __init__(self, form: OnnxForm, model: nn.Module) -> None:
        super().__init__()
        self.form, self.model = form, model

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        with symbolic_sizes():
            return self.form.graph(self.model, {port.name: x for port, x in zip(self.form.inputs, inputs, strict=True)})


@contextmanager
def _silenced() -> Iterator[None]:
    """The exporter's notices are about its own insides, and a failure prints the whole graph."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _NOISY_LOGGERS)}
    try:
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
