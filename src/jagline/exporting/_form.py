"""What a model must say of itself to be exported. ONNX has no ragged tensors, so its lists are padded."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jagline.loading._ragged import Ragged
from jagline.util._errors import JaglineError


@dataclass(frozen=True)
class Port:
    """An input or output. In `shape`, a name is a free axis, of any size from 1."""

    name: str
    type: str  # as numpy names it, such as "float32", "int64" or "bool"
    shape: tuple[int | str, ...]
    meaning: str
    padding: str | None = None


class OnnxForm(ABC):
    """A recipe's model on plain tensors. `restore(graph(feed(batch)))` must equal what the model gives for `batch`.

    Attributes:
        files: The run's files and folders that its scorer reads, besides the weights. Absent ones are passed over.
        history_files: More of these, which tell what single users did. Only `--with-histories` exports them.
        preprocessing: JSON values that say how raw rows become the inputs.
        postprocessing: JSON values that say how the outputs become predictions.
        batch_size: Rows in a batch when the export is scored, if padding makes the scorer's own number too large.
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

    @abstractmethod
    def feed(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """The inputs by name, from a batch as the model takes it."""

    @abstractmethod
    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """The outputs in order. This is traced, so it must not branch on a size or a value."""

    @abstractmethod
    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> Any:
        """Turn the graph's outputs back into what the torch model returns for `batch`."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        """A made-up batch with a row for each of `lengths`, some of which are 0. The first is the longest."""

    def raw(self, graph: Any) -> dict[str, str]:
        """For `--raw`: add the preprocessing to the ONNX graph, and return the name of the value for each of `inputs`.

        `graph` is opaque: hand it to `FeaturePreprocessor.raw_inputs().inputs`. Its own methods may change.
        """
        raise JaglineError("this recipe's preprocessing cannot be put into ONNX; leave out --raw")

    def raw_sample(self, rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
        """For `--raw`: made-up values for each raw column, on which the export is checked."""
        raise NotImplementedError

    def vectors(self, model: Any) -> Iterable[Any]:
        """For `--vectors`: batches for `jagline.formats.write_table`, with each `id` and its `vector`."""
        raise JaglineError("this recipe has no table of ids; leave out --vectors")

    @staticmethod
    def padded(rows: Ragged, fill: float = 0) -> Tensor:
        """As `Ragged.padded`, but at least one entry wide."""
        return rows.padded(fill, width=max(1, int(rows.lengths.max()) if len(rows) else 0))

    @staticmethod
    def ragged(padded: Tensor, mask: Tensor) -> Ragged:
        """For `graph`: the entries of [rows, length, ...] where `mask` is true, so that it can call the model."""
        places = mask.flatten().nonzero()[:, 0]
        torch._check(places.shape[0] >= 2)  # as the tracer assumes of every free size; ONNX keeps no such assertion
        return Ragged.from_lengths(padded.flatten(0, 1).index_select(0, places), mask.sum(1))

    @staticmethod
    def lstm(module: nn.LSTM, inputs: Tensor, lengths: Tensor) -> Tensor:
        """For `graph`: [rows, length, width] through an LSTM that stops at each row's length.

        It writes ONNX's own operator, since torch cannot export packed sequences.
        """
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
