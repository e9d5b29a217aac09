"""The training settings that suit the stories and the encoder."""

import math
from typing import Any

import jagline as jl
from jagline.recipes import Training
from jagline.recipes.narrative._design import Design
from jagline.recipes.narrative._model import StoryModel
from jagline.recipes.narrative._options import Options
from jagline.recipes.narrative._packing import count_entries

_SCORING_NODES = 1024


def training_defaults(design: Design, train: jl.Store) -> Training:
    nodes = count_entries(train, "line")
    # Larger sets take larger steps; small ones are gone through more often, to reach a useful number of steps.
    step_nodes = (192 if design.freeze else 72) * min(8.0, max(1.0, math.sqrt(nodes / 15_000)))
    batch_size = max(1, round(step_nodes * len(train) / nodes))
    steps = math.ceil(len(train) / batch_size)
    usual = 12 if design.freeze else 2
    return Training(
        optimizer="adamw",
        lr=1e-3,
        weight_decay=0.01,
        schedule="linear",
        warmup=0.06,
        clip=1.0,
        batch_size=batch_size,
        epochs=max(min(usual, math.ceil(20_000 / steps)), math.ceil(200 / steps)),
        valid_every_epochs=min(max(steps, 25), 2000) / steps,
        valid_batch_size=scoring_batch(train),
        patience=5 if design.freeze else 3,
    )


def scoring_batch(store: Any) -> int:
    """How many of the store's stories to score at once."""
    return max(1, round(_SCORING_NODES * len(store) / count_entries(store, "line")))


def parameter_groups(model: StoryModel, rate: float, *, options: Options, width: int) -> list[dict[str, Any]]:
    encoder_factor = options.encoder_lr_factor or min(0.2, 0.2 * (384 / width) ** 2)
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for name, parameter in trained if name.startswith("reader.") == in_encoder], "lr": own}
        for in_encoder, own in ((False, rate), (True, rate * encoder_factor))
    ]
    return [group for group in groups if group["params"]]
