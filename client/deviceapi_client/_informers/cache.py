"""An informer's objects and indexes. What is in here is never changed in place, and never handed out uncopied."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from deviceapi.keys import ObjectKey, key_of

log = logging.getLogger("deviceapi_client")

T = TypeVar("T")


class Change(NamedTuple):
    """Of an object as its cache keeps it."""

    key: ObjectKey
    old: Any
    """None for an addition. For a deletion, the last state."""
    new: Any


class Form(NamedTuple, Generic[T]):
    """How a cache keeps the objects that its server sends."""

    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]
    """Back to what was sent, which is only to be looked at."""
    hand_out: Callable[[Any], T]
    """A new object from what is kept."""


@dataclass
class Index(Generic[T]):
    name: str
    function: Callable[[T], Iterable[str]]
    keys: dict[str, dict[ObjectKey, None]] = field(default_factory=dict)
    values: dict[ObjectKey, set[str]] = field(default_factory=dict)

    def values_of(self, obj: T) -> set[str]:
        try:
            values = self.function(obj)
            return {values} if isinstance(values, str) else set(values)
        except Exception:
            log.exception("The indexer %r failed, and %s is left out of it", self.name, key_of(obj))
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
    """A reflector's sink. It tells of a change only once it holds it, and says nothing of what did not change."""

    def __init__(self, form: Form[T], notify: Callable[[Change], None], on_sync: Callable[[], None]) -> None:
        self.form = form
        self._notify = notify
        self._on_sync = on_sync
        self.objects: dict[ObjectKey, Any] = {}
        """Packed."""
        self.indexes: dict[str, Index[T]] = {}
        self.has_synced = False

    def add_index(self, name: str, function: Callable[[T], Iterable[str]]) -> None:
        if name in self.indexes:
            raise ValueError(f"there is already an indexer called {name!r}")
        self.indexes[name] = index = Index(name, function)
        for key, kept in self.objects.items():
            index.update(key, self.form.hand_out(kept))

    def empty(self, indexes_to_keep: Collection[str]) -> None:
        """Tells nobody."""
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
        kept = self.objects.get(key := key_of(obj))
        if kept is not None:
            old = self.form.unpack(kept)
            if old.metadata.uid != obj.metadata.uid:
                self.delete(old)
                kept = None
            # Not by version alone: NVIDIA's example server gives two states the same one.
            elif old.metadata.resource_version == obj.metadata.resource_version and old == obj:
                return
        self.objects[key] = new = self.form.pack(obj)
        for index in self.indexes.values():
            index.update(key, self.form.hand_out(new))
        self._notify(Change(key, kept, new))

    def delete(self, obj: Any) -> None:
        if self.objects.pop(key := key_of(obj), None) is not None:
            for index in self.indexes.values():
                index.update(key, None)
            self._notify(Change(key, self.form.pack(obj), None))
