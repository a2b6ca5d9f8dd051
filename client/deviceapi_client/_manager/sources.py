"""Turns a reconciler's options into its informers and key functions, for our kinds and Kubernetes' alike."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from deviceapi.internal.runtime.arguments import check_plain_function
from deviceapi.keys import DEFAULT_NAMESPACE, ObjectKey, key_of
from deviceapi.objects import Object
from deviceapi.runtime import Kind
from deviceapi.selectors import Selector, matches_labels
from deviceapi_client._kubernetes.kinds import KubernetesKind, KubernetesObject

Keys = Callable[[Any], Iterable[ObjectKey | str | Object | KubernetesObject]]
"""Says what to reconcile when an object changes: keys, names, or the objects themselves."""


def kind_of(cls: object, argument: str) -> Kind | KubernetesKind:
    """Raises TypeError, which names the argument, if the class is not that of a kind."""
    if isinstance(cls, type) and issubclass(cls, Object):
        return cls._kind
    return KubernetesKind.of(cls, argument)


def selection_test(kind: Kind | KubernetesKind, labels: str, fields: str) -> Callable[[Any], bool]:
    """Returns a function that tells whether the selectors match an object."""
    if isinstance(kind, Kind):
        return Selector(kind, labels, fields).matches
    if fields:  # Only the API server knows what a field selector means for each of its kinds.
        raise ValueError(f"a reconciler of {kind.name} with a finalizer takes no field_selector; select by labels")
    return lambda obj: matches_labels(labels, obj.metadata.labels or {})


def owners_among(kind: Kind | KubernetesKind) -> Callable[[Any], Iterator[ObjectKey]]:
    """Returns a key function that maps an object to its owners of this kind, in any of its versions."""

    def keys(dependent: Any) -> Iterator[ObjectKey]:
        namespace = key_of(dependent).namespace if kind.namespaced else DEFAULT_NAMESPACE
        for owner in dependent.metadata.owner_references or ():
            if (_group_of(owner.api_version), owner.kind) == (_group_of(kind.api_version), kind.name):
                yield ObjectKey(owner.name, namespace)

    return keys


def _group_of(api_version: str) -> str:
    return api_version.rpartition("/")[0]


def as_key_function(keys: Keys, namespace: str) -> Callable[[Any], list[ObjectKey]]:
    """Returns a function that gives only keys. A string is NAMESPACE/NAME, or a bare name in this namespace."""
    check_plain_function("each function in watches", keys, "obj")

    def only_keys(obj: Any) -> list[ObjectKey]:
        found = keys(obj)
        if isinstance(found, str | ObjectKey) or not isinstance(found, Iterable):
            raise TypeError(f"a function in watches must return a list of keys, not {type(found).__name__}")
        return [as_key(each, namespace) for each in found]

    return only_keys


def as_key(named: ObjectKey | str | Object | KubernetesObject, namespace: str = DEFAULT_NAMESPACE) -> ObjectKey:
    if isinstance(named, str):
        own_namespace, _, name = named.rpartition("/")
        return ObjectKey(name, own_namespace or namespace)
    return named if isinstance(named, ObjectKey) else key_of(named)
