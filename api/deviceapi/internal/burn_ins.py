"""The words of a burn-in, on which the server, the agent and `device-ctl` agree.

Each function takes a wire message or a dataclass.
"""

import enum
from typing import Any

REQUESTED = "device.nvidia.com/BurnInRequested"
"""A person sets this condition to ask for a test, and the agent removes it when that is over."""
TEST_SUSPECTED = "device.nvidia.com/BurnInSuspected"
"""This condition says that the GPU's failure does not count, since many have failed alike."""
WAIVED = "Waived"
"""The reason of a True BurnInReady that a person has set in place of a test."""

BRAKE = "gpu-burn-in"
"""The Lease that counts the fleet's failed tests. The Leases of the slots add a number to it."""
SLOT_LABEL = "device.nvidia.com/burn-in-turn"
FAILURES = "device.nvidia.com/burn-in-failures"
SUSPECTED_IN_FLEET = "device.nvidia.com/suspected-test"
"""On that Lease: the name of a test that many nodes have failed alike, a space, and the evidence."""


class Verdict(enum.StrEnum):
    PASSED = "Passed"
    FAILED = "Failed"
    NOT_RUN = "NotRun"
    GAVE_WAY = "GaveWay"


class Cause(enum.StrEnum):
    """Why a GPU is tested, from the most pressing down."""

    REPAIR = "Repair"
    REQUEST = "Request"
    GATE = "Gate"
    COMPARISON = "Comparison"
    """A sibling has failed, and this test tells whether the test itself is at fault."""
    REPORT = "Report"
    SLOW = "Slow"
    ROUTINE = "Routine"


def last_with(status: Any, *verdicts: str) -> Any:
    """Returns the GPU's latest test that had one of these verdicts, or None."""
    return next((each for each in reversed(status.burn_ins) if each.verdict in verdicts), None)


def is_current(burn_in: Any, status: Any) -> bool:
    """Whether the GPU has had no reboot, reset or new driver since the test began."""
    then = burn_in.boot_id, burn_in.last_reset_time, burn_in.driver_version
    return bool(then == (status.boot_id, status.last_reset_time, status.hardware.driver_version))


def describe(burn_in: Any) -> str:
    """Returns how a test went, with its figures."""
    rates = ", ".join(f"{rate.name} {rate.bytes_per_second / 1e9:.1f} GB/s" for rate in burn_in.rates)
    return "; ".join(filter(None, (burn_in.message, rates))) or str(burn_in.verdict)
