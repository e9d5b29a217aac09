"""`fit`: check the arguments, claim the run folder, find where to start, and run the workers."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from jagline.cluster._group import Group
from jagline.cluster._launchers import Cluster
from jagline.cluster._rendezvous import DeviceChoice, assign_devices, is_launched, join_cluster
from jagline.cluster._spawning import launch, log_path
from jagline.cluster._status import TIME_IS_UP, Status, deferring_stop_signals, stop_exception
from jagline.loading import _progress
from jagline.remote._cache import temporary_folder
from jagline.remote._copies import download_all
from jagline.remote._objects import as_url, files_under, locate, stat
from jagline.runs._checkpoints import Checkpoint, Checkpoints
from jagline.runs._layout import CHECKPOINTS, FROZEN, LOGS, WEIGHTS, Progress, step_name
from jagline.runs._run import Run, weights_file
from jagline.runs._storage import RunStorage, claimed_run
from jagline.runs._trackers import check_tracker
from jagline.runs._weights import is_extra_state, load_weights
from jagline.tables._embedding import local_tensors, split_tables
from jagline.training._callbacks import Event
from jagline.training._feed import Transform
from jagline.training._job import KEPT_LOSS, CheckpointEvery, Job, Resume, make_job
from jagline.training._loop import train
from jagline.training._losses import Forward, Precision
from jagline.training._optimizer import OptimizerChoice, set_trainable
from jagline.training._options import Attachments, Batching, Continue, Logging, Recovery, ScheduleChoice, Validation
from jagline.training._recorder import is_notebook
from jagline.training.evaluation._metrics import Metrics, as_metrics
from jagline.training.objects._saved import restore, with_module_values
from jagline.training.start._identity import describe, differences
from jagline.training.start._resume import Start, find_start
from jagline.training.step._slicing_check import Pass, check_copy, first_pass
from jagline.util._errors import JaglineError, WorkerError, require_count
from jagline.util._files import PathLike, explaining_os_errors, guarding_inputs, is_scratch
from jagline.util._messages import logging_to, say


def fit(
    model: nn.Module,
    loss: Callable[..., Any],
    train: Any,
    *,
    out: PathLike,
    optimizer: OptimizerChoice,
    forward: Forward | None = None,
    batch_size: int | None = None,
    token_budget: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    valid: Any = None,
    metrics: Metrics = None,
    target: str = "label",
    schedule: ScheduleChoice = None,
    clip: float | None = None,
    transform: Transform | None = None,
    workers: int = 1,
    slices: int | None = None,
    exact: bool = False,
    seed: int | None = None,
    shuffle: bool | None = None,
    device: DeviceChoice = "auto",
    checkpoint_every: CheckpointEvery = "auto",
    resume: Resume = "auto",
    init: PathLike | Continue | None = None,
    precision: Precision = "float32",
    compile: bool = False,
    callbacks: Sequence[Callable[[Event], None]] = (),
    hooks: Sequence[Callable[[Event], None]] = (),
    batching: Batching = Batching(),
    validation: Validation = Validation(),
    logging: Logging = Logging(),
    recovery: Recovery = Recovery(),
    cluster: Cluster = Cluster(),
    attachments: Attachments = Attachments(),
) -> Run:
    """Train `model`, which then holds the kept weights: the best by validation, else the last.

    Args:
        model: Called as `model(batch)`, or as `model(x)` if the rows are `(x, y)`.
        loss: `loss(output, batch)` returns one number, unreduced losses, a `Loss`, or a dict of these. A torch loss
            module is called on `batch[target]`.
        train: A Store, a store's path or URL, a map-style Dataset, or a DataLoader, which gives its settings.
            So is `valid`.
        out: The run folder, or its URL.
        optimizer: A torch optimiser, a list of them over separate parameters, or a function from parameters to either.
            It governs `Embedding` tables too.
        forward: `forward(model, batch)` calls the model in another way, such as `model(**batch)`.
        batch_size: Rows in a step, over all workers.
        token_budget: In place of `batch_size`, the most entries in a step.
        epochs: The run's length; or `steps`. With neither, one epoch.
        metrics: "auc", "gauc:COLUMN", "logloss", "accuracy", "f1", "mse", "mae", "hr@K", "ndcg@K", "mrr", an object
            with `reset`, `update` and `compute`, or `metric(outputs, columns)` over the whole set. A dict names them.
        schedule: `schedule(step, total_steps)` returns a factor on each learning rate; see `Schedule`. Or a
            `Scheduler`.
        clip: The largest norm of all gradients together.
        transform: `transform(batch, ctx)` returns a slice's batch, or None to reject it; see `Context`.
        workers: Processes that share each step's slices. Under a launcher, `fit` joins its processes instead.
        slices: The parts of a step. By default the workers, but 1 for a model with BatchNorm, and with `exact` at
            least 4. A resume inherits it.
        exact: The same bits for any number of workers up to `slices`: one thread each, and deterministic GPU kernels.
        seed: Decides the order of the rows and all random numbers in training. By default what the script gave to
            `torch.manual_seed`, or else 0. A resume inherits it.
        shuffle: By default yes, or as a DataLoader does.
        device: "auto", "cpu", "cuda", or a list of GPUs. With more workers than GPUs, they share them.
        checkpoint_every: Steps between checkpoints, or a function of the step that returns that or whether to save.
            "auto" is every 1,000 steps, and after each validated epoch. See also `Recovery.save_every`.
        resume: "auto" goes on from a checkpoint in `out`, and "never" moves an old run aside. "must" requires one, and
            takes it even if the first weights differ. "anyway" also accepts changes to your code, values or Dataset.
        init: A run folder or safetensors file whose weights a new run starts from. With `Continue`, the optimiser's
            state is kept too.
        precision: Run the model and loss under autocast to "bfloat16" or "float16".
        compile: Run the model and loss under torch.compile, and on a GPU pad ragged batches and replay CUDA graphs.
        callbacks: Functions that are given each `Event` that they want, on worker 0.
        hooks: The same on every worker, so they may change the model and the optimiser. Checkpoints keep a hook's
            `state_dict()`.
    """
    deadline = recovery._deadline_from(time.time())
    require_count("workers", workers)
    if isinstance(init, Continue):
        init._refuse_same_folder(out)
    launched = is_launched(cluster)
    devices = [] if launched else assign_devices(device, workers)
    for tracker in logging._all_trackers:
        check_tracker(tracker)
    job = make_job(
        model,
        train,
        forward=forward,
        loss=loss,
        optimizer=optimizer,
        batch_size=batch_size,
        token_budget=token_budget,
        epochs=epochs,
        steps=steps,
        valid=valid,
        metrics=as_metrics(metrics),
        target=target,
        schedule=schedule,
        clip=clip,
        transform=transform,
        exact=exact,
        seed=seed,
        shuffle=shuffle,
        precision=precision,
        compile=bool(compile),
        checkpoint_every=checkpoint_every,
        callbacks=[callbacks] if callable(callbacks) else list(callbacks),
        hooks=[hooks] if callable(hooks) else list(hooks),
        in_notebook=is_notebook(),
        batching=batching,
        validation=validation,
        logging=logging,
        recovery=recovery,
        servers=cluster.servers,
        slices=slices,
        deadline=deadline,
        resume=resume,
        init=init,
        attachments=attachments,
    )
    with guarding_inputs():
        job.note_inputs()
        for module in model.modules():
            _progress.after_fit.pop(module, None)
        if not launched:
            return run_locally(job, out, devices)
        shared = place if isinstance(place := locate(out), Path) else None
        with join_cluster(cluster, workers, device, recovery.timeout, shared=shared) as world:
            return run_as_member(job, out, world)


# --- Running a job on this machine: in this process, or in workers that it starts.


def run_locally(job: Job, out: PathLike, devices: list[torch.device]) -> Run:
    with claimed_run(out) as storage:
        path, name = storage.folder, Path(out).name
        start = find_start(job, path, len(devices), name)
        storage.push()
        is_here = len(devices) == 1 and not job.servers and not job.recovery.max_restarts
        for restarts_left in range(job.recovery.max_restarts, -1, -1):
            try:
                _run_workers(start.resolve_job(job, len(devices)), storage, start, devices, is_here=is_here)
                break
            except WorkerError as error:
                if not restarts_left:
                    raise
                say(f"{error}\nrestarting ({restarts_left - 1} more restarts allowed)")
                resume = job.resume if job.resume == "anyway" else "auto"
                again = replace(job, resume=resume, slices=None if start.checkpoint else job.slices)
                start = find_start(again, path, len(devices), name)
        load_final_state(job, path, Checkpoints(path).paths()[-1], trained_here=is_here and not start.progress.finished)
        return Run(path)


def _run_workers(job: Job, storage: RunStorage, start: Start, devices: list[torch.device], *, is_here: bool) -> None:
    if start.progress.finished:
        return
    path, status = storage.folder, Status()
    with deferring_stop_signals(status, job.deadline), logging_to(log_path(path / LOGS, 0)):
        if is_here:
            stop_signal = run_here(partial(train, job, storage, start), Group(devices[0], status))
        else:
            job.move_to(torch.device("cpu"))  # or every worker would unpickle it onto the same GPU
            work = partial(_train_a_copy, job, storage, start, first_pass(job, start.progress.step, devices[0]))
            stop_signal = launch(
                with_module_values(job.reach(), work),
                devices,
                servers=job.servers,
                timeout=job.recovery.timeout,
                caller=status,
                logs=path / LOGS,
                preload=["torch._dynamo", __name__],  # every optimiser imports dynamo, which takes seconds
            )
        if (stop_signal := stop_signal or status.stop_signal) and (path / WEIGHTS).exists():
            # A notebook outlives the interrupt.
            load_final_state(job, path, Checkpoints(path).paths()[-1], trained_here=is_here)
        exit_if_stopped(path, stop_signal, finished=Run(path).finished)


def _train_a_copy(job: Job, storage: RunStorage, start: Start, callers: Pass | None, everyone: Group) -> int:
    if callers is not None and everyone.rank == 0:
        check_copy(job, start.progress.step, everyone.device, callers)
    return train(job, storage, start, everyone)


def load_final_state(job: Job, run: Path, last: Path, *, trained_here: bool) -> None:
    """Load the kept weights into the caller's model, and all other state from the `last` checkpoint."""
    checkpoint = Checkpoint.read(last)
    progress = checkpoint.progress
    step = progress.best.step if progress.best else progress.step
    epoch = int(progress.epochs) if step == progress.step else job.train.position(step)[0]
    position = _progress.Position(step, epoch, progress.total_steps)
    _progress.after_fit.update(dict.fromkeys(job.model.modules(), position))
    if not trained_here:
        parts, device = checkpoint.parts(), next(iter(local_tensors(job.model)), torch.empty(0)).device
        restore(job.reach(), parts.get("objects", {}), device)
        for number, state in parts.get("hooks", {}).items():
            job.hooks[int(number)].load_state_dict(state)
        if job.has_own_optimizer:
            with job.restoring_optimizer():
                if "trainable" in parts:
                    set_trainable(job.parameters(), job.optimizer, parts["trainable"])
                checkpoint.restore_optimizer(job.optimizer)
    load_weights(job.model, run / WEIGHTS)
    if progress.best and job.loss_parameters():
        job.load_loss_parameters(checkpoint.parts().get(KEPT_LOSS, {}))


