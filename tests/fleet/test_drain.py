"""The SDK's `drain`, in the cases that examples/drainer's own tests leave out."""

import pytest

from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Manager
from deviceapi_client.cluster import drain
from deviceapi_fake import FakeClock, FakeCluster
from deviceapi_fake._cluster_store import Key


@pytest.fixture
async def cluster(loop_errors):
    manager = Manager("drainer", cluster=True)
    budget = manager.budget("drains", at_once=1, per_hour=3)

    @manager.reconciler(Gpu)
    async def reconcile(gpu):
        await drain(await manager.api_client(), gpu, budget)

    async with FakeCluster(nodes=2, gpus=1, clock=FakeClock(frozen=True)) as cluster, manager:
        yield cluster


async def fail(cluster, *nodes, **options):
    for node in nodes:
        await cluster.run_pod(f"ml/{node}", node=node, **options)
        await cluster.nodes[node].inject_xid(0, 48)
        await cluster.settle()


async def let_pass(cluster, *spans):
    for seconds in spans:
        cluster.clock.advance(seconds)
        await cluster.settle()


async def test_a_pod_keeps_the_slot_for_its_whole_grace_period_even_if_the_fault_is_cleared(cluster):
    await fail(cluster, "node-0", "node-1", shutdown_seconds=7200)
    async with cluster.nodes["node-0"].clientset() as clientset:
        await clientset.device_v1alpha1.gpus.clear_fault(cluster.nodes["node-0"].gpus[0])
    await let_pass(cluster, 3000, 3000)
    assert cluster.evicted == ["ml/node-0"]
    await let_pass(cluster, 1200, 60)
    assert cluster.evicted == ["ml/node-0", "ml/node-1"]


async def test_a_pod_that_has_gone_from_a_silent_node_frees_the_slot(cluster):
    await fail(cluster, "node-0", "node-1", shutdown_seconds=20)
    await cluster.stop_agent("node-0")
    await let_pass(cluster, 20, 60)
    assert cluster.evicted == ["ml/node-0", "ml/node-1"]


async def test_pods_that_keep_taking_the_place_of_evicted_ones_use_the_hour_up(cluster):
    store = cluster._api.store  # noqa: SLF001
    manager = Manager("chaser", cluster=True)
    budget = manager.budget("chases", at_once=1, per_hour=3)
    await cluster.run_pod("ml/model", node="node-0", labels={"device.nvidia.com/evict": "false"})
    await cluster.nodes["node-0"].inject_xid(0, 48)
    await cluster.settle()
    async with manager:
        (gpu,) = await manager.clientset.device_v1alpha1.gpus.list(field_selector="spec.nodeName=node-0")
        outcomes = []
        for name in "abcde":
            pod = store.create(Key("pods", "ml", name), {"metadata": {"name": name}})
            gpu.status.allocations[0].pod = name
            gpu.status.allocations[0].pod_uid = pod["metadata"]["uid"]
            outcomes += [each.outcome for each in await drain(await manager.api_client(), gpu, budget)]
    assert outcomes == ["evicted"] * 3 + ["over budget"] * 2
