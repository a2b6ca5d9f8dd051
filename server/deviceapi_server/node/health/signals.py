"""The tables that say when a probe, an Xid or a kernel's line begins a fault or a warning, and what evidence ends it.

`checks` has the table for a GPU's vitals.
"""

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Generic, NamedTuple, TypeVar

from deviceapi.health import Action, Severity, Source
from deviceapi.internal.vocabulary import FATAL_SXID, GPU_MISSING, RECOVERY_XID
from deviceapi.wire.device_v1alpha1 import Fault, Hardware, SxidRecord
from deviceapi_server.driver.interface import RECOVER_IMEX, MigLayout, Probe, Xid
from deviceapi_server.driver.kernel_log import Report
from deviceapi_server.node.health import xids

Observed = TypeVar("Observed")

XID_ERROR = "XidError"
GPU_LOST = "GpuLost"
GPU_UNREADABLE = "GpuUnreadable"
PROBE_FAILED = "ProbeFailed"
RECOVERY_REQUIRED = "RecoveryRequired"
# A sound link corrects an error now and then. This many within the window are a bad contact.
MANY_PCIE_ERRORS = 3
PCIE_ERROR_WINDOW = timedelta(minutes=10)
MIG_RIGHTS_REMEDY = (
    "make its container privileged (the chart's privileged=true), or give it SYS_ADMIN and "
    "NVIDIA_MIG_MONITOR_DEVICES=all, which NVIDIA Container Toolkit 1.18 to 1.20.0 ignores by default"
)
MIG_RIGHTS_PROBLEM = f"the kernel keeps the Xids of a GPU in MIG mode from this process; {MIG_RIGHTS_REMEDY}"
MIG_READ_PROBLEM = f"the driver keeps the memory size of a GPU in MIG mode from this process; {MIG_RIGHTS_REMEDY}"


class Evidence(enum.Flag):
    """What a probe can show, and so what can end a fault.

    A client's `clear_fault` also ends any, after a good probe.
    """

    PROBE = enum.auto()
    """A probe has run, whatever it found."""
    ANSWER = enum.auto()
    """The GPU answered."""
    ABSENCE = enum.auto()
    """The GPU is lost or missing."""
    DESCRIPTION = enum.auto()
    """The driver has described the GPU."""
    NO_ADVICE = enum.auto()
    """The driver asks for no recovery of this GPU."""
    RELOAD = enum.auto()
    """The kernel module has been loaded again since the last probe, and the GPU probes well."""
    RESET = enum.auto()
    """The GPU has been reset since the fault."""
    REBOOT = enum.auto()
    """The fault is from an earlier boot. For a GPU's fault, the GPU must also answer and be described."""


class Observation(NamedTuple):
    """What is known of one GPU, just after a probe or an Xid."""

    hardware: Hardware
    is_described: bool
    policy: xids.XidPolicy
    probe: Probe
    xid: Xid | None = None
    xid_wait_error: str = ""
    driver_was_reloaded: bool = False
    has_failed_to_start: bool = False
    recent_pcie_errors: int = 0


class Symptom(NamedTuple):
    """The particulars of what a signal has found."""

    message: str
    action: str = ""
    xid: int = 0
    mig_uuid: str = ""
    pci_address: str = ""
    spares_running_pods: bool = False


@dataclass(frozen=True)
class Signal(Generic[Observed]):
    """One row of a table: a way in which a GPU or the node can be unhealthy."""

    reason: str
    severity: Severity
    begins: Callable[[Observed], Iterable[Symptom]]
    ends: Evidence
    """Any one of these ends it."""


class Detection(NamedTuple):
    """A symptom, with the reason and severity of the signal that found it."""

    reason: str
    severity: Severity
    symptom: Symptom

    def as_fault(self, boot_id: str, time: datetime) -> Fault:
        symptom = self.symptom
        fault = Fault(
            source=Source.DRIVER,
            reason=self.reason,
            message=symptom.message,
            recommended_action=symptom.action,
            xid=symptom.xid,
            mig_uuid=symptom.mig_uuid,
            pci_address=symptom.pci_address,
            spares_running_pods=symptom.spares_running_pods,
            boot_id=boot_id,
        )
        fault.time.FromDatetime(time)
        return fault


