"""Stand-ins for a driver's root on the lab's node, on which the real server and the real reset command run."""

import json
import os
import shutil
import stat

from tests.e2e.lab import eventually
from tests.support import smi
from tests.support.gpu_machine import NVLINKS, a100, build_libraries
from tests.support.nvml import LIBRARIES, VERSION

DRIVER_CONTAINER_ROOT = "/run/nvidia/driver"
GPUS = [a100(index) for index in range(4)]
# The stand-in library's files lie in a folder that the server's container mounts in every shape.
_SHARED = "/var/run/nvidia-device-api"
STUB_VARIABLES = [
    {"name": "NVML_STUB_NODE", "value": f"{_SHARED}/node.json"},
    {"name": "NVML_STUB_EVENTS", "value": f"{_SHARED}/events"},
    {"name": "CUDA_STUB_CONTEXTS", "value": "/tmp/contexts"},
    {"name": "DEVICE_API_KERNEL_LOG", "value": "false"},  # The lab shares this machine's kernel.
]

# By default it refuses the reset, since repair's status then shows what it printed.
# A reset needs the node's own /sys, which alone lists the pods' links. The lab's is read-only, so no write can tell.
_NVIDIA_SMI = """#!/bin/sh
test "$1" = --gpu-reset || exit 0
for link in /sys/class/net/pod*; do test -e "$link" || exit 9; done
echo "{name} was asked to reset $3"
exit {code}
"""


class DriverRoots:
    def __init__(self, lab, folder):
        self._lab = lab
        self._folder = folder
        self._library, self._cuda = build_libraries(folder)
        self.describe(GPUS)

    def describe(self, gpus):
        node = json.dumps({"driver_version": VERSION, "cuda_version": 12_080, "gpus": gpus})
        self._lab.run(
            "sh", "-c", f"mkdir -p {_SHARED} && cat >{_SHARED}/node.json && touch {_SHARED}/events", input=node
        )

    def whole_file_system(self, name, *more_nodes, reset_code=3):
        """As a driver container has, with device nodes of its own."""
        root = self._folder / name
        for folder in ("sys", "dev", "usr/bin", LIBRARIES):
            (root / folder).mkdir(parents=True)
        (root / "bin").symlink_to("usr/bin")
        shutil.copy(self._lab.run("sh", "-c", "command -v busybox").strip(), root / "usr/bin/sh")
        shutil.copy(self._library, root / LIBRARIES / "libnvidia-ml.so.1")
        write_program(root / "usr/bin/nvidia-smi", _NVIDIA_SMI.format(name=name, code=reset_code))
        for node in ("nvidiactl", *(f"nvidia{each['minor']}" for each in GPUS), *more_nodes):
            os.mknod(root / "dev" / node, stat.S_IFCHR | 0o666, os.makedev(1, 3))
        return root

    def add_cuda_and_reports(self, root):
        """Adds what `device-check` needs to a whole file system."""
        shutil.copy(self._library, root / LIBRARIES / f"libnvidia-ml.so.{VERSION}")
        shutil.copy(self._cuda, root / LIBRARIES / f"libcuda.so.{VERSION}")
        matrix = smi.topology(len(GPUS), f"NV{NVLINKS}")
        smi.install(root / "usr/bin/nvidia-smi", xml=smi.report(GPUS), matrix=matrix, links=smi.nvlinks(GPUS, NVLINKS))

    def libraries_and_programs_alone(self, name):
        """As GKE has."""
        root = self._folder / name
        for folder in ("bin", "lib64"):
            (root / folder).mkdir(parents=True)
        shutil.copy(self._library, root / "lib64/libnvidia-ml.so.1")
        write_program(root / "bin/nvidia-smi", _NVIDIA_SMI.format(name=name, code=3))
        return root

    def start_driver_container(self, root):
        self._lab.run("mkdir", "-p", DRIVER_CONTAINER_ROOT)
        # The root is a mount of its own, as a container's is.
        self._lab.run("mount", "-t", "tmpfs", "driver", DRIVER_CONTAINER_ROOT)
        self._lab.run("cp", "-a", f"{root}/.", DRIVER_CONTAINER_ROOT)

    def stop_driver_container(self):
        self._lab.run("umount", "--lazy", DRIVER_CONTAINER_ROOT)

    def raise_xid(self, index, code):
        self._lab.run("sh", "-c", f"echo xid {index} {code} >>{_SHARED}/events")

    def wait_until_xids_are_heard(self):
        eventually(lambda: "waiting" in self._lab.run("cat", f"{_SHARED}/events"))

    def remove(self):
        self._lab.attempt("umount", "--lazy", DRIVER_CONTAINER_ROOT)
        self._lab.run("rm", "-rf", DRIVER_CONTAINER_ROOT, "/run/nvidia/validations")
        self._lab.run("rm", f"{_SHARED}/events", f"{_SHARED}/node.json")


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
