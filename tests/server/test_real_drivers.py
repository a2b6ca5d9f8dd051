"""What real drivers do and ours once missed, on the real nvidia-ml-py and a stand-in library."""

import contextlib
import os
import shutil
import signal
from datetime import timedelta
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi.v1alpha1 import ReleaseOutcome, ReleaseTerms
from deviceapi_client import Clientset
from deviceapi_server.driver.kernel import Kernel
from tests.support.helpers import checks, ready, statuses, unhealthy, until
from tests.support.nvml import LIBRARIES, VERSION, StubNode, build_stub, gpu
from tests.support.processes import run_async

pytestmark = pytest.mark.slow

NO_PERMISSION, DRIVER_NOT_LOADED, MISMATCH, UNKNOWN = 4, 9, 18, 999
MIGS = [{"uuid": f"MIG-{gi}", "gi": gi, "ci": 0, "profile_id": id} for gi, id in ((1, 19), (2, 20))]
needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="needs root")


@pytest.fixture
async def clientset(processes):
    async with Clientset(processes.target) as clientset:
        yield clientset


@pytest.fixture
def gpus(clientset):
    return clientset.device_v1alpha1.gpus


async def doctor(processes):
    done = await run_async("device-ctl", "doctor", NVIDIA_DEVICE_API_TARGET=processes.target)
    return {
        name: (verdict, text) for verdict, name, text in (line.split(maxsplit=2) for line in done.stdout.splitlines())
    }


@pytest.mark.parametrize(("line", "xid"), [("unavailable 1", 119), ("unavailable 1 120", 120), ("advice 1 1", 154)])
async def test_xids_that_come_as_events_of_their_own_are_heard(node, gpus, line, xid):
    node.install()
    await node.serve()
    node.say(line)
    status = (await gpus.wait_for(node.uuids[1], condition="Ready", status="False", timeout=30)).status
    assert [record.code for record in status.xids] == [xid]
    assert status.recommended_action == "COMPONENT_RESET"


async def test_a_gpu_that_is_unavailable_because_it_is_gone_has_xid_79(node, gpus):
    node.install()
    await node.serve()
    node.say("lost 1", "unavailable 1")
    gpu = await gpus.wait_for(node.uuids[1], lambda each: each.status.xids, timeout=30)
    assert [record.code for record in gpu.status.xids] == [79]


async def test_the_imex_advice_leaves_a_gpu_in_service(node, gpus, kubelet):
    node.install()
    server = await node.serve()
    await kubelet.wait_for_allocatable(4)
    node.say(*(f"advice {index} 5" for index in range(4)))
    await server.logs("is in service, but the IMEX daemon has died", times=4)
    assert len(kubelet.device_lists["nvidia.com/gpu"]) == 1


async def test_a_failing_memory_query_does_not_hide_the_recovery_action(node, gpus):
    node.install()
    await node.serve()
    node.say(f"memory 1 {UNKNOWN}", "advice 1 2")
    await gpus.wait_for(node.uuids[1], lambda each: each.status.recommended_action == "RESTART_BM", timeout=30)


async def test_a_slow_start_of_nvml_is_no_hang_and_a_clear_succeeds(node, gpus):
    node.install()
    server = await node.serve()
    node.say("lost 2")
    await gpus.wait_for(node.uuids[2], condition="Ready", status="False", timeout=30)
    node.say("slow 0 11000", "revive 2")
    assert ready(await gpus.clear_fault(node.uuids[2], timeout=60)).status == "True"
    assert "slow to open" in server.log
    assert "has not answered" not in server.log


async def reopen(node, gpus, line):
    await gpus.begin_release(node.uuids[0], ReleaseTerms(id="work", timeout=timedelta(hours=1), force=True))
    node.say(line)
    with contextlib.suppress(errors.Unavailable):
        await gpus.end_release(node.uuids[0], ReleaseOutcome(id="work"))


