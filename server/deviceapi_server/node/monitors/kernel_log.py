"""Reads the kernel's log for the Xids that NVML does not report, and for the errors of NVSwitches, PCIe and NICs."""

import logging
import time
from collections.abc import Callable, Sequence
from datetime import UTC, timedelta

from deviceapi.clock import Clock
from deviceapi.wire.device_v1alpha1 import GpuNodeStatus, KernelLogMark
from deviceapi_server.api.pacer import Pacer
from deviceapi_server.driver.interface import OTHER_LINE, XID_LINE, Xid
from deviceapi_server.driver.kernel_log import NIC_KINDS, KernelLog, Kind, Report
from deviceapi_server.node.health import sxids
from deviceapi_server.node.model import logged_errors
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.monitors.log_marks import Entry, Marker, covered_by, is_only_a_number, mark_from_evidence
from deviceapi_server.node.monitors.switch_errors import SwitchErrors
from deviceapi_server.node.monitors.xid_matcher import XidMatcher
from deviceapi_server.system.parts import Part

log = logging.getLogger(__name__)

_SECOND_LOOK_SECONDS = 0.5
_CATCH_UP_SECONDS = 2.0
_GAP_SHOWN_SECONDS = 600.0
_ANOTHER_FORMAT = "its lines are not in the format of /dev/kmsg, so no Xid in them is heard"
_GAP = "lines were overwritten or cleared before they were read, and any errors with them; see what floods or clears it"


