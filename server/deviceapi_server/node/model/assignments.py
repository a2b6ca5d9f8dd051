"""Decides under which one resource each device is offered, and as how many replicas."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from deviceapi.internal.runtime.text import quote
from deviceapi.internal.vocabulary import device_of, replica_of
from deviceapi.wire.device_v1alpha1 import Allocation
from deviceapi_server.config.settings import Settings
from deviceapi_server.config.sharing import SharingRule
from deviceapi_server.node.model.claims import DRIVER
from deviceapi_server.node.model.devices import Device, KnownGpu, devices_of

GPU_RESOURCE = "nvidia.com/gpu"


class Assignment(NamedTuple):
    """One device, with the resource under which the kubelet is offered it."""

    device: Device
    gpu: KnownGpu
    name: str
    """The name of its resource before sharing renames it."""
    resource: str
    replicas: int = 0
    """0 if it is not shared."""

    @property
    def ids(self) -> list[str]:
        return [f"{self.device.uuid}::{replica}" for replica in range(self.replicas)] or [self.device.uuid]


def is_excluded(gpu: KnownGpu, settings: Settings) -> bool:
    return not _names_of(gpu).isdisjoint(settings.excluded_gpus)


def assign(gpus: Iterable[KnownGpu], settings: Settings) -> list[Assignment]:
    """Returns the assignments in the GPUs' order. Of the rules that match a device, the first counts."""
    assigned = []
    for gpu in gpus:
        if is_excluded(gpu, settings):
            continue
        for device in devices_of([gpu], settings.mig_offering):
            name = _name_for(device, gpu, settings)
            assigned.append(Assignment(device, gpu, name, DRIVER if settings.dra else name))
    for rule in settings.sharing.rules:
        chosen = {each.device for each in _chosen(rule, [each for each in assigned if not each.replicas])}
        resource = DRIVER if settings.dra else rule.offered_as
        assigned = [
            each._replace(resource=resource, replicas=rule.replicas) if each.device in chosen else each
            for each in assigned
        ]
    return assigned


def unmatched(gpus: Sequence[KnownGpu], assigned: Sequence[Assignment], settings: Settings) -> Iterator[str]:
    """Describes the settings that match nothing here. That is no error: one file may serve several kinds of node."""
    for name in settings.excluded_gpus:
        if not any(name in _names_of(gpu) for gpu in gpus):
            yield f"--exclude-gpus names {name}, which this node does not have"
    products = sorted({each.gpu.hardware.product_name for each in assigned if not each.device.mig_profile})
    profiles = sorted({each.device.mig_profile for each in assigned} - {""})
    for key, rules, texts in (("gpus", settings.naming.gpus, products), ("mig", settings.naming.mig, profiles)):
        for rule in (rule for rule in rules if not any(map(rule.matches, texts))):
            yield f"resources.{key}: {quote(rule.pattern)} matches nothing; this node has {', '.join(texts) or 'none'}"
    left = list(assigned)
    for sharing in settings.sharing.rules:
        chosen = _chosen(sharing, left)
        left = [each for each in left if each not in chosen]
        yield from _what_sharing_lacks(sharing, chosen, any(each.name == sharing.resource for each in assigned))


def _what_sharing_lacks(rule: SharingRule, chosen: Sequence[Assignment], has_the_resource: bool) -> Iterator[str]:
    if not has_the_resource:
        yield f"sharing names {rule.resource}, which this node does not have"
    elif isinstance(rule.devices, tuple):
        for name in (name for name in rule.devices if not any(name in _selectors_of(each) for each in chosen)):
            yield f"sharing names the device {name}, which is none of {rule.resource}, or is shared by an earlier entry"
    elif len(chosen) < (rule.devices or 1):
        yield f"sharing asks for {rule.devices or 'all'} of {rule.resource}, and {len(chosen)} are left to share"


def held_otherwise(assigned: Sequence[Assignment], holders: Iterable[Allocation], gpu_uuid: str) -> dict[str, str]:
    """Returns why each of a GPU's devices is withheld, if a pod holds it under a resource or ID of earlier settings.

    The kubelet keeps its accounts by resource and ID, so it would give such a device to a second pod.
    """
    withheld = {}
    ids = {each.device.uuid: set(each.ids) for each in assigned}
    # A claim on a MIG device that cannot be identified may overlap any of them.
    uuids = ((held, gpu_uuid if held.claim and not held.device_uuid else device_of(held)) for held in holders)
    forms = {(held.resource, uuid, bool(replica_of(held)), _is_among(held, ids.get(uuid, ()))) for held, uuid in uuids}
    for resource, uuid, is_replica, is_still_offered in forms:
        for each in assigned:
            overlaps = uuid in (each.device.uuid, gpu_uuid) or (
                each.device.uuid == gpu_uuid and uuid.startswith("MIG-")
            )
            if overlaps and not (uuid == each.device.uuid and is_still_offered and resource in ("", each.resource)):
                form = "a replica of " if is_replica else ""
                withheld[each.device.uuid] = (
                    f"a pod holds it as {form}{resource or 'a device'}, from before the settings changed"
                )
    return withheld


def _is_among(held: Allocation, ids: Container[str]) -> bool:
    replica = replica_of(held)
    return (f"{device_of(held)}::{replica}" if replica else device_of(held)) in ids


def _name_for(device: Device, gpu: KnownGpu, settings: Settings) -> str:
    rules = settings.naming.mig if device.mig_profile else settings.naming.gpus
    if rule := next((rule for rule in rules if rule.matches(device.mig_profile or gpu.hardware.product_name)), None):
        return rule.resource
    if device.mig_profile and settings.mig_offering == "mixed":
        return f"nvidia.com/mig-{device.mig_profile.replace('+', '.')}"
    return GPU_RESOURCE


def _chosen(rule: SharingRule, assigned: Sequence[Assignment]) -> list[Assignment]:
    named = [each for each in assigned if each.name == rule.resource]
    if isinstance(rule.devices, tuple):
        return [each for each in named if not _selectors_of(each).isdisjoint(rule.devices)]
    return named[: rule.devices]


def _names_of(gpu: KnownGpu) -> set[str]:
    return {str(gpu.hardware.index), gpu.uuid.lower(), gpu.hardware.pci_address}


def _selectors_of(each: Assignment) -> set[str]:
    """Returns the names that select the device. A GPU's name selects all of its MIG devices."""
    return _names_of(each.gpu) | {each.device.index, each.device.uuid.lower()}
