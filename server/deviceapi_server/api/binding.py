"""What makes one kind differ from another on the server."""

from typing import ClassVar, Generic, TypeVar

from deviceapi.runtime import Kind

M = TypeVar("M")


class Binding(Generic[M]):
    """Serves one kind. device-codegen writes a subclass for each, which treats its objects as plain data.

    The hooks get protobuf messages. They run inside the write, so they must not block; they refuse it by raising one
    of `deviceapi.errors`.
    """

    kind: ClassVar[Kind]

    def admit_create(self, proposed: M) -> None:
        """Checks a new object, and may edit it."""

    def admit_update(self, current: M, proposed: M, *, blind: bool) -> None:
        """Checks any change, and may edit `proposed`. A `blind` one gave a status without naming a version."""

    def admit_condition(self, current: M, type: str) -> None:
        """Checks that a client may set or remove this condition."""

    def admit_delete(self, current: M) -> None:
        """Checks that a client may delete the object."""
