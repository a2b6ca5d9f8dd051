"""The real driver, through nvidia-ml-py."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from pathlib import Path

import pynvml as nvml

from deviceapi_server.cdi.root import LIBRARY_FOLDERS, Root
from deviceapi_server.errors import SetupError
from deviceapi_server.hardware.driver import Discovery, DriverError, Probe, Xid
from deviceapi_server.hardware.nvml_facts import Handle, add_links, describe, optional

_LIBRARY = "libnvidia-ml.so.1"
_NO_INSTANCE = 0xFFFFFFFF
_REMEDIES = {
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: "load the nvidia kernel module",
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the library and the kernel module differ; reboot after a driver upgrade",
    nvml.NVML_ERROR_NO_PERMISSION: "give this process access to /dev/nvidia*",
}


class NvmlDriver:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._events: Handle = None
        self._waiting = threading.Lock()
        self._handles: dict[str, Handle] = {}
        # An event carries a handle, and a GPU that has just failed can no longer be asked for its UUID.
        self._uuids: dict[int | None, str] = {}
        self._subscribed: set[str] = set()

    def open(self) -> None:
        if Path("/dev/dxg").exists():
            raise _unsupported("WSL")
        try:
            # nvidia-ml-py loads the library by name alone, and so finds a copy that is already loaded.
            if found := self._root.first(LIBRARY_FOLDERS, _LIBRARY):
                ctypes.CDLL(str(self._root.seen(found)))
            nvml.nvmlInit()
        except OSError as error:
            raise DriverError(f"cannot load NVML from the driver root: {error}; check the driver's install") from None
        except nvml.NVMLError as error:
            if self._root.find("/etc/nv_tegra_release"):
                raise _unsupported("Tegra") from None
            raise DriverError(self._explain(error)) from None
        try:
            self._events = nvml.nvmlEventSetCreate()
        except nvml.NVMLError as error:
            nvml.nvmlShutdown()
            raise DriverError(f"NVML cannot create an event set: {error}") from None

    def _explain(self, error: nvml.NVMLError) -> str:
        if error.value != nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return f"NVML cannot start: {error}; {_REMEDIES.get(error.value, 'check that nvidia-smi works here')}"
        return (
            f"the NVML library {_LIBRARY} is not on the loader's path, nor in {', '.join(LIBRARY_FOLDERS[:3])} or the "
            f"like under the driver root {self._root.seen('/')}. Install the NVIDIA driver, and in a container "
            "mount its root at --container-driver-root; with no GPU, run device-fake-server"
        )

    def discover(self) -> Discovery:
        with _translated("list the GPUs"):
            count, version = nvml.nvmlDeviceGetCount(), nvml.nvmlSystemGetDriverVersion()
        gpus, problems = {}, []
        for index in range(count):
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid, hardware = nvml.nvmlDeviceGetUUID(handle), describe(handle, index, version)
                self._handles[uuid], self._uuids[_address(handle)] = handle, uuid
                self._subscribe(uuid)
            except nvml.NVMLError as error:
                problems.append(f"NVML cannot read GPU {index}: {error}")
                continue
            if "(nvgpu)" in hardware.product_name or "NVIDIA Thor" in hardware.product_name:
                raise _unsupported("Tegra")
            gpus[uuid] = hardware
        add_links(self._handles, gpus)
        return Discovery(gpus, problems)

    def _subscribe(self, uuid: str) -> None:
        handle, wanted = self._handles[uuid], nvml.nvmlEventTypeXidCriticalError
        if uuid not in self._subscribed and (optional(nvml.nvmlDeviceGetSupportedEventTypes, handle) or 0) & wanted:
            try:
                nvml.nvmlDeviceRegisterEvents(handle, wanted, self._events)
                self._subscribed.add(uuid)
            except nvml.NVMLError as error:
                if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
                    raise

    def probe(self, uuid: str) -> Probe:
        try:
            handle = self._handles.get(uuid) or nvml.nvmlDeviceGetHandleByUUID(uuid)
            optional(nvml.nvmlDeviceGetMemoryInfo, handle)
            fields = optional(nvml.nvmlDeviceGetFieldValues, handle, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_RESET_REQUIRED:
                return Probe(recovery_action=nvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET)
            lost, missing = error.value == nvml.NVML_ERROR_GPU_IS_LOST, error.value == nvml.NVML_ERROR_NOT_FOUND
            return Probe(lost=lost, missing=missing, error="" if lost or missing else f"NVML answers: {error}")
        verdict = fields[0].nvmlReturn if fields else nvml.NVML_ERROR_NOT_SUPPORTED
        if verdict == nvml.NVML_ERROR_GPU_IS_LOST:
            return Probe(lost=True)
        action = fields[0].value.uiVal if fields and verdict == nvml.NVML_SUCCESS else None
        return Probe(recovery_action=action, reports_xids=uuid in self._subscribed)

    def wait_for_xid(self, timeout: float) -> Xid | None:
        with self._waiting:
            if self._events is None:
                return None
            try:
                event = nvml.nvmlEventSetWait_v2(self._events, int(timeout * 1000))
            except nvml.NVMLError as error:
                if error.value == nvml.NVML_ERROR_TIMEOUT:
                    return None
                raise DriverError(f"NVML cannot wait for Xids: {error}") from None
            if (uuid := self._uuids.get(_address(event.device))) is None:
                with _translated(f"tell which GPU had Xid {event.eventData}"):
                    uuid = nvml.nvmlDeviceGetUUID(event.device)
        gi, ci = (None if id == _NO_INSTANCE else id for id in (event.gpuInstanceId, event.computeInstanceId))
        return Xid(uuid, event.eventData, gi, ci)

    def close(self) -> None:
        events, self._events = self._events, None
        with self._waiting, _translated("shut down"):
            self._handles, self._uuids, self._subscribed = {}, {}, set()
            with contextlib.suppress(nvml.NVMLError):  # It may fail over a lost GPU, and shutting down must follow.
                nvml.nvmlEventSetFree(events)
            nvml.nvmlShutdown()


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _unsupported(platform: str) -> SetupError:
    return SetupError(f"this is a {platform} system, which is not supported; keep NVIDIA's device plugin here")


@contextlib.contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except nvml.NVMLError as error:
        raise DriverError(f"NVML cannot {action}: {error}") from None
