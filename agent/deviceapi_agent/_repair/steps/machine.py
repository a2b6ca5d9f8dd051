"""A GPU's repair, as a state machine whose state is its ledger.

    idle ─► draining ─┬─► resetting ─┬─► testing ─► idle
                      └─► rebooting ─┘

Each step looks at the GPU as it is, and either stores the next step or says what it waits for. So an agent that is
killed anywhere goes on from there. An attempt is stored before it is made, and a step that fails goes back to idle.
"""

import copy
from datetime import timedelta
from typing import NamedTuple

from deviceapi.conditions import find_condition
from deviceapi.internal.fleet.repairs import BURN_IN, NEEDS_PERSON, RATE_SPAN, RETRY, WAITING_FOR_IDLE
from deviceapi.internal.fleet.summaries import some
from deviceapi.internal.verdicts import RESET_ACTION, resets_only_with_its_peers
from deviceapi_agent._commands.runner import CommandRunner
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Step
from deviceapi_agent._repair.limits.fleet import NONE_TO_SPARE, FleetLimits, waiting
from deviceapi_agent._repair.needs import Need, Remedy, awaits_a_probe, need_of
from deviceapi_agent._repair.policy import Mode, Policy
from deviceapi_agent._repair.steps.draining import DrainStep, TellPod
from deviceapi_agent._repair.steps.resetting import Attempts
from deviceapi_agent._repair.steps.testing import BurnIn
from deviceapi_agent._sources.cluster_caches import ClusterCaches

_MONITORS_TIME = timedelta(minutes=10)
_SLOW_LOOK_SECONDS = 60.0


class Node(NamedTuple):
    """What its other GPUs mean for this one."""

    busy_with: str = ""
    awaits_reboot: bool = False

    def why_not(self, remedy: Remedy) -> str:
        is_in_danger = self.awaits_reboot and remedy is Remedy.RESET
        return self.busy_with or ("the node may be rebooted at any moment" if is_in_danger else "")


