"""The verbs that write. A generated client inherits those that its kind has.

Each takes a `resource_version`. With one, the write raises `Conflict` unless the object is at that version.
"""

import base64
import copy
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, TypeVar

from google.protobuf import duration_pb2, timestamp_pb2

from deviceapi import conditions
from deviceapi.errors import ApiError, Invalid, NotFound, Unimplemented
from deviceapi.internal.codec.json import fields_to_json
from deviceapi.internal.runtime.arguments import check_seconds, check_text, check_type, in_seconds
from deviceapi.internal.runtime.backoff import retry_on_conflict
from deviceapi.keys import ObjectKey
from deviceapi.objects import Message, Object, to_wire
from deviceapi.v1alpha1 import Condition
from deviceapi_client._clients.base import Client, check_preconditions
from deviceapi_client._clients.finalizers import Finalizes
from deviceapi_client._transport import own_writes

T = TypeVar("T", bound=Object)

_LONGEST_LIFETIME = timedelta(days=3653)


class Creates(Client[T]):
    async def create(self, obj: T, *, timeout: float | None = None) -> T:
        """Stores a new object. Raises `AlreadyExists`."""
        return await self._write_object("create", obj, "", timeout)


class Updates(Finalizes[T]):
    async def update(self, obj: T, *, resource_version: str | None = None, timeout: float | None = None) -> T:
        """Replaces the spec and the metadata, if the object is still at its version. Pass "" for any version."""
        return await self._write_object("update", obj, resource_version, timeout)


class UpdatesStatus(Client[T]):
    async def update_status(self, obj: T, *, resource_version: str | None = None, timeout: float | None = None) -> T:
        """Replaces the status, if the object is still at its version. For one condition, use `set_condition`."""
        return await self._write_object("update_status", obj, resource_version, timeout)


class _ReadModifyWrite(Client[T]):
    """This mixin falls back to read-modify-write on NVIDIA's servers, which have no patch or condition RPCs."""

    async def _write_or_rewrite(
        self,
        verb: str,
        name: str | ObjectKey,
        resource_version: str,
        timeout: float | None,
        rewrite: Callable[[Any], Awaitable[T]],
        **fields: Any,
    ) -> T:
        """Sends the verb. If the server lacks it, reads the object for `rewrite` to write back at that version."""
        try:
            return await self._write_by_name(verb, name, resource_version, timeout, **fields)
        except Unimplemented:
            if verb not in self._kind.rpcs:
                raise

        async def attempt() -> T:
            current = await self._collection.get(name, timeout)
            check_preconditions(current, resource_version)
            return await rewrite(current)

        return await retry_on_conflict(attempt, attempts=1 if resource_version else 10)


class SetsConditions(_ReadModifyWrite[T]):
    async def set_condition(
        self,
        name: str | ObjectKey,
        condition: Condition,
        *,
        expires_after: float | timedelta | None = None,
        resource_version: str = "",
        timeout: float | None = None,
    ) -> T:
        """Adds or replaces one condition, atomically. Its transition time changes only if its status does.

        With `expires_after`, in seconds, a True condition turns Unknown unless it is set again by then.
        """
        check_type("condition", condition, Condition, "a Condition")
        check_type("Condition.status", condition.status, str, "the text 'True', 'False' or 'Unknown'")
        if expires_after is not None:
            condition = copy.copy(condition)
            condition.expire_time = self._connection.clock.now() + _lifetime(expires_after)

        async def rewrite(obj: Any) -> T:
            return await self._write_status(obj, conditions.set_condition(obj, condition), timeout)

        return await self._write_or_rewrite(
            "set_condition", name, resource_version, timeout, rewrite, condition=condition
        )

    async def remove_condition(
        self, name: str | ObjectKey, type: str, *, resource_version: str = "", timeout: float | None = None
    ) -> T:
        """Removes one condition, atomically. It is no error if there is none of that type."""
        check_text("type", type)

        async def rewrite(obj: Any) -> T:
            return await self._write_status(obj, conditions.remove_condition(obj, type), timeout)

        return await self._write_or_rewrite("remove_condition", name, resource_version, timeout, rewrite, type=type)

    async def _write_status(self, obj: T, changed: bool, timeout: float | None) -> T:
        return await self._write_object("update_status", obj, None, timeout) if changed else obj


