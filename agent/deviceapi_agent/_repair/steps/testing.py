"""The testing step, which is a repaired GPU's only way back into service."""

from deviceapi.errors import FailedPrecondition
from deviceapi.health import Source
from deviceapi.internal.burn_ins import WAIVED, Verdict, last_with
from deviceapi.internal.fleet.needs import Remedy, problems_left_by_a_reset
from deviceapi.internal.fleet.repairs import BURNING_IN, RECOVERING, RESETTING, WAITING
from deviceapi.internal.vocabulary import BURN_IN_READY
from deviceapi.v1alpha1 import BurnIn, Gpu
from deviceapi_agent._burn_in.conditions import readiness
from deviceapi_agent._burn_in.obstacles import why_not_recovered, why_not_testable
from deviceapi_agent._burn_in.runs import own_test_of
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Idle, Testing
from deviceapi_agent._repair.limits.fleet import waiting
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._repair.steps.context import SLOW_POLL_SECONDS, OtherRepairs, StepContext
from deviceapi_agent._repair.steps.mig_layout import MigLayoutStep, has_another_layout
from deviceapi_agent._repair.steps.recovery import RecoveryWait

_MOST_RUNS_WITHOUT_VERDICT = 3
_RENEWAL_SECONDS = 10.0


async def begin_test_if_cured(repair: GpuRepair) -> None:
    """Follows a reset or a reboot. What the checks say is judged later, once the GPU's vitals have been read again."""
    if _has_driver_fault(repair.gpu):
        await repair.fail(f"afterwards, {problems_left_by_a_reset(repair.gpu)}")
    else:
        await repair.go_to(Testing())


