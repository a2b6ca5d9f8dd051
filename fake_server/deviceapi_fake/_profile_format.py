"""The format of a profile: a file that describes a node's GPUs and NICs to the fake server."""

from typing import Annotated, Literal

import msgspec

MAX_GPUS = 64

_Small = Annotated[int, msgspec.Meta(ge=0, le=255)]
_Mebibytes = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_Name = Annotated[str, msgspec.Meta(max_length=96)]
_MajorMinor = Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,3}\.[0-9]{1,3})?\Z")]
_MigName = Annotated[str, msgspec.Meta(pattern=r"^([1-8]c\.)?[1-8]g\.[0-9]{1,4}gb([+-][a-z.]{1,8})?\Z")]
_PciAddress = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\Z")]
_PortState = Literal["Active", "Down", "Init", "Armed"]
_Gbps = Annotated[float, msgspec.Meta(gt=0, le=100_000)]
_PcieLevel = Literal["", "Board", "Switch", "Switches", "HostBridge", "NumaNode", "System"]


class _Strict(msgspec.Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    """The base of a profile's sections. A field that is None gets a plausible value when the profile is loaded."""


class MigProfile(_Strict, kw_only=True):
    """One MIG device. Its fields are those of `MigDevice`."""

    profile: _MigName
    memory_mib: _Mebibytes | None = msgspec.field(default=None, name="memoryMiB")
    index: _Small | None = None
    gpu_instance_id: _Small | None = None
    compute_instance_id: _Small | None = None
    profile_id: _Small | None = None
    placement_start: _Small | None = None
    placement_size: _Small | None = None
    multiprocessors: _Small | None = None
    copy_engines: _Small | None = None
    decoders: _Small | None = None
    encoders: _Small | None = None
    jpeg_engines: _Small | None = None
    ofa_engines: _Small | None = None


class GpuProfile(_Strict, kw_only=True):
    """One GPU, or `count` that are alike."""

    product: _Name = "NVIDIA H100 80GB HBM3"
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_GPUS)] = 1
    uuid: Annotated[str, msgspec.Meta(pattern=r"^(GPU-[A-Za-z0-9-]{1,59})?\Z")] = ""
    memory_mib: _Mebibytes = msgspec.field(default=81_559, name="memoryMiB")
    brand: _Name | None = None
    architecture: _Name | None = None
    compute_capability: _MajorMinor | None = None
    addressing_mode: _Name | None = None
    minor_number: _Small | None = None
    pci_address: _PciAddress | None = None
    pci_bridges: list[_Name] | None = None
    pci_class: Annotated[int, msgspec.Meta(ge=0, le=0xFFFFFF)] | None = None
    pcie_root: _Name | None = None
    numa_node: _Small | None = None
    pcie: list[_PcieLevel] = []
    """The closest PCIe ancestor that this GPU shares with each other GPU, by that GPU's index."""
    nvswitch_links: _Small = 0
    nvlinks: list[_Small] = []
    """The index of the GPU at the far end of each link."""
    mig_capable: bool | None = None
    mig_enabled: bool | None = None
    mig: Annotated[list[_MigName | MigProfile], msgspec.Meta(max_length=7)] = []
    vitals: dict[str, object] = {}
    """Vitals and readings, as `FakeServer.set_vitals` takes them."""


class NicProfile(_Strict, kw_only=True):
    """One RDMA port."""

    device: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_]{1,63}\Z")] | None = None
    pci_address: _PciAddress | None = None
    gpu: _Small | None = None
    """The index of the GPU that it shares a PCIe switch with."""
    link_layer: Literal["InfiniBand", "Ethernet", "EFA"] = "InfiniBand"
    state: _PortState = "Active"
    rate_gbps: _Gbps = 400
    pcie_width: _Small = 16


class NicValues(msgspec.Struct, omit_defaults=True):
    """What `FakeServer.set_nic` can change, besides the counters."""

    state: _PortState | None = None
    rate_gbps: _Gbps | None = None
    pcie_width: _Small | None = None


class NodeProfile(_Strict, kw_only=True):
    """The whole file."""

    driver_version: Annotated[str, msgspec.Meta(pattern=r"^[0-9.]{1,20}\Z")] = "570.86.15"
    cuda_version: _MajorMinor = "12.8"
    gpus: list[GpuProfile]
    nics: Annotated[list[NicProfile], msgspec.Meta(max_length=MAX_GPUS + 1)] = []
