"""Runs a reconcile function for each object that may need it."""

import asyncio
import contextlib
import inspect
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from http import HTTPStatus
from types import TracebackType
from typing import Any, Self, TypeVar

from deviceapi.clock import Clock
from deviceapi.errors import Conflict, Forbidden, Unavailable
from deviceapi.internal.runtime.arguments import (
    as_iterable,
    check_async_function,
    check_int,
    check_plain_function,
    check_seconds,
    check_text,
    check_type,
    in_seconds,
    not_a_key,
    wrong_type,
)
from deviceapi.internal.runtime.openable import Openable
from deviceapi.internal.runtime.tasks import TaskScope, is_cancelling, isolated
from deviceapi.internal.runtime.write_log import Version
from deviceapi.keys import DEFAULT_NAMESPACE, ObjectKey, key_of
from deviceapi_client._clientset import Clientset
from deviceapi_client._controllers.hangs import HUNG_SECONDS, HangDetector
from deviceapi_client._controllers.mapper import Mapper
from deviceapi_client._controllers.queue import WorkQueue
from deviceapi_client._controllers.rate_limiter import RateLimiter
from deviceapi_client._controllers.self_wakes import PAUSE_SECONDS, SelfWakeDetector
from deviceapi_client._controllers.source import Source
from deviceapi_client._failures import http_status_of, report_failure
from deviceapi_client._informers.informer import SharedInformer
from deviceapi_client._statistics import ControllerStatistics
from deviceapi_client._transport import own_writes
from deviceapi_client._transport.connection import Connected, Connection
from deviceapi_client.predicates import Predicate

log = logging.getLogger("deviceapi_client")

T = TypeVar("T")
S = TypeVar("S")

# How long a key's next run waits for the cache to show its last write. After that, listers overlay the write.
CATCH_UP_SECONDS = 1.0
GRACE_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a reconcile asks for next. Returning None asks for nothing."""

    requeue_after: float | timedelta | None = None
    """Run again after this long, in seconds, even if nothing changes."""

    def __post_init__(self) -> None:
        check_seconds("requeue_after", self.requeue_after, or_timedelta=True)


class TerminalError(Exception):
    """Raise it from a reconcile for a failure that a retry cannot cure. Any other error is retried."""


class MisusedReconciler(TerminalError):
    """The user's function is not async, or has returned something that is not a `Result`."""


