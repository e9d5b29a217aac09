"""Refusing an earlier run's table when its rows now stand for other ids.

`Features` marks its layout and its encoded rows with a lineage: a digest of each vocabulary that it grew from, oldest
first, and last of its own. A run records the last ones, and a run that starts from it must have one in each lineage.
"""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import Subset

from jagline.loading._dataset import DatasetSource
from jagline.loading._memory_store import MemoryStore
from jagline.runs._run import Run
from jagline.runs._storage import is_run
from jagline.store._store import Store
from jagline.training._job import Job
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike

VOCABULARIES = "vocabularies"  # the key in `config.json`


def vocabularies_of(job: Job) -> list[str]:
    """What a run records."""
    return sorted({lineage[-1] for lineage in _lineages(job)})


def refuse_other_vocabulary(job: Job, earlier: PathLike) -> None:
    """A file of weights, and a run of an earlier release, have recorded nothing and so pass."""
    lineages = _lineages(job)
    recorded = set(Run(earlier)._config.get(VOCABULARIES, ())) if lineages and is_run(earlier) else None
    if recorded and any(recorded.isdisjoint(lineage) for lineage in lineages):
        raise JaglineError(
            f"cannot start from {earlier}: these features are not the ones that it was trained with, nor grown from "
            "them, so its table's rows would stand for other ids. Keep that run's features with features.save(folder), "
            "and call Features.load(folder).grow(rows) in place of Features.fit(rows)"
        )


def _lineages(job: Job) -> list[Sequence[str]]:
    """From the training rows, whatever the model, and from each `FieldVectors`, whatever the rows are wrapped in."""
    source = job.train.source
    rows: Any = source.dataset if isinstance(source, DatasetSource) else source.store
    while isinstance(rows, Subset):
        rows = rows.dataset
    found = [getattr(getattr(module, "layout", None), "_lineage", None) for module in job.model.modules()]
    if isinstance(rows, (Store, MemoryStore)):
        found.append(rows.metadata.get("vocabulary_lineage"))
    return [lineage for lineage in found if lineage]
