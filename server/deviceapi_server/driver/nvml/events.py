"""Receives Xids through an NVML event set."""

import contextlib
import ctypes
import logging
import threading
import time

import pynvml as nvml

from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi_server.driver.interface import DriverError, Xid
from deviceapi_server.driver.nvml.calls import Handle, best_effort, translated

log = logging.getLogger(__name__)

_XID = nvml.nvmlEventTypeXidCriticalError
# The kernel logs Xids 79, 119 and 154, but NVML reports them through these two event types instead.
_UNAVAILABLE = 0x4000
_RECOVERY_ACTION = 0x8000
_FELL_OFF_THE_BUS = 79
_GSP_TIMEOUT = 119
_RECOVERY_ACTION_CHANGED = 154
_NO_INSTANCE = 0xFFFFFFFF
# Recreating the set can lose any GPU's Xids, so a GPU that corrupted it is not retried at every probe.
_RESUBSCRIBE_BACKOFF_SECONDS = 60.0


class XidEvents:
    """Subscribes GPUs to an event set, and waits for their Xids. `wait` runs on one thread, and the rest on another."""

    def __init__(self) -> None:
        self._subscribed: dict[str, Handle] = {}
        self._warnings: dict[str, LogOnce] = {}
        self._paused_until: dict[str, float] = {}
        # Maps handles to UUIDs, because an event carries only a handle, and a failed GPU no longer reports its UUID.
        self._uuids: dict[int | None, str] = {}
        self._waiting = threading.Lock()
        self._set: Handle = _new_set()

    def subscribe(self, uuid: str, handle: Handle) -> bool:
        """Subscribes a GPU if necessary, and returns whether its Xids are received.

        Call it again to retry a failure.
        """
        if uuid not in self._subscribed and time.monotonic() >= self._paused_until.get(uuid, 0):
            self._register(uuid, handle)
        return uuid in self._subscribed

    def _register(self, uuid: str, handle: Handle) -> None:
        self._uuids[_address(handle)] = uuid
        try:
            # NVML rejects the whole request if the GPU or the driver lacks any one of its event types.
            supported = nvml.nvmlDeviceGetSupportedEventTypes(handle)
            if supported & _XID:
                nvml.nvmlDeviceRegisterEvents(handle, supported & (_XID | _UNAVAILABLE | _RECOVERY_ACTION), self._set)
                self._subscribed[uuid] = handle
        except nvml.NVMLError as error:
            warnings = self._warnings.setdefault(uuid, LogOnce(log))
            warnings.update([f"NVML does not report the Xids of {uuid}: {error}"])
            # NVML documents that this error leaves the set in an undefined state.
            if error.value == nvml.NVML_ERROR_UNKNOWN:
                self._paused_until[uuid] = time.monotonic() + _RESUBSCRIBE_BACKOFF_SECONDS
                self._recreate_set()

    def wait(self, timeout: float) -> Xid | None:
        with self._waiting:
            events = self._set
            if events is None:
                raise DriverError("NVML has no event set")
            try:
                event = nvml.nvmlEventSetWait_v2(events, int(timeout * 1000))
            except nvml.NVMLError as error:
                if error.value == nvml.NVML_ERROR_TIMEOUT:
                    return None
                raise DriverError(f"NVML cannot wait for Xids: {error}") from None
            uuid = self._uuids.get(_address(event.device))
            if uuid is None:
                with translated(f"report which GPU had Xid {event.eventData}"):
                    uuid = nvml.nvmlDeviceGetUUID(event.device)
            if event.eventType == _UNAVAILABLE:
                return Xid(uuid, event.eventData or _infer_xid(event.device))
        if event.eventType == _RECOVERY_ACTION:
            return Xid(uuid, _RECOVERY_ACTION_CHANGED)
        gi = None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId
        ci = None if event.computeInstanceId == _NO_INSTANCE else event.computeInstanceId
        return Xid(uuid, event.eventData, gi, ci)

    def free(self) -> None:
        """Frees the event set, after waiting for a running `wait` to return."""
        events = self._set
        self._set = None
        with self._waiting, contextlib.suppress(nvml.NVMLError):  # Freeing can fail if a GPU is lost.
            if events is not None:
                nvml.nvmlEventSetFree(events)

    def _recreate_set(self) -> None:
        earlier = self._subscribed
        self._subscribed = {}
        self.free()
        self._set = _new_set()
        for uuid, handle in earlier.items():
            self.subscribe(uuid, handle)


def _infer_xid(handle: Handle) -> int:
    """Infers the Xid behind an "unavailable" event without a code.

    The kernel does pass the code along, but nvml.h promises one only for Xid events.
    """
    try:
        best_effort(nvml.nvmlDeviceGetPciInfo, handle)
    except nvml.NVMLError:
        return _FELL_OFF_THE_BUS
    return _GSP_TIMEOUT


def _new_set() -> Handle:
    with translated("create an event set"):
        return nvml.nvmlEventSetCreate()


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
