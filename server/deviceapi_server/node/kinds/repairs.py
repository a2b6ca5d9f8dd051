"""The verbs that clear a GPU's faults, and that release the driver so that the GPU can be reset."""

import logging
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta

import cachetools

from deviceapi.clock import Clock
from deviceapi.errors import Conflict, FailedPrecondition, Forbidden, Invalid
from deviceapi.internal.codec.names import check_name
from deviceapi.internal.runtime.tasks import uninterrupted
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import Gpu, Release, ReleaseOutcome, ReleaseTerms
from deviceapi_server.api.writers import current_writer
from deviceapi_server.driver.interface import Probe
from deviceapi_server.node.health.xids import recovery
from deviceapi_server.node.holders.tracker import HolderTracker
from deviceapi_server.node.kinds.burn_ins import BurnIns
from deviceapi_server.node.kinds.idleness import MpsServers, check_idle
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.gpu_vitals import failing_checks
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.publisher import Publisher
from deviceapi_server.node.monitors.kernel_log import KernelLogMonitor
from deviceapi_server.node.monitors.nvml import NvmlMonitor
from deviceapi_server.node.monitors.vitals import VitalsMonitor

log = logging.getLogger(__name__)

MAX_RELEASE = timedelta(days=1)
MAX_RELEASES = 16


