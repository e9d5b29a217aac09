"""What crosses the network: each model once, and before the first step only the shards that it reads."""

import time

import fsspec
import pytest
import s3_on_loopback
import toys
from click_logs import criteo_like
from fsspec.implementations.memory import MemoryFileSystem
from s3_on_loopback import finish_downloads

import jagline as jl
from jagline.features import Features
from jagline.remote import _objects
from jagline.runs import _checkpoints


@pytest.mark.parametrize("least_bytes", [0, _checkpoints.LEAST_BYTES], ids=["in the background", "at once"])
def test_a_model_is_uploaded_once(tmp_path, bucket, proxy, s3, new_machine, monkeypatch, least_bytes):
    monkeypatch.setattr(_checkpoints, "LEAST_BYTES", least_bytes)
    data, out = toys.store(tmp_path / "store", 64), f"{bucket}/run"
    options = {"batch_size": 16, "steps": 4, "checkpoint_every": 2, "logging": jl.Logging(every=1)}
    jl.fit(model := toys.Net(), toys.BCE, data, valid=data, out=out, optimizer=toys.adam, **options)
    models = [name for name in s3.find(out) if name.endswith(".safetensors") and "optimizer" not in name]
    sent = [path for path in proxy.uploads if path.endswith(".safetensors") and "optimizer" not in path]
    assert (len(models), len(sent)) == (4, 2)  # two checkpoints; the best model and the kept one are the last's
    new_machine()
    jl.Run(out).load_weights(loaded := toys.Net(seed=1))
    toys.assert_same_bits(model, loaded)


def test_ctr_takes_its_first_steps_while_other_shards_cannot_be_had(tmp_path, bucket, proxy, new_machine, command, s3):
    command("pack", "ctr", criteo_like(tmp_path / "log.tsv", 1600), "--out", tmp_path / "packed")
    packed = jl.Store(tmp_path / "packed")
    local = jl.write(tmp_path / "store", packed, shard_rows=100, metadata=packed.metadata)
    Features.load(packed.path / "features").save(local.path / "features")
    s3.put(str(local.path), f"{bucket}/store", recursive=True)
    job = [
        "train",
        "ctr",
        "--steps",
        2,
        "--batch-size",
        16,
        "--hidden",
        8,
        "--dim",
        2,
        "--shuffle-shards",
        2,
        "--train",
    ]
    expected = command(*job, local.path, "--out", tmp_path / "local", "--json")
    rows = [row for step in range(2) for row in jl.Run(tmp_path / "local").loader().rows_at(step)]
    needed = {f"shard-{row // 100:05d}.arrow" for row in rows}
    assert len(needed) == 2

    new_machine()
    proxy.fault = lambda method, path: (
        403 if path.endswith(".arrow") and path.rpartition("/")[2] not in needed else None
    )
    assert (
        command(*job, f"{bucket}/store", "--out", tmp_path / "remote", "--json").json["steps"] == expected.json["steps"]
    )
    finish_downloads()
    toys.assert_same_bits(tmp_path / "remote", tmp_path / "local")


def test_a_report_does_not_replace_a_users_page_in_a_remote_run(tmp_path, bucket, s3):
    out = f"{bucket}/run"
    jl.fit(toys.Net(), toys.BCE, toys.store(tmp_path / "store", 32), out=out, optimizer=toys.sgd, batch_size=16)
    s3.pipe(f"{out}/report.html", b"mine")
    with pytest.raises(jl.JaglineError, match="is not one that jagline wrote"):
        jl.report(out)
    assert s3.cat(f"{out}/report.html") == b"mine"


def test_a_large_download_holds_two_parts_at_a_time(tmp_path, bucket, s3, monkeypatch):
    content = bytes(range(256)) * 4096
    s3.pipe(f"{bucket}/large", content)
    monkeypatch.setattr(_objects._file_system(bucket)[0], "default_block_size", len(content) // 16)
    under_way, most, relay = [], [], s3_on_loopback._Handler.relay

    def counted(handler):
        if "Range" in handler.headers:
            under_way.append(handler)
            most.append(len(under_way))
            time.sleep(0.02)  # so that all which are asked for together overlap
            under_way.remove(handler)
        relay(handler)

    monkeypatch.setattr(s3_on_loopback._Handler, "do_GET", counted)
    _objects.download(f"{bucket}/large", tmp_path / "large")
    assert (tmp_path / "large").read_bytes() == content
    assert max(most, default=1) <= 2  # older releases of s3fs ask for no parts


def test_a_file_system_is_asked_nothing_that_it_cannot_do(tmp_path):
    class Strict(MemoryFileSystem):
        """As sftp, which passes every option on to its SSH client, and can rename but not copy."""

        protocol = "strict"

        def __init__(self):
            super().__init__()

        def cp_file(self, *paths):
            raise NotImplementedError

        def mv(self, old, new):
            self.pipe_file(new, self.cat_file(old))
            self.rm_file(old)

    fsspec.register_implementation("strict", Strict, clobber=True)
    (tmp_path / "sent").write_bytes(b"rows")
    _objects.upload(tmp_path / "sent", "strict://folder/file")
    _objects.move("strict://folder/file", "strict://folder/moved")
    assert [_objects.read(f"strict://folder/{name}") for name in ("file", "moved")] == [None, b"rows"]


def test_a_run_is_continued_from_object_storage_into_it(tmp_path, bucket, new_machine):
    days = [criteo_like(tmp_path / f"{number}.tsv", 60, number) for number in (0, 1)]
    for place in (bucket, tmp_path):
        jl.train("ctr", train=days[0], out=f"{place}/first", steps=2, hidden="4", dim=2, min_count=5)
        new_machine()
        run = jl.train("ctr", train=days[1], out=f"{place}/second", continue_from=f"{place}/first")
    assert run.settings["lineage"][-1]["added"]
    toys.assert_same_bits(jl.Run(f"{bucket}/second").path, run.path)
