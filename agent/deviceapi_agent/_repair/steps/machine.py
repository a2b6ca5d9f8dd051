"""The state machine of a GPU's repair. Its state is the ledger's, and each state has a step in this folder.

    idle ─► draining ─┬─► resetting ─┬─► testing ─► idle
                      └─► rebooting ─┘

A step looks at the GPU as it is now. It then either stores a change to the ledger and returns None, or returns a status
that says what it waits for. So a restarted agent goes on from where the last one was killed. An attempt is stored
before it is made, and a repair that fails goes back to idle. If that was a reset, the next one is a reboot.
"""

import dataclasses
from datetime import timedelta

from deviceapi.conditions import find_condition
from deviceapi.health import Action
from deviceapi.internal.fleet.repairs import (
    NEEDS_PERSON,
    REBOOT_REQUESTED,
    RETRY,
    STILL_WAITING,
    WAITING,
    WAITING_FOR_IDLE,
)
from deviceapi_agent._burn_in.conditions import readiness
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Draining, Idle, Rebooting, Resetting, Testing
from deviceapi_agent._repair.limits.fleet import HeldBack, waiting
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._repair.steps.context import OtherRepairs, StepContext
from deviceapi_agent._repair.steps.draining import DrainStep, TellPod
from deviceapi_agent._repair.steps.eviction import PodEvictor
from deviceapi_agent._repair.steps.idle import IdleStep
from deviceapi_agent._repair.steps.mig_layout import accept_mig_layout, settle_mig_layout
from deviceapi_agent._repair.steps.rebooting import RebootStep
from deviceapi_agent._repair.steps.resetting import ResetStep
from deviceapi_agent._repair.steps.testing import TestStep

LONGEST_WAIT = timedelta(hours=2)
LONGEST_WAIT_OF_A_WARNING = timedelta(days=7)
"""Such a GPU is in service, and is reset only between jobs."""


class StateMachine:
    """Runs the step of a repair's current state, over and over, until one has to wait."""

    def __init__(self, context: StepContext, evictor: PodEvictor, tell_pod: TellPod) -> None:
        self._context = context
        self._reset = ResetStep(context)
        self._reboot = RebootStep(context)
        self._idle = IdleStep(context, self._reboot)
        self._drain = DrainStep(context, self._reset, self._reboot, evictor, tell_pod)
        self._test = TestStep(context)

    async def advance(self, repair: GpuRepair, others: OtherRepairs) -> RepairStatus | None:
        """Returns what the repair waits for, or None if the GPU needs none."""
        await self._obey_retry_request(repair)
        await self._reset.end_stray_releases(repair)
        await self._reboot.share_reboot(repair, is_asked_for=others.awaits_reboot)
        while True:
            await repair.keep_out_of_service_if_due()
            await self._report_failures(repair)
            before = repair.ledger
            try:
                status = await self._step(repair, others)
            except HeldBack as why:
                status = waiting(str(why))
            if status or repair.ledger == before:
                status = await self._with_deadline(repair, status)
                await repair.keep_out_of_service_if_due(is_busy=status is not None and status.is_busy)
                await repair.show(status)
                return status

    async def _step(self, repair: GpuRepair, others: OtherRepairs) -> RepairStatus | None:
        need = None if self._context.policy.mode is Mode.OFF else repair.need
        match state := repair.ledger.state:
            case Idle() if await settle_mig_layout(repair, state, self._context.policy.mode):
                return None
            case Idle():
                return await self._idle.advance(repair, state, need, others)
            case Draining():
                return await self._drain.advance(repair, state, need, others)
            case Resetting():
                return await self._reset.advance(repair, state)
            case Rebooting():
                return await self._reboot.advance(repair, state, need)
            case Testing():
                return await self._test.advance(repair, state, others)

    async def _with_deadline(self, repair: GpuRepair, status: RepairStatus | None) -> RepairStatus | None:
        """Tells a person of a wait that has no deadline of its own, once it has lasted long. The wait goes on."""
        need = repair.need
        is_for_a_warning = need is not None and not need.is_urgent and isinstance(repair.ledger.state, Idle | Draining)
        steps = (WAITING, WAITING_FOR_IDLE) if is_for_a_warning else (WAITING,)
        # Whoever paused repair knows of it, and a tripped brake has called a person already.
        if status is None or self._context.limits.why_stopped():
            await repair.store(queued_since=None)
            return status
        if status.reason not in steps:  # The timer runs on, since only an attempt is progress.
            return status
        now = self._context.cluster.now()
        since = repair.ledger.queued_since or now
        await repair.store(queued_since=since)
        left = (since + (LONGEST_WAIT_OF_A_WARNING if is_for_a_warning else LONGEST_WAIT) - now).total_seconds()
        if left > 0:
            return status._replace(requeue_after=min(status.requeue_after or left, left))
        why = f"it has waited since {since:%Y-%m-%d %H:%M} UTC: {status.message}"
        return repair.needs_person(why, need, status.requeue_after)._replace(detail=STILL_WAITING)

    async def _obey_retry_request(self, repair: GpuRepair) -> None:
        request = find_condition(repair.gpu, RETRY)
        if request is None:
            return
        if repair.shown_step in (NEEDS_PERSON, REBOOT_REQUESTED) and isinstance(
            repair.ledger.state, Idle | Draining | Rebooting
        ):
            if (failure := readiness(repair.gpu)).status == "False":
                await repair.set_condition(dataclasses.replace(failure, recommended_action=Action.COMPONENT_RESET))
            await repair.go_to(
                Idle(),
                attempts=(),
                fruitless_drains=(),
                why_no_reset="",
                queued_since=None,
                answered=(),
                owes_burn_in=False,
            )
            message = f"its attempts are forgotten, at the request of {request.writer}"
            await repair.record_event("RepairRetried", message)
        elif repair.shown_step == NEEDS_PERSON and isinstance(repair.ledger.state, Testing):
            await accept_mig_layout(repair, request.writer)
            await repair.update_state(runs_without_verdict=0)
        await repair.remove_condition(RETRY)

    async def _report_failures(self, repair: GpuRepair) -> None:
        limits = self._context.limits
        is_on = self._context.policy.mode is Mode.ON
        if repair.ledger.unreported_failures and (not is_on or await limits.has_counted_failure()):
            await repair.store(unreported_failures=())
