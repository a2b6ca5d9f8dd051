"""How repair shows on a Gpu and in the cluster: what the agent that writes it and `device-ctl repair` agree on."""

from datetime import datetime, timedelta
from typing import Any

import msgspec

# Types of a Gpu's conditions.
PROGRESS = "device.nvidia.com/Repair"
"""Its reason is the step."""
HOLD = "device.nvidia.com/RepairReady"
"""Keeps the whole GPU out of service until its repair is over."""
BURN_IN = "device.nvidia.com/BurnInReady"
"""There only after a burn-in has failed."""
RETRY = "device.nvidia.com/RepairRetry"
"""A person's request, which the agent takes away."""

WAITING_FOR_IDLE = "WaitingForIdle"
REBOOT_REQUESTED = "RebootRequested"
NEEDS_PERSON = "NeedsPerson"
DRAIN_TIMED_OUT = "its drain has timed out"
"""Begins the message of a repair that needs a person, and yet goes on once the GPU is free."""

MODE_LABEL = "device.nvidia.com/repair"
"""On an agent's own Lease: `on`, `dry-run` or `off`."""
TURN_LABEL = "device.nvidia.com/repair-turn"
BRAKE = "gpu-repair"
"""The name of the Lease that has these annotations. The turns' Leases add a number to it."""
PAUSED = "device.nvidia.com/paused"
TRIPPED = "device.nvidia.com/tripped"
REPAIRS = "device.nvidia.com/repairs"
FAILURES = "device.nvidia.com/failures"
RATE_SPAN = timedelta(hours=1)


def stops_of(brake: dict[str, Any]) -> dict[str, str]:
    """Why repair is stopped, by `paused` and `tripped`. Empty if it runs."""
    annotations = brake.get("metadata", {}).get("annotations", {})
    return {key.rpartition("/")[2]: annotations[key] for key in (PAUSED, TRIPPED) if key in annotations}


def counted_in(brake: dict[str, Any], annotation: str, now: datetime) -> dict[str, float]:
    """The last hour's repairs or failures, each with its Unix time. Raises ValueError if someone has spoilt them."""
    text = brake.get("metadata", {}).get("annotations", {}).get(annotation, "{}")
    try:
        counted = msgspec.json.decode(text, type=dict[str, float])
    except msgspec.DecodeError as error:
        raise ValueError(f"the annotation {annotation} cannot be read: {error}") from None
    return {name: time for name, time in counted.items() if time > (now - RATE_SPAN).timestamp()}
