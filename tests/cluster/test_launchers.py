"""The same job under each launcher gives the bits of one process."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import toys
from launched import JAGLINE, ctr_job, free_port, run_together
from small_parts import IN_SMALL_PARTS, contents, log_in_files, predicting
from toys import assert_same_bits

import jagline as jl
from jagline.cli import main
from jagline.cluster._launchers import launcher_environment

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The command's arguments without --out, and a function that checks a run against that of one process."""
    folder = tmp_path_factory.mktemp("job")
    arguments = ctr_job(folder)
    assert main([*arguments, "--out", str(folder / "alone")]) == 0
    assert jl.Run(folder / "alone").history[-1]["gradient_norm"] > 0.3

    def check(run, *outputs):
        assert_same_bits(*(path / "checkpoints" / "step-000000030" for path in (run, folder / "alone")))
        (result,) = [
            json.loads(line[line.index("{") :]) for out in outputs for line in out.splitlines() if '"steps"' in line
        ]
        assert result["valid"] == jl.Run(folder / "alone").metrics
        assert (run / "logs" / "worker-1.log").exists()

    return arguments, check


def slurm(rank, size=2):
    variables = {
        "PROCID": rank,
        "LOCALID": rank,
        "NTASKS": size,
        "STEP_NUM_TASKS": size,
        "NNODES": 1,
        "JOB_ID": 7,
        "STEP_ID": 0,
    }
    return {"env": os.environ | {f"SLURM_{name}": str(value) for name, value in variables.items()}}


def test_slurm_variables_with_split_tables(job, tmp_path):
    arguments, check = job
    results = run_together(
        *(([*JAGLINE, *arguments, "--out", tmp_path, "--split-tables"], slurm(rank)) for rank in range(2))
    )
    check(tmp_path, *(out for out, _ in results))


def test_two_workers_with_two_servers(job, tmp_path, command):
    arguments, check = job
    check(tmp_path, command(*arguments, "--out", tmp_path, "--workers", 2, "--servers", 2).out)


@pytest.mark.long
def test_roles_started_by_hand(job, tmp_path):
    arguments, check = job
    shared = [
        *JAGLINE,
        *arguments,
        "--out",
        tmp_path,
        "--workers",
        2,
        "--servers",
        2,
        "--address",
        f"127.0.0.1:{free_port()}",
    ]
    results = run_together(*(([*shared, "--role", role], {}) for role in ("server", "worker", "server", "worker")))
    check(tmp_path, *(out for out, _ in results))


UNSEEDED = """
import os, sys, torch, toys, jagline as jl
rank = int(os.environ["RANK"])
data = list(toys.rows(50))
def fit(out, **options):
    model = toys.Net(noisy=True, seed=rank)
    options = {"optimizer": toys.adam, "batch_size": 10, "exact": True} | options
    try:
        jl.fit(model, toys.BCE, data, out=out, **options)
        toys.assert_same_bits(model, out)
        print("same")
    except jl.JaglineError as error:
        print(error)
fit("run")
fit("other", batch_size=10 + rank)
fit(f"private-{rank}")
fit("run", seed=1)
"""


