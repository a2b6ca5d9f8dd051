"""Whom the errors of NVSwitches and PCIe links affect. The lines are ours, in the drivers' forms."""

import time

import pytest

from deviceapi.conditions import find_condition
from deviceapi.health import findings
from deviceapi.internal.fleet.needs import need_of
from deviceapi_fake import FakeClock, FakeServer
from deviceapi_fake._machine import SimulatedDriver
from deviceapi_server.driver.kernel import Kernel
from tests.support.helpers import checks, inside

pytestmark = pytest.mark.usefixtures("loop_errors")

SXID = "nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): {}"
LINK_DOWN = SXID.format("20034, Fatal, Link 28 LTSSM Fault Up")
GPU, ITS_PORT, OTHER_PORT = "0000:18:00.0", "0000:17:00.0", "0000:17:00.1"
CORRECTED = f"pcieport {ITS_PORT}: PCIe Bus Error: severity=Correctable, type=Physical Layer, (Receiver ID)"
INIT_FAILED = f"NVRM: GPU {GPU}: RmInitAdapter failed! (0x62:0x40:2168)"


@pytest.fixture
async def device_server():
    async with FakeServer(gpus=2, clock=FakeClock()) as server:
        yield server


@pytest.fixture
def actions(device_server, gpus):
    async def of_each_gpu():
        await device_server.settle()
        return [(await gpus.get(name)).status.recommended_action for name in device_server.gpus]

    return of_each_gpu


@pytest.mark.parametrize(("code", "action"), [(74, "COMPONENT_RESET"), (162, ""), (163, ""), (164, ""), (165, "")])
async def test_an_nvlink_error_is_reset_and_a_notice_of_power_smoothing_is_no_fault(
    device_server, actions, code, action
):
    await device_server.inject_xid(0, code)
    assert await actions() == [action, ""]


async def test_a_links_error_after_a_gpus_failure_is_that_gpus_and_ends_with_it(device_server, gpus, actions):
    name = device_server.gpus[0]
    await device_server.inject_xid(0, 119)
    await device_server.write_kernel_log(LINK_DOWN)
    assert [fault.reason for fault in (await gpus.get(name)).status.faults] == ["XidError", "FatalSxid"]
    assert await actions() == ["COMPONENT_RESET", ""]
    async with gpus.released(name, force=True) as release:
        release.report_reset()
    await device_server.restart()
    assert await actions() == ["", ""]


async def test_so_is_one_that_the_gpus_xid_follows_at_once(device_server, actions):
    inside(device_server).node.write_kernel_log(LINK_DOWN)
    await device_server.inject_xid(1, 74)
    assert await actions() == ["", "COMPONENT_RESET"]


@pytest.mark.parametrize(
    ("code", "seconds", "line"),
    [
        (31, 0, LINK_DOWN),
        (119, 120, LINK_DOWN),
        (119, 0, SXID.format("23001, Fatal, Link 00 ingress SRC-VC buffer overflow")),
        (119, 0, SXID.format("10003, Fatal, unhandled interrupt in service(7)")),
        (119, 0, SXID.format("10006, TSENSE OVERT Threshold reached. Shutting Down")),
    ],
    ids=["a job's Xid", "an old failure", "the whole switch", "no link", "too hot"],
)
async def test_a_fatal_sxid_that_no_gpu_explains_is_the_nodes(device_server, actions, code, seconds, line):
    await device_server.inject_xid(0, code)
    device_server.clock.advance(seconds)
    await device_server.write_kernel_log(line)
    assert await actions() == ["RESTART_BM", "RESTART_BM"]


async def test_a_reset_of_one_gpu_does_not_end_the_nodes_fault(device_server, gpus, actions):
    await device_server.write_kernel_log(LINK_DOWN)
    async with gpus.released(device_server.gpus[0], force=True) as release:
        release.report_reset()
    assert await actions() == ["RESTART_BM", "RESTART_BM"]


async def test_a_switchs_halted_processor_fails_a_check_and_takes_no_gpu_out(device_server, device_clientset, actions):
    await device_server.write_kernel_log(SXID.format("26006, SOE HALTED"))
    await device_server.restart()
    assert await actions() == ["", ""]
    assert (await checks(device_clientset))["NvSwitchFirmwareReady"].status == "False"


@pytest.mark.parametrize(
    ("line", "action"),
    [
        (f"pcieport {ITS_PORT}: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer", "RESTART_BM"),
        (f"nvidia {GPU}: AER: PCIe Bus Error: severity=Uncorrected (Fatal), type=Inaccessible", "RESTART_BM"),
        (f"pcieport {ITS_PORT}: DPC: containment event, status:0x1f01 source:0x0000", "RESTART_BM"),
        (f"pcieport {OTHER_PORT}: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer", ""),
    ],
)
async def test_a_fatal_pcie_error_takes_out_what_is_behind_it_until_a_clear(device_server, gpus, actions, line, action):
    await device_server.write_kernel_log(line)
    assert await actions() == [action, ""]
    await gpus.clear_fault(device_server.gpus[0])
    await device_server.restart()
    assert await actions() == ["", ""]


