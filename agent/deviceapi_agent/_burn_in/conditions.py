"""Writes the conditions in which a Gpu shows what its tests have found."""

from deviceapi.conditions import find_condition
from deviceapi.health import Action
from deviceapi.internal.burn_ins import TEST_SUSPECTED, Cause, Verdict, is_current, last_with
from deviceapi.internal.vocabulary import BURN_IN_READY, BURN_IN_SLOW
from deviceapi.v1alpha1 import BurnIn, BurnInOutcome, Condition, Gpu
from deviceapi_client import GpuClient, retry_on_conflict

# The `detail` of a False BurnInReady that has no action yet, since the test itself may be at fault.
_UNCONFIRMED = "Unconfirmed"
_UNCONFIRMED_AT_GATE = "UnconfirmedAtGate"
_AT_GATE = "AtGate"


def readiness(gpu: Gpu) -> Condition:
    return find_condition(gpu, BURN_IN_READY) or Condition()


def has_gate(gpu: Gpu) -> bool:
    return BURN_IN_READY in gpu.status.readiness_gates


def is_at_gate(gpu: Gpu) -> bool:
    return has_gate(gpu) and readiness(gpu).status not in ("True", "False")


def is_unconfirmed(gpu: Gpu) -> bool:
    return readiness(gpu).status == "False" and readiness(gpu).detail in (_UNCONFIRMED, _UNCONFIRMED_AT_GATE)


def would_change(gpu: Gpu, new: Condition) -> bool:
    """Whether the condition says something that the GPU does not show already. Times and writers do not count."""

    def content(condition: Condition) -> object:
        return condition.status, condition.reason, condition.detail, condition.message, condition.recommended_action

    return content(new) != content(find_condition(gpu, new.type) or Condition())


class Conditions:
    """Each method writes only what differs."""

    def __init__(self, gpus: GpuClient) -> None:
        self._gpus = gpus

    async def show_outcome(self, gpu: Gpu, running: BurnIn, outcome: BurnInOutcome) -> None:
        if outcome.verdict == Verdict.PASSED:
            await retry_on_conflict(lambda: self._show_pass(running))
        elif outcome.verdict == Verdict.FAILED:
            await self._put(gpu, _failure(gpu, running, outcome))
        elif outcome.verdict == Verdict.NOT_RUN:
            await self.show_wait(gpu, "NotTested", f"its burn-in could not run: {outcome.message}")

    async def show_wait(self, gpu: Gpu, reason: str, message: str) -> None:
        """Says why a gate is still shut. A GPU that is in service, or has failed, stays as it is."""
        if is_at_gate(gpu):
            await self._put(gpu, Condition(type=BURN_IN_READY, status="Unknown", reason=reason, message=message))

    async def confirm_failure(self, gpu: Gpu) -> None:
        """Gives the failure its action. A reset is not tried for one that has come back after a reset or a reboot."""
        verdicts = [each for each in gpu.status.burn_ins if each.verdict in (Verdict.PASSED, Verdict.FAILED)]
        has_come_back = any(
            each.verdict == Verdict.FAILED and not is_current(each, gpu.status) for each in verdicts[-2:-1]
        )
        failure = readiness(gpu)
        confirmed = Condition(type=BURN_IN_READY, status="False", reason=failure.reason, message=failure.message)
        confirmed.detail = _AT_GATE if failure.detail == _UNCONFIRMED_AT_GATE else ""
        confirmed.recommended_action = Action.CONTACT_SUPPORT if has_come_back else Action.COMPONENT_RESET
        await self._put(gpu, confirmed)

    async def withdraw_failure(self, gpu: Gpu, reason: str, message: str) -> None:
        """Puts the GPU back as it was before a test that is suspected."""
        await self._put(gpu, Condition(type=TEST_SUSPECTED, status="True", reason=reason, message=message))
        if not has_gate(gpu):
            await self.remove(gpu, BURN_IN_READY)
        else:
            as_before = Condition(type=BURN_IN_READY, status="True", reason="TestSuspected", message=message)
            failure = last_with(gpu.status, Verdict.FAILED) or BurnIn()
            if readiness(gpu).detail in (_UNCONFIRMED_AT_GATE, _AT_GATE) or failure.cause == Cause.GATE:
                as_before.status = "Unknown"
            await self._put(gpu, as_before)

    async def show_slowness(self, gpu: Gpu, message: str) -> None:
        if message:
            warning = Condition(type=BURN_IN_SLOW, status="True", reason="SlowInBurnIn", message=message)
            warning.recommended_action = Action.CONTACT_SUPPORT
            await self._put(gpu, warning)
        else:
            await self.remove(gpu, BURN_IN_SLOW)

    async def remove(self, gpu: Gpu, type: str) -> None:
        if find_condition(gpu, type):
            await self._gpus.remove_condition(gpu.key, type)

    async def _show_pass(self, running: BurnIn) -> None:
        """The version keeps a pass from before a reset from opening the gate after it."""
        gpu = await self._gpus.get(running.gpu_uuid)
        if not is_current(running, gpu.status):
            return
        if has_gate(gpu):
            passed = Condition(type=BURN_IN_READY, status="True", reason="Passed")
            await self._put(gpu, passed, gpu.metadata.resource_version)
        else:
            await self.remove(gpu, BURN_IN_READY)

    async def _put(self, gpu: Gpu, new: Condition, version: str = "") -> None:
        if would_change(gpu, new):
            await self._gpus.set_condition(gpu.key, new, resource_version=version)


def _failure(gpu: Gpu, running: BurnIn, outcome: BurnInOutcome) -> Condition:
    message = f"it has failed its burn-in: {outcome.message}"
    failure = Condition(type=BURN_IN_READY, status="False", reason="BurnInFailed", message=message)
    earlier = readiness(gpu)
    if running.cause == Cause.REPAIR:
        failure.recommended_action = Action.CONTACT_SUPPORT
    elif earlier.status != "False":
        failure.detail = _UNCONFIRMED_AT_GATE if is_at_gate(gpu) else _UNCONFIRMED
    elif running.cause == Cause.GATE and not is_unconfirmed(gpu):  # It had failed before its reset too.
        failure.recommended_action = Action.CONTACT_SUPPORT
    else:
        failure.detail = earlier.detail
        failure.recommended_action = earlier.recommended_action
    return failure
