"""Describes the node's devices for DRA, with NVIDIA's names and attributes, their shares, and auxiliary slots."""

import itertools
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from deviceapi.internal.runtime.text import cut_to_bytes
from deviceapi.internal.vocabulary import SHARE_INFIX
from deviceapi.wire.device_v1alpha1 import Hardware, MigDevice
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.claims import SLICE_SIZE, device_name
from deviceapi_server.node.model.devices import Device

_SHARED = "shared-"
_STRING_BYTES = 64
_SUFFIXES = ("Ki", "Mi", "Gi", "Ti")

Document = dict[str, Any]


class Listed(NamedTuple):
    """One device as a ResourceSlice lists it. `document` is its JSON, and `device` is None for an auxiliary slot."""

    pool: str
    name: str
    type: str
    """"gpu", "mig", "shared-gpu", "shared-mig", or the name of an auxiliary device. Each has a DeviceClass."""
    document: Document
    device: Device | None = None
    is_present: bool = True

    @property
    def is_share(self) -> bool:
        return self.type.startswith(_SHARED)

    @property
    def whole_type(self) -> str:
        return self.type.removeprefix(_SHARED)

    def share(self, number: int, pool: str) -> "Listed":
        """Returns one share of this device. Its type differs, so that no claim for a whole device matches it."""
        name = f"{self.name}{SHARE_INFIX}{number}"
        type = f"{_SHARED}{self.type}"
        attributes = self.document["attributes"] | {"type": {"string": type}, "share": {"int": number}}
        document = self.document | {"name": name, "attributes": attributes}
        return self._replace(pool=pool, name=name, type=type, document=document)


class Pools:
    """All the DRA devices of one `Allocatable`, whether or not they are in service."""

    def __init__(self, allocatable: Allocatable) -> None:
        self.allocatable = allocatable
        self.node = allocatable.settings.node
        self.unnamed: list[Device] = []
        described = list(self._describe_gpus())
        # If a missing GPU's minor number has been reused, the present GPU keeps the name.
        self._wholes = {whole.name: whole for whole, _ in sorted(described, key=lambda pair: pair[0].is_present)}
        named = [(whole, replicas) for whole, replicas in described if self._wholes[whole.name] is whole]
        self.gpus = [whole for whole, replicas in named if not replicas]
        """The GPUs and MIG devices that are offered whole."""
        self.shares = list(self._shares(named))
        self.slots = {name: list(self._slots(name)) for name in allocatable.settings.auxiliary_resources}

    @cached_property
    def by_name(self) -> dict[tuple[str, str], Listed]:
        """The devices on offer, by pool and name."""
        listed = itertools.chain(self.gpus, self.shares, *self.slots.values())
        return {(entry.pool, entry.name): entry for entry in listed}

    def find(self, pool: str, name: str) -> Listed | None:
        """Returns the device that a claim names, even if the claim dates from other sharing settings.

        A pod keeps its claim across a reboot, and could never start again otherwise.
        """
        if listed := self.by_name.get((pool, name)):
            return listed
        whole_name, _, number = name.partition(SHARE_INFIX)
        whole = self._wholes.get(whole_name)
        if whole and number.isdecimal() and pool.startswith(f"{self.node}/shares"):
            return whole.share(int(number), pool)
        return whole if whole and (pool, name) == (whole.pool, whole.name) else None

    def _shares(self, devices: list[tuple[Listed, int]]) -> Iterator[Listed]:
        """Yields the shares in the order in which the scheduler should take them, with one pool for each slice."""
        packed = [(index, number) for index, (_, replicas) in enumerate(devices) for number in range(replicas)]
        distributed = sorted(packed, key=lambda share: share[1])
        # A share's pool must not depend on the policy, since the scheduler takes one that has moved to be free.
        pools = {share: position // SLICE_SIZE for position, share in enumerate(distributed)}
        for index, number in packed if self.allocatable.settings.allocation_policy == "packed" else distributed:
            yield devices[index][0].share(number, f"{self.node}/shares-{pools[index, number]}")

    def _describe_gpus(self) -> Iterator[tuple[Listed, int]]:
        """Yields each GPU or MIG device, with its number of shares."""
        # The scheduler takes the first devices that fit, so sorting by PCI address keeps neighbours together.
        for assignment in sorted(
            self.allocatable.assignments, key=lambda assignment: assignment.gpu.hardware.pci_address
        ):
            device = assignment.device
            hardware = assignment.gpu.hardware
            mig = next((mig for mig in hardware.mig_devices if mig.uuid == device.uuid), None)
            if name := device_name(hardware, mig):
                document = {
                    "name": name,
                    "attributes": _attributes(device, hardware, mig),
                    "capacity": _capacity(hardware, mig),
                }
                whole = Listed(self.node, name, "mig" if mig else "gpu", document, device, assignment.gpu.is_present)
                yield whole, assignment.replicas
            else:
                self.unnamed.append(device)

    def _slots(self, type: str) -> Iterator[Listed]:
        for name in (f"{type}-{slot}" for slot in range(SLICE_SIZE)):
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
    for name, text in versions.items():
        if version := _semver(text):
            attributes[name] = {"version": version}
    if device.numa_node is not None:
        attributes["resource.kubernetes.io/numaNode"] = {"int": device.numa_node}
    return attributes


def _semver(version: str) -> str:
    """Converts a version to strict semver, or returns "". One such as 535.104.05 would invalidate the whole slice."""
    if not re.fullmatch(r"[0-9]+(\.[0-9]+){0,2}", version):
        return ""
    return ".".join(str(int(part)) for part in [*version.split("."), "0", "0"][:3])


def _capacity(gpu: Hardware, mig: MigDevice | None) -> Document:
    size = (mig or gpu).memory_bytes
    amounts: dict[str, object] = {"memory": _quantity(size)} if size else {}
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
    """Formats a size in bytes as the API server's canonical quantity, such as 80Gi."""
    suffix = ""
    for larger in _SUFFIXES:
        if size % 1024:
            break
        size = size // 1024
        suffix = larger
    return f"{size}{suffix}"
