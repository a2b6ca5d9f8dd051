"""Starts and stops a manager's parts in order: its connection, its probes, its election, and then its work."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, NamedTuple

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.keys import ObjectKey
from deviceapi_client._controllers.controller import Controller
from deviceapi_client._factory import InformerFactory
from deviceapi_client._manager.budget import ManagedBudget
from deviceapi_client._manager.program import Program
from deviceapi_client._manager.reusable import ReusableClientset
from deviceapi_client._transport.connection import require_kubernetes

if TYPE_CHECKING:
    from deviceapi_client._manager.leader import LeaderElection
    from deviceapi_client._manager.probes import ManagerProbes

log = logging.getLogger("deviceapi_client")


class Settings(NamedTuple):
    name: str
    metrics_address: tuple[str, int] | None
    lease: ObjectKey | None
    lease_duration: int
    grace: float


class Runner:
    """Holds what has been added to a manager, and runs it, as often as it is asked to."""

    def __init__(self, clientset: ReusableClientset, informers: InformerFactory, settings: Settings) -> None:
        self._clientset = clientset
        self._informers = informers
        self._settings = settings
        self.lifespans: list[Callable[[], contextlib.AbstractAsyncContextManager[None]]] = []
        self.budgets: dict[ObjectKey, ManagedBudget] = {}
        self.is_running = False
        self._controllers: list[Controller] = []
        self._election: LeaderElection | None = None
        self._probes: ManagerProbes | None = None
        self._tasks: TaskScope | None = None
        self._controller_tasks: list[asyncio.Task[None]] = []
        self._stopping = asyncio.Event()
        self._stopped_at = 0.0

    @property
    def is_leader(self) -> bool:
        return self._election.is_leader if self._election else self.is_running and not self._settings.lease

    def add(self, controller: Controller) -> None:
        self._controllers.append(controller)
        if self._tasks:
            self._controller_tasks.append(self._tasks.spawn(controller.run(), controller.name))

    def stop(self) -> None:
        if not self._stopping.is_set():
            self._stopped_at = time.monotonic()
        self._stopping.set()
        if self._election:
            self._election.withdraw()
        if self.is_running:
            for controller in self._controllers:
                controller.stop(self._settings.grace)

    def run_as_program(self) -> None:
        program = Program(self._settings.name)

        async def main() -> None:
            async with self.running(program):
                log.info("%s has started", self._settings.name)
                await self._stopping.wait()

        program.run(main, self._stop_for_a_signal)

    @contextlib.asynccontextmanager
    async def running(self, program: Program | None = None) -> AsyncIterator[None]:
        if self.is_running:
            raise RuntimeError("the manager is already running")
        async with contextlib.AsyncExitStack() as run:
            self.is_running = True
            self._stopping = asyncio.Event()
            run.callback(self._reset_after_run, len(self._controllers))
            await run.enter_async_context(self._clientset)
            await run.enter_async_context(self._informers)
            if self._settings.metrics_address and not self._clientset.is_on_a_fake:
                await self._serve_probes(run, self._settings.metrics_address)
            lease = self._settings.lease
            await run.enter_async_context(self._working_once_elected(lease, program) if lease else self._working())
            if self._probes:
                self._probes.has_started = True
            yield

    @contextlib.asynccontextmanager
    async def _working_once_elected(self, lease: ObjectKey, program: Program | None) -> AsyncIterator[None]:
        require_kubernetes()
        from deviceapi_client._manager.leader import LeaderElection

        end_within = program.end_within if program else lambda _: None
        election = LeaderElection(self._informers, lease, self._settings.lease_duration, end_within)
        self._election = election

        async def take_part() -> None:
            async with election.running():
                if await election.wait_until_won() and not self._stopping.is_set():
                    async with self._working():
                        election.has_begun_work = True
                        await self._stopping.wait()
                    # The Lease is renewed until the work has ended. A reconcile that was cancelled may leave a thread.
                    if program:
                        await program.wait_for_threads()
                    else:
                        election.may_have_left_work = time.monotonic() - self._stopped_at >= self._settings.grace

        async with TaskScope() as tasks:
            taking_part = tasks.spawn(take_part(), "leader election")
            yield
            self.stop()
            await asyncio.wait([taking_part])

    @contextlib.asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as work:
            for lifespan in self.lifespans:
                await work.enter_async_context(lifespan())
            tasks = await work.enter_async_context(TaskScope())
            self._controller_tasks = [tasks.spawn(each.run(), each.name) for each in self._controllers]
            self._tasks = tasks
            try:
                await asyncio.sleep(0)  # This lets them start, so that a fake's `settle` knows of them.
                yield
            finally:
                self._tasks = None
            self.stop()
            if self._controller_tasks:
                await asyncio.wait(self._controller_tasks)

    async def _serve_probes(self, run: contextlib.AsyncExitStack, address: tuple[str, int]) -> None:
        # These are imported late, so that an agent with no metrics does not load prometheus_client.
        from deviceapi.internal.runtime.probes import serving
        from deviceapi_client._manager.probes import ManagerProbes

        self._probes = self._probes or ManagerProbes(self._clientset, self.budgets)
        self._probes.has_started = False
        try:
            port = await run.enter_async_context(serving(self._probes, address))
        except OSError as error:
            raise Invalid(f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}") from None
        log.info("Serving metrics and probes on port %d", port)

    def _stop_for_a_signal(self) -> bool:
        """Stops gracefully, unless it is stopping already or is still starting. Returns whether it did."""
        is_a_candidate = self._election is not None and not self._election.has_won
        if self._stopping.is_set() or not (self._tasks or is_a_candidate):
            return False
        log.info("%s is stopping", self._settings.name)
        self.stop()
        return True

    def _reset_after_run(self, controllers_before: int) -> None:
        self.is_running = False
        self._election = None
        del self._controllers[controllers_before:]
        for controller in self._controllers:
            controller.reset()
        for budget in self.budgets.values():
            budget.reset()
