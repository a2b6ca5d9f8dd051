"""Copies the GpuNode's labels to the Node, and leaves alone any label that another program has written."""

import json
import logging

import msgspec

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.v1alpha1 import GpuCount
from deviceapi_agent._reporting.write_loop_guard import WriteLoopGuard
from deviceapi_agent._sources.checks import LABELS, AgentChecks
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_client import ObjectKey

log = logging.getLogger("device-agent")

WRITTEN = "device.nvidia.com/labels"
"""This annotation records the labels that the agent wrote. A label whose value has since changed is no longer ours."""
_NFD_LABELS_ANNOTATION = "nfd.node.kubernetes.io/feature-labels"


class NodeLabels:
    """The reconciler that keeps the Node's labels."""

    def __init__(self, local: LocalInformers, caches: ClusterCaches, checks: AgentChecks) -> None:
        self._checks = checks
        self._local = local
        self._caches = caches
        self._write_guard = WriteLoopGuard(local.clock)
        self._conflicts = LogOnce(
            log, "Another program has set these labels of the Node to other values, and they stay: %s"
        )

    async def __call__(self, _: ObjectKey) -> None:
        node = self._caches.node()
        gpu_node = self._local.gpu_node() if self._local.gpu_nodes.has_synced else None
        # While the server or its driver is down the labels stay, since pods and the MPS daemon are placed by them.
        if node is None or gpu_node is None or not (gpu_node.status.labels or _has_no_gpu(gpu_node.status.gpu_count)):
            return
        metadata = node["metadata"]
        wanted = gpu_node.status.labels
        found = metadata.get("labels", {})
        written = _labels_we_wrote(metadata)
        claimed = metadata.get("annotations", {}).get(_NFD_LABELS_ANNOTATION, "").split(",")
        # A label that Node Feature Discovery claims is left alone even if it is absent. If we wrote it, we could not
        # tell it from theirs.
        others = {key for key, value in found.items() if written.get(key) != value} | set(claimed)
        conflicts = [key for key in wanted if key in others and key in found and found[key] != wanted[key]]
        self._conflicts.update([", ".join(conflicts)] if conflicts else [])
        differing = self._conflicts.text
        self._checks.report(LABELS, differing and f"another program has set {differing} to other values, which stay")

        ours = {key: value for key, value in wanted.items() if key not in others}
        changes = {key: ours.get(key) for key in (written | ours).keys() - others if found.get(key) != ours.get(key)}
        if changes or ours != written:
            annotations = {WRITTEN: json.dumps(ours, sort_keys=True, separators=(",", ":")) if ours else None}
            patch = {"resourceVersion": metadata["resourceVersion"], "labels": changes, "annotations": annotations}
            with self._write_guard.writing("the Node's labels", ours):
                written_node = await self._caches.cluster.patch(
                    f"/api/v1/nodes/{self._caches.name}", {"metadata": patch}
                )
            self._caches.nodes.take(written_node)


def _has_no_gpu(count: GpuCount) -> bool:
    return count.nvml is not None and not count.served


def _labels_we_wrote(metadata: Document) -> dict[str, str]:
    try:
        return msgspec.json.decode(metadata.get("annotations", {}).get(WRITTEN, "{}"), type=dict[str, str])
    except msgspec.DecodeError:
        return {}
