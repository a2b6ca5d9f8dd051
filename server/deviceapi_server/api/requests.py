"""Parses the fields that requests share, from clients of either layout of NVIDIA's API."""

import re
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from deviceapi.errors import Invalid
from deviceapi.internal.codec.names import check_name, check_namespace
from deviceapi.internal.fleet.mirror_fields import NODE_NAME
from deviceapi.internal.fleet.mirrors import GPU_KINDS
from deviceapi.internal.runtime.text import quote
from deviceapi.keys import DEFAULT_NAMESPACE, ObjectKey
from deviceapi.runtime import Kind
from deviceapi.selectors import Selector
from deviceapi.wire.device_v1alpha1 import FirstLayoutOptions

MAX_SELECTOR_TERMS = 256


def decode(message: type[Any], data: bytes) -> Any:
    try:
        return message.FromString(data)
    except DecodeError:
        raise Invalid(f"the request is not a valid {message.DESCRIPTOR.name}") from None


def upgrade_layout(request: Any) -> None:
    """Rewrites a request from a client of NVIDIA's first layout, in place.

    That layout has its options in the field where the namespace now is. They start with a byte that no namespace does.
    """
    if request.namespace.startswith(("\x0a", "\x12")):
        options = decode(FirstLayoutOptions, request.namespace.encode())
        request.namespace = options.namespace
        request.opts.resource_version = options.resource_version


def key_of(named: Any, prefix: str = "") -> ObjectKey:
    """Validates and returns the key in a request, or in an object's metadata."""
    check_name(named.name, f"{prefix}name")
    if named.namespace:
        check_namespace(named.namespace, f"{prefix}namespace")
    return ObjectKey(named.name, named.namespace or DEFAULT_NAMESPACE)


def revision_of(version: str) -> int:
    if version and not re.fullmatch(r"[0-9]{1,20}", version):
        raise Invalid(f"resource_version: {quote(version)} is not one that a list or an object gave")
    return int(version or 0)


class Scope(NamedTuple):
    """A scope is the set of objects that a list or watch selects."""

    kind: Kind
    namespace: str
    selector: Selector

    @classmethod
    def of(cls, kind: Kind, request: Any) -> "Scope":
        if request.namespace:
            check_namespace(request.namespace, "namespace")
        labels = request.opts.label_selector
        fields = request.opts.field_selector
        terms = max(labels.count(","), fields.count(",")) + 1
        if terms > MAX_SELECTOR_TERMS:
            raise Invalid(f"a selector has {terms} terms and values; the limit is {MAX_SELECTOR_TERMS}")
        selector = Selector(kind, labels, fields)
        if kind.mirrored and kind not in GPU_KINDS and NODE_NAME in selector.paths:
            raise Invalid(f"a {kind.name} has {NODE_NAME} only in a cluster; here, all are of this node")
        return cls(kind, request.namespace, selector)

    def contains(self, key: ObjectKey, data: bytes) -> bool:
        if self.namespace and key.namespace != self.namespace:
            return False
        return self.selector.selects_all or self.selector.matches(self.kind.message.FromString(data))
