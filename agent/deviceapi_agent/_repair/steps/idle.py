"""The idle step, which decides whether a repair begins."""

from datetime import timedelta

from deviceapi.conditions import is_condition_false
from deviceapi.health import Action
from deviceapi.internal.cluster.limits import HOUR
from deviceapi.internal.fleet.needs import Need, Remedy, awaits_a_probe, is_missing, resets_only_with_its_peers
from deviceapi.internal.fleet.repairs import AWAITING_MONITOR, DRY_RUN, WAITING, WAITING_FOR_IDLE
from deviceapi.internal.fleet.summaries import some
from deviceapi.internal.vocabulary import BURN_IN_READY, REPEATED_FAULTS
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Draining, Idle, Testing
from deviceapi_agent._repair.limits.fleet import waiting
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._repair.steps.context import SLOW_POLL_SECONDS, OtherRepairs, StepContext
from deviceapi_agent._repair.steps.rebooting import RebootStep

_MONITOR_GRACE = timedelta(minutes=10)
"""How long a client has to lift its finding after the reset or reboot that it asked for."""


class IdleStep:
    """Begins a repair if the GPU needs one and the limits allow it, and otherwise says why not."""

    def __init__(self, context: StepContext, reboot: RebootStep) -> None:
        self._cluster = context.cluster
        self._limits = context.limits
        self._monitors = context.monitors
        self._policy = context.policy
        self._reboot = reboot

    async def advance(
        self, repair: GpuRepair, state: Idle, need: Need | None, others: OtherRepairs
    ) -> RepairStatus | None:
        ledger = repair.ledger
        if ledger.owes_burn_in and (not repair.gpu.status.faults or self._policy.mode is not Mode.ON):
            await repair.go_to(Testing(given_up=state.given_up))
            return None
        if need is None:
            await repair.go_to(Idle(), answered=(), why_no_reset="")
            return None
        if awaits_a_probe(repair.gpu):
            return await self._reboot.wait_for_the_driver(repair, state, need)
        if need.remedy is Remedy.PERSON:
            return repair.needs_person(_why_a_person(repair, need), need)
        if all(repair.client_finding_id(cause) in ledger.answered for cause in need.causes):
            return await self._wait_for_the_monitor(repair, need)
        returned = ledger.attempts[-1].returned if ledger.attempts else None
        if returned and self._cluster.now() - returned < HOUR:
            await repair.fail(f"the GPU is faulty again within the hour: {need.describe()}", escalates=False)
            return None
        if self._can_only_be_rebooted(repair, need):
            await repair.store(why_no_reset="before Ampere, a GPU can be reset only together with its NVLink peers")
            return None
        if why := state.given_up or self._why_give_up(repair):
            await repair.update_state(given_up=why)
            return repair.needs_person(why, need)
        if need.remedy is Remedy.RESET and ledger.why_no_reset:
            return repair.needs_person(f"{ledger.why_no_reset}, and a warning gets no reboot", need)
        if need.remedy is Remedy.REBOOT and self._policy.no_reboots:
            why = "it needs a reboot, which --no-reboots forbids"
            return repair.needs_person(f"{why}, since {need.why_no_reset}" if need.why_no_reset else why, need)
        if self._policy.mode is Mode.DRY_RUN:
            return RepairStatus(DRY_RUN, f"repair would {_plan(repair, need, self._monitors.names())}")
        return await self._begin(repair, need, others)

    async def _wait_for_the_monitor(self, repair: GpuRepair, need: Need) -> RepairStatus | None:
        last = repair.ledger.attempts[-1]
        seconds_left = ((last.returned or last.time) + _MONITOR_GRACE - self._cluster.now()).total_seconds()
        if seconds_left > 0:
            message = f"after its {last.remedy}, this has yet to be lifted: {need.describe()}"
            return RepairStatus(AWAITING_MONITOR, message, seconds_left)
        await repair.fail(f"the client that asked for the {last.remedy} has not lifted its verdict", gives_up=True)
        return None

    def _can_only_be_rebooted(self, repair: GpuRepair, need: Need) -> bool:
        needs_a_reset = need.remedy is Remedy.RESET and not (self._policy.reset_command or repair.ledger.why_no_reset)
        return needs_a_reset and resets_only_with_its_peers(repair.gpu)

    def _why_give_up(self, repair: GpuRepair) -> str:
        now = self._cluster.now()
        drains = len(repair.ledger.recent_fruitless_drains(now))
        count = len(repair.ledger.recent_attempts(now)) + drains
        if count >= self._policy.max_attempts:
            flapping = f", {drains} of them only a drain, after which its fault ended by itself" if drains else ""
            return f"it has had {count} attempt{'s' if count > 1 else ''} in 24 hours{flapping}"
        return ""

    async def _begin(self, repair: GpuRepair, need: Need, others: OtherRepairs) -> RepairStatus | None:
        if not need.is_urgent and repair.is_held:
            return RepairStatus(WAITING_FOR_IDLE, f"it is reset once no pod holds it. Cause: {need.describe()}")
        if repair.ledger.unreported_failures:
            return waiting("no repair starts until the cluster has counted its last failure")
        number = repair.ledger.number + 1
        if why := others.why_not(need.remedy) or await self._limits.why_not(is_urgent=need.is_urgent):
            return waiting(why) if need.is_urgent else RepairStatus(WAITING, why, SLOW_POLL_SECONDS)
        await repair.go_to(Draining(remedy=need.remedy), number=number)
        plan = _plan(repair, need, self._monitors.names())
        await repair.record_event("RepairStarted", f"repair {number} will {plan}")
        return None


def _why_a_person(repair: GpuRepair, need: Need) -> str:
    if is_missing(repair.gpu):
        return "the driver no longer lists it, and it may have been taken out of the machine"
    if any(fault.reason == REPEATED_FAULTS for fault in repair.gpu.status.faults):
        return "it keeps failing, however often it is repaired"
    if is_condition_false(repair.gpu, BURN_IN_READY):
        return "it has failed its burn-in"
    if need.action == Action.COMPONENT_RESET and repair.gpu.status.hardware.mig_enabled:
        return "repair resets no GPU in MIG mode for a warning, since that destroys its MIG devices"
    return f"repair does not act on {need.action}{'' if need.is_urgent else ' for a warning'}"


def _plan(repair: GpuRepair, need: Need, monitors: list[str]) -> str:
    pods = list(dict.fromkeys(f"{held.namespace}/{held.pod}" for held in need.victims(repair.gpu) if held.pod))
    first = ""
    if pods:
        first = f"evict {some(pods)}, and "
    elif repair.is_held:
        first = "wait until it is idle, and "
    if monitors and need.remedy is Remedy.RESET:
        first += f"pause {', '.join(monitors)}, and "
    remedy = "reset it" if need.remedy is Remedy.RESET else "ask for a reboot"
    since = f", since {need.why_no_reset}" if need.why_no_reset else ""
    return f"{first}{remedy}{since}. Cause: {need.describe()}"
