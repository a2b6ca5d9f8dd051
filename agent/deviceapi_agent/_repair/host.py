"""What repair needs to know of the machine, and the file with which it asks for a reboot."""

import contextlib
import logging
import os
import shlex
import sys
import time
from pathlib import Path

from deviceapi.internal.driver_roots import find_driver_root, find_program, path_in
from deviceapi.v1alpha1 import Gpu
from deviceapi_agent._commands import mount_driver_root
from deviceapi_agent._repair.policy import Policy

log = logging.getLogger("device-agent")

_CHROOT = "/usr/sbin/chroot"
_SERVER = frozenset({"device-apiserver", "nvidia-device-plugin"})
# A reset is tried in spite of these: the first lets go with persistence mode, and the second takes part.
_THE_DRIVERS_OWN = frozenset({"nvidia-persistenced", "nv-fabricmanager"})
# Persistence mode keeps the GPU open, and the driver then refuses the reset.
_RESET = """
test "$(smi --query-gpu=persistence_mode --format=csv,noheader)" = Enabled || { smi --gpu-reset; exit; }
smi -pm 0
smi --gpu-reset
code=$?
smi -pm 1 >/dev/null || echo "Persistence mode is left off."
exit $code
"""
_REBOOT_REQUEST = "device-agent asks for a reboot, to repair a GPU (made at {})\n"


def reset_command(policy: Policy) -> str:
    """The default runs the driver's own nvidia-smi, since that must match the kernel module."""
    command = policy.reset_command or f'smi() {{ {_nvidia_smi(policy)} "$@" -i "$GPU_UUID"; }}{_RESET}'
    return _with_the_driver_root(command, policy)


def burn_in_command(policy: Policy) -> str:
    return _with_the_driver_root(policy.burn_in_command, policy)


def why_no_reset_program(policy: Policy) -> str:
    """A driver container's root is empty while it restarts, and a reset that fails for that would use up an attempt."""
    if policy.reset_command or policy.host_root is None:
        return ""
    on_host = find_driver_root(policy.host_root, str(policy.driver_root))
    if find_program(path_in(policy.host_root, on_host), "nvidia-smi"):
        return ""
    return f"the driver root {on_host} has no nvidia-smi"


def _nvidia_smi(policy: Policy) -> str:
    if policy.host_root is None:
        is_our_own_root = policy.driver_root == Path("/")
        return "nvidia-smi" if is_our_own_root else f"{_CHROOT} {shlex.quote(str(policy.driver_root))} nvidia-smi"
    # A root with no /sys, such as GKE's, is not a whole file system. The image's nvidia-smi runs the driver's in place.
    root = mount_driver_root.MOUNT_POINT
    return f"$(test -d {root}/sys && echo {_CHROOT} {root}) nvidia-smi"


def _with_the_driver_root(command: str, policy: Policy) -> str:
    if policy.host_root is None:
        return command
    on_host = find_driver_root(policy.host_root, str(policy.driver_root))
    variables = [f"DEVICE_API_HOST_ROOT={policy.host_root}", f"NVIDIA_DRIVER_ROOT={on_host}"]
    mounter = [sys.executable, "-m", mount_driver_root.__name__, str(path_in(policy.host_root, on_host))]
    return shlex.join(["exec", "env", *variables, *mounter, command])


def others_that_have_open(gpu: Gpu, proc: Path, *, with_the_drivers_own: bool = False) -> str:
    """Names them. NVML lists only those that compute, and so no monitor, but any of them stops a reset."""
    node = f"/dev/nvidia{gpu.status.hardware.minor_number}"
    found = []
    passed_over = _SERVER if with_the_drivers_own else _SERVER | _THE_DRIVERS_OWN
    for process in sorted(proc.glob("[0-9]*")):
        with contextlib.suppress(OSError):  # It has ended, or is not ours to see.
            if any(_target_of(descriptor).endswith(node) for descriptor in (process / "fd").iterdir()):
                words = (process / "cmdline").read_text(errors="replace").split("\0")
                if passed_over.isdisjoint(Path(word).name for word in words[:2]):  # The first may be python.
                    found.append(f"{Path(words[0]).name[:40]} (process {process.name})")
    return ", ".join(found[:5])


def _target_of(descriptor: Path) -> str:
    try:
        return str(descriptor.readlink())
    except FileNotFoundError:
        return ""


def ask_for_reboot(sentinel: Path) -> None:
    if not sentinel.is_file():
        with sentinel.open("x") as file:
            file.write(_REBOOT_REQUEST.format(now := int(time.time())))
        os.utime(sentinel, (now, now))
        log.warning("Asked for a reboot, by making %s", sentinel)


def withdraw_reboot_request(sentinel: Path) -> None:
    """Others ask by writing or touching the same file, and their request stays."""
    with contextlib.suppress(OSError):
        made, nanoseconds = divmod(sentinel.stat().st_mtime_ns, 10**9)
        if not nanoseconds and sentinel.read_bytes() == _REBOOT_REQUEST.format(made).encode():
            sentinel.unlink()
            log.info("Withdrew its request for a reboot")
