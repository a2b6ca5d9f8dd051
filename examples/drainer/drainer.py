"""Evicts the pods of failed GPUs across the fleet: two GPUs at a time, and at most five in an hour.

Run it as several replicas, as manifest.yaml does. One of them works, and the budget outlasts it.
"""

from kubernetes.aio.client import V1Pod

from deviceapi.health import affected_holders
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Manager, Result
from deviceapi_client.cluster import EvictionOutcome, evict_holders

manager = Manager("gpu-drainer", cluster=True, leader_election="gpu-drainer/leader", metrics_bind_address=":9430")
gpus = manager.clientset.device_v1alpha1.gpus
drains = manager.budget("drains", at_once=2, per_hour=5)


@manager.reconciler(Gpu, watches={V1Pod: manager.gpus_of})
async def drain(gpu: Gpu) -> Result | None:
    api = await manager.api_client()
    victims = affected_holders(gpu)  # A cordon, or the fault of a neighbouring MIG device, affects no running pod.

    # Look first, so that pods which have opted out, or which a disruption budget protects, use none of our budget.
    outlook = {each.outcome for each in await evict_holders(api, gpu, holders=victims, dry_run=True)}
    if EvictionOutcome.EVICTABLE in outlook:
        if await drains.acquire(gpu):
            for eviction in await evict_holders(api, gpu, holders=victims):
                if eviction.outcome is EvictionOutcome.EVICTED:
                    await gpus.record_event(gpu.key, reason="Drained", message=str(eviction))
    elif not outlook & {EvictionOutcome.TERMINATING, EvictionOutcome.FAILED, EvictionOutcome.UNCONFIRMED}:
        await drains.release(gpu)  # None of its pods is still on its way out.

    return Result(requeue_after=60) if victims else None  # A namespace may withdraw its opt-out.


if __name__ == "__main__":
    manager.run()
