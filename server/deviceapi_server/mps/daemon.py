"""Starts, checks and stops the MPS control daemon of one shared resource."""

import logging
import os
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deviceapi.internal.runtime.text import printable
from deviceapi_server.config.settings import Settings
from deviceapi_server.mps.modes import ComputeModes
from deviceapi_server.mps.programs import CONTROL, Failure, TimedOut, run
from deviceapi_server.node.model.assignments import Assignment, assign
from deviceapi_server.system.errors import SetupError
from deviceapi_server.tools.discovery import DiscoveredGpus
from deviceapi_server.tools.tool import Interrupt

log = logging.getLogger(__name__)

_MAX_CLIENTS = 48
_MAX_CLIENTS_BEFORE_VOLTA = 16
_VOLTA = 7
# `quit` waits for the daemon's clients, so it needs a timeout. The chart's terminationGracePeriodSeconds depends on it.
_QUIT_SECONDS = 10.0


class Daemon:
    """One resource's nvidia-cuda-mps-control daemon, whose pipe and log are under `folder`."""

    def __init__(self, folder: Path, shared: Sequence[Assignment] = (), *, has_every_gpu: bool = True) -> None:
        self.folder = folder
        self._shared = shared
        self._has_every_gpu = has_every_gpu
        self.uuids = {assignment.gpu.uuid for assignment in shared}
        self._variables = {"CUDA_MPS_PIPE_DIRECTORY": f"{folder}/pipe", "CUDA_MPS_LOG_DIRECTORY": f"{folder}/log"}
        if not has_every_gpu:  # Otherwise the daemon would open the other GPUs too.
            self._variables["CUDA_VISIBLE_DEVICES"] = ",".join(assignment.gpu.uuid for assignment in shared)
        self._tail: subprocess.Popen[bytes] | None = None

    @property
    def resource(self) -> str:
        return self._shared[0].resource

    def start(self, modes: ComputeModes, interrupt: Interrupt) -> None:
        for assignment in self._shared:
            modes.make_exclusive(assignment.gpu.uuid, interrupt)
        for name in ("pipe", "log"):
            (self.folder / name).mkdir(0o755, parents=True, exist_ok=True)
        if Path("/sys/fs/selinux/enforce").exists():  # Without this SELinux label, no container could open the pipe.
            os.setxattr(self.folder / "pipe", "security.selinux", b"system_u:object_r:container_file_t:s0")
        run(CONTROL, "-d", variables=self._variables, interrupt=interrupt)
        for assignment in self._shared:
            # With CUDA_VISIBLE_DEVICES set, the daemon's numbers differ from NVML's indexes, so use the UUID.
            device = assignment.device.index if self._has_every_gpu else assignment.gpu.uuid
            mebibytes = assignment.gpu.hardware.memory_bytes // 2**20
            if mebibytes:
                limit = mebibytes // assignment.replicas
                self._send(f"set_default_device_pinned_mem_limit {device} {limit}M", interrupt)
        self._send(f"set_default_active_thread_percentage {100 // self._shared[0].replicas}", interrupt)
        (self.folder / ".started").touch()
        self._tail = subprocess.Popen(
            ["tail", "-n", "+1", "-F", self.folder / "log/control.log"], stderr=subprocess.DEVNULL
        )
        log.info("MPS runs for %s, on %d GPUs", self.resource, len(self._shared))

    def check(self, interrupt: Interrupt) -> None:
        """Raises Failure if the daemon has died.

        A timeout is only logged, since a slow daemon may still have clients.
        """
        try:
            self._send("get_default_active_thread_percentage", interrupt, _QUIT_SECONDS)
        except TimedOut as error:
            log.warning("%s", error)

    def stop(self) -> None:
        """Stops the daemon and removes its files, even if `start` failed partway."""
        if (self.folder / "log").exists():
            try:
                self._send("quit", None, _QUIT_SECONDS)
            except Failure as error:
                log.warning("%s", printable(str(error)))
        if self._tail:
            self._tail.kill()
            self._tail.wait()
        (self.folder / ".started").unlink(missing_ok=True)
        shutil.rmtree(self.folder / "log", ignore_errors=True)

    def _send(self, command: str, interrupt: Interrupt | None, seconds: float = 60) -> None:
        run(CONTROL, input=command, variables=self._variables, seconds=seconds, interrupt=interrupt)


def stop_all(daemons: Sequence[Daemon]) -> None:
    """Stops the daemons in parallel, so that they share one deadline, and a hung one delays no other."""
    with ThreadPoolExecutor(len(daemons) or 1) as threads:
        stops = [threads.submit(daemon.stop) for daemon in daemons]
    for stop in stops:
        stop.result()


def daemons_for(root: Path, discovered: DiscoveredGpus, settings: Settings) -> list[Daemon]:
    """Returns a daemon for each resource that MPS shares. Raises SetupError if the settings do not fit the GPUs."""
    by_resource: dict[str, list[Assignment]] = {}
    for assignment in assign(discovered.gpus, settings) if settings.sharing.mps else ():
        if assignment.replicas and assignment.device.mig_profile:
            log.warning("%s is a MIG device, which MPS cannot share", assignment.device.uuid)
        elif assignment.replicas and assignment.gpu.is_present:
            _check_replicas(assignment, by_resource.setdefault(assignment.resource, []))
            by_resource[assignment.resource].append(assignment)
    # An unreadable GPU may be missing from the list, and later return as part of another resource.
    return [
        Daemon(root / name, shared, has_every_gpu=len(shared) == len(discovered.gpus) and not discovered.problems)
        for name, shared in by_resource.items()
    ]


def _check_replicas(new: Assignment, earlier: Sequence[Assignment]) -> None:
    major = int(new.gpu.hardware.compute_capability.partition(".")[0] or _VOLTA)
    limit = _MAX_CLIENTS if major >= _VOLTA else _MAX_CLIENTS_BEFORE_VOLTA
    if new.replicas > limit:
        raise SetupError(
            f"sharing.mps: {new.replicas} replicas are too many for GPU {new.device.index}; the limit is {limit}"
        )
    if earlier and earlier[0].replicas != new.replicas:
        raise SetupError(
            f"sharing.mps must share all of {new.resource} alike; give each entry's devices a rename of their own"
        )
