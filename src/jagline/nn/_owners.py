"""The rows of split tables, held by their owners, and the rounds in which workers ask for them.

Row `r` belongs to owner `r % owners`. A model may look rows up at any moment, and some workers more often than others,
so requests go in rounds that every process joins: an all-to-all of requests, then one of replies. A worker with nothing
to ask calls `settle` before any other collective, and serves rounds until nobody asks. A server does nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from jagline._safetensors import read_rows
from jagline.cluster._group import Group
from jagline.cluster._status import Activity
from jagline.nn._embedding import Embedding
from jagline.nn._row_gradients import RowGradient, exact_square_sum, merge, with_decay
from jagline.nn._row_updates import RULES, apply_rule
from jagline.nn._table_memory import for_random_access, new_state

WEIGHT = "weight"
_FINISHED = "finished"


@dataclass
class Shard:
    """One owner's rows of one table, and their optimiser state. Its methods are the requests that workers can make."""

    table: Embedding
    owner: int
    owners: int
    tensors: dict[str, Tensor] = field(default_factory=dict)
    _pushed: list[tuple[int, RowGradient]] = field(default_factory=list)
    _merged: RowGradient | None = None

    def create(self) -> None:
        self.tensors[WEIGHT] = self.table._first_values(self.owner, self.owners)

    def load(self, name: str, file: str, key: str) -> None:
        self.tensors.pop(name, None)
        rows = read_rows(Path(file), key, self.owner, self.owners)
        self.tensors[name] = for_random_access(rows.to(self.table.weight.dtype))

    def read(self, name: str, rows: Tensor) -> Tensor:
        return self.tensors[name].index_select(0, rows // self.owners)

    def read_range(self, name: str, start: int, stop: int) -> Tensor:
        """This owner's rows of a range that starts at a multiple of the number of owners."""
        return self.tensors[name][start // self.owners :][: len(range(start + self.owner, stop, self.owners))]

    def push(self, slices: list[list[Any]]) -> None:
        self._pushed += [(number, RowGradient(rows, values)) for number, rows, values in slices]

    def measure(self, scale: float) -> int | None:
        """Merge the step's gradients in the order of their slices, and give `exact_square_sum`."""
        parts, self._pushed = [part for _, part in sorted(self._pushed, key=lambda pushed: pushed[0])], []
        merged = merge(parts)
        self._merged = merged._replace(rows=merged.rows // self.owners)
        if self.table.row_decay is not None:
            decay = self.table.row_decay[self.owner :: self.owners]
            self._merged = with_decay(self._merged, self.tensors[WEIGHT], decay, scale)
        return exact_square_sum(self._merged.values)

    def discard(self) -> None:
        self._pushed = []

    def update(self, rule_name: str, start: float, scale: float, settings: list[float]) -> None:
        rule, weight = RULES[rule_name], self.tensors[WEIGHT]
        for name in rule.state_names:
            if name not in self.tensors:
                self.tensors[name] = new_state(weight, start)
        assert self._merged is not None
        apply_rule(rule, [weight, *(self.tensors[name] for name in rule.state_names)], self._merged, scale, settings)


_REQUESTS: dict[str, Any] = {
    method.__name__: method
    for method in (
        Shard.create,
        Shard.load,
        Shard.read,
        Shard.read_range,
        Shard.push,
        Shard.measure,
        Shard.discard,
        Shard.update,
    )
}


class Owners:
    """Within a round, requests are served in order of rank, so the others already see what worker 0 changes."""

    def __init__(self, tables: Sequence[Embedding], everyone: Group, servers: int) -> None:
        self._everyone = everyone
        self._workers = everyone.size - servers
        self._ranks = range(self._workers if servers else 0, everyone.size)
        self.count = len(self._ranks)
        mine = everyone.rank in self._ranks
        self._shards = [Shard(table, self._ranks.index(everyone.rank), self.count) for table in tables if mine]

    def ask(self, requests: Sequence[list[list[Any]]]) -> list[list[Any]]:
        """For each owner, the replies to its list of [table, method of `Shard`, arguments...]."""
        outgoing: list[Any] = [[]] * self._ranks.start + list(requests)
        return self._round(outgoing)[1][self._ranks.start :]

    def ask_all(self, requests: list[list[Any]]) -> list[list[Any]]:
        return self.ask([requests] * self.count)

    def read(self, table: int, name: str, rows: Tensor) -> Tensor:
        masks = self.masks(rows)
        replies = [reply for (reply,) in self.ask([[[table, "read", name, rows[mask]]] for mask in masks])]
        values = replies[0].new_empty((len(rows), replies[0].shape[1]))
        for mask, reply in zip(masks, replies, strict=True):
            values[mask] = reply
        return values

    def masks(self, rows: Tensor) -> list[Tensor]:
        return [rows % self.count == owner for owner in range(self.count)]

    def settle(self) -> None:
        while self._round([None] * self._everyone.size)[1]:
            pass

    def finish(self) -> None:
        """Serve until every worker has called this."""
        while True:
            arrived, _ = self._round([_FINISHED] * self._everyone.size)
            if all(message == _FINISHED for message in arrived[: self._workers]):
                return

    def _round(self, outgoing: list[Any]) -> tuple[list[Any], list[Any]]:
        """What arrived, and the replies, which are an empty list if nobody asked."""
        arrived = self._everyone.send_each(outgoing)
        if not any(isinstance(message, list) for message in arrived):
            return arrived, []
        with self._everyone.status.doing(Activity.PATIENT):  # creating or loading a table takes long
            replies = [self._serve(message) if message and isinstance(message, list) else None for message in arrived]
        return arrived, self._everyone.send_each(replies)

    def _serve(self, requests: list[list[Any]]) -> list[Any]:
        return [_REQUESTS[method](self._shards[table], *arguments) for table, method, *arguments in requests]
