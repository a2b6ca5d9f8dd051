"""The reconciler of burn-in. It goes over all of the node's GPUs, and tests one of them at a time."""

import asyncio
from collections.abc import Callable, Sequence

from deviceapi.conditions import find_condition
from deviceapi.errors import ApiError, FailedPrecondition
from deviceapi.internal.burn_ins import REQUESTED, TEST_SUSPECTED, Cause
from deviceapi.internal.fleet.repairs import DRAINING, PROGRESS, RESETTING
from deviceapi.internal.vocabulary import BURN_IN_SLOW
from deviceapi.v1alpha1 import BurnIn, Condition, Event, Gpu
from deviceapi_agent._burn_in.conditions import Conditions, is_unconfirmed
from deviceapi_agent._burn_in.failures import Failures
from deviceapi_agent._burn_in.fleet import FleetBudget
from deviceapi_agent._burn_in.policy import BurnInPolicy
from deviceapi_agent._burn_in.program import TestProgram
from deviceapi_agent._burn_in.rates import slowness_of
from deviceapi_agent._burn_in.runs import Runs, own_test_of
from deviceapi_agent._burn_in.schedule import REFUSED_SECONDS, Schedule
from deviceapi_agent._commands.driver_root import DriverRoot
from deviceapi_agent._commands.runner import POLL_SECONDS, CommandRunner
from deviceapi_agent._sources.checks import AgentChecks
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_client import GpuClient, ObjectKey, Result

_ACTIVITY = "burn in"
_IDLE_POLL_SECONDS = 30.0
_BUDGETED = (Cause.REPORT, Cause.SLOW, Cause.ROUTINE)
_TRANSIENT_CONDITIONS = (REQUESTED, TEST_SUSPECTED, BURN_IN_SLOW)


