"""Evicts the pods of failed GPUs across the fleet: two GPUs at a time, and at most five in an hour.

Run it as several replicas, as manifest.yaml does. One of them works, and the budget outlasts it.
"""

from kubernetes.aio.client import V1Pod

from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Manager
from deviceapi_client.cluster import EvictionOutcome, drain

manager = Manager("gpu-drainer", cluster=True, leader_election="gpu-drainer/leader", metrics_bind_address=":9430")
gpus = manager.clientset.device_v1alpha1.gpus
drains = manager.budget("drains", at_once=2, per_hour=5)


# Watching the Pods tells it at once when one has ended, or has withdrawn its opt-out.
@manager.reconciler(Gpu, watches={V1Pod: manager.gpus_of})
async def drain_if_failed(gpu: Gpu) -> None:
    for eviction in await drain(await manager.api_client(), gpu, drains):
        if eviction.outcome is EvictionOutcome.EVICTED:
            await gpus.record_event(gpu.key, reason="Drained", message=str(eviction))


if __name__ == "__main__":
    manager.run()
