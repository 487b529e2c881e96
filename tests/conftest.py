import os

import pytest
from hypothesis import settings

os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The folder behind pvc://data: tiny models, and the quickstart's rows."""
    from tests.support.models import build_data_folder

    return build_data_folder(tmp_path_factory.mktemp("data"))


@pytest.fixture
def outputs(tmp_path):
    """The folder behind pvc://models."""
    (tmp_path / "models").mkdir()
    (tmp_path / "models").chmod(0o777)
    return tmp_path / "models"


@pytest.fixture
def train(data, outputs):
    from tests.support.training import Trainer

    return Trainer(data, outputs)


@pytest.fixture
def preview(data, tmp_path):
    from tests.support.previews import Preview

    return Preview(data, tmp_path)


def pytest_runtest_setup(item):
    """The cluster's tests have deadlines, so the other workers yield to them."""
    if "PYTEST_XDIST_WORKER" in os.environ and item.get_closest_marker("slow") and not os.nice(0):
        os.nice(10)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server run in one process."""
    for item in items:
        if item.get_closest_marker("cluster") or "s3" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("s3" if "s3" in item.fixturenames else "cluster"))
