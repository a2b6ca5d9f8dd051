"""The fields that a mirror has and its original lacks, which kubectl selects by.

They are worked out from the object, and not read from its mirror. So they are right for a silent node too, whose mirror
still says what it last reported. Each function takes a dataclass or a wire message.
"""

from collections.abc import Callable
from typing import Any

from deviceapi.health import health_of
from deviceapi.internal.fleet.mirrors import GPU_KINDS, UNKNOWN, node_of
from deviceapi.internal.fleet.repairs import PROGRESS
from deviceapi.internal.vocabulary import READY
from deviceapi.runtime import Kind
from deviceapi.wire.device_v1alpha1 import GPU_KIND

NODE_NAME = "spec.nodeName"
SUMMARY_READY = "status.summary.ready"
SUMMARY_HEALTH = "status.summary.health"
SUMMARY_REPAIR = "status.summary.repair"


def mirror_fields(kind: Kind) -> dict[str, Callable[[Any], str]]:
    """Returns the function that gives each field's value, by the field's path."""
    if not kind.mirrored:
        return {}
    fields: dict[str, Callable[[Any], str]] = {SUMMARY_READY: lambda obj: ready_of(kind, obj)}
    if kind in GPU_KINDS:
        fields[SUMMARY_HEALTH] = lambda obj: health_of(obj).value
    if kind is GPU_KIND:
        return fields | {NODE_NAME: lambda gpu: gpu.status.hardware.node_name, SUMMARY_REPAIR: repair_step_of}
    return fields | {NODE_NAME: lambda obj: node_of(kind, obj.metadata.name)}


def ready_of(kind: Kind, obj: Any) -> str:
    """Returns the status of the Ready condition. It is empty for an object that need not have one, and has none."""
    if not kind.has_conditions:
        return "Unknown" if UNKNOWN in obj.metadata.annotations else ""
    absent = "Unknown" if kind in GPU_KINDS else ""
    return next((condition.status for condition in obj.status.conditions if condition.type == READY), absent)


def repair_step_of(gpu: Any) -> str:
    return next((condition.reason for condition in gpu.status.conditions if condition.type == PROGRESS), "")
