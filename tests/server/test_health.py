import asyncio
import logging
import threading
import time
from datetime import timedelta

import pytest

from deviceapi import errors
from deviceapi.conditions import find_condition
from deviceapi_fake import AdmissionError, FakeClientset
from deviceapi_fake._machine import SimulatedDriver
from deviceapi_server.driver.interface import Discovery
from deviceapi_server.node.health.xids import XidPolicy, action_for
from tests.support.helpers import condition, inside, ready, statuses, take, unhealthy, until

pytestmark = pytest.mark.usefixtures("loop_errors")
GPU = "nvidia.com/gpu"


@pytest.fixture
def name(device_server):
    return device_server.gpus[3]


async def test_a_discovered_gpu_describes_its_hardware(gpus, name):
    gpu = await gpus.get(name)
    hardware = gpu.status.hardware
    assert gpu.spec.uuid == name
    assert gpu.metadata.namespace == "default"
    assert statuses(gpu) == {"Ready": "True", "NVMLReady": "True"}
    assert hardware.node_name == "fake-node"
    assert hardware.index == 3
    assert hardware.numa_node == 0
    assert len(hardware.links) == 7


async def test_a_fault_takes_one_gpu_out_until_it_is_cleared(device_server, device_kubelet, gpus, name, caplog):
    caplog.set_level(logging.INFO)
    await device_server.inject_xid(name, 79)
    await device_server.settle()
    gpu = await gpus.get(name)
    assert ready(gpu).reason == "XidError"
    assert gpu.status.recommended_action == "RESTART_BM"
    assert gpu.status.faults[0].xid == 79
    assert unhealthy(device_kubelet) == [name]

    gpu = await gpus.clear_fault(name)
    await device_server.settle()
    assert ready(gpu).status == "True"
    assert gpu.status.recommended_action == ""
    assert gpu.status.xids[0].count == 1
    assert [list(each.values()).count("Healthy") for each in device_kubelet.device_lists[GPU]] == [8, 7, 8]
    assert device_kubelet.registrations == [GPU]
    out, back = [record.getMessage() for record in caplog.records if getattr(record, "gpu", "") == name]
    assert "out of service: NVMLReady: Xid 79" in out
    assert "is ready" in back


def test_the_catalog_decides_which_xids_are_faults():
    policy = XidPolicy((), ())
    harmless = [code for code in range(1, 200) if not policy.is_fault(code)]
    assert len(harmless) == 74
    assert {13, 31, 43, 45, 63, 68, 69, 92, 94, 121, 137} < set(harmless)
    assert all(map(policy.is_fault, (46, 48, 62, 64, 74, 79, 95, 109, 119, 140, 154, 9999)))
    actions = {
        48: "COMPONENT_RESET",
        109: "COMPONENT_RESET",
        79: "RESTART_BM",
        151: "RESTART_VM",
        74: "COMPONENT_RESET",
        56: "CONTACT_SUPPORT",
    }
    assert {code: action_for(code) for code in actions} == actions


@pytest.mark.parametrize(
    ("disabled", "enabled", "faults"),
    [
        (["109", "junk"], ["94"], [79, 94]),
        (["ALL"], ["79"], [79]),
        (["xids"], [], []),
        (["79"], ["all"], [63, 79, 94, 109]),
    ],
)
def test_each_code_can_be_overridden(disabled, enabled, faults):
    assert list(filter(XidPolicy(disabled, enabled).is_fault, (63, 79, 94, 109))) == faults


async def test_harmless_xids_are_recorded_and_the_rest_take_the_gpu_out(device_server, device_kubelet, gpus):
    for index, code in enumerate((94, 63, 69, 109, 777)):
        await device_server.inject_xid(index, code)
        assert [record.code for record in (await gpus.get(device_server.gpus[index])).status.xids] == [code]
    await device_server.settle()
    assert unhealthy(device_kubelet) == device_server.gpus[3:5]


async def test_a_fault_outlives_a_restart_from_the_very_first_list_and_ends_with_a_reboot(
    device_server, device_kubelet, gpus, name
):
    await gpus.set_condition(device_server.gpus[0], condition("OperatorReady", False))
    await device_server.inject_xid(name, 48)
    for restart, out in (
        (device_kubelet.restart, [0, 3]),
        (device_server.restart, [0, 3]),
        (device_server.reboot, [0]),
    ):
        await device_server.settle()
        device_kubelet.device_lists.clear()
        await restart()
        await device_server.settle()
        (first,) = device_kubelet.device_lists[GPU]
        assert [index for index, health in enumerate(first.values()) if health != "Healthy"] == out
    assert (await gpus.get(name)).status.xids == []


