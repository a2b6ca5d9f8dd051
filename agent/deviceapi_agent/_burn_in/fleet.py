"""The fleet's part in burn-in: its budget for routine tests, and its count of nodes that fail alike."""

import asyncio
import contextlib
import math
import random
from collections.abc import Awaitable, Callable
from datetime import timedelta

from deviceapi.errors import ApiError, NotFound
from deviceapi.internal import burn_ins
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.cluster.leases import LeaseClient
from deviceapi.internal.cluster.limits import RecentCount
from deviceapi.internal.cluster.shares import Fleet
from deviceapi.internal.fleet import repairs
from deviceapi.wire.device_v1alpha1 import GPU_NODE_KIND
from deviceapi_agent._burn_in.policy import BurnInPolicy
from deviceapi_agent._fleet_slot import FleetSlot
from deviceapi_agent._sources.checks import BURN_IN, AgentChecks
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.error_log import ANSWER_SECONDS

_ASK_AGAIN_SECONDS = 120.0
_ACTIVITY = "coordinate burn-in"
_FAILURES = RecentCount(burn_ins.FAILURES, timedelta(days=1))


class FleetBudget:
    """An error from the cluster is never raised. It stops routine tests, and nothing else."""

    def __init__(self, caches: ClusterCaches, checks: AgentChecks, policy: BurnInPolicy, test: str) -> None:
        self._caches = caches
        self._checks = checks
        self._policy = policy
        self._test = test
        self._clock = caches.cluster.clock
        self._leases = LeaseClient(caches.cluster, caches.namespace)
        self._fleet = Fleet(GPU_NODE_KIND)
        self._slot = FleetSlot(
            caches, policy.max_concurrent_burn_ins, self._fleet, prefix=burn_ins.BRAKE, label=burn_ins.SLOT_LABEL
        )
        self._quiet_until = -math.inf

    async def allows_a_routine_test(self, seconds: float) -> bool:
        """A pause of repair stops these too, since it is how an operator makes room for a driver's upgrade."""

        async def ask() -> bool:
            is_stopped = await self._read_suspicion() or repairs.stops_of(await self._lease(repairs.BRAKE))
            return not is_stopped and await self._slot.take(seconds)

        node = self._caches.node()
        return node is not None and not node.get("spec", {}).get("unschedulable") and await self._ask_with_backoff(ask)

    async def trusts_the_test_again(self) -> bool:
        async def ask() -> bool:
            return not await self._read_suspicion()

        return await self._ask_with_backoff(ask)

    async def count_failure(self, reason: str) -> str:
        """Counts this node, and returns why the fleet suspects the test, or an empty string."""
        kind = f"{self._test} {reason} "
        suspicion = ""

        async def count() -> bool:
            nonlocal suspicion
            limit = await self._fleet.number_for(self._policy.max_alike_failures, self._caches.cluster)

            def changes_for(lease: Document) -> dict[str, str | None]:
                if self._suspicion_in(lease):
                    return {}
                now = self._leases.now()
                counted = {kind + self._caches.name: now.timestamp()}
                with contextlib.suppress(ValueError):  # A count that cannot be read starts afresh.
                    counted = _FAILURES.read(lease, now) | counted
                if (alike := sum(each.startswith(kind) for each in counted)) <= limit:
                    return _FAILURES.as_annotations(counted)
                evidence = f"{alike} nodes have failed it with {reason} within a day, as of {now:%Y-%m-%d %H:%M} UTC"
                return {burn_ins.SUSPECTED_IN_FLEET: f"{self._test} {evidence}"}

            suspicion = self._suspicion_in(await self._leases.annotate(burn_ins.BRAKE, changes_for))
            return True

        await self._ask(count)
        return suspicion

    async def release_slot(self) -> None:
        """Gives back the slot of a node that runs no test."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._slot.give_back()

    async def _read_suspicion(self) -> str:
        suspicion = self._suspicion_in(await self._lease(burn_ins.BRAKE))
        advice = "mend the test, or run 'device-ctl --cluster burn-in --resume'"
        self._checks.report(BURN_IN, suspicion and f"routine tests have stopped, since {suspicion}; {advice}")
        return suspicion

    def _suspicion_in(self, lease: Document) -> str:
        text: str = lease.get("metadata", {}).get("annotations", {}).get(burn_ins.SUSPECTED_IN_FLEET, "")
        test, _, evidence = text.partition(" ")
        return evidence[:300] if test == self._test else ""

    async def _lease(self, name: str) -> Document:
        with contextlib.suppress(NotFound):
            return await self._leases.get(name)
        return {}

    async def _ask_with_backoff(self, ask: Callable[[], Awaitable[bool]]) -> bool:
        if self._clock.monotonic() < self._quiet_until:
            return False
        if not (answer := await self._ask(ask)):
            self._quiet_until = self._clock.monotonic() + _ASK_AGAIN_SECONDS * random.uniform(0.5, 1)
        return answer

    async def _ask(self, ask: Callable[[], Awaitable[bool]]) -> bool:
        try:
            return await self._caches.error_log.call(_ACTIVITY, ask)
        except ApiError:
            return False
