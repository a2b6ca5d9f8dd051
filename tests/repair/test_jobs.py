"""A job and repair agree on whose work must stop."""

import asyncio

import pytest

from deviceapi_client.job import Unhealthy, this_pod
from deviceapi_fake._machine import SimulatedDriver
from deviceapi_server.driver.interface import Discovery
from tests.support.helpers import condition, inside

SLICE = "nvidia.com/mig-1g.5gb"


@pytest.fixture
def job_on(node, monkeypatch):
    async def find(device):
        monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", device)
        return await asyncio.to_thread(this_pod, node.target)

    return find


async def is_told_to_stop(job, **options):
    try:
        await asyncio.to_thread(job.require_healthy, **options)
    except Unhealthy:
        return True
    return False


@pytest.mark.repair(profile="a100-mig", gpus=1)
async def test_only_the_job_on_a_faulty_mig_device_is_told_to_stop(cluster, node, uuid, job_on):
    faulty, sound, *_ = (mig.uuid for mig in (await cluster.gpu()).status.hardware.mig_devices)
    await cluster.admit("victim", faulty, resource=SLICE)
    await cluster.admit("neighbour", sound, resource=SLICE)
    await node.inject_xid(uuid, 95, mig=0)
    await cluster.let_pass(18)
    assert (await cluster.step()).reason == "WaitingForIdle"
    assert cluster.evicted == ["victim"]

    assert await is_told_to_stop(await job_on(faulty))
    neighbour = await job_on(sound)
    assert not await is_told_to_stop(neighbour)
    assert await is_told_to_stop(neighbour, cordons=True)


@pytest.mark.repair(profile="a100-mig", gpus=1)
@pytest.mark.parametrize("is_described", [True, False])
async def test_destroying_the_faulty_mig_device_stops_no_job_on_its_neighbours(
    cluster, node, kubelet, uuid, job_on, monkeypatch, is_described
):
    sound = (await cluster.gpu()).status.hardware.mig_devices[0].uuid
    await cluster.admit("neighbour", sound, resource=SLICE)
    await node.inject_xid(uuid, 48, mig=6)
    await cluster.settle()
    if not is_described:
        monkeypatch.setattr(SimulatedDriver, "discover", lambda _: Discovery({}, ["GPU 0 cannot be described"]))
    await node.set_mig_devices(uuid, ["1g.5gb"] * 6)
    await cluster.let_pass(12)
    assert len((await cluster.gpu()).status.faults) == (1 if is_described else 2)
    assert cluster.evicted == []
    assert cluster.events("Pod") == []
    assert not await is_told_to_stop(await job_on(sound))
    assert kubelet.allocatable(SLICE) == 0


async def test_a_job_that_the_driver_lets_finish_is_not_told_to_stop(cluster, node, uuid, job_on):
    await cluster.admit("job", uuid)
    inside(node).node.require_recovery(uuid, 4)
    await node.inject_xid(uuid, 154)
    await cluster.let_pass(18)
    assert cluster.evicted == []
    assert cluster.events("Pod") == []

    job = await job_on(uuid)
    assert not await is_told_to_stop(job)
    assert await is_told_to_stop(job, cordons=True)


async def test_a_cordon_that_asks_for_a_reset_lets_its_job_finish(cluster, gpus, uuid, job_on):
    await cluster.admit("job", uuid)
    await gpus.set_condition(uuid, condition("OperatorReady", False, recommended_action="COMPONENT_RESET"))
    await cluster.let_pass(18)
    assert cluster.evicted == []
    assert not await is_told_to_stop(await job_on(uuid))

    await cluster.end("job")
    await cluster.let_pass(6)
    assert cluster.resets() == [uuid]


async def test_a_job_that_repair_evicts_for_a_reboot_is_told_first(cluster, gpus, uuid, job_on):
    await cluster.admit("job", uuid)
    await gpus.set_condition(uuid, condition("OperatorReady", False, recommended_action="RESTART_BM"))
    await cluster.settle()
    assert cluster.evicted == []
    assert await is_told_to_stop(await job_on(uuid))
    await cluster.let_pass(12)
    assert cluster.evicted == ["job"]
