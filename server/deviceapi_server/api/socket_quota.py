"""The resources that one socket's clients may use. Each socket has its own quota, so that none can starve another."""

import asyncio
import contextlib
import enum
import time
from typing import NamedTuple

from deviceapi_server.api.byte_semaphore import ByteSemaphore
from deviceapi_server.api.pacer import Pacer

_KIB = 1024
_MIB = 1024 * 1024
SMALL_BYTES = 64 * _KIB
"""A response up to this size needs no reservation, so it is sent whatever other streams hold."""


class Limits(NamedTuple):
    """These are one socket's limits. docs/objects.md says what happens past each."""

    socket: str
    writes: frozenset[str] | None
    """The only verbs that may write, or None for all."""
    connections: int
    rest_to_work: int
    """How much longer a slow read pauses than it has worked."""
    allows_bursts: bool
    """Whether many watchers are woken with no pause, after a quiet spell. Only trusted peers may cause that."""
    watchers: int
    calls_per_connection: int
    """A client queues further calls on its own side."""
    calls: int
    """This and `call_bytes` apply to each lane of `Admission`."""
    pending_calls: int
    call_bytes: int
    request_bytes: int
    unread_bytes: int
    """The limit for `Use.LISTS`."""
    other_bytes: int
    """The limit for each other `Use`."""
    large_bytes_per_second: int
    window_bytes: int
    """The bytes that a client may send for a call before it is admitted."""


MAIN = Limits(
    socket="main",
    writes=None,
    connections=1024,
    rest_to_work=1,
    allows_bursts=True,
    watchers=1024,
    calls_per_connection=2048,
    calls=10_000,
    pending_calls=20_000,
    call_bytes=64 * _MIB,
    request_bytes=4 * _MIB,
    unread_bytes=128 * _MIB,
    other_bytes=64 * _MIB,
    large_bytes_per_second=128 * _MIB,
    window_bytes=16 * _KIB,
)
READ_ONLY = Limits(
    socket="read-only",
    writes=frozenset(),
    connections=1024,
    rest_to_work=3,
    allows_bursts=False,
    watchers=256,
    calls_per_connection=320,
    calls=512,
    pending_calls=1536,
    call_bytes=4 * _MIB,
    request_bytes=64 * _KIB,
    unread_bytes=36 * _MIB,
    other_bytes=4 * _MIB,
    large_bytes_per_second=8 * _MIB,
    window_bytes=1 * _KIB,
)
TENANT = READ_ONLY._replace(
    socket="pod",
    writes=frozenset({"add_event"}),
    connections=128,
    watchers=96,
    calls_per_connection=32,
    calls=128,
    pending_calls=512,
    call_bytes=1 * _MIB,
    request_bytes=4 * _KIB,
    unread_bytes=1 * _MIB,
    other_bytes=1 * _MIB,
)


class Use(enum.StrEnum):
    """This says what memory is reserved for. Each use has its own semaphore, so an unread list blocks no watch."""

    LISTS = "unread lists"
    SELECTING = "lists that are being selected"
    SNAPSHOTS = "watches that are catching up"
    EVENTS = "unread events"


class SocketQuota:
    """A quota holds one socket's limits, and the semaphores and the pacer that enforce them on reads."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pacer = Pacer(rest_to_work=limits.rest_to_work, allows_bursts=limits.allows_bursts)
        self._semaphores = {
            use: ByteSemaphore(self.limits.unread_bytes if use is Use.LISTS else self.limits.other_bytes, use)
            for use in Use
        }
        self._large_answers = asyncio.Lock()
        self._next_large_at = 0.0

    def reserve(self, use: Use, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        """Reserves `size` bytes. Hold the reservation from before a response is built until the client has read it."""
        return self._semaphores[use].acquired(size) if size > SMALL_BYTES else contextlib.nullcontext()

    async def wait_to_send_large(self, size: int) -> None:
        """Rate-limits large responses, because gRPC copies each in one piece, which blocks the event loop."""
        async with self._large_answers:
            await asyncio.sleep(self._next_large_at - time.monotonic())
            self._next_large_at = time.monotonic() + size / self.limits.large_bytes_per_second