class Repairs:
    """Carries out those verbs. None returns a GPU to service without a good probe, or ends a fault newer than that."""

    def __init__(
        self,
        inventory: Inventory,
        publisher: Publisher,
        monitor: NvmlMonitor,
        holders: HolderTracker,
        clock: Clock,
        *,
        vitals: VitalsMonitor,
        log_reader: KernelLogMonitor | None,
        mps_servers: MpsServers,
        burn_ins: BurnIns,
        save_gpu_node: Callable[[], Awaitable[None]],
    ) -> None:
        self._inventory = inventory
        self._publisher = publisher
        self._monitor = monitor
        self._holders = holders
        self._clock = clock
        self._vitals = vitals
        self._log_reader = log_reader
        self._mps_servers = mps_servers
        self._burn_ins = burn_ins
        self._save_gpu_node = save_gpu_node
        # A client whose answer was lost asks again, and must not be told that its time ran out.
        self._ended: cachetools.LRUCache[tuple[ObjectKey, str], None] = cachetools.LRUCache(256)

    async def clear_fault(self, key: ObjectKey, version: str) -> Gpu:
        await self._catch_up_with_the_log()
        before = self._record(key, version)
        self._check_not_released()
        # NVML may go on calling a GPU lost until it is opened afresh. That leaves a gap in every GPU's Xids, and can
        # fail outright beside a broken one, so it is done only on request.
        await self._monitor.refresh(reopen=not before.is_present)
        await self._vitals.refresh()
        self._check_not_released()
        probed = self._record(key)
        if probed.probe.missing and not before.probe.missing:
            await self._publisher.flush()
            raise FailedPrecondition(f"the driver no longer lists {key}; if it was taken out, clear it again")
        if probed.probe.missing:
            last = await uninterrupted(self._inventory.remove(key))
            log.info("A client removed the missing %s", key)
            await self._save_gpu_node()  # It keeps the GPU's record.
            return last
        if failing := failing_checks(probed):
            await self._publisher.flush()
            raise FailedPrecondition(
                f"{key} is still faulty: {'; '.join(failing)}. That ends when its check passes, or is turned off"
            )
        if not probed.probe.good or not probed.is_described:
            await self._publisher.flush()
            raise FailedPrecondition(
                f"{key} is still faulty: {_problem_in(probed.probe)}. Reset the GPU or reboot the node"
            )

        def check_nothing_is_new(record: GpuRecord) -> None:
            if version and record.faults.has_report_after(before.faults.last_report):
                raise _newer_fault(key)

        cleared = await uninterrupted(
            self._inventory.clear_faults(key, before.faults.last_report, check_nothing_is_new)
        )
        if probed.faults:
            log.info("A client cleared the faults of %s, which probes well", key)
        return cleared

    async def begin_release(self, key: ObjectKey, version: str, terms: ReleaseTerms) -> Gpu:
        check_name(terms.id, "the release's id")
        if not timedelta(0) < (timeout := terms.timeout.ToTimedelta()) <= MAX_RELEASE:
            raise Invalid(f"the release's timeout must be above 0 and at most {MAX_RELEASE.total_seconds():g} seconds")
        if self._monitor.is_upgrading and not terms.force:
            raise FailedPrecondition("the driver is being upgraded, and the new one has not answered yet")
        if self._inventory.view.under_test:
            self._record(key, version)
            version = ""  # Stopping the test changes the object.
            await self._burn_ins.make_way(self._inventory.records, "the driver is to be released")
        if not terms.force:
            await self._mps_servers.step_aside(self._record(key, version).uuid)
            processes = await self._monitor.processes_on(self._record(key, version).uuid)
            await self._holders.refresh()
        # Nothing is awaited from here until the GPU is out of service, so no pod can slip in.
        record = self._record(key, version)
        if not terms.force:
            check_idle(record, processes)
            self._mps_servers.check_idle(record.uuid)
        if len(record.releases) >= MAX_RELEASES:
            raise Forbidden(f"the limit of {MAX_RELEASES} releases of {key} is reached; end one")
        release = Release(id=terms.id, monotonic_deadline=self._clock.monotonic() + timeout.total_seconds())
        release.writer = current_writer.get()
        release.deadline.FromDatetime(self._clock.now() + timeout)
        self._inventory.begin_release(record.uuid, release)
        try:
            await self._publisher.flush()
            await self._monitor.refresh()
            await self._catch_up_with_the_log()
            return await self._once_stored(key)
        except BaseException:
            self._inventory.withdraw_release(record.uuid, terms.id)
            self._monitor.trigger.fire()
            raise

    async def end_release(self, key: ObjectKey, version: str, outcome: ReleaseOutcome) -> Gpu:
        await self._catch_up_with_the_log()
        record = self._record(key, version)
        if outcome.id in record.releases:
            self._inventory.end_release(record.uuid, outcome.id, reset_time=_reset_time(outcome))
            self._ended[key, outcome.id] = None
        elif (key, outcome.id) not in self._ended:
            raise FailedPrecondition(
                f"that release of {key} is over: its time ran out, or the node rebooted. If the GPU was reset, "
                "call clear_fault"
            )
        await self._monitor.refresh()
        await self._vitals.refresh()
        return await self._once_stored(key)

    async def _catch_up_with_the_log(self) -> None:
        """Counts the Xids logged so far, so that a clear or a reset ends them, and they do not arrive afterwards."""
        if self._log_reader:
            await self._log_reader.catch_up()

    def _record(self, key: ObjectKey, version: str = "") -> GpuRecord:
        stored = self._inventory.stored(key, version)
        record = self._inventory.records.get(key.name)
        if record is None:
            raise Invalid(f"{key} is plain data, not a GPU discovered on this node; write its status instead")
        if version and not _shows_every_fault(stored, record):
            raise _newer_fault(key)
        return record

    def _check_not_released(self) -> None:
        for record in self._inventory.records.values():
            if record.open_releases:
                raise FailedPrecondition(
                    f"the driver is released for {record.uuid} and cannot probe; try when that ends"
                )

    async def _once_stored(self, key: ObjectKey) -> Gpu:
        await self._publisher.flush()
        return self._inventory.stored(key)


def _reset_time(outcome: ReleaseOutcome) -> float | None:
    now = time.monotonic()
    if not outcome.reset:
        return None
    return outcome.monotonic_reset_time if 0 < outcome.monotonic_reset_time < now else now


def _problem_in(probe: Probe) -> str:
    if probe.asks_for_recovery:
        return f"the driver asks for {recovery(probe.recovery_action or 0).description}"
    return probe.error or "the driver cannot reach or describe it"


def _shows_every_fault(stored: Gpu, record: GpuRecord) -> bool:
    """Whether a client who read `stored` has seen every fault. A fault is known a moment before it is stored."""
    counts = {each.code: each.count for each in stored.status.xids}
    return all(
        fault in stored.status.faults
        and (fault.xid not in record.xids or counts.get(fault.xid) == record.xids[fault.xid].count)
        for fault in record.faults
    )


def _newer_fault(key: ObjectKey) -> Conflict:
    return Conflict(f"{key} has had a fault since that version; read it again")
