"""device-apiserver on the real nvidia-ml-py, against a stand-in library."""

import contextlib
import signal
from datetime import timedelta

import pytest

from deviceapi import errors
from deviceapi.v1alpha1 import ReleaseOutcome, ReleaseTerms
from deviceapi_client import Clientset
from deviceapi_server.driver.files.root import Root
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.driver.nvml.driver import NvmlDriver
from deviceapi_server.system.errors import SetupError
from tests.support.helpers import ready, unhealthy, until
from tests.support.nvml import LIBRARIES, VERSION, gpu

PROFILE_IDS = {2: 9, 9: 19, 10: 20, 1: 33}
NO_PERMISSION, TIMEOUT, CORRUPTED_INFOROM, RESET_REQUIRED, UNKNOWN = 4, 10, 14, 16, 999


@pytest.fixture
async def gpus(processes):
    async with Clientset(processes.target) as clientset:
        yield clientset.device_v1alpha1.gpus


async def test_discovery_reads_facts_links_and_mig_devices(node, gpus):
    migs = [{"uuid": f"MIG-{gi}", "gi": gi, "ci": 0, "profile_id": id} for gi, id in PROFILE_IDS.items()]
    node.describe([gpu(0, nvlinks=[1, 1, -1]), gpu(1, nvlinks=[0, 0]), gpu(2, mig_enabled=True, mig=migs)])
    node.install()
    await node.serve(NODE_NAME="node-7")
    first, _, split = [each.status.hardware for each in (await gpus.list()).items]
    assert first.node_name == "node-7"
    assert first.product_name == "NVIDIA A100-SXM4-40GB"
    assert first.driver_version == VERSION
    assert first.index == 0
    assert first.minor_number == 3
    assert first.pci_address == "0000:f0:00.0"
    assert first.memory_bytes == 40 * 2**30
    assert [(link.pcie, link.nvlinks) for link in first.links] == [("Switch", 2), ("System", 0)]
    assert first.nvswitch_links == 1
    assert [(mig.profile, mig.gpu_instance_id) for mig in split.mig_devices] == [
        ("3g.20gb", 2),
        ("1g.5gb", 9),
        ("1g.5gb+me", 10),
        ("3g.20gb+gfx", 1),
    ]

    node.say("xid 2 48 9 0")
    status = (await gpus.wait_for(node.uuids[2], lambda each: each.status.faults)).status
    assert [mig.healthy for mig in status.hardware.mig_devices] == [True, False, True, True]


async def test_a_destroyed_mig_device_is_withdrawn_by_the_next_probe(node, kubelet):
    migs = [{"uuid": f"MIG-{gi}", "gi": gi, "ci": 0, "profile_id": 9} for gi in (1, 2)]
    node.describe([gpu(0, mig_enabled=True, mig=migs)])
    node.install()
    await node.serve("--mig-strategy=single")
    await kubelet.wait_for_allocatable(2)
    node.say("destroy 0 1")
    await until(lambda: kubelet.devices() == {"MIG-1": "Healthy"})


async def test_a_fault_survives_sigkill(node, gpus, kubelet):
    node.install()
    server = await node.serve()
    node.say("xid 0 13", "ecc2 0", "xid 1 48")
    await gpus.wait_for(node.uuids[1], condition="Ready", status="False")
    await kubelet.wait_for_allocatable(3)
    server.kill()
    await server.ends()
    await until(lambda: kubelet.allocatable() == 0)
    kubelet.device_lists.clear()
    await node.serve()
    await kubelet.wait_for_allocatable(3)
    assert len(kubelet.device_lists["nvidia.com/gpu"]) == 1
    assert unhealthy(kubelet) == [node.uuids[1]]


async def test_a_lost_gpu_is_the_only_one_out_and_returns_when_it_answers(node, gpus, kubelet):
    node.install()
    await node.serve()
    node.say("lost 2")
    await kubelet.wait_for_allocatable(3)
    assert unhealthy(kubelet) == [node.uuids[2]]
    node.say("back 2")
    assert ready(await gpus.clear_fault(node.uuids[2])).status == "True"
    node.say("xid 2 79")  # Heard only if the reopened driver subscribed again.
    await gpus.wait_for(node.uuids[2], lambda each: each.status.xids)


async def test_the_drivers_recovery_action_sharpens_the_advice_and_shows_the_reset(node, gpus):
    node.install()
    await node.serve()
    node.say("recovery 0 4", "xid 0 154")
    await gpus.wait_for(node.uuids[0], lambda each: each.status.recommended_action == "COMPONENT_RESET")
    node.say("recovery 0 0", "xid 0 154")
    await gpus.wait_for(node.uuids[0], condition="Ready")


async def test_one_unreadable_gpu_does_not_stop_the_others(node, kubelet):
    node.install()
    node.say("lost 0")
    server = await node.serve()
    await kubelet.wait_for_allocatable(3)
    assert "NVML cannot read GPU 0: GPU is lost" in server.log


@pytest.mark.parametrize(
    ("oddity", "verdict"),
    [
        ({"errors": {"nvmlDeviceGetSerial": CORRUPTED_INFOROM}}, "InService"),
        ({"errors": {"nvmlDeviceRegisterEvents": NO_PERMISSION}}, "XidsUnsupported"),
        ({"errors": {"nvmlDeviceRegisterEvents": UNKNOWN}}, "XidsUnsupported"),
        ({"nvlinks": [0], "blank_link_ends": True}, "InService"),
    ],
)
async def test_a_gpu_is_served_without_what_it_can_spare_and_the_others_are_heard(node, gpus, kubelet, oddity, verdict):
    node.describe([gpu(0), gpu(1, **oddity), gpu(2)])
    node.install()
    await node.serve()
    await kubelet.wait_for_allocatable(3)
    assert ready(await gpus.get(node.uuids[1])).reason == verdict
    node.say("xid 0 79", "xid 2 79")
    await kubelet.wait_for_allocatable(1)


