"""Converts a node's Gpus and GpuNode into the status and metadata of their mirrors in the cluster."""

import copy
from datetime import datetime
from typing import Any

from deviceapi.conditions import find_condition
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.codec.quick_json import read_message
from deviceapi.internal.fleet.mirrors import NODE_LABEL, PRODUCT_LABEL, label_value, make_unknown
from deviceapi.internal.fleet.repairs import PROGRESS
from deviceapi.internal.fleet.summaries import failing_checks, holders_of, reason_of, some
from deviceapi.manifests import to_manifest
from deviceapi.v1alpha1 import Condition, Gpu, GpuNode

MIRRORED_LABELS = "device.nvidia.com/mirrored-labels"
"""This annotation lists the labels that came from the node. The agent leaves any other label alone."""

_REASON_LENGTH = 120
# These fields change often and matter little. A change of them alone does not cause a write to the cluster.
_VOLATILE_FIELDS = {
    "allocations": ("confirmedTime",),
    "conditions": ("expireTime",),
    "xids": ("count", "times", "line"),
    "sxids": ("count", "time", "line"),
}
_NOT_MIRRORED = ("kernelLogPosition", "kernelLog", "kernelLogMark", "correctedPcieErrorTimes", "claims")


def status_of(obj: Gpu | GpuNode, lease_namespace: str) -> Document:
    """Returns the mirror's status: the object's own, with a summary for kubectl's columns and selectors."""
    status = {key: value for key, value in to_manifest(obj).get("status", {}).items() if key not in _NOT_MIRRORED}
    ready = find_condition(obj, "Ready") or Condition(status="Unknown")
    summary: Document = {"ready": ready.status, "leaseNamespace": lease_namespace}
    if isinstance(obj, Gpu):
        summary |= {"index": obj.status.hardware.index, "reason": reason_of(obj), "holders": some(holders_of(obj))}
        summary["repair"] = (find_condition(obj, PROGRESS) or Condition()).reason
    else:
        count = obj.status.gpu_count
        summary |= {"reason": failing_checks(obj), "gpus": count.served, "offered": count.offered}
    if len(summary["reason"]) > _REASON_LENGTH:
        summary["reason"] = f"{summary['reason'][: _REASON_LENGTH - 3]}..."
    return status | {"summary": {key: value for key, value in summary.items() if value != ""}}


def without_volatile_fields(status: Document) -> Document:
    stable = dict(status)
    for part in _VOLATILE_FIELDS.keys() & status.keys():
        stable[part] = [{key: item[key] for key in item if key not in _VOLATILE_FIELDS[part]} for item in status[part]]
    return stable


def unknown_status(
    cls: type[Gpu | GpuNode], last: Document, reason_and_message: tuple[str, str], now: datetime, lease_namespace: str
) -> Document:
    """Returns the mirror's last status with its health marked Unknown.

    It starts from the cluster's copy, since the agent may have started while the server was down.
    """
    try:
        wire = read_message(cls._kind.message, {"status": last})
    except (ValueError, TypeError, OverflowError):
        wire = cls._kind.message()
    conditions = {(condition.type, condition.status, condition.reason) for condition in wire.status.conditions}
    reason, message = reason_and_message
    if ("Ready", "Unknown", reason) not in conditions:
        make_unknown(cls._kind, wire, reason, message, now)
    return status_of(cls.parse(wire.SerializeToString()), lease_namespace)


def metadata_of(obj: Gpu | GpuNode, node: Document) -> Document:
    name = node["metadata"]["name"]
    ours = {NODE_LABEL: label_value(name)}
    if isinstance(obj, Gpu):
        ours[PRODUCT_LABEL] = label_value(obj.status.hardware.product_name)
    annotations = {MIRRORED_LABELS: ",".join(sorted(obj.metadata.labels))} if obj.metadata.labels else {}
    return {"labels": obj.metadata.labels | ours, "annotations": annotations, "ownerReferences": owned_by(node)}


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
