"""The wait after a reset or a reboot, until the GPU can be judged and CUDA can start on it."""

from datetime import datetime

from deviceapi.internal.fleet.needs import Remedy
from deviceapi.internal.fleet.repairs import RECOVERING
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Recovery, Testing
from deviceapi_agent._repair.steps.context import SLOW_POLL_SECONDS, StepContext

_POLL_SECONDS = 10.0


class RecoveryWait:
    """Times the wait. Once that runs out a person is told, and the repair still goes on if the GPU recovers."""

    def __init__(self, context: StepContext) -> None:
        self._cluster = context.cluster
        self._limits = context.limits
        self._policy = context.policy

    async def timers(self, repair: GpuRepair, state: Testing) -> Recovery:
        """Returns the timers of this boot, and starts them if they do not run yet."""
        recovery = state.recovery
        if recovery is None or recovery.boot_id != repair.gpu.status.boot_id:
            recovery = Recovery(repair.gpu.status.boot_id, self._cluster.now())
            await repair.update_state(recovery=recovery)
        return recovery

    async def wait(self, repair: GpuRepair, state: Testing, why: str) -> RepairStatus:
        recovery = await self.timers(repair, state)
        # After a reboot, the driver and Fabric Manager may have to be installed first.
        seconds = self._policy.reset_timeout if _follows_a_reset(repair) else self._policy.drain_timeout
        return await self.wait_since(repair, recovery.since, seconds, why)

    async def wait_since(self, repair: GpuRepair, since: datetime, seconds: float, why: str) -> RepairStatus:
        if (self._cluster.now() - since).total_seconds() >= seconds:
            return repair.needs_person(why, None, SLOW_POLL_SECONDS)
        # A node keeps the slot of its reset. One that has been rebooted holds none.
        keeps_slot = _follows_a_reset(repair)
        if keeps_slot:
            await self._limits.renew_slot(0)
        return RepairStatus(RECOVERING, why, _POLL_SECONDS, is_busy=keeps_slot)


def _follows_a_reset(repair: GpuRepair) -> bool:
    return any(
        last.remedy is Remedy.RESET and last.boot_id == repair.gpu.status.boot_id and not last.failure
        for last in repair.ledger.attempts[-1:]
    )
