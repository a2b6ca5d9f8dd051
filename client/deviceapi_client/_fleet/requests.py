"""Writes to a Gpu or GpuNode through the cluster: it adds a request to the mirror, and waits for the node's answer."""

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
from deviceapi.internal.runtime.backoff import Backoff, retry_on_conflict
from deviceapi.internal.runtime.write_log import note_write
from deviceapi.internal.vocabulary import GPU_MISSING, READY
from deviceapi.runtime import Kind
from deviceapi.wire.device_v1alpha1 import Condition, Gpu, GpuRequest, XidRecord
from deviceapi_client._fleet.mirror import Mirror
from deviceapi_client._fleet.reading import Reader
from deviceapi_client._transport.grpc_transport import ERRORS_BY_CODE

_ATTEMPTS = 5
_PROGRAM_LENGTH = 128
_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


class Requester:
    """Answers one kind's write calls: set_condition, remove_condition and clear_fault."""

    def __init__(self, cluster: Cluster, reader: Reader, kind: Kind, program: str) -> None:
        self._kind = kind
        self._cluster = cluster
        self._reader = reader
        self._program = program[:_PROGRAM_LENGTH]
        # The mirror of a node that has just died may be stale. So a write of a False condition is skipped as needless
        # only if the node itself has confirmed that condition to this client.
        self._confirmed_holds: cachetools.LRUCache[tuple[str, str], bool] = cachetools.LRUCache(100_000)

    async def send(self, name: str, version: str, request: GpuRequest, timeout: float | None) -> Any:
        """Returns the object once its node has carried out the request. Raises the node's refusal."""
        began = asyncio.get_running_loop().time()
        if not request.HasField("clear"):
            check_qualified_name(request.set_condition.type or request.remove_condition, "the condition's type")
        document, mirror, submitted, is_unreachable = await retry_on_conflict(
            lambda: self._submit(name, version, request, timeout), attempts=1 if version else _ATTEMPTS
        )
        if submitted is None:
            return mirror.to_wire(is_silent=False)
        name = document["metadata"]["name"]
        not_yet = (
            f"{mirror.agent.node} has not obeyed yet; the request for {name} stays pending, "
            "and takes effect when it does"
        )
        if is_unreachable:
            raise DeadlineExceeded(f"the unreachable node {not_yet}")
        try:
            async with asyncio.timeout_at(None if timeout is None else began + timeout):
                document = await self._wait_for_answer(document, submitted)
        except TimeoutError:
            raise DeadlineExceeded(f"the node {not_yet}") from None
        outcomes = {outcome["id"]: outcome for outcome in document.get("status", {}).get("requests", ())}
        outcome = outcomes.get(submitted["id"], {})
        if outcome.get("refusal"):
            raise ERRORS_BY_CODE.get(outcome["refusal"], ApiError)(outcome.get("message", ""))
        if request.set_condition.status == "False":
            self._confirmed_holds[name, request.set_condition.type] = True
        return (Mirror.read(self._kind, document) or mirror).to_wire(is_silent=False)

    async def _submit(
        self, name: str, version: str, request: GpuRequest, timeout: float | None
    ) -> tuple[Document, Mirror, Document | None, bool]:
        """Adds the request to the mirror, unless it is there already or would change nothing.

        Returns the custom resource, the object that it mirrors, the pending request if one is needed, and whether the
        node is unreachable.
        """
        document, mirror, is_silent = await self._reader.get(self._kind, name, timeout)
        obj = mirror.to_wire(is_silent=False)
        name = document["metadata"]["name"]
        if version and version != obj.metadata.resource_version:
            raise Conflict(f"{self._kind.name} '{name}' is no longer at version {version!r}; read it again and retry")
        is_unreachable = is_silent or any(
            condition.type == READY and condition.reason == SERVER_DOWN for condition in obj.status.conditions
        )
        submitted = _with_preconditions(request, obj)
        same_subject = [other for other in _pending(document) if _subject(other) == _subject(submitted)]
        is_unconfirmed = (
            request.set_condition.status == "False" and (name, _subject(submitted)) not in self._confirmed_holds
        )
        if not (is_unreachable or same_subject or is_unconfirmed) and _changes_nothing(request, obj):
            return document, mirror, None, is_unreachable
        submitted["writer"] = await self._writer(timeout)
        answered = {outcome.id for outcome in obj.status.requests}
        if same_subject:
            latest = same_subject[-1]
            if latest == submitted | {"id": latest["id"]} and latest["id"] not in answered:
                return document, mirror, latest, is_unreachable
        submitted["id"] = uuid.uuid4().hex[:16]
        return await self._add(document, submitted, same_subject, version), mirror, submitted, is_unreachable

    async def _writer(self, timeout: float | None) -> str:
        """Returns the user and the program. The cluster refuses a request that names any other user.

        It asks each time, because renewed credentials may have another user name.
        """
        review = await self._cluster.request("POST", _WHO_AM_I, {}, timeout=timeout)
        return f"{review['status']['userInfo']['username']} via {self._program}"

    async def _add(self, document: Document, submitted: Document, outdated: list[Document], version: str) -> Document:
        """Appends the request and removes the `outdated` ones, so that none pile up while a node is unreachable."""
        name = document["metadata"]["name"]
        patch = list[Document]()
        if version or outdated:
            held = document["metadata"]["resourceVersion"]
            kept = [other for other in _pending(document) if other not in outdated]
            patch.append({"op": "replace", "path": "/metadata/resourceVersion", "value": held})
            patch.append({"op": "replace", "path": "/spec/requests", "value": kept})
        patch.append({"op": "add", "path": "/spec/requests/-", "value": submitted})
        try:
            return await self._cluster.patch(path_of(self._kind, name), patch)
        except Invalid as error:
            raise Invalid(f"the cluster refuses the request: {error}") from None

    async def _wait_for_answer(self, document: Document, submitted: Document) -> Document:
        """Returns the custom resource once the agent has reported the outcome and removed the request.

        Clearing a missing GPU deletes its mirror instead, which also counts as an answer.
        """
        name = document["metadata"]["name"]
        backoff = Backoff(0.2, 5.0)

        def is_pending() -> bool:
            return any(pending["id"] == submitted["id"] for pending in _pending(document))

        while is_pending():
            query = {"fieldSelector": f"metadata.name={name}"}
            version = document["metadata"]["resourceVersion"]
            try:
                async with contextlib.aclosing(self._cluster.watch(path_of(self._kind), query, version)) as events:
                    async for type, changed in events:
                        if _is_answered(changed, submitted) and not _is_answered(document, submitted):
                            note_write(name, changed["metadata"]["resourceVersion"])  # It is the request's effect.
                        document = document if type == "BOOKMARK" else changed
                        if type == "DELETED":
                            return _after_deletion(document, submitted)
                        if not is_pending():
                            break
            except (Expired, Unavailable):
                await backoff.sleep()
                with contextlib.suppress(Unavailable):
                    document = await self._cluster.get(path_of(self._kind, name))
        if not _is_answered(document, submitted):
            raise Conflict(f"the request for {name} was replaced or removed before its node had answered")
        return document


