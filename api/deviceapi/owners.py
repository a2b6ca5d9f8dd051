"""Setting an object's owner references in memory. The server deletes an object once all its owners are gone."""

from deviceapi.errors import Invalid
from deviceapi.keys import DEFAULT_NAMESPACE
from deviceapi.objects import Object
from deviceapi.v1alpha1 import OwnerReference

__all__ = ["set_owner"]


def set_owner(obj: Object, owner: Object) -> None:
    """Adds `owner` to the object's owners. An object with no namespace yet gets its owner's."""
    kind = owner._kind
    metadata = owner.metadata
    if not metadata.uid:
        raise Invalid(f"the owner {metadata.name!r} has no uid; pass it as the server returned it")
    if kind.namespaced:
        namespace = metadata.namespace or DEFAULT_NAMESPACE
        if not obj._kind.namespaced or obj.metadata.namespace not in ("", namespace):
            raise Invalid(f"a {kind.name} can own only objects of its own namespace, {namespace!r}")
        obj.metadata.namespace = namespace
    same = kind.api_version, kind.name, metadata.name
    others = [each for each in obj.metadata.owner_references if (each.api_version, each.kind, each.name) != same]
    reference = OwnerReference(api_version=kind.api_version, kind=kind.name, name=metadata.name, uid=metadata.uid)
    obj.metadata.owner_references = [*others, reference]
