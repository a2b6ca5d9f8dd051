"""Reads the kernel's log for the Xids that NVML does not report, and for the errors of NVSwitches."""

import logging
import time
from collections.abc import Iterator

from deviceapi.wire.device_v1alpha1 import GpuNodeStatus, KernelLogPosition
from deviceapi_server.api.pacer import Pacer
from deviceapi_server.driver.interface import OTHER_LINE, XID_LINE, Xid
from deviceapi_server.driver.kernel_log import KernelLog, Record, Report, parse_record, parse_report
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.monitors.xid_matcher import XidMatcher
from deviceapi_server.system.parts import Part

log = logging.getLogger(__name__)

# The log is polled, so that a file serves as well as the device. An Xid that NVML reports does not wait for a poll.
POLL_SECONDS = 0.5
_LONGEST_RECORD = 16 * 1024
_CATCH_UP_SECONDS = 2.0


class KernelLogMonitor(Part):
    """Follows the log so that no line counts twice, and none is lost to a restart.

    Reading resumes at the GpuNode's position, which moves only with lines that matter. Each Gpu has one too, which is
    stored in one write with its faults, so that what was cleared stays so whenever the server is killed.
    """

    def __init__(
        self, source: KernelLog, stored: GpuNodeStatus, boot_id: str, inventory: Inventory, xids: XidMatcher
    ) -> None:
        self._source = source
        self._boot_id = boot_id
        self._inventory = inventory
        self._xids = xids
        is_this_boot = stored.kernel_log.boot_id == boot_id
        self._next_line: int | None = stored.kernel_log.next_line if is_this_boot else 0
        if not stored.HasField("kernel_log"):
            self._next_line = None  # What is there may have been dealt with long ago.
        self.trigger = xids.log_trigger
        self._pacer = Pacer()
        self._is_behind = True
        self._has_another_format = False
        self._unfinished_line = b""
        self._problem = ""
        self._unserved_slots: set[str] = set()

    def problems(self) -> dict[str, str]:
        foreign = (
            "its lines are not in the format of /dev/kmsg, so no Xid in them is heard"
            if self._has_another_format
            else ""
        )
        return {"kernel-log": self._problem or foreign}

    def position(self) -> KernelLogPosition | None:
        """Returns where reading resumes after a restart, or None if it must then begin at the log's end."""
        return None if self._next_line is None else KernelLogPosition(boot_id=self._boot_id, next_line=self._next_line)

    async def run(self) -> None:
        try:
            while True:
                await self._read()
                await self.trigger.wait(POLL_SECONDS)
        finally:
            self._close()

    async def catch_up(self) -> None:
        """Returns once what has been logged so far is counted, unless lines come faster than they can be read."""
        self.trigger.fire()
        await self.trigger.wait_until_idle(_CATCH_UP_SECONDS)

    async def _read(self) -> None:
        try:
            if not self._xids.is_log_open:
                self._source.open()
                self._xids.is_log_open = True
                self._is_behind = True
            if self._next_line is None:
                numbers = [record.number async for record in self._pacer.paced(self._records()) if record]
                self._next_line = max(numbers, default=-1) + 1
            elif self._inventory.is_known:  # Until then a PCI address may be another GPU's than it was.
                async for record in self._pacer.paced(self._records()):
                    is_new = record is not None and record.number >= self._next_line
                    report = parse_report(record.text) if record and is_new else None
                    if record and report:
                        await self._take(record, report)
                self._is_behind = False
        except OSError as error:
            self._give_up_position(error)
        else:
            self._problem = ""

    def _records(self) -> Iterator[Record | None]:
        while True:
            try:
                chunk = self._source.read()
            except BrokenPipeError:
                log.warning("The kernel overwrote lines of its log before they were read, and any Xids with them")
                continue
            if not chunk:
                return
            *lines, rest = (self._unfinished_line + chunk).split(b"\n")
            self._unfinished_line = rest[:_LONGEST_RECORD]
            for line in lines or [b""]:
                record = parse_record(line)
                if line and not line.startswith(b" "):  # A record's keys and values follow it, indented.
                    self._has_another_format = record is None
                yield record

    def _give_up_position(self, error: OSError) -> None:
        """While the log is unreadable, a client may clear an Xid that NVML reported.

        Its line must not bring it back.
        """
        problem = f"it cannot be read: {error.strerror}; in a pod that takes the chart's kernelLog value"
        if problem != self._problem:
            log.error("Only NVML's Xids are heard, and not the kernel log's, since %s", problem)
        self._problem = problem
        self._next_line = None
        self._close()

    def _close(self) -> None:
        if self._xids.is_log_open:
            self._xids.is_log_open = False
            self._unfinished_line = b""
            self._source.close()

    async def _take(self, record: Record, report: Report) -> None:
        gpu = self._gpu_in(report.slot)
        if report.is_of_a_switch:
            self._inventory.record_sxid(f"{report.slot}.0", report.code, report.line, is_fatal=bool(report.is_fatal))
        elif gpu is None:
            if report.slot not in self._unserved_slots:
                log.warning("The kernel tells of a GPU that is not served here: %s", report.line)
            self._unserved_slots.add(report.slot)
        else:
            if record.number >= gpu.kernel_log_position:
                lacks_instance = report.is_numbered and report.gpu_instance_id is None
                await self._xids.receive_line(
                    self._xid_of(gpu, record, report),
                    may_be_of_a_mig_device=lacks_instance and bool(gpu.hardware.mig_devices),
                )
            if not self._inventory.records.get(gpu.uuid, gpu).faults:
                return  # The Gpu's own position covers this line, so a job's Xids cost the GpuNode no write.
        self._next_line = record.number + 1

    def _xid_of(self, gpu: GpuRecord, record: Record, report: Report) -> Xid:
        # The log's clock drifts from ours, so it is believed only where ours is surely wrong.
        age = max(time.monotonic() - record.seconds_since_boot, 0) if self._is_behind else 0
        return Xid(
            gpu.uuid,
            report.code,
            report.gpu_instance_id,
            report.compute_instance_id,
            source=XID_LINE if report.is_numbered else OTHER_LINE,
            line=report.line,
            line_number=record.number,
            is_fatal=report.is_fatal,
            seconds_ago=age,
        )

    def _gpu_in(self, slot: str) -> GpuRecord | None:
        """Returns the GPU at that PCI address.

        One that was replaced is still on record, with its successor's address.
        """
        there = [gpu for gpu in self._inventory.records.values() if gpu.hardware.pci_address.startswith(f"{slot}.")]
        return max(there, key=lambda gpu: (not gpu.probe.missing, gpu.is_present), default=None)
