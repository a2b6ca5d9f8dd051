"""Builds the gRPC server for a Service, with the standard health and reflection services."""

import functools
from collections.abc import AsyncGenerator, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from deviceapi.runtime import POOL
from deviceapi.wire.device_v1alpha1 import CheckList
from deviceapi_server.api.admission import Admission
from deviceapi_server.api.catalog import Catalog
from deviceapi_server.api.reflection import Reflection
from deviceapi_server.api.service import Service
from deviceapi_server.api.socket_quota import Limits, Use
from deviceapi_server.system import grpc_handlers
from deviceapi_server.system.descriptors import connections_per_socket

_DIAGNOSTICS = "nvidia.nvsentinel.v1alpha1.DiagnosticsService"
_DISCOVERY = "nvidia.nvsentinel.v1alpha1.DiscoveryService"
_OPTIONS = (
    # Go clients ping every few seconds, even with no stream open, and gRPC's default is to drop them for it.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # Probing would widen every call's window to megabytes, which gRPC would fill before we had seen the call.
    ("grpc.http2.bdp_probe", 0),
    # Overload protection counts calls that have just ended, and so refuses clients that keep to the limit.
    ("grpc.http.overload_protection", 0),
)

for _module in (health_pb2, reflection_pb2):
    POOL.AddSerializedFile(_module.DESCRIPTOR.serialized_pb)


def _options(limits: Limits) -> dict[str, int]:
    return dict(_OPTIONS) | {
        "grpc.max_allowed_incoming_connections": min(limits.connections, connections_per_socket()),
        "grpc.max_concurrent_streams": limits.calls_per_connection,
        "grpc.max_receive_message_length": limits.request_bytes,
        "grpc.http2.lookahead_bytes": limits.window_bytes,
        # gRPC cancels a call, with no message, if so many wait to be picked up. Our own limit should come first.
        "grpc.server.max_pending_requests": limits.pending_calls,
        "grpc.server.max_pending_requests_hard_limit": limits.pending_calls,
    }


def _handler(service: Service, path: str) -> "grpc.RpcMethodHandler[Any, Any]":
    method = service.methods[path]
    if method.rpc.streams:
        return grpc_handlers.streaming(functools.partial(service.stream, path))
    if method.verb == "list":
        # On the wire a stream of one message is a unary answer, and only a stream tells us when it has been taken.
        return grpc_handlers.streaming(functools.partial(service.list, path))
    return grpc_handlers.unary(functools.partial(service.call, path))


class _Handlers(grpc.GenericRpcHandler):
    """This looks up the handler at each call, since kinds are added and removed while the server runs."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._known: dict[tuple[str, str], grpc.RpcMethodHandler[Any, Any]] = {}

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        path = handler_call_details.method
        method = self._service.methods.get(path)
        if method is None:
            return None
        slot = (path, method.verb)
        if slot not in self._known:
            self._known[slot] = _handler(self._service, path)
        return self._known[slot]


class _Health(health.aio.HealthServicer):
    """This health service reports each kind's service as SERVING while the kind is in the catalog."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__()
        self._catalog = catalog
        self._names = set[str]()

    async def Check(self, request: Any, context: Any) -> Any:
        await self._catch_up()
        return await super().Check(request, context)

    async def Watch(self, request: Any, context: Any) -> None:
        await self._catch_up()
        await super().Watch(request, context)

    async def _catch_up(self) -> None:
        status = health_pb2.HealthCheckResponse
        earlier = self._names
        names = {"", *(kind.service for kind in self._catalog.kinds.values())}
        self._names = names
        for name in names ^ earlier:
            await self.set(name, status.SERVING if name in names else status.NOT_SERVING)


async def grpc_server(
    service: Service, catalog: Catalog, check_list: Callable[[], CheckList], on_overrun: Callable[[], None]
) -> grpc.aio.Server:
    async def run_checks(_: bytes) -> bytes:
        return check_list().SerializeToString()

    async def list_kinds(_: bytes) -> AsyncGenerator[bytes, None]:
        described = catalog.described()
        async with service.quota.reserve(Use.LISTS, len(described)):
            yield described

    handlers = [
        _Handlers(service),
        grpc.method_handlers_generic_handler(_DIAGNOSTICS, {"RunChecks": grpc_handlers.unary(run_checks)}),
        grpc.method_handlers_generic_handler(_DISCOVERY, {"ListKinds": grpc_handlers.streaming(list_kinds)}),
    ]
    options = list(_options(service.quota.limits).items())
    server = grpc.aio.server(handlers=handlers, interceptors=[Admission(service, on_overrun)], options=options)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(catalog), server)
    others = [_DIAGNOSTICS, _DISCOVERY, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(Reflection(catalog, others), server)  # type: ignore[no-untyped-call]
    return server
