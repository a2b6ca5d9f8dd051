"""Polls the node's RDMA ports."""

import contextlib
from collections.abc import Sequence

from deviceapi.clock import Clock
from deviceapi.errors import Unavailable
from deviceapi_server.driver.rdma.interface import Network, Port, name_of
from deviceapi_server.driver.rdma.reader import PATIENCE_SECONDS, PortReader
from deviceapi_server.node.model.nics import Nics, Scan
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Timer, Trigger

STATE_SECONDS = 5.0
COUNTER_SECONDS = 60.0
# A node with no ports only looks for a driver that is loaded late.
_NO_PORTS_SECONDS = 30.0
# Each read that fails can put a line into the kernel's log, and a flood of them overwrites Xids.
_PAUSE_AFTER_A_FAILURE_SECONDS = 30.0
_PAUSE_AFTER_FAILED_COUNTERS_SECONDS = 3600.0


class NicMonitor(Part):
    """Reads each port's state often, and the counters of the fabric's ports once a minute."""

    def __init__(self, network: Network, nics: Nics, clock: Clock) -> None:
        self._network = network
        self._nics = nics
        self._clock = clock
        self.trigger = Trigger()
        self.counter_timer = Timer(self._count_next_time)
        self._counted: set[str] = set()
        """The ports whose counters have been read since the timer last expired."""
        self._counters_paused_until: dict[str, float] = {}
        self._failing: dict[str, tuple[list[Port], float]] = {}
        """By device, its last reading, which failed, and until when that stands."""

    async def refresh(self) -> None:
        """Returns once the ports have been read again, unless a card hangs."""
        self.trigger.fire()
        await self.trigger.wait_until_idle(PATIENCE_SECONDS)

    async def run(self) -> None:
        with PortReader(self._network) as reader, contextlib.ExitStack() as cleanup:
            cleanup.callback(self.counter_timer.cancel)
            while True:
                devices = self._network.devices()
                if has_ports := bool(devices or self._nics.records):
                    self.counter_timer.start(COUNTER_SECONDS)
                    self._nics.record_scan(await self._scan(reader, devices))
                with contextlib.suppress(Unavailable):
                    await self._nics.delete_forgotten()
                await self.trigger.wait(STATE_SECONDS if has_ports else _NO_PORTS_SECONDS)

    def _count_next_time(self) -> None:
        self._counted.clear()

    async def _scan(self, reader: PortReader, devices: Sequence[str]) -> Scan:
        now = self._clock.monotonic()
        self._failing = {name: each for name, each in self._failing.items() if name in devices and now < each[1]}
        due = {name for name in self._nics.checked if self._counters_paused_until.get(name, now) <= now}
        due -= self._counted
        self._counted |= due
        read = await reader.read([device for device in devices if device not in self._failing], due)
        for device, ports in read.items():
            self._note_failures(device, ports, now)
        read |= {device: ports for device, (ports, _) in self._failing.items()}
        ports = [port for device in sorted(read) for port in read[device]]
        absent = {each.nic.spec.pci_address for each in self._nics.records.values()}
        absent -= {port.pci_address for port in ports}
        return Scan(ports, set(devices) - read.keys(), set(filter(self._network.is_given_away, absent)))

    def _note_failures(self, device: str, ports: list[Port], now: float) -> None:
        if ports and all(port.error for port in ports):
            self._failing[device] = ports, now + _PAUSE_AFTER_A_FAILURE_SECONDS
        for port in ports:
            if port.has_failing_counters:
                name = name_of(port.pci_address, port.number)
                self._counters_paused_until[name] = now + _PAUSE_AFTER_FAILED_COUNTERS_SECONDS
