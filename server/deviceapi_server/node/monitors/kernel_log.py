"""Hears in the kernel's log the Xids that NVML cannot tell of, and the errors of NVSwitches."""

import logging
import time
from collections.abc import Iterator

from deviceapi.clock import Clock
from deviceapi.wire.device_v1alpha1 import GpuNodeStatus, KernelLogPosition, SxidRecord
from deviceapi_server.api.pacer import Pacer
from deviceapi_server.driver.interface import OTHER_LINE, XID_LINE, Xid
from deviceapi_server.driver.kernel_log import KernelLog, Record, Report, parse_record, parse_report
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.monitors.nvml import NvmlMonitor
from deviceapi_server.system.parts import Part, Statistic
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

# Polled, so that a file serves as well as the device. An Xid that NVML tells of does not wait for it.
POLL_SECONDS = 0.5
MAX_SXID_RECORDS = 128
_LONGEST_RECORD = 16 * 1024
_CATCH_UP_SECONDS = 2.0


class KernelLogMonitor(Part):
    """No line counts twice, and none is lost to a restart.

    Reading resumes at the GpuNode's position, which moves only with lines that matter. Each Gpu has one too, which is
    stored in one write with its faults, so that what was cleared stays so whenever the server is killed.
    """

    def __init__(
        self,
        source: KernelLog,
        stored: GpuNodeStatus,
        boot_id: str,
        inventory: Inventory,
        monitor: NvmlMonitor,
        clock: Clock,
    ) -> None:
        self._source = source
        self._boot_id = boot_id
        self._clock = clock
        self._inventory = inventory
        self._monitor = monitor
        is_this_boot = stored.kernel_log.boot_id == boot_id
        self._next_line: int | None = stored.kernel_log.next_line if is_this_boot else 0
        if not stored.HasField("kernel_log"):
            self._next_line = None  # What is there may have been dealt with long ago.
        self._sxids = {(each.pci_address, each.code): each for each in stored.sxids if is_this_boot}
        self.trigger = Trigger()
        self._pacer = Pacer()
        self._is_open = False
        self._is_behind = True
        self._is_foreign = False
        self._unfinished_line = b""
        self._problem = ""
        self._strangers: set[str] = set()
        monitor.ask_for_line = self._ask_for_line

    def problems(self) -> dict[str, str]:
        foreign = "its lines are not in the format of /dev/kmsg, so no Xid in them is heard" if self._is_foreign else ""
        problems = {"kernel-log": self._problem or foreign}
        if fatal := [f"SXid {each.code} on {each.pci_address}" for each in self._sxids.values() if each.fatal]:
            problems["nvswitch"] = f"fatal errors: {', '.join(fatal[:8])}; drain the node and reboot it"
        return problems

    def statistics(self) -> Iterator[Statistic]:
        counts: dict[tuple[str, ...], float] = {
            (each.pci_address, str(each.code), str(each.fatal).lower()): each.count for each in self._sxids.values()
        }
        yield Statistic("nvswitch_sxids", "SXids since boot", ("pci_address", "sxid", "fatal"), counts, is_counter=True)

    def status(self) -> GpuNodeStatus:
        """Its part of the GpuNode's."""
        position = (
            None if self._next_line is None else KernelLogPosition(boot_id=self._boot_id, next_line=self._next_line)
        )
        return GpuNodeStatus(sxids=self._sxids.values(), kernel_log=position)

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

    def _ask_for_line(self) -> bool:
        self.trigger.fire()
        return self._is_open

    async def _read(self) -> None:
        try:
            if not self._is_open:
                self._source.open()
                self._is_open = self._is_behind = True
            if self._next_line is None:
                numbers = [record.number async for record in self._pacer.paced(self._records()) if record]
                self._next_line = max(numbers, default=-1) + 1
            elif self._inventory.is_known:  # Until then a PCI address may be another GPU's than it was.
                async for record in self._pacer.paced(self._records()):
                    if record and record.number >= self._next_line and (report := parse_report(record.text)):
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
                    self._is_foreign = record is None
                yield record

    def _give_up_position(self, error: OSError) -> None:
        """Meanwhile NVML may tell of an Xid and a client clear it, and its line must not bring it back."""
        problem = f"it cannot be read: {error.strerror}; in a pod that takes the chart's kernelLog value"
        if problem != self._problem:
            log.error("Only NVML's Xids are heard, and not the kernel log's, since %s", problem)
        self._problem = problem
        self._next_line = None
        self._close()

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._unfinished_line = b""
            self._source.close()

    async def _take(self, record: Record, report: Report) -> None:
        if report.is_of_a_switch:
            self._count_sxid(report)
        elif (gpu := self._gpu_in(report.slot)) is None:
            if report.slot not in self._strangers:
                log.warning("The kernel tells of a GPU that is not served here: %s", report.line)
            self._strangers.add(report.slot)
        else:
            if record.number >= gpu.kernel_log_position:
                xid = self._xid_of(gpu, record, report)
                may_be_a_slices = gpu.hardware.mig_devices and report.is_numbered and report.gpu_instance_id is None
                self._monitor.hear(await self._monitor.with_instance(xid) if may_be_a_slices else xid)
            if not self._inventory.records.get(gpu.uuid, gpu).faults:
                return  # The Gpu's own position covers it, so a job's Xids cost the GpuNode no write.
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
        """One that was replaced is still on record, with the address that its successor has."""
        there = [gpu for gpu in self._inventory.records.values() if gpu.hardware.pci_address.startswith(f"{slot}.")]
        return max(there, key=lambda gpu: (not gpu.probe.missing, gpu.is_present), default=None)

    def _count_sxid(self, report: Report) -> None:
        key = f"{report.slot}.0", report.code
        earlier = self._sxids.pop(key, SxidRecord())
        record = self._sxids[key] = SxidRecord(
            pci_address=key[0],
            code=report.code,
            fatal=earlier.fatal or report.is_fatal,
            count=earlier.count + 1,
            line=report.line,
        )
        record.time.FromDatetime(self._clock.now())
        if len(self._sxids) > MAX_SXID_RECORDS:  # The oldest goes, and a fatal one last.
            del self._sxids[min(self._sxids, key=lambda each: self._sxids[each].fatal)]
