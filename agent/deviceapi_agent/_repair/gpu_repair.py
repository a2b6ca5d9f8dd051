"""One GPU during one pass: what is stored of its repair, and what is shown of it."""

import hashlib
import logging
from collections import Counter
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from deviceapi.conditions import find_condition
from deviceapi.internal.fleet.repairs import HOLD, NEEDS_PERSON, PROGRESS
from deviceapi.internal.runtime.text import cut_to_bytes, printable
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_agent._repair.ledger import ANNOTATION, Attempt, Step, ledger_of
from deviceapi_agent._repair.needs import Need, Remedy, need_of
from deviceapi_client import GpuClient

log = logging.getLogger("device-agent")

_MESSAGE_BYTES = 1000


class RepairStatus(NamedTuple):
    """Where a repair waits, when a pass can take it no further."""

    reason: str
    message: str
    look_again: float | None = None
    """In seconds, if no change of the GPU or the brake would tell."""
    is_busy: bool = False
    """It is the node's one repair."""
    wants_reboot: bool = False


class GpuRepair:
    def __init__(self, gpu: Gpu, gpus: GpuClient, tally: Counter[str]) -> None:
        self.gpu = gpu
        self.gpus = gpus
        self._tally = tally
        self.ledger = ledger_of(gpu)
        self.uuid = gpu.spec.uuid
        self.title = f"GPU {gpu.status.hardware.index} ({gpu.spec.uuid})"

    @property
    def shown_step(self) -> str:
        return (find_condition(self.gpu, PROGRESS) or Condition()).reason

    @property
    def is_held(self) -> bool:
        return bool(self.gpu.status.allocations) or not self.gpu.status.allocations_known

    @property
    def faults_digest(self) -> str:
        """It changes with any new fault, and with a repeat of an old one's Xid."""
        counts = {record.code: record.count for record in self.gpu.status.xids}
        faults = [(each.reason, each.xid, each.mig_uuid, counts.get(each.xid)) for each in self.gpu.status.faults]
        return hashlib.sha256(repr(faults).encode()).hexdigest()[:16]

    def has_failed_since(self, time: datetime | None) -> bool:
        """Since its reset ended. Xids may go on until the reset, and are cured by it."""
        faults = self.gpu.status.faults
        times = [each.time for each in faults]
        times += [
            each.times[-1]
            for each in self.gpu.status.xids
            if each.times and each.code in {fault.xid for fault in faults}
        ]
        is_later = time is None or any(each is None or each > time for each in times)
        return is_later and self.faults_digest != self.ledger.faults_at_reset

    async def has_waited(self, seconds: float, now: datetime, *, passively: bool = True) -> bool:
        """The first call begins the wait, as does one for a wait of the other kind."""
        since = self.ledger.waiting_since
        if since is None or passively != self.ledger.is_waiting_passively:
            await self.store(waiting_since=(since := now), is_waiting_passively=passively)
        return (now - since).total_seconds() >= seconds

    async def store(self, **changes: Any) -> None:
        ledger = msgspec.structs.replace(self.ledger, **changes)
        if ledger != self.ledger:
            self.gpu = await self.gpus.patch(self.uuid, {"metadata": {"annotations": {ANNOTATION: ledger.encoded()}}})
            self.ledger = ledger

    async def go_to(self, step: Step, **changes: Any) -> None:
        fresh = {"job": "", "waiting_since": None, "is_waiting_passively": False, "given_up": "", "lost_burn_ins": 0}
        await self.store(step=step, **fresh | changes)

    async def fail(self, why: str, **changes: Any) -> None:
        """Ends the repair, with its last attempt as one of the fleet's failures."""
        last = self.ledger.attempts[-1]
        # By its place among the attempts, which a retry counts afresh. So a retried reset is no further failure.
        name = self.name_for_the_fleet(last.remedy, last.boot_id, len(self.ledger.attempts))
        attempts = self.ledger.with_last_attempt(failure=why)
        unreported = (*self.ledger.unreported_failures, name)
        await self.go_to(Step.IDLE, attempts=attempts, unreported_failures=unreported, answered=(), **changes)
        await self.note("RepairFailed", f"repair {self.ledger.number}, a {last.remedy}, has failed: {why}", "Warning")

    def name_for_the_fleet(self, remedy: Remedy, boot_id: str, number: int) -> str:
        """One reboot serves all of the node's GPUs, and so counts once."""
        return f"boot {boot_id}" if remedy is Remedy.REBOOT else f"{self.gpu.status.hardware.index}/{number}"

    async def note(self, reason: str, message: str, severity: str = "Info") -> None:
        self._tally[reason] += 1
        log.info("%s: %s: %s", self.title, reason, printable(message))
        await self.gpus.record_event(
            self.uuid, reason=reason, message=cut_to_bytes(message, _MESSAGE_BYTES), severity=severity
        )

    async def hold_if_due(self) -> None:
        if self._must_be_held():
            await self.set(Condition(type=HOLD, status="False", reason="UnderRepair", message="it is being repaired"))

    async def show(self, standing: RepairStatus | None) -> None:
        if standing is None:
            await self.remove(PROGRESS)
        else:
            if standing.reason != self.shown_step:
                self._tally[standing.reason] += 1
                log.info("%s: %s: %s", self.title, standing.reason, printable(standing.message))
            message = cut_to_bytes(standing.message, _MESSAGE_BYTES)
            await self.set(Condition(type=PROGRESS, status="True", reason=standing.reason, message=message))
        if not self._must_be_held():
            await self.remove(HOLD)

    async def set(self, new: Condition) -> None:
        def said(each: Condition) -> object:
            return each.status, each.reason, each.message, each.recommended_action

        if said(new) != said(find_condition(self.gpu, new.type) or Condition()):
            self.gpu = await self.gpus.set_condition(self.uuid, new)

    async def remove(self, type: str) -> None:
        if find_condition(self.gpu, type):
            self.gpu = await self.gpus.remove_condition(self.uuid, type)

    def needs_person(self, why: str, need: Need | None, look_again: float | None = None) -> RepairStatus:
        """With what a ticket asks for."""
        hardware = self.gpu.status.hardware
        attempts = map(_told, self.ledger.attempts[-2:])
        facts = {
            "Serial": f"{hardware.serial or 'unknown'}, {hardware.product_name} at {hardware.pci_address}",
            "Driver": hardware.driver_version,
            "Cause": need.told if need else "",
            "Xids since boot": ", ".join(str(record.code) for record in self.gpu.status.xids),
            "Attempts": "; ".join(attempts),
        }
        parts = [why[:400], *(f"{name}: {fact}" for name, fact in facts.items() if fact)]
        return RepairStatus(NEEDS_PERSON, ". ".join(parts), look_again)

    def _must_be_held(self) -> bool:
        if self.ledger.owes_burn_in:
            return True
        if self.ledger.step is Step.DRAINING:
            return (need := need_of(self.gpu)) is not None and need.is_urgent
        return self.ledger.step is not Step.IDLE


def _told(attempt: Attempt) -> str:
    outcome = attempt.failure[:100] or ("worked" if attempt.returned else "no outcome")
    return f"{attempt.remedy} at {attempt.time:%Y-%m-%d %H:%M} UTC: {outcome}"
