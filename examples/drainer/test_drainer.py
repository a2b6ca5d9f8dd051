import pytest

from deviceapi_fake import FakeClock
from drainer import manager

pytestmark = [pytest.mark.asyncio, pytest.mark.device_cluster(nodes=1, clock=FakeClock(frozen=True))]


async def run_on_a_failed_gpu(cluster, name, index, **options):
    await cluster.run_pod(name, gpus=[index], **options)
    await cluster.nodes["node-0"].inject_xid(index, 48)
    await cluster.settle()


async def let_pass(cluster, *spans):
    for seconds in spans:
        cluster.clock.advance(seconds)
        await cluster.settle()


async def test_it_drains_two_gpus_at_once_and_five_an_hour(device_cluster):
    await device_cluster.run_pod("ml/sound", gpus=[7])
    async with manager:
        for index in range(6):
            await run_on_a_failed_gpu(device_cluster, f"ml/job-{index}", index, shutdown_seconds=20)
        assert device_cluster.evicted == ["ml/job-0", "ml/job-1"]

        await let_pass(device_cluster, 20, 20, 20)
        assert len(device_cluster.evicted) == 5

    async with manager:  # A restart forgets nothing.
        await device_cluster.settle()
        assert len(device_cluster.evicted) == 5

        await let_pass(device_cluster, 3600, 20)
        assert device_cluster.pods == ["ml/sound"]


async def test_pods_that_may_not_be_evicted_use_none_of_the_budget(device_cluster):
    await device_cluster.add_disruption_budget("ml/servers", {"app": "server"}, min_available=1)
    async with manager:
        await run_on_a_failed_gpu(device_cluster, "ml/server-0", 0, labels={"app": "server"})
        await run_on_a_failed_gpu(device_cluster, "ml/precious", 1, labels={"device.nvidia.com/evict": "false"})
        await run_on_a_failed_gpu(device_cluster, "ml/job", 2)
        assert device_cluster.evicted == ["ml/job"]

        await device_cluster.run_pod("ml/server-1", labels={"app": "server"})
        await let_pass(device_cluster, 10)
        assert device_cluster.pods == ["ml/precious", "ml/server-1"]
