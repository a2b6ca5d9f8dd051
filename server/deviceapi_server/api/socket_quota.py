"""What the peers of one socket may use of the server. Each socket has its own, so that none can starve another."""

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
"""So much may be unread on each stream, whatever the others do."""


class Limits(NamedTuple):
    socket: str
    watchers: int
    calls_per_connection: int
    """A client keeps further ones waiting on its side."""
    calls: int
    """In each lane of `Admission`, as is `call_bytes`."""
    pending_calls: int
    call_bytes: int
    request_bytes: int
    unread_bytes: int
    """Of lists."""
    other_bytes: int
    """For each other `Use`."""
    large_bytes_per_second: int
    window_bytes: int
    """What a call may send before it is admitted."""


MAIN = Limits(
    socket="main",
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


class Use(enum.StrEnum):
    """Each has a room of its own, so that a list which nobody reads holds up no watch."""

    LISTS = "unread lists"
    SELECTING = "lists that are being selected"
    SNAPSHOTS = "watches that are catching up"
    EVENTS = "unread events"


class SocketQuota:
    def __init__(self, *, read_only: bool) -> None:
        self.is_read_only = read_only
        self.limits = READ_ONLY if read_only else MAIN
        self.pacer = Pacer(rest_to_work=3 if read_only else 1)
        self._rooms = {
            use: ByteSemaphore(self.limits.unread_bytes if use is Use.LISTS else self.limits.other_bytes, use)
            for use in Use
        }
        self._large_answers = asyncio.Lock()
        self._next_large_at = 0.0

    def room_for(self, use: Use, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        """To be held from before an answer is built until the peer has taken it."""
        return self._rooms[use].taken(size) if size > SMALL_BYTES else contextlib.nullcontext()

    async def turn_for_large(self, size: int) -> None:
        """gRPC copies an answer in one piece, on the event loop. That cannot be split up, so it is made rare."""
        async with self._large_answers:
            await asyncio.sleep(self._next_large_at - time.monotonic())
            self._next_large_at = time.monotonic() + size / self.limits.large_bytes_per_second
