"""What must stay the same for a run to go on, as JSON, and the differences when it has not."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import xxhash

from jagline._errors import JaglineError
from jagline._optimizers import kind_of
from jagline.cluster._trees import pack
from jagline.loading._batches import columns_of
from jagline.loading._dataset import DatasetSource
from jagline.loading._ragged import Ragged
from jagline.runs._checkpoints import plain_settings
from jagline.runs._weights import model_tensors, saved_name
from jagline.store._columns import Column
from jagline.training._feed import seed_dataset
from jagline.training._job import Job
from jagline.training._options import Attachments
from jagline.training._randomness import keeping_globals
from jagline.training._rates import rates_for
from jagline.training._schedules import Schedule, Scheduler
from jagline.training._shipped_hooks import Unfreeze, WeightAverage
from jagline.training._trainable import parameter_order, restoring_afterwards
from jagline.training.start._vocabulary import VOCABULARIES, vocabularies_of
from jagline.training.step._losses import WholeBatch

# The values of these settings in a run from before they were recorded.
UNRECORDED: dict[str, Any] = {"weights": None, "drop_last": False, "hooks": [], "whole_batch": False, "sampler": None}

_CPU = torch.device("cpu")
_SAMPLED_ROWS = 8


def describe(job: Job, attachments: Attachments) -> dict[str, Any]:
    """The content of `config.json`."""
    names = {id(parameter): saved_name(name) for name, parameter in job.model.named_parameters()}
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
            for name, tensor in model_tensors(job.model).items()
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
        "parameter_order": parameter_order(job.model, job.optimizer),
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
    with restoring_afterwards(job.model, job.optimizer):
        return rates_for(job).described() | {"every": job.schedule.every, "monitor": job.schedule.monitor}


def _hook_name(hook: Any) -> str:
    """A checkpoint finds a hook's state by its place, so the hooks must stay the same."""
    return repr(hook) if isinstance(hook, (Unfreeze, WeightAverage)) else getattr(hook, "__name__", type(hook).__name__)


def _plain_number(value: Any) -> Any:
    if isinstance(value, (np.generic, torch.Tensor)):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not")


def sample_datasets(job: Job, step: int) -> dict[str, Any]:
    """A Dataset has no fingerprint, so it is known by its types and by a few rows that are being read anyway."""
    samples = {}
    for name, plan, at in (("train", job.train, step), ("valid", job.valid, 0)):
        if plan is not None and isinstance(source := plan.source, DatasetSource):
            epoch, batch = plan.position(at)
            rows = plan.rows(*((epoch, batch) if batch or not at else plan.position(at - 1)))[:_SAMPLED_ROWS].tolist()
            first, second = _digest(source, rows), _digest(source, rows)
            columns = [asdict(column) for column in source.columns]
            samples[name] = {"columns": columns, "rows": rows, "digest": first if first == second else None}
    return samples


def dataset_differences(job: Job, samples: dict[str, Any]) -> Iterator[str]:
    """How the Datasets differ from a checkpoint's samples. Each also gets its saved column types, to spare a scan."""
    for name, plan in (("train", job.train), ("valid", job.valid)):
        source, sample = plan and plan.source, samples.get(name)
        if isinstance(source, DatasetSource) != (sample is not None):
            yield f"{name}: was a {'store' if sample is None else 'Dataset'}, and now is not"
        elif sample is not None and isinstance(source, DatasetSource):
            source.known_columns = tuple(map(Column.from_json, sample["columns"]))
            if sample["digest"] is not None and (digest := _digest(source, sample["rows"])) != sample["digest"]:
                yield f"{name}: the data's rows {sample['rows']} had the digest {sample['digest']}, now {digest}"


def _digest(source: DatasetSource, rows: list[int]) -> str | None:
    with keeping_globals(_CPU):
        seed_dataset(source, 0)
        try:
            batch = source.fetch(np.array(rows))
            if not isinstance(batch, (Mapping, Sequence, torch.Tensor, Ragged)):  # such as a batch of graphs
                batch = dict(columns_of(batch, "y") or vars(batch))
            return xxhash.xxh3_64_hexdigest(pack(batch).host.numpy().data)
        except (JaglineError, TypeError, RuntimeError):  # the types have changed, or the batch holds other objects
            return None