@pytest.mark.parametrize(
    ("error", "cause"), [(MISMATCH, "module has been replaced"), (NO_PERMISSION, "lost its access")]
)
async def test_a_reopen_that_only_a_new_container_can_cure_ends_the_server(node, gpus, error, cause):
    node.install()
    server = await node.serve("--fail-on-init-error=false")
    await reopen(node, gpus, f"refuse 0 {error}")
    assert await server.ends() == 1
    assert cause in server.log


@pytest.mark.parametrize("error", [DRIVER_NOT_LOADED, UNKNOWN])
async def test_a_reopen_that_may_yet_work_is_waited_for(node, gpus, error):
    node.install()
    await node.serve()
    await reopen(node, gpus, f"refuse 0 {error}")
    await gpus.wait_for(node.uuids[1], lambda each: ready(each).reason == "DriverUnavailable", timeout=30)
    node.say("refuse 0 0")
    await gpus.wait_for(node.uuids[1], condition="Ready", timeout=30)


def test_a_control_node_that_may_not_be_opened_is_told_from_one_that_is_absent(folder, monkeypatch):
    def revoked(*_):
        raise PermissionError

    assert not Kernel(folder).denies_driver_access()
    monkeypatch.setattr(os, "open", revoked)
    assert Kernel(folder).denies_driver_access()
    monkeypatch.undo()


async def test_driver_470_names_media_devices_rightly_and_its_xids_are_heard(processes, gpus, kubelet):
    node = StubNode(processes, build_stub(processes.folder, "-DDRIVER_470"))
    node.describe([gpu(0, mig_enabled=True, mig=MIGS)])
    node.install()
    await node.serve("--mig-strategy=mixed")
    await kubelet.wait_for_allocatable(1, "nvidia.com/mig-1g.5gb.me")
    node.say("xid 0 48")
    await kubelet.wait_for_allocatable(0, "nvidia.com/mig-1g.5gb.me")


async def test_a_display_adapter_is_not_served_even_if_it_was_before(node, gpus, kubelet, clientset):
    node.install()
    server = await node.serve()
    await kubelet.wait_for_allocatable(4)
    server.terminate()
    await server.ends()
    node.describe([gpu(0), gpu(1), gpu(2, name="NVIDIA DGX Display"), gpu(3)])
    server = await node.serve()
    await server.logs("is a display adapter")
    await until(lambda: list(kubelet.devices().values()) == ["Healthy"] * 3)
    assert [each.status.hardware.index for each in (await gpus.list()).items] == [0, 1, 3]
    assert (await checks(clientset))["GpuCountReady"].status == "True"


async def test_a_process_that_nvml_lists_stands_in_the_way_of_a_release(node, gpus, kubelet):
    node.install()
    await node.serve()
    node.say("process 1 4242")
    with pytest.raises(errors.FailedPrecondition, match="process 4242"):
        await gpus.released(node.uuids[1]).__aenter__()


@pytest.mark.parametrize("error", [NO_PERMISSION, UNKNOWN])
async def test_a_gpu_whose_processes_nvml_withholds_is_released_only_if_it_is_faulty(node, gpus, kubelet, error):
    node.describe([gpu(0, errors={"nvmlDeviceGetComputeRunningProcesses_v3": error})])
    node.install()
    await node.serve()
    with pytest.raises(errors.FailedPrecondition, match="has not said what runs on"):
        await gpus.released(node.uuids[0]).__aenter__()
    node.say("xid 0 119")
    await gpus.wait_for(node.uuids[0], condition="Ready", status="False")
    async with gpus.released(node.uuids[0]) as release:
        assert release.gpu.status.releases


@pytest.mark.parametrize(("has_dev", "prefix"), [(True, "/opt/driver"), (False, "")])
async def test_device_specs_name_the_hosts_own_nodes_if_the_driver_root_has_none(node, kubelet, has_dev, prefix):
    node.install()
    if has_dev:
        (node.root / "dev").mkdir()
    await node.serve("--pass-device-specs", "--driver-root=/opt/driver")
    await kubelet.wait_for_allocatable(4)
    devices = (await kubelet.admit("pod")).devices
    assert devices
    assert devices == {path: prefix + path for path in devices}


