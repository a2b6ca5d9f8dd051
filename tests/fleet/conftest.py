import pytest

from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Cluster
from deviceapi_fake import FakeCluster
from tests.support.api_server import api_server
from tests.support.real_cluster import RealCluster


@pytest.fixture(scope="session")
def real_api_server():
    with api_server() as server:
        yield server


@pytest.fixture
async def real(real_api_server, loop_errors):
    async with RealCluster(real_api_server) as cluster:
        yield cluster


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.e2e)])
async def cluster(request, loop_errors):
    """What passes on both shows that the fake is no kinder than a real API server."""
    is_real = request.param == "real"
    async with RealCluster(request.getfixturevalue("real_api_server")) if is_real else FakeCluster(gpus=2) as cluster:
        yield cluster


@pytest.fixture
async def fleet(cluster):
    async with cluster.clientset(user_agent="tester") as clientset:
        yield clientset


@pytest.fixture
def gpus(fleet):
    return fleet.device_v1alpha1.gpus


@pytest.fixture
async def admin(cluster):
    async with Cluster(cluster.kubeconfig, None, "tests", Clock()) as admin:
        yield admin


@pytest.fixture
def node(cluster):
    return cluster.nodes["node-0"]


@pytest.fixture
async def local(node):
    async with node.clientset(user_agent="on the node") as clientset:
        yield clientset.device_v1alpha1.gpus


@pytest.fixture
def uuid(node):
    return node.gpus[0]


@pytest.fixture
def name(uuid):
    return f"node-0.{uuid.lower()}"
