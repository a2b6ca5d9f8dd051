"""Writes the events of each change to the node's objects, in the same commit as the change, and logs them."""

import logging
from dataclasses import dataclass
from typing import Any

import cachetools

from deviceapi.clock import Clock
from deviceapi.internal.codec.event_notes import (
    CRITICAL,
    INFO,
    MAX_MESSAGE_BYTES,
    MAX_REASON_LENGTH,
    REPEAT_SECONDS,
    WARNING,
    check_note,
)
from deviceapi.internal.runtime.text import cut_to_bytes
from deviceapi.internal.vocabulary import JOB_REPORT
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import (
    AUXILIARY_DEVICE_KIND,
    EVENT_KIND,
    GPU_KIND,
    GPU_NODE_KIND,
    NIC_KIND,
    Allocation,
    Event,
    EventNote,
    Gpu,
    GpuNode,
    Hardware,
    JobReport,
    ObjectMeta,
)
from deviceapi_server.api.objects import give_identity
from deviceapi_server.api.writers import current_writer
from deviceapi_server.history import drafts
from deviceapi_server.history.drafts import EventDraft
from deviceapi_server.history.pruner import Origin
from deviceapi_server.node.model.health_log import health_of
from deviceapi_server.node.model.node_record import stored_node_status
from deviceapi_server.node.model.service.outages import pods_on
from deviceapi_server.store import history
from deviceapi_server.store.loading import Damage
from deviceapi_server.store.store import Store
from deviceapi_server.store.table import Table
from deviceapi_server.store.transaction import Change, Transaction

log = logging.getLogger(__name__)

_NAMED_PODS = 8
KEPT_APART = 5
"""A state that comes back gets this many events of its own, so that the order shows. Further repeats are counted."""


@dataclass
class _Series:
    """The repeats of one event: the Event that counts them, and when the last one came."""

    key: ObjectKey
    time: float
    length: int = 1


