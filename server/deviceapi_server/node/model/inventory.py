"""Owns the records of the node and its GPUs, and passes each change on to the view and the store."""

import asyncio
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from deviceapi.clock import Clock
from deviceapi.internal.records import Ending
from deviceapi.internal.vocabulary import LINKS_ACCEPTED, device_of
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import (
    AUXILIARY_DEVICE_KIND,
    GPU_KIND,
    GPU_NODE_KIND,
    Allocation,
    Condition,
    Fault,
    Gpu,
    GpuNode,
    GpuNodeStatus,
    GpuStatus,
    Release,
    Vitals,
)
from deviceapi_server.api.conditions import find
from deviceapi_server.api.objects import Objects
from deviceapi_server.api.writers import current_writer
from deviceapi_server.config.checks import CheckRule
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.interface import Discovery, Probe, Xid
from deviceapi_server.driver.session import Survey
from deviceapi_server.node.health.checks import CHECKS, Moment
from deviceapi_server.node.health.faults import Faults, key_of
from deviceapi_server.node.health.readiness import ready_of
from deviceapi_server.node.health.signals import MIG_READ_PROBLEM, MIG_RIGHTS_PROBLEM
from deviceapi_server.node.health.xids import XidPolicy
from deviceapi_server.node.model import offenders
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.assignments import held_otherwise
from deviceapi_server.node.model.auxiliaries import write_auxiliary
from deviceapi_server.node.model.gates import Gates
from deviceapi_server.node.model.gpu_count import Census, count_problem
from deviceapi_server.node.model.gpu_record import UNREACHABLE_SECONDS, GpuRecord, HealthNote, only_bests
from deviceapi_server.node.model.gpu_statistics import gpu_statistics
from deviceapi_server.node.model.gpu_status import NicEffects, write_record
from deviceapi_server.node.model.gpu_vitals import after_vitals, surroundings_of
from deviceapi_server.node.model.lost_state import LostStateHold
from deviceapi_server.node.model.node_conditions import clients_conditions, restored_from
from deviceapi_server.node.model.node_record import NodeRecord, stored_node_status
from deviceapi_server.node.model.publisher import Publisher
from deviceapi_server.node.model.resuming import resume_records, tally_of_returned
from deviceapi_server.node.model.service.outages import as_removed, ending_by
from deviceapi_server.node.model.status_updater import StatusUpdater
from deviceapi_server.node.model.view import NodeView
from deviceapi_server.node.model.view_builder import ViewBuilder
from deviceapi_server.store.history import Event
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part, Statistic
from deviceapi_server.system.triggers import Timer

# The cluster gets a fault's event only once, so its write waits for the kernel's line. The kubelet does not wait.
_LINE_WAIT_SECONDS = 0.05
# An older Xid, as from the log after a restart, may be an earlier holder's.
_FRESH_XID_SECONDS = 10


