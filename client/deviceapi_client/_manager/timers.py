"""A function that runs at a fixed rate. It is a controller of one key, and so stops, settles and is counted as one."""

from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any, Self

from deviceapi.keys import ObjectKey
from deviceapi.v1alpha1 import ObjectMeta
from deviceapi_client._clientset import Clientset
from deviceapi_client._controllers.controller import Controller, Result
from deviceapi_client._controllers.rate_limiter import RateLimiter
from deviceapi_client._factory import InformerFactory
from deviceapi_client._manager.reconcilers import outcome_of
from deviceapi_client._statistics import InformerStatistics


class OnceSynced:
    """A source of one object that never changes, and that is there once all of the informers have synced."""

    def __init__(self, informers: InformerFactory, name: str) -> None:
        self._informers, self._name = informers, name

    async def wait_for_sync(self) -> None:
        await self._informers.wait_for_sync()

    def add_event_handler(self, *, on_add: Callable[[Any], object], on_update: object, on_delete: object) -> Self:
        on_add(SimpleNamespace(metadata=ObjectMeta(name=self._name)))
        return self

    def remove(self) -> None:
        pass

    def statistics(self) -> InformerStatistics:
        return InformerStatistics(kind="Manager")


def timer(
    function: Callable[[], Awaitable[None]],
    seconds: float,
    timeout: float | None,
    name: str,
    clientset: Clientset,
    informers: InformerFactory,
) -> Controller:
    async def tick(_: ObjectKey) -> Result:
        began = clientset.clock.monotonic()
        await outcome_of(function())
        return Result(requeue_after=seconds - (clientset.clock.monotonic() - began) % seconds)

    after_an_error = RateLimiter(base_delay=seconds, max_delay=seconds)
    source = OnceSynced(informers, f"its run every {seconds:g} s")
    return Controller(tick, source, timeout=timeout, rate_limiter=after_an_error, name=name, clientset=clientset)
