"""A finding, and the words that describe one."""

import enum
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Literal, TypeAlias

from deviceapi.internal.vocabulary import DEGRADED


class Action(enum.StrEnum):
    """The recommended actions that the server gives, in NVSentinel's words. A client may write any other string."""

    NONE = "NONE"
    COMPONENT_RESET = "COMPONENT_RESET"
    """Reset the GPU."""
    RESTART_VM = "RESTART_VM"
    """Restart the node's virtual machine."""
    RESTART_BM = "RESTART_BM"
    """Reboot the machine."""
    CONTACT_SUPPORT = "CONTACT_SUPPORT"
    """Have a person look at it."""


# These let a type checker catch a misspelt word. At run time the fields that have them take any string.
ActionName: TypeAlias = Literal["", "NONE", "COMPONENT_RESET", "RESTART_VM", "RESTART_BM", "CONTACT_SUPPORT"]
ConditionStatus: TypeAlias = Literal["True", "False", "Unknown"]
EventSeverity: TypeAlias = Literal["Info", "Warning", "Critical"]

if TYPE_CHECKING:

    class ActionField:
        """The type of a generated field that takes an `Action` or its name, and gives the name.

        A plain union of the two would let a comparison with any misspelt string pass.
        """

        def __get__(self, obj: object, owner: object) -> ActionName: ...

        def __set__(self, obj: object, value: ActionName | Action) -> None: ...

else:
    ActionField = str


class Severity(enum.StrEnum):
    """How grave a finding is, from the gravest down."""

    FAULT = "fault"
    """Something is wrong, and the device is out of service."""
    HOLD = "hold"
    """The device is out of service for another cause, such as a cordon."""
    UNKNOWN = "unknown"
    """The device's health cannot be told."""
    WARNING = "warning"
    """The device is degraded, and stays in service."""


class Health(enum.StrEnum):
    """The findings about a GPU, a network port or a node, summed up in one word."""

    HEALTHY = "healthy"
    DEGRADED = "degraded"
    """It works, but has a warning, or some of its devices are out of service."""
    UNHEALTHY = "unhealthy"
    """All of it is out of service."""
    UNKNOWN = "unknown"


class Scope(enum.StrEnum):
    """What a finding counts against."""

    MIG_DEVICE = "mig-device"
    GPU = "gpu"
    NIC = "nic"
    NODE = "node"


class Source(enum.StrEnum):
    """Where a finding comes from."""

    DRIVER = "driver"
    """An Xid, an SXid or a probe, or the lack of an answer to one."""
    CHECK = "check"
    """One of the server's checks, of a GPU's vitals or of the node."""
    NIC = "nic"
    """A check of a network port, which no reset of a GPU can mend."""
    CLIENT = "client"
    """A condition that a client has set, such as a monitor's."""
    CLIENT_ACTION = "client-action"
    """An action that a client has written to the status. NVIDIA's schema has none on a condition."""
    BURN_IN = "burn-in"
    CORDON = "cordon"
    GATE = "gate"
    """A readiness gate that is not True yet."""
    REPAIR = "repair"
    RELEASE = "release"
    """The driver is released, so that this GPU can be reset."""
    CDI = "cdi"
    """The CDI spec lacks the GPU, so no new container can start with it."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding:
    """One thing that counts against a MIG device, a GPU, a network port or a node."""

    source: Source
    severity: Severity
    scope: Scope = Scope.GPU
    reason: str
    """One CamelCase word, such as XidError."""
    message: str = ""
    """For people. Decide nothing by it."""
    action: ActionName = ""
    """Usually an `Action`. Empty if none is recommended."""
    affects_running_pods: bool = False
    """Whether the pods that hold the device should stop. If not, it concerns only new pods."""
    mig_uuid: str = ""
    """Set if the scope is a MIG device."""
    condition: str = ""
    """The type of the condition that says so. Empty for a hardware fault and for a client's action."""
    xid: int = 0
    since: datetime | None = None

    @property
    def is_out_of_service(self) -> bool:
        """Whether new pods are kept off what it counts against."""
        return self.severity in (Severity.FAULT, Severity.HOLD)

    @property
    def is_hardware_fault(self) -> bool:
        """Whether it is a fault that the server itself has found, which a reset or a reboot may end."""
        return self.severity is Severity.FAULT and self.source in (Source.DRIVER, Source.CHECK)

    @property
    def calls_for_action(self) -> bool:
        """Whether someone should act on it. A hardware fault always does, even if it names no action."""
        names_an_action = self.action not in ("", Action.NONE)
        return self.is_hardware_fault or (names_an_action and self.severity is not Severity.UNKNOWN)

    def __str__(self) -> str:
        text = self.message or self.reason
        return text if self.condition in ("", DEGRADED) else f"{self.condition}: {text}"
