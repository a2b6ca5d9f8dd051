"""The things that a container can be given: whole GPUs and MIG devices."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from deviceapi.wire.device_v1alpha1 import Hardware


class KnownGpu(NamedTuple):
    """A GPU that the server serves, whether or not the driver can reach it now."""

    uuid: str
    hardware: Hardware
    is_present: bool
    """If it is absent, its facts are from when it was last present."""


@dataclass(frozen=True)
class Device:
    """A whole GPU or a MIG device."""

    uuid: str
    gpu_uuid: str
    index: str
    numa_node: int | None
    nodes: tuple[str, ...]
    mig_profile: str = ""

    def name(self, id_strategy: str) -> str:
        """Returns the name by which the container runtime knows the device."""
        return self.index if id_strategy == "index" else self.uuid


def whole_device(gpu: KnownGpu) -> Device:
    hardware = gpu.hardware
    numa_node = hardware.numa_node if hardware.HasField("numa_node") else None
    return Device(gpu.uuid, gpu.uuid, str(hardware.index), numa_node, (f"/dev/nvidia{hardware.minor_number}",))


def mig_devices(gpu: KnownGpu) -> list[Device]:
    whole = whole_device(gpu)
    return [
        Device(
            mig.uuid,
            gpu.uuid,
            f"{whole.index}:{mig.index}",
            whole.numa_node,
            (*whole.nodes, *mig.capability_nodes),
            mig.profile,
        )
        for mig in gpu.hardware.mig_devices
    ]


def is_given_whole(gpu: KnownGpu, mig_strategy: str) -> bool:
    return mig_strategy == "none" or not gpu.hardware.mig_enabled


def devices_of(gpus: Iterable[KnownGpu], mig_strategy: str) -> list[Device]:
    """Returns each GPU whole or as its MIG devices, depending on the strategy."""
    return [
        device
        for gpu in gpus
        for device in ([whole_device(gpu)] if is_given_whole(gpu, mig_strategy) else mig_devices(gpu))
    ]


def has_new_driver(old: Hardware, new: Hardware) -> bool:
    """Whether the driver's version has changed. The first version that is read of a GPU is no change."""
    return old.driver_version not in ("", new.driver_version)
