"""What the server knows of one discovered GPU, and how a discovery, a probe or an Xid changes that."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from deviceapi.health import Severity
from deviceapi.internal.vocabulary import (
    DRIVER_HUNG,
    DRIVER_RELEASED,
    DRIVER_SLOW,
    DRIVER_UNAVAILABLE,
    GPU_MISSING,
    NVML_READY,
    RECOVERY_XID,
    UNREACHABLE,
)
from deviceapi.wire.device_v1alpha1 import (
    Allocation,
    BurnIn,
    CheckState,
    Condition,
    Fault,
    GpuStatus,
    Hardware,
    KernelLogMark,
    Release,
    Vitals,
    XidRecord,
)
from deviceapi_server.api.conditions import find
from deviceapi_server.driver.interface import XID_LINE, MigLayout, Probe, Xid
from deviceapi_server.node.health import signals
from deviceapi_server.node.health.checks import CHECKS, Surroundings
from deviceapi_server.node.health.faults import Faults
from deviceapi_server.node.health.signals import Detection, Evidence, Observation
from deviceapi_server.node.health.xids import XidPolicy
from deviceapi_server.node.model.devices import has_new_driver
from deviceapi_server.node.model.service.tally import Tally

UNREACHABLE_SECONDS = 120.0
"""How long a GPU may give no answer before it takes no new pods."""
_NO_ANSWER = (signals.PROBE_FAILED, DRIVER_HUNG, DRIVER_SLOW, DRIVER_UNAVAILABLE)
_KEPT_XID_TIMES = 16
# NVML may go on answering for a while after the line that says that the GPU did not start.
_INIT_FAILURE_KEPT = timedelta(minutes=1)
_NOT_PRESENT = (signals.GPU_LOST, GPU_MISSING, signals.GPU_UNREADABLE)


class HealthNote(NamedTuple):
    """A warning, or a cause of unknown health. Neither takes a GPU out of service."""

    reason: str
    message: str
    action: str = ""


@dataclass(frozen=True, kw_only=True)
class GpuRecord:
    """The server's state of one GPU, which may be ahead of the store.

    It is immutable, as are the messages in it. Each `after_` method returns the record that replaces it.
    """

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
    """Whether the running driver gave `hardware`. Stored facts may be from before a reboot or a driver upgrade."""
    probe: Probe
    unmonitored: HealthNote | None = None
    """Why the GPU's health is unknown, if it is."""
    unreachable_since: float | None = None
    """Since when it has given no answer, on the monotonic clock."""
    is_unreachable: bool = False
    """Whether that has lasted for `UNREACHABLE_SECONDS`."""
    warnings: tuple[HealthNote, ...] = ()
    driver_load_id: str
    driver_was_reloaded: bool = False
    """True from a discovery that shows a reload until the probe that follows it."""
    awaiting_advice: Xid | None = None
    """An Xid that says only that the driver's advice has changed. It is judged again once that is known."""
    cdi_problem: str = ""
    is_excluded: bool = False
    withheld: Mapping[str, str] = field(default_factory=dict)
    """This GPU's part of `NodeView.withheld`."""
    vitals: Vitals
    checks: Mapping[str, CheckState]
    surroundings: Surroundings = field(default_factory=Surroundings)
    vital_warnings: tuple[HealthNote, ...] = ()
    was_reset_since_vitals: bool
    vitals_outdated: bool
    """As in the status. Unlike the field above, it is also set where no reset is known to have been made."""
    probed_at_report: int = 0
    """The last report of a fault when the latest probe ended."""
    kernel_log_mark: KernelLogMark
    init_failure: datetime | None = None
    """When the kernel last logged that the driver could not start it."""
    corrected_pcie_errors: tuple[datetime, ...] = ()
    driver_loaded_at: float = 0.0
    """When the kernel's log says that the module was last loaded, on the monotonic clock."""
    has_read_vitals: bool = False
    is_new_here: bool = False
    """Whether this process is the first to have seen the GPU."""
    running_burn_in: BurnIn | None = None
    burn_ins: tuple[BurnIn, ...] = ()
    tally: Tally
    offender_warnings: tuple[HealthNote, ...] = ()
    """Those of a repeat offender."""

    @classmethod
    def from_stored(cls, uuid: str, stored: GpuStatus, boot_id: str) -> "GpuRecord":
        """Resumes from the stored status. The facts, the faults, the best links and past tests outlive a reboot."""
        this_boot = stored if stored.boot_id == boot_id else GpuStatus()
        driver = find(this_boot.conditions, NVML_READY) or Condition()
        gave_no_answer = this_boot.HasField("monotonic_unreachable_since")
        return cls(
            unmonitored=HealthNote(driver.reason, driver.message) if driver.status == "Unknown" else None,
            unreachable_since=this_boot.monotonic_unreachable_since if gave_no_answer else None,
            is_unreachable=driver.detail == UNREACHABLE,
            uuid=uuid,
            boot_id=boot_id,
            hardware=stored.hardware,
            faults=Faults.stored(stored.faults, this_boot.monotonic_unwatched_times),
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
            vitals_outdated=this_boot is not stored or stored.vitals_outdated,
            kernel_log_mark=_stored_mark(this_boot),
            corrected_pcie_errors=tuple(time.ToDatetime(UTC) for time in this_boot.corrected_pcie_error_times),
            running_burn_in=this_boot.running_burn_in if this_boot.HasField("running_burn_in") else None,
            burn_ins=tuple(stored.burn_ins),
            tally=Tally.of(stored.record),
        )

    @property
    def is_present(self) -> bool:
        """Whether the driver can reach and describe the GPU, so that its hardware facts are current."""
        return not any(fault.reason in _NOT_PRESENT for fault in self.faults)

    @property
    def device_uuids(self) -> tuple[str, ...]:
        """The UUIDs of the GPU and of its MIG devices."""
        return self.uuid, *(mig.uuid for mig in self.hardware.mig_devices)

    def has_new_mig_layout(self, probe: Probe) -> bool:
        """Whether the probe saw another MIG mode or layout than `hardware` has."""
        return probe.mig_layout not in (None, MigLayout.of(self.hardware))

    @property
    def why_stuck_in_a_test(self) -> str:
        is_stuck = self.running_burn_in is not None and self.running_burn_in.stuck
        return "its burn-in should be over, but a process or its memory is still on it" if is_stuck else ""

    @property
    def open_releases(self) -> list[Release]:
        return [release for release in self.releases.values() if not release.ended]

    def after_xid(self, xid: Xid, policy: XidPolicy, now: datetime) -> "GpuRecord":
        time = now - timedelta(seconds=xid.seconds_ago)
        earlier = self.xids.get(xid.code) or XidRecord()
        times = [*earlier.times[1 - _KEPT_XID_TIMES :], _timestamp(time)]
        counted = XidRecord(code=xid.code, count=earlier.count + 1, times=times)
        awaits_advice = signals.only_announces_advice(xid.code, policy) and self.probe.asks_for_nothing
        faults = self._with_xid(self.faults, xid, self.probe, policy, time)
        return replace(
            self,
            xids={**self.xids, xid.code: counted},
            faults=faults,
            awaiting_advice=xid if awaits_advice else self.awaiting_advice,
        )

    def with_line_of(self, xid: Xid) -> "GpuRecord":
        """Keeps the kernel's line about an Xid that has already been counted."""
        if xid.mark is None:
            return self
        noted = XidRecord()
        noted.CopyFrom(self.xids[xid.code])
        noted.line = xid.line if xid.source == XID_LINE else noted.line or xid.line
        return replace(self, xids={**self.xids, xid.code: noted}, kernel_log_mark=xid.mark)

    def after_discovery(self, hardware: Hardware, load_id: str) -> "GpuRecord":
        is_other_load = bool(self.driver_load_id and load_id) and load_id != self.driver_load_id
        reloaded = is_other_load or has_new_driver(self.hardware, hardware)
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
        """Adds the faults that the probe finds, and ends those that it shows to be over, unless they are newer."""
        seen = Observation(
            self.hardware, self.is_described, policy, probe, None, xid_wait_error, self.driver_was_reloaded
        )
        recent_pcie_errors = sum(now - time < signals.PCIE_ERROR_WINDOW for time in self.corrected_pcie_errors)
        seen = seen._replace(has_failed_to_start=bool(self.init_failure), recent_pcie_errors=recent_pcie_errors)
        has_started = self.init_failure and probe.answered and now - self.init_failure > _INIT_FAILURE_KEPT
        this_boot = [fault for fault in self.faults if fault.boot_id == self.boot_id]
        reset_was_reported = self._reported_reset_time is not None
        evidence = signals.evidence_in(seen, this_boot)

        def is_over(fault: Fault) -> bool:
            shown = evidence & ~(Evidence.RESET | Evidence.RELOAD) | self._cures_after(fault, evidence, probe)
            if fault in this_boot:
                shown &= ~Evidence.REBOOT
            return signals.is_ended_by(shown, fault, policy)

        # A GPU that went missing may have been reset, so it must pass its gates again. Its return cures nothing.
        has_returned = probe.answered and any(fault.reason == GPU_MISSING for fault in this_boot)
        may_be_reset = Evidence.RESET in evidence or reset_was_reported or has_returned
        found = signals.detect(signals.ON_PROBE, seen)
        faults = self._with_xid(self.faults.without(began_at_report, is_over), self.awaiting_advice, probe, policy, now)
        if probe.asks_for_recovery:  # The Xid that announced this advice may have come before it could be read.
            spares = signals.advice_spares_running_pods(probe)
            faults = faults.with_sparing(lambda fault: fault.xid == RECOVERY_XID, spares_running_pods=spares)
        faults = self._with_detected(faults, found, now)
        return replace(
            self,
            probe=probe,
            # A probe that fails may have missed a reset.
            faults=faults.watched() if probe.answered or probe.absent else replace(faults, is_watched=True),
            awaiting_advice=None,
            init_failure=None if has_started else self.init_failure,
            unmonitored=next(_notes(found, Severity.UNKNOWN), None),
            warnings=tuple(_notes(found, Severity.WARNING)),
            releases={release.id: release for release in self.open_releases},
            reset_time=_timestamp(now) if may_be_reset else self.reset_time,
            driver_was_reloaded=False,
            was_reset_since_vitals=self.was_reset_since_vitals or may_be_reset,
            vitals_outdated=self.vitals_outdated or may_be_reset or bool(self.releases),
            probed_at_report=faults.last_report if probe.answered or probe.absent else self.probed_at_report,
        )

    @property
    def _reported_reset_time(self) -> float | None:
        times = (each.monotonic_reset_time for each in self.releases.values() if each.ended and each.reset)
        return max(times, default=None)

    def _cures_after(self, fault: Fault, evidence: Evidence, probe: Probe) -> Evidence:
        """Returns the resets and reloads that are known to have come after the fault's last report.

        A probe shows only that there was one since the driver last answered. A client or the kernel's log says when.
        """
        cures = Evidence(0)
        if self.faults.was_watched(fault):
            cures = evidence & (Evidence.RESET | Evidence.RELOAD)
            if self.faults.is_watched and self.faults.number_of(fault) > self.probed_at_report:
                cures &= ~Evidence.RESET  # A lost GPU can come back while the driver is open, and fail again.
        time = self.faults.time_of(fault)
        if probe.good and self._reported_reset_time is not None and time <= self._reported_reset_time:
            cures |= Evidence.RESET
        if probe.good and 0 < time < self.driver_loaded_at:
            cures |= Evidence.RELOAD
        return cures

    def after_driver_load(self, monotonic: float, policy: XidPolicy) -> "GpuRecord":
        """Takes the kernel's line about a load of the module. It may be read after the new driver's first probe."""
        loaded = replace(self, driver_loaded_at=max(monotonic, self.driver_loaded_at))
        if not (self.faults.is_watched and self.probe.good):
            return loaded

        def is_over(fault: Fault) -> bool:
            return 0 < self.faults.time_of(fault) < monotonic and signals.is_ended_by(Evidence.RELOAD, fault, policy)

        return replace(loaded, faults=self.faults.without(self.faults.last_report, is_over))

    def with_unknown_health(self, why: HealthNote, policy: XidPolicy, now: datetime) -> "GpuRecord":
        """Marks the health as unknown. If the driver has announced new advice that cannot be read, that is a fault."""
        faults = self._with_xid(self.faults, self.awaiting_advice, Probe(), policy, now)
        if why.reason in (DRIVER_RELEASED, DRIVER_UNAVAILABLE):
            faults = replace(faults, is_watched=False)
        return replace(self, unmonitored=why, faults=faults, awaiting_advice=None)

    def with_reachability_at(self, monotonic: float) -> "GpuRecord":
        """Starts, ends or judges the time for which the GPU has given no answer."""
        reason = self.unmonitored.reason if self.unmonitored else ""
        # A release hides a GPU's own trouble, and does not end it. A driver that was only slow to close is no trouble.
        is_hidden = reason == DRIVER_RELEASED and bool(self.probe.error or self.is_unreachable)
        since = self.unreachable_since if reason in _NO_ANSWER or is_hidden else None
        if since is None and reason in _NO_ANSWER:
            since = monotonic
        is_unreachable = since is not None and round(monotonic - since, 3) >= UNREACHABLE_SECONDS
        return replace(self, unreachable_since=since, is_unreachable=is_unreachable)

    def _with_xid(self, faults: Faults, xid: Xid | None, probe: Probe, policy: XidPolicy, now: datetime) -> Faults:
        seen = Observation(self.hardware, self.is_described, policy, probe, xid)
        return self._with_detected(faults, signals.detect(signals.ON_XID, seen), now, xid.logged_at if xid else 0.0)

    def _with_detected(
        self, faults: Faults, found: Iterable[Detection], now: datetime, logged_at: float = 0.0
    ) -> Faults:
        for detection in found:
            if detection.severity is Severity.FAULT:
                faults = faults.with_report(detection.as_fault(self.boot_id, now), logged_at)
        return faults


