"""Read-your-writes for controllers.

A controller's writes are kept here until its informers have seen them. Listers lay them over the cache, so that a
reconcile never reads a state that it has overwritten.
"""

import time
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import cachetools

from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi.internal.runtime.write_log import DELETED, note_write
from deviceapi.keys import ObjectKey
from deviceapi.objects import Object
from deviceapi_client._transport.connection import Connection


@dataclass(frozen=True)
class Write:
    connection: Connection
    obj: Any
    """The object as it was written. For a deletion, this is its last known state."""
    deleted: bool
    time: float


class OwnWrites:
    """This holds one controller's latest write to each object."""

    def __init__(self) -> None:
        self.writes: cachetools.LRUCache[tuple[Connection, type, ObjectKey], Write] = cachetools.LRUCache(10_000)

    def forget_seen(self) -> None:
        for slot, write in list(self.writes.items()):
            if not any(informer.lacks(write) for informer in write.connection.informers):
                del self.writes[slot]


current: ContextVar[OwnWrites | None] = ContextVar("own_writes", default=None)
"""This is set in a controller's workers, so every task that a reconcile starts inherits it."""


def are_recorded() -> bool:
    return current.get() is not None


def recorded() -> Iterable[Write]:
    own = current.get()
    return own.writes.values() if own else ()


def record(connection: Connection, obj: Object, *, deleted: bool = False) -> None:
    own = current.get()
    if own is None:
        return
    note_write(obj.metadata.name, DELETED if deleted else obj.metadata.resource_version)
    slot = connection, type(obj), obj.key
    # The responses to two workers' writes can arrive out of order, so keep the newer version.
    earlier = revision_of(own.writes[slot].obj.metadata.resource_version) if slot in own.writes else 0
    if earlier <= revision_of(obj.metadata.resource_version):
        own.writes[slot] = Write(connection, obj._copy(), deleted, time.monotonic())
