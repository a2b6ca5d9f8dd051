"""Puts the kernel log's errors that are no Xids into a GPU's record."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from deviceapi.health import Source
from deviceapi.internal.vocabulary import FATAL_SXID, RECOVERY_XID
from deviceapi.wire.device_v1alpha1 import KernelLogMark
from deviceapi_server.driver.kernel_log import Kind, Report
from deviceapi_server.node.health import signals
from deviceapi_server.node.health.signals import Detection
from deviceapi_server.node.health.xids import XidPolicy
from deviceapi_server.node.model.gpu_record import GpuRecord

# A switch notices within seconds that a GPU has gone, and the driver may take as long to time out on it.
_SAME_FAILURE_WITHIN = timedelta(minutes=1)
_CONSEQUENCES = (FATAL_SXID, signals.GPU_UNREADABLE)


def after_report(gpu: GpuRecord, report: Report, mark: KernelLogMark, time: datetime, logged_at: float) -> GpuRecord:
    """Takes an error of a PCIe link on the way to the GPU, or the driver's failure to start it."""
    gpu = replace(gpu, kernel_log_mark=mark)
    if report.kind is Kind.INIT_FAILURE:
        return replace(gpu, init_failure=time)
    if report.is_fatal:
        return _with_faults(gpu, signals.detect(signals.ON_FATAL_PCIE_ERROR, report), time, logged_at)
    return replace(gpu, corrected_pcie_errors=(*gpu.corrected_pcie_errors, time)[-signals.MANY_PCIE_ERRORS :])


def failed(gpu: GpuRecord, time: datetime) -> bool:
    """Whether the whole GPU had a failure of its own at about that time, which explains the error of a switch's link.

    The line names the switch's end of the link, and nothing that the server can ask says which GPU is at the other.
    """
    for fault in gpu.faults:
        is_its_own = fault.source == Source.DRIVER and not fault.of_the_node and fault.reason not in _CONSEQUENCES
        if is_its_own and not (fault.mig_uuid or fault.spares_running_pods):
            repeats = gpu.xids[fault.xid].times if fault.xid in gpu.xids else ()
            if any(abs(each.ToDatetime(UTC) - time) <= _SAME_FAILURE_WITHIN for each in (fault.time, *repeats)):
                return True
    return False


def had_fatal_xid(gpu: GpuRecord, time: datetime) -> bool:
    """As `failed`, by the Xids of this boot, whether or not their faults still stand."""
    fatal = (xid for xid in gpu.xids.values() if XidPolicy((), ()).is_fault(xid.code) and xid.code != RECOVERY_XID)
    times = (each.ToDatetime(UTC) for xid in fatal for each in xid.times)
    return not gpu.hardware.mig_enabled and any(abs(each - time) <= _SAME_FAILURE_WITHIN for each in times)


def after_link_error(gpu: GpuRecord, report: Report, time: datetime, logged_at: float) -> GpuRecord:
    return _with_faults(gpu, signals.detect(signals.ON_SXID_OF_A_GPU, report), time, logged_at)


def _with_faults(gpu: GpuRecord, found: list[Detection], time: datetime, logged_at: float) -> GpuRecord:
    faults = gpu.faults
    for detection in found:
        faults = faults.with_report(detection.as_fault(gpu.boot_id, time), logged_at, is_event=True)
    return replace(gpu, faults=faults)