async def test_a_restart_survives_a_reload_that_mistyped_the_driver_root(node, processes, clientset):
    node.install()
    text, config = "flags: {plugin: {containerDriverRoot: %s}}", processes.folder / "config.yaml"
    config.write_text(text % node.root)
    flags = ("device-apiserver", *processes.flags, f"--config-file={config}")
    server = processes.start(*flags, **node.variables)
    await until(Path(f"{processes.database}.last-good-config").exists)
    config.write_text(text % f"{node.root}x")
    server.send_signal(signal.SIGHUP)
    await server.logs("Reloaded")
    server.terminate()
    await server.ends()

    await processes.start(*flags, **node.variables).logs("Serving the Device API")
    conditions = await checks(clientset)
    assert conditions["DriverReady"].status == "True"
    assert conditions["ConfigurationReady"].status == "False"


@needs_root
@pytest.mark.parametrize(
    ("prefix", "reason"), [((), "InService"), (("setpriv", "--bounding-set=-sys_admin"), "NoMigRights")]
)
async def test_a_refused_mig_read_fails_the_check(node, gpus, processes, prefix, reason):
    node.describe([gpu(0, mig_enabled=True, mig=MIGS, errors={"nvmlDeviceGetMemoryInfo": NO_PERMISSION}), gpu(1)])
    node.install()
    await node.serve(prefix=prefix)
    assert [ready(each).reason for each in (await gpus.list()).items] == [reason, "InService"]
    verdict, text = (await doctor(processes))["mig"]
    assert verdict == "FAIL"
    assert "Toolkit 1.18 to 1.20.0" in text


async def test_a_mig_gpu_that_can_be_read_passes_the_check(node, processes):
    node.describe([gpu(0, mig_enabled=True, mig=MIGS)])
    node.install()
    await node.serve()
    assert (await doctor(processes))["mig"][0] == "ok"


@needs_root
async def test_a_hook_program_that_the_host_lacks_fails_the_cdi_check_until_it_comes(node, kubelet, processes):
    node.describe([gpu(3)])
    node.install()
    (node.root / LIBRARIES / f"libcuda.so.{VERSION}").touch()
    (node.root / "dev").mkdir()
    for name in ("nvidiactl", "nvidia-uvm", "nvidia0"):
        os.mknod(node.root / "dev" / name, 0o020666, os.makedev(1, 3))
    server = await node.serve("--device-list-strategy=cdi-cri")
    verdict, text = (await doctor(processes))["cdi"]
    assert verdict == "FAIL"
    assert ("run /usr/bin/nvidia-ctk, which the host lacks" in text) is True

    (node.root / "usr/local/bin").mkdir(parents=True)
    (node.root / "usr/local/bin/nvidia-ctk").touch()
    await server.logs("so the CDI specs run /usr/local/bin/nvidia-ctk")
    assert (await doctor(processes))["cdi"][0] == "ok"
    assert '"path": "/usr/local/bin/nvidia-ctk"' in next((processes.folder / "cdi").glob("*.json")).read_text()


class KernelFiles:
    """The kernel's accounts of the GPUs, in a folder."""

    def __init__(self, root):
        self.root = root
        (root / "proc/driver").mkdir(parents=True)

    def add(self, address, uuid=None, *, driver="nvidia", pci_class="0x030200", vendor="0x10de", more=""):
        (device := self.root / "sys/bus/pci/devices" / address).mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text(f"{pci_class}\n")
        if driver:
            (device / "driver").symlink_to(f"../../drivers/{driver}")
        if uuid:
            (folder := self.root / "proc/driver/nvidia/gpus" / address).mkdir(parents=True)
            (folder / "information").write_text(
                f"Model: \t\t Some GPU\nGPU UUID: \t {uuid}\nDevice Minor: \t 7\n{more}"
            )
        return device

    @property
    def prefix(self):
        mounts = 'mount --bind "$0/sys/bus" /sys/bus && mount --bind "$0/proc/driver" /proc/driver && exec "$@"'
        return "unshare", "--mount", "sh", "-c", mounts, self.root


