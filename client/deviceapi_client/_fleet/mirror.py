"""One custom resource, as the object that its node has."""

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
    kind: Kind
    agent: Agent
    data: bytes
    """Encoded, which takes a fraction of the memory."""

    @classmethod
    def read(cls, kind: Kind, document: Document) -> Self | None:
        """None until its agent has given it a status, a moment after making it."""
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

    def shown(self, is_silent: bool) -> Any:
        wire = self.kind.message.FromString(self.data)
        if is_silent:
            make_unknown(self.kind, wire, NODE_SILENT, f"the agent of {self.agent.node} is silent", None)
        return wire
