"""The driver's socket in the kubelet's registry. The kubelet dials it, and again after its own restart."""

import logging
from collections.abc import Callable
from pathlib import Path

from deviceapi_server.dra.service import DraService
from deviceapi_server.node.model.claims import DRIVER
from deviceapi_server.node.provisioning.competing_plugins import CompetingPlugins
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.sockets import Identity, identity, is_served, listening
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class Endpoint:
    def __init__(
        self,
        registry: Path,
        kubelets_own: Path,
        service: DraService,
        competing_plugins: CompetingPlugins,
        may_serve: Callable[[], bool],
    ) -> None:
        """`kubelets_own` is any socket of the kubelet's, which shows whether it runs."""
        self._socket = registry / f"{DRIVER}-device-api-reg.sock"
        self._kubelets_own = kubelets_own
        self._service = service
        self._competing_plugins = competing_plugins
        self._may_serve = may_serve
        self.trigger = Trigger()
        self._problem = ""
        self._registered_by: Identity | None = None
        service.on_registration = self._note_which_kubelet

    def _note_which_kubelet(self) -> None:
        self._registered_by = identity(self._kubelets_own) if is_served(self._kubelets_own) else None

    @property
    def problem(self) -> str:
        if self._problem:
            return self._problem
        is_another_kubelet = self._registered_by not in (None, identity(self._kubelets_own) or self._registered_by)
        status = self._service.registration
        if status is None or is_another_kubelet:
            remedy = f"check that it watches {self._socket.parent}, or set --plugins-registry"
            return f"the kubelet has not registered {DRIVER}; {remedy}"
        if not status.registered:
            return f"the kubelet has refused {DRIVER}: {status.error}"
        return "" if is_served(self._kubelets_own) else f"the kubelet does not answer at {self._kubelets_own}"

    async def run(self) -> None:
        while True:
            try:
                if self._may_serve():
                    await self._serve()
            except SetupError as error:
                if str(error) != self._problem:
                    log.warning("%s", error)
                self._problem = str(error)
            await self.trigger.wait(_POLL_SECONDS)

    async def _serve(self) -> None:
        try:
            async with listening(self._service.grpc_server(), self._socket, 0o660) as bound:
                self._problem = ""
                with self._competing_plugins.excepting(bound):
                    while self._may_serve() and identity(self._socket) == bound:
                        await self.trigger.wait(_POLL_SECONDS)
        finally:
            self._service.registration = None
