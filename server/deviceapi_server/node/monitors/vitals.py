"""Polls each GPU's vitals, and takes its readings when they are asked for."""

import asyncio
import functools
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.errors import Unavailable
from deviceapi.internal.vocabulary import FABRIC_CHECK
from deviceapi.wire.device_v1alpha1 import Readings, Vitals
from deviceapi_server.config.checks import DEFAULT_RULES, CheckRule
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.interface import FAST_VITALS, Driver
from deviceapi_server.node.health.checks import Moment, seconds_until_due
from deviceapi_server.node.health.xids import XidPolicy
from deviceapi_server.node.model.gpu_record import GpuRecord, HealthNote
from deviceapi_server.node.model.gpu_statistics import reading_statistics
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.view import NodeView
from deviceapi_server.node.monitors.nvml import NvmlMonitor
from deviceapi_server.system.parts import Part, Statistic
from deviceapi_server.system.triggers import Timer, Trigger
from deviceapi_server.system.worker import Worker

FAST_SECONDS = 5.0
SLOW_SECONDS = 60.0
HANG_SECONDS = 60.0
# A GPU's readings are cached this long, however many clients ask.
READINGS_KEPT_SECONDS = 1.0
_ANSWER_SECONDS = 3.0


class _CachedReadings(NamedTuple):
    readings: asyncio.Future[Readings | None]
    time: float


class VitalsMonitor(Part):
    """Queries the driver on a thread of its own, so that no slow query delays a probe or an Xid."""

    def __init__(
        self, monitor: NvmlMonitor, worker: Worker, inventory: Inventory, settings: Settings, clock: Clock
    ) -> None:
        self._monitor = monitor
        self._worker = worker
        self._inventory = inventory
        self._clock = clock
        self._node = settings.node
        self._rules = _rules_in(settings)
        self.trigger = Trigger(clock)
        self.slow_timer = Timer(self.forget, clock)
        # By UUID, what was known of the GPU when all of its vitals were last read. Any change has them read again.
        self._read_at: dict[str, object] = {}
        self._readings: dict[str, _CachedReadings] = {}
        self.scraped: Mapping[str, Readings] = {}
        """By UUID, the readings that were taken for the latest scrape."""
        self._is_hung = False
        inventory.subscribe(self._follow_view)

    def reconfigure(self, settings: Settings) -> None:
        self._rules = _rules_in(settings)
        self.trigger.fire()

    def forget(self) -> None:
        """Drops the cached vitals and readings, so that all are read again."""
        self._read_at.clear()
        self._readings = {uuid: taken for uuid, taken in self._readings.items() if not taken.readings.done()}
        self.trigger.fire()

    async def refresh(self) -> None:
        """Returns once every vital has been read again, unless the driver is slow."""
        self.forget()
        await self.trigger.wait_until_idle(_ANSWER_SECONDS)

    async def run(self) -> None:
        try:
            while True:
                self.slow_timer.start(SLOW_SECONDS)
                await self.trigger.wait(self._pause())
                if self._inventory.is_known and not self._monitor.is_hung:
                    await self._do_round()
        finally:
            self.slow_timer.cancel()

    async def readings(self, uuid: str) -> Readings:
        if self._is_hung or self._monitor.is_hung:
            raise Unavailable("the driver has hung; see the kernel's log")
        taken = self._readings.get(uuid)
        if taken is None or (taken.readings.done() and time.monotonic() - taken.time > READINGS_KEPT_SECONDS):
            take = functools.partial(self._take_readings, uuid)
            taken = self._readings[uuid] = _CachedReadings(self._worker.call(take), time.monotonic())
        await asyncio.wait([taken.readings], timeout=_ANSWER_SECONDS)
        if not taken.readings.done():
            raise Unavailable(f"the driver has not given the readings of {uuid} in {_ANSWER_SECONDS:g} s")
        readings = taken.readings.result()
        if readings is None:
            self._readings.pop(uuid, None)
            raise Unavailable("the driver is closed, as it is while a GPU is released")
        return readings

    async def before_statistics(self) -> None:
        uuids = list(self._inventory.records)
        answers = await asyncio.gather(*map(self.readings, uuids), return_exceptions=True)
        self.scraped = {uuid: each for uuid, each in zip(uuids, answers, strict=True) if isinstance(each, Readings)}

    def statistics(self) -> Iterator[Statistic]:
        return reading_statistics(self._node, self.scraped)

    def _take_readings(self, uuid: str) -> Readings | None:
        if readings := self._monitor.session.while_open(lambda driver: driver.readings(uuid)):
            readings.time.FromDatetime(self._clock.now())
        return readings

    def _follow_view(self, old: NodeView, new: NodeView) -> None:
        if new.gpus is not old.gpus:
            self.trigger.fire()

    def _pause(self) -> float:
        now = self._clock.monotonic()
        states = (state for record in self._inventory.records.values() for state in record.checks.values())
        waits = (
            seconds_until_due(state, self._rules[state.name], now) for state in states if state.name in self._rules
        )
        return min([FAST_SECONDS, *(wait for wait in waits if wait > 0)])

    async def _do_round(self) -> None:
        before = dict(self._inventory.records)
        states = {uuid: _state_of(record) for uuid, record in before.items()}
        in_full = {uuid for uuid in states if self._read_at.get(uuid) != states[uuid] or _is_recovering(before[uuid])}
        self._read_at = dict(states)

        def read(uuid: str, driver: Driver) -> Vitals:
            return driver.vitals(uuid, only_fast=uuid not in in_full)

        session = self._monitor.session
        reading = self._worker.call(
            lambda: {uuid: session.while_open(functools.partial(read, uuid)) for uuid in states}
        )
        await asyncio.wait([reading], timeout=HANG_SECONDS)
        if not reading.done():
            await self._wait_out_hang(reading)
            return
        for uuid, vitals in reading.result().items():
            record = self._inventory.records.get(uuid)
            if vitals is None or record is None or _may_have_been_reset(before[uuid], record):
                self._read_at.pop(uuid, None)
                continue
            now = Moment(self._clock.now(), self._clock.monotonic())
            whole = vitals if uuid in in_full else _with_fast_vitals(record.vitals, vitals)
            self._inventory.record_vitals(uuid, whole, self._rules, now)

    async def _wait_out_hang(self, reading: asyncio.Future[dict[str, Vitals | None]]) -> None:
        self._is_hung = True
        problem = f"the driver has not given its vitals in {HANG_SECONDS:g} s, so they are not checked"
        self._inventory.mark_vitals_unknown(HealthNote("VitalsUnreadable", problem))
        await reading
        self._is_hung = False
        self.forget()