def test_a_script_whose_processes_build_different_models_and_each_start_up_check(tmp_path):
    variables = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    variables |= {"PYTHONPATH": os.pathsep.join(sys.path)}
    script = [sys.executable, "-c", UNSEEDED]
    (first, _), (second, _) = run_together(
        *((script, {"cwd": tmp_path, "env": os.environ | variables | {"RANK": rank}}) for rank in "01")
    )
    assert first == second
    lines = first.splitlines()
    assert lines[:2] == ["same", "process 1 was given another job than process 0: batch_size: was 10, now 11"]
    assert "process 1 cannot see what process 0 writes" in lines[2]
    assert "seed: was 0, now 1" in lines[4]
    alone = jl.fit(
        toys.Net(noisy=True),
        toys.BCE,
        list(toys.rows(50)),
        out=tmp_path / "alone",
        optimizer=toys.adam,
        batch_size=10,
        exact=True,
    )
    assert_same_bits(alone.path, tmp_path / "run")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"}, None),
        ({"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1"}, ("srun", 5, 8, 1)),
        (
            {"SLURM_PROCID": "1", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "2", "ENVIRONMENT": "BATCH"},
            ("srun", 1, 2, None),
        ),
        (
            {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "RANK": "7", "WORLD_SIZE": "8", "LOCAL_RANK": "3"},
            ("torchrun", 7, 8, 3),
        ),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3", "SLURM_PROCID": "0"}, ("mpirun", 2, 3, None)),
        (
            {"PMI_RANK": "1", "PMI_SIZE": "2", "PMI_JOBID": "7.0", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"},
            ("srun", 1, 2, None),
        ),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, ("mpiexec", 1, 2, None)),
        ({"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2", "HOROVOD_LOCAL_RANK": "1"}, ("horovodrun", 1, 2, 1)),
    ],
)
def test_the_rank_comes_from_the_innermost_launcher(environment, expected):
    place = launcher_environment(environment)
    assert (place and (place.name, place.rank, place.size, place.local_rank)) == expected


IN_SRUNS_SHELL = """
import os
from jagline.cluster._launchers import launcher_environment
def size(task):
    variables = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_PTY_PORT": "40000", "SLURM_TASK_PID": str(task)}
    return getattr(launcher_environment(variables), "size", 1)
under_another_srun = size(os.getppid())
os.open(os.ttyname(os.openpty()[1]), os.O_RDWR)  # now its controlling terminal
print(under_another_srun, size(os.getppid()), size(os.getpid()), flush=True)
os._exit(0)
"""


def test_what_is_typed_into_the_shell_of_srun_pty_is_one_process():
    ((out, _),) = run_together(([sys.executable, "-c", IN_SRUNS_SHELL], {"start_new_session": True}))
    assert out == "4 1 4\n"


def on_loopback_only(*arguments):
    """Launchers listen on every interface and Ray asks metadata addresses, so they get a network of their own."""
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here")
    return ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *arguments]


def require(module):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")


def torchrun():
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--no-python",
    ]


def mpirun():
    if not shutil.which("mpirun") or b"Open MPI" not in subprocess.check_output(["mpirun", "--version"]):
        pytest.skip("Open MPI's mpirun is not on the path")
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]


def mpich():
    if not shutil.which("mpiexec.hydra"):
        pytest.skip("MPICH's mpiexec.hydra is not on the path")
    return ["mpiexec.hydra", "-hosts", "127.0.0.1", "-n", 2]


