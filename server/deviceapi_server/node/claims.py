"""DRA's names for the node's devices, which are those of NVIDIA's driver, and how claims count as holders."""

from collections.abc import Iterable, Iterator

from deviceapi.wire.device_v1alpha1 import Allocation, Hardware, MigDevice, PreparedClaim

DRIVER = "gpu.nvidia.com"


def device_name(gpu: Hardware, mig: MigDevice | None = None) -> str:
    """Empty for a MIG device whose placement the driver keeps from us."""
    if mig is None:
        return f"gpu-{gpu.minor_number}"
    if not mig.HasField("profile_id"):
        return ""
    profile = mig.profile.replace(".", "").replace("+", "-").lower()
    return f"gpu-{gpu.minor_number}-mig-{profile}-{mig.profile_id}-{mig.placement_start}"


def key_of(claim: PreparedClaim) -> str:
    return f"{claim.namespace}/{claim.name}"


def without_admins(listed: Iterable[Allocation], claims: Iterable[PreparedClaim]) -> list[Allocation]:
    """The kubelet lists a monitor's claim like any other."""
    admins = {(key_of(claim), each.uuid) for claim in claims for each in claim.devices if each.admin_access}
    return [held for held in listed if (held.claim, held.device_uuid) not in admins]


def unlisted_holders(
    gpu_uuid: str, listed: Iterable[Allocation], claims: Iterable[PreparedClaim]
) -> Iterator[Allocation]:
    """The kubelet lists a claim only after Prepare, and never for an init container."""
    named = {(held.claim, held.device_uuid) for held in listed}
    for claim in claims:
        for device in claim.devices:
            if device.gpu_uuid == gpu_uuid and not device.admin_access and (key_of(claim), device.uuid) not in named:
                for pod in claim.pods or [""]:
                    yield Allocation(
                        namespace=claim.namespace if pod else "",
                        pod=pod,
                        device_id=f"{DRIVER}/{device.name}",
                        resource=DRIVER,
                        claim=key_of(claim),
                        device_uuid=device.uuid,
                    )
