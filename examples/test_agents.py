"""Unit tests of the burn-in, Xid and repair agents, on the fakes."""

import asyncio

import pytest

import burn_in_agent
import repair_agent
import xid_agent
from deviceapi.v1alpha1 import Condition
from deviceapi_fake import FakeServer

pytestmark = pytest.mark.asyncio
gated = pytest.mark.device_server("--readiness-gates=BurnInReady", gpus=4)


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
    started = asyncio.Event()
    verdicts = asyncio.Queue()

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
        assert evictions == []
        assert device_kubelet.allocatable() == 8

        await device_server.inject_xid(0, 31)
        await device_server.settle()
        assert evictions == ["victim"]
        assert device_kubelet.allocatable() == 7


async def test_a_gate_that_is_turned_on_under_a_job_tests_its_gpu_only_afterwards(running):
    tested = []

    async def passes(uuid):
        tested.append(uuid)
        return True

    async with FakeServer("--readiness-gates=BurnInReady", gpus=1) as server, server.kubelet() as kubelet:
        async with server.clientset() as clientset:
            gpus = clientset.device_v1alpha1.gpus
            (uuid,) = server.gpus
            await gpus.set_condition(uuid, Condition(type="BurnInReady", status="True"))
            await server.settle()
            await kubelet.admit("job")
            await gpus.remove_condition(uuid, "BurnInReady")
        async with running(burn_in_agent, passes=passes):
            await server.settle()
            assert tested == []
            await kubelet.end("job")
            await server.settle()
        assert tested == [uuid]
        assert kubelet.allocatable() == 1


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
