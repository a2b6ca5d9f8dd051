"""The names and formats of a node's mirrors, which the agent writes and clients read.

A mirror is the custom resource that holds a copy of one of a node's objects in the cluster. Its kind is marked
`+genclient:mirrored`. It has the object's labels, spec and status, with `spec.nodeName` and `status.summary` added.
"""

import hashlib
import re
from datetime import datetime
from typing import Any

from google.protobuf import json_format

from deviceapi.health import Health
from deviceapi.internal.codec.quick_json import read_message
from deviceapi.internal.vocabulary import NVML_READY, READY, is_check
from deviceapi.keys import ObjectKey
from deviceapi.runtime import Kind
from deviceapi.wire.device_v1alpha1 import GPU_KIND, GPU_NODE_KIND

NODE_LABEL = "device.nvidia.com/node"
PRODUCT_LABEL = "device.nvidia.com/product"
NAMESPACE_LABEL = "device.nvidia.com/namespace"
"""The object's namespace on its node. A mirror has none of its own."""
ORIGINAL_NAME = "device.nvidia.com/name"
"""This annotation holds the object's name on its node."""
ORIGINAL_METADATA = "device.nvidia.com/metadata"
"""This annotation holds, as JSON, those fields of the object's metadata that a mirror has its own values for."""
UNKNOWN = "device.nvidia.com/unknown"
"""On an object of a kind that has no conditions, this annotation says why it may be out of date."""

DEFINITIONS_PATH = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
MIRRORED_LABEL = "device.nvidia.com/mirrored"
DESCRIPTORS = "device.nvidia.com/descriptors"
"""The definition of a user's kind has that label, and this annotation: a KindSet, as JSON."""

EVENT_SOURCE = "device-agent"
EVENT_DETAILS = "device.nvidia.com/event"
"""This annotation of a Kubernetes Event holds those fields of our own Event that it has no place for."""
EVENTS_PATH = "/api/v1/namespaces/default/events"
"""Kubernetes keeps the Events of cluster-scoped objects in the default namespace."""

LEASE_PREFIX = "gpus."
RENEWAL_SECONDS = 60
LEASE_SECONDS = 150
"""This is long enough to survive one lost renewal."""
GPU_KINDS = (GPU_KIND, GPU_NODE_KIND)
"""A Lease always vouches for the mirrors of these kinds."""
CURRENT_KINDS = "device.nvidia.com/current-kinds"
"""This annotation of a Lease lists the other kinds that it vouches for, by `Kind.resource`."""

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


def fleet_name(node: str, name: str) -> str:
    """Returns the name that an object of any other kind has in a cluster clientset: its node's, a dot, and its own.

    An own name that is no DNS label is made into one, which ends in a digest of the original.
    """
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        name = f"{re.sub(r'[^a-z0-9]+', '-', name.lower())[:52]}-{_digest(name)}".lstrip("-")
    return f"{node}.{name}"


def mirror_name(kind: Kind, namespace: str, name: str) -> str:
    """Returns the name of the custom resource, for an object's namespace and its name in a cluster clientset."""
    return f"{namespace}.{name}" if kind.namespaced else name


def key_of_mirror(kind: Kind, name: str) -> ObjectKey:
    """The reverse of `mirror_name`."""
    namespace, _, rest = name.partition(".")
    return ObjectKey(rest, namespace) if kind.namespaced else ObjectKey(name)


def node_of(kind: Kind, name: str) -> str:
    """Returns the node of the object that has this name in a cluster clientset."""
    return name if kind is GPU_NODE_KIND else name.rpartition(".")[0]


def event_name(about: str, identity: str) -> str:
    """Returns the name of the Kubernetes Event of one occurrence, which is the same whenever it is worked out."""
    return f"{about[:200].rstrip('.-')}.{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def label_value(text: str) -> str:
    """Returns the text as a valid label value. One that is too long is cut, and ends in a digest of the whole."""
    value = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-_.")
    return value if len(value) <= _LABEL_LENGTH else f"{value[:54]}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def read_wire(kind: Kind, parts: dict[str, Any]) -> Any:
    """Converts parts of a mirror to a wire message, and skips unknown keys. A wrong value raises ValueError."""
    try:
        if kind in GPU_KINDS:
            return read_message(kind.message, parts)
        return json_format.ParseDict(parts, kind.message(), ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def make_unknown(kind: Kind, wire: Any, reason: str, message: str, since: datetime | None) -> None:
    """Marks the health that a node has reported as Unknown, in place. Clients' conditions on a GPU or node stay."""
    if not kind.has_conditions:
        wire.metadata.annotations[UNKNOWN] = message
        return
    status = wire.status
    if not any(condition.type == READY for condition in status.conditions):
        status.conditions.add(type=READY)
    for condition in status.conditions:
        if _is_reported_by_the_node(kind, condition.type):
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
    elif kind is GPU_NODE_KIND:
        status.health = Health.UNKNOWN


def _is_reported_by_the_node(kind: Kind, type: str) -> bool:
    if kind is GPU_KIND:
        return type in (READY, NVML_READY)
    return kind is not GPU_NODE_KIND or is_check(type)
