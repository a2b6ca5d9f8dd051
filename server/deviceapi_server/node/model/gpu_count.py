"""Checks that every GPU that the machine has is being served."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from deviceapi_server.node.model.gpu_record import GpuRecord


class Census(NamedTuple):
    """How many GPUs NVML and the PCI bus showed at the last discovery."""

    listed_by_nvml: int
    on_the_bus: Sequence[str] | None
    unreadable: Sequence[str]
    """What NVML said of each GPU that it could not read."""


def count_problem(census: Census, records: Collection[GpuRecord], expected: int | None) -> str:
    """Says which GPUs are unaccounted for, or returns an empty string.

    A GPU that is served as faulty counts as accounted for, since its object says what is wrong.
    """
    bus = census.on_the_bus or ()
    if expected is not None:
        if len(records) >= expected:
            return ""
        shown = f"--expected-gpus is {expected}"
    else:
        # A GPU that was removed from the machine must not make up for one that is there and cannot be read.
        accounted = [record for record in records if not record.probe.missing or record.hardware.pci_address in bus]
        if len(accounted) >= max(census.listed_by_nvml, len(bus)):
            return ""
        shown = f"NVML lists {census.listed_by_nvml}"
        if census.on_the_bus is not None:
            shown += f" and the PCI bus has {len(bus)}"
    served = {record.hardware.pci_address for record in records}
    causes = [*census.unreadable, *(f"nothing is served at {address}" for address in bus if address not in served)]
    remedy = "See the kernel's log, or say how many there should be with --expected-gpus"
    return "; ".join([f"{len(records)} GPUs are served, but {shown}", *causes]) + f". {remedy}"
