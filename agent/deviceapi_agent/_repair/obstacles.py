"""What can keep a GPU from being drained or reset."""

import enum
from typing import NamedTuple


class Remover(enum.Enum):
    """What would get an obstacle out of the way."""

    TIME = enum.auto()
    """Repair is at work on it, as on a pod that is ending."""
    REBOOT = enum.auto()
    """It is on the node and will not go, as a process that is stuck in the driver."""
    PERSON = enum.auto()
    """Repair may not remove it, and a reboot would not help or would do harm."""


class Obstacle(NamedTuple):
    text: str
    remover: Remover = Remover.TIME
