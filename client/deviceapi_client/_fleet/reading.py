"""Gets, lists and watches nodes' objects through their mirrors."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import cachetools

from deviceapi.errors import Invalid, NotFound
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.codec.names import check_name, check_namespace
from deviceapi.internal.codec.resource_versions import FROM_THE_CACHE
from deviceapi.internal.fleet.mirror_fields import SUMMARY_READY, ready_of
from deviceapi.internal.fleet.mirrors import GPU_KINDS, NODE_LABEL, fleet_name, label_value, mirror_name, path_of
from deviceapi.internal.runtime.text import quote
from deviceapi.internal.vocabulary import GPU_MISSING
from deviceapi.keys import DEFAULT_NAMESPACE
from deviceapi.runtime import Kind
from deviceapi.selectors import Selector
from deviceapi.wire.device_v1alpha1 import GPU_KIND, GPU_NODE_KIND
from deviceapi_client._fleet.leases import Agent, Leases
from deviceapi_client._fleet.mirror import Mirror, agent_of
from deviceapi_client._fleet.view import Change, View

# Version 0 would ignore the size of a page. Before Kubernetes 1.34, this reads etcd, as a plain list does.
_PAGES_FROM_THE_CACHE = {"resourceVersion": "1", "resourceVersionMatch": "NotOlderThan"}
_MOST_NODES_IN_A_SELECTOR = 100


class Reader:
    """Answers the read calls. It keeps the views of recent lists, so that a watch can resume from one."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._ever_silent: set[Agent] = set()
        self._resumable: cachetools.LRUCache[tuple[Kind, str, str], View] = cachetools.LRUCache(16)

    async def full_name(self, kind: Kind, name: str, timeout: float | None) -> str:
        """Returns the object's name in the cluster. `name` may be a GPU's bare UUID, or NODE.NAME with any NAME.

        If the GPU has been on several nodes, its UUID means the mirror of the node that has it now.
        """
        check_name(name, "name")
        if kind.mirrored and kind not in GPU_KINDS:
            node, _, own_name = name.rpartition(".")
            if not node:
                raise NotFound(f"{kind.name} {quote(name)} not found; in a cluster, its name is NODE.{name}")
            return fleet_name(node, own_name)
        if kind is not GPU_KIND or "." in name:
            return name
        _, found = await self.select(kind, Selector(kind, "", f"spec.uuid={name}"), timeout)
        present = [gpu for gpu in found if all(fault.reason != GPU_MISSING for fault in gpu.status.faults)] or found
        if len(present) > 1:
            raise Invalid(
                f"{name} could be {' or '.join(gpu.metadata.name for gpu in present)}; use one of these names"
            )
        if not present:
            raise NotFound(f"no node of the cluster has a GPU {quote(name)}")
        return str(present[0].metadata.name)

    async def get(
        self, kind: Kind, name: str, timeout: float | None, namespace: str = ""
    ) -> tuple[Document, Mirror, bool]:
        """Returns the custom resource, the object that it mirrors, and whether its node is silent."""
        name = await self.full_name(kind, name, timeout)
        if not name.strip("."):
            raise NotFound(f"{kind.name} {quote(name)} not found")
        namespace = namespace or DEFAULT_NAMESPACE
        check_namespace(namespace, "namespace")
        document = await self._cluster.get(path_of(kind, mirror_name(kind, namespace, name)), timeout=timeout)
        mirror = Mirror.read(kind, document)
        if mirror is None:
            raise NotFound(f"{kind.name} {quote(name)} has no status yet")
        leases = Leases(self._cluster, kind)
        await leases.get(mirror.agent, timeout)
        return document, mirror, leases.is_silent(mirror.agent)

    async def select(
        self, kind: Kind, selector: Selector, timeout: float | None, *, may_be_stale: bool = False
    ) -> tuple[str, list[Any]]:
        """Returns the list's resource version and the objects that the selector matches."""
        view = View(self._cluster, kind, selector, self._ever_silent)
        await view.list_leases(timeout)
        # Only a first list may be stale. A repeated one is an informer's, whose cache must not go back in time.
        view_key = (kind, selector.labels, selector.fields)
        is_first = view_key not in self._resumable
        options = {}
        if is_first and any(view.query.values()):
            options = FROM_THE_CACHE
        elif may_be_stale:
            options = _PAGES_FROM_THE_CACHE
        found = [wire async for wire in view.load(options, timeout)]
        self._resumable[view_key] = view
        return view.version, found

    async def watch(
        self, kind: Kind, selector: Selector, version: str, quiet_seconds: float
    ) -> AsyncGenerator[tuple[str, list[Change]], None]:
        """Yields batches of changes, each with its resource version. With no `version`, it starts with every object."""
        view_key = (kind, selector.labels, selector.fields)
        initial = list[Change]()
        is_resumed = bool(version.strip("0"))
        view = self._resumable.get(view_key)
        if view and view.version == version:
            del self._resumable[view_key]
        else:
            view = View(self._cluster, kind, selector, self._ever_silent)
            await view.list_leases(None)
            exactly = {"resourceVersion": version, "resourceVersionMatch": "Exact"} if is_resumed else {}
            initial = [("ADDED", wire) async for wire in view.load(exactly, None) if not is_resumed]
        try:
            async with contextlib.aclosing(view.follow(quiet_seconds, is_resumed=is_resumed)) as batches:
                async for changes in batches:
                    batch = initial + changes
                    initial = []
                    yield view.version, batch
        finally:
            self._resumable[view_key] = view

    async def not_ready(self, selector: Selector, timeout: float | None) -> list[Any]:
        """Returns the GPUs that are not Ready.

        The API server selects those whose mirrors say so. Those of silent nodes may still say Ready, and are listed by
        node.
        """
        view = View(self._cluster, GPU_KIND, selector, self._ever_silent)
        await view.list_leases(timeout)
        nodes = await self._cluster.get(path_of(GPU_NODE_KIND), FROM_THE_CACHE, timeout)
        agents = (agent_of(GPU_NODE_KIND, document) for document in nodes["items"])
        silent = [agent.node for agent in agents if view.leases.is_silent(agent)]

        def query_with(name: str, term: str) -> dict[str, str]:
            return {name: ",".join(filter(None, (view.query[name], term)))}

        queries = [query_with("fieldSelector", f"{SUMMARY_READY}!=True")]
        if len(silent) > _MOST_NODES_IN_A_SELECTOR:
            queries = [{}]
        elif silent:
            queries.append(query_with("labelSelector", f"{NODE_LABEL} in ({','.join(map(label_value, silent))})"))
        found = {}
        for query in queries:
            async for gpu in view.load(query | FROM_THE_CACHE, timeout):
                found[gpu.metadata.name] = gpu
        return [gpu for gpu in found.values() if ready_of(GPU_KIND, gpu) != "True"]
