"""Reads the kernel's view of the GPUs from /sys and /proc, which includes GPUs that NVML cannot read or list."""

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
    """Queries sysfs and procfs. Tests replace `root` with a folder of their own."""

    root: Path = Path("/")

    def gpus_on_the_bus(self) -> list[str] | None:
        """Returns the addresses of the GPUs that the nvidia module should drive, or None if no PCI bus is visible."""
        addresses = names_in(self._pci_devices)
        if not addresses:
            return None
        return [address for address in addresses if self._belongs_to_nvidia_module(address)]

    def gpus_known_to_module(self) -> dict[str, Hardware]:
        """Returns the few facts that the kernel module keeps about each GPU, by UUID and in PCI address order.

        A GPU whose UUID the module does not know is left out.
        """
        gpus = {}
        for address in names_in(self._module_gpus):
            facts = self._module_facts(address)
            uuid = facts.get("GPU UUID", "")
            if re.fullmatch(r"GPU-[0-9a-f-]+", uuid) and self._belongs_to_nvidia_module(address):
                minor = facts.get("Device Minor", "")
                gpus[uuid] = Hardware(
                    product_name=facts.get("Model", ""),
                    pci_address=address,
                    pci_bridges=self.pci_bridges(address),
                    numa_node=self.numa_node(address),
                    minor_number=int(minor) if minor.isdigit() else 0,
                )
        return gpus

    def numa_node(self, address: str) -> int | None:
        node = _read_text(self._pci_devices / address / "numa_node")
        return int(node) if node.isdigit() else None  # The kernel reports -1 on a machine with one NUMA node.

    def pci_class(self, address: str) -> int:
        text = _read_text(self._pci_devices / address / "class")
        return int(text, 16) if re.fullmatch(r"0x[0-9a-f]{6}", text) else 0

    def nvidia_pci_configs(self) -> list[bytes] | None:
        """Returns each NVIDIA device's PCI configuration space, or None unless all can be read in full, as by root."""
        folders = (self._pci_devices / address for address in names_in(self._pci_devices))
        configs = []
        for folder in (folder for folder in folders if _read_text(folder / "vendor") == _NVIDIA):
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

    def pci_bridges(self, address: str) -> list[str]:
        """Returns the ports that lead to a device, from the root port down."""
        with contextlib.suppress(OSError):
            above = (self._pci_devices / address).readlink().parts[:-1]
            return [part for part in above if re.fullmatch(r"[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", part)]
        return []

    def module_load_id(self) -> str:
        """Returns a value that changes when the module is reloaded: the inode number of its sysfs folder."""
        try:
            return str((self.root / "sys/module/nvidia").stat().st_ino)
        except OSError:
            return ""

    def is_administrator(self) -> bool:
        """Returns whether this process has CAP_SYS_ADMIN, which is what the driver checks."""
        capabilities = re.search(r"^CapEff:\s*(\w+)", _read_text(self.root / "proc/self/status"), re.MULTILINE)
        return bool(capabilities and int(capabilities[1], 16) >> _CAP_SYS_ADMIN & 1)

    def denies_driver_access(self) -> bool:
        """Returns whether opening /dev/nvidiactl is denied, as it is once the container's device access is revoked."""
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

    def _belongs_to_nvidia_module(self, address: str) -> bool:
        """Returns whether the nvidia module should drive this PCI device.

        A GPU that the module failed to bind has no driver, and counts. One that is passed through to a guest does not.
        """
        device = self._pci_devices / address
        if _read_text(device / "vendor") != _NVIDIA or not _read_text(device / "class").startswith(_GPU_CLASSES):
            return False
        driver = "nvidia"
        with contextlib.suppress(OSError):
            driver = (device / "driver").readlink().name
        is_virtual_function = (device / "physfn").is_symlink()
        is_excluded = self._module_facts(address).get("GPU Excluded") == "Yes"
        return driver == "nvidia" and not is_virtual_function and not is_excluded

    def _module_facts(self, address: str) -> dict[str, str]:
        lines = (line.partition(":") for line in _read_text(self._module_gpus / address / "information").splitlines())
        return {name: value.strip() for name, _, value in lines}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
