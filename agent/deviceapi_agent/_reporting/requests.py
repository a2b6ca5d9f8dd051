"""Passes the requests in a mirror's spec to the server, which carries out each only once."""

import contextlib
import logging

from deviceapi.errors import NotFound
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.codec.quick_json import read_message
from deviceapi.internal.runtime.text import printable
from deviceapi.v1alpha1 import GpuRequest
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_client import GpuClient, ObjectKey

log = logging.getLogger("device-agent")

# Clearing a fault may reopen the driver, for which the server allows 180 s.
_OBEY_SECONDS = 200.0


class Requests:
    """The reconciler that forwards one Gpu mirror's unanswered requests, in order."""

    def __init__(self, local: LocalInformers, caches: ClusterCaches, gpus: GpuClient) -> None:
        self._local = local
        self._caches = caches
        self._gpus = gpus

    async def __call__(self, key: ObjectKey) -> None:
        spec = self._caches.gpus.objects.get(key.name, {}).get("spec", {})
        if not (spec.get("requests") and self._local.gpus.has_synced):
            return
        gpu = self._local.gpus.lister.get(spec["uuid"])
        if gpu is None:
            return
        answered = {outcome.id for outcome in gpu.status.requests}
        with contextlib.suppress(NotFound):  # Clearing a missing GPU removes it.
            for document in spec["requests"]:
                if document["id"] in answered:
                    continue
                request = _parse_request(document)
                gpu = await self._gpus.obey(gpu.key, request, timeout=_OBEY_SECONDS)
                refusal = next((outcome.message for outcome in gpu.status.requests if outcome.id == request.id), "")
                result = f"was refused: {refusal}" if refusal else "was carried out"
                log.info(
                    "The request %s of %s for %s %s", request.id, printable(request.writer), gpu.key, printable(result)
                )


def _parse_request(request: Document) -> GpuRequest:
    try:
        parsed = GpuRequest.parse(read_message(GpuRequest._wire_class, request).SerializeToString())
    except (ValueError, TypeError, OverflowError):
        parsed = GpuRequest(id=request["id"])  # The server refuses it, which unblocks the later requests.
    parsed.writer = parsed.writer or "the cluster"
    return parsed
