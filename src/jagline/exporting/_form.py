"""A model's ONNX inputs and outputs, and running it with onnxruntime. Importing this needs no torch.

ONNX has no ragged tensors, so a recipe's lists are padded.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import jagline as jl
from jagline.util._errors import JaglineError, import_extra
from jagline.util._machine import usable_cores

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Port:
    """An input or output. In `shape`, a name is a free axis, of any size from 1."""

    name: str
    type: str  # as numpy names it, such as "float32", "int64" or "bool"
    shape: tuple[int | str, ...]
    meaning: str
    padding: str | None = None


class OnnxForm:
    """A recipe's model on plain tensors. `restore(graph(feed(batch)))` must equal what the model gives for `batch`.

    It is made from the recipe's task. Write `feed`, `graph`, `restore` and `sample`, and set the attributes.

    Attributes:
        files: The run's files and folders that its scorer reads, besides the weights. Absent ones are passed over.
        history_files: More of these, which tell what single users did. Only `--with-histories` exports them.
        preprocessing: JSON values that say how raw rows become the inputs.
        postprocessing: JSON values that say how the outputs become predictions.
        batch_size: Rows in a batch when the export is scored, if padding makes the task's own number too large.
        batch_entries: The same for a batch's entries, counted with their padding.
    """

    LOWEST = -1e30
    """What hides padding from a maximum or a softmax. Unlike minus infinity, it leaves no NaN in an empty row."""
    HASHES = (
        "All numbers are uint64, and wrap around. G is 0x9E3779B97F4A7C15.",
        "mix(x) is SplitMix64: x += G; x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9; "
        "x = (x ^ x >> 27) * 0x94D049BB133111EB; return x ^ x >> 31.",
        "hash_integer(n, seed) is mix(mix(n) ^ seed).",
        "hash_text(text, seed), on UTF-8: h = mix(seed) + G * the number of bytes. For each whole group of 8 bytes, "
        "h = mix(h ^ the group, little-endian). Return mix(h ^ the 0 to 7 bytes that are left, big-endian).",
    )
    """For `preprocessing`: the hashes of `jagline.formats`, in words."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    files: Sequence[str] = ()
    history_files: Sequence[str] = ()
    preprocessing: Mapping[str, Any]
    postprocessing: Mapping[str, Any]
    batch_size: int | None = None
    batch_entries: int | None = None
    _extra_outputs: Sequence[Port] = ()  # which `graph` gives after the others, and which are fetched only on request

    def feed(self, batch: dict[str, Any]) -> Mapping[str, Any]:
        """The inputs by name, as arrays or tensors, from a batch as the model takes it."""
        raise NotImplementedError

    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """The outputs in order. This is traced, so it must not branch on a size or a value."""
        raise NotImplementedError

    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> Any:
        """Turn the graph's outputs back into what the torch model returns for `batch`."""
        raise NotImplementedError

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        """A made-up batch with a row for each of `lengths`, some of which are 0. The first is the longest."""
        raise NotImplementedError

    def _raw(self, graph: Any) -> dict[str, str]:
        """For `--raw`: add the preprocessing to a `RawGraph`, and return the name of its value for each input."""
        raise JaglineError("this recipe's preprocessing cannot be put into ONNX; leave out --raw")

    def _raw_sample(self, rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
        """For `--raw`: cells of each raw column, spelt as in the training files, on which the export is checked."""
        raise NotImplementedError

    @cached_property
    def _ranking(self) -> OnnxForm | None:
        """The form of a second graph, for `Model.rank`, if the model saves work on a context that its rows share."""
        return None

    def _is_worth_ranking(self) -> bool:
        """Whether an export should have that second graph, which doubles the time that exporting takes."""
        return True

    def vectors(self, model: Any) -> Iterable[Any]:
        """For `--vectors`: batches for `jagline.formats.write_table`, with each `id` and its `vector`."""
        raise JaglineError("this recipe has no table of ids; leave out --vectors")

    @staticmethod
    def padded(rows: Any, fill: float = 0) -> np.ndarray:
        """For `feed`: anything with `values` and `lengths`, such as a `Ragged`, padded to at least one entry."""
        values, lengths = np.asarray(rows.values), np.asarray(rows.lengths)
        if len(lengths) == 1 and len(values):  # a single request needs no padding
            return values[None]
        real = np.arange(lengths.max(initial=1)) < lengths[:, None]
        padded = np.full(real.shape + values.shape[1:], fill, values.dtype)
        padded[real] = values
        return padded

    @staticmethod
    def ragged(padded: Tensor, mask: Tensor) -> jl.Ragged:
        """For `graph`: the entries of [rows, length, ...] where `mask` is true, so that it can call the model."""
        import torch

        places = mask.flatten().nonzero()[:, 0]
        torch._check(places.shape[0] >= 2)  # as the tracer assumes of every free size; ONNX keeps no such assertion
        return jl.Ragged.from_lengths(padded.flatten(0, 1).index_select(0, places), mask.sum(1))

    @staticmethod
    def _lstm(module: nn.LSTM, inputs: Tensor, lengths: Tensor) -> Tensor:
        """For `graph`: [rows, length, width] through an LSTM that stops at each row's length.

        It writes ONNX's own operator, since torch cannot export packed sequences.
        """
        import torch

        directions = ["", "_reverse"] if module.bidirectional else [""]
        states, width = inputs.transpose(0, 1), module.hidden_size

        def stacked(name: str) -> Tensor:
            """torch's gates are in the order input, forget, cell, output; ONNX's are input, output, forget, cell."""
            gates = [getattr(module, name + direction).chunk(4) for direction in directions]
            return torch.stack([torch.cat([i, o, f, c]) for i, f, c, o in gates])

        for layer in range(module.num_layers):
            biases = torch.cat([stacked(f"bias_ih_l{layer}"), stacked(f"bias_hh_l{layer}")], dim=1)
            states = torch.onnx.ops.symbolic(
                "LSTM",
                (states, stacked(f"weight_ih_l{layer}"), stacked(f"weight_hh_l{layer}"), biases, lengths.int()),
                {"hidden_size": width, "direction": "bidirectional" if module.bidirectional else "forward"},
                dtype=states.dtype,
                shape=(states.shape[0], len(directions), states.shape[1], width),
            )
            states = states.transpose(1, 2).flatten(2)
        return states.transpose(0, 1)


class OnnxModel:
    """An ONNX file in the place of the torch model that it was made from."""

    def __init__(self, path: Path, form: OnnxForm) -> None:
        self._path, self.form, self._session = path, form, open_session(path)
        self._names = [port.name for port in form.outputs]

    def on_arrays(self, batch: dict[str, Any]) -> Any:
        """The model's outputs as numpy arrays, for a form that needs no torch."""
        return self.form.restore(self._run(batch), batch)

    def on_tensors(self, batch: dict[str, Any]) -> Any:
        """The model's outputs, as the torch model gives them."""
        import torch

        return self.form.restore({name: torch.from_numpy(array) for name, array in self._run(batch).items()}, batch)

    @property
    def has_extra_outputs(self) -> bool:
        return len(self._session.get_outputs()) > len(self._names)

    def extra_outputs(self, batch: dict[str, Any]) -> list[np.ndarray]:
        return self._session.run([port.name for port in self.form._extra_outputs], feed_for(self.form, batch))

    def as_module(self) -> nn.Module:
        from torch import nn

        module = nn.Module()
        module.forward = self.on_tensors
        return module.eval()

    def _run(self, batch: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, self._session.run(self._names, feed_for(self.form, batch)), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxModel, (self._path, self.form)  # a worker opens its own session


def feed_for(form: OnnxForm, batch: dict[str, Any]) -> dict[str, np.ndarray]:
    """The batch as onnxruntime takes it."""
    inputs = form.feed(batch)
    return {port.name: np.asarray(np.asarray(inputs[port.name]), port.type, order="C") for port in form.inputs}


def onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read at the import
    return import_extra("onnxruntime", "onnx")


def open_session(path: Path | bytes) -> Any:
    runtime = onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = _threads()
    options.log_severity_level = 4  # its errors arrive as exceptions too
    try:
        return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise JaglineError(f"onnxruntime cannot load {path!s}: {error}; copy or export it again") from error


def _threads() -> int:
    """The number of threads that torch uses, or would use if it were imported."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return int(named) if (named := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() else usable_cores()
