"""`jl.Continue`: building a new run's first checkpoint from an earlier run's weights and optimiser state."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jagline.runs._checkpoints import Checkpoint, Checkpoints, numbered_tensors, read_optimizer
from jagline.runs._layout import OPTIMIZER, Progress
from jagline.runs._run import Run, how_unfinished
from jagline.runs._weights import FrozenFile, frozen_names, load_state, model_state, saved_name, shape_differs
from jagline.tables._cpu import first_rows
from jagline.tables._embedding import Embedding, embedding_modules
from jagline.tables._protocols import first_state_value
from jagline.training._job import Job
from jagline.training._optimizer import order_difference
from jagline.training._options import Continue
from jagline.util._errors import JaglineError, choices
from jagline.util._messages import say
from jagline.util._optimizers import kind_of, parameters_of
from jagline.util._safetensors import pieces

_FAULTS_SHOWN = 8


@dataclass(frozen=True)
class _GrownTable:
    """A table of the new run, with its `new_rows`: `rows` in ascending order, and the source of each."""

    table: Any
    rows: Tensor
    sources: Tensor

    def weights(self, old: Tensor) -> Iterator[Tensor]:
        def copies(places: slice) -> Tensor:
            return old[self.sources[places]].masked_fill_(self.sources[places, None] < 0, 0)

        return self._pieces(old, self._first_values, copies)

    def state(self, old: Tensor, start: float) -> Iterator[Tensor]:
        return self._pieces(old, lambda rows: old.new_full((len(rows), *old.shape[1:]), start), lambda places: start)

    def _first_values(self, rows: range) -> Tensor:
        table = self.table
        if isinstance(table, Embedding) and table.split:
            return first_rows(rows, table.dim, table._seed, table._bound)
        return table.weight.detach()[rows.start : rows.stop].cpu()

    def _pieces(
        self, old: Tensor, gained: Callable[[range], Tensor], fresh: Callable[[slice], Any]
    ) -> Iterator[Tensor]:
        """`old`, grown to the table's size. It comes a piece at a time, since a split table may not fit in memory.

        `gained` gives the rows past `old`'s end, and `fresh` the values for a range of `self.rows`.
        """
        for rows in pieces(len(self.table.weight), old[0].nbytes):
            piece = old[rows.start : rows.stop].clone()
            if len(piece) < len(rows):
                piece = torch.cat([piece, gained(rows[len(piece) :]).to(old.dtype)])
            places = slice(*torch.searchsorted(self.rows, torch.tensor([rows.start, rows.stop])).tolist())
            piece[self.rows[places] - rows.start] = fresh(places)
            yield piece


class FirstCheckpoint:
    """A continued run's first checkpoint. The constructor checks the earlier run, before the new folder is touched."""

    def __init__(self, job: Job, earlier: Continue) -> None:
        self._job, self._name, run = job, earlier._place, Run(earlier._place)
        if not run.checkpoints:
            raise JaglineError(f"{self._name} has no checkpoint, and so no optimiser state; start from it with --init")
        self._streams: dict[int, Callable[[], Iterator[Tensor]]] = {}
        saved = load_state(run._checked_model())
        self._grown = _grown_tables(job.model, saved, earlier.new_rows)
        self._weights = self._grow_weights(saved)
        self._optimizer = self._grow_optimizer(run)
        if not run.finished:
            say(f"warning: {how_unfinished(run)}")
        say(f"continuing from the weights and the optimiser's state in {self._name}")

    def write(self, path: Path, progress: Progress) -> Checkpoint:
        layout, state = numbered_tensors(self._optimizer)
        frozen = FrozenFile(path, self._pieces_of)
        frozen.write_once(self._weights, frozen_names(self._job.model, self._job.optimizer), lambda: state)
        files = frozen.rest_of_weights(self._weights), frozen.rest_of_state(state)
        return Checkpoint.read(Checkpoints(path, self._pieces_of).write(progress, layout, *files, keep=1))

    def _pieces_of(self, tensor: Tensor) -> Iterator[Tensor] | None:
        return self._streams[id(tensor)]() if id(tensor) in self._streams else None

    def _grow_weights(self, saved: dict[str, Tensor]) -> dict[str, Tensor]:
        wanted, weights = model_state(self._job.model), {}
        faults = [f"{name} is missing here" for name in saved if name not in wanted]
        for name, tensor in wanted.items():
            old, growth = saved.get(name, tensor), self._grown.get(id(tensor))
            if name not in saved:
                faults.append(f"{name} is missing there")
            elif growth and old.shape[1:] == tensor.shape[1:] and len(old) <= len(tensor):
                weights[name] = self._placeholder(old, len(tensor), partial(growth.weights, old))
            elif shape_differs(name, old, tensor):
                faults.append(f"{name} is {tuple(old.shape)} there and {tuple(tensor.shape)} here")
            else:
                weights[name] = old
        if faults:
            raise JaglineError(
                f"cannot continue {self._name}, whose model differs by more than tables that have grown: "
                f"{'; '.join(faults[:_FAULTS_SHOWN])}"
            )
        self._old_rows = {id(tensor): len(saved[name]) for name, tensor in wanted.items() if id(tensor) in self._grown}
        return weights

    def _grow_optimizer(self, run: Run) -> dict[str, Any]:
        optimizer, step = self._job.optimizer, run.checkpoints[-1]
        saved = read_optimizer(run._state(step)["optimizer"], run._checked_file(step, OPTIMIZER))[0]
        self._check_same_optimizer(run._config["settings"], saved["param_groups"])
        if moved := order_difference(run._config, self._job.parameters(), optimizer):
            raise JaglineError(f"cannot continue {self._name}: {moved}. Give it its parameters in the same order")
        groups = [group for group in optimizer.param_groups for _ in group["params"]]
        for index, own in saved["state"].items():
            parameter = parameters_of(optimizer)[index]
            growth, rows = self._grown.get(id(parameter)), self._old_rows.get(id(parameter))
            shapes = [parameter.shape, *([(*parameter.shape[:1], 1)] if groups[index].get("rowwise") else [])]
            for name, old in own.items():
                if not isinstance(old, Tensor) or not old.ndim:
                    continue
                if growth and len(old) == rows:
                    start = first_state_value(groups[index]) if name == "sum" else 0
                    own[name] = self._placeholder(old, len(parameter), partial(growth.state, old, start))
                elif name in ("sum", "exp_avg", "momentum_buffer", "square_avg") and old.shape not in shapes:
                    raise JaglineError(
                        f"cannot continue {self._name}: give the optimiser its parameters in the same order"
                    )
        # The groups get no settings, or loading this checkpoint would undo the first rates that a scheduler sets.
        return {"state": saved["state"], "param_groups": [{"params": each["params"]} for each in saved["param_groups"]]}

    def _check_same_optimizer(self, old_settings: dict[str, Any], old_groups: list[dict[str, Any]]) -> None:
        """Raise if the optimiser's kind or groups differ: torch matches saved state to parameters by position alone."""
        optimizer, remedy = self._job.optimizer, "Use the same, or take the weights alone with init (--init)"
        old_kind, kind = old_settings["optimizer"]["type"], kind_of(optimizer)
        old_sizes, sizes = ([len(each["params"]) for each in groups] for groups in (old_groups, optimizer.param_groups))
        if (old_kind, old_sizes) != (kind, sizes):
            raise JaglineError(
                f"cannot continue {self._name}: its optimiser was {old_kind} with groups of {old_sizes} parameters, "
                f"and this one is {kind} with {sizes}. {remedy}"
            )
        names = {id(parameter): name for name, parameter in self._job.parameters().items()}
        for number, group in enumerate(optimizer.param_groups):
            for name in (names[id(parameter)] for parameter in group["params"]):
                was = re.search(r"in group ([0-9]+)$", old_settings["parameters"].get(name, ""))
                if was and int(was[1]) != number:
                    raise JaglineError(
                        f"cannot continue {self._name}: {name} was in the optimiser's group {was[1]}, and is now in "
                        f"group {number}. {remedy}"
                    )

    def _placeholder(self, old: Tensor, rows: int, stream: Callable[[], Iterator[Tensor]]) -> Tensor:
        """A meta tensor of the grown shape, whose values are taken from `stream` when it is written."""
        stand_in = torch.empty((rows, *old.shape[1:]), dtype=old.dtype, device="meta")
        self._streams[id(stand_in)] = stream
        return stand_in