def run_here(work: Callable[[Group], int], group: Group) -> int:
    try:
        return work(group)
    except Exception as error:
        where = f" in process {group.rank}" if group.size > 1 else ""
        error.add_note(f"jagline: raised at step {group.status.step}{where}")
        raise


def exit_if_stopped(path: Path, stop_signal: int, *, finished: bool, quietly: bool = False) -> None:
    if stop_signal and not (stop_signal == TIME_IS_UP and finished):
        if not quietly and not is_scratch(path):
            cause = "the time limit is reached" if stop_signal == TIME_IS_UP else "interrupted"
            say(f"{cause}; step {Run(path).step} is saved, and the same call or command goes on from there")
        raise stop_exception(stop_signal)


# --- Running under a launcher. Every process has built its own job, so they must first agree on one.

T = TypeVar("T")

_VISIBLE_SECONDS = 10.0  # a network file system may show a new file late


def run_as_member(job: Job, out: PathLike, world: Group) -> Run:
    """Run this process's part. Process 0 holds the folder and decides where to start; the launcher does restarts."""
    with ExitStack() as cleanup:
        folder = _SharedFolder(world, out, cleanup)
        if not job.has_own_seed:  # a script may seed each of its processes otherwise
            job = job.with_seed(world.all_gather_object(job.seed)[0])
        path, start = folder.path, _agree_on_start(world, job, folder)
        job = start.resolve_job(job, world.size - job.servers)
        if trains := not start.progress.finished:
            with deferring_stop_signals(world.status, job.deadline):
                stop_signal = run_here(partial(train, job, folder.storage, start), world)
                # This also waits for the last checkpoint.
                stop_signal = max(world.all_gather_object(stop_signal or world.status.stop_signal))
                finished = _on_rank_zero(world, lambda: Run(path).finished)
                exit_if_stopped(path, stop_signal, finished=finished, quietly=world.rank > 0)
        run = folder.finished_run()
        last = run.path / CHECKPOINTS / step_name(run.step) if trains or not start.checkpoint else start.checkpoint.path
        load_final_state(job, run.path, last, trained_here=trains)
        world.all_gather_object(None)  # a barrier: nobody may change the folder while others read it
    run._is_follower = world.rank > 0
    return run