def _rules_in(settings: Settings) -> dict[str, CheckRule]:
    """Returns each check's rule. Whoever turned off all Xid checks expects no check to take a GPU out by default."""
    may_fail = not XidPolicy(settings.disabled_xids, ()).disables_all
    return {name: settings.checks.of(name, may_fail_by_default=may_fail) for name in DEFAULT_RULES}


def _state_of(record: GpuRecord) -> object:
    return record.xids, record.reset_time, record.hardware, record.probe.answered, bool(record.releases)


def _is_recovering(record: GpuRecord) -> bool:
    """Whether a repair may be waiting for the GPU's next vitals, so that a minute is too long."""
    fabric = record.checks.get(FABRIC_CHECK)
    is_registering = fabric is not None and not fabric.raised
    return record.probe.answered and (record.vitals_outdated or is_registering)


def _may_have_been_reset(before: GpuRecord, after: GpuRecord) -> bool:
    """A reading that began before a reset must not pass for one of the GPU as it is now."""
    return before.reset_time != after.reset_time or (after.vitals_outdated and not before.vitals_outdated)


def _with_fast_vitals(earlier: Vitals, fast: Vitals) -> Vitals:
    vitals = Vitals()
    vitals.CopyFrom(earlier)
    for name in FAST_VITALS:
        vitals.ClearField(name)
    vitals.MergeFrom(fast)
    return vitals
