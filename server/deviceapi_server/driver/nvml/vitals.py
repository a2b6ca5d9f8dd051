"""Reads a GPU's vitals and readings from NVML. A query that fails leaves out only its own fields."""

import contextlib
import ctypes
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import pynvml as nvml

from deviceapi.wire.device_v1alpha1 import Readings, Vitals
from deviceapi_server.driver.nvml.calls import Handle, is_absent

_Query = Callable[[Handle], dict[str, Any]]

_HARDWARE_SLOWDOWN = 0x8
_THERMAL_SLOWDOWN = 0x40
_POWER_BRAKE = 0x80
_CLOCK_REASONS = {
    0x1: "Idle",
    0x2: "ApplicationClocks",
    0x4: "PowerCap",
    _HARDWARE_SLOWDOWN: "HardwareSlowdown",
    0x10: "SyncBoost",
    0x20: "SoftwareThermal",
    _THERMAL_SLOWDOWN: "HardwareThermal",
    _POWER_BRAKE: "PowerBrake",
    0x100: "DisplayClocks",
    0x200: "BoardLimit",
    0x400: "Reliability",
}
_FABRIC_STATES = {1: "NotStarted", 2: "InProgress", 3: "Completed"}
# Each has two bits in the fabric's health mask, where 1 means true.
_FABRIC_HEALTH_SHIFTS = {"DegradedBandwidth": 0, "RouteRecovery": 2, "RouteUnhealthy": 4, "AccessTimeoutRecovery": 6}
_RETIREMENT_CAUSES = (
    nvml.NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS,
    nvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR,
)


def read_vitals(gpu: Handle, *, only_fast: bool) -> Vitals:
    if only_fast:
        return Vitals(**_run_queries(gpu, [_slowdown]))
    vitals = Vitals()
    for name, query in _VITALS.items():
        try:
            vitals.MergeFrom(Vitals(**query(gpu)))
        except nvml.NVMLError as error:
            if not is_absent(error):
                vitals.unreadable.append(name)
    return vitals


def take_readings(gpu: Handle) -> Readings:
    return Readings(**_run_queries(gpu, _READINGS))


def _run_queries(gpu: Handle, queries: Iterable[_Query]) -> dict[str, Any]:
    fields: dict[str, object] = {}
    for query in queries:
        with contextlib.suppress(nvml.NVMLError):
            fields |= query(gpu)
    return fields


def _clock_reasons(gpu: Handle) -> int:
    """Returns the bit mask of clock event reasons. Drivers before 535 have only the older, deprecated call."""
    try:
        return int(nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu))
    except nvml.NVMLError as error:
        if not is_absent(error):
            raise
    return int(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu))


def _slowdown(gpu: Handle) -> dict[str, object]:
    reasons = _clock_reasons(gpu)
    return {
        "hardware_slowdown": bool(reasons & _HARDWARE_SLOWDOWN),
        "thermal_slowdown": bool(reasons & _THERMAL_SLOWDOWN),
        "power_brake_slowdown": bool(reasons & _POWER_BRAKE),
    }


def _ecc_errors(gpu: Handle, type: int) -> int:
    return int(nvml.nvmlDeviceGetTotalEccErrors(gpu, type, nvml.NVML_VOLATILE_ECC))


def _uncorrectable_errors(gpu: Handle) -> dict[str, object]:
    return {"uncorrectable_ecc_errors": _ecc_errors(gpu, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)}


def _remapped_rows(gpu: Handle) -> dict[str, object]:
    correctable, uncorrectable, is_pending, has_failed = nvml.nvmlDeviceGetRemappedRows(gpu)
    return {
        "remapped_rows_correctable": correctable,
        "remapped_rows_uncorrectable": uncorrectable,
        "remap_pending": bool(is_pending),
        "remap_failed": bool(has_failed),
    }


def _nvlinks(gpu: Handle) -> dict[str, object]:
    """Counts the NVLinks that are up, and lists those that are down. One unreadable link fails the whole query."""
    states = {}
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        try:
            states[link] = bool(nvml.nvmlDeviceGetNvLinkState(gpu, link))
        except nvml.NVMLError as error:
            if not is_absent(error):
                raise
    down = [link for link, is_up in states.items() if not is_up]
    return {"nvlinks_up": len(states) - len(down), "nvlinks_down": down} if states else {}


