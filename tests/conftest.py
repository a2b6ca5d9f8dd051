import asyncio
import contextlib
import gc
import tempfile
from pathlib import Path

import hypothesis
import pytest
from kubernetes.aio.client import CoreV1Api

from deviceapi.clock import Clock
from deviceapi_client.cluster import connect
from deviceapi_fake._cluster_api import ClusterApi
from tests.support.processes import Processes

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def folder():
    """A temporary folder whose path, unlike tmp_path's, leaves room for a socket's name."""
    with tempfile.TemporaryDirectory(prefix="t") as name:
        yield Path(name)


@pytest.fixture
def processes(folder):
    with contextlib.closing(Processes(folder)) as started:
        yield started


@pytest.fixture
def gpus(device_clientset):
    return device_clientset.device_v1alpha1.gpus


@pytest.fixture
async def cluster_api():
    """The fake API server alone, with no nodes and no agents."""
    api = ClusterApi(Clock())
    async with api.serving():
        yield api


@pytest.fixture
async def core(cluster_api):
    """The `kubernetes` package's client of `cluster_api`."""
    async with connect(cluster_api.kubeconfig) as api:
        yield CoreV1Api(api)


@pytest.fixture
async def loop_errors():
    """Fails the test if anything reaches the event loop's exception handler."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    yield
    assert errors == []


def pytest_collection_finish():
    """Modules and collected tests last for the whole run, so the garbage collector need not scan them again."""
    gc.freeze()
