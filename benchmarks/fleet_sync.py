"""One sync of every Gpu of a cluster, in a process of its own: `us`, `peer` or `lightkube`, and a kubeconfig."""

import asyncio
import functools
import os
import sys
import time
from types import SimpleNamespace

from httpx2 import Timeout
from kubernetes import client, config
from kubernetes.informer import SharedInformer
from lightkube import Client, KubeConfig

from benchmarks.cluster import KIND
from benchmarks.common import report, resident_mib
from benchmarks.lightkube_peer import GPU
from deviceapi_client import Clientset, InformerFactory


async def ours(kubeconfig: str, count: int) -> None:
    async with Clientset.for_cluster(kubeconfig=kubeconfig) as clientset, InformerFactory(clientset) as informers:
        await informers.device_v1alpha1.gpus.wait_for_sync()
        assert informers.device_v1alpha1.gpus.statistics().objects == count


def the_peers(kubeconfig: str, count: int) -> None:
    custom, added = client.CustomObjectsApi(config.new_client_from_config(kubeconfig)), []

    @functools.wraps(custom.list_cluster_custom_object)
    def list_gpus(**options: object) -> object:
        """SharedInformer reads a list by attribute, and a custom one is a dict."""
        listed = custom.list_cluster_custom_object(*KIND, **options)
        if options.get("watch"):
            return listed
        version = listed["metadata"]["resourceVersion"]
        return SimpleNamespace(items=listed["items"], metadata=SimpleNamespace(resource_version=version))

    informer = SharedInformer(list_gpus)
    informer.add_event_handler("ADDED", added.append)
    informer.start()
    while len(added) < count:
        time.sleep(0.01)


def lightkubes(kubeconfig: str, count: int) -> None:
    """It has no informer, so this is only the list with which one would begin."""
    lister = Client(KubeConfig.from_file(kubeconfig), trust_env=False, timeout=Timeout(60))
    assert len({gpu.metadata.name: gpu for gpu in lister.list(GPU)}) == count


if __name__ == "__main__":
    side, kubeconfig, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
    began, before = time.perf_counter(), resident_mib()
    if side == "us":
        asyncio.run(ours(kubeconfig, count))
    else:
        (the_peers if side == "peer" else lightkubes)(kubeconfig, count)
    report({f"{side} sync s": time.perf_counter() - began, f"{side} sync MiB": resident_mib(peak=True) - before})
    sys.stdout.flush()
    os._exit(0)  # The peer's thread is still reading, and may abort an interpreter that shuts down.
