"""Registers resources with the kubelet, avoiding two races that it does not recover from.

- Kubelets up to 1.34 keep one plugin for each resource. When any stream ends, they disconnect the plugin that
  registered last.

- Later kubelets keep one for each socket, and refuse or ignore a second Register on a connected socket. After a refusal
  they never close the first connection, so that socket name is unusable until the kubelet restarts.

So a plugin must not register until the kubelet has dropped the previous one. The kubelet reports neither that nor which
behaviour it has. But from then on it counts none of the resource's devices as healthy, and we can query that.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import grpc

from deviceapi.internal.runtime.sockets import call_once
from deviceapi.wire import device_plugin_v1beta1 as wire
from deviceapi_server.node.holders.kubelet import Kubelet
from deviceapi_server.system.sockets import Identity, identity

log = logging.getLogger(__name__)

DISCONNECT_SECONDS = 2.0
_DISCONNECT_POLL_SECONDS = 0.02
# A fixed wait, for when the healthy devices cannot be queried, or there may have been none anyway.
_FALLBACK_WAIT_SECONDS = 0.5


class _Disconnect(NamedTuple):
    """When we last closed a resource's socket."""

    time: float
    healthy_since: float | None
    """When the kubelet was first sent a device list, or None if the last list had no healthy device."""

    @property
    def was_surely_counted(self) -> bool:
        """Whether the kubelet had time to count a healthy device, so that a count of zero proves a disconnect."""
        return self.healthy_since is not None and self.time - self.healthy_since > _FALLBACK_WAIT_SECONDS


class Registrar:
    """Makes the Register calls for all resources, and tracks kubelet restarts and our recent disconnects."""

    def __init__(self, socket: Path, kubelet: Kubelet, on_kubelet_restart: Callable[[], None]) -> None:
        self.socket = socket
        self._kubelet = kubelet
        self._on_kubelet_restart = on_kubelet_restart
        self._kubelet_identity: Identity | None = identity(socket)
        self._disconnects: dict[str, _Disconnect] = {}
        self.wedged_resources: set[str] = set()
        """The resources for which the current kubelet has failed to drop an earlier plugin."""

    def current_kubelet(self) -> Identity | None:
        """Returns the identity of the kubelet's socket. If it has changed, the old kubelet's state is forgotten."""
        earlier = self._kubelet_identity
        self._kubelet_identity = identity(self.socket)
        if self._kubelet_identity != earlier:
            self._disconnects.clear()
            self.wedged_resources.clear()
            self._on_kubelet_restart()
        return self._kubelet_identity

    def note_disconnect(self, resource: str, healthy_since: float | None) -> None:
        self._disconnects[resource] = _Disconnect(time.monotonic(), healthy_since)

    async def wait_until_disconnected(self, resource: str) -> bool:
        """Waits until the kubelet has dropped the resource's previous plugin. Returns False on a timeout."""
        disconnect = self._disconnects.get(resource)
        is_conclusive = disconnect is not None and disconnect.was_surely_counted
        deadline = time.monotonic() + DISCONNECT_SECONDS
        try:
            while await self._kubelet.has_healthy_devices(resource):
                if time.monotonic() > deadline:
                    return False
                is_conclusive = True
                await asyncio.sleep(_DISCONNECT_POLL_SECONDS)
        except ConnectionError:
            is_conclusive = False
        if disconnect and not is_conclusive:
            await asyncio.sleep(max(disconnect.time + _FALLBACK_WAIT_SECONDS - time.monotonic(), 0))
        return True

    async def register(self, resource: str, socket: Path, options: wire.Options, timeout: float) -> None:
        request = wire.RegisterRequest(version="v1beta1", endpoint=socket.name, resource_name=resource, options=options)
        method = "/v1beta1.Registration/Register"
        call = asyncio.ensure_future(call_once(self.socket, method, request.SerializeToString(), timeout))
        try:
            await asyncio.shield(call)
        except asyncio.CancelledError:
            # Let the call finish: the kubelet would keep dialling, and connect to the next socket of this name.
            with contextlib.suppress(grpc.aio.AioRpcError, TimeoutError):
                await asyncio.wait_for(call, _FALLBACK_WAIT_SECONDS)
            raise

    async def hand_over(self, resource: str, socket: Path, options: wire.Options) -> None:
        """Registers the plugin that took over our resource, in case the end of our stream disconnected it too.

        NVIDIA's plugin would not notice that, and the node would have no GPUs until the kubelet restarts.
        """
        await asyncio.sleep(_FALLBACK_WAIT_SECONDS)  # Let its own Register call go first.
        if not await self.wait_until_disconnected(resource):
            log.warning("Another device plugin serves %s, and the kubelet goes on offering %s", socket, resource)
            return
        try:
            await self.register(resource, socket, options, _FALLBACK_WAIT_SECONDS)
            log.warning("Another device plugin took %s, and is registered in our place", socket)
        except grpc.aio.AioRpcError as error:
            log.warning("Another device plugin took %s, and may need a restart: %s", socket, error.details())
