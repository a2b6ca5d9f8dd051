"""Builds gRPC handlers that take and return raw bytes, and turn an ApiError into its status code."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, NoReturn

import grpc

from deviceapi.errors import ApiError

Context = grpc.aio.ServicerContext[bytes, bytes]


def unary(answer: Callable[[bytes], Awaitable[bytes]]) -> "grpc.RpcMethodHandler[Any, Any]":
    async def handle(request: bytes, context: Context) -> bytes:
        try:
            return await answer(request)
        except ApiError as error:
            await _abort(context, error)

    return grpc.unary_unary_rpc_method_handler(handle)


def streaming(answers: Callable[[bytes], AsyncGenerator[bytes, None]]) -> "grpc.RpcMethodHandler[Any, Any]":
    async def handle(request: bytes, context: Context) -> None:
        try:
            # Close the generator ourselves, because gRPC leaves an abandoned one to the garbage collector.
            async with contextlib.aclosing(answers(request)) as responses:
                async for response in responses:
                    await context.write(response)
                    del response  # Free it now, since the next response may be a long time coming.
        except ApiError as error:
            await _abort(context, error)
        except grpc.aio.InternalError:
            pass  # The client went away in the middle of a write.

    return grpc.unary_stream_rpc_method_handler(handle)


def refusing(error: ApiError) -> "grpc.RpcMethodHandler[Any, Any]":
    """Returns a handler that fails any kind of call. It is a stream handler, so it need not wait for a request."""

    async def handle(_: object, context: Context) -> None:
        await _abort(context, error)

    return grpc.stream_stream_rpc_method_handler(handle)


async def _abort(context: Context, error: ApiError) -> NoReturn:
    # Truncate the text: it is sent percent-encoded in a trailer, and clients drop trailers over 8 KiB.
    text = str(error).encode(errors="backslashreplace")[:2000].decode(errors="ignore")
    await context.abort(grpc.StatusCode[error.code], text)