def _is_answered(document: Document, submitted: Document) -> bool:
    return any(outcome["id"] == submitted["id"] for outcome in document.get("status", {}).get("requests", ()))


def _after_deletion(document: Document, submitted: Document) -> Document:
    if not any(fault.get("reason") == GPU_MISSING for fault in submitted.get("clear", {}).get("faults", ())):
        raise NotFound(f"{document['metadata']['name']} was deleted before its node had obeyed")
    return document


def _pending(document: Document) -> list[Document]:
    return list(document.get("spec", {}).get("requests", ()))


def _subject(request: Document) -> str:
    """Returns the type of the condition that a request sets or removes, or an empty string for a clear."""
    return str(request.get("setCondition", {}).get("type") or request.get("removeCondition", ""))


def _current_condition(request: GpuRequest, obj: Any) -> Condition | None:
    type = request.set_condition.type or request.remove_condition
    return next((condition for condition in obj.status.conditions if condition.type == type), None)


def _with_preconditions(request: GpuRequest, obj: Any) -> Document:
    """Returns the request as JSON, with the state that its author saw.

    However late the node gets it, it then cannot lift a newer fault or condition.
    """
    whole = GpuRequest()
    whole.MergeFrom(request)
    if request.HasField("clear"):
        whole.clear.faults.extend(obj.status.faults)
        whole.clear.xids.extend(XidRecord(code=xid.code, count=xid.count) for xid in obj.status.xids)
    elif request.set_condition.status != "False":
        whole.seen.CopyFrom(_current_condition(request, obj) or Condition())
        whole.boot_id = obj.status.boot_id
        if isinstance(obj, Gpu) and obj.status.HasField("last_reset_time"):
            whole.last_reset_time.CopyFrom(obj.status.last_reset_time)
    return fields_to_json(whole)


def _changes_nothing(request: GpuRequest, obj: Any) -> bool:
    """Returns whether the object is already as the request wants it.

    As on the node, such a request is not written, so that a reconciler which repeats itself comes to rest.
    """

    def content(condition: Condition) -> object:
        terms = condition.observed_generation, condition.recommended_action, condition.expire_time
        return condition.status, condition.reason, condition.detail, condition.message, terms

    if request.HasField("clear"):
        return not obj.status.faults
    current = _current_condition(request, obj)
    if current is None or request.remove_condition:
        return current is None and bool(request.remove_condition)
    return content(current) == content(request.set_condition)
