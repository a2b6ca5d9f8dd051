"""Converts a mirror, which is a custom resource in the cluster, back into the object that it copies."""

import json
from dataclasses import dataclass
from typing import Any, Self

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet.mirrors import (
    GPU_KINDS,
    NODE_SILENT,
    ORIGINAL_METADATA,
    ORIGINAL_NAME,
    key_of_mirror,
    make_unknown,
    node_of,
    read_wire,
)
from deviceapi.runtime import Kind
from deviceapi_client._fleet.leases import Agent


def agent_of(kind: Kind, document: Document) -> Agent:
    namespace = document.get("status", {}).get("summary", {}).get("leaseNamespace", "")
    return Agent(node_of(kind, key_of_mirror(kind, document["metadata"]["name"]).name), namespace)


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
        metadata = _metadata_of(kind, document["metadata"])
        parts = {"metadata": metadata, "spec": document.get("spec")}
        try:
            original = json.loads(document["metadata"].get("annotations", {}).get(ORIGINAL_METADATA, "{}"))
            wire = read_wire(kind, parts | {"metadata": dict(original, **metadata), "status": status})
        except (ValueError, TypeError):
            # A Gpu's spec is only its UUID, which the cluster checks.
            wire = read_wire(kind, parts if kind in GPU_KINDS else {"metadata": metadata})
            make_unknown(kind, wire, "Unreadable", "its mirror was edited, or does not fit this client's schema", None)
        summary = status.get("summary", {})
        if not kind.has_conditions and summary.get("ready") == "Unknown":
            make_unknown(kind, wire, "", summary.get("reason", ""), None)
        return cls(kind, agent_of(kind, document), wire.SerializeToString())

    def to_wire(self, is_silent: bool) -> Any:
        """Returns a new wire message, with its health marked Unknown if the node is silent."""
        wire = self.kind.message.FromString(self.data)
        if is_silent:
            about = "" if self.kind in GPU_KINDS else f" about its {self.kind.plural}"
            make_unknown(self.kind, wire, NODE_SILENT, f"the agent of {self.agent.node} is silent{about}", None)
        return wire


def _metadata_of(kind: Kind, mirrored: Document) -> Document:
    key = key_of_mirror(kind, mirrored["name"])
    metadata = {name: mirrored.get(name) for name in ("uid", "resourceVersion", "labels")} | key._asdict()
    if kind in GPU_KINDS:
        # Each request raises the resource's generation. The node's object has a spec that never changes.
        return metadata | {"generation": 1, "creationTimestamp": mirrored.get("creationTimestamp")}
    return metadata | {"annotations": {ORIGINAL_NAME: mirrored.get("annotations", {}).get(ORIGINAL_NAME, "")}}
