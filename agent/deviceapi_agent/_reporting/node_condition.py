"""Works out the Node's condition, whose reason says what the node's GPUs need."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from deviceapi.conditions import find_condition
from deviceapi.health import Action, Finding, Scope, Severity, Source, findings
from deviceapi.internal.fleet.needs import Remedy, awaits_a_probe, need_of, remedy_for
from deviceapi.internal.fleet.repairs import NEEDS_PERSON, PROGRESS
from deviceapi.internal.vocabulary import GPU_COUNT_READY, REPEATED_FAULTS
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_agent._reporting.node_reboot import is_about_to_reboot

# Users' programs act on these words, which docs/nodes.md lists.
MAINTENANCE = "Maintenance"
REPLACEMENT_REQUIRED = "ReplacementRequired"
REBOOT_REQUIRED = "RebootRequired"
RESET_REQUIRED = "ResetRequired"
INSPECTION_REQUIRED = "InspectionRequired"
GPUS_UNACCOUNTED_FOR = "GpusUnaccountedFor"
GPU_OUT_OF_SERVICE = "GpuOutOfService"
CORDONED = "Cordoned"

# Maintenance comes first, so that no program reboots or replaces a node on which someone is working.
_PRECEDENCE = (
    MAINTENANCE,
    REPLACEMENT_REQUIRED,
    REBOOT_REQUIRED,
    RESET_REQUIRED,
    INSPECTION_REQUIRED,
    GPUS_UNACCOUNTED_FOR,
    GPU_OUT_OF_SERVICE,
    CORDONED,
)
_REPLACE_VM = "REPLACE_VM"
"""NVSentinel's monitors recommend this action. The server never does."""


class Verdict(NamedTuple):
    """The fields of the condition that are not times."""

    status: str
    reason: str
    message: str


def verdict_on(node: GpuNode | None, gpus: Sequence[Gpu], rebooted_at: datetime | None) -> Verdict:
    of_the_node = findings(node) if node else []
    # The server's other checks say nothing of the hardware.
    causes = [each for each in of_the_node if each.is_out_of_service or each.condition == GPU_COUNT_READY]
    reasons = set(map(_reason_for, causes))
    if _have_outlived_a_reboot(causes, rebooted_at) or (gpus and all(map(_has_defeated_repair, gpus))):
        reasons = _without_a_reboot(reasons, INSPECTION_REQUIRED)
    reasons.update(reason for gpu in gpus for reason in _reasons_for(gpu, rebooted_at))
    if reasons:
        texts = [*map(str, causes), *_describe(gpus, Severity.FAULT, Severity.HOLD)]
        return Verdict("False", min(reasons, key=_PRECEDENCE.index), "; ".join(texts))
    if not gpus:
        return Verdict("Unknown", "NoGpus", "the server has found no GPU")
    if unknown := list(_describe(gpus, Severity.UNKNOWN)):
        return Verdict("Unknown", "HealthUnknown", "; ".join(unknown))
    return Verdict("True", "AllGpusInService", f"all {len(gpus)} are in service")


def _reasons_for(gpu: Gpu, rebooted_at: datetime | None) -> set[str]:
    causes = [each for each in findings(gpu) if each.is_out_of_service]
    reasons = set(map(_reason_for, causes))
    if is_about_to_reboot(gpu):
        return reasons
    if awaits_a_probe(gpu):
        return _without_a_reboot(reasons, GPU_OUT_OF_SERVICE)
    need = need_of(gpu)
    has_no_remedy = need and need.is_urgent and need.remedy is Remedy.PERSON
    if has_no_remedy or _has_defeated_repair(gpu) or _have_outlived_a_reboot(causes, rebooted_at):
        return _without_a_reboot(reasons, INSPECTION_REQUIRED)
    return reasons


def _without_a_reboot(reasons: set[str], instead: str) -> set[str]:
    """To ask for a reboot that cannot help would have a program reboot the node over and over."""
    return {instead if reason in (REBOOT_REQUIRED, RESET_REQUIRED) else reason for reason in reasons}


def _has_defeated_repair(gpu: Gpu) -> bool:
    """A repair that only waits for too long has a `detail`, and may yet succeed."""
    progress = find_condition(gpu, PROGRESS)
    return progress is not None and progress.reason == NEEDS_PERSON and not progress.detail


def _have_outlived_a_reboot(causes: Sequence[Finding], rebooted_at: datetime | None) -> bool:
    """Whether the faults are all clients' from before the last reboot. The server's own do not outlive their cure."""
    faults = [each for each in causes if each.severity is Severity.FAULT]
    if not rebooted_at or any(each.is_hardware_fault for each in faults):
        return False
    times = [each.since for each in faults if each.since]
    return bool(times) and max(times) < rebooted_at


def _reason_for(finding: Finding) -> str:
    if finding.source is Source.CORDON and finding.scope is Scope.NODE:
        return MAINTENANCE
    if finding.condition == GPU_COUNT_READY:
        return GPUS_UNACCOUNTED_FOR
    remedy = remedy_for(finding.action)
    if remedy is Remedy.REBOOT or (finding.source is Source.REPAIR and finding.affects_running_pods):
        return REBOOT_REQUIRED
    if remedy is Remedy.RESET:
        return RESET_REQUIRED
    if finding.severity is Severity.FAULT:
        return REPLACEMENT_REQUIRED if _is_beyond_repair(finding) else INSPECTION_REQUIRED
    return CORDONED if finding.source is Source.CORDON else GPU_OUT_OF_SERVICE


def _is_beyond_repair(fault: Finding) -> bool:
    """From the driver, or for a fault that spares running pods, CONTACT_SUPPORT means only that no cure is known."""
    is_final = fault.source is not Source.DRIVER and fault.affects_running_pods and fault.reason != REPEATED_FAULTS
    return fault.action == _REPLACE_VM or (fault.action == Action.CONTACT_SUPPORT and is_final)


def _describe(gpus: Sequence[Gpu], *severities: Severity) -> Iterator[str]:
    """Leaves out warnings, so that one which comes and goes causes no write, and the copies of the node's findings."""
    for gpu in sorted(gpus, key=lambda gpu: gpu.status.hardware.index):
        migs = {mig.uuid: f"MIG {mig.index}: " for mig in gpu.status.hardware.mig_devices}
        own = (each for each in findings(gpu) if each.severity in severities and each.scope is not Scope.NODE)
        if texts := [f"{migs.get(each.mig_uuid, '')}{each}" for each in own]:
            yield f"GPU {gpu.status.hardware.index} ({gpu.metadata.name}): {'; '.join(texts)}"
