"""Summarizes a Gpu or a GpuNode in a few words, for tables."""

from collections.abc import Sequence

from deviceapi.conditions import find_condition
from deviceapi.health import Severity, Source, findings, recommended_action
from deviceapi.internal.vocabulary import DEGRADED, OFFERED
from deviceapi.v1alpha1 import Allocation, Condition, Gpu, GpuNode


def why_not_ready(gpu: Gpu) -> str:
    """Returns what keeps the whole GPU out of service, or an empty string. Warnings are not among the causes."""
    ready = find_condition(gpu, "Ready") or Condition()
    return "" if ready.status == "True" else (ready.message or ready.reason).removeprefix("NVMLReady: ")


def reason_of(gpu: Gpu) -> str:
    """Returns why the GPU, or one of its MIG devices, is out of service, degraded or not offered."""
    causes = [why_not_ready(gpu)]
    causes += [each.message for each in gpu.status.conditions if each.type in (DEGRADED, OFFERED)]
    found = findings(gpu)
    causes += [str(each) for each in found if each.source is Source.CLIENT and each.severity is Severity.WARNING]
    indexes = {mig.uuid: mig.index for mig in gpu.status.hardware.mig_devices}
    causes += [f"MIG {indexes[finding.mig_uuid]}: {finding.message}" for finding in found if finding.mig_uuid]
    return "; ".join(filter(None, causes))


def action_of(gpu: Gpu) -> str:
    """Returns the action to show, which may be a warning's. A Gpu that a client created shows what was written."""
    return recommended_action(gpu) if gpu.status.discovered else gpu.status.recommended_action


def holders_of(gpu: Gpu) -> list[str]:
    pods = list(map(_holder, gpu.status.allocations))
    if gpu.status.discovered and not gpu.status.allocations_known:
        pods.append("<unknown>")
    return list(dict.fromkeys(pods))


def _holder(held: Allocation) -> str:
    if held.pod:
        return f"{held.namespace}/{held.pod}"
    return f"<init:{held.pod_uid}>" if held.pod_uid else "<starting>"


def some(names: Sequence[str]) -> str:
    """Lists the first two names, and counts the rest."""
    return ",".join(names) if len(names) <= 2 else f"{names[0]},{names[1]},+{len(names) - 2}"


def failing_checks(node: GpuNode) -> str:
    """Returns the names of the checks that do not pass, or why the node does not report them."""
    found = findings(node)
    if unknown := [
        finding for finding in found if finding.severity is Severity.UNKNOWN and finding.source is Source.CHECK
    ]:
        return unknown[0].message
    return "; ".join(finding.condition.rpartition("/")[2] for finding in found if finding.condition)


def is_mirrored(gpu: Gpu) -> bool:
    """Whether the object is a cluster's copy, which is not named by its UUID alone."""
    return gpu.status.discovered and gpu.metadata.name != gpu.spec.uuid
