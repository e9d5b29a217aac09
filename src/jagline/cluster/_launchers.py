"""Describing a cluster: the `Cluster` option, and what a launcher's environment variables say about this process."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from jagline.util._errors import JaglineError, require_choice, require_count


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Processes beyond this machine's workers.

    Args:
        servers: Processes that hold the rows of split tables and do nothing else. Without any, the workers hold them.
            Under a launcher they are its last ranks.
        role: What this process is, in a job of `workers` workers and `servers` servers that are each started by hand.
        address: HOST:PORT where those processes meet. The first of them that runs on that host listens there.
    """

    servers: int = 0
    role: Literal["worker", "server"] | None = None
    address: str | None = None

    def __post_init__(self) -> None:
        require_count("servers", self.servers, least=0)
        require_choice("the role", self.role, ["worker", "server", None])
        if (self.role is None) != (self.address is None):
            raise JaglineError("give a role and an address together")
        if self.role == "server" and not self.servers:
            raise JaglineError("give the number of servers to every process, servers included")
        if self.address is not None:
            host_and_port(self.address)


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise JaglineError(f"the address must be HOST:PORT, such as 10.0.0.1:29500, not {address!r}")


def member_name(rank: int, workers: int, servers: int) -> str:
    return f"worker {rank} of {workers}" if rank < workers else f"server {rank - workers} of {servers}"


# --- Launchers' environment variables.

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
OWN_WORKER = "JAGLINE_WORKER"  # set in the workers that jagline starts, which must not join anything else


@dataclass(frozen=True)
class LauncherEnvironment:
    name: str
    rank: int
    size: int
    local_rank: int | None
    one_machine: bool
    job: str  # the same for all processes of a job, and as far as the launcher tells, for no other job


def launcher_environment(environment: Mapping[str, str] = os.environ) -> LauncherEnvironment | None:
    """This process's place in a launched job, or None if it is alone. Launchers nest, so the innermost wins."""

    def number(*names: str, default: int = 0) -> int:
        name = next((name for name in names if name in environment), None)
        if name is not None and not environment[name].isdecimal():
            raise JaglineError(f"the environment's {name} must be a whole number, not {environment[name]!r}")
        return default if name is None else int(environment[name])

    def found(
        launcher: str, rank: str, size: int, local_rank: str, local_size: int, *job: str
    ) -> LauncherEnvironment | None:
        if size > 1 and number(rank) >= size:
            raise JaglineError(f"the environment's {rank} is {number(rank)}, in a job of {size} processes")
        name = "-".join(environment.get(part, "0") for part in job)
        local = number(local_rank) if local_rank in environment else None
        return LauncherEnvironment(launcher, number(rank), size, local, local_size == size, name) if size > 1 else None

    if OWN_WORKER in environment:
        return None
    if "HOROVOD_RANK" in environment:
        return found(
            "horovodrun", "HOROVOD_RANK", number("HOROVOD_SIZE"), "HOROVOD_LOCAL_RANK", number("HOROVOD_LOCAL_SIZE")
        )
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return found(
            "torchrun", "RANK", number("WORLD_SIZE"), "LOCAL_RANK", number("LOCAL_WORLD_SIZE"), "TORCHELASTIC_RUN_ID"
        )
    if "OMPI_COMM_WORLD_RANK" in environment:
        size, local_size = number("OMPI_COMM_WORLD_SIZE"), number("OMPI_COMM_WORLD_LOCAL_SIZE")
        return found(
            "mpirun",
            "OMPI_COMM_WORLD_RANK",
            size,
            "OMPI_COMM_WORLD_LOCAL_RANK",
            local_size,
            "PMIX_NAMESPACE",
            "OMPI_MCA_ess_base_jobid",
        )
    # MPICH and Intel MPI. `srun --mpi=pmi2` sets the first two as well, but only its own variables tell of machines.
    from_srun = "PMI_JOBID" in environment and "SLURM_PROCID" in environment and "MPI_LOCALRANKID" not in environment
    if "PMI_RANK" in environment and "PMI_SIZE" in environment and not from_srun:
        size, local_size = number("PMI_SIZE"), number("MPI_LOCALNRANKS")
        return found("mpiexec", "PMI_RANK", size, "MPI_LOCALRANKID", local_size, "SLURM_JOB_ID", "SLURM_STEP_ID")
    if "SLURM_PROCID" in environment and not _is_typed_into_sruns_shell(environment):
        # A batch script is one process, though it is told how many tasks its srun will have.
        in_script = environment.get("ENVIRONMENT") == "BATCH"
        size = number("SLURM_STEP_NUM_TASKS", default=1 if in_script else number("SLURM_NTASKS"))
        local_size = size if number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") == 1 else 0
        return found("srun", "SLURM_PROCID", size, "SLURM_LOCALID", local_size, "SLURM_JOB_ID", "SLURM_STEP_ID")
    return None


def _is_typed_into_sruns_shell(environment: Mapping[str, str]) -> bool:
    """Whether this process was started by hand in `srun --pty bash`, whose shell has the variables of rank 0.

    The other tasks never run what is typed there. Those of a nested `srun` inherit SLURM_PTY_PORT, but no terminal.
    """
    is_the_task = environment.get("SLURM_TASK_PID") == str(os.getpid())
    if "SLURM_PTY_PORT" in environment and environment["SLURM_PROCID"] == "0" and not is_the_task:
        with suppress(OSError), Path("/dev/tty").open("rb"):
            return True
    return False
