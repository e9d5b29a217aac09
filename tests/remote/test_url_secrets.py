"""A password or a signature in a URL is used to reach the files, and is neither shown nor saved."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import toys
from click_logs import criteo_like

import jagline as jl
from jagline.util._errors import without_secrets

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("read sftp://ann:p@ss@host:22/a@b.csv: no", "read sftp://ann:***@host:22/a@b.csv: no"),
        ("https:/token@host/a.csv", "https:/***@host/a.csv"),
        ("https://h/a.csv?day=2&sig=a%2Bb, line 3", "https://h/a.csv?day=2&sig=***, line 3"),
        ("'https://h/a?X-Amz-Credential=A/B&h=0123456789abcdef'", "'https://h/a?X-Amz-Credential=***&h=***'"),
        ("s3://b/key=2024/part-?.csv, abfs://box@account/a", "s3://b/key=2024/part-?.csv, abfs://box@account/a"),
    ],
)
def test_only_the_secret_is_hidden(text, shown):
    assert without_secrets(text) == shown


def assert_no_secret_in(*folders):
    for path in (path for folder in folders for path in Path(folder).rglob("*")):
        assert path.is_dir() or SECRET.encode() not in path.read_bytes(), path


def test_a_password_reaches_no_message_store_or_run(tmp_path, command, new_machine):
    new_machine()
    at = f"memory://ann:{SECRET}@host"
    fsspec.filesystem("memory").put_file(str(criteo_like(tmp_path / "log.tsv", 60)), f"{at}/log.tsv")
    train = ["train", "ctr", "--train", f"{at}/store", "--valid", f"{at}/log.tsv", "--steps", 2, "--hidden", 4]
    results = [
        command("pack", "ctr", f"{at}/log.tsv", "--out", f"{at}/store"),
        *(command(*train, "--out", tmp_path / "run") for _ in range(2)),
        command("eval", tmp_path / "run", f"{at}/absent.tsv", status=2),
    ]
    assert "memory://ann:***@host/absent.tsv" in results[-1].err
    store = jl.Store(f"{at}/store")
    assert SECRET not in "".join([*(result.err for result in results), command("cache", "list").out, repr(store)])
    store = jl.write(f"{at}/own", toys.rows(16))
    run = jl.fit(toys.Net(), toys.BCE, store, out=tmp_path / "own", optimizer=toys.sgd, batch_size=16)
    assert_no_secret_in(tmp_path / "run", jl.Store(f"{at}/store").path, run.path)
    with pytest.raises(jl.JaglineError, match=r"call run\.loader\(train\)"):
        run.loader()
    assert len(run.loader(store).rows_at(0)) == 16


def test_a_signed_url_is_read_and_a_run_goes_on_under_a_new_signature(tmp_path, command, new_machine, monkeypatch):
    new_machine()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *arguments: None)
    (tmp_path / "log.csv").write_text("label,shop\n" + "".join(f"{row % 2},s{row % 5}\n" for row in range(60)))
    (tmp_path / "shops.csv").write_text("shop,city\n" + "".join(f"s{row},c{row % 2}\n" for row in range(5)))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for day in (1, 2):
            url = f"http://127.0.0.1:{server.server_port}/{{}}.csv?sig={SECRET}{day}"
            files = ["--train", url.format("log"), "--join", url.format("shops")]
            result = command("train", "ctr", *files, "--hidden", 4, "--steps", 2, "--out", tmp_path / "run")
            assert SECRET not in result.err + result.out
        server.shutdown()
    assert_no_secret_in(tmp_path / "run")
