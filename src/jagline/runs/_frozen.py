"""Frozen weights are written once in a run. Later files hold only the tensors that differ from that file's.

`requires_grad` only chooses what goes into the frozen file. A frozen weight can still change, as a teacher does that
follows a moving average, so every save compares each tensor's content.
"""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn, optim

from jagline.runs._folder import has_frozen_file
from jagline.runs._frozen_file import FROZEN_CHECKSUM
from jagline.runs._layout import FROZEN, PLAIN_VERSION, VERSION
from jagline.runs._weights import CONSTANT, FROZEN_NAMES, as_file, load_tensors, model_tensors
from jagline.util._files import checksum, explaining_os_errors, replacing
from jagline.util._optimizers import parameters_of
from jagline.util._safetensors import Stream, TensorFile, tensor_checksum, write_tensors

_LEAST_SHARE = 0.1  # of the model's bytes; a smaller saving is not worth files that cannot be read alone


def format_version(model: nn.Module, optimizer: optim.Optimizer) -> int:
    """The version of a new run, which decides whether it has a frozen file."""
    tensors = model_tensors(model)
    frozen = [tensors[name] for name in frozen_names(model, optimizer) if isinstance(tensors[name], nn.Parameter)]
    frozen_bytes, all_bytes = (sum(tensor.nbytes for tensor in some) for some in (frozen, tensors.values()))
    return VERSION if frozen_bytes >= _LEAST_SHARE * all_bytes > 0 else PLAIN_VERSION


def frozen_names(model: nn.Module, optimizer: optim.Optimizer | None = None) -> list[str]:
    """The names of the buffers, and of the parameters that are frozen or that `optimizer` does not have."""
    held = model.parameters() if optimizer is None else parameters_of(optimizer)
    trained = {id(parameter) for parameter in held if parameter.requires_grad}
    untrained = {id(tensor) for tensor in (*model.parameters(), *model.buffers())} - trained
    return [name for name, tensor in model_tensors(model).items() if id(tensor) in untrained]


class FrozenFile:
    """Says what is left to write of a model or an optimiser. In a run without a frozen file, that is everything."""

    def __init__(self, run: Path, stream: Stream) -> None:
        self._path, self._stream = run / FROZEN, stream
        self.is_used = has_frozen_file(run)

    def write_once(self, weights: Mapping[str, Any], names: list[str], state: Callable[[], dict[str, Tensor]]) -> None:
        """Write the named weights, unless the run has its frozen file. `state()` gives the optimiser's tensors.

        Adagrad makes state for frozen weights too, and never changes it. So constants of their shapes are included.
        """
        if not self.is_used or self._path.exists():
            return
        tensors = {name: weights[name] for name in names}
        shapes = {tensor.shape for tensor in tensors.values()}
        alike = (tensor for tensor in state().values() if tensor.ndim and tensor.shape in shapes)
        constants = {tensor_checksum(each, self._stream): each for each in alike if self._is_constant(each)}
        tensors |= {f"{CONSTANT}{number}": tensor for number, tensor in enumerate(constants.values())}
        with replacing(self._path) as draft:
            write_tensors(draft, tensors, self._stream)

    def rest_of_weights(self, weights: Mapping[str, Any]) -> TensorFile:
        """`weights` is a `model_state`."""
        tensors, metadata = whole = as_file(weights)
        if not self.is_used:
            return whole
        frozen = {name: digest for name, digest in self._digests.items() if not name.startswith(CONSTANT)}
        if not frozen.keys() <= tensors.keys():  # the model has lost a weight, which a reader would add again
            return whole
        same = {name for name, digest in frozen.items() if tensor_checksum(tensors[name], self._stream) == digest}
        rest = {name: tensor for name, tensor in tensors.items() if name not in same}
        return TensorFile(rest, metadata | {FROZEN_CHECKSUM: self._checksum})

    def rest_of_state(self, state: dict[str, Tensor]) -> TensorFile:
        """An optimiser's tensors are matched by content alone. A hook's average of a frozen weight is that weight."""
        if not self.is_used:
            return TensorFile(state, {})
        names = {digest: name for name, digest in self._digests.items()}
        shapes = {tensor.shape for tensor in load_tensors(self._path).values() if tensor.ndim}
        digests = {key: tensor_checksum(each, self._stream) for key, each in state.items() if each.shape in shapes}
        same = {key: names[digest] for key, digest in digests.items() if digest in names}
        rest = {key: tensor for key, tensor in state.items() if key not in same}
        return TensorFile(rest, {FROZEN_CHECKSUM: self._checksum, FROZEN_NAMES: json.dumps(same)} if same else {})

    @cached_property
    def _digests(self) -> dict[str, str]:
        return {name: tensor_checksum(tensor, self._stream) for name, tensor in load_tensors(self._path).items()}

    @cached_property
    def _checksum(self) -> str:
        with explaining_os_errors(f"read {self._path}"):
            return checksum(self._path)

    def _is_constant(self, tensor: Tensor) -> bool:
        if not (tensor.is_floating_point() and tensor.numel()):
            return False
        return all(piece.min() == piece.max() for piece in self._stream(tensor) or [tensor])
