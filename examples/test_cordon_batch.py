"""Tests cordon_batch.py on several fake nodes, with no cluster."""

import pytest

from cordon_batch import batch_guard
from deviceapi.conditions import is_condition_false

pytestmark = pytest.mark.device_cluster(nodes=["old", "new"], gpus=2)


async def out_of_service(cluster):
    await cluster.settle()
    async with cluster.clientset() as clientset:
        gpus = (await clientset.device_v1alpha1.gpus.list()).items
    return sorted(
        (g.status.hardware.node_name, g.status.hardware.index) for g in gpus if is_condition_false(g, "Ready")
    )


async def load_driver(server, version):
    await server.stop()
    await server.reload_driver(version)
    await server.start()


async def test_a_driver_is_kept_out_until_it_is_replaced(device_cluster):
    await load_driver(device_cluster.nodes["old"], "535.1")
    async with batch_guard(drivers=["535.1"], serials=[]):
        assert await out_of_service(device_cluster) == [("old", 0), ("old", 1)]
        await load_driver(device_cluster.nodes["old"], "580.2")
        assert await out_of_service(device_cluster) == []


async def test_a_batch_of_serials_is_kept_out(device_cluster):
    async with batch_guard(drivers=[], serials=["*01"]):
        assert await out_of_service(device_cluster) == [("new", 1), ("old", 1)]
