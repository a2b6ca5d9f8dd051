"""The state machine of a GPU's repair. Its state is the ledger's, and each state has a step in this folder.

    idle ─► draining ─┬─► resetting ─┬─► testing ─► idle
                      └─► rebooting ─┘

A step looks at the GPU as it is now. It then either stores a change to the ledger and returns None, or returns a status
that says what it waits for. So a restarted agent goes on from where the last one was killed. An attempt is stored
before it is made, and a repair that fails goes back to idle.
"""

import dataclasses

from deviceapi.conditions import find_condition
from deviceapi.health import Action
from deviceapi.internal.fleet.needs import need_of
from deviceapi.internal.fleet.repairs import NEEDS_PERSON, RETRY
from deviceapi.internal.vocabulary import BURN_IN_READY
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Draining, Idle, Rebooting, Resetting, Testing
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._repair.steps.context import OtherRepairs, StepContext
from deviceapi_agent._repair.steps.draining import DrainStep, TellPod
from deviceapi_agent._repair.steps.eviction import PodEvictor
from deviceapi_agent._repair.steps.idle import IdleStep
from deviceapi_agent._repair.steps.rebooting import RebootStep
from deviceapi_agent._repair.steps.resetting import ResetStep
from deviceapi_agent._repair.steps.testing import TestStep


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
        while True:
            await repair.keep_out_of_service_if_due()
            await self._report_failures(repair)
            before = repair.ledger
            status = await self._step(repair, others)
            if status or repair.ledger == before:
                await repair.keep_out_of_service_if_due()
                await repair.show(status)
                return status

    async def _step(self, repair: GpuRepair, others: OtherRepairs) -> RepairStatus | None:
        need = None if self._context.policy.mode is Mode.OFF else need_of(repair.gpu)
        match state := repair.ledger.state:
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

    async def _obey_retry_request(self, repair: GpuRepair) -> None:
        request = find_condition(repair.gpu, RETRY)
        if request is None:
            return
        if repair.shown_step == NEEDS_PERSON and isinstance(repair.ledger.state, Idle | Draining | Rebooting):
            if failure := find_condition(repair.gpu, BURN_IN_READY):
                await repair.set_condition(dataclasses.replace(failure, recommended_action=Action.COMPONENT_RESET))
            await repair.go_to(Idle(), attempts=(), answered=(), owes_burn_in=False)
            message = f"its attempts are forgotten, at the request of {request.writer}"
            await repair.record_event("RepairRetried", message)
        await repair.remove_condition(RETRY)

    async def _report_failures(self, repair: GpuRepair) -> None:
        for name in repair.ledger.unreported_failures:
            if self._context.policy.mode is Mode.ON and not await self._context.limits.has_counted_failure(name):
                return
            await repair.store(unreported_failures=repair.ledger.unreported_failures[1:])
