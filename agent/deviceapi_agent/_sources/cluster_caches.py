"""The cluster's objects that concern this node."""

from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.fleet.mirrors import path_of
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_agent._sources.error_log import ClusterErrorLog
from deviceapi_agent._sources.reflector import JsonReflector


class ClusterCaches:
    """Holds the connection to the cluster, and caches of this node's Node and of its Gpu and GpuNode mirrors."""

    def __init__(self, cluster: Cluster, name: str, namespace: str, error_log: ClusterErrorLog) -> None:
        self.cluster = cluster
        self.name = name
        """The node's name."""
        self.namespace = namespace
        self.error_log = error_log
        self.nodes = JsonReflector(cluster, "/api/v1/nodes", f"metadata.name={name}", error_log)
        self.gpus = JsonReflector(cluster, path_of(Gpu._kind), f"spec.nodeName={name}", error_log)
        self.gpu_nodes = JsonReflector(cluster, path_of(GpuNode._kind), f"metadata.name={name}", error_log)
        self.reflectors = [self.nodes, self.gpus, self.gpu_nodes]
        """The reflectors that the agent runs."""

    def node(self) -> Document | None:
        return self.nodes.objects.get(self.name)
