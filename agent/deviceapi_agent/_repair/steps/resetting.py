"""The resetting step, which has the server release the driver, runs the reset command, and judges the result."""

import asyncio
import contextlib
import hashlib
from datetime import datetime, timedelta

from deviceapi.errors import Conflict, FailedPrecondition, Forbidden, Unavailable
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE
from deviceapi.internal.fleet.needs import Need, Remedy, is_missing
from deviceapi.internal.fleet.repairs import RESETTING
from deviceapi.internal.vocabulary import FATAL_SXID, RECOVERY_XID
from deviceapi.v1alpha1 import Gpu, ReleaseOutcome, ReleaseTerms
from deviceapi_agent._commands.reset import describe_users, processes_using, reset_command
from deviceapi_agent._commands.runner import POLL_SECONDS, Outcome
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Draining, Resetting
from deviceapi_agent._repair.limits.fleet import HeldBack
from deviceapi_agent._repair.obstacles import Obstacle, Remover
from deviceapi_agent._repair.steps.context import StepContext
from deviceapi_agent._repair.steps.testing import begin_test_if_cured

# Opening or closing the driver may take 180 s.
_DRIVER_SECONDS = 200.0


class ResetStep:
    """Resets a drained GPU. The command runs in the background, and a restarted agent can still learn its outcome."""

    def __init__(self, context: StepContext) -> None:
        self._cluster = context.cluster
        self._limits = context.limits
        self._monitors = context.monitors
        self._runner = context.runner
        self._policy = context.policy
        self._driver_root = context.driver_root
        self._release_seconds = context.policy.reset_timeout + _DRIVER_SECONDS

    async def begin(self, repair: GpuRepair, need: Need) -> Obstacle | None:
        """Starts the reset, or returns what is in its way. That costs no attempt."""
        # An operator's own command may need no nvidia-smi, and may stop the GPU's other users first.
        is_custom = bool(self._policy.reset_command)
        if not is_custom and (why := self._driver_root.why_no_nvidia_smi()):
            return Obstacle(why, Remover.PERSON)
        users = await asyncio.to_thread(processes_using, repair.gpu, self._policy.host_proc)
        if obstacle := await self._monitors.stop(repair, users, self._release_seconds, despite_other_users=is_custom):
            return obstacle
        try:
            command_id = self._runner.prepare()
        except OSError as error:
            return Obstacle(f"no command can be run: {error}", Remover.PERSON)
        with contextlib.ExitStack() as unless_released:
            unless_released.callback(self._runner.forget, command_id)
            if obstacle := await self._begin_release(repair, command_id):
                return obstacle
            await self._count(repair, need, command_id)
            unless_released.pop_all()  # From here on, a write that fails may have stored the id all the same.
        state = Resetting(
            command_id=command_id,
            faults_digest=_digest_of_faults(repair.gpu),
            known_faults=_names_of_faults(repair.gpu),
        )
        await repair.begin_attempt(state, need, self._cluster.now())
        command = reset_command(self._driver_root, self._policy.reset_command)
        self._runner.start(command_id, command, repair.gpu, self._policy.reset_timeout)
        return None

    async def advance(self, repair: GpuRepair, state: Resetting) -> RepairStatus | None:
        command_id = state.command_id
        outcome = self._runner.outcome(command_id)
        seconds_since_attempt = (self._cluster.now() - repair.ledger.attempts[-1].time).total_seconds()
        if outcome.is_running and seconds_since_attempt > self._release_seconds:
            await repair.fail("its command is stuck in the driver, and cannot be killed")
            return None
        if outcome.is_running:
            await self._limits.renew_slot(self._policy.reset_timeout)
            return RepairStatus(RESETTING, "the driver is released, and the reset runs", POLL_SECONDS, is_busy=True)
        # Look for the cause of a failure now, since more processes may open the GPU once the release has ended.
        users = await self._describe_users(repair, with_driver_daemons=True) if outcome.code else ""
        is_cured = outcome.code == 0 and not _has_failed_again(repair.gpu, state, outcome.ended)
        if any(release.id == command_id and not release.ended for release in repair.gpu.status.releases):
            await self._end_release(repair, command_id, was_reset=is_cured)
        elif is_cured:
            await self._clear_faults(repair)
        if any(release.id == command_id for release in repair.gpu.status.releases):
            if seconds_since_attempt > 2 * self._release_seconds:
                await repair.fail("the driver has not answered since")
                self._runner.forget(command_id)
                return None
            return RepairStatus(RESETTING, "the GPU has not been probed yet", POLL_SECONDS, is_busy=True)
        await _judge(repair, outcome, users)
        self._runner.forget(command_id)
        return None

    async def end_stray_releases(self, repair: GpuRepair) -> None:
        """Ends the releases that an earlier agent began, but was killed before it could store."""
        for release in repair.gpu.status.releases:
            if release.writer == EVENT_SOURCE and not release.ended and release.id != repair.ledger.command_id:
                await self._end_release(repair, release.id, was_reset=False)
                self._runner.forget(release.id)

    async def _begin_release(self, repair: GpuRepair, id: str) -> Obstacle | None:
        """Returns the refusal, if any. The server checks for holders and takes the GPU out of service in one step."""
        if why := await self._limits.why_not(seconds=self._policy.reset_timeout):
            raise HeldBack(why)
        terms = ReleaseTerms(id=id, timeout=timedelta(seconds=self._release_seconds))
        try:
            repair.gpu = await repair.gpus.begin_release(repair.uuid, terms, timeout=_DRIVER_SECONDS)
        except (FailedPrecondition, Forbidden) as error:
            refusal = str(error).replace(repair.uuid, "it")
            # Someone's work is in the way, such as that of sound pods which share the GPU's MPS server.
            return Obstacle("; ".join(filter(None, (refusal, await self._describe_users(repair)))), Remover.PERSON)
        except Unavailable as error:  # The driver hangs, or cannot be opened.
            return Obstacle(str(error), Remover.REBOOT)
        return None

    async def _count(self, repair: GpuRepair, need: Need, release_id: str) -> None:
        """Counts the reset only now that nothing else can keep it away."""
        try:
            await self._limits.count_action(is_urgent=need.is_urgent)
        except HeldBack:
            await self._end_release(repair, release_id, was_reset=False)
            raise

    async def _end_release(self, repair: GpuRepair, id: str, *, was_reset: bool) -> None:
        outcome = ReleaseOutcome(id=id, reset=was_reset)
        # The version keeps a reported reset from ending a fault that the agent has not seen.
        version = repair.gpu.metadata.resource_version if was_reset else ""
        repair.gpu = await repair.gpus.end_release(
            repair.uuid, outcome, resource_version=version, timeout=_DRIVER_SECONDS
        )

    async def _clear_faults(self, repair: GpuRepair) -> None:
        """Ends the faults after a good reset whose release ran out while no agent was there to report it."""
        faults = repair.gpu.status.faults
        version = repair.gpu.metadata.resource_version
        if faults and not is_missing(repair.gpu):  # A clear would remove a missing GPU.
            with contextlib.suppress(Conflict, FailedPrecondition, Unavailable):
                repair.gpu = await repair.gpus.clear_fault(
                    repair.uuid, resource_version=version, timeout=_DRIVER_SECONDS
                )

    async def _describe_users(self, repair: GpuRepair, *, with_driver_daemons: bool = False) -> str:
        users = await asyncio.to_thread(
            processes_using, repair.gpu, self._policy.host_proc, with_driver_daemons=with_driver_daemons
        )
        return describe_users(users)


