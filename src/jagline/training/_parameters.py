"""The trained parameters, told apart as dense ones and tables, and the optimiser's step on both."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn, optim

from jagline._errors import JaglineError
from jagline._messages import say
from jagline.nn._embedding import Embedding
from jagline.nn._row_gradients import Merger, RowGradient, add_square_sums, exact_square_sum, with_decay
from jagline.nn._row_updates import RowRule, rule_for, update_rows
from jagline.nn._table_memory import for_random_access
from jagline.training._norm import square_sum
from jagline.training._shortcuts import groups_to_batch, quick_step

_LARGE_TABLE = 1_000_000  # numbers; below this a step over the whole table is not worth a notice


@dataclass
class Table:
    weight: Tensor
    group: dict[str, Any]
    rule: RowRule | None
    sink: list[RowGradient] = field(default_factory=list)
    decay: Tensor | None = None


class Parameters:
    """While open, tables collect their gradients by row, and parameters that the optimiser lacks are frozen."""

    def __init__(self, model: nn.Module, optimizer: optim.Optimizer) -> None:
        self.optimizer, self._step = optimizer, quick_step(optimizer)
        groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._frozen = [parameter.requires_grad_(False) for parameter in trainable if id(parameter) not in groups]
        self._embeddings: list[Embedding] = []
        tables: dict[int, Table] = {}
        for name, module in model.named_modules():
            sparse = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
            weight = module._parameters.get("weight") if sparse or isinstance(module, Embedding) else None
            if weight is None or not weight.requires_grad:
                continue
            if id(weight) not in tables:
                tables[id(weight)] = self._table(name, weight, groups[id(weight)])
            if isinstance(module, Embedding):
                module._sink = tables[id(weight)].sink
                if module.row_decay is not None:
                    tables[id(weight)].decay = _checked_decay(name, module.row_decay, weight)
                self._embeddings.append(module)
        self.tables = list(tables.values())
        self.dense = [parameter for parameter in trainable if parameter.requires_grad and id(parameter) not in tables]
        self._batched = groups_to_batch(optimizer, self.dense)
        for group in self._batched:
            group["foreach"] = True
        optimizer.zero_grad()

    def close(self) -> None:
        for group in self._batched:
            group["foreach"] = None
        for module in self._embeddings:
            module._sink = None
        for parameter in self._frozen:
            parameter.requires_grad_(True)
        self.optimizer.zero_grad()

    def take_row_gradients(self) -> dict[int, RowGradient]:
        """What the last backward pass gave each table that it reached, merged."""
        if not self.tables:
            return {}
        found, merge = {}, Merger()
        for number, table in enumerate(self.tables):
            if table.weight.grad is not None:  # from torch's own lookup, or a use of the whole weight
                table.sink.append(RowGradient.of(table.weight.grad))
                table.weight.grad = None
            if table.sink:
                found[number] = merge(table.sink)
                table.sink.clear()
        return found

    def add_row_decay(self, rows: dict[int, RowGradient], scale: float) -> None:
        """`rows` are a whole step's merged gradients, which have yet to be multiplied by `scale`."""
        for number, gradient in rows.items():
            if (decay := self.tables[number].decay) is not None:
                rows[number] = with_decay(gradient, self.tables[number].weight.detach(), decay, scale)

    def gradient_norm(self, rows: Mapping[int, RowGradient], owners: Sequence[int | None], *, exact: bool) -> float:
        """`owners` are the split tables' sums of squares. With `exact`, other tables are summed as those are."""
        gradients = self._dense_gradients()
        if exact:
            owners = [*owners, *(exact_square_sum(gradient.values) for gradient in rows.values())]
        else:
            gradients += [gradient.values for gradient in rows.values()]
        return (square_sum(gradients) + (add_square_sums(owners) if owners else 0)) ** 0.5

    def lacks_dense_gradients(self) -> bool:
        return not self._dense_gradients()

    def set_gradients(self, rows: Mapping[int, RowGradient], scale: float) -> None:
        """Give the optimiser the scaled gradients of all that its own step updates."""
        if scale != 1 and (dense := self._dense_gradients()):
            torch._foreach_mul_(dense, scale)
        for number, gradient in rows.items():
            table = self.tables[number]
            if table.rule is None:
                weight, values = table.weight, gradient.values * scale
                if isinstance(self.optimizer, optim.SparseAdam):
                    weight.grad = torch.sparse_coo_tensor(
                        gradient.rows[None], values, weight.shape, check_invariants=False
                    )
                else:
                    weight.grad = torch.zeros_like(weight).index_copy_(0, gradient.rows, values)

    def update(self, rows: Mapping[int, RowGradient], scale: float, closure: Callable[[], float] | None) -> None:
        self.set_gradients(rows, scale)
        if closure is None:
            self._step()
        else:
            self.optimizer.step(closure)
        for number, gradient in rows.items():
            table = self.tables[number]
            if table.rule is not None:
                state = self.optimizer.state[table.weight]
                update_rows(table.rule, table.weight, gradient, scale, table.group, state)
        self.clear_tables()

    def clear_tables(self) -> None:
        for table in self.tables:
            table.weight.grad = None

    def _dense_gradients(self) -> list[Tensor]:
        return [gradient for parameter in self.dense if (gradient := parameter.grad) is not None]

    def _table(self, name: str, weight: Tensor, group: dict[str, Any]) -> Table:
        rule = rule_for(self.optimizer, group)
        if rule is None and weight.numel() >= _LARGE_TABLE and not isinstance(self.optimizer, optim.SparseAdam):
            say(
                f"{type(self.optimizer).__name__} with these settings steps over every row of the table {name!r}. "
                "Adam, AdamW and Adamax, and SGD and Adagrad without momentum or decay, update touched rows alone"
            )
        for tensor in (weight, *self.optimizer.state.get(weight, {}).values()):
            if isinstance(tensor, Tensor):
                for_random_access(tensor)
        return Table(weight, group, rule)


def _checked_decay(name: str, decay: Tensor, weight: Tensor) -> Tensor:
    if decay.shape != weight.shape[:1]:
        raise JaglineError(
            f"{name}.row_decay needs one number for each of {len(weight)} rows, not {tuple(decay.shape)}"
        )
    return decay
