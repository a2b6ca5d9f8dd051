"""Adapts a user's function of one object to a controller's reconcile function, which takes a key."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from deviceapi.errors import NotFound
from deviceapi.internal.runtime.arguments import check_plain_function, in_seconds
from deviceapi.keys import ObjectKey, key_of
from deviceapi.objects import Object
from deviceapi_client._controllers.controller import MisusedReconciler, Result
from deviceapi_client._informers.lister import Lister
from deviceapi_client._kubernetes.kinds import KubernetesObject
from deviceapi_client._manager import running
from deviceapi_client.predicates import Predicate

T = TypeVar("T", bound=Object | KubernetesObject)
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")


class FinalizerClient(Protocol[T_co]):
    async def add_finalizer(self, key: ObjectKey, finalizer: str, /, *, resource_version: str) -> T_co: ...

    async def remove_finalizer(self, key: ObjectKey, finalizer: str, /, *, uid: str) -> T_co: ...


async def await_user_function(called: Awaitable[R]) -> R:
    """Awaits what a user's function has returned, and raises a clear error if the function was not async."""
    if not inspect.isawaitable(called):
        raise MisusedReconciler("it is a plain function; define it with 'async def'")
    return await called


class Reconciler(Generic[T]):
    """Looks up a key's object and calls the user's function with it. It also adds and removes the finalizer."""

    def __init__(
        self,
        function: Callable[[T], Awaitable[Result | None]],
        client: FinalizerClient[T],
        lister: Lister[T],
        is_selected: Callable[[T], bool],
        finalizer: str,
        on_gone: Callable[[running.RunningReconcile], Awaitable[None]],
    ) -> None:
        self._on_gone = on_gone
        self._function = function
        self._client = client
        self._lister = lister
        self._is_selected = is_selected
        self._finalizer = finalizer
        self.enqueue: Callable[[ObjectKey], None] = lambda key: None
        """Is set to the method of its controller, once that exists."""

    async def __call__(self, key: ObjectKey) -> Result | None:
        obj = self._lister.get(key)
        if obj is None:
            await self._on_gone(running.RunningReconcile(self.enqueue, key))
            return None
        if not self._finalizer:
            return await self._run(obj)
        has_finalizer = self._finalizer in (obj.metadata.finalizers or ())
        if obj.metadata.deletion_timestamp:
            return await self._clean_up(obj) if has_finalizer else None
        if not self._is_selected(obj):
            return None
        if not has_finalizer:  # It is added first, so that a crash cannot leave work that nobody cleans up.
            try:
                version = obj.metadata.resource_version
                obj = await self._client.add_finalizer(key, self._finalizer, resource_version=version)
            except NotFound:
                return None
        return await self._run(obj)

    async def _clean_up(self, obj: T) -> Result | None:
        key = key_of(obj)
        uid = obj.metadata.uid
        result = await self._run(obj, is_cleaning_up=True)
        if result is None or result == Result():
            with contextlib.suppress(NotFound):
                await self._client.remove_finalizer(key, self._finalizer, uid=uid)
        return result

    async def _run(self, obj: T, *, is_cleaning_up: bool = False) -> Result | None:
        reconcile = running.RunningReconcile(self.enqueue, key_of(obj))
        running.current.set(reconcile)
        result = await await_user_function(self._function(obj))
        # A wait that `has_lasted` has begun does not delay a deletion.
        delays = reconcile.delays if reconcile.is_unfinished or not is_cleaning_up else []
        if not delays or not isinstance(result, Result | None):
            return result
        if result and result.requeue_after is not None:
            delays.append(in_seconds(result.requeue_after))
        return Result(requeue_after=min(delays))

    def with_finalizer_events(self, predicate: Predicate[T]) -> Predicate[T]:
        """Wraps a predicate, so that it cannot hide a deletion, or a selected object that needs the finalizer."""
        check_plain_function("each of predicates", predicate, "old", "new")

        def passes(old: T | None, new: T | None) -> bool:
            if self._finalizer and new is not None:
                has_entered = self._is_selected(new) and not (old is not None and self._is_selected(old))
                lacks_finalizer = self._is_selected(new) and self._finalizer not in (new.metadata.finalizers or ())
                if has_entered or lacks_finalizer or new.metadata.deletion_timestamp:
                    return True
            return predicate(old, new)

        return passes
