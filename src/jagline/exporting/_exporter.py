"""The exporter: trace a model with torch, save it as ONNX, and check the file with onnxruntime.

`write_form` takes these steps for a recipe's `OnnxForm`, and `_own_model.write_model` for a model as it is.
"""

import builtins
import copy
import io
import logging
import mmap
import re
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import jagline
from jagline.exporting._examples import leaves_of
from jagline.exporting._folder import OPSET
from jagline.exporting._form import OnnxForm, Port, feed_for, onnxruntime, open_session
from jagline.exporting._int8 import store_rounded
from jagline.exporting._one_file import needs_second_file
from jagline.loading import _progress
from jagline.loading._ragged import Ragged, exporting_longest
from jagline.training._predict import position_of
from jagline.util._errors import JaglineError, import_extra

TRACED_LENGTHS = (6, 2, 4)  # tracing would fix an axis of size 0 or 1

_CHECKED_LENGTHS = ([1], [0], [3, 0], [33, 1, 0, 12, 7, 0, 2])
_SMALLEST_TABLE = 1024  # bytes
_TOLERANCE = 1e-4
_USUAL_SIZE = 10  # float32 rounds larger outputs more coarsely, so the tolerance grows with them
_NOISY_LOGGERS = ("torch", "torch.onnx", "torch.export", "onnxscript", "onnx_ir", "transformers")
_LIBRARIES = tuple(f"{Path(module.__path__[0])}/" for module in (torch, jagline))
# Tracing changes settings of the whole process, `len` among them. Two threads would restore each other's changes.
_ONE_EXPORT_AT_A_TIME = threading.RLock()


class Case(NamedTuple):
    """Inputs, and the outputs that are right for them. `restore` turns the file's outputs into that same form."""

    feed: Mapping[str, np.ndarray]
    wanted: Mapping[str, np.ndarray]
    restore: Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]] = dict


def require_onnx() -> None:
    onnxruntime()
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx")


def write_form(form: OnnxForm, model: nn.Module, path: Path, tables_in: Path | None = None) -> dict[str, Any]:
    """Write and check the ONNX file, and return its part of the export's description.

    `tables_in` is a file beside it that already holds the model's tables, which are then not written again.
    """
    feed = feed_for(form, form.sample(np.random.default_rng(0), np.array(TRACED_LENGTHS)))
    inputs = {name: torch.from_numpy(array) for name, array in feed.items()}
    free = [
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(port.shape) if isinstance(size, str)}
        for port in form.inputs
    ]
    with exporting(model) as model:
        outputs = [*form.outputs, *form._extra_outputs]
        program = trace(model, form.graph, inputs, free, [port.name for port in outputs])
        if tables_in is not None:
            _refer_to_tables(program.model.graph, tables_in)
        save(program, [*form.inputs, *outputs], path)
        checked = check(path, form.inputs, _cases_of(form, model), "jl.load still scores the run")
    words = {"preprocessing": form.preprocessing, "postprocessing": form.postprocessing}
    return described(form.inputs, form.outputs) | words | {"check": checked}


def described(inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, Any]:
    return {"inputs": list(map(asdict, inputs)), "outputs": list(map(asdict, outputs))}


def _cases_of(form: OnnxForm, model: nn.Module) -> Iterator[Case]:
    """Made-up batches of other sizes than the traced one. Whole numbers are left out, since ties may reorder them."""

    def floats(output: Any) -> dict[str, np.ndarray]:
        leaves = leaves_of(output, "output").items()
        return {name: leaf.tensor.numpy(force=True) for name, leaf in leaves if leaf.tensor.is_floating_point()}

    def restore(batch: dict[str, Any], outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return floats(form.restore({name: torch.from_numpy(array) for name, array in outputs.items()}, batch))

    rng = np.random.default_rng(1)
    for lengths in _CHECKED_LENGTHS:
        batch = form.sample(rng, np.array(lengths))
        with torch.no_grad():
            wanted = floats(model(batch))
        if not all(np.isfinite(array).all() for array in wanted.values()):
            raise JaglineError("the model's outputs are not finite, so it is not exported; try another --checkpoint")
        yield Case(feed_for(form, batch), wanted, partial(restore, batch))


@contextmanager
def exporting(model: nn.Module) -> Iterator[nn.Module]:
    """The model in evaluation mode, or a copy on the CPU if it is elsewhere. Afterwards its parts have their modes.

    In the block, `jl.progress()` gives the step of the model's weights.
    """
    with _ONE_EXPORT_AT_A_TIME, _progress.at(*position_of(model)):
        tensors = (*model.parameters(), *model.buffers())
        if moved := {id(tensor): _on_cpu(tensor) for tensor in tensors if not tensor.is_cpu}:
            model = copy.deepcopy(model, moved)
        modes = {module: module.training for module in model.modules()}
        fused = torch.backends.mha.get_fastpath_enabled()
        try:
            # The fused transformer layers, which cannot be traced, give other numbers at padding than training saw.
            torch.backends.mha.set_fastpath_enabled(False)
            with torch.compiler.set_stance("force_eager"):  # or a compiled model would compile again for each size
                yield model.eval()
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)
            model.train(modes[model])
            for module, training in modes.items():
                module.training = training


