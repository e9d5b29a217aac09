"""What must stay the same for a run to go on, as JSON, and the differences when it has not."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from jagline.loading._dataset import DatasetSource
from jagline.runs._checkpoints import plain_settings
from jagline.runs._weights import model_tensors, saved_name
from jagline.training._job import Job
from jagline.training._options import Attachments
from jagline.training._rates import rates_for
from jagline.training._schedules import Schedule, Scheduler
from jagline.training._shipped_hooks import Unfreeze, WeightAverage
from jagline.training._trainable import parameter_order, restoring_afterwards
from jagline.training.objects._rehearsing import unchanged
from jagline.training.start._vocabulary import VOCABULARIES, vocabularies_of
from jagline.training.step._losses import WholeBatch
from jagline.util._errors import JaglineError
from jagline.util._optimizers import kind_of

# The values of these settings in a run from before they were recorded.
_UNRECORDED: dict[str, Any] = {"weights": None, "drop_last": False, "hooks": [], "whole_batch": False, "sampler": None}


def with_unrecorded(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's settings as this release would have recorded them."""
    found = _UNRECORDED | settings
    found["parameters"] = {saved_name(name): kind for name, kind in found["parameters"].items()}
    if isinstance(schedule := found["schedule"], dict) and schedule.get("every", "") is None:
        found["schedule"] = schedule | {"every": "validation" if schedule["type"] == "ReduceLROnPlateau" else "step"}
    return found


def describe(job: Job, attachments: Attachments) -> dict[str, Any]:
    """The content of `config.json`."""
    names = {id(parameter): name for name, parameter in job.parameters().items()}
    trained = {
        names[id(parameter)]: f", in group {number}"
        for number, group in enumerate(job.optimizer.param_groups)
        for parameter in group["params"]
        if parameter.requires_grad
    }
    settings = {
        "train": job.train.source.identity(),
        "valid": job.valid and job.valid.source.identity(),
        "parameters": {
            name: f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{trained.get(name, '')}"
            for name, tensor in (model_tensors(job.model) | job.parameters()).items()
        },
        "optimizer": {"type": kind_of(job.optimizer)}
        | {f"group {number}": plain_settings(group) for number, group in enumerate(job.optimizer.param_groups)},
        "batch_size": job.train.batch_size,
        "token_budget": job.train.token_budget,
        "length_column": job.train.length_column,
        "group_by_length": job.batching.group_by_length,
        "shuffle_shards": job.batching.shuffle_shards,
        "shards": job.train.by_shards and job.train.by_shards.layout,
        "weights": job.train.by_weight and job.train.by_weight.identity,
        "drop_last": job.train.drop_last,
        "sampler": job.train.sampler_identity,
        "valid_sampler": job.valid and job.valid.sampler_identity,
        "schedule": _described_schedule(job),
        "hooks": [_hook_name(hook) for hook in job.hooks],
        "whole_batch": isinstance(job.loss, WholeBatch),
        "first_metric": next(
            (each.given if isinstance(each.given, str) else "a function" for each in job.metrics), None
        ),
        "best": job.validation.best,
        "direction": job.validation.direction,
    } | {name: getattr(job, name) for name in ("seed", "shuffle", "exact", "clip", "precision", "target")}
    config: dict[str, Any] = {
        "settings": settings,
        "attached": dict(attachments.settings),
        "files": list(attachments.files),
        "parameter_order": parameter_order(job.parameters(), job.optimizer),
        "patience": job.validation.patience,
        VOCABULARIES: vocabularies_of(job),
    }
    store = None if isinstance(job.train.source, DatasetSource) else job.train.source.store
    config["train_store"] = None if store is None else str(store.url or store.path)
    try:
        return json.loads(json.dumps(config, default=_plain_number))
    except (TypeError, ValueError) as error:
        raise JaglineError(f"attached settings must be JSON values: {error}") from error


def differences(saved: Any, given: Any, name: str = "") -> Iterator[str]:
    """A line for each setting that differs.

    A key that only one side has is no difference, so that later versions can add settings. But a parameter or an
    optimiser's group that only one side has is one.
    """
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        for key in dict.fromkeys([*saved, *given]):
            if (key in saved and key in given) or name in ("parameters.", "optimizer."):
                yield from differences(saved.get(key), given.get(key), f"{name}{key}.")
    elif saved != given:
        yield f"{name.removesuffix('.')}: was {json.dumps(saved)}, now {json.dumps(given)}"


def _described_schedule(job: Job) -> Any:
    if not isinstance(job.schedule, Scheduler):
        return job.schedule and (asdict(job.schedule) if isinstance(job.schedule, Schedule) else "a function")
    with restoring_afterwards(job.parameters(), job.optimizer), unchanged(job.reach()):
        return rates_for(job).described()


def _hook_name(hook: Any) -> str:
    """A checkpoint finds a hook's state by its place, so the hooks must stay the same."""
    return repr(hook) if isinstance(hook, (Unfreeze, WeightAverage)) else getattr(hook, "__name__", type(hook).__name__)


def _plain_number(value: Any) -> Any:
    if isinstance(value, (np.generic, torch.Tensor)):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not")
