"""This node's part of the cluster."""

from deviceapi.internal.cluster import Cluster, Document
from deviceapi.internal.mirrors import path_of
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_agent._follower import Follower
from deviceapi_agent._troubles import Troubles


class Place:
    def __init__(self, cluster: Cluster, name: str, namespace: str, troubles: Troubles) -> None:
        self.cluster, self.name, self.namespace, self.troubles = cluster, name, namespace, troubles
        self.nodes = Follower(cluster, "/api/v1/nodes", f"metadata.name={name}", troubles)
        self.gpus = Follower(cluster, path_of(Gpu._kind), f"spec.nodeName={name}", troubles)
        self.gpu_nodes = Follower(cluster, path_of(GpuNode._kind), f"metadata.name={name}", troubles)
        self.followers = [self.nodes, self.gpus, self.gpu_nodes]

    def node(self) -> Document | None:
        return self.nodes.objects.get(self.name)
