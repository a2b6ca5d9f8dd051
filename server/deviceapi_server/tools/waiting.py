"""A wait for a child process, which a signal to stop can end."""

import time
from collections.abc import Callable

Interrupt = Callable[[], None]
"""Raises if the wait must end."""

_STEP_SECONDS = 0.1


def wait_for(has_happened: Callable[[float], bool], seconds: float, interrupt: Interrupt | None) -> bool:
    """Returns whether it happened in time. `has_happened` may block for the seconds that it is given."""
    deadline = time.monotonic() + seconds
    while not has_happened(_STEP_SECONDS):
        if interrupt:
            interrupt()
        if time.monotonic() >= deadline:
            return False
    return True
