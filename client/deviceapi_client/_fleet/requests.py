"""Writes, as requests in a mirror's spec, each of which is waited for until its node has obeyed."""

import asyncio
import contextlib
import uuid
from typing import Any

import cachetools

from deviceapi.errors import ApiError, Conflict, DeadlineExceeded, Expired, Invalid, NotFound, Unavailable
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.codec.json import fields_to_json
from deviceapi.internal.codec.names import check_qualified_name
from deviceapi.internal.fleet.mirrors import SERVER_DOWN, path_of
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.vocabulary import GPU_MISSING, READY
from deviceapi.wire.device_v1alpha1 import GPU_KIND, Condition, Gpu, GpuRequest, XidRecord
from deviceapi_client._fleet.mirror import Mirror
from deviceapi_client._fleet.reading import Reader
from deviceapi_client._transport.grpc_transport import ERRORS_BY_CODE

_TRIES = 5


class Requester:
    def __init__(self, cluster: Cluster, reader: Reader, writer: str) -> None:
        self._cluster = cluster
        self._reader = reader
        self._writer = writer
        # A mirror may be behind a node that has just died. So a hold counts as there only on the node's own word.
        self._confirmed_holds: cachetools.LRUCache[tuple[str, str], bool] = cachetools.LRUCache(100_000)

    async def ask(self, name: str, version: str, request: GpuRequest, timeout: float | None) -> Any:
        began = asyncio.get_running_loop().time()
        if not request.HasField("clear"):
            check_qualified_name(request.set_condition.type or request.remove_condition, "the condition's type")
        document, mirror, asked, is_away = await self._place(name, version, request, timeout)
        if asked is None:
            return mirror.shown(is_silent=False)
        name = document["metadata"]["name"]
        not_yet = (
            f"{mirror.agent.node} has not obeyed yet; the request for {name} stands, and takes effect when it does"
        )
        if is_away:
            raise DeadlineExceeded(f"the absent node {not_yet}")
        try:
            async with asyncio.timeout_at(None if timeout is None else began + timeout):
                document = await self._answered(document, asked)
        except TimeoutError:
            raise DeadlineExceeded(f"the node {not_yet}") from None
        outcomes = {each["id"]: each for each in document.get("status", {}).get("requests", ())}
        outcome = outcomes.get(asked["id"], {})
        if outcome.get("refusal"):
            raise ERRORS_BY_CODE.get(outcome["refusal"], ApiError)(outcome.get("message", ""))
        if request.set_condition.status == "False":
            self._confirmed_holds[name, request.set_condition.type] = True
        return (Mirror.read(GPU_KIND, document) or mirror).shown(is_silent=False)

    async def _place(
        self, name: str, version: str, request: GpuRequest, timeout: float | None, tries: int = _TRIES
    ) -> tuple[Document, Mirror, Document | None, bool]:
        """The resource, its mirror, the request that waits in it if one is needed, and whether its node is away."""
        document, mirror, is_silent = await self._reader.get(GPU_KIND, name, timeout)
        gpu = mirror.shown(is_silent=False)
        name = document["metadata"]["name"]
        if version and version != gpu.metadata.resource_version:
            raise Conflict(f"Gpu '{name}' is no longer at version {version!r}; read it again and retry")
        is_away = is_silent or any(each.reason == SERVER_DOWN for each in gpu.status.conditions if each.type == READY)
        asked = _completed(request, gpu, self._writer)
        rivals = [each for each in _pending(document) if _subject(each) == _subject(asked)]
        is_unsure = request.set_condition.status == "False" and (name, _subject(asked)) not in self._confirmed_holds
        if not (is_away or rivals or is_unsure) and _changes_nothing(request, gpu):
            return document, mirror, None, is_away
        answered = {outcome.id for outcome in gpu.status.requests}
        if rivals and rivals[-1] == asked | {"id": rivals[-1]["id"]} and rivals[-1]["id"] not in answered:
            return document, mirror, rivals[-1], is_away
        asked["id"] = uuid.uuid4().hex[:16]
        try:
            return await self._add(document, asked, rivals, version), mirror, asked, is_away
        except Conflict:
            if version or tries == 1:
                raise
        return await self._place(name, version, request, timeout, tries - 1)

    async def _add(self, document: Document, asked: Document, outdated: list[Document], version: str) -> Document:
        """Only the last word on each subject waits, so that requests for a node that is away do not pile up."""
        name = document["metadata"]["name"]
        patch = list[Document]()
        if version or outdated:
            held = document["metadata"]["resourceVersion"]
            kept = [each for each in _pending(document) if each not in outdated]
            patch.append({"op": "replace", "path": "/metadata/resourceVersion", "value": held})
            patch.append({"op": "replace", "path": "/spec/requests", "value": kept})
        patch.append({"op": "add", "path": "/spec/requests/-", "value": asked})
        try:
            return await self._cluster.patch(path_of(GPU_KIND, name), patch)
        except Invalid as error:
            raise Invalid(f"the cluster refuses the request: {error}") from None

    async def _answered(self, document: Document, asked: Document) -> Document:
        """The agent reports an outcome, and then takes the request out. A missing GPU that is cleared goes instead."""
        name = document["metadata"]["name"]
        backoff = Backoff(0.2, 5.0)

        def is_pending() -> bool:
            return any(each["id"] == asked["id"] for each in _pending(document))

        while is_pending():
            query = {"fieldSelector": f"metadata.name={name}"}
            version = document["metadata"]["resourceVersion"]
            try:
                async with contextlib.aclosing(self._cluster.watch(path_of(GPU_KIND), query, version)) as events:
                    async for type, changed in events:
                        document = document if type == "BOOKMARK" else changed
                        if type == "DELETED":
                            return _deleted(document, asked)
                        if not is_pending():
                            break
            except (Expired, Unavailable):
                await backoff.sleep()
                with contextlib.suppress(Unavailable):
                    document = await self._cluster.get(path_of(GPU_KIND, name))
        if not any(each["id"] == asked["id"] for each in document.get("status", {}).get("requests", ())):
            raise Conflict(f"the request for {name} was replaced or taken out before its node had answered")
        return document


