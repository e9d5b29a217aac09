"""Each task's loss, from the model's output."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import jagline as jl
from jagline.recipes.narrative._design import Design
from jagline.recipes.narrative._graph import RELATIONS
from jagline.recipes.narrative._packing import UNLABELLED

Output = Mapping[str, Tensor]

_LARGEST_WEIGHT = 10.0


def loss_for(design: Design, train: jl.Store) -> Callable[[Output, Any], Any]:
    if design.reading.task == "link":
        return partial(_link_loss, weights=_relation_weights(design, train))
    return _sentiment_loss if design.reading.task == "sentiment" else _label_loss


def labelled(output: Output) -> tuple[Tensor, Tensor]:
    """The logits and labels of the nodes that have labels."""
    known = output["labels"][:, 0] != UNLABELLED
    return output["logits"][known].float(), output["labels"][known].float()


def _label_loss(output: Output, batch: Any) -> Tensor:
    return functional.binary_cross_entropy_with_logits(*labelled(output), reduction="none")


def _sentiment_loss(output: Output, batch: Any) -> Tensor:
    return functional.cross_entropy(*labelled(output), reduction="none")


def _link_loss(output: Output, batch: Any, weights: Tensor) -> jl.Loss:
    logits = output["logits"].float()
    own = weights.to(logits.device)[output["relations"]]
    total = functional.binary_cross_entropy_with_logits(logits, output["labels"].float(), own, reduction="sum")
    return jl.Loss(total, own.sum())


def _relation_weights(design: Design, train: jl.Store) -> Tensor:
    """Rare relations count for more, by the root of their rarity: the rarity itself lets a few edges steer a step."""
    counts, most_edges = np.zeros(len(RELATIONS)), 0
    for batch in train.batches(["edges"]):
        counts += np.bincount(batch["edges"].flatten().flatten().to_numpy()[1::3], minlength=len(RELATIONS))
        most_edges = max(most_edges, np.diff(batch["edges"].offsets.to_numpy()).max(initial=0))
    if design.hide * most_edges + 1e-9 < 1:
        raise jl.JaglineError(
            f"the largest training graph has {most_edges} edges, so --hide {design.hide} hides none; "
            "give longer stories, or raise --hide"
        )
    return torch.tensor(np.sqrt(counts.max() / counts.clip(min=1)).clip(max=_LARGEST_WEIGHT), dtype=torch.float32)
