"""The verbs that write, for any kind. Each becomes an edit, which the kind's binding may refuse."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.tasks import uninterrupted
from deviceapi.keys import ObjectKey
from deviceapi_server.api import conditions
from deviceapi_server.api.binding import Binding
from deviceapi_server.api.objects import Edit, Objects
from deviceapi_server.api.requests import key_of
from deviceapi_server.api.writers import current_writer

if TYPE_CHECKING:
    from deviceapi.internal.codec.patch import Patch

# Up to this size a patch takes a few milliseconds. The object's size counts too, since it is converted to JSON.
_QUICK_PATCH_BYTES = 8 * 1024
# After this many tries a large patch is applied inside the write, so that a busy object cannot starve it.
_TRIES_ON_A_THREAD = 4


class _ObjectChanged(Exception):
    """The object changed while its patch was being applied on a thread."""


class Writes:
    """This class handles one kind's write verbs. Each method takes its verb's request, and returns encoded bytes."""

    def __init__(self, binding: Binding[Any], objects: Objects) -> None:
        self._binding = binding
        self._kind = binding.kind
        self._objects = objects
        self._patching = asyncio.Lock()

    async def create(self, request: Any) -> bytes:
        key, obj = self._object_in(request)
        return await self._objects.create(key, obj, self._binding.admit_create)

    async def update(self, request: Any) -> bytes:
        key, obj = self._object_in(request)

        def edit(proposed: Any) -> None:
            _check_uid(proposed, obj.metadata.uid)
            for name in ("labels", "annotations"):
                if request.opts.replace_labels_and_annotations or getattr(obj.metadata, name):
                    proposed.metadata.ClearField(name)
                    getattr(proposed.metadata, name).update(getattr(obj.metadata, name))
            for name in ("finalizers", "owner_references") if request.opts.replace_labels_and_annotations else ():
                if obj.metadata.resource_version:  # Without a version, the client may have missed others' additions.
                    proposed.metadata.ClearField(name)
                kept = getattr(proposed.metadata, name)
                earlier = list(kept)
                kept.extend(each for each in getattr(obj.metadata, name) if each not in earlier)
            if self._kind.has_field("spec"):
                proposed.spec.CopyFrom(obj.spec)

        return await self._modify(key, edit, obj.metadata.resource_version)

    async def update_status(self, request: Any) -> bytes:
        key, obj = self._object_in(request)

        def edit(proposed: Any) -> None:
            _check_uid(proposed, obj.metadata.uid)
            proposed.status.CopyFrom(obj.status)

        version = obj.metadata.resource_version
        return await self._modify(key, edit, version, blind=not version)

    async def set_condition(self, request: Any) -> bytes:
        request.condition.writer = current_writer.get()  # This tells `conditions.sign` that empty fields are meant.

        def edit(proposed: Any) -> None:
            self._binding.admit_condition(proposed, request.condition.type)
            conditions.put(proposed.status.conditions, request.condition)

        key = key_of(request)
        stored = self._objects.find(key)
        is_reserved = stored is not None and self._binding.has_room_for(stored, request.condition)
        return await self._modify(key, edit, request.resource_version, limited=not is_reserved)

    async def remove_condition(self, request: Any) -> bytes:
        def edit(proposed: Any) -> None:
            self._binding.admit_condition(proposed, request.type)
            conditions.remove(proposed.status.conditions, request.type)

        return await self._modify(key_of(request), edit, request.resource_version, limited=False)

    async def patch(self, request: Any) -> bytes:
        # This import would slow the server's start, and most nodes never patch.
        from deviceapi.internal.codec.patch import Patch

        key = key_of(request)
        version = request.resource_version
        kind = self._kind
        if len(request.patch) + self._objects.size_of(key) <= _QUICK_PATCH_BYTES:
            patch = Patch(request.patch)
            return await self._write_patched(key, version, patch, functools.partial(patch.apply, kind))
        async with self._patching:  # A thread cannot be cancelled, so the lock is held until it ends.
            patch = await uninterrupted(asyncio.to_thread(Patch, request.patch))
            for _ in range(_TRIES_ON_A_THREAD):
                source = self._objects.get(key, version)
                prepared = await uninterrupted(asyncio.to_thread(patch.apply, kind, source))
                with contextlib.suppress(_ObjectChanged):
                    return await self._write_patched(
                        key, version, patch, functools.partial(_unless_changed, source, prepared)
                    )
            return await self._write_patched(key, version, patch, functools.partial(patch.apply, kind))

    async def _write_patched(self, key: ObjectKey, version: str, patch: "Patch", apply: Callable[[Any], Any]) -> bytes:
        kind = self._kind

        def edit(proposed: Any) -> None:
            patched = apply(proposed)
            if ObjectKey(patched.metadata.name, patched.metadata.namespace) != key:
                raise Invalid("metadata: a patch cannot change the name or the namespace")
            self._objects.check_version(key, proposed, patched.metadata.resource_version)
            _check_uid(proposed, patched.metadata.uid)
            for verb, part in (("update", "spec"), ("update_status", "status")):
                if verb not in kind.rpcs and kind.has_field(part) and getattr(patched, part) != getattr(proposed, part):
                    raise Invalid(f"{part}: clients cannot change the {part} of a {kind.name}")
            proposed.CopyFrom(patched)

        return await self._modify(key, edit, version, blind=not (version or patch.is_conditional))

    async def delete(self, request: Any) -> bytes:
        options = request.opts
        await self._objects.delete(key_of(request), options.resource_version, options.uid, self._binding.admit_delete)
        return b""

    async def _modify(
        self, key: ObjectKey, edit: Edit, version: str, *, blind: bool = False, limited: bool = True
    ) -> bytes:
        admit = functools.partial(self._binding.admit_update, blind=blind)
        return await self._objects.modify(key, edit, version, admit, limited=limited)

    def _object_in(self, request: Any) -> tuple[ObjectKey, Any]:
        obj = getattr(request, self._kind.field)
        return key_of(obj.metadata, "metadata."), obj


def _unless_changed(source: Any, prepared: Any, current: Any) -> Any:
    if current != source:
        raise _ObjectChanged
    return prepared


def _check_uid(current: Any, uid: str) -> None:
    if uid and uid != current.metadata.uid:
        raise Invalid(f"metadata.uid: it is {current.metadata.uid} and cannot change; leave it empty, or read again")