def _deleted(document: Document, asked: Document) -> Document:
    if not any(fault.get("reason") == GPU_MISSING for fault in asked.get("clear", {}).get("faults", ())):
        raise NotFound(f"{document['metadata']['name']} was deleted before its node had obeyed")
    return document


def _pending(document: Document) -> list[Document]:
    return list(document["spec"].get("requests", ()))


def _subject(request: Document) -> str:
    """A condition's type, or nothing for a clear."""
    return str(request.get("setCondition", {}).get("type") or request.get("removeCondition", ""))


def _standing(request: GpuRequest, gpu: Gpu) -> Condition | None:
    type = request.set_condition.type or request.remove_condition
    return next((condition for condition in gpu.status.conditions if condition.type == type), None)


def _completed(request: GpuRequest, gpu: Gpu, writer: str) -> Document:
    """With what its author saw, so that however late it comes, it lifts nothing else."""
    whole = GpuRequest(writer=writer)
    whole.MergeFrom(request)
    if request.HasField("clear"):
        whole.clear.faults.extend(gpu.status.faults)
        whole.clear.xids.extend(XidRecord(code=each.code, count=each.count) for each in gpu.status.xids)
    elif request.set_condition.status != "False":
        whole.seen.CopyFrom(_standing(request, gpu) or Condition())
        whole.boot_id = gpu.status.boot_id
        if gpu.status.HasField("last_reset_time"):
            whole.last_reset_time.CopyFrom(gpu.status.last_reset_time)
    return fields_to_json(whole)


def _changes_nothing(request: GpuRequest, gpu: Gpu) -> bool:
    """As on the node, that is no write, so a reconciler which says the same again comes to rest."""

    def said(condition: Condition) -> object:
        terms = condition.observed_generation, condition.recommended_action, condition.expire_time
        return condition.status, condition.reason, condition.message, terms

    if request.HasField("clear"):
        return not gpu.status.faults
    standing = _standing(request, gpu)
    if standing is None or request.remove_condition:
        return standing is None and bool(request.remove_condition)
    return said(standing) == said(request.set_condition)
