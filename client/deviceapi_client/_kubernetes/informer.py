"""A factory's informer of one of Kubernetes' own kinds. It needs the `kubernetes` extra."""

import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from deviceapi.errors import ApiError, Forbidden, Invalid
from deviceapi.internal.cluster.connection import Document, NotDefined
from deviceapi.internal.cluster.reflector import Reflector, WatchEvent
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.selectors import matches_labels
from deviceapi_client._informers.broadcaster import Broadcaster
from deviceapi_client._informers.cache import Cache, Form
from deviceapi_client._informers.lister import Lister
from deviceapi_client._informers.restartable import RestartableInformer
from deviceapi_client._kubernetes.kinds import KubernetesKind
from deviceapi_client._kubernetes.models import build_model
from deviceapi_client._statistics import InformerStatistics
from deviceapi_client._transport.connection import Connected, Connection

log = logging.getLogger("deviceapi_client")

T = TypeVar("T")


class _Metadata(msgspec.Struct, rename="camel", gc=False):
    name: str
    resource_version: str
    uid: str = ""
    namespace: str = ""
    labels: dict[str, str] | None = None


class _Stored(NamedTuple):
    """An object as it is cached. Its JSON takes a fraction of the memory of its model."""

    metadata: _Metadata
    json: bytes


class KubernetesInformer(RestartableInformer[T]):
    """Has the handlers, indexers and lister of any informer. Its objects are the `kubernetes` package's models."""

    def __init__(
        self, connection: Connection, model: type[T], namespace: str, labels: str, fields: str, resync: float | None
    ) -> None:
        self._kind = KubernetesKind.of(model)
        form = Form(lambda obj: obj, lambda obj: obj, lambda obj: build_model(model, msgspec.json.decode(obj.json)))
        Broadcaster.__init__(self, self._kind.plural, form)
        Connected.__init__(self, connection)
        matches_labels(labels, {})  # This raises for a malformed selector.
        self._namespace = namespace if self._kind.namespaced else ""
        self._labels = labels
        self._fields = fields
        self._resync_period = resync
        self._reflector: _KindReflector = self._new_reflector()
        self.lister: Lister[T] = Lister(self._cache, select_by_labels, dict, self._namespace)
        """Reads the cache. Objects that have no namespace, such as nodes, are found by their name alone."""

    def statistics(self) -> InformerStatistics:
        """Returns a snapshot of its state. A quiet cluster sends a bookmark only about once a minute."""
        return InformerStatistics(
            kind=self._kind.name,
            api_version=self._kind.api_version,
            namespace=self._namespace,
            label_selector=self._labels,
            field_selector=self._fields,
            connected=self._reflector.connected,
            problem=self._reflector.problem,
            staleness=time.monotonic() - self._reflector.last_contact,
            resource_version=self._reflector.version,
            objects=len(self._cache.objects),
            backlog=self._backlog,
            lists=self._reflector.lists,
            is_of_kubernetes=True,
        )

    def _new_reflector(self) -> "_KindReflector":
        query = {"labelSelector": self._labels, "fieldSelector": self._fields}
        return _KindReflector(self._connection, self._kind, self._kind.path(self._namespace), query, self._cache)


class _KindReflector(Reflector[Document]):
    """Fills an informer's cache, through the connection's shared cluster client."""

    def __init__(
        self, connection: Connection, kind: KubernetesKind, path: str, query: dict[str, str], cache: Cache[Any]
    ) -> None:
        super().__init__(Backoff(0.5, 30.0), connection.clock)
        self._connection = connection
        self._kind = kind
        self._path = path
        self._query = query
        self._cache = cache
        self.last_contact = -math.inf
        self.on_error = self._warn_or_raise
        self.on_connection = self._end_outage

    async def _list(self) -> str:
        cluster = await self._connection.cluster()
        objects: list[_Stored] = []
        async for page in cluster.pages(self._path, self._query):
            objects += map(self._stored, page["items"])
        self.last_contact = time.monotonic()
        self._cache.replace(objects)
        return str(page["metadata"]["resourceVersion"])

    async def _watch(self) -> AsyncGenerator[WatchEvent[Document], None]:
        cluster = await self._connection.cluster()
        async with contextlib.aclosing(cluster.watch(self._path, self._query, self.version)) as events:
            async for type, document in events:
                yield WatchEvent(type, document, document["metadata"]["resourceVersion"])

    def _apply(self, event: WatchEvent[Document]) -> None:
        self.last_contact = time.monotonic()
        if event.type == "DELETED":
            self._cache.delete(self._stored(event.object))
        elif event.type != "BOOKMARK":
            self._cache.put(self._stored(event.object))

    def _stored(self, document: Document) -> _Stored:
        # These are often half of an object. An update that leaves them out does not change them.
        document["metadata"].pop("managedFields", None)
        # A watch's objects name their kind, and a list's do not.
        whole = {"apiVersion": self._kind.api_version, "kind": self._kind.name} | document
        return _Stored(msgspec.convert(document["metadata"], _Metadata), msgspec.json.encode(whole, order="sorted"))

    def _warn_or_raise(self, error: ApiError) -> None:
        """Logs the first error of an outage. A refusal of the first list ends the informer."""
        if not self._cache.has_synced:
            if isinstance(error, NotDefined):
                raise Invalid(f"the cluster has no {self._kind.name} in {self._kind.api_version}") from None
            if isinstance(error, Forbidden | Invalid):
                raise error
        if not self.problem:
            log.warning("Watching the cluster's %s failed, and will be retried: %s", self._kind.plural, error)

    def _end_outage(self) -> None:
        if self.problem:
            for callback in list(self._connection.on_return):
                callback()


def select_by_labels(labels: str, fields: str) -> Callable[[Any], bool]:
    if fields:
        raise Invalid(
            "a lister of a Kubernetes kind takes no field selector; give it to the informer, or add an indexer"
        )
    return lambda obj: matches_labels(labels, obj.metadata.labels or {})
