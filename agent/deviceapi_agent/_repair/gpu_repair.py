"""One GPU's repair during one reconcile: it stores the ledger, and shows progress as conditions and events."""

import logging
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from deviceapi.conditions import find_condition
from deviceapi.health import Action, EventSeverity, Finding, Source
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE
from deviceapi.internal.fleet.needs import Need, Remedy, need_of
from deviceapi.internal.fleet.repairs import NEEDS_PERSON, PROGRESS
from deviceapi.internal.runtime.text import cut_to_bytes, printable
from deviceapi.internal.vocabulary import REBOOT, REPAIR_READY
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_agent._burn_in.conditions import readiness, would_change
from deviceapi_agent._burn_in.obstacles import may_be_held
from deviceapi_agent._commands.mig import MigLayout
from deviceapi_agent._repair.ledger import (
    ANNOTATION,
    Attempt,
    Draining,
    Idle,
    Rebooting,
    State,
    Wait,
    WaitingState,
    ledger_of,
)
from deviceapi_client import GpuClient

log = logging.getLogger("device-agent")

REPAIR_EVENT_REASONS = ("RepairStarted", "Evicted", "MonitorsPaused", "Repaired", "RepairFailed", "RepairRetried")
"""The reasons of the events that a repair records."""
_MESSAGE_BYTES = 1000


class RepairStatus(NamedTuple):
    """What a repair waits for, once a reconcile can take it no further. It is shown as the Gpu's Repair condition."""

    reason: str
    message: str
    requeue_after: float | None = None
    """In seconds. It is needed only where no change of the GPU or of the brake would end the wait."""
    is_busy: bool = False
    """Whether this is the one repair that the node works on now."""
    wants_reboot: bool = False
    detail: str = ""


