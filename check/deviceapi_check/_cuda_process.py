"""The child process that starts CUDA on one device. It prints a `CudaOutcome` as JSON.

Its arguments are the path of libcuda, the UUID of the device's GPU, and where the driver root is. It needs nothing but
the driver, since a copy takes no compiled kernel.
"""

import ctypes
import json
import os
import random
import sys
from pathlib import Path
from typing import NamedTuple

from deviceapi.internal.cuda import Cuda, CudaError
from deviceapi_server.driver.files.root import Root
from deviceapi_server.driver.interface import DriverError
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.driver.nvml.driver import NvmlDriver

PATTERN_BYTES = 2**20


class CudaOutcome(NamedTuple):
    """What the child saw. If it has a `skipped` or an `error`, the rest says nothing."""

    skipped: str = ""
    error: str = ""
    uuids: tuple[str, ...] = ()
    """Of every device that CUDA shows, without the prefix GPU- or MIG-."""
    wrong_bytes: int = 0


def _why_to_skip(gpu_uuid: str, root: Root) -> str:
    """This process asks NVML itself, just before it starts CUDA, so that the answer is fresh."""
    driver = NvmlDriver(root, Kernel())
    driver.open()
    processes = driver.processes(gpu_uuid)
    driver.close()
    if processes is None:
        return "the driver does not say whether another process uses it"
    return f"process {', '.join(map(str, processes))} uses it" if processes else ""


def _try_cuda(library: str, gpu_uuid: str, root: Root) -> CudaOutcome:
    if reason := _why_to_skip(gpu_uuid, root):
        return CudaOutcome(skipped=reason)
    cuda = Cuda(library)
    devices = cuda.devices()
    uuids = tuple(map(cuda.uuid_of, devices))
    # Any other device may be in use, so it is not touched.
    if [os.environ["CUDA_VISIBLE_DEVICES"].partition("-")[2]] != list(uuids):
        return CudaOutcome(uuids=uuids)
    if cuda.is_exclusive(devices[0]):
        return CudaOutcome(skipped="its compute mode is not Default, so a context of ours could lock a job out")
    pattern = random.randbytes(PATTERN_BYTES)
    cuda.use(devices[0])
    address = cuda.allocate(PATTERN_BYTES)
    cuda.write(address, pattern)
    cuda.read(address, buffer := ctypes.create_string_buffer(PATTERN_BYTES))
    returned = buffer.raw
    return CudaOutcome(uuids=uuids, wrong_bytes=sum(sent != got for sent, got in zip(pattern, returned, strict=True)))


def main() -> None:
    library, gpu_uuid, driver_root = sys.argv[1:]
    try:
        outcome = _try_cuda(library, gpu_uuid, Root(Path(driver_root), driver_root))
    except (CudaError, DriverError, OSError) as error:
        outcome = CudaOutcome(error=str(error))
    print(json.dumps(outcome._asdict()))


if __name__ == "__main__":
    main()
