"""Passes the requests in a mirror's spec to the server, which carries out each only once."""

import contextlib
import logging
from collections.abc import Iterable

from deviceapi.errors import NotFound
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.codec.quick_json import read_message
from deviceapi.internal.runtime.text import printable
from deviceapi.v1alpha1 import Gpu, GpuNode, GpuRequest
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_client import GpuClient, GpuNodeClient, ObjectKey

log = logging.getLogger("device-agent")

# Clearing a fault may reopen the driver, for which the server allows 180 s.
_OBEY_SECONDS = 200.0


class Requests:
    """The reconciler that forwards one Gpu mirror's unanswered requests."""

    def __init__(self, local: LocalInformers, caches: ClusterCaches, gpus: GpuClient) -> None:
        self._local = local
        self._caches = caches
        self._gpus = gpus

    async def __call__(self, key: ObjectKey) -> None:
        spec = self._caches.gpus.objects.get(key.name, {}).get("spec", {})
        if spec.get("requests") and self._local.gpus.has_synced and (gpu := self._local.gpus.lister.get(spec["uuid"])):
            with contextlib.suppress(NotFound):  # Clearing a missing GPU removes it.
                await _forward(spec["requests"], gpu, self._gpus)


class NodeRequests:
    """The reconciler that does the same for the GpuNode's mirror."""

    def __init__(self, local: LocalInformers, caches: ClusterCaches, gpu_nodes: GpuNodeClient) -> None:
        self._local = local
        self._caches = caches
        self._gpu_nodes = gpu_nodes

    async def __call__(self, _: ObjectKey) -> None:
        requests = self._caches.gpu_nodes.objects.get(self._caches.name, {}).get("spec", {}).get("requests")
        if requests and self._local.gpu_nodes.has_synced and (node := self._local.gpu_node()):
            await _forward(requests, node, self._gpu_nodes)


async def _forward(requests: Iterable[Document], obj: Gpu | GpuNode, client: GpuClient | GpuNodeClient) -> None:
    """Sends the requests that the object has not answered, in order."""
    answered = {outcome.id for outcome in obj.status.requests}
    for request in (_parse_request(document) for document in requests if document["id"] not in answered):
        obj = await client.obey(obj.key, request, timeout=_OBEY_SECONDS)
        refusal = next((outcome.message for outcome in obj.status.requests if outcome.id == request.id), "")
        result = f"was refused: {refusal}" if refusal else "was carried out"
        log.info("The request %s of %s for %s %s", request.id, printable(request.writer), obj.key, printable(result))


def _parse_request(request: Document) -> GpuRequest:
    try:
        parsed = GpuRequest.parse(read_message(GpuRequest._wire_class, request).SerializeToString())
    except (ValueError, TypeError, OverflowError):
        parsed = GpuRequest(id=request["id"])  # The server refuses it, which unblocks the later requests.
    parsed.writer = parsed.writer or "the cluster"
    return parsed
