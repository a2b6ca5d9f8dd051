"""The DRA driver's socket in the kubelet's plugin registry, where the kubelet finds it, even after a restart."""

import logging
from collections.abc import Callable
from pathlib import Path

from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi_server.dra.service import DraService
from deviceapi_server.node.model.claims import DRIVER
from deviceapi_server.node.provisioning.competing_plugins import CompetingPlugins
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.sockets import Identity, identity, is_served, listening
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class Endpoint:
    """Keeps the driver's socket in place while `may_serve` allows it, and reports whether it is registered."""

    def __init__(
        self,
        registry: Path,
        kubelet_socket: Path,
        service: DraService,
        competing_plugins: CompetingPlugins,
        may_serve: Callable[[], bool],
    ) -> None:
        """`kubelet_socket` is any socket that the kubelet serves. It shows whether the kubelet is up or restarted."""
        self._socket = registry / f"{DRIVER}-device-api-reg.sock"
        self._kubelet_socket = kubelet_socket
        self._service = service
        self._competing_plugins = competing_plugins
        self._may_serve = may_serve
        self.trigger = Trigger()
        self._warnings = LogOnce(log)
        self._registered_by: Identity | None = None
        service.on_registration = self._remember_kubelet

    def _remember_kubelet(self) -> None:
        self._registered_by = identity(self._kubelet_socket) if is_served(self._kubelet_socket) else None

    @property
    def problem(self) -> str:
        if self._warnings.text:
            return self._warnings.text
        kubelet = identity(self._kubelet_socket)
        is_another_kubelet = kubelet is not None and self._registered_by not in (None, kubelet)
        status = self._service.registration
        if status is None or is_another_kubelet:
            remedy = f"check that it watches {self._socket.parent}, or set --plugins-registry"
            return f"the kubelet has not registered {DRIVER}; {remedy}"
        if not status.registered:
            return f"the kubelet has refused {DRIVER}: {status.error}"
        return "" if is_served(self._kubelet_socket) else f"the kubelet does not answer at {self._kubelet_socket}"

    async def run(self) -> None:
        while True:
            try:
                if self._may_serve():
                    await self._serve()
            except SetupError as error:
                self._warnings.update([str(error)])
            await self.trigger.wait(_POLL_SECONDS)

    async def _serve(self) -> None:
        try:
            async with listening(self._service.grpc_server(), self._socket, 0o660) as bound:
                self._warnings.clear()
                with self._competing_plugins.ignoring(bound):
                    while self._may_serve() and identity(self._socket) == bound:
                        await self.trigger.wait(_POLL_SECONDS)
        finally:
            self._service.registration = None
