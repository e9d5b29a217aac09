"""Tensors to and from safetensors files."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from jagline._errors import JaglineError
from jagline._files import sync
from jagline._safetensors import save_streaming

Stream = Callable[[Tensor], Iterable[Tensor]]


def save_tensors(tensors: Mapping[str, Tensor], path: Path, stream: Stream) -> None:
    """Tied tensors are written under each of their names, so that `load_state_dict` takes the file as it is.

    `stream` gives the rows that a meta tensor stands for.
    """
    separate, streams, storages = {}, {}, set()
    for name, tensor in tensors.items():
        if tensor.is_meta:
            streams[name] = tensor, stream(tensor)
            continue
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        shared = storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes
        separate[name] = tensor.clone() if shared else tensor
        storages.add(storage.data_ptr())
    try:
        if streams:
            save_streaming(path, separate, streams)
        else:
            save_file(separate, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes the file private
    sync(path)


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise JaglineError(f"cannot read the weights in {path}: {error}") from error


def load_weights(model: nn.Module, path: Path, *, partly: bool = False, split_too: bool = False) -> list[str]:
    """Copy a file's weights into the model. With `partly` it may lack some, whose names are returned.

    Split tables are left to their owners unless `split_too`. The file is mapped, so their rows are not even read.
    """
    saved, wanted = load_tensors(path), model.state_dict()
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
    with torch.no_grad():
        loaded = {name for name, tensor in wanted.items() if split_too or not tensor.is_meta}
        model.load_state_dict({name: saved[name] for name in saved.keys() & loaded}, strict=False)
    return missing
