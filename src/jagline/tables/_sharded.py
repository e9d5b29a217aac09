"""Split tables. Their rows are with their owners, so lookups, gradients, updates and saving become messages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from jagline.cluster._group import Group, message
from jagline.cluster._status import Activity
from jagline.tables._embedding import Embedding
from jagline.tables._local import LocalTable, allocating, use_huge_pages
from jagline.tables._protocols import RULES, Bags, Decay, RowGradient, RowKernels, Rule, UpdateSettings, refuse_id
from jagline.util._numbers import Number
from jagline.util._safetensors import pieces, read_rows

# --- One owner's rows of a split table, and the messages that workers send to it. Row `r` belongs to `r % owners`.

WEIGHT = "weight"


@message
class Read(NamedTuple):
    table: int
    tensor: str  # `WEIGHT`, or a name in the optimiser's state
    local_rows: Tensor


@message
class Push(NamedTuple):
    table: int
    slice_number: int
    gradient: RowGradient  # merged, of local rows


@message
class Command(NamedTuple):
    """A call of a `TableShard`'s method, which every owner makes."""

    table: int
    method: Literal["load", "create_state", "sum_gradients", "update"]
    arguments: tuple[Any, ...]


@dataclass
class TableShard:
    """One owner's rows of one table, with their optimiser state."""

    module: Embedding
    decay: Decay | None
    rows: range
    kernels: RowKernels
    device: torch.device
    exact: bool
    tensors: dict[str, Tensor] = field(default_factory=dict)
    pushed: list[Push] = field(default_factory=list)
    square_sum: float | Fraction = 0.0

    def read(self, request: Read) -> Tensor:
        return self.tensors[request.tensor].index_select(0, request.local_rows.to(self.device))

    def load(self, tensor: str, file: str | None, key: str) -> None:
        """Load a tensor's rows from a file. With no file, initialise the weight."""
        module, decay, first, stride = self.module, self.decay, self.rows.start, self.rows.step
        with allocating("one process's share of a table", (len(self.rows), module.dim), module.weight.dtype):
            rows = module._first_values(first, stride) if file is None else read_rows(Path(file), key, first, stride)
            rows = self.tensors[tensor] = use_huge_pages(rows.to(self.device, module.weight.dtype))
        if tensor == WEIGHT:
            decay = decay[first::stride].to(self.device) if isinstance(decay, Tensor) else decay
            self._table = LocalTable(rows, self.kernels, decay, exact_norm=self.exact)

    def create_state(self, rule: str, start: float) -> None:
        self._table.create_state(RULES[rule], self.tensors, start)

    def sum_gradients(self, scale: float) -> None:
        """Add up the pushed gradients and take their sum of squares."""
        pushed, self.pushed = sorted(self.pushed, key=lambda push: push.slice_number), []
        self._table.set_gradient([push.gradient for push in pushed], scale)
        self.kernels.forget_ids()
        squares = self._table.square_sum()
        self.square_sum = squares if isinstance(squares, Fraction) else float(squares)

    def update(self, rule: str, settings: UpdateSettings) -> None:
        self._table.update(RULES[rule], self.tensors, settings)


# --- How workers reach the owners of split tables: in rounds that every process joins.
#
# A model may look rows up at any moment, and some workers do so more often than others. So a round is one all-to-all of
# envelopes, followed by one of rows if anybody is reading. Gradients and worker 0's commands ride in the next envelope.
# A worker that waits for the others keeps joining rounds until nobody reads, and a server does nothing else.

RoundPhase = Literal["reading", "waiting", "measuring", "finished"]

_TOPICS = 16  # a step's first rounds each have their own usual size


@message
class Envelope(NamedTuple):
    """What one process sends to another in a round."""

    phase: RoundPhase
    commands: list[Command]
    pushes: list[Push]
    read: Read | None
    gathered: list[Any]  # the sender's part of an all-gather among the workers, if it has one


class Rounds:
    """Runs the rounds for one process. If it owns rows, the caller adds a shard for each table to `shards`."""

    def __init__(self, everyone: Group, servers: int) -> None:
        self._everyone, self._workers = everyone, everyone.size - servers
        self.owner_ranks = range(self._workers if servers else 0, everyone.size)
        self.shards: list[TableShard] = []
        self._commands: list[Command] = []
        self._pushes: dict[int, list[Push]] = {}
        self._gathered: dict[int, Any] = {}
        self._square_sums: list[float | Fraction] = []
        self._number = 0  # of the round in its step

    def send(self, command: Command) -> None:
        """Queue a command for all owners. Every worker issues the same commands, so only worker 0 sends them."""
        if self._everyone.rank == 0:
            self._commands.append(command)

    def push(self, owner: int, push: Push) -> None:
        self._pushes.setdefault(self.owner_ranks[owner], []).append(push)

    def read(self, reads: Sequence[Read], row_bytes: int) -> Tensor:
        """The bytes of the rows that each owner is asked for, joined."""
        by_rank = dict(zip(self.owner_ranks, reads, strict=True))
        sizes = [0] * self.owner_ranks.start + [len(read.local_rows) * row_bytes for read in reads]
        return self._send_rows(self._round("reading", by_rank, []), sizes)

    def all_gather(self, tree: Any) -> list[Any]:
        """All-gather `tree` among the workers, serving the reads of those that have not arrived yet."""
        arrived = self._round("waiting", {}, [tree])
        while self._serve_reads(arrived):
            arrived = self._round("waiting", {}, [])
        return [self._gathered.pop(rank) for rank in range(self._workers)]

    def sum_gradients(self, table: int, scale: float) -> None:
        self.send(Command(table, "sum_gradients", (scale,)))
        self._square_sums = []

    def square_sum(self, table: int) -> float | Fraction:
        """A table's sum of squares. All workers call this right after an `all_gather`; one round serves all tables."""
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

    def _round(self, phase: RoundPhase, reads: dict[int, Read], gathered: list[Any]) -> list[Envelope]:
        envelopes = [
            Envelope(
                phase,
                self._commands if rank in self.owner_ranks else [],
                self._pushes.pop(rank, []),
                reads.get(rank),
                gathered if rank < self._workers else [],
            )
            for rank in range(self._everyone.size)
        ]
        self._commands, self._number = [], min(self._number + 1, _TOPICS)
        arrived: list[Envelope] = self._everyone.all_to_all_object(envelopes, f"round {self._number}")
        with self._everyone.status.doing(Activity.NO_TIMEOUT):  # creating or loading a table takes long
            for rank, envelope in enumerate(arrived):  # worker 0 comes first, so the others see what it changes
                for table, method, arguments in envelope.commands:
                    getattr(self.shards[table], method)(*arguments)
                for push in envelope.pushes:
                    self.shards[push.table].pushed.append(push)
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


