"""What the server notices by itself. The node changes behind its back, and no control brings a poll forward."""

import pytest

from deviceapi.errors import Unavailable
from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_fake import FakeClock, FakeKubelet, FakeServer
from deviceapi_fake._machine import SimulatedDriver
from deviceapi_server.driver.interface import Discovery
from tests.support.helpers import allocate, inside, ready, unhealthy, until

pytestmark = pytest.mark.usefixtures("loop_errors")
MIG = "nvidia.com/mig-3g.40gb"


@pytest.fixture
async def device_server():
    async with FakeServer("--mig-strategy=mixed", gpus=2, clock=FakeClock(frozen=True)) as server:
        yield server


@pytest.fixture
def machine(device_server):
    return inside(device_server).node


@pytest.fixture
def name(device_server):
    return device_server.gpus[1]


async def test_a_lost_gpu_is_found_by_the_probe_after_five_seconds(device_server, device_kubelet, machine):
    machine.lose(1)
    device_server.clock.advance(5)
    await device_kubelet.wait_for_allocatable(1)


async def test_a_gpu_that_could_not_be_read_is_discovered_again_until_it_can(
    device_server, device_kubelet, machine, gpus, name
):
    await device_server.unplug_gpu(name)
    await gpus.clear_fault(name)
    machine.lose(name)
    await device_server.plug_gpu(name)
    assert ready(await gpus.get(name)).reason == "GpuLost"
    machine.reset(name)
    device_server.clock.advance(5)
    await device_kubelet.wait_for_allocatable(2)


@pytest.mark.parametrize(
    ("before", "after", "whole", "split"),
    [([], ["3g.40gb"], 1, 1), (["3g.40gb"] * 2, ["3g.40gb"], 1, 1), (["3g.40gb"], [], 2, 0)],
    ids=["MIG is turned on", "an instance is destroyed", "MIG is turned off"],
)
async def test_the_probe_notices_a_new_mig_mode_or_layout(
    device_server, device_kubelet, machine, before, after, whole, split
):
    await device_server.set_mig_devices(1, before)
    await device_server.settle()
    machine.split(1, after)
    device_server.clock.advance(5)
    await until(lambda: (device_kubelet.allocatable(), device_kubelet.allocatable(MIG)) == (whole, split))


async def test_a_gpu_that_is_split_anew_and_then_cannot_be_described_is_out(
    device_server, device_kubelet, gpus, name, monkeypatch
):
    await device_server.set_mig_devices(name, ["3g.40gb"] * 2)
    discover = SimulatedDriver.discover

    def without_it(driver):
        return Discovery({uuid: each for uuid, each in discover(driver).gpus.items() if uuid != name}, ["GPU 1: Busy"])

    monkeypatch.setattr(SimulatedDriver, "discover", without_it)
    await device_server.set_mig_devices(name, ["3g.40gb"])
    await device_server.settle()
    assert ready(await gpus.get(name)).reason == "GpuUnreadable"
    assert len(unhealthy(device_kubelet, MIG)) == 2


async def test_facts_are_read_again_when_the_kubelet_restarts_and_not_by_settling(
    device_server, device_kubelet, machine, gpus, name
):
    changed = Hardware.FromString(machine.gpus[name].SerializeToString())
    changed.nvswitch_links = 12
    machine.gpus = machine.gpus | {name: changed}
    await device_server.settle()
    assert (await gpus.get(name)).status.hardware.nvswitch_links == 18
    await device_kubelet.restart()
    await gpus.wait_for(name, lambda gpu: gpu.status.hardware.nvswitch_links == 12, timeout=30)


async def test_a_hung_driver_is_given_up_on(device_server, machine, gpus, name, monkeypatch):
    monkeypatch.setattr("deviceapi_server.node.monitors.nvml.HANG_SECONDS", 0.05)
    machine.hang()
    device_server.clock.advance(5)
    await gpus.wait_for(name, lambda gpu: ready(gpu).reason == "DriverHung", timeout=30)


async def test_holders_are_polled(device_server, gpus, name):
    async def holders_become(pods, after_seconds):
        await until(inside(device_server).running.holders.trigger.idle.is_set)
        device_server.clock.advance(after_seconds)

        def has_them(gpu):
            return gpu.status.allocations_known and [held.pod for held in gpu.status.allocations] == pods

        await gpus.wait_for(name, has_them, timeout=30)

    async with FakeKubelet(inside(device_server).running.settings.kubelet_socket) as kubelet:
        await kubelet.wait_for_allocatable(2)
        await holders_become([], after_seconds=2)
        await allocate(kubelet, device_server.gpus[0])  # The first allocation is asked about at once.
        await until(inside(device_server).running.holders.trigger.idle.is_set)
        await kubelet.admit("trainer", device_ids=[name])
        await holders_become(["trainer"], after_seconds=0.25)
        device_server.clock.advance(30)  # The first is given up on.
        await gpus.wait_for(device_server.gpus[0], lambda gpu: not gpu.status.allocations, timeout=30)
        await kubelet.end("trainer")
        await holders_become([], after_seconds=2)


async def test_the_count_of_a_harmless_xid_is_stored_after_its_quiet_second(device_server, machine, gpus, name):
    await device_server.inject_xid(name, 13)
    machine.raise_xid(name, 13)
    await gpus.wait_for(name, lambda gpu: gpu.status.xids[0].count == 2, timeout=30)


async def test_a_disk_that_recovers_is_noticed_with_no_write_to_show_it(device_server, gpus, name):
    server = inside(device_server).running
    with device_server.full_disk(), pytest.raises(Unavailable, match="disk is full"):
        await gpus.patch(name, {"metadata": {"labels": {"a": "b"}}})
    assert server.problems()["store"]
    await until(lambda: not server.problems()["store"])


async def test_a_control_leaves_the_clock_alone(device_server):
    before = device_server.clock.monotonic()
    await device_server.lose_gpu(0)
    await device_server.hang_driver()
    await device_server.settle()
    assert device_server.clock.monotonic() == before
