"""`verify`: do one worker, several, and a killed and resumed job give the same weights?"""

import json
import os
import pickle
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from jagline._errors import JaglineError, WorkerError, require_count
from jagline._messages import quietly, say
from jagline.cluster.spawning._payload import dumps
from jagline.tables._embedding import split_tables
from jagline.tools._slicing import FirstStep, InEvaluationMode, dependence_on_slices
from jagline.training._callbacks import Event
from jagline.training._drift import DRIFTED
from jagline.training._fit import fit
from jagline.training._forward import call_model
from jagline.training._options import Batching, Logging, Validation

Digests = dict[int, dict[str, str]]  # of each tensor, after each number of steps

_UNSEEDED = (
    "the model, loss, transform or dataset draws from a generator that fit does not seed, or reads the clock or other "
    "outside state. Draw from the global generators of torch, numpy or random in a model, and from ctx.rng "
    "in a transform"
)
_CARRIED = (
    "something is carried from one slice to the next outside the parameters and buffers, such as a generator of your "
    "own, a counter or a cache. Keep it in a buffer, or derive it from the batch or from ctx"
)
_UNSAVED = (
    "something that changes during training is not in the model's or the optimiser's state_dict, or in a hook's, such "
    "as a counter, a buffer with persistent=False, or a schedule or callback that counts its own calls"
)
# These say where and how a real job runs, which verify decides for itself.
_IGNORED = (
    "out",
    "exact",
    "resume",
    "checkpoint_every",
    "logging",
    "recovery",
    "cluster",
    "attachments",
)
_NOT_IN_A_FIRST_STEP = ("epochs", "valid", "validation", "metrics", "schedule", "callbacks", "hooks", "compile")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """True if all runs agreed. Otherwise: the run that differed first, the step (from 0), a tensor, and why.

    `slices` says if the objective depends on the number of slices, and why. That is no failure: BatchNorm does.
    """

    ok: bool
    checks: dict[str, bool]
    step: int | None = None
    parameter: str | None = None
    cause: str | None = None
    slices: str | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"{name}: {'same bits' if same else 'DIFFERS'}" for name, same in self.checks.items()]
        if self.ok:
            lines += [f"note: {self.slices}"] if self.slices else []
            return "\n".join([*lines, "verified: all runs agree with one worker, bit for bit"])
        return "\n".join(
            [*lines, f"first difference: step {self.step}, in {self.parameter}", f"likely cause: {self.cause}"]
        )


def verify(model: nn.Module, loss: Callable[..., Any], train: Any, *, workers: int = 2, **options: Any) -> Verdict:
    """Train copies of `model` for a few steps with `exact`, and compare every tensor after every step.

    The runs are: one worker, the same again, `workers` workers, and a job that is killed and resumed. `options` are
    those of `fit`; without `steps` or `epochs`, there are 6 steps. Callbacks and hooks run too, and the first step is
    also taken as one slice. The model itself is left as it is.
    """
    require_count("verify's workers", workers, least=2)
    options = {name: value for name, value in options.items() if name not in _IGNORED and value is not None}
    options |= {"model": model, "loss": loss, "train": train, "slices": options.get("slices") or max(4, workers)}
    if "epochs" not in options:
        options.setdefault("steps", 6)
    options["validation"] = replace(options.get("validation", Validation()), patience=None)
    with tempfile.TemporaryDirectory(prefix="jagline-verify-") as folder:
        trials = _Trials(Path(folder), dumps(options))
        expected = trials.run("one worker", 1)
        checks = [
            ("one worker again", _UNSEEDED, lambda name: trials.run(name, 1)),
            (f"{workers} workers", _CARRIED, lambda name: trials.run(name, workers)),
            ("killed and resumed", _UNSAVED, lambda name: trials.run_with_kill(name, workers, len(expected))),
        ]
        results = {}
        for name, cause, run in checks:
            found, drift = run(name), trials.drift
            difference = _first_difference(expected, found)
            if (
                difference is None and drift is not None
            ):  # worker 0, which alone is recorded, may be the one that is right
                difference = max(found, default=1) - 1, "the workers' copies"
            results[name] = difference is None
            if difference is not None:
                step, parameter = difference
                return Verdict(ok=False, checks=results, step=step, parameter=parameter, cause=drift or cause)
        tolerance = 1e-4 if options.get("precision", "float32") == "float32" else 3e-2
        slices = dependence_on_slices(model, trials.first_step, options["slices"], tolerance)
    return Verdict(ok=True, checks=results, slices=slices)


@dataclass
class _Trials:
    folder: Path
    pickled_options: bytes
    drift: str | None = None  # the error of a run that ended because its workers drifted apart

    def run(self, name: str, workers: int, *, kill_at: int | None = None) -> Digests:
        say(f"verify: {name}")
        record = self.folder / f"{name}.jsonl"
        options = pickle.loads(self.pickled_options)
        given = options.pop("callbacks", ())
        try:
            fit(
                **options,
                out=self.folder / name,
                workers=workers,
                exact=True,
                checkpoint_every=lambda step: step == kill_at,
                callbacks=[*([given] if callable(given) else given), _Recorder(record, kills=kill_at is not None)],
                logging=Logging(progress=False),
            )
        except JaglineError as error:
            if DRIFTED not in str(error):
                raise
            self.drift = str(error)[str(error).index(DRIFTED) :].splitlines()[0]
        return dict(json.loads(line) for line in record.read_text().splitlines())

    def first_step(self, slices: int, *, seed: int = 0, evaluating: bool = False) -> FirstStep:
        """The loss and the gradient's norm, on the first rows."""
        options = pickle.loads(self.pickled_options)
        options = {name: value for name, value in options.items() if name not in _NOT_IN_A_FIRST_STEP}
        batching = replace(options.get("batching", Batching()), weights=None, shuffle_shards=None)
        options |= {"slices": slices, "seed": seed, "steps": 1, "shuffle": False, "batching": batching}
        if evaluating:
            options["forward"] = InEvaluationMode(options.get("forward", call_model))
        with tempfile.TemporaryDirectory(dir=self.folder) as out, quietly():
            (line,) = fit(**options, out=out, logging=Logging(progress=False)).history
        return FirstStep(line.get("loss") or 0, line["gradient_norm"] or 0)

    def run_with_kill(self, name: str, workers: int, steps: int) -> Digests:
        with suppress(WorkerError):
            self.run(name, workers, kill_at=steps // 2)
            raise JaglineError("verify could not kill its own job")
        return self.run(name, 1)


@dataclass(frozen=True)
class _Recorder:
    path: Path
    kills: bool  # the job, at its first checkpoint

    def __call__(self, event: Event) -> None:
        if self.kills and event.kind == "checkpoint":
            os.kill(os.getpid(), signal.SIGKILL)
        if event.kind != "step":
            return
        split = split_tables(event.model)
        digests = {
            name: xxhash.xxh3_64_hexdigest(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            for name, tensor in event.model.state_dict().items()
            if name not in split  # a split table shows in the other tensors a step later
        }
        with self.path.open("a") as file:
            print(json.dumps([event.step, digests]), file=file)


def _first_difference(expected: Digests, found: Digests) -> tuple[int, str] | None:
    for done, digests in expected.items():
        for name, digest in digests.items():
            if found.get(done, digests)[name] != digest:
                return done - 1, name
    return None
