"""Sends Kubernetes Events about faults, recoveries and cordons, and to each pod whose GPU has failed."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple

import cachetools

from deviceapi.errors import AlreadyExists, Forbidden, Invalid, NotFound
from deviceapi.health import Severity, Source, findings
from deviceapi.internal.burn_ins import TEST_SUSPECTED
from deviceapi.internal.cluster.connection import Document, NamespaceTerminating
from deviceapi.internal.cluster.evictions import is_holder
from deviceapi.internal.codec.event_notes import CRITICAL, INFO
from deviceapi.internal.fleet.mirrors import EVENT_DETAILS, EVENT_SOURCE, event_name, gpu_name
from deviceapi.internal.fleet.repairs import PROGRESS, WAITING
from deviceapi.internal.runtime.text import printable
from deviceapi.internal.vocabulary import (
    ADVISORY,
    BURN_IN_READY,
    BURN_IN_SLOW,
    DEGRADED,
    FROM_THE_NODE,
    NICS_READY,
    NVML_READY,
    READY,
    REPAIR_READY,
    device_of,
    is_check,
    is_cordon,
)
from deviceapi.manifests import to_manifest
from deviceapi.v1alpha1 import Allocation, Event, Gpu, GpuNode
from deviceapi_agent._repair.gpu_repair import REPAIR_EVENT_REASONS
from deviceapi_agent._sources.checks import AgentChecks
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_client import ObjectKey, Result

# The rate limit is a token bucket. Pods' Events are sent first, and then the others, oldest first.
_BURST = 64
_SECONDS_PER_EVENT = 10.0
_MOST_WAITING = 32
# Jobs' reports are sent only while the bucket is this full, so that no tenant delays the news of a fault.
_KEPT_FROM_REPORTS = _BURST * 3 // 4
_MOST_REMEMBERED = 4096
# This is less than the hour for which a cluster keeps an Event, so a restarted agent finds those that it has sent.
_MAX_AGE = timedelta(minutes=50)
_RECOVERY_REASONS = ("Recovered", "Cleared", "Reset", "Removed", "Replaced")
_MESSAGE_LENGTH = 1024


class _PendingEvent(NamedTuple):
    """A Kubernetes Event that has yet to be sent."""

    identity: str
    """Tells it from every other pending Event. The Event's name is derived from it, unless it is for a pod."""
    about: Document
    """The Event's involvedObject."""
    reason: str
    message: str
    is_warning: bool
    event: Event | None = None
    """The node's own event. It is set only on the one copy that `device-ctl events` reads back."""
    occurrence: str = ""
    """What a pod is told of. The Event's name is derived from this and the pod's uid."""
    holder: Allocation | None = None
    """The holder that it is for, if that has no uid and so must be looked up."""


