"""Builds and sends the requests of one kind, for its clients, watches and informers."""

from collections.abc import AsyncGenerator
from typing import Any, Generic, TypeVar

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.arguments import WrongType, check_text, not_a_key, wrong_type
from deviceapi.keys import DEFAULT_NAMESPACE, ObjectKey
from deviceapi.objects import Message, Object, to_wire
from deviceapi.selectors import Selector
from deviceapi_client._transport import own_writes
from deviceapi_client._transport.connection import Connection, find_rpc

T = TypeVar("T", bound=Object)


class Collection(Generic[T]):
    """A collection addresses one kind's objects over one connection, in one namespace or in all."""

    def __init__(self, connection: Connection, cls: type[T], namespace: str = "") -> None:
        if not (isinstance(cls, type) and issubclass(cls, Object)):
            raise wrong_type("kind", cls, "a class that device-codegen wrote, such as Gpu")
        check_text("namespace", namespace)
        self.connection = connection
        self.cls = cls
        self.kind = cls._kind
        self.namespace = namespace if self.kind.namespaced else ""

    def key(self, name: str | ObjectKey) -> ObjectKey:
        name, namespace = self._name_and_namespace(name)
        return ObjectKey(name, namespace or DEFAULT_NAMESPACE)

    async def full_key(self, name: str | ObjectKey) -> ObjectKey:
        """Returns the key with a short name expanded: in a cluster, a GPU's UUID stands for its full name."""
        key = self.key(name)
        return key._replace(name=await self.connection.full_name(self.kind, key.name, self.connection.timeout))

    def request(self, verb: str, **fields: Any) -> Any:
        try:
            encoded = {name: to_wire(value) if isinstance(value, Message) else value for name, value in fields.items()}
            return find_rpc(self.kind, verb).request(**encoded)
        except (TypeError, ValueError, OverflowError) as error:
            self._check_fields(verb, fields)
            kind = WrongType if isinstance(error, TypeError) else Invalid
            raise kind(f"cannot send this {verb} of a {self.kind.name}: {error}") from None

    def _check_fields(self, verb: str, fields: dict[str, Any]) -> None:
        """Names the argument that has the wrong type, which protobuf's own error does not."""
        declared = find_rpc(self.kind, verb).request.DESCRIPTOR.fields_by_name
        for name, value in fields.items():
            held = declared[name].message_type
            if value is None:  # protobuf leaves such a field unset.
                continue
            if held is None:
                check_text(name, value)
            elif not (isinstance(value, Message) and value._wire_class.DESCRIPTOR is held):
                raise wrong_type(name, value, f"of the type {held.name}")

    def named_request(self, verb: str, name: str | ObjectKey, **fields: Any) -> Any:
        # Send even an empty namespace. NVIDIA's first API has its options at that field number, and requires them.
        name, namespace = self._name_and_namespace(name)
        return self.request(verb, name=name, namespace=namespace, **fields)

    async def get(self, name: str | ObjectKey, timeout: float | None) -> T:
        request = self.named_request("get", name)
        response = await self.connection.unary(self.kind, "get", request, request.name, timeout)
        found: T = self.cls._from_wire(getattr(response, self.kind.field))
        return found

    async def list(self, selector: Selector, timeout: float | None) -> Any:
        return self.cls._list_from_wire(await self.list_wire(selector, timeout))

    async def list_wire(self, selector: Selector, timeout: float | None, *, may_be_stale: bool = False) -> Any:
        request = self._list_request("list", selector)
        if may_be_stale:
            request.opts.resource_version = self.connection.any_version
        response = await self.connection.unary(self.kind, "list", request, "", timeout)
        listed = getattr(response, f"{self.kind.field}_list")
        if selector.selects_all or all(map(selector.matches, listed.items)):
            return listed
        # NVIDIA's servers ignore selectors.
        return type(listed)(metadata=listed.metadata, items=filter(selector.matches, listed.items))

    def watch(self, verb: str, selector: Selector, version: str, bookmark_ms: int) -> AsyncGenerator[Any, None]:
        self.connection.transport()  # Raise now if the connection is unusable, rather than at the first read.
        request = self._list_request(verb, selector)
        request.opts.resource_version = version
        request.opts.bookmark_interval_ms = bookmark_ms
        return self.connection.stream(self.kind, verb, request)

    async def write(self, verb: str, request: Any, name: str, timeout: float | None) -> T:
        written: T = self.cls._from_wire(await self.connection.unary(self.kind, verb, request, name, timeout))
        is_gone = written.metadata.deletion_timestamp is not None and not written.metadata.finalizers
        own_writes.record(self.connection, written, deleted=is_gone)
        return written

    def _list_request(self, verb: str, selector: Selector) -> Any:
        request = self.request(verb, namespace=self.namespace)
        request.opts.label_selector = selector.labels
        request.opts.field_selector = selector.fields
        return request

    def _name_and_namespace(self, name: str | ObjectKey) -> tuple[str, str]:
        if isinstance(name, ObjectKey):
            return name.name, name.namespace if self.kind.namespaced else ""
        if not isinstance(name, str):
            raise not_a_key("name", name)
        return name, self.namespace
