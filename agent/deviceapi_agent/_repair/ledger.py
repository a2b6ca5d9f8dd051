"""What repair remembers of a GPU. It is an annotation on the node's own object, and so outlives agents and reboots."""

import enum
from datetime import datetime, timedelta
from typing import Annotated

import msgspec

from deviceapi.v1alpha1 import Gpu
from deviceapi_agent._repair.needs import Remedy

ANNOTATION = "device.nvidia.com/repair"
BUDGET_SPAN = timedelta(hours=24)

_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class Step(enum.StrEnum):
    IDLE = "idle"
    DRAINING = "draining"
    RESETTING = "resetting"
    REBOOTING = "rebooting"
    TESTING = "testing"


class Attempt(msgspec.Struct, frozen=True, omit_defaults=True):
    remedy: Remedy
    time: _Time
    """By the cluster's clock, as all of these are."""
    boot_id: str
    returned: _Time | None = None
    """If it worked."""
    failure: str = ""


class Ledger(msgspec.Struct, frozen=True, omit_defaults=True):
    step: Step = Step.IDLE
    number: int = 0
    """How many repairs have begun. It tells their events apart, and the fleet counts none twice."""
    attempts: tuple[Attempt, ...] = ()
    job: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]*\Z")] = ""
    """Names the command that runs, and a reset's release."""
    owes_burn_in: bool = False
    """From an attempt on, however its faults then end."""
    lost_burn_ins: int = 0
    faults_at_reset: str = ""
    answered: tuple[str, ...] = ()
    """The clients' verdicts that the last attempt was for."""
    drained_for: Remedy | None = None
    waiting_since: _Time | None = None
    is_waiting_passively: bool = False
    """For what it cannot hasten, such as pods that it may not evict."""
    given_up: str = ""
    """Why. It lasts until the need ends or a person retries, or in a drain until those pods are gone."""
    unreported_failures: tuple[str, ...] = ()

    def recent_attempts(self, now: datetime) -> tuple[Attempt, ...]:
        return tuple(each for each in self.attempts if now - each.time < BUDGET_SPAN)

    def with_last_attempt(self, *, returned: datetime | None = None, failure: str = "") -> tuple[Attempt, ...]:
        *earlier, last = self.attempts
        return (*earlier, msgspec.structs.replace(last, returned=returned, failure=failure[:300]))

    def encoded(self) -> str:
        return msgspec.json.encode(self).decode()


def ledger_of(gpu: Gpu) -> Ledger:
    """One that cannot be read may have had attempts in it."""
    try:
        ledger = msgspec.json.decode(gpu.metadata.annotations.get(ANNOTATION, "{}"), type=Ledger)
        if ledger.attempts or (
            ledger.step in (Step.IDLE, Step.DRAINING) and not (ledger.owes_burn_in or ledger.answered)
        ):
            return ledger
    except msgspec.DecodeError:
        pass
    return Ledger(given_up=f"its annotation {ANNOTATION} cannot be read")