class TestStep:
    """Returns a GPU to service once it has recovered, has no fault, and has passed the burn-in if one is configured."""

    def __init__(self, context: StepContext) -> None:
        self._cluster = context.cluster
        self._limits = context.limits
        self._runner = context.runner
        self._policy = context.policy
        self._recovery = RecoveryWait(context)
        self._layout = MigLayoutStep(context, self._recovery)
        self._tester = context.tester

    async def advance(self, repair: GpuRepair, state: Testing, others: OtherRepairs) -> RepairStatus | None:
        if not state.command_id and await self._is_command_stuck(repair):
            return repair.needs_person(
                "its command is stuck in the driver, and cannot be killed", None, SLOW_POLL_SECONDS
            )
        if state.command_id:
            running = own_test_of(repair.gpu)
            if running and running.id == state.command_id:
                await self._limits.renew_slot(0)
                return RepairStatus(BURNING_IN, "the burn-in runs", _RENEWAL_SECONDS, is_busy=True)
            results = (each for each in repair.gpu.status.burn_ins if each.id == state.command_id)
            await self._judge(repair, state, next(results, BurnIn()))
            return None
        if state.recovery and state.recovery.command_id:
            return await self._layout.follow_command(repair, state.recovery)
        gpu = repair.gpu
        awaited = why_not_recovered(gpu)
        if self._policy.mode is not Mode.ON and (gpu.status.faults or awaited or has_another_layout(repair)):
            await repair.go_to(Idle(), owes_burn_in=False, mig_layout=None)
            return None
        if not _has_driver_fault(gpu):
            # The layout comes first, since a GPU that is back in MIG mode needs no fabric.
            if has_another_layout(repair):
                return await self._layout.restore(repair, state, others)
            if awaited:
                return await self._recovery.wait(repair, state, awaited)
        return await self._test_recovered_gpu(repair, state, others)

    async def _is_command_stuck(self, repair: GpuRepair) -> bool:
        """A command is killed when its time is up, but a process that waits for a hung driver does not die."""
        id = repair.ledger.command_id
        if not (id and self._runner.outcome(id).is_running):
            await repair.update_state(running_since=None)
            return False
        seconds = self._policy.reset_timeout + SLOW_POLL_SECONDS
        return await repair.has_lasted("running_since", seconds, self._cluster.now())

    async def _test_recovered_gpu(self, repair: GpuRepair, state: Testing, others: OtherRepairs) -> RepairStatus | None:
        judges_attempt = _judges_attempt(repair, state)
        wants_burn_in = repair.has_a_test and (judges_attempt or repair.ledger.owes_burn_in)
        if judges_attempt and (problems := problems_left_by_a_reset(repair.gpu)):
            await repair.fail(f"afterwards, {problems}")
        elif repair.gpu.status.faults:
            await repair.go_to(Idle(given_up=state.given_up))
        elif wants_burn_in and self._policy.mode is Mode.ON:
            return await self._start_burn_in(repair, state, others)
        else:
            await self._return_to_service(repair, state, "probes well")
        return None

    async def _start_burn_in(self, repair: GpuRepair, state: Testing, others: OtherRepairs) -> RepairStatus | None:
        if state.runs_without_verdict >= _MOST_RUNS_WITHOUT_VERDICT:
            if readiness(repair.gpu).reason == WAIVED:
                await self._return_to_service(repair, state, "has had its burn-in waived")
                return None
            last = last_with(repair.gpu.status, Verdict.NOT_RUN) or BurnIn(message="it keeps being killed")
            return repair.needs_person(f"its burn-in could not run: {last.message}", None)
        if obstacle := why_not_testable(repair.gpu):
            return await self._wait(repair, state, obstacle)
        if why := others.why_busy or ("" if self._has_just_been_reset(repair) else await self._limits.why_not()):
            return waiting(f"its burn-in cannot start: {why}")
        try:
            command_id = await self._tester.begin_for_repair(repair.gpu)
        except FailedPrecondition as refusal:
            return await self._wait(repair, state, str(refusal))
        if not command_id:
            return waiting("its burn-in cannot start: another GPU is being tested")
        await repair.update_state(command_id=command_id)
        return None

    async def _wait(self, repair: GpuRepair, state: Testing, obstacle: str) -> RepairStatus:
        why = f"its burn-in cannot start: {obstacle}"
        if await repair.has_waited(state, self._policy.drain_timeout, self._cluster.now()):
            return repair.needs_person(why, None, SLOW_POLL_SECONDS)
        return RepairStatus(WAITING, why, SLOW_POLL_SECONDS)

    def _has_just_been_reset(self, repair: GpuRepair) -> bool:
        """A burn-in straight after its reset reuses the reset's slot, without asking the cluster."""
        last = repair.ledger.attempts[-1]
        is_recent = (self._cluster.now() - last.time).total_seconds() < self._policy.reset_timeout
        return last.remedy is Remedy.RESET and is_recent and repair.shown_step in (RESETTING, RECOVERING)

    async def _judge(self, repair: GpuRepair, state: Testing, result: BurnIn) -> None:
        if result.verdict == Verdict.FAILED:
            await repair.fail(f"it has failed its burn-in: {result.message}", owes_burn_in=False)
        elif result.verdict != Verdict.PASSED:
            counts = result.verdict != Verdict.GAVE_WAY
            await repair.update_state(command_id="", runs_without_verdict=state.runs_without_verdict + counts)
        elif repair.gpu.status.faults:
            await repair.fail(f"in its burn-in, {problems_left_by_a_reset(repair.gpu)}")
        elif has_another_layout(repair):
            await repair.update_state(command_id="")
        else:
            await self._return_to_service(repair, state, "has passed its burn-in")

    async def _return_to_service(self, repair: GpuRepair, state: Testing, proof: str) -> None:
        if not _judges_attempt(repair, state):
            await repair.go_to(Idle(given_up=state.given_up), owes_burn_in=False, mig_layout=None)
            return
        ledger = repair.ledger
        attempts = ledger.with_last_attempt(self._cluster.now())
        if repair.has_failed_our_test:  # It has had the reset that its failure asked for, and there is no test now.
            await repair.remove_condition(BURN_IN_READY)
        await repair.go_to(Idle(), owes_burn_in=False, mig_layout=None, attempts=attempts)
        await repair.record_event("Repaired", f"after repair {ledger.number}, a {attempts[-1].remedy}, it {proof}")


def _judges_attempt(repair: GpuRepair, state: Testing) -> bool:
    """An attempt that has failed gets no credit if the faults then end by other means."""
    return state.earns_credit and not repair.ledger.attempts[-1].failure


def _has_driver_fault(gpu: Gpu) -> bool:
    """Such a fault is known from the first probe, and no wait would end it."""
    return any(fault.source != Source.CHECK for fault in gpu.status.faults)
