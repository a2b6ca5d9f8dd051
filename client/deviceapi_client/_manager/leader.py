"""Leader election on a Lease, by the rules of client-go, so that either would respect the other.

No clocks need agree. A candidate waits until the Lease has not changed for its whole duration, and the leader stops
well before that much time has passed since it began its last successful write.

It runs on real time even under a `FakeClock`, whose jumps would otherwise look like a leader that has frozen.
"""

import asyncio
import contextlib
import logging
import math
import socket
import time
import uuid
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime

from kubernetes.aio.client import V1Lease

from deviceapi.clock import Clock
from deviceapi.errors import AlreadyExists, ApiError, Conflict, NotFound, Unavailable
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.cluster.leases import LeaseClient, lease_time
from deviceapi.internal.runtime.backoff import retry_on_conflict
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.internal.runtime.text import printable
from deviceapi.keys import ObjectKey
from deviceapi_client._factory import InformerFactory
from deviceapi_client._statistics import ElectionStatistics
from deviceapi_client._transport.connection import Connected

log = logging.getLogger("deviceapi_client")

# These are shares of the Lease's duration. For 15 s, the first two are the 2 s and 10 s of Kubernetes' own controllers.
_RETRY_PERIOD = 2 / 15
_RENEW_DEADLINE = 2 / 3
_ATTEMPT_TIMEOUT = 1 / 3
_LAST_MOMENT = 0.9


