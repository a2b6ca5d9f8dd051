"""What the server knows of one discovered GPU, and what it knows after a probe or an Xid."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from deviceapi.internal.vocabulary import GPU_MISSING, RECOVERY_XID
from deviceapi.wire.device_v1alpha1 import (
    Allocation,
    CheckState,
    Fault,
    GpuStatus,
    Hardware,
    Release,
    Vitals,
    XidRecord,
)
from deviceapi_server.driver.interface import XID_LINE, MigLayout, Probe, Xid
from deviceapi_server.node.health import signals
from deviceapi_server.node.health.checks import CHECKS
from deviceapi_server.node.health.faults import Faults
from deviceapi_server.node.health.signals import Evidence, Finding, Observation, Severity
from deviceapi_server.node.health.xids import XidPolicy

_KEPT_XID_TIMES = 16
_NOT_PRESENT = (signals.GPU_LOST, GPU_MISSING, signals.GPU_UNREADABLE)


class HealthNote(NamedTuple):
    """Something that does not take a GPU out of service."""

    reason: str
    message: str
    action: str = ""


@dataclass(frozen=True, kw_only=True)
class GpuRecord:
    """It never changes, nor do the messages in it: the inventory replaces it. It may be ahead of the store."""

    uuid: str
    boot_id: str
    hardware: Hardware
    faults: Faults
    xids: Mapping[int, XidRecord]
    releases: Mapping[str, Release]
    reset_time: Timestamp | None
    allocations: tuple[Allocation, ...]
    allocations_known: bool = False
    is_described: bool = False
    """Whether `hardware` is the driver's word. Stored facts may be from before a reboot or a driver upgrade."""
    probe: Probe
    unmonitored: HealthNote | None = None
    """Why nothing can be said of its health."""
    warnings: tuple[HealthNote, ...] = ()
    driver_load_id: str
    driver_was_reloaded: bool = False
    """Between a discovery that shows it and the probe that follows."""
    awaiting_advice: Xid | None = None
    """An Xid that says only that the driver's advice has changed. It is judged again once that is known."""
    cdi_problem: str = ""
    is_excluded: bool = False
    withheld: Mapping[str, str] = field(default_factory=dict)
    """As in the node's view."""
    vitals: Vitals
    checks: Mapping[str, CheckState]
    vital_warnings: tuple[HealthNote, ...] = ()
    was_reset_since_vitals: bool
    reset_at_report: int | None = None
    """The last report of a fault before a client said that it had reset the GPU. Later ones are not cured by that."""
    kernel_log_position: int
    last_cure: tuple[Evidence, datetime] | None = None
    """The last reset or reload that a probe showed, and when. It also ends an earlier Xid that is heard only later."""
    has_read_vitals: bool = False

    @classmethod
    def from_stored(cls, uuid: str, stored: GpuStatus, boot_id: str) -> "GpuRecord":
        """Only its facts, its faults and the best that its links have been outlive a reboot."""
        this_boot = stored if stored.boot_id == boot_id else GpuStatus()
        return cls(
            uuid=uuid,
            boot_id=boot_id,
            hardware=stored.hardware,
            faults=Faults.stored(stored.faults),
            xids={record.code: record for record in this_boot.xids},
            releases={release.id: release for release in this_boot.releases},
            reset_time=this_boot.last_reset_time if this_boot.HasField("last_reset_time") else None,
            allocations=tuple(this_boot.allocations),
            probe=Probe(),
            driver_load_id=this_boot.driver_load_id,
            vitals=this_boot.vitals if this_boot is stored else only_bests(stored.vitals),
            checks={state.name: state for state in this_boot.checks},
            vital_warnings=tuple(_stored_warnings(this_boot)),
            was_reset_since_vitals=this_boot is not stored,
            kernel_log_position=this_boot.kernel_log_position,
        )

    @property
    def is_present(self) -> bool:
        """Whether its hardware facts are current."""
        return not any(fault.reason in _NOT_PRESENT for fault in self.faults)

    def is_split_anew(self, probe: Probe) -> bool:
        """Whether the probe saw another MIG mode or layout than `hardware` has."""
        return probe.mig_layout not in (None, MigLayout.of(self.hardware))

    @property
    def open_releases(self) -> list[Release]:
        return [release for release in self.releases.values() if not release.ended]

    def after_xid(self, xid: Xid, policy: XidPolicy, now: datetime) -> "GpuRecord":
        earlier = self.xids.get(xid.code) or XidRecord()
        now = now - timedelta(seconds=xid.seconds_ago)
        times = [*earlier.times[1 - _KEPT_XID_TIMES :], _timestamp(now)]
        counted = XidRecord(code=xid.code, count=earlier.count + 1, times=times)
        awaits_advice = xid.code == RECOVERY_XID and self.probe.asks_for_nothing and not policy.insists_on(xid.code)
        faults = self._with_xid(self.faults, xid, self.probe, policy, now)
        if xid.seconds_ago and (cure := self.last_cure) and now < cure[1]:
            brought = [fault for fault in faults if fault not in list(self.faults)]
            faults = self.faults if all(cure[0] & signals.ending_of(each, policy) for each in brought) else faults
        return replace(
            self,
            xids={**self.xids, xid.code: counted},
            faults=faults,
            awaiting_advice=xid if awaits_advice else self.awaiting_advice,
        )

    def with_line_of(self, xid: Xid) -> "GpuRecord":
        """For an Xid that has been counted."""
        if xid.line_number is None:
            return self
        noted = XidRecord()
        noted.CopyFrom(self.xids[xid.code])
        noted.line = xid.line if xid.source == XID_LINE else noted.line or xid.line
        return replace(self, xids={**self.xids, xid.code: noted}, kernel_log_position=xid.line_number + 1)

    def after_discovery(self, hardware: Hardware, load_id: str) -> "GpuRecord":
        is_other_load = bool(self.driver_load_id and load_id) and load_id != self.driver_load_id
        is_other_version = self.hardware.driver_version not in ("", hardware.driver_version)
        reloaded = is_other_load or is_other_version
        # Another slot may have fewer lanes or links.
        vitals = self.vitals if self.hardware.pci_address == hardware.pci_address else Vitals()
        return replace(
            self,
            hardware=hardware,
            is_described=True,
            driver_load_id=load_id,
            driver_was_reloaded=reloaded,
            vitals=vitals,
        )

    def after_probe(
        self, probe: Probe, began_at_report: int, xid_wait_error: str, policy: XidPolicy, now: datetime
    ) -> "GpuRecord":
        """A fault that was reported after the probe began is not ended by it."""
        seen = Observation(
            self.hardware, self.is_described, policy, probe, None, xid_wait_error, self.driver_was_reloaded
        )
        this_boot = [fault for fault in self.faults if fault.boot_id == self.boot_id]
        reset_was_reported = any(release.ended and release.reset for release in self.releases.values())
        evidence = signals.evidence_in(seen, this_boot, reset_was_reported=reset_was_reported)

        def is_over(fault: Fault) -> bool:
            shown = evidence & ~Evidence.REBOOT if fault in this_boot else evidence
            return bool(shown & signals.ending_of(fault, policy))

        # One that went missing may have been reset, so it passes its gates again. That is no proof of a cure.
        has_returned = probe.answered and any(fault.reason == GPU_MISSING for fault in this_boot)
        may_be_reset = Evidence.RESET in evidence or reset_was_reported or has_returned
        found = signals.findings(signals.ON_PROBE, seen)
        if self.reset_at_report is not None:
            began_at_report = min(began_at_report, self.reset_at_report)
        faults = self._with_xid(self.faults.without(began_at_report, is_over), self.awaiting_advice, probe, policy, now)
        return replace(
            self,
            probe=probe,
            faults=self._reported(faults, found, now),
            awaiting_advice=None,
            unmonitored=next(_remarks(found, Severity.UNKNOWN), None),
            warnings=tuple(_remarks(found, Severity.WARNING)),
            releases={release.id: release for release in self.open_releases},
            reset_time=_timestamp(now) if may_be_reset else self.reset_time,
            driver_was_reloaded=False,
            was_reset_since_vitals=self.was_reset_since_vitals or may_be_reset,
            reset_at_report=None,
            last_cure=(cure, now) if (cure := evidence & (Evidence.RESET | Evidence.RELOAD)) else self.last_cure,
        )

    def with_unknown_health(self, why: HealthNote, policy: XidPolicy, now: datetime) -> "GpuRecord":
        """Advice that has changed, and cannot be read, is taken for the worst."""
        faults = self._with_xid(self.faults, self.awaiting_advice, Probe(), policy, now)
        return replace(self, unmonitored=why, faults=faults, awaiting_advice=None)

    def _with_xid(self, faults: Faults, xid: Xid | None, probe: Probe, policy: XidPolicy, now: datetime) -> Faults:
        seen = Observation(self.hardware, self.is_described, policy, probe, xid)
        return self._reported(faults, signals.findings(signals.ON_XID, seen), now)

    def _reported(self, faults: Faults, found: Iterable[Finding], now: datetime) -> Faults:
        for signal, symptom in found:
            if signal.severity is Severity.FAULT:
                fault = Fault(
                    reason=signal.reason,
                    message=symptom.message,
                    recommended_action=symptom.action,
                    xid=symptom.xid,
                    mig_uuid=symptom.mig_uuid,
                    boot_id=self.boot_id,
                    time=_timestamp(now),
                )
                faults = faults.with_report(fault)
        return faults


def only_bests(vitals: Vitals) -> Vitals:
    return Vitals(**{each.name: value for each, value in vitals.ListFields() if each.name.startswith("best_")})


def _stored_warnings(status: GpuStatus) -> Iterator[HealthNote]:
    """So that a restart of the server does not end them, and raise them again."""
    raised = {each.name: each for each in status.checks if each.raised}
    faults = {each.reason for each in status.faults}
    for check in CHECKS:
        if check.name in raised and check.reason not in faults:
            yield HealthNote(check.reason, raised[check.name].message, check.action)


def _remarks(found: Iterable[Finding], severity: Severity) -> Iterator[HealthNote]:
    return (HealthNote(signal.reason, symptom.message) for signal, symptom in found if signal.severity is severity)


def _timestamp(time: datetime) -> Timestamp:
    stamp = Fault().time  # Of our own descriptor pool, as `Timestamp()` would not be.
    stamp.FromDatetime(time)
    return stamp
