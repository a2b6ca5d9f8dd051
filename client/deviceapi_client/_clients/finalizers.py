"""Adding and removing one finalizer, for any kind that can be patched or updated."""

import json
from collections.abc import Callable
from typing import TypeVar

from deviceapi.errors import Unimplemented
from deviceapi.internal.codec.names import check_qualified_name
from deviceapi.internal.runtime.arguments import check_text
from deviceapi.internal.runtime.backoff import retry_on_conflict
from deviceapi.keys import ObjectKey
from deviceapi.objects import Object
from deviceapi_client._clients.base import Client, check_preconditions

T = TypeVar("T", bound=Object)

_ATTEMPTS = 100


class Finalizes(Client[T]):
    """This mixin adds or removes one finalizer, and retries if another writer changes the object meanwhile."""

    async def add_finalizer(
        self,
        name: str | ObjectKey,
        finalizer: str,
        *,
        resource_version: str = "",
        uid: str = "",
        timeout: float | None = None,
    ) -> T:
        """Blocks the object's deletion until this finalizer is removed. Raises `Invalid` if it is being deleted."""
        check_text("finalizer", finalizer)
        check_qualified_name(finalizer, "the finalizer")
        obj = await self._edit_finalizers(
            name, lambda old: list(dict.fromkeys([*old, finalizer])), resource_version, uid, timeout
        )
        if finalizer not in obj.metadata.finalizers:
            raise Unimplemented("this server does not keep finalizers")
        return obj

    async def remove_finalizer(
        self,
        name: str | ObjectKey,
        finalizer: str,
        *,
        resource_version: str = "",
        uid: str = "",
        timeout: float | None = None,
    ) -> T:
        """Removes the finalizer, if the object has it. Removing the last one completes a pending deletion."""
        check_text("finalizer", finalizer)
        return await self._edit_finalizers(
            name, lambda old: [each for each in old if each != finalizer], resource_version, uid, timeout
        )

    async def _edit_finalizers(
        self,
        name: str | ObjectKey,
        edit: Callable[[list[str]], list[str]],
        version: str,
        uid: str,
        timeout: float | None,
    ) -> T:
        check_text("resource_version", version)
        check_text("uid", uid)

        async def attempt() -> T:
            obj = await self._collection.get(name, timeout)
            if uid and obj.metadata.uid != uid:
                return obj  # No retry can cure this conflict, so it is raised below.
            check_preconditions(obj, version)
            edited = edit(obj.metadata.finalizers)
            if edited == obj.metadata.finalizers:
                return obj
            obj.metadata.finalizers = edited
            return await self._write_finalizers(obj, timeout)

        obj = await retry_on_conflict(attempt, attempts=1 if version else _ATTEMPTS)
        check_preconditions(obj, "", uid)
        return obj

    async def _write_finalizers(self, obj: T, timeout: float | None) -> T:
        """Prefers a patch, because an update would rewrite the spec, and round its times to microseconds."""
        if "patch" not in self._kind.rpcs:
            return await self._write_object("update", obj, None, timeout)
        patch = json.dumps({"metadata": {"finalizers": obj.metadata.finalizers}})
        return await self._write_by_name("patch", obj.key, obj.metadata.resource_version, timeout, patch=patch)
