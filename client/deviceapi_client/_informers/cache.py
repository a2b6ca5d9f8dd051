"""An informer's objects and indexes. Cached objects are never changed in place, and users get only copies."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from deviceapi.internal.runtime.arguments import as_iterable
from deviceapi.keys import ObjectKey, key_of
from deviceapi_client._failures import report_failure

log = logging.getLogger("deviceapi_client")

T = TypeVar("T")


class Change(NamedTuple):
    """A change holds an object's old and new states, packed as the cache keeps them."""

    key: ObjectKey
    old: Any
    """This is None for an addition, and the last state for a deletion."""
    new: Any
    """This is None for a deletion."""


class Form(NamedTuple, Generic[T]):
    """A form is a cache's codec: it converts between what the server sends, what is stored, and what users get."""

    pack: Callable[[Any], Any]
    """Converts what the server sent to what the cache stores."""
    unpack: Callable[[Any], Any]
    """Converts a stored value back to what the server sent. The result must not be changed."""
    hand_out: Callable[[Any], T]
    """Makes a new object, for a user, from a stored value."""


@dataclass
class Index(Generic[T]):
    """An index maps each value that an indexer function returns to the keys of those objects, and back."""

    name: str
    function: Callable[[T], Iterable[str]]
    keys: dict[str, dict[ObjectKey, None]] = field(default_factory=dict)
    values: dict[ObjectKey, set[str]] = field(default_factory=dict)

    def values_of(self, obj: T) -> set[str]:
        try:
            values = self.function(obj)
            return {values} if isinstance(values, str) else set(as_iterable("its result", values, "strings"))
        except Exception as error:
            log.exception("The indexer %r failed, and %s is left out of it", self.name, key_of(obj))
            report_failure(f"the indexer {self.name!r}, on {key_of(obj)},", error, is_retried=False)
            return set()

    def update(self, key: ObjectKey, obj: T | None) -> None:
        for value in self.values.pop(key, ()):
            del self.keys[value][key]
            if not self.keys[value]:
                del self.keys[value]
        if obj is not None:
            self.values[key] = self.values_of(obj)
            for value in self.values[key]:
                self.keys.setdefault(value, {})[key] = None


class Cache(Generic[T]):
    """The cache is a reflector's sink. It calls `notify` after it stores a change, never for an unchanged object."""

    def __init__(self, form: Form[T], notify: Callable[[Change], None], on_sync: Callable[[], None]) -> None:
        self.form = form
        self._notify = notify
        self._on_sync = on_sync
        self.objects: dict[ObjectKey, Any] = {}
        """The values are packed by `form`."""
        self.indexes: dict[str, Index[T]] = {}
        self.has_synced = False

    def add_index(self, name: str, function: Callable[[T], Iterable[str]]) -> None:
        if name in self.indexes:
            raise ValueError(f"there is already an indexer called {name!r}")
        index = Index(name, function)
        self.indexes[name] = index
        for key, kept in self.objects.items():
            index.update(key, self.form.hand_out(kept))

    def empty(self, indexes_to_keep: Collection[str]) -> None:
        """Forgets every object, without calling `notify`."""
        self.objects = {}
        self.has_synced = False
        self.indexes = {name: Index(name, self.indexes[name].function) for name in indexes_to_keep}

    def replace(self, objects: Sequence[Any]) -> None:
        listed = set(map(key_of, objects))
        for key in [key for key in self.objects if key not in listed]:
            self.delete(self.form.unpack(self.objects[key]))
        for obj in objects:
            self.put(obj)
        self.has_synced = True
        self._on_sync()

    def put(self, obj: Any) -> None:
        key = key_of(obj)
        kept = self.objects.get(key)
        if kept is not None:
            old = self.form.unpack(kept)
            if old.metadata.uid != obj.metadata.uid:
                self.delete(old)
                kept = None
            # Compare the contents too, because NVIDIA's example server can give two states the same version.
            elif old.metadata.resource_version == obj.metadata.resource_version and old == obj:
                return
        new = self.form.pack(obj)
        self.objects[key] = new
        for index in self.indexes.values():
            index.update(key, self.form.hand_out(new))
        self._notify(Change(key, kept, new))

    def delete(self, obj: Any) -> None:
        key = key_of(obj)
        if self.objects.pop(key, None) is not None:
            for index in self.indexes.values():
                index.update(key, None)
            self._notify(Change(key, self.form.pack(obj), None))
