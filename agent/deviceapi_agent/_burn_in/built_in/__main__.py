"""Tests one GPU or MIG device, which nothing else may be using. It exits with 0 if the device has passed."""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path

import msgspec

from deviceapi.internal.burn_ins import Verdict
from deviceapi.internal.cuda import CUDA_LIBRARY, Cuda, CudaError
from deviceapi_agent._burn_in.built_in import bandwidth
from deviceapi_agent._burn_in.built_in.memory import allocate_most, find_wrong_result
from deviceapi_agent._burn_in.built_in.report import Report

# These codes of cuda.h tell of the machine's set-up or of another process, and not of the GPU.
_NO_VERDICT_ERRORS = {
    "no such function": 0,
    "OUT_OF_MEMORY": 2,
    "DEVICE_UNAVAILABLE": 46,
    "DEVICE_NOT_LICENSED": 102,
    "OPERATING_SYSTEM": 304,
    "NOT_PERMITTED": 800,
    "NOT_SUPPORTED": 801,
    "SYSTEM_NOT_READY": 802,
}
_MESSAGE_LENGTH = 400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uuid", help="as nvidia-smi -L shows it")
    parser.add_argument("--library", default=CUDA_LIBRARY, help="the driver's libcuda")
    parser.add_argument("--peer", default="", help="the UUID of a second free GPU, to copy to")
    parser.add_argument("--nvlink", action="store_true", help="whether NVLink joins the two")
    parser.add_argument("--numa-node", help="the GPU's, on whose CPUs the test then runs")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(filter(None, (options.uuid, options.peer)))
    # By default CUDA makes a cache in the home folder, and joins the machine's MPS daemon.
    os.environ |= {"CUDA_CACHE_DISABLE": "1", "CUDA_MPS_PIPE_DIRECTORY": "/nonexistent"}
    if options.numa_node:
        _run_near(options.numa_node)
    report = _start_and_test(options)
    report.message = report.message[:_MESSAGE_LENGTH]
    print(msgspec.json.encode(report).decode())
    sys.exit(report.verdict is not Verdict.PASSED)


def _run_near(numa_node: str) -> None:
    """Host memory on the far socket would make a sound GPU look slower than its siblings."""
    cpus = Path(f"/sys/devices/system/node/node{numa_node}").glob("cpu[0-9]*")
    with contextlib.suppress(OSError):  # The container may have none of those CPUs.
        os.sched_setaffinity(0, {int(cpu.name.removeprefix("cpu")) for cpu in cpus})


def _start_and_test(options: argparse.Namespace) -> Report:
    try:
        cuda = Cuda(options.library)
        devices = {cuda.uuid_of(device): device for device in cuda.devices()}
    except OSError as error:
        return Report(Verdict.NOT_RUN, "NoLibrary", f"libcuda cannot be loaded: {error}")
    except CudaError as error:  # This is about the driver as a whole.
        return Report(Verdict.NOT_RUN, "CudaUnavailable", str(error))
    device, peer = (devices.get(uuid.partition("-")[2]) for uuid in (options.uuid, options.peer))
    if device is None:
        return Report(Verdict.NOT_RUN, "CudaUnavailable", f"CUDA does not show {options.uuid}")
    try:
        return _test(cuda, device, peer, has_nvlink=options.nvlink)
    except CudaError as error:
        if error.code in _NO_VERDICT_ERRORS.values():
            return Report(Verdict.NOT_RUN, "CudaUnavailable", str(error))
        return Report(Verdict.FAILED, "CudaError", str(error))


def _test(cuda: Cuda, device: int, peer: int | None, *, has_nvlink: bool) -> Report:
    began = time.monotonic()
    cuda.use(device)
    free, total = cuda.free_and_total_bytes()
    is_integrated = cuda.is_integrated(device)
    if free < total / 2 and not is_integrated:
        return Report(Verdict.NOT_RUN, "MemoryInUse", f"only {free >> 20} of its {total >> 20} MiB are free")
    memory = allocate_most(cuda, free, is_integrated=is_integrated)
    if wrong := find_wrong_result(cuda, memory):
        return Report(Verdict.FAILED, "WrongResult", wrong)
    rates = bandwidth.own_rates(cuda, memory)
    remark = ""
    if peer is not None:
        try:
            rates[bandwidth.TO_PEER] = bandwidth.rate_to_peer(cuda, memory, device, peer, is_direct=has_nvlink)
        except CudaError as error:  # It may be the peer's fault.
            remark = f"; no copy to its peer could be made: {error}"
    seconds = time.monotonic() - began
    message = f"{memory.size >> 20} of {total >> 20} MiB kept every pattern, in {seconds:.1f} s{remark}"
    return Report(Verdict.PASSED, "Passed", message, rates)


if __name__ == "__main__":
    main()