def _on_cpu(tensor: Tensor) -> Tensor:
    values = tensor.detach().cpu()
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def trace(
    model: nn.Module,
    call: Callable[[Any, dict[str, Tensor]], tuple[Tensor, ...]],
    inputs: dict[str, Tensor],
    free: list[dict[int, Any]],
    outputs: list[str],
) -> Any:
    """torch's ONNX program for `call(model, inputs)`. `free` has each input's free axes."""
    from jagline.exporting._operators import speed_up_prelu, translations  # which needs the onnx extra

    traced = _Traced(model, call, list(inputs)).eval()
    try:
        # With gradients on, torch's transformer layers avoid a fused kernel that ONNX lacks.
        with _silenced(), _recurrence_at_any_length(), torch.enable_grad():
            program: Any = torch.onnx.export(
                traced,
                (list(inputs.values()),),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(free,),
                opset_version=OPSET,
                verbose=False,
                custom_translation_table=translations(),
            )
    except torch.onnx.OnnxExporterError as error:
        raise JaglineError(f"this model cannot be exported to ONNX: {_reason(error)}") from error
    speed_up_prelu(program.model)
    store_rounded(program.model.graph, traced)
    return program


class _Traced(nn.Module):
    """Keeps the numbers of rows and entries, and the longest row's length, as symbols while the model is traced."""

    def __init__(self, model: nn.Module, call: Callable[..., tuple[Tensor, ...]], names: list[str]) -> None:
        super().__init__()
        self.model, self._call, self._names = model, call, names

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        with _symbolic_len(), exporting_longest(_SymbolicLongest()):
            return self._call(self.model, dict(zip(self._names, inputs, strict=True)))


class _SymbolicLongest:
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


@contextmanager
def _recurrence_at_any_length() -> Iterator[None]:
    """torch's exporter keeps an LSTM's or GRU's length free as it traces, but not in its later passes."""
    with ExitStack() as stack:
        with suppress(ImportError, AttributeError):  # private; without it, such a model gets an error
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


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


def _reason(error: BaseException) -> str:
    """The first cause under the exporter's advice for its own developers, and the line of the model that it is in."""
    while error.__cause__ is not None and not isinstance(error, JaglineError):
        error = error.__cause__
    text = str(error).strip()
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*_LIBRARIES, "<"))]
    is_traced = any(frame.filename == __file__ for frame in frames)
    where = f" (at {own[-1].filename}, line {own[-1].lineno})" if own and is_traced else ""
    if isinstance(error, JaglineError):
        return text + where
    if "data-dependent" in text or "specialized integer" in text:
        return f"its Python code depends on a tensor's values{where}; use torch.where or a mask in place of an `if`"
    if "static shape" in text or "specialized" in text:
        return (
            "it fixes the number of rows or entries at the example's, as a Python loop over them, int() of a size "
            "or a constant in a reshape does; work on whole tensors, and take sizes from their shapes"
        )
    if missing := re.search(r"No ONNX function found for <\w+\(op='([^']+)'", text):
        return f"torch has no ONNX form of the operator {missing[1]}; write that part with other operations"
    return text.partition("\n")[0] + where


