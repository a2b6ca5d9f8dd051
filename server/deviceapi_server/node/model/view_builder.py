"""Builds the `NodeView` from the GPUs' records, and tells its subscribers of each change."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

from deviceapi.health import (
    Health,
    device_health,
    gpu_findings,
    gravest_action,
    is_drained_for_a_reboot,
    node_findings,
    node_health,
)
from deviceapi.wire.device_v1alpha1 import Gpu, GpuNodeStatus
from deviceapi_server.node.health.readiness import reasons_out_of_service
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.devices import KnownGpu
from deviceapi_server.node.model.gates import Gates, awaits_its_first_test
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.health_log import HealthLog
from deviceapi_server.node.model.mps_groups import withheld_for_burn_ins, withheld_for_releases
from deviceapi_server.node.model.view import NodeView


class ViewBuilder:
    """Keeps what follows from the inventory's records: the view, and each GPU's health. It changes no record."""

    def __init__(self, records: Mapping[str, GpuRecord], gates: Gates) -> None:
        """`records` is the inventory's own mapping, so it is always current."""
        self._records = records
        self._gates = gates
        self.view = NodeView()
        self._subscribers: list[Callable[[NodeView, NodeView], None]] = []
        self._gpu_healths: dict[str, Health] = {}
        self._drained_for_a_reboot: set[str] = set()
        self._awaiting_a_test: set[str] = set()
        self._health_log = HealthLog()

    def subscribe(self, subscriber: Callable[[NodeView, NodeView], None]) -> None:
        self._subscribers.append(subscriber)

    def sum_up_node(self, status: GpuNodeStatus) -> None:
        status.recommended_action = gravest_action(each for each in node_findings(status) if each.is_out_of_service)
        healths = [self._gpu_healths.get(uuid, Health.UNKNOWN) for uuid in self._records]
        awaits_reboot = not self._drained_for_a_reboot.isdisjoint(self._records)
        status.health = node_health(status, healths, awaits_reboot=awaits_reboot)

    def show_verdicts(
        self, gpus: Sequence[Gpu], near_bad_ports: Container[str], allocatable: Allocatable | None
    ) -> None:
        """Shows these GPUs' new verdicts. `near_bad_ports` has the UUID of each GPU that a bad network port affects.

        A new `allocatable` goes out in the same view as the verdicts that it brings.
        """
        allocatable = allocatable or self.view.allocatable
        verdicts = {gpu.spec.uuid: reasons_out_of_service(gpu) for gpu in gpus}
        for gpu in gpus:
            self._note_health(gpu)
        degraded = frozenset(
            uuid
            for uuid, each in self._records.items()
            if each.warnings or each.vital_warnings or each.offender_warnings or uuid in near_bad_ports
        )
        withheld = {device: why for each in self._records.values() for device, why in each.withheld.items()}
        withheld |= withheld_for_releases(allocatable, self._records)
        withheld |= withheld_for_burn_ins(allocatable, self._records, self._awaiting_a_test)
        under_test = frozenset(uuid for uuid, each in self._records.items() if each.running_burn_in is not None)
        view = replace(self.view, withheld=withheld, under_test=under_test, allocatable=allocatable)
        self._show(replace(view, verdicts={**view.verdicts, **verdicts}, degraded=degraded))
        for gpu in gpus:
            self._health_log.note(gpu)

    def show_gpus(self) -> None:
        gpus = (KnownGpu(record.uuid, record.hardware, record.is_present) for record in self._records.values())
        by_index = tuple(sorted(gpus, key=lambda gpu: (gpu.hardware.index, gpu.uuid)))
        if by_index != self.view.gpus:
            self._show(replace(self.view, gpus=by_index))

    def forget(self, uuid: str) -> None:
        """Takes a GPU out of the view, after its record has been removed."""
        self._health_log.forget(uuid)
        verdicts = {other: each for other, each in self.view.verdicts.items() if other != uuid}
        self._show(replace(self.view, verdicts=verdicts))
        self.show_gpus()

    def _note_health(self, gpu: Gpu) -> None:
        found = gpu_findings(gpu.status)
        self._gpu_healths[gpu.spec.uuid] = device_health(gpu.status, found)
        self._drained_for_a_reboot.discard(gpu.spec.uuid)
        if is_drained_for_a_reboot(found):
            self._drained_for_a_reboot.add(gpu.spec.uuid)
        self._awaiting_a_test.discard(gpu.spec.uuid)
        if self._gates.burn_in and awaits_its_first_test(gpu.status, found):
            self._awaiting_a_test.add(gpu.spec.uuid)

    def _show(self, view: NodeView) -> None:
        if view != self.view:
            old = self.view
            self.view = view
            for subscriber in self._subscribers:
                subscriber(old, view)