class Steps:
    def __init__(
        self, caches: ClusterCaches, fleet: FleetLimits, jobs: CommandRunner, policy: Policy, tell_pod: TellPod
    ) -> None:
        self._cluster = caches.cluster
        self._fleet = fleet
        self._policy = policy
        self._attempts = Attempts(caches.cluster, fleet, jobs, policy)
        self._burn_in = BurnIn(caches.cluster, fleet, jobs, policy)
        self._clearing = DrainStep(caches, fleet, self._attempts, policy.drain_timeout, tell_pod)

    async def advance(self, case: GpuRepair, node: Node) -> RepairStatus | None:
        """Takes it as far as it goes now."""
        await self._take_retry(case)
        await self._attempts.end_stray_releases(case)
        while True:
            await case.hold_if_due()
            await self._report_failures(case)
            before = case.ledger
            standing = await self._step(case, node)
            if standing or case.ledger == before:
                await case.hold_if_due()
                await case.show(standing)
                return standing

    async def _step(self, case: GpuRepair, node: Node) -> RepairStatus | None:
        need = None if self._policy.mode is Mode.OFF else need_of(case.gpu)
        match case.ledger.step:
            case Step.IDLE:
                return await self._consider(case, need, node)
            case Step.DRAINING:
                return await self._clear_the_way(case, need, node)
            case Step.RESETTING:
                return await self._attempts.follow_reset(case)
            case Step.REBOOTING:
                return await self._attempts.follow_reboot(case, need)
            case Step.TESTING:
                return await self._burn_in.advance(case, node.busy_with)

    async def _take_retry(self, case: GpuRepair) -> None:
        request = find_condition(case.gpu, RETRY)
        if request is None:
            return
        if case.shown_step == NEEDS_PERSON and case.ledger.step in (Step.IDLE, Step.DRAINING, Step.REBOOTING):
            if burn_in := copy.copy(find_condition(case.gpu, BURN_IN)):
                burn_in.recommended_action = RESET_ACTION
                await case.set(burn_in)
            await case.go_to(Step.IDLE, attempts=(), answered=(), owes_burn_in=False)
            await case.note("RepairRetried", f"its attempts are forgotten, at the request of {request.writer}")
        await case.remove(RETRY)

    async def _report_failures(self, case: GpuRepair) -> None:
        for name in case.ledger.unreported_failures:
            if self._policy.mode is Mode.ON and not await self._fleet.has_counted_failure(name):
                return
            await case.store(unreported_failures=case.ledger.unreported_failures[1:])

    async def _consider(self, case: GpuRepair, need: Need | None, node: Node) -> RepairStatus | None:
        ledger = case.ledger
        now = self._cluster.now()
        if ledger.owes_burn_in and (not case.gpu.status.faults or self._policy.mode is not Mode.ON):
            await case.go_to(Step.TESTING, given_up=ledger.given_up)
            return None
        if need is None:
            await case.go_to(Step.IDLE, answered=())
            return None
        if awaits_a_probe(case.gpu):
            return await self._attempts.await_the_driver(case, need)
        if need.remedy is Remedy.PERSON:
            return case.needs_person(_why_a_person(case, need), need)
        if all(cause.verdict in ledger.answered for cause in need.causes):
            return await self._await_the_monitor(case, need)
        if ledger.attempts and (returned := ledger.attempts[-1].returned) and now - returned < RATE_SPAN:
            await case.fail(f"the GPU is faulty again within the hour: {need.told}")
            return None
        if why := ledger.given_up or self._why_give_up(case, need):
            await case.store(given_up=why)
            return case.needs_person(why, need)
        if self._policy.mode is Mode.DRY_RUN:
            return RepairStatus("DryRun", f"repair would {_plan(case, need)}")
        return await self._begin(case, need, node)

    async def _await_the_monitor(self, case: GpuRepair, need: Need) -> RepairStatus | None:
        last = case.ledger.attempts[-1]
        left = ((last.returned or last.time) + _MONITORS_TIME - self._cluster.now()).total_seconds()
        if left > 0:
            return RepairStatus(
                "AwaitingMonitor", f"after its {last.remedy}, this has yet to be lifted: {need.told}", left
            )
        why = f"the client that asked for the {last.remedy} has not lifted its verdict"
        await case.fail(why, given_up=why)
        return None

    def _why_give_up(self, case: GpuRepair, need: Need) -> str:
        count = len(case.ledger.recent_attempts(self._cluster.now()))
        if count >= self._policy.max_attempts:
            return f"it has had {count} attempt{'s' if count > 1 else ''} in 24 hours"
        if need.remedy is Remedy.RESET and not self._policy.reset_command and resets_only_with_its_peers(case.gpu):
            return "before Ampere, a GPU can be reset only together with its NVLink peers"
        return ""

    async def _begin(self, case: GpuRepair, need: Need, node: Node) -> RepairStatus | None:
        if not need.is_urgent and case.is_held:
            return RepairStatus(WAITING_FOR_IDLE, f"it is reset once no pod holds it. Cause: {need.told}")
        if not (need.is_urgent or self._fleet.brake.has_repairs_to_spare):
            return RepairStatus("Waiting", NONE_TO_SPARE, _SLOW_LOOK_SECONDS)
        if case.ledger.unreported_failures:
            return waiting("no repair starts until the cluster has counted its last failure")
        name = case.name_for_the_fleet(need.remedy, case.gpu.status.boot_id, number := case.ledger.number + 1)
        if why := node.why_not(need.remedy) or await self._fleet.why_not(new_repair=name, is_urgent=need.is_urgent):
            return waiting(why)
        await case.go_to(Step.DRAINING, number=number)
        await case.note("RepairStarted", f"repair {number} will {_plan(case, need)}")
        return None

    async def _clear_the_way(self, case: GpuRepair, need: Need | None, node: Node) -> RepairStatus | None:
        if (
            need is None
            or need.remedy is Remedy.PERSON
            or self._policy.mode is not Mode.ON
            or awaits_a_probe(case.gpu)
            or (case.is_held and not need.is_urgent)
        ):
            await case.go_to(Step.IDLE)
            return None
        return await self._clearing.advance(case, need, node.why_not(need.remedy))


def _why_a_person(case: GpuRepair, need: Need) -> str:
    if find_condition(case.gpu, BURN_IN):
        return "it has failed its burn-in"
    return f"repair does not act on {need.action}{'' if need.is_urgent else ' for a warning'}"


def _plan(case: GpuRepair, need: Need) -> str:
    pods = list(dict.fromkeys(f"{held.namespace}/{held.pod}" for held in need.victims(case.gpu) if held.pod))
    first = f"evict {some(pods)}, and " if pods else "wait until it is idle, and " if case.is_held else ""
    return f"{first}{'reset it' if need.remedy is Remedy.RESET else 'ask for a reboot'}. Cause: {need.told}"
