"""How workers reach the owners of split tables: in rounds that every process joins.

A model may look rows up at any moment, and some workers do so more often than others. So a round is one all-to-all
of envelopes, followed by one of rows if anybody is reading. Gradients and worker 0's orders ride in the next envelope.
A worker that waits for the others keeps joining rounds until nobody reads, and a server does nothing else.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from jagline.cluster._group import Group
from jagline.cluster._status import Activity
from jagline.cluster._trees import message
from jagline.tables.sharded._shard import Measure, Order, Push, Read, Shard

Phase = Literal["reading", "waiting", "measuring", "finished"]

_TOPICS = 16  # a step's first rounds each have their own usual size


@message
class Envelope(NamedTuple):
    phase: Phase
    orders: list[tuple[int, Order]]  # by table
    pushes: list[Push]
    read: Read | None
    gathered: list[Any]  # the sender's part of an all-gather among the workers, if it has one


class Rounds:
    """`shards` is for the caller to fill, with one for each table, if this process is an owner."""

    def __init__(self, everyone: Group, servers: int) -> None:
        self._everyone, self._workers = everyone, everyone.size - servers
        self.owner_ranks = range(self._workers if servers else 0, everyone.size)
        self.shards: list[Shard] = []
        self._orders: list[tuple[int, Order]] = []
        self._pushes: dict[int, list[Push]] = {}
        self._gathered: dict[int, Any] = {}
        self._square_sums: list[float | Fraction] = []
        self._number = 0  # of the round in its step

    def order(self, table: int, order: Order) -> None:
        """For all owners. Every worker gives the same orders, so only worker 0 sends them."""
        if self._everyone.rank == 0:
            self._orders.append((table, order))

    def push(self, owner: int, push: Push) -> None:
        self._pushes.setdefault(self.owner_ranks[owner], []).append(push)

    def read(self, reads: Sequence[Read], row_bytes: int) -> Tensor:
        """The bytes of the rows that each owner is asked for, joined."""
        by_rank = dict(zip(self.owner_ranks, reads, strict=True))
        sizes = [0] * self.owner_ranks.start + [len(read.local_rows) * row_bytes for read in reads]
        return self._send_rows(self._round("reading", by_rank, []), sizes)

    def all_gather(self, tree: Any) -> list[Any]:
        """Every worker's tree. Until all have given theirs, the others' reads are served."""
        arrived = self._round("waiting", {}, [tree])
        while self._serve_reads(arrived):
            arrived = self._round("waiting", {}, [])
        return [self._gathered.pop(rank) for rank in range(self._workers)]

    def measure(self, table: int, scale: float) -> None:
        self.order(table, Measure(scale))
        self._square_sums = []

    def square_sum(self, table: int) -> float | Fraction:
        """All workers call this just after an `all_gather`. One round serves all the tables that were measured."""
        if not self._square_sums:
            self._round("measuring", {}, [])
            self._square_sums = self._gather_square_sums()
        return self._square_sums[table]

    def serve_until_finished(self) -> None:
        """Return once every worker has called this."""
        while True:
            arrived = self._round("finished", {}, [])
            if arrived[0].phase == "measuring":
                self._gather_square_sums()
            elif not self._serve_reads(arrived) and all(envelope.phase == "finished" for envelope in arrived):
                return

    def _round(self, phase: Phase, reads: dict[int, Read], gathered: list[Any]) -> list[Envelope]:
        envelopes = [
            Envelope(
                phase,
                self._orders if rank in self.owner_ranks else [],
                self._pushes.pop(rank, []),
                reads.get(rank),
                gathered if rank < self._workers else [],
            )
            for rank in range(self._everyone.size)
        ]
        self._orders, self._number = [], min(self._number + 1, _TOPICS)
        arrived: list[Envelope] = self._everyone.all_to_all_object(envelopes, f"round {self._number}")
        with self._everyone.status.doing(Activity.NO_TIMEOUT):  # creating or loading a table takes long
            for rank, envelope in enumerate(arrived):  # worker 0 comes first, so the others see what it changes
                for table, order in envelope.orders:
                    self.shards[table].obey(order)
                for push in envelope.pushes:
                    self.shards[push.table].push(push)
                for tree in envelope.gathered:
                    self._gathered[rank] = tree
        return arrived

    def _serve_reads(self, arrived: list[Envelope]) -> bool:
        """Returns whether anybody was reading."""
        reading = any(envelope.phase == "reading" for envelope in arrived)
        if reading:
            self._send_rows(arrived, [0] * self._everyone.size)
        return reading

    def _send_rows(self, arrived: list[Envelope], received: list[int]) -> Tensor:
        nothing = torch.empty(0, dtype=torch.uint8, device=self._everyone.device)
        replies = [
            nothing if read is None else self.shards[read.table].read(read).view(-1).view(torch.uint8)
            for read in (envelope.read for envelope in arrived)
        ]
        return self._everyone.all_to_all(torch.cat(replies), [len(reply) for reply in replies], received)

    def _gather_square_sums(self) -> list[float | Fraction]:
        self._number = 0
        mine = [shard.square_sum for shard in self.shards]
        sent = [value.as_integer_ratio() if isinstance(value, Fraction) else value for value in mine]
        by_owner = self._everyone.all_gather_object(sent, "square sums")[self.owner_ranks.start :]
        return [
            sum(Fraction(*part) if isinstance(part, tuple) else part for part in parts)
            for parts in zip(*by_owner, strict=True)
        ]


class ServingGroup(Group):
    """The workers of a job with split tables. Each collective first serves the reads of workers that are behind."""

    def __init__(self, workers: Group, rounds: Rounds) -> None:
        super().__init__(workers.device, workers.status)
        self.rank, self.size = workers.rank, workers.size
        self._workers, self._rounds = workers, rounds

    def all_gather_object(self, tree: Any, topic: str = "") -> list[Any]:
        return self._rounds.all_gather(tree)

    def all_to_all_object(self, trees: Sequence[Any], topic: str = "") -> list[Any]:
        self._rounds.all_gather(None)
        return self._workers.all_to_all_object(trees, topic)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self._rounds.all_gather(None)
        return self._workers.all_to_all(rows, sent, received)

    def broadcast(self, tensor: Tensor) -> None:
        self._rounds.all_gather(None)
        self._workers.broadcast(tensor)
