"""`device-mps-daemon`, on a stand-in NVML and stand-ins for NVIDIA's two programs."""

import json
import os
import signal
import subprocess

import pytest

from deviceapi.internal.cluster.config_files import signal_processes
from tests.support.helpers import until
from tests.support.mps import install_stand_ins
from tests.support.nvml import gpu
from tests.support.processes import BIN, environment

HURRIED = "from deviceapi_server.mps import cli, supervisor; supervisor._POLL_SECONDS = 0.05; cli.main()"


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

    def start(self, *, hurried=False):
        command = ["python", "-c", HURRIED] if hurried else ["device-mps-daemon"]
        flags = f"--folder={self.root}", f"--container-driver-root={self.node.root}"
        path = f"{self.programs}:{environment()['PATH']}"
        return self._processes.start(*command, *flags, CONFIG_FILE=str(self.config), PATH=path, **self.node.variables)

    def fail(self, *texts):
        (self.programs / "failing").write_text("".join(f"{text}\n" for text in texts))

    def hang(self, text):
        """A call with that text does not end, and makes the file `hanging`."""
        for name in ("nvidia-smi", "nvidia-cuda-mps-control"):
            with (self.programs / name).open("a") as program:
                program.write(f'case "$call" in *"{text}"*) : >{self.programs}/hanging; exec /bin/sleep 100; esac\n')

    def has_had(self, call):
        return call in (self.programs / "calls").read_text()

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
    assert await daemon.ends() == 0
    assert mps.calls() == ["part/pipe GPU1: quit", PUT_BACK[1]]
    assert mps.files() == []


@pytest.mark.parametrize("step", ["0000001-1111-2222-3333-444444444444 -c EXCLUSIVE", "-d", "percentage"])
async def test_a_start_that_fails_puts_the_modes_back_and_is_tried_again(mps, step):
    mps.share({})
    mps.fail(step, "quit")
    daemon = mps.start()
    await daemon.logs("is tried again")
    assert mps.calls()[-2:] == PUT_BACK
    assert mps.files() == []
    mps.fail("quit")
    daemon.send_signal(signal.SIGHUP)
    await daemon.logs("Ready")
    daemon.terminate()
    assert await daemon.ends() == 0
    assert mps.calls()[-2:] == PUT_BACK
    assert mps.files() == []


@pytest.mark.parametrize("step", ["0000001-1111-2222-3333-444444444444 -c EXCLUSIVE", "mem_limit", "get_default"])
async def test_a_stop_interrupts_a_program_that_hangs(mps, step):
    mps.share({})
    mps.hang(step)
    daemon = mps.start(hurried=True)
    await until((mps.programs / "hanging").exists)
    daemon.terminate()
    assert await daemon.ends() == 0
    assert mps.calls()[-2:] == PUT_BACK
    assert mps.files() == []
    assert "has not ended" not in daemon.log


async def test_a_stop_interrupts_a_look_at_a_driver_that_hangs(mps):
    mps.share({})
    daemon = mps.start()
    await daemon.logs("Ready")
    mps.node.say("hang 0")
    daemon.send_signal(signal.SIGHUP)
    await until(lambda: "hanging" in mps.node.notes)
    daemon.terminate()
    assert await daemon.ends() == 0
    assert mps.calls()[-2:] == PUT_BACK
    assert mps.files() == []


def share_apart(mps):
    mps.share({"devices": [0], "rename": "a"}, {"devices": [1], "rename": "b"}, perGpuResources=True)


async def test_all_daemons_are_told_to_quit_at_once(mps):
    share_apart(mps)
    with (mps.programs / "nvidia-cuda-mps-control").open("a") as program:  # Neither quits before the other is told.
        both_told = f'[ "$(/bin/grep -c quit {mps.programs}/calls)" = 2 ]'
        program.write(f'[ "$input" != quit ] || until {both_told}; do /bin/sleep 0.01; done\n')
    daemon = mps.start()
    await daemon.logs("Ready")
    daemon.terminate()
    assert await daemon.ends() == 0
    assert mps.calls()[-2:] == PUT_BACK
    assert "has not ended" not in daemon.log


@pytest.mark.parametrize("step", ["-d", "get_default"])
async def test_one_resources_failure_stops_no_other(mps, step):
    share_apart(mps)
    mps.fail(f"a/pipe {mps.node.uuids[0]}: {step}")
    daemon = mps.start(hurried=True)
    await daemon.logs("MPS is not running for nvidia.com/a", times=2)
    assert "nvidia.com/b/.started" in mps.files()
    if step == "-d":
        assert ".ready" not in mps.files()
    mps.fail()
    await until(lambda: ".ready" in mps.files())
    calls = mps.calls()
    assert PUT_BACK[0] in calls
    assert not {"b/pipe GPU1: quit", PUT_BACK[1]} & set(calls)
    daemon.terminate()
    assert await daemon.ends() == 0


@pytest.mark.parametrize("is_apart", [False, True])
async def test_a_gpu_that_comes_back_gets_mps_and_only_its_resource_restarts(mps, is_apart):
    mps.share({})
    if is_apart:
        share_apart(mps)
    mps.node.say("lost 1")
    daemon = mps.start(hurried=True)
    await until(lambda: mps.has_had("get_default"))
    assert not mps.has_had(mps.node.uuids[1])
    mps.node.say("back 1")
    await daemon.logs("Ready", times=2)
    calls = mps.calls()
    assert "-i GPU1 -c EXCLUSIVE_PROCESS" in calls
    assert [call for call in calls if call.endswith("quit")] == ([] if is_apart else ["gpu/pipe GPU0: quit"])
    daemon.terminate()
    assert await daemon.ends() == 0


async def test_the_next_daemon_puts_back_what_one_could_not(mps):
    mps.share({})
    daemon = mps.start()
    await daemon.logs("Ready")
    mps.fail(f"{mps.node.uuids[0]} -c DEFAULT")
    daemon.terminate()
    assert await daemon.ends() == 1
    assert mps.calls()[-2:] == PUT_BACK

    mps.fail()
    mps.share()
    await mps.start().logs("Ready, with nothing to share")
    assert mps.calls() == PUT_BACK[:1]
    assert mps.files() == [".ready"]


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
    assert await daemon.ends() == 1
    assert mps.calls() == []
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
