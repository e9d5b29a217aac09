import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import toys
import warm_python
from s3_on_loopback import finish_downloads

import jagline as jl
from jagline.remote import _copies, _objects
from jagline.remote._cache import Cache

SHARDS = 8


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    def rows():
        for row in toys.rows(40 * SHARDS):
            n = row["number"]
            yield row | {"odd": n % 2 == 1, "words": ["é" * n, ""][: n % 3], "nest": [[True] * (n % 4), []][: n % 3]}

    return jl.write(tmp_path_factory.mktemp("local") / "store", rows(), shard_rows=40)


@pytest.fixture
def url(bucket, local, s3, proxy):
    s3.put(str(local.path), f"{bucket}/store", recursive=True)
    proxy.reset()
    return f"{bucket}/store"


def largest_shard(store):
    return max(path.stat().st_size for path in store.path.glob("*.arrow"))


def plain(batches):
    return [{name: got if isinstance(got, list) else got.tolist() for name, got in batch.items()} for batch in batches]


def test_a_written_store_reads_back(bucket, local, proxy):
    store = jl.write(f"{bucket}/a b/é/", local, shard_rows=100, metadata={"k": 1})
    assert (store.url, store.fingerprint, store.metadata) == (f"{bucket}/a b/é", local.fingerprint, {"k": 1})
    assert [path for method, path in proxy.served if method == "PUT"][-1].endswith("manifest.json")
    assert not proxy.downloads()
    for same in (pickle.loads(pickle.dumps(store)), jl.Store(store.path), jl.Store(Path(store.url))):
        assert (same.url, same[-1]["words"]) == (store.url, local[-1]["words"])
    assert [row for batch in store.batches(["ids"]) for row in batch["ids"].to_pylist()] == [r["ids"] for r in local]
    assert plain([jl.take(store, [])]) == plain([jl.take(local, [])])


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_other_file_systems(tmp_path, local, new_machine, scheme):
    new_machine()
    store = jl.write(f"{scheme}://{tmp_path}/deep/store", local, shard_rows=100)
    assert plain(jl.Loader(store, 50, shuffle=True)) == plain(jl.Loader(local, 50, shuffle=True))


def test_only_a_store_or_an_unfinished_upload_is_replaced(bucket, url, local, s3, proxy):
    s3.pipe(f"{bucket}/mine/notes.txt", b"keep")
    for path in ("mine", "mine/notes.txt"):
        with pytest.raises(jl.JaglineError, match="is not a store"):
            jl.write(f"{bucket}/{path}", local, overwrite=True)
    with pytest.raises(jl.JaglineError, match="already a store"):
        jl.write(url, local)
    with pytest.raises(jl.JaglineError, match="row 1"):
        jl.write(url, [{"a": 1}, {"b": 1}], overwrite=True)
    assert jl.Store(url).fingerprint == local.fingerprint

    proxy.fault = lambda method, path: 403 if method == "PUT" and path.endswith("index.bin") else None
    with pytest.raises(jl.JaglineError, match="index.bin: AccessDenied; check your credentials"):
        jl.write(url, [{"a": 1}], overwrite=True)
    assert proxy.injected == 1
    with pytest.raises(jl.JaglineError, match="its upload is not finished"):
        jl.Store(url)
    proxy.reset()
    assert jl.write(url, [{"a": 2}])[0] == {"a": 2}
    assert len(s3.ls(url)) == 3


@pytest.mark.parametrize("size", [{"batch_size": 16}, {"token_budget": 60}])
def test_shuffling_shards_downloads_each_once_an_epoch(url, local, proxy, new_machine, capsys, size):
    limit = 4 * largest_shard(local)
    downloads, options = new_machine(limit), {"shuffle": True, "shuffle_shards": 2, **size}
    remote, ours = jl.Loader(url, **options), jl.Loader(local, **options)
    for step in range(2 * len(ours)):
        assert plain([remote.batch_at(step)]) == plain([ours.batch_at(step)])
        finish_downloads()
        assert sum(path.stat().st_size for path in downloads.glob("*-*")) <= limit
    passes = 2 + ("token_budget" in size)  # the lengths are read once
    assert SHARDS < proxy.downloads().total() <= passes * SHARDS + 2  # the next epoch's first two are fetched ahead
    assert plain(remote.epoch(5)) == plain(ours.epoch(5))
    assert "warning" not in capsys.readouterr().err


