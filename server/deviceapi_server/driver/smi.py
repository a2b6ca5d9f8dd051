"""Runs the driver's nvidia-smi, for the one setting that NVML has no call for."""

import os
import subprocess
from pathlib import Path

from deviceapi.internal.driver_roots import find_nvml, find_program
from deviceapi_server.driver.interface import TIME_SLICE_INTERVALS, DriverError

_SECONDS = 20.0


def set_time_slice(driver_root: Path, uuid: str, interval: str) -> None:
    """Also sets the default compute mode, as NVIDIA's DRA driver does, since no other lets processes take turns."""
    number = str(TIME_SLICE_INTERVALS.index(interval))
    _run(driver_root, "-i", uuid, "-c", "DEFAULT")
    _run(driver_root, "compute-policy", "-i", uuid, "--set-timeslice", number)


def _run(driver_root: Path, *arguments: str) -> None:
    # NVML alone is preloaded. Its whole folder would bring the host's C library, which may not fit our loader.
    nvml = find_nvml(driver_root)
    try:
        done = subprocess.run(
            [find_program(driver_root, "nvidia-smi") or "nvidia-smi", *arguments],
            env=os.environ | ({"LD_PRELOAD": str(nvml)} if nvml else {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DriverError(f"cannot run nvidia-smi: {error}") from None
    if done.returncode:
        raise DriverError(f"nvidia-smi ended with {done.returncode}: {done.stdout.strip()[:200]}")
