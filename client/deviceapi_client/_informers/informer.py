"""A cache of one kind that follows the server.

What its readers can rely on:

- Each object goes through the server's states in order. It may skip some, and never goes back.
- The cache is at least as new as the change that a handler is given.
- Objects are told apart by uid: one that was deleted and made again is a deletion, then an addition.
- A relist says nothing of the objects that did not change.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from deviceapi.clock import Clock
from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi.keys import ObjectKey
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi_client._informers.broadcaster import Broadcaster
from deviceapi_client._informers.cache import Change, Form
from deviceapi_client._informers.lister import Lister
from deviceapi_client._informers.restartable import RestartableInformer
from deviceapi_client._statistics import InformerStatistics
from deviceapi_client._transport import own_writes
from deviceapi_client._transport.collection import Collection
from deviceapi_client._transport.connection import Connected
from deviceapi_client._watches.reflector import Reflector

T = TypeVar("T", bound=Object)


def _as_bytes(collection: Collection[T]) -> Form[T]:
    """Stores objects serialized, which takes a fifth of the memory, and gives the garbage collector nothing to scan."""
    message = collection.kind.message
    convert = collection.cls._from_wire
    return Form(message.SerializeToString, message.FromString, lambda data: convert(message.FromString(data)))


class Informer(Broadcaster[T], Connected):
    """An informer shares one list and watch among all its handlers and readers. An `InformerFactory` runs it."""

    def __init__(
        self, collection: Collection[T], selector: Selector, resync_period: float | None, stall_timeout: float
    ) -> None:
        Broadcaster.__init__(self, collection.kind.plural, _as_bytes(collection))
        Connected.__init__(self, collection.connection)
        self._collection = collection
        self._selector = selector
        self._resync_period = resync_period
        self._stall_timeout = stall_timeout
        self._reflector = self._new_reflector()
        self._change_waiters: list[asyncio.Event] = []
        self.lister: Lister[T] = Lister(self._cache, self._select, self._unseen_writes, collection.namespace)
        """Reads the cache."""

    @property
    def connected(self) -> bool:
        """Whether its watch is open and the server is heard from."""
        return self._reflector.connected

    @property
    def staleness(self) -> float:
        """Seconds since the server last sent anything. If idle, it sends a bookmark three times per stall timeout."""
        return time.monotonic() - self._reflector.heard_at

    @property
    def resource_version(self) -> str:
        """The version of the store that the cache reflects."""
        return self._reflector.version

    def statistics(self) -> InformerStatistics:
        """Returns a snapshot of the informer's state."""
        return InformerStatistics(
            kind=self._collection.kind.name,
            api_version=self._collection.kind.api_version,
            namespace=self._collection.namespace,
            label_selector=self._selector.labels,
            field_selector=self._selector.fields,
            connected=self.connected,
            problem=self._reflector.problem,
            staleness=self.staleness,
            resource_version=self.resource_version,
            objects=len(self._cache.objects),
            backlog=self._backlog,
            lists=self._reflector.lists,
        )

    def _new_reflector(self) -> Reflector[T]:
        return Reflector(self._collection, self._selector, self._cache, self._stall_timeout)

    def _select(self, labels: str, fields: str) -> Callable[[T], bool]:
        return Selector(self._collection.kind, labels, fields).matches

    def _unseen_writes(self) -> dict[ObjectKey, bytes | None]:
        raise NotImplementedError


class SharedInformer(Informer[T], RestartableInformer[T]):
    """This subclass adds the methods that factories and controllers need, and keeps them out of the public class."""

    _reflector: Reflector[T]

    def lacks(self, write: own_writes.Write) -> bool:
        """Returns whether the write is to this informer's kind, and the cache does not reflect it yet."""
        if write.connection is not self._connection or type(write.obj) is not self._collection.cls:
            return False
        if write.time < self._reflector.listed_at:
            return False
        cached = self._cache.objects.get(write.obj.key)
        is_still_there = (
            write.deleted
            and cached is not None
            and self._cache.form.unpack(cached).metadata.uid == write.obj.metadata.uid
        )
        return is_still_there or revision_of(self._reflector.version) < revision_of(write.obj.metadata.resource_version)

    async def catch_up(self, key: ObjectKey, timeout: float) -> None:
        """Returns once the cache has the running controller's last write to the object, or the time is up."""
        deadline = time.monotonic() + timeout
        while key in self._unseen_writes() and (left := deadline - time.monotonic()) > 0:
            waiter = asyncio.Event()
            self._change_waiters.append(waiter)
            try:
                await Clock().wait(waiter, left)
            finally:
                self._change_waiters.remove(waiter)

    def _broadcast(self, change: Change) -> None:
        super()._broadcast(change)
        for waiter in self._change_waiters:
            waiter.set()

    def _unseen_writes(self) -> dict[ObjectKey, bytes | None]:
        """Returns the running controller's writes that the cache lacks. None stands for an object that should go."""
        unseen: dict[ObjectKey, bytes | None] = {}
        for write in filter(self.lacks, own_writes.recorded()):
            key = write.obj.key
            is_selected = self._collection.namespace in ("", key.namespace) and self._selector.matches(write.obj)
            if is_selected and not write.deleted:
                unseen[key] = bytes(write.obj)
            elif key in self._cache.objects:
                unseen[key] = None
        return unseen
