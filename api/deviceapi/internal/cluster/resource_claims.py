"""Reads a DRA ResourceClaim, and the devices that the scheduler has allocated to it."""

import msgspec

from deviceapi.errors import Invalid
from deviceapi.internal.cluster.connection import Cluster, Document


class AllocationResult(msgspec.Struct, rename="camel", frozen=True):
    """One device that the scheduler allocated to a claim."""

    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False

    @property
    def main_request(self) -> str:
        """The request's name without any subrequest, which the kubelet does not know about."""
        return self.request.partition("/")[0]


async def get_claim(cluster: Cluster, namespace: str, name: str, *, timeout: float) -> Document:
    return await cluster.get(f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}", timeout=timeout)


def allocation_results(claim: Document) -> list[AllocationResult]:
    """Returns the claim's devices of every driver, or none if it is not allocated. Raises Invalid."""
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])
    try:
        return msgspec.convert(results, list[AllocationResult])
    except msgspec.ValidationError as error:
        raise Invalid(f"the claim cannot be read: {error}") from None
