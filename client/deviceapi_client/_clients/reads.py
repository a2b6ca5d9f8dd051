"""The verbs that read. A generated client inherits those that its kind has."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from deviceapi.conditions import find_condition
from deviceapi.errors import Invalid
from deviceapi.health import ConditionStatus
from deviceapi.internal.runtime.arguments import check_plain_function, check_seconds, check_text
from deviceapi.keys import ObjectKey
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi_client._clients.base import Client
from deviceapi_client._watches.waiting import wait_until
from deviceapi_client._watches.watch import Watch

T = TypeVar("T", bound=Object)
L = TypeVar("L")


class Gets(Client[T]):
    async def get(self, name: str | ObjectKey, *, timeout: float | None = None) -> T:
        """Returns the object's latest state. Raises `NotFound`."""
        return await self._collection.get(name, timeout)


class Lists(Client[T], Generic[T, L]):
    async def list(self, *, label_selector: str = "", field_selector: str = "", timeout: float | None = None) -> L:
        """Returns a list of the selected objects, with the version to watch from in `.metadata.resource_version`."""
        listed: L = await self._collection.list(Selector(self._kind, label_selector, field_selector), timeout)
        return listed


class Watches(Client[T]):
    def watch(self, *, resource_version: str = "", label_selector: str = "", field_selector: str = "") -> Watch[T]:
        """Watches every change after a version. Without a version, it first sends ADDED for each existing object.

        An object that enters or leaves the selection arrives as ADDED or DELETED. For a watch that outlives errors,
        use an informer.
        """
        check_text("resource_version", resource_version)
        return Watch(self._collection, Selector(self._kind, label_selector, field_selector), resource_version)


class Waits(Client[T]):
    async def wait_for(
        self,
        name: str | ObjectKey,
        predicate: Callable[[T], bool] | None = None,
        *,
        condition: str = "",
        status: ConditionStatus = "True",
        timeout: float | None = None,
    ) -> T:
        """Returns the object once it exists, has `condition` at `status`, and satisfies `predicate`.

        It keeps waiting through a restart of the server. Raises `DeadlineExceeded` after `timeout` seconds, if that is
        given, and `NotFound` if the object is deleted meanwhile.
        """
        if predicate is not None:
            check_plain_function("predicate", predicate, "obj")
        check_text("condition", condition)
        check_text("status", status)
        check_seconds("timeout", timeout)
        if condition and not (self._kind.has_conditions and status in ("True", "False", "Unknown")):
            raise Invalid(f"a {self._kind.name} has no condition that can be {status!r}")

        def is_wanted(obj: Any) -> bool:
            if condition:
                found = find_condition(obj, condition)
                if found is None or found.status != status:
                    return False
            return not predicate or predicate(obj)

        goal = f"{condition}={status}" if condition else "the wanted state"
        return await wait_until(self._collection, await self._collection.full_key(name), is_wanted, goal, timeout)
