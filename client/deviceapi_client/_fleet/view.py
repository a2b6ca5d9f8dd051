"""What a list has shown, and then its watch. A node that falls silent changes no resource, so this tells of it."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from deviceapi.errors import Expired
from deviceapi.internal.cluster.connection import Cluster, Document, Query
from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi.internal.fleet.mirrors import leases_path, node_of, path_of
from deviceapi.runtime import Kind
from deviceapi.selectors import Selector
from deviceapi.wire.device_v1alpha1 import GPU_KIND
from deviceapi_client._fleet.leases import Agent, Leases
from deviceapi_client._fleet.merging import merged
from deviceapi_client._fleet.mirror import Mirror

Change = tuple[str, Any]

# Those of a Gpu that the API server can select by, as the definition spells them. The rest are tested here.
_SELECTABLE = {
    "spec.uuid": "spec.uuid",
    "status.hardware.nodeName": "spec.nodeName",
    "status.hardware.productName": "status.hardware.productName",
    "status.hardware.driverVersion": "status.hardware.driverVersion",
}
_MOST_IN_A_BATCH = 256


class View:
    def __init__(self, cluster: Cluster, kind: Kind, selector: Selector, ever_silent: set[Agent]) -> None:
        self._cluster = cluster
        self._kind = kind
        self._selector = selector
        self._ever_silent = ever_silent
        selectable = {"metadata.name": "metadata.name"} | (_SELECTABLE if kind is GPU_KIND else {})
        terms = {path: value for path, value in selector.equalities.items() if path in selectable and value}
        fields = ",".join(f"{selectable[path]}={_escaped(value)}" for path, value in terms.items())
        self.query = {"labelSelector": selector.labels, "fieldSelector": fields}
        self._node = terms.get("status.hardware.nodeName") or node_of(kind, terms.get("metadata.name", ""))
        self.version = ""
        self.leases = Leases(cluster, self._node)
        self._mirrors: dict[str, Mirror] = {}
        self._selected: set[str] = set()
        self._names: defaultdict[Agent, set[str]] = defaultdict(set)
        self._silent: set[Agent] = set()

    async def list_leases(self, timeout: float | None) -> None:
        leases = Leases(self._cluster, self._node)
        await leases.list(timeout)
        self.leases = leases

    async def load(self, options: Query, timeout: float | None) -> AsyncGenerator[Any, None]:
        """Lists, and yields what is selected."""
        async for page in self._cluster.pages(path_of(self._kind), {**self.query, **options}, timeout):
            self.version = page["metadata"]["resourceVersion"]
            for document in page["items"]:
                for _, wire in self._take("ADDED", document):
                    yield wire

    async def follow(self, quiet_seconds: float, *, is_resumed: bool) -> AsyncGenerator[list[Change], None]:
        """Batches of changes: one as soon as it is under way, and an empty one after so long a quiet."""
        before = revision_of(self.leases.version)
        await self.list_leases(None)
        if revision_of(self.leases.version) < before:
            raise Expired("the cluster has gone back in time, as after a restore; list again")
        watches = (
            self._cluster.watch(path_of(self._kind), self.query, self.version),
            self._cluster.watch(leases_path(), self.leases.query, self.leases.version),
        )
        async with merged(watches) as news:
            changes = list(self._restate()) if is_resumed else []
            while True:
                changes += (change for agent in list(self._names) for change in self._review(agent))
                news.interrupt_after(quiet_seconds, self._cluster.clock, self.leases.seconds_to_next_end())
                batch = changes
                changes = []
                yield batch
                while (item := await news.next()) is not None:
                    changes += self._hear(*item)
                    if item[1] == "BOOKMARK":
                        break
                    if changes and (len(changes) >= _MOST_IN_A_BATCH or not news.has_more()):
                        batch = changes
                        changes = []
                        yield batch

    def _restate(self) -> Iterator[Change]:
        """A version says nothing of which nodes its holder takes for silent, so any that has been is told again."""
        for agent in list(self._names):
            changes = list(self._review(agent))
            if not changes and agent in self._ever_silent:
                changes = [
                    each for name in sorted(self._names[agent]) for each in self._tell(name, self._mirrors[name])
                ]
            yield from changes

    def _hear(self, source: int, type: str, document: Document) -> Iterator[Change]:
        is_lease = source == 1
        if not is_lease:
            self.version = document["metadata"]["resourceVersion"]
        if type != "BOOKMARK":
            yield from self._review(self.leases.take(type, document)) if is_lease else self._take(type, document)

    def _take(self, type: str, document: Document) -> Iterator[Change]:
        name = document["metadata"]["name"]
        mirror = Mirror.read(self._kind, document)
        if earlier := self._mirrors.pop(name, None):
            self._names[earlier.agent].remove(name)
        if mirror and type != "DELETED":
            yield from self._review(mirror.agent)
            self._mirrors[name] = mirror
            self._names[mirror.agent].add(name)
            yield from self._tell(name, mirror)
        elif earlier and name in self._selected:
            self._selected.remove(name)
            last = earlier.shown(earlier.agent in self._silent)
            last.metadata.resource_version = document["metadata"]["resourceVersion"]
            yield "DELETED", last

    def _review(self, agent: Agent) -> Iterator[Change]:
        if self.leases.is_silent(agent) != (agent in self._silent):
            self._silent ^= {agent}
            self._ever_silent.add(agent)
            for name in sorted(self._names.get(agent, ())):
                yield from self._tell(name, self._mirrors[name])

    def _tell(self, name: str, mirror: Mirror) -> Iterator[Change]:
        wire = mirror.shown(mirror.agent in self._silent)
        was_selected = name in self._selected
        if self._selector.matches(wire):
            self._selected.add(name)
            yield "MODIFIED" if was_selected else "ADDED", wire
        elif was_selected:
            self._selected.remove(name)
            yield "DELETED", wire


def _escaped(value: str) -> str:
    return value.translate({ord(each): f"\\{each}" for each in "\\,="})