def _on_rank_zero(world: Group, function: Callable[[], T]) -> T:
    """Call `function` on process 0 alone. Every process gets its result, or raises its `JaglineError`."""
    refusal, result = None, None
    try:
        result = function() if world.rank == 0 else None
    except JaglineError as error:
        refusal = str(error)
    refusal, result = world.all_gather_object((refusal, result))[0]
    if refusal is not None:
        raise JaglineError(refusal)
    return cast(T, result)


class _SharedFolder:
    """The run folder as one process sees it. For a remote run, process 0 holds the mirror and the others download."""

    def __init__(self, world: Group, out: PathLike, cleanup: ExitStack) -> None:
        place = locate(out)
        self._url = place if world.rank and isinstance(place, str) else None
        self.storage = RunStorage(Path(cleanup.enter_context(temporary_folder()) if self._url else place))

        def claim() -> None:
            self.storage = cleanup.enter_context(claimed_run(place))

        _on_rank_zero(world, claim)
        self.path, self.name = self.storage.folder, Path(out).name
        if isinstance(place, Path):
            _check_shared(world, self.path)

    def checkpoint(self, name: str) -> Checkpoint:
        if self._url:
            download_all(files_under(f"{self._url}/{CHECKPOINTS}/{name}"), self.path / CHECKPOINTS / name)
            if frozen := stat(f"{self._url}/{FROZEN}"):
                download_all({FROZEN: frozen}, self.path)
        return Checkpoint.read(self.path / CHECKPOINTS / name)

    def finished_run(self) -> Run:
        return Run(self._url or self.path)


