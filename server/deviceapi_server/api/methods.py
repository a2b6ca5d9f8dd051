"""Finds the handler for each RPC of each kind. A handler takes a decoded request, and returns an encoded response."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from deviceapi.clock import Clock
from deviceapi.errors import Unimplemented
from deviceapi.internal.vocabulary import READ_VERBS, WRITE_VERBS
from deviceapi.runtime import Kind, Rpc
from deviceapi_server.api.binding import Binding, serving
from deviceapi_server.api.objects import Objects
from deviceapi_server.api.reads import Reads
from deviceapi_server.api.requests import key_of
from deviceapi_server.api.socket_quota import SocketQuota
from deviceapi_server.api.validation import check_readable
from deviceapi_server.api.watches import Watches
from deviceapi_server.api.writes import Writes
from deviceapi_server.store.store import Store


class Method(NamedTuple):
    """This is one RPC of one kind, with its handler."""

    kind: Kind
    verb: str
    rpc: Rpc
    handler: Callable[[Any], Any]

    @property
    def only_reads(self) -> bool:
        return self.verb in READ_VERBS or self.rpc.is_query


def bind_methods(
    bindings: Sequence[Binding[Any]], store: Store, watches: Watches, quota: SocketQuota, clock: Clock
) -> dict[str, Method]:
    """Returns the methods of the bindings' kinds, keyed by gRPC path."""
    methods = {}
    for binding in bindings:
        objects = Objects(binding.kind, store, clock)
        reads = Reads(objects, store, watches, quota)
        writes = Writes(binding, objects)
        standard = {verb: getattr(reads, verb) for verb in READ_VERBS}
        standard |= {verb: getattr(writes, verb) for verb in WRITE_VERBS}
        for verb, rpc in binding.kind.rpcs.items():
            custom = _call_query if rpc.is_query else _call_custom_method
            handler = standard.get(verb) or functools.partial(custom, binding, objects, verb)
            methods[rpc.path] = Method(binding.kind, verb, rpc, handler)
    return methods


async def _call_custom_method(binding: Binding[Any], objects: Objects, verb: str, request: Any) -> bytes:
    """Calls a `+genclient:method`, which the binding defines."""
    check_readable(request)
    inputs = [request.input] if "input" in request.DESCRIPTOR.fields_by_name else []
    with serving(objects):
        result = await _method_of(binding, verb)(key_of(request), request.resource_version, *inputs)
    return bytes(result.SerializeToString())


async def _call_query(binding: Binding[Any], objects: Objects, verb: str, request: Any) -> bytes:
    """Calls a `+genclient:query`, which the binding defines."""
    with serving(objects):
        return bytes((await _method_of(binding, verb)(key_of(request))).SerializeToString())


def _method_of(binding: Binding[Any], verb: str) -> Any:
    method = getattr(binding, verb, None)
    if method is None:
        raise Unimplemented(
            f"{binding.kind.name} is served from a descriptor file; {verb} takes its package, and --kind"
        )
    return method
