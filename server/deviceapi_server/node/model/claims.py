"""DRA's names for the node's devices, which are those of NVIDIA's driver, and how claims count as holders."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from deviceapi.wire.device_v1alpha1 import Allocation, Hardware, MigDevice, PreparedClaim

DRIVER = "gpu.nvidia.com"
SLICE_SIZE = 128
"""The most devices that one ResourceSlice can hold."""

Claimed = tuple[str, str]
"""A claim's NAMESPACE/NAME, and the name of one of its devices."""


def device_name(gpu: Hardware, mig: MigDevice | None = None) -> str:
    """Returns the device's DRA name. It is empty for a MIG device whose placement the driver does not reveal."""
    if mig is None:
        return f"gpu-{gpu.minor_number}"
    if not mig.HasField("profile_id"):
        return ""
    profile = mig.profile.replace(".", "").replace("+", "-").lower()
    # Compute instances that split a GPU instance, such as 1c.3g.20gb, have its profile and placement in common.
    part = f"-ci{mig.compute_instance_id}" if re.match(r"[0-9]+c\.", mig.profile) else ""
    return f"gpu-{gpu.minor_number}-mig-{profile}-{mig.profile_id}-{mig.placement_start}{part}"


def key_of(claim: PreparedClaim) -> str:
    return f"{claim.namespace}/{claim.name}"


def admins_among(claims: Iterable[PreparedClaim], unrecorded: Iterable[Claimed]) -> set[Claimed]:
    """Returns the devices held with admin access. A prepared claim overrides what was learnt of a claim of its name."""
    is_admin = {(key_of(claim), each.name): each.admin_access for claim in claims for each in claim.devices}
    return {each for each in (*is_admin, *unrecorded) if is_admin.get(each, True)}


def without_admins(listed: Iterable[Allocation], admins: Container[Claimed]) -> list[Allocation]:
    """Drops the holders that have admin access, such as monitors. The kubelet lists them like any other."""
    return [held for held in listed if (held.claim, held.device_id.partition("/")[2]) not in admins]


def unlisted_holders(
    gpu_uuid: str, listed: Iterable[Allocation], claims: Iterable[PreparedClaim], pods: Container[tuple[str, str]]
) -> Iterator[Allocation]:
    """Yields the holders that the kubelet omits. `pods` has the namespace and name of each pod that it lists.

    It lists a claim only after Prepare, and never for an init container.
    """
    named = defaultdict[tuple[str, str], set[str]](set)
    for held in listed:
        named[held.claim, held.device_uuid].add(held.pod)
    for claim in claims:
        for device in claim.devices:
            if device.gpu_uuid == gpu_uuid and not device.admin_access:
                users = sorted(claim.pods.items()) or [("", "")]
                if known := named[key_of(claim), device.uuid]:
                    users = [(pod, uid) for pod, uid in users if pod not in known and (claim.namespace, pod) in pods]
                for pod, uid in users:
                    yield Allocation(
                        namespace=claim.namespace if pod else "",
                        pod=pod,
                        pod_uid=uid,
                        device_id=f"{DRIVER}/{device.name}",
                        resource=DRIVER,
                        claim=key_of(claim),
                        device_uuid=device.uuid,
                        is_claim_shared=not uid or uid != claim.owner_uid,
                    )
