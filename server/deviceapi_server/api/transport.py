"""A Service as a gRPC server, with the standard health and reflection services."""

import functools
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from deviceapi.runtime import POOL, add_file
from deviceapi.wire.device_v1alpha1 import CheckList
from deviceapi_server.api.admission import Admission
from deviceapi_server.api.service import Service
from deviceapi_server.api.share import Limits
from deviceapi_server.system import grpc_handlers
from deviceapi_server.system.descriptors import connections_per_socket

_DIAGNOSTICS = "nvidia.nvsentinel.v1alpha1.DiagnosticsService"
_OPTIONS = (
    # Go clients ping every few seconds, even with no stream open, and gRPC's default is to drop them for it.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # Probing would widen every call's window to megabytes, which gRPC would fill before we had seen the call.
    ("grpc.http2.bdp_probe", 0),
    # With it, gRPC refuses calls of a client that keeps to the limit, by counting those that have only just ended.
    ("grpc.http.overload_protection", 0),
)

for _module in (health_pb2, reflection_pb2):
    add_file(_module.DESCRIPTOR.serialized_pb)


def _options(limits: Limits) -> dict[str, int]:
    return dict(_OPTIONS) | {
        "grpc.max_allowed_incoming_connections": connections_per_socket(),
        "grpc.max_concurrent_streams": limits.calls_per_connection,
        "grpc.max_receive_message_length": limits.request_bytes,
        "grpc.http2.lookahead_bytes": limits.window_bytes,
        # gRPC cancels a call, with no message, if so many wait to be picked up. Our own limit should come first.
        "grpc.server.max_pending_requests": limits.pending_calls,
        "grpc.server.max_pending_requests_hard_limit": limits.pending_calls,
    }


def _handler(service: Service, path: str) -> "grpc.RpcMethodHandler[Any, Any]":
    if (method := service.methods[path]).rpc.streams:
        return grpc_handlers.streaming(functools.partial(service.stream, path))
    if method.verb == "list":
        # On the wire a stream of one message is a unary answer, and only a stream tells us when it has been taken.
        return grpc_handlers.streaming(functools.partial(service.list, path))
    return grpc_handlers.unary(functools.partial(service.call, path))


async def grpc_server(
    service: Service, check_list: Callable[[], CheckList], on_overrun: Callable[[], None]
) -> grpc.aio.Server:
    async def run_checks(_: bytes) -> bytes:
        return check_list().SerializeToString()

    diagnostics = grpc.method_handlers_generic_handler(_DIAGNOSTICS, {"RunChecks": grpc_handlers.unary(run_checks)})
    options = list(_options(service.share.limits).items())
    server = grpc.aio.server(handlers=[diagnostics], interceptors=[Admission(service, on_overrun)], options=options)
    names = sorted({method.rpc.service for method in service.methods.values()})
    for name in names:
        handlers = {
            method.rpc.name: _handler(service, path)
            for path, method in service.methods.items()
            if method.rpc.service == name
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])

    checks = health.aio.HealthServicer()
    for name in ("", *names):
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [*names, _DIAGNOSTICS, health.SERVICE_NAME, reflection.SERVICE_NAME], server, POOL
    )
    return server
