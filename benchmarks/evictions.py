"""What it costs to confine the agents' evictions to their nodes, on a real kube-apiserver and etcd."""

import asyncio
import copy
import functools
from collections.abc import Awaitable, Callable

from benchmarks.common import Figures, cpu_seconds, median_ms, report
from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.evictions import evict_pod, evict_pod_of_any_node
from deviceapi_deploy._agent import Options, rights
from tests.support.api_server import api_server
from tests.support.real_cluster import ACCOUNT, NAMESPACE, RealCluster, path_of

POD_COUNTS = (1000, 5000)
_POLICY_REFRESH_SECONDS = 3  # The API server reloads its policies each second.


async def add_pod(cluster: RealCluster, number: int) -> Document:
    container = {
        "name": "main",
        "image": "trainer",
        "env": [{"name": f"SETTING_{each}", "value": "on"} for each in range(10)],
        "resources": {"limits": {"cpu": "8", "memory": "64Gi", "nvidia.com/gpu": "1"}},
    }
    metadata = {"name": f"trainer-{number}", "namespace": NAMESPACE, "labels": {"app": "trainer"}}
    spec = {"nodeName": f"node-{number // 8}", "containers": [container]}
    pod = await cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    return dict(pod["metadata"])


def without_selector(manifest: Document) -> Document:
    manifest = copy.deepcopy(manifest)
    manifest["spec"].get("matchConstraints", {}).pop("objectSelector", None)
    return manifest


async def cpu_ms(call: Callable[[], Awaitable[object]], pid: int) -> float:
    """Returns the median of the process's CPU time for a call."""
    seconds = []
    for _ in range(30):
        before = cpu_seconds(pid)
        await call()
        seconds.append(cpu_seconds(pid) - before)
    return median_ms(seconds)


async def measure() -> Figures:
    """The evictions are dry runs, which pass the same admission."""
    manifests = rights(ACCOUNT, NAMESPACE, Options(repairs=True))
    ours = [each for each in manifests if each["metadata"]["name"].startswith(f"{ACCOUNT}-eviction-")]
    setups = {"none": [], "unselective": list(map(without_selector, ours)), "ours": ours}
    figures = {}
    pods: list[Document] = []
    with api_server() as server:
        cluster = RealCluster(server, nodes=0)
        async with cluster, Cluster(await cluster.add_node("node-0"), None, "agent", Clock()) as agent:
            for manifest in manifests:
                await cluster.apply(manifest)
            for count in POD_COUNTS:
                pods += [await add_pod(cluster, number) for number in range(len(pods), count)]
                for manifest in ours:
                    await cluster.admin.request("DELETE", path_of(manifest))
                for setup, policies in setups.items():
                    for manifest in policies:
                        await cluster.apply(manifest)
                    await asyncio.sleep(_POLICY_REFRESH_SECONDS)
                    evictions = {
                        "others": functools.partial(evict_pod_of_any_node, cluster.admin, pods[0], dry_run=True),
                        "agent": functools.partial(evict_pod, agent, pods[0], dry_run=True),
                    }
                    for who, evict in evictions.items():
                        figures[f"{count} {setup} {who} ms"] = await cpu_ms(evict, server.pids[1])
    return figures


if __name__ == "__main__":
    report(asyncio.run(measure()))
