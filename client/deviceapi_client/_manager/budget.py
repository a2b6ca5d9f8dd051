"""A limit on a controller's actions, which outlasts restarts and holds across replicas and nodes."""

import asyncio
import functools
import hashlib
import logging
import math
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

import cachetools

from deviceapi.errors import Invalid
from deviceapi.internal.cluster.leases import LeaseClient, expiry_of
from deviceapi.internal.cluster.limits import HOUR, RecentCount, Slots
from deviceapi.internal.cluster.shares import Fleet, Limit
from deviceapi.internal.runtime.arguments import check_text, wrong_type
from deviceapi.internal.runtime.backoff import retry_on_conflict
from deviceapi.internal.runtime.text import printable
from deviceapi.keys import ObjectKey
from deviceapi.objects import Object
from deviceapi_client._kubernetes.kinds import KubernetesObject
from deviceapi_client._manager import running
from deviceapi_client._manager.budget_terms import Terms
from deviceapi_client._manager.sources import as_key
from deviceapi_client._transport.connection import Connected

if TYPE_CHECKING:
    from deviceapi.internal.cluster.connection import Document

log = logging.getLogger("deviceapi_client")

_LABEL = "device.nvidia.com/budget"
_ACTIONS = RecentCount("device.nvidia.com/actions")
# For this long it trusts what it has read, to refuse or to skip a release. It never allows anything without asking.
_CACHE_SECONDS = 30.0
_AFTER_A_RACE_SECONDS = 1.0
_MOST_WAITING = 10_000
_ATTEMPT_MARK = " attempt "

Subject = str | ObjectKey | Object | KubernetesObject


class Owner(NamedTuple):
    """The program whose actions these are."""

    name: Callable[[], Awaitable[str]]
    is_alone: bool
    """Whether no other process acts under that name meanwhile, so that it knows which slots it holds."""


