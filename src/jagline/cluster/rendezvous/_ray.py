"""Submitting a function to Ray Train."""

import os
from collections.abc import Callable
from pathlib import Path

from jagline._errors import JaglineError, WorkerError, import_extra


def run_on_ray(
    address: str, job: Callable[[], object], processes: int, *, gpus: bool, max_restarts: int, scratch: Path
) -> None:
    """Call `job` in each process of a `TorchTrainer`, in this working folder. `scratch` is for Ray's own records."""
    ray = import_extra("ray", "ray")
    train, torch_train = import_extra("ray.train", "ray"), import_extra("ray.train.torch", "ray")
    folder, cache = Path.cwd(), os.environ.get("JAGLINE_CACHE")

    def work() -> None:
        if folder.is_dir():
            os.chdir(folder)
        if cache:
            os.environ["JAGLINE_CACHE"] = cache
        job()

    try:
        ray.init(address=address, ignore_reinit_error=True)
    except (ConnectionError, ValueError) as error:
        raise JaglineError(f"cannot reach a Ray cluster at {address}: {error}") from error
    trainer = torch_train.TorchTrainer(
        work,
        scaling_config=train.ScalingConfig(num_workers=processes, use_gpu=gpus),
        run_config=train.RunConfig(
            storage_path=str(scratch), failure_config=train.FailureConfig(max_failures=max_restarts)
        ),
    )
    try:
        trainer.fit()
    except train.TrainingFailedError as error:
        raise WorkerError(f"the job failed on Ray: {error}") from None
    finally:
        ray.shutdown()