def save(program: Any, ports: list[Port], path: Path) -> None:
    """Name the free axes as the ports do, and drop the stack traces, which hold this machine's paths.

    Large weights go to a second file, whose name ends in `.data`, where `join_weights` finds them.
    """
    graph, ir = program.model.graph, import_extra("onnxscript", "onnx").ir
    for value, port in zip([*graph.inputs, *graph.outputs], ports, strict=True):
        value.shape = ir.Shape(port.shape)
    graph.metadata_props.clear()
    taken = {port.name for port in ports}
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:  # the tracer names a result after its operator, and a column may have that name
            if value.name in taken and not value.is_graph_output():
                value.name += ".computed"
    tensors = (value.const_value for value in graph.initializers.values())
    size = sum(tensor.nbytes for tensor in tensors if not isinstance(tensor, ir.ExternalTensor))
    program.save(path, external_data=needs_second_file(path, size))


def _refer_to_tables(graph: Any, file: Path) -> None:
    """Make the graph's tables external data, at their places in `file`.

    Those places are not aligned, so this is only for weights whose rows are copied out, and not computed on.
    """
    ir = import_extra("onnxscript", "onnx").ir
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for value in graph.initializers.values():
            table, is_looked_up = value.const_value, all(use.node.op_type == "Gather" for use in value.uses())
            is_table = is_looked_up and table.nbytes >= _SMALLEST_TABLE
            if is_table and (start := content.find(np.ascontiguousarray(table.numpy()).data)) >= 0:
                how = {"shape": table.shape, "name": value.name, "base_dir": file.parent}
                value.const_value = ir.ExternalTensor(file.name, start, table.nbytes, table.dtype, **how)


def check(path: Path, inputs: Sequence[Port], cases: Iterable[Case], advice: str, peer: str = "PyTorch") -> Any:
    """The file's largest difference from `peer`, and the sizes of the free axes that were tried.

    Too large a difference is an error, which ends with `advice`.
    """
    try:
        session = open_session(path)
    except JaglineError as error:
        raise JaglineError(f"onnxruntime cannot run this model, so nothing was written: {error.__cause__}") from error
    names, largest, tried = [output.name for output in session.get_outputs()], 0.0, []
    for case in cases:
        feed = {port.name: case.feed[port.name] for port in inputs}
        axes = [pair for port in inputs for pair in zip(port.shape, feed[port.name].shape, strict=True)]
        sizes = {name: size for name, size in axes if isinstance(name, str)}
        if any((sizes[name] if isinstance(name, str) else name) != size for name, size in axes):
            continue  # torch takes these sizes, as by broadcasting, but the description rules them out
        if "rows + 1" in sizes:
            sizes = {"rows": sizes.pop("rows + 1") - 1} | sizes
        try:
            found = case.restore(dict(zip(names, session.run(None, feed), strict=True)))
            if found.keys() != case.wanted.keys():
                raise _Mismatch(f"has the outputs {', '.join(found)} where {peer} has {', '.join(case.wanted)}")
            largest = max([largest, *(_difference(name, found[name], case.wanted[name], peer) for name in found)])
        except Exception as error:  # onnxruntime's errors share no other base
            problem = error if isinstance(error, _Mismatch) else f"fails ({str(error).strip()})"
            where = ", ".join(f"{name} {size}" for name, size in sizes.items())
            raise JaglineError(f"the ONNX model {problem} at {where}, so nothing was written. {advice}") from error
        if sizes not in tried:
            tried.append(sizes)
    return {"largest_difference": largest, "sizes": tried}


class _Mismatch(Exception):
    pass


def _difference(name: str, found: np.ndarray, wanted: np.ndarray, peer: str) -> float:
    if found.squeeze().shape != wanted.squeeze().shape:  # a bare squeeze() in torch also drops a single row's axis
        raise _Mismatch(f"gives {name} the shape {found.shape} where {peer} gives {wanted.shape}")
    found, wanted = found.ravel(), wanted.ravel()
    # Where torch gives NaN, as for the mean of an empty row, there is no answer to agree with.
    unequal = (found != wanted) & ~np.isnan(wanted)
    difference = float(np.abs(found[unequal].astype(float) - wanted[unequal]).max(initial=0))
    # Equal outputs, such as masked scores of -1e9, do not widen the tolerance for the others.
    size = float(np.abs(wanted[unequal & np.isfinite(wanted)]).max(initial=0))
    if unequal.any() and not (wanted.dtype.kind == "f" and difference <= _TOLERANCE * max(1, size / _USUAL_SIZE)):
        raise _Mismatch(f"differs from {peer} by {difference:.2g} in {name}")
    return difference
