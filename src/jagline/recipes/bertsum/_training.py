"""What `fit` is given for a summariser."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

import jagline as jl
from jagline.recipes import Data, Encoder, Setup, Splits, Training, say
from jagline.recipes.bertsum._layout import Layout
from jagline.recipes.bertsum._model import LOSSES, SentenceScorer
from jagline.recipes.bertsum._options import Options, Packing, Reading
from jagline.recipes.bertsum._packer import VERSION, Packer
from jagline.recipes.bertsum._rouge import rouge_for
from jagline.recipes.bertsum._rows import MODEL_COLUMNS
from jagline.recipes.bertsum._scorer import SCORING_BATCH, save_count
from jagline.recipes.bertsum._selection import choose_count, scored_documents, summaries
from jagline.recipes.bertsum._stores import (
    ENCODER,
    checked_stores,
    encoder_folder,
    following,
    for_training,
    inheriting,
    open_splits,
    run_setup,
)

_CUE_RATE = 1e-2
_CHOOSING_DOCUMENTS = 2000


def prepare(data: Data, options: Options) -> Setup:
    earlier = data.resumed or data.init
    stores = checked_stores(data.train, Reading.of(options))
    if data.init is not None:
        options = following(options, run_setup(data.init), f"--init {data.init.url or data.init.path}")
    elif stores:
        options = inheriting(options, stores[0].metadata)
    name = options.encoder or Encoder.DEFAULT
    encoder = Encoder(name if earlier is None else encoder_folder(earlier.path))
    packer = Packer(Packing.of(options), Layout.of(encoder, options.max_tokens))
    splits = open_splits(data, Reading.of(options), packer)
    train = for_training(splits.train, packer.packing, data.train)
    width = encoder.config.hidden_size

    def first_model() -> SentenceScorer:
        network = encoder.model(pretrained=earlier is None)  # otherwise that run's weights replace these
        return SentenceScorer(network, options, marker_last=packer.layout.marker_last)

    return Setup(
        build_model=first_model,
        loss=LOSSES[options.targets],
        train=train,
        valid=splits.valid,
        test=splits.test,
        train_in_full=splits.train,
        metrics=[partial(_validation_scores, options=options)],
        batching=jl.Batching(columns=[*MODEL_COLUMNS, options.targets], length_column="tokens", group_by_length=True),
        defaults=_defaults(train, options, width),
        files={ENCODER: encoder.saved_for(train)},
        settings={"version": VERSION, "encoder": name, "packing": asdict(packer.packing)},
        parameter_groups=partial(_parameter_groups, options=options, width=width),
        finish=None
        if options.sentences
        else partial(_settle_count, splits=splits, options=options, device=data.device),
    )


def _defaults(train: jl.Store, options: Options, width: int) -> Training:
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


def _parameter_groups(model: SentenceScorer, rate: float, options: Options, width: int) -> list[dict[str, Any]]:
    """The head and the cues start from nothing, so they need larger steps than the encoder."""
    head_rate = options.head_lr or (rate if options.freeze else max(rate, _head_rate(options, width)))
    groups: list[dict[str, Any]] = [] if options.freeze else [{"params": list(model.encoder.parameters())}]
    groups.append({"params": list(model.head.parameters()), "lr": head_rate})
    if model.cue_weights is not None:
        groups.append({"params": [model.cue_weights], "lr": options.head_lr or max(rate, _CUE_RATE)})
    return groups


def _validation_scores(scores: jl.Ragged, columns: Mapping[str, Any], options: Options) -> dict[str, float]:
    """The loss is first, so it picks the best model: ROUGE on a few hundred documents is too noisy for that."""
    documents, rouge = list(scored_documents(columns, scores)), rouge_for(options.language)
    blocking = options.blocking == "trigram"
    count = options.sentences or choose_count(documents, rouge, blocking=blocking)[0]
    chosen = summaries(documents, count, blocking=blocking)
    loss = LOSSES[options.targets](scores, columns).mean().item()
    return {"loss": loss} | rouge.mean((document.reference for document in documents), chosen) | {"sentences": count}


def _settle_count(run: jl.Run, model: SentenceScorer, splits: Splits, options: Options, device: str) -> None:
    store, name = (splits.train, "training") if splits.valid is None else (splits.valid, "validation")
    usable = np.flatnonzero(
        np.concatenate([pc.not_equal(batch["reference"], "") for batch in store.batches(["reference"])])
    )
    most = _CHOOSING_DOCUMENTS if splits.valid is not None else _CHOOSING_DOCUMENTS // 10
    rows = usable[:: math.ceil(len(usable) / most)].tolist()
    scores = jl.predict(model, _Rows(store, rows), batch_size=SCORING_BATCH, device=device)
    documents = list(scored_documents(jl.take(store, rows), scores))
    count, tried = choose_count(documents, rouge_for(options.language), blocking=options.blocking == "trigram")
    save_count(run, count, tried)
    table = ", ".join(f"{number}: {score:.1f}" for number, score in tried.items())
    say(f"summaries have {count} sentence{'s' * (count > 1)}; ROUGE-1 on {len(rows):,} {name} documents was {table}")


class _Rows:
    """Some of a store's rows, as a Dataset."""

    def __init__(self, store: jl.Store, rows: list[int]) -> None:
        self._store, self._rows = store, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> int:
        return self._rows[index]

    def collate(self, rows: list[int]) -> dict[str, Any]:
        return jl.take(self._store, rows, columns=MODEL_COLUMNS)
