"""Sums up findings in one word."""

from collections.abc import Collection, Sequence
from typing import Any

from deviceapi.health._finding import Finding, Health, Severity, Source
from deviceapi.health._rules import node_findings
from deviceapi.internal.vocabulary import HARDWARE_CHECKS, READY


def is_ready_unknown(status: Any) -> bool:
    """Whether nothing is known to be current. A silent node's objects still have the faults that it last reported."""
    return any(condition.type == READY and condition.status == "Unknown" for condition in status.conditions)


def device_health(status: Any, found: Sequence[Finding]) -> Health:
    """Sums up the findings about a Gpu or a Nic."""
    if is_ready_unknown(status):
        return Health.UNKNOWN
    if any(finding.is_out_of_service and not finding.mig_uuid for finding in found):
        return Health.UNHEALTHY
    if any(finding.severity is Severity.UNKNOWN for finding in found):
        return Health.UNKNOWN
    return Health.DEGRADED if found else Health.HEALTHY


def is_drained_for_a_reboot(found: Sequence[Finding]) -> bool:
    """Whether repair ends this GPU's pods to have its node rebooted."""
    return any(finding.source is Source.REPAIR and finding.affects_running_pods for finding in found)


def node_health(status: Any, gpus: Collection[Health], *, awaits_reboot: bool) -> Health:
    """Works out a GpuNode's `status.health`, for the server, from its status and the health of each of its GPUs."""
    is_about_the_server = {each.type for each in status.conditions if each.type not in HARDWARE_CHECKS}
    found = [
        finding
        for finding in node_findings(status)
        if finding.source is not Source.CHECK or finding.condition not in is_about_the_server
    ]
    if awaits_reboot or set(gpus) == {Health.UNHEALTHY} or any(finding.is_out_of_service for finding in found):
        return Health.UNHEALTHY
    if {Health.UNHEALTHY, Health.DEGRADED} & set(gpus) or any(each.severity is Severity.WARNING for each in found):
        return Health.DEGRADED
    return Health.HEALTHY if set(gpus) == {Health.HEALTHY} and not found else Health.UNKNOWN
