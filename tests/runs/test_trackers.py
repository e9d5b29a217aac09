"""Trackers get every line, and a resume goes on in the same tracked run. Hosted ones write local files, unplugged."""

import json
import os
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from toys import BCE, Net, sgd

import jagline as jl
from jagline.runs import _trackers

PROGRAM = """
import contextlib, json, os, pathlib, socket, sys, mlflow, toys, jagline as jl
from jagline.cli import main
from jagline.runs import _trackers

def fit(out, **more):
    logging = jl.Logging(every=2, trackers=["mlflow", "wandb", "tensorboard"])
    how = {"optimizer": toys.sgd, "batch_size": 20, "steps": 8, "checkpoint_every": 4, "valid": "rows"}
    return jl.fit(toys.Net(), toys.BCE, "rows", out=out, logging=logging, metrics={"hr@1": "auc"}, **how, **more)

toys.store("rows", 200)
with contextlib.suppress(toys.Crash):
    fit("first", callbacks=[toys.crash_after(5)])
assert [run.info.status for run in mlflow.search_runs(search_all_experiments=True, output_format="list")] == ["FAILED"]
fit("first")
pathlib.Path("log.csv").write_text("label,shop\\n" + "1,a\\n0,b\\n" * 50)
job = "train ctr --train log.csv --valid log.csv --out second --steps 4 --tracker mlflow --schedule plateau"
assert main(job.split()) == 0
client = mlflow.MlflowClient()
print(json.dumps({
    run.info.run_name: {
        "losses": sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "loss")),
        "status": run.info.status, "params": run.data.params, "metrics": list(run.data.metrics),
    }
    for run in client.search_runs([client.get_experiment_by_name("trials").experiment_id])
}))

_trackers._START_SECONDS = _trackers._END_SECONDS = 0.2
with socket.create_server(("127.0.0.1", 0)) as server:  # it takes connections, and never answers
    os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{server.getsockname()[1]}"
    how = {"optimizer": toys.sgd, "batch_size": 4, "logging": jl.Logging(every=1, trackers=["mlflow"])}
    print("the silent server", file=sys.stderr)
    print(jl.fit(toys.Net(), toys.BCE, list(toys.rows(20)), out="silent", **how).step)
    server.accept()  # MLflow did call
"""


@pytest.fixture(scope="module")
def unplugged_program(tmp_path_factory):
    """Its folder and its output. It runs in a network namespace that has loopback alone."""
    tmp_path = tmp_path_factory.mktemp("tracked")
    unplugged = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
    if not shutil.which("ip") or subprocess.run([*unplugged, "true"], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here")
    environment = os.environ | {
        "HOME": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_EXPERIMENT_NAME": "trials",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }
    done = subprocess.run(
        [*unplugged, sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "training goes on" not in done.stderr, done.stderr
    return tmp_path, done


def test_mlflow_and_wandb_go_on_in_the_same_run(unplugged_program):
    tmp_path, done = unplugged_program
    runs = json.loads(done.stdout.splitlines()[-2])
    assert sorted(runs) == ["first", "second"]
    assert runs["first"]["losses"] == [[line["step"], line["loss"]] for line in jl.Run(tmp_path / "first").history]
    assert (runs["first"]["status"], runs["first"]["params"]["batch_size"]) == ("FINISHED", "20")
    assert "valid_hr_at_1" in runs["first"]["metrics"]
    before, after = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert before.name == after.name  # the run's id
    assert b"valid_hr_at_1" in after.read_bytes() and b"valid_hr_at_1" not in before.read_bytes()


def test_a_tracker_of_ones_own_gets_each_line_and_is_closed(tmp_path, train):
    class Mine(list):
        def log(self, step, values):
            self.append({"step": step} | values)

        def close(self):
            self.append("closed")

    logging = jl.Logging(every=2, trackers=[mine := Mine()])
    run = jl.fit(Net(), BCE, train, out=tmp_path, optimizer=sgd, batch_size=20, logging=logging)
    assert mine == [*run.history, "closed"]


def test_a_server_that_never_answers_holds_up_neither_the_steps_nor_the_exit(unplugged_program):
    _, done = unplugged_program
    assert done.stdout.endswith("\n5\n")
    assert "mlflow did not take the last lines" in done.stderr.partition("the silent server")[2]


def test_lines_wait_for_a_slow_server_and_go_on_after_a_failure(capsys):
    calls, called, answers = [], threading.Event(), threading.Event()

    def log(lines):
        calls.append([line.step for line in lines])
        called.set()
        answers.wait()
        raise ConnectionError

    tracker = _trackers._Hosted("mlflow", lambda: SimpleNamespace(log=log, finish=calls.append))
    for step in range(4):
        tracker.log(step, {})
        called.wait()
    answers.set()
    tracker.finish(True)
    assert calls == [[0], [1, 2, 3], True] and capsys.readouterr().err.count("training goes on") == 1


@pytest.mark.parametrize(("tracker", "message"), [("mlfow", "did you mean"), (print, "method log")])
def test_a_wrong_tracker_is_refused_before_a_run_is_made(tmp_path, train, tracker, message):
    with pytest.raises(jl.JaglineError, match=message):
        jl.fit(
            Net(),
            BCE,
            train,
            out=tmp_path / "run",
            optimizer=sgd,
            batch_size=20,
            logging=jl.Logging(trackers=[tracker]),
        )
    assert not (tmp_path / "run").exists()
