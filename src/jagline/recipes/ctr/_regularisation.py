"""`--embedding-l2`: the whole-table term for small tables, and an estimate from the touched rows for large ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import jagline as jl
from jagline.features import Features
from jagline.recipes.ctr._model import ClickModel, Penalised

LARGEST_WHOLE = 1 << 20  # weights in the tables; above this, reading them all would cost more than the step


def regularise(model: ClickModel, strength: float, features: Features, batch_size: int) -> None:
    if not strength:
        return
    if sum(table.weight.numel() for table in model.tables) <= LARGEST_WHOLE:
        model.whole_table_l2 = strength
        return
    # A row decays only in the steps that touch it, so its strength is divided by the chance that a step does.
    touched = -np.expm1(-features.row_frequencies() * batch_size)
    for table in model.tables:
        table.row_decay = torch.from_numpy(strength / touched).float()


def penalised_loss(output: Any, batch: Mapping[str, Any], loss: Any) -> jl.Loss:
    """`loss` plus the model's penalty, which thus counts once in a step's mean, however many slices share it."""
    if not isinstance(output, Penalised):
        return loss(output, batch)
    total, count = loss(output.logits, batch)
    return jl.Loss(total + output.penalty * count, count)
