"""Descriptions of nodes: the built-in ones, and those in users' files."""

import itertools
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from deviceapi.errors import Invalid
from deviceapi.internal.text import quote
from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_server.system.errors import SetupError

MAX_GPUS = 64
DEFAULT_PROFILE = "h100"

# By compute slices: the profile's id, and its memory slices.
_A100_PROFILES = {1: (19, 1), 2: (14, 2), 3: (9, 4), 4: (5, 4), 7: (0, 8)}
_GENERATIONS = {
    "V100": ("Volta", "7.0"),
    "A100": ("Ampere", "8.0"),
    "L4": ("Ada Lovelace", "8.9"),
    "H100": ("Hopper", "9.0"),
}

_Small = Annotated[int, msgspec.Meta(ge=0, le=255)]
_MigProfile = Annotated[str, msgspec.Meta(pattern=r"^([1-8]c\.)?[1-8]g\.[0-9]{1,4}gb([+-][a-z.]{1,8})?\Z")]


class _Gpu(msgspec.Struct, rename="camel", forbid_unknown_fields=True, kw_only=True):
    product: Annotated[str, msgspec.Meta(max_length=96)] = "NVIDIA H100 80GB HBM3"
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_GPUS)] = 1
    uuid: Annotated[str, msgspec.Meta(pattern=r"^(GPU-[A-Za-z0-9-]{1,59})?\Z")] = ""
    memory_mib: Annotated[int, msgspec.Meta(ge=1, le=2**24)] = msgspec.field(default=81_559, name="memoryMiB")
    numa_node: _Small | None = None
    nvswitch_links: _Small = 0
    nvlinks: list[_Small] = []
    """The index of the GPU at the far end of each link."""
    mig: Annotated[list[_MigProfile], msgspec.Meta(max_length=7)] = []


class _Node(msgspec.Struct, rename="camel", forbid_unknown_fields=True, kw_only=True):
    gpus: list[_Gpu]
    driver_version: Annotated[str, msgspec.Meta(pattern=r"^[0-9.]{1,20}\Z")] = "570.86.15"


def _h100(count: int) -> list[_Gpu]:
    return [_Gpu(numa_node=int(index >= count / 2), nvswitch_links=18) for index in range(count)]


