"""A GPU's repair, as a state machine whose state is its ledger.

    idle ─► draining ─┬─► resetting ─┬─► testing ─► idle
                      └─► rebooting ─┘

Each step looks at the GPU as it is, and either stores the next step or says what it waits for. So an agent that is
killed anywhere goes on from there. An attempt is stored before it is made, and a step that fails goes back to idle.
"""

import copy
from collections.abc import Callable
from datetime import timedelta

from deviceapi.conditions import find_condition
from deviceapi.internal.cluster import Document
from deviceapi.internal.repairs import BURN_IN, NEEDS_PERSON, RATE_SPAN, RETRY
from deviceapi.internal.summaries import holders_of, some
from deviceapi_agent._place import Place
from deviceapi_agent._repair import host
from deviceapi_agent._repair.attempts import Attempts
from deviceapi_agent._repair.case import Case, Standing
from deviceapi_agent._repair.drain import CONFIRMATION_SECONDS, Drain
from deviceapi_agent._repair.fleet import ASK_AGAIN_SECONDS, Fleet
from deviceapi_agent._repair.jobs import Jobs
from deviceapi_agent._repair.ledger import Step
from deviceapi_agent._repair.needs import RESET_ACTION, Need, Remedy, awaits_a_probe, need_of
from deviceapi_agent._repair.policy import Mode, Policy

_MONITORS_TIME = timedelta(minutes=10)
_SLOW_LOOK_SECONDS = 60.0
# How often a reset is tried again that a process has stood in the way of, beyond the drain's time.
_PROCESS_SECONDS = 300.0

TellPod = Callable[[Document, str, str], None]


