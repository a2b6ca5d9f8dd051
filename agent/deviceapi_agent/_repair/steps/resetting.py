"""The steps that act on a drained GPU: its reset, or the request for a reboot."""

import asyncio
import contextlib
import functools
from datetime import timedelta

from deviceapi.errors import Conflict, FailedPrecondition
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE
from deviceapi.internal.fleet.repairs import REBOOT_REQUESTED
from deviceapi.internal.vocabulary import GPU_MISSING
from deviceapi.v1alpha1 import ReleaseOutcome, ReleaseTerms
from deviceapi_agent._commands.runner import LOOK_SECONDS, CommandRunner, Outcome
from deviceapi_agent._repair import host
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Attempt, Step
from deviceapi_agent._repair.limits.fleet import FleetLimits, waiting
from deviceapi_agent._repair.needs import Need, Remedy, awaits_a_probe, what_a_reset_left
from deviceapi_agent._repair.policy import Mode, Policy

# Opening or closing the driver may take 180 s.
_DRIVER_SECONDS = 200.0
_REBOOT_LOOK_SECONDS = 60.0


class Attempts:
    def __init__(self, cluster: Cluster, fleet: FleetLimits, jobs: CommandRunner, policy: Policy) -> None:
        self._cluster = cluster
        self._fleet = fleet
        self._jobs = jobs
        self._policy = policy
        self._release_seconds = policy.reset_timeout + _DRIVER_SECONDS

    async def make(self, case: GpuRepair, need: Need) -> str:
        """Returns what is in the way, which costs no attempt."""
        if need.remedy is Remedy.REBOOT:
            await self._store_attempt(case, need, Step.REBOOTING)
            return ""
        if obstacle := host.why_no_reset_program(self._policy):
            return obstacle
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
        self._jobs.start(job, host.reset_command(self._policy), case.gpu, self._policy.reset_timeout)
        return ""

    async def _release(self, case: GpuRepair, job: str) -> str:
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

    async def _store_attempt(self, case: GpuRepair, need: Need, step: Step, **changes: str) -> None:
        now = self._cluster.now()
        attempts = (*case.ledger.recent_attempts(now), Attempt(need.remedy, now, case.gpu.status.boot_id))
        answered = tuple(cause.verdict for cause in need.causes if cause.verdict)
        await case.go_to(
            step, attempts=attempts, answered=answered, owes_burn_in=bool(self._policy.burn_in_command), **changes
        )

    async def end_stray_releases(self, case: GpuRepair) -> None:
        """Those that an agent began, and was killed before it had stored."""
        for release in case.gpu.status.releases:
            if release.writer == EVENT_SOURCE and not release.ended and release.id != case.ledger.job:
                await self._end_release(case, release.id, was_reset=False)
                self._jobs.forget(release.id)

    async def follow_reset(self, case: GpuRepair) -> RepairStatus | None:
        job = case.ledger.job
        outcome = self._jobs.outcome(job)
        if outcome.is_running:
            await self._fleet.keep_turn(self._policy.reset_timeout)
            return RepairStatus("Resetting", "the driver is released, and the reset runs", LOOK_SECONDS, is_busy=True)
        # Before the driver is open again, when more may open it.
        others = await self._who_has_it_open(case, with_the_drivers_own=True) if outcome.code else ""
        is_cured = outcome.code == 0 and not case.has_failed_since(outcome.ended)
        if any(release.id == job and not release.ended for release in case.gpu.status.releases):
            await self._end_release(case, job, was_reset=is_cured)
        elif is_cured:
            await self._report_a_reset_late(case)
        if any(release.id == job for release in case.gpu.status.releases):
            if self._seconds_since_attempt(case) > 2 * self._release_seconds:
                return case.needs_person("the driver has not answered since the reset", None)
            return RepairStatus("Resetting", "the GPU has not been probed yet", LOOK_SECONDS, is_busy=True)
        await self._judge_reset(case, outcome, others)
        self._jobs.forget(job)
        return None

    async def _report_a_reset_late(self, case: GpuRepair) -> None:
        """Its release ran out while no agent was there."""
        status = case.gpu.status
        version = case.gpu.metadata.resource_version
        is_missing = any(fault.reason == GPU_MISSING for fault in status.faults)  # A clear would remove it.
        if status.faults and not is_missing:
            with contextlib.suppress(Conflict, FailedPrecondition):
                case.gpu = await case.gpus.clear_fault(case.uuid, resource_version=version, timeout=_DRIVER_SECONDS)

    async def _judge_reset(self, case: GpuRepair, outcome: Outcome, others: str) -> None:
        if not outcome.has_started:
            await case.go_to(Step.DRAINING, attempts=case.ledger.attempts[:-1], answered=(), owes_burn_in=False)
        elif outcome.code is None and case.gpu.status.boot_id == case.ledger.attempts[-1].boot_id:
            doubt = "its reset was killed along with the agent, so nobody knows whether it was done"
            await case.fail(doubt, given_up=doubt)
        elif outcome.code:
            await case.fail("; ".join(filter(None, (others, f"its command {outcome.told()}"))))
        else:
            await self._judge(case)

    async def follow_reboot(self, case: GpuRepair, need: Need | None) -> RepairStatus | None:
        if case.gpu.status.boot_id != case.ledger.attempts[-1].boot_id:
            if awaits_a_probe(case.gpu):
                return await self.await_the_driver(case, need)
            await self._judge(case)
            return None
        if need is None or need.remedy is not Remedy.REBOOT or self._policy.mode is not Mode.ON:
            await case.go_to(Step.IDLE, answered=(), owes_burn_in=False)
            return None
        sentinel = self._policy.reboot_sentinel
        if why := self._fleet.why_stopped():
            await case.store(waiting_since=None)
            return RepairStatus("Waiting", f"its request for a reboot is withdrawn while {why}")
        try:
            if not (self._fleet.brake.is_followed or sentinel.is_file()):
                return waiting("it asks for no reboot until it has heard that the brake is off")
            host.ask_for_reboot(sentinel)
        except OSError as error:
            return case.needs_person(f"it cannot ask for a reboot: {error}", need, _REBOOT_LOOK_SECONDS)
        standing = RepairStatus(REBOOT_REQUESTED, f"{sentinel.name} asks for a reboot. Cause: {need.told}")
        if await case.has_waited(self._policy.reboot_timeout, self._cluster.now(), passively=False):
            standing = case.needs_person(f"nothing has acted on {sentinel.name}, and rebooted the node", need)
        return standing._replace(look_again=_REBOOT_LOOK_SECONDS, wants_reboot=True)

    async def await_the_driver(self, case: GpuRepair, need: Need | None) -> RepairStatus:
        why = "the driver has not answered since the reboot"
        if await case.has_waited(self._policy.drain_timeout, self._cluster.now()):
            return case.needs_person(why, need)
        return RepairStatus("Waiting", why, _REBOOT_LOOK_SECONDS)

    async def _judge(self, case: GpuRepair) -> None:
        if left := what_a_reset_left(case.gpu):
            await case.fail(f"afterwards, {left}")
        else:
            await case.go_to(Step.TESTING)

    async def _end_release(self, case: GpuRepair, id: str, *, was_reset: bool) -> None:
        outcome = ReleaseOutcome(id=id, reset=was_reset)
        version = case.gpu.metadata.resource_version if was_reset else ""  # So that it ends no fault that is unseen.
        case.gpu = await case.gpus.end_release(case.uuid, outcome, resource_version=version, timeout=_DRIVER_SECONDS)

    async def _who_has_it_open(self, case: GpuRepair, *, with_the_drivers_own: bool = False) -> str:
        find = functools.partial(host.others_that_have_open, with_the_drivers_own=with_the_drivers_own)
        names = await asyncio.to_thread(find, case.gpu, self._policy.host_proc)
        return f"it is open in {names}" if names else ""

    def _seconds_since_attempt(self, case: GpuRepair) -> float:
        return (self._cluster.now() - case.ledger.attempts[-1].time).total_seconds()
