"""The interface between the server and the machine's RDMA ports, real or simulated."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

ACTIVE = "Active"
DOWN = "Down"
STATES = {1: DOWN, 2: "Init", 3: "Armed", 4: ACTIVE}
"""By the kernel's numbers."""
ETHERNET = "Ethernet"
EFA = "EFA"

LINK_DOWNED = "link_downed"
COUNTERS = {
    "counters": (
        LINK_DOWNED,
        "link_error_recovery",
        "symbol_error",
        "port_rcv_errors",
        "local_link_integrity_errors",
        "excessive_buffer_overrun_errors",
        "port_xmit_discards",
        "port_xmit_wait",
        "port_rcv_data",
        "port_xmit_data",
    ),
    "hw_counters": (
        "rnr_nak_retry_err",
        "local_ack_timeout_err",
        "packet_seq_err",
        "out_of_buffer",
        # The rest are EFA's.
        "rx_bytes",
        "tx_bytes",
        "rx_drops",
        "rdma_read_wr_err",
        "unresponsive_remote_events",
        "retrans_timeout_events",
    ),
}
"""The counters that are read, by their folder. Reading one is a command to the card's firmware, so they are few."""


class Port(NamedTuple):
    """One port, as it is now."""

    pci_address: str
    number: int
    device: str
    model: str = ""
    pci_bridges: tuple[str, ...] = ()
    numa_node: int | None = None
    manages_nvswitches: bool = False
    has_default_route: bool = False
    link_layer: str = ""
    state: str = ""
    physical_state: str = ""
    rate_gbps: float = 0.0
    pcie_width: int = 0
    error: str = ""
    """Why it cannot be read. Its state is then empty."""
    counters: Mapping[str, int] | None = None
    """It is None unless they were asked for. One that the card lacks is left out."""
    has_failing_counters: bool = False


class Network(Protocol):
    """What the server needs to know of RDMA devices. Only `ports_of` asks a card's firmware, and so may block."""

    def devices(self) -> Sequence[str]:
        """Returns the kernel's names of the devices."""

    def ports_of(self, device: str, counted: Collection[str]) -> list[Port]:
        """Reads a device's ports, with the counters of those whose names are in `counted`."""

    def is_given_away(self, pci_address: str) -> bool:
        """Whether a card that has no device may be out of sight only because a pod or a virtual machine has it."""


def name_of(pci_address: str, number: int) -> str:
    """Returns the name of a port's Nic, which is a DNS label, such as 0000-19-00-0-p1."""
    return f"{pci_address.replace(':', '-').replace('.', '-')}-p{number}"


def card_of(pci_address: str) -> str:
    """Returns the address without its function, which the ports of one card share."""
    return pci_address.rpartition(".")[0]
