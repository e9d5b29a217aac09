"""Small data and models that the engine's tests share. Workers import this module too."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import warm_python
from safetensors.torch import load_file
from torch import nn

import jagline as jl

IDS = 40
STEPS = 18  # three epochs of the `train` fixture, in batches of 20
BCE = nn.BCEWithLogitsLoss()


def rows(count, seed=0):
    generator = np.random.default_rng(seed)
    for number in range(count):
        ids = generator.integers(IDS, size=generator.integers(7)).tolist()
        x = generator.normal(size=3).astype(np.float32)
        label = float(x[0] + 0.4 * sum(1 if id % 2 else -1 for id in ids) + generator.normal() * 0.5 > 0)
        yield {"number": number, "ids": ids, "x": x, "user": f"u{number % 7}", "label": label}


def store(path, count, seed=0):
    return jl.write(path, rows(count, seed))


class Net(nn.Module):
    """With `noisy`, it has dropout and BatchNorm, so its result depends on the slices."""

    def __init__(self, *, noisy=False, seed=0, split=False):
        super().__init__()
        torch.manual_seed(seed)
        self.table = jl.Embedding(IDS, 4, split=split)
        middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
        self.layers = nn.Sequential(nn.Linear(7, 8, bias=not noisy), *middle, nn.Tanh(), nn.Linear(8, 1))

    def forward(self, batch):
        pooled = jl.nn.pool(self.table(batch["ids"]))
        return self.layers(torch.cat([pooled, batch["x"].to(pooled.dtype)], 1)).squeeze(1)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.02)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.3)


def plain_loop(model, loss, data, optimizer, *, steps, clip=None, schedule=None, seed=0, **size):
    """What `fit` must equal: whole batches, dense gradients and torch's own clipping."""
    loader, rate = jl.Loader(data, shuffle=True, seed=seed, **size), optimizer.param_groups[0]["lr"]
    for step in range(steps):
        batch = loader.batch_at(step)
        optimizer.param_groups[0]["lr"] = rate * (schedule(step, steps) if schedule else 1)
        optimizer.zero_grad()
        loss(model(batch), batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model


def plain_steps(model, train, *optimizers):
    """Yields the number of steps done."""
    for step, batch in enumerate(map(jl.Loader(train, 20, shuffle=True).batch_at, range(STEPS)), 1):
        model.zero_grad()
        mean_bce(model(batch), batch).backward()
        for optimizer in optimizers:
            optimizer.step()
        yield step


def mean_bce(output, batch):
    return BCE(output, batch["label"].to(output.dtype))


def weights(source):
    return source.state_dict() if isinstance(source, nn.Module) else load_file(Path(source) / "model.safetensors")


def assert_same_bits(first, second):
    assert_close(first, second, 0)


def assert_close(first, second, tolerance):
    torch.testing.assert_close(dict(weights(first)), dict(weights(second)), rtol=0, atol=tolerance)


class Crash(BaseException):
    """Ends a job as a kill would: `fit` saves a checkpoint only for an `Exception`."""


def crash_after(step, kind="step"):
    def callback(event):
        if event.kind == kind and event.step == step:
            raise Crash

    return callback


def logged_steps(run):
    return [json.loads(line)["step"] for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def start_python(code, folder, *arguments):
    """A Python process that can import this module, with its standard error in `folder / "stderr"`."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    with (folder / "stderr").open("w") as errors:
        return warm_python.Popen(
            [sys.executable, "-c", code, *map(str, arguments)], cwd=folder, env=environment, stderr=errors
        )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(0.01)
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_once(marker, number=signal.SIGKILL):
    """Send this process a signal, unless that was done before."""
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), number)
