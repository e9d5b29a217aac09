import pytest
import toys

import jagline as jl
from jagline.remote import _objects
from jagline.runs._storage import claimed_run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toys.store(tmp_path_factory.mktemp("data") / "store", 96)


def fit(data, out, **options):
    usual = {"batch_size": 16, "steps": 6, "checkpoint_every": 2, "logging": jl.Logging(every=1, progress=False)}
    return jl.fit(toys.Net(noisy=True), toys.BCE, data, out=out, optimizer=toys.adam, **usual | options)


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return fit(data, tmp_path_factory.mktemp("unbroken"))


def test_training_through_a_quarter_sized_cache_and_503s_equals_local_training(tmp_path, bucket, proxy, new_machine):
    shards, epochs = 16, 2
    local = jl.write(tmp_path / "store", toys.rows(64 * shards), shard_rows=64)
    size = sum(path.stat().st_size for path in local.path.glob("*.arrow"))
    options = {"steps": None, "epochs": epochs, "checkpoint_every": 50, "exact": True, "clip": 1.0}
    options |= {"batching": jl.Batching(shuffle_shards=2), "slices": 2}
    expected = fit(local, tmp_path / "run", **options)

    proxy.fail_every(5)
    url = jl.write(f"{bucket}/store", local, shard_rows=64).url
    downloads = new_machine(size // 4)
    fit(url, f"{bucket}/run", workers=2, **options)
    fetched = proxy.downloads().total()
    print(f"{proxy.injected} 503s; {fetched} downloads of {shards} shards in {epochs} epochs, by two workers")
    assert proxy.injected > 15
    assert shards * epochs - 4 <= fetched <= shards * epochs * 1.25
    assert sum(path.stat().st_size for path in downloads.glob("*-*")) <= size // 4

    new_machine()
    run = jl.Run(f"{bucket}/run")
    toys.assert_same_bits(run.path, expected.path)
    assert (run.url, run.step, run.finished) == (f"{bucket}/run", expected.step, True)
    assert run.loader().batch_at(70)["user"] == expected.loader().batch_at(70)["user"]
    assert not proxy.downloads("optimizer.safetensors")


def test_a_run_resumes_on_another_machine_wherever_a_push_was_cut(bucket, data, unbroken, proxy, new_machine, capsys):
    cuts = {
        ("PUT", "step-000000004/optimizer.safetensors"): 2,
        ("PUT", "step-000000004/state.json"): 2,
        ("DELETE", "step-000000002/model.safetensors"): 6,
    }
    for number, (cut, resumed_from) in enumerate(cuts.items()):
        out = f"{bucket}/run-{number}"
        proxy.fault = lambda method, path, cut=cut: 403 if method == cut[0] and path.endswith(cut[1]) else None
        with pytest.raises(jl.JaglineError, match=f"{out}/checkpoints/{cut[1]}"):
            fit(data, out)
        proxy.reset()
        new_machine()
        capsys.readouterr()
        run = fit(data, out, resume="must")
        said = capsys.readouterr().err
        assert f"step {resumed_from}" in said and "warning" not in said
        toys.assert_same_bits(jl.Run(out).path, unbroken.path)
        assert [line["loss"] for line in jl.Run(out).history] == [line["loss"] for line in unbroken.history]
        assert run.url == out


def test_the_bucket_ends_up_as_a_local_run_would(tmp_path, bucket, data, s3, proxy, new_machine):
    out = f"{bucket}/run"
    for place in (out, tmp_path / "local"):
        run = fit(data, place, valid=data, steps=2)
        proxy.reset()
        assert fit(data, run.path, valid=data, steps=4).step == 4
        assert not proxy.downloads("safetensors")  # this machine's mirror is up to date
        new_machine()
        run = fit(data, place, resume="never", steps=1, seed=1)
    files = {path.relative_to(run.path).as_posix() for path in run.path.rglob("[!.]*") if path.is_file()}
    assert {name.split("/run/")[1] for name in s3.find(out)} == files | {".owner"}
    assert (jl.Run(out).step, jl.Run(f"{out}/replaced-1").step) == (1, 4)


def test_a_later_job_takes_the_run_over(bucket, data, unbroken, new_machine):
    out = f"{bucket}/run"

    def rivals(event):
        if (event.kind, event.step) == ("checkpoint", 2):
            with pytest.raises(jl.JaglineError, match=f"another job is writing {out}"):
                fit(data, out)
            new_machine()
            with pytest.raises(jl.JaglineError, match=f"cannot resume the run in {out}"):
                fit(data, out, seed=1)
        if (event.kind, event.step) == ("checkpoint", 4):
            fit(data, out)

    with pytest.raises(jl.JaglineError, match=f"has taken over {out}"):
        fit(data, out, callbacks=[rivals])
    assert jl.Run(out).finished
    toys.assert_same_bits(jl.Run(out).path, unbroken.path)


def test_a_job_does_not_start_on_a_run_that_changed_after_it_was_pulled(bucket, data, s3):
    out = f"{bucket}/run"
    with pytest.raises(jl.JaglineError, match=f"another job has just saved to {out}"), claimed_run(out) as storage:
        s3.pipe(f"{out}/config.json", b"theirs")
        storage.push()
    assert s3.cat(s3.find(out)) == {f"{out[5:]}/config.json": b"theirs"}


def test_other_files_are_not_taken_for_a_run(bucket, data, s3):
    s3.pipe(f"{bucket}/mine/notes.txt", b"keep")
    for out in ("mine", "mine/notes.txt"):
        with pytest.raises(jl.JaglineError, match="is not a jagline run"):
            fit(data, f"{bucket}/{out}")
    with pytest.raises(jl.JaglineError, match=f"{bucket}/mine is not a run folder"):
        jl.Run(f"{bucket}/mine")
    assert len(s3.find(bucket)) == 1


def test_first_weights_come_from_a_url(tmp_path, bucket, data, unbroken, s3):
    s3.put(str(unbroken.path), f"{bucket}/first", recursive=True)
    expected = fit(data, tmp_path / "local", init=unbroken.path, steps=1)
    for number, init in enumerate([f"{bucket}/first", f"{bucket}/first/model.safetensors"]):
        toys.assert_same_bits(fit(data, tmp_path / str(number), init=init, steps=1).path, expected.path)


def test_a_job_that_is_taken_over_within_an_upload_changes_nothing_more(bucket, data, s3, proxy, monkeypatch):
    out, upload = f"{bucket}/run", _objects.upload

    def taken_over(source, target):
        upload(source, target)
        if target.endswith("step-000000006/state.json"):
            s3.pipe(f"{out}/.owner", b"elsewhere 1")
            proxy.reset()

    monkeypatch.setattr(_objects, "upload", taken_over)
    with pytest.raises(jl.JaglineError, match="a later job, on 'elsewhere'"):
        fit(data, out)
    assert {method for method, _ in proxy.served} <= {"GET", "HEAD"}


def test_a_job_restores_what_an_earlier_jobs_last_requests_destroyed(bucket, s3):
    out, names = f"{bucket}/run", ["config.json", "model.safetensors", "checkpoints/step-000000002/state.json"]
    with claimed_run(out) as storage:
        (storage.folder / names[2]).parent.mkdir(parents=True)
        for name in names:
            (storage.folder / name).write_text(name)
        storage.push()
        s3.pipe(f"{out}/{names[1]}", b"an older model")
        s3.rm(f"{out}/{names[2]}")
    assert [s3.cat(f"{out}/{name}").decode() for name in names] == names