class Events:
    """The reconciler that sends the Events.

    Each Event's name is derived from the occurrence that it reports, so none is sent twice and nothing need be stored.
    """

    def __init__(
        self, local: LocalInformers, caches: ClusterCaches, checks: AgentChecks, has_mirrors: Callable[[], bool]
    ) -> None:
        self._checks = checks
        self._local = local
        self._caches = caches
        self._has_mirrors = has_mirrors
        self._sent: cachetools.LRUCache[str, None] = cachetools.LRUCache(_MOST_REMEMBERED)
        self._unsent_to_pods: cachetools.LRUCache[str, _PendingEvent] = cachetools.LRUCache(_MOST_REMEMBERED)
        self._tokens = float(_BURST)
        self._refilled_at = local.clock.monotonic()
        self._recent: dict[str, Event] = {}
        """Those that may have to be sent, so that no reconcile goes over the whole history."""
        local.events.add_event_handler(
            on_add=self._note_event,
            on_update=lambda _, event: self._note_event(event),
            on_delete=lambda event: self._recent.pop(event.metadata.name, None),
        )
        local.gpus.add_event_handler(
            on_add=self._queue_pod_events, on_update=lambda _, gpu: self._queue_pod_events(gpu)
        )

    def _note_event(self, event: Event) -> None:
        if self._is_recent(event) and (event.report or _is_worth_sending(event)):
            self._recent[event.metadata.name] = event

    def _is_recent(self, event: Event) -> bool:
        return event.first_time is not None and event.first_time > self._local.clock.now() - _MAX_AGE

    def _queue_pod_events(self, gpu: Gpu) -> None:
        """Queues an Event for each holder of a failed GPU at once, since the pod may end before the next reconcile."""
        for pending in _pod_events(gpu):
            if pending.identity not in self._sent:
                self._unsent_to_pods[pending.identity] = pending

    def tell_pod(self, pod: Document, reason: str, message: str) -> None:
        """Queues a warning Event for a pod. It takes the pod's metadata, since the pod may be gone when it is sent."""
        about = {"apiVersion": "v1", "kind": "Pod"} | {key: pod[key] for key in ("namespace", "name", "uid")}
        pending = _PendingEvent(f"{pod['uid']} {reason}", about, reason, message, True, occurrence=reason)
        self._unsent_to_pods[pending.identity] = pending

    async def __call__(self, _: ObjectKey) -> Result | None:
        errors = []
        recent = self._recent_history()
        urgent = [*self._unsent_to_pods.values(), *self._check_events(), *self._history_events(recent)]
        for pending in [*urgent, *self._reports(recent)]:
            if pending.identity not in self._sent:
                if not self._may_send(_KEPT_FROM_REPORTS if pending.event and pending.event.report else 0):
                    return Result(requeue_after=_SECONDS_PER_EVENT)
                try:
                    await self._send(pending)
                except (Forbidden, Invalid) as error:  # One namespace's policy must not block the other Events.
                    errors.append(error)
                    continue
            self._sent[pending.identity] = None
            self._unsent_to_pods.pop(pending.identity, None)
        if errors:
            raise errors[0]
        return None

    def _may_send(self, kept: int) -> bool:
        now = self._local.clock.monotonic()
        self._tokens = min(self._tokens + (now - self._refilled_at) / _SECONDS_PER_EVENT, _BURST)
        self._refilled_at = now
        return self._tokens >= kept + 1

    def _check_events(self) -> Iterator[_PendingEvent]:
        """Tells of the agent's failing checks, since the mirror may be the very thing that it cannot write."""
        for check in self._checks.conditions():
            if check.detail != ADVISORY:
                identity = f"{check.type} {check.last_transition_time} {check.message}"
                yield _PendingEvent(identity, _node_reference(self._caches.name), check.reason, check.message, True)

    def _recent_history(self) -> list[Event]:
        """Returns the node's events that a cluster would still have, oldest first."""
        if not (self._local.events.has_synced and self._has_mirrors()):  # An Event needs its mirror's uid.
            return []
        self._recent = {name: event for name, event in self._recent.items() if self._is_recent(event)}
        return sorted(self._recent.values(), key=lambda event: event.first_time or self._local.clock.now())

    def _history_events(self, recent: list[Event]) -> Iterator[_PendingEvent]:
        events = list(filter(_is_worth_sending, recent))
        # Where too many wait, the oldest of those that are not critical are left out first.
        by_worth = sorted(events, key=lambda event: event.severity == CRITICAL)
        chosen = {event.metadata.uid for event in by_worth[-_MOST_WAITING:]}
        for event in (event for event in events if event.metadata.uid in chosen):
            is_uncordon = is_cordon(event.condition) and event.reason == "ConditionRemoved"
            is_warning = event.severity != INFO
            reason = "Uncordoned" if is_uncordon else event.reason
            yield _PendingEvent(event.metadata.uid, self._mirror_of(event), reason, event.message, is_warning, event)
            is_about_a_gpu = event.object_kind == Gpu._kind.name
            message = f"{event.object_name}: {event.message}" if is_about_a_gpu else event.message
            about = _node_reference(self._caches.name)
            yield _PendingEvent(f"{event.metadata.uid} node", about, reason, message, is_warning)

    def _reports(self, recent: list[Event]) -> Iterator[_PendingEvent]:
        """Yields each pod's first report, then each one's second, and so on, so that no pod crowds out another."""
        by_writer = defaultdict[str, list[Event]](list)
        for event in recent:
            if event.report:
                by_writer[event.writer].append(event)
        for event in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_writer.values()))):
            message = printable(f"{event.writer} reports {event.message}")
            yield _PendingEvent(event.metadata.uid, self._mirror_of(event), event.reason, message, True, event)

    def _mirror_of(self, event: Event) -> Document:
        is_about_a_gpu = event.object_kind == Gpu._kind.name
        name = gpu_name(self._caches.name, event.object_name) if is_about_a_gpu else self._caches.name
        about = {"apiVersion": Gpu._kind.api_version, "kind": event.object_kind, "name": name}
        mirrors = self._caches.gpus if is_about_a_gpu else self._caches.gpu_nodes
        if mirror := mirrors.objects.get(name):
            about["uid"] = mirror["metadata"]["uid"]
        return about

    async def _send(self, pending: _PendingEvent) -> None:
        cluster = self._caches.cluster
        about = pending.about
        node = self._caches.name
        namespace = about.get("namespace", "default")
        identity = pending.identity
        if pending.holder:
            uid = await self._uid_of_the_pod(pending.holder)
            if uid is None:
                return
            about = about | {"uid": uid}
        if about["kind"] == "Pod":  # Each pod of a name is told, and none twice.
            identity = f"{about['uid']} {pending.occurrence}"
            if identity in self._sent:
                return
        name = event_name(about["name"], identity)
        path = f"/api/v1/namespaces/{namespace}/events"
        with contextlib.suppress(NotFound):
            await cluster.get(f"{path}/{name}")
            self._sent[identity] = None
            return
        time = f"{(pending.event and pending.event.first_time) or cluster.now():%Y-%m-%dT%H:%M:%SZ}"
        document = {
            "metadata": {"name": name, "annotations": _details(pending.event, about["name"])},
            "involvedObject": about,
            "type": "Warning" if pending.is_warning else "Normal",
            "reason": pending.reason,
            "message": pending.message[:_MESSAGE_LENGTH],
            "source": {"component": EVENT_SOURCE, "host": node},
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        }
        try:
            await cluster.request("POST", path, document)
            self._tokens -= 1
        except (AlreadyExists, NamespaceTerminating, NotFound):
            pass
        self._sent[identity] = None

    async def _uid_of_the_pod(self, held: Allocation) -> str | None:
        """Looks up the uid of a holder that has none, since `kubectl describe` shows no Event that lacks it."""
        with contextlib.suppress(NotFound):
            pod = await self._caches.cluster.get(f"/api/v1/namespaces/{held.namespace}/pods/{held.pod}")
            if pod["spec"].get("nodeName") == self._caches.name and is_holder(pod["metadata"], held):
                return str(pod["metadata"]["uid"])
        return None


