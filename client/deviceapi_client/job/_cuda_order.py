"""Numbers a container's devices as CUDA will, from its two variables, and without loading CUDA."""

import os
import re
from collections.abc import Mapping, Sequence

from deviceapi.errors import FailedPrecondition
from deviceapi_client.job._devices import Device

_NAME_IT = "name it by its UUID in CUDA_VISIBLE_DEVICES"


class UnknownOrder(FailedPrecondition):
    """Which of the container's devices CUDA gives that number cannot be told without asking CUDA."""


class CudaOrder:
    """CUDA sorts the devices as CUDA_DEVICE_ORDER says. CUDA_VISIBLE_DEVICES then picks some, and numbers them anew."""

    def __init__(self, devices: Sequence[Device], pci_addresses: Mapping[str, str], *, reaches_others: bool) -> None:
        """`pci_addresses` are by the UUIDs of GPUs. A privileged container `reaches_others`, which CUDA counts too."""
        self._devices = devices
        self._pci_addresses = pci_addresses
        self._reaches_others = reaches_others

    def visible(self) -> list[Device]:
        """Returns the devices that CUDA shows this process, in its order. Raises `UnknownOrder`."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        found = self._sorted() if listed is None else self._picked([name.strip() for name in listed.split(",")])
        if len(found) > 1 and any(device.mig_profile for device in found):
            raise UnknownOrder(f"which of several MIG devices CUDA uses depends on the driver; {_NAME_IT}")
        return found

    def _picked(self, names: Sequence[str]) -> list[Device]:
        """CUDA stops at the first name that is not valid, and shows nothing if a device is named twice."""
        found: list[Device] = []
        for name in names:
            device = self._named(name)
            if device is None:
                break
            if device in found:
                return []
            found.append(device)
        return found

    def _named(self, name: str) -> Device | None:
        if number := re.match(r"\+?([0-9]{1,9})", name):
            ordered = self._sorted()
            return ordered[int(number[1])] if int(number[1]) < len(ordered) else None
        if not name.startswith(("GPU-", "MIG-")):
            return None
        matching = [device for device in self._devices if device.uuid.lower().startswith(name.lower())]
        if not matching and (self._reaches_others or any(device.mig_profile for device in self._devices)):
            raise UnknownOrder(f"CUDA_VISIBLE_DEVICES has {name!r}, which is the UUID of none of this pod's devices")
        return matching[0] if len(matching) == 1 else None

    def _sorted(self) -> list[Device]:
        if self._reaches_others:
            raise UnknownOrder(f"this container can reach GPUs that it was not given, which CUDA counts; {_NAME_IT}")
        if len(self._devices) > 1 and any(device.mig_profile for device in self._devices):
            raise UnknownOrder(f"CUDA does not say in which order it counts MIG devices; {_NAME_IT}")
        # By default CUDA puts first the GPU that it guesses is the fastest. Like GPUs stay in the order of the bus.
        are_alike = len({(device.product, device.memory_bytes) for device in self._devices}) == 1
        if not are_alike and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            raise UnknownOrder("CUDA orders unlike GPUs by its guess of their speed; set CUDA_DEVICE_ORDER=PCI_BUS_ID")
        return sorted(self._devices, key=lambda device: _bus_position(self._pci_addresses[device.gpu_uuid]))


def _bus_position(pci_address: str) -> list[int]:
    return [int(part, 16) for part in re.findall(r"[0-9a-fA-F]+", pci_address)]
