"""`verify`: do one worker, several, a killed and resumed job, and a plain loop give the same weights?"""

import copy
import json
import math
import os
import pickle
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from jagline.cluster._group import Group
from jagline.cluster._pickling import dumps
from jagline.cluster._rendezvous import assign_devices
from jagline.cluster._status import Status
from jagline.loading import _progress
from jagline.loading._batches import to_device
from jagline.loading._progress import Stream, derive_seed, seed_globals, torch_seed
from jagline.remote._cache import temporary_folder
from jagline.runs._run import Run
from jagline.runs._weights import model_tensors
from jagline.tables._embedding import Embedding, local_tensors, split_tables
from jagline.training._callbacks import Event
from jagline.training._feed import Feed
from jagline.training._fit import fit
from jagline.training._job import make_job
from jagline.training._losses import autocast, without_logged
from jagline.training._optimizer import restoring_optimizer
from jagline.training._options import Batching, Logging, Validation
from jagline.training._state import DRIFTED
from jagline.training.objects._reach import Reach
from jagline.training.objects._watch import batch_norms, dry_run, undoing_changes
from jagline.util._errors import JaglineError, WorkerError, require_count
from jagline.util._messages import quietly, say
from jagline.util._optimizers import members_of

# --- The specification of `fit`: a plain PyTorch loop over the user's own objects.
#
# It shares with `fit` only the batches, the seeds, and the reading of what the loss returns.

_UNSET = ("batch_size", "token_budget", "epochs", "shuffle", "forward", "schedule", "clip", "transform")
_USUAL: dict[str, Any] = {"target": "label", "exact": False, "compile": False, "precision": "float32", "servers": 0}


class PlainLoop:
    """A plain training loop. `options` are `fit`'s, without validation, schedules, hooks and the like."""

    def __init__(self, options: dict[str, Any]) -> None:
        options = dict.fromkeys(_UNSET) | _USUAL | {"batching": Batching()} | options
        self._device = assign_devices(options.pop("device", "auto"), 1)[0]
        model = options["model"]
        self._tables = [
            each for each in model.modules() if isinstance(each, Embedding) or getattr(each, "sparse", 0) is True
        ]
        self.steps = 1 if self._tables else 3  # later steps would move the rows that a lazy Adam leaves
        self.is_possible = not split_tables(model) and options["precision"] != "float16"
        options["steps"] = self.steps
        self._job = make_job(**options)

    def first_difference(self, found: list[dict[str, Tensor]]) -> tuple[int, str] | None:
        """The first step and tensor where `fit`'s weights (`found`) differ from the loop's by more than rounding."""
        job = self._job
        with self._restoring_objects():
            start = {name: each.detach().to("cpu", copy=True) for name, each in model_tensors(job.model).items()}
            compared = {name: torch.tensor(True) for name in start}
            for step, theirs in enumerate(found):
                self._take_step(step, compared)
                ours = {name: each.detach().cpu() for name, each in model_tensors(job.model).items()}
                moved = sum(_square(ours[name], start[name], True) for name in compared)
                for name, where in compared.items():
                    if (
                        _square(ours[name], theirs[name], where)
                        > (30 * job.tolerance(self._device)) ** 2 * moved + 1e-14
                    ):
                        return step, name
        return None

    def _take_step(self, step: int, compared: dict[str, Tensor]) -> None:
        job, device = self._job, self._device
        epoch, number = job.train.position(step)
        feed = Feed(job.train, job.transform, job.seed, Group(device, Status()), total_steps=job.length.after)
        if (batch := feed.batch_of(job.train.rows(epoch, number), step, 0)) is None:
            return
        batch = to_device(batch, device)

        def closure() -> Tensor:
            job.optimizer.zero_grad()
            seed_globals(derive_seed(job.seed, Stream.MODEL, step, 0), device)
            with _progress.at(step, epoch, self.steps), autocast(job.precision, device):
                loss = self._loss(job.forward(job.model, batch), batch)
            if loss.requires_grad:
                loss.backward()
            self._finish_gradients(compared)
            return loss

        if isinstance(job.optimizer, torch.optim.LBFGS):
            job.optimizer.step(closure)
        elif closure().isfinite():
            job.optimizer.step()

    def _loss(self, output: Any, batch: Any) -> Tensor:
        reader = self._job.loss_reader()
        terms = reader.terms(reader.call(output, batch), batch, 1)
        means = [term for term in without_logged(terms).values() if term.count]
        return sum((total / count for total, count in means), torch.zeros((), device=self._device))

    def _finish_gradients(self, compared: dict[str, Tensor]) -> None:
        job = self._job
        is_torchs = all(type(each).__module__.startswith("torch.") for each in members_of(job.optimizer))
        takes_sparse = not is_torchs or any(
            isinstance(each, torch.optim.SparseAdam) for each in members_of(job.optimizer)
        )
        gradients = {name: each.grad.to_dense() for name, each in job.parameters().items() if each.grad is not None}
        tables = {id(table.weight): table for table in self._tables}
        size = sum(float(each.abs().square().sum()) for each in gradients.values()) ** 0.5
        for name, gradient in gradients.items():
            weight = job.parameters()[name]
            # Adam turns a gradient that is only rounding, such as a bias's before a BatchNorm, into a whole step.
            is_noise = (gradient != 0) & (gradient.abs() < 1e-7 * size)
            if (table := tables.get(id(weight))) is not None:
                touched = gradient.any(1, keepdim=True)
                is_noise = is_noise | ~touched
                gradient += getattr(table, "_whole_decay", 0) * weight.detach()
                if getattr(table, "row_decay", None) is not None:
                    gradient += table.row_decay[:, None] * weight.detach() * touched
            if name in compared:
                compared[name] = compared[name] & ~is_noise.cpu()
            if not (weight.grad is not None and weight.grad.is_sparse and takes_sparse):
                weight.grad = gradient
        if job.clip is not None:
            total = sum(float(each.abs().square().sum()) for each in gradients.values()) ** 0.5
            for weight in job.parameters().values():
                if weight.grad is not None:
                    weight.grad = weight.grad * min(1, job.clip / (total + 1e-6))

    @contextmanager
    def _restoring_objects(self) -> Iterator[None]:
        """Restore the user's model, optimiser and other objects after the block."""
        job = self._job
        home, was_training = next(iter(local_tensors(job.model))).device, job.model.training
        job.move_to(self._device)
        states = [(each.state, dict(each.state)) for each in members_of(job.optimizer)]
        try:
            for state, before in states:
                state.update({weight: copy.deepcopy(own) for weight, own in before.items()})
            with (
                dry_run(job.reach(with_weights=True), self._device),
                torch.enable_grad(),
                restoring_optimizer(job.parameters(), job.optimizer),
            ):
                if not was_training:
                    job.model.train()
                yield
        finally:
            for state, before in states:
                state.clear()
                state.update(before)
            job.move_to(home)


