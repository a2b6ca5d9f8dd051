"""Unit tests of the Xid and repair agents, on the fakes."""

import pytest

import repair_agent
import xid_agent

pytestmark = pytest.mark.asyncio


class Evictions(list):
    """Stands in for the Eviction API."""

    def __init__(self, kubelet):
        super().__init__()
        self.kubelet = kubelet

    async def __call__(self, gpu):
        for held in gpu.status.allocations:
            if held.pod and held.pod not in self:
                self.append(held.pod)
                await self.kubelet.end(held.pod)


@pytest.fixture
def running(monkeypatch):
    """Returns a function that replaces some of an agent's functions, and gives its manager."""

    def running(agent, **functions):
        for name, function in functions.items():
            monkeypatch.setattr(agent, name, function)
        return agent.manager

    return running


async def test_the_third_xid_31_in_a_minute_evicts_only_that_gpus_pods(device_server, device_kubelet, running):
    evictions = Evictions(device_kubelet)
    await device_kubelet.admit("victim", device_ids=[device_server.gpus[0]])
    await device_kubelet.admit("bystander", device_ids=[device_server.gpus[1]])
    async with running(xid_agent, drain=evictions):
        for _ in range(3):
            device_server.clock.advance(35)
            await device_server.inject_xid(0, 31)
            await device_server.settle()
        assert evictions == []
        assert device_kubelet.allocatable() == 8

        await device_server.inject_xid(0, 31)
        await device_server.settle()
        assert evictions == ["victim"]
        assert device_kubelet.allocatable() == 7


async def test_a_faulty_gpu_is_reset_when_its_job_has_ended_and_only_once(device_server, device_kubelet, running):
    faulty = device_server.gpus[1]
    driver_was_open = []

    async def resets(_):
        driver_was_open.append(device_server.driver_is_open)
        return True

    async with running(repair_agent, resets=resets):
        await device_kubelet.admit("job", device_ids=[faulty])
        await device_server.inject_xid(faulty, 48)
        await device_server.settle()
        assert driver_was_open == []
        assert device_kubelet.allocatable() == 7

        await device_kubelet.end("job")
        await device_server.settle()
        assert driver_was_open == [False]
        assert device_kubelet.allocatable() == 8

        await device_server.inject_xid(faulty, 48)
        await device_server.settle()
        assert driver_was_open == [False]
        assert device_kubelet.allocatable() == 7
