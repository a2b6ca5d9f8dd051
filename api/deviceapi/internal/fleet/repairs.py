"""The formats in which the agent shows repair on a Gpu and in the cluster, and in which `device-ctl` reads it."""

from collections.abc import Iterable
from typing import Any

# Types of a Gpu's conditions.
PROGRESS = "device.nvidia.com/Repair"
"""Its reason is the step that the repair is at."""
RETRY = "device.nvidia.com/RepairRetry"
"""A person sets it to ask for a retry, and the agent then removes it."""

# Steps that code acts on.
DRY_RUN = "DryRun"
WAITING = "Waiting"
WAITING_FOR_IDLE = "WaitingForIdle"
DRAINING = "Draining"
RESETTING = "Resetting"
BURNING_IN = "BurningIn"
RECOVERING = "Recovering"
REBOOT_REQUESTED = "RebootRequested"
AWAITING_MONITOR = "AwaitingMonitor"
NEEDS_PERSON = "NeedsPerson"
DRAIN_TIMED_OUT = "DrainTimedOut"
"""The `detail` of a repair that needs a person, and yet goes on by itself once the GPU is free."""
STILL_WAITING = "StillWaiting"
"""The `detail` of a repair that needs a person because it has waited for long, and that goes on by itself if it can."""

MODE_LABEL = "device.nvidia.com/repair"
"""On an agent's own Lease: `on`, `dry-run` or `off`."""
SLOT_LABEL = "device.nvidia.com/repair-turn"
BRAKE = "gpu-repair"
"""The name of the Lease that has these annotations. The Leases of the repair slots add a number to it."""
PAUSED = "device.nvidia.com/paused"
TRIPPED = "device.nvidia.com/tripped"
REPAIRS = "device.nvidia.com/repairs"
FAILURES = "device.nvidia.com/failures"


def stops_of(brake: dict[str, Any]) -> dict[str, str]:
    """Returns why repair is stopped, under the keys `paused` and `tripped`. It is empty while repair runs."""
    annotations = brake.get("metadata", {}).get("annotations", {})
    return {key.rpartition("/")[2]: annotations[key] for key in (PAUSED, TRIPPED) if key in annotations}


def nodes_in(counted: Iterable[str]) -> set[str]:
    """Returns the nodes of the brake's entries. Agents before 0.3.0 add a slash and more to the node's name."""
    return {entry.partition("/")[0] for entry in counted}
