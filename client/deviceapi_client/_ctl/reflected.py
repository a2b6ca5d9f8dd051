"""Builds object classes at run time, for kinds that `device-ctl` knows only from the server's descriptors."""

from types import SimpleNamespace
from typing import Any, Self

from deviceapi.objects import Object
from deviceapi.runtime import Kind
from deviceapi.v1alpha1 import ListMeta, ObjectMeta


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


def class_of(kind: Kind) -> type[Object]:
    class Reflected(_Reflected):
        _kind = kind
        _wire_class = kind.message

        @staticmethod
        def _list_from_wire(wire: Any) -> Any:
            metadata = ListMeta(resource_version=wire.metadata.resource_version)
            return SimpleNamespace(metadata=metadata, items=list(map(Reflected._from_wire, wire.items)))

    return Reflected
