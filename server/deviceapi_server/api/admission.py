"""Admission control: decides whether a socket has capacity for a call, before its request is read.

gRPC's own limit on calls will not do. It answers RESOURCE_EXHAUSTED, which clients take for a bad request and do not
retry, and it does not count bytes.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from deviceapi.errors import ApiError, Unavailable
from deviceapi_server.api.byte_semaphore import ByteSemaphore
from deviceapi_server.api.service import Service
from deviceapi_server.api.writers import current_writer, writer_of
from deviceapi_server.store.transaction import MAX_OBJECT_BYTES
from deviceapi_server.system import grpc_handlers

MAX_HEALTH_WATCHES = 256
MAX_REFLECTION_STREAMS = 16
MAX_UNSENT_REFUSALS = 256

# Calls are sorted into these lanes, each with its own limits, so that no flood of objects or reads delays a cordon.
_READS = "reads"
_OBJECT_WRITES = "writes of whole objects and patches"
_OTHER_WRITES = "other writes"
_HEALTH = "health watches"
_REFLECTION = "reflection streams"
_REFUSALS = "refusals"
_HEALTH_WATCH = "/grpc.health.v1.Health/Watch"
_OBJECT_VERBS = ("create", "update", "update_status", "patch")


class _Reservation:
    """This is the number of bytes that one call has acquired from its lane's semaphore."""

    def __init__(self, semaphore: ByteSemaphore, size: int) -> None:
        self._semaphore = semaphore
        self._size = size

    def resize(self, size: int) -> None:
        self._semaphore.release(self._size - size)
        self._size = size


class Admission(grpc.aio.ServerInterceptor):
    """This interceptor limits the calls, and the bytes, that one socket has in flight.

    gRPC runs each call in a task, from here until the client has read the response. A call counts for that long.

    A client that reads nothing does not read its refusals either, and gRPC cannot close a single connection. So when
    too many refusals are unread, this calls `on_overrun`, which closes all of the socket's connections.
    """

    def __init__(self, service: Service, on_overrun: Callable[[], None]) -> None:
        self._service = service
        self._limits = service.quota.limits
        self._on_overrun = on_overrun
        self._calls: Counter[str] = Counter()
        self._max_calls = {_HEALTH: MAX_HEALTH_WATCHES, _REFLECTION: MAX_REFLECTION_STREAMS}
        lanes = (_READS, _OBJECT_WRITES, _OTHER_WRITES)
        self._semaphores = {lane: ByteSemaphore(self._limits.call_bytes, lane) for lane in lanes}
        self._spare_semaphores = {lane: ByteSemaphore(self._limits.call_bytes, lane) for lane in lanes}

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        path = handler_call_details.method
        handler = await continuation(handler_call_details)
        if handler is None:
            self._count_refusal()
            return None
        try:
            lane = self._lane_of(path, handler)
            limit = self._max_calls.get(lane, self._limits.calls)
            if self._calls[lane] >= limit:
                raise Unavailable(f"the limit of {limit} {lane} at once on this socket is reached; try again")
            self._count(lane)
            if lane == _REFLECTION:  # Its requests are a stream, so there is no single one to reserve bytes for.
                return handler
            reservation = await self._reserve(lane if lane in self._semaphores else _READS)
        except ApiError as error:
            self._count_refusal()
            return grpc_handlers.refusing(error)
        if lane in (_OBJECT_WRITES, _OTHER_WRITES):
            current_writer.set(writer_of(str(dict(handler_call_details.invocation_metadata).get("user-agent", ""))))
        return _measured(handler, reservation)

    def _lane_of(self, path: str, handler: Any) -> str:
        method = self._service.methods.get(path)
        if method is None:
            return _REFLECTION if handler.request_streaming else _HEALTH if path == _HEALTH_WATCH else _READS
        self._service.check_allowed(method)
        return _READS if method.only_reads else _OBJECT_WRITES if method.verb in _OBJECT_VERBS else _OTHER_WRITES

    async def _reserve(self, lane: str) -> _Reservation:
        """Reserves bytes for the largest request and response that the call could have.

        A client that freezes in mid-burst keeps its bytes, and may stall the lane. Other calls then use the spare
        semaphore, which the frozen client cannot fill, since it makes no more calls.
        """
        size = self._limits.request_bytes + MAX_OBJECT_BYTES
        semaphore = self._semaphores[lane]
        if semaphore.is_stalled_for(size):
            semaphore = self._spare_semaphores[lane]
        await semaphore.acquire(size)
        reservation = _Reservation(semaphore, size)
        _when_the_call_ends(lambda: reservation.resize(0))
        return reservation

    def _count(self, lane: str) -> None:
        self._calls[lane] += 1
        _when_the_call_ends(lambda: self._calls.subtract([lane]))

    def _count_refusal(self) -> None:
        self._count(_REFUSALS)
        if self._calls[_REFUSALS] > self._limits.calls + MAX_UNSENT_REFUSALS:
            self._on_overrun()


def _when_the_call_ends(callback: Callable[[], None]) -> None:
    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: callback())


def _measured(handler: Any, reservation: _Reservation) -> Any:
    """Wraps the handler to shrink the reservation to the call's real size. Streams reserve for their own responses."""

    async def stream(request: Any, context: grpc_handlers.Context) -> None:
        reservation.resize(_size_of(request))
        await handler.unary_stream(request, context)

    async def answer(request: Any, context: grpc_handlers.Context) -> Any:
        reservation.resize(_size_of(request) + MAX_OBJECT_BYTES)
        response = await handler.unary_unary(request, context)
        reservation.resize(_size_of(request) + _size_of(response))
        return response

    return handler._replace(unary_stream=stream) if handler.response_streaming else handler._replace(unary_unary=answer)


def _size_of(message: Any) -> int:
    """Measures both forms: our handlers take and return bytes, and the health service's use messages."""
    return len(message) if isinstance(message, bytes) else int(message.ByteSize())
