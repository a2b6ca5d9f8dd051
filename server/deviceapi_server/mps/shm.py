"""Mounts the shared memory through which MPS and its clients communicate."""

import ctypes
import os
from pathlib import Path

from deviceapi_server.system.errors import SetupError

_NOSUID_NODEV_NOEXEC = 0b1110
_RELATIME = 1 << 21
_DETACH = 2


def mount_shm(folder: Path) -> None:
    """Mounts an empty tmpfs of half the machine's memory, replacing any earlier mount.

    It calls libc, because a base image may lack the `mount` program.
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
