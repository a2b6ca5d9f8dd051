"""The committed objects of one kind."""

import bisect
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi.keys import ObjectKey
from deviceapi.runtime import Kind
from deviceapi_server.store.history import Event, History

_BY_NAMESPACE_AND_NAME = attrgetter("namespace", "name")


class Table:
    """Holds one kind's objects encoded.

    Readers are sent those bytes, and whoever parses them gets a copy of their own.
    """

    def __init__(self, kind: Kind, objects: dict[ObjectKey, bytes], revision: int) -> None:
        self.kind = kind
        self.objects = dict(sorted(objects.items(), key=lambda entry: self._revision_of(entry[1])))
        """In the order of their resource versions."""
        self.sorted_keys = sorted(objects, key=_BY_NAMESPACE_AND_NAME)
        self.bytes = sum(map(len, objects.values()))
        self.history = History(revision)
        self._listeners: list[Callable[[Event], None]] = []

    def subscribe(self, listener: Callable[[Event], None]) -> None:
        """Calls the listener with each committed change, before any watcher gets it."""
        self._listeners.append(listener)

    def unsubscribe(self, listener: Callable[[Event], None]) -> None:
        self._listeners.remove(listener)

    def get(self, key: ObjectKey) -> Any | None:
        data = self.objects.get(key)
        return None if data is None else self.kind.message.FromString(data)

    def apply(self, event: Event) -> None:
        self.bytes -= len(event.previous or b"")
        if self.objects.pop(event.key, None) is None:
            bisect.insort(self.sorted_keys, event.key, key=_BY_NAMESPACE_AND_NAME)
        if event.deleted:
            place = bisect.bisect_left(self.sorted_keys, _BY_NAMESPACE_AND_NAME(event.key), key=_BY_NAMESPACE_AND_NAME)
            del self.sorted_keys[place]
        else:
            self.objects[event.key] = event.data
            self.bytes += len(event.data)
        for listener in self._listeners:
            listener(event)
        self.history.append(event)

    def _revision_of(self, data: bytes) -> int:
        return revision_of(self.kind.message.FromString(data).metadata.resource_version)
