import pytest

from tests.support.repair_cluster import RepairCluster
from tests.support.repair_fixtures import gpus, kubelet, node

__all__ = ["gpus", "kubelet", "node"]  # pytest finds the fixtures that a conftest imports.


@pytest.fixture
async def cluster(request, loop_errors):
    """One node with two GPUs, unless the test's `repair` mark says otherwise."""
    mark = request.node.get_closest_marker("repair") or pytest.mark.repair.mark
    async with RepairCluster(*mark.args, **mark.kwargs) as cluster:
        yield cluster
    assert not [run for run in cluster.runs if run.was_held or (run.kind == "reset" and run.had_the_driver_open)]


@pytest.fixture
def uuid(node):
    return node.gpus[0]
