"""Keeps the mirrors of one kind, other than Gpu and GpuNode, equal to the node's objects, within limits.

Any peer of the node's socket can make such objects. The limits bound what a fleet of them costs the cluster's etcd.
"""

import asyncio
import functools
import heapq
import math
from collections.abc import Callable, Iterator

import msgspec

from deviceapi.errors import ApiError, Unavailable
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet import mirror_status
from deviceapi.internal.fleet.mirror_fields import NODE_NAME
from deviceapi.internal.fleet.mirrors import fleet_name, mirror_name, path_of
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.objects import Object
from deviceapi_agent._reporting import documents
from deviceapi_agent._reporting.mirror import Content, MirrorWriter, Step, run_steps
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.error_log import BACKOFF_SECONDS
from deviceapi_agent._sources.local_informers import SERVER_GRACE_SECONDS, LocalInformers
from deviceapi_agent._sources.reflector import ReflectorSource
from deviceapi_client import Clientset, Informer, InformerFactory, ObjectKey

MOST_OBJECTS = 100
MOST_BYTES = 16 * 1024
# Writes are limited by a token bucket. A whole round is always finished, so that a busy object starves no other.
BURST = 600
WRITES_PER_SECOND = 1

_SLOWED_SHOWN_SECONDS = 60.0
_TOO_LARGE = "TooLarge", f"it has grown past {MOST_BYTES // 1024} KiB, and is no longer mirrored"
_NOT_SERVED = "KindNotServed", "the node's server does not serve this kind, and fails its kinds check"