def only_bests(vitals: Vitals) -> Vitals:
    """Returns the best that the links have been, without any present value."""
    return Vitals(**{each.name: value for each, value in vitals.ListFields() if each.name.startswith("best_")})


def _stored_mark(status: GpuStatus) -> KernelLogMark:
    if status.kernel_log_position and not status.HasField("kernel_log_mark"):
        return KernelLogMark(number=status.kernel_log_position - 1)  # Version 0.2.0 stored only the number.
    return status.kernel_log_mark


def _stored_warnings(status: GpuStatus) -> Iterator[HealthNote]:
    """Returns the warnings that were raised, so that a restart of the server does not end them and raise them again."""
    raised = {each.name: each for each in status.checks if each.raised}
    faults = {each.reason for each in status.faults}
    for check in CHECKS:
        if check.name in raised and check.reason not in faults:
            yield HealthNote(check.reason, raised[check.name].message, check.action)


def _notes(found: Iterable[Detection], severity: Severity) -> Iterator[HealthNote]:
    return (
        HealthNote(each.reason, each.symptom.message, each.symptom.action)
        for each in found
        if each.severity is severity
    )


def _timestamp(time: datetime) -> Timestamp:
    stamp = Fault().time  # `Timestamp()` would come from another descriptor pool than ours.
    stamp.FromDatetime(time)
    return stamp
