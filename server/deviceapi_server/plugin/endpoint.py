"""Serves one resource's socket, and keeps it registered with the kubelet across restarts of either side."""

import logging
import time
from pathlib import Path

import grpc

from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.tasks import uninterrupted
from deviceapi_server.node.provisioning.competing_plugins import CompetingPlugins
from deviceapi_server.plugin import mps
from deviceapi_server.plugin.offers import OWN_SOCKETS
from deviceapi_server.plugin.registrar import Registrar
from deviceapi_server.plugin.resource import Resource
from deviceapi_server.plugin.service import PluginService
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.parts import Recorder
from deviceapi_server.system.sockets import Identity, identity, is_served, listening
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

# The kubelet's folder may not exist yet, so it is polled. Once we are registered, a restart usually ends our stream.
_WAITING_POLL_SECONDS = 0.1
_REGISTERED_POLL_SECONDS = 1.0
# The kubelet calls the plugin back before it answers Register, and gives up on that after 10 s.
_REGISTER_SECONDS = 15.0
_FIRST_STREAM_SECONDS = 10.0
# A kubelet that answered Register without calling back has most likely ignored it, so wait less.
_NO_CALLBACK_STREAM_SECONDS = 3.0


class Endpoint:
    """Serves a resource, and registers it again after any disconnection. It never takes another plugin's socket.

    If the kubelet is stuck on a connection to one socket name, the endpoint moves on to the next of our own names.
    """

    def __init__(
        self, resource: Resource, registrar: Registrar, competing_plugins: CompetingPlugins, recorder: Recorder
    ) -> None:
        self.resource = resource
        self._registrar = registrar
        self._competing_plugins = competing_plugins
        self._recorder = recorder
        self.trigger = Trigger()
        self._name = resource.offer.resource
        recorder.expect_allocations(self._name)
        self._nvidias_socket = resource.offer.socket(registrar.socket)
        self._first_socket_number = int(resource.settings.own_plugin_sockets)
        self._socket_number = self._first_socket_number
        self.service = self._new_service()
        self._warnings = LogOnce(log)
        self._waits_for_mps = False

    @property
    def problem(self) -> str:
        """Why the kubelet is not watching this resource, or an empty string if it is."""
        if self.service.is_watched:
            return ""
        if self._waits_for_mps:
            return f"{self._name} waits for its MPS control daemon, which the chart runs with mps.daemon=true"
        return self._warnings.text or f"{self._name} is not registered with the kubelet yet"

    async def run(self) -> None:
        if self.resource.needs_mps:
            self._waits_for_mps = True
            await mps.wait_for_daemon(self._name)
            self._waits_for_mps = False
        backoff = Backoff(0.02, 0.5)
        kubelet = None
        while True:
            while obstacle := self._obstacle():
                self._report(obstacle)
                await self.trigger.wait(_WAITING_POLL_SECONDS)
            started = time.monotonic()
            earlier = kubelet
            kubelet = self._registrar.current_kubelet()
            if kubelet != earlier:
                self._socket_number = self._first_socket_number
            try:
                await self._serve(kubelet)
            except SetupError as error:
                self._report(str(error))
            except grpc.aio.AioRpcError as error:
                self._report(f"the kubelet did not register {self._name}: {error.details()}")
                if "already connected" in (error.details() or ""):
                    self._use_next_socket_name()
            # Retry at once for a new kubelet, or after a connection that lasted. Otherwise back off.
            if identity(self._registrar.socket) != kubelet or time.monotonic() - started > 1:
                backoff.reset()
            else:
                await backoff.sleep()

    @property
    def _socket(self) -> Path:
        return self.resource.offer.socket(self._registrar.socket, self._socket_number)

    def _new_service(self) -> PluginService:
        return PluginService(lambda: self.resource, self._recorder, self.trigger.fire)

    def _obstacle(self) -> str:
        """Returns why the endpoint cannot register now, or an empty string."""
        if taken := next(filter(is_served, (self._nvidias_socket, self._socket)), None):
            return f"another device plugin serves {taken}; waiting until it is removed from this node"
        kubelet = self._registrar.socket
        if not is_served(kubelet):
            return f"{self._name} waits for the kubelet at {kubelet}; start it, or set --kubelet-socket"
        return ""

    def _report(self, problem: str) -> None:
        self._warnings.update([problem])

    def _use_next_socket_name(self) -> None:
        held = self._socket
        self._socket_number = self._socket_number % OWN_SOCKETS + 1
        self._registrar.wedged_resources.add(self._name)
        log.warning(
            "The kubelet has not let go of a plugin of %s, so %s is used instead of %s. Restart the kubelet before "
            "this plugin is removed, or it may go on offering the devices and take no other plugin",
            self._name,
            self._socket.name,
            held.name,
        )

    async def _serve(self, kubelet: Identity | None) -> None:
        """Serves and registers the socket, and returns when it must be registered again."""
        if not await self._registrar.wait_until_disconnected(self._name):
            self._use_next_socket_name()
        if self._obstacle():
            return
        service = self._new_service()
        self.service = service
        try:
            async with listening(service.grpc_server(), self._socket, 0o660) as bound:
                with self._competing_plugins.ignoring(bound):
                    try:
                        await self._stay_registered(bound, kubelet)
                    finally:
                        service.end()
        finally:
            if service.was_called_back or service.last_list is not None:
                self._registrar.note_disconnect(self._name, service.healthy_since)
            if is_served(self._nvidias_socket):
                await uninterrupted(self._registrar.hand_over(self._name, self._nvidias_socket, self.resource.options))

    async def _stay_registered(self, bound: Identity, kubelet: Identity | None) -> None:
        service = self.service
        socket = self._socket
        await self._registrar.register(self._name, socket, self.resource.options, _REGISTER_SECONDS)
        stream_within = _FIRST_STREAM_SECONDS if service.was_called_back else _NO_CALLBACK_STREAM_SECONDS
        self._warnings.clear()
        stream_due = time.monotonic() + stream_within
        log.info("Registered %s with the kubelet: %d devices", self._name, len(self.resource.offer.ids))
        while not service.is_over and (identity(socket), identity(self._registrar.socket)) == (bound, kubelet):
            if not service.is_watched and time.monotonic() > stream_due:
                self._report(f"the kubelet answered the registration of {self._name}, and did not watch it")
                if not service.was_called_back:
                    self._use_next_socket_name()
                return
            await self.trigger.wait(_REGISTERED_POLL_SECONDS)
