"""Limits that hold across a fleet, kept in Leases. Repair's brakes and a manager's budgets are built of them.

Every write is conditional, so no two programs get the same slot or the same place in a count. Importing this does not
need the `kubernetes` extra.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from deviceapi.errors import AlreadyExists, Conflict, NotFound
from deviceapi.internal.cluster.leases import LeaseClient, holder_of

if TYPE_CHECKING:
    from deviceapi.internal.cluster.connection import Document

HOUR = timedelta(hours=1)

MayTake = Callable[[str], Awaitable[bool]]
"""Is asked before each try for a slot. It gets a ticket, with which only one try can ever succeed."""


class Slots:
    """A semaphore. Each slot is a Lease, so that of a holder which dies becomes free when the Lease expires."""

    def __init__(self, leases: LeaseClient, prefix: str, label: str, value: str) -> None:
        """The Leases are called PREFIX-0, PREFIX-1 and so on, and have the label with that value."""
        self._leases = leases
        self._prefix = prefix
        self._labels = {label: value}
        self._selector = f"{label}={value}"

    async def read(self) -> dict[str, Document]:
        """Returns the slots' Leases by name."""
        return await self._leases.with_label(self._selector)

    def holders_in(self, leases: Mapping[str, Document]) -> dict[str, str]:
        """Returns the holder of each slot that is taken, by the name of its Lease."""
        now = self._leases.now()
        return {name: holder for name, lease in leases.items() if (holder := holder_of(lease, now))}

    async def take(
        self,
        leases: Mapping[str, Document],
        holder: str,
        limit: int,
        seconds: int,
        may_take: MayTake | None = None,
    ) -> Document | None:
        """Renews the holder's slot or takes a free one, and returns its Lease. `leases` is what `read` has returned."""
        holders = self.holders_in(leases)
        own = [name for name in holders if holders[name] == holder]
        names = (f"{self._prefix}-{number}" for number in range(limit))
        # Slots that were taken under a higher limit still count.
        free = [name for name in names if name not in holders][: max(limit - len(holders), 0)]
        for name in own or free:
            with contextlib.suppress(AlreadyExists, Conflict, NotFound):
                lease = leases.get(name) or await self._leases.create(name, {"metadata": {"labels": self._labels}})
                return await self.hand_to(lease, holder, seconds, None if own else may_take)
        return None

    async def hand_to(self, lease: Document, holder: str, seconds: int, may_take: MayTake | None) -> Document | None:
        """Writes one slot's holder, unless `may_take` says no. Raises `Conflict` if the slot has changed."""
        name, version = lease["metadata"]["name"], lease["metadata"]["resourceVersion"]
        if may_take and not await may_take(f"{name}@{version}"):
            return None
        return await self._leases.patch(name, {"spec": self._leases.spec_for(holder, seconds)}, version)

    async def give_back(self, lease: Document) -> None:
        """Frees a slot. Raises `Conflict` if its Lease has changed since it was read."""
        with contextlib.suppress(NotFound):
            await self._leases.release(lease["metadata"]["name"], lease["metadata"]["resourceVersion"])


class RecentCount(NamedTuple):
    """The names and Unix times of recent actions, in an annotation of a Lease."""

    annotation: str
    window: timedelta = HOUR

    def read(self, lease: Document, now: datetime) -> dict[str, float]:
        """Raises ValueError if the annotation cannot be read."""
        text = lease.get("metadata", {}).get("annotations", {}).get(self.annotation, "{}")
        try:
            counted = msgspec.json.decode(text, type=dict[str, float])
        except msgspec.DecodeError as error:
            raise ValueError(f"the annotation {self.annotation} cannot be read: {error}") from None
        return {name: time for name, time in counted.items() if time > (now - self.window).timestamp()}

    def as_annotations(self, counted: Mapping[str, float]) -> dict[str, str | None]:
        return {self.annotation: msgspec.json.encode(counted).decode()}
