"""The gRPC transport to a node's server. This is the one place where gRPC's errors are translated into ours."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from typing import Any, Protocol

import grpc

from deviceapi import errors
from deviceapi.internal.runtime.addresses import obstacle
from deviceapi.internal.runtime.sockets import connect_error, dial, hang_up
from deviceapi.internal.runtime.tasks import is_cancelling, keeping_cancellation
from deviceapi_client._transport.interceptors import Call

ERRORS_BY_CODE: dict[str, type[errors.ApiError]] = {
    error.code: error for error in map(vars(errors).__getitem__, errors.__all__)
}
ERRORS_BY_CODE |= {
    "CANCELLED": errors.Unavailable,
    "UNAUTHENTICATED": errors.Forbidden,
    "RESOURCE_EXHAUSTED": errors.Invalid,
}
# NVIDIA's server allows at most one ping every 5 s.
_KEEPALIVE = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_RECONNECT_SECONDS = 1.0
_LONGEST_TIMEOUT = 1e9


class Unreachable(errors.Unavailable):
    """There was no server to send the call to, so it has had no effect."""


class Transport(Protocol):
    """A transport sends a call and returns its serialized responses, from a node's socket or from the cluster."""

    async def unary(self, call: Call) -> bytes: ...

    def stream(self, call: Call) -> AsyncGenerator[bytes, None]: ...

    async def close(self) -> None: ...


class GrpcTransport:
    """This transport has one channel to a Unix socket. It connects at first use, and reconnects after an outage."""

    def __init__(self, path: Path, user_agent: str) -> None:
        self._path = path
        self._channel = dial(path, ("grpc.primary_user_agent", user_agent), *_KEEPALIVE)
        self._methods: dict[str, Any] = {}
        self._streams: set[Any] = set()
        self._may_be_down = True
        self._has_cancelled = False

    async def unary(self, call: Call) -> bytes:
        await self._check_reachable(call)
        if call.method not in self._methods:
            self._methods[call.method] = self._channel.unary_unary(call.method)
        with self._translated(call), keeping_cancellation():
            request = call.request.SerializeToString()
            response: bytes = await self._methods[call.method](request, timeout=_deadline(call), metadata=call.metadata)
            return response

    async def stream(self, call: Call) -> AsyncGenerator[bytes, None]:
        await self._check_reachable(call)
        with self._translated(call):
            request = call.request.SerializeToString()
            method: Any = self._channel.unary_stream(call.method)
            rpc = method(request, timeout=_deadline(call), metadata=tuple(call.metadata))
            self._streams.add(rpc)
            self._has_cancelled = True  # Every stream ends by being cancelled.
            try:
                while (response := await rpc.read()) is not grpc.aio.EOF:
                    yield response
            finally:
                self._streams.discard(rpc)
                rpc.cancel()  # gRPC does not cancel a stream that is merely dropped.

    async def close(self) -> None:
        for rpc in self._streams:
            rpc.cancel()  # Older releases of gRPC leave a read waiting for ever on a closed channel.
        await (hang_up(self._channel) if self._has_cancelled else self._channel.close(None))

    async def _check_reachable(self, call: Call) -> None:
        """Connects to the socket directly, which gives the cause of a failure, and sees a restart before gRPC does."""
        if not self._may_be_down:
            return
        if problem := _obstacle(self._path):
            raise Unreachable(problem)
        if self._channel.get_state() == grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            with contextlib.suppress(TimeoutError), self._translated(call):
                async with asyncio.timeout(min(_RECONNECT_SECONDS, call.timeout or _RECONNECT_SECONDS)):
                    await self._channel.channel_ready()
        self._may_be_down = False

    @contextlib.contextmanager
    def _translated(self, call: Call) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            kind = ERRORS_BY_CODE.get(error.code().name, errors.ApiError)
            message = error.details() or error.code().name
            if kind is errors.Unavailable:
                self._may_be_down = True
                kind = Unreachable if message.startswith("failed to connect to all addresses") else kind
                message = _obstacle(self._path) or message
            elif kind is errors.DeadlineExceeded:
                message = f"the server at {self._path} did not answer {call.verb} within {call.timeout} s"
            elif kind is errors.Unimplemented:
                message = f"the server at {self._path} does not have {call.verb} for {call.kind}: {message}"
            raise kind(message) from None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            # gRPC also raises CancelledError in a task that nobody cancelled, when the channel is closed under it.
            if is_cancelling():
                self._has_cancelled = True
                raise
            raise errors.Unavailable("the clientset was closed during the call") from None


def _deadline(call: Call) -> float | None:
    """Drops a timeout that would overflow gRPC's clock, such as `math.inf`, which gRPC would treat as expired."""
    return None if call.timeout is None or call.timeout > _LONGEST_TIMEOUT else call.timeout


def _obstacle(path: Path) -> str:
    """Says why the socket cannot be reached, or returns "" if it can."""
    error = connect_error(path)
    return obstacle(path, error) if error else ""