async def test_a_reboot_does_not_cure_a_gpu_that_is_still_gone(device_server, gpus, name):
    await device_server.inject_xid(name, 79)
    await device_server.unplug_gpu(name)
    await device_server.reboot()
    assert [fault.reason for fault in (await gpus.get(name)).status.faults] == ["XidError", "GpuMissing"]


@pytest.mark.parametrize("breakage", ["lose_gpu", "require_reset"])
@pytest.mark.parametrize("server_is_down", [False, True])
async def test_evidence_of_a_reset_ends_every_fault(device_server, gpus, name, breakage, server_is_down):
    await device_server.inject_xid(name, 48)
    await getattr(device_server, breakage)(name)
    with pytest.raises(errors.FailedPrecondition, match="still faulty"):
        await gpus.clear_fault(name)
    if server_is_down:
        await device_server.stop()
    await device_server.reset_gpu(name)
    if server_is_down:
        await device_server.start()
    gpu = await gpus.get(name)
    assert ready(gpu).status == "True"
    assert gpu.status.faults == []
    assert gpu.status.last_reset_time is not None


async def test_advice_that_ends_with_no_reset_takes_no_other_fault_with_it(device_server, gpus, name):
    await device_server.inject_xid(name, 74)
    inside(device_server).node.require_recovery(name, 3)  # Drain peer traffic.
    await device_server.inject_xid(name, 154)
    assert len((await gpus.get(name)).status.faults) == 3
    inside(device_server).node.require_recovery(name, 0)
    await device_server.inject_xid(name, 154)
    status = (await gpus.get(name)).status
    assert [fault.xid for fault in status.faults] == [74]
    assert status.last_reset_time is None


@pytest.mark.parametrize(("flags", "faults"), [((), 0), (("--enable-healthchecks=154",), 1)])
async def test_xid_154_does_not_stand_once_the_driver_advises_nothing(flags, faults):
    async with FakeClientset(*flags, gpus=1) as clientset:
        await clientset.server.inject_xid(0, 154)
        (gpu,) = (await clientset.device_v1alpha1.gpus.list()).items
    assert len(gpu.status.faults) == faults
    assert gpu.status.xids[0].code == 154


@pytest.mark.device_server(gpus=2)
async def test_a_dead_imex_daemon_is_reported_and_takes_no_gpu_out_even_for_a_moment(
    device_server, device_kubelet, gpus
):
    node, (name, faulty) = inside(device_server).node, device_server.gpus
    await device_server.inject_xid(faulty, 74)
    for each in device_server.gpus:
        node.require_recovery(each, 5)
        node.raise_xid(each, 154)
    await device_server.settle()
    gpu = await gpus.get(name)
    assert statuses(gpu) == {"Ready": "True", "NVMLReady": "True", "device.nvidia.com/Degraded": "True"}
    assert {each[name] for each in device_kubelet.device_lists[GPU]} == {"Healthy"}
    assert ready(await gpus.clear_fault(faulty)).status == "True"

    node.require_recovery(name, 0)
    await device_server.inject_xid(name, 154)
    gpu = await gpus.get(name)
    assert statuses(gpu) == {"Ready": "True", "NVMLReady": "True"}
    assert gpu.status.last_reset_time is None


async def test_advice_that_has_changed_and_cannot_be_read_takes_the_gpu_out(device_server, gpus, name):
    node = inside(device_server).node
    node.hang()
    await device_server.inject_xid(name, 154)
    assert [fault.xid for fault in (await gpus.get(name)).status.faults] == [154]
    await device_server.resume_driver()
    assert ready(await gpus.get(name)).status == "True"