class Steps:
    def __init__(self, place: Place, fleet: Fleet, jobs: Jobs, policy: Policy, tell_pod: TellPod) -> None:
        self._cluster, self._fleet, self._policy, self._tell_pod = place.cluster, fleet, policy, tell_pod
        self._drain, self._attempts = Drain(place), Attempts(place.cluster, fleet, jobs, policy)
        self._blocked_until: dict[str, float] = {}

    async def advance(self, case: Case, node_is_busy: str) -> Standing | None:
        """Takes it as far as it goes now. `node_is_busy` says with what."""
        await self._take_retry(case)
        await self._attempts.end_stray_releases(case)
        while True:
            await case.hold_if_due()
            await self._report_failures(case)
            before = case.ledger
            standing = await self._step(case, node_is_busy)
            if standing or case.ledger == before:
                await case.hold_if_due()
                await case.show(standing)
                return standing

    async def _step(self, case: Case, node_is_busy: str) -> Standing | None:
        need = None if self._policy.mode is Mode.OFF else need_of(case.gpu)
        match case.ledger.step:
            case Step.IDLE:
                return await self._consider(case, need, node_is_busy)
            case Step.DRAINING:
                return await self._clear_the_way(case, need, node_is_busy)
            case Step.RESETTING:
                return await self._attempts.follow_reset(case)
            case Step.REBOOTING:
                return await self._attempts.follow_reboot(case, need)
            case Step.TESTING:
                return await self._attempts.test(case, node_is_busy)

    async def _take_retry(self, case: Case) -> None:
        if (request := find_condition(case.gpu, RETRY)) is None:
            return
        if case.shown_step == NEEDS_PERSON and case.ledger.step in (Step.IDLE, Step.DRAINING, Step.REBOOTING):
            if burn_in := copy.copy(find_condition(case.gpu, BURN_IN)):
                burn_in.recommended_action = RESET_ACTION
                await case.set(burn_in)
            await case.go_to(Step.IDLE, attempts=(), answered=())
            self._blocked_until.pop(case.uuid, None)
            await case.note("RepairRetried", f"its attempts are forgotten, at the request of {request.writer}")
        await case.remove(RETRY)

    async def _report_failures(self, case: Case) -> None:
        for name in case.ledger.unreported_failures:
            if self._policy.mode is Mode.ON and not await self._fleet.has_counted_failure(name):
                return
            await case.store(unreported_failures=case.ledger.unreported_failures[1:])

    async def _consider(self, case: Case, need: Need | None, node_is_busy: str) -> Standing | None:
        if need is None:
            await case.store(given_up="", answered=())
            return None
        if awaits_a_probe(case.gpu):
            return Standing("Waiting", "the driver has not answered since the reboot")
        if need.remedy is Remedy.PERSON:
            return case.needs_person(
                f"repair does not act on {need.action}{'' if need.is_urgent else ' for a warning'}", need
            )
        if all(cause.verdict in case.ledger.answered for cause in need.causes):
            return self._await_the_monitor(case, need)
        if self._has_relapsed(case):
            await case.fail(f"within the hour, {need.told}")
            return None
        if why := case.ledger.given_up or self._why_give_up(case, need):
            await case.store(given_up=why)
            return case.needs_person(why, need)
        if self._policy.mode is Mode.DRY_RUN:
            return Standing("DryRun", f"{_plan(case, need)}. Cause: {need.told}")
        return await self._begin(case, need, node_is_busy)

    def _await_the_monitor(self, case: Case, need: Need) -> Standing:
        last = case.ledger.attempts[-1]
        if (left := (last.time + _MONITORS_TIME - self._cluster.now()).total_seconds()) > 0:
            return Standing(
                "AwaitingMonitor", f"it has had its {last.remedy}, and waits for this to be lifted: {need.told}", left
            )
        return case.needs_person(
            f"it has had its {last.remedy}, but the client that asked has not lifted its verdict", need
        )

    def _has_relapsed(self, case: Case) -> bool:
        last = next(reversed(case.ledger.attempts), None)
        return last is not None and last.has_worked and self._cluster.now() - last.time < RATE_SPAN

    def _why_give_up(self, case: Case, need: Need) -> str:
        if (count := len(case.ledger.recent_attempts(self._cluster.now()))) >= self._policy.max_attempts:
            return f"it has had {count} attempt{'s' if count > 1 else ''} in 24 hours"
        if need.remedy is Remedy.RESET and not self._policy.reset_command and host.resets_only_with_its_peers(case.gpu):
            return "before Ampere, a GPU can be reset only together with its NVLink peers"
        return ""

    async def _begin(self, case: Case, need: Need, node_is_busy: str) -> Standing | None:
        if not need.is_urgent and case.is_held:
            return Standing("WaitingForIdle", f"it is reset once no pod holds it. Cause: {need.told}")
        if not (need.is_urgent or self._fleet.brake.has_repairs_to_spare):
            return Standing("Waiting", "the fleet keeps the rest of this hour's repairs for faults", _SLOW_LOOK_SECONDS)
        if case.ledger.unreported_failures:
            return _waiting("no repair starts until the cluster has counted its last failure")
        number, status = case.ledger.number + 1, case.gpu.status
        # One reboot serves all of the node's GPUs.
        name = f"boot {status.boot_id}" if need.remedy is Remedy.REBOOT else f"{status.hardware.index}/{number}"
        if why := node_is_busy or await self._fleet.why_not(new_repair=name):
            return _waiting(why)
        await case.go_to(Step.DRAINING, number=number)
        await case.note("RepairStarted", f"{_plan(case, need).replace('would', 'will', 1)}. Cause: {need.told}")
        return None

    async def _clear_the_way(self, case: Case, need: Need | None, node_is_busy: str) -> Standing | None:
        if (
            need is None
            or need.remedy is Remedy.PERSON
            or self._policy.mode is not Mode.ON
            or awaits_a_probe(case.gpu)
            or (case.is_held and not need.is_urgent)
        ):
            await case.go_to(Step.IDLE)
            return None
        now, status = self._cluster.clock.monotonic(), case.gpu.status
        if case.ledger.given_up and (case.is_held or now < self._blocked_until.get(case.uuid, now)):
            return self._blocked(case, need)
        if not status.allocations_known:
            return await self._wait_passively(case, need, "the kubelet has not said who holds it")
        if status.allocations and not need.victims(case.gpu):
            return await self._wait_passively(
                case, need, f"its sound MIG devices are held by {some(holders_of(case.gpu))}"
            )
        if why := node_is_busy or await self._fleet.why_not():
            await case.store(waiting_since=None)
            return _waiting(why)
        obstacle = await self._evict(case, need) if status.allocations else ""
        if not (obstacle := obstacle or await self._attempts.make(case, need)):
            return None
        if need.is_urgent and not case.ledger.given_up and await self._has_time_left(case, is_passive=False):
            return Standing("Draining", obstacle, CONFIRMATION_SECONDS, is_busy=True)
        await case.store(given_up=obstacle[:400])
        self._blocked_until[case.uuid] = now + _PROCESS_SECONDS * (not case.is_held)
        return self._blocked(case, need)

    def _blocked(self, case: Case, need: Need) -> Standing:
        if need.is_urgent:
            return case.needs_person(f"its drain has timed out: {case.ledger.given_up}", need, _SLOW_LOOK_SECONDS)
        return Standing("WaitingForIdle", f"{case.ledger.given_up}. Cause: {need.told}", _SLOW_LOOK_SECONDS)

    async def _wait_passively(self, case: Case, need: Need, obstacle: str) -> Standing:
        """It may take days, so it has no turn meanwhile."""
        if await self._has_time_left(case, is_passive=True):
            return Standing("WaitingForIdle", obstacle, _SLOW_LOOK_SECONDS)
        return case.needs_person(f"its drain has timed out: {obstacle}", need)

    async def _has_time_left(self, case: Case, *, is_passive: bool) -> bool:
        since, now = case.ledger.waiting_since, self._cluster.now()
        if since is None or is_passive != case.ledger.is_waiting_passively:
            await case.store(waiting_since=(since := now), is_waiting_passively=is_passive)
        return (now - since).total_seconds() < self._policy.drain_timeout

    async def _evict(self, case: Case, need: Need) -> str:
        async def tell(pod: Document) -> None:
            self._tell_pod(pod, "EvictedForGpuRepair", f"{case.title} of this pod needs a {need.remedy}: {need.told}")
            await case.note("Evicted", f"{pod['namespace']}/{pod['name']} is evicted: {need.told}", "Warning")

        # A process on a GPU that has left the bus may never end, but for the reboot.
        is_for_a_reboot = need.remedy is Remedy.REBOOT
        return await self._drain.evict(case.gpu, need.victims(case.gpu), tell, passes_over_the_hung=is_for_a_reboot)


def _waiting(why: str) -> Standing:
    return Standing("Waiting", why, ASK_AGAIN_SECONDS / 4)


def _plan(case: Case, need: Need) -> str:
    pods = list(dict.fromkeys(f"{held.namespace}/{held.pod}" for held in need.victims(case.gpu) if held.pod))
    first = f"evict {some(pods)}, and " if pods else "wait until it is idle, and " if case.is_held else ""
    return f"repair would {first}{'reset it' if need.remedy is Remedy.RESET else 'ask for a reboot'}"
