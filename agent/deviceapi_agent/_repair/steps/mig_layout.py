"""Gives a GPU back the MIG layout that a reset or a reboot has destroyed.

It uses nvidia-smi, on this GPU alone. NVIDIA's MIG manager would stop the device plugin and the monitors of the whole
node, and acts only when it starts or its label changes. So it makes layouts after a reboot, but not after a reset.
"""

from msgspec.structs import replace

from deviceapi.internal.fleet.repairs import RECOVERING
from deviceapi_agent._burn_in.obstacles import has_answered_since_reset
from deviceapi_agent._commands.mig import MigLayout, layout_command
from deviceapi_agent._commands.runner import POLL_SECONDS
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Idle, Recovery, Testing
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._repair.steps.context import SLOW_POLL_SECONDS, OtherRepairs, StepContext
from deviceapi_agent._repair.steps.recovery import RecoveryWait

BOOT_GRACE_SECONDS = 300.0
"""How long the MIG manager or a boot script has to make the layout, once the driver answers after a reboot."""
MANAGER_STATE_LABEL = "nvidia.com/mig.config.state"
_MANAGER_AT_WORK = ("pending", "rebooting")


def has_another_layout(repair: GpuRepair) -> bool:
    """Whether the GPU is known to differ from how it was before the repair."""
    wanted = repair.ledger.mig_layout
    return (
        wanted is not None
        and has_answered_since_reset(repair.gpu)
        and not wanted.offers_the_same_as(MigLayout.of(repair.gpu))
    )


async def settle_mig_layout(repair: GpuRepair, state: Idle, mode: Mode) -> bool:
    """Follows an attempt that failed or was called off, and returns whether it has changed the ledger.

    A layout that is lost is made again once the GPU has no fault, however that comes about.
    """
    ledger = repair.ledger
    if ledger.mig_layout is None:
        return False
    is_intact = has_answered_since_reset(repair.gpu) and not has_another_layout(repair)
    if is_intact or mode is not Mode.ON or not ledger.owes_mig_devices:
        await repair.store(mig_layout=None)
    elif has_answered_since_reset(repair.gpu) and not repair.gpu.status.faults:
        await repair.go_to(Testing(given_up=state.given_up, earns_credit=False))
    return repair.ledger != ledger


async def accept_mig_layout(repair: GpuRepair, person: str) -> None:
    """Lets a GPU that is being tested go on with the layout that it has now."""
    state = repair.ledger.state
    if isinstance(state, Testing) and has_another_layout(repair):
        await repair.go_to(replace(state, earns_credit=False), mig_layout=None)
        message = f"it keeps {MigLayout.of(repair.gpu).describe()}, at the request of {person}"
        await repair.record_event("RepairRetried", message)


class MigLayoutStep:
    """Runs the command once in a boot, and only on a GPU with no MIG devices. So it destroys nobody else's layout."""

    def __init__(self, context: StepContext, recovery: RecoveryWait) -> None:
        self._context = context
        self._runner = context.runner
        self._timeout = context.policy.reset_timeout
        self._recovery = recovery

    async def restore(self, repair: GpuRepair, state: Testing, others: OtherRepairs) -> RepairStatus | None:
        wanted = repair.ledger.mig_layout
        assert wanted is not None
        found = MigLayout.of(repair.gpu)
        recovery = await self._recovery.timers(repair, state)
        now = self._context.cluster.now()
        since = recovery.layout_differs_since or now
        recovery = replace(recovery, layout_differs_since=since)
        await repair.update_state(recovery=recovery)

        grace = BOOT_GRACE_SECONDS if found.boot_id != wanted.boot_id else 0
        if recovery.command_failure:
            return repair.needs_person(_difference(wanted, found, recovery.command_failure), None, SLOW_POLL_SECONDS)
        if recovery.has_run_command:
            why = "nvidia-smi has run, but the server does not find the layout"
        elif self._is_manager_at_work():
            why = "NVIDIA's MIG manager is at work"
        elif (now - since).total_seconds() < grace:
            why = "NVIDIA's MIG manager or a boot script may yet make the layout"
        elif found.instances or not wanted.is_enabled:
            why = "repair undoes no layout that something else has made"
            return repair.needs_person(_difference(wanted, found, why), None, SLOW_POLL_SECONDS)
        elif not (why := others.why_busy or await self._start_command(repair, recovery, wanted)):
            return None
        return await self._recovery.wait_since(repair, since, grace + self._timeout, _difference(wanted, found, why))

    async def follow_command(self, repair: GpuRepair, recovery: Recovery) -> RepairStatus | None:
        outcome = self._runner.outcome(recovery.command_id)
        if outcome.is_running:
            await self._context.limits.renew_slot(0)
            return RepairStatus(RECOVERING, "nvidia-smi makes its MIG layout again", POLL_SECONDS, is_busy=True)
        # A command that was killed along with the agent may have finished its work. The layout tells.
        failure = f"nvidia-smi {outcome.describe()}" if outcome.code else ""
        ended = replace(recovery, command_id="", has_run_command=outcome.has_started, command_failure=failure)
        await repair.update_state(recovery=ended)
        self._runner.forget(recovery.command_id)
        return None

    def _is_manager_at_work(self) -> bool:
        labels = (self._context.node() or {}).get("metadata", {}).get("labels", {})
        return labels.get(MANAGER_STATE_LABEL) in _MANAGER_AT_WORK

    async def _start_command(self, repair: GpuRepair, recovery: Recovery, wanted: MigLayout) -> str:
        """Returns what is in its way, if anything."""
        driver_root = self._context.driver_root
        if obstacle := "a pod may hold the GPU" if repair.is_held else driver_root.why_no_nvidia_smi():
            return obstacle
        try:
            command_id = self._runner.prepare()
        except OSError as error:
            return f"no command can be run: {error}"
        await repair.update_state(recovery=replace(recovery, command_id=command_id))
        command = layout_command(driver_root, wanted, is_mig_enabled=repair.gpu.status.hardware.mig_enabled)
        self._runner.start(command_id, command, repair.gpu, self._timeout)
        return ""


def _difference(wanted: MigLayout, found: MigLayout, why: str) -> str:
    return (
        f"it had {wanted.describe()}, and now has {found.describe()}. It stays out until that is restored, or "
        f"'repair retry' accepts it: {why}"
    )