@pytest.mark.parametrize("version", ["", "550.163.01"], ids=["the same module", "a rollback"])
@pytest.mark.device_server(gpus=4)
async def test_a_driver_reload_ends_the_firmwares_faults_and_no_others(device_server, gpus, version):
    firmware, memory, marked_for_reset, told_to_reboot = device_server.gpus
    for name, code in ((firmware, 119), (memory, 48), (marked_for_reset, 120), (told_to_reboot, 48)):
        await device_server.inject_xid(name, code)
    inside(device_server).node.require_recovery(told_to_reboot, 2)
    await device_server.require_reset(marked_for_reset)
    with pytest.raises(ValueError, match="in use"):
        await device_server.reload_driver()
    await device_server.restart()
    assert ready(await gpus.get(firmware)).status == "False"

    await device_server.stop()
    await device_server.reload_driver(version)
    await device_server.start()
    faults = {gpu.metadata.name: [fault.xid for fault in gpu.status.faults] for gpu in (await gpus.list()).items}
    assert faults == {firmware: [], memory: [48], marked_for_reset: [120, 0], told_to_reboot: [48]}

    await device_server.inject_xid(firmware, 119)
    await device_server.reload()  # Another discovery, and the same module.
    assert ready(await gpus.get(firmware)).status == "False"


async def test_a_good_probe_alone_does_not_end_a_fault(device_server, gpus, name):
    await device_server.inject_xid(name, 119)
    await device_server.unplug_gpu(name)
    await device_server.plug_gpu(name)
    assert [fault.xid for fault in (await gpus.get(name)).status.faults] == [119]


async def test_a_missing_gpu_stays_listed_until_it_is_cleared(device_server, device_kubelet, gpus, name):
    await device_server.unplug_gpu(name)
    await device_server.restart()
    await device_server.settle()
    assert ready(await gpus.get(name)).reason == "GpuMissing"
    assert unhealthy(device_kubelet) == [name]
    await gpus.clear_fault(name)
    await device_server.settle()
    assert len((await gpus.list()).items) == 7
    assert len(device_kubelet.devices()) == 7
    assert unhealthy(device_kubelet) == []
    await device_server.plug_gpu(name)
    await device_server.settle()
    assert device_kubelet.allocatable() == 8


async def test_a_lost_gpu_does_not_stop_the_others_being_allocated(device_server, device_kubelet, name):
    await device_server.lose_gpu(name)
    await device_server.hang_driver()
    await device_server.settle()
    assert name not in (await device_kubelet.admit("pod", 2)).device_ids[GPU]


async def test_a_hung_driver_makes_health_unknown_and_holds_no_more_threads(device_server, device_kubelet, gpus, name):
    await device_server.hang_driver()
    threads = threading.active_count()
    for _ in range(20):
        device_server.clock.advance(60)
        with pytest.raises(errors.Unavailable, match="driver has not answered"):
            await gpus.clear_fault(name)
    await device_server.settle()
    assert threading.active_count() <= threads
    drivers = [find_condition(gpu, "NVMLReady") for gpu in (await gpus.list()).items]
    assert {(each.status, each.reason) for each in drivers} == {("Unknown", "DriverHung")}
    assert device_kubelet.allocatable() == 0
    await device_server.resume_driver()
    assert ready(await gpus.get(name)).status == "True"


async def test_an_xid_storm_is_one_transition_a_counter_and_few_writes(device_server, device_kubelet, gpus, name):
    await device_server.inject_xid(name, 79)
    before, began = await gpus.get(name), time.monotonic()
    for _ in range(60):
        for _ in range(200):
            inside(device_server).node.raise_xid(name, 79)
        await asyncio.sleep(0)
    await device_server.settle(60)
    gpu = await gpus.get(name)
    assert gpu.status.xids[0].count == 12_001
    assert len(gpu.status.xids[0].times) == 16
    assert gpu.status.faults == before.status.faults
    assert gpu.status.conditions == before.status.conditions
    # The Gpu, its Event and the GpuNode are each written once a second, and a few times more by `settle`.
    writes = int(gpu.metadata.resource_version) - int(before.metadata.resource_version)
    assert writes <= 3 * (time.monotonic() - began + 4)
    assert len(device_kubelet.device_lists[GPU]) == 2


