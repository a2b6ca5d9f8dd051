"""Drains a failed GPU within a budget. It needs the `kubernetes` extra."""

import dataclasses
from datetime import datetime

from kubernetes.aio import client

from deviceapi.health import affected_holders
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.runtime.arguments import check_type
from deviceapi.v1alpha1 import Gpu
from deviceapi_client._evictions import Eviction, EvictionOutcome, evict_holders, find_holder
from deviceapi_client._manager.budget import Budget
from deviceapi_client._manager.running import requeue_after, retry_after

# No event of the Gpu tells that a pod has ended on a silent node, or that a namespace has withdrawn its opt-out.
_POLL_SECONDS = 60.0


async def drain(api: client.ApiClient, gpu: Gpu, budget: Budget) -> list[Eviction]:
    """Evicts the pods that the GPU's findings affect, within the budget. Call it in every reconcile of every GPU.

    Each round of evictions is one action, which holds its slot until those pods have ended. Pods that may not be
    evicted use none of the budget. It has a manager's reconciler run again whenever that is needed.
    """
    check_type("gpu", gpu, Gpu, "a Gpu")
    check_type("budget", budget, Budget, "what manager.budget() returns")
    victims = affected_holders(gpu)
    if victims:
        requeue_after(_POLL_SECONDS)
    outlook = await evict_holders(api, gpu, holders=victims, dry_run=True)
    evictable = [each for each in outlook if each.outcome is EvictionOutcome.EVICTABLE]
    others = [each for each in outlook if each not in evictable]
    if not evictable:
        await _follow_last_round(Cluster.using(api), gpu, budget)
        return outlook
    # New pods can join a shared DRA claim for ever, so each new set of pods must count.
    if not await budget.acquire(gpu, attempt=",".join(sorted(each.uid for each in evictable))):
        return [*others, *(dataclasses.replace(each, outcome=EvictionOutcome.OVER_BUDGET) for each in evictable)]
    uids = {each.uid for each in evictable}
    names = {(each.namespace, each.name) for each in evictable}
    counted = [held for held in victims if held.pod_uid in uids or (held.namespace, held.pod) in names]
    return [*others, *await evict_holders(api, gpu, holders=counted)]


async def _follow_last_round(cluster: Cluster, gpu: Gpu, budget: Budget) -> None:
    """Keeps the GPU's slot while any of its pods is ending, even if the fault has ended meanwhile."""
    deadlines = []
    if await budget.is_under_way(gpu):
        pods = [await find_holder(cluster, gpu, held) for held in gpu.status.allocations if held.pod or held.pod_uid]
        deadlines = [pod["deletionTimestamp"] for pod in pods if pod and "deletionTimestamp" in pod]
    if not deadlines:
        await budget.release(gpu)
        return
    # A pod on a dead node, or stuck in the driver, may never end. Once it is overdue, its slot is left to time out.
    if max(map(datetime.fromisoformat, deadlines)) > cluster.now():
        await budget.renew(gpu)
    retry_after(_POLL_SECONDS)
