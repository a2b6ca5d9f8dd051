"""A limit on a controller's actions, which outlasts restarts and holds across replicas and nodes."""

import asyncio
import functools
import logging
import math
import uuid
from collections import Counter
from datetime import timedelta
from typing import TYPE_CHECKING

import cachetools

from deviceapi.errors import Invalid
from deviceapi.internal.cluster.leases import LeaseClient, expiry_of
from deviceapi.internal.cluster.limits import HOUR, HourlyCount, Slots
from deviceapi.internal.fleet.mirrors import path_of
from deviceapi.internal.runtime.backoff import retry_on_conflict
from deviceapi.internal.runtime.text import printable
from deviceapi.keys import ObjectKey
from deviceapi.objects import Object
from deviceapi_client._kubernetes.kinds import KubernetesObject
from deviceapi_client._manager import running
from deviceapi_client._manager.budget_terms import Limit, Terms, number_for
from deviceapi_client._manager.sources import as_key
from deviceapi_client._transport.connection import Connected

if TYPE_CHECKING:
    from deviceapi.internal.cluster.connection import Document

log = logging.getLogger("deviceapi_client")

_LABEL = "device.nvidia.com/budget"
_ACTIONS = HourlyCount("device.nvidia.com/actions")
# For this long it trusts what it has read, to refuse or to skip a release. It never allows anything without asking.
_CACHE_SECONDS = 30.0
_AFTER_A_RACE_SECONDS = 1.0
_MOST_WAITING = 10_000

Subject = str | ObjectKey | Object | KubernetesObject


