"""Saving and loading a model's state as safetensors, with frozen weights written only once in a run."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn, optim

from jagline.cluster._group import flatten, unflatten
from jagline.runs._folder import has_frozen_file
from jagline.runs._layout import (
    FROZEN,
    FROZEN_CHECKSUM,
    PLAIN_VERSION,
    VERSION,
    checked_frozen_file,
    metadata_of,
    reading_weights,
)
from jagline.tables._embedding import local_tensors, split_tables
from jagline.tables._tables import Tables
from jagline.util._errors import JaglineError
from jagline.util._files import checksum, explaining_os_errors, replacing
from jagline.util._optimizers import parameters_of
from jagline.util._safetensors import TensorFile, TensorStream, tensor_checksum, write_tensors

CONSTANT = ".constant-"  # begins the names of the frozen file's tensors that are not weights
FROZEN_NAMES = "jagline.frozen_names"  # in an optimiser file's metadata: its tensors' names in the frozen file
_TREES = "jagline.extra_state"  # in a file's metadata: the entries of `state_dict` that are not tensors


def saved_name(name: str) -> str:
    """A name of `state_dict`, without the wrapper that `torch.compile(module)` puts around a module."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def model_state(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict`, not detached, under the names that files use."""
    return {saved_name(name): value for name, value in model.state_dict(keep_vars=True).items()}


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """`model_state` without the entries that are not tensors, which come from `get_extra_state`."""
    return {name: value for name, value in model_state(model).items() if isinstance(value, Tensor)}


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def shape_differs(name: str, saved: Any, wanted: Any) -> bool:
    """Whether two tensors' shapes differ. Extra state is exempt, since it may grow during training."""
    are_tensors = isinstance(saved, Tensor) and isinstance(wanted, Tensor)
    return are_tensors and not is_extra_state(name) and saved.shape != wanted.shape


def check_savable(model: nn.Module) -> None:
    """Raise before training if the model's state could not be saved, or would be lost on a resume."""
    for name, tensor in as_file(model_state(model)).tensors.items():
        if tensor.layout != torch.strided:
            raise JaglineError(
                f"the model's state {name!r} could not be saved, since it is not a dense tensor; register a "
                "constant such as a sparse matrix with persistent=False"
            )
    for kind in {type(module) for module in model.modules()}:
        if kind.get_extra_state is not nn.Module.get_extra_state and kind.set_extra_state is nn.Module.set_extra_state:
            raise JaglineError(f"{kind.__name__} has get_extra_state, so it needs set_extra_state too")


def as_file(state: Mapping[str, Any]) -> TensorFile:
    """A state as a file. A non-tensor entry becomes JSON in the metadata, with its tensors named NAME/0, NAME/1, ..."""
    tensors, trees = {name: value for name, value in state.items() if isinstance(value, Tensor)}, {}
    for name in (name for name in state if not isinstance(state[name], Tensor)):
        inside: list[Tensor] = []
        try:
            form = flatten(state[name], inside)
        except (JaglineError, TypeError) as error:  # torch raises the latter for an array of objects or of text
            raise JaglineError(f"the model's state {name!r} could not be saved: {error}") from None
        tensors |= {f"{name}/{number}": tensor for number, tensor in enumerate(inside)}
        trees[name] = {"form": form, "on_device": [not tensor.is_cpu for tensor in inside]}
    return TensorFile(tensors, {_TREES: json.dumps(trees, separators=(",", ":"))} if trees else {})


def tensor_places(path: Path) -> dict[str, tuple[Path, str]]:
    """For each tensor of a saved model or optimiser, its file and its key there: `path`, or else the frozen file."""
    places = {}
    if frozen := checked_frozen_file(path):
        named = metadata_of(path).get(FROZEN_NAMES)
        keys = json.loads(named) if named else {key: key for key in _keys(frozen) if not key.startswith(CONSTANT)}
        places = {name: (frozen, key) for name, key in keys.items()}
    return places | {saved_name(key): (path, key) for key in _keys(path)}


def _keys(path: Path) -> list[str]:
    with reading_weights(path), safe_open(path, "pt") as file:
        return file.keys()