def _grown_tables(model: nn.Module, saved: dict[str, Tensor], new_rows: Mapping[str, Any]) -> dict[int, _GrownTable]:
    """Every table of the model with its `new_rows`, by the `id` of its weight."""
    tables = {saved_name(name): each for name, each in embedding_modules(model).items()}
    none = torch.empty(0, dtype=torch.long)
    growths = {id(table.weight): _GrownTable(table, none, none) for table in tables.values()}
    for name, pair in new_rows.items():
        if name not in tables:
            raise JaglineError(f"new_rows names {name!r}, which is not a table of the model; {choices(name, tables)}")
        rows, sources = (torch.tensor(part.tolist() if isinstance(part, Tensor) else part).long() for part in pair)
        size, old_size = len(tables[name].weight), len(saved.get(f"{name}.weight".lstrip("."), none))
        fits = rows.shape == sources.shape == (len(rows.unique()),)
        if not (fits and ((rows >= 0) & (rows < size) & (sources >= -1) & (sources < old_size)).all()):
            raise JaglineError(
                f"new_rows[{name!r}] must be distinct rows below {size}, each with a source from -1 to {old_size - 1}"
            )
        growths[id(tables[name].weight)] = _GrownTable(tables[name], rows.sort().values, sources[rows.argsort()])
    return growths
