from click_logs import criteo_like


def test_a_run_in_object_storage_has_its_report_there(command, bucket, s3, new_machine, tmp_path):
    run, page = f"{bucket}/clicks", f"{bucket}/clicks/report.html"
    data = criteo_like(tmp_path / "train.tsv", 100)
    command("train", "ctr", "--train", data, "--steps", 2, "--hidden", 8, "--dim", 2, "--out", run)
    left = s3.cat(page)
    assert b"<h1>clicks</h1>" in left
    assert b"Calibration" in left

    s3.rm(page)
    new_machine()
    assert command("report", run).out.strip() == page
    assert s3.cat(page) == left
    command("report", run, "--out", tmp_path / "copy.html")
    assert (tmp_path / "copy.html").read_bytes() == left
