"""Runs a function at a fixed rate.

A timer is a controller with one key, so it stops, settles and shows in metrics as any controller does.
"""

import math
from collections.abc import Awaitable, Callable
from typing import Self

from deviceapi.clock import Clock
from deviceapi.errors import Conflict
from deviceapi.keys import ObjectKey
from deviceapi_client._clientset import Clientset
from deviceapi_client._controllers.controller import Controller, Result, TerminalError
from deviceapi_client._controllers.rate_limiter import RateLimiter
from deviceapi_client._factory import InformerFactory
from deviceapi_client._manager.reconcilers import await_user_function
from deviceapi_client._statistics import InformerStatistics


class OnceSynced:
    """A source that delivers itself as its only object, once all of the informers have synced."""

    def __init__(self, informers: InformerFactory, on_start: Callable[[], None] = lambda: None) -> None:
        self._informers = informers
        self._on_start = on_start

    async def wait_for_sync(self) -> None:
        await self._informers.wait_for_sync()

    def add_event_handler(self, *, on_add: Callable[[Self], object], on_update: object, on_delete: object) -> Self:
        self._on_start()
        on_add(self)
        return self

    def remove(self) -> None:
        pass

    def statistics(self) -> InformerStatistics:
        return InformerStatistics(kind="Manager")


class _Ticker:
    """The reconcile function of a timer, which calls the user's function and requeues itself for the next tick.

    The controller retries a failed run at once. That retry does not call the function, and only schedules the next
    tick.
    """

    def __init__(self, function: Callable[[], Awaitable[None]], seconds: float, clock: Clock) -> None:
        self._function = function
        self._seconds = seconds
        self._clock = clock
        self._due: float | None = None

    def reset(self) -> None:
        self._due = None

    async def __call__(self, _: ObjectKey) -> Result:
        if self._due is None:
            began = self._clock.monotonic()
            try:
                await await_user_function(self._function())
            except (Conflict, TerminalError) as error:
                # A controller would log a Conflict only at debug level, and would not requeue after a TerminalError.
                raise RuntimeError(str(error)) from error
            finally:
                now = self._clock.monotonic()
                self._due = now + self._seconds - (now - began) % self._seconds
        due = self._due
        self._due = None
        return Result(requeue_after=max(due - self._clock.monotonic(), 0))


def timer(
    function: Callable[[], Awaitable[None]],
    seconds: float,
    timeout: float | None,
    name: str,
    clientset: Clientset,
    informers: InformerFactory,
) -> Controller:
    ticker = _Ticker(function, seconds, clientset.clock)
    key = ObjectKey(f"its run every {seconds:g} s")  # The controller's log shows it.
    source = OnceSynced(informers, on_start=ticker.reset)
    no_backoff = RateLimiter(base_delay=0, max_delay=0, rate=math.inf)
    return Controller(
        ticker, source, keys=lambda _: [key], timeout=timeout, rate_limiter=no_backoff, name=name, clientset=clientset
    )
