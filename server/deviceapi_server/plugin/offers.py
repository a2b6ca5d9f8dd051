"""Groups the allocatable devices into the resources that the kubelet is offered."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from deviceapi.internal.runtime.addresses import MAX_PATH_BYTES
from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_server.config.settings import Settings
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.assignments import Assignment
from deviceapi_server.node.model.devices import Device, is_given_whole
from deviceapi_server.system.errors import SetupError

AUXILIARY_SLOTS = 1000
OWN_SOCKETS = 9
# The kubelet accepts a device list of up to 4 MiB, and one entry takes up to 70 bytes.
MAX_DEVICES = 50_000


@dataclass(frozen=True)
class Offer:
    """One extended resource, such as nvidia.com/gpu, and its devices."""

    resource: str
    devices: dict[str, Device]
    """The devices by the ID that the kubelet sees. Each replica of a shared device has its own ID."""
    shared: bool = False
    auxiliary: str = ""
    """The auxiliary device's name, if the resource consists of its slots. `devices` is then empty."""

    @property
    def ids(self) -> list[str]:
        return [f"{self.auxiliary}-{slot}" for slot in range(AUXILIARY_SLOTS)] if self.auxiliary else list(self.devices)

    @cached_property
    def replicas(self) -> Counter[Device]:
        """The number of IDs for each device, which is more than one if the device is shared."""
        return Counter(self.devices.values())

    def socket(self, kubelet_socket: Path, number: int = 0) -> Path:
        """Returns the resource's socket path.

        Number 0 is NVIDIA's name for it, and 1 to `OWN_SOCKETS` are only ours.
        """
        suffix = f".{number}" if number else ""
        return kubelet_socket.with_name(f"nvidia-{self.resource.partition('/')[2]}{suffix}.sock")


def check_fit(allocatable: Allocatable) -> None:
    """Raises SetupError if the plugin cannot start on this node with these settings."""
    settings = allocatable.settings
    lacks_a_channel = len(allocatable.imex_channels) < len(settings.imex_channels)
    if build_offers(allocatable) and settings.imex_required and lacks_a_channel:
        raise SetupError(
            "the required IMEX channel /dev/nvidia-caps-imex-channels/channel0 does not exist; create it, "
            "or turn --imex-required off"
        )


def build_offers(allocatable: Allocatable) -> dict[str, Offer]:
    """Returns the offers by resource name. Raises SetupError if the settings do not fit these GPUs."""
    settings = allocatable.settings
    if allocatable.gpus is None:
        return {}
    if settings.mig_strategy == "single":
        _check_uniform(
            [gpu.hardware for gpu in allocatable.gpus if gpu.is_present and gpu.uuid not in allocatable.excluded]
        )
    by_resource: dict[str, list[Assignment]] = {}
    for assignment in allocatable.assignments:
        by_resource.setdefault(assignment.resource, []).append(assignment)
    offers = [_offer(resource, assigned, settings) for resource, assigned in by_resource.items()]
    offers += [Offer(f"nvidia.com/{name}", {}, auxiliary=name) for name in settings.auxiliary_resources]
    for offer in offers:
        path = settings.kubelet_socket and offer.socket(settings.kubelet_socket, int(settings.own_plugin_sockets))
        if path and len(os.fsencode(path)) > MAX_PATH_BYTES:
            raise SetupError(
                f"the socket path {path} is too long: over {MAX_PATH_BYTES} bytes; shorten --kubelet-socket"
            )
    return {offer.resource: offer for offer in offers}


def warnings_about(allocatable: Allocatable, offers: Mapping[str, Offer]) -> Iterator[str]:
    """Yields warnings about a setup that is valid, but probably unintended."""
    if not offers:
        return
    settings = allocatable.settings
    for gpu in allocatable.gpus or ():
        if not is_given_whole(gpu, settings.mig_strategy) and not gpu.hardware.mig_devices:
            yield f"GPU {gpu.hardware.index} is in MIG mode and has no MIG devices to offer"


def _check_uniform(gpus: Sequence[Hardware]) -> None:
    if not any(gpu.mig_enabled for gpu in gpus):
        return
    profiles = sorted({mig.profile for gpu in gpus for mig in gpu.mig_devices})
    unsplit = [gpu.index for gpu in gpus if not gpu.mig_devices]
    if len(profiles) > 1:
        problem = f"the node has MIG devices of {len(profiles)} profiles ({', '.join(profiles)})"
    elif unsplit:
        problem = f"GPU {unsplit[0]} has no MIG devices"
    else:
        return
    raise SetupError(
        f"--mig-strategy single needs every GPU split into MIG devices of one profile, but {problem}; "
        "split them alike, or use mixed"
    )


def _offer(resource: str, assigned: Sequence[Assignment], settings: Settings) -> Offer:
    counts = {assignment.replicas for assignment in assigned}
    if settings.sharing.mps and any(assignment.device.mig_profile for assignment in assigned):
        raise SetupError("sharing.mps cannot share MIG devices; use sharing.timeSlicing")
    if settings.sharing.mps and len(counts) > 1:
        raise SetupError(
            f"sharing.mps must share all of {resource} alike; give each entry's devices a rename of their own"
        )
    if sum(assignment.replicas for assignment in assigned) > MAX_DEVICES:
        raise SetupError(
            f"sharing: {max(counts)} replicas of {len(assigned)} {resource} devices are more than the kubelet "
            f"accepts; the limit is {MAX_DEVICES} in all"
        )
    return Offer(
        resource, {id: assignment.device for assignment in assigned for id in assignment.ids}, shared=any(counts)
    )
