"""Loads and initializes NVML, and separates the failures worth retrying from those that need a process restart."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import pynvml as nvml

from deviceapi.internal.driver_roots import LIBRARY_FOLDERS, NVML_LIBRARY, find_nvml
from deviceapi_server.driver.files.root import Root
from deviceapi_server.driver.interface import DriverError
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.system.errors import SetupError

_WSL_DEVICE = Path("/dev/dxg")
_REMEDIES = {
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: "load the nvidia kernel module",
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "after a driver upgrade, reload the kernel module and restart this server",
    nvml.NVML_ERROR_NO_PERMISSION: "give this process access to /dev/nvidia*",
}


class Loader:
    """Initializes NVML, remembering which library this process loaded, since it can never load another."""

    def __init__(self, find_root: Callable[[], Root], kernel: Kernel) -> None:
        self._find_root = find_root
        self._kernel = kernel
        self._first_library: str | None = None
        self._has_started = False

    def start(self) -> None:
        """Initializes NVML. Raises DriverError if a retry may work, or SetupError if it needs a new process."""
        if _WSL_DEVICE.exists():
            raise unsupported("WSL")
        root = self._find_root()
        library = self._load_library(root)
        try:
            nvml.nvmlInit()
        except nvml.NVMLError as error:
            if root.find("/etc/nv_tegra_release"):
                raise unsupported("Tegra") from None
            if cause := self._why_only_a_restart_helps(error, library):
                raise SetupError(f"{cause}; start the server again") from None
            raise DriverError(self._explain(error, root)) from None
        self._has_started = True

    def _load_library(self, root: Root) -> str | None:
        """Preloads NVML from the driver root, and returns its path within that root.

        nvidia-ml-py loads the library once, by name alone, and so picks up the copy that is already loaded.
        """
        found = find_nvml(root.mounted_at)
        library = f"/{found.relative_to(root.mounted_at)}" if found else None
        if library and not self._first_library:
            try:
                ctypes.CDLL(str(found))
            except OSError as error:
                raise DriverError(f"cannot load NVML from the driver root: {error}; check its install") from None
            self._first_library = library
        return library

    def _why_only_a_restart_helps(self, error: nvml.NVMLError, library: str | None) -> str:
        if error.value == nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            if library not in (None, self._first_library):
                return f"the driver's library is now {library}, and a process cannot load a second"
            if self._has_started:  # The runtime mounted the old library into our container, and no other is visible.
                return "the kernel module has been replaced, and this process has the old one's library"
        # NVML reports revoked device access as an unknown error, like many faults that a restart would not fix.
        if self._has_started and (error.value == nvml.NVML_ERROR_NO_PERMISSION or self._kernel.denies_driver_access()):
            return f"NVML cannot start again ({error}): this container has lost its access to /dev/nvidia*"
        return ""

    def _explain(self, error: nvml.NVMLError, root: Root) -> str:
        if error.value != nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return f"NVML cannot start: {error}; {_REMEDIES.get(error.value, 'check that nvidia-smi works here')}"
        return (
            f"the NVML library {NVML_LIBRARY} is not on the loader's path, nor in {', '.join(LIBRARY_FOLDERS[:3])} "
            f"or the like under the driver root {root.seen('/')}. Install the NVIDIA driver, and in a container "
            "mount its root at --container-driver-root, or name it in the chart's nvidiaDriverRoot; "
            "with no GPU, run device-fake-server"
        )


def unsupported(platform: str) -> SetupError:
    return SetupError(f"this is a {platform} system, which is not supported; keep NVIDIA's device plugin here")