class Controller(Connected, Openable):
    """Calls `reconcile(key)` for every object at the start, and again whenever it changes or is deleted.

    Changes that arrive while a key is queued are merged into one call, and a key never runs twice at once. A
    reconcile reads from listers, which never show it an object older than the controller's own last write.

    Args:
        reconcile: Does whatever the object with this key needs. The object may have been deleted.
        informer: Supplies the keys: an `Informer`, a `ClusterInformer`, or any `Source` of objects with `metadata`.
        keys: Maps an object of `informer` to the keys to reconcile, as for `watch`. By default, to its own key.
        workers: How many keys may run at once.
        timeout: Seconds after which a reconcile is cancelled, and retried.
        hung_after: Seconds after which a reconcile is reported as hung. By default a minute more than `timeout`.
        predicates: A change is acted on only if all of these pass it. One that raises counts as passed.
        rate_limiter: Spaces the retries.
        name: Names the controller in logs and metrics. By default it is the function's name.
        clientset: The controller uses this clientset's clock, and shows in its statistics, its metrics and a fake's
            `settle`. By default it is the clientset of `informer`, if that is an `Informer`.
    """

    def __init__(
        self,
        reconcile: Callable[[ObjectKey], Awaitable[Result | None]],
        informer: Source[T],
        *,
        keys: Callable[[T], Iterable[ObjectKey]] | None = None,
        workers: int = 1,
        timeout: float | None = None,
        hung_after: float | None = None,
        predicates: Sequence[Predicate[T]] = (),
        rate_limiter: RateLimiter | None = None,
        name: str = "",
        clientset: Clientset | None = None,
    ) -> None:
        check_async_function("reconcile", reconcile, "key")
        _check_source("informer", informer)
        check_int("workers", workers)
        check_seconds("timeout", timeout)
        check_seconds("hung_after", hung_after)
        check_type("rate_limiter", rate_limiter, (RateLimiter, type(None)), "a RateLimiter")
        check_text("name", name)
        check_type("clientset", clientset, (Clientset, type(None)), "a Clientset")
        if workers < 1:
            raise ValueError("a controller needs at least one worker")
        self.name = name or getattr(reconcile, "__qualname__", type(reconcile).__name__)
        self._reconcile = reconcile
        self._informer = informer
        self._workers = workers
        self._timeout = timeout
        self._hangs = HangDetector(self.name, (timeout or 0) + HUNG_SECONDS if hung_after is None else hung_after)
        if clientset is not None:
            super().__init__(clientset)
        else:
            super().__init__(informer if isinstance(informer, Connected) else Connection((), None, Clock()))
        self._namespace = informer.statistics().namespace or DEFAULT_NAMESPACE
        self._limiter = rate_limiter or RateLimiter()
        self._mappers: list[Mapper[Any]] = []
        self.reset()
        self.watch(informer, keys or _own_key, predicates=predicates)

    def reset(self) -> None:
        """Resets a controller that has stopped, so that it can run again with the same sources."""
        if self in self._connection.controllers:
            raise RuntimeError("the controller is running")
        self._queue: WorkQueue[ObjectKey] = WorkQueue(self._limiter, clock=self._connection.clock)
        self._failed_in_outage: set[ObjectKey] = set()
        self._outages_ended = 0
        self._own_writes = own_writes.OwnWrites()
        self._self_wakes = SelfWakeDetector(self.name)
        self._outcomes: Counter[str] = Counter()
        self._busy_seconds = 0.0
        self._stopping = asyncio.Event()
        self._grace = GRACE_SECONDS
        self._has_started = False
        self._is_working = False

    def watch(
        self,
        source: Source[S],
        keys: Callable[[S], Iterable[ObjectKey]],
        *,
        predicates: Sequence[Predicate[S]] = (),
    ) -> Self:
        """Adds a source. `keys` says what to reconcile when one of its objects changes, and is retried if it raises."""
        if self._has_started:
            raise RuntimeError("add a controller's sources before it runs")
        _check_source("source", source)
        check_plain_function("keys", keys, "obj")
        predicates = list(as_iterable("predicates", predicates, "functions"))
        for index, predicate in enumerate(predicates):
            check_plain_function(f"predicates[{index}]", predicate, "old", "new")
        self._mappers.append(
            Mapper(
                source,
                keys,
                predicates,
                enqueue=self._enqueue_for_change,
                limiter=self._limiter,
                clock=self._connection.clock,
                name=self.name,
            )
        )
        return self

    def enqueue(self, key: ObjectKey | str) -> None:
        """Queues a reconcile of the key, for a cause that no source knows of."""
        key = self._as_key("key", key)
        self._self_wakes.note_request(key)
        self._queue.add(key)

    def _enqueue_for_change(self, key: ObjectKey | str, version: Version) -> None:
        key = self._as_key("each result of keys", key)
        self._self_wakes.note_change(key, version)
        self._queue.add(key)

    def _as_key(self, argument: str, key: ObjectKey | str) -> ObjectKey:
        if isinstance(key, ObjectKey):
            return key
        if not isinstance(key, str):
            raise not_a_key(argument, key)
        return ObjectKey(key, self._namespace)

    def statistics(self) -> ControllerStatistics:
        """Returns a snapshot of its state."""
        return ControllerStatistics(
            name=self.name,
            has_synced=self._is_working,
            queue=self._queue.statistics(),
            sources=tuple(mapper.source.statistics() for mapper in self._mappers),
            reconciles=dict(self._outcomes),
            reconcile_seconds=self._busy_seconds,
            hung=len(self._hangs.hung),
            self_wakes=self._self_wakes.count,
        )

    def stop(self, grace: float = GRACE_SECONDS) -> None:
        """Makes `run` return. No reconcile starts after this, and those that are running get `grace` seconds to end."""
        check_seconds("grace", grace)
        self._grace = grace
        self._queue.shut_down()
        self._stopping.set()

    async def run(self) -> None:
        """Waits for every source to sync, then works until `stop` is called or this is cancelled."""
        async with self:
            await self._stopping.wait()

    async def __aenter__(self) -> Self:
        """Runs the controller in the background. Leaving the block stops it, at once if by an exception."""
        if self._has_started:
            raise RuntimeError("a controller runs only once; make a new one, or reset it")
        self._has_started = True
        self._tasks = await TaskScope().__aenter__()
        self._main = self._tasks.spawn(self._work(), f"controller {self.name}")
        self._connection.controllers.append(self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop(self._grace)
        try:
            if error is None and self._is_working:
                await asyncio.wait([self._main], timeout=self._grace)
        finally:
            self._connection.controllers.remove(self)
            await self._tasks.__aexit__(kind, error, traceback)

    async def _work(self) -> None:
        own_writes.current.set(self._own_writes)
        # Every source syncs before any is subscribed to, since one source's `keys` may read another's lister.
        for mapper in self._mappers:
            await mapper.source.wait_for_sync()
        with contextlib.ExitStack() as subscribed:
            self._connection.on_return.append(self._end_outage)
            subscribed.callback(self._connection.on_return.remove, self._end_outage)
            for mapper in self._mappers:
                subscribed.callback(mapper.stop)
                registration = mapper.subscribe()
                subscribed.callback(registration.remove)
                await registration.wait_for_sync()
            self._is_working = True
            async with asyncio.TaskGroup() as workers:
                for _ in range(self._workers):
                    workers.create_task(self._run_worker())

    def _end_outage(self) -> None:
        """Retries at once whatever was backing off because the server was down."""
        self._outages_ended += 1
        while self._failed_in_outage:
            key = self._failed_in_outage.pop()
            self._queue.forget(key)
            self._queue.add(key)
        for mapper in self._mappers:
            mapper.retry_now()

    async def _run_worker(self) -> None:
        while (key := await self._queue.get()) is not None:
            try:
                if self._self_wakes.begin_run(key):
                    await asyncio.sleep(PAUSE_SECONDS)
                    if self._stopping.is_set():
                        return
                if isinstance(self._informer, SharedInformer):
                    await self._informer.catch_up(key, CATCH_UP_SECONDS)
                started = time.monotonic()
                self._outcomes[await self._attempt(key)] += 1
                self._busy_seconds += time.monotonic() - started
                self._own_writes.forget_seen()
                self._self_wakes.end_run(key)
            finally:
                self._queue.done(key)
            await asyncio.sleep(0)  # A reconcile that never awaits must not starve the informers.

    async def _attempt(self, key: ObjectKey) -> str:
        """Reconciles the key, queues any retry, and returns the outcome's name for the statistics."""
        queue = self._queue
        limit = asyncio.timeout(self._timeout)
        outages_ended = self._outages_ended
        self._failed_in_outage.discard(key)
        try:
            async with limit:
                result = await self._call_reconcile(key)
        except TerminalError as error:
            log.error("%s gave up on %s: %s", self.name, key, error)
            report_failure(f"{self.name}, on {key},", error, is_retried=True)
            queue.forget(key)
            return "terminal_error"
        except (Exception, asyncio.CancelledError) as error:
            if is_cancelling():
                raise asyncio.CancelledError from None
            report_failure(f"{self.name}, on {key},", error, is_retried=True)
            if limit.expired():
                log.error("%s took over %s s on %s, and will try again", self.name, self._timeout, key)
            else:
                level = logging.DEBUG if _is_a_conflict(error) else logging.ERROR
                may_be_a_bug = not (_is_a_conflict(error) or isinstance(error, Unavailable | Forbidden))
                log.log(level, "%s failed on %s, and will try again: %s", self.name, key, error, exc_info=may_be_a_bug)
            if outages_ended != self._outages_ended:  # The server returned while this ran.
                queue.forget(key)
            elif isinstance(error, Unavailable) or self._connection.is_in_outage:
                self._failed_in_outage.add(key)
            queue.add_rate_limited(key)
            return "error"
        queue.forget(key)
        delay = None if result is None else result.requeue_after
        if delay is None:
            return "success"
        seconds = in_seconds(delay)
        if seconds <= 0:
            self._self_wakes.note_request(key)
        queue.add_after(key, seconds)
        return "requeue"

    async def _call_reconcile(self, key: ObjectKey) -> Result | None:
        called = self._reconcile(key)
        if not inspect.isawaitable(called):
            raise MisusedReconciler("it is a plain function; define it with 'async def'")
        task = asyncio.ensure_future(called)
        with self._hangs.watching(key, task):
            result = await isolated(task)
        if result is not None and not isinstance(result, Result):
            raise MisusedReconciler(f"it returned a {type(result).__name__}, not a Result or None")
        return result


def _is_a_conflict(error: BaseException) -> bool:
    """Kubernetes also answers 409 for an object that exists already, which a retry may never cure."""
    is_the_clusters = http_status_of(error) == HTTPStatus.CONFLICT and "AlreadyExists" not in str(error)
    return is_the_clusters or isinstance(error, Conflict)


def _check_source(argument: str, source: object) -> None:
    if not all(hasattr(source, method) for method in ("wait_for_sync", "add_event_handler", "statistics")):
        raise wrong_type(argument, source, "an informer, such as informers.device_v1alpha1.gpus, or another Source")


def _own_key(obj: object) -> list[ObjectKey]:
    return [key_of(obj)]
