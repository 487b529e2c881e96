import os

import pytest

from tests.cluster.harness import OPERATOR_NAMESPACE, Cluster, Unavailable
from tests.support.marks import LAUNCHERS, sampled


@pytest.fixture(scope="package")
def cluster():
    cluster = Cluster()
    try:
        cluster.start()
    except Unavailable as cause:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The test cluster cannot start: {cause}")
    try:
        cluster.namespace(OPERATOR_NAMESPACE)
        cluster.helm_install()
        cluster.install_controllers()  # after the operator, which must notice their kinds
        yield cluster
    finally:
        cluster.stop()


def _furnished(namespace, data, outputs):
    namespace.claim("data", data)
    namespace.claim("models", outputs)
    yield namespace
    namespace.delete()


@pytest.fixture
def team(cluster, data, outputs):
    """A namespace at the restricted Pod Security level, with the claims data and models."""
    yield from _furnished(cluster.namespace(), data, outputs)


@pytest.fixture
def lax_team(cluster, data, outputs):
    """The same without Pod Security."""
    yield from _furnished(cluster.namespace(restricted=False), data, outputs)


@pytest.fixture
def reinstalled(cluster):
    """For a test that changes the chart's values."""
    yield
    cluster.helm_install()


@pytest.fixture(params=sampled(LAUNCHERS, "job", "pytorchjob"))
def launcher(request):
    return request.param
