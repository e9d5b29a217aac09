"""A model's tensors, by the names that they have in safetensors files."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from jagline._errors import JaglineError
from jagline.tables._embedding import split_tables
from jagline.tables._tables import Tables


def saved_name(name: str) -> str:
    """A name of `state_dict`, without the wrapper that `torch.compile(module)` puts around a module."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of `state_dict` themselves, under the names that they are saved by."""
    return {saved_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            return {saved_name(name): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise JaglineError(f"cannot read the weights in {path}: {error}") from error


def load_weights(model: nn.Module, path: Path, *, partly: bool = False, split_too: bool = False) -> list[str]:
    """Copy a file's weights into the model. With `partly` it may lack some, whose names are returned.

    Split tables are left to their owners unless `split_too`. The file is mapped, so their rows are not even read.
    """
    saved, wanted = load_tensors(path), model_tensors(model)
    faults = [
        f"{name} is {tuple(saved[name].shape)} there and {tuple(tensor.shape)} here"
        for name, tensor in wanted.items()
        if name in saved and saved[name].shape != tensor.shape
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


def start_split_tables(model: nn.Module, tables: Tables, path: Path | None) -> None:
    """Have the owners read their rows from a file of weights, or make those that it lacks."""
    keys = {}
    if path is not None and tables.sharded:
        with safe_open(path, "pt") as file:
            keys = {saved_name(key): key for key in file.keys()}  # noqa: SIM118
    named = {saved_name(name): table.weight for name, table in split_tables(model).items()}
    tables.start_rows(path, {id(weight): keys[name] for name, weight in named.items() if name in keys})
