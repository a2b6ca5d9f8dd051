"""The draining step: it clears a GPU's way, and then has the attempt made."""

from collections.abc import Callable
from typing import NamedTuple

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet.repairs import DRAIN_TIMED_OUT, WAITING_FOR_IDLE
from deviceapi.internal.fleet.summaries import holders_of, some
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.limits.fleet import FleetLimits, waiting
from deviceapi_agent._repair.needs import Need, Remedy
from deviceapi_agent._repair.steps.eviction import CONFIRMATION_SECONDS, Obstacle, PodEvictor
from deviceapi_agent._repair.steps.resetting import Attempts
from deviceapi_agent._sources.cluster_caches import ClusterCaches

_PASSIVE_LOOK_SECONDS = 30.0

TellPod = Callable[[Document, str, str], None]


class _Look(NamedTuple):
    situation: object
    standing: RepairStatus
    next_at: float


class DrainStep:
    def __init__(
        self, caches: ClusterCaches, fleet: FleetLimits, attempts: Attempts, timeout: float, tell_pod: TellPod
    ) -> None:
        self._cluster = caches.cluster
        self._fleet = fleet
        self._attempts = attempts
        self._drain = PodEvictor(caches)
        self._timeout = timeout
        self._tell_pod = tell_pod
        self._last_looks: dict[str, _Look] = {}

    async def advance(self, case: GpuRepair, need: Need, node_is_busy: str) -> RepairStatus | None:
        """Any change of any GPU brings a pass, and most must not cost the cluster a look."""
        held = holders_of(case.gpu), need.victims(case.gpu) != []
        situation = case.ledger.number, need.remedy, need.is_urgent, held, node_is_busy, self._fleet.why_stopped()
        last = self._last_looks.pop(case.uuid, None)
        now = self._cluster.clock.monotonic()
        if last is None or last.situation != situation or now >= last.next_at:
            standing = await self._look(case, need, node_is_busy)
            if standing is None:
                return None
            last = _Look(situation, standing, now + (standing.look_again or _PASSIVE_LOOK_SECONDS))
        self._last_looks[case.uuid] = last
        return last.standing._replace(look_again=last.next_at - now)

    async def _look(self, case: GpuRepair, need: Need, node_is_busy: str) -> RepairStatus | None:
        status = case.gpu.status
        victims = need.victims(case.gpu)
        if need.remedy is not case.ledger.drained_for:
            await case.store(drained_for=need.remedy, given_up="", waiting_since=None)
        if not status.allocations_known:
            return await self._wait(case, need, "the kubelet has not said who holds it")
        if case.ledger.given_up and victims:
            return case.needs_person(f"{DRAIN_TIMED_OUT}: {case.ledger.given_up}", need)
        if status.allocations and not victims:
            return await self._wait(case, need, f"it is held by {some(holders_of(case.gpu))}, whose work is sound")
        if why := node_is_busy or await self._fleet.why_not():
            if not case.ledger.is_waiting_passively:  # The time in which it may not evict does not count.
                await case.store(waiting_since=None)
            return waiting(why)
        if victims and (obstacle := await self._evict(case, need)):
            return await (self._wait if obstacle.is_lasting else self._press_on)(case, need, obstacle.text)
        in_the_way = await self._attempts.make(case, need)
        return await self._wait(case, need, in_the_way) if in_the_way else None

    async def _press_on(self, case: GpuRepair, need: Need, obstacle: str) -> RepairStatus:
        if not await case.has_waited(self._timeout, self._cluster.now(), passively=False):
            return RepairStatus("Draining", obstacle, CONFIRMATION_SECONDS, is_busy=True)
        await case.store(given_up=obstacle[:400])
        return case.needs_person(f"{DRAIN_TIMED_OUT}: {obstacle}", need)

    async def _wait(self, case: GpuRepair, need: Need, obstacle: str) -> RepairStatus:
        """It may take days, so it has no turn meanwhile."""
        has_timed_out = await case.has_waited(self._timeout, self._cluster.now())
        if need.is_urgent and (has_timed_out or case.ledger.given_up):
            return case.needs_person(f"{DRAIN_TIMED_OUT}: {obstacle}", need)
        return RepairStatus(WAITING_FOR_IDLE, obstacle)

    async def _evict(self, case: GpuRepair, need: Need) -> Obstacle | None:
        async def tell(pod: Document) -> None:
            self._tell_pod(pod, "EvictedForGpuRepair", f"{case.title} of this pod needs a {need.remedy}: {need.told}")
            await case.note("Evicted", f"{pod['namespace']}/{pod['name']} is evicted: {need.told}", "Warning")

        # A process on a GPU that has left the bus may never end, but for the reboot.
        is_for_a_reboot = need.remedy is Remedy.REBOOT
        return await self._drain.evict(
            case.gpu,
            need.victims(case.gpu),
            tell,
            repair_number=case.ledger.number,
            passes_over_the_hung=is_for_a_reboot,
        )
