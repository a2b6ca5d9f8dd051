"""Adapts a user's function of one object to a controller's reconcile function, which takes a key."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Generic, TypeVar

from deviceapi.errors import NotFound
from deviceapi.keys import DEFAULT_NAMESPACE, ObjectKey
from deviceapi.objects import Object
from deviceapi_client._clients.resource import ResourceClient
from deviceapi_client._controllers.controller import Result, TerminalError
from deviceapi_client._informers.lister import Lister
from deviceapi_client.predicates import Predicate

T = TypeVar("T", bound=Object)
R = TypeVar("R")

_requeues: ContextVar[list[float]] = ContextVar("requeues")


def requeue_after(seconds: float) -> None:
    """Requeues the running reconcile after this long, whatever it returns. Outside a reconcile it does nothing."""
    _requeues.get([]).append(seconds)


def in_seconds(span: float | timedelta) -> float:
    return span.total_seconds() if isinstance(span, timedelta) else span


async def await_user_function(called: Awaitable[R]) -> R:
    """Awaits what a user's function has returned, and raises a clear error if the function was not async."""
    if not inspect.isawaitable(called):
        raise TerminalError("it is a plain function; define it with 'async def'")
    return await called


class Reconciler(Generic[T]):
    """Looks up a key's object and calls the user's function with it. It also adds and removes the finalizer."""

    def __init__(
        self,
        function: Callable[[T], Awaitable[Result | None]],
        client: ResourceClient[T],
        lister: Lister[T],
        is_selected: Callable[[T], bool],
        finalizer: str,
    ) -> None:
        self._function = function
        self._client = client
        self._lister = lister
        self._is_selected = is_selected
        self._finalizer = finalizer

    async def __call__(self, key: ObjectKey) -> Result | None:
        obj = self._lister.get(key)
        if obj is None:
            return None
        if not self._finalizer:
            return await self._run(obj)
        has_finalizer = self._finalizer in obj.metadata.finalizers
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
        key = obj.key
        uid = obj.metadata.uid
        # Only a returned requeue delays the deletion, not one that `requeue_after` asks for.
        result = await await_user_function(self._function(obj))
        if result is None or result == Result():
            with contextlib.suppress(NotFound):
                await self._client.remove_finalizer(key, self._finalizer, uid=uid)
        return result

    async def _run(self, obj: T) -> Result | None:
        delays: list[float] = []
        _requeues.set(delays)  # Each reconcile has a task, and so a context, of its own.
        result = await await_user_function(self._function(obj))
        if not delays or not isinstance(result, Result | None):
            return result
        if result and result.requeue_after is not None:
            delays.append(in_seconds(result.requeue_after))
        return Result(requeue_after=min(delays))

    def with_finalizer_events(self, predicate: Predicate[T]) -> Predicate[T]:
        """Wraps a predicate, so that it cannot hide a deletion, or a selected object that needs the finalizer."""

        def passes(old: T | None, new: T | None) -> bool:
            if self._finalizer and new is not None:
                has_entered = self._is_selected(new) and not (old is not None and self._is_selected(old))
                lacks_finalizer = self._is_selected(new) and self._finalizer not in new.metadata.finalizers
                if has_entered or lacks_finalizer or new.metadata.deletion_timestamp:
                    return True
            return predicate(old, new)

        return passes


def owners_among(kind: type[Object]) -> Callable[[Any], Iterator[ObjectKey]]:
    """Returns a key function that maps an object to its owners of this kind."""
    owner_kind = kind._kind

    def keys(dependent: Object) -> Iterator[ObjectKey]:
        namespace = dependent.metadata.namespace if owner_kind.namespaced else DEFAULT_NAMESPACE
        for owner in dependent.metadata.owner_references:
            if (owner.api_version, owner.kind) == (owner_kind.api_version, owner_kind.name):
                yield ObjectKey(owner.name, namespace)

    return keys
