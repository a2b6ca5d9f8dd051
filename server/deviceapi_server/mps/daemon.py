"""The MPS control daemon of one resource."""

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
from deviceapi_server.tools.waiting import Interrupt

log = logging.getLogger(__name__)

_MOST_CLIENTS = 48
_MOST_CLIENTS_BEFORE_VOLTA = 16
_VOLTA = 7
# It waits for its clients to end, so it needs a limit. The chart's terminationGracePeriodSeconds counts on it.
_QUIT_SECONDS = 10.0


class Daemon:
    def __init__(self, folder: Path, shared: Sequence[Assignment] = (), *, has_every_gpu: bool = True) -> None:
        self.folder = folder
        self._shared = shared
        self._has_every_gpu = has_every_gpu
        self.uuids = {each.gpu.uuid for each in shared}
        self._variables = {"CUDA_MPS_PIPE_DIRECTORY": f"{folder}/pipe", "CUDA_MPS_LOG_DIRECTORY": f"{folder}/log"}
        if not has_every_gpu:  # It would open the others too.
            self._variables["CUDA_VISIBLE_DEVICES"] = ",".join(each.gpu.uuid for each in shared)
        self._tail: subprocess.Popen[bytes] | None = None

    @property
    def resource(self) -> str:
        return self._shared[0].resource

    def start(self, modes: ComputeModes, interrupt: Interrupt) -> None:
        for each in self._shared:
            modes.make_exclusive(each.gpu.uuid, interrupt)
        for name in ("pipe", "log"):
            (self.folder / name).mkdir(0o755, parents=True, exist_ok=True)
        if Path("/sys/fs/selinux/enforce").exists():  # Or no container could open it.
            os.setxattr(self.folder / "pipe", "security.selinux", b"system_u:object_r:container_file_t:s0")
        run(CONTROL, "-d", variables=self._variables, interrupt=interrupt)
        for each in self._shared:
            # Among some of the GPUs, a number is no longer NVML's index.
            device = each.device.index if self._has_every_gpu else each.gpu.uuid
            mebibytes = each.gpu.hardware.memory_bytes // 2**20
            if mebibytes:
                self._tell(f"set_default_device_pinned_mem_limit {device} {mebibytes // each.replicas}M", interrupt)
        self._tell(f"set_default_active_thread_percentage {100 // self._shared[0].replicas}", interrupt)
        (self.folder / ".started").touch()
        self._tail = subprocess.Popen(
            ["tail", "-n", "+1", "-F", self.folder / "log/control.log"], stderr=subprocess.DEVNULL
        )
        log.info("MPS runs for %s, on %d GPUs", self.resource, len(self._shared))

    def check(self, interrupt: Interrupt) -> None:
        """Raises Failure if it has died. One that is only slow may have clients."""
        try:
            self._tell("get_default_active_thread_percentage", interrupt, _QUIT_SECONDS)
        except TimedOut as error:
            log.warning("%s", error)

    def stop(self) -> None:
        """From however far `start` came."""
        if (self.folder / "log").exists():
            try:
                self._tell("quit", None, _QUIT_SECONDS)
            except Failure as error:
                log.warning("%s", printable(str(error)))
        if self._tail:
            self._tail.kill()
            self._tail.wait()
        (self.folder / ".started").unlink(missing_ok=True)
        shutil.rmtree(self.folder / "log", ignore_errors=True)

    def _tell(self, command: str, interrupt: Interrupt | None, seconds: float = 60) -> None:
        run(CONTROL, input=command, variables=self._variables, seconds=seconds, interrupt=interrupt)


def stop_all(daemons: Sequence[Daemon]) -> None:
    """At once, so that they have one deadline, and one that hangs keeps no other from being told."""
    with ThreadPoolExecutor(len(daemons) or 1) as threads:
        stops = [threads.submit(daemon.stop) for daemon in daemons]
    for stop in stops:
        stop.result()


def daemons_for(root: Path, seen: DiscoveredGpus, settings: Settings) -> list[Daemon]:
    """Raises SetupError if the settings do not fit these GPUs."""
    by_resource: dict[str, list[Assignment]] = {}
    for each in assign(seen.gpus, settings) if settings.sharing.mps else ():
        if each.replicas and each.device.mig_profile:
            log.warning("%s is a MIG device, which MPS cannot share", each.device.uuid)
        elif each.replicas and each.gpu.is_present:
            _check_replicas(each, by_resource.setdefault(each.resource, []))
            by_resource[each.resource].append(each)
    # A GPU that cannot be read may be missing from the list, and come back for another resource.
    return [
        Daemon(root / name, shared, has_every_gpu=len(shared) == len(seen.gpus) and not seen.problems)
        for name, shared in by_resource.items()
    ]


def _check_replicas(new: Assignment, earlier: Sequence[Assignment]) -> None:
    major = int(new.gpu.hardware.compute_capability.partition(".")[0] or _VOLTA)
    if new.replicas > (most := _MOST_CLIENTS if major >= _VOLTA else _MOST_CLIENTS_BEFORE_VOLTA):
        raise SetupError(
            f"sharing.mps: {new.replicas} replicas are too many for GPU {new.device.index}; the limit is {most}"
        )
    if earlier and earlier[0].replicas != new.replicas:
        raise SetupError(
            f"sharing.mps must share all of {new.resource} alike; give each entry's devices a rename of their own"
        )
