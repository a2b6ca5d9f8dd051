"""Loads a profile: one of the built-in ones, or a user's file."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.text import quote
from deviceapi.wire.device_v1alpha1 import Hardware, Readings, Vitals
from deviceapi_fake._hardware import hardware_of, made_up_uuid
from deviceapi_fake._network import ports_of, usual_nics
from deviceapi_fake._profile_format import MAX_GPUS, GpuProfile, NodeProfile
from deviceapi_fake._vitals import with_values
from deviceapi_server.driver.rdma.interface import Port
from deviceapi_server.system.errors import SetupError

DEFAULT_PROFILE = "h100"


class LoadedProfile(NamedTuple):
    """A node's GPUs, by UUID."""

    gpus: dict[str, Hardware]
    vitals: Mapping[str, Mapping[str, object]]
    """The vitals and readings that differ from those of a healthy, idle GPU."""
    ports: Sequence[Port] = ()


def _h100(count: int) -> list[GpuProfile]:
    return [GpuProfile(numa_node=int(index >= count / 2), nvswitch_links=18) for index in range(count)]


def _cube_mesh(count: int) -> list[GpuProfile]:
    """A DGX-1: two fully linked boards of four, each GPU also linked to its twin, and some links doubled."""
    doubled = [{0, 3}, {0, 4}, {1, 2}, {1, 5}, {2, 3}, {4, 7}, {5, 6}, {6, 7}]

    def links(gpu: int) -> list[int]:
        peers = (peer for peer in range(count) if peer != gpu and (peer // 4 == gpu // 4 or peer == gpu ^ 4))
        return [peer for peer in peers for _ in range(1 + ({gpu % 8, peer % 8} in doubled))]

    return [
        GpuProfile(product="Tesla V100-SXM2-32GB", memory_mib=32_768, numa_node=gpu // 4, nvlinks=links(gpu))
        for gpu in range(count)
    ]


def _a100_mig(count: int) -> list[GpuProfile]:
    layouts = itertools.cycle((["1g.5gb"] * 7, ["3g.20gb", "2g.10gb", "1g.5gb", "1g.5gb"]))
    return [
        GpuProfile(product="NVIDIA A100-SXM4-40GB", memory_mib=40_960, numa_node=0, mig=[*next(layouts)])
        for _ in range(count)
    ]


def _l4(count: int) -> list[GpuProfile]:
    return [GpuProfile(product="NVIDIA L4", memory_mib=23_034, numa_node=0) for _ in range(count)]


BUILT_IN: dict[str, tuple[Callable[[int], list[GpuProfile]], int]] = {
    "h100": (_h100, 8),
    "cube-mesh": (_cube_mesh, 8),
    "a100-mig": (_a100_mig, 2),
    "l4": (_l4, 1),
}


def load_profile(profile: str, count: int | None, node_name: str) -> LoadedProfile:
    """Loads a built-in profile or a file. UUIDs derive from the node's name, so they are stable and differ by node."""
    if count is not None and not 0 <= count <= MAX_GPUS:
        raise SetupError(f"--gpus: {count} is not between 0 and the limit of {MAX_GPUS}")
    if profile in BUILT_IN:
        build, usual = BUILT_IN[profile]
        built = build(usual if count is None else count)
        node = NodeProfile(gpus=built, nics=usual_nics(len(built)) if build is _h100 else [])
    elif count is not None:
        raise SetupError("--gpus does not go with a profile file, which lists its own GPUs")
    else:
        node = _read(profile)
    total = sum(gpu.count for gpu in node.gpus)
    if total > MAX_GPUS:
        raise SetupError(f"{profile}: it has {total} GPUs; the limit is {MAX_GPUS}")
    gpus = [gpu for gpu in node.gpus for _ in range(gpu.count)]
    uuids = [gpu.uuid or made_up_uuid("GPU", f"{node_name}/{index}") for index, gpu in enumerate(gpus)]
    hardware = [hardware_of(node, gpus, uuids, index) for index in range(total)]
    try:
        _check(gpus, uuids, hardware)
        ports = ports_of(node.nics, hardware)
    except ValueError as error:
        raise SetupError(f"{profile}: {error}") from None
    vitals = {uuid: gpu.vitals for uuid, gpu in zip(uuids, gpus, strict=True)}
    return LoadedProfile(dict(zip(uuids, hardware, strict=True)), vitals, ports)


def _check(gpus: list[GpuProfile], uuids: list[str], hardware: list[Hardware]) -> None:
    """Raises ValueError for what the format's types cannot rule out."""
    identities = {
        "uuid": uuids,
        "pciAddress": [gpu.pci_address for gpu in hardware],
        "minorNumber": [str(gpu.minor_number) for gpu in hardware],
    }
    for field, values in identities.items():
        if repeated := [value for value, times in Counter(values).items() if times > 1]:
            raise ValueError(f"more than one GPU has the {field} {repeated[0]}")
    for index, gpu in enumerate(gpus):
        if wrong := [peer for peer in gpu.nvlinks if peer == index or peer >= len(gpus)]:
            raise ValueError(f"GPU {index} has an NVLink to {wrong[0]}, which is not another of its GPUs")
        with_values(Vitals(), Readings(), gpu.vitals)


def _read(path: str) -> NodeProfile:
    from deviceapi.internal.codec.documents import read_documents

    if not Path(path).exists():
        raise SetupError(f"--profile: {quote(path)} is neither a file nor one of {', '.join(BUILT_IN)}")
    try:
        documents = read_documents(path)
        if len(documents) != 1:
            raise SetupError(f"{path}: a profile is one document with a list of gpus, and this has {len(documents)}")
        return msgspec.convert(documents[0], NodeProfile, strict=False)
    except Invalid as error:
        raise SetupError(str(error)) from None
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: {error}") from None
