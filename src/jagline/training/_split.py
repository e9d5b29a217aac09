"""A worker's side of split tables: lookups, gradients, updates and saving, as requests to the owners."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim

from jagline._errors import JaglineError
from jagline._safetensors import pieces
from jagline.cluster._group import Group
from jagline.nn._embedding import Embedding
from jagline.nn._kernels import KERNEL_TYPES
from jagline.nn._owners import WEIGHT, Owners
from jagline.nn._row_gradients import RowGradient
from jagline.nn._row_updates import advance, rule_for


def split_tables(model: nn.Module) -> dict[str, Embedding]:
    """By the name of their weight. Modules that share a weight are one table."""
    modules = {
        id(module.weight): module for module in model.modules() if isinstance(module, Embedding) and module.split
    }
    return {name: modules[id(weight)] for name, weight in model.named_parameters() if id(weight) in modules}


def check_split_tables(model: nn.Module, optimizer: optim.Optimizer, servers: int) -> None:
    tables = split_tables(model)
    if servers and not tables:
        raise JaglineError(
            "servers hold split tables, and the model has none; build them with jl.Embedding(split=True)"
        )
    for name, table in tables.items():
        group = _group_of(optimizer, table.weight)
        if table.weight._version:
            raise JaglineError(
                f"{name} was changed in place, but a split table's rows are made by their owners; use std="
            )
        if table.weight.dtype not in KERNEL_TYPES:
            raise JaglineError(f"{name} is {table.weight.dtype}, and a split table must be float32 or float64")
        if group is not None and table.weight.requires_grad and rule_for(optimizer, group) is None:
            raise JaglineError(
                f"{type(optimizer).__name__} with these settings cannot update the split table {name}; use Adam, AdamW "
                "or Adamax, or SGD or Adagrad without momentum or weight decay"
            )


def _group_of(optimizer: optim.Optimizer, weight: Tensor) -> dict[str, Any] | None:
    return next((group for group in optimizer.param_groups if any(weight is held for held in group["params"])), None)


class SplitTables:
    """With no split table, every method does nothing. In the optimiser's state, meta tensors stand for the owners'."""

    def __init__(self, model: nn.Module, optimizer: optim.Optimizer, everyone: Group, servers: int) -> None:
        self._model, self._optimizer, self._leads = model, optimizer, everyone.rank == 0
        self.tables = list(split_tables(model).values())
        self.owners = Owners(self.tables, everyone, servers)
        self._numbers = {id(table.weight): number for number, table in enumerate(self.tables)}
        self._modules = [module for module in model.modules() if isinstance(module, Embedding) and module.split]
        self._pushed: list[int] = []
        for module in self._modules:
            module._fetch = partial(self.owners.read, self._numbers[id(module.weight)], WEIGHT)
            optimizer.state.pop(module.weight, None)

    def close(self) -> None:
        for module in self._modules:
            module._fetch = None

    def settle(self) -> None:
        """Call before a worker waits for the others in any other way, since they may need rows first."""
        if self.tables:
            self.owners.settle()

    def finish(self) -> None:
        if self.tables:
            self.owners.finish()

    def start(self, weights: Path | None, saved_names: Sequence[str]) -> None:
        """Have the owners make their rows, or read them from a file."""
        named = [(name, weight) for name, weight in self._model.named_parameters() if id(weight) in self._numbers]
        self._order(
            [
                [
                    self._numbers[id(weight)],
                    *(["load", WEIGHT, str(weights), name] if name in saved_names else ["create"]),
                ]
                for name, weight in named
            ]
        )

    def restore_state(self, weight: Tensor, step: Tensor, file: Path, keys: Mapping[str, str]) -> None:
        self._optimizer.state[weight] = {"step": step} | {name: weight.detach().clone() for name in keys}
        self._order([[self._numbers[id(weight)], "load", name, str(file), key] for name, key in keys.items()])

    def push(self, slices: Sequence[tuple[int, Tensor, RowGradient]]) -> list[int]:
        """Send each (slice, table's weight, gradient) to the owners, and return the numbers of those tables."""
        if not self.tables:
            return []
        requests: list[list[list[Any]]] = [[] for _ in range(self.owners.count)]
        for piece, weight, gradient in slices:
            for listed, mask in zip(requests, self.owners.masks(gradient.rows), strict=True):
                listed.append(
                    [self._numbers[id(weight)], "push", [[piece, gradient.rows[mask], gradient.values[mask]]]]
                )
        if slices:
            self.owners.ask(requests)
        self.settle()
        return sorted({self._numbers[id(weight)] for _, weight, _ in slices})

    def measure(self, tables: Sequence[int], scale: float, workers: Group) -> list[int | None]:
        """The owners' `exact_square_sum` for the tables that any worker pushed to. All workers call this."""
        self._pushed = list(tables)
        if not tables:
            return []
        replies = self._order([[table, "measure", scale] for table in tables])
        self.settle()
        return workers.exchange([square for reply in replies for square in reply])[0]

    def discard(self, tables: Sequence[int]) -> None:
        self._order([[table, "discard"] for table in tables])

    def update(self, scale: float) -> None:
        requests = []
        for number in self._pushed:
            weight = self.tables[number].weight
            group = _group_of(self._optimizer, weight) or {}
            rule = rule_for(self._optimizer, group)
            assert rule is not None
            start, settings = advance(rule, weight, group, self._optimizer.state[weight])
            requests.append([number, "update", rule.name, start, scale, list(settings)])
        self._order(requests)

    def stream(self, placeholder: Tensor) -> Iterator[Tensor]:
        """The rows that a meta tensor of the model or the optimiser stands for, a piece at a time."""
        for number, table in enumerate(self.tables):
            for name, tensor in ({WEIGHT: table.weight} | self._optimizer.state.get(table.weight, {})).items():
                if tensor.untyped_storage() is placeholder.untyped_storage():
                    return self._pieces(number, name, tensor)
        raise JaglineError("a meta tensor that is not a split table cannot be saved")

    def _pieces(self, table: int, name: str, like: Tensor) -> Iterator[Tensor]:
        for rows in pieces(len(like), like[0].nbytes, self.owners.count):
            piece = torch.empty((len(rows), like.shape[1]), dtype=like.dtype)
            for owner, (part,) in enumerate(self.owners.ask_all([[table, "read_range", name, rows.start, rows.stop]])):
                piece[owner :: self.owners.count] = part
            yield piece

    def _order(self, requests: list[list[Any]]) -> list[list[Any]]:
        """Worker 0 speaks for all. The others are in the same round, whatever they do next."""
        return self.owners.ask_all(requests) if self._leads and requests else []