class Patches(_ReadModifyWrite[T], Finalizes[T]):
    async def patch(
        self,
        name: str | ObjectKey,
        patch: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        resource_version: str = "",
        timeout: float | None = None,
    ) -> T:
        """Applies a merge patch (a dict) or a JSON patch (a list) to the object's manifest, atomically."""
        check_type("patch", patch, (Mapping, list, tuple), "a dict, or a list of JSON patch operations")
        try:
            text = json.dumps(patch, default=_to_json_value)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise Invalid(f"the patch is not JSON: {error}") from None

        async def rewrite(obj: Any) -> T:
            from deviceapi.internal.codec.patch import Patch

            before = to_wire(obj)
            after = Patch(text).apply(self._kind, before)
            if (after.metadata.name, after.metadata.namespace) != (obj.metadata.name, obj.metadata.namespace):
                raise Invalid("metadata: a patch cannot change the name or the namespace")
            for verb, parts in (("update", ("metadata", "spec")), ("update_status", ("status",))):
                if any(getattr(after, part, None) != getattr(before, part, None) for part in parts):
                    obj = await self._write_object(
                        verb, self._collection.cls._from_wire(after), obj.metadata.resource_version, timeout
                    )
            patched: T = obj
            return patched

        return await self._write_or_rewrite("patch", name, resource_version, timeout, rewrite, patch=text)


class Deletes(Client[T]):
    async def delete(
        self, name: str | ObjectKey, *, resource_version: str = "", uid: str = "", timeout: float | None = None
    ) -> None:
        """Deletes the object or, while it has finalizers, marks it with a `deletion_timestamp`.

        With a `uid`, raises `Conflict` rather than delete a newer object of the same name.
        """
        check_text("resource_version", resource_version)
        check_text("uid", uid)
        request = self._collection.named_request("delete", name)
        last = None
        request.opts.resource_version = resource_version
        request.opts.uid = uid
        # Read the object first: NVIDIA's servers ignore preconditions, and a reconciler must know what it deleted,
        # which the empty response does not say.
        if "get" in self._kind.rpcs and (resource_version or uid or own_writes.are_recorded()):
            last = await self._collection.get(name, timeout)
            check_preconditions(last, resource_version, uid)
        await self._connection.unary(self._kind, "delete", request, request.name, timeout)
        if last is not None and own_writes.are_recorded():
            await self._record_deletion(last, timeout)

    async def _record_deletion(self, last: T, timeout: float | None) -> None:
        """Reads the object again, since a finalizer may keep it, even one that was added after `last` was read."""
        try:
            now = await self._collection.get(last.key, timeout)
        except ApiError as error:
            if isinstance(error, NotFound) or not last.metadata.finalizers:
                own_writes.record(self._connection, last, deleted=True)
        else:
            own_writes.record(self._connection, now)


def _lifetime(given: float | timedelta) -> timedelta:
    check_seconds("expires_after", given, or_timedelta=True)
    seconds = in_seconds(given)
    if not 0 < seconds <= _LONGEST_LIFETIME.total_seconds():
        raise Invalid(f"expires_after must be a number of seconds above 0, and at most ten years, not {given}")
    return timedelta(seconds=seconds)


def _to_json_value(value: object) -> object:
    """Encodes a value as a manifest does, so that a patch can hold any type that an object's fields can."""
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise ValueError(f"the time {value} has no time zone; give it one, such as datetime.UTC")
        time = timestamp_pb2.Timestamp()
        time.FromDatetime(value)
        return time.ToJsonString()
    if isinstance(value, timedelta):
        duration = duration_pb2.Duration()
        duration.FromTimedelta(value)
        return duration.ToJsonString()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Message):
        return fields_to_json(to_wire(value))
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
