"""Makes up a simulated GPU's telemetry from its readings, so that `set_vitals` steers dcgm-exporter's metrics too."""

import time

from deviceapi.wire.device_v1alpha1 import Hardware, Readings
from deviceapi_server.driver.telemetry import Measure, Telemetry

_WITH_GPM = ("Hopper", "Blackwell", "Rubin")
_WITH_HBM = ("Volta", "Ampere", *_WITH_GPM)
_RESERVED_BYTES = 512 * 2**20


class SimulatedTelemetry:
    """The telemetry of one GPU. It remembers the energy that the GPU has used."""

    def __init__(self) -> None:
        self._millijoules = 0.0
        self._read_at = time.monotonic()

    def read(self, gpu: Hardware, readings: Readings) -> Telemetry:
        now = time.monotonic()
        self._millijoules += 1000 * readings.power_watts * (now - self._read_at)
        self._read_at = now
        shared = {Measure.ENCODER_PERCENT: 0.0, Measure.DECODER_PERCENT: 0.0}
        if readings.HasField("power_watts"):
            shared[Measure.ENERGY_MILLIJOULES] = round(self._millijoules)
        if readings.HasField("temperature_celsius") and gpu.architecture in _WITH_HBM and gpu.brand != "GeForce":
            shared[Measure.MEMORY_CELSIUS] = readings.temperature_celsius
        if gpu.nvswitch_links or any(link.nvlinks for link in gpu.links):
            shared[Measure.NVLINK_KIB_PER_SECOND] = 0
        sizes: dict[int | None, int] = {mig.gpu_instance_id: mig.memory_bytes for mig in gpu.mig_devices}
        sizes = sizes or {None: gpu.memory_bytes}
        profiling = _profiling(readings) if gpu.architecture in _WITH_GPM else {}
        return Telemetry(shared, {part: _memory(gpu, readings, size) | profiling for part, size in sizes.items()})


def _memory(gpu: Hardware, readings: Readings, size: int) -> dict[Measure, float]:
    """Each MIG instance is as full as its GPU."""
    if not readings.HasField("memory_used_bytes"):
        return {}
    reserved = 0 if gpu.mig_devices else min(_RESERVED_BYTES, size)
    used = readings.memory_used_bytes * size // gpu.memory_bytes
    free = max(size - reserved - used, 0)
    return {Measure.FREE_BYTES: free, Measure.USED_BYTES: used, Measure.RESERVED_BYTES: reserved}


def _profiling(readings: Readings) -> dict[Measure, float]:
    return {
        Measure.GRAPHICS_PERCENT: readings.utilization_percent,
        Measure.TENSOR_PERCENT: readings.utilization_percent / 2,
        Measure.DRAM_PERCENT: readings.memory_utilization_percent,
        Measure.PCIE_SENT_MIB_PER_SECOND: 0,
        Measure.PCIE_RECEIVED_MIB_PER_SECOND: 0,
    }
