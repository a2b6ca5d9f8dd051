"""Keeps the Node's taint, which keeps new pods off a node that cannot serve them."""

import logging
import math

from deviceapi.errors import Conflict
from deviceapi.health import Severity, Source, findings
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet.mirrors import label_value
from deviceapi.internal.fleet.repairs import REBOOT_REQUESTED
from deviceapi.internal.vocabulary import UNHEALTHY_TAINT
from deviceapi_agent._repair.limits.brake import Brake
from deviceapi_agent._repair.shared_claims import SharedClaims
from deviceapi_agent._reporting.node_allocatable import AllocatableLag
from deviceapi_agent._reporting.node_reboot import is_about_to_reboot
from deviceapi_agent._reporting.write_loop_guard import WriteLoopGuard
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import POLL_SECONDS, LocalInformers
from deviceapi_agent._sources.taints import is_our_taint, taint_value, takes_no_pods
from deviceapi_client import ObjectKey, Result

log = logging.getLogger("device-agent")

ALLOCATABLE_OUTDATED = "AllocatableOutdated"
"""The taint's value while the kubelet has yet to tell the cluster that devices are out of service."""
DRAINING_SHARED_CLAIM = "DrainingSharedClaim"
"""The taint's value while repair evicts the pods of a DRA claim that new pods could join."""
NO_SERVER_SECONDS = 120.0
"""How long a taint outlasts the server. It must end, since the server may be waiting for a driver's pod."""

_BRIEF_CAUSES = (ALLOCATABLE_OUTDATED, DRAINING_SHARED_CLAIM)
_BRIEF_POLL_SECONDS = 1.0
_INHERITED_SECONDS = 20.0


class NodeTaint:
    """The reconciler of the taint. It keeps the one that it finds until it knows better, so no restart drops it."""

    def __init__(
        self, local: LocalInformers, caches: ClusterCaches, brake: Brake | None, shared_claims: SharedClaims
    ) -> None:
        """`brake` is None unless repair is on."""
        self._local = local
        self._caches = caches
        self._brake = brake
        self._lag = AllocatableLag(local.clock)
        self._shared_claims = shared_claims
        self._write_guard = WriteLoopGuard(local.clock)
        self._no_server_since = math.inf
        self._conflicted_at = ""
        self._started_at = local.clock.monotonic()

    async def __call__(self, _: ObjectKey) -> Result:
        value = ""
        drains_a_claim = await self._shared_claims.is_one_being_drained(self._local.gpus.lister.list)
        if node := self._caches.node():
            # An agent that was killed in a drain left this taint, and its successor must first learn of the claim.
            is_inherited = taint_value(node) == DRAINING_SHARED_CLAIM and self._is_just_started()
            value = self._value_for(node) or (DRAINING_SHARED_CLAIM if drains_a_claim or is_inherited else "")
            await self._write(node, "" if takes_no_pods(node) else value)
        return Result(requeue_after=_BRIEF_POLL_SECONDS if value in _BRIEF_CAUSES else POLL_SECONDS)

    async def give_up(self) -> None:
        """Ends a wait for the kubelet or a drain, which nobody would end otherwise. Other causes outlast the agent."""
        while (node := self._caches.node()) and taint_value(node) in _BRIEF_CAUSES:
            if not await self._write(node, ""):
                await self._refresh()

    def _is_just_started(self) -> bool:
        return self._local.clock.monotonic() - self._started_at < _INHERITED_SECONDS

    def _value_for(self, node: Document) -> str:
        """Returns an empty string if the node should have no taint."""
        found = taint_value(node)
        now = self._local.clock.monotonic()
        is_up = self._local.is_up()
        gpu_node = self._local.gpu_node() if is_up else None
        if gpu_node is None:
            self._no_server_since = min(self._no_server_since, now)
            is_over = is_up is False if found in _BRIEF_CAUSES else now - self._no_server_since >= NO_SERVER_SECONDS
            return "" if is_over else found
        self._no_server_since = math.inf

        is_waiting = self._lag.is_waiting(gpu_node.status.resources, node)
        of_the_node = findings(gpu_node)
        if faults := [finding for finding in of_the_node if finding.severity is Severity.FAULT]:
            return label_value(faults[0].reason) or "NodeFault"
        is_in_maintenance = any(finding.source is Source.CORDON for finding in of_the_node)
        may_reboot = self._brake and not (self._brake.stops or is_in_maintenance)
        is_brake_known = self._brake and (self._brake.is_followed or found == REBOOT_REQUESTED)
        if may_reboot and is_brake_known and any(map(is_about_to_reboot, self._local.gpus.lister.list())):
            return REBOOT_REQUESTED
        return ALLOCATABLE_OUTDATED if is_waiting else ""

    async def _write(self, node: Document, value: str) -> bool:
        """Returns False if the Node has changed meanwhile. Its watch then brings the next attempt, with no back-off."""
        if value == taint_value(node):
            return True
        version = node["metadata"]["resourceVersion"]
        try:
            with self._write_guard.writing(f"the Node's taint {UNHEALTHY_TAINT}", value):
                written = await self._caches.cluster.patch(
                    f"/api/v1/nodes/{self._caches.name}", taint_patch(node, value)
                )
        except Conflict:
            if version == self._conflicted_at:  # The watch has brought nothing since the last attempt.
                raise
            self._conflicted_at = version
            return False
        self._caches.nodes.take(written)
        log.info("The Node's taint %s is now %s", UNHEALTHY_TAINT, value or "removed")
        return True

    async def _refresh(self) -> None:
        self._caches.nodes.take(await self._caches.cluster.get(f"/api/v1/nodes/{self._caches.name}"))


def taint_patch(node: Document, value: str) -> Document:
    """Returns the merge patch that sets our taint, or removes it if the value is empty.

    A patch replaces the whole list. So this one fails if the Node has changed, and never undoes another's taint.
    """
    taints = [taint for taint in node.get("spec", {}).get("taints", ()) if not is_our_taint(taint)]
    taints += [{"key": UNHEALTHY_TAINT, "value": value, "effect": "NoSchedule"}] if value else []
    return {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}, "spec": {"taints": taints or None}}