class Tester:
    """While a test runs it never waits for the cluster, since a pod may be waiting for that test to stop."""

    def __init__(
        self,
        local: LocalInformers,
        caches: ClusterCaches,
        checks: AgentChecks,
        gpus: GpuClient,
        policy: BurnInPolicy,
        *,
        runner: CommandRunner,
        driver_root: DriverRoot,
        may_run_commands: bool,
    ) -> None:
        self.has_a_test = policy.is_on or (may_run_commands and bool(policy.burn_in_command))
        self._local = local
        self._gpus = gpus
        self._error_log = caches.error_log
        self._program = TestProgram(policy.burn_in_command, policy.burn_in_timeout, driver_root)
        self._schedule = Schedule(policy, local.clock)
        self._conditions = Conditions(gpus)
        self._fleet = FleetBudget(caches, checks, policy, self._program.name)
        self._failures = Failures(self._conditions, self._schedule, self._fleet, self._program.name)
        self._runs = Runs(gpus, runner, self._program, self._schedule, local.clock)
        self._lock = asyncio.Lock()
        self._why_no_tests = "" if self.has_a_test else "burn-in is off"
        self.on_report: Callable[[], None] = lambda: None
        note_holders = self._schedule.note_holders
        local.gpus.add_event_handler(on_add=note_holders, on_update=lambda _, new: note_holders(new))
        local.events.add_event_handler(on_add=self._note_event, on_update=lambda _, new: self._note_event(new))

    async def __call__(self, _: ObjectKey) -> Result:
        if not (self.has_a_test or any(map(_has_traces_of_a_test, self._local.gpus.lister.list()))):
            return Result()
        try:
            async with self._lock:
                delay = await self._reconcile()
        except ApiError as error:  # There is no back-off, which would keep a pod waiting.
            self._error_log.report_failure(_ACTIVITY, error)
            return Result(requeue_after=REFUSED_SECONDS)
        self._error_log.report_success(_ACTIVITY)
        return Result(requeue_after=delay)

    async def begin_for_repair(self, gpu: Gpu) -> str:
        """Returns the test's id, or an empty string while another test runs. Raises FailedPrecondition."""
        async with self._lock:
            gpus = await self._list()
            return "" if any(map(own_test_of, gpus)) else await self._runs.begin(gpu, gpus, Cause.REPAIR)

    async def give_up(self) -> None:
        """Call it as the agent stops, so that no pod waits for a test that nobody follows."""
        self._why_no_tests = "the agent stops"
        async with self._lock:
            gpus = self._local.gpus.lister.list() if self._local.gpus.has_synced else []
            for gpu in filter(own_test_of, gpus):
                await self._runs.follow(gpu, gpus, self._why_no_tests)
            await self._runs.stop_forgotten([])
        await self._fleet.release_slot()

    def _note_event(self, event: Event) -> None:
        if event.report:
            self._schedule.note_report(event)
            self.on_report()

    async def _list(self) -> list[Gpu]:
        """The cache may lag behind the last reconcile or the kubelet."""
        return (await self._gpus.list(field_selector="status.discovered=true")).items

    async def _reconcile(self) -> float:
        """Returns when to look again."""
        gpus = await self._list()
        await self._runs.stop_forgotten(gpus)
        for gpu in filter(own_test_of, gpus):
            is_repairs_own = (own_test_of(gpu) or BurnIn()).cause == Cause.REPAIR
            why_stop = self._why_no_tests or ("" if is_repairs_own else _why_repair_needs_quiet(gpus))
            if not await self._runs.follow(gpu, gpus, why_stop):
                return POLL_SECONDS
            gpus = await self._list()
        if not self.has_a_test:
            await self._tidy_up(gpus)
            return _IDLE_POLL_SECONDS
        while await self._failures.end_suspicion_if_over(gpus) or await self._failures.decide(gpus):
            gpus = await self._list()
        for gpu in gpus:
            await self._conditions.show_slowness(gpu, "; ".join(slowness_of(gpu, gpus).twice))
        due = [] if self._why_no_tests or _why_repair_needs_quiet(gpus) else self._schedule.due(gpus)
        for cause, gpu in due:
            if await self._try_to_begin(gpu, gpus, cause):
                return POLL_SECONDS
        await self._fleet.release_slot()
        return REFUSED_SECONDS if due else _IDLE_POLL_SECONDS

    async def _try_to_begin(self, gpu: Gpu, gpus: Sequence[Gpu], cause: Cause) -> bool:
        if cause in _BUDGETED and not await self._fleet.allows_a_routine_test(self._program.seconds_for(gpu)):
            return False
        try:
            await self._runs.begin(gpu, gpus, cause)
        except FailedPrecondition as refusal:
            self._schedule.note_refusal(gpu, cause)
            await self._conditions.show_wait(gpu, "Waiting", f"its burn-in cannot start: {refusal}")
            return False
        return True

    async def _tidy_up(self, gpus: Sequence[Gpu]) -> None:
        """With no test, nothing else would end these conditions. A failure stays."""
        for gpu in gpus:
            if is_unconfirmed(gpu):
                await self._conditions.confirm_failure(gpu)
            if find_condition(gpu, REQUESTED):
                message = "a test was asked for, but this node's agent runs without --burn-in"
                await self._gpus.record_event(gpu.key, reason="BurnInNotRun", message=message, severity="Warning")
            for type in _TRANSIENT_CONDITIONS:
                await self._conditions.remove(gpu, type)


def _has_traces_of_a_test(gpu: Gpu) -> bool:
    has_a_condition = any(each.type in _TRANSIENT_CONDITIONS for each in gpu.status.conditions)
    return has_a_condition or is_unconfirmed(gpu) or own_test_of(gpu) is not None


def _why_repair_needs_quiet(gpus: Sequence[Gpu]) -> str:
    """Starting CUDA may open every GPU of the node, and the driver resets none that is open."""
    for gpu in gpus:
        step = (find_condition(gpu, PROGRESS) or Condition()).reason
        if step == RESETTING or (step == DRAINING and not gpu.status.allocations) or gpu.status.releases:
            return f"GPU {gpu.status.hardware.index} is being reset"
    return ""
