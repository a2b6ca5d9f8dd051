"""A driver root with stand-ins for NVML, libcuda, nvidia-smi and the device nodes, for `device-check`."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from tests.support import smi
from tests.support.nvml import LIBRARIES, VERSION, StubNode, build_stub, compile_library, gpu

NVLINKS = 2


def build_libraries(folder):
    compile_library(Path(__file__).with_name("cuda_stub.c"), folder / "cuda.so", "libcuda.so.1")
    return build_stub(folder), folder / "cuda.so"


def a100(index, **more):
    facts = {"serial": f"132000{index}", "brand": 14, "architecture": 7, "compute_capability": [8, 0], "minor": index}
    return gpu(index, **facts | {"mig_enabled": 0, "nvlinks": [-1] * NVLINKS, "vitals": smi.VITALS} | more)


class GpuMachine:
    def __init__(self, processes, libraries):
        nvml, cuda = libraries
        self.nvml = StubNode(processes, nvml)
        self.nvml.install()
        self.root = self.nvml.root
        shutil.copy(cuda, self.root / LIBRARIES / f"libcuda.so.{VERSION}")
        (self.root / "usr/bin").mkdir()
        (self.root / "usr/bin/nvidia-ctk").touch(0o755)
        (self.root / "dev").mkdir()
        for name in ("nvidiactl", "nvidia-uvm", "nvidia-fs0", "gdrdrv", *(f"nvidia{minor}" for minor in range(4))):
            try:
                os.mknod(self.root / "dev" / name, stat.S_IFCHR | 0o666, os.makedev(1, 3))
            except PermissionError:
                pytest.skip("making a device node needs root")
        self.kernel_log = processes.folder / "kmsg"
        self.kernel_log.write_text("6,41,1000,-;eth0: link up\n")
        self._contexts = processes.folder / "contexts"
        self._contexts.touch()
        self.cuda_lies = {}
        """A lie of the stand-in libcuda, by GPU index."""
        self.describe([a100(0), a100(1)])

    def describe(self, gpus, **more):
        """Both NVML and nvidia-smi then have these."""
        self.gpus = gpus
        self.nvml.describe(gpus, device_node=str(self.root / "dev/nvidiactl"), **more)
        self.install_smi()

    def install_smi(self, **reports):
        true = {
            "xml": smi.report(self.gpus),
            "matrix": smi.topology(len(self.gpus), f"NV{NVLINKS}"),
            "links": smi.nvlinks(self.gpus, NVLINKS),
        }
        smi.install(self.root / "usr/bin/nvidia-smi", **true | reports)

    @property
    def flags(self):
        return [f"--container-driver-root={self.root}", f"--kernel-log={self.kernel_log}"]

    @property
    def variables(self):
        lies = " ".join(f"{lie}@{self.gpus[index]['uuid']}" for index, lie in self.cuda_lies.items())
        return self.nvml.variables | {"CUDA_STUB_CONTEXTS": str(self._contexts), "CUDA_STUB_LIES": lies}

    @property
    def used_by_cuda(self):
        """The indexes of the GPUs on which a context was made."""
        return [index for index, each in enumerate(self.gpus) if each["uuid"] in self._contexts.read_text()]
