"""Exporting a user's own model: run it at several sizes, trace it, and check the file against those runs."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jagline.exporting._folder import MODEL, WEIGHTS, staged_export
from jagline.exporting._writing import TRACED_LENGTHS, save
from jagline.exporting.own_model._check import Case, check
from jagline.exporting.own_model._ports import drop_unused_columns, only_measured, ports_of
from jagline.exporting.own_model._resizing import Axis, free_axes, other_rows, row_count, with_rows
from jagline.exporting.own_model._tracing import trace
from jagline.exporting.own_model._trees import Leaf, columns_of, is_numeric, leaves_of, with_tensors
from jagline.tables._embedding import split_tables
from jagline.training._losses import Forward
from jagline.util._errors import JaglineError
from jagline.util._messages import say


def export_model(model: nn.Module, folder: Path, example: Any, forward: Forward | None) -> None:
    if forward is None and isinstance(example, (tuple, list)) and len(example) in (1, 2):
        example = example[0]
    with staged_export(folder) as (staging, description):
        description.update(write_model(model, staging, example, forward))


def write_model(model: nn.Module, folder: Path, example: Any, forward: Forward | None = None) -> dict[str, Any]:
    """Write and check the ONNX file, and return its part of the export's description."""
    example = with_tensors(example, {name: x.tensor.detach().cpu() for name, x in leaves_of(example, "input").items()})
    _refuse_unsuitable(model, example)
    with _evaluating_on_cpu(model) as model:
        return _Exporter(model, forward or (lambda model, batch: model(batch)), example).write(folder)


class _Exporter:
    def __init__(self, model: nn.Module, forward: Forward, example: Any) -> None:
        self._model, self._forward = model, forward
        self._outputs = _outputs_of(self._call(example))
        self._cases = [Case(example, [leaf.tensor.numpy().copy() for leaf in self._outputs])]
        self._traced = self._batch_to_trace(example)
        refused = dict.fromkeys(what for what, batch in other_rows(example) if not self._add_case(batch))
        if refused:
            say(f"warning: the model itself fails in PyTorch, so its export is not checked, with {'; '.join(refused)}")
        self._free = {axis for group in free_axes(self._traced, self._add_case) for axis in group}

    def write(self, folder: Path) -> dict[str, Any]:
        """Write and check the model, and return its part of the description."""
        try:
            return self._write(folder, self._free)
        except JaglineError as error:
            if not self._free:
                raise
            with suppress(JaglineError):  # torch may take ids and a mask of unlike lengths, where ONNX does not
                return self._write(folder, self._free, tied=True)
            description = self._write(folder, ())
            say(f"warning: only rows and entries are free in this export. With its other axes free, {error}")
            return description

    def _write(self, folder: Path, free: Collection[Axis], *, tied: bool = False) -> dict[str, Any]:
        (folder / WEIGHTS).unlink(missing_ok=True)
        leaves = leaves_of(self._traced, "input")
        names = [f"output_{leaf.name}" if leaf.name in leaves else leaf.name for leaf in self._outputs]
        program = trace(self._model, self._forward, self._traced, free, names)
        if isinstance(self._traced, Mapping) and (measured := only_measured(program.model.graph, leaves)):
            with suppress(Exception):  # the model may really need them
                fewer = {name: column for name, column in self._traced.items() if name not in measured}
                if len(leaves_of(self._call(fewer), "output")) == len(names):
                    program = trace(self._model, self._forward, fewer, free, names)
        drop_unused_columns(program.model.graph, leaves)
        inputs, outputs = ports_of(program.model.graph, leaves, self._outputs, row_count(self._traced), tied=tied)
        save(program, [*inputs, *outputs], folder / MODEL)
        checked = check(folder / MODEL, inputs, outputs, self._cases)
        if len(checked["sizes"]) < 2:
            raise JaglineError("the model fails in PyTorch at every size but the example's, so its sizes are not free")
        return {"inputs": list(map(asdict, inputs)), "outputs": list(map(asdict, outputs)), "check": checked}

    def _batch_to_trace(self, example: Any) -> Any:
        """A small one if the model takes it, in which no count of rows or entries is below 2."""
        rows = len(TRACED_LENGTHS)
        for batch in (with_rows(example, rows), with_rows(example, rows, TRACED_LENGTHS)):
            ragged = (leaf.tensor for leaf in leaves_of(batch, "input").values() if leaf.depth)
            if all(len(tensor) >= 2 for tensor in ragged) and self._add_case(batch):
                return batch
        return example

    def _add_case(self, batch: Any) -> bool:
        """Whether torch takes the batch. A model may rightly refuse a made-up one, such as a row that is too long."""
        with suppress(Exception):
            leaves = leaves_of(self._call(batch), "output").values()
            self._cases.append(Case(batch, [leaf.tensor.numpy(force=True).copy() for leaf in leaves]))
            return True
        return False

    def _call(self, batch: Any) -> Any:
        """On a copy, which the model may change."""
        tensors = {name: leaf.tensor.clone() for name, leaf in leaves_of(batch, "input").items()}
        with torch.no_grad():
            return self._forward(self._model, with_tensors(batch, tensors))


def _outputs_of(output: Any) -> list[Leaf]:
    leaves = [leaf._replace(tensor=leaf.tensor.detach()) for leaf in leaves_of(output, "output").values()]
    if not leaves:
        raise JaglineError(
            f"the model gives {type(output).__name__}, and an export needs a tensor, a Ragged, or a tuple or mapping "
            "of these; pick them out with forward="
        )
    for leaf in leaves:
        if leaf.tensor.isnan().any():
            raise JaglineError(f"the model's {leaf.name} is NaN for the example, so an export cannot be checked")
    if left := [name for name, value in columns_of(output, "output") if value is not None and not is_numeric(value)]:
        say(f"outputs that are not tensors are left out of the export: {', '.join(left)}")
    return leaves


def _refuse_unsuitable(model: nn.Module, example: Any) -> None:
    for name in split_tables(model):
        raise JaglineError(
            f"{name} is a split table, whose rows are not in the model; make it whole with run.load_weights(model), "
            "and then export it"
        )
    if not row_count(example):
        raise JaglineError(
            "example must be a batch of one row or more: a tensor, a Ragged, or a dict or tuple with some of these, "
            f"and this {type(example).__name__} has no such rows"
        )
    inputs = {name: leaf.tensor for name, leaf in leaves_of(example, "input").items()}
    for name, tensor in (*model.named_parameters(), *inputs.items()):
        if tensor.dtype == torch.bfloat16:
            raise JaglineError(f"{name} is bfloat16, which onnxruntime lacks on the CPU; convert it with .float()")


@contextmanager
def _evaluating_on_cpu(model: nn.Module) -> Iterator[nn.Module]:
    """The model, or a copy on the CPU if it is elsewhere. Afterwards each of its parts has the mode that it had."""
    moved = {id(tensor): _on_cpu(tensor) for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_cpu}
    if moved:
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
