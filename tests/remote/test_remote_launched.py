import os

import pytest
from launched import JAGLINE, ctr_job, free_port, run_together
from small_parts import IN_SMALL_PARTS, contents, log_in_files
from toys import assert_same_bits

import jagline as jl


@pytest.mark.long
def test_processes_that_share_no_folder_resume_a_remote_run(tmp_path, bucket, command):
    def start(role, steps):
        layout = ["--workers", 2, "--servers", 1, "--address", f"127.0.0.1:{port}", "--role", role]
        own_cache = os.environ | {"JAGLINE_CACHE": str(next(caches))}
        return [*JAGLINE, *jobs[steps], "--out", f"{bucket}/run", *layout], {"env": own_cache}

    caches = (tmp_path / f"machine-{number}" for number in range(6))
    jobs = {steps: [*ctr_job(tmp_path, steps), "--valid-every-steps", 10] for steps in (10, 20)}
    for steps in jobs:
        port = free_port()
        results = run_together(*(start(role, steps) for role in ("worker", "worker", "server")))
    assert sum("resumed from step 10" in err for _, err in results) == 1
    command(*jobs[20], "--out", tmp_path / "alone")
    assert_same_bits(jl.Run(f"{bucket}/run").path, tmp_path / "alone")


@pytest.mark.long
def test_workers_that_share_no_folder_pack_to_a_url(tmp_path, bucket, s3):
    def start(rank):
        place = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        place["JAGLINE_CACHE"] = tmp_path / f"machine-{rank}"
        return [*job, f"{bucket}/store", "--overwrite"], {"env": os.environ | {k: str(v) for k, v in place.items()}}

    s3.put(str(log_in_files(tmp_path / "log")), f"{bucket}/log", recursive=True)
    jl.write(f"{bucket}/store", [{"old": row} for row in range(3)])
    job, port = [*IN_SMALL_PARTS, "pack", "ctr", f"{bucket}/log", "--label", "click", "--out"], free_port()
    run_together(start(0), start(1), ([*job, tmp_path / "alone"], {}))
    s3.get(f"{bucket}/store", str(tmp_path / "copy"), recursive=True)
    assert contents(tmp_path / "copy") == contents(tmp_path / "alone")
