"""`fit`: check the arguments, claim the run folder, find where to start, and run the workers."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from jagline.cluster._devices import DeviceChoice, assign_devices
from jagline.cluster._options import Cluster
from jagline.cluster.rendezvous._join import is_launched, joined
from jagline.loading import _progress
from jagline.remote._location import locate
from jagline.runs._run import Run
from jagline.runs._trackers import check_tracker
from jagline.training._callbacks import Event
from jagline.training._display import is_notebook
from jagline.training._feed import Transform
from jagline.training._forward import Forward
from jagline.training._job import CheckpointEvery, OptimizerChoice, Resume, make_job
from jagline.training._options import Attachments, Batching, Logging, Recovery, Validation
from jagline.training._schedules import ScheduleChoice
from jagline.training.evaluation._metrics import Metrics, listed
from jagline.training.start._continue import Continue
from jagline.training.start._launched import run_as_member
from jagline.training.start._local import run_locally
from jagline.training.step._precision import Precision
from jagline.util._errors import require_count
from jagline.util._files import PathLike
from jagline.util._ownership import guarding_inputs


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
        compile: Run the model and loss under torch.compile, and on a GPU replay steps of fixed shapes as CUDA graphs.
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
        metrics=listed(metrics),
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
        _progress.after_fit.pop(model, None)
        if not launched:
            return run_locally(job, out, devices)
        shared = place if isinstance(place := locate(out), Path) else None
        with joined(cluster, workers, device, recovery.timeout, shared=shared) as world:
            return run_as_member(job, out, world)
