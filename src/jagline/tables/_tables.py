"""`Tables`: a model's embedding tables during `fit`, each with the kernels that suit it."""

import os
import shutil
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim

from jagline.cluster._group import Group
from jagline.tables._cpu import KERNEL_TYPES, CpuKernels
from jagline.tables._embedding import USED_DIRECTLY, Embedding, split_tables
from jagline.tables._local import LocalTable, TorchKernels
from jagline.tables._protocols import Decay, RowGradient, RowKernels, Table, row_rule_for
from jagline.tables._sharded import WEIGHT, Rounds, ServingGroup, ShardedTable, TableShard
from jagline.util._errors import JaglineError
from jagline.util._numbers import Number, is_asynchronous
from jagline.util._optimizers import owner_of


def has_triton(device: torch.device) -> bool:
    on_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) and _can_compile_c()
    return (on_gpu or device.type == "cpu") and find_spec("triton") is not None


def _can_compile_c() -> bool:
    """Whether Triton can build its launchers, with a C compiler and Python's headers, which slim containers lack."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()


def device_kernels(device: torch.device) -> TorchKernels:
    """Triton's kernels where Triton can run, and otherwise their equivalents in plain torch operations."""
    if not has_triton(device):
        return TorchKernels(device)
    from jagline.tables._triton import TritonKernels

    return TritonKernels(device)


class Tables:
    """The tables that `fit` manages: split ones, trained `Embedding`s, and torch's own with `sparse=True`.

    Every process of a job makes one, servers too, and all of them number the tables alike.
    """

    def __init__(
        self, model: nn.Module, optimizer: Any, everyone: Group, servers: int, *, exact: bool, frozen_too: bool = False
    ) -> None:
        """`frozen_too` includes frozen tables, for a job whose hooks may unfreeze them. Scoring has no optimiser."""
        self._optimizer, self._everyone, self._exact = optimizer, everyone, exact
        self._rounds = Rounds(everyone, servers)
        self._kernels: dict[Any, RowKernels] = {}  # one of each kind, which the tables share
        self._modules: list[Embedding] = []
        self.sharded: list[ShardedTable] = []
        self.names: list[str] = []
        by_weight: dict[int, Table] = {}
        found = list(_table_modules(model, frozen_too=frozen_too))
        decays = {id(weight): decay for name, module, weight in found if (decay := _decay_of(name, module)) is not None}
        for name, module, weight in found:
            if id(weight) not in by_weight:
                by_weight[id(weight)] = self._make(module, weight, decays.get(id(weight)))
                self.names.append(name)
            if isinstance(module, Embedding):
                module._attach(by_weight[id(weight)])
                self._modules.append(module)
        self.all = list(by_weight.values())

    def close(self) -> None:
        for module in self._modules:
            module._attach(None)

    def reattach(self) -> None:
        """Attach the tables again after `requires_grad` has changed."""
        for module in self._modules:
            module._attach(module._table)

    def group_for(self, workers: Group) -> Group:
        """The group for the workers' collectives. With split tables it serves rows while waiting, to avoid deadlock."""
        return ServingGroup(workers, self._rounds) if self.sharded else workers

    def serve_until_finished(self) -> None:
        """Serve rows until every worker has finished. A server does only this, and a worker ends with it."""
        if self.sharded:
            self._rounds.serve_until_finished()

    def take_gradients(self, slice_number: int) -> dict[int, RowGradient]:
        """The row gradient of each table that the slice's backward pass reached, by the table's number."""
        taken = ((number, table.take_gradient(slice_number)) for number, table in enumerate(self.all))
        gradients = {number: gradient for number, gradient in taken if gradient is not None}
        self._forget_ids()
        return gradients

    def set_gradients(self, slices: list[dict[int, RowGradient]], scale: Number) -> list[int]:
        """Sum the slices' results of `take_gradients`. Returns the numbers of the tables that they reached."""
        reached = sorted({number for gradients in slices for number in gradients})
        for number in reached:
            self.all[number].set_gradient([gradients[number] for gradients in slices if number in gradients], scale)
        self._forget_ids()
        return reached

    def discard_gradients(self) -> None:
        for table in self.all:
            table.discard_gradient()
        self._forget_ids()

    def check_ids(self) -> None:
        for kernels in self._kernels.values():
            kernels.check_ids()

    def sharded_with(self, weight: Tensor) -> ShardedTable | None:
        return next((table for table in self.sharded if table.weight is weight), None)

    def start_rows(self, places: Mapping[int, tuple[Path, str]]) -> None:
        """Have the owners load their rows from the (file, key) under each weight's `id`, or else initialise them."""
        for table in self.sharded:
            table.load(WEIGHT, *places.get(id(table.weight), (None, "")))

    def stream(self, tensor: Tensor) -> Iterator[Tensor] | None:
        """If `tensor` is a split table's weight or a placeholder of its state: its rows, a piece at a time."""
        for table in self.sharded:
            for name, held in ({WEIGHT: table.weight} | self._optimizer.state.get(table.weight, {})).items():
                if held is tensor and name != "step":
                    return table.stream(name)
        return None

    def _make(self, module: nn.Module, weight: Tensor, decay: Decay | None) -> Table:
        device, kernels = self._everyone.device, self._kernels_for(weight)
        if not (isinstance(module, Embedding) and module.split):
            # On a GPU the exact norm would cost a wait, and the plain one is the same on any number of workers.
            return LocalTable(weight, kernels, decay, exact_norm=self._exact and not is_asynchronous(device))
        if self._optimizer is not None:
            self._optimizer.state.pop(weight, None)
        if self._everyone.rank in (owners := self._rounds.owner_ranks):
            rows = range(owners.index(self._everyone.rank), len(weight), len(owners))
            self._rounds.shards.append(TableShard(module, decay, rows, kernels, device, self._exact))
        self.sharded.append(ShardedTable(weight, len(self.sharded), self._rounds, kernels, device))
        return self.sharded[-1]

    def _kernels_for(self, weight: Tensor) -> RowKernels:
        device, kind = self._everyone.device, weight.dtype if weight.is_contiguous() else None
        if not is_asynchronous(device) and kind in KERNEL_TYPES:
            return self._kernels.setdefault(CpuKernels, CpuKernels())
        make = device_kernels if kind == torch.float32 else TorchKernels
        if make not in self._kernels:
            self._kernels[make] = make(device)
        return self._kernels[make]

    def _forget_ids(self) -> None:
        for kernels in self._kernels.values():
            kernels.forget_ids()


