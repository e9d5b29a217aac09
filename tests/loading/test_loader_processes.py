"""What shows only in a process of its own: memory, forks and exits."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import warm_python

import jagline as jl


def write_rows(path, count, **options):
    lists = pa.ListArray.from_arrays(np.arange(count + 1) * 50, np.arange(count * 50, dtype=np.int32))
    return jl.write(path, pa.table({"row": np.arange(count), "ids": lists}), **options).path


def run_script(folder, script, *arguments):
    (folder / "script.py").write_text(script)
    done = subprocess.run(
        [sys.executable, folder / "script.py", *arguments], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_private_memory_is_flat_over_epochs_and_store_sizes(tmp_path):
    script = """
import json, re, sys
import jagline as jl

def most_memory(batches):
    most = 0
    for number, batch in enumerate(batches):
        batch["ids"].padded()
        if number % 10 == 0:
            most = max(most, int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024)
    return most

loaders = [jl.Loader(path, 512, shuffle=True) for path in sys.argv[1:]]
print(json.dumps([[most_memory(loader) for _ in range(4)] for loader in loaders]))
"""
    stores = write_rows(tmp_path / "20 MB", 100_000), write_rows(tmp_path / "200 MB", 1_000_000)
    done = warm_python.run([sys.executable, "-c", script, *stores])
    assert done.returncode == 0, done.stderr
    small, large = json.loads(done.stdout)
    assert max(small) - small[0] < 15e6
    assert max(large) - large[0] < 15e6
    assert max(large) - max(small) < 15e6


def test_a_store_opened_before_a_fork_or_spawn_gives_the_same_batches(tmp_path):
    script = """
import json, multiprocessing, sys, zlib
import jagline as jl

def digests(store):
    loader = jl.Loader(store, 64, shuffle=True, seed=1)
    return [zlib.crc32(batch["ids"].padded().numpy()) for batch in loader] + [store[-1]["row"]]

def report(store, pipe):
    pipe.send(digests(store))

if __name__ == "__main__":
    store = jl.Store(sys.argv[1])
    unfinished = iter(jl.Loader(store, 1))  # some shards are mapped, and a thread is at work
    next(unfinished)
    pipes = []
    for method in ("fork", "fork", "spawn"):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context(method).Process(target=report, args=(store, theirs)).start()
        theirs.close()
        pipes.append(ours)
    print(json.dumps([digests(store), *(pipe.recv() for pipe in pipes)]))
"""
    parent, *children = run_script(tmp_path, script, write_rows(tmp_path / "store", 1000, shard_rows=90))
    assert len(set(parent)) == 17
    assert children == [parent] * 3


def test_an_unguarded_script_has_loader_processes_and_no_thread_at_its_exit(tmp_path):
    script = """
import atexit, json, multiprocessing, os, sys, threading
atexit.register(lambda: print(json.dumps([results, threading.active_count()])))  # registered first, so it runs last
import jagline as jl
from jagline.loading._dataset import DatasetSource, in_processes

def squares(default_start_method):
    multiprocessing.set_start_method(default_start_method, force=True)
    parent, started = os.getpid(), []
    source = DatasetSource([])
    source.start_loader = started.append
    return list(in_processes(lambda item: [item * item, started, os.getpid() != parent], range(4), 2, source))

results = [squares("spawn"), squares("forkserver")]
unfinished = iter(jl.Loader(sys.argv[1], 1))
next(unfinished)
assert "jagline-prefetch" in [thread.name for thread in threading.enumerate()]
"""
    results, threads = run_script(tmp_path, script, write_rows(tmp_path / "store", 1000))
    assert results == [[[item * item, [item % 2], True] for item in range(4)]] * 2
    assert threads == 1
