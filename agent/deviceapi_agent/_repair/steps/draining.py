"""The draining step, which evicts or outwaits a GPU's pods, and then starts the reset or the reboot."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet.needs import Need, Remedy, awaits_a_probe
from deviceapi.internal.fleet.repairs import DRAIN_TIMED_OUT, DRAINING, WAITING_FOR_IDLE
from deviceapi.internal.fleet.summaries import holders_of, some
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Draining, Idle
from deviceapi_agent._repair.limits.fleet import waiting
from deviceapi_agent._repair.monitors.clearing import awaits_monitors
from deviceapi_agent._repair.obstacles import Obstacle, Remover
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._repair.steps.context import OtherRepairs, StepContext
from deviceapi_agent._repair.steps.eviction import CONFIRMATION_SECONDS, PodEvictor
from deviceapi_agent._repair.steps.rebooting import RebootStep
from deviceapi_agent._repair.steps.resetting import ResetStep

_PASSIVE_POLL_SECONDS = 30.0
_MONITORS_POLL_SECONDS = 2.0

TellPod = Callable[[Document, str, str], None]
"""Sends a pod an Event. It takes the pod's metadata, the reason and the message."""


class _CachedStatus(NamedTuple):
    inputs: object
    status: RepairStatus
    expires_at: float


