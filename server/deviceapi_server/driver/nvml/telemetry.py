"""Reads a GPU's `Telemetry` from NVML. A query that fails leaves out only its own measures."""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

import pynvml as nvml

from deviceapi_server.driver.nvml.calls import Handle
from deviceapi_server.driver.nvml.facts import is_mig_enabled, mig_handles
from deviceapi_server.driver.nvml.gpm import SHORTEST_WINDOW_SECONDS, GpmSampler, has_gpm
from deviceapi_server.driver.telemetry import Measure, Measurements, Telemetry

# A field's scope is a link's number, and 0 by default. This one asks for the sum over all links.
_ALL_LINKS = 0xFFFF_FFFF
# The members of nvmlValue_t, in the order of nvmlValueType_t.
_VALUE_MEMBERS = dict(enumerate(("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")))


class _Part(NamedTuple):
    """A whole GPU, or one of its GPU instances."""

    instance_id: int | None
    mig_uuid: str = ""
    """It tells the instance from an earlier one that had the same id."""


class _NvlinkTraffic(NamedTuple):
    total_kib: float
    read_at: float
    rate: Measurements


class TelemetryReader:
    """Reads one GPU, and keeps what its rates are computed from. Call `close` before NVML is shut down."""

    def __init__(self) -> None:
        self._samplers: dict[_Part, GpmSampler] = {}
        self._traffic: _NvlinkTraffic | None = None

    def read(self, gpu: Handle) -> Telemetry:
        shared: dict[Measure, float] = {}
        for query in (*_SHARED_QUERIES, self._nvlink_rate):
            with contextlib.suppress(nvml.NVMLError):
                shared |= query(gpu)
        parts = _parts_of(gpu)
        for gone in self._samplers.keys() - parts.keys():
            self._samplers.pop(gone).free()
        usage = {part.instance_id: _memory(handle) for part, handle in parts.items()}
        if has_gpm(gpu):
            for part in parts:
                usage[part.instance_id] |= self._samplers.setdefault(part, GpmSampler(part.instance_id)).measure(gpu)
        return Telemetry(shared, usage)

    def close(self) -> None:
        for sampler in self._samplers.values():
            sampler.free()

    def _nvlink_rate(self, gpu: Handle) -> Measurements:
        earlier = self._traffic
        if earlier and time.monotonic() - earlier.read_at < SHORTEST_WINDOW_SECONDS:
            return earlier.rate
        self._traffic = None
        sent = _field(gpu, nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, _ALL_LINKS)
        total = sent + _field(gpu, nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, _ALL_LINKS)
        now = time.monotonic()
        rate = {}
        if earlier and total >= earlier.total_kib:  # A fall means that the counters were cleared.
            rate[Measure.NVLINK_KIB_PER_SECOND] = (total - earlier.total_kib) / (now - earlier.read_at)
        self._traffic = _NvlinkTraffic(total, now, rate)
        return rate


def _parts_of(gpu: Handle) -> dict[_Part, Handle]:
    """Returns the handle that reports each part's memory. The compute instances of a GPU instance share its memory."""
    by_id: dict[int, tuple[_Part, Handle]] = {}
    try:
        for _, mig in mig_handles(gpu) if is_mig_enabled(gpu) else ():
            instance_id = nvml.nvmlDeviceGetGpuInstanceId(mig)
            by_id.setdefault(instance_id, (_Part(instance_id, nvml.nvmlDeviceGetUUID(mig)), mig))
    except nvml.NVMLError:
        return {}
    return dict(by_id.values()) or {_Part(None): gpu}


def _field(gpu: Handle, field_id: int, scope: int = 0) -> float:
    """Raises the field's own error, which NVML does not report as the call's."""
    (field,) = nvml.nvmlDeviceGetFieldValues(gpu, [(field_id, scope)])
    if field.nvmlReturn != nvml.NVML_SUCCESS or field.valueType not in _VALUE_MEMBERS:
        raise nvml.NVMLError(field.nvmlReturn or nvml.NVML_ERROR_NOT_SUPPORTED)
    return float(getattr(field.value, _VALUE_MEMBERS[field.valueType]))


def _memory(device: Handle) -> dict[Measure, float]:
    """Drivers before 510 have only the first version of the call, which counts reserved memory as used."""
    with contextlib.suppress(nvml.NVMLError):
        info = nvml.nvmlDeviceGetMemoryInfo(device, nvml.nvmlMemory_v2)
        return {Measure.FREE_BYTES: info.free, Measure.USED_BYTES: info.used, Measure.RESERVED_BYTES: info.reserved}
    with contextlib.suppress(nvml.NVMLError):
        info = nvml.nvmlDeviceGetMemoryInfo(device)
        return {Measure.FREE_BYTES: info.free, Measure.USED_BYTES: info.used}
    return {}


def _memory_temperature(gpu: Handle) -> Measurements:
    """A 0 is taken to mean that the memory has no sensor, since no running GPU is that cold."""
    celsius = _field(gpu, nvml.NVML_FI_DEV_MEMORY_TEMP)
    return {Measure.MEMORY_CELSIUS: celsius} if celsius else {}


def _vgpu_license(gpu: Handle) -> Measurements:
    answer = nvml.nvmlDeviceGetGridLicensableFeatures(gpu)
    if not answer.isGridLicenseSupported:
        return {}
    features = answer.gridLicensableFeatures[: answer.licensableFeaturesCount]
    return {Measure.IS_VGPU_LICENSED: any(feature.featureState for feature in features)}


_SHARED_QUERIES: tuple[Callable[[Handle], Measurements], ...] = (
    _memory_temperature,
    lambda gpu: {Measure.ENERGY_MILLIJOULES: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu)},
    lambda gpu: {Measure.ENCODER_PERCENT: nvml.nvmlDeviceGetEncoderUtilization(gpu)[0]},
    lambda gpu: {Measure.DECODER_PERCENT: nvml.nvmlDeviceGetDecoderUtilization(gpu)[0]},
    _vgpu_license,
)
