"""The condition of the Node that sums up its GPUs."""

from deviceapi.conditions import is_condition_false, is_condition_true
from deviceapi.internal.cluster.connection import STRATEGIC_MERGE, Document
from deviceapi.internal.fleet.summaries import reason_of
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_agent._reporting.write_loop_guard import WriteLoopGuard
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import POLL_SECONDS, SERVER_DOWN, LocalInformers
from deviceapi_client import ObjectKey, Result

TYPE = "device.nvidia.com/GpusReady"
_COUNT_CHECK = "device.nvidia.com/GpuCountReady"
_MESSAGE_LENGTH = 1024


class NodeCondition:
    def __init__(self, local: LocalInformers, caches: ClusterCaches) -> None:
        self._local = local
        self._caches = caches
        self._write_guard = WriteLoopGuard(local.clock)

    async def __call__(self, _: ObjectKey) -> Result:
        if is_up := self._local.is_up():
            await self._say(*_verdict_on(self._local.gpus.lister.list(), self._local.gpu_node()))
        elif is_up is False:
            await self._say("Unknown", *SERVER_DOWN)
        return Result(requeue_after=POLL_SECONDS)

    async def give_up(self) -> None:
        await self._say("Unknown", "AgentStopped", "device-agent has stopped, so nothing reports on the GPUs")

    async def _say(self, status: str, reason: str, message: str) -> None:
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


def _verdict_on(gpus: list[Gpu], node: GpuNode | None) -> tuple[str, str, str]:
    def told(these: list[Gpu]) -> str:
        these.sort(key=lambda gpu: gpu.status.hardware.index)
        return "; ".join(f"GPU {gpu.status.hardware.index} ({gpu.metadata.name}): {reason_of(gpu)}" for gpu in these)

    if out := [gpu for gpu in gpus if is_condition_false(gpu, "Ready") or gpu.status.faults]:
        return "False", "GpuOutOfService", told(out)
    for check in node.status.conditions if node else ():
        if (check.type, check.status) == (_COUNT_CHECK, "False"):
            return "False", check.reason, check.message
    if not gpus:
        return "Unknown", "NoGpus", "the server has found no GPU"
    if doubtful := [gpu for gpu in gpus if not is_condition_true(gpu, "Ready")]:
        return "Unknown", "HealthUnknown", told(doubtful)
    return "True", "AllGpusInService", f"all {len(gpus)} are in service"
