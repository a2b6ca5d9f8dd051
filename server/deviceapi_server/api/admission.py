"""Decides of each call, before its request is read, whether the socket has room for it.

gRPC's own limit on calls answers RESOURCE_EXHAUSTED, which clients take for a bad request and do not retry. And it
counts no bytes.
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

# Calls wait only behind others of their lane, so that no flood of objects or reads delays a cordon.
_READS = "reads"
_OBJECT_WRITES = "writes of whole objects and patches"
_OTHER_WRITES = "other writes"
_HEALTH = "health watches"
_REFLECTION = "reflection streams"
_REFUSALS = "refusals"
_HEALTH_WATCH = "/grpc.health.v1.Health/Watch"
_OBJECT_VERBS = ("create", "update", "update_status", "patch")


class _Hold:
    """One call's part of a room."""

    def __init__(self, room: ByteSemaphore, size: int) -> None:
        self._room = room
        self._size = size

    def resize(self, size: int) -> None:
        self._room.give_back(self._size - size)
        self._size = size


class Admission(grpc.aio.ServerInterceptor):
    """gRPC runs each call in a task, from here until its peer has taken the answer. A call counts for that long.

    A peer that reads nothing does not take its refusals either, and gRPC cannot hang up on one connection. So past a
    limit of those, `on_overrun` is asked to hang up on them all.
    """

    def __init__(self, service: Service, on_overrun: Callable[[], None]) -> None:
        self._service = service
        self._limits = service.share.limits
        self._on_overrun = on_overrun
        self._calls: Counter[str] = Counter()
        self._most_calls = {_HEALTH: MAX_HEALTH_WATCHES, _REFLECTION: MAX_REFLECTION_STREAMS}
        self._rooms, self._spare_rooms = (
            {lane: ByteSemaphore(self._limits.call_bytes, lane) for lane in (_READS, _OBJECT_WRITES, _OTHER_WRITES)}
            for _ in range(2)
        )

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
            if self._calls[lane] >= (limit := self._most_calls.get(lane, self._limits.calls)):
                raise Unavailable(f"the limit of {limit} {lane} at once on this socket is reached; try again")
            self._count(lane)
            if lane == _REFLECTION:  # It has no one request to wait for.
                return handler
            hold = await self._hold(lane if lane in self._rooms else _READS)
        except ApiError as error:
            self._count_refusal()
            return grpc_handlers.refusing(error)
        if lane in (_OBJECT_WRITES, _OTHER_WRITES):
            current_writer.set(writer_of(str(dict(handler_call_details.invocation_metadata).get("user-agent", ""))))
        return _measured(handler, hold)

    def _lane_of(self, path: str, handler: Any) -> str:
        method = self._service.methods.get(path)
        if method is None:
            return _REFLECTION if handler.request_streaming else _HEALTH if path == _HEALTH_WATCH else _READS
        self._service.check_allowed(method)
        return _READS if method.only_reads else _OBJECT_WRITES if method.verb in _OBJECT_VERBS else _OTHER_WRITES

    async def _hold(self, lane: str) -> _Hold:
        """For the largest request and answer that the call could have.

        A client that is frozen in mid-burst keeps its room. It makes no more calls, so it cannot fill the spare one.
        """
        size = self._limits.request_bytes + MAX_OBJECT_BYTES
        room = self._spare_rooms[lane] if self._rooms[lane].is_stalled_for(size) else self._rooms[lane]
        await room.take(size)
        hold = _Hold(room, size)
        _when_the_call_ends(lambda: hold.resize(0))
        return hold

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


def _measured(handler: Any, hold: _Hold) -> Any:
    """The handler, with the hold cut down to what the call turns out to need. Streams find their own room."""

    async def stream(request: Any, context: grpc_handlers.Context) -> None:
        hold.resize(_size_of(request))
        await handler.unary_stream(request, context)

    async def answer(request: Any, context: grpc_handlers.Context) -> Any:
        hold.resize(_size_of(request) + MAX_OBJECT_BYTES)
        response = await handler.unary_unary(request, context)
        hold.resize(_size_of(request) + _size_of(response))
        return response

    return handler._replace(unary_stream=stream) if handler.response_streaming else handler._replace(unary_unary=answer)


def _size_of(message: Any) -> int:
    """Our handlers deal in bytes, and the health service's in messages."""
    return len(message) if isinstance(message, bytes) else int(message.ByteSize())
