"""Makes the host's NVIDIA device nodes after a boot, in a container that NVIDIA's runtime has not set up.

NVIDIA's hook loads the kernel modules and makes these nodes whenever it starts a container. On a host with no udev rule
for them, nothing else does, and the CDI specs need them.
"""

import os
import subprocess
import sys
from pathlib import Path

from deviceapi.internal.driver_roots import PROGRAM_FOLDERS, find_driver_root, find_program, path_in

_CHROOT = "/usr/sbin/chroot"
_TIMEOUT_SECONDS = 60


def make_missing_device_nodes(host_root: Path, configured_driver_root: str, proc: Path) -> None:
    """Runs the driver's programs in the driver's root, and prints what it ran. A failure does not stop the server."""
    driver_root = path_in(host_root, find_driver_root(host_root, configured_driver_root))
    dev = driver_root / "dev"
    if not dev.is_dir():  # The root has libraries alone, as on GKE, whose installer makes the nodes.
        return
    gpu_count = len(list(proc.glob("driver/nvidia/gpus/*")))
    if not (dev / "nvidiactl").exists() or len(list(dev.glob("nvidia[0-9]*"))) < gpu_count:
        _run_in(driver_root, "nvidia-smi", "-L")
    if not (dev / "nvidia-uvm").exists():
        _run_in(driver_root, "nvidia-modprobe", "-u", "-c=0")


def _run_in(driver_root: Path, program: str, *arguments: str) -> None:
    if find_program(driver_root, program) is None:
        return
    command = " ".join((program, *arguments))
    print(f"nvidia-device-plugin: the host lacks device nodes, so running {command} there", file=sys.stderr)
    variables = os.environ | {"PATH": ":".join(PROGRAM_FOLDERS)}
    process = subprocess.Popen([_CHROOT, driver_root, program, *arguments], env=variables, stdout=sys.stderr)
    try:
        if code := process.wait(_TIMEOUT_SECONDS):
            print(f"nvidia-device-plugin: {command} ended with {code}", file=sys.stderr)
    except subprocess.TimeoutExpired:
        process.kill()  # A process that hangs in the driver may never end, so it is not waited for.
        print(f"nvidia-device-plugin: {command} has not ended in {_TIMEOUT_SECONDS} s", file=sys.stderr)
