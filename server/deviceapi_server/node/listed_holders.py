"""Finds the holders of our GPUs in the kubelet's list of pods."""

import re
from collections.abc import Collection, Iterator

from deviceapi.wire.device_v1alpha1 import Allocation
from deviceapi.wire.pod_resources_v1 import ClaimedDevice, Container, PodList
from deviceapi_server.node.gpu_record import GpuRecord

_NVIDIAS_DRIVER = "gpu.nvidia.com"
_UUID = re.compile(r"(?:GPU|MIG)-[0-9a-f-]{36}")
_OTHER_VENDORS = ("amd.com", "intel.com")


class Owners:
    """Tells which GPU a device is, or is a part of."""

    def __init__(self, records: Collection[GpuRecord]) -> None:
        self._by_uuid = {record.uuid: record.uuid for record in records}
        self._by_uuid |= {mig.uuid: record.uuid for record in records for mig in record.hardware.mig_devices}
        self._minors = {record.uuid: record.hardware.minor_number for record in records}

    def of_device_id(self, id: str) -> str | None:
        uuid, _, _replica = id.partition("::")
        return self._by_uuid.get(uuid)

    def of_claimed(self, device: ClaimedDevice) -> set[str]:
        """Raises ConnectionError for what looks like an NVIDIA GPU, and does not say which."""
        if device.driver == _NVIDIAS_DRIVER and (minor := re.match(r"gpu-(\d+)(-|$)", device.name)):
            return {uuid for uuid, number in self._minors.items() if number == int(minor[1])}
        names = " ".join([device.name, *(each.name for each in device.cdi_devices)])
        if uuids := _UUID.findall(names):
            return {self._by_uuid[uuid] for uuid in uuids if uuid in self._by_uuid}
        if _looks_like_a_gpu(device) and not device.driver.endswith(_OTHER_VENDORS):
            raise ConnectionError(
                f"a pod has claimed {device.name} of the DRA driver {device.driver}, which may be any GPU"
            )
        return set()


def _looks_like_a_gpu(device: ClaimedDevice) -> bool:
    """A network device may be named after the GPU beside it, as gpu0rdma0 is."""
    kinds = [device.driver, *(each.name.partition("=")[0] for each in device.cdi_devices)]
    return any("gpu" in kind.lower() for kind in kinds) or bool(re.fullmatch(r"gpu-?\d+", device.name))


def listed_holders(pods: PodList, owners: Owners) -> dict[str, list[Allocation]]:
    """By the GPU's UUID."""
    holds = {
        (gpu, pod.namespace, pod.name, container.name, id, resource)
        for pod in pods.pods
        for container in pod.containers
        for gpu, id, resource in _devices_of(container, owners)
    }
    found: dict[str, list[Allocation]] = {}
    for gpu, namespace, pod, container, id, resource in sorted(holds):
        found.setdefault(gpu, []).append(
            Allocation(namespace=namespace, pod=pod, container=container, device_id=id, resource=resource)
        )
    return found


def _devices_of(container: Container, owners: Owners) -> Iterator[tuple[str, str, str]]:
    for devices in container.devices:
        if devices.resource_name.startswith("nvidia.com/"):
            yield from (
                (gpu, id, devices.resource_name) for id in devices.device_ids if (gpu := owners.of_device_id(id))
            )
    for device in (device for claim in container.claims for device in claim.devices):
        yield from ((gpu, f"{device.driver}/{device.name}", "") for gpu in owners.of_claimed(device))