class EventRecorder:
    """Stores Events, and adds repeats to the count of one. Only this process knows a series, so a restart ends it."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._events = store.tables[EVENT_KIND]
        self._clock = clock
        self._series: cachetools.LRUCache[tuple[object, ...], _Series] = cachetools.LRUCache(4096)
        self._logged_as_health: cachetools.LRUCache[ObjectKey, None] = cachetools.LRUCache(4096)
        self._last_number = max((int(key.name.partition("-")[2]) for key in self._events.objects), default=0)
        store.follow_up = self._follow_up
        self._events.subscribe(self._log)

    async def add_note(self, gpu: Gpu, note: EventNote) -> None:
        check_note(note)
        draft = EventDraft(note.reason, note.message, note.severity or INFO, current_writer.get(), Origin.NOTE)
        await self._add(gpu, draft)

    async def add_report(self, gpu_name: str, report: JobReport, message: str) -> None:
        gpu = self._store.tables[GPU_KIND].get(ObjectKey(gpu_name)) or Gpu(metadata=ObjectMeta(name=gpu_name))
        text = ": ".join(filter(None, (report.reason, message)))
        encoded = report.SerializeToString(deterministic=True)
        draft = EventDraft(JOB_REPORT, text, WARNING, _signature(report.holder), Origin.REPORT, report=encoded)
        await self._add(gpu, draft)

    async def add_damage(self, node_name: str, damage: Damage) -> None:
        outcome = "every fault and cordon was recovered" if damage.has_every_verdict else "its GPUs are held"
        draft = EventDraft(
            "DatabaseDamaged", f"the node's database was damaged, and {outcome}: {damage.cause}", CRITICAL
        )
        node = self._store.tables[GPU_NODE_KIND].get(ObjectKey(node_name)) or GpuNode(
            metadata=ObjectMeta(name=node_name)
        )
        await self._add(node, draft, is_observation=True)

    async def _add(self, obj: Gpu | GpuNode, draft: EventDraft, *, is_observation: bool = False) -> None:
        key = self._key_for(obj, draft)
        change = self._recording(key, obj, draft)
        await self._store.write(EVENT_KIND, key, change, limited=False, is_observation=is_observation)

    def _follow_up(self, transaction: Transaction, table: Table, change: history.Event, writer: str) -> None:
        if table.kind not in (GPU_KIND, GPU_NODE_KIND, AUXILIARY_DEVICE_KIND, NIC_KIND):
            return
        new = table.kind.message.FromString(change.data)
        old = table.kind.message.FromString(change.previous or b"")
        is_plain_data = table.kind is GPU_KIND and not new.status.discovered
        if is_plain_data and not old.status.discovered:
            return
        if change.deleted or is_plain_data:
            found = [EventDraft("Removed", "it is no longer one of the node's", INFO, writer)]
        elif table.kind is GPU_KIND:
            found = [] if old.status.discovered else list(drafts.of_new_gpu(new, self._earlier_gpus()))
            found += drafts.of_gpu(old.status, new.status, writer)
        elif table.kind is NIC_KIND:
            found = list(drafts.of_nic(old.status, new.status))
        elif change.previous is None:
            found = []  # The first report is from before the kubelet has been asked, and shows no trouble.
        elif table.kind is GPU_NODE_KIND:
            found = list(drafts.of_node(old.status, new.status, writer))
        else:
            found = list(drafts.of_auxiliary(old.status, new.status))
        for draft in found:
            if draft.reason in ("Recovered", "Cleared", "Rebooted"):
                self._end_series_of_xids(new)
            if draft.times or self._series_key(new, draft) in self._series:
                key = self._key_for(new, draft)
                transaction.stage(self._events, key, self._recording(key, new, draft), limited=False)
                if draft is found[-1] and table.kind is GPU_KIND and health_of(old) != health_of(new):
                    self._logged_as_health[key] = None

    def _earlier_gpus(self) -> dict[str, Hardware]:
        """Returns the GPUs that the node has or had, by UUID, with the most recent last."""
        removed = {each.uuid: each.hardware for each in stored_node_status(self._store).removed_gpus}
        stored = map(Gpu.FromString, self._store.tables[GPU_KIND].objects.values())
        return removed | {gpu.spec.uuid: gpu.status.hardware for gpu in stored if gpu.status.discovered}

    def _series_key(self, obj: Any, draft: EventDraft) -> tuple[object, ...]:
        """Returns what makes two drafts repeats. An Xid's message is left out, since its line differs each time."""
        identity = draft._replace(times=0, time=None, message="" if draft.xid else draft.message)
        return obj.metadata.name, bool(draft.xid), identity

    def _end_series_of_xids(self, gpu: Any) -> None:
        for series_key in [each for each in self._series if each[:2] == (gpu.metadata.name, True)]:
            del self._series[series_key]

    def _key_for(self, obj: Any, draft: EventDraft) -> ObjectKey:
        series_key = self._series_key(obj, draft)
        now = self._clock.monotonic()
        series = self._series.get(series_key)
        if series is None or now - series.time > REPEAT_SECONDS:
            series = self._series[series_key] = _Series(self._new_key(draft), now)
        elif not (draft.xid or draft.origin in (Origin.NOTE, Origin.REPORT)) and series.length < KEPT_APART:
            series.key = self._new_key(draft)
            series.length = series.length + 1
        series.time = now
        return series.key

    def _new_key(self, draft: EventDraft) -> ObjectKey:
        self._last_number += 1
        return ObjectKey(f"{draft.origin}-{self._last_number:012}")

    def _recording(self, key: ObjectKey, obj: Any, draft: EventDraft) -> Change:
        now = self._clock.now()

        def change(event: Event | None) -> Event:
            if event is None:
                event = Event(
                    object_kind=obj.DESCRIPTOR.name,
                    object_name=obj.metadata.name,
                    severity=draft.severity,
                    reason=draft.reason[:MAX_REASON_LENGTH],
                    writer=draft.writer,
                    condition=draft.condition,
                    xid=draft.xid,
                    report=JobReport.FromString(draft.report) if draft.report else None,
                )
                give_identity(event, key, now)
                event.first_time.FromDatetime(draft.time or now)
            event.time.FromDatetime(draft.time or now)
            event.count = max(event.count + draft.times, 1)
            event.message = cut_to_bytes(draft.message, MAX_MESSAGE_BYTES)
            event.ready = drafts.readiness_of(obj)
            if isinstance(obj, Gpu):
                event.serial = obj.status.hardware.serial
                hit = pods_on(obj.status) if draft.xid or draft.severity == CRITICAL else []
                event.pods[:] = list(dict.fromkeys([*event.pods, *hit]))[:_NAMED_PODS]
            return event

        return change

    def _log(self, change: history.Event) -> None:
        """Logs each new Event, except a change of health, which was logged without waiting for the disk."""
        if change.key in self._logged_as_health:
            del self._logged_as_health[change.key]
        elif change.previous is None:
            event = Event.FromString(change.data)
            fields = {"gpu": event.object_name} if event.object_kind == GPU_KIND.name else {}
            log.log(
                logging.INFO if event.severity == INFO else logging.WARNING,
                "%s %s: %s, by %s: %s",
                *(event.object_kind, event.object_name, event.reason, event.writer, event.message),
                extra=fields | {"ready": event.ready, "reason": event.reason},
            )


def _signature(holder: Allocation) -> str:
    if holder.pod:
        return f"pod {holder.namespace}/{holder.pod}"
    return f"claim {holder.claim}" if holder.claim else f"pod {holder.pod_uid or 'that is starting'}"
