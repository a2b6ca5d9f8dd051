"""Opens and closes gRPC channels to Unix sockets, with the options that all of our programs share."""

import asyncio
import contextlib
import os
import socket
from pathlib import Path
from urllib.parse import quote as percent_encode

import grpc

from deviceapi.internal.runtime.tasks import keeping_cancellation

MAX_RESPONSE_BYTES = 64 * 1024 * 1024

_HANG_UP_SECONDS = 0.25
_CHANNEL_OPTIONS = (
    # By default grpcio sends the escaped path as the authority, which strict servers refuse.
    ("grpc.default_authority", "localhost"),
    # A local server restarts quickly, so the back-off is short. The shared pool would pass it on to new channels.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 400),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
)


def connect_error(path: Path) -> OSError | None:
    """Returns the error of connecting to the socket, or None if something listens there."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(os.fspath(path))
        except BlockingIOError:
            pass  # The backlog is full, so something listens.
        except OSError as error:
            return error
    return None


def grpc_target(path: Path) -> str:
    # gRPC reads a target as a URI, in which '%', '?' and '#' have meanings.
    return f"unix://{percent_encode(os.fsencode(path.absolute()))}"


def dial(path: Path, *options: tuple[str, str | int]) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(grpc_target(path), (*_CHANNEL_OPTIONS, *options))


async def hang_up(channel: grpc.aio.Channel) -> None:
    """Closes a channel on which calls were cancelled, once gRPC has delivered their completions.

    gRPC offers no way to wait for those, and one that outlives its event loop is logged as an error on the next loop.
    So this makes one more call, which queues up behind them, and ignores its result.
    """
    last_call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/grpc.health.v1.Health/Check")
    try:
        with contextlib.suppress(grpc.aio.AioRpcError), keeping_cancellation():
            await last_call(b"", timeout=_HANG_UP_SECONDS)
    finally:
        await channel.close(None)


async def call_once(path: Path, method: str, request: bytes, timeout: float) -> bytes:
    """Makes one call on a channel of its own. That costs little, and no back-off outlives a restart of the peer."""
    with keeping_cancellation():
        async with dial(path) as channel:
            rpc: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
            try:
                return await rpc(request, timeout=timeout)
            except asyncio.CancelledError:
                await hang_up(channel)
                raise
