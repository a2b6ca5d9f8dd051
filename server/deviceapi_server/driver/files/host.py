"""Finds a real driver install's files, in the places where NVIDIA's container toolkit looks."""

import contextlib
import functools
import os
import posixpath
import stat
from pathlib import Path

from deviceapi.internal.driver_roots import PROGRAM_FOLDERS, find_driver_root, path_in
from deviceapi_server.config.settings import OPTIONS, Settings
from deviceapi_server.driver.files.edits import SOCKET, DeviceNode, Edits, Hook, Mount, symlinks_hook
from deviceapi_server.driver.files.graphics import graphics_edits
from deviceapi_server.driver.files.interface import HookProgram, IncompleteSpec
from deviceapi_server.driver.files.root import Root
from deviceapi_server.system.folders import names_in

_PROGRAMS = ("smi", "debugdump", "persistenced", "cuda-mps-control", "cuda-mps-server", "imex", "imex-ctl")
_NODE_FOLDERS = ("/dev", "/dev/dri", "/dev/infiniband", "/dev/nvidia-caps", "/dev/nvidia-caps-imex-channels")
# Each daemon's possible socket paths, in order of preference.
_SOCKETS = (
    ("/run/nvidia-persistenced/socket", "/var/run/nvidia-persistenced/socket"),
    ("/run/nvidia-fabricmanager/socket", "/var/run/nvidia-fabricmanager/socket"),
    ("/tmp/nvidia-mps",),
)
_OPERATORS_TOOLKIT = "/usr/local/nvidia/toolkit"
# Where to look if the host lacks the default hook program, in order of preference.
_FALLBACK_HOOK_PROGRAMS = (
    *(f"{folder}/nvidia-ctk" for folder in PROGRAM_FOLDERS),
    f"{_OPERATORS_TOOLKIT}/nvidia-cdi-hook",
    f"{_OPERATORS_TOOLKIT}/nvidia-ctk",  # Toolkits before 1.16 have no nvidia-cdi-hook.
    # NVIDIA's DRA drivers copy theirs to the node, so their users may have no toolkit.
    "/var/lib/kubelet/plugins/compute-domain.nvidia.com/nvidia-cdi-hook",
    "/var/lib/kubelet/plugins/gpu.nvidia.com/nvidia-cdi-hook",
)
_OWN_ROOT = Root(Path("/"), "/")
_OPERATORS_HOST_ROOT = "/host"
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")


def driver_root(settings: Settings) -> Root:
    """Returns the driver root. If none is mounted for us, we must be on the host, and use its own path."""
    if settings.host_root:
        host_root = Path(settings.host_root)
        on_host = find_driver_root(host_root, settings.driver_root)
        return Root(path_in(host_root, on_host), on_host)
    mounted = Path(settings.container_driver_root)
    return Root(mounted if mounted.is_dir() else Path(settings.driver_root), settings.driver_root)


