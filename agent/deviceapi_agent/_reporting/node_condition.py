"""Works out the Node's condition, whose reason says what the node's GPUs need."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from deviceapi.health import Action, Finding, Scope, Severity, Source, findings
from deviceapi.internal.fleet.needs import Remedy, awaits_a_probe, need_of, remedy_for
from deviceapi.internal.vocabulary import GPU_COUNT_READY
from deviceapi.v1alpha1 import Gpu, GpuNode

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


def verdict_on(node: GpuNode | None, gpus: Sequence[Gpu]) -> Verdict:
    of_the_node = findings(node) if node else []
    # The server's other checks say nothing of the hardware.
    causes = [each for each in of_the_node if each.is_out_of_service or each.condition == GPU_COUNT_READY]
    reasons = {*map(_reason_for, causes), *(reason for gpu in gpus for reason in _reasons_for(gpu))}
    if reasons:
        texts = [*map(str, causes), *_describe(gpus, Severity.FAULT, Severity.HOLD)]
        return Verdict("False", min(reasons, key=_PRECEDENCE.index), "; ".join(texts))
    if not gpus:
        return Verdict("Unknown", "NoGpus", "the server has found no GPU")
    if unknown := list(_describe(gpus, Severity.UNKNOWN)):
        return Verdict("Unknown", "HealthUnknown", "; ".join(unknown))
    return Verdict("True", "AllGpusInService", f"all {len(gpus)} are in service")


def _reasons_for(gpu: Gpu) -> set[str]:
    reasons = {_reason_for(each) for each in findings(gpu) if each.is_out_of_service}
    # Asking for another reboot in these cases would have a program reboot the node over and over.
    if awaits_a_probe(gpu):
        return {GPU_OUT_OF_SERVICE if each in (REBOOT_REQUIRED, RESET_REQUIRED) else each for each in reasons}
    if (need := need_of(gpu)) and need.is_urgent and need.remedy is Remedy.PERSON:
        return {INSPECTION_REQUIRED if each in (REBOOT_REQUIRED, RESET_REQUIRED) else each for each in reasons}
    return reasons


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
    is_final = fault.source is not Source.DRIVER and fault.affects_running_pods
    return fault.action == _REPLACE_VM or (fault.action == Action.CONTACT_SUPPORT and is_final)


def _describe(gpus: Sequence[Gpu], *severities: Severity) -> Iterator[str]:
    """Leaves out warnings, so that one which comes and goes causes no write, and the copies of the node's findings."""
    for gpu in sorted(gpus, key=lambda gpu: gpu.status.hardware.index):
        migs = {mig.uuid: f"MIG {mig.index}: " for mig in gpu.status.hardware.mig_devices}
        own = (each for each in findings(gpu) if each.severity in severities and each.scope is not Scope.NODE)
        if texts := [f"{migs.get(each.mig_uuid, '')}{each}" for each in own]:
            yield f"GPU {gpu.status.hardware.index} ({gpu.metadata.name}): {'; '.join(texts)}"
