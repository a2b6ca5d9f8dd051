"""The whole command, on stand-ins for the driver's parts. Each check fails when its stand-in lies."""

import json
import signal
import socket
from pathlib import Path

import pytest

from deviceapi_check import _programs
from deviceapi_check._programs import ProgramFailed
from deviceapi_check._results import Difference, Verdict, verdict_on
from deviceapi_check._run import CHECKS
from deviceapi_client import Clientset
from deviceapi_fake import FakeServer
from tests.support import smi
from tests.support.gpu_machine import a100
from tests.support.helpers import until
from tests.support.nvml import LIBRARIES, VERSION
from tests.support.processes import run, run_async

pytestmark = pytest.mark.slow


def with_status(results, status):
    return {check for check, each in results.items() if any(result.status == status for result in each)}


def verdict(results):
    return verdict_on([result for each in results.values() for result in each])[0]


def messages(results, check):
    return [result.message for result in results[check]]


def files_under(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


async def test_on_a_sound_machine_every_check_passes_and_nothing_is_left_behind(machine, folder):
    home = folder / "home"
    home.mkdir()
    deployed = {
        "KUBELET_SOCKET": f"{home}/kubelet.sock",
        "CDI_ROOT": f"{home}/cdi",
        "CONFIG_FILE": f"{home}/absent.yaml",
        "DEVICE_API_READ_ONLY_BIND_ADDRESS": f"unix://{home}/read-only.sock",
        "DEVICE_API_DRA": "true",
    }
    before = files_under(machine.root)
    with socket.socket(socket.AF_UNIX) as kubelet:
        kubelet.bind(deployed["KUBELET_SOCKET"])
        kubelet.listen()
        kubelet.setblocking(False)
        variables = machine.variables | deployed | {"HOME": str(home), "TMPDIR": str(home)}
        done = await run_async("device-check", *machine.flags, cwd=home, **variables)
        with pytest.raises(BlockingIOError):
            kubelet.accept()
    assert done.returncode == 0, done.stdout
    assert done.stderr == ""
    *lines, _, summary = done.stdout.splitlines()
    assert {line.split()[0] for line in lines} == {"passed"}
    assert list(dict.fromkeys(line.split()[1] for line in lines)) == list(CHECKS)
    assert summary == "The main job ran, and no check failed."
    assert machine.used_by_cuda == [0, 1]
    assert [path.name for path in home.iterdir()] == ["kubelet.sock"]
    assert files_under(machine.root) == before


def test_with_no_driver_it_says_so_and_records_nothing(machine, folder):
    (machine.root / LIBRARIES / "libnvidia-ml.so.1").unlink()
    done = run("device-check", *machine.flags, "-o", "json", "--record", folder / "node.yaml", **machine.variables)
    assert done.returncode == 1
    assert done.stderr == f"device-check: {folder}/node.yaml was not written, since no GPU could be read\n"
    report = json.loads(done.stdout)
    first, *others = report["checks"]
    assert report["verdict"] == "failed"
    assert "Install the NVIDIA driver" in first["message"]
    assert [each["check"] for each in others if each["status"] == "not checked"] == list(CHECKS[1:])


async def test_each_comparison_fails_with_both_values_when_nvidia_smi_disagrees(machine, check):
    lies = {
        "fb_memory_usage/total": "81920 MiB",
        "remapped_rows/remapped_row_pending": "Yes",
        "temperature/gpu_temp": "47 C",
    }
    machine.install_smi(xml=smi.report(machine.gpus, lies=lies), matrix=smi.topology(2, "NV4"))
    results = await check()
    assert with_status(results, "failed") == {"facts", "vitals", "readings", "links", "labels"}
    assert results["facts"][0].differences == [Difference("GPU 0 memory in MiB", "40960", "81920")]
    assert results["vitals"][0].differences == [Difference("GPU 0 remap_pending", "False", "True")]
    assert results["readings"][0].differences == [Difference("GPU 0 temperature_celsius", "41", "47")]
    assert results["links"][0].differences[0] == Difference("GPU 0 link to GPU 1", "NV2", "NV4")
    assert results["labels"][0].differences == [Difference("nvidia.com/gpu.memory", "40960", "81920")]


async def test_each_check_of_nvml_fails_when_nvml_misbehaves(machine, check):
    gpus = [
        a100(0, errors={"nvmlDeviceRegisterEvents": 3}),
        a100(1, lost_at_shutdown=1),
        a100(2, minor=7),
        a100(3),
    ]
    machine.describe(gpus, leaks=True)
    machine.nvml.say("recovery 3 1")
    machine.install_smi(xml=smi.report([*gpus, a100(4)]))
    machine.kernel_log.write_text("Dec 30 08:00:00 node kernel: eth0: link up\n")
    results = await check()
    assert verdict(results) is Verdict.FAILED
    assert results["gpus"][0].differences == [Difference(a100(4)["uuid"], "no such GPU", "it, as in nvidia-smi")]
    assert [each.subject for each in results["xids"][-1].differences] == ["GPU 0"]
    assert results["health"][0].differences == [Difference("GPU 3", "the driver asks for a GPU reset", "no fault")]
    assert [each.subject for each in results["allocate"][0].differences] == ["GPU 2", "GPU 3"]
    assert "there is no /dev/nvidia7" in results["cdi"][0].message
    assert results["release"][0].differences == [Difference("open device nodes", "/dev/nvidiactl", "none")]
    assert results["return"][0].differences[0].subject == "GPU 1"
    assert "not in the format of /dev/kmsg" in results["kernel-log"][0].message
    assert with_status(results, "failed") >= {"gpus", "xids", "health", "allocate", "cdi", "release", "return"}


async def test_cuda_fails_for_a_wrong_device_a_wrong_copy_and_a_refusal(machine, check):
    machine.describe([a100(index) for index in range(4)])
    machine.cuda_lies = dict(enumerate(["stranger", "twin", "corrupt", "refuse"]))
    results = await check()
    stranger, twin, corrupt, refusal = results["cuda"]
    assert with_status(results, "failed") == {"cuda"}
    assert "cuda" not in with_status(results, "passed")
    assert stranger.differences[0].found == "00000000-1111-2222-3333-4444444444ff"
    assert stranger.differences[0].expected == "00000000-1111-2222-3333-444444444444"
    assert twin.differences[0].found.count(",") == 1
    assert corrupt.differences == [Difference("wrong bytes", "3 of 1048576", "0")]
    assert refusal.message == "GPU 3: cuInit answers CUDA_ERROR_SYSTEM_NOT_READY (802)"
    assert machine.used_by_cuda == [2]


async def test_a_libcuda_that_crashes_costs_only_its_own_check(machine, check):
    machine.cuda_lies = {0: "crash"}
    results = await check()
    assert with_status(results, "failed") == {"cuda"}
    assert results["cuda"][0].message == "GPU 0: the child process was killed (Killed)"
    assert results["cuda"][1].status == "passed"


async def test_a_child_process_that_hangs_is_given_up(folder):
    with pytest.raises(ProgramFailed, match=r"did not end in 0\.05 s"):
        await _programs.run(["sleep", "100"], {}, folder, 0.05)


async def test_cuda_leaves_alone_a_gpu_that_is_or_may_be_in_use_and_then_the_main_job_has_not_run(machine, check):
    unknown = a100(2, errors={"nvmlDeviceGetComputeRunningProcesses_v3": 4})
    machine.describe([a100(0), a100(1), unknown, a100(3, used_mib=900)])
    machine.install_smi(xml=smi.report(machine.gpus).replace("0 MiB</used>", "N/A</used>"))
    machine.nvml.say("process 0 4242")
    machine.cuda_lies = {1: "exclusive"}
    results = await check()
    assert messages(results, "cuda") == [
        "GPU 0: process 4242 uses it",
        "GPU 1: its compute mode is not Default, so a context of ours could lock a job out",
        "GPU 2: the driver does not say whether another process uses it",
        "GPU 3: another process uses 900 MiB of the GPU's memory",
    ]
    assert machine.used_by_cuda == []
    assert verdict(results) is Verdict.INCOMPLETE


async def test_what_the_machine_lacks_is_not_checked_and_the_main_job_still_runs(machine, check, monkeypatch):
    for path in ("usr/bin/nvidia-smi", "dev/gdrdrv", "dev/nvidia-fs0"):
        (machine.root / path).unlink()
    machine.kernel_log.unlink()
    monkeypatch.setenv("PATH", str(machine.root))
    results = await check()
    lacking = {"facts", "vitals", "readings", "links", "labels", "gds", "gdrcopy", "kernel-log"}
    assert with_status(results, "not checked") == lacking
    assert verdict(results) is Verdict.PASSED


async def test_without_the_drivers_libcuda_no_pod_is_admitted(machine, check):
    (machine.root / LIBRARIES / f"libcuda.so.{VERSION}").unlink()
    machine.install_smi(xml="Failed to initialize NVML: Driver/library version mismatch")
    results = await check()
    assert f"there is no libcuda.so.{VERSION}" in results["cdi"][0].message
    assert results["facts"][0].message.endswith("Driver/library version mismatch")
    assert with_status(results, "failed") >= {"facts", "allocate", "cdi"}
    assert messages(results, "cuda") == ["no pod was admitted"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_its_server_ends_with_it(machine, processes, folder, number):
    machine.nvml.say("slow 0 60000")
    (scratch := folder / "tmp").mkdir()
    command = processes.start("device-check", *machine.flags, TMPDIR=str(scratch), **machine.variables)
    await until(lambda: list(scratch.glob("*/state.db")))
    server = Path("/proc", Path(f"/proc/{command.pid}/task/{command.pid}/children").read_text().strip(), "fd")
    command.send_signal(number)
    assert await command.ends() != 0
    await until(lambda: not server.exists() or not list(server.iterdir()))
    assert "Traceback" not in command.log
    assert number == signal.SIGKILL or list(scratch.iterdir()) == []


async def test_a_recorded_node_comes_back_on_the_fake_with_nothing_that_identifies_it(machine, folder):
    mig = [
        {"uuid": f"MIG-0000000{gi}-1111-2222-3333-444444444444", "gi": gi, "ci": 0, "profile_id": 9} for gi in (5, 6)
    ]
    machine.describe([a100(0, minor=2), a100(1, mig_enabled=1, mig=mig)])
    profile = folder / "node.yaml"
    done = await run_async("device-check", *machine.flags, "--record", profile, **machine.variables)
    assert "FAILED       facts" not in done.stdout
    assert "FAILED       labels" not in done.stdout
    assert [secret for secret in ("132000", "1111-2222", "0000ab") if secret in profile.read_text()] == []

    await machine.nvml.serve()
    async with (
        FakeServer(profile=profile) as fake,
        fake.clientset() as copy,
        Clientset(f"unix://{folder}/api.sock") as real,
    ):
        assert await anonymous_view(copy) == await anonymous_view(real)


async def anonymous_view(clientset):
    client = clientset.device_v1alpha1.gpus
    view = []
    for gpu in sorted((await client.list()).items, key=lambda gpu: gpu.status.hardware.index):
        hardware = gpu.status.hardware
        readings = await client.readings(gpu.key)
        hardware.node_name = hardware.serial = hardware.vbios_version = ""
        gpu.status.vitals.fabric_clique = gpu.status.vitals.fabric_clique.rpartition(".")[2]
        readings.time = None
        for link in hardware.links:
            link.peer_uuid = ""
        for mig in hardware.mig_devices:
            mig.uuid = ""
            mig.capability_nodes = []
        view.append((hardware, gpu.status.vitals, readings))
    return view
