"""Unit tests of the burn-in, Xid and repair agents, on the fakes."""

import asyncio

import pytest

import burn_in_agent
import repair_agent
import xid_agent
from deviceapi.conditions import find_condition

pytestmark = pytest.mark.asyncio
gated = pytest.mark.device_server("--readiness-gates=BurnInReady", gpus=4)


class Evictions(list):
    """Stands in for the Eviction API. While `blocked`, a disruption budget says no."""

    def __init__(self, kubelet):
        super().__init__()
        self.kubelet, self.blocked = kubelet, False

    async def __call__(self, gpu):
        for held in gpu.status.allocations:
            if held.pod and held.pod not in self and not self.blocked:
                self.append(held.pod)
                await self.kubelet.end(held.pod)


@pytest.fixture
def running(monkeypatch):
    """An agent's manager, with some of its functions replaced."""

    def running(agent, **functions):
        for name, function in functions.items():
            monkeypatch.setattr(agent, name, function)
        return agent.manager

    return running


@gated
async def test_only_gpus_that_pass_their_burn_in_enter_service(device_server, device_kubelet, running):
    async def passes(uuid):
        return uuid != device_server.gpus[2]

    assert device_kubelet.allocatable() == 0
    async with running(burn_in_agent, passes=passes):
        await device_server.settle()

    assert list(device_kubelet.devices().values()) == ["Healthy", "Healthy", "Unhealthy", "Healthy"]


@pytest.mark.device_server("--readiness-gates=BurnInReady", gpus=1)
async def test_a_pass_from_before_a_reset_does_not_count(device_server, device_kubelet, running):
    started, verdicts = asyncio.Event(), asyncio.Queue()

    async def passes(_):
        started.set()
        return await verdicts.get()

    async with running(burn_in_agent, passes=passes):
        await started.wait()
        await device_server.require_reset(0)
        await device_server.reset_gpu(0)
        verdicts.put_nowait(True)
        verdicts.put_nowait(False)
        await device_server.settle()

    assert all("Healthy" not in listed.values() for listed in device_kubelet.device_lists["nvidia.com/gpu"])
    assert verdicts.empty()


async def test_the_third_xid_31_in_a_minute_evicts_only_that_gpus_pods(device_server, device_kubelet, running):
    evictions = Evictions(device_kubelet)
    await device_kubelet.admit("victim", device_ids=[device_server.gpus[0]])
    await device_kubelet.admit("bystander", device_ids=[device_server.gpus[1]])
    async with running(xid_agent, drain=evictions):
        for _ in range(3):
            device_server.clock.advance(35)
            await device_server.inject_xid(0, 31)
            await device_server.settle()
        assert (evictions, device_kubelet.allocatable()) == ([], 8)

        await device_server.inject_xid(0, 31)
        await device_server.settle()
        assert (evictions, device_kubelet.allocatable()) == (["victim"], 7)


@gated
async def test_a_faulty_gpu_is_drained_reset_burnt_in_and_returned(device_server, device_kubelet, running):
    evictions, story, faulty = Evictions(device_kubelet), [], device_server.gpus[1]

    async def passes(uuid):
        story.append(("burn in", uuid))
        return True

    async def resets(uuid):
        story.append(("reset with the driver open" if device_server.driver_is_open else "reset", uuid))
        await device_server.reset_gpu(uuid)
        return True

    async with running(burn_in_agent, passes=passes), running(repair_agent, drain=evictions, resets=resets):
        await device_server.settle()
        await device_kubelet.admit("victim", device_ids=[faulty])
        await device_kubelet.admit("bystander")
        story.clear()

        evictions.blocked = True
        await device_server.inject_xid(faulty, 48)
        await device_server.settle()
        assert (story, device_kubelet.allocatable()) == ([], 3)

        evictions.blocked = False
        device_server.clock.advance(10)
        await device_server.settle()

    assert story == [("reset", faulty), ("burn in", faulty)]
    assert (evictions, device_kubelet.allocatable()) == (["victim"], 4)


async def test_a_reset_that_does_not_help_is_not_repeated(device_server, device_clientset, device_kubelet, running):
    attempts = []

    async def resets(uuid):
        attempts.append(uuid)
        return True

    async with running(repair_agent, drain=Evictions(device_kubelet), resets=resets):
        await device_server.require_reset(0)
        await device_server.settle()
        device_server.clock.advance(3600)
        await device_server.settle()

    gpu = await device_clientset.device_v1alpha1.gpus.get(device_server.gpus[0])
    assert attempts == [gpu.metadata.name]
    assert find_condition(gpu, "RepairReady").reason == "ResetTried"
    assert device_kubelet.allocatable() == 7