def test_only_gpus_that_are_the_modules_to_drive_are_counted(tmp_path):
    assert Kernel(tmp_path).gpus_on_the_bus() is None
    files = KernelFiles(tmp_path)
    files.add("0000:01:00.0", "GPU-aa")
    files.add("0000:02:00.0", "GPU-????????-????")
    files.add("0000:03:00.0", driver=None)
    files.add("0000:04:00.0", driver="vfio-pci")
    files.add("0000:05:00.0", "GPU-bb", more="GPU Excluded:\t Yes\n")
    files.add("0000:06:00.0", pci_class="0x068000")
    files.add("0000:07:00.0", vendor="0x1a03", pci_class="0x030000")
    (files.add("0000:01:00.4") / "physfn").symlink_to("../0000:01:00.0")
    assert Kernel(tmp_path).gpus_on_the_bus() == ["0000:01:00.0", "0000:02:00.0", "0000:03:00.0"]
    assert list(Kernel(tmp_path).gpus_known_to_module()) == ["GPU-aa"]


@pytest.fixture
def kernel(node, tmp_path):
    """Knows the first three of the node's four GPUs."""
    files = KernelFiles(tmp_path)
    for index, uuid in enumerate(node.uuids[:3]):
        files.add(f"0000:f{index}:00.0", uuid)
    node.install()
    return files


@needs_root
async def test_a_gpu_that_is_lost_at_the_first_start_is_served_as_faulty(node, kernel, gpus, kubelet, processes):
    kernel.add("0000:f3:00.0", node.uuids[3])
    node.say("lost 1")
    await node.serve(prefix=kernel.prefix, NVIDIA_VISIBLE_DEVICES="all")
    await kubelet.wait_for_allocatable(3)
    lost = await gpus.get(node.uuids[1])
    assert ready(lost).reason == "GpuLost"
    assert unhealthy(kubelet) == [node.uuids[1]]
    assert lost.status.hardware.index == 1
    assert lost.status.hardware.pci_address == "0000:f1:00.0"
    assert (await doctor(processes))["gpu"][0] == "FAIL"

    node.say("back 1")
    assert (await gpus.clear_fault(node.uuids[1])).status.hardware.memory_bytes == 40 * 2**30
    await kubelet.wait_for_allocatable(4)


@needs_root
@pytest.mark.parametrize(
    ("nvml_lists_it", "problem"),
    [
        (True, "NVML lists 4 and the PCI bus has 4; NVML cannot read GPU 3"),
        (False, "NVML lists 3 and the PCI bus has 4"),
    ],
)
async def test_a_gpu_with_no_known_uuid_fails_the_count(node, kernel, clientset, processes, nvml_lists_it, problem):
    kernel.add("0000:f3:00.0", driver=None)
    if nvml_lists_it:
        node.say("lost 3")
    else:
        node.describe([gpu(index) for index in range(3)])
    await node.serve(prefix=kernel.prefix, NVIDIA_VISIBLE_DEVICES="all")
    verdict, text = (await doctor(processes))["count"]
    assert verdict == "FAIL"
    assert text.startswith(f"3 GPUs are served, but {problem}")
    assert "nothing is served at 0000:f3:00.0" in text
    (stored,) = (await clientset.device_v1alpha1.gpu_nodes.list()).items
    assert statuses(stored)["Ready"] == statuses(stored)["device.nvidia.com/GpuCountReady"] == "False"


@needs_root
@pytest.mark.parametrize(("flags", "visible"), [((), "0,1"), (("--expected-gpus=2",), "all")])
async def test_gpus_that_are_hidden_on_purpose_are_not_missed(node, kernel, gpus, processes, flags, visible):
    node.describe([gpu(0), gpu(1)])
    await node.serve(*flags, prefix=kernel.prefix, NVIDIA_VISIBLE_DEVICES=visible)
    assert len((await gpus.list()).items) == 2
    assert (await doctor(processes))["count"][0] == "ok"
