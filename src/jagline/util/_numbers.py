"""Numbers that may stay on the device. Reading one back makes the host wait for all the work that it has queued."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Number = float | Tensor  # a tensor here is a scalar, of the dtype `number_type`


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host only queues this device's work. Under Triton's interpreter, the CPU stands in for a GPU."""
    return device.type != "cpu" or os.environ.get("TRITON_INTERPRET") == "1"


def has_graphs(device: torch.device) -> bool:
    """Whether torch's module for the device has CUDA's streams, events and graphs. The tests' stand-in has them too."""
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "CUDAGraph")


def number_type(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def as_number(tensor: Tensor) -> Number:
    """A one-element tensor as a float if reading it is free, and otherwise as a scalar on its device."""
    if is_asynchronous(tensor.device):
        return tensor.detach().to(number_type(tensor.device)).view(())
    return tensor.item()


def read_numbers(numbers: Sequence[Number]) -> list[float]:
    """The numbers as floats, waiting for the device once for all of them."""
    tensors = [number for number in numbers if isinstance(number, Tensor)]
    values = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(values) if isinstance(number, Tensor) else number for number in numbers]


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host values as a tensor on the device. They go through pinned memory, or the copy would wait."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def add_rows(total: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """`index_add_`, but in a fixed order when scoring on a GPU, so that the same rows always get the same scores."""
    if total.is_cuda and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return total.index_put_((index,), values, accumulate=True)
    return total.index_add_(0, index, values)