async def _judge(repair: GpuRepair, outcome: Outcome, users: str) -> None:
    attempts = repair.ledger.attempts
    if not outcome.has_started:
        await repair.go_to(Draining(remedy=Remedy.RESET), attempts=attempts[:-1], answered=(), owes_burn_in=False)
    elif outcome.code is None and repair.gpu.status.boot_id == attempts[-1].boot_id:
        await repair.fail("it was killed along with the agent, so nobody knows whether it was done")
    elif outcome.code:
        await repair.fail("; ".join(filter(None, (users, f"its command {outcome.describe()}"))))
    else:
        await begin_test_if_cured(repair)


def _digest_of_faults(gpu: Gpu) -> str:
    """Returns a hash that changes with any new fault, and with a repeat of an old fault's Xid."""
    counts = {record.code: record.count for record in gpu.status.xids}
    faults = [(fault.reason, fault.xid, fault.mig_uuid, counts.get(fault.xid)) for fault in gpu.status.faults]
    return hashlib.sha256(repr(faults).encode()).hexdigest()[:16]


def _names_of_faults(gpu: Gpu) -> tuple[str, ...]:
    """Leaves out what the reset itself may bring about: new recovery advice, and a switch's loss of its link."""
    faults = (fault for fault in gpu.status.faults if fault.xid != RECOVERY_XID and fault.reason != FATAL_SXID)
    return tuple(sorted({f"{fault.reason} {fault.xid}" for fault in faults}))


def _has_failed_again(gpu: Gpu, state: Resetting, reset_ended: datetime | None) -> bool:
    """Whether a fault may have come after the reset.

    Nothing tells when in the command's course the GPU was reset, so any new fault may have. A known one's Xid may go on
    repeating until the reset, so only a repeat after the command's end counts.
    """
    if state.known_faults is not None and not set(_names_of_faults(gpu)) <= set(state.known_faults):
        return True
    faulty_xids = {fault.xid for fault in gpu.status.faults}
    times = [fault.time for fault in gpu.status.faults]
    times += [record.times[-1] for record in gpu.status.xids if record.times and record.code in faulty_xids]
    is_later = reset_ended is None or any(time is None or time > reset_ended for time in times)
    return is_later and _digest_of_faults(gpu) != state.faults_digest
