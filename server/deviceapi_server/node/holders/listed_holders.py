"""Finds the holders of our GPUs in the kubelet's list of pods."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from deviceapi.wire.device_v1alpha1 import Allocation
from deviceapi.wire.pod_resources_v1 import ClaimedDevice, Container, PodList
from deviceapi_server.config.settings import AUXILIARY_NAMES
from deviceapi_server.node.model.claims import DRIVER, Claimed, device_name
from deviceapi_server.node.model.gpu_record import GpuRecord

_UUID = re.compile(r"(?:GPU|MIG)-[0-9a-f-]{36}")
_OTHER_VENDORS = ("amd.com", "intel.com")


class Owners:
    """Maps a device that the kubelet names to the GPU that it is, or is a part of."""

    def __init__(self, records: Collection[GpuRecord]) -> None:
        self._by_uuid = {record.uuid: record.uuid for record in records}
        self._by_uuid |= {mig.uuid: record.uuid for record in records for mig in record.hardware.mig_devices}
        self._minors = {record.uuid: record.hardware.minor_number for record in records}
        self._migs = {
            (record.uuid, device_name(record.hardware, mig)): mig.uuid
            for record in records
            for mig in record.hardware.mig_devices
        }

    def of_device_id(self, id: str) -> str | None:
        uuid, _, _replica = id.partition("::")
        return self._by_uuid.get(uuid)

    def of_claimed(self, device: ClaimedDevice) -> set[tuple[str, str]]:
        """Returns the (GPU UUID, device UUID) pairs of a DRA device.

        Raises ConnectionError for a device that may be an NVIDIA GPU but cannot be identified, since the holders are
        then unknown.
        """
        minor = re.match(r"gpu-(\d+)(-|$)", device.name)
        if device.driver == DRIVER and minor:
            gpus = (uuid for uuid, number in self._minors.items() if number == int(minor[1]))
            return {(uuid, self._migs.get((uuid, device.name), uuid)) for uuid in gpus}
        if device.driver == DRIVER and device.name.partition("-")[0] in AUXILIARY_NAMES:
            return set()
        names = " ".join([device.name, *(cdi.name for cdi in device.cdi_devices)])
        if uuids := _UUID.findall(names):
            return {(self._by_uuid[uuid], uuid) for uuid in uuids if uuid in self._by_uuid}
        if _looks_like_a_gpu(device) and not device.driver.endswith(_OTHER_VENDORS):
            raise ConnectionError(
                f"a pod has claimed {device.name} of the DRA driver {device.driver}, which may be any GPU"
            )
        return set()


def _looks_like_a_gpu(device: ClaimedDevice) -> bool:
    """Guesses whether another driver's device is a GPU. A NIC that is named after a GPU, like gpu0rdma0, is not."""
    kinds = [device.driver, *(cdi.name.partition("=")[0] for cdi in device.cdi_devices)]
    return any("gpu" in kind.lower() for kind in kinds) or bool(re.fullmatch(r"gpu-?\d+", device.name))


class _Hold(NamedTuple):
    """One device that a container holds, and the UUID of its GPU."""

    gpu: str
    device_id: str
    resource: str
    claim: str = ""
    device_uuid: str = ""


def listed_holders(pods: PodList, owners: Owners) -> dict[str, list[Allocation]]:
    """Returns the containers that hold each GPU, by the GPU's UUID."""
    holds = {
        (pod.namespace, pod.name, container.name, hold)
        for pod in pods.pods
        for container in pod.containers
        for hold in _holds_of(container, owners)
    }
    found: dict[str, list[Allocation]] = {}
    for namespace, pod, container, hold in sorted(holds):
        held = Allocation(namespace=namespace, pod=pod, container=container, device_id=hold.device_id)
        held.resource = hold.resource
        held.claim = hold.claim
        held.device_uuid = hold.device_uuid
        found.setdefault(hold.gpu, []).append(held)
    return found


def claimed_in(pods: PodList) -> frozenset[Claimed]:
    """Returns the claim's key and the device's name for every listed device of our DRA driver."""
    claims = (claim for pod in pods.pods for container in pod.containers for claim in container.claims)
    return frozenset(
        (f"{claim.namespace}/{claim.name}", device.name)
        for claim in claims
        for device in claim.devices
        if device.driver == DRIVER
    )


def _holds_of(container: Container, owners: Owners) -> Iterator[_Hold]:
    for devices in container.devices:
        if devices.resource_name.startswith("nvidia.com/"):
            for id in devices.device_ids:
                if gpu := owners.of_device_id(id):
                    yield _Hold(gpu, id, devices.resource_name)
    for claim in container.claims:
        for device in claim.devices:
            for gpu, uuid in owners.of_claimed(device):
                yield _Hold(
                    gpu, f"{device.driver}/{device.name}", device.driver, f"{claim.namespace}/{claim.name}", uuid
                )
