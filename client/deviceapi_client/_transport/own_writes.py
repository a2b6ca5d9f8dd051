"""A controller's recent writes, kept until the informers have them, so that it never reads what it has overwritten."""

import time
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import cachetools

from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi.keys import ObjectKey
from deviceapi.objects import Object
from deviceapi_client._transport.connection import Connection


@dataclass(frozen=True)
class Write:
    connection: Connection
    obj: Any
    """As written. For a deletion, as last seen."""
    deleted: bool
    time: float


class OwnWrites:
    def __init__(self) -> None:
        self.writes: cachetools.LRUCache[tuple[Connection, type, ObjectKey], Write] = cachetools.LRUCache(10_000)

    def forget_seen(self) -> None:
        for slot, write in list(self.writes.items()):
            if not any(informer.lacks(write) for informer in write.connection.informers):
                del self.writes[slot]


current: ContextVar[OwnWrites | None] = ContextVar("own_writes", default=None)
"""Set in a controller's workers, and so in whatever a reconcile starts."""


def are_recorded() -> bool:
    return current.get() is not None


def recorded() -> Iterable[Write]:
    return own.writes.values() if (own := current.get()) else ()


def record(connection: Connection, obj: Object, *, deleted: bool = False) -> None:
    own = current.get()
    if own is None:
        return
    slot = connection, type(obj), obj.key
    # Two workers' answers can arrive in the other order than their writes.
    earlier = revision_of(own.writes[slot].obj.metadata.resource_version) if slot in own.writes else 0
    if earlier <= revision_of(obj.metadata.resource_version):
        own.writes[slot] = Write(connection, obj._copy(), deleted, time.monotonic())