# --- The `Table` that a worker sees.


class ShardedTable:
    """A `Table` whose rows are with their owners. In the optimiser's state, meta tensors stand for the owners'."""

    def __init__(self, weight: Tensor, number: int, rounds: Rounds, kernels: RowKernels, device: torch.device) -> None:
        self.weight, self.device = weight, device
        self._number, self._rounds, self._kernels = number, rounds, kernels
        self._owners = len(rounds.owner_ranks)
        self._added: list[RowGradient] = []
        self._widths = {WEIGHT: weight.shape[1]}  # and those of the tensors of state

    def read(self, ids: Tensor, bags: Bags | None) -> Tensor:
        for wrong in torch.stack(ids.aminmax()).tolist() if len(ids) else ():
            if not 0 <= wrong < len(self.weight):
                refuse_id(wrong, len(self.weight))
        return self._kernels.read(*self._fetch(WEIGHT, ids), bags)

    def add_gradient(self, gradient: RowGradient) -> None:
        self._added.append(gradient)

    def take_gradient(self, slice_number: int) -> RowGradient | None:
        """Send the gradient's rows to their owners. The empty result tells the others that there were some."""
        parts, self._added = self._added, []
        if not parts:
            return None
        rows, values = self._kernels.merge(parts, len(self.weight)).compact()[:2]
        owners, order = (rows % self._owners).sort(stable=True)
        counts = owners.bincount(minlength=self._owners).tolist()
        shares = zip((rows[order] // self._owners).split(counts), values[order].split(counts), strict=True)
        for owner, share in enumerate(shares):
            self._rounds.push(owner, Push(self._number, slice_number, RowGradient(*share)))
        return RowGradient(torch.empty(0, device="cpu"), torch.empty(0, device="cpu"))

    def set_gradient(self, slices: Sequence[RowGradient], scale: Number) -> None:
        self._rounds.sum_gradients(self._number, float(scale))

    def square_sum(self) -> float | Fraction:
        return self._rounds.square_sum(self._number)

    def create_state(self, rule: Rule, state: dict[str, Any], start: float) -> None:
        if missing := [name for name in rule.state_names if name not in state]:
            state.update({name: self.placeholder(name, 1 if rule.by_row else self._widths[WEIGHT]) for name in missing})
            self._rounds.send(Command(self._number, "create_state", (rule.name, start)))

    def update(self, rule: Rule, state: dict[str, Any], settings: UpdateSettings | Tensor) -> None:
        numbers = UpdateSettings(*settings.tolist()) if isinstance(settings, Tensor) else settings
        self._rounds.send(Command(self._number, "update", (rule.name, numbers)))

    def discard_gradient(self) -> None:
        self._added = []

    def placeholder(self, name: str, width: int) -> Tensor:
        self._widths[name] = width
        return torch.empty((len(self.weight), width), dtype=self.weight.dtype, device="meta")

    def load(self, tensor: str, file: Path | None, key: str) -> None:
        """Have each owner read its rows of the weight or of a tensor of state, or with no file make the first ones."""
        self._rounds.send(Command(self._number, "load", (tensor, file and str(file), key)))

    def stream(self, tensor: str) -> Iterator[Tensor]:
        """All rows of the weight or of a tensor of state, a piece at a time, on the CPU."""
        for rows in pieces(len(self.weight), self.weight[0].nbytes):
            fetched, places = self._fetch(tensor, torch.arange(rows.start, rows.stop, device=self.device))
            yield fetched[places].cpu()

    def _fetch(self, tensor: str, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows that `ids` name, and each id's place among them."""
        ids, span = ids.long(), len(self.weight)
        # These keys sort by owner, which is the order in which the rows arrive.
        keys, places = (ids % self._owners * span + ids // self._owners).unique(return_inverse=True)
        keys = keys.cpu()
        counts = (keys // span).bincount(minlength=self._owners).tolist()
        reads = [Read(self._number, tensor, rows) for rows in (keys % span).split(counts)]
        dim, dtype = self._widths[tensor], self.weight.dtype
        return self._rounds.read(reads, dim * dtype.itemsize).view(dtype).view(len(keys), dim), places
