"""The cluster, through the `kubernetes` package: a connection, informers of its objects, and evictions."""

import copy
import logging
import math
import time
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar

from deviceapi.errors import Expired, Forbidden, Invalid, NotFound
from deviceapi.internal.cluster.http_errors import error_for
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.selectors import matches_labels
from deviceapi_client._informers.broadcaster import Broadcaster
from deviceapi_client._informers.cache import Form
from deviceapi_client._informers.lister import Lister
from deviceapi_client._statistics import InformerStatistics

try:
    import aiohttp
    from kubernetes.aio.client.exceptions import ApiException
    from kubernetes.aio.watch.watch import Watch

    from deviceapi.internal.cluster.connection import connect
    from deviceapi_client._evictions import evict_holders
except ImportError as error:
    raise ImportError("deviceapi_client.cluster needs an extra: pip install 'node-device-api[kubernetes]'") from error

__all__ = ["ClusterInformer", "connect", "evict_holders"]

log = logging.getLogger("deviceapi_client")

T = TypeVar("T")

# The API server ends each watch after this long, so a connection that has silently died is noticed soon after.
_WATCH_SECONDS = 120
_LIST_SECONDS = 60.0


class _List(Protocol[T]):
    items: list[T]


class ClusterInformer(Broadcaster[T]):
    """Caches what one of `kubernetes.aio`'s list methods returns, inside `async with`.

    `ClusterInformer(core.list_pod_for_all_namespaces, field_selector=f"spec.nodeName={node}")` has the handlers,
    indexers and lister of any informer, and can be a source of a `Controller`. Being refused before the first sync
    fails the block; later errors are tried again.
    """

    def __init__(self, list_objects: Callable[..., Awaitable[_List[T]]], /, *arguments: str, **options: str) -> None:
        super().__init__(
            list_objects.__name__.removeprefix("list_"), Form(lambda obj: obj, lambda obj: obj, copy.deepcopy)
        )
        self._list_objects = list_objects
        self._arguments = arguments
        self._options = options
        self._backoff = Backoff(0.1, 15.0)
        self._connected = False
        self._problem = self._version = ""
        self._heard_at = -math.inf
        self._lists = 0
        self._namespace = arguments[0] if arguments else options.get("namespace", "")
        self.lister: Lister[T] = Lister(self._cache, _select, dict, self._namespace)
        """Reads the cache. Objects that have no namespace, such as nodes, are found by their name alone."""

    async def __aenter__(self) -> Self:
        self._scope = await TaskScope().__aenter__()
        self._start(self._scope)
        self._spawn(self._run)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._stop()
        await self._scope.__aexit__(kind, error, traceback)

    def statistics(self) -> InformerStatistics:
        """How it stands now. A quiet cluster speaks about once a minute."""
        return InformerStatistics(
            kind=self._name,
            namespace=self._namespace,
            label_selector=self._options.get("label_selector", ""),
            field_selector=self._options.get("field_selector", ""),
            connected=self._connected,
            problem=self._problem,
            staleness=time.monotonic() - self._heard_at,
            resource_version=self._version,
            objects=len(self._cache.objects),
            backlog=self._backlog,
            lists=self._lists,
        )

    async def _run(self) -> None:
        while True:
            try:
                await self._follow()
            except ApiException as error:
                kind = error_for(error.status)
                if kind in (Invalid, Forbidden, NotFound) and not self.has_synced:
                    refusal = Forbidden if kind is Forbidden else Invalid  # It is no object that was not found.
                    raise refusal(f"the cluster refuses to list {self._name}: {error.body}") from None
                if kind is not Expired:
                    self._note(f"{error.status} {error.reason}")
            except Exception as error:  # The package raises anything at all for an answer that it does not expect.
                if not (self.has_synced or isinstance(error, aiohttp.ClientError | OSError)):
                    raise
                self._note(str(error) or type(error).__name__)
            finally:
                self._connected = False
            await self._backoff.sleep()

    async def _follow(self) -> None:
        """Resumes only after a watch that spoke and ended well.

        A cluster that was restored from a backup answers a watch from its lost future with silence, not an error.
        """
        listed: Any = await self._list_objects(*self._arguments, **self._options, _request_timeout=_LIST_SECONDS)
        if isinstance(listed, dict):
            raise TypeError(f"{self._name} gives plain dicts; a ClusterInformer needs a typed list method")
        self._version = listed.metadata.resource_version
        self._heard_at = time.monotonic()
        self._lists += 1
        self._connected = True
        self._cache.replace(listed.items)
        watched_from = None
        while watched_from != self._version:
            watched_from = self._version
            await self._watch()

    async def _watch(self) -> None:
        watch: Any = Watch()  # type: ignore[no-untyped-call]
        async with watch.stream(
            self._list_objects,
            *self._arguments,
            **self._options,
            resource_version=self._version,
            allow_watch_bookmarks=True,
            timeout_seconds=_WATCH_SECONDS,
            _request_timeout=_WATCH_SECONDS + 15.0,
        ) as events:
            async for event in events:
                if not isinstance(event, dict):
                    raise ConnectionError("the watch sent something that is not JSON")
                if event["type"] == "DELETED":
                    self._cache.delete(event["object"])
                elif event["type"] != "BOOKMARK":
                    self._cache.put(event["object"])
                self._version = watch.resource_version
                self._heard_at = time.monotonic()
                self._problem = ""
                self._backoff.reset()

    def _note(self, problem: str) -> None:
        if not self._problem:
            log.warning("Watching the cluster's %s failed, and is tried again: %s", self._name, problem)
        self._problem = problem


def _select(labels: str, fields: str) -> Callable[[Any], bool]:
    if fields:
        raise Invalid("a cluster lister takes no field selector; give it to the ClusterInformer, or add an indexer")
    return lambda obj: matches_labels(labels, obj.metadata.labels or {})
