"""Checking that the workers still have one model and one optimiser."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from jagline.cluster._group import Group
from jagline.cluster._status import Activity
from jagline.runs._checkpoints import plain_settings
from jagline.runs._weights import model_tensors
from jagline.training._job import Job
from jagline.training.objects._watch import sum_of_bits
from jagline.util._errors import JaglineError

DRIFTED = "the workers have drifted apart"

_ROUNDING = 1e-5  # of a tensor's norm; unlike processors or thread counts may round an update differently
_CHUNK = 1 << 22


def check_drift(job: Job, group: Group, step: int) -> None:
    """Raise, on every worker, if their weights or optimiser settings differ. All workers must call this."""
    if group.size == 1:
        return
    settings = {
        f"{name} of the optimiser's group {number}": json.dumps(value, default=lambda number: number.tolist())
        for number, each in enumerate(job.optimizer.param_groups)
        for name, value in plain_settings(each).items()
    }
    with group.status.doing(Activity.NO_TIMEOUT):
        tensors = {name: tensor.detach() for name, tensor in model_tensors(job.model).items() if not tensor.is_meta}
        sums = [sum_of_bits(tensor) for tensor in tensors.values()]
        digests = dict(zip(tensors, torch.stack(sums).tolist(), strict=True)) if sums else {}
    first, *others = group.all_gather_object(settings | digests)
    for rank, theirs in enumerate(others, 1):
        differing = [name for name in first | theirs if first.get(name) != theirs.get(name)]
        if differing and not job.exact and all(name in tensors for name in differing) and first.keys() == theirs.keys():
            differing = list(_beyond_rounding({name: tensors[name] for name in differing}, group, rank))
        for name in differing:
            values = f" ({first.get(name)} and {theirs.get(name)})" if name in settings else ""
            raise JaglineError(
                f"{DRIFTED}: at step {step}, {name} differs between workers 0 and {rank}{values}. The likely cause: "
                f"{_cause(job, is_setting=name in settings)}"
            )


def _beyond_rounding(tensors: dict[str, Tensor], group: Group, rank: int) -> Iterator[str]:
    with group.status.doing(Activity.NO_TIMEOUT):
        mine = {name: _sum_and_norm(tensor) for name, tensor in tensors.items()}
    everyones = group.all_gather_object(mine)
    for name, (total, norm) in everyones[0].items():
        their_total, their_norm = everyones[rank][name]
        if not max(abs(total - their_total), abs(norm - their_norm)) <= _ROUNDING * norm:
            yield name


def _sum_and_norm(tensor: Tensor) -> tuple[Any, float]:
    total = squares = 0.0
    for chunk in tensor.reshape(-1).split(_CHUNK):
        values = (chunk.abs() if chunk.is_complex() else chunk).cpu().double()
        total, squares = total + float(values.sum()), squares + float(values.square().sum())
    return total, squares**0.5


def _cause(job: Job, *, is_setting: bool) -> str:
    causes = []
    if job.callbacks:
        causes.append(
            "a callback changed it, and callbacks run on worker 0 alone; pass that function in hooks=, or a torch "
            "scheduler as schedule=jl.Scheduler(...)"
        )
    if job.hooks:
        causes.append("a hook changed it by something that workers do not share, such as the clock or a file")
    if not is_setting or not causes:
        causes.append(
            "the model or the loss changes it in place, from the rows that it sees; keep such a value in a buffer, and "
            "change that without .data"
        )
    return "; or else ".join(causes)
