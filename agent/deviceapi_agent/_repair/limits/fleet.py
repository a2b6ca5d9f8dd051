"""Whether the fleet lets this node go ahead. No failure of the cluster gets past here: it only means no."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable

from deviceapi.errors import ApiError, DeadlineExceeded
from deviceapi.internal.fleet.repairs import FAILURES, REPAIRS
from deviceapi_agent._repair.gpu_repair import RepairStatus
from deviceapi_agent._repair.limits.brake import Brake
from deviceapi_agent._repair.limits.slots import RepairSlot
from deviceapi_agent._sources.cluster_caches import ClusterCaches

ASK_AGAIN_SECONDS = 20.0
"""At most, after a no. Each pause is cut at random."""
NONE_TO_SPARE = "the fleet keeps the rest of this hour's repairs for faults"
_ANSWER_SECONDS = 10.0
_WORK = "coordinate repair"


def waiting(why: str) -> RepairStatus:
    return RepairStatus("Waiting", why, ASK_AGAIN_SECONDS / 4)


class Fleet:
    def __init__(self, caches: ClusterCaches, brake: Brake, turn: RepairSlot, *, is_on: bool) -> None:
        self._is_on = is_on
        self.brake = brake
        self._turn = turn
        self._error_log = caches.error_log
        self._node = caches.name
        self._clock = caches.cluster.clock
        self._refusal = ""
        self._refused_until = -math.inf

    def why_stopped(self) -> str:
        told = {"paused": "repair is paused", "tripped": "the fleet's brake has tripped"}
        return "; ".join(f"{told[stop]}: {why[:300]}" for stop, why in self.brake.stops.items())

    async def why_not(self, *, new_repair: str = "", is_urgent: bool = True, seconds: float = 0) -> str:
        """Empty if the cluster has just answered, the brake is off, and this node has a turn for that long."""

        async def ask() -> str:
            await self.brake.read()
            if not (self.brake.stops or await self._turn.take(seconds)):
                return "other nodes have all of the fleet's turns"
            if new_repair and not await self.brake.count(
                REPAIRS, f"{self._node}/{new_repair}", only_if_spare=not is_urgent
            ):
                return NONE_TO_SPARE
            return ""

        return self.why_stopped() or await self._paced(ask) or self.why_stopped()

    async def has_counted_failure(self, name: str) -> bool:
        return not await self._asking(lambda: self.brake.count(FAILURES, f"{self._node}/{name}"))

    async def keep_turn(self, seconds: float) -> None:
        """For a command that is running, and so goes on whatever the answer."""
        if self._is_on:
            await self._paced(lambda: self._turn.take(seconds))

    async def rest(self) -> None:
        await self._asking(self._turn.give_back)
        if self.brake.is_missing:  # People may have the right to change it, and not to make it.
            await self._paced(self.brake.read)

    async def _paced(self, ask: Callable[[], Awaitable[object]]) -> str:
        return self._refusal if self._clock.monotonic() < self._refused_until else await self._asking(ask)

    async def _asking(self, ask: Callable[[], Awaitable[object]]) -> str:
        """Returns the refusal: an error, or an answer that is text."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                refusal = answer if isinstance(answer := await ask(), str) else ""
        except (ApiError, TimeoutError) as failure:
            error = failure if isinstance(failure, ApiError) else DeadlineExceeded("the cluster does not answer")
            self._error_log.note(_WORK, error)
            refusal = f"no repair starts without the cluster: {error}"
        else:
            self._error_log.end(_WORK)
        if refusal:
            self._refusal = refusal
            self._refused_until = self._clock.monotonic() + ASK_AGAIN_SECONDS * random.uniform(0.5, 1)
        return refusal
