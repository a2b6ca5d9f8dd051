"""Evicts the pods on a GPU, for users' own agents. It needs the `kubernetes` extra."""

import contextlib
import logging
from collections.abc import AsyncIterator

from kubernetes.aio import client

from deviceapi.errors import FailedPrecondition, Forbidden, NotFound
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.evictions import evict_pod, find_pod, is_holder, list_pods
from deviceapi.v1alpha1 import Gpu

log = logging.getLogger("deviceapi_client")


async def evict_holders(api: client.ApiClient, gpu: Gpu) -> None:
    """Requests the eviction of each pod on the GPU once, and logs those that go. Call it again while any is left.

    It needs the rights to get pods and to create pods/eviction. A pod that holds the GPU only through an init
    container may be known only by its uid, and finding it needs the right to list pods. Without that right, it evicts
    the other pods and logs a warning.
    """
    cluster = Cluster.using(api)
    for find_holders in (_holders_known_by_name, _holders_known_only_by_uid):
        pods = {pod["uid"]: pod async for pod in find_holders(cluster, gpu) if "deletionTimestamp" not in pod}
        for pod in pods.values():
            with contextlib.suppress(FailedPrecondition):  # A disruption budget holds it back for now.
                if await evict_pod(cluster, pod):
                    log.info("Evicted %s/%s from %s", pod["namespace"], pod["name"], gpu.metadata.name)


async def _holders_known_by_name(cluster: Cluster, gpu: Gpu) -> AsyncIterator[Document]:
    named = {(held.namespace, held.pod, held.pod_uid): held for held in gpu.status.allocations if held.pod}
    for held in named.values():
        try:
            pod = (await cluster.get(f"/api/v1/namespaces/{held.namespace}/pods/{held.pod}"))["metadata"]
        except NotFound:
            continue
        if is_holder(pod, held):
            yield pod


async def _holders_known_only_by_uid(cluster: Cluster, gpu: Gpu) -> AsyncIterator[Document]:
    unnamed = {held.pod_uid: held for held in gpu.status.allocations if held.pod_uid and not held.pod}
    if not unnamed:
        return
    try:
        # A server that is not told its Node's name uses the host's, and then no pod may match it.
        pods = await list_pods(cluster, gpu.status.hardware.node_name) or await list_pods(cluster)
    except Forbidden as error:
        log.warning(
            "Cannot evict the pod with uid %s from %s: finding a pod by its uid needs the right to list pods: %s",
            " or ".join(sorted(unnamed)),
            gpu.metadata.name,
            error,
        )
        return
    for held in unnamed.values():
        if pod := find_pod(pods, held):
            yield pod