@pytest.mark.device_server("--mig-strategy=mixed", profile="a100-mig")
async def test_a_fault_takes_out_the_mig_device_that_it_names_or_else_all_of_its_gpus(
    device_server, device_kubelet, gpus
):
    def out():
        return {id for resource in device_kubelet.device_lists for id in unhealthy(device_kubelet, resource)}

    await device_server.inject_xid(1, 48, mig=2)
    await device_server.settle()
    gpu = await gpus.get(device_server.gpus[1])
    migs = gpu.status.hardware.mig_devices
    assert [mig.healthy for mig in migs] == [True, True, False, True]
    assert ready(gpu).status == "True"
    assert out() == {migs[2].uuid}
    await device_server.inject_xid(1, 48)
    await device_server.settle()
    assert out() == {mig.uuid for mig in migs}


async def test_a_fault_reaches_the_kubelet_and_readers_while_the_disk_is_full(
    device_server, device_kubelet, gpus, name
):
    async with gpus.watch(resource_version=(await gpus.list()).metadata.resource_version) as events:
        with device_server.full_disk():
            await device_server.inject_xid(name, 79)
            await device_kubelet.wait_for_allocatable(7)
            assert ready(await gpus.get(name)).status == "False"
            with pytest.raises(errors.Unavailable, match="disk is full"):
                await gpus.set_condition(name, condition("A", True))
            with pytest.raises(errors.Unavailable):
                await gpus.clear_fault(name)
            with pytest.raises(AdmissionError):
                await device_kubelet.admit("pod", device_ids=[name])
            assert device_kubelet.allocatable() == 7
        (event,) = await take(events, 1)
    assert ready(event.object).status == "False"
    assert find_condition(event.object, "A") is None


async def test_what_a_full_disk_refused_is_stored_once_it_has_room(device_server, gpus, name):
    with device_server.full_disk():
        await device_server.inject_xid(name, 79)
    await until(lambda: not inside(device_server).running.problems()["store"])
    await device_server.restart()
    assert [event.reason for event in await gpus.events(name)] == ["XidError"]


async def test_an_xid_that_a_full_disk_refused_is_found_again_after_a_restart(device_server, gpus, name):
    with device_server.full_disk():
        await device_server.inject_xid(name, 79)
        await device_server.restart()
        assert ready(await gpus.get(name)).reason == "XidError"


async def test_a_condition_that_expires_on_a_full_disk_is_not_shown_as_true(device_server, gpus, name):
    expiry = device_server.clock.now() + timedelta(seconds=60)
    await gpus.set_condition(name, condition("MonitorReady", True, expire_time=expiry))
    with device_server.full_disk():
        device_server.clock.advance(61)
        await device_server.settle()
        assert ready(await gpus.get(name)).status == "Unknown"


async def test_the_kubelet_gets_its_gpus_when_the_disk_is_full_from_the_start(
    device_server, device_kubelet, gpus, name
):
    await device_server.inject_xid(name, 79)
    with device_server.full_disk():
        await device_server.reboot()
        await device_kubelet.wait_for_allocatable(8)

    async def stored_as_ready():
        return ready(await gpus.get(name)).status == "True"

    await until(stored_as_ready)


async def test_stored_facts_are_not_offered_for_a_gpu_that_the_driver_cannot_describe(
    device_server, device_kubelet, gpus, name, monkeypatch
):
    discover = SimulatedDriver.discover

    def without_it(driver):
        return Discovery(
            {uuid: each for uuid, each in discover(driver).gpus.items() if uuid != name}, ["GPU 3: Unknown Error"]
        )

    with monkeypatch.context() as broken:
        broken.setattr(SimulatedDriver, "discover", without_it)
        await device_server.reboot()
        await device_server.settle()
        assert ready(await gpus.get(name)).reason == "GpuUnreadable"
        assert unhealthy(device_kubelet) == [name]
        with pytest.raises(errors.FailedPrecondition):
            await gpus.clear_fault(name)
    await device_server.settle()
    assert device_kubelet.allocatable() == 8


@pytest.mark.device_server(profile="a100-mig")
async def test_a_mig_fault_counts_against_a_gpu_that_is_offered_whole_or_split_anew(
    device_server, device_kubelet, gpus
):
    await device_server.inject_xid(faulty := device_server.gpus[0], 48, mig=1)
    await device_server.settle()
    assert unhealthy(device_kubelet) == [faulty]
    await device_server.set_mig_devices(faulty, ["7g.40gb"])
    gpu = await gpus.get(faulty)
    assert ready(gpu).status == "False"
    assert gpu.status.hardware.mig_devices[0].healthy is False
