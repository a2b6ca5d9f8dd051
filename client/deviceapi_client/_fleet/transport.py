"""Answers the Device API's calls from a cluster, so that every client, informer and controller works unchanged."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from deviceapi.clock import Clock
from deviceapi.errors import Conflict
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.codec.event_notes import check_note
from deviceapi.internal.codec.names import check_namespace
from deviceapi.internal.fleet.mirrors import GPU_KINDS
from deviceapi.internal.vocabulary import SDK_USER_AGENT
from deviceapi.runtime import Kind
from deviceapi.selectors import Selector
from deviceapi.wire.device_v1alpha1 import EVENT_KIND, GPU_KIND, GpuRequest, SeenFaults
from deviceapi_client._fleet.definitions import list_kinds
from deviceapi_client._fleet.events import list_events, record_event
from deviceapi_client._fleet.reading import Reader
from deviceapi_client._fleet.requests import Requester
from deviceapi_client._transport.connection import LIST_KINDS, NeedsTheNode
from deviceapi_client._transport.interceptors import Call

_BOOKMARK_INTERVAL_MS = 5000


class FleetTransport:
    """A transport that routes reads to the `Reader` and writes to the `Requester`, and refuses any other call."""

    def __init__(self, kubeconfig: str | None, context: str | None, user_agent: str, clock: Clock) -> None:
        self.cluster = Cluster(kubeconfig, context, user_agent, clock)
        self.reader = Reader(self.cluster)
        self._writer = user_agent.removesuffix(f" {SDK_USER_AGENT}")
        self._requesters = {kind: Requester(self.cluster, self.reader, kind, self._writer) for kind in GPU_KINDS}

    async def open(self) -> None:
        await self.cluster.__aenter__()

    async def close(self) -> None:
        await self.cluster.__aexit__()

    async def unary(self, call: Call) -> bytes:
        return bytes((await self._answer(call, call.request)).SerializeToString())

    async def stream(self, call: Call) -> AsyncGenerator[bytes, None]:
        request: Any = call.request
        kind = _mirrored_kind(call)
        rpc = kind.rpcs["watch_batches"]
        quiet_seconds = (request.opts.bookmark_interval_ms or _BOOKMARK_INTERVAL_MS) / 1000
        batches = self.reader.watch(kind, _selector(kind, request), request.opts.resource_version, quiet_seconds)
        async with contextlib.aclosing(batches):
            async for version, changes in batches:
                events = [{"type": type, "object": wire} for type, wire in changes]
                yield rpc.response(events=events, resource_version=version).SerializeToString()

    async def _answer(self, call: Call, request: Any) -> Any:
        if call.method == LIST_KINDS:
            return await list_kinds(self.cluster, call.timeout)
        if call.method == EVENT_KIND.rpcs["list"].path:
            return _list_response(
                EVENT_KIND, *await list_events(self.cluster, _selector(EVENT_KIND, request), call.timeout)
            )
        kind = _mirrored_kind(call)
        match call.verb:
            case "get":
                _, mirror, is_silent = await self.reader.get(kind, request.name, call.timeout, request.namespace)
                return kind.rpcs["get"].response(**{kind.field: mirror.to_wire(is_silent)})
            case "list":
                may_be_stale = request.opts.resource_version == "0"
                listed = await self.reader.select(
                    kind, _selector(kind, request), call.timeout, may_be_stale=may_be_stale
                )
                return _list_response(kind, *listed)
            case _ if kind in GPU_KINDS:
                return await self._write(kind, call, request)
        raise _needs_the_node(call)

    async def _write(self, kind: Kind, call: Call, request: Any) -> Any:
        match call.verb:
            case "add_event":
                check_note(request.input)
                _, mirror, is_silent = await self.reader.get(GPU_KIND, request.name, call.timeout)
                gpu = mirror.to_wire(is_silent)
                if request.resource_version not in ("", gpu.metadata.resource_version):
                    raise Conflict(f"Gpu '{gpu.metadata.name}' has changed since that version; read it again and retry")
                await record_event(self.cluster, gpu, request.input, self._writer, call.timeout)
                return gpu
            case "set_condition":
                gpu_request = GpuRequest(set_condition=request.condition)
            case "remove_condition":
                gpu_request = GpuRequest(remove_condition=request.type)
            case "clear_fault":
                gpu_request = GpuRequest(clear=SeenFaults())
            case _:
                raise _needs_the_node(call)
        return await self._requesters[kind].send(request.name, request.resource_version, gpu_request, call.timeout)


def _mirrored_kind(call: Call) -> Kind:
    if not (call.schema and call.schema.mirrored):
        raise _needs_the_node(call)
    return call.schema


def _needs_the_node(call: Call) -> NeedsTheNode:
    return NeedsTheNode(
        f"{call.verb} of {call.kind} needs the node's own socket. A cluster has Gpus, GpuNodes and kinds marked "
        "+genclient:mirrored to read, events to list, set_condition and remove_condition on the first two, and a "
        "Gpu's clear_fault and record_event"
    )


def _selector(kind: Kind, request: Any) -> Selector:
    fields = request.opts.field_selector
    if request.namespace:
        check_namespace(request.namespace, "namespace")
        fields = f"metadata.namespace={request.namespace},{fields.strip()}"
    return Selector(kind, request.opts.label_selector, fields)


def _list_response(kind: Kind, version: str, items: list[Any]) -> Any:
    listed = {"metadata": {"resource_version": version}, "items": items}
    return kind.rpcs["list"].response(**{f"{kind.field}_list": listed})
