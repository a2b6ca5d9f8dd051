"""Works out which of the node's devices this container was given."""

import contextlib
import os
import re
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from deviceapi.errors import NotFound
from deviceapi.internal.runtime.text import quote
from deviceapi.internal.vocabulary import DEVICE_MOUNTS, DEVICES_VARIABLE, GPU_MISSING, VISIBLE_DEVICES, device_of
from deviceapi.wire.device_v1alpha1 import Gpu


class NoDevices(NotFound):
    """This container has no GPU, or one that the server does not know."""


@dataclass(frozen=True, kw_only=True)
class Device:
    """A whole GPU, or a MIG device."""

    uuid: str
    gpu_uuid: str
    """The name of its Gpu object. For a whole GPU, its own UUID."""
    index: str
    """Its index on the node, such as 3 or 3:0. CUDA numbers a container's devices from 0 instead."""
    product: str
    mig_profile: str
    """Empty for a whole GPU."""
    memory_bytes: int
    numa_node: int | None


def find_devices(shown: Mapping[Path, Sequence[Gpu]], root: Path) -> dict[Device, Path]:
    """Returns the container's devices, each with the socket that shows it. It takes the GPUs of each socket."""
    names = list(dict.fromkeys(_names_given(root)))
    if len(shown) == 1:
        ((path, gpus),) = shown.items()
        return dict.fromkeys(_find_among(gpus, names, root), path)
    # A variable has room for the devices of only one allocation.
    found: dict[Device, Path] = {}
    for path, gpus in shown.items():
        known = {name for gpu in gpus for device in _devices_of(gpu) for name in (device.uuid, device.index)}
        with contextlib.suppress(NoDevices):
            found |= dict.fromkeys(_find_among(gpus, [name for name in names if name in known], root), path)
    if not found:
        raise NoDevices("the server knows none of this container's devices")
    return found


def reaches_other_gpus(devices: Iterable[Device], root: Path) -> bool:
    """Whether the container has the device nodes of more GPUs than it was given, as a privileged one has."""
    nodes = [path for path in root.glob("dev/nvidia*") if re.fullmatch(r"nvidia[0-9]+", path.name)]
    return len(nodes) > len({device.gpu_uuid for device in devices})


def _find_among(gpus: Sequence[Gpu], names: Sequence[str], root: Path) -> tuple[Device, ...]:
    """Goes by the names that the container was given, or else by its device nodes."""
    gpus = sorted(gpus, key=lambda gpu: (any(each.reason == GPU_MISSING for each in gpu.status.faults), _index(gpu)))
    known = [device for gpu in gpus for device in _devices_of(gpu)]
    holdings = _holdings(gpus, root)
    if names:
        # When a GPU goes, the driver renumbers the rest. So the kubelet's list of holders is trusted over an index.
        fitting = [uuids for uuids in holdings if len(uuids) == len(names)]
        if len(fitting) == 1 and all(name[0].isdigit() for name in names):
            return tuple(device for device in known if device.uuid in fitting[0])
        return tuple(dict.fromkeys(_named(name, known) for name in names))
    reachable = _with_device_nodes(root, gpus)
    held = set[str]().union(*holdings)  # A privileged container has every device node.
    found = [each for each in reachable if each.uuid in held] or reachable
    if not found:
        raise NoDevices(f"this container has none of the node's {len(gpus)} GPUs; request nvidia.com/gpu for it")
    return tuple(found)


def _holdings(gpus: list[Gpu], root: Path) -> list[set[str]]:
    """Returns the UUIDs that each container of this pod holds.

    The pod is told by its uid. Failing that, its host name is its name by default, but another namespace may have a
    pod of that name too.
    """
    holders = [held for gpu in gpus for held in gpu.status.allocations]
    uid = _own_pod_uid(root)
    name = socket.gethostname()
    ours = [held for held in holders if (held.pod_uid == uid if uid and held.pod_uid else held.pod == name)]
    if len({held.namespace for held in ours if held.pod}) > 1:
        return []
    by_container = defaultdict(set)
    for held in (held for held in ours if held.pod):
        by_container[held.container].add(device_of(held))
    return list(by_container.values())


def _own_pod_uid(root: Path) -> str:
    """Returns the pod's uid, or "". The kubelet mounts /etc/hosts from a folder that is named after it."""
    with contextlib.suppress(OSError):
        mounts = (root / "proc/self/mountinfo").read_text(errors="replace")
        if found := re.search(r"/([0-9a-f-]{32,36})/etc-hosts /etc/hosts ", mounts):
            return found[1]
    return ""


def _index(gpu: Gpu) -> int:
    return gpu.status.hardware.index


def _names_given(root: Path) -> list[str]:
    """Returns the UUIDs or indexes that the device plugin gave the container. Under CDI there are none."""
    listed = os.environ.get(DEVICES_VARIABLE) or os.environ.get(VISIBLE_DEVICES, "")
    if listed.strip() not in ("", "all", "none", "void", DEVICE_MOUNTS):
        return [name.strip() for name in listed.split(",") if name.strip()]
    return sorted(path.name for path in (root / DEVICE_MOUNTS.lstrip("/")).glob("*") if not path.is_dir())


def _named(name: str, known: list[Device]) -> Device:
    if device := next((each for each in known if name in (each.uuid, each.index)), None):
        return device
    raise NoDevices(f"this container was given the device {quote(name)}, which the server does not have")


def _with_device_nodes(root: Path, gpus: list[Gpu]) -> list[Device]:
    """Returns the devices whose nodes exist. A missing GPU must come last, since another may have its node now."""
    found = []
    taken = set()

    def is_there(node: str) -> bool:
        return (root / node.lstrip("/")).exists()

    for gpu in gpus:
        hardware = gpu.status.hardware
        node = f"/dev/nvidia{hardware.minor_number}"
        if is_there(node) and node not in taken:
            taken.add(node)
            whole, *slices = _devices_of(gpu)
            nodes = (mig.capability_nodes for mig in hardware.mig_devices)
            ours = [each for each, needs in zip(slices, nodes, strict=True) if needs and all(map(is_there, needs))]
            found += ours or [whole]
    return found


def _devices_of(gpu: Gpu) -> Iterator[Device]:
    """Yields the whole GPU, and then its MIG devices."""
    name = gpu.metadata.name
    hardware = gpu.status.hardware
    parts = [(name, str(hardware.index), "", hardware.memory_bytes)]
    parts += [
        (mig.uuid, f"{hardware.index}:{mig.index}", mig.profile, mig.memory_bytes) for mig in hardware.mig_devices
    ]
    for uuid, index, profile, memory_bytes in parts:
        yield Device(
            uuid=uuid,
            gpu_uuid=name,
            index=index,
            product=hardware.product_name,
            mig_profile=profile,
            memory_bytes=memory_bytes,
            numa_node=hardware.numa_node if hardware.HasField("numa_node") else None,
        )