def _xid_is_a_fault(seen: Observation) -> Iterator[Symptom]:
    xid = seen.xid
    if xid is None or not seen.policy.is_fault(xid.code):
        return
    if only_announces_advice(xid.code, seen.policy) and seen.probe.asks_for_nothing:
        return  # The next probe reads the new advice. If that is about IMEX, every GPU has had this Xid.
    if xid.is_fatal is False and not seen.policy.is_enabled_explicitly(xid.code):
        return
    action = Action.COMPONENT_RESET if xid.is_fatal else xids.action_for(xid.code)
    spares_running_pods = xid.code == RECOVERY_XID and advice_spares_running_pods(seen.probe)
    symptom = Symptom(xids.describe(xid.code), action, xid.code, spares_running_pods=spares_running_pods)
    named_migs = [
        mig.uuid
        for mig in seen.hardware.mig_devices
        if mig.gpu_instance_id == xid.gpu_instance_id and xid.compute_instance_id in (None, mig.compute_instance_id)
    ]
    for mig_uuid in named_migs or [""]:
        yield symptom._replace(mig_uuid=mig_uuid)


def advice_spares_running_pods(probe: Probe) -> bool:
    """Whether the driver's recovery advice is known, and lets running jobs finish."""
    return probe.asks_for_recovery and xids.recovery(probe.recovery_action or 0).spares_running_pods


def _driver_cannot_reach_it(seen: Observation) -> Iterator[Symptom]:
    if seen.probe.lost:
        yield Symptom("the driver cannot reach the GPU", Action.RESTART_BM)


def _driver_does_not_list_it(seen: Observation) -> Iterator[Symptom]:
    if seen.probe.missing:
        yield Symptom("the driver no longer lists the GPU; if it was removed, clear the fault", Action.CONTACT_SUPPORT)


def _driver_cannot_start_it(seen: Observation) -> Iterator[Symptom]:
    # A start can fail once for want of memory, so the line alone is no fault. A GPU that is not listed cannot be reset.
    if seen.has_failed_to_start and seen.probe.absent:
        yield Symptom("the driver failed to start the GPU; see RmInitAdapter in the kernel's log", Action.RESTART_BM)


def _pcie_errors_repeat(seen: Observation) -> Iterator[Symptom]:
    if seen.recent_pcie_errors >= MANY_PCIE_ERRORS:
        yield Symptom("a PCIe link that leads to it keeps correcting errors", Action.CONTACT_SUPPORT)


def _driver_cannot_describe_it(seen: Observation) -> Iterator[Symptom]:
    if not seen.is_described and not seen.probe.absent:
        # A description fails if a MIG device is destroyed in its course, and the work on the others goes on.
        is_being_split = seen.probe.mig_layout not in (None, MigLayout.of(seen.hardware))
        message = "the driver cannot describe the GPU; see the server's log"
        yield Symptom(message, Action.CONTACT_SUPPORT, spares_running_pods=is_being_split and seen.hardware.mig_enabled)


def _driver_asks_for_recovery(seen: Observation) -> Iterator[Symptom]:
    if seen.probe.asks_for_recovery and seen.policy.is_fault(RECOVERY_XID):
        recovery = xids.recovery(seen.probe.recovery_action or 0)
        message = f"the driver asks for {recovery.description}"
        yield Symptom(message, recovery.action, spares_running_pods=recovery.spares_running_pods)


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


def _sxid_is_fatal(sxid: SxidRecord) -> Iterator[Symptom]:
    if sxid.fatal:
        message = f"SXid {sxid.code} on {sxid.pci_address}"
        yield Symptom(message, Action.RESTART_BM, sxid.code, pci_address=sxid.pci_address)


def _switch_lost_its_link(sxid: Report) -> Iterator[Symptom]:
    message = f"SXid {sxid.code} on {sxid.address}, as this GPU failed"
    yield Symptom(message, Action.COMPONENT_RESET, sxid.code, pci_address=sxid.address)


def _pcie_link_failed(error: Report) -> Iterator[Symptom]:
    # The kernel resets the link, and the driver has no handler with which to bring the GPU back from that.
    yield Symptom(f"fatal PCIe error at {error.address}", Action.RESTART_BM, pci_address=error.address)


_CURE = Evidence.RESET | Evidence.REBOOT