def _table_modules(model: nn.Module, *, frozen_too: bool) -> Iterator[tuple[str, nn.Module, Tensor]]:
    for name, module in model.named_modules():
        ours = isinstance(module, Embedding)
        if ours or (isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse):
            weight = module._parameters.get("weight")  # a parametrised weight is not one, and trains as a dense one
            is_hooked = weight is not None and (weight._backward_hooks or weight._post_accumulate_grad_hooks)
            if is_hooked and not (ours and (module.split or _decay_of(name, module) is not None)):
                continue  # the hook needs the gradient of the whole weight
            if weight is not None and (frozen_too or weight.requires_grad or (ours and module.split)):
                yield name, module, weight


def _decay_of(name: str, module: Any) -> Decay | None:
    if isinstance(module, Embedding) and module._whole_decay:
        return module._whole_decay
    decay = module.row_decay if isinstance(module, Embedding) else None
    if decay is not None and decay.shape != module.weight.shape[:1]:
        raise JaglineError(
            f"{name}.row_decay needs one number for each of {len(module.weight)} rows, not {tuple(decay.shape)}"
        )
    return decay


def check_split_tables(model: nn.Module, optimizer: optim.Optimizer, servers: int) -> None:
    tables = split_tables(model)
    if servers and not tables:
        raise JaglineError(
            "servers hold split tables, and the model has none; build them with jl.Embedding(split=True)"
        )
    groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    for name, table in tables.items():
        group = groups.get(id(table.weight))
        if not isinstance(model.get_submodule(name.rpartition(".")[0]), Embedding):
            raise JaglineError(f"{name}: {USED_DIRECTLY}")
        if table.weight._version:
            raise JaglineError(
                f"{name} was changed in place, but a split table's rows are made by their owners; use std="
            )
        if table.weight.dtype not in KERNEL_TYPES:
            raise JaglineError(f"{name} is {table.weight.dtype}, and a split table must be float32 or float64")
        if group is not None and table.weight.requires_grad and row_rule_for(optimizer, group) is None:
            raise JaglineError(
                f"{type(owner_of(optimizer, group)).__name__} with these settings cannot update the split table "
                f"{name}; use Adam, AdamW or Adamax, or SGD or Adagrad without momentum or weight decay"
            )
