"""Recognising a Dataset, which has no fingerprint: by the rows that it holds in memory, and by a sample of its rows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from jagline.loading import _progress
from jagline.loading._dataset import DatasetSource
from jagline.loading._plan import Plan
from jagline.store._columns import Column
from jagline.training._feed import digest_of, seed_dataset
from jagline.training._job import Job
from jagline.training.objects._described import data_digests
from jagline.training.objects._generators import OwnGenerators
from jagline.training.objects._reach import Reach
from jagline.training.objects._rehearsing import rehearsing, unchanged
from jagline.training.objects._saved import restore

_GROUPS, _GROUP_ROWS = 8, 8
_SECONDS = 0.5  # after which no further group of rows is read


def _datasets(job: Job) -> Iterator[tuple[str, Plan, DatasetSource]]:
    for name, plan in (("train", job.train), ("valid", job.valid)):
        if plan is not None and isinstance(plan.source, DatasetSource):
            yield name, plan, plan.source


def digests_in_memory(job: Job) -> dict[str, str]:
    digests = (data_digests(name, source.user_parts[0]) for name, _, source in _datasets(job))
    return {path: digest for found in digests for path, digest in found.items()}


def sample_datasets(job: Job, step: int) -> dict[str, Any]:
    """For a checkpoint. The training rows are from the rest of the epoch, which a resume has to read anyway."""
    samples: dict[str, Any] = {}
    for name, plan, source in _datasets(job):
        groups, deadline, reach = [], time.monotonic() + _SECONDS, _reach_of(source)
        is_under_way = name == "train" and step < job.length.after(step)
        epoch, first = plan.position(step if is_under_way else max(step - 1, 0) if name == "train" else 0)
        for rows in _spread(plan, epoch, first if is_under_way else 0):
            digest = _digest(source, reach, rows)
            groups.append({"rows": rows, "digest": digest if digest == _digest(source, reach, rows) else None})
            if time.monotonic() > deadline:
                break
        samples[name] = {"columns": [asdict(column) for column in source.columns], **groups[0], "more": groups[1:]}
    return samples


def _spread(plan: Plan, epoch: int, first: int) -> list[list[int]]:
    """Groups of rows, each of which is spread over the epoch's batches from `first` on."""
    places = np.linspace(first, plan.steps_in(epoch), _GROUPS * _GROUP_ROWS, endpoint=False)
    batches = ((plan.rows(epoch, int(place)), place % 1) for place in places)
    rows = list(dict.fromkeys(int(batch[int(share * len(batch))]) for batch, share in batches))
    groups = -(-len(rows) // _GROUP_ROWS)
    return [rows[start::groups] for start in range(groups)]


def data_differences(job: Job, samples: dict[str, Any], state: dict[str, Any]) -> list[str]:
    """How the Datasets differ from a checkpoint's samples. Each also gets its saved column types, to spare a scan."""
    found, datasets = [], {name: source for name, _, source in _datasets(job)}
    for name in datasets.keys() ^ samples.keys():
        found.append(f"{name}: was a {'Dataset' if name in samples else 'store'}, and now is not")
    with _as_saved(job, state if datasets else {}):
        for name in datasets.keys() & samples.keys():
            source, reach = datasets[name], _reach_of(datasets[name])
            source.known_columns = tuple(map(Column.from_json, samples[name]["columns"]))
            for group in (samples[name], *samples[name].get("more", ())):
                if group["digest"] is not None and (now := _digest(source, reach, group["rows"])) != group["digest"]:
                    found.append(f"{name}: the data's rows {group['rows']} had the digest {group['digest']}, now {now}")
                    break
    return sorted(found)


@contextmanager
def _as_saved(job: Job, state: dict[str, Any]) -> Iterator[None]:
    """In the block, the data sets have the state that training had given them."""
    if not state:
        yield
        return
    with rehearsing(job.reach(with_weights=True), torch.device("cpu")):
        restore(job.reach(), state, torch.device("cpu"))
        yield


def _reach_of(source: DatasetSource) -> Reach:
    return Reach(("data", "data", part) for part in source.user_parts)


def _digest(source: DatasetSource, reach: Reach, rows: list[int]) -> str | None:
    with unchanged(reach), _progress.at(0, 0, 1):
        try:
            seed_dataset(source, 0)
            OwnGenerators(reach.holders, from_own_state=False).seed(0)
            return digest_of(source.fetch(np.array(rows)))
        except Exception:  # the types have changed, or a row cannot be read, which training will report
            return None