@pytest.mark.parametrize("function", ["nvmlDeviceRegisterEvents", "nvmlDeviceGetMemoryInfo"])
async def test_an_error_that_passes_leaves_nothing_behind(node, gpus, function):
    node.describe([gpu(0), gpu(1, errors={function: TIMEOUT})])
    node.install()
    server = await node.serve()
    assert "Timeout" in server.log
    node.say("cure 1", "xid 0 154")  # That Xid brings the next probe forward.
    assert (await gpus.wait_for(node.uuids[1], condition="Ready")).status.hardware.memory_bytes == 40 * 2**30
    node.say("xid 1 48")
    await gpus.wait_for(node.uuids[1], condition="Ready", status="False")


async def test_a_gpu_that_answers_reset_required_is_advised_so_and_described_anew_afterwards(node, gpus):
    node.describe([gpu(0, errors={"nvmlDeviceGetMemoryInfo": RESET_REQUIRED})])
    node.install()
    await node.serve()
    status = (await gpus.get(node.uuids[0])).status
    assert status.recommended_action == "COMPONENT_RESET"
    assert status.hardware.memory_bytes == 0
    node.say("cure 0", "xid 0 154")
    await gpus.wait_for(node.uuids[0], lambda each: each.status.hardware.memory_bytes, condition="Ready")


async def test_a_server_whose_library_was_replaced_exits_to_be_started_again(node, gpus):
    node.install()
    server = await node.serve()
    await gpus.begin_release(node.uuids[0], ReleaseTerms(id="upgrade", timeout=timedelta(hours=1), force=True))
    node.say("upgrade 0")
    folder = node.root / LIBRARIES
    (folder / f"libnvidia-ml.so.{VERSION}").rename(folder / "libnvidia-ml.so.580.1")
    (folder / "libnvidia-ml.so.1").unlink()
    (folder / "libnvidia-ml.so.1").symlink_to("libnvidia-ml.so.580.1")
    with contextlib.suppress(errors.Unavailable):
        await gpus.end_release(node.uuids[0], ReleaseOutcome(id="upgrade"))
    assert await server.ends() == 1
    assert "libnvidia-ml.so.580.1, and a process cannot load a second" in server.log


async def test_the_driver_really_is_shut_down_during_a_release(node, gpus, kubelet):
    node.install()
    await node.serve()

    def story():
        return [note for note in node.notes if note in ("init", "shutdown")]

    async with gpus.released(node.uuids[0]):
        assert story() == ["init", "shutdown"]
        await kubelet.wait_for_allocatable(3)
    assert story() == ["init", "shutdown", "init"]


async def test_sigterm_is_honoured_while_a_driver_call_hangs(node, gpus, kubelet, processes):
    node.install()
    server = await node.serve()
    node.say("hang 0", "xid 1 79")
    await until(lambda: "hanging" in node.notes)
    await kubelet.wait_for_allocatable(3)
    assert len((await gpus.list()).items) == 4
    server.send_signal(signal.SIGTERM)
    assert await server.ends() == 0
    assert not processes.socket.exists()


async def test_a_missing_library_is_one_message_with_the_places_searched(node):
    server = node.start()
    assert await server.ends() == 1
    (message,) = [line for line in server.log.splitlines() if " INFO " not in line]
    assert all(
        words in message for words in ("libnvidia-ml.so.1", str(node.root), "/usr/lib64", "Install the NVIDIA driver")
    )


async def test_without_fail_on_init_error_discovery_waits_for_the_driver(node, gpus, kubelet):
    await node.start("--fail-on-init-error=false").logs("Serving the Device API")
    assert (await gpus.list()).items == []
    assert kubelet.registrations == []
    node.install()
    await kubelet.wait_for_allocatable(4)


async def test_tegra_is_refused(node):
    node.describe([gpu(0, name="Orin (nvgpu)")])
    node.install()
    server = node.start("--fail-on-init-error=false")
    assert await server.ends() == 1
    assert "Tegra system, which is not supported" in server.log


def test_wsl_is_refused(folder, monkeypatch):
    (folder / "dxg").touch()
    monkeypatch.setattr("deviceapi_server.driver.nvml.loading._WSL_DEVICE", folder / "dxg")
    with pytest.raises(SetupError, match="WSL system, which is not supported"):
        NvmlDriver(Root(folder, "/"), Kernel(folder)).open()


async def test_a_gpu_in_anothers_slot_is_a_replacement_and_has_its_firmware_read(node, gpus):
    node.describe([gpu(0, serial="111")])
    node.install()
    first = await node.serve()
    first.terminate()
    await first.ends()
    node.describe([gpu(0, uuid=gpu(1)["uuid"], serial="222", vbios="92.00.19", gsp="570.86")])
    await node.serve()
    hardware = (await gpus.get(gpu(1)["uuid"])).status.hardware
    assert (hardware.vbios_version, hardware.gsp_firmware_version, hardware.part_number) == ("92.00.19", "570.86", "")
    (event,) = await gpus.events(gpu(1)["uuid"])
    assert (event.reason, event.serial, "serial 111" in event.message) == ("Replaced", "222", True)
