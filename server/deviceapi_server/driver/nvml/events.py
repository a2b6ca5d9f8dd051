"""NVML's event set, through which Xids arrive."""

import contextlib
import ctypes
import logging
import threading
import time

import pynvml as nvml

from deviceapi_server.driver.interface import DriverError, Xid
from deviceapi_server.driver.nvml.calls import Handle, dispensable, translated

log = logging.getLogger(__name__)

_XID = nvml.nvmlEventTypeXidCriticalError
# The kernel logs Xids 79, 119 and 154, but tells NVML of them through these two events instead.
_UNAVAILABLE = 0x4000
_RECOVERY_ACTION = 0x8000
_FELL_OFF_THE_BUS = 79
_GSP_TIMEOUT = 119
_ADVICE_CHANGED = 154
_NO_INSTANCE = 0xFFFFFFFF
# A new set leaves a gap in every GPU's Xids, so a GPU that spoils the set is not tried at each probe.
_SPOILER_PAUSE_SECONDS = 60.0


class XidEvents:
    """`wait` runs on one thread, and the rest on another."""

    def __init__(self) -> None:
        self._subscribed: dict[str, Handle] = {}
        self._refusals: dict[str, int] = {}
        self._paused_until: dict[str, float] = {}
        # An event carries a handle, and a GPU that has just failed can no longer be asked for its UUID.
        self._uuids: dict[int | None, str] = {}
        self._waiting = threading.Lock()
        self._set: Handle = _new_set()

    def subscribe(self, uuid: str, handle: Handle) -> bool:
        """Returns whether its Xids are heard. A GPU that refuses may be tried again."""
        if uuid not in self._subscribed and time.monotonic() >= self._paused_until.get(uuid, 0):
            self._register(uuid, handle)
        return uuid in self._subscribed

    def _register(self, uuid: str, handle: Handle) -> None:
        self._uuids[_address(handle)] = uuid
        try:
            # NVML refuses a whole request that has one type which the GPU or the driver lacks.
            if (supported := nvml.nvmlDeviceGetSupportedEventTypes(handle)) & _XID:
                nvml.nvmlDeviceRegisterEvents(handle, supported & (_XID | _UNAVAILABLE | _RECOVERY_ACTION), self._set)
                self._subscribed[uuid] = handle
        except nvml.NVMLError as error:
            if self._refusals.get(uuid) != error.value:
                log.warning("NVML does not report the Xids of %s: %s", uuid, error)
            self._refusals[uuid] = error.value
            if error.value == nvml.NVML_ERROR_UNKNOWN:  # NVML says that this leaves the set in an undefined state.
                self._paused_until[uuid] = time.monotonic() + _SPOILER_PAUSE_SECONDS
                self._start_afresh()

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
                with translated(f"tell which GPU had Xid {event.eventData}"):
                    uuid = nvml.nvmlDeviceGetUUID(event.device)
            if event.eventType == _UNAVAILABLE:
                return Xid(uuid, event.eventData or _why_unavailable(event.device))
        if event.eventType == _RECOVERY_ACTION:
            return Xid(uuid, _ADVICE_CHANGED)
        gi, ci = (None if id == _NO_INSTANCE else id for id in (event.gpuInstanceId, event.computeInstanceId))
        return Xid(uuid, event.eventData, gi, ci)

    def free(self) -> None:
        """Returns once a running `wait` has."""
        events = self._set
        self._set = None
        with self._waiting, contextlib.suppress(nvml.NVMLError):  # It may fail over a lost GPU.
            if events is not None:
                nvml.nvmlEventSetFree(events)

    def _start_afresh(self) -> None:
        earlier = self._subscribed
        self._subscribed = {}
        self.free()
        self._set = _new_set()
        for uuid, handle in earlier.items():
            self.subscribe(uuid, handle)


def _why_unavailable(handle: Handle) -> int:
    """The kernel passes the Xid along, but nvml.h promises a code only with `_XID`."""
    try:
        dispensable(nvml.nvmlDeviceGetPciInfo, handle)
    except nvml.NVMLError:
        return _FELL_OFF_THE_BUS
    return _GSP_TIMEOUT


def _new_set() -> Handle:
    with translated("create an event set"):
        return nvml.nvmlEventSetCreate()


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
