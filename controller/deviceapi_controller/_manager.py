"""Builds the controller: a Manager whose leader runs the reconcilers of silent nodes and kinds."""

from collections.abc import AsyncIterator

from kubernetes.aio.client import V1CustomResourceDefinition, V1Lease

from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.cluster.leases import LeaseClient
from deviceapi.internal.fleet.mirrors import LEASE_PREFIX, MIRRORED_LABEL, NODE_LABEL
from deviceapi.v1alpha1 import GpuNode
from deviceapi_client import Controller, Manager, ObjectKey
from deviceapi_controller import _metrics
from deviceapi_controller._kinds import MirroredKinds
from deviceapi_controller._leases import AgentLeases
from deviceapi_controller._marker import Marker
from deviceapi_controller._pace import REQUESTS_PER_SECOND, Pace
from deviceapi_controller._silences import SilentKinds, SilentNodes

PROGRAM = "device-controller"

_WORKERS = 4
_STOP_SECONDS = 2.0


def build_manager(
    namespace: str,
    *,
    leader_lease: str = PROGRAM,
    requests_per_second: int = REQUESTS_PER_SECOND,
    metrics_bind_address: str = "",
) -> Manager:
    """An outage in which Leases expire also ends the leader. The next one gives every agent a new grace period."""
    manager = Manager(
        PROGRAM,
        cluster=True,
        leader_election=f"{namespace}/{leader_lease}",
        metrics_bind_address=metrics_bind_address,
        grace=_STOP_SECONDS,
    )
    clientset = manager.clientset
    gpu_nodes = manager.informers.informer_for(GpuNode)
    lease_informer = manager.informers.informer_for(V1Lease, namespace=namespace, label_selector=NODE_LABEL)
    definitions = manager.informers.informer_for(V1CustomResourceDefinition, label_selector=MIRRORED_LABEL)

    @manager.lifespan
    async def lead() -> AsyncIterator[None]:
        cluster = Cluster.using(await manager.api_client())
        cluster.clock = clientset.clock
        await LeaseClient(cluster, namespace).get(leader_lease)  # Any answer tells it the API server's time.
        leases = AgentLeases(cluster, namespace, lease_informer.lister)
        kinds = MirroredKinds(clientset)
        marker = Marker(cluster, leases, Pace(requests_per_second, clientset.clock))
        silent_nodes = SilentNodes(leases, gpu_nodes.lister, kinds, marker, clientset.clock)
        silent_kinds = SilentKinds(leases, gpu_nodes.lister, kinds, marker, clientset.clock)
        controllers = [
            Controller(silent_nodes, gpu_nodes, workers=_WORKERS, name="mark silent nodes"),
            Controller(silent_kinds, gpu_nodes, name="mark silent kinds"),
        ]

        def enqueue_every_node() -> None:
            for gpu_node in gpu_nodes.lister.list():
                for controller in controllers:
                    controller.enqueue(gpu_node.key)

        kinds.on_change = enqueue_every_node
        for controller in controllers:
            manager.add(controller.watch(lease_informer, _node_of))
        await manager.informers.wait_for_sync()
        one_key = [ObjectKey("the definitions")]
        manager.add(Controller(kinds, definitions, keys=lambda _: one_key, name="learn the mirrored kinds"))
        _metrics.SILENT_NODES.set_function(silent_nodes.count)
        yield

    return manager


def _node_of(lease: V1Lease) -> list[ObjectKey]:
    assert lease.metadata
    name = lease.metadata.name or ""
    return [ObjectKey(name.removeprefix(LEASE_PREFIX))] if name.startswith(LEASE_PREFIX) else []
