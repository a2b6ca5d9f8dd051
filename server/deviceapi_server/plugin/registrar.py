"""Registering with the kubelet, without the two mistakes that it does not forgive.

- A kubelet up to 1.34 keeps one plugin for each resource. When any stream ends it hangs up on whoever registered last.
- A later one keeps one for each socket, and refuses or ignores a second Register on a socket that is connected. A
  refusal also makes it forget to hang up on the first, so that name is lost until the kubelet restarts.

Nothing tells a plugin which it has, or when it has been let go of. But from then on the kubelet counts none of the
resource's devices as healthy, and that can be asked.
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

LET_GO_SECONDS = 2.0
_LET_GO_POLL_SECONDS = 0.02
# Where that cannot be asked, or the kubelet may have counted no device as healthy anyway.
_BLIND_SECONDS = 0.5


class _HangUp(NamedTuple):
    time: float
    healthy_since: float | None
    """When the kubelet was first sent a list, if its last had a healthy device."""

    @property
    def was_surely_counted(self) -> bool:
        return self.healthy_since is not None and self.time - self.healthy_since > _BLIND_SECONDS


class Registrar:
    def __init__(self, socket: Path, kubelet: Kubelet, on_kubelet_restart: Callable[[], None]) -> None:
        self.socket = socket
        self._kubelet = kubelet
        self._on_kubelet_restart = on_kubelet_restart
        self._kubelet_identity: Identity | None = identity(socket)
        self._hang_ups: dict[str, _HangUp] = {}
        self.wedged_resources: set[str] = set()
        """Those of which this kubelet has failed to let go of some plugin."""

    def current_kubelet(self) -> Identity | None:
        earlier = self._kubelet_identity
        self._kubelet_identity = identity(self.socket)
        if self._kubelet_identity != earlier:
            self._hang_ups.clear()
            self.wedged_resources.clear()
            self._on_kubelet_restart()
        return self._kubelet_identity

    def note_hang_up(self, resource: str, healthy_since: float | None) -> None:
        self._hang_ups[resource] = _HangUp(time.monotonic(), healthy_since)

    async def wait_until_let_go(self, resource: str) -> bool:
        """Returns False if the kubelet goes on holding some plugin of the resource."""
        hang_up = self._hang_ups.get(resource)
        is_telling = hang_up is not None and hang_up.was_surely_counted
        deadline = time.monotonic() + LET_GO_SECONDS
        try:
            while await self._kubelet.has_healthy_devices(resource):
                if time.monotonic() > deadline:
                    return False
                is_telling = True
                await asyncio.sleep(_LET_GO_POLL_SECONDS)
        except ConnectionError:
            is_telling = False
        if hang_up and not is_telling:
            await asyncio.sleep(max(hang_up.time + _BLIND_SECONDS - time.monotonic(), 0))
        return True

    async def register(self, resource: str, socket: Path, options: wire.Options, timeout: float) -> None:
        request = wire.RegisterRequest(version="v1beta1", endpoint=socket.name, resource_name=resource, options=options)
        method = "/v1beta1.Registration/Register"
        call = asyncio.ensure_future(call_once(self.socket, method, request.SerializeToString(), timeout))
        try:
            await asyncio.shield(call)
        except asyncio.CancelledError:
            # A kubelet that is cut off goes on dialling, and would connect to the next socket of this name.
            with contextlib.suppress(grpc.aio.AioRpcError, TimeoutError):
                await asyncio.wait_for(call, _BLIND_SECONDS)
            raise

    async def hand_over(self, resource: str, socket: Path, options: wire.Options) -> None:
        """Registers the plugin that has come for our resource, if the end of our stream has left it without a kubelet.

        NVIDIA's plugin would not notice, and the node would have no GPUs until the kubelet restarts.
        """
        await asyncio.sleep(_BLIND_SECONDS)  # Its own Register comes first.
        if not await self.wait_until_let_go(resource):
            log.warning("Another device plugin serves %s, and the kubelet goes on offering %s", socket, resource)
            return
        try:
            await self.register(resource, socket, options, _BLIND_SECONDS)
            log.warning("Another device plugin took %s, and is registered in our place", socket)
        except grpc.aio.AioRpcError as error:
            log.warning("Another device plugin took %s, and may need a restart: %s", socket, error.details())
