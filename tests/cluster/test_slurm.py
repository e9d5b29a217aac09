"""A real Slurm of one node, which these tests start in namespaces of their own, with no network but loopback."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from launched import JAGLINE, ctr_job, run_together, running
from starts import starts_of
from toys import assert_same_bits, logged_steps, wait_for

import jagline as jl
from jagline.cli import main

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples" / "requeue.sbatch"
STEPS = 200

# When the first process of these namespaces ends, so do the daemons and their jobs.
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]

# Slurm resolves no name on a machine whose only address is 127.0.0.1.
START = """
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mungekey --create --keyfile=munge.key
munged --force --key-file=munge.key --socket=$PWD/munge --pid-file=munge.pid --log-file=munge.log --seed-file=seed
mkdir state spool
slurmctld
slurmd
echo ready
sleep infinity & wait
"""

# A requeued job waits for `cred_expire`, by default two minutes.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES
"""


class Slurm:
    def __init__(self, first_process, environment):
        self._first_process, self._environment = first_process, environment

    def command(self, *arguments, folder="/"):
        enter = ["nsenter", "--target", self._first_process, "--net", "--uts", "--pid", "--mount", f"--wd={folder}"]
        return [*enter, *arguments], {"env": self._environment | {"JAGLINE_CACHE": os.environ["JAGLINE_CACHE"]}}

    def __call__(self, *arguments, folder="/", status=0):
        return run_together(self.command(*arguments, folder=folder), status=status)[0][0].strip()

    def submit(self, folder, *arguments):
        return self("sbatch", "--parsable", "--output", folder / "log", *arguments, folder=folder)

    def ended(self, number):
        """The fields of a job, once it has ended for good."""

        def fields():
            found = dict(
                re.findall(r"(\w+)=(\S*)", self("sh", "-c", f"sleep 0.5; scontrol --details show job {number}"))
            )
            return found["JobState"] not in ("PENDING", "RUNNING", "COMPLETING", "REQUEUED") and found

        return wait_for(fields, 360)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "script"):
        if not shutil.which(program, path=path):
            pytest.skip(f"{program} is not installed (Debian: slurm-wlm, iproute2)")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
    environment |= {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}
    with running(([*UNSHARE, "sh", "-ec", START], {"cwd": folder, "env": environment})) as (holder,):
        assert holder.stdout.readline() == "ready\n", holder.stderr.read()
        cluster = Slurm(psutil.Process(holder.pid).children()[0].pid, environment)
        wait_for(lambda: cluster("sinfo", "--noheader", "--format=%T") == "idle", 60)
        yield cluster


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    arguments = ctr_job(folder, STEPS)
    assert main([*arguments, "--out", str(folder / "run")]) == 0
    return arguments, folder / "run"


@pytest.fixture
def job(unbroken, tmp_path):
    """The command's arguments. After the test, its run must be that of one unbroken process."""
    arguments, alone = unbroken
    yield [*arguments, "--out", tmp_path / "run"]
    assert_same_bits(*(run / "checkpoints" / f"step-{STEPS:09d}" for run in (tmp_path / "run", alone)))
    assert logged_steps(tmp_path / "run") == logged_steps(alone)


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_srun(slurm, job, tmp_path, mpi):
    assert slurm("srun", "--mpi", mpi, "-n", 2, *JAGLINE, *job).count('"steps"') == 1
    assert starts_of(tmp_path / "run") == [(2, 0)]


def test_mpich_in_an_allocation_whose_variables_both_ranks_inherit(slurm, job, tmp_path):
    if not shutil.which("mpiexec.hydra"):
        pytest.skip("MPICH's mpiexec.hydra is not on the path")
    assert slurm("salloc", "-n", 2, "mpiexec.hydra", "-n", 2, *JAGLINE, *job).count('"steps"') == 1
    assert starts_of(tmp_path / "run") == [(2, 0)]


@pytest.mark.parametrize(("prefix", "workers"), [("", 1), ("srun --overlap -n 2", 2)], ids=["alone", "srun"])
def test_a_command_typed_into_an_interactive_shell(slurm, job, tmp_path, prefix, workers):
    typed = f"{prefix} {shlex.join(map(str, [*JAGLINE, *job]))} --timeout 60; exit $?"
    arguments, options = slurm.command("script", "-qec", "srun -n 2 --pty sh", os.devnull)  # in a terminal
    with running((arguments, options | {"stdin": subprocess.PIPE})) as (srun,):
        print(typed, file=srun.stdin, flush=True)
        out = srun.stdout.read()
        srun.wait()
    assert srun.returncode == 0, out
    assert starts_of(tmp_path / "run") == [(workers, 0)]


def test_the_example_is_requeued_at_each_time_limit_until_it_is_done(slurm, job, tmp_path):
    """Two slots are too short for any machine, and the third is long enough for the slowest."""
    (tmp_path / "jagline").write_text(
        '#!/bin/sh\n[ "${SLURM_RESTART_COUNT:-0}" -lt 2 ] && limit=0.1s || limit=1h\n'
        f'exec {shlex.join(JAGLINE)} "$@" --time-limit $limit\n'
    )
    (tmp_path / "jagline").chmod(0o755)
    fields = slurm.ended(slurm.submit(tmp_path, f"--export=ALL,PATH={tmp_path}:{os.environ['PATH']}", EXAMPLE, *job))
    log = (tmp_path / "log").read_text()
    assert (fields["JobState"], fields["ExitCode"], fields["Restarts"]) == ("COMPLETED", "0:0", "2"), log
    assert log.count("the time limit is reached") == 2
    assert starts_of(tmp_path / "run") == [(2, 0), (2, 1), (2, 2)]


TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
    "--no-python",
]


@pytest.mark.parametrize(
    ("launcher", "scancel", "end"),
    [
        (["srun"], ["--signal=USR1"], {"JobState": "FAILED", "DerivedExitCode": f"{128 + signal.SIGUSR1}:0"}),
        (["srun", "-n", "1", *TORCHRUN], [], {"JobState": "CANCELLED"}),
    ],
    ids=["USR1", "two TERMs through torchrun"],
)
def test_a_signal_saves_and_the_next_job_goes_on(slurm, job, tmp_path, launcher, scancel, end):
    """Without the signal, this job would save nothing before its end."""
    changed = {"--checkpoint-every": 10**6}
    arguments = [changed.get(before, word) for before, word in zip([None, *job], job, strict=False)]
    number = slurm.submit(tmp_path, "-n", 2, "--wrap", shlex.join(map(str, [*launcher, *JAGLINE, *arguments])))
    history = tmp_path / "run" / "metrics.jsonl"
    wait_for(lambda: history.exists() and history.stat().st_size)
    slurm("scancel", *scancel, number)
    assert end.items() <= slurm.ended(number).items(), (tmp_path / "log").read_text()
    saved = jl.Run(tmp_path / "run").step
    assert 0 < saved < STEPS
    assert f"interrupted; step {saved} is saved" in (tmp_path / "log").read_text()
    slurm("srun", "-n", 2, *JAGLINE, *job)
    assert starts_of(tmp_path / "run") == [(2, 0), (2, saved)]
