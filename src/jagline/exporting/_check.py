"""An ONNX file against the torch model, on made-up batches of other sizes than the traced one."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jagline.exporting._form import OnnxForm
from jagline.exporting._runtime import OnnxModule, feed_for
from jagline.loading._batches import map_tensors
from jagline.util._errors import JaglineError

TOLERANCE = 1e-4
_USUAL_SIZE = 10  # float32 rounds larger outputs more coarsely, so the tolerance grows with them
_LENGTHS = ([1], [0], [3, 0], [33, 1, 0, 12, 7, 0, 2])


def check(form: OnnxForm, model: nn.Module, path: Path) -> dict[str, Any]:
    """The largest difference, and the sizes of the free axes that were tried. Too large a one is an error."""
    exported, rng = OnnxModule(path, form), np.random.default_rng(1)
    largest, tried = 0.0, []
    for lengths in _LENGTHS:
        batch = form.sample(rng, np.array(lengths))
        sizes = _free_sizes(form, batch)
        with torch.no_grad():
            wanted = _numbers(model(batch))
        if not wanted.isfinite().all():
            raise JaglineError("the model's outputs are not finite, so it is not exported; try another --checkpoint")
        try:
            found = _numbers(exported(batch))
        except Exception as error:  # onnxruntime's errors share no other base
            raise _failed(f"fails ({error})", sizes) from error
        if found.shape != wanted.shape:
            raise _failed(f"gives {len(found)} numbers where PyTorch gives {len(wanted)}", sizes)
        difference, size = (float(np.abs(x.numpy()).max(initial=0)) for x in (found - wanted, wanted))
        if not difference <= tolerance_for(size):
            raise _failed(f"differs from PyTorch by {difference:.2g}", sizes)
        largest = max(largest, difference)
        if sizes not in tried:
            tried.append(sizes)
    return {"largest_difference": largest, "sizes": tried}


def tolerance_for(largest_output: float) -> float:
    return TOLERANCE * max(1, largest_output / _USUAL_SIZE)


def _free_sizes(form: OnnxForm, batch: dict[str, Any]) -> dict[str, int]:
    feed = feed_for(form, batch)
    axes = (pair for port in form.inputs for pair in zip(port.shape, feed[port.name].shape, strict=True))
    return {name: size for name, size in axes if isinstance(name, str)}


def _numbers(output: Any) -> Tensor:
    tensors: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            tensors.append(tensor.flatten())
        return tensor

    map_tensors(output, keep)
    return torch.cat(tensors)


def _failed(problem: str, sizes: dict[str, int]) -> JaglineError:
    where = ", ".join(f"{name} {size}" for name, size in sizes.items())
    return JaglineError(f"the ONNX model {problem} at {where}, so nothing was written. jl.load still scores the run")
