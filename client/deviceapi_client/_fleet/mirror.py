"""Converts a mirror, which is a custom resource in the cluster, back into the Gpu or GpuNode that it copies."""

from dataclasses import dataclass
from typing import Any, Self

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.codec.quick_json import read_message
from deviceapi.internal.fleet.mirrors import NODE_SILENT, make_unknown, node_of
from deviceapi.keys import DEFAULT_NAMESPACE
from deviceapi.runtime import Kind
from deviceapi_client._fleet.leases import Agent

_METADATA = ("name", "uid", "resourceVersion", "creationTimestamp", "labels")


def agent_of(kind: Kind, document: Document) -> Agent:
    namespace = document.get("status", {}).get("summary", {}).get("leaseNamespace", "")
    return Agent(node_of(kind, document["metadata"]["name"]), namespace)


@dataclass(slots=True)
class Mirror:
    """A node's object, as its agent last reported it."""

    kind: Kind
    agent: Agent
    data: bytes
    """The wire message. It is kept encoded, which takes a fraction of the memory."""

    @classmethod
    def read(cls, kind: Kind, document: Document) -> Self | None:
        """Parses a custom resource.

        Returns None if it has no status, as in the moment after its agent has created it.
        """
        status = document.get("status")
        if not status:
            return None
        metadata = {key: document["metadata"].get(key) for key in _METADATA}
        # Each request raises the resource's generation. The node's object has a spec that never changes.
        parts = {"metadata": metadata | {"namespace": DEFAULT_NAMESPACE, "generation": 1}, "spec": document.get("spec")}
        try:
            wire = read_message(kind.message, parts | {"status": status})
        except (ValueError, TypeError, OverflowError):
            wire = read_message(kind.message, parts)
            make_unknown(kind, wire, "Unreadable", "someone has edited its status in the cluster", None)
        return cls(kind, agent_of(kind, document), wire.SerializeToString())

    def to_wire(self, is_silent: bool) -> Any:
        """Returns a new wire message, with its health marked Unknown if the node is silent."""
        wire = self.kind.message.FromString(self.data)
        if is_silent:
            make_unknown(self.kind, wire, NODE_SILENT, f"the agent of {self.agent.node} is silent", None)
        return wire