class Budget(Connected):
    """So many actions at once, and so many an hour. `Manager.budget` makes one.

    An action is named by its subject, such as the Gpu that is drained. It may span many reconciles, and many replicas.
    """

    def __init__(self, clientset: Connected, key: ObjectKey, terms: Terms, owner: Owner) -> None:
        super().__init__(clientset)
        self.name = key.name
        self._namespace = key.namespace
        self._terms = terms
        self._owner = owner
        self._forget()

    async def acquire(self, subject: Subject, *, attempt: str = "") -> bool:
        """Returns whether the action on this subject may begin or go on. Raises if the cluster does not answer.

        With `at_once`, the action lasts until `release`, and asking again meanwhile counts nothing more, unless with
        another `attempt`. Without it, each call is one action. A manager's reconciler that is refused is run again
        when there may be room.
        """
        check_text("attempt", attempt)
        name = await self._name_of(subject)
        clock = self._connection.clock
        async with self._lock:
            may_ask = name in self._holders or clock.monotonic() >= self._refused_until
            if may_ask and await self._ask(name, attempt):
                self._waiting.pop(name, None)
                self._note_taker(name, subject)
                return True
        self._answers["refused"] += 1
        if reconcile := running.current.get():
            self._waiting.setdefault(name, reconcile)
        running.retry_after(max(self._refused_until - clock.monotonic(), _AFTER_A_RACE_SECONDS))
        return False

    async def is_under_way(self, subject: Subject) -> bool:
        """Returns whether an action on this subject holds a slot."""
        name = await self._name_of(subject)
        async with self._lock:
            return self._may_hold(name) and bool(await self._slots_of(name))

    async def renew(self, subject: Subject) -> None:
        """Keeps the action on this subject from timing out. It never begins one."""
        name = await self._name_of(subject)
        async with self._lock:
            for lease in await self._slots_of(name) if self._may_hold(name) else ():
                self._note_taker(name, subject)
                await self._renew(lease)

    async def release(self, subject: Subject) -> None:
        """Ends the action on this subject, if there is one. Call it whenever in doubt."""
        name = await self._name_of(subject)
        self._waiting.pop(name, None)
        async with self._lock:
            if self._may_hold(name):
                await retry_on_conflict(lambda: self._give_back(name))
            self._takers.pop(name, None)

    def _forget(self) -> None:
        self._lock = asyncio.Lock()
        self._prefix = ""
        self._holders: set[str] = set()
        self._holders_read_at = -math.inf
        self._fleet = Fleet(self._terms.share_of)
        self._refusal = ""
        self._refused_until = -math.inf
        self._waiting: cachetools.FIFOCache[str, running.RunningReconcile] = cachetools.FIFOCache(_MOST_WAITING)
        """The refused reconciles. A release wakes the first, and each also has a timer."""
        self._takers: cachetools.LRUCache[str, running.RunningReconcile] = cachetools.LRUCache(_MOST_WAITING)
        """The reconciles whose own objects hold slots."""
        self._answers = Counter[str]()

    async def _name_of(self, subject: Subject) -> str:
        """Returns the action's name, which no other program and no other node can release."""
        if not (isinstance(subject, str | ObjectKey) or hasattr(subject, "metadata")) or subject == "":
            raise wrong_type("subject", subject, "an object, its key or a name")
        self._prefix = self._prefix or await self._owner.name()
        return f"{self._prefix}/{as_key(subject)}"

    def _note_taker(self, name: str, subject: Subject) -> None:
        if (reconcile := running.current.get()) and reconcile.key == as_key(subject):
            self._takers[name] = reconcile

    def _may_hold(self, name: str) -> bool:
        is_known = self._connection.clock.monotonic() - self._holders_read_at < _CACHE_SECONDS
        return self._terms.at_once is not None and (name in self._holders or not (is_known and self._owner.is_alone))

    async def _ask(self, name: str, attempt: str) -> bool:
        leases = await self._leases()
        if self._terms.at_once is None:
            return await self._count(leases, uuid.uuid4().hex) and self._allow(name)
        holder = f"{name}{_ATTEMPT_MARK}{hashlib.sha256(attempt.encode()).hexdigest()[:8]}" if attempt else name
        # Counting a slot's ticket first leaves no action uncounted, and counts none twice after a crash or a race.
        count = functools.partial(self._count, leases)
        slots = self._slots(leases)
        limit = await self._as_number(self._terms.at_once)
        found = await self._read(slots)
        if own := _held_by(name, slots, found):
            if own[0]["spec"]["holderIdentity"] == holder:
                await self._renew(own[0])
                return True
            return bool(await slots.hand_to(own[0], holder, self._terms.timeout, count)) and self._allow(name)
        if len(slots.holders_in(found)) >= limit:
            return self._refuse(f"its limit of {limit} at once is reached", _CACHE_SECONDS)
        self._holders.add(name)  # The write may land even if its answer is lost.
        if await slots.take(found, holder, limit, self._terms.timeout, count):
            return self._allow(name)
        self._holders.discard(name)
        return False

    async def _renew(self, lease: "Document") -> None:
        """It writes only once a tenth of the timeout has passed."""
        leases = await self._leases()
        if (expiry_of(lease) or leases.now()) - leases.now() < timedelta(seconds=self._terms.timeout * 0.9):
            await self._slots(leases).hand_to(lease, lease["spec"]["holderIdentity"], self._terms.timeout, None)

    async def _count(self, leases: LeaseClient, ticket: str) -> bool:
        """Counts an action against the hourly limit, once for each ticket, and returns whether there was room."""
        if self._terms.per_hour is None:
            return True
        limit = await self._as_number(self._terms.per_hour)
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
        slots = self._slots(await self._leases())
        own = await self._slots_of(name)
        for lease in own:
            await slots.give_back(lease)
        if own:
            log.info("The budget %s has a slot back from %s", self.name, printable(name))
            self._holders.discard(name)
            self._refused_until = -math.inf
            if self._waiting:
                _, reconcile = self._waiting.popitem()
                reconcile.enqueue(reconcile.key)

    async def _leases(self) -> LeaseClient:
        return LeaseClient(await self._connection.cluster(), self._namespace)

    async def _slots_of(self, name: str) -> "list[Document]":
        slots = self._slots(await self._leases())
        return _held_by(name, slots, await self._read(slots))

    async def _read(self, slots: Slots) -> "dict[str, Document]":
        found = await slots.read()
        self._holders = {holder.partition(_ATTEMPT_MARK)[0] for holder in slots.holders_in(found).values()}
        self._holders_read_at = self._connection.clock.monotonic()
        return found

    async def _as_number(self, limit: Limit) -> int:
        return await self._fleet.number_for(limit, await self._connection.cluster())

    def _allow(self, name: str) -> bool:
        log.info("The budget %s allows %s", self.name, printable(name))
        self._answers["allowed"] += 1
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


class ManagedBudget(Budget):
    """This subclass adds what a manager needs, and keeps it out of the public class."""

    @property
    def terms(self) -> Terms:
        return self._terms

    @property
    def answers(self) -> Mapping[str, int]:
        """How many actions it has `allowed` to begin, and how many requests it has `refused`."""
        return self._answers

    def reset(self) -> None:
        """Forgets what it has read, since the manager's next run may be on another cluster."""
        self._forget()

    async def release_for_gone_object(self, reconcile: running.RunningReconcile) -> None:
        """Ends the action that this reconciler began on the object, for which it will not be called again."""
        taker = self._takers.get(f"{self._prefix}/{reconcile.key}")
        if taker and taker.enqueue == reconcile.enqueue:
            await self.release(reconcile.key)


def _held_by(name: str, slots: Slots, found: "Mapping[str, Document]") -> "list[Document]":
    holders = slots.holders_in(found)
    return [found[slot] for slot in holders if holders[slot].partition(_ATTEMPT_MARK)[0] == name]
