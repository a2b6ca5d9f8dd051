"""The stored state of a GPU's repair. It is an annotation on the node's own Gpu, and so outlives agents and reboots."""

from datetime import datetime, timedelta
from typing import Annotated, Any

import msgspec

from deviceapi.internal.fleet.needs import Remedy
from deviceapi.v1alpha1 import Gpu
from deviceapi_agent._commands.mig import MigLayout

ANNOTATION = "device.nvidia.com/repair"
ATTEMPTS_SPAN = timedelta(hours=24)

# All times are by the cluster's clock.
_Time = Annotated[datetime, msgspec.Meta(tz=True)]
_CommandId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]*\Z")]


class Wait(msgspec.Struct, frozen=True, omit_defaults=True):
    """The timer of a state that waits for something."""

    since: _Time
    is_passive: bool = False
    """Whether repair can do nothing to end the wait, as with pods that it may not evict."""


class Pause(msgspec.Struct, frozen=True):
    """The timer of a drain's wait for paused monitors to stop, and how many such waits it has begun."""

    since: _Time
    number: int


class _State(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, tag_field="name", tag=str.lower):
    pass


class Idle(_State, frozen=True):
    """No repair is under way."""

    given_up: str = ""
    """Why no repair will begin. It lasts until the GPU needs none, or a person asks for a retry."""
    wait: Wait | None = None


class Draining(_State, frozen=True):
    """Pods are leaving the GPU."""

    remedy: Remedy
    timed_out_on: str = ""
    """What was in the way when the drain timed out. No more pods are evicted after that."""
    has_evicted: bool = False
    # Each kind of wait has a timer of its own, so that going back and forth between them restarts none.
    wait: Wait | None = None
    """For pods that repair may not evict."""
    evicting_since: _Time | None = None
    blocked_since: _Time | None = None
    """When something that only a reboot removes was first seen to keep the reset away."""
    blocked_by: str = ""
    """What kept the reset away when the monitors were last paused."""
    pause: Pause | None = None


class Resetting(_State, frozen=True):
    """The driver is released, and the reset command runs."""

    command_id: _CommandId
    """It also names the release."""
    faults_digest: str
    """A hash of the faults that the reset is meant to cure, and of how often their Xids had come."""
    known_faults: tuple[str, ...] | None = None
    """The names of those faults. Format 1 did not keep them."""


class Rebooting(_State, frozen=True):
    """The agent is asking for a reboot, or waits for the driver after one."""

    wait: Wait | None = None


class Recovery(msgspec.Struct, frozen=True, omit_defaults=True):
    """The timers of a GPU's wait for its vitals, its fabric and its MIG layout. Only another boot starts them anew."""

    boot_id: str
    since: _Time
    layout_differs_since: _Time | None = None
    command_id: _CommandId = ""
    """Set while the command that makes the layout runs."""
    has_run_command: bool = False
    command_failure: str = ""


class Testing(_State, frozen=True):
    """The GPU must prove itself before it returns to service."""

    command_id: _CommandId = ""
    """Set while the burn-in runs."""
    running_since: _Time | None = None
    """When its present command was first seen to run."""
    runs_without_verdict: int = 0
    """How many burn-ins came to no verdict, such as by being killed along with their agent."""
    given_up: str = ""
    """Carried back to `Idle`, if the test follows an attempt that failed."""
    earns_credit: bool = True
    """False if the GPU's return would not show that the last attempt has repaired it."""
    recovery: Recovery | None = None
    wait: Wait | None = None


WaitingState = Idle | Draining | Rebooting | Testing
State = WaitingState | Resetting


class Attempt(msgspec.Struct, frozen=True, omit_defaults=True):
    """One reset, or one request for a reboot."""

    remedy: Remedy
    time: _Time
    boot_id: str
    returned: _Time | None = None
    """When the GPU returned to service, if the attempt worked."""
    failure: str = ""
    failed: _Time | None = None


class SharedReboot(msgspec.Struct, frozen=True, omit_defaults=True):
    """A GPU as it is while another of its node asks for a reboot, which will be done to it too."""

    boot_id: str
    mig_layout: MigLayout | None = None
    answers: tuple[str, ...] | None = None
    """The ids of its clients' findings, if it needs a repair itself."""


