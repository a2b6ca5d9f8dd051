"""Decides whether the fleet's limits let this node repair a GPU now."""

import math
import random
from collections.abc import Awaitable, Callable

from deviceapi.errors import ApiError
from deviceapi.internal.fleet.repairs import FAILURES, REPAIRS, WAITING
from deviceapi_agent._fleet_slot import FleetSlot
from deviceapi_agent._repair.gpu_repair import RepairStatus
from deviceapi_agent._repair.limits.brake import Brake
from deviceapi_agent._sources.cluster_caches import ClusterCaches

ASK_AGAIN_SECONDS = 20.0
"""The longest back-off after a refusal. Each pause has jitter."""
NONE_TO_SPARE = "the fleet keeps the rest of this hour's repairs for faults"
_ACTIVITY = "coordinate repair"


class HeldBack(Exception):
    """The fleet's limits forbid, for now, what a step was about to do. The message says why."""


def waiting(why: str) -> RepairStatus:
    return RepairStatus(WAITING, why, ASK_AGAIN_SECONDS / 4)


class FleetLimits:
    """Combines the brake and this node's repair slot.

    An error from the cluster is never raised, and counts as a refusal.
    """

    def __init__(self, caches: ClusterCaches, brake: Brake, slot: FleetSlot, *, is_on: bool) -> None:
        self._is_on = is_on
        self.brake = brake
        self._slot = slot
        self._error_log = caches.error_log
        self._clock = caches.cluster.clock
        self.node_cordon = ""
        """Why the whole node is cordoned, if it is. Whoever works on a node must not have it reset or rebooted."""
        self._refusal = ""
        self._refused_until = -math.inf

    def why_stopped(self) -> str:
        """Describes why repair is paused, tripped or cordoned, from caches. Returns an empty string if it is not."""
        descriptions = {"paused": "repair is paused", "tripped": "the fleet's brake has tripped"}
        stops = [f"{descriptions[stop]}: {why[:300]}" for stop, why in self.brake.stops.items()]
        if self.node_cordon:
            stops.append(f"the node is cordoned: {self.node_cordon[:300]}")
        return "; ".join(stops)

    async def why_not(self, *, is_urgent: bool = True, seconds: float = 0) -> str:
        """Returns why this node may not go ahead, or an empty string if it may.

        It may if the cluster has just answered, the brake is off, and the node holds a slot for `seconds` more than
        usual.
        """

        async def ask() -> str:
            await self.brake.read()
            if not (self.brake.stops or await self._slot.take(seconds)):
                return "other nodes hold all of the fleet's repair slots"
            return ""

        return (
            self.why_stopped()
            or ("" if is_urgent else await self._why_no_warning())
            or await self._ask_unless_backing_off(ask)
            or self.why_stopped()
        )

    async def count_action(self, *, is_urgent: bool = True) -> None:
        """Counts an eviction, a reset or a reboot that is about to be made. Raises `HeldBack` if it must not be."""

        async def ask() -> str:
            return "" if await self.brake.count(REPAIRS, only_if_spare=not is_urgent) else NONE_TO_SPARE

        if why := await self._ask(ask) or self.why_stopped():
            raise HeldBack(why)

    async def has_counted_failure(self) -> bool:
        """Counts this node among those whose repair has failed, and returns whether the cluster took the write."""
        return not await self._ask(lambda: self.brake.count(FAILURES))

    async def _why_no_warning(self) -> str:
        """This refusal starts no back-off, which would hold up the node's faulty GPUs too."""
        try:
            return "" if await self.brake.has_repairs_to_spare() else NONE_TO_SPARE
        except ApiError as error:
            return f"no repair starts without the cluster: {error}"

    async def renew_slot(self, seconds: float) -> None:
        """Renews the slot while a command runs. A refusal is ignored, since the command goes on regardless."""
        if self._is_on:
            await self._ask_unless_backing_off(lambda: self._slot.take(seconds))

    async def rest(self) -> None:
        """Releases the slot of a node that has no repair under way."""
        await self._ask(self._slot.give_back)
        if self.brake.is_missing:  # Create it, since people may have the right to change it but not to create it.
            await self._ask_unless_backing_off(self.brake.read)

    async def _ask_unless_backing_off(self, ask: Callable[[], Awaitable[object]]) -> str:
        if self._clock.monotonic() < self._refused_until:
            return self._refusal
        return await self._ask(ask)

    async def _ask(self, ask: Callable[[], Awaitable[object]]) -> str:
        """Calls `ask`, and returns any refusal, which is an error's message or a string that `ask` returns."""
        try:
            answer = await self._error_log.call(_ACTIVITY, ask)
            refusal = answer if isinstance(answer, str) else ""
        except ApiError as error:
            refusal = f"no repair starts without the cluster: {error}"
        if refusal:
            self._refusal = refusal
            self._refused_until = self._clock.monotonic() + ASK_AGAIN_SECONDS * random.uniform(0.5, 1)
        return refusal
