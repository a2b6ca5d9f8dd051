"""Finds the driver's libraries, and the symlinks and loader cache entries that a container needs with them."""

import posixpath
import re
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from deviceapi.internal.driver_roots import LIBRARY_FOLDERS
from deviceapi_server.driver.files.edits import Edits, Hook, repeated_hook, symlinks_hook
from deviceapi_server.driver.files.root import Root

# These do not carry the driver's version, and images often have their own, so they are mounted only on request.
_EXPLICIT = ("EGL", "GL", "GLESv1_CM", "GLESv2", "GLX", "GLdispatch", "OpenCL", "OpenGL")
_EXPLICIT_NVIDIA = ("api", "egl-xcb", "egl-xlib")


def library_folders(root: Root, version: str) -> list[str]:
    """Returns the folders that hold this driver version's libraries."""
    found = _libraries_in(root, ["/", *LIBRARY_FOLDERS], version)
    if f"libcuda.so.{version}" not in map(posixpath.basename, found):
        found += _libraries_in(root, _folders_in_loader_cache(root), version)
    return list(dict.fromkeys(map(posixpath.dirname, found)))


def _libraries_in(root: Root, folders: list[str], version: str) -> list[str]:
    """Returns the real paths of this version's libraries.

    It also follows the SONAME symlinks, because only those lead to the private folder that Debian's Tesla packages use.
    """
    by_soname = map(root.resolve, root.find_in(folders, "libcuda.so.1") + root.find_in(folders, "libnvidia-ml.so.1"))
    by_version = map(root.resolve, root.find_in(folders, f"lib*.so.{version}"))
    return [*by_version, *(path for path in by_soname if path.endswith(f".so.{version}"))]


def _folders_in_loader_cache(root: Root) -> list[str]:
    try:
        cache = root.seen("/etc/ld.so.cache").read_bytes()
    except OSError:
        return []
    folders = re.findall(rb"(?<=\0)(/[^\0]*)/lib(?:cuda|nvidia-ml)\.so", cache)
    return [folder.decode(errors="surrogateescape") for folder in dict.fromkeys(folders)]


def library_edits(root: Root, version: str, folders: list[str], *, explicit: bool) -> Edits:
    found = root.find_in([*folders, *(f"{folder}/vdpau" for folder in folders)], f"*.so.{version}")
    patterns = ["libnvidia-nvvm70.so.*"]
    if explicit:
        patterns += [f"lib{name}.so" for name in (*_EXPLICIT, *(f"nvidia-{name}" for name in _EXPLICIT_NVIDIA))]
    found += [path for pattern in patterns for path in root.find_in(folders, pattern)]
    libraries = list(dict.fromkeys(map(root.resolve, found)))
    return Edits(
        env=[f"NVIDIA_CTK_LIBCUDA_DIR={':'.join(folders)}"],
        mounts=root.mounts(libraries),
        hooks=[
            *symlinks_hook([link for path in libraries for link in _links(root, path)]),
            Hook("enable-cuda-compat", (f"--host-driver-version={version}",)),
            *repeated_hook("update-ldcache", "--folder", [posixpath.dirname(path) for path in libraries]),
            Hook("disable-device-node-modification"),
        ],
    )


def _links(root: Root, path: str) -> list[str]:
    """Returns the symlinks that a container needs beside one library, each as `target::path`."""
    folder, name = posixpath.split(path)
    stem = name.partition(".so")[0]
    # Programs open these links by name, so create them even if the host has none.
    links = {
        "libcuda": [("libcuda.so.1", "libcuda.so")],
        "libGLX_nvidia": [(name, "libGLX_indirect.so.0")],
        "libnvidia-opticalflow": [("libnvidia-opticalflow.so.1", "libnvidia-opticalflow.so")],
    }.get(stem, [])
    if re.search(r"\.so\.[^.]+\.", name) and (soname := _soname(root, path)):
        chain = [(name, soname), (soname, f"{soname.partition('.so')[0]}.so")]
        links += [
            (target, link) for target, link in chain if target != link and (root.seen(folder) / link).is_symlink()
        ]
    return [f"{target}::{posixpath.join(folder, link)}" for target, link in links]


def _soname(root: Root, path: str) -> str | None:
    try:
        with root.seen(path).open("rb") as file:
            sections: Any = ELFFile(file).iter_sections("SHT_DYNAMIC")
            sonames = [tag.soname for section in sections for tag in section.iter_tags("DT_SONAME")]
    except (OSError, ELFError):
        return None
    return str(sonames[0]) if sonames else posixpath.basename(path)
