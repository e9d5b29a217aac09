"""`verify`: do one worker, several, a killed and resumed job, and a plain loop give the same weights?"""

import copy
import json
import math
import os
import pickle
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from jagline.training._job import Job, make_job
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
        self._options = options

    @cached_property
    def _job(self) -> Job:
        return make_job(**self._options)

    def first_difference(self, found: list[dict[str, Tensor]]) -> tuple[int, str] | None:
        """The first step and tensor where `fit`'s weights (`found`) differ from the loop's by more than rounding."""
        job = self._job
        with self._restoring_objects():
            start, tolerance = _copied_tensors(job.model), 30 * job.tolerance(self._device)
            compared = {name: torch.tensor(True) for name in start}
            for step, theirs in enumerate(found):
                self._take_step(step, compared)
                ours = _copied_tensors(job.model)
                moved = sum(_square(ours[name], start[name], True) for name in compared)
                for name, where in compared.items():
                    if _square(ours[name], theirs[name], where) > tolerance**2 * moved + 1e-14:
                        return step, name
        return None

    def is_noiseless(self) -> bool:
        """Whether the first step gives the very same weights with the random numbers of another slice."""
        found = []
        for slice_number in range(2):
            with self._restoring_objects():
                self._take_step(0, {}, slice_number)
                found.append(_copied_tensors(self._job.model))
        return all(torch.equal(found[0][name], found[1][name]) for name in found[0])

    def _take_step(self, step: int, compared: dict[str, Tensor], slice_number: int = 0) -> None:
        job, device = self._job, self._device
        epoch, number = job.train.position(step)
        feed = Feed(job.train, job.transform, job.seed, Group(device, Status()), total_steps=job.length.after)
        if (batch := feed.batch_of(job.train.rows(epoch, number), step, slice_number)) is None:
            return
        batch = to_device(batch, device)

        def closure() -> Tensor:
            job.optimizer.zero_grad()
            seed_globals(derive_seed(job.seed, Stream.MODEL, step, slice_number), device)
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
        kinds = [type(each) for each in members_of(job.optimizer)]
        takes_sparse = any(kind is torch.optim.SparseAdam or not kind.__module__.startswith("torch.") for kind in kinds)
        gradients = {name: each.grad.to_dense() for name, each in job.parameters().items() if each.grad is not None}
        tables = {id(table.weight): table for table in self._tables}
        size = _norm(gradients.values())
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
            total = _norm(gradients.values())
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


def _norm(tensors: Iterable[Tensor]) -> float:
    return sum(float(each.abs().square().sum()) for each in tensors) ** 0.5


def _copied_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: each.detach().to("cpu", copy=True) for name, each in model_tensors(model).items()}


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
_CAUSE_MIXED = (
    "Nothing is random, so the model or the loss compares the rows of a batch with each other. Wrap such a loss in "
    "jl.WholeBatch, or train on one slice"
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
        lines += [f"first difference: step {self.step}, in {self.parameter}", f"likely cause: {self.cause}"]
        return "\n".join(lines)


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
    results: dict[str, bool] = {}
    with temporary_folder() as folder:
        trials, plain = _TrialRuns(folder, dumps(options), reach), PlainLoop(_for_a_plain_loop(options))
        for name, cause, difference in _checks(trials, workers, plain):
            results[name] = difference is None
            if difference is not None:
                return Verdict(ok=False, checks=results, step=difference[0], parameter=difference[1], cause=cause)
        whole, cut = (trials.first_steps(count, 1)[0].history[0] for count in (1, options["slices"]))
    if all(math.isclose(whole.get(key) or 0, cut.get(key) or 0, rel_tol=1e-3) for key in ("loss", "gradient_norm")):
        return Verdict(ok=True, checks=results)
    found = f"the first loss is {whole.get('loss') or 0:.6g} with 1 slice, and {cut.get('loss') or 0:.6g} with "
    found += f"{options['slices']}. "
    if norm := next(iter(batch_norms(reach)), None):
        found += f"BatchNorm ({norm.removeprefix('model.')}) takes its statistics from each slice, so keep their number"
    elif options.get("precision", "float32") == "float32" and plain.is_possible and plain.is_noiseless():
        checks = results | {"one slice": False}
        return Verdict(ok=False, checks=checks, step=0, parameter="the loss", cause=found + _CAUSE_MIXED)
    else:
        found += "Dropout, or other noise in the model or the data, is drawn for each slice. That is like another seed"
    return Verdict(ok=True, checks=results, slices=found)


def _checks(trials: "_TrialRuns", workers: int, plain: PlainLoop) -> Iterator[tuple[str, str, tuple[int, str] | None]]:
    """Each check's name, the likely cause if it fails, and its first difference."""
    expected = trials.run("one worker", 1)
    for name, cause, run in (
        ("one worker again", _CAUSE_UNSEEDED, partial(trials.run, workers=1)),
        (f"{workers} workers", _CAUSE_CARRIED, partial(trials.run, workers=workers)),
        ("killed and resumed", _CAUSE_UNSAVED, partial(trials.run_with_kill, workers=workers, steps=len(expected))),
    ):
        difference = _first_difference(expected, found := run(name))
        if difference is None and trials.drift:  # worker 0, which alone is recorded, may be the one that is right
            difference = max(found, default=1) - 1, "the workers' copies"
        yield name, trials.drift or cause, difference
    if plain.is_possible:
        say(f"verify: {_PLAIN}")
        yield _PLAIN, _CAUSE_BAD_COPY, plain.first_difference(trials.first_steps(1, plain.steps)[1])


def _for_a_plain_loop(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _NOT_IN_A_PLAIN_LOOP}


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
        given, digests = options.get("callbacks", ()), _DigestCallback(record, kills=kill_at is not None)
        options["callbacks"] = [*([given] if callable(given) else given), digests]
        try:
            self._fit(name, **options, workers=workers, exact=True, checkpoint_every=lambda step: step == kill_at)
        except JaglineError as error:
            if DRIFTED not in str(error):
                raise
            self.drift = str(error)[str(error).index(DRIFTED) :].splitlines()[0]
        return dict(json.loads(line) for line in record.read_text().splitlines())

    def first_steps(self, slices: int, steps: int) -> tuple[Run, list[dict[str, Tensor]]]:
        """A short run of what a plain loop has too, and the model's tensors after each of its steps."""
        options, found = _for_a_plain_loop(pickle.loads(self.pickled_options)), []

        def record(event: Event) -> None:
            if event.kind == "step" and not split_tables(event.model):
                found.append(_copied_tensors(event.model))

        options |= {"slices": slices, "steps": steps, "callbacks": [record]}
        with quietly():
            return self._fit(tempfile.mkdtemp(dir=self.folder), **options), found

    def _fit(self, name: str, /, **options: Any) -> Run:
        with undoing_changes(self.reach):
            return fit(**options, out=self.folder / name, logging=Logging(progress=False))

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
