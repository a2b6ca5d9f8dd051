"""The metrics of network ports."""

from collections.abc import Iterator, Sequence

from deviceapi_server.driver.rdma.interface import ACTIVE
from deviceapi_server.node.model.nic_record import NicRecord
from deviceapi_server.system.parts import Statistic

_NIC = ("node", "nic", "device")


def nic_statistics(node: str, records: Sequence[NicRecord]) -> Iterator[Statistic]:
    labelled = [((node, each.nic.metadata.name, each.nic.status.device), each) for each in records]
    yield Statistic(
        "nic_active",
        "Whether a network port is active",
        (*_NIC, "role", "link_layer"),
        {
            (*nic, each.nic.status.role, each.nic.status.link_layer): each.nic.status.state == ACTIVE
            for nic, each in labelled
        },
    )
    yield Statistic(
        "nic_rate_bytes_per_second",
        "The rate of its link, which is 0 unless it is active",
        _NIC,
        {nic: each.nic.status.rate_gbps * 1e9 / 8 for nic, each in labelled},
    )
    yield Statistic(
        "nic_problem",
        "1 for each check that counts against it",
        (*_NIC, "reason"),
        {(*nic, problem.reason): 1 for nic, each in labelled for problem in each.nic.status.problems},
    )
    yield Statistic(
        "nic_counter",
        "Its counters, by their names in sysfs, as of the last minute",
        (*_NIC, "counter"),
        {(*nic, name): value for nic, each in labelled for name, value in each.counters.latest.items()},
        is_counter=True,
    )
