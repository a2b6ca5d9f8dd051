"""Works out the status of an object's mirror, as its agent reports it, and once that can no longer be trusted."""

from datetime import datetime
from typing import Any

from deviceapi.health import health_of
from deviceapi.internal.fleet.mirror_fields import ready_of, repair_step_of
from deviceapi.internal.fleet.mirrors import GPU_KINDS, UNKNOWN, make_unknown, read_wire
from deviceapi.internal.fleet.summaries import action_of, failing_checks, holders_of, reason_of, some
from deviceapi.internal.vocabulary import READY
from deviceapi.manifests import to_manifest
from deviceapi.objects import Object
from deviceapi.v1alpha1 import Gpu, GpuNode

Document = dict[str, Any]

_REASON_LENGTH = 120
_NOT_MIRRORED_OF_GPUS = (
    "kernelLogPosition",
    "kernelLog",
    "kernelLogMark",
    "correctedPcieErrorTimes",
    "claims",
    "vitalsAtFault",
)


def status_of(obj: Object, lease_namespace: str) -> Document:
    """Returns the mirror's status: the object's own, with a summary for kubectl's columns and selectors."""
    status: Document = to_manifest(obj).get("status", {})
    if obj._kind in GPU_KINDS:
        status = {key: value for key, value in status.items() if key not in _NOT_MIRRORED_OF_GPUS}
    else:
        status = with_exact_numbers(status)
    summary = {"ready": ready_of(obj._kind, obj), "leaseNamespace": lease_namespace} | _columns_of(obj)
    if len(summary["reason"]) > _REASON_LENGTH:
        summary["reason"] = f"{summary['reason'][: _REASON_LENGTH - 3]}..."
    return status | {"summary": {key: value for key, value in summary.items() if value != ""}}


def _columns_of(obj: Any) -> Document:
    if isinstance(obj, Gpu):
        index = obj.status.hardware.index
        return {
            "index": index,
            "health": health_of(obj).value,
            "reason": reason_of(obj),
            "action": action_of(obj),
            "holders": some(holders_of(obj)),
            "repair": repair_step_of(obj),
        }
    if isinstance(obj, GpuNode):
        count = obj.status.gpu_count
        return {
            "health": health_of(obj).value,
            "reason": failing_checks(obj),
            "gpus": count.served,
            "offered": count.offered,
        }
    if not obj._kind.has_conditions:
        return {"reason": obj.metadata.annotations.get(UNKNOWN, "")}
    not_ready = (each for each in obj.status.conditions if each.type == READY and each.status != "True")
    return {"reason": next((each.message or each.reason for each in not_ready), "")}


def with_exact_numbers(value: Any) -> Any:
    """Turns the numbers that Kubernetes would round into strings, which protobuf's JSON also takes."""
    if isinstance(value, dict):
        return {key: with_exact_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_exact_numbers, value))
    is_too_large = abs(value) >= 2**53 if isinstance(value, float) else isinstance(value, int) and value >= 2**63
    return str(value) if is_too_large else value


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
