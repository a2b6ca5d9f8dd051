"""Checks that CUDA starts on each allocated device, through the libcuda that its pod would get."""

import json
import posixpath
from collections.abc import Sequence

from deviceapi.v1alpha1 import Gpu
from deviceapi_check import _programs
from deviceapi_check._allocation import AllocationCheck, Device
from deviceapi_check._cdi import Specs
from deviceapi_check._cuda_process import PATTERN_BYTES, CudaOutcome
from deviceapi_check._programs import ProgramFailed
from deviceapi_check._results import Difference, Result, failed, not_checked, passed
from deviceapi_check._server import ScratchServer
from deviceapi_server.driver.files.host import driver_root

# An idle GPU, or each of its MIG devices, shows less than this in use. A CUDA context takes more.
_IDLE_MIB = 100


async def check_cuda(server: ScratchServer, allocation: AllocationCheck, specs: Specs) -> list[Result]:
    if not allocation.devices:
        return [not_checked("cuda", "no pod was admitted")]
    mounts = [entry["containerPath"] for entry in specs.entries(next(iter(allocation.granted.values())), "mounts")]
    library = next((path for path in mounts if posixpath.basename(path).startswith("libcuda.so.")), None)
    if library is None:
        return [failed("cuda", "the CDI spec mounts no libcuda")]
    by_gpu: dict[str, list[Device]] = {}
    for device in allocation.devices:
        by_gpu.setdefault(device.gpu.spec.uuid, []).append(device)
    # The children run one at a time, since each CUDA context takes hundreds of MiB of the host's memory.
    return [result for devices in by_gpu.values() for result in await _check_gpu(server, devices, library)]


async def _check_gpu(server: ScratchServer, devices: Sequence[Device], library: str) -> list[Result]:
    if reason := await _memory_in_use(server, devices[0].gpu):
        return [not_checked("cuda", f"{device.name}: {reason}") for device in devices]
    return [await _check_device(server, device, library) for device in devices]


async def _memory_in_use(server: ScratchServer, gpu: Gpu) -> str:
    """In a container, NVML may not list other containers' processes. Their memory still shows."""
    readings = await server.clientset.device_v1alpha1.gpus.readings(gpu.key)
    used = (readings.memory_used_bytes or 0) // 2**20
    if used > _IDLE_MIB * max(len(gpu.status.hardware.mig_devices), 1):
        return f"another process uses {used} MiB of the GPU's memory"
    return ""


async def _check_device(server: ScratchServer, device: Device, library: str) -> Result:
    root = driver_root(server.settings)
    command = _programs.python_module("deviceapi_check._cuda_process")
    command += [str(root.seen(library)), device.gpu.spec.uuid, str(root.mounted_at)]
    variables = {
        "CUDA_VISIBLE_DEVICES": device.uuid,
        # By default CUDA makes a cache in the home folder, and joins the machine's MPS daemon.
        "CUDA_CACHE_PATH": str(server.scratch / "cuda-cache"),
        "CUDA_MPS_PIPE_DIRECTORY": str(server.scratch / "no-mps"),
    }
    try:
        finished = await _programs.run(command, variables, server.scratch, server.timeout)
        if finished.code:
            raise ProgramFailed(finished.describe())
    except ProgramFailed as error:
        return failed("cuda", f"{device.name}: the child process {error}")
    return _judge(device, CudaOutcome(**json.loads(finished.output.splitlines()[-1])))


def _judge(device: Device, outcome: CudaOutcome) -> Result:
    if outcome.skipped:
        return not_checked("cuda", f"{device.name}: {outcome.skipped}")
    if outcome.error:
        return failed("cuda", f"{device.name}: {outcome.error}")
    if list(outcome.uuids) != [expected := device.uuid.partition("-")[2]]:
        shown = Difference("CUDA's devices", ", ".join(outcome.uuids) or "none", expected)
        return failed("cuda", f"{device.name}: CUDA does not show that device alone", [shown])
    if outcome.wrong_bytes:
        wrong = Difference("wrong bytes", f"{outcome.wrong_bytes} of {PATTERN_BYTES}", "0")
        return failed("cuda", f"{device.name}: a pattern came back changed", [wrong])
    return passed("cuda", f"{device.name}: CUDA shows its UUID alone, and a pattern came back whole")
