"""Bindings: the hooks and custom methods that give a kind its own rules on the server."""

import builtins
import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from deviceapi.keys import ObjectKey
from deviceapi.runtime import Kind

if TYPE_CHECKING:
    from deviceapi_server.api.objects import Objects

M = TypeVar("M")


class ObjectsClient(Generic[M]):
    """A binding reads and writes its own kind through this client. Each protobuf message that it returns is a copy.

    Writes are validated, durable and seen by watchers, as a client's are. They do not pass through the binding's
    `admit_` hooks, so a method may do what those refuse to clients.
    """

    def __init__(self, objects: "Objects") -> None:
        self._objects = objects

    def get(self, key: ObjectKey, resource_version: str = "") -> M:
        """Returns the stored object. Raises `NotFound`, or `Conflict` if a version is given and it is at another."""
        found: M = self._objects.get(key, resource_version)
        return found

    def list(self) -> builtins.list[M]:
        """Returns every stored object, ordered by namespace and name."""
        return self._objects.list()

    async def modify(self, key: ObjectKey, edit: Callable[[M], None], resource_version: str = "") -> M:
        """Has `edit` change the latest state in place, atomically, and returns the result. It raises as `get` does.

        `edit` must not block. If it raises, nothing is written. Its argument includes writes that are not yet on disk,
        but `get` and `list` do not, so a rule over several objects needs a lock around the call.
        """
        if inspect.iscoroutinefunction(edit):
            raise TypeError("edit runs inside the write, and cannot be async; await what it needs beforehand")
        this_call = copy_context()  # The store may run the edit from a task of its own.
        return self._parsed(await self._objects.modify(key, lambda obj: this_call.run(edit, obj), resource_version))

    async def delete(self, key: ObjectKey, resource_version: str = "") -> M:
        """Deletes the object as a client would, and returns its last state. It raises as `get` does."""
        return self._parsed(await self._objects.delete(key, resource_version))

    def _parsed(self, data: bytes) -> M:
        message: M = self._objects.kind.message.FromString(data)
        return message


# This is not an attribute of the binding, because one instance may serve several servers at once, as in a test run.
_serving: ContextVar[ObjectsClient[Any]] = ContextVar("serving")


@contextlib.contextmanager
def serving(objects: "Objects") -> Iterator[None]:
    """Points `Binding.objects` at these objects, for the code that runs inside the block."""
    token = _serving.set(ObjectsClient(objects))
    try:
        yield
    finally:
        _serving.reset(token)


class Binding(Generic[M]):
    """A binding holds one kind's rules. device-codegen writes a subclass for each kind, which accepts every write.

    The hooks get protobuf messages. They run inside the write, so they must not block; they refuse it by raising one
    of `deviceapi.errors`.
    """

    kind: ClassVar[Kind]

    @property
    def objects(self) -> ObjectsClient[M]:
        """The client through which a `+genclient:method` or a query reads and writes this kind."""
        objects = _serving.get(None)
        if objects is None:
            raise AttributeError("a binding has its objects only inside one of its +genclient:method calls")
        return objects

    def admit_create(self, proposed: M) -> None:
        """Checks a new object, and may edit it."""

    def admit_update(self, current: M, proposed: M, *, blind: bool) -> None:
        """Checks any change, and may edit `proposed`. It is `blind` if it may write the status, with no version."""

    def admit_condition(self, current: M, type: str) -> None:
        """Checks that a client may set or remove this condition."""

    def has_room_for(self, current: M, condition: Any) -> bool:
        """Returns whether this condition may be set past the object's and the store's limits. Allow few types."""
        return False

    def admit_delete(self, current: M) -> None:
        """Checks that a client may delete the object."""
