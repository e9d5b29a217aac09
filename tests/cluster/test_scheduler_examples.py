"""The examples for schedulers, as far as they can be checked without one."""

import os
import re
from pathlib import Path

import pytest
from launched import run_together

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_torchrun_leaves_the_workers_nearly_all_of_a_pods_grace_period():
    text = (EXAMPLES / "kubernetes-job.yaml").read_text()
    (grace,) = re.findall(r"^ +terminationGracePeriodSeconds: (\d+)", text, re.MULTILINE)
    torchruns_options = text[text.index("- torchrun\n") : text.index("- --module\n")]
    (shutdown,) = re.findall(r"^ +- --shutdown-timeout=(\d+)", torchruns_options, re.MULTILINE)
    assert 0 < int(grace) - int(shutdown) <= 10


@pytest.mark.parametrize("status", [0, 1, 75, 143])
def test_the_batch_script_requeues_at_the_time_limit_and_at_no_other_end(tmp_path, status):
    for name, ending in {"srun": f"exit {status}", "scontrol": ""}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n{ending}\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    script = ["bash", EXAMPLES / "requeue.sbatch", "train", "ctr"]
    ((out, _),) = run_together((script, {"env": environment}), status=status)
    started, *after = out.splitlines()
    assert started.endswith(" jagline train ctr")
    assert after == (["scontrol requeue 7"] if status == 75 else [])
