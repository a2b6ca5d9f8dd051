"""Reads from an informer's cache."""

import builtins
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

from deviceapi.internal.runtime.arguments import check_text, not_a_key, wrong_type
from deviceapi.keys import DEFAULT_NAMESPACE, ObjectKey
from deviceapi_client._informers.cache import Cache

T = TypeVar("T")


class Lister(Generic[T]):
    """A lister reads an informer's cache, with no I/O. Every object is a copy, and yours to change.

    Inside a reconcile, it also shows the controller's own writes that the cache does not have yet. Reading before the
    informer has synced raises RuntimeError, because an empty answer would be mistaken for the truth.
    """

    def __init__(
        self,
        cache: Cache[T],
        select: Callable[[str, str], Callable[[T], bool]],
        unseen_writes: Callable[[], Mapping[ObjectKey, Any]],
        namespace: str,
    ) -> None:
        self._cache = cache
        self._select = select
        self._unseen_writes = unseen_writes
        self._namespace = namespace or DEFAULT_NAMESPACE

    def get(self, name: str | ObjectKey) -> T | None:
        """Returns the object, or None. A bare name is looked up in the informer's namespace, or else in default."""
        if isinstance(name, ObjectKey):
            key = name
        elif isinstance(name, str):
            key = ObjectKey(name, self._namespace)
        else:
            raise not_a_key("name", name)
        found = self._overlay().get(key, self._cache.objects.get(key))
        return None if found is None else self._cache.form.hand_out(found)

    def list(self, *, label_selector: str = "", field_selector: str = "", namespace: str = "") -> builtins.list[T]:
        """Returns the selected objects, ordered by namespace and name."""
        check_text("namespace", namespace)
        matches = self._select(label_selector, field_selector)
        objects = {**self._cache.objects, **self._overlay()}
        return self._copies(
            {
                key: obj
                for key, obj in objects.items()
                if obj is not None and namespace in ("", key.namespace) and matches(self._cache.form.unpack(obj))
            }
        )

    def by_index(self, name: str, value: str) -> builtins.list[T]:
        """Returns the objects for which the indexer `name` gave `value`."""
        check_text("name", name)
        index = self._cache.indexes.get(name)
        if index is None:
            raise KeyError(f"there is no indexer called {name!r}; add it with the informer's add_indexer")
        # An indexer may return any hashable value, such as a key or a number, but never a whole object.
        if not isinstance(value, Hashable):
            raise wrong_type("value", value, "a str that the indexer gives")
        overlay = self._overlay()
        found = {key: self._cache.objects[key] for key in index.keys.get(value, ()) if key not in overlay}
        found |= {
            key: obj
            for key, obj in overlay.items()
            if obj is not None and value in index.values_of(self._cache.form.hand_out(obj))
        }
        return self._copies(found)

    def _overlay(self) -> Mapping[ObjectKey, Any]:
        """Returns the controller's writes that the cache lacks, packed, with None for an object that has gone."""
        if not self._cache.has_synced:
            raise RuntimeError("the informer has not synced yet; await its wait_for_sync() before reading")
        return self._unseen_writes()

    def _copies(self, objects: Mapping[ObjectKey, Any]) -> builtins.list[T]:
        keys = sorted(objects, key=lambda key: (key.namespace, key.name))
        return [self._cache.form.hand_out(objects[key]) for key in keys]
