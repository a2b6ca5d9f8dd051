"""A stand-in libnvidia-ml.so.1, for running device-apiserver on the real nvidia-ml-py."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.helpers import until

VERSION = "570.86.15"
LIBRARIES = "usr/lib/x86_64-linux-gnu"


def compile_library(source, output, soname, *more_flags):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    output.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{soname}", "-Wl,-z,nodelete"]
    subprocess.run(["cc", *flags, *more_flags, "-o", output, source], check=True)


def build_stub(folder, *flags):
    compile_library(Path(__file__).with_name("nvml_stub.c"), folder / "stub.so", "libnvidia-ml.so.1", *flags)
    return folder / "stub.so"


def gpu(index, **more):
    return {
        "uuid": f"GPU-0000000{index}-1111-2222-3333-444444444444",
        "name": "NVIDIA A100-SXM4-40GB",
        "minor": 3 - index,
        "bus_id": f"00000000:F{index}:00.0",
        "memory_mib": 40_960,
        "pcie": [0, 10, 50, 50] if index < 2 else [50, 50, 0, 10],
    } | more


MIG_PROFILES = [
    {"index": 0, "id": 19, "name": "1g.5gb", "slices": 1, "memory_mib": 4864},
    {"index": 2, "id": 9, "name": "3g.20gb", "slices": 3, "memory_mib": 19_968},
    {"index": 7, "id": 20, "name": "1g.5gb+me", "slices": 1, "memory_mib": 4864},
    {"index": 17, "id": 33, "name": "3g.20gb+gfx", "slices": 3, "memory_mib": 19_968},
]


class StubNode:
    def __init__(self, processes, library):
        self._processes, self._library = processes, library
        self.root = processes.folder / "driver"
        self.root.mkdir()
        self._events = processes.folder / "events"
        self._events.touch()
        self.describe([gpu(index) for index in range(4)])

    def describe(self, gpus, **more):
        self.uuids = [each["uuid"] for each in gpus]
        node = {"driver_version": VERSION, "cuda_version": 12_080, "gpus": gpus, "mig_profiles": MIG_PROFILES}
        (self._processes.folder / "node.json").write_text(json.dumps(node | more))

    def install(self):
        (self.root / LIBRARIES).mkdir(parents=True, exist_ok=True)
        shutil.copy(self._library, self.root / LIBRARIES / f"libnvidia-ml.so.{VERSION}")
        # An absolute link, as Debian's alternatives make, must be followed inside the driver root.
        (self.root / LIBRARIES / "libnvidia-ml.so.1").symlink_to(f"/{LIBRARIES}/libnvidia-ml.so.{VERSION}")

    @property
    def variables(self):
        folder = self._processes.folder
        # An unloadable file on the loader's path keeps a developer's real NVML out of the test.
        (folder / "libnvidia-ml.so.1").touch()
        return {
            "NVML_STUB_NODE": f"{folder}/node.json",
            "NVML_STUB_EVENTS": str(self._events),
            "LD_LIBRARY_PATH": str(folder),
            "NVIDIA_VISIBLE_DEVICES": "0",  # And this keeps their real GPUs, which the kernel knows, out of the count.
        }

    def start(self, *flags, prefix=(), **variables):
        variables = self.variables | variables
        return self._processes.start(
            "device-apiserver",
            *self._processes.flags,
            f"--container-driver-root={self.root}",
            *flags,
            prefix=prefix,
            **variables,
        )

    async def serve(self, *flags, **variables):
        waits = self.notes.count("waiting")
        server = self.start(*flags, **variables)
        await server.logs("Serving the Device API")
        await until(lambda: self.notes.count("waiting") > waits)
        return server

    def say(self, *lines):
        with self._events.open("a") as events:
            events.write("".join(f"{line}\n" for line in lines))

    @property
    def notes(self):
        return self._events.read_text().splitlines()