def _cube_mesh(count: int) -> list[_Gpu]:
    """A DGX-1: two fully linked boards of four, each GPU also linked to its twin, and some links doubled."""
    doubled = [{0, 3}, {0, 4}, {1, 2}, {1, 5}, {2, 3}, {4, 7}, {5, 6}, {6, 7}]

    def links(gpu: int) -> list[int]:
        peers = (peer for peer in range(count) if peer != gpu and (peer // 4 == gpu // 4 or peer == gpu ^ 4))
        return [peer for peer in peers for _ in range(1 + ({gpu % 8, peer % 8} in doubled))]

    return [
        _Gpu(product="Tesla V100-SXM2-32GB", memory_mib=32_768, numa_node=gpu // 4, nvlinks=links(gpu))
        for gpu in range(count)
    ]


def _a100_mig(count: int) -> list[_Gpu]:
    layouts = itertools.cycle((["1g.5gb"] * 7, ["3g.20gb", "2g.10gb", "1g.5gb", "1g.5gb"]))
    return [
        _Gpu(product="NVIDIA A100-SXM4-40GB", memory_mib=40_960, numa_node=0, mig=next(layouts)) for _ in range(count)
    ]


def _l4(count: int) -> list[_Gpu]:
    return [_Gpu(product="NVIDIA L4", memory_mib=23_034, numa_node=0) for _ in range(count)]


BUILT_IN: dict[str, tuple[Callable[[int], list[_Gpu]], int]] = {
    "h100": (_h100, 8),
    "cube-mesh": (_cube_mesh, 8),
    "a100-mig": (_a100_mig, 2),
    "l4": (_l4, 1),
}


def load_profile(profile: str, count: int | None, node_name: str) -> dict[str, Hardware]:
    """The GPUs by UUID. UUIDs follow from the node's name, so they outlive a restart and differ between nodes."""
    if count is not None and not 0 <= count <= MAX_GPUS:
        raise SetupError(f"--gpus: {count} is not between 0 and the limit of {MAX_GPUS}")
    if profile in BUILT_IN:
        build, usual = BUILT_IN[profile]
        node = _Node(gpus=build(usual if count is None else count))
    elif count is not None:
        raise SetupError("--gpus does not go with a profile file, which lists its own GPUs")
    else:
        node = _read(profile)
    if (total := sum(gpu.count for gpu in node.gpus)) > MAX_GPUS:
        raise SetupError(f"{profile}: it has {total} GPUs; the limit is {MAX_GPUS}")
    gpus = [gpu for gpu in node.gpus for _ in range(gpu.count)]
    uuids = [gpu.uuid or _uuid("GPU", f"{node_name}/{index}") for index, gpu in enumerate(gpus)]
    for index, gpu in enumerate(gpus):
        if uuids.count(uuids[index]) > 1:
            raise SetupError(f"{profile}: more than one GPU has the uuid {gpu.uuid}")
        if wrong := [peer for peer in gpu.nvlinks if peer == index or peer >= total]:
            raise SetupError(f"{profile}: GPU {index} has an NVLink to {wrong[0]}, which is not another of its GPUs")
    return {uuids[index]: _hardware(gpus, uuids, index, node.driver_version) for index in range(total)}


def _read(path: str) -> _Node:
    from deviceapi.internal.documents import read_documents

    if not Path(path).exists():
        raise SetupError(f"--profile: {quote(path)} is neither a file nor one of {', '.join(BUILT_IN)}")
    try:
        documents = read_documents(path)
        if len(documents) != 1:
            raise SetupError(f"{path}: a profile is one document with a list of gpus, and this has {len(documents)}")
        return msgspec.convert(documents[0], _Node, strict=False)
    except Invalid as error:
        raise SetupError(str(error)) from None
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: {error}") from None


def _uuid(prefix: str, seed: str) -> str:
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, seed)}"


def _hardware(gpus: list[_Gpu], uuids: list[str], index: int, driver_version: str) -> Hardware:
    gpu = gpus[index]
    hardware = Hardware(
        product_name=gpu.product,
        serial=f"16500000000{index:02d}",
        memory_bytes=gpu.memory_mib * 2**20,
        index=index,
        minor_number=index,
        pci_address=f"0000:{0x18 + 3 * index:02x}:00.0",
        numa_node=gpu.numa_node,
        nvswitch_links=gpu.nvswitch_links,
        driver_version=driver_version,
        mig_enabled=bool(gpu.mig),
        brand="Tesla" if "Tesla" in gpu.product else "GeForce" if "GeForce" in gpu.product else "Nvidia",
        cuda_version="12.8",
        mig_capable=bool(gpu.mig) or any(model in gpu.product for model in ("A100", "H100")),
        pci_class=0x030200,
        pcie_root=f"pci0000:{0x17 + 6 * (index // 2):02x}",
    )
    generation = next((each for model, each in _GENERATIONS.items() if model in gpu.product), ("", ""))
    hardware.architecture, hardware.compute_capability = generation
    for number, peer in enumerate(gpus):
        if number != index:
            pcie = "System" if peer.numa_node != gpu.numa_node else "Switch" if number == index ^ 1 else "HostBridge"
            nvlinks = max(gpu.nvlinks.count(number), peer.nvlinks.count(index))
            hardware.links.add(peer_uuid=uuids[number], pcie=pcie, nvlinks=nvlinks)
    set_mig_devices(hardware, uuids[index], gpu.mig)
    return hardware


def set_mig_devices(hardware: Hardware, gpu_uuid: str, profiles: list[str]) -> None:
    hardware.ClearField("mig_devices")
    hardware.mig_enabled = bool(profiles)
    start = 0
    for index, profile in enumerate(profiles):
        if not (size := re.search(r"(\d+)gb", profile)):
            raise ValueError(f"{quote(profile)} is not a MIG profile, such as 1g.5gb")
        slices = int(found[1]) if (found := re.search(r"(\d)g\.", profile)) else 1
        profile_id, memory_slices = _A100_PROFILES.get(slices, (0, slices))
        capability = 12 + 135 * hardware.minor_number + 9 * index
        hardware.mig_devices.add(
            uuid=_uuid("MIG", f"{gpu_uuid}/{index}/{profile}"),
            index=index,
            profile=profile,
            gpu_instance_id=index + 1,
            memory_bytes=int(size[1]) * 2**30,
            capability_nodes=[f"/dev/nvidia-caps/nvidia-cap{capability + offset}" for offset in (0, 1)],
            profile_id=profile_id,
            placement_start=start,
            placement_size=memory_slices,
            multiprocessors=14 * slices,
            copy_engines=slices,
        )
        start += memory_slices
