"""Finds NVIDIA's driver from a container that mounts the host's files, with no help from NVIDIA's runtime.

A mount of the driver root itself would keep the old root after a driver container restarts. A mount of a folder above
it follows the host, so our pods mount that, and look for the root whenever they need it.
"""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

NVML_LIBRARY = "libnvidia-ml.so.1"
PROGRAM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_ARCHITECTURES = ("x86_64-linux-gnu", "aarch64-linux-gnu")
LIBRARY_FOLDERS = tuple(
    f"{prefix}/{folder}"
    for prefix in ("/usr", "")
    for folder in (
        "lib64",
        *(f"lib/{architecture}" for architecture in _ARCHITECTURES),
        *(f"lib/{architecture}/nvidia/current" for architecture in _ARCHITECTURES),
    )
)
# Some distributions, such as Talos and Arch, have no folder for each architecture. Elsewhere these hold 32-bit code.
_PLAIN_LIBRARY_FOLDERS = ("/usr/lib", "/lib")
# These are the host's own driver, a driver container's, and GKE's.
_USUAL_ROOTS = ("/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia")
_OPERATORS_REPORT = "/run/nvidia/validations/driver-ready"
_MAX_LINKS = 40


def resolve_in(root: Path, path: str) -> str:
    """Follows links as the host would: an absolute one starts again from `root`, not from our own root."""
    resolved = "/"
    pending = path.split("/")[::-1]
    links = 0
    while pending:
        candidate = posixpath.normpath(posixpath.join(resolved, pending.pop()))
        try:
            target = os.readlink(f"{root}{candidate}")  # noqa: PTH115 (polls call this, and pathlib is slow)
        except OSError:
            resolved = candidate
            continue
        links += 1
        if links > _MAX_LINKS:
            return path
        resolved = "/" if target.startswith("/") else resolved
        pending += target.split("/")[::-1]
    return resolved


def path_in(root: Path, path: str) -> Path:
    """Resolves `path` within `root`, and returns a path that this process can open."""
    return root / resolve_in(root, path).lstrip("/")


def find_driver_root(host_root: Path, configured: str) -> str:
    """Returns the driver root's path on the host. If `configured` is the default, `/`, it searches the usual places."""
    if configured != "/":
        return configured
    candidates = [*_reported_by_the_operator(host_root), *_USUAL_ROOTS]
    return next((each for each in candidates if find_nvml(path_in(host_root, each))), "/")


def find_nvml(driver_root: Path) -> Path | None:
    return find_library(driver_root, NVML_LIBRARY)


def find_library(driver_root: Path, name: str) -> Path | None:
    folders = (*LIBRARY_FOLDERS, *_PLAIN_LIBRARY_FOLDERS)
    usual = _first_file(driver_root, (f"{folder}/{name}" for folder in folders))
    return usual or _first_file(driver_root, _in_the_loaders_cache(driver_root, name))


def find_program(driver_root: Path, name: str) -> Path | None:
    return _first_file(driver_root, (f"{folder}/{name}" for folder in PROGRAM_FOLDERS))


def _first_file(root: Path, paths: Iterable[str]) -> Path | None:
    return next(filter(os.path.isfile, (path_in(root, path) for path in paths)), None)


def _reported_by_the_operator(host_root: Path) -> list[str]:
    with contextlib.suppress(OSError):
        report = path_in(host_root, _OPERATORS_REPORT).read_text(errors="replace")
        return re.findall(r"^NVIDIA_DRIVER_ROOT=(/.*)$", report, re.MULTILINE)
    return []


def _in_the_loaders_cache(root: Path, name: str) -> list[str]:
    """Searches ld.so.cache, as NVIDIA's runtime does, which finds a driver in a distribution's own folder."""
    with contextlib.suppress(OSError):
        strings = os.fsdecode(path_in(root, "/etc/ld.so.cache").read_bytes()).split("\0")
        return [each for each in strings if each.startswith("/") and each.endswith(f"/{name}")]
    return []
