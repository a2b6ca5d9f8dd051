"""What counts against a GPU's health: how each finding begins, how grave it is, and what ends it.

These are the signals of probes and Xids. `checks` has those of its vitals.
"""

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from deviceapi.internal.vocabulary import GPU_MISSING, RECOVERY_XID
from deviceapi.wire.device_v1alpha1 import Fault, Hardware
from deviceapi_server.driver.interface import RECOVER_IMEX, Probe, Xid
from deviceapi_server.node.health import xids
from deviceapi_server.node.health.checks import CHECK_REASONS

XID_ERROR = "XidError"
GPU_LOST = "GpuLost"
GPU_UNREADABLE = "GpuUnreadable"
RECOVERY_REQUIRED = "RecoveryRequired"
MIG_RIGHTS_REMEDY = (
    "make its container privileged (the chart's privileged=true), or give it SYS_ADMIN and "
    "NVIDIA_MIG_MONITOR_DEVICES=all, which NVIDIA Container Toolkit 1.18 to 1.20.0 ignores by default"
)
MIG_RIGHTS_PROBLEM = f"the kernel keeps the Xids of a GPU in MIG mode from this process; {MIG_RIGHTS_REMEDY}"
MIG_READ_PROBLEM = f"the driver keeps the memory size of a GPU in MIG mode from this process; {MIG_RIGHTS_REMEDY}"


class Severity(enum.Enum):
    FAULT = enum.auto()
    """Takes the GPU out of service, and is stored."""
    UNKNOWN = enum.auto()
    """Nothing can be said of the GPU's health. It stays in service."""
    WARNING = enum.auto()
    """It stays in service, and is marked as degraded."""


class Evidence(enum.Flag):
    """What a probe can show. A client's `clear_fault` also ends any fault, if the GPU probes well."""

    PROBE = enum.auto()
    """There was one, whatever it found."""
    ANSWER = enum.auto()
    """The GPU answered."""
    ABSENCE = enum.auto()
    """It is lost or missing."""
    DESCRIPTION = enum.auto()
    """The driver has described it."""
    NO_ADVICE = enum.auto()
    """The driver asks for no recovery of this GPU."""
    RELOAD = enum.auto()
    """The kernel module has been loaded again since the last probe, and the GPU probes well."""
    RESET = enum.auto()
    """It has been reset since the fault."""
    REBOOT = enum.auto()
    """The fault is from an earlier boot, and the GPU answers and is described."""


class Observation(NamedTuple):
    """What is known of one GPU, just after a probe or an Xid."""

    hardware: Hardware
    is_described: bool
    policy: xids.XidPolicy
    probe: Probe
    xid: Xid | None = None
    xid_wait_error: str = ""
    driver_was_reloaded: bool = False


class Symptom(NamedTuple):
    message: str
    action: str = ""
    xid: int = 0
    mig_uuid: str = ""


class Signal(NamedTuple):
    reason: str
    severity: Severity
    begins: Callable[[Observation], Iterable[Symptom]]
    ends: Evidence
    """Any one of these."""


class Finding(NamedTuple):
    signal: Signal
    symptom: Symptom


def _xid_is_a_fault(seen: Observation) -> Iterator[Symptom]:
    xid = seen.xid
    if xid and seen.policy.is_fault(xid.code):
        if _only_announces_advice(xid.code, seen.policy) and seen.probe.asks_for_nothing:
            return  # The next probe tells what the new advice is. If that is of IMEX, it has come to every GPU.
        if xid.is_fatal is False and not seen.policy.insists_on(xid.code):
            return
        action = "COMPONENT_RESET" if xid.is_fatal else xids.action_for(xid.code)
        named = [
            mig.uuid
            for mig in seen.hardware.mig_devices
            if mig.gpu_instance_id == xid.gpu_instance_id and xid.compute_instance_id in (None, mig.compute_instance_id)
        ]
        for mig_uuid in named or [""]:
            yield Symptom(xids.describe(xid.code), action, xid.code, mig_uuid)


def _driver_cannot_reach_it(seen: Observation) -> Iterator[Symptom]:
    if seen.probe.lost:
        yield Symptom("the driver cannot reach the GPU", "RESTART_BM")


def _driver_does_not_list_it(seen: Observation) -> Iterator[Symptom]:
    if seen.probe.missing:
        yield Symptom("the driver no longer lists the GPU; if it was removed, clear the fault", "CONTACT_SUPPORT")


def _driver_cannot_describe_it(seen: Observation) -> Iterator[Symptom]:
    if not seen.is_described and not seen.probe.absent:
        yield Symptom("the driver cannot describe the GPU; see the server's log", "CONTACT_SUPPORT")


def _driver_asks_for_recovery(seen: Observation) -> Iterator[Symptom]:
    if seen.probe.asks_for_recovery and seen.policy.is_fault(RECOVERY_XID):
        need, action = xids.recovery(seen.probe.recovery_action or 0)
        yield Symptom(f"the driver asks for {need}", action)


