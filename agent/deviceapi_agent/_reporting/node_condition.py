"""Keeps the Node's condition that sums up the health of its GPUs."""

from collections.abc import Sequence

from deviceapi.health import Severity, findings
from deviceapi.internal.cluster.connection import STRATEGIC_MERGE, Document
from deviceapi.internal.fleet.summaries import reason_of
from deviceapi.internal.vocabulary import GPU_COUNT_READY
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_agent._reporting.write_loop_guard import WriteLoopGuard
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import POLL_SECONDS, SERVER_DOWN, LocalInformers
from deviceapi_client import ObjectKey, Result

TYPE = "device.nvidia.com/GpusReady"
_MESSAGE_LENGTH = 1024


class NodeCondition:
    """The reconciler that writes the condition. It writes only when the status, reason or message changes."""

    def __init__(self, local: LocalInformers, caches: ClusterCaches) -> None:
        self._local = local
        self._caches = caches
        self._write_guard = WriteLoopGuard(local.clock)

    async def __call__(self, _: ObjectKey) -> Result:
        is_up = self._local.is_up()
        if is_up:
            await self._write(*_sum_up(self._local.gpus.lister.list(), self._local.gpu_node()))
        elif is_up is False:
            await self._write("Unknown", *SERVER_DOWN)
        return Result(requeue_after=POLL_SECONDS)

    async def give_up(self) -> None:
        await self._write("Unknown", "AgentStopped", "device-agent has stopped, so nothing reports on the GPUs")

    async def _write(self, status: str, reason: str, message: str) -> None:
        node = self._caches.node()
        if node is None:
            return
        verdict = {"type": TYPE, "status": status, "reason": reason, "message": message[:_MESSAGE_LENGTH]}
        old: Document = next(
            (each for each in node.get("status", {}).get("conditions", ()) if each["type"] == TYPE), {}
        )
        if verdict.items() <= old.items():
            return
        now = f"{self._caches.cluster.now():%Y-%m-%dT%H:%M:%SZ}"
        since = old.get("lastTransitionTime", now) if old.get("status") == status else now
        patch = {"status": {"conditions": [verdict | {"lastHeartbeatTime": now, "lastTransitionTime": since}]}}
        path = f"/api/v1/nodes/{self._caches.name}/status"
        with self._write_guard.writing(f"the Node's condition {TYPE}", verdict):
            self._caches.nodes.take(await self._caches.cluster.patch(path, patch, STRATEGIC_MERGE))


def _sum_up(gpus: Sequence[Gpu], node: GpuNode | None) -> tuple[str, str, str]:
    """Returns the condition's status, reason and message."""
    of_the_node = findings(node) if node else []
    if faults := [finding for finding in of_the_node if finding.is_hardware_fault]:
        return "False", faults[0].reason, "; ".join(fault.message for fault in faults)
    if out_of_service := [gpu for gpu in gpus if any(finding.is_out_of_service for finding in findings(gpu))]:
        return "False", "GpuOutOfService", _describe(out_of_service)
    for finding in of_the_node:
        # The other checks are about the server, and say nothing of the hardware.
        if finding.condition == GPU_COUNT_READY:
            return "False", finding.reason, finding.message
    if not gpus:
        return "Unknown", "NoGpus", "the server has found no GPU"
    if unknown := [gpu for gpu in gpus if any(finding.severity is Severity.UNKNOWN for finding in findings(gpu))]:
        return "Unknown", "HealthUnknown", _describe(unknown)
    return "True", "AllGpusInService", f"all {len(gpus)} are in service"


def _describe(gpus: Sequence[Gpu]) -> str:
    in_order = sorted(gpus, key=lambda gpu: gpu.status.hardware.index)
    return "; ".join(f"GPU {gpu.status.hardware.index} ({gpu.metadata.name}): {reason_of(gpu)}" for gpu in in_order)
