"""`StepParts`, which both the step and its CUDA graphs are built from."""

from dataclasses import dataclass

from jagline.cluster._group import Group
from jagline.runs._layout import LossScale
from jagline.tables._tables import Tables
from jagline.training._job import Job
from jagline.training.step._model_state import Attributes, Buffers, Slicing
from jagline.training.step._objective import Objective
from jagline.training.step._padding_check import PaddingCheck
from jagline.util._durations import Stopwatch


@dataclass(frozen=True, kw_only=True)
class StepParts:
    """The objects that a step is built from. They last for the whole job, whatever a hook freezes or adds."""

    job: Job
    objective: Objective
    slicing: Slicing
    buffers: Buffers
    attributes: Attributes
    tables: Tables
    group: Group  # the workers, which serve their rows of split tables while they wait
    dense_group: Group  # the same workers, for dense gradients
    loss_scale: LossScale | None
    stopwatch: Stopwatch
    padding: PaddingCheck | None  # if ragged batches may be padded to fixed shapes
