"""The rebooting step, which asks another program to reboot the node, and waits for the driver afterwards."""

from datetime import datetime

from deviceapi.internal.fleet.needs import Need, Remedy, awaits_a_probe, is_missing
from deviceapi.internal.fleet.repairs import AWAITING_MONITOR, REBOOT_REQUESTED, WAITING
from deviceapi_agent._burn_in.obstacles import has_answered_since_reset
from deviceapi_agent._commands.mig import MigLayout
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Attempt, Draining, Idle, Rebooting, SharedReboot
from deviceapi_agent._repair.limits.fleet import waiting
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._repair.reboot_request import request_reboot
from deviceapi_agent._repair.steps.context import SLOW_POLL_SECONDS, StepContext
from deviceapi_agent._repair.steps.testing import begin_test_if_cured


class RebootStep:
    """Keeps the request for a reboot standing while it is needed and allowed. The agent itself never reboots."""

    def __init__(self, context: StepContext) -> None:
        self._cluster = context.cluster
        self._limits = context.limits
        self._policy = context.policy

    async def begin(self, repair: GpuRepair, need: Need) -> None:
        await self._limits.count_action()
        await repair.begin_attempt(Rebooting(), need, self._cluster.now())

    async def advance(self, repair: GpuRepair, state: Rebooting, need: Need | None) -> RepairStatus | None:
        has_rebooted = repair.gpu.status.boot_id != repair.ledger.attempts[-1].boot_id
        if has_rebooted and awaits_a_probe(repair.gpu):
            return await self.wait_for_the_driver(repair, state, need)
        if has_rebooted:
            await repair.store(why_no_reset="")
            await begin_test_if_cured(repair)
            return None
        may_reboot = self._policy.mode is Mode.ON and not self._policy.no_reboots
        if need is None or need.remedy is not Remedy.REBOOT or not may_reboot:
            await _call_off(repair, self._cluster.now())
            return None
        if repair.ledger.mig_layout is None and repair.gpu.status.hardware.mig_enabled:  # Format 1 kept no layout.
            await repair.store(mig_layout=MigLayout.of(repair.gpu))
        if why := self._limits.why_stopped():
            await repair.go_to(Rebooting())
            return RepairStatus(WAITING, f"its request for a reboot is withdrawn while {why}")
        return await self._request(repair, state, need)

    async def share_reboot(self, repair: GpuRepair, *, is_asked_for: bool) -> None:
        """Follows a reboot that another GPU asks for. It is this one's attempt too, and destroys its MIG layout."""
        ledger = repair.ledger
        status = repair.gpu.status
        shared = ledger.shared_reboot
        if not isinstance(ledger.state, Idle | Draining):
            return
        if shared and shared.boot_id != status.boot_id:
            await self._take_over(repair, shared)
        elif not is_asked_for or is_missing(repair.gpu):
            await repair.store(shared_reboot=None)
        elif has_answered_since_reset(repair.gpu):
            need = repair.need
            is_due = (
                need and need.is_urgent and need.remedy is not Remedy.PERSON and repair.shown_step != AWAITING_MONITOR
            )
            answers = tuple(filter(None, map(repair.client_finding_id, need.causes))) if need and is_due else None
            layout = MigLayout.of(repair.gpu) if status.hardware.mig_enabled else None
            is_touched = layout is not None or answers is not None
            await repair.store(shared_reboot=SharedReboot(status.boot_id, layout, answers) if is_touched else None)

    async def _take_over(self, repair: GpuRepair, shared: SharedReboot) -> None:
        ledger = repair.ledger
        changes = {"shared_reboot": None, "mig_layout": ledger.mig_layout or shared.mig_layout}
        if shared.answers is None:
            await repair.store(**changes)
            return
        await repair.count_attempt(
            Rebooting(),
            Attempt(Remedy.REBOOT, self._cluster.now(), shared.boot_id),
            answered=shared.answers,
            owes_burn_in=repair.has_a_test,
            **changes,
        )

    async def wait_for_the_driver(self, repair: GpuRepair, state: Idle | Rebooting, need: Need | None) -> RepairStatus:
        """Waits for the first probe after a reboot, whether or not repair asked for that reboot."""
        why = "the driver has not answered since the reboot"
        if await repair.has_waited(state, self._policy.drain_timeout, self._cluster.now()):
            return repair.needs_person(why, need)
        return RepairStatus(WAITING, why, SLOW_POLL_SECONDS)

    async def _request(self, repair: GpuRepair, state: Rebooting, need: Need) -> RepairStatus:
        sentinel = self._policy.reboot_sentinel
        try:
            if not (self._limits.brake.is_followed or sentinel.is_file()):
                return waiting("it asks for no reboot until it has heard that the brake is off")
            request_reboot(sentinel)
        except OSError as error:
            return repair.needs_person(f"it cannot ask for a reboot: {error}", need, SLOW_POLL_SECONDS)
        since = f", since {need.why_no_reset}" if need.why_no_reset else ""
        status = RepairStatus(REBOOT_REQUESTED, f"{sentinel.name} asks for a reboot{since}. Cause: {need.describe()}")
        if await repair.has_waited(state, self._policy.reboot_timeout, self._cluster.now(), passively=False):
            status = repair.needs_person(f"nothing has acted on {sentinel.name}, and rebooted the node", need)
        return status._replace(requeue_after=SLOW_POLL_SECONDS, wants_reboot=True)


async def _call_off(repair: GpuRepair, now: datetime) -> None:
    """The request still counts as an attempt. A burn-in is owed only for a reset that came before it."""
    ledger = repair.ledger
    follows_a_reset = len(ledger.attempts) > 1 and ledger.attempts[-2].remedy is Remedy.RESET
    await repair.go_to(
        Idle(),
        attempts=ledger.with_last_attempt(now, failure="it was called off"),
        answered=(),
        owes_burn_in=ledger.owes_burn_in and follows_a_reset,
    )
