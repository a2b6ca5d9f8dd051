"""Runs a program of NVIDIA's driver from the host's files, in a container that NVIDIA's runtime has not set up."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from deviceapi.internal.driver_roots import find_driver_root, find_nvml, find_program, path_in

_NOT_FOUND = 127


def run(name: str) -> NoReturn:
    host_root = Path(os.environ.get("DEVICE_API_HOST_ROOT") or "/host")
    on_host = find_driver_root(host_root, os.environ.get("NVIDIA_DRIVER_ROOT") or "/")
    driver_root = path_in(host_root, on_host)
    program = find_program(driver_root, name)
    if program is None:
        print(f"{name}: not found in this container, nor in the driver root at {driver_root}", file=sys.stderr)
        sys.exit(_NOT_FOUND)
    variables = dict(os.environ)
    # Preload NVML alone. Its whole folder would bring the host's C library, which does not fit the image's loader.
    if nvml := find_nvml(driver_root):
        variables["LD_PRELOAD"] = str(nvml)
    os.execve(program, [name, *sys.argv[1:]], variables)
