"""Carries out requests from the cluster. One may come late or twice, and must then not return a bad GPU to service."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from deviceapi.errors import ApiError, Conflict, Invalid, NotFound, Unavailable
from deviceapi.internal.codec.names import check_name
from deviceapi.internal.runtime.text import quote
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import (
    Condition,
    Fault,
    Gpu,
    GpuNode,
    GpuNodeStatus,
    GpuRequest,
    GpuStatus,
    RequestOutcome,
    SeenFaults,
)
from deviceapi_server.api import conditions
from deviceapi_server.api.binding import Binding
from deviceapi_server.api.objects import Objects
from deviceapi_server.api.writers import client_named, current_writer

REMEMBERED = 64
MAX_ID_LENGTH = 64
_MESSAGE_LENGTH = 300
_WRITER_LENGTH = 512  # A cluster's user names are long, and may differ only at their ends.
_TRIES_OF_A_CLEAR = 3

M = TypeVar("M", Gpu, GpuNode)


class Requests(Generic[M]):
    """Carries out each request at most once. A refusal is remembered too, so that a later retry cannot succeed."""

    def __init__(
        self, objects: Objects, rules: Binding[M], clear_fault: Callable[[ObjectKey, str], Awaitable[M]] | None = None
    ) -> None:
        self._objects = objects
        self._rules: Binding[M] = rules
        self._clear_fault: Callable[[ObjectKey, str], Awaitable[M]] | None = clear_fault
        self._locks: defaultdict[ObjectKey, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def obey(self, key: ObjectKey, version: str, request: GpuRequest) -> M:
        check_name(request.id, "the request's id")
        if len(request.id) > MAX_ID_LENGTH:
            raise Invalid(f"the request's id has {len(request.id)} characters; the limit is {MAX_ID_LENGTH}")
        self._objects.get(key, version)
        if request.writer:
            current_writer.set(client_named(request.writer, _WRITER_LENGTH))
        async with self._locks[key]:
            obj: M = self._objects.get(key)
            if any(outcome.id == request.id for outcome in obj.status.requests):
                return obj
            try:
                return await self._carry_out(key, obj, request)
            except ApiError as error:
                # A change of a condition is retried until the disk recovers. A clear is refused while the driver is
                # away, since cordons may be queued behind it.
                if isinstance(error, Unavailable) and not request.HasField("clear"):
                    raise
                refusal = RequestOutcome(id=request.id, refusal=error.code, message=str(error)[:_MESSAGE_LENGTH])
                return await self._remember(key, refusal)

    async def _carry_out(self, key: ObjectKey, obj: M, request: GpuRequest) -> M:
        if request.HasField("set_condition") + bool(request.remove_condition) + request.HasField("clear") != 1:
            raise Invalid(
                "a request needs exactly one of setCondition, removeCondition and clear, with readable values"
            )
        if not request.HasField("clear"):
            return await self._change_condition(key, obj, request)
        cleared = await self._clear(key, request.clear)
        # A crash just here repeats the clear, which then finds none of the faults that it names.
        with contextlib.suppress(NotFound, Invalid):
            return await self._remember(key, RequestOutcome(id=request.id))
        return cleared  # It was missing, and has been removed.

    async def _change_condition(self, key: ObjectKey, obj: M, request: GpuRequest) -> M:
        """Sets or removes the condition, in one commit with the request's outcome."""
        new = request.set_condition
        type = request.set_condition.type or request.remove_condition

        def edit(proposed: M) -> None:
            self._rules.admit_condition(proposed, type)
            if request.HasField("seen") and new.status != "False":
                _check_was_seen(conditions.find(proposed.status.conditions, type), request.seen)
            opens = request.boot_id and new.status == "True"
            if opens and isinstance(proposed, Gpu) and type in proposed.status.readiness_gates:
                _check_no_reset_since(proposed.status, request)
            if request.remove_condition:
                conditions.remove(proposed.status.conditions, type)
            else:
                new.writer = current_writer.get()
                conditions.put(proposed.status.conditions, new)

        def admit(current: M, proposed: M) -> None:
            self._rules.admit_update(current, proposed, blind=False)
            _add_outcome(proposed.status, RequestOutcome(id=request.id))

        limited = not (request.remove_condition or self._rules.has_room_for(obj, new))
        return self._parsed(await self._objects.modify(key, edit, admit=admit, limited=limited))

    async def _clear(self, key: ObjectKey, seen: SeenFaults, tries: int = _TRIES_OF_A_CLEAR) -> M:
        obj = self._objects.get(key)
        if self._clear_fault is None:
            raise Invalid("a fault of the node is cleared from each of its GPUs")
        _check_nothing_is_new(obj.status, seen)
        try:
            return await self._clear_fault(key, obj.metadata.resource_version)
        except Conflict:
            if tries == 1:
                raise
        return await self._clear(key, seen, tries - 1)

    async def _remember(self, key: ObjectKey, outcome: RequestOutcome) -> M:
        return self._parsed(
            await self._objects.modify(key, lambda obj: _add_outcome(obj.status, outcome), limited=False)
        )

    def _parsed(self, data: bytes) -> M:
        message: M = self._objects.kind.message.FromString(data)
        return message


def _add_outcome(status: GpuStatus | GpuNodeStatus, outcome: RequestOutcome) -> None:
    status.requests.append(outcome)
    del status.requests[:-REMEMBERED]


def _check_was_seen(current: Condition | None, seen: Condition) -> None:
    def identity(condition: Condition) -> object:
        return condition.status, condition.reason, condition.message, condition.last_transition_time.ToMicroseconds()

    if current and current.status == "False" and identity(current) != identity(seen):
        raise Conflict(
            f"{current.type} was set False by {current.writer} ({quote(current.message or current.reason)}), "
            "which the request's author had not seen; look again"
        )


def _check_no_reset_since(status: GpuStatus, request: GpuRequest) -> None:
    is_same_reset = status.last_reset_time.ToMicroseconds() == request.last_reset_time.ToMicroseconds()
    if status.boot_id != request.boot_id or not is_same_reset:
        raise Conflict(
            "the GPU has been through a reboot or reset that the request's author had not seen; test it again"
        )


def _check_nothing_is_new(status: GpuStatus, seen: SeenFaults) -> None:
    def identity(fault: Fault) -> object:
        return fault.reason, fault.xid, fault.mig_uuid, fault.time.ToMicroseconds()

    counts = {record.code: record.count for record in status.xids}
    seen_counts = {record.code: record.count for record in seen.xids}
    for fault in status.faults:
        if identity(fault) not in map(identity, seen.faults):
            raise Conflict(f"the GPU has a fault that the request's author had not seen ({fault.message}); look again")
        if counts.get(fault.xid, 0) > seen_counts.get(fault.xid, 0):
            raise Conflict(f"Xid {fault.xid} has come more often than the request's author had seen; look again")