class KernelLogMonitor(Part):
    """Follows the log so that no line counts twice, and none is lost to a restart.

    Reading resumes at the GpuNode's mark, which moves only with lines that matter. Each Gpu has one too, which is
    stored in one write with its faults, so that what was cleared stays so whenever the server is killed.
    """

    def __init__(
        self,
        source: KernelLog,
        stored: GpuNodeStatus,
        boot_id: str,
        inventory: Inventory,
        xids: XidMatcher,
        switch_errors: SwitchErrors,
        clock: Clock,
        *,
        publish_node: Callable[[], None],
        record_nic_line: Callable[[Report, float], None],
    ) -> None:
        self.mark = _stored_mark(stored, boot_id)
        """Where reading resumes after a restart, or None if it must then begin at the log's end."""
        self.trigger = xids.log_trigger
        self._source = source
        self._stored = stored
        self._inventory = inventory
        self._xids = xids
        self._switch_errors = switch_errors
        self._clock = clock
        self._publish_node = publish_node
        self._record_nic_line = record_nic_line
        self._pacer = Pacer()
        self._marker = Marker()
        self._is_open = False
        self._is_behind = True
        self._problem = ""
        self._gap_shown_until = 0.0
        self._unserved_slots: set[str] = set()

    def problems(self) -> dict[str, str]:
        foreign = _ANOTHER_FORMAT if self._source.has_another_format else ""
        gap = _GAP if self._clock.monotonic() < self._gap_shown_until else ""
        return {"kernel-log": self._problem or foreign or gap}

    async def run(self) -> None:
        try:
            while True:
                # NVML may tell of an Xid just before its line is logged, and the next poll may be far off.
                looks_again = self._xids.has_new_event
                self._xids.has_new_event = False
                await self._read()
                self._switch_errors.look_for_owners()
                # In a release NVML is silent, and a line counts as later than a reset unless it was read before.
                looks_again |= any(gpu.releases for gpu in self._inventory.records.values())
                looks_again |= bool(self._inventory.node_record.undecided_faults)
                await self.trigger.wait(_SECOND_LOOK_SECONDS if looks_again else self._source.poll_seconds)
        finally:
            self._close()

    async def catch_up(self) -> None:
        """Returns once what has been logged so far is counted, unless lines come faster than they can be read."""
        self.trigger.fire()
        await self.trigger.wait_until_idle(_CATCH_UP_SECONDS)

    async def _read(self) -> None:
        try:
            if not self._is_open:
                self._source.open()
                self._is_open = True
                self._is_behind = True
            if self.mark is None:
                await self._next_entries()
                self.mark = self._marker.end()
                self._is_behind = False
            elif self._inventory.is_known:  # Until then a PCI address may be another GPU's than it was.
                self._xids.is_log_open = True
                entries, is_whole = await self._next_entries()
                if entries:
                    await self._take_all(entries, self.mark, is_whole=is_whole)
                self._is_behind = False
        except OSError as error:
            self._give_up_mark(error)
        else:
            self._xids.is_log_open = True
            self._problem = ""

    async def _next_entries(self) -> tuple[list[Entry], bool]:
        gaps = self._source.gaps
        batch = await self._source.read()
        if batch.is_whole:
            self._marker = Marker()
        entries = [entry async for entry in self._pacer.paced(map(self._marker.entry_of, batch.records)) if entry]
        if self._source.gaps > gaps:
            log.warning("In the kernel's log, %s", _GAP)
            self._gap_shown_until = self._clock.monotonic() + _GAP_SHOWN_SECONDS
        return entries, batch.is_whole

    def _give_up_mark(self, error: OSError) -> None:
        """While the log is unreadable, a client may clear an Xid that NVML reported.

        Its line must not bring it back.
        """
        problem = f"it cannot be read: {error.strerror}"
        if isinstance(error, PermissionError):
            problem += "; give the server CAP_SYSLOG (SYSLOG in a pod's securityContext), or set --kernel-log=false"
        if problem != self._problem:
            log.warning("Only NVML's Xids are heard, and not the kernel log's, since %s", problem)
        self._problem = problem
        self.mark = None
        self._close()

    def _close(self) -> None:
        self._xids.is_log_open = False
        if self._is_open:
            self._is_open = False
            self._source.close()

    async def _take_all(self, entries: Sequence[Entry], mark: KernelLogMark, *, is_whole: bool) -> None:
        if is_whole and is_only_a_number(mark) and not entries[0].mark.HasField("number"):
            mark = self.mark = self._mark_of_earlier_release(entries)
        is_old = covered_by(mark, entries, is_whole=is_whole)
        is_counted_for = {
            uuid: covered_by(gpu.kernel_log_mark, entries, is_whole=is_whole)
            for uuid, gpu in self._inventory.records.items()
        }
        new = [entry for entry in entries if not is_old(entry)]
        # A switch may log a link's error a moment before the GPU at its other end fails, so the GPUs' lines go first.
        # The node's mark must not pass an SXid that is still to count.
        of_switches = [entry for entry in new if entry.report.kind is Kind.SXID]
        last_of_note = None
        async for entry in self._pacer.paced(new):
            if entry.report.kind is Kind.DRIVER_LOAD:
                self._inventory.record_driver_load(self._logged_at(entry.mark) or time.monotonic(), self._xids.policy)
                continue
            if entry.report.kind in NIC_KINDS:
                self._record_nic_line(entry.report, self._age_of(entry.mark))
                last_of_note = entry
                continue
            gpus = self._gpus_of(entry.report)
            for uuid in gpus:
                if not (uuid in is_counted_for and is_counted_for[uuid](entry)):
                    await self._take_for_gpu(uuid, entry)
            # A Gpu's own mark covers its lines, so a job's Xids cost the GpuNode no write. Nor do a disk's PCIe errors.
            records = self._inventory.records
            is_of_no_gpu = not gpus and entry.report.kind is not Kind.PCIE
            if is_of_no_gpu or any(records[uuid].faults for uuid in gpus if uuid in records):
                last_of_note = entry
        async for entry in self._pacer.paced(of_switches):
            self._take_sxid(entry)
            self.mark = entry.mark
        if last_of_note:
            self.mark = last_of_note.mark
        if any(sxids.is_fatal(entry.report) for entry in of_switches):
            self._publish_node()  # The mark is then stored with the faults, and so before any clear of them.

    def _gpus_of(self, report: Report) -> list[str]:
        """Returns the GPUs that a line is about. A PCIe port's error concerns all that are behind it."""
        if report.kind is Kind.SXID:
            return []
        slots = {report.slot}
        if report.kind is Kind.PCIE:
            hardware = (gpu.hardware for gpu in self._inventory.records.values())
            slots |= {each.pci_address.rpartition(".")[0] for each in hardware if report.address in each.pci_bridges}
        gpus = [gpu.uuid for gpu in map(self._gpu_in, sorted(slots)) if gpu]
        if not gpus and report.kind is not Kind.PCIE and report.slot not in self._unserved_slots:
            log.warning("The kernel tells of a GPU that is not served here: %s", report.line)
            self._unserved_slots.add(report.slot)
        return gpus

    def _gpu_in(self, slot: str) -> GpuRecord | None:
        """Returns the GPU at that PCI address.

        One that was replaced is still on record, with its successor's address.
        """
        there = [gpu for gpu in self._inventory.records.values() if gpu.hardware.pci_address.startswith(f"{slot}.")]
        return max(there, key=lambda gpu: (not gpu.probe.missing, gpu.is_present), default=None)

    async def _take_for_gpu(self, uuid: str, entry: Entry) -> None:
        report, mark = entry
        gpu = self._inventory.records.get(uuid)
        if gpu is None:
            return
        if report.kind is not Kind.XID:
            time = self._clock.now() - timedelta(seconds=self._age_of(mark))
            self._inventory.record_logged_error(
                logged_errors.after_report(gpu, report, mark, time, self._logged_at(mark))
            )
            return
        xid = Xid(
            uuid,
            report.code,
            report.gpu_instance_id,
            report.compute_instance_id,
            source=XID_LINE if report.is_numbered else OTHER_LINE,
            line=report.line,
            mark=mark,
            is_fatal=report.is_fatal,
            logged_at=self._logged_at(mark),
        )
        lacks_instance = report.is_numbered and report.gpu_instance_id is None
        await self._xids.receive_line(xid, may_be_of_a_mig_device=lacks_instance and bool(gpu.hardware.mig_devices))

    def _take_sxid(self, entry: Entry) -> None:
        time = self._clock.now() - timedelta(seconds=self._age_of(entry.mark))
        self._switch_errors.take(entry.report, time, self._logged_at(entry.mark))

    def _logged_at(self, mark: KernelLogMark) -> float:
        """Returns when an old line was logged, on the monotonic clock, or 0 for a line that has just come."""
        # The log's clock drifts from ours, so it is believed only where ours is surely wrong.
        return min(mark.microseconds / 1e6, time.monotonic()) if self._is_behind else 0

    def _age_of(self, mark: KernelLogMark) -> float:
        logged_at = self._logged_at(mark)
        return time.monotonic() - logged_at if logged_at else 0

    def _mark_of_earlier_release(self, entries: Sequence[Entry]) -> KernelLogMark:
        lines = {xid.line for gpu in self._inventory.records.values() for xid in gpu.xids.values()}
        lines |= {sxid.line for sxid in self._stored.sxids}
        check = next((each for each in self._stored.conditions if each.type.endswith("/KernelLogReady")), None)
        since = check.last_transition_time.ToDatetime(UTC) if check else self._clock.now()
        return mark_from_evidence(entries, lines, time.monotonic() - (self._clock.now() - since).total_seconds())


def _stored_mark(stored: GpuNodeStatus, boot_id: str) -> KernelLogMark | None:
    """With no mark at all it returns None, since what is in the log may have been dealt with long ago."""
    if stored.HasField("kernel_log_mark"):
        return stored.kernel_log_mark if stored.boot_id == boot_id else KernelLogMark()
    if stored.HasField("kernel_log"):
        next_line = stored.kernel_log.next_line if stored.kernel_log.boot_id == boot_id else 0
        return KernelLogMark(number=next_line - 1 if next_line else None)
    return None
