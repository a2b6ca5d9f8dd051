"""The node's devices as DRA lists them: NVIDIA's names and attributes, and slots for the auxiliary devices."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from deviceapi.internal.runtime.text import cut_to_bytes
from deviceapi.wire.device_v1alpha1 import Hardware, MigDevice
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.claims import device_name
from deviceapi_server.node.model.devices import Device

SLOTS = 128
"""As many as a slice holds."""
_STRING_BYTES = 64
_SUFFIXES = ("Ki", "Mi", "Gi", "Ti")

Document = dict[str, Any]


class Listed(NamedTuple):
    pool: str
    name: str
    type: str
    """gpu, mig, or an auxiliary device's name."""
    document: Document
    device: Device | None = None
    is_present: bool = True


class Pools:
    """Of one `Allocatable`, whether or not the devices are in service."""

    def __init__(self, allocatable: Allocatable) -> None:
        self.allocatable = allocatable
        self.node = allocatable.settings.node
        self.unnamed: list[Device] = []
        self.gpus = list(self._gpus())
        self.slots = {name: list(self._slots(name)) for name in allocatable.settings.auxiliary_resources}

    @cached_property
    def by_name(self) -> dict[tuple[str, str], Listed]:
        """A GPU that is gone may have left its number to another."""
        listed = [
            *sorted(self.gpus, key=lambda each: each.is_present),
            *(each for slots in self.slots.values() for each in slots),
        ]
        return {(each.pool, each.name): each for each in listed}

    def _gpus(self) -> Iterator[Listed]:
        # The scheduler takes the first that fit, so neighbours go together.
        for each in sorted(self.allocatable.assignments, key=lambda each: each.gpu.hardware.pci_address):
            device = each.device
            hardware = each.gpu.hardware
            mig = next((mig for mig in hardware.mig_devices if mig.uuid == device.uuid), None)
            if name := device_name(hardware, mig):
                document = {
                    "name": name,
                    "attributes": _attributes(device, hardware, mig),
                    "capacity": _capacity(hardware, mig),
                }
                yield Listed(self.node, name, "mig" if mig else "gpu", document, device, each.gpu.is_present)
            else:
                self.unnamed.append(device)

    def _slots(self, type: str) -> Iterator[Listed]:
        for name in (f"{type}-{slot}" for slot in range(SLOTS)):
            yield Listed(f"{self.node}/{type}", name, type, {"name": name, "attributes": {"type": {"string": type}}})


def _attributes(device: Device, gpu: Hardware, mig: MigDevice | None) -> Document:
    strings = {
        "type": "mig" if mig else "gpu",
        "uuid": device.uuid,
        "parentUUID": device.gpu_uuid if mig else "",
        "profile": device.mig_profile,
        "productName": gpu.product_name,
        "brand": gpu.brand,
        "architecture": gpu.architecture,
        "addressingMode": gpu.addressing_mode,
        "resource.kubernetes.io/pciBusID": gpu.pci_address,
        "resource.kubernetes.io/pcieRoot": gpu.pcie_root,
    }
    versions = {
        "cudaComputeCapability": gpu.compute_capability,
        "driverVersion": gpu.driver_version,
        "cudaDriverVersion": gpu.cuda_version,
    }
    attributes: Document = {
        name: {"string": cut_to_bytes(text, _STRING_BYTES)} for name, text in strings.items() if text
    }
    attributes |= {name: {"version": version} for name, text in versions.items() if (version := _semver(text))}
    if device.numa_node is not None:
        attributes["resource.kubernetes.io/numaNode"] = {"int": device.numa_node}
    return attributes


def _semver(version: str) -> str:
    """One that is not strict, as 535.104.05 is not, would make the whole slice invalid."""
    if not re.fullmatch(r"[0-9]+(\.[0-9]+){0,2}", version):
        return ""
    return ".".join(str(int(part)) for part in [*version.split("."), "0", "0"][:3])


def _capacity(gpu: Hardware, mig: MigDevice | None) -> Document:
    amounts: dict[str, object] = {"memory": _quantity(size)} if (size := (mig or gpu).memory_bytes) else {}
    if mig:
        amounts |= {
            "multiprocessors": mig.multiprocessors,
            "copyEngines": mig.copy_engines,
            "decoders": mig.decoders,
            "encoders": mig.encoders,
            "jpegEngines": mig.jpeg_engines,
            "ofaEngines": mig.ofa_engines,
        }
        amounts |= {f"memorySlice{mig.placement_start + number}": 1 for number in range(mig.placement_size)}
    return {name: {"value": str(amount)} for name, amount in amounts.items()}


def _quantity(size: int) -> str:
    """As the API server spells it."""
    suffix = ""
    for larger in _SUFFIXES:
        if size % 1024:
            break
        size = size // 1024
        suffix = larger
    return f"{size}{suffix}"
