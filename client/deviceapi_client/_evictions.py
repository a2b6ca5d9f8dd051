"""Evicting the pods on a GPU. It needs the `kubernetes` extra."""

import logging
from http import HTTPStatus
from typing import Any

from kubernetes.aio import client

from deviceapi.v1alpha1 import Gpu

log = logging.getLogger("deviceapi_client")

# Gone, replaced, or held back for now by a disruption budget.
_NOT_EVICTED = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


async def evict_holders(api: client.ApiClient, gpu: Gpu) -> None:
    """Asks once for the eviction of each pod on the GPU, and logs those that go. Call it again while any is left.

    It takes the rights to get pods and to create pods/eviction.
    """
    core: Any = client.CoreV1Api(api)
    holders = {(each.namespace, each.pod): time for each in gpu.status.allocations if (time := each.confirmed_time)}
    for (namespace, name), confirmed_time in holders.items():
        try:
            pod = (await core.read_namespaced_pod(name, namespace)).metadata
            # The kubelet names pods but gives no uid. One made since it last confirmed this is only a namesake.
            if pod.deletion_timestamp or pod.creation_timestamp > confirmed_time:
                continue
            eviction = {
                "metadata": {"name": name, "namespace": namespace},
                "deleteOptions": {"preconditions": {"uid": pod.uid}},
            }
            await core.create_namespaced_pod_eviction(name, namespace, eviction)
            log.info("Evicted %s/%s from %s", namespace, name, gpu.metadata.name)
        except client.ApiException as error:
            if error.status not in _NOT_EVICTED:
                raise
