"""The words of a GPU's service record, on which the server and `device-ctl` agree."""

import enum
from datetime import timedelta

KEPT_FOR = timedelta(days=90)

# The causes of an outage of the kind Unknown.
SERVER_WAS_DOWN = "ServerDown"
WAS_REMOVED = "Removed"


class OutageKind(enum.StrEnum):
    FAULT = "Fault"
    HOLD = "Hold"
    PLANNED = "Planned"
    UNKNOWN = "Unknown"


class Ending(enum.StrEnum):
    """What ended a fault."""

    REPAIR = "Repair"
    ITSELF = "Itself"
    MONITOR = "Monitor"
    RESET = "Reset"
    REBOOT = "Reboot"
    PERSON = "Person"
    REMOVAL = "Removal"


WITH_NO_PERSON = (Ending.REPAIR, Ending.ITSELF, Ending.MONITOR)
"""A reset or a reboot that repair did not ask for is taken to be a person's."""
