"""Reads and records GPUs' events as Kubernetes Events, which last about an hour."""

import contextlib
import json
from typing import Any

from deviceapi.errors import AlreadyExists, Conflict, NotFound
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.codec.event_notes import INFO
from deviceapi.internal.codec.names import check_name
from deviceapi.internal.codec.quick_json import read_message
from deviceapi.internal.fleet.mirror_fields import ready_of
from deviceapi.internal.fleet.mirrors import EVENT_DETAILS, EVENTS_PATH, event_name
from deviceapi.internal.runtime.backoff import retry_on_conflict
from deviceapi.selectors import Selector
from deviceapi.wire.device_v1alpha1 import GPU_KIND, Event, EventNote, Gpu

_ATTEMPTS = 10


async def list_events(cluster: Cluster, selector: Selector, timeout: float | None) -> tuple[str, list[Any]]:
    """Returns the list's resource version and the events, as wire messages."""
    fields = [f"involvedObject.apiVersion={GPU_KIND.api_version}"]
    version = ""
    found = []
    name = selector.equalities.get("objectName")
    if name and selector.equalities.get("objectKind") == GPU_KIND.name:
        check_name(name, "objectName")
        fields.append(f"involvedObject.name={name}")
    async for page in cluster.pages(EVENTS_PATH, {"fieldSelector": ",".join(fields)}, timeout):
        version = page["metadata"]["resourceVersion"]
        for document in page["items"]:
            metadata = {key: document["metadata"][key] for key in ("name", "uid", "resourceVersion")}
            # Another program's Event has no details, and anyone may write anything into an annotation.
            with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError):
                details = json.loads(document["metadata"]["annotations"][EVENT_DETAILS])
                found.append(read_message(Event, details | {"metadata": metadata}))
    return version, found


async def record_event(cluster: Cluster, gpu: Gpu, note: EventNote, writer: str, timeout: float | None) -> None:
    """Creates an Event of the GPU's mirror, or counts a repeat of one. It works while the GPU's node is silent, too."""
    severity = note.severity or INFO
    about = {"apiVersion": GPU_KIND.api_version, "kind": GPU_KIND.name, "name": gpu.metadata.name}
    name = event_name(gpu.metadata.name, repr((gpu.metadata.uid, note.reason, note.message, severity, writer)))

    async def write() -> None:
        # It lists, since the roles for people have that right anyway.
        listed = await cluster.get(EVENTS_PATH, {"fieldSelector": f"metadata.name={name}"}, timeout)
        earlier: Document = next(iter(listed["items"]), {})
        now = f"{cluster.now():%Y-%m-%dT%H:%M:%SZ}"
        first_time = earlier.get("firstTimestamp") or now
        count = earlier.get("count", 0) + 1
        details = {
            "objectKind": GPU_KIND.name,
            "objectName": gpu.metadata.name,
            "time": now,
            "firstTime": first_time,
            "count": count,
            "severity": severity,
            "reason": note.reason,
            "message": note.message,
            "writer": writer,
            "ready": ready_of(GPU_KIND, gpu),
        }
        metadata = {"name": name, "annotations": {EVENT_DETAILS: json.dumps(details)}}
        document = {
            "metadata": metadata,
            "involvedObject": about | {"uid": gpu.metadata.uid},
            "type": "Normal" if severity == INFO else "Warning",
            "reason": note.reason,
            "message": note.message,
            "source": {"component": writer},
            "firstTimestamp": first_time,
            "lastTimestamp": now,
            "count": count,
        }
        try:
            if earlier:
                metadata["resourceVersion"] = earlier["metadata"]["resourceVersion"]
                await cluster.patch(f"{EVENTS_PATH}/{name}", document)
            else:
                await cluster.request("POST", EVENTS_PATH, document, timeout=timeout)
        except (AlreadyExists, NotFound) as error:  # Another writer was first, or the Event has just expired.
            raise Conflict(str(error)) from None

    await retry_on_conflict(write, attempts=_ATTEMPTS)
