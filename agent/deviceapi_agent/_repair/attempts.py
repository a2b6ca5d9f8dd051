"""The steps that act on a drained GPU: its reset or the request for a reboot, and its burn-in."""

import asyncio
import contextlib
from datetime import timedelta

from deviceapi.conditions import find_condition
from deviceapi.errors import Conflict, FailedPrecondition
from deviceapi.internal.cluster import Cluster
from deviceapi.internal.mirrors import EVENT_SOURCE
from deviceapi.internal.repairs import BURN_IN
from deviceapi.internal.vocabulary import NVML_READY
from deviceapi.v1alpha1 import Condition, ReleaseOutcome, ReleaseTerms
from deviceapi_agent._repair import host
from deviceapi_agent._repair.case import Case, Standing
from deviceapi_agent._repair.fleet import Fleet
from deviceapi_agent._repair.jobs import Jobs, Outcome
from deviceapi_agent._repair.ledger import Attempt, Step
from deviceapi_agent._repair.needs import Need, Remedy, awaits_a_probe, what_a_reset_left
from deviceapi_agent._repair.policy import Mode, Policy

# Opening or closing the driver may take 180 s.
_DRIVER_SECONDS = 200.0
_JOB_LOOK_SECONDS, _REBOOT_LOOK_SECONDS = 1.0, 60.0
_MOST_LOST_BURN_INS = 2


