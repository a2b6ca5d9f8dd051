"""Probes one GPU's health through NVML, and lists the processes that use it."""

from collections.abc import Callable
from dataclasses import replace

import pynvml as nvml

from deviceapi_server.driver.interface import Probe
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.driver.nvml.calls import Handle, is_absent, optional
from deviceapi_server.driver.nvml.facts import is_mig_enabled, mig_handles, mig_layout

_PROCESS_QUERIES = (
    nvml.nvmlDeviceGetComputeRunningProcesses,
    nvml.nvmlDeviceGetGraphicsRunningProcesses,
    nvml.nvmlDeviceGetMPSComputeRunningProcesses,
)


def probe_gpu(handle: Handle, kernel: Kernel, subscribe: Callable[[], bool]) -> Probe:
    """Queries a GPU's memory and its recovery action.

    Both queries always run, because a GPU that fails one may be asking for a reset through the other.
    """
    errors = []
    action = None
    memory_is_forbidden = False
    try:
        nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        memory_is_forbidden = error.value == nvml.NVML_ERROR_NO_PERMISSION
        if not is_absent(error):
            errors.append(error)
    try:
        action = _recovery_action(handle)
    except nvml.NVMLError as error:
        errors.append(error)

    error_probes = [probe_of_error(error) for error in errors]
    if lost := next((failed for failed in error_probes if failed.absent), None):
        return lost
    probe = Probe(error=next((failed.error for failed in error_probes if failed.error), ""), recovery_action=action)
    if not probe.asks_for_recovery and any(failed.asks_for_recovery for failed in error_probes):
        probe = replace(probe, recovery_action=nvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET)
    layout = mig_layout(handle)
    # In MIG mode, reading the memory needs the MIG monitor capability. Receiving Xids needs that capability or root.
    is_refused = memory_is_forbidden and bool(layout and layout.enabled)
    return replace(
        probe,
        reports_xids=subscribe(),
        mig_layout=layout,
        is_mig_read_refused=is_refused,
        lacks_mig_rights=is_refused and not kernel.is_administrator(),
    )


def probe_of_error(error: nvml.NVMLError) -> Probe:
    match error.value:
        case nvml.NVML_ERROR_RESET_REQUIRED:
            return Probe(recovery_action=nvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET)
        case nvml.NVML_ERROR_GPU_IS_LOST:
            return Probe(lost=True)
        case nvml.NVML_ERROR_NOT_FOUND:
            return Probe(missing=True)
    return Probe(error=f"NVML answers: {error}")


def _recovery_action(handle: Handle) -> int | None:
    fields = optional(nvml.nvmlDeviceGetFieldValues, handle, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if not fields:
        return None
    status = fields[0].nvmlReturn
    if status in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
        raise nvml.NVMLError(status)
    return int(fields[0].value.uiVal) if status == nvml.NVML_SUCCESS else None


def processes_on(gpu: Handle) -> list[int]:
    """Returns the PIDs that use a GPU, or raises NVMLError.

    In MIG mode it queries each MIG device, because the whole GPU answers only privileged callers.
    """
    handles = [handle for _, handle in mig_handles(gpu)] if is_mig_enabled(gpu) else [gpu]
    pids = set()
    for handle in handles:
        for query in _PROCESS_QUERIES:
            try:
                pids |= {process.pid for process in query(handle)}
            except nvml.NVMLError as error:
                if error.value == nvml.NVML_ERROR_NO_PERMISSION or not is_absent(error):
                    raise
    return sorted(pids)