def test_the_next_shards_are_fetched_before_they_are_used(url, proxy):
    loader = jl.Loader(url, 16, shuffle=True, shuffle_shards=2)
    coming = {int(row) // 40 for step in range(10) for row in loader.rows_at(step)}
    assert not proxy.downloads()
    loader.batch_at(0)
    finish_downloads()
    assert sorted(proxy.downloads().elements()) == [f"/{url[5:]}/shard-{n:05d}.arrow" for n in sorted(coming)]


def test_a_full_shuffle_in_a_small_cache_warns_and_gives_the_same_batches(url, local, new_machine, capsys):
    downloads = new_machine(2 * largest_shard(local))
    assert plain(jl.Loader(url, 90, shuffle=True)) == plain(jl.Loader(local, 90, shuffle=True))
    assert "shuffle_shards=1 (--shuffle-shards 1)" in capsys.readouterr().err
    assert len(list(downloads.glob("*-*"))) <= 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_share_a_store_and_removed_shards_are_unmapped(url, local, new_machine):
    downloads = new_machine(1)
    store, choices = jl.Store(url), np.random.default_rng(0).integers(len(local), size=(8, 3))
    with ThreadPoolExecutor(3) as pool:
        assert plain(pool.map(lambda rows: jl.take(store, rows), choices)) == plain(jl.take(local, r) for r in choices)
    finish_downloads()
    assert store[0]["number"] == 0
    assert Path("/proc/self/maps").read_text().count(str(downloads)) <= 3


@pytest.mark.parametrize("fault", [503, "cut"])
def test_transient_faults_are_retried(bucket, local, proxy, fault):
    proxy.fail_every(3, fault)
    store = jl.write(f"{bucket}/store", local, shard_rows=80)
    assert plain(jl.Loader(store, 100)) == plain(jl.Loader(local, 100))
    assert proxy.injected >= 5


def test_a_lasting_fault_is_reported(url, proxy, monkeypatch):
    monkeypatch.setenv("JAGLINE_RETRY_SECONDS", "0")
    proxy.fault = lambda method, path: 503
    with pytest.raises(jl.JaglineError, match=rf"cannot list {url}: ServiceUnavailable \(3 attempts\)"):
        jl.Store(url)


def test_damage_in_the_bucket_is_named_and_damage_in_the_cache_is_mended(url, local, s3, new_machine):
    downloads = new_machine()
    assert jl.Store(url)[0]["number"] == 0
    finish_downloads()
    (copy,) = downloads.glob("*-*")
    copy.write_bytes(bytes(copy.stat().st_size))
    assert jl.Store(url)[1]["number"] == 1

    shard = f"{url}/shard-00000.arrow"
    s3.pipe(shard, bytes(s3.size(shard)))
    with pytest.raises(jl.JaglineError, match=f"{shard} was altered"):
        jl.Store(url).verify()
    assert not list(downloads.glob("*-*"))
    s3.pipe(shard, b"short")
    with pytest.raises(jl.JaglineError, match=f"{shard} was cut"):
        jl.Store(url)
    s3.pipe(f"{url}/index.bin", b"wrong")
    with pytest.raises(jl.JaglineError, match=f"{url}/index.bin is damaged"):
        jl.Store(url)


def test_bad_urls_and_settings(bucket, url, monkeypatch):
    for path, message in [
        (f"{bucket}/absent", "there is nothing there"),
        ("s3://no-such-bucket/store", "there is nothing there"),
        ("nonsense://a/b", "cannot use nonsense://a/b"),
    ]:
        with pytest.raises(jl.JaglineError, match=message):
            jl.Store(path)
    with pytest.raises(jl.JaglineError, match="that its bucket exists"):
        jl.write("s3://no-such-bucket/store", [{"a": 1}])
    monkeypatch.setenv("JAGLINE_CACHE_LIMIT", "plenty")
    with pytest.raises(jl.JaglineError, match="JAGLINE_CACHE_LIMIT must be a size"):
        jl.Store(url)


def test_a_process_killed_in_a_download_holds_nobody_up(url, local, proxy, new_machine):
    downloads, asked = new_machine(), threading.Event()

    def refuse_shards(method, path):
        return (asked.set() or 503) if path.endswith(".arrow") else None

    proxy.fault = refuse_shards
    with warm_python.Popen([sys.executable, "-c", f"import jagline; jagline.Store({url!r})[0]"]) as victim:
        assert asked.wait(120)
        victim.kill()
    assert {path.suffix for path in downloads.glob("*-*")} == {".partial"}
    proxy.reset()
    assert jl.Store(url)[0]["number"] == 0
    finish_downloads()  # the next shard is fetched ahead
    assert {path.suffix for path in downloads.glob("*-*")} == {""}

    assert {entry.what for entry in Cache().items()} == {f"a copy of {url}", ""}
    assert Cache().clear() > 0
    assert not list(downloads.glob("*-*")) and not list(downloads.parent.glob("*/content"))


def test_help_and_local_stores_do_not_import_fsspec(tmp_path):
    code = (
        "import sys, jagline.cli; jagline.cli.main(['--help']); jagline.write(sys.argv[1], [{'a': 1}])[0]; "
        "assert not {'fsspec', 's3fs', 'tenacity'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "s"], stdout=subprocess.DEVNULL).returncode == 0


def test_of_two_writers_the_later_one_leaves_a_whole_store(bucket, new_machine, s3, monkeypatch):
    url, upload, rivals = f"{bucket}/store", _objects.upload, [[{"b": 1}, {"b": 2}]]

    def racing(source, target):
        upload(source, target)
        if target.endswith("index.bin") and rivals:
            new_machine()
            jl.write(url, rivals.pop(), shard_rows=1)
        elif target.endswith("shard-00001.arrow"):
            monkeypatch.setattr(_objects, "upload", upload)
            s3.pipe(f"{url}/shard-00000.arrow", b"late")  # the earlier writer's upload that was under way

    monkeypatch.setattr(_copies, "_TRANSFERS", 1)
    monkeypatch.setattr(_objects, "upload", racing)
    with pytest.raises(jl.JaglineError, match=f"a later job has taken over {url}"):
        jl.write(url, [{"a": 1}] * 3, shard_rows=1)
    assert list(jl.Store(url)) == [{"b": 1}, {"b": 2}] and len(s3.ls(url)) == 4
