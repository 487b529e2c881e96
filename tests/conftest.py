import asyncio
import contextlib
import functools
import os

import pytest
from hypothesis import settings

from tests.support.no_cloud import keep_out_of_the_clouds

keep_out_of_the_clouds()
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


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """Gives the object store of a scheme, which is started when it is first asked for."""
    from tests.support.stores import SERVERS

    with contextlib.ExitStack() as running:
        yield functools.cache(lambda scheme: running.enter_context(SERVERS[scheme](tmp_path_factory.mktemp(scheme))))


@pytest.fixture
def store(request, stores):
    """The one that `on_stores` names, and otherwise S3. This process reaches it too."""
    with (found := stores(getattr(request, "param", "s3"))).in_use():
        yield found


@pytest.fixture
def no_waits(monkeypatch):
    """Between the retries of the clouds' libraries."""
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda *_: sleep(0))


def pytest_runtest_setup(item):
    """The cluster's tests have deadlines, so the other workers yield to them."""
    if "PYTEST_XDIST_WORKER" in os.environ and item.get_closest_marker("slow") and not os.nice(0):
        os.nice(10)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server run in one process."""
    for item in items:
        if item.get_closest_marker("cluster") or "stores" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("stores" if "stores" in item.fixturenames else "cluster"))