def _imex_daemon_is_dead(seen: Observation) -> Iterator[Symptom]:
    if seen.probe.recovery_action == RECOVER_IMEX:
        yield Symptom("the IMEX daemon has died, so no memory can be shared across nodes; start it again")


def _mig_rights_are_missing(seen: Observation) -> Iterator[Symptom]:
    if seen.probe.lacks_mig_rights:
        yield Symptom(MIG_RIGHTS_PROBLEM)


def _probe_fails(seen: Observation) -> Iterator[Symptom]:
    if seen.probe.error:
        yield Symptom(seen.probe.error)


def _gpu_has_no_xids(seen: Observation) -> Iterator[Symptom]:
    if not seen.probe.reports_xids:
        yield Symptom("the driver reports no Xids for this GPU")


def _waiting_for_xids_fails(seen: Observation) -> Iterator[Symptom]:
    if seen.xid_wait_error:
        yield Symptom(seen.xid_wait_error)


_CURE = Evidence.RESET | Evidence.REBOOT

# fmt: off
ON_XID = (
    #      reason             severity          begins when                 ends on
    Signal(XID_ERROR,         Severity.FAULT,   _xid_is_a_fault,            _CURE),
)
ON_PROBE = (
    Signal(GPU_LOST,          Severity.FAULT,   _driver_cannot_reach_it,    _CURE),
    Signal(GPU_MISSING,       Severity.FAULT,   _driver_does_not_list_it,   _CURE | Evidence.ANSWER),
    Signal(GPU_UNREADABLE,    Severity.FAULT,   _driver_cannot_describe_it, Evidence.DESCRIPTION | Evidence.ABSENCE),
    Signal(RECOVERY_REQUIRED, Severity.FAULT,   _driver_asks_for_recovery,  _CURE | Evidence.NO_ADVICE),
    Signal("ProbeFailed",     Severity.UNKNOWN, _probe_fails,               Evidence.PROBE),
    Signal("NoMigRights",     Severity.UNKNOWN, _mig_rights_are_missing,    Evidence.PROBE),
    Signal("XidsUnsupported", Severity.UNKNOWN, _gpu_has_no_xids,           Evidence.PROBE),
    Signal("XidsUnavailable", Severity.UNKNOWN, _waiting_for_xids_fails,    Evidence.PROBE),
    Signal("ImexDaemonDead",  Severity.WARNING, _imex_daemon_is_dead,       Evidence.PROBE),
)
# fmt: on
_ENDINGS = {signal.reason: signal.ends for signal in (*ON_XID, *ON_PROBE)}


def findings(signals: Iterable[Signal], seen: Observation) -> list[Finding]:
    return [Finding(signal, symptom) for signal in signals for symptom in signal.begins(seen)]


def ending_of(fault: Fault, policy: xids.XidPolicy) -> Evidence:
    if fault.reason in CHECK_REASONS:
        return Evidence(0)  # Only the vitals can end these.
    if _only_announces_advice(fault.xid, policy):
        return _ENDINGS[RECOVERY_REQUIRED]
    if fault.xid in xids.OF_THE_GSP_FIRMWARE:
        return _ENDINGS[XID_ERROR] | Evidence.RELOAD
    return _ENDINGS.get(fault.reason, _CURE)  # A later release may have stored a reason that this one lacks.


def _only_announces_advice(code: int, policy: xids.XidPolicy) -> bool:
    return code == RECOVERY_XID and not policy.insists_on(code)


def evidence_in(seen: Observation, faults_of_this_boot: Iterable[Fault], *, reset_was_reported: bool) -> Evidence:
    probe = seen.probe
    shown = {
        Evidence.ANSWER: probe.answered,
        Evidence.ABSENCE: probe.absent,
        Evidence.DESCRIPTION: seen.is_described,
        Evidence.NO_ADVICE: probe.asks_for_nothing,
        Evidence.RELOAD: seen.driver_was_reloaded and probe.good,
        Evidence.RESET: (reset_was_reported and probe.good)
        or any(_only_a_reset_explains(fault, seen) for fault in faults_of_this_boot),
        Evidence.REBOOT: probe.answered and seen.is_described,
    }
    evidence = Evidence.PROBE
    for each, is_shown in shown.items():
        if is_shown:
            evidence |= each
    return evidence


def _only_a_reset_explains(fault: Fault, seen: Observation) -> bool:
    if not seen.probe.answered:
        return False
    if fault.reason != RECOVERY_REQUIRED:
        return fault.reason == GPU_LOST
    # The call for a reset is kept in the GPU. That for a reboot is kept in the module, and goes with it.
    needs = ("COMPONENT_RESET",) if seen.driver_was_reloaded else xids.RESETS
    return fault.recommended_action in needs and seen.probe.asks_for_nothing
