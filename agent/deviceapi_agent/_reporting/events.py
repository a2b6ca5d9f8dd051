"""Tells the cluster of faults, recoveries and cordons, and tells each pod whose GPU has failed."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple

import cachetools

from deviceapi.errors import AlreadyExists, Forbidden, Invalid, NotFound
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet.mirrors import EVENT_DETAILS, EVENT_SOURCE, gpu_name
from deviceapi.internal.fleet.repairs import HOLD, NEEDS_PERSON, PROGRESS
from deviceapi.internal.verdicts import failing_monitors
from deviceapi.internal.vocabulary import DEGRADED, NVML_READY, READY, device_of, is_cordon
from deviceapi.manifests import to_manifest
from deviceapi.v1alpha1 import Allocation, Event, Gpu
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_client import ObjectKey, Result

BURST, SECONDS_EACH = 64, 10.0
"""After so many, one is sent in so many seconds. Pods' come first, and then the oldest."""
_MOST_WAITING = 32
_MOST_REMEMBERED = 4096
# Less than the hour for which a cluster keeps an Event. So a restart finds those that it has sent.
_OLDEST = timedelta(minutes=50)
_RECOVERIES = ("Recovered", "Cleared", "Reset", "Removed")
_OF_REPAIRS = ("RepairStarted", "Evicted", "Repaired", "RepairFailed", "RepairRetried")
_MESSAGE_LENGTH = 1024


class _Notice(NamedTuple):
    identity: str
    about: Document
    reason: str
    message: str
    is_warning: bool
    event: Event | None = None
    """For the one copy that `device-ctl events` reads back."""


class Events:
    """Each is named after what it tells of, so none is sent twice, and nothing need be stored."""

    def __init__(self, local: LocalInformers, caches: ClusterCaches, has_mirrors: Callable[[], bool]) -> None:
        self._local = local
        self._caches = caches
        self._has_mirrors = has_mirrors
        self._sent: cachetools.LRUCache[str, None] = cachetools.LRUCache(_MOST_REMEMBERED)
        self._unsent_to_pods: cachetools.LRUCache[str, _Notice] = cachetools.LRUCache(_MOST_REMEMBERED)
        self._allowance = float(BURST)
        self._counted_at = local.clock.monotonic()
        local.gpus.add_event_handler(on_add=self._note_holders, on_update=lambda _, gpu: self._note_holders(gpu))

    def _note_holders(self, gpu: Gpu) -> None:
        """At once, since a fault may end its pod before the cluster can be told."""
        self._unsent_to_pods.update({each.identity: each for each in _for_pods(gpu) if each.identity not in self._sent})

    def tell_pod(self, pod: Document, reason: str, message: str) -> None:
        """By its metadata, since it may be gone by the time that this is sent."""
        about = {"apiVersion": "v1", "kind": "Pod"} | {key: pod[key] for key in ("namespace", "name", "uid")}
        notice = _Notice(f"{pod['uid']} {reason}", about, reason, message, True)
        self._unsent_to_pods[notice.identity] = notice

    async def __call__(self, _: ObjectKey) -> Result | None:
        refusals = []
        for notice in [*self._unsent_to_pods.values(), *self._of_the_history()]:
            if notice.identity not in self._sent:
                if not self._may_send():
                    return Result(requeue_after=SECONDS_EACH)
                try:
                    await self._send(notice)
                except (Forbidden, Invalid) as error:  # One namespace's policy must not silence the node.
                    refusals.append(error)
                    continue
            self._sent[notice.identity] = None
            self._unsent_to_pods.pop(notice.identity, None)
        if refusals:
            raise refusals[0]
        return None

    def _may_send(self) -> bool:
        now = self._local.clock.monotonic()
        self._allowance = min(self._allowance + (now - self._counted_at) / SECONDS_EACH, BURST)
        self._counted_at = now
        return self._allowance >= 1

    def _of_the_history(self) -> Iterator[_Notice]:
        if not (self._local.events.has_synced and self._has_mirrors()):  # Their Events need their uids.
            return
        oldest = self._local.clock.now() - _OLDEST
        node = self._caches.name
        news = [each for each in self._local.events.lister.list() if each.first_time and each.first_time > oldest]
        news = sorted(filter(_is_news, news), key=lambda event: event.first_time or oldest)
        for event in news[-_MOST_WAITING:]:
            is_lifted = is_cordon(event.condition) and event.reason == "ConditionRemoved"
            is_warning = event.severity != "Info" or event.reason == NEEDS_PERSON
            said = ("Uncordoned" if is_lifted else event.reason, event.message, is_warning)
            is_a_gpus = event.object_kind == Gpu._kind.name
            name = gpu_name(node, event.object_name) if is_a_gpus else node
            about = {"apiVersion": Gpu._kind.api_version, "kind": event.object_kind, "name": name}
            if mirror := (self._caches.gpus if is_a_gpus else self._caches.gpu_nodes).objects.get(name):
                about["uid"] = mirror["metadata"]["uid"]
            yield _Notice(event.metadata.uid, about, *said, event)
            # As the kubelet's do, it gives the Node's name for its uid, which is what kubectl looks for.
            the_node = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node}
            message = f"{event.object_name}: {event.message}" if is_a_gpus else event.message
            yield _Notice(f"{event.metadata.uid} node", the_node, said[0], message, said[2])

    async def _send(self, notice: _Notice) -> None:
        cluster = self._caches.cluster
        about = notice.about
        node = self._caches.name
        namespace = about.get("namespace", "default")
        identity = notice.identity
        if about["kind"] == "Pod" and "uid" not in about:
            uid = await self._uid_of_the_pod(about)
            if uid is None:
                return
            about = about | {"uid": uid}
        name = f"{about['name'][:200].rstrip('.-')}.{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        path = f"/api/v1/namespaces/{namespace}/events"
        with contextlib.suppress(NotFound):
            await cluster.get(f"{path}/{name}")
            return
        time = f"{(notice.event and notice.event.first_time) or cluster.now():%Y-%m-%dT%H:%M:%SZ}"
        document = {
            "metadata": {"name": name, "annotations": _details(notice.event, about["name"])},
            "involvedObject": about,
            "type": "Warning" if notice.is_warning else "Normal",
            "reason": notice.reason,
            "message": notice.message[:_MESSAGE_LENGTH],
            "source": {"component": EVENT_SOURCE, "host": node},
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        }
        try:
            await cluster.request("POST", path, document)
            self._allowance -= 1
        except (AlreadyExists, NotFound):
            pass
        except Forbidden as error:
            if "being terminated" not in str(error):  # A namespace that is going takes nothing new.
                raise

    async def _uid_of_the_pod(self, about: Document) -> str | None:
        """The kubelet does not tell it, and `kubectl describe` shows no Event that lacks it."""
        with contextlib.suppress(NotFound):
            pod = await self._caches.cluster.get(f"/api/v1/namespaces/{about['namespace']}/pods/{about['name']}")
            if pod["spec"].get("nodeName") == self._caches.name:
                return str(pod["metadata"]["uid"])
        return None


