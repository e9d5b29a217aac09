"""Training DeepFM through `jagline train ctr`, beside its peers.

39 fields of Zipf(1.1) ids in 1,000,000 table rows of width 16, a wide part, the FM term, hidden layers of 256 and 128,
Adagrad, batches of 1,024, all cores. The job is timed bare, and with the recipe's default dropout and L2; the
peers then have the same dropout, but no L2.

jagline's rate is read from its log, so it includes loading from its store. The peers take the same ids from memory, and
share its process, and so its hint to the allocator. A peer that is not installed is left out. DeepCTR-Torch calls out
when it is imported, so it runs only where there is no network.
"""

import contextlib
import importlib.util
import io
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from _page import options, publish, ratio, rounded, take_turns
from _timing import best_product_rate
from torch import Tensor, nn

import jagline as jl
from jagline.cli import main as jagline
from jagline.formats import write_table

FIELDS, DIM, TABLE_ROWS, BATCH_SIZE, WARM_UP, STEPS = 39, 16, 1_000_000, 1024, 20, 100
DROPOUTS = {"Bare": 0.0, "Defaults": 0.2}
SETTLING_SECONDS = 0.4  # for each million rows: the system's clearing up after a run would slow the next method
PER_FIELD = TABLE_ROWS // FIELDS

Step = Callable[[Tensor, Tensor], None]


def hidden_layers(dropout: float = 0) -> nn.Module:
    first, second = ([nn.Linear(*sizes), nn.ReLU(), nn.Dropout(dropout)] for sizes in ((FIELDS * DIM, 256), (256, 128)))
    return nn.Sequential(*first, *second, nn.Linear(128, 1))


def stepping(logits_of: Callable[[Tensor], Tensor], *optimizers: torch.optim.Optimizer) -> Step:
    def step(ids: Tensor, labels: Tensor) -> None:
        for optimizer in optimizers:
            optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits_of(ids), labels).backward()
        for optimizer in optimizers:
            optimizer.step()

    return step


def deepfm(layers: nn.Module, vectors: Tensor, weights: Tensor) -> Tensor:
    pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
    return layers(vectors.flatten(1)).squeeze(1) + pairs + weights.flatten(1).sum(1)


def limit() -> float:
    """Each hidden layer has three products a step. No method can go faster than these alone, at the best rate."""
    return best_product_rate() / (3 * 2 * (FIELDS * DIM * 256 + 256 * 128))


def sparse_loop(dropout: float) -> Step:
    layers = hidden_layers(dropout)
    tables = nn.ModuleList(nn.Embedding(TABLE_ROWS, dim, sparse=True) for dim in (DIM, 1))
    for table in tables:
        nn.init.normal_(table.weight, std=0.01)
    offsets = torch.arange(FIELDS) * PER_FIELD
    optimizers = torch.optim.Adagrad(layers.parameters(), fused=True), torch.optim.Adagrad(tables.parameters())
    return stepping(lambda ids: deepfm(layers, *(table(ids + offsets) for table in tables)), *optimizers)


def fbgemm(dropout: float) -> Step:
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        ComputeDevice,
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    # Widths must be multiples of 4, so the wide weight rides in the same row as the vector.
    specs = [(PER_FIELD, DIM + 4, EmbeddingLocation.HOST, ComputeDevice.CPU)] * FIELDS
    tables = SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=EmbOptimType.EXACT_ADAGRAD)
    tables.init_embedding_weights_uniform(-0.02, 0.02)
    layers, offsets = hidden_layers(dropout), torch.arange(FIELDS * BATCH_SIZE + 1)

    def logits_of(ids: Tensor) -> Tensor:
        vectors, weights = tables(ids.T.reshape(-1), offsets).view(len(ids), FIELDS, -1).split([DIM, 4], 2)
        return deepfm(layers, vectors.contiguous(), weights)

    return stepping(logits_of, torch.optim.Adagrad(layers.parameters(), fused=True))


def deepctr_model(**settings: object) -> nn.Module:
    from deepctr_torch.inputs import SparseFeat
    from deepctr_torch.models import DeepFM

    columns = [SparseFeat(f"f{field}", PER_FIELD, DIM) for field in range(FIELDS)]
    return DeepFM(columns, columns, (256, 128), **settings)


def tuned_deepctr(dropout: float) -> Step:
    model = deepctr_model(l2_reg_linear=0, l2_reg_embedding=0, task="regression", dnn_dropout=dropout)
    return stepping(lambda ids: model(ids.float()).squeeze(1), torch.optim.Adagrad(model.parameters(), fused=True))


def stock_deepctr_rate(ids: Tensor, labels: Tensor, steps: int, dropout: float) -> float:
    """By its own `compile` and `fit`, with its defaults."""
    model, rows = deepctr_model(dnn_dropout=dropout), steps * BATCH_SIZE
    model.compile("adagrad", "binary_crossentropy")
    columns = {f"f{field}": ids[:rows, field].numpy() for field in range(FIELDS)}
    with contextlib.redirect_stdout(io.StringIO()):
        for _ in range(2):  # the first warms up
            started = time.perf_counter()
            model.fit(columns, labels[:rows].numpy(), batch_size=BATCH_SIZE, verbose=0)
    return rows / (time.perf_counter() - started)