class Budget(Connected):
    """So many actions at once, and so many an hour. `Manager.budget` makes one.

    An action is named by its subject, such as the Gpu that is drained. It may span many reconciles, and many replicas.
    """

    def __init__(self, clientset: Connected, key: ObjectKey, terms: Terms) -> None:
        super().__init__(clientset)
        self.name = key.name
        self.terms = terms
        self._namespace = key.namespace
        self.reset()

    def reset(self) -> None:
        """Forgets what it has read, since the manager's next run may be on another cluster."""
        self._lock = asyncio.Lock()
        self._holders: set[str] = set()
        self._holders_read_at = -math.inf
        self._fleet_size = 0
        self._fleet_size_read_at = -math.inf
        self._refusal = ""
        self._refused_until = -math.inf
        self._waiting: cachetools.FIFOCache[str, running.RunningReconcile] = cachetools.FIFOCache(_MOST_WAITING)
        """The refused reconciles. A release wakes the first, and each also has a timer."""
        self.answers = Counter[str]()
        """How many actions it has `allowed` to begin, and how many requests it has `refused`."""

    async def acquire(self, subject: Subject) -> bool:
        """Returns whether the action on this subject may begin or go on. Raises if the cluster does not answer.

        With `at_once`, the action lasts until `release`, and asking again meanwhile counts nothing more. Without it,
        each call is one action. A manager's reconciler that is refused is run again when there may be room.
        """
        name = _name_of(subject)
        clock = self._connection.clock
        async with self._lock:
            if (name in self._holders or clock.monotonic() >= self._refused_until) and await self._ask(name):
                self._waiting.pop(name, None)
                return True
        self.answers["refused"] += 1
        if reconcile := running.current.get():
            self._waiting.setdefault(name, reconcile)
            reconcile.delays.append(max(self._refused_until - clock.monotonic(), _AFTER_A_RACE_SECONDS))
        return False

    async def release(self, subject: Subject) -> None:
        """Ends the action on this subject. If there is none it costs next to nothing, so call it whenever in doubt."""
        name = _name_of(subject)
        self._waiting.pop(name, None)
        async with self._lock:
            is_known = self._connection.clock.monotonic() - self._holders_read_at < _CACHE_SECONDS
            if self.terms.at_once is not None and (name in self._holders or not is_known):
                await retry_on_conflict(lambda: self._give_back(name))

    async def _ask(self, name: str) -> bool:
        leases = LeaseClient(await self._connection.cluster(), self._namespace)
        if self.terms.at_once is None:
            return await self._count(leases, uuid.uuid4().hex) and self._allow(name)
        slots = self._slots(leases)
        limit = await self._as_number(self.terms.at_once)
        found = await self._read(slots)
        if own := [found[slot] for slot, holder in slots.holders_in(found).items() if holder == name]:
            is_fresh = (expiry_of(own[0]) or leases.now()) - leases.now() > timedelta(seconds=self.terms.timeout * 0.9)
            return is_fresh or await slots.take(found, name, limit, self.terms.timeout) is not None
        if len(slots.holders_in(found)) >= limit:
            return self._refuse(f"its limit of {limit} at once is reached", _CACHE_SECONDS)
        self._holders.add(name)  # The write may land even if its answer is lost.
        # Counting the slot's ticket first leaves no action uncounted, and counts none twice after a crash or a race.
        if await slots.take(found, name, limit, self.terms.timeout, functools.partial(self._count, leases)):
            return self._allow(name)
        self._holders.discard(name)
        return False

    async def _count(self, leases: LeaseClient, ticket: str) -> bool:
        """Counts an action against the hourly limit, once for each ticket, and returns whether there was room."""
        if self.terms.per_hour is None:
            return True
        limit = await self._as_number(self.terms.per_hour)
        counted: dict[str, float] = {}

        def with_the_ticket(lease: "Document") -> dict[str, str | None]:
            nonlocal counted
            counted = _ACTIONS.read(lease, leases.now()) | {ticket: leases.now().timestamp()}
            return _ACTIONS.as_annotations(counted) if len(counted) <= limit else {}

        try:
            await leases.annotate(self._hourly_lease, with_the_ticket)
        except ValueError as error:
            raise Invalid(f"the Lease {self._namespace}/{self._hourly_lease} is damaged: {error}") from None
        if len(counted) <= limit:
            return True
        first_lapses_in = min(counted.values()) - (leases.now() - HOUR).timestamp()
        return self._refuse(f"its limit of {limit} an hour is reached", min(first_lapses_in, _CACHE_SECONDS))

    async def _give_back(self, name: str) -> None:
        slots = self._slots(LeaseClient(await self._connection.cluster(), self._namespace))
        found = await self._read(slots)
        own = [found[slot] for slot, holder in slots.holders_in(found).items() if holder == name]
        for lease in own:
            await slots.give_back(lease)
        if own:
            log.info("The budget %s has a slot back from %s", self.name, printable(name))
            self._holders.discard(name)
            self._refused_until = -math.inf
            if self._waiting:
                _, reconcile = self._waiting.popitem()
                reconcile.enqueue(reconcile.key)

    async def _read(self, slots: Slots) -> "dict[str, Document]":
        found = await slots.read()
        self._holders = set(slots.holders_in(found).values())
        self._holders_read_at = self._connection.clock.monotonic()
        return found

    async def _as_number(self, limit: Limit) -> int:
        if isinstance(limit, int):
            return limit
        now = self._connection.clock.monotonic()
        if now - self._fleet_size_read_at >= _CACHE_SECONDS:
            page = await (await self._connection.cluster()).get(path_of(self.terms.share_of), {"limit": "1"})
            self._fleet_size = len(page["items"]) + page["metadata"].get("remainingItemCount", 0)
            self._fleet_size_read_at = now
        return number_for(limit, self._fleet_size)

    def _allow(self, name: str) -> bool:
        log.info("The budget %s allows %s", self.name, printable(name))
        self.answers["allowed"] += 1
        self._refusal = ""
        return True

    def _refuse(self, why: str, seconds: float) -> bool:
        if why != self._refusal:
            log.warning("The budget %s holds further actions back: %s", self.name, why)
        self._refusal = why
        self._refused_until = self._connection.clock.monotonic() + seconds
        return False

    def _slots(self, leases: LeaseClient) -> Slots:
        return Slots(leases, f"{self.name}.slot", _LABEL, self.name)

    @property
    def _hourly_lease(self) -> str:
        return f"{self.name}.hourly"


def _name_of(subject: Subject) -> str:
    if not (isinstance(subject, str | ObjectKey) or hasattr(subject, "metadata")) or subject == "":
        raise TypeError(f"subject must be an object, its key or a name, not {subject!r}")
    return str(as_key(subject))
