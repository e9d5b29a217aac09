"""Two elastic torchrun agents on loopback. Each counts restarts for itself."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest
from launched import JAGLINE, ctr_job, running
from starts import starts_of
from toys import assert_same_bits, is_alive, logged_steps, wait_for

pytestmark = pytest.mark.long

STEPS, KILLS = 400, 10


class Agents:
    def __init__(self, folder, job, cleanup):
        self._folder, self._job, self._cleanup, self._agents = folder, job, cleanup, []
        # torchrun listens on every interface, so the agents get a network of their own.
        network = ["unshare", "-n", "sh", "-c", "ip link set lo up; echo ready; exec sleep infinity"]
        (self._holder,) = cleanup.enter_context(running((network, {})))
        assert self._holder.stdout.readline() == "ready\n"

    def start(self, nodes):
        torchrun = (
            f"-m torch.distributed.run --nnodes {nodes} --max-restarts {3 * KILLS} --local-addr 127.0.0.1 "
            "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400 --rdzv-id job "
            f"--rdzv-conf is_host={not self._agents},last_call_timeout=3 --no-python"
        )
        command = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net", sys.executable, *torchrun.split(), *self._job]
        log = self._cleanup.enter_context((self._folder / "log").open("a"))
        options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": log, "stderr": log}
        self._agents += self._cleanup.enter_context(running((command, options)))
        self._cleanup.callback(self._kill_workers)  # they have sessions of their own

    def workers(self):
        assert all(agent.poll() is None for agent in self._agents), self.log()
        return [worker for agent in self._agents for worker in psutil.Process(agent.pid).children() if is_alive(worker)]

    def wait_for_steps(self, count, *, after_start):
        """Until the job has had more than `after_start` starts, and has then logged some lines."""
        wait_for(lambda: self.workers() is not None and len(self.starts()) > after_start)
        history = self._folder / "run" / "metrics.jsonl"
        goal = self.starts()[-1][1] // 5 + count
        wait_for(lambda: history.exists() and history.read_bytes().count(b"\n") >= goal)

    def starts(self):
        return starts_of(self._folder / "run")

    def log(self):
        return (self._folder / "log").read_text()

    def finish(self):
        assert [agent.wait(240) for agent in self._agents] == [0, 0], self.log()

    def _kill_workers(self):
        for agent in self._agents:
            for worker in psutil.Process(agent.pid).children() if agent.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    worker.kill()


@pytest.fixture
def agents(tmp_path, command):
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here")
    arguments = ctr_job(tmp_path, STEPS)
    command(*arguments, "--out", tmp_path / "alone")
    with ExitStack() as cleanup:
        yield Agents(tmp_path, [*JAGLINE, *arguments, "--out", tmp_path / "run"], cleanup)
    assert_same_bits(*(tmp_path / name / "checkpoints" / f"step-{STEPS:09d}" for name in ("run", "alone")))
    assert logged_steps(tmp_path / "run") == logged_steps(tmp_path / "alone")


@pytest.mark.timeout(200 + 90 * KILLS)
def test_a_worker_is_killed_again_and_again(agents):
    agents.start(nodes=2)
    agents.start(nodes=2)
    generator, workers, starts = random.Random(0), [], 0
    for kill in range(KILLS):
        wait_for(lambda old=workers: len(set(agents.workers()) - set(old)) == 2)
        if kill % 4 != 3:  # or else it comes before the rendezvous, and leaves one worker waiting
            agents.wait_for_steps(generator.randint(1, 5), after_start=starts)
        workers, starts = agents.workers(), len(agents.starts())
        generator.choice(workers).kill()
    agents.finish()
    assert agents.starts()[-1][1] > 0


def test_a_node_joins_after_a_failure(agents, monkeypatch):
    # Otherwise torchrun announces the workers' address only in its first round, and a later agent waits in vain.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    agents.start(nodes="1:2")
    agents.wait_for_steps(3, after_start=0)
    agents.workers()[0].kill()
    agents.wait_for_steps(3, after_start=1)
    (alone,) = agents.workers()
    alone.suspend()  # or it might finish before the other node is up
    agents.start(nodes="1:2")
    wait_for(lambda: f"{alone.pid} closing signal SIGTERM" in agents.log())
    alone.resume()
    agents.wait_for_steps(1, after_start=2)
    assert [worker.environ()["TORCHELASTIC_RESTART_COUNT"] for worker in agents.workers()] == ["1", "0"]
    agents.finish()
    assert [size for size, _ in agents.starts()] == [1, 1, 2]
