"""gRPC handlers that deal in bytes, and answer an ApiError with its status."""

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
            # gRPC would leave a generator that it abandons for the garbage collector to close.
            async with contextlib.aclosing(answers(request)) as responses:
                async for response in responses:
                    await context.write(response)
                    del response  # The next may be long in coming.
        except ApiError as error:
            await _abort(context, error)
        except grpc.aio.InternalError:
            pass  # The client went away in the middle of a write.

    return grpc.unary_stream_rpc_method_handler(handle)


def refusing(error: ApiError) -> "grpc.RpcMethodHandler[Any, Any]":
    """For a call of any shape. As a stream's, it answers without waiting for a request."""

    async def handle(_: object, context: Context) -> None:
        await _abort(context, error)

    return grpc.stream_stream_rpc_method_handler(handle)


async def _abort(context: Context, error: ApiError) -> NoReturn:
    # Clients drop trailers past 8 KiB, and the text travels percent-encoded.
    text = str(error).encode(errors="backslashreplace")[:2000].decode(errors="ignore")
    await context.abort(grpc.StatusCode[error.code], text)
