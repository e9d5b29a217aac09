"""The training settings that suit the data and the encoder."""

import math
from typing import Any

import pyarrow.compute as pc

import jagline as jl
from jagline.recipes import Training
from jagline.recipes.bertsum._model import SentenceScorer
from jagline.recipes.bertsum._options import Options

_CUE_RATE = 1e-2


def training_defaults(train: jl.Store, options: Options, width: int) -> Training:
    rows = len(train)
    tokens = sum(pc.sum(pc.list_value_length(batch["tokens"])).as_py() or 0 for batch in train.batches(["tokens"]))
    documents = min(max(math.sqrt(rows) / 8, 4), 32)
    most_tokens = 8192 * 384 // width  # about 6 GB of activations
    return Training(
        optimizer="adamw",
        lr=_head_rate(options, width) if options.freeze else min(0.02 / width, 1e-3),
        weight_decay=0.01,
        schedule="linear",
        warmup=0.06,
        clip=1.0,
        token_budget=min(math.ceil(documents * tokens / rows), most_tokens),
        epochs=min(max(math.ceil(12_000 / rows), 3), 20),
        valid_every_epochs=1 if rows < 2000 else 0.5 if rows < 50_000 else 0.1,
        patience=3,
    )


def _head_rate(options: Options, width: int) -> float:
    return min((0.8 if options.head == "linear" else 0.08) / width, 1e-2)


def parameter_groups(model: SentenceScorer, rate: float, options: Options, width: int) -> list[dict[str, Any]]:
    """The head and the cues start from nothing, so they need larger steps than the encoder."""
    head_rate = options.head_lr or (rate if options.freeze else max(rate, _head_rate(options, width)))
    groups: list[dict[str, Any]] = [] if options.freeze else [{"params": list(model.encoder.parameters())}]
    groups.append({"params": list(model.head.parameters()), "lr": head_rate})
    if model.cue_weights is not None:
        groups.append({"params": [model.cue_weights], "lr": options.head_lr or max(rate, _CUE_RATE)})
    return groups
