"""The command that resets a GPU, and the search for the processes that would make it fail."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from deviceapi.v1alpha1 import Gpu
from deviceapi_agent._commands.driver_root import DriverRoot

# Persistence mode keeps the GPU open, and the driver then refuses the reset.
_RESET = """
test "$(smi --query-gpu=persistence_mode --format=csv,noheader)" = Enabled || { smi --gpu-reset; exit; }
smi -pm 0
smi --gpu-reset
code=$?
smi -pm 1 >/dev/null || echo "Persistence mode is left off."
exit $code
"""
_SERVER_NAMES = frozenset({"device-apiserver", "nvidia-device-plugin"})
# A reset is tried in spite of these. The first closes the GPU when persistence mode ends, and the second takes part.
# The release stops the third, or is refused.
_DRIVER_DAEMONS = frozenset({"nvidia-persistenced", "nv-fabricmanager", "nvidia-cuda-mps-server"})
_MOST_PROCESSES_NAMED = 5


class Process(NamedTuple):
    """A process of the host."""

    name: str
    pid: int
    cgroup: str
    """The paths of its cgroups, which tell its pod."""


def reset_command(driver_root: DriverRoot, custom: str = "") -> str:
    """Returns the shell command that resets $GPU_UUID: the operator's own, or else `nvidia-smi --gpu-reset`."""
    return driver_root.mounted_for(custom or driver_root.smi_function() + _RESET)


def processes_using(gpu: Gpu, proc: Path, *, with_driver_daemons: bool = False) -> list[Process]:
    """Returns the processes, other than the server, that have the GPU's device node open.

    Any of them stops a reset. NVML would list only those that compute, and so miss a monitoring agent.
    """
    device_node = f"/dev/nvidia{gpu.status.hardware.minor_number}"
    ignored = _SERVER_NAMES if with_driver_daemons else _SERVER_NAMES | _DRIVER_DAEMONS
    found = []
    for process in sorted(proc.glob("[0-9]*")):
        with contextlib.suppress(OSError):  # The process has ended, or we may not inspect it.
            if any(_target_of(descriptor).endswith(device_node) for descriptor in (process / "fd").iterdir()):
                words = (process / "cmdline").read_text(errors="replace").split("\0")
                if ignored.isdisjoint(Path(word).name for word in words[:2]):  # The first word may be python.
                    found.append(Process(Path(words[0]).name[:40], int(process.name), _cgroup_of(process)))
    return found


def describe_users(users: Sequence[Process]) -> str:
    """Says who has a GPU open, or returns an empty string if nobody has."""
    names = [f"{user.name} (process {user.pid})" for user in users[:_MOST_PROCESSES_NAMED]]
    return f"it is open in {', '.join(names)}" if names else ""


def _cgroup_of(process: Path) -> str:
    try:
        return (process / "cgroup").read_text(errors="replace")
    except FileNotFoundError:
        return ""


def _target_of(descriptor: Path) -> str:
    try:
        return str(descriptor.readlink())
    except FileNotFoundError:
        return ""
