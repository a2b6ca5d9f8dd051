"""Finds the holders of our GPUs in the kubelet's list of pods."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from deviceapi.internal.vocabulary import SHARE_INFIX
from deviceapi.wire.device_v1alpha1 import Allocation, Hardware, PreparedClaim
from deviceapi.wire.pod_resources_v1 import ClaimedDevice, Container, PodList
from deviceapi_server.config.settings import AUXILIARY_NAMES
from deviceapi_server.node.model.claims import DRIVER, Claimed, device_name, key_of
from deviceapi_server.node.model.gpu_record import GpuRecord

_UUID = re.compile(r"(?:GPU|MIG)-[0-9a-f-]{36}")
_OTHER_VENDORS = ("amd.com", "intel.com")


class Owners:
    """Maps a device that the kubelet names to the GPU that it is, or is a part of."""

    def __init__(self, records: Collection[GpuRecord], prepared: Collection[PreparedClaim]) -> None:
        """Of two prepared claims with one name, the later counts."""
        self._claims = {key_of(claim): claim for claim in prepared}
        self._records = list(records)
        self._by_uuid = {record.uuid: record.uuid for record in records}
        self._by_uuid |= {mig.uuid: record.uuid for record in records for mig in record.hardware.mig_devices}
        self._prepared = {
            (key_of(claim), device.name): device for claim in prepared for device in claim.devices if device.uuid
        }

    def of_device_id(self, id: str) -> str | None:
        uuid, _, _replica = id.partition("::")
        return self._by_uuid.get(uuid)

    def pod_uid(self, claim: str, pod: str) -> str:
        """Returns the UID of a pod that owns its claim, or "". A namesake can join any other claim with no Prepare."""
        prepared = self._claims.get(claim, PreparedClaim())
        return prepared.owner_uid if prepared.pods.get(pod) == prepared.owner_uid else ""

    def of_claimed(self, claim: str, device: ClaimedDevice) -> set[tuple[str, str]]:
        """Returns the (GPU UUID, device UUID) pairs of a DRA device. An unidentified MIG device has an empty UUID.

        Raises ConnectionError for a device that may be an NVIDIA GPU but cannot be identified, since the holders are
        then unknown.
        """
        if device.driver == DRIVER and (prepared := self._prepared.get((claim, device.name))):
            return {(prepared.gpu_uuid, prepared.uuid)}
        if device.driver == DRIVER and (minor := re.match(r"gpu-(\d+)(-|$)", device.name)):
            gpu = self._gpu_with_minor(int(minor[1]), claim, device)
            return {(gpu.uuid, _device_named(device.name.partition(SHARE_INFIX)[0], gpu))} if gpu else set()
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

    def _gpu_with_minor(self, minor: int, claim: str, device: ClaimedDevice) -> GpuRecord | None:
        """Returns the GPU that has this minor number now. A GPU that has gone stays on record with its last one."""

        def evidence(gpu: GpuRecord) -> tuple[bool, ...]:
            hold = claim, f"{DRIVER}/{device.name}"
            had_the_claim = any((held.claim, held.device_id) == hold for held in gpu.allocations)
            return gpu.is_present, not gpu.probe.missing, had_the_claim, gpu.is_described

        gpus = sorted((gpu for gpu in self._records if gpu.hardware.minor_number == minor), key=evidence, reverse=True)
        if len(gpus) > 1 and evidence(gpus[0]) == evidence(gpus[1]):
            raise ConnectionError(f"a pod has claimed {device.name}, which may be {gpus[0].uuid} or {gpus[1].uuid}")
        return gpus[0] if gpus else None


def _device_named(name: str, gpu: GpuRecord) -> str:
    """Returns the UUID of the GPU, or of its MIG device with this name. It is empty if that cannot be told."""
    if "-mig-" not in name:
        return gpu.uuid
    uuids = [uuid for uuid, names in _mig_names(gpu.hardware) if name in names]
    return uuids[0] if len(uuids) == 1 else ""


def _mig_names(gpu: Hardware) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yields each MIG device's UUID, with its name and the one that earlier versions of NVIDIA's driver give it."""
    for mig in gpu.mig_devices:
        if name := device_name(gpu, mig):
            earlier = f"{device_name(gpu)}-mig-{mig.profile_id}-{mig.placement_start}-{mig.placement_size}"
            yield mig.uuid, (name, earlier)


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
        held.pod_uid = owners.pod_uid(hold.claim, pod) if hold.claim else ""
        held.is_claim_shared = bool(hold.claim) and not held.pod_uid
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
        key = f"{claim.namespace}/{claim.name}"
        for device in claim.devices:
            for gpu, uuid in owners.of_claimed(key, device):
                yield _Hold(gpu, f"{device.driver}/{device.name}", device.driver, key, uuid)
