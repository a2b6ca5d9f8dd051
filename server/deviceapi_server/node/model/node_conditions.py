"""Sums up the conditions that clients have set on the GpuNode, as the conditions that each of its Gpus gets."""

from collections.abc import Sequence

from deviceapi.health import Finding, Severity, Source, gravest_action, node_findings
from deviceapi.internal.vocabulary import CORDON, NODE_CORDON, NODE_READY, SERVER_WRITER, cordon_type, is_check
from deviceapi.wire.device_v1alpha1 import Condition, Gpu, GpuNodeStatus

_MESSAGE_LENGTH = 1024


def clients_conditions(status: GpuNodeStatus) -> list[Condition]:
    return [condition for condition in status.conditions if not is_check(condition.type)]


def restored_from(gpus: Sequence[Gpu]) -> list[Condition]:
    """An earlier release drops clients' conditions from the GpuNode, and keeps the Gpus' copies, which give them back.

    A copy does not say whose condition it was, so it returns as a cordon, which a person lifts.
    """
    copies = {each.type: each for gpu in gpus for each in gpu.status.conditions if each.status == "False"}
    return [
        Condition(
            type=type,
            status="False",
            reason=copy.reason,
            message=copy.message,
            writer=SERVER_WRITER,
            last_transition_time=copy.last_transition_time,
        )
        for copied, type in ((NODE_CORDON, CORDON), (NODE_READY, cordon_type("rollback")))
        if (copy := copies.get(copied))
    ]


def conditions_for_gpus(clients: Sequence[Condition]) -> list[Condition]:
    """Cordons are summed up apart, since they stop repair, and no job."""
    found = [finding for finding in node_findings(GpuNodeStatus(conditions=clients)) if finding.condition]
    cordons = [finding for finding in found if finding.source is Source.CORDON]
    others = [finding for finding in found if finding.source is not Source.CORDON]
    return list(filter(None, (_sum_up(NODE_READY, others), _sum_up(NODE_CORDON, cordons))))


def _sum_up(type: str, found: Sequence[Finding]) -> Condition | None:
    """Returns None if nothing takes the GPUs out, or makes their health unknown."""
    out = [finding for finding in found if finding.is_out_of_service]
    causes = out or [finding for finding in found if finding.severity is Severity.UNKNOWN]
    if not causes:
        return None
    messages = ((cause.message or cause.reason) if cause.condition == CORDON else str(cause) for cause in causes)
    return Condition(
        type=type,
        status="False" if out else "Unknown",
        reason=causes[0].reason,
        message="; ".join(messages)[:_MESSAGE_LENGTH],
        recommended_action=gravest_action(out),
    )