# fmt: off
ON_XID = (
    #      reason             severity          begins when                 ends on
    Signal(XID_ERROR,         Severity.FAULT,   _xid_is_a_fault,            _CURE),
)
ON_PROBE = (
    Signal(GPU_LOST,          Severity.FAULT,   _driver_cannot_reach_it,    _CURE),
    Signal(GPU_MISSING,       Severity.FAULT,   _driver_does_not_list_it,   _CURE | Evidence.ANSWER),
    Signal("GpuInitFailed",   Severity.FAULT,   _driver_cannot_start_it,    _CURE | Evidence.ANSWER),
    Signal(GPU_UNREADABLE,    Severity.FAULT,   _driver_cannot_describe_it, Evidence.DESCRIPTION | Evidence.ABSENCE),
    Signal(RECOVERY_REQUIRED, Severity.FAULT,   _driver_asks_for_recovery,  _CURE | Evidence.NO_ADVICE),
    Signal(PROBE_FAILED,      Severity.UNKNOWN, _probe_fails,               Evidence.PROBE),
    Signal("NoMigRights",     Severity.UNKNOWN, _mig_rights_are_missing,    Evidence.PROBE),
    Signal("XidsUnsupported", Severity.UNKNOWN, _gpu_has_no_xids,           Evidence.PROBE),
    Signal("XidsUnavailable", Severity.UNKNOWN, _waiting_for_xids_fails,    Evidence.PROBE),
    Signal("ImexDaemonDead",  Severity.WARNING, _imex_daemon_is_dead,       Evidence.PROBE),
    Signal("PcieErrors",      Severity.WARNING, _pcie_errors_repeat,        Evidence.PROBE),
)
ON_SXID = (
    Signal(FATAL_SXID,        Severity.FAULT,   _sxid_is_fatal,             Evidence.REBOOT),
)
ON_SXID_OF_A_GPU = (
    Signal(FATAL_SXID,        Severity.FAULT,   _switch_lost_its_link,      _CURE),
)
ON_FATAL_PCIE_ERROR = (
    Signal("FatalPcieError",  Severity.FAULT,   _pcie_link_failed,          _CURE),
)
# fmt: on
_ENDINGS = {signal.reason: signal.ends for signal in (*ON_XID, *ON_PROBE, *ON_SXID_OF_A_GPU, *ON_FATAL_PCIE_ERROR)}
_NODE_ENDINGS = {signal.reason: signal.ends for signal in ON_SXID}


def detect(table: Iterable[Signal[Observed]], seen: Observed) -> list[Detection]:
    return [Detection(signal.reason, signal.severity, symptom) for signal in table for symptom in signal.begins(seen)]


def ending_of(fault: Fault) -> Evidence:
    """Returns the kinds of evidence of which any one ends the fault, whatever the operator's Xid settings."""
    if fault.source == Source.CHECK:
        return Evidence(0)  # Only the vitals can end a check's fault.
    if fault.of_the_node:
        return _NODE_ENDINGS.get(fault.reason, Evidence.REBOOT)
    if fault.reason == XID_ERROR and fault.xid in xids.GSP_FIRMWARE_XIDS:
        return _ENDINGS[XID_ERROR] | Evidence.RELOAD
    return _ENDINGS.get(fault.reason, _CURE)  # A later release may have stored a reason that this one lacks.


def is_ended_by(evidence: Evidence, fault: Fault, policy: xids.XidPolicy) -> bool:
    """As `ending_of`, for a GPU. An Xid that only announced the driver's advice ends when that advice does."""
    only_announced = fault.reason == XID_ERROR and only_announces_advice(fault.xid, policy)
    return bool(evidence & (_ENDINGS[RECOVERY_REQUIRED] if only_announced else ending_of(fault)))


def only_announces_advice(code: int, policy: xids.XidPolicy) -> bool:
    return code == RECOVERY_XID and not policy.is_enabled_explicitly(code)


def evidence_in(seen: Observation, faults_of_this_boot: Iterable[Fault]) -> Evidence:
    probe = seen.probe
    shown = {
        Evidence.ANSWER: probe.answered,
        Evidence.ABSENCE: probe.absent,
        Evidence.DESCRIPTION: seen.is_described,
        Evidence.NO_ADVICE: probe.asks_for_nothing,
        Evidence.RELOAD: seen.driver_was_reloaded and probe.good,
        Evidence.RESET: any(_only_a_reset_explains(fault, seen) for fault in faults_of_this_boot),
        Evidence.REBOOT: probe.answered and seen.is_described,
    }
    evidence = Evidence.PROBE
    for each, is_shown in shown.items():
        if is_shown:
            evidence |= each
    return evidence


def _only_a_reset_explains(fault: Fault, seen: Observation) -> bool:
    """Whether the probe shows that the fault has gone, in a way that takes a reset."""
    if not seen.probe.answered:
        return False
    if fault.reason != RECOVERY_REQUIRED:
        return fault.reason == GPU_LOST
    # The GPU itself remembers that it needs a reset. The need for a reboot is kept in the kernel module, and so is
    # forgotten with a reload. Any other advice can end with no reset, as when peer traffic goes idle.
    lasting = [Action.COMPONENT_RESET] if seen.driver_was_reloaded else [Action.COMPONENT_RESET, Action.RESTART_BM]
    return fault.recommended_action in lasting and seen.probe.asks_for_nothing