class DrainStep:
    """Frees a GPU for its remedy. Only the pods whose device is faulty are evicted, and the others may finish."""

    def __init__(
        self, context: StepContext, reset: ResetStep, reboot: RebootStep, evictor: PodEvictor, tell_pod: TellPod
    ) -> None:
        self._cluster = context.cluster
        self._limits = context.limits
        self._policy = context.policy
        self._reset = reset
        self._reboot = reboot
        self._evictor = evictor
        self._tell_pod = tell_pod
        self._cache: dict[str, _CachedStatus] = {}

    async def advance(
        self, repair: GpuRepair, state: Draining, need: Need | None, others: OtherRepairs
    ) -> RepairStatus | None:
        if need is None or self._is_called_off(repair, need):
            await repair.go_to(Idle())
            return None
        if need.remedy is not state.remedy:
            # A reboot need not wait for the pods that kept a reset away, so it gets a drain of its own.
            await repair.go_to(Draining(remedy=need.remedy, has_evicted=state.has_evicted, wait=state.wait))
            return None
        # Any change of any GPU causes a reconcile, and most of those must not cost the cluster a request.
        why_busy = others.why_not(need.remedy)
        holders = holders_of(repair.gpu), need.victims(repair.gpu) != []
        inputs = repair.ledger.number, need.remedy, need.is_urgent, holders, why_busy, self._limits.why_stopped()
        cached = self._cache.pop(repair.uuid, None)
        now = self._cluster.clock.monotonic()
        if cached is None or cached.inputs != inputs or now >= cached.expires_at:
            status = await self._drain(repair, state, need, why_busy)
            if status is None:
                return None
            cached = _CachedStatus(inputs, status, now + (status.requeue_after or _PASSIVE_POLL_SECONDS))
        self._cache[repair.uuid] = cached
        return cached.status._replace(requeue_after=cached.expires_at - now)

    def _is_called_off(self, repair: GpuRepair, need: Need) -> bool:
        return (
            need.remedy is Remedy.PERSON
            or (need.remedy is Remedy.REBOOT and self._policy.no_reboots)
            or self._policy.mode is not Mode.ON
            or awaits_a_probe(repair.gpu)
            or (repair.is_held and not need.is_urgent)
        )

    async def _drain(self, repair: GpuRepair, state: Draining, need: Need, why_busy: str) -> RepairStatus | None:
        status = repair.gpu.status
        victims = need.victims(repair.gpu)
        if not status.allocations_known:
            return await self._wait_passively(repair, state, need, "the kubelet has not said who holds it")
        if state.timed_out_on and victims:
            return _timed_out(repair, need, state.timed_out_on)
        if status.allocations and not victims:
            why = f"it is held by {some(holders_of(repair.gpu))}, whose work is sound"
            return await self._wait_passively(repair, state, need, why)
        if why := why_busy or await self._limits.why_not(is_urgent=need.is_urgent):
            return await self._wait_for_its_turn(repair, state, need, why)
        obstacle = await self._evict(repair, need) if victims else None
        if obstacle and obstacle.remover is Remover.PERSON:
            return await self._wait_passively(repair, state, need, obstacle.text)
        if obstacle:
            return await self._keep_evicting(repair, need, obstacle)
        if need.remedy is Remedy.REBOOT:
            await self._reboot.begin(repair, need)
            return None
        obstacle = await self._reset.begin(repair, need)
        return await self._wait_for_the_reset(repair, state, need, obstacle) if obstacle else None

    async def _wait_for_its_turn(self, repair: GpuRepair, state: Draining, need: Need, why: str) -> RepairStatus:
        if self._limits.why_stopped():  # Only a person ends this wait, so the timers start afresh after it.
            await repair.update_state(evicting_since=None, blocked_since=None)
            return waiting(why)
        is_evicting = state.evicting_since is not None and need.victims(repair.gpu)
        if is_evicting and await repair.has_lasted("evicting_since", self._policy.drain_timeout, self._cluster.now()):
            return await self._stop_evicting(repair, need, why)
        return waiting(why)

    async def _keep_evicting(self, repair: GpuRepair, need: Need, obstacle: Obstacle) -> RepairStatus | None:
        if not await repair.has_lasted("evicting_since", self._policy.drain_timeout, self._cluster.now()):
            return RepairStatus(DRAINING, obstacle.text, CONFIRMATION_SECONDS, is_busy=True)
        if obstacle.remover is Remover.REBOOT and need.remedy is Remedy.RESET:
            await _escalate(repair, obstacle)
            return None
        return await self._stop_evicting(repair, need, obstacle.text)

    async def _stop_evicting(self, repair: GpuRepair, need: Need, obstacle: str) -> RepairStatus:
        await repair.update_state(timed_out_on=obstacle[:400])
        return _timed_out(repair, need, obstacle)

    async def _wait_for_the_reset(
        self, repair: GpuRepair, state: Draining, need: Need, obstacle: Obstacle
    ) -> RepairStatus | None:
        """Waits while the GPU has no pod, and yet cannot be reset. A faulty one then gets a reboot, if that helps."""
        now = self._cluster.now()
        timeout = self._policy.drain_timeout
        may_escalate = obstacle.remover is Remover.REBOOT and need.is_urgent
        if may_escalate and await repair.has_lasted("blocked_since", timeout, now):
            await _escalate(repair, obstacle)
            return None
        if awaits_monitors(repair, now):  # The node keeps its slot, so that the pause is short.
            if obstacle.remover is not Remover.TIME or not state.blocked_by:
                await repair.update_state(blocked_by=obstacle.text[:300])
            return RepairStatus(DRAINING, obstacle.text, _MONITORS_POLL_SECONDS, is_busy=True)
        if may_escalate:
            return RepairStatus(WAITING_FOR_IDLE, obstacle.text, min(_PASSIVE_POLL_SECONDS, timeout))
        return await self._wait_passively(repair, state, need, obstacle.text)

    async def _wait_passively(self, repair: GpuRepair, state: Draining, need: Need, obstacle: str) -> RepairStatus:
        """Such a wait may take days, so the node holds no repair slot meanwhile."""
        has_timed_out = await repair.has_waited(state, self._policy.drain_timeout, self._cluster.now())
        if need.is_urgent and (has_timed_out or state.timed_out_on):
            return _timed_out(repair, need, obstacle)
        return RepairStatus(WAITING_FOR_IDLE, obstacle)

    async def _evict(self, repair: GpuRepair, need: Need) -> Obstacle | None:
        async def count() -> None:
            """It is stored first, so that no crash leaves an eviction uncounted."""
            state = repair.ledger.state
            if isinstance(state, Draining) and not state.has_evicted:
                await self._limits.count_action()
                now = self._cluster.now()
                drains = (*repair.ledger.recent_fruitless_drains(now), now)
                await repair.go_to(msgspec.structs.replace(state, has_evicted=True), fruitless_drains=drains)

        async def report(pod: Document) -> None:
            cause = need.describe()
            self._tell_pod(pod, "EvictedForGpuRepair", f"{repair.title} of this pod needs a {need.remedy}: {cause}")
            await repair.record_event("Evicted", f"{pod['namespace']}/{pod['name']} is evicted: {cause}", "Warning")

        # A process on a GPU that has left the bus may never end, except by the reboot.
        is_for_a_reboot = need.remedy is Remedy.REBOOT
        return await self._evictor.evict(
            repair.gpu,
            need.victims(repair.gpu),
            count,
            report,
            repair_number=repair.ledger.number,
            ignore_overdue_pods=is_for_a_reboot,
        )


async def _escalate(repair: GpuRepair, obstacle: Obstacle) -> None:
    await repair.store(why_no_reset=f"it cannot be reset: {obstacle.text}"[:300])


def _timed_out(repair: GpuRepair, need: Need, obstacle: str) -> RepairStatus:
    return repair.needs_person(f"its drain has timed out: {obstacle}", need)._replace(detail=DRAIN_TIMED_OUT)