def _for_pods(gpu: Gpu) -> Iterator[_Notice]:
    action = f"; recommended action: {gpu.status.recommended_action}" * bool(gpu.status.recommended_action)
    for held in (each for each in gpu.status.allocations if each.pod):
        pod = {"apiVersion": "v1", "kind": "Pod", "namespace": held.namespace, "name": held.pod}
        for since, cause in _failures(gpu, held):
            message = f"GPU {gpu.status.hardware.index} ({gpu.key}) of this pod has failed: {cause}{action}"
            yield _Notice(f"{gpu.key} {held.namespace}/{held.pod} {since}", pod, "GpuFailed", message, True)


def _is_news(event: Event) -> bool:
    """Not the Xids that applications cause, nor checks that fail at each restart."""
    if event.severity == "Critical" or event.object_kind != Gpu._kind.name:
        return event.severity == "Critical" and event.object_kind != "AuxiliaryDevice"
    if event.condition in (HOLD, PROGRESS):
        return event.condition == PROGRESS and event.reason not in ("ConditionRemoved", "Waiting")
    if event.writer == EVENT_SOURCE and event.reason in _OF_REPAIRS:
        return True
    is_a_verdict = event.condition == DEGRADED or (event.condition.endswith(READY) and event.condition != NVML_READY)
    return is_a_verdict or (event.reason in _RECOVERIES and not event.condition)


def _failures(gpu: Gpu, held: Allocation) -> Iterator[tuple[str, str]]:
    """What tells each from a later one, and its cause. A cordon, or a fault of a neighbouring MIG device, is none."""
    slices = {mig.uuid for mig in gpu.status.hardware.mig_devices}
    device = device_of(held)
    for fault in gpu.status.faults:
        if device not in slices or fault.mig_uuid == device or fault.mig_uuid not in slices:
            yield f"{fault.reason} {fault.xid} {fault.time}", fault.message
    for each in failing_monitors(gpu):
        yield f"{each.type} {each.last_transition_time}", f"{each.type}: {each.message or each.reason}"


def _details(event: Event | None, mirror_name: str) -> dict[str, str]:
    if event is None:
        return {}
    fields = {key: value for key, value in to_manifest(event).items() if key not in ("apiVersion", "kind", "metadata")}
    return {EVENT_DETAILS: json.dumps(fields | {"objectName": mirror_name})}
