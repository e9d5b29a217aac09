import itertools
import os

import fsspec
import pytest
from s3_on_loopback import Proxy, finish_downloads

_buckets = itertools.count()


@pytest.fixture(scope="session")
def proxy():
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # so that the retries under test are jagline's
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        patch.setattr(fsspec.config, "conf", {})
        for name, value in settings.items():
            patch.setenv(name, value)
        server = Proxy()
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server
        server.close()


@pytest.fixture
def s3(proxy):
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    """Goes on with an empty cache, and returns its folder of downloads."""
    numbers = itertools.count()

    def switch(limit=None):
        finish_downloads()
        cache = tmp_path / f"cache-{next(numbers)}"
        monkeypatch.setenv("JAGLINE_CACHE", str(cache))
        monkeypatch.setenv("JAGLINE_CACHE_LIMIT", str(limit or ""))
        return cache / "remote" / "downloads"

    return switch


@pytest.fixture
def bucket(proxy, s3, new_machine):
    name = f"bucket-{next(_buckets)}"
    s3.mkdir(name)
    new_machine()
    proxy.reset()
    yield f"s3://{name}"
    proxy.reset()
    finish_downloads()
