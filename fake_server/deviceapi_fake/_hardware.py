"""Turns a profile's GPUs into `Hardware`, making up whatever the profile leaves out."""

import re
import uuid
from collections.abc import Sequence
from typing import Any

from deviceapi.internal.runtime.text import quote
from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_fake._profile_format import GpuProfile, MigProfile, NodeProfile

# These fields have the same name in a profile as in `Hardware` or `MigDevice`.
GPU_FACTS = (
    "brand",
    "architecture",
    "compute_capability",
    "addressing_mode",
    "minor_number",
    "pci_address",
    "pci_bridges",
    "pci_class",
    "pcie_root",
    "numa_node",
    "nvswitch_links",
    "mig_capable",
    "mig_enabled",
)
MIG_FACTS = tuple(name for name in MigProfile.__struct_fields__ if name != "memory_mib")

# The profile id and the number of memory slices, by the number of compute slices.
_A100_PROFILES = {1: (19, 1), 2: (14, 2), 3: (9, 4), 4: (5, 4), 7: (0, 8)}
_GENERATIONS = {
    "V100": ("Volta", "7.0"),
    "A100": ("Ampere", "8.0"),
    "L4": ("Ada Lovelace", "8.9"),
    "H100": ("Hopper", "9.0"),
}


def made_up_uuid(prefix: str, seed: str) -> str:
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, seed)}"


def hardware_of(node: NodeProfile, gpus: Sequence[GpuProfile], uuids: Sequence[str], index: int) -> Hardware:
    """Builds one GPU's `Hardware`. `gpus` has one entry for each GPU, with every `count` already expanded."""
    gpu = gpus[index]
    architecture, capability = next((each for model, each in _GENERATIONS.items() if model in gpu.product), ("", ""))
    address = gpu.pci_address or f"0000:{0x18 + 3 * index:02x}:00.0"
    plausible: dict[str, Any] = {
        "brand": next((brand for brand in ("Tesla", "GeForce") if brand in gpu.product), "Nvidia"),
        "architecture": architecture,
        "compute_capability": capability,
        "minor_number": index,
        "pci_address": address,
        "pci_bridges": _bridges_of(address),
        "pci_class": 0x030200,
        "pcie_root": f"pci0000:{0x17 + 6 * (index // 2):02x}",
        "mig_capable": bool(gpu.mig or gpu.mig_enabled) or any(model in gpu.product for model in ("A100", "H100")),
    }
    hardware = Hardware(
        product_name=gpu.product,
        serial=f"16500000000{index:02d}",
        vbios_version="96.00.00.00.01",
        memory_bytes=gpu.memory_mib * 2**20,
        index=index,
        driver_version=node.driver_version,
        cuda_version=node.cuda_version,
        coherent=gpu.addressing_mode == "ATS",
        **plausible | _given(gpu, GPU_FACTS),
    )
    for number, peer in enumerate(gpus):
        if number != index:
            nvlinks = max(gpu.nvlinks.count(number), peer.nvlinks.count(index))
            hardware.links.add(peer_uuid=uuids[number], pcie=_pcie_level(gpus, index, number), nvlinks=nvlinks)
    if gpu.mig:
        set_mig_devices(hardware, uuids[index], gpu.mig)
    return hardware


def _bridges_of(address: str) -> list[str]:
    """A GPU is behind one port, on the bus before its own."""
    domain, bus, _ = address.split(":")
    return [f"{domain}:{int(bus, 16) - 1:02x}:00.0"] if int(bus, 16) else []


def _pcie_level(gpus: Sequence[GpuProfile], index: int, peer: int) -> str:
    if peer < len(gpus[index].pcie):
        return gpus[index].pcie[peer]
    if gpus[peer].numa_node != gpus[index].numa_node:
        return "System"
    return "Switch" if peer == index ^ 1 else "HostBridge"


def set_mig_devices(hardware: Hardware, gpu_uuid: str, devices: Sequence[str | MigProfile]) -> None:
    """Replaces a GPU's MIG devices. With no devices, the GPU leaves MIG mode."""
    hardware.ClearField("mig_devices")
    hardware.mig_enabled = bool(devices)
    start = 0
    for index, device in enumerate(devices):
        mig = MigProfile(profile=device) if isinstance(device, str) else device
        size = re.search(r"(\d+)gb", mig.profile)
        if not size:
            raise ValueError(f"{quote(mig.profile)} is not a MIG profile, such as 1g.5gb")
        found = re.search(r"(\d)g\.", mig.profile)
        slices = int(found[1]) if found else 1
        profile_id, memory_slices = _A100_PROFILES.get(slices, (0, slices))
        capability = 12 + 135 * hardware.minor_number + 9 * index
        plausible = {
            "index": index,
            "gpu_instance_id": index + 1,
            "profile_id": profile_id,
            "placement_start": start,
            "placement_size": memory_slices,
            "multiprocessors": 14 * slices,
            "copy_engines": slices,
        }
        hardware.mig_devices.add(
            uuid=made_up_uuid("MIG", f"{gpu_uuid}/{index}/{mig.profile}"),
            memory_bytes=(mig.memory_mib or int(size[1]) * 1024) * 2**20,
            capability_nodes=[f"/dev/nvidia-caps/nvidia-cap{capability + offset}" for offset in (0, 1)],
            **plausible | _given(mig, MIG_FACTS),
        )
        start += memory_slices


def _given(part: GpuProfile | MigProfile, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(part, name) for name in names if getattr(part, name) is not None}
