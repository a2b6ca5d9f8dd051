"""dcgm-exporter's default metrics, with its names, units and labels."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from deviceapi.internal.vocabulary import device_of
from deviceapi.wire.device_v1alpha1 import Hardware, Readings
from deviceapi_server.driver.telemetry import Measure, Telemetry
from deviceapi_server.node.health import xids
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.system.parts import Statistic

DCGM_HOLDER_LABELS = ("namespace", "pod", "container")
"""The metrics port empties these too, unless the operator has asked for holders' names."""

_MIB = 2**20


class _Metric(NamedTuple):
    name: str
    source: Measure | str
    """A measure of the telemetry, or the name of a field of the readings or the vitals."""
    help: str
    multiplier: int = 1
    divisor: int = 1
    is_counter: bool = False


# fmt: off
_METRICS = (
    _Metric("DEV_SM_CLOCK", "sm_clock_mhz", "The clock of the multiprocessors, in MHz"),
    _Metric("DEV_MEM_CLOCK", "memory_clock_mhz", "The clock of the memory, in MHz"),
    _Metric("DEV_GPU_TEMP", "temperature_celsius", "The GPU's temperature, in degrees Celsius"),
    _Metric("DEV_MEMORY_TEMP", Measure.MEMORY_CELSIUS, "The memory's temperature, in degrees Celsius"),
    _Metric("DEV_POWER_USAGE", "power_watts", "The power that the GPU draws, in W"),
    _Metric("DEV_TOTAL_ENERGY_CONSUMPTION", Measure.ENERGY_MILLIJOULES, "Energy since the driver was loaded, in mJ",
            is_counter=True),
    _Metric("DEV_GPU_UTIL", "utilization_percent", "The percentage of time in which a kernel ran"),
    _Metric("DEV_MEM_COPY_UTIL", "memory_utilization_percent", "The percentage of time in which the memory was busy"),
    _Metric("DEV_ENC_UTIL", Measure.ENCODER_PERCENT, "The use of the video encoders, in percent"),
    _Metric("DEV_DEC_UTIL", Measure.DECODER_PERCENT, "The use of the video decoders, in percent"),
    _Metric("DEV_FB_FREE", Measure.FREE_BYTES, "Free memory, in MiB", divisor=_MIB),
    _Metric("DEV_FB_USED", Measure.USED_BYTES, "Used memory, in MiB", divisor=_MIB),
    _Metric("DEV_FB_RESERVED", Measure.RESERVED_BYTES, "Memory that the driver reserves, in MiB", divisor=_MIB),
    _Metric("DEV_PCIE_REPLAY_COUNTER", "pcie_replays", "Packets that the PCIe link sent again", is_counter=True),
    _Metric("DEV_CORRECTABLE_REMAPPED_ROWS", "remapped_rows_correctable", "Rows remapped after correctable errors",
            is_counter=True),
    _Metric("DEV_UNCORRECTABLE_REMAPPED_ROWS", "remapped_rows_uncorrectable",
            "Rows remapped after uncorrectable errors", is_counter=True),
    _Metric("DEV_ROW_REMAP_FAILURE", "remap_failed", "Whether the remapping of a row has failed"),
    # dcgm-exporter declares this one a counter, although it is a rate.
    _Metric("DEV_NVLINK_BANDWIDTH_TOTAL", Measure.NVLINK_KIB_PER_SECOND,
            "Data sent and received over all NVLinks, in thousands of KiB a second", divisor=1000, is_counter=True),
    _Metric("DEV_VGPU_LICENSE_STATUS", Measure.IS_VGPU_LICENSED, "Whether the vGPU has a license"),
    _Metric("PROF_GR_ENGINE_ACTIVE", Measure.GRAPHICS_PERCENT, "The share of time in which any work ran", divisor=100),
    _Metric("PROF_PIPE_TENSOR_ACTIVE", Measure.TENSOR_PERCENT, "The share of time in which the tensor cores worked",
            divisor=100),
    _Metric("PROF_DRAM_ACTIVE", Measure.DRAM_PERCENT, "The share of the memory's bandwidth in use", divisor=100),
    _Metric("PROF_PCIE_TX_BYTES", Measure.PCIE_SENT_MIB_PER_SECOND, "Bytes a second sent over PCIe", multiplier=_MIB),
    _Metric("PROF_PCIE_RX_BYTES", Measure.PCIE_RECEIVED_MIB_PER_SECOND, "Bytes a second received over PCIe",
            multiplier=_MIB),
)
# fmt: on
# In MIG mode these would pass the whole GPU's use off as each instance's.
_NOT_FOR_MIG = ("utilization_percent", "memory_utilization_percent", Measure.ENCODER_PERCENT, Measure.DECODER_PERCENT)