def load_tensors(path: Path) -> dict[str, Tensor]:
    """A saved file's tensors, with those in its frozen file. They are memory-mapped, and not yet read."""
    places = tensor_places(path)
    with reading_weights(path), ExitStack() as opened:
        files = {file: opened.enter_context(safe_open(file, "pt")) for file in {file for file, _ in places.values()}}
        return {name: files[file].get_tensor(key) for name, (file, key) in places.items()}


def load_state(path: Path, device: torch.device | str = "cpu") -> dict[str, Any]:
    """Load a saved `model_state`. Extra state's tensors are copied, onto `device` if they were saved from a GPU."""
    state: dict[str, Any] = load_tensors(path)
    state |= {name: tensor.clone() for name, tensor in state.items() if is_extra_state(name)}
    for name, tree in json.loads(metadata_of(path).get(_TREES, "{}")).items():
        devices = [device if on_device else "cpu" for on_device in tree["on_device"]]
        inside = [state.pop(f"{name}/{number}").to(each, copy=True) for number, each in enumerate(devices)]
        state[name] = unflatten(tree["form"], inside)
    return state


def write_whole(path: Path, source: Path) -> str:
    """Write the model in `source` together with its frozen weights, and return the checksum."""
    metadata = {key: value for key, value in metadata_of(source).items() if key != FROZEN_CHECKSUM}
    return write_tensors(path, load_tensors(source), lambda tensor: None, metadata)


def load_weights(model: nn.Module, path: Path, *, partly: bool = False, split_too: bool = False) -> list[str]:
    """Copy a file's weights into the model. With `partly` it may lack some, whose names are returned.

    Split tables are left to their owners unless `split_too`. The file is mapped, so their rows are not even read.
    """
    device = next((tensor.device for tensor in local_tensors(model)), "cpu")
    saved = load_state(path, device)
    for name, buffer in model.named_buffers():  # an observer for quantisation takes its size from the first batch
        if buffer.numel() <= 1 and isinstance(found := saved.get(saved_name(name)), Tensor) and found.numel() > 1:
            buffer.resize_(found.shape)
    wanted = model_state(model)
    faults = [
        f"{name} is {tuple(saved[name].shape)} there and {tuple(tensor.shape)} here"
        for name, tensor in wanted.items()
        if shape_differs(name, saved.get(name), tensor)
    ]
    missing = [name for name in wanted if name not in saved]
    if not partly or len(missing) == len(wanted):
        faults += [f"{name} is missing there" for name in missing]
        faults += [f"{name} is missing here" for name in saved if name not in wanted]
    if faults:
        raise JaglineError(f"the weights in {path} do not fit the model: {'; '.join(faults[:8])}")
    names = model.state_dict().keys() - (set() if split_too else split_tables(model).keys())
    with torch.no_grad():
        model.load_state_dict(
            {name: saved[saved_name(name)] for name in names if saved_name(name) in saved}, strict=False
        )
    return missing


def map_split_tables(model: nn.Module, path: Path) -> None:
    """Make split tables whole ones whose rows stay in the file. The system caches those that it has room for."""
    if tables := split_tables(model):
        saved = load_tensors(path)
        for name, table in tables.items():
            if table.split:  # unless it shares its weight with an earlier one
                torch.utils.swap_tensors(table.weight, nn.Parameter(saved[saved_name(name)].to(table.weight.dtype)))


def start_split_tables(model: nn.Module, tables: Tables, path: Path | None) -> None:
    """Have the owners of split tables read their rows from a weights file, or initialise those that it lacks."""
    places = tensor_places(path) if path is not None and tables.sharded else {}
    named = {saved_name(name): table.weight for name, table in split_tables(model).items()}
    tables.start_rows({id(weight): places[name] for name, weight in named.items() if name in places})


# --- Frozen weights are written once in a run. Later files hold only the tensors that differ from that file's.
#
# `requires_grad` only chooses what goes into the frozen file. A frozen weight can still change, as a teacher does
# that follows a moving average, so every save compares each tensor's content.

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
    """A run's file of frozen weights. It says which tensors a save must still write: without the file, all of them."""

    def __init__(self, run: Path, stream: TensorStream) -> None:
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
        """The part of a `model_state` that differs from the frozen file."""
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
        """The optimiser's tensors that the frozen file lacks. They are matched by content, as a hook may copy them."""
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
