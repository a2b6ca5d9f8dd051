"""The `device-mps-daemon` command, a replacement for NVIDIA's mps-control-daemon."""

import ctypes
import os
import sys
from pathlib import Path

from deviceapi_server.mps.supervisor import Supervisor
from deviceapi_server.system.errors import SetupError
from deviceapi_server.tools.tool import Tool

DESCRIPTION = "Runs NVIDIA's MPS control daemon for each resource that the config file shares by MPS."

# Flags of mount(2) and umount2(2).
_NOSUID_NODEV_NOEXEC = 0b1110
_RELATIME = 1 << 21
_DETACH = 2


def main() -> None:
    tool = Tool("device-mps-daemon", DESCRIPTION, {})
    tool.parser.add_argument("verb", nargs="?", choices=["mount-shm"], help="only mount their shared memory")
    tool.parser.add_argument("--folder", type=Path, default="/mps", help="where the MPS root is mounted (default /mps)")
    sources = tool.sources()
    root = Path(str(sources.flags["folder"])).absolute()
    with tool.ending_on_errors():
        if sources.flags["verb"]:
            _mount_shm(root / "shm")
        elif not root.is_dir():
            raise SetupError(f"there is no {root}; mount the host's MPS root there, such as /run/nvidia/mps")
        elif not Supervisor(tool, sources, root).run():
            sys.exit(1)


def _mount_shm(folder: Path) -> None:
    """Mounts the shared memory through which MPS and its clients communicate.

    That is an empty tmpfs of half the machine's memory, which replaces any earlier mount. This calls libc, because a
    base image may lack the `mount` program.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    path = os.fsencode(folder)
    try:
        folder.mkdir(0o755, parents=True, exist_ok=True)
        if folder.is_mount() and libc.umount2(path, _DETACH):
            raise OSError(os.strerror(ctypes.get_errno()))
        if libc.mount(b"shm", path, b"tmpfs", ctypes.c_ulong(_NOSUID_NODEV_NOEXEC | _RELATIME), b"size=50%"):
            raise OSError(os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise SetupError(f"cannot mount a tmpfs at {folder}: {error}; its container must be privileged") from None
