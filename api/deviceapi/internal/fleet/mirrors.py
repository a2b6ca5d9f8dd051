"""How a node's objects are kept in a cluster: what the agent that writes them and their readers agree on."""

import hashlib
import re
from datetime import datetime, timedelta
from typing import Any

from deviceapi.internal.vocabulary import NVML_READY, READY
from deviceapi.runtime import Kind
from deviceapi.wire.device_v1alpha1 import GPU_KIND

NODE_LABEL = "device.nvidia.com/node"
PRODUCT_LABEL = "device.nvidia.com/product"
EVENT_SOURCE = "device-agent"
EVENT_DETAILS = "device.nvidia.com/event"
"""An annotation of a Kubernetes Event, which holds what it has no fields for."""
EVENTS_PATH = "/api/v1/namespaces/default/events"
"""Kubernetes has the events of objects that have no namespace there."""

LEASE_PREFIX = "gpus."
RENEWAL_SECONDS = 60
LEASE_SECONDS = 150
"""It outlasts one renewal that is lost."""

SERVER_DOWN = "ServerDown"
"""The reason of the Ready condition that an agent gives when its server does not answer."""
NODE_SILENT = "NodeSilent"
"""The reason of the Ready condition that a client shows when the agent no longer renews its Lease."""

_LABEL_LENGTH = 63


def path_of(kind: Kind, name: str = "") -> str:
    return f"/apis/{kind.api_version}/{kind.plural}/{name}".removesuffix("/")


def leases_path(namespace: str = "") -> str:
    return f"/apis/coordination.k8s.io/v1/{f'namespaces/{namespace}/' * bool(namespace)}leases"


def gpu_name(node: str, uuid: str) -> str:
    """A GPU can move between nodes, so it is named for both."""
    return f"{node}.{uuid.lower()}"


def node_of(kind: Kind, name: str) -> str:
    return name.rpartition(".")[0] if kind is GPU_KIND else name


def label_value(text: str) -> str:
    """What is too long for a label ends in a digest of the whole."""
    value = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-_.")
    return value if len(value) <= _LABEL_LENGTH else f"{value[:54]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def end_of(lease: dict[str, Any]) -> datetime | None:
    """None for one that was given up."""
    spec = lease.get("spec", {})
    if not (spec.get("holderIdentity") and spec.get("renewTime")):
        return None
    return datetime.fromisoformat(spec["renewTime"]) + timedelta(seconds=LEASE_SECONDS)


def make_unknown(kind: Kind, wire: Any, reason: str, message: str, since: datetime | None) -> None:
    """Takes back what a node has vouched for. Its faults and its clients' conditions stay, as last known."""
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