class Ledger(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="format", tag=2):
    """A repair's current state, and the history that outlasts each state."""

    state: State = msgspec.field(default=Idle(), name="step")
    """Format 1 has a string under this key. So after a rollback, an agent gives up rather than misread the state."""
    number: int = 0
    """How many repairs have begun. It tells their events apart."""
    attempts: tuple[Attempt, ...] = ()
    fruitless_drains: tuple[_Time, ...] = ()
    """When each drain began to evict that has led to no attempt. They count as attempts, since a fault may flap."""
    shared_reboot: SharedReboot | None = None
    why_no_reset: str = ""
    """Why the GPU's present fault gets a reboot in place of a reset."""
    queued_since: _Time | None = None
    """Since when the repair has waited for its turn, or a warning for an idle GPU."""
    owes_burn_in: bool = False
    """It is set by an attempt, and holds however the GPU's faults then end."""
    mig_layout: MigLayout | None = None
    """What the GPU had before the first attempt. It is kept until the GPU is seen to have it again."""
    answered: tuple[str, ...] = ()
    """The ids of the clients' findings that the last attempt was made for."""
    unreported_failures: tuple[str, ...] = ()
    """The remedies of failed attempts that the fleet's brake has yet to count."""

    @property
    def command_id(self) -> str:
        """The id of the reset, the burn-in or the remaking of a layout that was started, or an empty string."""
        if isinstance(self.state, Testing) and self.state.recovery and self.state.recovery.command_id:
            return self.state.recovery.command_id
        return self.state.command_id if isinstance(self.state, Resetting | Testing) else ""

    @property
    def owes_mig_devices(self) -> bool:
        """Whether the GPU was in MIG mode, and may have lost its layout."""
        return self.mig_layout is not None and self.mig_layout.is_enabled

    def recent_attempts(self, now: datetime) -> tuple[Attempt, ...]:
        """Returns those of the last day, and the failures that led up to them, since a reboot may take a week."""
        recent: list[Attempt] = []
        for attempt in reversed(self.attempts):
            if now - (attempt.failed or attempt.time) >= ATTEMPTS_SPAN:
                break
            recent.insert(0, attempt)
            now = attempt.time if attempt.failure else now
        return tuple(recent)

    def recent_fruitless_drains(self, now: datetime) -> tuple[datetime, ...]:
        return tuple(time for time in self.fruitless_drains if now - time < ATTEMPTS_SPAN)

    def with_last_attempt(self, now: datetime, *, failure: str = "") -> tuple[Attempt, ...]:
        """Returns the attempts, of which the last has now failed or, with no failure, returned the GPU to service."""
        *earlier, last = self.attempts
        times = {"returned": None, "failed": now} if failure else {"returned": now, "failed": None}
        return (*earlier, msgspec.structs.replace(last, failure=failure[:300], **times))

    def encoded(self) -> str:
        return msgspec.json.encode(self).decode()


def ledger_of(gpu: Gpu) -> Ledger:
    """Reads a GPU's ledger. Repair gives up on one that cannot be read, since it may have recorded attempts."""
    unreadable = Ledger(state=Idle(given_up=f"its annotation {ANNOTATION} cannot be read"))
    try:
        fields = msgspec.json.decode(gpu.metadata.annotations.get(ANNOTATION, "{}"), type=dict[str, Any])
        ledger = msgspec.convert(fields if "format" in fields else _migrate_format_1(fields), Ledger)
    except msgspec.DecodeError:
        return unreadable
    # A lost MIG layout is made again even after a retry has forgotten the attempts.
    only_restores = isinstance(ledger.state, Testing) and not (ledger.state.earns_credit or ledger.state.command_id)
    follows_an_attempt = not (isinstance(ledger.state, Idle | Draining) or only_restores)
    implies_an_attempt = ledger.owes_burn_in or ledger.answered or follows_an_attempt
    return unreadable if implies_an_attempt and not ledger.attempts else ledger


def _migrate_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no number, and keeps the fields of all states side by side. Each state now picks out its own."""
    since = fields.get("waiting_since")
    state = {
        "name": fields.get("step", "idle"),
        "wait": since and {"since": since, "is_passive": fields.get("is_waiting_passively", False)},
        "given_up": fields.get("given_up", ""),
        "timed_out_on": fields.get("given_up", ""),
        "remedy": fields.get("drained_for", Remedy.RESET),
        "command_id": fields.get("job", ""),
        "faults_digest": fields.get("faults_at_reset", ""),
        "runs_without_verdict": fields.get("lost_burn_ins", 0),
    }
    if state["name"] == "draining" and not fields.get("is_waiting_passively"):
        state |= {"wait": None, "evicting_since": since}
    return fields | {"step": state}
