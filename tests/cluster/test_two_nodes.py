"""torchrun on two nodes, each a network namespace, joined by a link that can be cut."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from launched import JAGLINE, ctr_job, run_together, running
from small_parts import IN_SMALL_PARTS, contents, log_in_files, predicting
from toys import assert_same_bits, logged_steps, wait_for

import jagline as jl

pytestmark = pytest.mark.long

STEPS = 400


class Node:
    def __init__(self, holder, number):
        self.holder, self.address, self.link = holder, f"10.77.0.{number + 1}", f"node{number}"

    def inside(self, *arguments):
        return ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net", *map(str, arguments)]

    def ip(self, command):
        subprocess.run(self.inside("ip", *command.split()), check=True)


@pytest.fixture
def nodes():
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here")
    with running(*[(["unshare", "-n", "sh", "-c", "echo ready; exec sleep 1000"], {})] * 2) as holders:
        assert [holder.stdout.readline() for holder in holders] == ["ready\n"] * 2
        first, second = (Node(holder, number) for number, holder in enumerate(holders))
        first.ip(f"link add node0 type veth peer name node1 netns {second.holder.pid}")
        for node in (first, second):
            for command in (
                "link set lo up",
                f"address add {node.address}/24 dev {node.link}",
                f"link set {node.link} up",
            ):
                node.ip(command)
        yield first, second


@pytest.fixture
def job(tmp_path, command):
    arguments = ctr_job(tmp_path, STEPS)
    command(*arguments, "--out", tmp_path / "alone")
    yield [*JAGLINE, *arguments, "--out", tmp_path / "run", "--timeout", 15]
    assert_same_bits(*(tmp_path / name / "checkpoints" / f"step-{STEPS:09d}" for name in ("run", "alone")))
    assert logged_steps(tmp_path / "run") == logged_steps(tmp_path / "alone")


def torchrun(node, log, *arguments):
    command = node.inside(
        sys.executable, "-m", "torch.distributed.run", "--local-addr", node.address, "--no-python", *arguments
    )
    return command, {"env": os.environ | {"GLOO_SOCKET_IFNAME": node.link}, "stderr": log, "stdout": log}


def wait_for_training(run, agents):
    wait_for(lambda: (run / "summary.json").exists() or any(agent.poll() is not None for agent in agents), 240)


def kill_node(agent):
    for process in (psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_a_cut_link_ends_the_job_within_the_timeout_and_it_resumes(nodes, job, tmp_path):
    def start(port, log):
        place = ["--nnodes", 2, "--master-addr", nodes[0].address, "--master-port", port]
        return running(*(torchrun(node, log, *place, "--node-rank", rank, *job) for rank, node in enumerate(nodes)))

    with (tmp_path / "log").open("w") as log:
        with start(29500, log) as agents:
            wait_for_training(tmp_path / "run", agents)
            workers = [worker for agent in agents for worker in psutil.Process(agent.pid).children()]
            nodes[1].ip("link set node1 down")
            assert not psutil.wait_procs(workers, timeout=15 + 20)[1]
        assert (tmp_path / "log").read_text().count("lost the others at step") == 2
        assert not jl.Run(tmp_path / "run").finished
        nodes[1].ip("link set node1 up")
        with start(29501, log) as agents:
            assert [agent.wait(240) for agent in agents] == [0, 0], (tmp_path / "log").read_text()


def test_an_elastic_job_goes_on_with_fewer_nodes_when_one_is_killed(nodes, job, tmp_path):
    def agent(node, log):
        settings = f"is_host={node is nodes[0]},last_call_timeout=20,keep_alive_interval=2,keep_alive_max_attempt=5"
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"{nodes[0].address}:29400", "--rdzv-conf", settings]
        return torchrun(
            node, log, "--nnodes", "1:2", "--nproc-per-node", 2, "--max-restarts", 3, "--rdzv-id", "job", *meeting, *job
        )

    with (tmp_path / "log").open("w") as log, running(*(agent(node, log) for node in nodes)) as agents:
        wait_for_training(tmp_path / "run", agents)
        kill_node(agents[1])
        assert agents[0].wait(300) == 0, (tmp_path / "log").read_text()
    starts = [
        line.split(" ", 2)[2]
        for line in (tmp_path / "run" / "logs" / "worker-0.log").read_text().splitlines()
        if " starts " in line
    ]
    assert starts[0] == "worker 0 of 4 starts at step 0"
    assert starts[-1].startswith("worker 0 of 2 starts at step")
    assert not starts[-1].endswith("step 0")


def test_packing_on_two_nodes_with_caches_of_their_own(nodes, tmp_path):
    job = [*IN_SMALL_PARTS, "pack", "ctr", log_in_files(tmp_path / "log"), "--label", "click", "--out"]
    run_together(([*job, tmp_path / "alone"], {}))
    place, agents = ["--nnodes", 2, "--master-addr", nodes[0].address, "--master-port", 29500], []
    for rank, node in enumerate(nodes):
        command, how = torchrun(node, subprocess.PIPE, *place, "--node-rank", rank, *job, tmp_path / "store")
        agents.append((command, {"env": how["env"] | {"JAGLINE_CACHE": str(tmp_path / f"cache-{rank}")}}))
    assert [out.count("3000") + out.count("3,000") for out, _ in run_together(*agents)] == [1, 0]
    assert contents(tmp_path / "store") == contents(tmp_path / "alone")


def test_predicting_on_two_nodes(nodes, tmp_path):
    job, place = predicting(tmp_path), ["--nnodes", 2, "--master-addr", nodes[0].address, "--master-port", 29500]
    job += [tmp_path / "shared.csv", "--split-tables"]
    run_together(
        *(torchrun(node, subprocess.PIPE, *place, "--node-rank", rank, *job) for rank, node in enumerate(nodes))
    )
    assert (tmp_path / "shared.csv").read_bytes() == (tmp_path / "alone.csv").read_bytes()
