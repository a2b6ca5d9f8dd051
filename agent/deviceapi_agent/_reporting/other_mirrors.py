"""Starts and stops the mirroring of each kind besides Gpu and GpuNode, as the server gains and loses it."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from deviceapi.errors import ApiError, Forbidden, NotFound
from deviceapi.internal.cluster.connection import NotDefined
from deviceapi.internal.fleet.mirror_fields import NODE_NAME
from deviceapi.internal.fleet.mirrors import path_of
from deviceapi.internal.runtime.tasks import TaskScope, stop_task
from deviceapi.internal.runtime.text import printable
from deviceapi.objects import Object
from deviceapi.v1alpha1 import GpuNode
from deviceapi_agent._reporting.kind_mirrors import KindMirrors
from deviceapi_agent._sources.checks import MIRRORS, AgentChecks
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.error_log import Reconcile
from deviceapi_agent._sources.local_informers import POLL_SECONDS, LocalInformers
from deviceapi_agent._sources.served_kinds import ServedKinds
from deviceapi_client import Clientset, ObjectKey, Result

log = logging.getLogger("device-agent")

MIRRORED_KINDS = "device.nvidia.com/mirrored-kinds"
"""This annotation of the GpuNode's mirror lists the kinds that the node may have mirrors of, by `Kind.resource`.

From it, an agent knows what to delete for a kind that was removed before the agent started.
"""
_START_SECONDS = 3.0
_RESOURCE = re.compile(r"[a-z0-9]+\.[a-z0-9]+\.[a-z0-9.-]+")


class _Running(NamedTuple):
    mirrors: KindMirrors
    reconcile: Reconcile
    """It has a back-off of its own, so that a kind which the cluster refuses holds up no other."""
    task: asyncio.Task[None]


class OtherMirrors:
    """The reconciler that runs a `KindMirrors` for each served kind, and deletes the mirrors of a removed one."""

    def __init__(
        self,
        clientset: Clientset,
        kinds: ServedKinds,
        local: LocalInformers,
        caches: ClusterCaches,
        checks: AgentChecks,
        tasks: TaskScope,
    ) -> None:
        self._clientset = clientset
        self._kinds = kinds
        self._local = local
        self._caches = caches
        self._checks = checks
        self._tasks = tasks
        self._running: dict[str, _Running] = {}
        self._started_at = local.clock.monotonic()
        self._is_starting = True
        self._has_followed_the_server = False
        self.on_change: Callable[[], None] = lambda: None
        """Is called when there is something to reconcile."""
        self.on_sync: Callable[[], None] = lambda: None
        """Is called when `current_kinds` may have changed."""

    def current_kinds(self) -> list[str] | None:
        """Returns the kinds whose mirrors clients may trust, or None in the moments until each has been tried."""
        has_tried = self._has_followed_the_server and all(each.mirrors.has_tried for each in self._running.values())
        self._is_starting &= not has_tried and self._local.clock.monotonic() < self._started_at + _START_SECONDS
        if self._is_starting:
            return None
        return sorted(resource for resource, running in self._running.items() if running.mirrors.is_in_sync)

    async def __call__(self, key: ObjectKey) -> Result:
        served = self._kinds.classes
        is_complete = self._kinds.is_complete
        has_answered = self._kinds.has_answered
        if self._caches.name not in self._caches.gpu_nodes.objects:
            return Result(requeue_after=POLL_SECONDS)
        current = self.current_kinds()
        await self._follow(served, is_complete)
        self._has_followed_the_server = has_answered
        running = self._running.values()
        outcomes = await asyncio.gather(*(each.reconcile(key) for each in running), return_exceptions=True)
        self._checks.report(MIRRORS, "; ".join(problem for each in running for problem in each.mirrors.problems()))
        if self.current_kinds() != current:
            self.on_sync()
        await self._clean_up(served, is_complete)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return Result(requeue_after=POLL_SECONDS)

    async def _follow(self, served: Mapping[str, type[Object]], is_complete: bool) -> None:
        for resource, running in list(self._running.items()):
            if served.get(resource) is not running.mirrors.cls:  # It is gone, or has a new schema.
                if resource not in served and not is_complete:
                    with contextlib.suppress(ApiError):  # This is for kubectl. Our clients go by `current_kinds`.
                        await running.mirrors.mark_not_served()
                await self._stop(resource)
        for resource in served.keys() - self._running.keys():
            mirrors = KindMirrors(served[resource], self._local, self._caches, self.on_change)
            reconcile = self._caches.error_log.with_backoff(mirrors.activity, mirrors)
            task = self._tasks.spawn(mirrors.run(self._clientset), mirrors.activity)
            self._running[resource] = _Running(mirrors, reconcile, task)
            self._caches.reflectors.append(mirrors.reflector)

    async def _stop(self, resource: str) -> None:
        mirrors, _, task = self._running.pop(resource)
        self._caches.reflectors.remove(mirrors.reflector)
        await stop_task(task)
        mirrors.reflector.forget_errors()
        self._caches.error_log.report_success(mirrors.activity)

    async def _clean_up(self, served: Mapping[str, type[Object]], is_complete: bool) -> None:
        """Deletes the mirrors of the kinds that are known to be removed, and then notes the other kinds."""
        caches = self._caches
        annotations = caches.gpu_nodes.objects.get(caches.name, {}).get("metadata", {}).get("annotations", {})
        noted = set(_RESOURCE.findall(annotations.get(MIRRORED_KINDS, "")))
        kept = set(served) if is_complete else noted.union(served)
        for resource in noted - kept:
            await self._delete_mirrors(resource)
        if noted != kept:
            patch = {"metadata": {"annotations": {MIRRORED_KINDS: ",".join(sorted(kept)) or None}}}
            caches.gpu_nodes.take(await caches.cluster.patch(path_of(GpuNode._kind, caches.name), patch))

    async def _delete_mirrors(self, resource: str) -> None:
        cluster = self._caches.cluster
        plural, version, group = resource.split(".", 2)
        path = f"/apis/{group}/{version}/{plural}"
        try:
            for found in (await cluster.get(path, {"fieldSelector": f"{NODE_NAME}={self._caches.name}"}))["items"]:
                with contextlib.suppress(NotFound):
                    await cluster.request("DELETE", f"{path}/{found['metadata']['name']}")
        except (NotDefined, Forbidden) as error:  # The kind's definition and rights may be removed first.
            log.info("The server no longer has %s; any mirrors are left: %s", resource, printable(str(error)))
        else:
            log.info("The server no longer has %s, so this node's mirrors of it are deleted", resource)
