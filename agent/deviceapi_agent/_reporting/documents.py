"""Converts a node's objects into the metadata and spec of their mirrors in the cluster, and works out patches."""

import copy
import json
from typing import Any

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet.mirror_status import with_exact_numbers
from deviceapi.internal.fleet.mirrors import (
    GPU_KINDS,
    NAMESPACE_LABEL,
    NODE_LABEL,
    ORIGINAL_METADATA,
    ORIGINAL_NAME,
    PRODUCT_LABEL,
    label_value,
)
from deviceapi.manifests import to_manifest
from deviceapi.objects import Object
from deviceapi.runtime import Kind
from deviceapi.v1alpha1 import Gpu
from deviceapi.wire.device_v1alpha1 import GPU_KIND

MIRRORED_LABELS = "device.nvidia.com/mirrored-labels"
"""This annotation lists the labels that came from the node. The agent leaves any other label alone."""

# These fields change often and matter little. A change of them alone does not cause a write to the cluster.
_VOLATILE_FIELDS = {"conditions": ("expireTime",)}
_VOLATILE_FIELDS_OF_GPUS = _VOLATILE_FIELDS | {
    "allocations": ("confirmedTime",),
    "xids": ("count", "times", "line"),
    "sxids": ("count", "time", "line"),
}
WAVERING_PARTS = ("vitals", "checks")
"""These parts of a Gpu's status can change at every poll. Whatever they come to mean is in its conditions."""
_ORIGINAL_METADATA = ("generation", "creationTimestamp", "deletionTimestamp")


def spec_of(obj: Object, node_name: str) -> Document:
    return {**with_exact_numbers(to_manifest(obj).get("spec", {})), "nodeName": node_name}


def without_volatile_fields(kind: Kind, status: Document) -> Document:
    volatile = _VOLATILE_FIELDS_OF_GPUS if kind in GPU_KINDS else _VOLATILE_FIELDS if kind.has_conditions else {}
    stable = {key: value for key, value in status.items() if kind is not GPU_KIND or key not in WAVERING_PARTS}
    if kind is GPU_KIND and "record" in stable:  # Jobs change these, and they go along with the next write.
        stable["record"] = {
            key: value for key, value in stable["record"].items() if key not in ("troubles", "jobReports")
        }
    for part in volatile.keys() & status.keys():
        stable[part] = [{key: item[key] for key in item if key not in volatile[part]} for item in status[part]]
    return stable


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