def _node_reference(node: str) -> Document:
    """kubectl looks for Events with the Node's name in place of its uid, as the kubelet sends them."""
    return {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node}


def _pod_events(gpu: Gpu) -> Iterator[_PendingEvent]:
    action = f"; recommended action: {gpu.status.recommended_action}" if gpu.status.recommended_action else ""
    for held in gpu.status.allocations:
        if not held.pod:
            continue
        pod = {"apiVersion": "v1", "kind": "Pod", "namespace": held.namespace, "name": held.pod, "uid": held.pod_uid}
        # Without a uid, each confirmation may be of another pod of this name.
        who = held.pod_uid or f"{held.namespace}/{held.pod} {held.confirmed_time}"
        for failure, cause in _failures(gpu, held):
            message = f"GPU {gpu.status.hardware.index} ({gpu.key}) of this pod has failed: {cause}{action}"
            occurrence = f"{gpu.key} {failure}"
            holder = None if held.pod_uid else held
            yield _PendingEvent(f"{who} {occurrence}", pod, "GpuFailed", message, True, None, occurrence, holder)


def _is_worth_sending(event: Event) -> bool:
    """Returns whether the cluster should get the event.

    It does not get the Xids that applications cause, or the checks that fail at each restart.
    """
    if event.object_kind == GpuNode._kind.name and event.condition.endswith(READY):
        return event.condition == NICS_READY or not is_check(event.condition)
    if event.condition in FROM_THE_NODE:  # The GpuNode's one event says it for all.
        return False
    if event.severity == CRITICAL or event.object_kind != Gpu._kind.name:
        return event.severity == CRITICAL and event.object_kind != "AuxiliaryDevice"
    if event.condition in (REPAIR_READY, PROGRESS):
        return event.condition == PROGRESS and event.reason not in ("ConditionRemoved", WAITING)
    if event.writer == EVENT_SOURCE and event.reason in (*REPAIR_EVENT_REASONS, "BurnInPassed", "BurnInNotRun"):
        return True
    if event.condition in (BURN_IN_READY, BURN_IN_SLOW, TEST_SUSPECTED):  # A test's own event tells of an open gate.
        return event.condition != BURN_IN_READY or event.writer != EVENT_SOURCE or event.ready == "False"
    is_a_health_condition = event.condition == DEGRADED or (
        event.condition.endswith(READY) and event.condition != NVML_READY
    )
    return is_a_health_condition or (event.reason in _RECOVERY_REASONS and not event.condition)


def _failures(gpu: Gpu, held: Allocation) -> Iterator[tuple[str, str]]:
    """Yields an identity and a cause for each fault that affects this holder. A client's action is no further one."""
    for finding in findings(gpu):
        # A MIG device's fault is not that of a pod whose own MIG device is another, is gone, or cannot be identified.
        if finding.mig_uuid and device_of(held) not in (finding.mig_uuid, gpu.spec.uuid):
            continue
        is_failure = finding.severity is Severity.FAULT and finding.source is not Source.CLIENT_ACTION
        if is_failure and finding.affects_running_pods:
            name = finding.condition or f"{finding.reason} {finding.xid}"
            yield f"{name} {finding.since}", str(finding)


def _details(event: Event | None, mirror_name: str) -> dict[str, str]:
    """Returns the annotation from which `device-ctl events` rebuilds the node's own event."""
    if event is None:
        return {}
    fields = {key: value for key, value in to_manifest(event).items() if key not in ("apiVersion", "kind", "metadata")}
    return {EVENT_DETAILS: json.dumps(fields | {"objectName": mirror_name})}