def dcgm_statistics(node: str, record: GpuRecord, readings: Readings, telemetry: Telemetry) -> Iterator[Statistic]:
    """Yields one GPU's metrics. As with dcgm-exporter, MIG instances have the series in their GPU's place."""
    hardware = record.hardware
    fields = [*readings.ListFields(), *(record.vitals.ListFields() if record.probe.answered else ())]
    shared = dict[Measure | str, float]((field.name, value) for field, value in fields)
    shared.update(telemetry.shared.items())
    if hardware.mig_enabled:
        shared = {source: value for source, value in shared.items() if source not in _NOT_FOR_MIG}
    last_xid = _last_xid(record)
    for instance_id in dict.fromkeys(mig.gpu_instance_id for mig in hardware.mig_devices) or (None,):
        labels = _gpu_labels(node, record) | _mig_labels(hardware, instance_id) | _holder_labels(record, instance_id)
        values = dict(shared)
        values.update(telemetry.usage.get(instance_id, {}).items())
        for metric in _METRICS:
            if metric.source in values:
                value = values[metric.source] * metric.multiplier / metric.divisor
                yield _statistic(metric.name, metric.help, labels, value, is_counter=metric.is_counter)
        if last_xid or record.probe.reports_xids:
            error = {"err_code": str(last_xid), "err_msg": xids.describe(last_xid) if last_xid else "No Error"}
            yield _statistic("DEV_XID_ERRORS", "The code of the last Xid, or 0", labels | error, last_xid)


def _statistic(name: str, help: str, labels: Mapping[str, str], value: float, *, is_counter: bool = False) -> Statistic:
    values = {tuple(labels.values()): value}
    return Statistic(f"DCGM_FI_{name}", help, tuple(labels), values, is_counter=is_counter, has_exact_name=True)


def _last_xid(record: GpuRecord) -> int:
    """Returns the code of the last Xid since the node's boot and the GPU's reset, or 0."""
    reset_at = record.reset_time.ToNanoseconds() if record.reset_time else 0
    times = ((time.ToNanoseconds(), each.code) for each in record.xids.values() for time in each.times[-1:])
    time, code = max(times, default=(0, 0))
    return code if time >= reset_at else 0


def _gpu_labels(node: str, record: GpuRecord) -> dict[str, str]:
    hardware = record.hardware
    return {
        "gpu": str(hardware.index),
        "UUID": record.uuid,
        # NVML spells an address in capitals, with a domain of eight digits.
        "pci_bus_id": hardware.pci_address and hardware.pci_address.upper().zfill(len("00000000:00:00.0")),
        "device": f"nvidia{hardware.index}",  # dcgm-exporter does not use the minor number here.
        "modelName": hardware.product_name,
        # dcgm-exporter has renamed this label, and dashboards use either name.
        "Hostname": node,
        "hostname": node,
        "DCGM_FI_DRIVER_VERSION": hardware.driver_version,
    }


def _mig_labels(hardware: Hardware, instance_id: int | None) -> dict[str, str]:
    for mig in hardware.mig_devices:
        if mig.gpu_instance_id == instance_id:
            # The prefix of 1c.3g.20gb is the compute instance's size.
            return {"GPU_I_PROFILE": re.sub(r"^\d+c\.", "", mig.profile), "GPU_I_ID": str(instance_id)}
    return {}


def _holder_labels(record: GpuRecord, instance_id: int | None) -> dict[str, str]:
    """Names only the first holder of a shared device, so that no sum counts the device twice.

    A free device has empty labels rather than none, or with honor_labels Prometheus would put in the server's own pod.
    """
    migs = (mig.uuid for mig in record.hardware.mig_devices if mig.gpu_instance_id == instance_id)
    devices = {record.uuid, *migs}
    holders = (held for held in record.allocations if held.pod and device_of(held) in devices)
    first = min(((held.namespace, held.pod, held.container) for held in holders), default=("", "", ""))
    return dict(zip(DCGM_HOLDER_LABELS, first, strict=True))
