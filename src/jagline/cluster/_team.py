"""Workers that share out a command's input, as those of `pack` do: starting them, and what they tell each other.

Every worker runs the same function. One that is alone runs it in the caller's process, and does not import torch.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from jagline.cluster._launchers import Cluster, launcher_environment
from jagline.cluster._spawning import launch
from jagline.cluster._status import Status
from jagline.formats._input_file import read_options, reading_as
from jagline.remote._cache import cache_folder
from jagline.util._errors import JaglineError, require_count

if TYPE_CHECKING:
    from jagline.cluster._group import Group

T = TypeVar("T")

_PATIENCE = 1e8  # seconds: one worker's file may take hours longer than another's, and a death closes its sockets


class ShareDone(Exception):
    """Raised in a worker whose share of the work is done, where worker 0 goes on alone."""


class Team:
    """A worker's place among the others. All must call the same methods in the same order.

    What they send are trees of numbers, text, arrays and Arrow record batches.
    """

    def __init__(self, group: Group | None = None, device: Any = "cpu") -> None:
        self._group, self._device = group, device
        self.rank, self.size = (group.rank, group.size) if group else (0, 1)

    @cached_property
    def group(self) -> Group:
        from jagline.cluster._group import Group
        from jagline.cluster._rendezvous import assign_devices

        return self._group or Group(assign_devices(self._device, 1)[0], Status())

    def exchanged(self, trees: list[Any]) -> list[Any]:
        """Give `trees[r]` to worker r, and return what each gave to this one."""
        return self._group.all_to_all_object(trees) if self._group else trees

    def gathered(self, tree: T) -> list[T]:
        """Every worker's tree, in order of rank."""
        return self.exchanged([tree] * self.size)

    def collected(self, tree: T) -> list[T]:
        """As `gathered`, for worker 0. The others get an empty list."""
        return self._group.gather_object(tree) if self._group else [tree]

    def before(self, count: int) -> int:
        """The sum of the earlier workers' counts."""
        return sum(self.gathered(count)[: self.rank])

    def broadcast(self, tree: T) -> T:
        """Worker 0's tree. Each worker that has it passes it on, so that none sends many copies."""
        for step in reversed(self._steps):
            if got := self._passed(tree, self.rank + step if self.rank % (2 * step) == 0 else -1):
                tree = got[0]
        return tree

    def merged(self, own: T) -> T:
        """`own`, after its `merge` has taken in all the other workers' objects in order of rank."""
        for step in self._steps:
            if got := self._passed(vars(own), self.rank - step if self.rank % (2 * step) == step else -1):
                own.merge(with_state(own, got[0]))  # type: ignore[attr-defined]
        if self.size > 1:
            vars(own).update(self.broadcast(vars(own)))
        return own

    @contextmanager
    def agreeing(self, *kinds: type[JaglineError]) -> Iterator[None]:
        """Around work that sends nothing. At its end all workers raise the error of the earliest one that had any.

        An error keeps its class, and its attributes, if that is one of `kinds`.
        """
        classes, error = (*kinds, JaglineError), None
        own: Any = None
        try:
            yield
        except JaglineError as raised:
            error, kind = raised, next(number for number, each in enumerate(classes) if isinstance(raised, each))
            own = [kind, str(raised), vars(raised) if kind < len(kinds) else {}]
        if first := next(filter(None, self.gathered(own)), None):
            raise error if error and first is own else with_state(classes[first[0]](first[1]), first[2])

    @property
    def _steps(self) -> list[int]:
        """The distances between partners in a binary tree: 1, 2 and 4 for five to eight workers."""
        return [1 << level for level in range((self.size - 1).bit_length())]

    def _passed(self, tree: Any, to: int) -> list[Any]:
        """Send a tree to one worker, if there is such a one. Returns the trees that were sent to this one."""
        sent = self.exchanged([[tree] if rank == to else None for rank in range(self.size)])
        return [each[0] for each in sent if each is not None]


def with_state(own: T, state: dict[str, Any]) -> T:
    """Another worker's object, from one like it and the attributes that were sent."""
    vars(other := copy.copy(own)).update(state)
    return other


@dataclass(frozen=True)
class Workers:
    """Where a command's workers are: `count` processes here or on Ray, or those that a launcher has started.

    Args:
        ray: The address of a Ray cluster.
        timeout: Seconds after which a frozen process, or one that has not come to the rendezvous, is an error.
    """

    count: int = 1
    ray: str | None = None
    device: Any = "cpu"
    timeout: float = 600.0

    def __post_init__(self) -> None:
        require_count("--workers", self.count)

    @property
    def are_launched(self) -> bool:
        if "torch" not in sys.modules:  # then the program has made no process group of its own
            return launcher_environment() is not None
        from jagline.cluster._rendezvous import is_launched

        return is_launched(Cluster())

    @property
    def _devices(self) -> list[Any]:
        if self.device == "cpu":  # without importing torch
            return ["cpu"] * self.count
        from jagline.cluster._rendezvous import assign_devices

        return assign_devices(self.device, self.count)

    def run(self, job: Callable[[Team], T], shared: Path | None = None) -> T:
        """Call `job` in every worker, and return worker 0's result. Under a launcher each process gets its own.

        Args:
            shared: A folder in which a launcher's processes can meet, if it gives them no address.
        """
        if self.count == 1 and self.ray is None and not self.are_launched:
            return job(Team(device=self.device))
        reading = read_options()

        def work(group: Group | None) -> T:
            with reading_as(encoding=reading.encoding, columns=reading.columns):
                return job(Team(group, self.device))

        def join(cluster: Cluster) -> T:
            from jagline.cluster._rendezvous import is_launched, join_cluster

            if not is_launched(cluster):  # Ray's only worker
                return work(None)
            with join_cluster(cluster, self.count, self.device, self.timeout, shared, patience=_PATIENCE) as group:
                return work(group)

        if self.ray is not None:
            from jagline.cluster._rendezvous import run_on_ray

            how: Any = {"workers": self.count, "servers": 0, "gpus": str(self.device).startswith("cuda")}
            return run_on_ray(self.ray, join, **how, max_restarts=0, scratch=cache_folder() / "ray")
        if self.are_launched:
            return join(Cluster())
        try:
            return launch(work, self._devices, timeout=self.timeout)
        except JaglineError as error:  # these workers count no steps, and bad input is no worker's fault
            raise type(error)(re.sub(r" \(worker \d+ of \d+, step 0\)$|,? at step 0", "", str(error))) from None
