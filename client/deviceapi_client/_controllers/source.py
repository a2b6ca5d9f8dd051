"""The protocols that a controller needs of its sources."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from deviceapi_client._statistics import InformerStatistics

T_co = TypeVar("T_co", covariant=True)


class Subscription(Protocol):
    """A set of handlers on a `Source`. An informer's is a `Registration`."""

    async def wait_for_sync(self) -> None:
        """Returns once the handlers have been given every object that existed when they were added."""

    def remove(self) -> None:
        """Unsubscribes, so that none of the handlers is called again."""


class Source(Protocol[T_co]):
    """A set of objects that change. An `Informer`, a `ClusterInformer` and anything with these methods is a source."""

    async def wait_for_sync(self) -> None:
        """Returns once it knows the objects that exist."""

    def add_event_handler(
        self,
        *,
        on_add: Callable[[T_co], object],
        on_update: Callable[[T_co, T_co], object],
        on_delete: Callable[[T_co], object],
    ) -> Subscription:
        """Calls `on_add` for each object that exists, and then a handler for each change, on the event loop."""

    def statistics(self) -> InformerStatistics:
        """Returns a snapshot of its state."""
