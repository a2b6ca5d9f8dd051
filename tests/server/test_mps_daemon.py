"""`device-mps-daemon`, on a stand-in NVML and stand-ins for NVIDIA's two programs."""

import json
import os
import signal
import subprocess

import pytest

from deviceapi.internal.config_files import signal_processes
from tests.support.mps import install_stand_ins
from tests.support.nvml import gpu
from tests.support.processes import BIN, environment


class Mps:
    def __init__(self, node, processes):
        self.node, self._processes = node, processes
        self.root, self.programs, self.config = (processes.folder / name for name in ("mps", "bin", "config.json"))
        self.root.mkdir()
        install_stand_ins(self.programs)
        node.describe([gpu(0, memory_mib=15_360), gpu(1, memory_mib=16_376, compute_capability=[7, 0])])
        node.install()

    def share(self, *entries, **flags):
        resources = [{"name": "nvidia.com/gpu", "replicas": 3} | each for each in entries]
        self.config.write_text(
            json.dumps({"flags": flags, "sharing": {"mps": {"resources": resources}} if entries else {}})
        )

    def start(self):
        flags = f"--folder={self.root}", f"--container-driver-root={self.node.root}"
        path = f"{self.programs}:{environment()['PATH']}"
        return self._processes.start(
            "device-mps-daemon", *flags, CONFIG_FILE=str(self.config), PATH=path, **self.node.variables
        )

    def fail(self, *texts):
        (self.programs / "failing").write_text("".join(f"{text}\n" for text in texts))

    def calls(self):
        """Since it was last asked."""
        text = (self.programs / "calls").read_text().replace(f"{self.root}/nvidia.com/", "")
        (self.programs / "calls").write_text("")
        for index, uuid in enumerate(self.node.uuids):
            text = text.replace(uuid, f"GPU{index}")
        return text.splitlines()

    def files(self):
        return sorted(str(path.relative_to(self.root)) for path in self.root.rglob("*") if path.is_file())


@pytest.fixture
def mps(node, processes):
    return Mps(node, processes)


PUT_BACK = ["-i GPU0 -c DEFAULT", "-i GPU1 -c DEFAULT"]


async def test_it_starts_follows_the_config_and_puts_everything_back(mps, folder):
    mps.share({})
    daemon = mps.start()
    await daemon.logs("Ready")
    assert mps.calls() == [
        "-i GPU0 -c EXCLUSIVE_PROCESS",
        "-i GPU1 -c EXCLUSIVE_PROCESS",
        "gpu/pipe all: -d",
        "gpu/pipe all: set_default_device_pinned_mem_limit 0 5120M",
        "gpu/pipe all: set_default_device_pinned_mem_limit 1 5458M",
        "gpu/pipe all: set_default_active_thread_percentage 33",
    ]
    assert {".ready", "nvidia.com/gpu/.started"} <= set(mps.files())
    await daemon.logs("control is up")
    assert "libnvidia-ml" not in (folder / f"/proc/{daemon.pid}/maps").read_text()

    mps.share({"replicas": 49})
    daemon.send_signal(signal.SIGHUP)
    await daemon.logs("the running one stays: sharing.mps: 49 replicas are too many")

    mps.share({"devices": [1], "rename": "part", "replicas": 48}, perGpuResources=True)
    daemon.send_signal(signal.SIGHUP)
    await daemon.logs("Ready", times=2)
    assert mps.calls() == [
        "gpu/pipe all: get_default_active_thread_percentage",  # The first one was left running.
        "gpu/pipe all: quit",
        *PUT_BACK,
        "-i GPU1 -c EXCLUSIVE_PROCESS",
        "part/pipe GPU1: -d",
        "part/pipe GPU1: set_default_device_pinned_mem_limit GPU1 341M",
        "part/pipe GPU1: set_default_active_thread_percentage 2",
    ]
    daemon.terminate()
    assert (await daemon.ends(), mps.calls(), mps.files()) == (0, ["part/pipe GPU1: quit", PUT_BACK[1]], [])


@pytest.mark.parametrize("step", ["0000001-1111-2222-3333-444444444444 -c EXCLUSIVE", "-d", "percentage"])
async def test_a_start_that_fails_puts_the_modes_back_and_is_tried_again(mps, step):
    mps.share({})
    mps.fail(step, "quit")
    daemon = mps.start()
    await daemon.logs("is tried again")
    assert (mps.calls()[-2:], mps.files()) == (PUT_BACK, [])
    mps.fail("quit")
    daemon.send_signal(signal.SIGHUP)
    await daemon.logs("Ready")
    daemon.terminate()
    assert (await daemon.ends(), mps.calls()[-2:], mps.files()) == (0, PUT_BACK, [])


async def test_the_next_daemon_puts_back_what_one_could_not(mps):
    mps.share({})
    daemon = mps.start()
    await daemon.logs("Ready")
    mps.fail(f"{mps.node.uuids[0]} -c DEFAULT")
    daemon.terminate()
    assert (await daemon.ends(), mps.calls()[-2:]) == (1, PUT_BACK)

    mps.fail()
    mps.share()
    await mps.start().logs("Ready, with nothing to share")
    assert (mps.calls(), mps.files()) == (PUT_BACK[:1], [".ready"])


async def test_mig_devices_are_left_alone(mps):
    split = {"mig_enabled": True, "mig": [{"uuid": "MIG-a", "gi": 1, "ci": 0, "profile_id": 9}]}
    mps.node.describe([gpu(0, **split)])
    mps.share({}, migStrategy="single")
    await mps.start().logs("Ready, with nothing to share")
    assert mps.calls() == []


async def test_it_ends_with_too_many_replicas_for_an_old_gpu(mps):
    mps.node.describe([gpu(0, compute_capability=[6, 0])])
    mps.share({"replicas": 17})
    daemon = mps.start()
    assert (await daemon.ends(), mps.calls()) == (1, [])
    assert "the limit is 16" in daemon.log


async def test_config_manager_finds_it_by_the_path_that_nvidias_pod_gives(mps, processes):
    mps.share()
    (program := mps.programs / f"mps-daemon-{os.getpid()}").symlink_to(BIN / "device-mps-daemon")
    flags = f"--folder={mps.root}", f"--container-driver-root={mps.node.root}"
    daemon = processes.start(program, *flags, **mps.node.variables)
    await daemon.logs("Ready")
    assert signal_processes(f"/usr/bin/{program.name}", signal.SIGHUP) == 1
    await daemon.logs("Ready", times=2)


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")
def test_mount_shm_gives_an_empty_tmpfs_each_time(folder):
    mount = '"$0" mount-shm --folder "$1"'
    script = f'{mount}; touch "$1/shm/old"; {mount}; ls "$1/shm"; grep "$1" /proc/mounts'
    command = ["unshare", "--mount", "sh", "-ec", script, BIN / "device-mps-daemon", folder]
    (line,) = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert line.startswith(f"shm {folder}/shm tmpfs rw,nosuid,nodev,noexec,relatime")
