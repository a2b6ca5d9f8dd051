"""The GPUs that one MPS server has open together. None of them can be reset while that server runs."""

from collections.abc import Mapping

from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.assignments import Assignment
from deviceapi_server.node.model.gpu_record import GpuRecord


def mps_group_of(allocatable: Allocatable | None, uuid: str) -> list[Assignment]:
    """Returns every device of the GPU's resource if MPS shares it, and otherwise none."""
    if allocatable is None or not allocatable.settings.sharing.mps:
        return []
    shared = [each for each in allocatable.assignments if each.replicas]
    resources = {each.resource for each in shared if each.gpu.uuid == uuid}
    return [each for each in shared if each.resource in resources]


def withheld_for_releases(allocatable: Allocatable | None, records: Mapping[str, GpuRecord]) -> dict[str, str]:
    """Returns why devices take no pods during a reset. A new client would start an MPS server, which opens them all."""
    return {
        each.device.uuid: f"it shares an MPS server with {record.uuid}, for which the driver is released"
        for record in records.values()
        if record.open_releases
        for each in mps_group_of(allocatable, record.uuid)
    }
