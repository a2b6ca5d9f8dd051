"""A clock that tests can move."""

import asyncio
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from deviceapi.clock import Clock
from deviceapi.internal.runtime.arguments import check_type


class _Timer:
    """A timer of a `FakeClock`. It fires when the clock jumps past it, or from `real` when real time gets there."""

    def __init__(self, due: float, callback: Callable[[], object], pending: dict["_Timer", None]) -> None:
        self.due = due
        self._callback = callback
        self._pending = pending
        self.real: asyncio.TimerHandle | None = None
        pending[self] = None

    def cancel(self) -> None:
        self._pending.pop(self, None)
        if self.real:
            self.real.cancel()

    def fire(self) -> None:
        self.cancel()
        self._callback()


class FakeClock(Clock):
    """A clock that follows real time, so that retries still happen, and jumps on request. A `frozen` one only jumps.

    It supplies the server's timestamps, and times releases, controllers' requeues and retries, and resyncs.
    """

    def __init__(self, now: datetime | None = None, *, frozen: bool = False) -> None:
        check_type("now", now, (datetime, type(None)), "a datetime")
        self._frozen = frozen
        self._started = time.monotonic()
        self._jumped = 0.0
        self._origin = (now or datetime.now(UTC)).astimezone(UTC)
        self._timers: dict[_Timer, None] = {}

    def now(self) -> datetime:
        return self._origin + timedelta(seconds=self.monotonic())

    def monotonic(self) -> float:
        return self._jumped + (0.0 if self._frozen else time.monotonic() - self._started)

    def call_later(self, delay: float, callback: Callable[[], object]) -> _Timer:
        timer = _Timer(self.monotonic() + delay, callback, self._timers)
        self._arm(timer)
        return timer

    def advance(self, by: float | timedelta) -> None:
        """Jumps forward, in seconds, and fires the timers that fall due, in order. Follow it with `settle()`."""
        check_type("by", by, (float, int, timedelta), "a number of seconds or a timedelta")
        seconds = by.total_seconds() if isinstance(by, timedelta) else by
        if seconds < 0:
            raise ValueError("time cannot advance backwards; to change the time of day, use set()")
        self._jumped += seconds
        for timer in sorted(self._timers, key=lambda timer: timer.due):
            if timer in self._timers and timer.due <= self.monotonic():
                timer.fire()
            elif timer in self._timers:
                self._arm(timer)

    def set(self, now: datetime) -> None:
        """Sets the wall-clock time, as an operator might. Timers are not affected."""
        check_type("now", now, datetime, "a datetime")
        self._origin += now - self.now()

    def _arm(self, timer: _Timer) -> None:
        if timer.real:
            timer.real.cancel()
        left = timer.due - self.monotonic()
        if left <= 0 or not self._frozen:
            timer.real = asyncio.get_running_loop().call_later(max(left, 0), timer.fire)


def seconds_to_run(span: float | timedelta) -> float:
    check_type("seconds", span, (float, int, timedelta), "a number of seconds or a timedelta")
    seconds = span.total_seconds() if isinstance(span, timedelta) else span
    if not 0 <= seconds < math.inf:
        raise ValueError(f"time cannot run for {span}; give a number of seconds")
    return seconds


def seconds_to_next_timer(clock: FakeClock) -> float:
    """Returns the seconds until the next timer is due, or infinity if there is none."""
    return min((timer.due for timer in clock._timers), default=math.inf) - clock.monotonic()  # noqa: SLF001
