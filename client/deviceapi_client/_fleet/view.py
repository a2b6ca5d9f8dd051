"""Turns the changes of mirrors and of Leases into the events of one Device API watch.

A node that falls silent changes no resource in the cluster, so the events for its objects are made here.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from deviceapi.errors import Expired
from deviceapi.internal.cluster.connection import Cluster, Document, Query
from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi.internal.fleet.mirror_fields import NODE_NAME, SUMMARY_HEALTH, SUMMARY_READY, SUMMARY_REPAIR
from deviceapi.internal.fleet.mirrors import NAMESPACE_LABEL, label_value, leases_path, mirror_name, node_of, path_of
from deviceapi.runtime import Kind
from deviceapi.selectors import Selector
from deviceapi.wire.device_v1alpha1 import GPU_KIND, GPU_NODE_KIND
from deviceapi_client._fleet.leases import Agent, Leases
from deviceapi_client._fleet.merging import merged
from deviceapi_client._fleet.mirror import Mirror

Change = tuple[str, Any]

# The fields that the API server can select by, with their paths in the mirror. We filter by every field here, too.
_SELECTABLE = {NODE_NAME: NODE_NAME, SUMMARY_READY: SUMMARY_READY}
_SELECTABLE_BY_KIND = {
    GPU_KIND: {
        **_SELECTABLE,
        SUMMARY_HEALTH: SUMMARY_HEALTH,
        SUMMARY_REPAIR: SUMMARY_REPAIR,
        "spec.uuid": "spec.uuid",
        "status.hardware.nodeName": NODE_NAME,
        "status.hardware.productName": "status.hardware.productName",
        "status.hardware.driverVersion": "status.hardware.driverVersion",
    },
    GPU_NODE_KIND: _SELECTABLE | {NODE_NAME: "metadata.name", SUMMARY_HEALTH: SUMMARY_HEALTH},
}
_MOST_IN_A_BATCH = 256


class View:
    """Holds the objects that a list has returned, and keeps them up to date during the watch that follows it."""

    def __init__(self, cluster: Cluster, kind: Kind, selector: Selector, ever_silent: set[Agent]) -> None:
        self._cluster = cluster
        self._kind = kind
        self._selector = selector
        self._ever_silent = ever_silent
        self.query = _query_for(kind, selector)
        wanted = selector.equalities
        named = node_of(kind, wanted.get("metadata.name", ""))
        self._node = wanted.get(NODE_NAME) or (kind is GPU_KIND and wanted.get("status.hardware.nodeName")) or named
        self.version = ""
        self.leases = Leases(cluster, kind, self._node)
        self._mirrors: dict[str, Mirror] = {}
        self._selected: set[str] = set()
        self._names: defaultdict[Agent, set[str]] = defaultdict(set)
        self._silent: set[Agent] = set()

    async def list_leases(self, timeout: float | None) -> None:
        leases = Leases(self._cluster, self._kind, self._node)
        await leases.list(timeout)
        self.leases = leases

    async def load(self, options: Query, timeout: float | None) -> AsyncGenerator[Any, None]:
        """Lists the mirrors, and yields the objects that the selector matches."""
        async for page in self._cluster.pages(path_of(self._kind), {**self.query, **options}, timeout):
            self.version = page["metadata"]["resourceVersion"]
            for document in page["items"]:
                for _, wire in self._apply("ADDED", document):
                    yield wire

    async def follow(self, quiet_seconds: float, *, is_resumed: bool) -> AsyncGenerator[list[Change], None]:
        """Yields batches of changes: one as soon as the watches have begun, and an empty one after `quiet_seconds`."""
        before = revision_of(self.leases.version)
        await self.list_leases(None)
        if revision_of(self.leases.version) < before:
            raise Expired("the cluster has gone back in time, as after a restore; list again")
        watches = (
            self._cluster.watch(path_of(self._kind), self.query, self.version),
            self._cluster.watch(leases_path(), self.leases.query, self.leases.version),
        )
        async with merged(watches) as events:
            changes = list(self._resend_silent_nodes()) if is_resumed else []
            while True:
                changes += (change for agent in list(self._names) for change in self._check_silence(agent))
                events.interrupt_after(quiet_seconds, self._cluster.clock, self.leases.seconds_to_next_expiry())
                batch = changes
                changes = []
                yield batch
                while (item := await events.next()) is not None:
                    source, type, document = item
                    changes += self._receive(source, type, document)
                    if type == "BOOKMARK":
                        break
                    if changes and (len(changes) >= _MOST_IN_A_BATCH or not events.has_more()):
                        batch = changes
                        changes = []
                        yield batch

    def _resend_silent_nodes(self) -> Iterator[Change]:
        """Resends the objects of every node that was ever silent, since resource versions do not cover Lease expiry."""
        for agent in list(self._names):
            changes = list(self._check_silence(agent))
            if not changes and agent in self._ever_silent:
                for name in sorted(self._names[agent]):
                    mirror = self._mirrors[name]
                    # The watcher may have it as it was before its node fell silent, or came back.
                    if self._selector.matches(mirror.to_wire(agent not in self._silent)):
                        self._selected.add(name)
                    changes += self._change_for(name, mirror)
            yield from changes

    def _receive(self, source: int, type: str, document: Document) -> Iterator[Change]:
        is_lease = source == 1
        if not is_lease:
            self.version = document["metadata"]["resourceVersion"]
        if type == "BOOKMARK":
            return
        if is_lease:
            yield from self._check_silence(self.leases.update(type, document))
        else:
            yield from self._apply(type, document)

    def _apply(self, type: str, document: Document) -> Iterator[Change]:
        name = document["metadata"]["name"]
        mirror = Mirror.read(self._kind, document)
        if earlier := self._mirrors.pop(name, None):
            self._names[earlier.agent].remove(name)
        if mirror and type != "DELETED":
            yield from self._check_silence(mirror.agent)
            self._mirrors[name] = mirror
            self._names[mirror.agent].add(name)
            yield from self._change_for(name, mirror)
        elif earlier and name in self._selected:
            self._selected.remove(name)
            last = earlier.to_wire(earlier.agent in self._silent)
            last.metadata.resource_version = document["metadata"]["resourceVersion"]
            yield "DELETED", last

    def _check_silence(self, agent: Agent) -> Iterator[Change]:
        """Yields a change for each of the agent's objects if the agent has fallen silent or has returned."""
        if self.leases.is_silent(agent) != (agent in self._silent):
            self._silent ^= {agent}
            self._ever_silent.add(agent)
            for name in sorted(self._names.get(agent, ())):
                yield from self._change_for(name, self._mirrors[name])

    def _change_for(self, name: str, mirror: Mirror) -> Iterator[Change]:
        """Yields the object's event, if the selector matches it now or did before."""
        wire = mirror.to_wire(mirror.agent in self._silent)
        was_selected = name in self._selected
        if self._selector.matches(wire):
            self._selected.add(name)
            yield "MODIFIED" if was_selected else "ADDED", wire
        elif was_selected:
            self._selected.remove(name)
            yield "DELETED", wire


def _query_for(kind: Kind, selector: Selector) -> dict[str, str]:
    """Returns the selectors that the API server can apply without leaving out a mirror that may match."""
    wanted = {path: value for path, value in selector.equalities.items() if value}
    for path in (SUMMARY_READY, SUMMARY_HEALTH):
        if wanted.get(path, "").lower() == "unknown":  # A silent node's mirrors are Unknown, whatever they say.
            del wanted[path]
    selectable = _SELECTABLE_BY_KIND.get(kind, _SELECTABLE)
    terms = {selectable[path]: value for path, value in wanted.items() if path in selectable}
    namespace = wanted.get("metadata.namespace", "") if kind.namespaced else ""
    if "metadata.name" in wanted and (namespace or not kind.namespaced):
        terms["metadata.name"] = mirror_name(kind, namespace, wanted["metadata.name"])
    labels = (selector.labels.strip(), namespace and f"{NAMESPACE_LABEL}={label_value(namespace)}")
    return {
        "labelSelector": ",".join(filter(None, labels)),
        "fieldSelector": ",".join(f"{path}={_escape_selector_value(value)}" for path, value in terms.items()),
    }


def _escape_selector_value(value: str) -> str:
    return value.translate({ord(char): f"\\{char}" for char in "\\,="})
