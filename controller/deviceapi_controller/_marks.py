"""Works out the patches that mark a mirror or a Node Unknown.

Each names the version that it was worked out from, so the cluster refuses it if an agent has written since.
"""

import contextlib
from datetime import datetime
from typing import NamedTuple

from deviceapi.health import Health
from deviceapi.internal.cluster.connection import STRATEGIC_MERGE, Document
from deviceapi.internal.fleet.mirror_status import status_of, unknown_status
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE, GPU_KINDS, NODE_SILENT, path_of, read_wire
from deviceapi.internal.vocabulary import GPUS_READY, HEALTH_LABEL
from deviceapi.objects import Object


class Mark(NamedTuple):
    """One write that turns an object Unknown."""

    kind: str
    path: str
    patch: Document | list[Document]
    reported_at: datetime | None
    """When an agent last changed the object's status, by the API server's clock."""
    content_type: str = ""


def lease_namespace_of(mirror: Document) -> str:
    """It is empty for a mirror that has no status yet."""
    return str(mirror.get("status", {}).get("summary", {}).get("leaseNamespace", ""))


def mark_of_mirror(cls: type[Object], mirror: Document, node: str, now: datetime) -> Mark | None:
    """Returns None if the mirror is marked already."""
    kind = cls._kind
    last = mirror["status"]
    namespace = lease_namespace_of(mirror)
    about = "" if kind in GPU_KINDS else f" about its {kind.plural}"
    marked = unknown_status(cls, last, (NODE_SILENT, f"the agent of {node} is silent{about}"), now, namespace)
    # An agent of another version may have written fields that ours lacks. Only what the marking changes is replaced.
    before = {}
    with contextlib.suppress(ValueError):
        before = status_of(cls.parse(read_wire(kind, {"status": last}).SerializeToString()), namespace)
    changed = {key for key in before | marked if before.get(key) != marked.get(key)} | {"summary"}
    status = {key: last[key] for key in last.keys() - changed} | {key: marked[key] for key in marked.keys() & changed}
    if status == last:
        return None
    metadata = mirror["metadata"]
    patch = [
        {"op": "replace", "path": "/metadata/resourceVersion", "value": metadata["resourceVersion"]},
        {"op": "replace", "path": "/status", "value": status},
    ]
    return Mark(kind.name, f"{path_of(kind, metadata['name'])}/status", patch, _reported_at(mirror))


def mark_of_node(node: Document, now: datetime) -> Mark | None:
    """Returns None if nothing must change. A label or condition that is absent stays so, as after an uninstall."""
    name = node["metadata"]["name"]
    patch: Document = {}
    if node["metadata"].get("labels", {}).get(HEALTH_LABEL, Health.UNKNOWN) != Health.UNKNOWN:
        patch["metadata"] = {"labels": {HEALTH_LABEL: Health.UNKNOWN.value}}
    for last in node.get("status", {}).get("conditions", ()):
        if last["type"] == GPUS_READY and (last["status"], last.get("reason")) != ("Unknown", NODE_SILENT):
            patch["status"] = {"conditions": [_unknown_condition(last, name, now)]}
    if not patch:
        return None
    patch.setdefault("metadata", {})["resourceVersion"] = node["metadata"]["resourceVersion"]
    # A write to the status can change labels too, and cannot change the taints.
    return Mark("Node", f"/api/v1/nodes/{name}/status", patch, _reported_at(node), STRATEGIC_MERGE)


def _unknown_condition(last: Document, node: str, now: datetime) -> Document:
    """It keeps the time of the last heartbeat, which tells when the node last spoke."""
    was = f"; it was last False: {last.get('message') or last.get('reason')}" if last["status"] == "False" else ""
    message = f"the agent of {node} is silent{was}"
    condition = {"type": GPUS_READY, "status": "Unknown", "reason": NODE_SILENT, "message": message}
    if last["status"] != "Unknown":
        condition["lastTransitionTime"] = f"{now:%Y-%m-%dT%H:%M:%SZ}"
    return condition


def _reported_at(document: Document) -> datetime | None:
    writers = document["metadata"].get("managedFields", ())
    times = [each["time"] for each in writers if each.get("manager") == EVENT_SOURCE and each.get("time")]
    return max(map(datetime.fromisoformat, times), default=None)
