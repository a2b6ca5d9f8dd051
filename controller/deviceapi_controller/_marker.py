"""Reads what one silent node has left in the cluster, and marks it Unknown."""

import contextlib
import enum
import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import cachetools

from deviceapi.errors import Forbidden, Invalid, NotFound
from deviceapi.internal.cluster.connection import Cluster, Document, NotDefined
from deviceapi.internal.codec.resource_versions import FROM_THE_CACHE
from deviceapi.internal.fleet.mirror_fields import NODE_NAME
from deviceapi.internal.fleet.mirrors import path_of
from deviceapi.internal.runtime.text import printable
from deviceapi.objects import Object
from deviceapi.v1alpha1 import GpuNode
from deviceapi_controller import _metrics
from deviceapi_controller._leases import AgentLease, AgentLeases
from deviceapi_controller._marks import Mark, lease_namespace_of, mark_of_mirror, mark_of_node
from deviceapi_controller._pace import Pace

log = logging.getLogger("device-controller")

GRACE_SECONDS = 40.0
"""How long an agent gets to return. It covers a restart, and an agent's longest back-off after an outage."""

_REFUSAL_LOG_SECONDS = 600
_MOST_KINDS = 256


class Outcome(enum.Enum):
    NOTHING_TO_DO = enum.auto()
    WRITTEN = enum.auto()
    """It has written, or the cluster has refused a request."""
    AGENT_IS_BACK = enum.auto()


class Marker:
    """It keeps no mirror in memory beyond the call that marks it."""

    def __init__(self, cluster: Cluster, leases: AgentLeases, pace: Pace) -> None:
        self._cluster = cluster
        self._leases = leases
        self._pace = pace
        self._logged_refusals = cachetools.TTLCache[str, bool](
            _MOST_KINDS, _REFUSAL_LOG_SECONDS, cluster.clock.monotonic
        )

    async def mark(self, node: str, kinds: Sequence[type[Object]]) -> Outcome:
        """Marks the node's mirrors of these kinds and, if GpuNode is one, its Node. A `Conflict` calls for a retry."""
        refused = list[str]()
        marks = await self._marks_for(node, kinds, refused)
        if not marks:
            return Outcome.WRITTEN if refused else Outcome.NOTHING_TO_DO

        def vouches(lease: AgentLease) -> bool:
            return any(lease.vouches_for(cls._kind) for cls in kinds)

        # An agent that returns writes its mirrors first, and renews its Lease only after that.
        if any(map(self._is_recent, marks)):
            return Outcome.AGENT_IS_BACK
        await self._pace.wait()
        if vouches(await self._leases.fresh(node)):
            return Outcome.AGENT_IS_BACK
        marked = Counter[str]()
        try:
            for mark in marks:
                await self._pace.wait()
                if vouches(self._leases.cached(node)):
                    return Outcome.AGENT_IS_BACK
                with self._outlasting_refusals(mark.kind, refused):
                    await self._cluster.patch(mark.path, mark.patch, mark.content_type)
                    _metrics.MARKED.labels(mark.kind).inc()
                    marked[mark.kind] += 1
        finally:
            if marked:
                counts = ", ".join(f"{count} {kind}" for kind, count in marked.items())
                log.info("The agent of %s is silent, so these are now Unknown: %s", node, counts)
        return Outcome.WRITTEN

    def _is_recent(self, mark: Mark) -> bool:
        if mark.reported_at is None:
            return False
        # The times are in whole seconds, and a stopping agent writes to its Node as it releases its Lease.
        return (self._cluster.now() - mark.reported_at).total_seconds() < GRACE_SECONDS / 2

    async def _marks_for(self, node: str, kinds: Sequence[type[Object]], refused: list[str]) -> list[Mark]:
        """Returns the writes that are needed. The Node's comes first, since the scheduler goes by its label."""
        marks = list[Mark | None]()
        gpu_nodes = list[Document]()
        if GpuNode in kinds:
            with contextlib.suppress(NotFound):
                gpu_nodes.append(await self._get(path_of(GpuNode._kind, node)))
            if any(lease_namespace_of(each) not in ("", self._leases.namespace) for each in gpu_nodes):
                return []  # The node is another release's.
            with self._outlasting_refusals("Node", refused):
                marks.append(mark_of_node(await self._get(f"/api/v1/nodes/{node}"), self._cluster.now()))
        for cls in kinds:
            with self._outlasting_refusals(cls._kind.name, refused):
                for mirror in gpu_nodes if cls is GpuNode else await self._list(cls, node):
                    if lease_namespace_of(mirror) == self._leases.namespace:
                        marks.append(mark_of_mirror(cls, mirror, node, self._cluster.now()))
        return [mark for mark in marks if mark]

    async def _list(self, cls: type[Object], node: str) -> list[Document]:
        query = {"fieldSelector": f"{NODE_NAME}={node}"} | FROM_THE_CACHE
        return list((await self._get(path_of(cls._kind), query))["items"])

    async def _get(self, path: str, query: dict[str, str] | None = None) -> Document:
        await self._pace.wait()
        return await self._cluster.get(path, query)

    @contextlib.contextmanager
    def _outlasting_refusals(self, kind: str, refused: list[str]) -> Iterator[None]:
        """A kind whose definition or rights are missing must not keep the others green."""
        try:
            yield
        except (NotFound, NotDefined):
            pass
        except (Forbidden, Invalid) as error:
            refused.append(kind)
            _metrics.REFUSALS.labels(kind).inc()
            if kind not in self._logged_refusals:
                self._logged_refusals[kind] = True
                log.warning("Cannot mark a silent node's %s, and will try again: %s", kind, printable(str(error)))
