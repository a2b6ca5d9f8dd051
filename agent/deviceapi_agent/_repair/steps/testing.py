"""The testing step, which is a repaired GPU's only way back into service."""

from deviceapi.conditions import find_condition
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.fleet.repairs import BURN_IN
from deviceapi.internal.vocabulary import NVML_READY
from deviceapi.v1alpha1 import Condition
from deviceapi_agent._commands.runner import LOOK_SECONDS, CommandRunner, Outcome
from deviceapi_agent._repair import host
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Step
from deviceapi_agent._repair.limits.fleet import FleetLimits, waiting
from deviceapi_agent._repair.needs import Remedy, what_a_reset_left
from deviceapi_agent._repair.policy import Mode, Policy

_MOST_LOST = 2
_SLOW_LOOK_SECONDS = 60.0


class BurnIn:
    def __init__(self, cluster: Cluster, fleet: FleetLimits, jobs: CommandRunner, policy: Policy) -> None:
        self._cluster = cluster
        self._fleet = fleet
        self._jobs = jobs
        self._policy = policy

    async def advance(self, case: GpuRepair, node_is_busy: str) -> RepairStatus | None:
        if job := case.ledger.job:
            outcome = self._jobs.outcome(job)
            if outcome.is_running:
                await self._fleet.keep_turn(0)
                return RepairStatus("BurningIn", "the burn-in runs", LOOK_SECONDS, is_busy=True)
            await self._judge(case, outcome)
            self._jobs.forget(job)
        elif self._policy.mode is not Mode.ON and case.gpu.status.faults:
            await case.go_to(Step.IDLE, owes_burn_in=False)
        elif case.gpu.status.faults:
            await case.fail(f"afterwards, {what_a_reset_left(case.gpu)}")
        elif self._policy.burn_in_command and self._policy.mode is Mode.ON:
            return await self._start(case, node_is_busy)
        else:
            await self._return(case, "probes well")
        return None

    async def _start(self, case: GpuRepair, node_is_busy: str) -> RepairStatus | None:
        obstacle = _obstacle_in(case)
        if not obstacle:
            if why := node_is_busy or ("" if self._follows_its_reset(case) else await self._fleet.why_not()):
                return waiting(f"its burn-in cannot start: {why}")
            try:
                job = self._jobs.prepare()
            except OSError as error:
                obstacle = f"no command can be run: {error}"
            else:
                await case.store(job=job)
                self._jobs.start(job, host.burn_in_command(self._policy), case.gpu, self._policy.burn_in_timeout)
                return None
        if await case.has_waited(self._policy.drain_timeout, self._cluster.now()):
            return case.needs_person(f"its burn-in cannot start: {obstacle}", None, _SLOW_LOOK_SECONDS)
        return RepairStatus("Waiting", f"its burn-in cannot start: {obstacle}", _SLOW_LOOK_SECONDS)

    def _follows_its_reset(self, case: GpuRepair) -> bool:
        """Then it has that one's turn, and goes on whatever the cluster says."""
        last = case.ledger.attempts[-1]
        is_recent = (self._cluster.now() - last.time).total_seconds() < self._policy.reset_timeout
        return last.remedy is Remedy.RESET and is_recent and case.shown_step == "Resetting"

    async def _judge(self, case: GpuRepair, outcome: Outcome) -> None:
        if outcome.code is None and case.ledger.lost_burn_ins < _MOST_LOST:
            await case.store(job="", lost_burn_ins=case.ledger.lost_burn_ins + 1)
        elif outcome.code != 0:
            why = f"its burn-in {'keeps being killed' if outcome.code is None else outcome.told()}"
            verdict = Condition(type=BURN_IN, status="False", reason="BurnInFailed", message=why)
            verdict.recommended_action = "CONTACT_SUPPORT"
            await case.set(verdict)
            await case.fail(why, owes_burn_in=False)
        elif case.gpu.status.faults:
            await case.fail(f"in its burn-in, {what_a_reset_left(case.gpu)}")
        else:
            await case.remove(BURN_IN)
            await self._return(case, "has passed its burn-in")

    async def _return(self, case: GpuRepair, proof: str) -> None:
        ledger = case.ledger
        last = case.ledger.attempts[-1]
        if last.failure:  # Its faults have ended by other means.
            await case.go_to(Step.IDLE, owes_burn_in=False, given_up=ledger.given_up)
            return
        await case.remove(BURN_IN)
        await case.go_to(Step.IDLE, owes_burn_in=False, attempts=ledger.with_last_attempt(returned=self._cluster.now()))
        await case.note("Repaired", f"after repair {ledger.number}, a {last.remedy}, it {proof}")


def _obstacle_in(case: GpuRepair) -> str:
    driver = find_condition(case.gpu, NVML_READY) or Condition()
    if driver.status != "True" and driver.reason.startswith("Driver"):
        return driver.message
    return "a pod may hold the GPU" if case.is_held else ""
