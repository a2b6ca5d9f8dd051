"""Reads RDMA ports from sysfs."""

import contextlib
import errno
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from deviceapi_server.driver.rdma.interface import ACTIVE, COUNTERS, EFA, STATES, Port, card_of, name_of
from deviceapi_server.system.folders import names_in

_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_AMAZON = "1d0f"
_MELLANOX = "15b3"
_MANAGES_NVSWITCHES = b"SMDL=SW_MNG"
_ACTIVE_DEFER = 5
# A card says that it lacks a counter in any of these ways.
_NO_SUCH_COUNTER = (errno.ENOENT, errno.EOPNOTSUPP, errno.ENOSYS)


def host_network(host_root: str | None) -> "SysfsNetwork":
    """Prefers the host's sysfs. A pod's own shows no counters, and no device at all if RDMA is in exclusive mode."""
    for root in (Path(host_root or "/host"), Path("/host-sys")):
        if (root / "sys/class").is_dir():
            return SysfsNetwork(root)
    return SysfsNetwork(Path("/"))


class SysfsNetwork:
    """The `Network` of the machine whose /sys and /proc are under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._devices = root / "sys/class/infiniband"
        self._pci_devices = root / "sys/bus/pci/devices"
        self._nvswitch_managers: dict[str, bool] = {}

    def devices(self) -> Sequence[str]:
        return names_in(self._devices)

    def ports_of(self, device: str, counted: Collection[str]) -> list[Port]:
        """A virtual function has none, since its card's ports stand for it. Nor has a device that is only software."""
        folder = self._devices / device
        function = (folder / "device").resolve()
        if not _PCI_ADDRESS.fullmatch(function.name) or (function / "physfn").is_symlink():
            return []
        vendor, product = (_text_or_empty(function / name).removeprefix("0x") for name in ("vendor", "device"))
        numa_node = _text_or_empty(function / "numa_node")
        card = Port(
            function.name,
            0,
            device,
            model=f"{vendor}:{product}",
            pci_bridges=tuple(filter(_PCI_ADDRESS.fullmatch, function.parts[:-1])),
            numa_node=int(numa_node) if numa_node.isdecimal() else None,
            manages_nvswitches=vendor == _MELLANOX and self._manages_nvswitches(function),
            has_default_route=self._has_default_route(function),
        )
        numbers = (int(name) for name in names_in(folder / "ports") if name.isdecimal())
        return [
            _read_port(card._replace(number=number), folder / f"ports/{number}", function, counted)
            for number in numbers
        ]

    def is_given_away(self, pci_address: str) -> bool:
        with contextlib.suppress(OSError):
            driver = (self._pci_devices / pci_address / "driver").readlink().name
            is_exclusive = _text_or_empty(self._root / "sys/module/ib_core/parameters/netns_mode") == "N"
            return "vfio" in driver or is_exclusive
        return False

    def _manages_nvswitches(self, function: Path) -> bool:
        """Only some of such a card's functions say so in their product data. That is slow to read, and so is kept."""
        card = card_of(function.name)
        if card not in self._nvswitch_managers:
            siblings = (function.with_name(name) for name in names_in(function.parent) if card_of(name) == card)
            physical = (each for each in siblings if not (each / "physfn").is_symlink())
            self._nvswitch_managers[card] = any(_MANAGES_NVSWITCHES in _product_data(each) for each in physical)
        return self._nvswitch_managers[card]

    def _has_default_route(self, function: Path) -> bool:
        interfaces = names_in(function / "net")
        if not interfaces:
            return False
        rows = (line.split() for line in _text_or_empty(self._root / "proc/1/net/route").splitlines()[1:])
        defaults = [(int(row[6]), row[0]) for row in rows if len(row) > 7 and row[1] == row[7] == "00000000"]
        return bool(defaults) and not self._interfaces_under(min(defaults)[1]).isdisjoint(interfaces)

    def _interfaces_under(self, interface: str) -> set[str]:
        """Returns the interface, and those that it is made of if it is a bond, a bridge or a VLAN."""
        names = names_in(self._root / "sys/class/net" / interface)
        lower = (name.removeprefix("lower_") for name in names if name.startswith("lower_"))
        return {interface}.union(*map(self._interfaces_under, lower))


def _read_port(port: Port, folder: Path, function: Path, counted: Collection[str]) -> Port:
    try:
        number = int(_text(folder / "state").partition(":")[0])
        state = ACTIVE if number == _ACTIVE_DEFER else STATES[number]
        port = port._replace(
            link_layer=EFA if port.model.startswith(_AMAZON) else _text(folder / "link_layer"),
            physical_state=_text(folder / "phys_state").partition(":")[2].strip(),
        )
    except OSError as error:
        return port._replace(error=error.strerror or "an unknown error")
    except (ValueError, KeyError):
        return port._replace(error="the kernel gives no known state")
    port = port._replace(state=state)
    if state == ACTIVE:  # A port that is down shows a rate too, which means nothing.
        rate = re.match(r"\d+(\.\d+)?", _text_or_empty(folder / "rate"))
        width = _text_or_empty(function / "current_link_width")
        # Linux shows all ones for a link whose width it cannot read.
        lanes = int(width) if width.isdecimal() and int(width) <= 32 else 0
        port = port._replace(rate_gbps=float(rate[0]) if rate else 0.0, pcie_width=lanes)
    return _with_counters(port, folder) if name_of(port.pci_address, port.number) in counted else port


def _with_counters(port: Port, folder: Path) -> Port:
    """It stops at the first failure, since each one can put a line into the kernel's log."""
    counters = {}
    for subfolder, names in COUNTERS.items():
        for name in names:
            try:
                text = _text(folder / subfolder / name)
            except OSError as error:
                if error.errno not in _NO_SUCH_COUNTER:
                    return port._replace(has_failing_counters=True)
            else:
                if text.isdecimal():  # It may also be "N/A (no PMA)".
                    counters[name] = int(text)
    return port._replace(counters=counters)


def _product_data(function: Path) -> bytes:
    with contextlib.suppress(OSError):
        return (function / "vpd").read_bytes()
    return b""


def _text(path: Path) -> str:
    return path.read_text("ascii", errors="replace").strip()


def _text_or_empty(path: Path) -> str:
    with contextlib.suppress(OSError):
        return _text(path)
    return ""
