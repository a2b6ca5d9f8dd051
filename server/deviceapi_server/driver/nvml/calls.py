"""Three ways to handle an NVML error: raise it as a DriverError, ignore a missing feature, or ignore it outright."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pynvml as nvml

from deviceapi_server.driver.interface import DriverError

Handle = Any

# The errors with which NVML says that a feature is unavailable to this GPU, driver or process.
_ABSENT = {
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_NO_PERMISSION,
    nvml.NVML_ERROR_NOT_FOUND,
    nvml.NVML_ERROR_INVALID_ARGUMENT,
}


@contextlib.contextmanager
def translated(action: str) -> Iterator[None]:
    """Turns an NVML error into a DriverError. Use it for calls without which the driver is unusable."""
    try:
        yield
    except nvml.NVMLError as error:
        raise DriverError(f"NVML cannot {action}: {error}") from None


def is_absent(error: nvml.NVMLError) -> bool:
    return error.value in _ABSENT


def optional(function: Callable[..., Any], *arguments: object) -> Any | None:
    """Calls an NVML function, and returns None if the feature is unavailable. Any other error is raised."""
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if not is_absent(error):
            raise
        return None


def best_effort(function: Callable[..., Any], *arguments: object) -> Any | None:
    """Calls an NVML function for an inessential fact. Returns None on any error, except that a lost GPU raises."""
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None