def _square(first: Tensor, second: Tensor, where: Any) -> float:
    if not (first.is_floating_point() and first.shape == second.shape):
        return 0.0
    return float(((first.double() - second.double()).nan_to_num(0, 0, 0) * where).square().sum())


# --- The trial runs and their comparison.

Digests = dict[int, dict[str, str]]  # of each tensor, after each number of steps

_CAUSE_UNSEEDED = (
    "the model, loss, transform or dataset draws from a generator that has no seed, or reads the clock or other "
    "outside state"
)
_CAUSE_CARRIED = (
    "something is carried from one slice to the next where fit cannot see it: in a library's object, say, or in a "
    "file. Keep it in an attribute or a buffer, or derive it from jl.progress()"
)
_CAUSE_UNSAVED = (
    "something that changes during training is kept where fit cannot see it: in a callback, a library's object or a "
    "file. Keep it in an attribute of the model or of a hook"
)
_PLAIN = "a plain loop"
_CAUSE_BAD_COPY = (
    "a copy of the job does not compute what your own objects do, so something in them is lost in pickling, such as "
    "what a __getstate__ leaves out"
)
# These say where and how a real job runs, which verify decides for itself.
_IGNORED = ("out", "exact", "resume", "checkpoint_every", "logging", "recovery", "cluster", "attachments")
_NOT_IN_A_PLAIN_LOOP = ("epochs", "valid", "validation", "metrics", "schedule", "callbacks", "hooks", "compile", "init")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """True if all runs agreed. Otherwise: the run that differed first, the step (from 0), a tensor, and why.

    `slices` says if the result depends on the number of slices, through BatchNorm or noise. That is no failure.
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
        lines = [f"{name}: {'same' if same else 'DIFFERS'}" for name, same in self.checks.items()]
        if self.ok:
            lines += [f"note: {self.slices}"] if self.slices else []
            plain = ", and with a plain loop up to rounding" if _PLAIN in self.checks else ""
            return "\n".join([*lines, f"verified: all runs agree with one worker, bit for bit{plain}"])
        return "\n".join(
            [*lines, f"first difference: step {self.step}, in {self.parameter}", f"likely cause: {self.cause}"]
        )


def verify(model: nn.Module, loss: Callable[..., Any], train: Any, *, workers: int = 2, **options: Any) -> Verdict:
    """Train copies of `model` for a few steps with `exact`, and compare every tensor after every step.

    The runs are: one worker, the same again, `workers` workers, and a job that is killed and resumed. `options` are
    those of `fit`; without `steps` or `epochs`, there are 6 steps. Callbacks and hooks run too. Last, the first steps
    are compared with a plain PyTorch loop over your own objects, which are then put back as they were.
    """
    require_count("verify's workers", workers, least=2)
    options = {name: value for name, value in options.items() if name not in _IGNORED and value is not None}
    options |= {"model": model, "loss": loss, "train": train, "slices": options.get("slices") or max(4, workers)}
    if "epochs" not in options:
        options.setdefault("steps", 6)
    options["validation"] = replace(options.get("validation", Validation()), patience=None)
    options.setdefault("seed", torch_seed() or 0)
    reach = Reach((name, "step", value) for name, value in options.items())
    with temporary_folder() as folder:
        trials = _TrialRuns(folder, dumps(options), reach)
        expected = trials.run("one worker", 1)
        checks = [
            ("one worker again", _CAUSE_UNSEEDED, lambda name: trials.run(name, 1)),
            (f"{workers} workers", _CAUSE_CARRIED, lambda name: trials.run(name, workers)),
            ("killed and resumed", _CAUSE_UNSAVED, lambda name: trials.run_with_kill(name, workers, len(expected))),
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
        plain = PlainLoop({name: value for name, value in options.items() if name not in _NOT_IN_A_PLAIN_LOOP})
        if plain.is_possible:
            say(f"verify: {_PLAIN}")
            difference = plain.first_difference(trials.weights_in_one_slice(plain.steps))
            results[_PLAIN] = difference is None
            if difference is not None:
                return Verdict(
                    ok=False, checks=results, step=difference[0], parameter=difference[1], cause=_CAUSE_BAD_COPY
                )
        return Verdict(ok=True, checks=results, slices=_dependence_on_slices(trials, options["slices"], reach))


def _dependence_on_slices(trials: "_TrialRuns", slices: int, reach: Reach) -> str | None:
    """A note if the result depends on the slices, through BatchNorm or noise. `fit` refuses any other dependence."""
    whole, cut = (trials.first_line(count) for count in (1, slices))
    if all(math.isclose(whole.get(key) or 0, cut.get(key) or 0, rel_tol=1e-3) for key in ("loss", "gradient_norm")):
        return None
    found = (
        f"the first loss is {whole.get('loss') or 0:.6g} with 1 slice, and {cut.get('loss') or 0:.6g} with {slices}. "
    )
    for name in batch_norms(reach):
        return (
            found
            + f"BatchNorm ({name.removeprefix('model.')}) takes its statistics from each slice, so keep their number"
        )
    return (
        found + "Dropout, or other noise in the model or the data, is drawn for each slice. That is like another seed"
    )


@dataclass
class _TrialRuns:
    folder: Path
    pickled_options: bytes
    reach: Reach  # the copies still share the globals of imported modules, which each run must find as they were
    drift: str | None = None  # the error of a run that ended because its workers drifted apart

    def run(self, name: str, workers: int, *, kill_at: int | None = None) -> Digests:
        say(f"verify: {name}")
        record = self.folder / f"{name}.jsonl"
        options = pickle.loads(self.pickled_options)
        given = options.pop("callbacks", ())
        try:
            self._fit(
                **options,
                out=self.folder / name,
                workers=workers,
                exact=True,
                checkpoint_every=lambda step: step == kill_at,
                callbacks=[
                    *([given] if callable(given) else given),
                    _DigestCallback(record, kills=kill_at is not None),
                ],
                logging=Logging(progress=False),
            )
        except JaglineError as error:
            if DRIFTED not in str(error):
                raise
            self.drift = str(error)[str(error).index(DRIFTED) :].splitlines()[0]
        return dict(json.loads(line) for line in record.read_text().splitlines())

    def weights_in_one_slice(self, steps: int) -> list[dict[str, torch.Tensor]]:
        """The model's tensors after each step of a run with one slice."""
        found = []

        def record(event: Event) -> None:
            if event.kind == "step":
                found.append(
                    {name: each.detach().to("cpu", copy=True) for name, each in model_tensors(event.model).items()}
                )

        self._first_steps("plain", slices=1, steps=steps, callbacks=[record])
        return found

    def first_line(self, slices: int) -> dict[str, Any]:
        return self._first_steps(f"{slices} slices", slices=slices, steps=1).history[0]

    def _first_steps(self, name: str, **chosen: Any) -> Run:
        options = pickle.loads(self.pickled_options)
        options = {name: value for name, value in options.items() if name not in _NOT_IN_A_PLAIN_LOOP}
        with quietly():
            return self._fit(**options | chosen, out=self.folder / name, logging=Logging(progress=False))

    def _fit(self, **options: Any) -> Run:
        with undoing_changes(self.reach):
            return fit(**options)

    def run_with_kill(self, name: str, workers: int, steps: int) -> Digests:
        with suppress(WorkerError):
            self.run(name, workers, kill_at=steps // 2)
            raise JaglineError("verify could not kill its own job")
        return self.run(name, 1)


@dataclass(frozen=True)
class _DigestCallback:
    """Appends a hash of every tensor to a file after each step."""

    path: Path
    kills: bool  # whether to kill the job at its first checkpoint

    def __call__(self, event: Event) -> None:
        if self.kills and event.kind == "checkpoint":
            os.kill(os.getpid(), signal.SIGKILL)
        if event.kind != "step":
            return
        digests = {
            name: xxhash.xxh3_64_hexdigest(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            for name, tensor in model_tensors(event.model).items()
            if not tensor.is_meta  # a split table shows in the other tensors a step later
        }
        with self.path.open("a") as file:
            print(json.dumps([event.step, digests]), file=file)


def _first_difference(expected: Digests, found: Digests) -> tuple[int, str] | None:
    for done, digests in expected.items():
        for name, digest in digests.items():
            if found.get(done, digests)[name] != digest:
                return done - 1, name
    return None
