"""Access to the cluster through the `kubernetes` package: a connection, informers of its objects, and evictions."""

import contextlib
import copy
import logging
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar

from deviceapi.clock import Clock
from deviceapi.errors import ApiError, Expired, Forbidden, Invalid, NotFound, Unavailable
from deviceapi.internal.cluster.http_errors import error_for
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.openable import Openable
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi_client._informers.broadcaster import Broadcaster
from deviceapi_client._informers.cache import Cache, Form
from deviceapi_client._informers.lister import Lister
from deviceapi_client._kubernetes.holders import pods_on
from deviceapi_client._statistics import InformerStatistics

try:
    import aiohttp
    from kubernetes.aio.client.exceptions import ApiException
    from kubernetes.aio.watch.watch import Watch

    from deviceapi.internal.cluster.api_client import connect
    from deviceapi.internal.cluster.reflector import Reflector, WatchEvent
    from deviceapi_client._drain import drain
    from deviceapi_client._evictions import Eviction, EvictionOutcome, evict_holders
    from deviceapi_client._kubernetes.informer import select_by_labels
except ImportError as error:
    raise ImportError("deviceapi_client.cluster needs an extra: pip install 'node-device-api[kubernetes]'") from error

__all__ = [
    "ClusterInformer",
    "Eviction",
    "EvictionOutcome",
    "connect",
    "drain",
    "evict_holders",
    "pods_on",
]

log = logging.getLogger("deviceapi_client")

T = TypeVar("T")

# The API server ends each watch after this long, so a connection that has silently died is noticed soon after.
_WATCH_SECONDS = 120
_LIST_SECONDS = 60.0


class _List(Protocol[T]):
    """The result of one of the `kubernetes` package's list methods, such as a V1PodList."""

    items: list[T]


class ClusterInformer(Broadcaster[T], Openable):
    """Caches what one of `kubernetes.aio`'s list methods returns, inside `async with`.

    `ClusterInformer(core.list_pod_for_all_namespaces, field_selector=f"spec.nodeName={node}")` has the handlers,
    indexers and lister of any informer, and can be a source of a `Controller`. If the cluster refuses the first list,
    the block raises that error. Later errors are retried.
    """

    def __init__(self, list_objects: Callable[..., Awaitable[_List[T]]], /, *arguments: str, **options: str) -> None:
        super().__init__(_name_of(list_objects), Form(lambda obj: obj, lambda obj: obj, copy.deepcopy))
        self._options = options
        self._reflector = _ModelReflector(list_objects, arguments, options, self._cache)
        self._namespace = arguments[0] if arguments else options.get("namespace", "")
        self.lister: Lister[T] = Lister(self._cache, select_by_labels, dict, self._namespace)
        """Reads the cache. Objects that have no namespace, such as nodes, are found by their name alone."""

    async def __aenter__(self) -> Self:
        self._scope = await TaskScope().__aenter__()
        self._start(self._scope)
        self._spawn(self._reflector.run)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._stop()
        await self._scope.__aexit__(kind, error, traceback)

    def statistics(self) -> InformerStatistics:
        """Returns a snapshot of its state. A quiet cluster sends a bookmark only about once a minute."""
        return InformerStatistics(
            kind=self._name,
            namespace=self._namespace,
            label_selector=self._options.get("label_selector", ""),
            field_selector=self._options.get("field_selector", ""),
            connected=self._reflector.connected,
            problem=self._reflector.problem,
            staleness=time.monotonic() - self._reflector.last_contact,
            resource_version=self._reflector.version,
            objects=len(self._cache.objects),
            backlog=self._backlog,
            lists=self._reflector.lists,
        )


class _ModelReflector(Reflector[Any]):
    """Fills an informer's cache with the `kubernetes` package's models, through one of its list methods."""

    lists_after_every_error = True

    def __init__(
        self,
        list_objects: Callable[..., Awaitable[Any]],
        arguments: tuple[str, ...],
        options: dict[str, str],
        cache: Cache[Any],
    ) -> None:
        super().__init__(Backoff(0.1, 15.0), Clock())
        self._list_objects = list_objects
        self._arguments = arguments
        self._options = options
        self._cache = cache
        self._name = _name_of(list_objects)
        self.last_contact = -math.inf
        self.on_error = self._warn_or_raise

    async def _list(self) -> str:
        with self._translating_errors():
            listed = await self._list_objects(*self._arguments, **self._options, _request_timeout=_LIST_SECONDS)
            if isinstance(listed, dict):
                raise TypeError(f"{self._name} gives plain dicts; a ClusterInformer needs a typed list method")
            self.last_contact = time.monotonic()
            self.connected = True
            self._cache.replace(listed.items)
            return str(listed.metadata.resource_version)

    async def _watch(self) -> AsyncGenerator[WatchEvent[Any], None]:
        """Yields the events of one watch after another, as long as each of them delivers something.

        A cluster that was restored from a backup answers a watch from a version that it no longer has with silence,
        not with an error. So a silent watch counts as expired.
        """
        watched_from = None
        while watched_from != self.version:
            watched_from = self.version
            watch: Any = Watch()  # type: ignore[no-untyped-call]
            with self._translating_errors():
                async with watch.stream(
                    self._list_objects,
                    *self._arguments,
                    **self._options,
                    resource_version=self.version,
                    allow_watch_bookmarks=True,
                    timeout_seconds=_WATCH_SECONDS,
                    _request_timeout=_WATCH_SECONDS + 15.0,
                ) as events:
                    async for event in events:
                        if not isinstance(event, dict):
                            raise ConnectionError("the watch sent something that is not JSON")
                        yield WatchEvent(event["type"], event["object"], watch.resource_version)
        raise Expired("the watch ended without an event")

    def _apply(self, event: WatchEvent[Any]) -> None:
        self.last_contact = time.monotonic()
        with self._translating_errors():  # A malformed object fails only when the cache reads it.
            if event.type == "DELETED":
                self._cache.delete(event.object)
            elif event.type != "BOOKMARK":
                self._cache.put(event.object)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turns an error that is worth a retry into `Expired` or `Unavailable`."""
        try:
            yield
        except ApiException as error:
            kind = error_for(error.status)
            if kind in (Invalid, Forbidden, NotFound) and not self._cache.has_synced:
                refusal = Forbidden if kind is Forbidden else Invalid  # A 404 here means a kind, not an object.
                raise refusal(f"the cluster refuses to list {self._name}: {error.body}") from None
            raise (Expired if kind is Expired else Unavailable)(f"{error.status} {error.reason}") from None
        except Exception as error:  # The package can raise any exception for a response that it does not expect.
            if not (self._cache.has_synced or isinstance(error, aiohttp.ClientError | OSError)):
                raise
            raise Unavailable(str(error) or type(error).__name__) from None

    def _warn_or_raise(self, error: ApiError) -> None:
        """Logs the first error of an outage. A refusal of the first list ends the informer."""
        if not isinstance(error, Unavailable):
            raise error
        if not self.problem:
            log.warning("Watching the cluster's %s failed, and will be retried: %s", self._name, error)


def _name_of(list_objects: Callable[..., object]) -> str:
    return list_objects.__name__.removeprefix("list_")