def _agree_on_start(world: Group, job: Job, folder: _SharedFolder) -> Start:
    _check_same_job(world, job.with_interval("validation" if job.valid else "step"))  # a checkpoint may still set it
    remote_init = weights_file(job.init) if isinstance(job.init, str) and as_url(job.init) else None

    def find() -> tuple[Any, ...]:
        start = find_start(job, folder.path, world.size - job.servers, folder.name)
        folder.storage.push()
        checkpoint, weights = start.checkpoint and start.checkpoint.path.name, start.weights and str(start.weights)
        return asdict(start.progress), start.seed, start.interval, checkpoint, weights

    progress, seed, interval, checkpoint, weights = _on_rank_zero(world, find)
    _broadcast(world, job.loss_parameters().values())
    if checkpoint is not None:
        return Start(Progress.from_json(progress), seed, folder.checkpoint(checkpoint), interval=interval)
    _copy_first_model(world, job)
    return Start(Progress.from_json(progress), seed, None, weights and (remote_init or Path(weights)))


def _check_same_job(world: Group, job: Job) -> None:
    first, *others = world.all_gather_object(describe(job, Attachments())["settings"] | {"steps": job.length.after(0)})
    for rank, settings in enumerate(others, 1):
        for difference in differences(first, settings):
            raise JaglineError(f"process {rank} was given another job than process 0: {difference}")


def _check_shared(world: Group, path: Path) -> None:
    def leave_token() -> str:
        name = f".shared-{secrets.token_hex(8)}"
        with explaining_os_errors(f"write to {path}"):
            (path / name).touch()
        return name

    token, deadline = path / _on_rank_zero(world, leave_token), time.monotonic() + _VISIBLE_SECONDS
    while token not in path.glob(".shared-*") and time.monotonic() < deadline:
        time.sleep(0.1)
    ranks = [str(rank) for rank, sees in enumerate(world.all_gather_object(token.exists())) if not sees]
    if not world.rank:
        token.unlink()
    if ranks:
        raise JaglineError(
            f"the run folder must be on storage that all processes share, and process {', '.join(ranks)} cannot see "
            "what process 0 writes there"
        )


def _broadcast(world: Group, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.layout == torch.strided:  # a sparse buffer is not saved either, so it must be a constant
            copy = tensor.detach().cpu().contiguous()
            world.broadcast(copy)
            tensor.data.copy_(copy)


def _copy_first_model(world: Group, job: Job) -> None:
    """Give every process the first weights of process 0. Their own differ, unless the script seeds torch."""
    model = job.model
    _broadcast(world, local_tensors(model))
    if extra := {name: value for name, value in model.state_dict().items() if is_extra_state(name)}:
        first = world.all_gather_object(extra)[0]
        if world.rank:
            model.load_state_dict(first, strict=False)
    tables = split_tables(model).values()
    for table, seed in zip(tables, world.all_gather_object([table._seed for table in tables])[0], strict=True):
        table._seed = seed
