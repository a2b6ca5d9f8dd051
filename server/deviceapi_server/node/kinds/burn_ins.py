"""Lends free GPUs to tests, and takes them back for pods.

A GPU under test stays Healthy at the kubelet. Taking it out would race with the scheduler, which counts it for up to
ten more seconds, and a pod that lost would fail. Instead the pod's Allocate or Prepare waits while the test stops.
"""

import asyncio
import contextlib
import copy
import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.errors import FailedPrecondition, Invalid, Unavailable
from deviceapi.internal.burn_ins import Verdict
from deviceapi.internal.codec.event_notes import check_note
from deviceapi.internal.codec.names import check_name
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import BurnIn, BurnInOutcome, BurnInTerms, EventNote, Gpu
from deviceapi_server.api.writers import current_writer
from deviceapi_server.node.holders.tracker import HolderTracker
from deviceapi_server.node.kinds.idleness import MpsServers, check_idle
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.publisher import Publisher
from deviceapi_server.node.monitors.nvml import NvmlMonitor
from deviceapi_server.node.monitors.vitals import VitalsMonitor
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Trigger

STOP_SECONDS = 20.0
"""How long a test has to leave a GPU. The kubelet waits for Allocate without limit, and for Prepare for 45 s."""
_LONGEST = timedelta(days=1)
_POLL_SECONDS = 0.25
_STUCK_POLL_SECONDS = 5.0
# In a container NVML may not list other containers' processes, but their memory shows.
_IDLE_BYTES = 2**30
_LEFT_BEHIND_BYTES = 64 * 2**20
_MOST_RATES = 8
_WORD_BYTES = 64
_ABANDONED = BurnInOutcome(verdict=Verdict.NOT_RUN, reason="Abandoned", message="its client did not end it in time")


class _Use(NamedTuple):
    """What the driver says is on a GPU. Each is None if it does not say."""

    processes: list[int] | None = None
    memory_bytes: int | None = None


