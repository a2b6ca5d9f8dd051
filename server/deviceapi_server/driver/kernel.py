"""What the kernel says of the GPUs. It still knows one that NVML cannot read, or does not list."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_server.system.folders import names_in

_NVIDIA = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D controllers. An NVSwitch is a bridge.
_CAP_SYS_ADMIN = 21
_CONFIG_BYTES = 256


class Kernel(NamedTuple):
    root: Path = Path("/")

    def gpus_on_the_bus(self) -> list[str] | None:
        """The addresses of those that are the nvidia module's to drive. None if there is no bus to look at."""
        addresses = names_in(self._pci_devices)
        if not addresses:
            return None
        return [address for address in addresses if self._is_ours(address)]

    def gpus_of_the_module(self) -> dict[str, Hardware]:
        """By UUID, in the order of their addresses, with the few facts that the module keeps. It may know no UUID."""
        gpus = {}
        for address in names_in(self._module_gpus):
            facts = self._module_facts(address)
            if re.fullmatch(r"GPU-[0-9a-f-]+", uuid := facts.get("GPU UUID", "")) and self._is_ours(address):
                minor = facts.get("Device Minor", "")
                gpus[uuid] = Hardware(
                    product_name=facts.get("Model", ""),
                    pci_address=address,
                    numa_node=self.numa_node(address),
                    minor_number=int(minor) if minor.isdigit() else 0,
                )
        return gpus

    def numa_node(self, address: str) -> int | None:
        node = _text(self._pci_devices / address / "numa_node")
        return int(node) if node.isdigit() else None  # It is -1 on a machine with one node.

    def pci_class(self, address: str) -> int:
        text = _text(self._pci_devices / address / "class")
        return int(text, 16) if re.fullmatch(r"0x[0-9a-f]{6}", text) else 0

    def nvidia_pci_configs(self) -> list[bytes] | None:
        """The configuration space of each of NVIDIA's devices. None unless all can be read in full, as by root."""
        folders = (self._pci_devices / address for address in names_in(self._pci_devices))
        configs = []
        for folder in (folder for folder in folders if _text(folder / "vendor") == _NVIDIA):
            try:
                with (folder / "config").open("rb", buffering=0) as file:
                    configs.append(file.read(_CONFIG_BYTES))
            except OSError:
                return None
        return configs if all(len(config) == _CONFIG_BYTES for config in configs) else None

    def pcie_root(self, address: str) -> str:
        with contextlib.suppress(OSError):
            path = (self._pci_devices / address).readlink()
            return next((part for part in path.parts if re.fullmatch(r"pci[0-9a-f]+:[0-9a-f]+", part)), "")
        return ""

    def module_load_id(self) -> str:
        """Differs after the module has been loaded again, since sysfs gives its new folder a new number."""
        try:
            return str((self.root / "sys/module/nvidia").stat().st_ino)
        except OSError:
            return ""

    def is_administrator(self) -> bool:
        """As the driver judges this process."""
        capabilities = re.search(r"^CapEff:\s*(\w+)", _text(self.root / "proc/self/status"), re.MULTILINE)
        return bool(capabilities and int(capabilities[1], 16) >> _CAP_SYS_ADMIN & 1)

    def forbids_the_driver(self) -> bool:
        """Whether this process may not open the driver's control node, as after its container's devices are revoked."""
        try:
            os.close(os.open(self.root / "dev/nvidiactl", os.O_RDWR))
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    @property
    def _pci_devices(self) -> Path:
        return self.root / "sys/bus/pci/devices"

    @property
    def _module_gpus(self) -> Path:
        return self.root / "proc/driver/nvidia/gpus"

    def _is_ours(self, address: str) -> bool:
        """One that the module failed to take has no driver, and counts. One passed through to a guest does not."""
        device = self._pci_devices / address
        if _text(device / "vendor") != _NVIDIA or not _text(device / "class").startswith(_GPU_CLASSES):
            return False
        driver = "nvidia"
        with contextlib.suppress(OSError):
            driver = (device / "driver").readlink().name
        is_virtual_function = (device / "physfn").is_symlink()
        is_excluded = self._module_facts(address).get("GPU Excluded") == "Yes"
        return driver == "nvidia" and not is_virtual_function and not is_excluded

    def _module_facts(self, address: str) -> dict[str, str]:
        lines = (line.partition(":") for line in _text(self._module_gpus / address / "information").splitlines())
        return {name: value.strip() for name, _, value in lines}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
