"""The child process that starts CUDA on one device. It prints a `CudaOutcome` as JSON.

Its arguments are the path of libcuda, the UUID of the device's GPU, and where the driver root is. It needs nothing but
the driver, since a copy takes no compiled kernel.
"""

import ctypes
import json
import os
import random
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from deviceapi_server.driver.files.root import Root
from deviceapi_server.driver.interface import DriverError
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.driver.nvml.driver import NvmlDriver

PATTERN_BYTES = 2**20

# From cuda.h.
_COMPUTE_MODE_ATTRIBUTE = 20
_DEFAULT_COMPUTE_MODE = 0


class CudaOutcome(NamedTuple):
    """What the child saw. If it has a `skipped` or an `error`, the rest says nothing."""

    skipped: str = ""
    error: str = ""
    uuids: tuple[str, ...] = ()
    """Of every device that CUDA shows, without the prefix GPU- or MIG-."""
    wrong_bytes: int = 0


class CudaError(Exception):
    """A call of the driver API failed."""


class Cuda:
    """The few calls of CUDA's driver API that the check needs."""

    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        self._call("cuInit", 0)

    def devices(self) -> list[int]:
        return [self._integer("cuDeviceGet", ordinal) for ordinal in range(self._integer("cuDeviceGetCount"))]

    def uuid_of(self, device: int) -> str:
        raw = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid_v2", raw, device)  # The first version gives a MIG device the UUID of its GPU.
        return str(uuid.UUID(bytes=raw.raw))

    def is_exclusive(self, device: int) -> bool:
        return self._integer("cuDeviceGetAttribute", _COMPUTE_MODE_ATTRIBUTE, device) != _DEFAULT_COMPUTE_MODE

    def copy_there_and_back(self, device: int, data: bytes) -> bytes:
        """The driver frees the context and the memory when this process ends."""
        context = ctypes.c_void_p()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxSetCurrent", context)
        address = ctypes.c_uint64()
        size = ctypes.c_size_t(len(data))
        self._call("cuMemAlloc_v2", ctypes.byref(address), size)
        self._call("cuMemcpyHtoD_v2", address, data, size)
        returned = ctypes.create_string_buffer(len(data))
        self._call("cuMemcpyDtoH_v2", returned, address, size)
        return returned.raw

    def _integer(self, function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        self._call(function, ctypes.byref(value), *arguments)
        return value.value

    def _call(self, function: str, *arguments: object) -> None:
        if code := self._function(function)(*arguments):
            name = ctypes.c_char_p()
            self._function("cuGetErrorName")(code, ctypes.byref(name))
            raise CudaError(f"{function} answers {(name.value or b'an unknown error').decode()} ({code})")

    def _function(self, name: str) -> Callable[..., int]:
        if not hasattr(self._library, name):
            raise CudaError(f"libcuda has no function {name}")
        return self._library[name]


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
    returned = cuda.copy_there_and_back(devices[0], pattern)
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