async def test_corrected_pcie_errors_warn_while_they_repeat(device_server, gpus):
    async def is_degraded():
        await device_server.settle()
        return bool(find_condition(await gpus.get(device_server.gpus[0]), "device.nvidia.com/Degraded"))

    for _ in range(2):
        await device_server.write_kernel_log(CORRECTED)
    await device_server.restart()
    assert not await is_degraded()
    await device_server.write_kernel_log(CORRECTED)
    assert await is_degraded()
    device_server.clock.advance(601)
    assert not await is_degraded()


async def test_a_failed_start_counts_only_while_the_gpu_stays_away(device_server, actions):
    await device_server.write_kernel_log(INIT_FAILED)
    assert await actions() == ["", ""]
    await device_server.unplug_gpu(0)
    assert await actions() == ["RESTART_BM", ""]
    await device_server.plug_gpu(0)
    assert await actions() == ["", ""]


async def test_a_failed_start_that_is_long_past_explains_no_absence(device_server, actions):
    await device_server.write_kernel_log(INIT_FAILED)
    device_server.clock.advance(61)
    await device_server.settle()
    await device_server.unplug_gpu(0)
    assert await actions() == ["CONTACT_SUPPORT", ""]


def test_the_ports_that_lead_to_a_gpu_come_from_sysfs(tmp_path):
    (devices := tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    (devices / GPU).symlink_to(f"../../../devices/pci0000:15/0000:15:01.0/{ITS_PORT}/{GPU}")
    assert Kernel(tmp_path).pci_bridges(GPU) == ["0000:15:01.0", ITS_PORT]


async def affected(gpus):
    return [any(finding.affects_running_pods for finding in findings(gpu)) for gpu in (await gpus.list()).items]


async def test_a_links_error_spares_running_pods_until_its_gpu_has_had_time_to_fail(device_server, gpus, actions):
    await device_server.write_kernel_log(LINK_DOWN)
    assert await actions() == ["RESTART_BM", "RESTART_BM"]
    assert await affected(gpus) == [False, False]
    assert need_of(await gpus.get(device_server.gpus[0])) is None

    await device_server.inject_xid(1, 74)
    await device_server.run_for(10)
    assert await actions() == ["", "COMPONENT_RESET"]


async def test_a_links_error_that_stays_unexplained_stops_every_job_after_a_restart_too(device_server, gpus):
    await device_server.write_kernel_log(LINK_DOWN)
    await device_server.restart()
    await device_server.run_for(5)
    assert await affected(gpus) == [True, True]


async def test_a_links_error_during_a_gpus_reset_is_that_gpus(device_server, gpus, actions):
    async with gpus.released(device_server.gpus[0], force=True) as release:
        await device_server.write_kernel_log(LINK_DOWN)
        release.report_reset()
    assert await actions() == ["", ""]


async def test_a_gpus_own_sxid_does_not_hide_the_same_one_of_the_node(device_server, gpus, actions):
    await device_server.inject_xid(0, 119)
    await device_server.write_kernel_log(LINK_DOWN)
    device_server.clock.advance(120)
    await device_server.write_kernel_log(LINK_DOWN)
    async with gpus.released(device_server.gpus[0], force=True) as release:
        release.report_reset()
    assert await actions() == ["RESTART_BM", "RESTART_BM"]


async def test_past_the_limit_of_faults_a_new_sxid_still_takes_a_cleared_gpu_out(device_server, gpus, actions):
    for code in range(23001, 23010):
        await gpus.clear_fault(device_server.gpus[0])
        await device_server.write_kernel_log(SXID.format(f"{code}, Fatal, Link 00 buffer overflow"))
        assert await actions() == ["RESTART_BM", "RESTART_BM"]


async def test_removing_the_last_gpu_that_has_the_nodes_fault_ends_it(device_server, gpus, actions):
    await device_server.write_kernel_log(SXID.format("22003, Fatal, Link 00 NVLW fatal error"))
    await device_server.unplug_gpu(1)
    for uuid in device_server.gpus:
        await gpus.clear_fault(uuid)
    await device_server.settle()
    await device_server.restart()
    assert findings(await gpus.get(device_server.gpus[0])) == []


async def test_a_failed_fabric_does_not_outrank_the_reset_that_may_cure_it(device_server, actions):
    await device_server.set_vitals(0, fabric_state="Failed")
    assert await actions() == ["CONTACT_SUPPORT", ""]
    await device_server.inject_xid(0, 74)
    assert await actions() == ["COMPONENT_RESET", ""]


async def test_the_first_device_list_waits_for_the_log_and_for_slow_vitals(device_server, device_kubelet, monkeypatch):
    def slowly(*arguments, **options):
        time.sleep(0.1)
        return vitals(*arguments, **options)

    vitals = SimulatedDriver.vitals
    await device_server.stop()
    monkeypatch.setattr(SimulatedDriver, "vitals", slowly)
    inside(device_server).node.raise_xid(0, 48)
    inside(device_server).node.set_vitals(1, {"fabric_state": "Failed"})
    lists = device_kubelet.device_lists["nvidia.com/gpu"]
    before = len(lists)
    await device_server.start()
    await device_server.settle()
    assert {health for each in lists[before:] for health in each.values()} == {"Unhealthy"}
