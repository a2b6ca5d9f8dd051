"""The name by which an object is looked up."""

from typing import Any, NamedTuple

__all__ = ["ObjectKey"]

DEFAULT_NAMESPACE = "default"


class ObjectKey(NamedTuple):
    """A key names one object of a kind. Objects that are not namespaced, such as GPUs, are in "default"."""

    name: str
    namespace: str = DEFAULT_NAMESPACE

    def __str__(self) -> str:
        return self.name if self.namespace == DEFAULT_NAMESPACE else f"{self.namespace}/{self.name}"


def key_of(obj: Any) -> ObjectKey:
    """Returns the key of one of our objects, of its wire message, or of an object of the `kubernetes` package."""
    return ObjectKey(obj.metadata.name, obj.metadata.namespace or DEFAULT_NAMESPACE)
