"""Evicts the pods on a GPU, for users' own agents. It needs the `kubernetes` extra."""

import enum
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from kubernetes.aio import client

from deviceapi.errors import ApiError, FailedPrecondition, NotFound
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.evictions import STATIC_POD, evict_pod_of_any_node, find_pod, list_pods, opt_out_of
from deviceapi.internal.runtime.arguments import check_type
from deviceapi.internal.runtime.text import printable
from deviceapi.v1alpha1 import Allocation, Gpu
from deviceapi_client._manager.running import retry_after

log = logging.getLogger("deviceapi_client")

_RETRY_SECONDS = 10.0


class EvictionOutcome(enum.StrEnum):
    """What became of a pod that `evict_holders` was asked to evict."""

    EVICTED = "evicted"
    """This call has evicted it. It holds the GPU until it has ended."""
    EVICTABLE = "evictable"
    """But for `dry_run`, this call would have evicted it."""
    TERMINATING = "terminating"
    """It was ending already."""
    GONE = "gone"
    """The cluster has no such pod, though another may have taken its name."""
    BLOCKED = "blocked"
    """A disruption budget forbids its eviction for now."""
    OPTED_OUT = "opted out"
    """It, or its namespace, has the label or annotation `device.nvidia.com/evict=false`."""
    STATIC = "static"
    """It is a static pod, which no eviction ends."""
    UNCONFIRMED = "unconfirmed"
    """The kubelet does not say now who holds the GPU, so this pod may no longer do so."""
    OVER_BUDGET = "over budget"
    """`drain` would have evicted it, but its budget has no room yet."""
    FAILED = "failed"
    """The cluster refused a request, or did not answer."""


@dataclass(frozen=True, kw_only=True)
class Eviction:
    """One pod, and what became of it."""

    namespace: str
    name: str
    """It and the namespace are empty for a pod that is known only by its uid, and was not found."""
    uid: str
    outcome: EvictionOutcome
    message: str = ""
    """Says why, for people."""

    def __str__(self) -> str:
        pod = f"{self.namespace}/{self.name}" if self.name else f"the pod with uid {self.uid}"
        return ": ".join(filter(None, (pod, self.outcome, self.message)))


_LOG_LEVELS = {
    EvictionOutcome.EVICTABLE: logging.DEBUG,
    EvictionOutcome.TERMINATING: logging.DEBUG,
    EvictionOutcome.GONE: logging.DEBUG,
    EvictionOutcome.FAILED: logging.WARNING,
}
_WORTH_A_RETRY = (EvictionOutcome.BLOCKED, EvictionOutcome.FAILED)


async def evict_holders(
    api: client.ApiClient, gpu: Gpu, *, holders: Sequence[Allocation] | None = None, dry_run: bool = False
) -> list[Eviction]:
    """Requests the eviction of each pod on the GPU once, and returns and logs what became of each.

    An error is that pod's outcome, and holds up no other. After one, or a disruption budget's refusal, a manager's
    reconciler that has called this is run again in ten seconds.

    It needs the rights to get pods and namespaces, and to create pods/eviction. A pod that holds the GPU only through
    an init container may be known only by its uid, and finding it needs the right to list pods.

    Args:
        api: A client of the cluster, such as `await manager.api_client()`.
        gpu: The GPU, as last read.
        holders: Those of its allocations whose pods are to go, such as `affected_holders(gpu)`. By default, all.
        dry_run: Evicts none, and tells what would happen. The cluster still checks the disruption budgets.
    """
    check_type("api", api, client.ApiClient, "an ApiClient, such as 'await manager.api_client()'")
    check_type("gpu", gpu, Gpu, "a Gpu")
    cluster = Cluster.using(api)
    allocations = list(gpu.status.allocations if holders is None else holders)
    for held in allocations:
        check_type("each of holders", held, Allocation, "one of the Gpu's allocations")
    # An allocation with neither a name nor a uid is one that the kubelet is just making.
    pods = {held.pod_uid or (held.namespace, held.pod): held for held in allocations if held.pod or held.pod_uid}
    evictions = []
    for held in pods.values():
        eviction = await _evict_holder(cluster, gpu, held, dry_run)
        level = _LOG_LEVELS.get(eviction.outcome, logging.INFO)
        log.log(level, "Draining %s: %s", gpu.metadata.name, printable(str(eviction)))
        evictions.append(eviction)
    if any(eviction.outcome in _WORTH_A_RETRY for eviction in evictions):
        retry_after(_RETRY_SECONDS)
    return evictions


async def _evict_holder(cluster: Cluster, gpu: Gpu, held: Allocation, dry_run: bool) -> Eviction:
    pod = {"namespace": held.namespace, "name": held.pod, "uid": held.pod_uid}
    try:
        if found := await find_holder(cluster, gpu, held):
            pod = found
            outcome, message = await _evict(cluster, gpu, found, dry_run)
        else:
            outcome, message = EvictionOutcome.GONE, ""
    except FailedPrecondition as error:
        outcome, message = EvictionOutcome.BLOCKED, str(error)
    except ApiError as error:
        outcome, message = EvictionOutcome.FAILED, str(error)
    return Eviction(namespace=pod["namespace"], name=pod["name"], uid=pod["uid"], outcome=outcome, message=message)


async def find_holder(cluster: Cluster, gpu: Gpu, held: Allocation) -> Document | None:
    """Returns the metadata of the pod that an allocation refers to, if the cluster still has it."""
    node = gpu.status.hardware.node_name
    if not held.pod:
        # A server that is not told its Node's name uses the host's, and then no pod may match it.
        return find_pod(await list_pods(cluster, node) or await list_pods(cluster), held)
    try:
        pod = await cluster.get(f"/api/v1/namespaces/{held.namespace}/pods/{held.pod}")
    except NotFound:
        return None
    # Only a shared claim's holder has no uid, and under DRA the server does know its Node.
    is_elsewhere = not held.pod_uid and pod.get("spec", {}).get("nodeName") != node
    return None if is_elsewhere else find_pod([pod["metadata"]], held)


async def _evict(cluster: Cluster, gpu: Gpu, pod: Document, dry_run: bool) -> tuple[EvictionOutcome, str]:
    if "deletionTimestamp" in pod:
        return EvictionOutcome.TERMINATING, ""
    if not gpu.status.allocations_known:
        return EvictionOutcome.UNCONFIRMED, "the kubelet does not say who holds the GPU"
    if STATIC_POD in pod.get("annotations", {}):
        return EvictionOutcome.STATIC, "no eviction ends a static pod"
    if opt_out := await opt_out_of(cluster, pod):
        return EvictionOutcome.OPTED_OUT, f"it {opt_out}"
    if not await evict_pod_of_any_node(cluster, pod, dry_run=dry_run):
        return EvictionOutcome.GONE, ""
    return EvictionOutcome.EVICTABLE if dry_run else EvictionOutcome.EVICTED, ""