class HostFiles:
    """The `NodeFiles` of a real node, which it reads from the driver root and /dev."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._root = driver_root(settings)
        # Without NVIDIA's runtime, our /dev is a copy of the host's, made when the container started. It lacks nodes
        # that were created later, and those of a driver container.
        self._has_stale_dev = bool(settings.host_root) and os.environ.get("NVIDIA_VISIBLE_DEVICES") == "void"
        self._host_dev = self._find_host_dev()

    def _find_host_dev(self) -> Root:
        """Returns the root that holds the driver's dev folder: its path on the host, and where this process sees it."""
        settings = self._settings
        if not settings.host_root:
            return Root(Path("/"), settings.host_dev_root)
        on_host = settings.dev_root or (self._root.on_host if self._root.find("/dev") else "/")
        return Root(path_in(Path(settings.host_root), on_host) if self._has_stale_dev else Path("/"), on_host)

    @property
    def _dev_root(self) -> Root:
        # As in NVIDIA's plugin, a driver root that has its own dev folder decides the host paths of CDI's device nodes.
        is_mounted = self._settings.host_root or self._root.mounted_at == Path(self._settings.container_driver_root)
        has_own_dev = (is_mounted or not self._settings.dev_root) and self._root.find("/dev")
        return self._root if has_own_dev else self._host_dev

    def fingerprint(self) -> object:
        folders, files = self._polled_paths
        return list(map(names_in, folders)), list(map(os.path.exists, files))

    @functools.cached_property
    def _polled_paths(self) -> tuple[list[str], list[str]]:
        """The folders and files that `fingerprint` checks.

        They are cached, because resolving symlinks is most of a poll's cost. Any change makes the provisioner create a
        new HostFiles.
        """
        folders = (str(root.seen(folder)) for root in (self._root, self._host_dev) for folder in _NODE_FOLDERS)
        files = [str(self._root.seen(path)) for paths in _SOCKETS for path in paths]
        host = self.host_root if self._settings.uses_cdi else None
        if host:
            hooks = {self._settings.cdi_hook_path, *_FALLBACK_HOOK_PROGRAMS}
            files += sorted({str(host.seen(path)) for path in hooks})
        return list(dict.fromkeys(folders)), files

    def device_nodes(self, *patterns: str) -> list[DeviceNode]:
        root = self._dev_root
        nodes = []
        for path in (path for pattern in patterns for path in root.find(pattern)):
            with contextlib.suppress(OSError):
                status = root.seen(path).stat()
                if stat.S_ISCHR(status.st_mode):
                    host_path = root.host_path(root.resolve(path))
                    nodes.append(DeviceNode(path, host_path, stat.S_IMODE(status.st_mode), status.st_gid))
        return nodes

    def has_own_node(self, path: str) -> bool:
        return bool(self._host_dev.find(path)) if self._has_stale_dev else Path(path).exists()

    def device_spec_path(self, path: str) -> str:
        if not self._settings.dev_root and self._root.mounted_at.is_dir() and not self._root.find("/dev"):
            return path  # This driver root holds only libraries, as on GKE.
        return self._host_dev.host_path(path)

    def driver_edits(self, version: str) -> Edits:
        # Imported late: its ELF reader is slow to load, and only CDI needs it.
        from deviceapi_server.driver.files import libraries

        root = self._root
        flags = self._settings.cdi_feature_flags
        folders = libraries.library_folders(root, version)
        if not root.first(folders, f"libcuda.so.{version}"):
            raise IncompleteSpec(
                f"there is no libcuda.so.{version} under {root.mounted_at}; "
                "install the driver's compute libraries, and mount its root at --container-driver-root"
            )
        programs = filter(None, (root.first(PROGRAM_FOLDERS, f"nvidia-{name}") for name in _PROGRAMS))
        firmware = root.find_in(_firmware_folders(), f"nvidia/{version}/gsp*.bin")
        sockets = [] if "disable-ipc-discoverer" in flags else self._sockets()
        mounts = root.mounts(sockets, SOCKET) + root.mounts([*programs, *firmware])
        return (
            graphics_edits(root, version, folders)
            + libraries.library_edits(root, version, folders, explicit="enable-explicit-driver-libraries" in flags)
            + Edits(mounts=mounts, hooks=[Hook("update-application-profile")])
        )

    def _sockets(self) -> list[str]:
        existing = ([path for path in paths if self._root.find(path)] for paths in _SOCKETS)
        return [paths[0] for paths in existing if paths]

    def display_edits(self, pci_address: str) -> Edits:
        names = names_in(f"/sys/bus/pci/devices/{pci_address}/drm")
        nodes = self.device_nodes(*(f"/dev/dri/{name}" for name in names))
        root = self._dev_root
        links = []
        for link in root.find(f"/dev/dri/by-path/pci-{pci_address}-*"):
            target = root.resolve(link)
            if target in [node.path for node in nodes]:
                links.append(f"{posixpath.relpath(target, '/dev/dri/by-path')}::{link}")
        return Edits(nodes=nodes, hooks=symlinks_hook(links))

    def gds_mounts(self) -> list[Mount]:
        paths = (*self._root.find("/run/udev"), *self._root.find("/etc/cufile.json"))
        # CUDA's packages make cufile.json an absolute symlink. GDS needs the file, so mount the link's target instead.
        root = self._root
        return [Mount(path, root.host_source(path) or root.host_path(root.resolve(path))) for path in paths]

    def hook_program(self) -> HookProgram:
        wanted = self._settings.cdi_hook_path
        host = self.host_root
        if "all" in self._settings.cdi_disabled_hooks:
            return HookProgram(wanted)
        if host is None or host.find(wanted):
            return HookProgram(wanted, is_unverified=host is None)
        if wanted == OPTIONS["cdi_hook_path"].default:
            for path in _FALLBACK_HOOK_PROGRAMS:
                if host.find(path):
                    return HookProgram(path)
        return HookProgram(
            wanted,
            f"the CDI specs run {wanted}, which the host lacks, so no container can start from them; "
            "install NVIDIA's container toolkit, or set --nvidia-cdi-hook-path",
        )

    @functools.cached_property
    def host_root(self) -> Root | None:
        """The host's root file system, or None if this process cannot see it."""
        is_container = any(map(os.path.exists, _CONTAINER_MARKS)) or "KUBERNETES_SERVICE_HOST" in os.environ
        if self._root.on_host == "/" and self._root.mounted_at != Path("/"):
            return self._root
        if not (is_container or self._settings.host_root):
            return _OWN_ROOT
        mounted = Root(Path(self._settings.host_root or _OPERATORS_HOST_ROOT), "/")
        return mounted if mounted.find("/usr/bin") else None  # Only a folder of the host may be mounted there.


def _firmware_folders() -> list[str]:
    """Returns the folders that the kernel searches for firmware, in its order."""
    release = os.uname().release
    folders = []
    with contextlib.suppress(OSError):
        folders += Path("/sys/module/firmware_class/parameters/path").read_text().split()
    return [
        *folders,
        f"/lib/firmware/updates/{release}",
        "/lib/firmware/updates",
        f"/lib/firmware/{release}",
        "/lib/firmware",
    ]
