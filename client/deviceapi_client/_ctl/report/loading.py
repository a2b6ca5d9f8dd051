"""Reads the report's input from a node's server, or from a cluster's mirrors."""

import contextlib
from datetime import datetime, timedelta
from typing import Any, TypeVar

import msgspec

from deviceapi.internal.cluster.leases import expiry_of
from deviceapi.internal.codec.resource_versions import FROM_THE_CACHE
from deviceapi.internal.fleet.mirror_fields import NODE_NAME
from deviceapi.internal.fleet.mirrors import LEASE_PREFIX, NODE_LABEL, NODE_SILENT, SERVER_DOWN, leases_path, path_of
from deviceapi.internal.vocabulary import READY
from deviceapi.manifests import to_manifest
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_client._ctl.report.records import Fleet, GpuStatus, NodeStatus, Subject
from deviceapi_client._ctl.session import Session

_SEEN_TOGETHER = timedelta(hours=1)

Document = dict[str, Any]
Status = TypeVar("Status", GpuStatus, NodeStatus)


async def load(session: Session) -> Fleet:
    fleet = await (_load_cluster(session) if session.options.cluster else _load_node(session))
    seen = [(gpu, time) for gpu in fleet.gpus if (time := gpu.status.record.first_seen)]
    earliest: dict[str, datetime] = {}
    for gpu, time in seen:
        earliest[gpu.node] = min(time, earliest.get(gpu.node, time))
    for gpu, time in seen:
        gpu.fitted = time if time - earliest[gpu.node] > _SEEN_TOGETHER else None
    return fleet


async def _load_node(session: Session) -> Fleet:
    fleet = Fleet(now=session.clientset.clock.now())
    for gpu in await session.select(Gpu):
        _add_gpu(fleet, to_manifest(gpu), gpu.status.hardware.node_name)
    for node in await session.select(GpuNode):
        _add_node(fleet, to_manifest(node), next(iter(fleet.nodes), node.metadata.name))
    return fleet


async def _load_cluster(session: Session) -> Fleet:
    cluster, timeout, only = session.cluster(), session.options.timeout, session.options.node
    leases: dict[tuple[str, str], Document] = {}
    async for page in cluster.pages(leases_path(), {"labelSelector": NODE_LABEL}, timeout):
        leases |= {(each["metadata"]["namespace"], each["metadata"]["name"]): each for each in page["items"]}
    fleet = Fleet(now=cluster.now())
    namespaces: dict[str, str] = {}
    async for page in cluster.pages(
        path_of(Gpu._kind), FROM_THE_CACHE | {"fieldSelector": only and f"{NODE_NAME}={only}"}, timeout
    ):
        for document in page["items"]:
            node = document["spec"]["nodeName"]
            namespaces[node] = _add_gpu(fleet, document, node).summary.lease_namespace or namespaces.get(node, "")
    async for page in cluster.pages(
        path_of(GpuNode._kind), FROM_THE_CACHE | {"fieldSelector": only and f"metadata.name={only}"}, timeout
    ):
        for document in page["items"]:
            node = document["metadata"]["name"]
            status = _add_node(fleet, document, node)
            namespaces[node] = status.summary.lease_namespace or namespaces.get(node, "")
            for each in status.conditions:
                if (each.type, each.status) == (READY, "Unknown") and each.reason in (SERVER_DOWN, NODE_SILENT):
                    fleet.silent[node] = each.last_transition_time
    for node, namespace in namespaces.items():
        lease = leases.get((namespace, LEASE_PREFIX + node), {})
        if (expiry := expiry_of(lease)) is None or expiry < fleet.now:
            renewed = lease.get("spec", {}).get("renewTime")
            times = filter(None, (renewed and datetime.fromisoformat(renewed), fleet.silent.get(node)))
            fleet.silent[node] = min(times, default=None)
    return fleet


def _add_gpu(fleet: Fleet, document: Document, node: str) -> GpuStatus:
    """A mirror that has no status yet, or an unreadable one, has no record. So none of its time is covered."""
    status = _status_of(document, GpuStatus)
    if status.discovered or "nodeName" in document.get("spec", {}):
        fleet.nodes.add(node)
        fleet.gpus.append(Subject(uuid=document["spec"]["uuid"], node=node, status=status))
    return status


def _add_node(fleet: Fleet, document: Document, node: str) -> NodeStatus:
    status = _status_of(document, NodeStatus)
    fleet.nodes.add(node)
    for gone in status.removed_gpus:
        as_it_was = GpuStatus(
            discovered=True, hardware=gone.hardware, record=gone.record, faults=gone.faults, vitals=gone.vitals_at_fault
        )
        fleet.gpus.append(Subject(uuid=gone.uuid, node=node, status=as_it_was, removed=gone.time))
    return status


def _status_of(document: Document, cls: type[Status]) -> Status:
    with contextlib.suppress(msgspec.ValidationError):
        return msgspec.convert(document.get("status", {}), cls)
    return cls()
