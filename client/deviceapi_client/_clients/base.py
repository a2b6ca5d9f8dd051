"""The base class of every typed client."""

from typing import Any, Generic, TypeVar

from deviceapi.errors import Conflict, Invalid
from deviceapi.internal.runtime.arguments import check_text, wrong_type
from deviceapi.keys import ObjectKey
from deviceapi.objects import Message, Object
from deviceapi_client._transport.collection import Collection
from deviceapi_client._transport.connection import Connection

T = TypeVar("T", bound=Object)
M = TypeVar("M", bound=Message)


class Client(Generic[T]):
    """This is the base of a kind's client, to which mixins add the verbs.

    Generated packages call its constructor, `_write_by_name` and `_query`: see `deviceapi.runtime.CODE_FORMAT`.
    """

    def __init__(self, connection: Connection, kind: type[T], namespace: str = "") -> None:
        self._collection = Collection(connection, kind, namespace)
        self._connection = connection
        self._kind = kind._kind

    async def _write_by_name(
        self, verb: str, name: str | ObjectKey, resource_version: str, timeout: float | None, **fields: Any
    ) -> T:
        request = self._collection.named_request(verb, name, resource_version=resource_version, **fields)
        return await self._collection.write(verb, request, request.name, timeout)

    async def _query(self, verb: str, output: type[M], name: str | ObjectKey, timeout: float | None) -> M:
        request = self._collection.named_request(verb, name)
        answer: M = output._from_wire(await self._connection.unary(self._kind, verb, request, request.name, timeout))
        return answer

    async def _write_object(self, verb: str, obj: T, resource_version: str | None, timeout: float | None) -> T:
        collection = self._collection
        namespace = self._collection.namespace
        if not isinstance(obj, collection.cls):
            raise wrong_type("obj", obj, f"a {self._kind.name}")
        request = collection.request(verb, **{self._kind.field: obj})
        metadata = getattr(request, self._kind.field).metadata
        if namespace and metadata.namespace not in ("", namespace):
            raise Invalid(f"the object is in {metadata.namespace!r}, and this client is for {namespace!r}")
        metadata.namespace = metadata.namespace or namespace
        if resource_version is not None:
            check_text("resource_version", resource_version)
            metadata.resource_version = resource_version
        if verb == "update":
            request.opts.replace_labels_and_annotations = True
        return await collection.write(verb, request, metadata.name, timeout)


def check_preconditions(obj: Object, resource_version: str, uid: str = "") -> None:
    """Raises `Conflict` unless the object has this version and uid. An empty one matches anything."""
    metadata = obj.metadata
    for what, wanted, actual in (("version", resource_version, metadata.resource_version), ("uid", uid, metadata.uid)):
        if wanted and wanted != actual:
            raise Conflict(
                f"{obj._kind.name} '{obj.key}' has the {what} {actual}, not {wanted!r}; read it again and retry"
            )
