"""The RDMA ports of a simulated node, with the controls that change them."""

from collections.abc import Collection, Mapping, Sequence

import msgspec

from deviceapi.internal.runtime.arguments import check_text
from deviceapi.internal.runtime.text import quote
from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_fake._profile_format import NicProfile, NicValues
from deviceapi_server.driver.rdma.interface import ACTIVE, COUNTERS, DOWN, LINK_DOWNED, Port, name_of

_COUNTERS = [name for names in COUNTERS.values() for name in names]
_CONNECTX_7 = "15b3:1021"


def usual_nics(gpus: int) -> list[NicProfile]:
    """One InfiniBand port beside each GPU. The first card also has a second port, with no cable."""
    nics = [NicProfile(gpu=index, pci_address=f"0000:{0x19 + 3 * index:02x}:00.0") for index in range(gpus)]
    if nics:
        nics.insert(1, NicProfile(gpu=0, pci_address="0000:19:00.1", state="Down"))
    return nics


def ports_of(nics: Sequence[NicProfile], gpus: Sequence[Hardware]) -> list[Port]:
    """Raises ValueError for what the format's types cannot rule out."""
    ports: list[Port] = []
    for index, nic in enumerate(nics):
        if nic.gpu is not None and nic.gpu >= len(gpus):
            raise ValueError(f"NIC {index} is beside GPU {nic.gpu}, which is not one of its GPUs")
        port = Port(
            nic.pci_address or f"0001:{index + 1:02x}:00.0",
            1,
            nic.device or f"mlx5_{index}",
            model=_CONNECTX_7,
            pci_bridges=() if nic.gpu is None else tuple(gpus[nic.gpu].pci_bridges),
            link_layer=nic.link_layer,
            state=nic.state,
            rate_gbps=nic.rate_gbps,
            pcie_width=nic.pcie_width,
            counters=dict.fromkeys(_COUNTERS, 0),
        )
        if any(port.device == other.device or port.pci_address == other.pci_address for other in ports):
            raise ValueError(f"NIC {index} has the device or the pciAddress of another")
        ports.append(port)
    return ports


class SimulatedNetwork:
    """A `Network` whose ports the controls change. A thread reads it meanwhile, so its collections are replaced."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self.ports = {port.device: port for port in ports}
        self._unplugged: frozenset[str] = frozenset()

    def devices(self) -> Sequence[str]:
        return [device for device in self.ports if device not in self._unplugged]

    def ports_of(self, device: str, counted: Collection[str]) -> list[Port]:
        port = self.ports[device]
        is_active = port.state == ACTIVE
        return [
            port._replace(
                physical_state="Polling" if port.state == DOWN else "LinkUp",
                rate_gbps=port.rate_gbps if is_active else 0,
                pcie_width=port.pcie_width if is_active else 0,
                counters=port.counters if name_of(port.pci_address, port.number) in counted else None,
            )
        ]

    def is_given_away(self, pci_address: str) -> bool:
        return False

    def set(self, nic: str, values: Mapping[str, object]) -> None:
        port = self._find(nic)
        fields = {name: value for name, value in values.items() if name not in _COUNTERS}
        if unknown := fields.keys() - set(NicValues.__struct_fields__):
            known = ", ".join((*NicValues.__struct_fields__, *_COUNTERS))
            raise ValueError(f"{quote(min(unknown))} is no field or counter of a port; they are {known}")
        try:
            changes = msgspec.to_builtins(msgspec.convert(fields, NicValues))
            counts = msgspec.convert({name: values[name] for name in values.keys() - fields.keys()}, dict[str, int])
        except msgspec.ValidationError as error:
            raise ValueError(f"{port.device}: {error}") from None
        counters = dict(port.counters or {})
        counters[LINK_DOWNED] += port.state != DOWN and changes.get("state") == DOWN
        self.ports = self.ports | {port.device: port._replace(**changes, counters=counters | counts)}

    def unplug(self, nic: str) -> None:
        self._unplugged |= {self._find(nic).device}

    def plug(self, nic: str) -> None:
        self._unplugged -= {self._find(nic).device}

    def reboot(self) -> None:
        self.ports = {
            device: port._replace(counters=dict.fromkeys(port.counters or (), 0)) for device, port in self.ports.items()
        }

    def _find(self, nic: str) -> Port:
        check_text("nic", nic)
        for port in self.ports.values():
            if nic in (port.device, port.pci_address, name_of(port.pci_address, port.number)):
                return port
        raise ValueError(f"there is no NIC {quote(nic)}; this node has {', '.join(self.ports) or 'none'}")