def horovodrun():
    require("horovod")
    return [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", 2]


@pytest.mark.long
@pytest.mark.parametrize("launcher", [torchrun, mpirun, mpich, horovodrun])
@pytest.mark.parametrize("tables", [[], ["--split-tables"]], ids=["replicated", "split"])
def test_the_command_under_a_launcher(job, tmp_path, launcher, tables):
    arguments, check = job
    ((out, _),) = run_together((on_loopback_only(*launcher(), *JAGLINE, *arguments, "--out", tmp_path, *tables), {}))
    check(tmp_path, out)


@pytest.fixture
def quiet_ray(tmp_path_factory):
    require("ray")
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return os.environ | settings | {"GLOO_SOCKET_IFNAME": "lo"}


WITH_RAY = """
import subprocess, sys, ray
cluster = ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1",
                   num_cpus=4, object_store_memory=10**8)
sys.exit(subprocess.call([*sys.argv[1:], cluster["gcs_address"]]))
"""


@pytest.mark.long
@pytest.mark.parametrize("servers", [0, 1])
def test_the_command_submitted_to_ray(job, tmp_path, quiet_ray, servers):
    arguments, check = job
    submit = [*JAGLINE, *arguments, "--out", tmp_path, "--workers", 2, "--servers", servers, "--ray"]
    ((out, _),) = run_together((on_loopback_only(sys.executable, "-c", WITH_RAY, *submit), {"env": quiet_ray}))
    check(tmp_path, out)


@pytest.fixture(scope="module")
def example_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    run_together(([sys.executable, EXAMPLES / "own_model.py"], {"cwd": folder}))
    return folder / "runs" / "own-model"


@pytest.mark.long
@pytest.mark.parametrize("launcher", [torchrun, mpirun, mpich, horovodrun])
def test_the_example_script_under_a_launcher(example_alone, tmp_path, launcher):
    run_together((on_loopback_only(*launcher(), sys.executable, EXAMPLES / "own_model.py"), {"cwd": tmp_path}))
    assert_same_bits(tmp_path / "runs" / "own-model", example_alone)
    assert (tmp_path / "runs" / "own-model" / "logs" / "worker-1.log").exists()


@pytest.mark.long
def test_the_example_script_in_a_torch_trainer(example_alone, tmp_path, quiet_ray):
    script = on_loopback_only(sys.executable, "-c", WITH_RAY, sys.executable, EXAMPLES / "ray_train.py")
    run_together((script, {"cwd": tmp_path, "env": quiet_ray}))
    assert_same_bits(tmp_path / "runs" / "own-model", example_alone)


@pytest.mark.long
def test_packing_on_ray(tmp_path, quiet_ray):
    job = [*IN_SMALL_PARTS, "pack", "ctr", log_in_files(tmp_path / "log"), "--label", "click", "--json", "--out"]
    run_together(([*job, tmp_path / "alone"], {}))
    submit = on_loopback_only(sys.executable, "-c", WITH_RAY, *job, tmp_path / "store", "--workers", 2, "--ray")
    ((out, _),) = run_together((submit, {"env": quiet_ray}))
    assert '"rows": 3000' in out and contents(tmp_path / "store") == contents(tmp_path / "alone")


@pytest.mark.long
def test_scoring_on_ray_and_under_slurm(tmp_path, quiet_ray):
    job = predicting(tmp_path)
    submit = on_loopback_only(sys.executable, "-c", WITH_RAY, *job, tmp_path / "ray.csv", "--workers", 2, "--ray")
    run_together((submit, {"env": quiet_ray}))
    run_together(*(([*job, tmp_path / "slurm.csv"], slurm(rank) | {"cwd": tmp_path}) for rank in range(2)))
    assert len({(tmp_path / f"{name}.csv").read_bytes() for name in ("alone", "ray", "slurm")}) == 1
    own_files = [[*job[:-2], tmp_path / "log" / name, "--out", f"{name}.csv"] for name in ("a.csv", "b.csv.gz")]
    refused = run_together(*((own_files[rank], slurm(rank) | {"cwd": tmp_path}) for rank in range(2)), status=2)
    assert all("different models, paths or options" in errors for _, errors in refused)


@pytest.mark.long
@pytest.mark.parametrize("caches", ["aa", "ab"])
def test_launched_training_packs_together_if_the_cache_is_shared(tmp_path, command, caches):
    job = ["train", "ctr", "--train", log_in_files(tmp_path / "log"), "--valid", log_in_files(tmp_path / "valid", 1)]
    job += ["--label", "click", "--steps", 3, "--exact", "--model", "deepfm", "--no-statistics", "--out"]
    places = [{"env": slurm(rank)["env"] | {"JAGLINE_CACHE": str(tmp_path / each)}} for rank, each in enumerate(caches)]
    results = run_together(*(([*IN_SMALL_PARTS, *job, tmp_path / "run"], place) for place in places))
    assert sum(err.count(" on 2 workers\n") for _, err in results) == (2 if caches == "aa" else 0)
    run_together(([*IN_SMALL_PARTS, *job, tmp_path / "alone"], {}))
    assert_same_bits(tmp_path / "run", tmp_path / "alone")