def rechub(dropout: float) -> Step:
    """Its perceptron always has BatchNorm, and its wide part is a layer over the vectors."""
    from torch_rechub.basic.features import SparseFeature
    from torch_rechub.models.ranking import DeepFM

    features = [SparseFeature(f"f{field}", PER_FIELD, DIM) for field in range(FIELDS)]
    model = DeepFM(features, features, {"dims": [256, 128], "dropout": dropout, "activation": "relu"})

    def logits_of(ids: Tensor) -> Tensor:
        return model({feature.name: column for feature, column in zip(features, ids.T, strict=True)}).logit(1e-6)

    return stepping(logits_of, torch.optim.Adagrad(model.parameters(), fused=True))


def peer_rate(step: Step, ids: Tensor, labels: Tensor, steps: int) -> float:
    for number, rows in enumerate(torch.randperm(len(ids)).split(BATCH_SIZE)[: WARM_UP + steps]):
        if number == WARM_UP:
            started = time.perf_counter()
        step(ids[rows], labels[rows])
    return steps * BATCH_SIZE / (time.perf_counter() - started)


def jagline_rate(log: Path, table_rows: int, steps: int, dropout: float) -> float:
    flags = f"--hash-buckets {table_rows} --batch-size {BATCH_SIZE} --steps {WARM_UP + steps} --log-every {WARM_UP}"
    flags += " --model deepfm" if dropout else " --model deepfm --dropout 0 --embedding-l2 0"
    with (
        tempfile.TemporaryDirectory() as run,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        assert jagline(["train", "ctr", "--train", str(log), "--out", run, *flags.split()]) == 0, errors.getvalue()
        history = jl.Run(run).history
    os.sync()
    time.sleep(SETTLING_SECONDS * table_rows / TABLE_ROWS)
    return statistics.harmonic_mean([line["rows_per_second"] for line in history[1:]])


def peers(ids: Tensor, labels: Tensor, dropout: float) -> dict[str, Callable[[], float]]:
    def rate_of(step: Step, steps: int = STEPS) -> Callable[[], float]:
        return partial(peer_rate, step, ids, labels, steps)

    found = {}
    if importlib.util.find_spec("fbgemm_gpu"):
        found["FBGEMM fused tables"] = rate_of(fbgemm(dropout))
    found["A hand-written loop with `sparse=True`"] = rate_of(sparse_loop(dropout))
    if importlib.util.find_spec("deepctr_torch") and [name for _, name in socket.if_nameindex()] == ["lo"]:
        found["DeepCTR-Torch's model in a plain loop, fused Adagrad, no L2"] = rate_of(
            tuned_deepctr(dropout), STEPS // 4
        )
        found["DeepCTR-Torch's own `fit`, with its defaults"] = partial(
            stock_deepctr_rate, ids, labels, STEPS // 5, dropout
        )
    if importlib.util.find_spec("torch_rechub"):
        found["torch-rechub's model in a plain loop, fused Adagrad"] = rate_of(rechub(dropout), STEPS // 4)
    return found | {"The limit: the hidden layers' products alone, at the processor's best rate": limit}


def main() -> None:
    chosen = options(__doc__, rounds=9).parse_args()
    generator = np.random.default_rng(0)
    ids = (generator.zipf(1.1, (200_000, FIELDS)) - 1) % PER_FIELD
    labels = generator.random(len(ids)) < 0.2 + 0.2 * (ids[:, 0] % 2)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAGLINE_CACHE"], log = folder, Path(folder, "log.parquet")
        columns = {f"f{field}": np.char.add("v", ids[:, field].astype(str)) for field in range(FIELDS)}
        write_table(log, [columns | {"label": labels}])
        ours, large = "`jagline train ctr`", "`jagline train ctr` with 20,000,000 table rows"
        cells: dict[str, list[str]] = {}
        for dropout in DROPOUTS.values():
            sizes = {ours: TABLE_ROWS, large: 20 * TABLE_ROWS}
            methods = {name: partial(jagline_rate, log, rows, STEPS, dropout) for name, rows in reversed(sizes.items())}
            rates = take_turns(methods | peers(torch.tensor(ids), torch.tensor(labels).float(), dropout), chosen.rounds)
            for name, found in ({ours: rates[ours]} | rates).items():
                cells.setdefault(name, [name]).extend(
                    [rounded(found), "" if name == ours else ratio(rates[ours], found)]
                )
    header = ["Method", *(title for name in DROPOUTS for title in (f"{name}, rows/s", "jagline over it"))]
    publish("ctr", header, cells.values(), write=chosen.write)


if __name__ == "__main__":
    main()
