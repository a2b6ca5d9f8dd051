"""Works out what each network port is for, which GPUs it serves, and which ports should be alike."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import median_low

from deviceapi.wire.device_v1alpha1 import Hardware, Nic
from deviceapi_server.driver.rdma.interface import ETHERNET, Port, card_of

_LEAST_FABRIC_GBPS = 100
_LEAST_SIBLINGS = 2


def near_gpus(port: Port, gpus: Mapping[str, Hardware]) -> list[str]:
    """Returns the GPUs under the lowest PCIe switch that the port shares with any."""
    shared = {uuid: len(set(port.pci_bridges).intersection(gpu.pci_bridges)) for uuid, gpu in gpus.items()}
    most = max(shared.values(), default=0)
    return sorted(uuid for uuid, depth in shared.items() if depth == most > 0)


def is_fabric(nic: Nic, port: Port, others: Collection[Nic]) -> bool:
    """Whether a port is meant for jobs' traffic. One that has never been up may be, for all that can be told."""
    if port.manages_nvswitches:
        return False
    if not nic.status.history.has_been_up:
        return True
    if port.link_layer != ETHERNET:
        return True
    if port.has_default_route:
        return False
    if not _is_fast_ethernet(nic):
        return _fills_a_gap(nic, others)
    if nic.status.near_gpus:
        return True
    if any(_is_plainly_fabric(other) for other in others):
        return False
    # With one card, the node's own traffic must use it too.
    return any(_is_fast_ethernet(other) and _card(other) != _card(nic) for other in others)


def _fills_a_gap(slow: Nic, others: Collection[Nic]) -> bool:
    """Whether a slow port is the only one of its GPU, where like ports of other GPUs are fast."""
    paired = [other for other in others if _is_fast_ethernet(other) and other.status.near_gpus]
    served = {uuid for other in paired for uuid in other.status.near_gpus}
    siblings = sum(other.status.model == slow.status.model for other in paired)
    return not served.issuperset(slow.status.near_gpus) and siblings >= _LEAST_SIBLINGS


def _is_fast_ethernet(nic: Nic) -> bool:
    return nic.status.link_layer == ETHERNET and nic.status.history.best_rate_gbps >= _LEAST_FABRIC_GBPS


def _is_plainly_fabric(nic: Nic) -> bool:
    return is_used_fabric(nic) and is_easy_to_tell(nic)


def is_easy_to_tell(nic: Nic) -> bool:
    """Whether the port's role can be told without looking at the others."""
    return bool(nic.status.link_layer != ETHERNET or nic.status.near_gpus)


def is_used_fabric(nic: Nic) -> bool:
    return nic.status.history.is_fabric and nic.status.history.has_been_up


def has_fabric_beside_gpus(nics: Collection[Nic]) -> bool:
    """If not, every GPU uses every port of the fabric."""
    return any(nic.status.near_gpus and is_used_fabric(nic) for nic in nics)


def below_siblings(nics: Collection[Nic]) -> dict[str, str]:
    """Finds the cards that were bad before the server first saw them, and says how, by the name of one port of each.

    Cards are compared rather than ports, since a card's second port often has no cable. Where the fabric is beside the
    GPUs, the other cards may be for storage, and slower or unused by design.
    """
    has_pairs = has_fabric_beside_gpus(nics)
    groups = defaultdict[object, defaultdict[str, list[Nic]]](lambda: defaultdict(list))
    for nic in sorted(nics, key=lambda nic: nic.metadata.name):
        status = nic.status
        if status.history.is_fabric and (status.near_gpus or not has_pairs):
            groups[status.model, status.link_layer][_card(nic)].append(nic)
    return dict(found for cards in groups.values() for found in _compare(list(cards.values())))


def _compare(cards: Sequence[Sequence[Nic]]) -> Iterator[tuple[str, str]]:
    """The lower median of the cards is what more than half of them reach."""
    best = [
        max(ports, key=lambda nic: (nic.status.history.has_been_up, nic.status.history.best_rate_gbps))
        for ports in cards
    ]
    if len(best) <= _LEAST_SIBLINGS:
        return
    are_most_up = median_low(nic.status.history.has_been_up for nic in best)
    usual_rate = median_low(nic.status.history.best_rate_gbps for nic in best)
    usual_width = median_low(nic.status.history.best_pcie_width for nic in best)
    for nic in best:
        history = nic.status.history
        if history.accepted:
            continue
        if are_most_up and not history.has_been_up:
            yield nic.metadata.name, "has never been up, though most like cards have"
        elif 0 < history.best_rate_gbps < usual_rate:
            yield nic.metadata.name, f"has {history.best_rate_gbps:g} Gb/s where most like cards have {usual_rate:g}"
        elif 0 < history.best_pcie_width < usual_width:
            yield (
                nic.metadata.name,
                f"has {history.best_pcie_width} PCIe lanes where most like cards have {usual_width}",
            )


def _card(nic: Nic) -> str:
    return card_of(nic.spec.pci_address)