class BurnIns(Part):
    """Carries out the two verbs. A GPU is its test's until the driver shows nothing left on it."""

    def __init__(
        self,
        inventory: Inventory,
        publisher: Publisher,
        holders: HolderTracker,
        clock: Clock,
        *,
        monitor: NvmlMonitor,
        vitals: VitalsMonitor,
        mps_servers: MpsServers,
    ) -> None:
        self._inventory = inventory
        self._publisher = publisher
        self._holders = holders
        self._clock = clock
        self._monitor = monitor
        self._vitals = vitals
        self._mps_servers = mps_servers
        self.trigger = Trigger(clock)
        self._changed = asyncio.Event()

    async def begin(self, key: ObjectKey, version: str, terms: BurnInTerms) -> Gpu:
        _check_terms(terms)
        subject = self._record(key, version)
        if subject.running_burn_in is None or subject.running_burn_in.id != terms.id:  # Else its answer was lost.
            named = [subject.uuid, *([self._record(ObjectKey(terms.peer_uuid)).uuid] if terms.peer_uuid else [])]
            uuids = set(named).union(*map(self._mps_servers.gpus_beside, named))
            for uuid in named:
                await self._mps_servers.step_aside(uuid)
            uses = {uuid: await self._use_of(uuid) for uuid in sorted(uuids)}
            await self._holders.refresh()
            # Nothing is awaited from here until the GPUs are the test's, so no pod can slip in.
            for uuid, use in uses.items():
                self._check_free(self._record(ObjectKey(uuid)), use)
            burn_in = self._new_burn_in(self._record(key), terms)
            for uuid, use in uses.items():
                self._set_running(uuid, _changed(burn_in, idle_memory_bytes=use.memory_bytes or 0))
        await self._publisher.flush()
        return self._inventory.stored(key)

    async def end(self, key: ObjectKey, version: str, outcome: BurnInOutcome) -> Gpu:
        _check_outcome(outcome)
        record = self._record(key, version)
        running = record.running_burn_in
        if running is not None and (running.id, running.gpu_uuid) == (outcome.id, record.uuid):
            if not running.verdict:
                self._record_result(record, running, outcome)
                self._limit(outcome.id, verdict=outcome.verdict)
        elif not any(each.id == outcome.id for each in record.burn_ins):
            raise FailedPrecondition(f"that burn-in of {key} is over: its time ran out, or the node rebooted")
        await self._take_back_what_is_free()
        await self._publisher.flush()
        return self._inventory.stored(key)

    async def make_way(self, uuids: Collection[str], why: str) -> None:
        """Has the tests on these GPUs stop, and returns once each GPU is free or withheld."""
        while running := [each for each in self._running(uuids).values() if not each.stuck]:
            for id in {each.id for each in running if not each.must_stop}:
                self._limit(id, must_stop=why)
            self._changed = changed = asyncio.Event() if self._changed.is_set() else self._changed
            await changed.wait()

    async def run(self) -> None:
        while True:
            await self._take_back_what_is_free()
            pauses = map(self._next_look, self._running(self._inventory.records).values())
            await self.trigger.wait(min(pauses, default=None))

    def _check_free(self, record: GpuRecord, use: _Use) -> None:
        view = self._inventory.view
        if any(each.releases for each in self._inventory.records.values()):
            raise FailedPrecondition("the driver is released")
        # A stored GPU may have no verdict until the driver first answers.
        if view.allocatable is None or record.uuid not in view.verdicts:
            raise FailedPrecondition("the server is still starting")
        settings = view.allocatable.settings
        is_in_service = not all(view.verdicts[record.uuid].values())
        if view.allocatable.competitor or (is_in_service and not (settings.dra or settings.plugin_kubelet)):
            raise FailedPrecondition("this server does not give out the GPUs, so a pod could get one under test")
        check_idle(record, use.processes)
        # On Grace the kernel may use the GPU's memory for its own caches.
        if (use.memory_bytes or 0) > _IDLE_BYTES and not record.hardware.coherent:
            raise FailedPrecondition(f"a process uses {(use.memory_bytes or 0) >> 20} MiB of {record.uuid}")

    def _new_burn_in(self, record: GpuRecord, terms: BurnInTerms) -> BurnIn:
        burn_in = BurnIn(
            id=terms.id,
            cause=terms.cause,
            test=terms.test,
            peer_uuid=terms.peer_uuid,
            gpu_uuid=record.uuid,
            writer=current_writer.get(),
            boot_id=record.boot_id,
            last_reset_time=record.reset_time,
            driver_version=record.hardware.driver_version,
            pci_address=record.hardware.pci_address,
            monotonic_deadline=self._clock.monotonic() + terms.timeout.ToTimedelta().total_seconds(),
        )
        burn_in.begin_time.FromDatetime(self._clock.now())
        return burn_in

    def _record_result(self, record: GpuRecord, running: BurnIn, outcome: BurnInOutcome) -> None:
        result = _changed(running, verdict=outcome.verdict, reason=outcome.reason, message=outcome.message)
        result.rates.extend(outcome.rates)
        result.end_time.FromDatetime(self._clock.now())
        for field in ("must_stop", "monotonic_deadline", "idle_memory_bytes", "stuck"):
            result.ClearField(field)
        alike = [each for each in record.burn_ins if each.verdict == result.verdict]
        displaced = alike[:-1] if result.verdict in (Verdict.PASSED, Verdict.FAILED) else alike
        kept = (each for each in record.burn_ins if each not in displaced)
        self._inventory.record_burn_ins([replace(record, burn_ins=(*kept, result))])

    def _limit(self, id: str, **changes: str) -> None:
        """Marks a test on each of its GPUs, and leaves it only the time to stop."""
        soon = self._clock.monotonic() + STOP_SECONDS
        for uuid, running in self._running(self._inventory.records).items():
            if running.id == id:
                deadline = min(running.monotonic_deadline, soon)
                self._set_running(uuid, _changed(running, monotonic_deadline=deadline, **changes))

    async def _take_back_what_is_free(self) -> None:
        for uuid, before in self._running(self._inventory.records).items():
            is_overdue = self._clock.monotonic() >= before.monotonic_deadline
            if not (before.verdict or is_overdue):
                continue
            use = await self._use_of(uuid)
            running = self._running([uuid]).get(uuid)
            if running is None or running.id != before.id:
                continue
            record = self._inventory.records[uuid]
            if _has_left(running, use, is_coherent=record.hardware.coherent):
                if not running.verdict and running.gpu_uuid == uuid:
                    self._record_result(record, running, _ABANDONED)
                self._set_running(uuid, None)
            elif is_overdue and not running.stuck:
                self._set_running(uuid, _changed(running, stuck=True, must_stop=running.must_stop or "its time is up"))

    def _next_look(self, running: BurnIn) -> float:
        if running.stuck:
            return _STUCK_POLL_SECONDS
        left = running.monotonic_deadline - self._clock.monotonic()
        return _POLL_SECONDS if running.verdict else max(left, _POLL_SECONDS)

    async def _use_of(self, uuid: str) -> _Use:
        use = _Use()
        with contextlib.suppress(Unavailable):
            use = _Use(await self._monitor.processes_on(uuid))
            readings = await self._vitals.readings(uuid)
            use = use._replace(
                memory_bytes=readings.memory_used_bytes if readings.HasField("memory_used_bytes") else None
            )
        return use

    def _running(self, uuids: Iterable[str]) -> dict[str, BurnIn]:
        records = (self._inventory.records.get(uuid) for uuid in uuids)
        return {each.uuid: each.running_burn_in for each in records if each and each.running_burn_in is not None}

    def _set_running(self, uuid: str, burn_in: BurnIn | None) -> None:
        self._inventory.record_burn_ins([replace(self._inventory.records[uuid], running_burn_in=burn_in)])
        self._changed.set()
        self.trigger.fire()

    def _record(self, key: ObjectKey, version: str = "") -> GpuRecord:
        self._inventory.stored(key, version)
        if (record := self._inventory.records.get(key.name)) is None:
            raise Invalid(f"{key} is plain data, not a GPU discovered on this node, and cannot be tested")
        return record