class _FabricInfo(ctypes.Structure):
    """nvml.h's nvmlGpuFabricInfo_t. nvidia-ml-py 12.570 declares its UUID as 80 bytes, and so misreads the state."""

    _fields_ = (
        ("clusterUuid", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("cliqueId", ctypes.c_uint),
        ("state", ctypes.c_uint8),
    )


class _FabricInfoV2(ctypes.Structure):
    """nvml.h's nvmlGpuFabricInfo_v2_t, which adds the health mask."""

    _fields_ = (("version", ctypes.c_uint), ("info", _FabricInfo), ("healthMask", ctypes.c_uint))


def _fabric_problems(mask: int) -> list[str]:
    problems = [name for name, shift in _FABRIC_HEALTH_SHIFTS.items() if mask >> shift & 0b11 == 1]
    # For these four bits, 0 means that they are unsupported, 1 that nothing is wrong, and any other names a mistake.
    return [*problems, "IncorrectConfiguration"] if mask >> 8 & 0b1111 > 1 else problems


def _fabric(gpu: Handle) -> dict[str, object]:
    answer = _FabricInfoV2(version=2 << 24 | ctypes.sizeof(_FabricInfoV2))
    info = answer.info
    try:
        nvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(answer))
    except nvml.NVMLError as error:
        if not is_absent(error):
            raise
        nvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(info))  # Drivers before 550 have only this one.
    state = _FABRIC_STATES.get(info.state)
    if state != "Completed":
        return {"fabric_state": state}
    if info.status != nvml.NVML_SUCCESS:  # The status is valid only once the state is Completed.
        return {"fabric_state": "Failed", "fabric_error": str(nvml.NVMLError(info.status))}
    cluster = uuid.UUID(bytes=bytes(info.clusterUuid))  # A standalone node with NVSwitches reports a UUID of zeros.
    return {
        "fabric_state": state,
        "fabric_clique": f"{cluster}.{info.cliqueId}" if cluster.int else None,
        "fabric_problems": _fabric_problems(answer.healthMask),
    }


def _sram_threshold(gpu: Handle) -> dict[str, object]:
    status = nvml.c_nvmlEccSramErrorStatus_v1_t()
    nvml.nvmlDeviceGetSramEccErrorStatus(gpu, ctypes.byref(status))
    return {"sram_threshold_exceeded": bool(status.bThresholdExceeded)}


def _unrepairable_memory(gpu: Handle) -> dict[str, object]:
    """Calls the library directly, since the oldest nvidia-ml-py that we allow has no wrapper for this."""
    version_and_flag = (ctypes.c_uint * 2)(1 << 24 | 8)
    query = nvml._nvmlGetFunctionPointer("nvmlDeviceGetUnrepairableMemoryFlag_v1")  # noqa: SLF001
    if code := query(gpu, version_and_flag):
        raise nvml.NVMLError(code)
    return {"unrepairable_memory": bool(version_and_flag[1])}


def _utilization(gpu: Handle) -> dict[str, object]:
    rates = nvml.nvmlDeviceGetUtilizationRates(gpu)
    return {"utilization_percent": rates.gpu, "memory_utilization_percent": rates.memory}


def _memory_used(gpu: Handle) -> dict[str, object]:
    """Reads the used memory as nvidia-smi does, without the driver's reserve. Drivers before 510 include it."""
    with contextlib.suppress(nvml.NVMLError):
        return {"memory_used_bytes": nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2).used}
    return {"memory_used_bytes": nvml.nvmlDeviceGetMemoryInfo(gpu).used}


def _named_clock_reasons(gpu: Handle) -> dict[str, object]:
    reasons = _clock_reasons(gpu)
    return {"clock_reasons": [name for bit, name in _CLOCK_REASONS.items() if reasons & bit]}


def _retired_pages(gpu: Handle) -> dict[str, object]:
    return {"retired_pages": sum(len(nvml.nvmlDeviceGetRetiredPages(gpu, cause)) for cause in _RETIREMENT_CAUSES)}


_VITALS: dict[str, _Query] = {
    "slowdown": _slowdown,
    "ECC mode": lambda gpu: {"ecc_enabled": bool(nvml.nvmlDeviceGetEccMode(gpu)[0])},
    "ECC errors": _uncorrectable_errors,
    "remapped rows": _remapped_rows,
    "SRAM errors": _sram_threshold,
    "unrepairable memory": _unrepairable_memory,
    "retired pages": _retired_pages,
    "pending retirements": lambda gpu: {"retirement_pending": bool(nvml.nvmlDeviceGetRetiredPagesPendingStatus(gpu))},
    "PCIe width": lambda gpu: {"pcie_width": nvml.nvmlDeviceGetCurrPcieLinkWidth(gpu) or None},
    "greatest PCIe width": lambda gpu: {"max_pcie_width": nvml.nvmlDeviceGetMaxPcieLinkWidth(gpu) or None},
    "NVLinks": _nvlinks,
    "fabric": _fabric,
}
_READINGS: tuple[_Query, ...] = (
    lambda gpu: {"temperature_celsius": nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU)},
    lambda gpu: {"power_watts": nvml.nvmlDeviceGetPowerUsage(gpu) / 1000},
    lambda gpu: {"power_limit_watts": nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000},
    lambda gpu: {"sm_clock_mhz": nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)},
    lambda gpu: {"memory_clock_mhz": nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM)},
    _utilization,
    _memory_used,
    lambda gpu: {"correctable_ecc_errors": _ecc_errors(gpu, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED)},
    _uncorrectable_errors,
    lambda gpu: {"pcie_replays": nvml.nvmlDeviceGetPcieReplayCounter(gpu)},
    _named_clock_reasons,
)
