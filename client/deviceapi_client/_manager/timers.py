"""A function that runs at a fixed rate. It is a controller of one key, and so stops, settles and is counted as one."""

import math
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any, Self

from deviceapi.clock import Clock
from deviceapi.errors import Conflict
from deviceapi.keys import ObjectKey
from deviceapi.v1alpha1 import ObjectMeta
from deviceapi_client._clientset import Clientset
from deviceapi_client._controllers.controller import Controller, Result, TerminalError
from deviceapi_client._controllers.rate_limiter import RateLimiter
from deviceapi_client._factory import InformerFactory
from deviceapi_client._manager.reconcilers import outcome_of
from deviceapi_client._statistics import InformerStatistics


class OnceSynced:
    """A source of one object that never changes, and that is there once all of the informers have synced."""

    def __init__(self, informers: InformerFactory, name: str, on_start: Callable[[], None] = lambda: None) -> None:
        self._informers = informers
        self._name = name
        self._on_start = on_start

    async def wait_for_sync(self) -> None:
        await self._informers.wait_for_sync()

    def add_event_handler(self, *, on_add: Callable[[Any], object], on_update: object, on_delete: object) -> Self:
        self._on_start()
        on_add(SimpleNamespace(metadata=ObjectMeta(name=self._name)))
        return self

    def remove(self) -> None:
        pass

    def statistics(self) -> InformerStatistics:
        return InformerStatistics(kind="Manager")


class _Turns:
    """The controller retries a failed run at once. That retry only waits for the next turn."""

    def __init__(self, function: Callable[[], Awaitable[None]], seconds: float, clock: Clock) -> None:
        self._function = function
        self._seconds = seconds
        self._clock = clock
        self._due: float | None = None

    def begin_anew(self) -> None:
        self._due = None

    async def __call__(self, _: ObjectKey) -> Result:
        if self._due is None:
            began = self._clock.monotonic()
            try:
                await outcome_of(self._function())
            except (Conflict, TerminalError) as error:  # A controller would hide the one, and stop at the other.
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
    turns = _Turns(function, seconds, clientset.clock)
    source = OnceSynced(informers, f"its run every {seconds:g} s", on_start=turns.begin_anew)
    at_once = RateLimiter(base_delay=0, max_delay=0, rate=math.inf)
    return Controller(turns, source, timeout=timeout, rate_limiter=at_once, name=name, clientset=clientset)