def _has_left(running: BurnIn, use: _Use, *, is_coherent: bool) -> bool:
    """If the driver says nothing, only the client's word that its process has ended counts."""
    holds_memory = (use.memory_bytes or 0) > running.idle_memory_bytes + _LEFT_BEHIND_BYTES and not is_coherent
    return not (use.processes or holds_memory) and (use != _Use() or bool(running.verdict))


def _changed(burn_in: BurnIn, **changes: object) -> BurnIn:
    changed = copy.copy(burn_in)
    for field, value in changes.items():
        setattr(changed, field, value)
    return changed


def _check_terms(terms: BurnInTerms) -> None:
    check_name(terms.id, "the burn-in's id")
    _check_words(terms.cause, terms.test)
    if not timedelta(0) < terms.timeout.ToTimedelta() <= _LONGEST:
        raise Invalid(f"the burn-in's timeout must be above 0 and at most {_LONGEST.total_seconds():g} seconds")


def _check_outcome(outcome: BurnInOutcome) -> None:
    if outcome.verdict not in tuple(Verdict):
        raise Invalid(f"verdict: must be one of {', '.join(Verdict)}")
    check_note(EventNote(reason=outcome.reason or outcome.verdict, message=outcome.message))
    if len(outcome.rates) > _MOST_RATES:
        raise Invalid(f"rates: the limit is {_MOST_RATES}")
    for rate in outcome.rates:
        _check_words(rate.name, rate.link)
        if not all(0 <= each < math.inf for each in (rate.bytes_per_second, rate.best_bytes_per_second)):
            raise Invalid("rates: each must be a finite number, and not negative")


def _check_words(*words: str) -> None:
    if any(len(word.encode()) > _WORD_BYTES for word in words):
        raise Invalid(f"a burn-in's cause and test, and a rate's name and link, have up to {_WORD_BYTES} bytes each")
