"""Training on a GPU through `jagline train`, beside hand-written loops: DeepFM, and the three jobs on ragged data.

DeepFM is that of ctr.py, and all is float32 without TF32. jagline's rate is the median of its log's lines after
the first, so it includes loading from a store. The other methods have their batches on the GPU beforehand.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from _page import publish
from _ragged_jobs import JOBS, RaggedJob, made_up_log
from ctr import DIM, FIELDS, Step, deepfm, hidden_layers, stepping
from pyarrow import parquet
from torch import Tensor, nn

import jagline as jl
from jagline.cli import main as jagline

DEVICE, ROWS = "cuda", 16 * 65_536
STEPS, LOG_EVERY, HELD_BATCHES, ROUNDS = (400, 1500), 100, 8, 6  # more steps where they are quick
WORKLOADS = ["1000000:1024", "1000000:8192", "1000000:65536", "40000000:8192", "40000000:65536"]
COMPILED, EAGER, DENSE_PART = "`--compile`", "`--no-compile`", "The dense part"
LOOPS = {"Loop, sparse": True, "Loop, dense": False}


def command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        assert jagline(list(map(str, arguments))) == 0, errors.getvalue()
    assert "without CUDA graphs" not in errors.getvalue(), errors.getvalue()


def packed_store(folder: Path, table_rows: int) -> Path:
    if not (store := folder / f"store-{table_rows}").exists():
        generator = np.random.default_rng(0)
        columns = {f"f{field}": (generator.zipf(1.1, ROWS) - 1) % (table_rows // FIELDS) for field in range(FIELDS)}
        labels = generator.random(ROWS) < 0.2 + 0.2 * (columns["f0"] % 2)
        parquet.write_table(pa.table(columns | {"label": labels}), log := folder / f"{table_rows}.parquet")
        command("pack", "ctr", log, "--out", store, "--hash-buckets", table_rows, "--categorical", ",".join(columns))
    return store


def jagline_rate(recipe: str, train: Path, options: str, batch_size: int, flag: str) -> float:
    steps = STEPS[flag == "--compile" and batch_size < 10_000]
    with tempfile.TemporaryDirectory() as run:
        size = ["--batch-size", batch_size, "--steps", steps, "--checkpoint-every", steps, "--log-every", LOG_EVERY]
        command("train", recipe, "--train", train, "--out", run, "--device", DEVICE, *size, *options.split(), flag)
        history = jl.Run(run).history
        assert ("replayed as CUDA graphs" in Path(run, "logs", "worker-0.log").read_text()) == (flag == "--compile")
    assert history[-1]["loss"] < history[0]["loss"] and not any(line["skipped"] for line in history)
    return statistics.median(line["rows_per_second"] for line in history[1:])


def hand_written(table_rows: int, *, sparse: bool) -> Step:
    layers, tables = hidden_layers(), nn.ModuleList(nn.Embedding(table_rows, dim, sparse=sparse) for dim in (DIM, 1))
    for table in tables:
        nn.init.normal_(table.weight, std=0.01)
    optimizers = (torch.optim.Adagrad(module.parameters()) for module in (layers, tables))
    return stepping(lambda ids: deepfm(layers, *(table(ids) for table in tables)), *optimizers)


def dense_part(batch_size: int) -> Step:
    """The hidden layers with the gradient of their input, as a CUDA graph: the most that any method can do."""
    layers, inputs = hidden_layers(), torch.randn(batch_size, FIELDS * DIM, requires_grad=True)
    weights, labels = list(layers.parameters()), torch.ones(batch_size)
    squares = [torch.zeros_like(weight) for weight in weights]

    def step() -> None:
        loss = nn.functional.binary_cross_entropy_with_logits(layers(inputs).squeeze(1), labels)
        gradients = torch.autograd.grad(loss, [*weights, inputs])[:-1]
        with torch.no_grad():
            torch._foreach_addcmul_(squares, gradients, gradients)
            torch._foreach_addcdiv_(weights, gradients, torch._foreach_add(torch._foreach_sqrt(squares), 1e-10), -0.01)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda ids, labels, alive=step: graph.replay()


def peer_rate(make: Callable[[], Step], store: Path, batch_size: int) -> float:
    batches = map(jl.Loader(store, batch_size, shuffle=True).batch_at, range(HELD_BATCHES))
    held: list[tuple[Tensor, Tensor]] = [
        (batch["index"].values.view(-1, FIELDS).cuda(), batch["label"].float().cuda()) for batch in batches
    ]
    with torch.device("cuda"):
        step = make()
    return rate_of(step, held, batch_size)


def padded_loop_rate(job: RaggedJob, log: np.ndarray) -> float:
    model = job.model().to(DEVICE)
    optimizer = job.optimizer(model.parameters())

    def step(batch: dict[str, Tensor]) -> None:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()

    batches = islice(job.batches(log, job.batch_size), HELD_BATCHES)
    held = [({name: torch.tensor(column).to(DEVICE) for name, column in batch.items()},) for batch in batches]
    return rate_of(step, held, job.batch_size)


def rate_of(step: Callable[..., None], held: Sequence[tuple[Any, ...]], batch_size: int) -> float:
    rates, wait = [], torch.get_device_module(DEVICE).synchronize
    for _ in range(ROUNDS):
        wait()
        started = time.perf_counter()
        for arguments in [*held] * 3:
            step(*arguments)
        wait()
        rates.append(3 * len(held) * batch_size / (time.perf_counter() - started))
    return statistics.median(rates[1:])


def ragged_row(name: str, folder: Path) -> list[str]:
    job, log = JOBS[name], made_up_log()
    options = job.options + ("" if name == "ctr" else " --valid-every-epochs 1000")  # the others hold rows out
    ours = partial(jagline_rate, name, job.write(log, folder), options, job.batch_size)
    compiled, eager, loop = ours("--compile"), ours("--no-compile"), padded_loop_rate(job, log)
    print(name, round(compiled), round(eager), round(loop), flush=True)
    rates = (f"{rate / 1e6:.3f}" for rate in (compiled, eager, loop))
    return [f"`{name}`", f"{job.batch_size:,}", *rates, f"{compiled / loop:.1f}"]


def methods(store: Path, table_rows: int, batch_size: int) -> dict[str, Callable[[], float]]:
    ours = partial(
        jagline_rate, "ctr", store, "--model deepfm --dropout 0 --embedding-l2 0", batch_size
    )  # as in the loops
    spare = 2 * FIELDS  # the recipe's rows for missing and unknown values
    peers = {name: partial(hand_written, table_rows + spare, sparse=sparse) for name, sparse in LOOPS.items()}
    peers[DENSE_PART] = partial(dense_part, batch_size)
    timed = {name: partial(peer_rate, make, store, batch_size) for name, make in peers.items()}
    return {COMPILED: partial(ours, "--compile"), EAGER: partial(ours, "--no-compile")} | timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", default=[*WORKLOADS, *JOBS], help="TABLE_ROWS:BATCH_SIZE, or a ragged job's recipe"
    )
    parser.add_argument("--data", type=Path, help="keep the generated stores in this folder, for the next run")
    parser.add_argument("--write", action="store_true", help="put the result in docs/performance.md")
    chosen, rows = parser.parse_args(), []
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; millions of rows a second", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAGLINE_CACHE"] = folder
        for table_rows, batch_size in (
            map(int, workload.split(":")) for workload in chosen.workloads if workload not in JOBS
        ):
            store = packed_store(chosen.data or Path(folder), table_rows)
            rates = {name: method() / 1e6 for name, method in methods(store, table_rows, batch_size).items()}
            print(
                table_rows, batch_size, json.dumps({name: round(rate, 2) for name, rate in rates.items()}), flush=True
            )
            best = max(rates[name] for name in LOOPS)
            ratios = f"{rates[COMPILED] / best:.1f}", f"{rates[COMPILED] / rates[DENSE_PART]:.0%}"
            rows.append([f"{table_rows:,}", f"{batch_size:,}", *(f"{rate:.2f}" for rate in rates.values()), *ratios])
        ragged = [ragged_row(name, Path(folder)) for name in chosen.workloads if name in JOBS]
    if rows:
        header = ["Table rows", "Batch", *rates, "`--compile` over the best loop", "And over the dense part"]
        publish("gpu", header, rows, write=chosen.write)
    if ragged:
        header = ["Job", "Batch", COMPILED, EAGER, "A padded loop", "`--compile` over the loop"]
        publish("gpu-ragged", header, ragged, write=chosen.write)


if __name__ == "__main__":
    main()
