"""Sums up the conditions that clients have set on the GpuNode, as the one condition that each of its Gpus gets."""

from collections.abc import Sequence

from deviceapi.health import Severity, Source, gravest_action, node_findings
from deviceapi.internal.vocabulary import CORDONED, NODE_READY, is_check
from deviceapi.wire.device_v1alpha1 import Condition, GpuNodeStatus

_MESSAGE_LENGTH = 1024


def clients_conditions(status: GpuNodeStatus) -> list[Condition]:
    return [condition for condition in status.conditions if not is_check(condition.type)]


def node_ready(clients: Sequence[Condition]) -> Condition | None:
    """Returns None if no condition takes the GPUs out, or makes their health unknown."""
    found = [finding for finding in node_findings(GpuNodeStatus(conditions=clients)) if finding.condition]
    out = [finding for finding in found if finding.is_out_of_service]
    causes = out or [finding for finding in found if finding.severity is Severity.UNKNOWN]
    if not causes:
        return None
    return Condition(
        type=NODE_READY,
        status="False" if out else "Unknown",
        reason=causes[0].reason,
        detail=CORDONED if out and all(cause.source is Source.CORDON for cause in out) else "",
        message="; ".join(map(str, causes))[:_MESSAGE_LENGTH],
        recommended_action=gravest_action(out),
    )
