"""One ctr job, with clipping and dropout, for every way of launching it."""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import warm_python
from click_logs import criteo_like

JAGLINE = [sys.executable, "-m", "jagline"]


def ctr_job(folder, steps=30):
    train, valid = criteo_like(folder / "train.tsv", 700), criteo_like(folder / "valid.tsv", 90, 1)
    options = f"--exact --steps {steps} --clip 0.3 --dropout 0.2 --hidden 32 --checkpoint-every 10 --log-every 5"
    return [
        "train",
        "ctr",
        "--train",
        str(train),
        "--valid",
        str(valid),
        "--test",
        str(valid),
        *options.split(),
        "--json",
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(*commands):
    """Processes, from (arguments, options) pairs, that are killed if they outlive the block."""
    with ExitStack() as cleanup:
        processes = []
        for arguments, options in commands:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(cleanup.enter_context(warm_python.Popen(list(map(str, arguments)), **pipes | options)))
            cleanup.callback(processes[-1].kill)
        yield processes


def run_together(*commands, status=0):
    """Each process's (output, errors)."""
    with running(*commands) as processes:
        results = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), [err for _, err in results]
    return results
