"""Where a CPU table and its optimiser state lie in memory."""

import torch
from torch import Tensor

from jagline.util._memory import ask_for_huge_pages


def for_random_access(tensor: Tensor, *, filled: bool = True) -> Tensor:
    if tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous():
        ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes, filled=filled)
    return tensor
