"""Runs a command in a mount namespace of its own, with the driver's current root at /driver-root.

The pod cannot have these mounts itself. Its mount of the root would go stale when a driver container restarts, and the
runtime refuses to start a container whose /sys would lie in a read-only root that has no such folder.
"""

import ctypes
import os
import signal
import sys
from pathlib import Path

MOUNT_POINT = Path("/driver-root")

_CLONE_NEWNS = 0x20000
_MS_RDONLY = 0x1
_MS_REMOUNT = 0x20
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_CANNOT_RUN = 126


def _mount_privately(driver_root: Path, device_nodes: str) -> None:
    # The image has no mount program, and Python has no os.unshare before 3.12.
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int) -> None:
        if result != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def mount(source: Path | None, target: Path, flags: int) -> None:
        check(libc.mount(source and bytes(source), bytes(target), None, ctypes.c_ulong(flags), None))

    check(libc.unshare(_CLONE_NEWNS))
    mount(None, Path("/"), _MS_REC | _MS_SLAVE)  # No mount below may reach the container or the host.
    if device_nodes:
        mount(Path(device_nodes), Path("/dev"), _MS_BIND | _MS_REC)
    if not driver_root.is_dir():
        return
    mount(driver_root, MOUNT_POINT, _MS_BIND | _MS_REC)
    mount(None, MOUNT_POINT, _MS_BIND | _MS_REMOUNT | _MS_RDONLY)
    if (MOUNT_POINT / "sys").is_dir():
        mount(Path("/sys"), MOUNT_POINT / "sys", _MS_BIND | _MS_REC)


def main(driver_root: str, command: str, device_nodes: str = "") -> None:
    try:
        _mount_privately(Path(driver_root), device_nodes)
    except OSError as error:
        print(f"cannot mount {driver_root} at {MOUNT_POINT}: {error.strerror}", file=sys.stderr)
        sys.exit(_CANNOT_RUN)
    # Python ignores SIGPIPE, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv("/bin/sh", ["sh", "-c", command])


if __name__ == "__main__":
    main(*sys.argv[1:])
