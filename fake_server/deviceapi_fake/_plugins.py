"""The fake kubelet's connections to device plugins, which reproduce a real kubelet's behaviour, bugs included."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import grpc

from deviceapi.errors import ApiError
from deviceapi.internal.runtime.sockets import dial, hang_up
from deviceapi.internal.runtime.tasks import stop_task, uninterrupted
from deviceapi.wire import device_plugin_v1beta1 as wire

SecondRegister = Literal["accept", "refuse", "ignore"]

_CALL_SECONDS = 10.0
# A real kubelet takes a moment to notice that a stream has ended. A plugin that registers sooner must fail here too.
_NOTICE_SECONDS = 0.05


class Plugin:
    """The kubelet's connection to one registered plugin."""

    def __init__(self, resource: str, socket: Path) -> None:
        self.resource = resource
        self.socket = socket
        self.channel = dial(socket)
        self.options = wire.Options()
        self.stream: Any = None

    async def call(self, method: str, request: Any, response: Any) -> Any:
        rpc: Any = self.channel.unary_unary(f"/v1beta1.DevicePlugin/{method}")
        return response.FromString(await rpc(request.SerializeToString(), timeout=_CALL_SECONDS))


class Plugins:
    """The registered plugins.

    Like the kubelet it keeps two tables: which plugin to disconnect when a stream ends, and which plugin to ask for
    devices.
    """

    def __init__(self, second_register: SecondRegister, on_list: Callable[[str, dict[str, str]], None]) -> None:
        self._second_register = second_register
        self._on_list = on_list
        self._is_by_socket = second_register != "accept"
        self._to_disconnect: dict[object, Plugin] = {}
        self._connected: dict[str, dict[Path, Plugin]] = {}
        self._watches: set[asyncio.Task[None]] = set()
        self.lists: dict[str, dict[str, str]] = {}
        """Health by device ID, for each resource that has a plugin."""

    def serving(self, resource: str) -> Plugin:
        return [*self._connected[resource].values()][-1]

    async def register(self, resource: str, socket: Path) -> bool:
        """Connects to a plugin, and watches its devices. Returns False if the registration was ignored."""
        slot = self._slot(resource, socket)
        if self._second_register == "ignore" and slot in self._to_disconnect:
            return False
        plugin = Plugin(resource, socket)
        try:
            # A real kubelet calls back before it answers.
            plugin.options = await plugin.call("GetDevicePluginOptions", wire.Empty(), wire.Options)
            if self._is_by_socket and socket in self._connected.get(resource, {}):
                # The kubelet's bug: it means to forget the new plugin, and forgets the old one too.
                self._to_disconnect.pop(slot, None)
                raise ApiError(f"device plugin already connected: {socket}")
        except BaseException as error:
            await hang_up(plugin.channel)
            if isinstance(error, grpc.aio.AioRpcError):
                raise ApiError("failed to dial device plugin") from None
            raise
        others = self._connected.get(resource, {}) if self._is_by_socket else {}
        self._to_disconnect[slot] = plugin
        self._connected[resource] = others | {socket: plugin}
        method: Any = plugin.channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")
        plugin.stream = method(b"")
        watch = asyncio.create_task(self._watch(plugin))
        self._watches.add(watch)
        watch.add_done_callback(self._watches.discard)
        return True

    async def drop_all(self) -> None:
        for table in (self._to_disconnect, self._connected, self.lists):
            table.clear()
        await asyncio.gather(*map(stop_task, list(self._watches)))

    def _slot(self, resource: str, socket: Path) -> object:
        return (resource, socket) if self._is_by_socket else resource

    async def _watch(self, plugin: Plugin) -> None:
        try:
            await asyncio.gather(self._read_lists(plugin), return_exceptions=True)
            if self._is_by_socket:
                await asyncio.sleep(_NOTICE_SECONDS)
            if last := self._to_disconnect.pop(self._slot(plugin.resource, plugin.socket), None):
                self._disconnect(last)
        finally:
            plugin.stream.cancel()
            await uninterrupted(hang_up(plugin.channel))

    async def _read_lists(self, plugin: Plugin) -> None:
        async for data in plugin.stream:
            if plugin.stream.cancelled():  # This list was already in flight when we disconnected.
                return
            self.lists[plugin.resource] = {
                device.id: device.health for device in wire.DeviceList.FromString(data).devices
            }
            self._on_list(plugin.resource, self.lists[plugin.resource])

    def _disconnect(self, plugin: Plugin) -> None:
        plugin.stream.cancel()
        remaining = self._connected[plugin.resource]
        remaining.pop(plugin.socket, None)
        if not remaining:
            self.lists.pop(plugin.resource, None)
