"""Waiting for one object to reach a state, through restarts of the server."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from deviceapi.errors import DeadlineExceeded, NotFound
from deviceapi.internal.codec.names import check_name
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.keys import ObjectKey
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi_client._transport.collection import Collection
from deviceapi_client._watches.reflector import Reflector

T = TypeVar("T", bound=Object)


async def wait_until(
    collection: Collection[T],
    key: ObjectKey,
    is_wanted: Callable[[T], bool],
    goal: str,
    timeout: float | None,
    *,
    exists: bool = False,
) -> T:
    """Returns the object once `is_wanted` accepts it. `goal` describes that state in the timeout's message.

    Pass `exists` if the caller has already seen the object. Its absence then counts as a deletion, and raises NotFound.
    """
    check_name(key.name, "name")
    described = f"{collection.kind.name} '{key}'"
    waiter = _Waiter(collection.cls, is_wanted, described, exists)
    scoped = Collection(collection.connection, collection.cls, key.namespace)
    reflector = Reflector(scoped, Selector(collection.kind, "", f"metadata.name={key.name}"), waiter)
    async with TaskScope() as tasks:
        tasks.spawn(reflector.run(), f"wait for {key}")
        await asyncio.wait([waiter.outcome], timeout=timeout)
    if waiter.outcome.done():
        return waiter.outcome.result()
    missed = f"{described} did not reach {goal} within {timeout} s"
    cause = reflector.problem or ("" if waiter.exists else "it does not exist")
    raise DeadlineExceeded(f"{missed}: {cause}" if cause else missed)


class _Waiter(Generic[T]):
    """This sink resolves `outcome` when its one object reaches the wanted state, or is deleted."""

    def __init__(self, cls: type[T], is_wanted: Callable[[T], bool], described: str, exists: bool) -> None:
        self._cls = cls
        self._is_wanted = is_wanted
        self._described = described
        self.exists = exists
        self.outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def replace(self, objects: Sequence[Any]) -> None:
        if objects:
            self.put(objects[0])
        elif self.exists:
            self._fail()

    def put(self, obj: Any) -> None:
        self.exists = True
        if self.outcome.done():
            return
        found = self._cls._from_wire(obj)
        if self._is_wanted(found):
            self.outcome.set_result(found)

    def delete(self, obj: Any) -> None:
        self._fail()

    def _fail(self) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(NotFound(f"{self._described} was deleted while it was waited for"))
