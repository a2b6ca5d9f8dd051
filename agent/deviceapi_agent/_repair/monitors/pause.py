"""Begins a pause of the node's monitors, and sees to it that every pause ends."""

import asyncio
import logging
from collections.abc import Callable, Collection
from datetime import datetime

from deviceapi.internal.cluster.connection import Document
from deviceapi_agent._repair.monitors.labels import deadline_in, labels_of, pausing_patch, resuming_patch
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_client import ObjectKey, Result

log = logging.getLogger("device-agent")


class MonitorPause:
    """The reconciler that resumes the monitors once no GPU needs the pause, or at its deadline.

    It goes by the Node alone. So it also ends a killed agent's pause, with repair off, or with the server down.
    """

    def __init__(self, caches: ClusterCaches) -> None:
        self._caches = caches
        self._is_needed = True  # An earlier agent's reset may still be running.
        self._writing = asyncio.Lock()
        self.on_unneeded: Callable[[], None] = lambda: None

    @property
    def labels(self) -> dict[str, str]:
        """The Node's labels, which are empty until it has been read."""
        node = self._caches.node()
        return dict(labels_of(node)) if node else {}

    async def __call__(self, _: ObjectKey) -> Result | None:
        async with self._writing:
            deadline = deadline_in(self.labels)
            seconds_left = (deadline - self._caches.cluster.now()).total_seconds() if deadline else 0
            if self._is_needed and seconds_left > 0:
                return Result(requeue_after=seconds_left)
            await self._resume()
        return None

    async def pause(self, keys: Collection[str], until: datetime) -> None:
        """Pauses the components of these labels, and the DaemonSets that keep off a paused node."""
        async with self._writing:
            self._is_needed = True
            if patch := pausing_patch(self.labels, keys, until):
                await self._write(patch)
                log.info("Paused the node's monitors for a reset, until %s at the latest: %s", until, sorted(keys))

    def set_needed(self, is_needed: bool) -> None:
        was_needed = self._is_needed
        self._is_needed = is_needed
        if was_needed and not is_needed:
            self.on_unneeded()

    async def give_up(self) -> None:
        """Resumes the monitors as the agent stops, since no other agent may follow."""
        async with self._writing:
            await self._resume()

    async def _resume(self) -> None:
        if patch := resuming_patch(self.labels):
            await self._write(patch)
            log.info("Resumed the node's monitors")

    async def _write(self, patch: list[Document]) -> None:
        self._caches.nodes.take(await self._caches.cluster.patch(f"/api/v1/nodes/{self._caches.name}/status", patch))
