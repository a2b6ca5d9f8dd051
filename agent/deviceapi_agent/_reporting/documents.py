"""Converts a node's objects into the metadata, spec and status of their mirrors in the cluster."""

import copy
import json
from datetime import datetime
from typing import Any

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet.mirror_fields import ready_of, repair_step_of
from deviceapi.internal.fleet.mirrors import (
    GPU_KINDS,
    NAMESPACE_LABEL,
    NODE_LABEL,
    ORIGINAL_METADATA,
    ORIGINAL_NAME,
    PRODUCT_LABEL,
    UNKNOWN,
    label_value,
    make_unknown,
    read_wire,
)
from deviceapi.internal.fleet.summaries import failing_checks, holders_of, reason_of, some
from deviceapi.internal.vocabulary import READY
from deviceapi.manifests import to_manifest
from deviceapi.objects import Object
from deviceapi.runtime import Kind
from deviceapi.v1alpha1 import Gpu, GpuNode

MIRRORED_LABELS = "device.nvidia.com/mirrored-labels"
"""This annotation lists the labels that came from the node. The agent leaves any other label alone."""

_REASON_LENGTH = 120
# These fields change often and matter little. A change of them alone does not cause a write to the cluster.
_VOLATILE_FIELDS = {"conditions": ("expireTime",)}
_VOLATILE_FIELDS_OF_GPUS = _VOLATILE_FIELDS | {
    "allocations": ("confirmedTime",),
    "xids": ("count", "times", "line"),
    "sxids": ("count", "time", "line"),
}
_NOT_MIRRORED_OF_GPUS = ("kernelLogPosition", "kernelLog", "kernelLogMark", "correctedPcieErrorTimes", "claims")
_ORIGINAL_METADATA = ("generation", "creationTimestamp", "deletionTimestamp")


def spec_of(obj: Object, node_name: str) -> Document:
    return {**_with_exact_numbers(to_manifest(obj).get("spec", {})), "nodeName": node_name}


def status_of(obj: Object, lease_namespace: str) -> Document:
    """Returns the mirror's status: the object's own, with a summary for kubectl's columns and selectors."""
    status: Document = to_manifest(obj).get("status", {})
    if obj._kind in GPU_KINDS:
        status = {key: value for key, value in status.items() if key not in _NOT_MIRRORED_OF_GPUS}
    else:
        status = _with_exact_numbers(status)
    summary = {"ready": ready_of(obj._kind, obj), "leaseNamespace": lease_namespace} | _columns_of(obj)
    if len(summary["reason"]) > _REASON_LENGTH:
        summary["reason"] = f"{summary['reason'][: _REASON_LENGTH - 3]}..."
    return status | {"summary": {key: value for key, value in summary.items() if value != ""}}


def _columns_of(obj: Any) -> Document:
    if isinstance(obj, Gpu):
        index = obj.status.hardware.index
        return {
            "index": index,
            "reason": reason_of(obj),
            "holders": some(holders_of(obj)),
            "repair": repair_step_of(obj),
        }
    if isinstance(obj, GpuNode):
        count = obj.status.gpu_count
        return {"reason": failing_checks(obj), "gpus": count.served, "offered": count.offered}
    if not obj._kind.has_conditions:
        return {"reason": obj.metadata.annotations.get(UNKNOWN, "")}
    not_ready = (each for each in obj.status.conditions if each.type == READY and each.status != "True")
    return {"reason": next((each.message or each.reason for each in not_ready), "")}


def _with_exact_numbers(value: Any) -> Any:
    """Turns the numbers that Kubernetes would round into strings, which protobuf's JSON also takes."""
    if isinstance(value, dict):
        return {key: _with_exact_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_exact_numbers, value))
    is_too_large = abs(value) >= 2**53 if isinstance(value, float) else isinstance(value, int) and value >= 2**63
    return str(value) if is_too_large else value


def without_volatile_fields(kind: Kind, status: Document) -> Document:
    volatile = _VOLATILE_FIELDS_OF_GPUS if kind in GPU_KINDS else _VOLATILE_FIELDS if kind.has_conditions else {}
    stable = dict(status)
    for part in volatile.keys() & status.keys():
        stable[part] = [{key: item[key] for key in item if key not in volatile[part]} for item in status[part]]
    return stable


def unknown_status(
    cls: type[Object], last: Document, reason_and_message: tuple[str, str], now: datetime, lease_namespace: str
) -> Document:
    """Returns the mirror's last status with its health marked Unknown.

    It starts from the cluster's copy, since the agent may have started while the server was down.
    """
    kind = cls._kind
    try:
        wire = read_wire(kind, {"status": last})
    except ValueError:
        wire = kind.message()
    conditions = wire.status.conditions if kind.has_conditions else ()
    reason, message = reason_and_message
    if not any((each.type, each.status, each.reason) == (READY, "Unknown", reason) for each in conditions):
        make_unknown(kind, wire, reason, message, now)
    return status_of(cls.parse(wire.SerializeToString()), lease_namespace)


def metadata_of(obj: Object, node: Document) -> Document:
    labels = {NODE_LABEL: label_value(node["metadata"]["name"])}
    annotations = {MIRRORED_LABELS: ",".join(sorted(obj.metadata.labels))} if obj.metadata.labels else {}
    if isinstance(obj, Gpu):
        labels[PRODUCT_LABEL] = label_value(obj.status.hardware.product_name)
    if obj._kind.namespaced:
        labels[NAMESPACE_LABEL] = obj.metadata.namespace
    if obj._kind not in GPU_KINDS:
        original = {key: value for key, value in to_manifest(obj)["metadata"].items() if key in _ORIGINAL_METADATA}
        annotations |= {ORIGINAL_NAME: obj.metadata.name, ORIGINAL_METADATA: json.dumps(original)}
    return {"labels": obj.metadata.labels | labels, "annotations": annotations, "ownerReferences": owned_by(node)}


def owned_by(node: Document) -> list[Document]:
    return [{"apiVersion": "v1", "kind": "Node", "name": node["metadata"]["name"], "uid": node["metadata"]["uid"]}]


def metadata_patch(found: Document, wanted: Document) -> Document:
    """Returns the merge patch from the `found` metadata to the `wanted`, which is empty if nothing must change."""
    earlier_keys = found.get("annotations", {}).get(MIRRORED_LABELS, "")
    wanted = copy.deepcopy(wanted)
    wanted["labels"] = dict.fromkeys(earlier_keys.split(",")) | wanted["labels"]
    wanted["annotations"].setdefault(MIRRORED_LABELS, None)
    patch: dict[str, Any] = {
        part: {key: value for key, value in wanted[part].items() if found.get(part, {}).get(key) != value}
        for part in ("labels", "annotations")
    }
    if found.get("ownerReferences") != wanted["ownerReferences"]:
        patch["ownerReferences"] = wanted["ownerReferences"]
    return {part: changes for part, changes in patch.items() if changes}


def merge_patch(found: Document, wanted: Document) -> Document:
    """Returns the merge patch that turns `found` into `wanted`, which is empty if they are equal."""
    patch: Document = dict.fromkeys(found.keys() - wanted.keys())
    for key, value in wanted.items():
        if found.get(key) != value:
            are_mappings = isinstance(value, dict) and isinstance(found.get(key), dict)
            patch[key] = merge_patch(found[key], value) if are_mappings else value
    return patch