class KindMirrors:
    """The reconciler of one kind. `run` fills its caches, of the node's objects and of their mirrors."""

    def __init__(
        self, cls: type[Object], local: LocalInformers, caches: ClusterCaches, on_change: Callable[[], None]
    ) -> None:
        self.cls = cls
        self.activity = f"mirror {cls._kind.plural}.{cls._kind.group}"
        self._local = local
        self._caches = caches
        self._on_change = on_change
        self.reflector = ReflectorSource(
            caches.cluster, path_of(cls._kind), f"{NODE_NAME}={caches.name}", caches.error_log
        )
        self.reflector.on_change = lambda _: on_change()
        self.reflector.on_connection = on_change
        self._writer = MirrorWriter(cls, self.reflector, caches)
        self._informer: Informer[Object] | None = None
        """It is set while `_creation_times` has every object."""
        self._informer_error: ApiError | None = None
        self._connected_at = local.clock.monotonic()
        self._creation_times: dict[ObjectKey, float] = {}
        self._contents: dict[ObjectKey, tuple[Content, int]] = {}
        self._owners = list[Document]()
        self._tokens = float(BURST)
        self._refilled_at = local.clock.monotonic()
        self._slowed_at = -math.inf
        self._excess = list[str]()
        self._last_error: Exception | None = None
        self.is_in_sync = False
        """Whether the last round has made every write that was needed."""

    @property
    def has_tried(self) -> bool:
        return bool(self.is_in_sync or self._last_error or self.reflector.problem)

    async def run(self, clientset: Clientset) -> None:
        async with TaskScope() as tasks:
            tasks.spawn(self.reflector.run(), "reflector")
            while True:
                try:
                    await self._watch_the_server(clientset)
                except ApiError as error:  # A server that refuses one kind must not end the agent.
                    self._informer = None
                    self._informer_error = error
                    self._on_change()
                    await self._local.clock.sleep(BACKOFF_SECONDS[1])

    async def _watch_the_server(self, clientset: Clientset) -> None:
        self._creation_times.clear()
        self._contents.clear()
        async with InformerFactory(clientset) as informers:
            informer = informers.informer_for(self.cls)
            await informer.add_event_handler(
                on_add=self._added, on_update=self._updated, on_delete=self._deleted
            ).wait_for_sync()
            self._informer = informer
            self._informer_error = None
            self._on_change()
            await asyncio.Future()

    def _added(self, obj: Object) -> None:
        created = obj.metadata.creation_timestamp
        self._creation_times[obj.key] = created.timestamp() if created else 0
        self._on_change()

    def _updated(self, _: Object, obj: Object) -> None:
        if self._contents.pop(obj.key, None):  # Otherwise it is past the limit, or a round is due already.
            self._on_change()

    def _deleted(self, obj: Object) -> None:
        self._creation_times.pop(obj.key, None)
        self._contents.pop(obj.key, None)
        self._on_change()

    def problems(self) -> Iterator[str]:
        """Says which limits the node is past. It gives no counts, whose every change would be a write."""
        kind = self.cls._kind
        problems = list(self._excess)
        if self._local.clock.monotonic() - self._slowed_at < _SLOWED_SHOWN_SECONDS:
            problems.append(f"they need more than {WRITES_PER_SECOND * 60} writes a minute, so their mirrors lag")
        return (f"{kind.plural}.{kind.group}: {problem}" for problem in problems)

    async def __call__(self, _: ObjectKey) -> None:
        node = self._caches.node()
        is_up = self._local.is_up()
        if node is None or is_up is None:
            return
        if not self._may_write():
            if self._last_error:  # Refused writes use up the limit too, and waiting for it cures nothing.
                raise self._last_error.with_traceback(None)
            self._slowed_at = self._local.clock.monotonic()
            return
        writes = self._writer.writes
        try:
            self._check_informer()
            if not self.reflector.lists or (is_up and not self._informer):
                return
            await run_steps(self._steps(node) if is_up else self._writer.steps_with_no_server())
            self.is_in_sync = True
            self._last_error = None
        except Exception as error:
            self._last_error = error
            self.is_in_sync = False
            raise
        finally:
            self._tokens -= self._writer.writes - writes

    async def mark_not_served(self) -> None:
        names = list(self.reflector.objects)
        await run_steps(functools.partial(self._writer.mark_unknown, name, _NOT_SERVED) for name in names)

    def _check_informer(self) -> None:
        """Raises if the server is up, and yet does not tell of this kind."""
        now = self._local.clock.monotonic()
        if self._informer_error and self._local.gpus.connected:
            raise self._informer_error.with_traceback(None)
        if self._informer is None or self._informer.connected or not self._local.gpus.connected:
            self._connected_at = now
        elif now - self._connected_at >= SERVER_GRACE_SECONDS:
            raise Unavailable(self._informer.statistics().problem)

    def _may_write(self) -> bool:
        now = self._local.clock.monotonic()
        self._tokens = min(self._tokens + (now - self._refilled_at) * WRITES_PER_SECOND, BURST)
        self._refilled_at = now
        return self._tokens >= 1

    def _steps(self, node: Document) -> list[Step]:
        # The oldest are chosen, so that a new object never takes the place of one that a controller is working on.
        oldest = heapq.nsmallest(MOST_OBJECTS, self._creation_times, key=lambda key: (self._creation_times[key], key))
        excess = {}
        if len(self._creation_times) > MOST_OBJECTS:
            excess["count"] = f"the node has more than {MOST_OBJECTS}, and only the oldest {MOST_OBJECTS} are mirrored"
        steps: dict[str, Step] = {}
        for key, content, size in self._contents_of(oldest, node):
            name = mirror_name(self.cls._kind, key.namespace, fleet_name(self._caches.name, key.name))
            if name in steps:
                excess.setdefault("name", f"{key} is not mirrored, since an older object's mirror has that name")
            elif size > MOST_BYTES:
                excess.setdefault("size", f"those past {MOST_BYTES // 1024} KiB are not mirrored, such as {key}")
                steps[name] = functools.partial(self._writer.mark_unknown, name, _TOO_LARGE)
            else:
                steps[name] = functools.partial(self._writer.sync, name, content)
        self._excess = list(excess.values())
        removals = (
            functools.partial(self._writer.remove, name) for name in self.reflector.objects.keys() - steps.keys()
        )
        return [*removals, *steps.values()]

    def _contents_of(self, keys: list[ObjectKey], node: Document) -> Iterator[tuple[ObjectKey, Content, int]]:
        """Yields each object's content and its size as JSON. They are worked out again only after a change."""
        assert self._informer
        if documents.owned_by(node) != self._owners:
            self._owners = documents.owned_by(node)
            self._contents.clear()
        for key in keys:
            if key not in self._contents and (obj := self._informer.lister.get(key)) is not None:
                spec = documents.spec_of(obj, self._caches.name)
                content = Content(
                    documents.metadata_of(obj, node), spec, mirror_status.status_of(obj, self._caches.namespace)
                )
                self._contents[key] = content, len(msgspec.json.encode(content))
            if key in self._contents:
                yield key, *self._contents[key]
