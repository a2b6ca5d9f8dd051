"""The device plugin's gRPC service, for one resource."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable

import grpc

from deviceapi.errors import ApiError
from deviceapi.wire import device_plugin_v1beta1 as wire
from deviceapi_server.api.requests import decode
from deviceapi_server.plugin.resource import Resource
from deviceapi_server.system import grpc_handlers
from deviceapi_server.system.parts import Recorder

log = logging.getLogger(__name__)


class PluginService:
    """Serves one registration. The kubelet never reopens a stream, so the service is over when its last one ends."""

    def __init__(self, resource: Callable[[], Resource], recorder: Recorder, on_end: Callable[[], None]) -> None:
        self._resource = resource
        self._recorder = recorder
        self._on_end = on_end
        self._streams: set[asyncio.Event] = set()
        self._resends = 0
        self.is_over = False
        self.was_called_back = False
        self.last_list: wire.DeviceList | None = None
        self._watched_since = 0.0

    @property
    def is_watched(self) -> bool:
        return bool(self._streams)

    @property
    def healthy_since(self) -> float | None:
        """When the kubelet was first sent a device list, or None if the last list had no healthy device."""
        is_any_healthy = self.last_list and any(device.health == "Healthy" for device in self.last_list.devices)
        return self._watched_since if is_any_healthy else None

    def devices_changed(self) -> None:
        for changed in self._streams:
            changed.set()

    def resend_devices(self) -> None:
        self._resends += 1
        self.devices_changed()

    def end(self) -> None:
        self.is_over = True
        self.devices_changed()

    def grpc_server(self) -> grpc.aio.Server:
        handlers = {
            "GetDevicePluginOptions": grpc_handlers.unary(self._options),
            "ListAndWatch": grpc_handlers.streaming(self._list_and_watch),
            "GetPreferredAllocation": grpc_handlers.unary(self._prefer),
            "Allocate": grpc_handlers.unary(self._allocate),
            "PreStartContainer": grpc_handlers.unary(self._pre_start),
        }
        return grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", handlers)])

    async def _options(self, _: bytes) -> bytes:
        self.was_called_back = True
        return self._resource().options.SerializeToString()

    async def _pre_start(self, _: bytes) -> bytes:
        return b""

    async def _list_and_watch(self, _: bytes) -> AsyncGenerator[bytes, None]:
        changed = asyncio.Event()
        sent = None
        self._streams.add(changed)
        self._watched_since = time.monotonic()
        try:
            while not self.is_over:
                changed.clear()
                self.last_list = self._resource().device_list()
                current = self.last_list.SerializeToString()
                if (current, self._resends) != sent:
                    sent = current, self._resends
                    yield current
                await changed.wait()
        finally:
            self._streams.discard(changed)
            if not self._streams:
                self.is_over = True
                self._on_end()

    async def _prefer(self, request: bytes) -> bytes:
        return self._resource().prefer(decode(wire.PreferenceRequest, request)).SerializeToString()

    async def _allocate(self, request: bytes) -> bytes:
        resource = self._resource()
        try:
            grants = await resource.allocate(decode(wire.Selections, request))
        except ApiError as error:
            log.warning("Refused an allocation of %s: %s", resource.offer.resource, error)
            self._recorder.allocation(resource.offer.resource, error.code)
            raise
        self._recorder.allocation(resource.offer.resource, "OK")
        return grants.SerializeToString()