class GpuRepair:
    """A Gpu with its ledger. Each write also brings `gpu` and `ledger` up to date."""

    def __init__(self, gpu: Gpu, gpus: GpuClient, step_counts: Counter[str], now: Callable[[], datetime]) -> None:
        self._now = now
        self.gpu = gpu
        self.gpus = gpus
        self._step_counts = step_counts
        self.ledger = ledger_of(gpu)
        self.uuid = gpu.spec.uuid
        self.title = f"GPU {gpu.status.hardware.index} ({gpu.spec.uuid})"
        self.is_replaced = False
        """Whether another GPU has taken its slot."""
        self.has_a_test = False
        """Whether a burn-in follows its reset or reboot."""

    @property
    def need(self) -> Need | None:
        """What its findings call for, or a reboot if that is a reset which has failed or cannot be made."""
        need = need_of(self.gpu)
        if need and self.is_replaced:
            return need._replace(remedy=Remedy.PERSON, action=Action.CONTACT_SUPPORT)
        if need and need.remedy is Remedy.RESET and need.is_urgent and self.ledger.why_no_reset:
            return need._replace(remedy=Remedy.REBOOT, why_no_reset=self.ledger.why_no_reset)
        return need

    @property
    def shown_step(self) -> str:
        return (find_condition(self.gpu, PROGRESS) or Condition()).reason

    @property
    def is_held(self) -> bool:
        return may_be_held(self.gpu)

    @property
    def has_failed_our_test(self) -> bool:
        """An agent of the operator's own may set BurnInReady too."""
        return (readiness(self.gpu).status, readiness(self.gpu).writer) == ("False", EVENT_SOURCE)

    def client_finding_id(self, finding: Finding) -> str:
        """Identifies a finding that only its client can lift, and tells it from that client's next one.

        It returns an empty string for a finding that a reset or a burn-in ends.
        """
        is_ours_to_lift = finding.source is Source.BURN_IN and (self.has_a_test or self.has_failed_our_test)
        if finding.source in (Source.DRIVER, Source.CHECK) or is_ours_to_lift:
            return ""
        if finding.source is Source.CLIENT_ACTION:
            return finding.action
        return f"{finding.condition} {finding.action} {finding.since}"

    async def store(self, **changes: Any) -> None:
        """Changes these fields of the ledger."""
        ledger = msgspec.structs.replace(self.ledger, **changes)
        if ledger != self.ledger:
            self.gpu = await self.gpus.patch(self.uuid, {"metadata": {"annotations": {ANNOTATION: ledger.encoded()}}})
            self.ledger = ledger

    async def go_to(self, state: State, **changes: Any) -> None:
        """Enters a state, and changes other fields of the ledger in the same write."""
        await self.store(state=state, **changes)

    async def update_state(self, **changes: Any) -> None:
        """Changes these fields of the current state."""
        await self.store(state=msgspec.structs.replace(self.ledger.state, **changes))

    async def has_waited(self, state: WaitingState, seconds: float, now: datetime, *, passively: bool = True) -> bool:
        """Starts the state's timer unless it runs for the same kind of wait, and returns whether it has run out."""
        wait = state.wait
        if wait is None or wait.is_passive != passively:
            wait = Wait(now, passively)
            await self.update_state(wait=wait)
        return (now - wait.since).total_seconds() >= seconds

    async def has_lasted(self, timer: str, seconds: float, now: datetime) -> bool:
        """Starts the timer in this field of the state unless it runs, and returns whether it has run out."""
        if getattr(self.ledger.state, timer) is None:
            await self.update_state(**{timer: now})
        return bool((now - getattr(self.ledger.state, timer)).total_seconds() >= seconds)

    async def begin_attempt(self, state: State, need: Need, now: datetime) -> None:
        """Records an attempt before it is made, so that no crash can lose count of it."""
        # An earlier attempt may have lost the layout. A GPU that the driver has never described shows no MIG mode.
        layout = self.ledger.mig_layout or (MigLayout.of(self.gpu) if self.gpu.status.hardware.mig_capable else None)
        await self.count_attempt(
            state,
            Attempt(need.remedy, now, self.gpu.status.boot_id),
            answered=tuple(filter(None, map(self.client_finding_id, need.causes))),
            owes_burn_in=self.has_a_test,
            mig_layout=layout,
            queued_since=None,
            shared_reboot=None,
        )

    async def count_attempt(self, state: State, attempt: Attempt, **changes: Any) -> None:
        """Goes to the attempt's state. The drain that led to the attempt no longer counts as fruitless."""
        attempts = (*self.ledger.recent_attempts(attempt.time), attempt)
        drains = self.ledger.fruitless_drains
        if isinstance(self.ledger.state, Draining) and self.ledger.state.has_evicted:
            drains = drains[:-1]
        await self.go_to(state, attempts=attempts, fruitless_drains=drains, **changes)

    async def fail(self, why: str, *, gives_up: bool = False, escalates: bool = True, **changes: Any) -> None:
        """Ends the repair. Unless only a warning is left, its last attempt is counted among the fleet's failures.

        With `escalates`, the next attempt after a reset is a reboot.
        """
        last = self.ledger.attempts[-1]
        is_only_a_warning = self.need is not None and not self.need.is_urgent
        is_for_a_reboot = escalates and not gives_up and last.remedy is Remedy.RESET
        await self.go_to(
            Idle(given_up=why if gives_up else ""),
            attempts=self.ledger.with_last_attempt(self._now(), failure=why),
            unreported_failures=self.ledger.unreported_failures + (() if is_only_a_warning else (last.remedy,)),
            why_no_reset=f"its reset has failed: {why}"[:300] if is_for_a_reboot else "",
            answered=(),
            **changes,
        )
        message = f"repair {self.ledger.number}, a {last.remedy}, has failed: {why}"
        await self.record_event("RepairFailed", message, "Warning")

    async def record_event(self, reason: str, message: str, severity: EventSeverity = "Info") -> None:
        self._log(reason, message)
        await self.gpus.record_event(
            self.uuid, reason=reason, message=cut_to_bytes(message, _MESSAGE_BYTES), severity=severity
        )

    async def keep_out_of_service_if_due(self, *, is_busy: bool = False) -> None:
        """While the node is busy with it, even a GPU with a mere warning takes no pod, which would undo the work."""
        if is_busy or self._must_stay_out_of_service():
            hold = Condition(type=REPAIR_READY, status="False", reason="UnderRepair", message="it is being repaired")
            state = self.ledger.state
            need = self.need
            if isinstance(state, Rebooting) or (isinstance(state, Draining) and need and need.ends_every_pod):
                hold.detail = REBOOT
            await self.set_condition(hold)

    async def show(self, status: RepairStatus | None) -> None:
        """Shows the status, or that there is no repair. It also returns the GPU to service if that is due."""
        if status is None:
            await self.remove_condition(PROGRESS)
        else:
            if status.reason != self.shown_step:
                self._log(status.reason, status.message)
            message = cut_to_bytes(status.message, _MESSAGE_BYTES)
            await self.set_condition(
                Condition(type=PROGRESS, status="True", reason=status.reason, detail=status.detail, message=message)
            )
        if not (self._must_stay_out_of_service() or (status and status.is_busy)):
            await self.remove_condition(REPAIR_READY)

    async def set_condition(self, new: Condition) -> None:
        if would_change(self.gpu, new):
            self.gpu = await self.gpus.set_condition(self.uuid, new)

    async def remove_condition(self, type: str) -> None:
        if find_condition(self.gpu, type):
            self.gpu = await self.gpus.remove_condition(self.uuid, type)

    def needs_person(self, why: str, need: Need | None, requeue_after: float | None = None) -> RepairStatus:
        """Returns the status of a repair that is stuck, with the facts that a support ticket asks for."""
        hardware = self.gpu.status.hardware
        facts = {
            "Serial": f"{hardware.serial or 'unknown'}, {hardware.product_name} at {hardware.pci_address}",
            "Driver": hardware.driver_version,
            "Cause": need.describe() if need else "",
            "Xids since boot": ", ".join(str(record.code) for record in self.gpu.status.xids),
            "Attempts": "; ".join(map(_describe_attempt, self.ledger.attempts[-2:])),
        }
        parts = [why[:400], *(f"{name}: {fact}" for name, fact in facts.items() if fact)]
        return RepairStatus(NEEDS_PERSON, ". ".join(parts), requeue_after)

    def _must_stay_out_of_service(self) -> bool:
        if self.ledger.owes_burn_in or self.ledger.owes_mig_devices:
            return True
        if isinstance(self.ledger.state, Draining):
            need = need_of(self.gpu)
            return need is not None and need.is_urgent
        return not isinstance(self.ledger.state, Idle)

    def _log(self, reason: str, message: str) -> None:
        self._step_counts[reason] += 1
        level = logging.WARNING if reason in (NEEDS_PERSON, "RepairFailed") else logging.INFO
        log.log(level, "%s: %s: %s", self.title, reason, printable(message))


def _describe_attempt(attempt: Attempt) -> str:
    outcome = attempt.failure[:100] or ("worked" if attempt.returned else "no outcome")
    return f"{attempt.remedy} at {attempt.time:%Y-%m-%d %H:%M} UTC: {outcome}"
