"""Writes the Node's condition and its health label."""

import math

from deviceapi.health import Health, health_of
from deviceapi.internal.cluster.connection import STRATEGIC_MERGE, Document
from deviceapi.internal.vocabulary import GPUS_READY, HEALTH_LABEL
from deviceapi_agent._reporting.node_condition import REBOOT_REQUIRED, RESET_REQUIRED, Verdict, verdict_on
from deviceapi_agent._reporting.node_health_label import LAST_HEALTH, HealthLabel, last_health_of
from deviceapi_agent._reporting.write_loop_guard import WriteLoopGuard
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import POLL_SECONDS, SERVER_DOWN, LocalInformers
from deviceapi_client import ObjectKey, Result

_MESSAGE_LENGTH = 1024
_AGENT_STOPPED = Verdict("Unknown", "AgentStopped", "device-agent has stopped, so nothing reports on the GPUs")


class NodeStatus:
    """The reconciler of the condition and the label. One patch of the Node's status changes both, if either differs."""

    def __init__(self, local: LocalInformers, caches: ClusterCaches) -> None:
        self._local = local
        self._caches = caches
        self._label = HealthLabel(local.clock)
        self._write_guard = WriteLoopGuard(local.clock)
        self.lease_holds_until = -math.inf
        """The time on the monotonic clock before which the agent's Lease cannot have expired."""

    async def __call__(self, _: ObjectKey) -> Result:
        node = self._caches.node()
        is_up = self._local.is_up()
        if node and is_up is not None:
            gpu_node = self._local.gpu_node() if is_up else None
            gpus = self._local.gpus.lister.list() if is_up else []
            verdict = verdict_on(gpu_node, gpus, self._local.rebooted_at) if is_up else Verdict("Unknown", *SERVER_DOWN)
            label = self._label.value_for(health_of(gpu_node) if gpu_node else Health.UNKNOWN, node)
            # Only the history tells whether a reboot has been tried already.
            is_premature = verdict.reason in (REBOOT_REQUIRED, RESET_REQUIRED) and not self._local.events.has_synced
            if not (is_premature or self._may_be_marked_silent(node)):
                await self._write(node, verdict, label)
        return Result(requeue_after=POLL_SECONDS)

    async def give_up(self) -> None:
        if node := self._caches.node():
            await self._write(node, _AGENT_STOPPED, Health.UNKNOWN)

    def _may_be_marked_silent(self, node: Document) -> bool:
        """While the Lease is not renewed, device-controller makes both unknown, and would do so again after a write."""
        is_unknown = _label_of(node) == Health.UNKNOWN or _condition_of(node).get("status") == "Unknown"
        return is_unknown and self._local.clock.monotonic() >= self.lease_holds_until

    async def _write(self, node: Document, verdict: Verdict, label: Health) -> None:
        condition = {"type": GPUS_READY, **verdict._asdict(), "message": verdict.message[:_MESSAGE_LENGTH]}
        old = _condition_of(node)
        patch: Document = {}
        if not condition.items() <= old.items():
            now = f"{self._caches.cluster.now():%Y-%m-%dT%H:%M:%SZ}"
            since = old.get("lastTransitionTime", now) if old.get("status") == verdict.status else now
            patch["status"] = {"conditions": [condition | {"lastHeartbeatTime": now, "lastTransitionTime": since}]}
        if label != _label_of(node):
            patch["metadata"] = {"labels": {HEALTH_LABEL: label.value}}
            last = (label is Health.UNKNOWN and last_health_of(node)) or None
            if last != node["metadata"].get("annotations", {}).get(LAST_HEALTH):
                patch["metadata"]["annotations"] = {LAST_HEALTH: last}
        if patch:
            path = f"/api/v1/nodes/{self._caches.name}/status"
            with self._write_guard.writing(
                f"the Node's condition {GPUS_READY} or its health label", (condition, label)
            ):
                self._caches.nodes.take(await self._caches.cluster.patch(path, patch, STRATEGIC_MERGE))


def _label_of(node: Document) -> str:
    return str(node["metadata"].get("labels", {}).get(HEALTH_LABEL, ""))


def _condition_of(node: Document) -> Document:
    return next((each for each in node.get("status", {}).get("conditions", ()) if each["type"] == GPUS_READY), {})
