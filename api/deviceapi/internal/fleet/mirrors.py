"""The names and formats of a node's mirrors, which the agent writes and clients read.

A mirror is the custom resource that holds a copy of a node's Gpu or GpuNode in the cluster.
"""

import hashlib
import re
from datetime import datetime
from typing import Any

from deviceapi.internal.vocabulary import NVML_READY, READY
from deviceapi.runtime import Kind
from deviceapi.wire.device_v1alpha1 import GPU_KIND

NODE_LABEL = "device.nvidia.com/node"
PRODUCT_LABEL = "device.nvidia.com/product"
EVENT_SOURCE = "device-agent"
EVENT_DETAILS = "device.nvidia.com/event"
"""This annotation of a Kubernetes Event holds those fields of our own Event that it has no place for."""
EVENTS_PATH = "/api/v1/namespaces/default/events"
"""Kubernetes keeps the Events of cluster-scoped objects in the default namespace."""

LEASE_PREFIX = "gpus."
RENEWAL_SECONDS = 60
LEASE_SECONDS = 150
"""This is long enough to survive one lost renewal."""

AGENT_READY = "device.nvidia.com/AgentReady"
"""An agent adds this False condition to its GpuNode's mirror while some of its work keeps failing."""

SERVER_DOWN = "ServerDown"
"""The reason of the Ready condition that an agent gives when its server does not answer."""
NODE_SILENT = "NodeSilent"
"""The reason of the Ready condition that a client shows when the agent no longer renews its Lease."""

_LABEL_LENGTH = 63


def path_of(kind: Kind, name: str = "") -> str:
    return f"/apis/{kind.api_version}/{kind.plural}/{name}".removesuffix("/")


def leases_path(namespace: str = "") -> str:
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"/apis/coordination.k8s.io/v1{scope}/leases"


def gpu_name(node: str, uuid: str) -> str:
    """Returns the name of a Gpu's mirror. It includes the node, because a GPU can move between nodes."""
    return f"{node}.{uuid.lower()}"


def node_of(kind: Kind, name: str) -> str:
    """Returns the node that a mirror of this name belongs to."""
    return name.rpartition(".")[0] if kind is GPU_KIND else name


def label_value(text: str) -> str:
    """Returns the text as a valid label value. One that is too long is cut, and ends in a digest of the whole."""
    value = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-_.")
    return value if len(value) <= _LABEL_LENGTH else f"{value[:54]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def make_unknown(kind: Kind, wire: Any, reason: str, message: str, since: datetime | None) -> None:
    """Marks the health that a node has reported as Unknown, in place. Faults and clients' conditions are kept."""
    status = wire.status
    if not any(condition.type == READY for condition in status.conditions):
        status.conditions.add(type=READY)
    for condition in status.conditions:
        if kind is not GPU_KIND or condition.type in (READY, NVML_READY):
            was = f"; it was last False: {condition.message}" if condition.status == "False" else ""
            condition.status = "Unknown"
            condition.reason = reason
            condition.message = message + was
            condition.ClearField("last_transition_time")
            if since:
                condition.last_transition_time.FromDatetime(since)
    if kind is GPU_KIND:
        status.allocations_known = False
        status.ClearField("vitals")
        for mig in status.hardware.mig_devices:
            mig.healthy = False
