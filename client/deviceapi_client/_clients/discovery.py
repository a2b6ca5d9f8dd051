"""Asks for the descriptors of users' kinds, and builds object classes from them at run time."""

import functools
from types import SimpleNamespace
from typing import Any, Self

from deviceapi.errors import Unimplemented
from deviceapi.internal.codec.kind_sets import load_kinds
from deviceapi.objects import Object
from deviceapi.runtime import Kind
from deviceapi.v1alpha1 import ListMeta, ObjectMeta
from deviceapi.wire.device_v1alpha1 import KindSet, KindSets, ListKindsRequest
from deviceapi_client._transport.connection import LIST_KINDS, Connection
from deviceapi_client._transport.interceptors import Call


async def discover_kinds(connection: Connection, timeout: float | None) -> list[type[Object]]:
    timeout = connection.timeout if timeout is None else timeout
    call = Call(
        kind="the server", verb="kinds", name="", method=LIST_KINDS, request=ListKindsRequest(), timeout=timeout
    )
    try:
        answer = KindSets.FromString(await connection.transport().unary(call))
    except Unimplemented:  # NVIDIA's servers have no kinds of users.
        return []
    return [cls for each in answer.sets for cls in _classes_of(each.SerializeToString(deterministic=True))]


@functools.lru_cache(128)
def _classes_of(kind_set: bytes) -> list[type[Object]]:
    """It is cached, so that a kind keeps its class for as long as its descriptors stay the same."""
    return list(map(_class_of, load_kinds(KindSet.FromString(kind_set))))


class _Reflected(Object):
    """An object without generated code. Its metadata is a normal `ObjectMeta`, and its other fields stay protobuf."""

    @classmethod
    def _from_wire(cls, wire: Any) -> Self:
        obj = object.__new__(cls)
        vars(obj).update({field.name: getattr(wire, field.name) for field in wire.DESCRIPTOR.fields})
        vars(obj).update(metadata=ObjectMeta.parse(wire.metadata.SerializeToString()), _wire=wire)
        return obj

    def _to_wire(self, wire: Any) -> None:
        wire.CopyFrom(vars(self)["_wire"])
        wire.metadata.ParseFromString(bytes(self.metadata))
        if self._kind.has_field("spec"):
            wire.spec.CopyFrom(vars(self)["spec"])

    def _copy(self) -> Self:
        return self.parse(bytes(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and bytes(self) == bytes(other)

    def __bool__(self) -> bool:
        return True


def _class_of(kind: Kind) -> type[Object]:
    class Reflected(_Reflected):
        _kind = kind
        _wire_class = kind.message

        @staticmethod
        def _list_from_wire(wire: Any) -> Any:
            metadata = ListMeta(resource_version=wire.metadata.resource_version)
            return SimpleNamespace(metadata=metadata, items=list(map(Reflected._from_wire, wire.items)))

    return Reflected
