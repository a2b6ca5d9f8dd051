"""The gRPC services that the kubelet calls on the DRA socket: registration, Prepare and Unprepare, and health."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Awaitable, Callable

import grpc

from deviceapi.clock import Clock
from deviceapi.errors import ApiError, Invalid
from deviceapi.wire import dra_v1 as wire
from deviceapi_server.api.requests import decode
from deviceapi_server.node.model.claims import DRIVER
from deviceapi_server.system import grpc_handlers
from deviceapi_server.system.parts import Recorder

log = logging.getLogger(__name__)

HEALTH_SECONDS = 10.0
_HEALTH_SERVICES = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
# A claim's namespace, name and UID are validated, because they go into a URL and a file name.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}")


class DraService:
    """Decodes the kubelet's calls, and passes them to the callbacks that it is given."""

    def __init__(
        self,
        prepare: Callable[[wire.ClaimName], Awaitable[list[wire.GrantedDevice]]],
        unprepare: Callable[[str], Awaitable[None]],
        health: Callable[[], wire.HealthList],
        recorder: Recorder,
        clock: Clock,
    ) -> None:
        self._prepare = prepare
        self._unprepare = unprepare
        self._health = health
        self._recorder = recorder
        recorder.expect_allocations(DRIVER)
        self._clock = clock
        self._streams: set[asyncio.Event] = set()
        self.registration: wire.RegistrationStatus | None = None
        """The last registration status that the kubelet sent."""
        self.on_registration: Callable[[], None] = lambda: None

    def health_changed(self) -> None:
        for changed in self._streams:
            changed.set()

    def grpc_server(self) -> grpc.aio.Server:
        unary = grpc_handlers.unary
        services = {
            "pluginregistration.Registration": {
                "GetInfo": unary(self._info),
                "NotifyRegistrationStatus": unary(self._on_registration_status),
            },
            "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
                "NodePrepareResources": unary(self._prepare_all),
                "NodeUnprepareResources": unary(self._unprepare_all),
            },
        }
        services |= {
            name: {"NodeWatchResources": grpc_handlers.streaming(self._watch_health)} for name in _HEALTH_SERVICES
        }
        return grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(*service) for service in services.items()]
        )

    async def _info(self, _: bytes) -> bytes:
        versions = ["v1.DRAPlugin", *_HEALTH_SERVICES]
        return wire.PluginInfo(type="DRAPlugin", name=DRIVER, supported_versions=versions).SerializeToString()

    async def _on_registration_status(self, request: bytes) -> bytes:
        status = decode(wire.RegistrationStatus, request)
        self.registration = status
        self.on_registration()
        if status.registered:
            log.info("The kubelet has registered the DRA driver %s", DRIVER)
        else:
            log.warning("The kubelet has refused the DRA driver %s: %s", DRIVER, status.error)
        return b""

    async def _prepare_all(self, request: bytes) -> bytes:
        """Prepares the claims concurrently. One claim's failure does not affect the others."""
        claims = decode(wire.ClaimNames, request).claims
        outcomes = await asyncio.gather(*map(self._prepare_one, claims))
        return wire.Preparations(
            claims={claim.uid: outcome for claim, outcome in zip(claims, outcomes, strict=True)}
        ).SerializeToString()

    async def _prepare_one(self, claim: wire.ClaimName) -> wire.Preparation:
        try:
            if not all(map(_NAME.fullmatch, (claim.namespace, claim.name, claim.uid))):
                raise Invalid("that is not a claim's namespace, name and UID")
            devices = await self._prepare(claim)
        except ApiError as error:
            log.warning("Refused to prepare the claim %s/%s: %s", claim.namespace, claim.name, error)
            self._recorder.allocation(DRIVER, error.code)
            return wire.Preparation(error=str(error))
        self._recorder.allocation(DRIVER, "OK")
        return wire.Preparation(devices=devices)

    async def _unprepare_all(self, request: bytes) -> bytes:
        uids = [claim.uid for claim in decode(wire.ClaimNames, request).claims]
        await asyncio.gather(*map(self._unprepare, filter(_NAME.fullmatch, uids)))
        return wire.Endings(claims={uid: wire.Ending() for uid in uids}).SerializeToString()

    async def _watch_health(self, _: bytes) -> AsyncGenerator[bytes, None]:
        changed = asyncio.Event()
        self._streams.add(changed)
        try:
            while True:
                changed.clear()
                yield self._health().SerializeToString()
                await self._clock.wait(changed, HEALTH_SECONDS)
        finally:
            self._streams.discard(changed)
