"""Owns the records of the node's network ports, and passes their changes on to the store and to the GPUs."""

import contextlib
import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.errors import FailedPrecondition, NotFound
from deviceapi.internal.vocabulary import NIC_MISSING
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import NIC_KIND, Nic
from deviceapi_server.api.objects import Objects
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.kernel_log import Report
from deviceapi_server.driver.rdma.interface import ACTIVE, Port, name_of
from deviceapi_server.node.health.checks import Moment
from deviceapi_server.node.model import nic_layout
from deviceapi_server.node.model.gpu_record import HealthNote
from deviceapi_server.node.model.gpu_status import NicEffects
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.nic_record import NicRecord
from deviceapi_server.node.model.nic_statistics import nic_statistics
from deviceapi_server.node.model.publisher import Publisher
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part, Statistic

_BAD_PORT_WRITE_SECONDS = 60.0
_NO_ANSWER = "its firmware does not answer"


class Scan(NamedTuple):
    """One poll of the machine's ports."""

    ports: Sequence[Port]
    silent_devices: Collection[str]
    given_away: Collection[str]
    """The PCI addresses of the known cards that a pod or a virtual machine may have."""


class Nics(Part):
    """The counterpart of the `Inventory` for network ports."""

    def __init__(
        self,
        store: Store,
        publisher: Publisher,
        inventory: Inventory,
        settings: Callable[[], Settings],
        boot_id: str,
        clock: Clock,
    ) -> None:
        self._publisher = publisher
        self._inventory = inventory
        self._settings = settings
        self._boot_id = boot_id
        self._clock = clock
        self._objects = Objects(NIC_KIND, store, clock, trusted=True)
        self.records = {nic.metadata.name: NicRecord(nic, boot_id) for nic in self._objects.list()}
        self._published: dict[str, tuple[Nic, float]] = {}
        self._last_inputs: object = None
        self._never_read: list[str] = []
        self._tell_the_gpus()

    def problems(self) -> dict[str, str]:
        """A node with no ports has no such check."""
        problems = [trouble for record in self._in_order() if (trouble := record.trouble)]
        problems += (f"{device} has never been read: {_NO_ANSWER}" for device in self._never_read)
        return {"nics": "; ".join(problems)} if self.records or problems else {}

    def statistics(self) -> Iterator[Statistic]:
        return nic_statistics(self._settings().node, self._in_order())

    @property
    def checked(self) -> list[str]:
        """The names of the ports of the fabric. Reading the others' counters can flood the kernel's log."""
        return [name for name, record in self.records.items() if nic_layout.is_used_fabric(record.nic)]

    def record_scan(self, scan: Scan) -> None:
        inputs = scan, self._inventory.view.gpus, self._settings().checks
        if inputs == self._last_inputs and all(each.is_quiet for each in self.records.values()):
            return
        self._last_inputs = inputs
        ports = {name_of(port.pci_address, port.number): port for port in scan.ports}
        self._take_ports(ports)
        for name in self.records.keys() - ports.keys():
            self._take_absence(name, scan)
        self._never_read = sorted(set(scan.silent_devices) - {each.nic.status.device for each in self.records.values()})
        self._judge()

    def record_line(self, report: Report, seconds_ago: float) -> None:
        """Takes the kernel's line about a card's firmware or heat."""
        concerned = [each for each in self.records.values() if each.nic.spec.pci_address == report.address]
        for record in concerned:
            record.take_line(report, self._clock.monotonic() - seconds_ago)
        if concerned and self._last_inputs:
            self._judge()

    async def accept(self, key: ObjectKey) -> Nic:
        """Returns once the change is on disk. A port that has vanished is removed."""
        stored: Nic = self._objects.get(key)
        record = self.records.get(key.name)
        if record and record.read_error:
            raise FailedPrecondition(f"{record.title} cannot be read, so its present state is not known")
        if record and record.nic.status.state not in ("", NIC_MISSING):
            record.accept()
        else:
            self._forget(key.name)
        self._judge()
        await self._publisher.flush()
        await self.delete_forgotten()
        return self._objects.find(key) or stored

    async def delete_forgotten(self) -> None:
        for key in self._objects.keys() - set(map(ObjectKey, self.records)):
            with contextlib.suppress(NotFound):
                await self._objects.delete(key)

    def _take_ports(self, ports: Mapping[str, Port]) -> None:
        for name, port in ports.items():
            if name not in self.records:
                self.records[name] = NicRecord.of(port, self._boot_id)
            record = self.records[name]
            if port.state == ACTIVE and not record.nic.status.history.has_been_up:
                self._forget_its_old_address(port, ports)
            record.take_port(port, self._gpus_near(port), self._clock.monotonic())
        nics = [record.nic for record in self.records.values()]
        # Some go last, since their role depends on the others'.
        for name, port in sorted(
            ports.items(), key=lambda each: not nic_layout.is_easy_to_tell(self.records[each[0]].nic)
        ):
            nic = self.records[name].nic
            # A port that is down has lost its routes, so it keeps the role that it had.
            if port.state == ACTIVE or (port.state and not nic.status.history.has_been_up):
                nic.status.history.is_fabric = nic_layout.is_fabric(nic, port, nics)

    def _gpus_near(self, port: Port) -> list[str]:
        """A port whose only GPU is lost still names it, and so keeps its role."""
        records = self._inventory.records
        known = {uuid: record.hardware for uuid, record in records.items()}
        present = {uuid: hardware for uuid, hardware in known.items() if not records[uuid].probe.missing}
        return nic_layout.near_gpus(port, present) or nic_layout.near_gpus(port, known)

    def _forget_its_old_address(self, new: Port, present: Collection[str]) -> None:
        """A virtual machine may get other PCI addresses at each boot, so a new port stands in for a like old one."""
        alike = [
            record.nic
            for name, record in self.records.items()
            if name not in present and record.is_from_an_earlier_boot and record.is_like(new)
        ]
        if alike:
            self._forget(min(alike, key=lambda nic: nic.status.device != new.device).metadata.name)

    def _take_absence(self, name: str, scan: Scan) -> None:
        record = self.records[name]
        history = record.nic.status.history
        # Its driver may be late. If it were forgotten meanwhile, it would return as new, and stand in for a dead port.
        may_come_late = record.is_from_an_earlier_boot and history.has_been_up
        if record.nic.status.device in scan.silent_devices:
            record.take_no_answer(_NO_ANSWER)
        elif nic_layout.is_used_fabric(record.nic) or history.accepted or may_come_late:
            record.take_absence(self._clock.monotonic(), is_given_away=record.nic.spec.pci_address in scan.given_away)
        else:
            self._forget(name)

    def _forget(self, name: str) -> None:
        self.records.pop(name, None)
        self._published.pop(name, None)
        self._publisher.forget(self._objects, name)

    def _judge(self) -> None:
        now = Moment(self._clock.now(), self._clock.monotonic())
        nics = [record.nic for record in self.records.values()]
        below_siblings = nic_layout.below_siblings(nics)
        has_pairs = nic_layout.has_fabric_beside_gpus(nics)
        for name, record in self.records.items():
            serves_gpus = bool(record.nic.status.near_gpus) or not has_pairs
            record.judge(below_siblings.get(name, ""), self._settings().checks, now, serves_gpus=serves_gpus)
            self._publish(name, record)
        self._tell_the_gpus()

    def _publish(self, name: str, record: NicRecord) -> None:
        """While a port has the same problems, its other changes are written once a minute, since it may be flapping."""
        now = self._clock.monotonic()
        last, written_at = self._published.get(name, (Nic(), -math.inf))
        can_wait = last.status.problems and record.nic.status.problems == last.status.problems
        if record.nic != last and not (can_wait and now - written_at < _BAD_PORT_WRITE_SECONDS):
            nic = copy.copy(record.nic)
            self._published[name] = nic, now
            self._publisher.publish(self._objects, name, functools.partial(_write_into, nic))

    def _tell_the_gpus(self) -> None:
        warnings = defaultdict[str, list[HealthNote]](list)
        failures = defaultdict[str, list[HealthNote]](list)
        has_pairs = nic_layout.has_fabric_beside_gpus([record.nic for record in self.records.values()])
        for record in self._in_order():
            status = record.nic.status
            if failure := next((problem for problem in status.problems if problem.takes_gpus_out), None):
                for uuid in status.near_gpus or self._inventory.records:
                    failures[uuid].append(HealthNote(failure.reason, f"the network port {failure.message}"))
            elif status.problems:
                for uuid in status.near_gpus if has_pairs else self._inventory.records:
                    warning = status.problems[0]
                    warnings[uuid].append(HealthNote(warning.reason, f"the network port {warning.message}"))
        concerned = warnings.keys() | failures.keys()
        self._inventory.set_nic_effects(
            {uuid: NicEffects(tuple(warnings[uuid]), tuple(failures[uuid])) for uuid in concerned}
        )

    def _in_order(self) -> list[NicRecord]:
        return [self.records[name] for name in sorted(self.records)]


def _write_into(source: Nic, stored: Nic) -> None:
    stored.spec.CopyFrom(source.spec)
    stored.status.CopyFrom(source.status)
