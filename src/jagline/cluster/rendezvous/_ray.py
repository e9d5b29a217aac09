"""Submitting a function to Ray Train."""

import os
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from jagline.cluster._options import Cluster
from jagline.util._errors import JaglineError, WorkerError, import_extra


def run_on_ray(
    address: str,
    job: Callable[[Cluster], object],
    *,
    workers: int,
    servers: int,
    gpus: bool,
    max_restarts: int,
    scratch: Path,
) -> None:
    """Call `job` in each worker of a `TorchTrainer` and each server, in this working folder.

    `scratch` is for Ray's own records. All of a trainer's processes get the same resources, so the servers, which need
    no GPU, are plain tasks of worker 0's, and end with it.
    """
    ray = import_extra("ray", "ray")
    train, torch_train = import_extra("ray.train", "ray"), import_extra("ray.train.torch", "ray")
    folder, cache = Path.cwd(), os.environ.get("JAGLINE_CACHE")

    def run(cluster: Cluster) -> None:
        if folder.is_dir():
            os.chdir(folder)
        if cache:
            os.environ["JAGLINE_CACHE"] = cache
        job(cluster)

    def work() -> None:
        if not servers:
            return run(Cluster())
        rendezvous = _leave_rays_group(ray.util.get_node_ip_address())
        is_first = train.get_context().get_world_rank() == 0
        serving = Cluster(servers=servers, role="server", address=rendezvous)
        tasks = [ray.remote(max_retries=0, max_calls=1)(run).remote(serving) for _ in range(servers) if is_first]
        run(replace(serving, role="worker"))
        return ray.get(tasks)

    is_callers = ray.is_initialized()
    try:
        ray.init(address=address, ignore_reinit_error=True)
    except (ConnectionError, ValueError) as error:
        raise JaglineError(f"cannot reach a Ray cluster at {address}: {error}") from error
    trainer = torch_train.TorchTrainer(
        work,
        scaling_config=train.ScalingConfig(num_workers=workers, use_gpu=gpus),
        run_config=train.RunConfig(
            storage_path=str(scratch), failure_config=train.FailureConfig(max_failures=max_restarts)
        ),
    )
    try:
        trainer.fit()
    except train.TrainingFailedError as error:
        raise WorkerError(f"the job failed on Ray: {error}") from None
    finally:
        if not is_callers:
            ray.shutdown()


def _leave_rays_group(host: str) -> str:
    """Close Ray's process group, which lacks the servers. Returns a free address of worker 0's for a new one."""
    with socket.create_server((host, 0)) as listener:
        chosen = [f"{host}:{listener.getsockname()[1]}"]
    if dist.is_initialized():
        dist.broadcast_object_list(chosen)
        dist.destroy_process_group()
    return chosen[0]