class Inventory(Part):
    """The one owner of what the server knows of the node.

    Each method that changes it tells the view's subscribers before it returns, and has the publisher store the change.
    """

    def __init__(
        self,
        store: Store,
        publisher: Publisher,
        settings: Settings,
        boot_id: str,
        clock: Clock,
        *,
        gap: tuple[int, int] | None,
    ) -> None:
        """`gap` has the Unix times between which the server did not run before this start."""
        self._publisher = publisher
        self._boot_id = boot_id
        self._clock = clock
        self._node = settings.node
        self.gates = Gates(settings.readiness_gates, settings.burn_in_gate)
        self._expected_gpus = settings.expected_gpus
        self._gpus = Objects(GPU_KIND, store, clock, trusted=True)
        self._auxiliaries = Objects(AUXILIARY_DEVICE_KIND, store, clock, trusted=True)
        self._records = resume_records(self._gpus, store, boot_id, gap)
        self._rules: Mapping[str, CheckRule] | None = None
        stored = stored_node_status(store)
        self._node_record = NodeRecord.from_stored(stored, boot_id)
        self._copy_stored_node_faults()
        self._node_conditions = clients_conditions(stored) if stored.health else restored_from(self._gpus.list())
        self._view_builder = ViewBuilder(self._records, self.gates)
        self._census: Census | None = None
        self._possible_holders: Sequence[Allocation] = ()
        self.lost_state_hold = LostStateHold(store, clock)
        self._unreachable_timer = Timer(lambda: self._replace_and_time(self._records.values()), clock)
        self._updater = StatusUpdater(
            self._records,
            self._node_conditions,
            gpus=self._gpus,
            publisher=publisher,
            view_builder=self._view_builder,
            gates=self.gates,
            lost_state_hold=self.lost_state_hold,
            clock=clock,
        )
        store.tables[GPU_NODE_KIND].subscribe(self._stored_node_changed)

    def _copy_stored_node_faults(self) -> None:
        """The GpuNode and the Gpus are stored in separate writes, so a fault of the node may have reached no GPU."""
        for fault in self._node_record.faults:
            if not any(key_of(fault) in map(key_of, gpu.faults) for gpu in self._records.values()):
                for uuid, gpu in self._records.items():
                    self._records[uuid] = replace(gpu, faults=gpu.faults.with_report(fault))

    async def run(self) -> None:
        try:
            await asyncio.Future()
        finally:
            self._unreachable_timer.cancel()

    # Reading.

    @property
    def view(self) -> NodeView:
        return self._view_builder.view

    def subscribe(self, subscriber: Callable[[NodeView, NodeView], None]) -> None:
        """Calls the subscriber with the old view and the new at each change. It must not change the inventory."""
        self._view_builder.subscribe(subscriber)

    @property
    def records(self) -> Mapping[str, GpuRecord]:
        """The GPUs' records by UUID. Until `is_known`, they are what was stored."""
        return MappingProxyType(self._records)

    @property
    def node_record(self) -> NodeRecord:
        return self._node_record

    @property
    def node_conditions(self) -> Sequence[Condition]:
        """The conditions that clients have set on the GpuNode."""
        return self._node_conditions

    def sum_up_node(self, status: GpuNodeStatus) -> None:
        """Fills in the GpuNode's recommended action and health, from the rest of its status and from the GPUs."""
        self._view_builder.sum_up_node(status)

    @property
    def is_known(self) -> bool:
        """Whether the records are of the GPUs that the node has now, and not only what was stored."""
        return self.view.gpus is not None

    def stored(self, key: ObjectKey, version: str = "") -> Gpu:
        """Returns the stored Gpu. Raises NotFound, or Conflict if it is not at the version that is named."""
        gpu: Gpu = self._gpus.get(key, version)
        return gpu

    def reason_out(self, uuid: str) -> str:
        """Returns the one-word reason why the GPU, or one of its MIG devices, is out of service."""
        faults = list(self._records[uuid].faults)
        return faults[0].reason if faults else ready_of(self._updater.as_it_will_be_stored(uuid).status).reason

    @property
    def census(self) -> Census | None:
        return self._census

    def problems(self) -> dict[str, str]:
        """Returns each check's problem. A check is left out while it has nothing to look at."""
        problems = self._node_record.problems()
        records = self._records.values()
        if self._census:
            problems["count"] = count_problem(self._census, records, self._expected_gpus)
        split = [record for record in records if record.hardware.mig_enabled]
        if any(record.probe.lacks_mig_rights for record in split):
            problems["mig"] = MIG_RIGHTS_PROBLEM
        elif any(record.probe.is_mig_read_refused for record in split):
            problems["mig"] = MIG_READ_PROBLEM
        elif split and all(record.probe.answered and not record.unmonitored for record in split):
            problems["mig"] = ""
        return problems

    def statistics(self) -> Iterator[Statistic]:
        """Reports the GPUs as the kubelet sees them, not as they are stored, so that a failing disk hides no fault."""
        yield from self._node_record.statistics()
        yield from gpu_statistics(self._node, [])  # This declares each metric, even on a node with no GPU.
        for uuid in list(self._records):
            if uuid in self._records:  # A scrape lets other work run between two of these.
                yield from gpu_statistics(self._node, [self._updater.as_it_will_be_stored(uuid)])

    # What the driver says.

    def record_survey(
        self, survey: Survey, began_at_reports: Mapping[str, int], xid_wait_error: str, policy: XidPolicy
    ) -> None:
        now = self._clock.now()
        records = []
        if discovery := survey.discovery:
            listed = discovery.count - len(discovery.display_adapters)
            self._census = Census(listed, discovery.on_the_bus, discovery.problems)
        for uuid, probe in survey.probes.items():
            record = self._after_discovery(uuid, discovery, probe) if discovery else self._records.get(uuid)
            if record:  # A GPU that was removed during the survey has none.
                records.append(record.after_probe(probe, began_at_reports.get(uuid, 0), xid_wait_error, policy, now))
        self._replace_and_time(records)
        self._view_builder.show_gpus()

    def _after_discovery(self, uuid: str, discovery: Discovery, probe: Probe) -> GpuRecord | None:
        record = self._records.get(uuid)
        hardware = discovery.gpus.get(uuid)
        if hardware is not None:
            hardware.node_name = self._node
            record = record or self._new_record(uuid, GpuStatus())
            return record.after_discovery(hardware, discovery.load_id)
        if record is not None:
            # With a new MIG layout its facts are out of date, and the driver gave no new ones.
            return replace(record, is_described=False) if record.has_new_mig_layout(probe) else record
        # The kernel also knows GPUs that are hidden from us on purpose.
        is_expected = self._expected_gpus is None or len(discovery.gpus) < self._expected_gpus
        hardware = discovery.unreadable.get(uuid)
        if hardware is None or not is_expected:
            return None
        hardware.node_name = self._node
        return self._new_record(uuid, GpuStatus(hardware=hardware))

    def _new_record(self, uuid: str, status: GpuStatus) -> GpuRecord:
        status.faults.extend(self._node_record.faults)
        record = replace(GpuRecord.from_stored(uuid, status, self._boot_id), is_new_here=True)
        if removed := next((gpu for gpu in self._node_record.removed_gpus if gpu.uuid == uuid), None):
            self._node_record = self._node_record.without_removed(uuid)
            return replace(record, tally=tally_of_returned(removed, int(self._clock.now().timestamp())))
        return record

    def record_xid(self, xid: Xid, policy: XidPolicy, *, is_new: bool, expects_line: bool = False) -> bool:
        """Returns whether the Xid brings a new fault.

        If it has been counted from another source, only its line is kept.
        """
        before = self._records[xid.uuid]
        counted = before.after_xid(xid, policy, self._clock.now()) if is_new or xid.code not in before.xids else before
        if is_new and xid.code in offenders.APPLICATION_XIDS and xid.seconds_ago < _FRESH_XID_SECONDS:
            counted = replace(counted, tally=counted.tally.with_trouble(counted.allocations, self._clock.now()))
        after = self._records[xid.uuid] = self._judged_as_offender(counted.with_line_of(xid))
        is_new_fault = list(after.faults) != list(before.faults)
        if is_new_fault or after.offender_warnings != before.offender_warnings:
            self._updater.judge([xid.uuid])
        if is_new_fault and expects_line:
            self._updater.publish_within(_LINE_WAIT_SECONDS, xid.uuid)
        else:
            self._updater.publish(xid.uuid, urgent=is_new_fault)
        return is_new_fault

    def record_logged_error(self, record: GpuRecord) -> None:
        """Takes a GPU's record after an error in the kernel's log. As with Xids, only a new fault is urgent."""
        is_new_fault = list(record.faults) != list(self._records[record.uuid].faults)
        self._records[record.uuid] = self._judged_as_offender(record)
        if is_new_fault:
            self._updater.judge([record.uuid])
        self._updater.publish(record.uuid, urgent=is_new_fault)

    def set_node_record(self, node: NodeRecord) -> None:
        """Replaces the node's record, and copies the faults that were just reported to every GPU."""
        new_faults = node.faults.reported_after(self._node_record.faults.last_report)
        self._node_record = node
        self._replace([replace(gpu, faults=gpu.faults.with_reports(new_faults)) for gpu in self._records.values()])

    def confirm_node_fault(self, fault: Fault) -> None:
        """Makes an undecided fault of the node affect running pods."""
        key = key_of(fault)
        self._edit_all_faults(
            lambda faults: faults.with_sparing(lambda each: key_of(each) == key, spares_running_pods=False)
        )

    def withdraw_node_fault(self, fault: Fault) -> None:
        key = key_of(fault)
        self._edit_all_faults(lambda faults: faults.without(faults.last_report, lambda each: key_of(each) == key))

    def record_driver_load(self, monotonic: float, policy: XidPolicy) -> None:
        self._replace([record.after_driver_load(monotonic, policy) for record in self._records.values()])

    def record_vitals(self, uuid: str, vitals: Vitals, rules: Mapping[str, CheckRule], now: Moment) -> None:
        self._rules = rules
        record = self._records[uuid]
        stored = self._gpus.find(ObjectKey(uuid)) or Gpu()
        accepted = find(stored.status.conditions, LINKS_ACCEPTED) or Condition()
        others = [other for other in self._records.values() if other is not record]
        surroundings = surroundings_of(record, others, compares_links=accepted.status != "True")
        self._replace([after_vitals(replace(record, surroundings=surroundings), vitals, rules, now)])

    def mark_vitals_unknown(self, why: HealthNote) -> None:
        self._replace(
            replace(
                record,
                vitals=only_bests(record.vitals),
                vitals_outdated=True,
                vital_warnings=(*record.vital_warnings, why),
            )
            for record in list(self._records.values())
        )

    def mark_health_unknown(self, why: HealthNote, policy: XidPolicy) -> None:
        """Makes every GPU's health unknown until the next survey."""
        now = self._clock.now()
        self._replace_and_time([record.with_unknown_health(why, policy, now) for record in self._records.values()])

    def trust_stored_gpus(self) -> None:
        """Takes the stored GPUs for the node's, when the server starts during a release and cannot open the driver."""
        self._updater.judge(self._records)
        self._view_builder.show_gpus()

    # What the kubelet and the node's files say.

    def set_holders(self, uuid: str, allocations: Iterable[Allocation], *, known: bool) -> None:
        record = replace(self._records[uuid], allocations=tuple(allocations), allocations_known=known)
        if record == self._records[uuid]:
            return
        allocatable = self.view.allocatable
        updated = self._with_offer_state(allocatable, record) if allocatable else record
        if updated != record or self.gates.burn_in:  # That gate spares a GPU that turns out to be in use.
            self._replace([updated])
        else:
            self._records[uuid] = record
            self._updater.publish(uuid)

    def record_job_report(self, uuid: str, holder: Allocation) -> None:
        if record := self._records.get(uuid):
            tally = record.tally.with_trouble([holder], self._clock.now())
            self._replace([replace(record, tally=tally._replace(job_reports=tally.job_reports + 1))])

    def set_possible_holders(self, allocations: Sequence[Allocation]) -> None:
        """Takes unconfirmed holders of any GPU.

        They are not shown, but what they may hold in another form is withheld.
        """
        if allocations != self._possible_holders:
            self._possible_holders = allocations
            if allocatable := self.view.allocatable:
                self._replace([self._with_offer_state(allocatable, record) for record in self._records.values()])

    def set_allocatable(self, allocatable: Allocatable) -> None:
        if allocatable == self.view.allocatable:
            return
        problems = allocatable.cdi_problems
        records = [replace(record, cdi_problem=problems.get(uuid, "")) for uuid, record in self._records.items()]
        self._replace([self._with_offer_state(allocatable, record) for record in records], allocatable)
        for name, auxiliary in allocatable.auxiliaries.items():
            edit = functools.partial(write_auxiliary, name=name, auxiliary=auxiliary, settings=allocatable.settings)
            self._publisher.publish(self._auxiliaries, name, edit)

    def set_nic_effects(self, effects: Mapping[str, NicEffects]) -> None:
        """Takes what bad network ports mean for each GPU, by its UUID."""
        self._updater.set_nic_effects(effects)

    # Repairs.

    def begin_release(self, uuid: str, release: Release) -> None:
        self._set_releases(uuid, {**self._records[uuid].releases, release.id: release})

    def end_release(self, uuid: str, id: str, *, reset_time: float | None) -> None:
        """Marks the release as ended. It stays listed until the GPU has been probed.

        `reset_time` is when its client reset the GPU, on the monotonic clock, if it did.
        """
        releases = self._records[uuid].releases
        if releases[id].reset:  # The client's answer was lost, and it asks again.
            return
        ended = Release(id=id, deadline=releases[id].deadline, ended=True, writer=releases[id].writer)
        ended.reset = reset_time is not None
        ended.monotonic_reset_time = reset_time or 0.0
        self._set_releases(uuid, {**releases, id: ended})

    def withdraw_release(self, uuid: str, id: str) -> None:
        """Forgets a release that failed to begin."""
        if record := self._records.get(uuid):
            self._set_releases(uuid, {each: release for each, release in record.releases.items() if each != id})

    def record_burn_ins(self, records: Iterable[GpuRecord]) -> None:
        """Takes the records in which a test has begun, changed or ended."""
        self._replace(records)

    async def clear_faults(self, key: ObjectKey, up_to_report: int, check: Callable[[GpuRecord], None]) -> Gpu:
        """Ends the faults on disk first, so that no GPU returns on a write that then fails.

        It must not be cancelled.
        """

        ending = ending_by(current_writer.get(), otherwise=Ending.PERSON)

        def cleared() -> GpuRecord:
            record = self._records[key.name]
            reasons = {fault.reason for fault in record.faults}
            ended = {each.name for each in CHECKS if each.reason in reasons}
            checks = {name: state for name, state in record.checks.items() if name not in ended}
            record = offenders.forgiven(record) if ending is Ending.PERSON else record
            return self._judged_as_offender(replace(record, faults=record.faults.without(up_to_report), checks=checks))

        def edit(gpu: Gpu) -> None:
            check(self._records[key.name])
            from_the_node = self._updater.from_the_node(key.name)
            write_record(gpu, cleared(), self.gates, from_the_node, self._clock.now(), ending=ending)

        async with self._publisher.paused():
            stored = await self._gpus.modify(key, edit)
            self._replace([cleared()])
            self._end_cleared_node_faults()
        return Gpu.FromString(stored)

    async def remove(self, key: ObjectKey) -> Gpu:
        """Removes the GPU, on disk first as in `clear_faults`, and returns its last state."""

        def leave_as_plain_data(gpu: Gpu) -> None:
            gpu.status.discovered = False  # The object stays for as long as finalizers hold it.

        async with self._publisher.paused():
            last = await self._gpus.delete(key, admit=leave_as_plain_data)
            del self._records[key.name]
            self._node_record = self._node_record.with_removed(as_removed(Gpu.FromString(last), self._clock.now()))
            self._end_cleared_node_faults()
            self._publisher.forget(self._gpus, key.name)
            self._view_builder.forget(key.name)
        return Gpu.FromString(last)

    # Passing changes on.

    def _edit_all_faults(self, edit: Callable[[Faults], Faults]) -> None:
        self._node_record = replace(self._node_record, faults=edit(self._node_record.faults))
        self._replace([replace(gpu, faults=edit(gpu.faults)) for gpu in self._records.values()])

    def _end_cleared_node_faults(self) -> None:
        self._node_record = self._node_record.without_cleared([gpu.faults for gpu in self._records.values()])

    def _set_releases(self, uuid: str, releases: Mapping[str, Release]) -> None:
        self._replace([replace(self._records[uuid], releases=releases)])

    def _replace_and_time(self, records: Iterable[GpuRecord]) -> None:
        """Also times the GPUs that give no answer. That takes a timer, since a hung driver stops all probes."""
        now = self._clock.monotonic()
        self._replace([record.with_reachability_at(now) for record in records])
        for record in self._records.values():
            if record.unreachable_since is not None and not record.is_unreachable:
                self._unreachable_timer.start(max(record.unreachable_since + UNREACHABLE_SECONDS - now, 0))

    def _replace(self, records: Iterable[GpuRecord], allocatable: Allocatable | None = None) -> None:
        with_pasts = map(self._judged_as_offender, records)
        changed = {record.uuid: record for record in with_pasts if record != self._records.get(record.uuid)}
        self._records.update(changed)
        self._updater.judge(changed, allocatable)
        for uuid in changed:
            self._updater.publish(uuid)

    def _judged_as_offender(self, record: GpuRecord) -> GpuRecord:
        """Counts a new fault, and judges the GPU as a repeat offender, before anything can act on that fault."""
        now = self._clock.now()
        record = offenders.with_new_fault_counted(record, self._records, now)
        return offenders.judged(record, self._records.values(), self._rules, now) if self._rules else record

    def _stored_node_changed(self, event: Event) -> None:
        if not event.deleted:
            self._node_conditions = clients_conditions(GpuNode.FromString(event.data).status)
            self._updater.set_node_conditions(self._node_conditions)

    def _with_offer_state(self, allocatable: Allocatable, record: GpuRecord) -> GpuRecord:
        """Returns the record with whatever keeps its devices from being offered under these settings."""
        assigned = [each for each in allocatable.assignments if each.gpu.uuid == record.uuid]
        its_devices = set(record.device_uuids)
        possible = (held for held in self._possible_holders if device_of(held) in its_devices)
        # Without the kubelet's list of pods, an Allocate that no pod followed would never expire. So only the holders
        # that the checkpoint confirms count then.
        holders = (held for held in record.allocations if record.allocations_known or held.container or held.claim)
        withheld = held_otherwise(assigned, [*holders, *possible], record.uuid)
        return replace(record, is_excluded=record.uuid in allocatable.excluded, withheld=withheld)
