"""Adding and removing one finalizer, for any kind that can be patched or updated."""

import json
from collections.abc import Callable
from typing import TypeVar

from deviceapi.errors import Conflict, Unimplemented
from deviceapi.internal.codec.names import check_qualified_name
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.keys import ObjectKey
from deviceapi.objects import Object
from deviceapi_client._clients.base import Client, check_preconditions

T = TypeVar("T", bound=Object)

_ATTEMPTS = 100


class Finalizes(Client[T]):
    async def add_finalizer(
        self,
        name: str | ObjectKey,
        finalizer: str,
        *,
        resource_version: str = "",
        uid: str = "",
        timeout: float | None = None,
    ) -> T:
        """Keeps the object from going until this finalizer is removed. Raises `Invalid` if it is being deleted."""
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
        """An object that is being deleted goes with its last one. It is no error if it lacks this one."""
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
        backoff = Backoff(0.002, 0.1)
        attempts = 0
        while True:
            check_preconditions(obj := await self._collection.get(name, timeout), version, uid)
            edited = edit(obj.metadata.finalizers)
            if edited == obj.metadata.finalizers:
                return obj
            obj.metadata.finalizers = edited
            try:
                return await self._write_finalizers(obj, timeout)
            except Conflict:
                if version or (attempts := attempts + 1) == _ATTEMPTS:
                    raise
            await backoff.sleep()

    async def _write_finalizers(self, obj: T, timeout: float | None) -> T:
        """A patch leaves the spec as it is stored, to the nanosecond."""
        if "patch" not in self._kind.rpcs:
            return await self._write_object("update", obj, None, timeout)
        patch = json.dumps({"metadata": {"finalizers": obj.metadata.finalizers}})
        return await self._write_by_name("patch", obj.key, obj.metadata.resource_version, timeout, patch=patch)
