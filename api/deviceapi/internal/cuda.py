"""The few calls of CUDA's driver API that `device-check` and the built-in burn-in make. None needs a kernel.

Use it only in a child process: a context keeps its GPU open, and the driver frees it all when the process ends.
"""

import ctypes
import uuid
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p

CUDA_LIBRARY = "libcuda.so.1"

# From cuda.h.
_INTEGRATED_ATTRIBUTE = 18
_COMPUTE_MODE_ATTRIBUTE = 20
_DEFAULT_COMPUTE_MODE = 0

HostBuffer = ctypes.Array[ctypes.c_char]


class CudaError(Exception):
    """A call of the driver API failed. Its code is 0 if the library lacks the function."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class Cuda:
    """Each method but the first few acts on the context that `use` has made current."""

    def __init__(self, library: str) -> None:
        """Raises OSError if the library cannot be loaded."""
        self._library = ctypes.CDLL(library)
        self._call("cuInit", 0)

    def devices(self) -> list[int]:
        return [self._integer("cuDeviceGet", ordinal) for ordinal in range(self._integer("cuDeviceGetCount"))]

    def uuid_of(self, device: int) -> str:
        """Returns it without the prefix GPU- or MIG-."""
        raw = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid_v2", raw, device)  # The first version gives a MIG device the UUID of its GPU.
        return str(uuid.UUID(bytes=raw.raw))

    def is_exclusive(self, device: int) -> bool:
        return self._integer("cuDeviceGetAttribute", _COMPUTE_MODE_ATTRIBUTE, device) != _DEFAULT_COMPUTE_MODE

    def is_integrated(self, device: int) -> bool:
        """Whether its memory is the host's own."""
        return bool(self._integer("cuDeviceGetAttribute", _INTEGRATED_ATTRIBUTE, device))

    def use(self, device: int) -> c_void_p:
        """Makes the device's context current, and returns it."""
        context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        return context

    def enable_direct_copies(self, peer: c_void_p) -> None:
        self._call("cuCtxEnablePeerAccess", peer, 0)

    def free_and_total_bytes(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return address.value

    def allocate_pinned(self, size: int) -> HostBuffer:
        """Returns host memory that the GPU copies at the link's full speed."""
        address = c_void_p()
        self._call("cuMemHostAlloc", byref(address), c_size_t(size), 0)
        return (ctypes.c_char * size).from_address(address.value or 0)

    def fill(self, address: int, word: int, size: int) -> None:
        self._call("cuMemsetD32_v2", c_uint64(address), c_uint32(word), c_size_t(size // 4))

    def write(self, address: int, data: bytes | HostBuffer) -> None:
        self._call("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))

    def read(self, address: int, buffer: HostBuffer) -> None:
        self._call("cuMemcpyDtoH_v2", buffer, c_uint64(address), c_size_t(len(buffer)))

    def copy(self, target: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoD_v2", c_uint64(target), c_uint64(source), c_size_t(size))

    def copy_between(self, target: tuple[int, c_void_p], source: tuple[int, c_void_p], size: int) -> None:
        """Each end is an address and its context."""
        self._call("cuMemcpyPeer", c_uint64(target[0]), target[1], c_uint64(source[0]), source[1], c_size_t(size))

    def seconds_for(self, work: Callable[[], object]) -> float:
        """Times the work by the GPU's own clock, since a copy may return before it is done."""
        start, end = c_void_p(), c_void_p()
        for event in (start, end):
            self._call("cuEventCreate", byref(event), 0)
        self._call("cuEventRecord", start, None)
        work()
        self._call("cuEventRecord", end, None)
        self._call("cuEventSynchronize", end)
        milliseconds = ctypes.c_float()
        self._call("cuEventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value / 1000

    def _integer(self, function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        self._call(function, byref(value), *arguments)
        return value.value

    def _call(self, function: str, *arguments: object) -> None:
        if code := self._function(function)(*arguments):
            name = ctypes.c_char_p()
            self._function("cuGetErrorName")(code, byref(name))
            raise CudaError(f"{function} answers {(name.value or b'an unknown error').decode()} ({code})", code)

    def _function(self, name: str) -> Callable[..., int]:
        if not hasattr(self._library, name):
            raise CudaError(f"libcuda has no function {name}")
        return self._library[name]