class Attempts:
    def __init__(self, cluster: Cluster, fleet: Fleet, jobs: Jobs, policy: Policy) -> None:
        self._cluster, self._fleet, self._jobs, self._policy = cluster, fleet, jobs, policy
        self._release_seconds = policy.reset_timeout + _DRIVER_SECONDS

    async def make(self, case: Case, need: Need) -> str:
        """Returns what is in the way, which costs no attempt."""
        if need.remedy is Remedy.REBOOT:
            await self._store_attempt(case, need, Step.REBOOTING)
            return ""
        # A command of the operator's own may stop those first.
        if not self._policy.reset_command and (obstacle := await self._who_has_it_open(case)):
            return obstacle
        try:
            job = self._jobs.prepare()
        except OSError as error:
            return f"no command can be run: {error}"
        with contextlib.ExitStack() as unless_stored:
            unless_stored.callback(self._jobs.forget, job)
            if obstacle := await self._release(case, job):
                return obstacle
            unless_stored.pop_all()  # A write that fails may have been stored all the same.
        await self._store_attempt(case, need, Step.RESETTING, job=job, faults_at_reset=case.faults_digest)
        self._jobs.start(job, host.reset_command(self._policy), case.uuid, self._policy.reset_timeout)
        return ""

    async def _release(self, case: Case, job: str) -> str:
        """The server refuses while anything holds the GPU, and takes it out of service in the same step."""
        if why := await self._fleet.why_not(seconds=self._policy.reset_timeout):
            return why
        terms = ReleaseTerms(id=job, timeout=timedelta(seconds=self._release_seconds))
        try:
            case.gpu = await case.gpus.begin_release(case.uuid, terms, timeout=_DRIVER_SECONDS)
        except FailedPrecondition as error:
            refusal = str(error).partition(";")[0].replace(case.uuid, "it")  # The rest is advice to force it.
            return "; ".join(filter(None, (refusal, await self._who_has_it_open(case))))
        return ""

    async def _store_attempt(self, case: Case, need: Need, step: Step, **changes: str) -> None:
        now = self._cluster.now()
        attempts = (*case.ledger.recent_attempts(now), Attempt(need.remedy, now, case.gpu.status.boot_id))
        answered = tuple(cause.verdict for cause in need.causes if cause.verdict)
        await case.go_to(step, attempts=attempts, answered=answered, **changes)

    async def end_stray_releases(self, case: Case) -> None:
        """Those that an agent began, and was killed before it had stored."""
        for release in case.gpu.status.releases:
            if release.writer == EVENT_SOURCE and not release.ended and release.id != case.ledger.job:
                await self._end_release(case, release.id, was_reset=False)
                self._jobs.forget(release.id)

    async def follow_reset(self, case: Case) -> Standing | None:
        job = case.ledger.job
        if (outcome := self._jobs.outcome(job)).is_running:
            await self._keep_turn(self._policy.reset_timeout)
            return Standing("Resetting", "the driver is released, and the reset runs", _JOB_LOOK_SECONDS, is_busy=True)
        # Before the driver is open again, when more may open it.
        others = await self._who_has_it_open(case) if outcome.code else ""
        if any(release.id == job and not release.ended for release in case.gpu.status.releases):
            await self._end_release(case, job, was_reset=outcome.code == 0)
        elif outcome.code == 0:
            await self._report_a_reset_late(case)
        if any(release.id == job for release in case.gpu.status.releases):
            if self._seconds_since_attempt(case) > 2 * self._release_seconds:
                return case.needs_person("the driver has not answered since the reset", None)
            return Standing("Resetting", "the GPU has not been probed yet", _JOB_LOOK_SECONDS, is_busy=True)
        await self._judge_reset(case, outcome, others)
        self._jobs.forget(job)
        return None

    async def _report_a_reset_late(self, case: Case) -> None:
        """Its release ran out while no agent was there. A fault that has come since must stay."""
        status, version = case.gpu.status, case.gpu.metadata.resource_version
        is_missing = any(fault.reason == "GpuMissing" for fault in status.faults)  # A clear would remove it.
        if status.faults and not is_missing and case.faults_digest == case.ledger.faults_at_reset:
            with contextlib.suppress(Conflict, FailedPrecondition):
                case.gpu = await case.gpus.clear_fault(case.uuid, resource_version=version, timeout=_DRIVER_SECONDS)

    async def _judge_reset(self, case: Case, outcome: Outcome, others: str) -> None:
        if not outcome.has_started:
            await case.go_to(Step.DRAINING, attempts=case.ledger.attempts[:-1], answered=())
        elif outcome.code is None and case.gpu.status.boot_id == case.ledger.attempts[-1].boot_id:
            doubt = "its reset was killed along with the agent, so nobody knows whether it was done"
            await case.fail(doubt, given_up=doubt)
        elif outcome.code:
            await case.fail("; ".join(filter(None, (others, f"its command {outcome.told()}"))))
        else:
            await self._judge(case)

    async def follow_reboot(self, case: Case, need: Need | None) -> Standing | None:
        is_overdue = self._seconds_since_attempt(case) > self._policy.reboot_timeout
        sentinel = self._policy.reboot_sentinel
        if case.gpu.status.boot_id != case.ledger.attempts[-1].boot_id:
            if not awaits_a_probe(case.gpu):
                await self._judge(case)
                return None
            why = "the driver has not answered since the reboot"
            return case.needs_person(why, need) if is_overdue else Standing("Waiting", why, _REBOOT_LOOK_SECONDS)
        if need is None or need.remedy is not Remedy.REBOOT or self._policy.mode is not Mode.ON:
            await case.go_to(Step.IDLE, answered=())
            return None
        if why := self._fleet.why_stopped():
            return Standing("Waiting", f"its request for a reboot is withdrawn while {why}")
        try:
            if self._fleet.brake.is_followed:
                host.ask_for_reboot(sentinel)
        except OSError as error:
            return case.needs_person(f"it cannot ask for a reboot: {error}", need, _REBOOT_LOOK_SECONDS)
        standing = Standing("RebootRequested", f"{sentinel.name} asks for a reboot. Cause: {need.told}")
        if is_overdue:
            standing = case.needs_person(f"nothing has acted on {sentinel.name}, and rebooted the node", need)
        return standing._replace(look_again=_REBOOT_LOOK_SECONDS, wants_reboot=True)

    async def _judge(self, case: Case) -> None:
        if left := what_a_reset_left(case.gpu):
            await case.fail(f"afterwards, {left}")
        else:
            await case.go_to(Step.TESTING)

    async def test(self, case: Case, node_is_busy: str) -> Standing | None:
        if job := case.ledger.job:
            if (outcome := self._jobs.outcome(job)).is_running:
                await self._keep_turn(0)
                return Standing("BurningIn", "the burn-in runs", _JOB_LOOK_SECONDS, is_busy=True)
            await self._judge_burn_in(case, outcome)
            self._jobs.forget(job)
        elif case.gpu.status.faults:
            await case.fail(f"afterwards, {what_a_reset_left(case.gpu)}")
        elif not (self._policy.burn_in_command and self._policy.mode is Mode.ON):
            await self._return(case, "probes well")
        elif why := node_is_busy or _why_not_burn_in(case):
            return Standing("Waiting", f"its burn-in cannot start: {why}")
        else:
            await case.store(job=(job := self._jobs.prepare()))
            self._jobs.start(job, self._policy.burn_in_command, case.uuid, self._policy.burn_in_timeout)
        return None

    async def _judge_burn_in(self, case: Case, outcome: Outcome) -> None:
        if outcome.code is None and case.ledger.lost_burn_ins < _MOST_LOST_BURN_INS:
            await case.store(job="", lost_burn_ins=case.ledger.lost_burn_ins + 1)
        elif outcome.code != 0:
            why = f"its burn-in {'keeps being killed' if outcome.code is None else outcome.told()}"
            verdict = Condition(type=BURN_IN, status="False", reason="BurnInFailed", message=why)
            verdict.recommended_action = "CONTACT_SUPPORT"
            await case.set(verdict)
            await case.fail(why)
        elif case.gpu.status.faults:
            await case.fail(f"in its burn-in, {what_a_reset_left(case.gpu)}")
        else:
            await self._return(case, "has passed its burn-in")

    async def _return(self, case: Case, proof: str) -> None:
        await case.remove(BURN_IN)
        await case.go_to(Step.IDLE, attempts=case.ledger.with_last_attempt(has_worked=True))
        await case.note("Repaired", f"after its {case.ledger.attempts[-1].remedy}, it {proof}")

    async def _end_release(self, case: Case, id: str, *, was_reset: bool) -> None:
        outcome = ReleaseOutcome(id=id, reset=was_reset)
        case.gpu = await case.gpus.end_release(case.uuid, outcome, timeout=_DRIVER_SECONDS)

    async def _keep_turn(self, seconds: float) -> None:
        if self._policy.mode is Mode.ON:
            await self._fleet.keep_turn(seconds)

    async def _who_has_it_open(self, case: Case) -> str:
        names = await asyncio.to_thread(host.others_that_have_open, case.gpu, self._policy.host_proc)
        return f"it is open in {names}" if names else ""

    def _seconds_since_attempt(self, case: Case) -> float:
        return (self._cluster.now() - case.ledger.attempts[-1].time).total_seconds()


def _why_not_burn_in(case: Case) -> str:
    driver = find_condition(case.gpu, NVML_READY) or Condition()
    if driver.status != "True" and driver.reason.startswith("Driver"):
        return driver.message
    return "a pod may hold the GPU" if case.is_held else ""
