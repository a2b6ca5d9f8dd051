"""Kubernetes' strategic merge patch, which the `kubernetes` package sends by default, for the usual lists."""

from http import HTTPStatus
from typing import Any

from deviceapi.internal.codec.patch import merge
from deviceapi_fake._cluster_store import Document, Refusal

_MERGE_KEYS = {
    "conditions": "type",
    "containers": "name",
    "env": "name",
    "initContainers": "name",
    "ownerReferences": "uid",
    "volumeMounts": "mountPath",
    "volumes": "name",
}
"""The items of these lists are merged by this key. Finalizers are joined, and any other list is replaced."""


def as_merge_patch(old: Document, patch: Document) -> Document:
    """Returns the plain merge patch that does the same to this object."""
    if directive := next((name for name in patch if name.startswith("$")), None):
        raise Refusal(HTTPStatus.BAD_REQUEST, "BadRequest", f"the fake cluster does not know the directive {directive}")
    return {name: _merged_field(name, old.get(name), value) for name, value in patch.items()}


def _merged_field(name: str, old: Any, patch: Any) -> Any:
    if isinstance(patch, dict):
        return as_merge_patch(old or {}, patch)
    if isinstance(patch, list) and name == "finalizers":
        return list(dict.fromkeys([*(old or ()), *patch]))
    if not (isinstance(patch, list) and name in _MERGE_KEYS):
        return patch
    key = _MERGE_KEYS[name]
    items = {item[key]: item for item in old or ()}
    for item in patch:
        if item.get("$patch") == "delete":
            items.pop(item[key], None)
        else:
            before = items.get(item[key], {})
            items[item[key]] = merge(before, as_merge_patch(before, item))
    return list(items.values())
