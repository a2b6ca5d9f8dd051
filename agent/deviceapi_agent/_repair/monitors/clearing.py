"""Clears the way for one GPU's reset: it decides which monitors to pause, and waits for their pods to end."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from deviceapi.errors import ApiError
from deviceapi.internal.fleet.summaries import some
from deviceapi_agent._commands.reset import Process, describe_users
from deviceapi_agent._repair.gpu_repair import GpuRepair
from deviceapi_agent._repair.ledger import Draining, Pause
from deviceapi_agent._repair.monitors.labels import FEATURE_DISCOVERY, MONITORS, PAUSED, PAUSED_UNTIL, pausable
from deviceapi_agent._repair.monitors.pause import MonitorPause
from deviceapi_agent._repair.monitors.pods import PlacedPod, pods_on
from deviceapi_agent._repair.obstacles import Obstacle, Remover
from deviceapi_agent._sources.cluster_caches import ClusterCaches

# A drain waits for monitors in several short spells, since an outage of the cluster could use up a single long one.
_WAIT = timedelta(minutes=2)
_STUCK_AFTER = timedelta(minutes=1)
"""This is twice the usual grace period of a pod."""
_WAITS_IN_A_ROW = 3
_FIRST_BACKOFF = timedelta(minutes=10)
_MOST_DOUBLINGS = 7


def awaits_monitors(repair: GpuRepair, now: datetime) -> bool:
    """Whether the drain has paused the monitors, and may still wait for them to stop."""
    state = repair.ledger.state
    return isinstance(state, Draining) and state.pause is not None and now < state.pause.since + _WAIT


class Monitors:
    """Stops the monitors for a GPU that is drained and about to be reset."""

    def __init__(self, caches: ClusterCaches, pause: MonitorPause) -> None:
        self._cluster = caches.cluster
        self._node = caches.name
        self._pause = pause

    def names(self) -> list[str]:
        """Names the GPU Operator's components that a reset would pause. It needs no rights, so a dry run can ask."""
        return sorted(key.rpartition(".")[2] for key in pausable(self._pause.labels, MONITORS))

    async def stop(
        self, repair: GpuRepair, users: Sequence[Process], reset_seconds: float, *, despite_other_users: bool
    ) -> Obstacle | None:
        """Pauses them, and returns what is still in the way. `users` are the processes that have the GPU open."""
        try:
            return await self._stop(repair, users, reset_seconds, despite_other_users)
        except ApiError as error:
            return Obstacle(f"the node's monitors cannot be paused: {error}", Remover.PERSON)

    async def _stop(
        self, repair: GpuRepair, users: Sequence[Process], reset_seconds: float, despite_other_users: bool
    ) -> Obstacle | None:
        pods = await pods_on(self._cluster, self._node)
        keys = self._labels_to_pause(pods, users)
        monitors = [pod for pod in pods if not pod.node_labels.isdisjoint(keys)]
        others = [user for user in users if not any(pod.runs(user) for pod in monitors)]
        if others and not despite_other_users:  # A pause would only leave the node unmonitored.
            return Obstacle(describe_users(others), Remover.REBOOT)
        is_anything_to_pause = monitors or keys - {PAUSED_UNTIL}
        since = await self._begin_waiting(repair, keys, monitors) if is_anything_to_pause else None
        if since is None:
            is_in_the_way = users and not despite_other_users
            return Obstacle(_why_the_last_pause_failed(repair), Remover.PERSON) if is_in_the_way else None
        await self._pause.pause(keys - {PAUSED_UNTIL}, since + _WAIT + timedelta(seconds=reset_seconds))
        if not monitors:
            return None
        remover = Remover.REBOOT if self._cluster.now() - since >= _STUCK_AFTER else Remover.TIME
        return Obstacle(f"its paused monitors have not stopped: {some([pod.name for pod in monitors])}", remover)

    def _labels_to_pause(self, pods: Sequence[PlacedPod], users: Sequence[Process]) -> set[str]:
        needed_by_us = {key for pod in pods if pod.is_ours for key in pod.node_labels}
        if PAUSED_UNTIL in needed_by_us:
            return set()
        labels = self._pause.labels
        keys = set(MONITORS)
        holders = [pod for pod in pods if any(map(pod.runs, users))]
        if labels.get(FEATURE_DISCOVERY) == PAUSED or any(FEATURE_DISCOVERY in pod.node_labels for pod in holders):
            keys.add(FEATURE_DISCOVERY)
        return pausable(labels, keys - needed_by_us) | {PAUSED_UNTIL}

    async def _begin_waiting(self, repair: GpuRepair, keys: set[str], monitors: Sequence[PlacedPod]) -> datetime | None:
        """Returns when the current wait began, or None during the back-off after waits that led to no reset."""
        state = repair.ledger.state
        assert isinstance(state, Draining)
        now = self._cluster.now()
        if state.pause and awaits_monitors(repair, now):
            return state.pause.since
        if state.pause and now < state.pause.since + _WAIT + _backoff_after(state.pause.number):
            return None
        number = state.pause.number + 1 if state.pause else 1
        await repair.update_state(pause=Pause(now, number))
        if number == 1:
            names = [pod.name for pod in monitors] or sorted(keys - {PAUSED_UNTIL})
            message = f"repair {repair.ledger.number} pauses {', '.join(names)}"
            await repair.record_event("MonitorsPaused", message, "Warning")
        return now


def _why_the_last_pause_failed(repair: GpuRepair) -> str:
    state = repair.ledger.state
    return state.blocked_by if isinstance(state, Draining) and state.blocked_by else "its monitors have it open"


def _backoff_after(waits: int) -> timedelta:
    if waits < _WAITS_IN_A_ROW:
        return timedelta(0)
    return _FIRST_BACKOFF * (1 << min(waits - _WAITS_IN_A_ROW, _MOST_DOUBLINGS))
