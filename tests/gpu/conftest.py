"""`make test-gpu` runs these. Without a GPU it fails, and does not skip."""

import os

import pytest

collect_ignore_glob = [] if os.environ.get("JAGLINE_TEST_GPU") else ["test_*.py"]


@pytest.fixture
def device():
    return "cuda"
