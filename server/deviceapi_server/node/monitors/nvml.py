"""Discovers and probes the GPUs through NVML, and reports them to the inventory."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from deviceapi.clock import Clock
from deviceapi.errors import NotFound, Unavailable
from deviceapi.internal.runtime.tasks import uninterrupted
from deviceapi.internal.vocabulary import DRIVER_HUNG, DRIVER_RELEASED, DRIVER_SLOW, DRIVER_UNAVAILABLE
from deviceapi.keys import ObjectKey
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.interface import Driver, DriverError
from deviceapi_server.driver.session import DriverBusy, DriverSession
from deviceapi_server.node.health.xids import XidPolicy
from deviceapi_server.node.model.gpu_record import GpuRecord, HealthNote
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.monitors.xid_matcher import XidMatcher
from deviceapi_server.system.errors import NoDriver
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Timer, Trigger
from deviceapi_server.system.worker import Worker, settle

log = logging.getLogger(__name__)

PROBE_SECONDS = 5.0
HANG_SECONDS = 10.0
OPEN_SECONDS = 180.0
_RETRY_SECONDS = 1.0
_CLOSE_SECONDS = 0.1


class NvmlMonitor(Part):
    """Discovers the GPUs, probes them, listens for their Xids, and keeps the driver closed while one is released.

    It works in rounds, one at a time. A driver that fails or hangs makes health unknown, and holds up nothing else.
    """

    def __init__(self, driver: Driver, worker: Worker, inventory: Inventory, settings: Settings, clock: Clock) -> None:
        self._inventory = inventory
        self._clock = clock
        self._fails_on_init_error = settings.exits_without_a_driver
        self.trigger = Trigger(clock)
        self.watchdog = Timer(self._note_hang)
        self.has_tried = asyncio.Event()
        """Set once the driver has answered, failed or hung for the first time."""
        self.is_hung = self._is_slow = False
        self.xids = XidMatcher(
            inventory,
            XidPolicy(settings.disabled_xids, settings.enabled_xids),
            clock,
            probe_trigger=self.trigger,
            is_nvml_listening=lambda: self.session.is_listening,
        )
        self.session: DriverSession = DriverSession(driver, worker, self.xids.receive_event, self.trigger.fire)
        self._waiting_for_next_round: list[asyncio.Future[None]] = []
        self._waiting_for_this_round: list[asyncio.Future[None]] = []
        self._must_discover = self._must_reopen = False
        self._unreadable: Sequence[str] = ()
        self._problem = ""
        self._why_paused = ""
        self.is_upgrading = False
        """Set from a pause until the driver answers again."""

    def problems(self) -> dict[str, str]:
        return {"driver": self._problem or ("" if self._inventory.is_known else "the driver has not answered yet")}

    def reconfigure(self, settings: Settings) -> None:
        self.xids.policy = XidPolicy(settings.disabled_xids, settings.enabled_xids)

    def rediscover(self) -> None:
        """Begins a new discovery and probe."""
        self._must_discover = True
        self.trigger.fire()

    def pause(self, why: str) -> None:
        """Keeps the driver closed, so that its module can be unloaded, until this is called with an empty string."""
        self._why_paused = why
        self.is_upgrading |= bool(why)
        self.trigger.fire()

    async def refresh(self, *, reopen: bool = False) -> None:
        """Returns after a new discovery and probe or, while a GPU is released, once the driver is closed."""
        if self.is_hung:
            raise Unavailable(self._problem)
        self._must_reopen |= reopen
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting_for_next_round.append(done)
        self.rediscover()
        await done

    async def processes_on(self, uuid: str) -> list[int] | None:
        if self.is_hung:
            raise Unavailable(self._problem)
        try:
            async with asyncio.timeout(HANG_SECONDS):
                return await self.session.processes(uuid)
        except TimeoutError:
            raise Unavailable(f"the driver has not said what runs on {uuid} in {HANG_SECONDS:g} s") from None

    async def run(self) -> None:
        try:
            while True:
                self._waiting_for_this_round = self._waiting_for_next_round
                self._waiting_for_next_round = []
                self.watchdog.start(HANG_SECONDS)
                pause = await self._do_round()
                self.watchdog.cancel()
                self.is_hung = self._is_slow = False
                self.has_tried.set()
                for done in self._waiting_for_this_round:
                    settle(done, None, Unavailable(self._problem) if self._problem else None)
                await self.trigger.wait(pause)
        finally:
            self.watchdog.cancel()
            self.session.stop_listening()
            closing = self.session.close()
            await asyncio.wait([closing], timeout=_CLOSE_SECONDS)
            closing.cancel()
            self._fail_waiters("the server is stopping")

    async def _do_round(self) -> float:
        """Probes the GPUs, or keeps the driver closed during a release. Returns the seconds until the next round."""
        try:
            left = self._end_overdue_releases()
            if self._why_paused:
                self._note_problem(DRIVER_RELEASED, self._why_paused)
                await self.session.close()
                return PROBE_SECONDS
            if left is not None:
                await self._keep_closed()
                return min(left, PROBE_SECONDS)
            await self._survey()
            self.is_upgrading = bool(self._why_paused)
        except DriverBusy as error:
            self._note_problem(DRIVER_HUNG, str(error))
            return 0
        except DriverError as error:
            if self._fails_on_init_error and not self._inventory.is_known:
                raise NoDriver(f"{error}. To wait for the driver instead, set --fail-on-init-error=false") from None
            self._must_reopen = True
            self._note_problem(DRIVER_UNAVAILABLE, str(error))
            return _RETRY_SECONDS
        return PROBE_SECONDS

    def _end_overdue_releases(self) -> float | None:
        """Returns the seconds until the next release is overdue, or None if no release is left."""
        times_left = []
        for record in list(self._inventory.records.values()):
            for release in record.open_releases:
                # The monotonic clock runs on through a restart of the server, and no release outlives a boot.
                left = release.monotonic_deadline - self._clock.monotonic()
                if left > 0:
                    times_left.append(left)
                else:
                    log.warning("The release of %s ran out of time, with no reset reported", record.uuid)
                    self._inventory.end_release(record.uuid, release.id, reset_time=None)
        return min(times_left, default=None)

    async def _keep_closed(self) -> None:
        self._inventory.mark_health_unknown(
            HealthNote(DRIVER_RELEASED, "the driver is released for a GPU's repair"), self.xids.policy
        )
        self._inventory.trust_stored_gpus()
        others = [uuid for uuid, record in self._inventory.records.items() if not record.open_releases]
        await self.session.close(noting_processes_of=others)
        self._problem = ""

    async def _survey(self) -> None:
        inventory = self._inventory
        all_present = not (self._unreadable or inventory.problems().get("count")) and all(
            record.is_present for record in inventory.records.values()
        )
        discover = self._must_discover or not all_present
        reopen = self._must_reopen
        self._must_discover = self._must_reopen = False
        if reopen:
            await self.session.close()
        before = dict(inventory.records)
        survey = await self.session.survey(list(before), discover=discover)
        if self._problem:
            log.info("The driver answers")
        self._problem = ""
        if discovery := survey.discovery:
            for problem in set(discovery.problems).difference(self._unreadable):
                log.error("%s; the other GPUs are served, and this one is tried again", problem)
            self._unreadable = discovery.problems
            if not inventory.is_known:
                log.info("Found %d GPUs", len(discovery.gpus))

        began_at_reports = {uuid: record.faults.last_report for uuid, record in before.items()}
        inventory.record_survey(survey, began_at_reports, self._xid_wait_error(), self.xids.policy)
        self.xids.retry_after_discovery()
        if not discovery and any(_is_outdated(before[uuid], record) for uuid, record in inventory.records.items()):
            self.rediscover()
        stored_adapters = discovery.display_adapters & inventory.records.keys() if discovery else frozenset()
        for uuid in stored_adapters:
            with contextlib.suppress(Unavailable, NotFound):  # With a failing disk, the next discovery tries again.
                await uninterrupted(inventory.remove(ObjectKey(uuid)))
                log.warning("%s was stored as a GPU, but is a display adapter, and is no longer served", uuid)

    def _xid_wait_error(self) -> str:
        if self.session.xid_wait_overdue_seconds <= HANG_SECONDS:
            return ""
        return self.session.event_error or "the wait for Xids has hung"

    def _note_hang(self) -> None:
        self.has_tried.set()
        if self.session.is_opening_or_closing and not self._is_slow:
            self._is_slow = True
            self._note_problem(DRIVER_SLOW, "the driver is slow to open or close; nvidia-persistenced makes it quick")
            self.watchdog.start(OPEN_SECONDS - HANG_SECONDS)
            return
        self.is_hung = True
        seconds = OPEN_SECONDS if self._is_slow else HANG_SECONDS
        self._note_problem(DRIVER_HUNG, f"the driver has not answered for {seconds:g} s; see the kernel's log")
        self._fail_waiters(self._problem)

    def _note_problem(self, reason: str, problem: str) -> None:
        if problem != self._problem:
            log.error("Waiting for the driver: %s", problem)
        self._problem = problem
        self._inventory.mark_health_unknown(HealthNote(reason, problem), self.xids.policy)

    def _fail_waiters(self, problem: str) -> None:
        for done in (*self._waiting_for_this_round, *self._waiting_for_next_round):
            settle(done, None, Unavailable(problem))


def _is_outdated(before: GpuRecord, probed: GpuRecord) -> bool:
    """Whether a probe shows that the GPU must be described anew. A reset brings back facts that it withheld."""
    return probed.has_new_mig_layout(probed.probe) or probed.reset_time != before.reset_time
