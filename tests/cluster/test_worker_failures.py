"""Real exceptions, kills and freezes."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import toys
from toys import BCE, Net, adam, assert_same_bits, is_alive, wait_for

import jagline as jl

OPTIONS = {"optimizer": adam, "batch_size": 20, "shuffle": False, "exact": True, "checkpoint_every": 2}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return toys.store(tmp_path_factory.mktemp("data") / "train", 200)


def failing(fault):
    """A loss that calls `fault` on row 75, which the second of two workers has at step 3."""

    def loss(output, batch):
        if 75 in batch["number"]:
            fault()
        return (output - batch["label"]).square()

    return loss


def workers_left():
    return [
        child
        for child in psutil.Process().children(recursive=True)
        if is_alive(child) and "cluster" in str(child.cmdline())
    ]


def test_an_exception_reaches_the_caller_once_with_its_traceback(tmp_path, train, capfd):
    def explode():
        raise ValueError("no such luck")

    with pytest.raises(
        jl.WorkerError, match=r"(?s)worker 1 of 2 failed at step 3:.*in explode.*ValueError: no such luck"
    ):
        jl.fit(Net(), failing(explode), train, out=tmp_path, workers=2, **OPTIONS)
    assert "Traceback" not in capfd.readouterr().err
    assert not workers_left()


def test_a_killed_worker_is_reported_as_that_and_restarts_give_the_same_bits(tmp_path, train, capsys):
    loss = failing(lambda: toys.kill_once(tmp_path / "killed"))
    run = jl.fit(
        Net(noisy=True), loss, train, out=tmp_path / "run", workers=2, recovery=jl.Recovery(max_restarts=1), **OPTIONS
    )
    err = capsys.readouterr().err
    assert "worker 1 of 2 was killed by SIGKILL" in err
    assert "resumed from step 2" in err
    assert not workers_left()
    assert_same_bits(run.path, jl.fit(Net(noisy=True), loss, train, out=tmp_path / "unbroken", **OPTIONS).path)


@pytest.mark.parametrize("freeze", [lambda: time.sleep(300), lambda: os.kill(os.getpid(), signal.SIGSTOP)])
def test_a_frozen_worker_ends_the_job(tmp_path, train, freeze):
    with pytest.raises(jl.WorkerError, match="worker 1 of 2 is frozen at step 3"):
        jl.fit(Net(), failing(freeze), train, out=tmp_path, workers=2, recovery=jl.Recovery(timeout=4), **OPTIONS)
    assert not workers_left()


def test_the_timeout_does_not_fire_in_a_long_validation_or_save(tmp_path, train):
    class Slow(Net):
        def forward(self, batch):
            time.sleep(0 if self.training else 0.9)
            return super().forward(batch)

        def state_dict(self, **options):
            if os.getpid() != caller and not (tmp_path / "slept").exists():
                (tmp_path / "slept").touch()
                time.sleep(4.5)
            return super().state_dict(**options)

    caller = os.getpid()
    run = jl.fit(
        Slow(), BCE, train, out=tmp_path, valid=train, steps=3, workers=2, recovery=jl.Recovery(timeout=4), **OPTIONS
    )
    assert run.finished
    assert (tmp_path / "slept").exists()


def test_a_job_that_cannot_be_sent_says_why(tmp_path, train):
    lock = threading.Lock()
    with pytest.raises(jl.JaglineError, match="cannot be sent to its workers: .*lock"):
        jl.fit(Net(), failing(lambda: lock), train, out=tmp_path, workers=2, **OPTIONS)


ENDLESS = """
import sys, toys, jagline as jl
class Local(toys.Net): pass
jl.fit(Local(noisy=True), lambda output, batch: output.square(), sys.argv[1], out="run", optimizer=toys.adam,
       batch_size=20, steps=10**9, checkpoint_every=lambda step: step == 1, workers=2)
"""


@pytest.fixture
def endless(tmp_path, train):
    """A `python -c` job on two workers that has passed its first checkpoint, and those workers."""
    job = toys.start_python(ENDLESS, tmp_path, train.path)
    try:
        wait_for(lambda: (tmp_path / "run" / "summary.json").exists() or job.poll() is not None)
        workers = psutil.Process(job.pid).children(recursive=True)
        assert len(workers) == 2, (tmp_path / "stderr").read_text()
        yield job, workers
    finally:
        job.kill()
        job.wait()


def test_a_running_job_is_private_and_a_killed_one_leaves_nothing_in_the_way(tmp_path, train, endless, capsys):
    job, workers = endless
    addresses = {connection.laddr.ip for worker in workers for connection in worker.net_connections()}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1"}

    def same_job():
        options = {"optimizer": adam, "batch_size": 20, "steps": 10**9, "callbacks": [lambda event: event.stop()]}
        return jl.fit(Net(noisy=True), BCE, train, out=tmp_path / "run", resume="anyway", **options)

    with pytest.raises(jl.JaglineError, match="another job is running"):
        same_job()
    assert jl.fit(Net(), BCE, train, out=tmp_path / "beside", **OPTIONS).finished  # on the same store
    workers[1].suspend()
    job.kill()
    wait_for(lambda: not any(map(is_alive, workers)), seconds=10)
    assert same_job().step == 2
    assert "resumed from step 1" in capsys.readouterr().err


def test_no_process_outlives_a_killed_first_worker(tmp_path, endless):
    job, workers = endless
    workers[0].kill()
    wait_for(lambda: not any(map(is_alive, workers)), seconds=10)
    assert job.wait(60) == 1
    assert "worker 0 of 2 was killed by SIGKILL" in (tmp_path / "stderr").read_text()


def test_sigterm_to_every_process_saves_a_checkpoint(tmp_path, endless):
    job, workers = endless
    for process in (job, *workers):
        process.terminate()
    assert job.wait(60) == 128 + signal.SIGTERM
    assert f"step {jl.Run(tmp_path / 'run').step} is saved" in (tmp_path / "stderr").read_text()
    assert len(list(tmp_path.glob("run/checkpoints/step-*"))) == 2
    assert not any(map(is_alive, workers))


def test_ctrl_c_reaches_the_workers_through_the_caller(tmp_path, train):
    caller = os.getpid()

    def interrupt(event):
        if (event.kind, event.step) == ("step", 3):
            os.kill(caller, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        jl.fit(
            Net(),
            BCE,
            train,
            out=tmp_path,
            steps=10**9,
            workers=2,
            callbacks=[interrupt],
            **OPTIONS | {"checkpoint_every": None},
        )
    assert jl.Run(tmp_path).step >= 3


def test_a_script_needs_no_guard_and_finds_the_modules_beside_it(tmp_path, train):
    """The script and its workers start as a user's do, without the warm server."""
    (tmp_path / "project").mkdir()
    (tmp_path / "random.py").write_text("raise SystemExit('the working folder is not on the path')")
    (tmp_path / "project" / "beside.py").write_text(
        "import torch\nclass Model(torch.nn.Linear):\n"
        "    def forward(self, batch): return super().forward(batch['x'])\n"
    )
    (tmp_path / "project" / "script.py").write_text(
        "import sys, torch, beside, jagline as jl\nprint('started')\n"
        "run = jl.fit(beside.Model(3, 1), torch.nn.MSELoss(), sys.argv[1], out='run', batch_size=50, workers=2,\n"
        "             optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))\nprint(run.step)\n"
    )
    output = subprocess.check_output([sys.executable, "project/script.py", train.path], cwd=tmp_path, text=True)
    assert output == "started\n4\n"
