"""Reading and recording a GPU's events."""

from datetime import datetime, timedelta

from deviceapi.errors import Invalid
from deviceapi.health import EventSeverity
from deviceapi.internal.codec.names import check_name
from deviceapi.internal.runtime.arguments import check_type, in_seconds
from deviceapi.keys import ObjectKey
from deviceapi.selectors import Selector
from deviceapi.v1alpha1 import Event, EventNote, Gpu
from deviceapi_client._clients.base import Client
from deviceapi_client._transport.collection import Collection
from deviceapi_client._transport.connection import Connection


class GpuHistory(Client[Gpu]):
    """This mixin gives the Gpu client access to each GPU's events."""

    async def events(
        self,
        name: str | ObjectKey,
        *,
        since: datetime | timedelta | float | None = None,
        timeout: float | None = None,
    ) -> list[Event]:
        """Returns a GPU's events, oldest first, even if it is gone. `since` is a time, or how many seconds ago."""
        key = await self._collection.full_key(name)
        check_name(key.name, "name")
        return await find_events(self._connection, f"objectKind=Gpu,objectName={key.name}", since, timeout)

    async def record_event(
        self,
        name: str | ObjectKey,
        *,
        reason: str,
        message: str = "",
        severity: EventSeverity = "Info",
        timeout: float | None = None,
    ) -> None:
        """Adds an event to a GPU's history. A repeat increases the count of the earlier event instead."""
        note = EventNote(reason=reason, message=message, severity=severity)
        await self._write_by_name("add_event", name, "", timeout, input=note)


async def find_events(
    connection: Connection, field_selector: str, since: datetime | timedelta | float | None, timeout: float | None
) -> list[Event]:
    """Returns the events in the order of their last occurrence. It sorts by version, because a clock can jump."""
    check_type("since", since, (datetime, timedelta, float, int, type(None)), "a datetime, a timedelta or seconds")
    if isinstance(since, datetime) and since.utcoffset() is None:
        raise Invalid(f"since: the time {since} has no time zone; give it one, such as datetime.UTC")
    events = Collection(connection, Event)
    found: list[Event] = (await events.list(Selector(events.kind, "", field_selector), timeout)).items
    if since is not None:
        now = connection.clock.now()
        span = now - since if isinstance(since, datetime) else since
        seconds = in_seconds(span)
        found = [event for event in found if event.time and (now - event.time).total_seconds() <= seconds]
    return sorted(found, key=lambda event: int(event.metadata.resource_version))
