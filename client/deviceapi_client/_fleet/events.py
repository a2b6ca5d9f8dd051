"""Rebuilds nodes' own events from the Kubernetes Events that agents have sent, which last about an hour."""

import contextlib
import json
from typing import Any

from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.codec.names import check_name
from deviceapi.internal.codec.quick_json import read_message
from deviceapi.internal.fleet.mirrors import EVENT_DETAILS, EVENT_SOURCE, EVENTS_PATH
from deviceapi.selectors import Selector
from deviceapi.wire.device_v1alpha1 import GPU_KIND, Event


async def list_events(cluster: Cluster, selector: Selector, timeout: float | None) -> tuple[str, list[Any]]:
    """Returns the list's resource version and the events, as wire messages."""
    fields = [f"source={EVENT_SOURCE}"]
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
            # A Node's copy of a GPU's event has no details, and anyone may write anything into an annotation.
            with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError):
                details = json.loads(document["metadata"]["annotations"][EVENT_DETAILS])
                found.append(read_message(Event, details | {"metadata": metadata}))
    return version, found
