"""The GPUs that one MPS server has open together. None of them can be reset while that server runs."""

from collections.abc import Container, Mapping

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


def withheld_for_burn_ins(
    allocatable: Allocatable | None, records: Mapping[str, GpuRecord], awaiting_a_test: Container[str]
) -> dict[str, str]:
    """Returns why devices take no pods for a test that is stuck, or for a GPU at its gate that MPS shares.

    A pod on any GPU of that group would keep the others from being tested, and so at their gates.
    """
    withheld: dict[str, str] = {}
    for record in records.values():
        if record.uuid in awaiting_a_test:
            why = f"it shares an MPS server with {record.uuid}, which waits for its burn-in"
            withheld |= {each.device.uuid: why for each in mps_group_of(allocatable, record.uuid)}
        if why := record.why_stuck_in_a_test:
            withheld |= dict.fromkeys(record.device_uuids, why)
    return withheld