class LeaderElection(Connected):
    """One run of a manager as a candidate. Having led and lost, it does not stand again."""

    def __init__(
        self, informers: InformerFactory, lease: ObjectKey, seconds: int, on_deadline: Callable[[float | None], None]
    ) -> None:
        """`on_deadline` is told the seconds within which the work must have ended, or None once it may go on."""
        super().__init__(informers)
        self._informers = informers
        self._lease = lease
        self._title = f"{lease.namespace}/{lease.name}"
        self._seconds = seconds
        self._on_deadline = on_deadline
        self._identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        self._problems = LogOnce(log, "Cannot take part in the leader election: %s")
        self._observed: Document = {}
        """The Lease's spec, as last read or written."""
        self._observed_at = -math.inf
        self._leads_until = -math.inf
        self._must_look = asyncio.Event()
        self._is_looking = True
        self._is_over = False
        self._is_decided = asyncio.Event()
        self.has_won = False
        self.has_begun_work = False
        self.may_have_left_work = False
        """If so, the Lease is left to expire, and is not released."""
        self._connection.election = self.statistics

    @property
    def is_leader(self) -> bool:
        return time.monotonic() < self._leads_until

    async def wait_until_won(self) -> bool:
        """Returns False if it has withdrawn first."""
        await self._is_decided.wait()
        return self.has_won

    def withdraw(self) -> None:
        self._is_decided.set()

    def statistics(self) -> ElectionStatistics:
        is_starting = self.has_won and not self.has_begun_work
        return ElectionStatistics(
            lease=self._title,
            identity=self._identity,
            leader=self._holder,
            is_leader=self.is_leader,
            problem=self._problems.text,
            is_busy=(self._is_looking or self._must_look.is_set() or is_starting) and not self._is_over,
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Stands for election during the block, which fails with `Unavailable` if the leadership is lost.

        Only a block that ends without an error gives the Lease up, since the work may not have ended otherwise.
        """
        self._leases = LeaseClient(await self._connection.cluster(), self._lease.namespace)
        selector = f"metadata.name={self._lease.name}"
        informer = self._informers.informer_for(V1Lease, namespace=self._lease.namespace, field_selector=selector)
        informer.add_event_handler(
            on_update=self._look_if_the_holder_changed, on_delete=lambda _: self._must_look.set()
        )
        try:
            async with TaskScope() as tasks:
                tasks.spawn(self._take_part(), "leader election")
                yield
            if not self.may_have_left_work:
                await self._give_up()
        finally:
            self._leads_until = -math.inf
            self._is_over = True

    @property
    def _holder(self) -> str:
        return self._observed.get("holderIdentity") or ""

    def _look_if_the_holder_changed(self, old: V1Lease, new: V1Lease) -> None:
        if (old.spec and old.spec.holder_identity) != (new.spec and new.spec.holder_identity):
            self._must_look.set()

    async def _take_part(self) -> None:
        while not await self._attempt():
            await self._pause()
        log.info("This replica now leads, as %s in the Lease %s", self._identity, self._title)
        self.has_won = True
        self._is_decided.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._leads_until - time.monotonic()) as deadline:
                while self._holder == self._identity:
                    await self._pause()
                    if await self._attempt():
                        deadline.reschedule(asyncio.get_running_loop().time() + self._leads_until - time.monotonic())
        self._leads_until = -math.inf
        cause = f"it was not renewed for {self._seconds * _RENEW_DEADLINE:.3g} s: {self._problems.text or 'no answer'}"
        if self._holder != self._identity:
            cause = f"it now names {self._holder}"
        raise Unavailable(f"this replica has lost the leader's Lease {self._title}, since {cause}")

    async def _pause(self) -> None:
        self._is_looking = False
        await Clock().wait(self._must_look, self._seconds * _RETRY_PERIOD)
        self._is_looking = True
        self._must_look.clear()

    async def _attempt(self) -> bool:
        """Acquires or renews the Lease if it may, and returns whether it did."""
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._seconds * _ATTEMPT_TIMEOUT):
                has_it = await self._acquire_or_renew()
        except (AlreadyExists, Conflict):  # Another candidate was quicker.
            return False
        except (ApiError, TimeoutError) as error:
            self._problems.update([str(error) or "the cluster does not answer"])
            return False
        self._problems.clear()
        elapsed = time.monotonic() - began
        if not has_it or elapsed >= self._seconds * _RENEW_DEADLINE:  # The process may have been frozen meanwhile.
            return False
        self._leads_until = began + self._seconds * _RENEW_DEADLINE
        self._on_deadline(self._seconds * _LAST_MOMENT - elapsed)
        return True

    async def _acquire_or_renew(self) -> bool:
        lease = None
        # If someone has deleted the Lease, its holder may still be at work. So what was last seen of it stands.
        with contextlib.suppress(NotFound):
            lease = await self._leases.get(self._lease.name)
            self._observe(lease.get("spec", {}))
        is_own = self._holder == self._identity
        expiry = self._observed_at + self._observed.get("leaseDurationSeconds", self._seconds)
        if self._holder and not is_own and time.monotonic() < expiry:
            return False
        now = lease_time(datetime.now(UTC))
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._seconds,
            "acquireTime": self._observed.get("acquireTime", now) if is_own else now,
            "renewTime": now,
            "leaseTransitions": self._observed.get("leaseTransitions", 0) + (bool(self._observed) and not is_own),
        }
        if lease is None:
            await self._leases.create(self._lease.name, {"spec": spec})
        else:
            await self._leases.patch(self._lease.name, {"spec": spec}, lease["metadata"]["resourceVersion"])
        self._observe(spec)
        return True

    def _observe(self, spec: Document) -> None:
        if spec != self._observed:
            holder = spec.get("holderIdentity")
            if holder and holder not in (self._holder, self._identity):
                log.info("%s leads, and this replica waits for the Lease %s", printable(holder), self._title)
            self._observed = spec
            self._observed_at = time.monotonic()

    async def _give_up(self) -> None:
        """Releases the Lease, so that another replica need not wait for it to expire."""
        self._leads_until = -math.inf
        self._on_deadline(None)

        async def release() -> None:
            lease = await self._leases.get(self._lease.name)
            if lease.get("spec", {}).get("holderIdentity") == self._identity:
                await self._leases.release(self._lease.name, lease["metadata"]["resourceVersion"])

        try:
            async with asyncio.timeout(self._seconds * _ATTEMPT_TIMEOUT):
                with contextlib.suppress(NotFound):
                    await retry_on_conflict(release)  # A renewal that was cancelled may still land.
        except (ApiError, TimeoutError) as error:
            log.warning("Cannot release the Lease %s, which will expire: %s", self._title, str(error) or "no answer")
