import pytest
import toys


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    return toys.store(tmp_path_factory.mktemp("data") / "train", 64)
