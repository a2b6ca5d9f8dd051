"""The Node's labels that pause its monitors, and the patches that change them.

The GPU Operator runs each component on the nodes where its `nvidia.com/gpu.deploy.*` label is `true`, and leaves any
other value as it is. So NVIDIA's MIG manager and driver manager stop a component by writing `paused-for-...` there.
We do the same, with a value of our own. Only `true` is replaced, and only our value is put back, so a component that
is off or that another program has paused stays so.

The admission policy in deploy/fleet/rights.yaml allows exactly these changes. They go to the Node's status
subresource, as the kubelet's labels do. The agent may always write that, so it can end a pause once repair is off.
"""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.driver_upgrades import OUR_PAUSE

PAUSED = OUR_PAUSE
PAUSED_UNTIL = "device.nvidia.com/paused-for-gpu-reset"
"""This label is there during a pause, and holds its deadline. Any DaemonSet can keep off the nodes that have it."""

_PREFIX = "nvidia.com/gpu.deploy."
MONITORS = frozenset(_PREFIX + name for name in ("dcgm", "dcgm-dra", "dcgm-exporter", "dcgm-exporter-dra", "nvsm"))
"""These keep every GPU open. They are paused even if they are down just now, since they may be back at any moment."""
FEATURE_DISCOVERY = _PREFIX + "gpu-feature-discovery"
"""It is paused only if it is seen to have the GPU open. The labels that place other pods would go with it."""

_TIME_FORMAT = "%Y%m%dT%H%M%SZ"


def labels_of(node: Document) -> Mapping[str, str]:
    labels: dict[str, str] = node["metadata"].get("labels", {})
    return labels


def pausable(labels: Mapping[str, str], keys: Iterable[str]) -> set[str]:
    """Returns the keys whose component is on, or already paused by us."""
    return {key for key in keys if labels.get(key) in ("true", PAUSED)}


def deadline_in(labels: Mapping[str, str]) -> datetime | None:
    try:
        return datetime.strptime(labels.get(PAUSED_UNTIL, ""), _TIME_FORMAT).replace(tzinfo=UTC)
    except ValueError:
        return None


def pausing_patch(labels: Mapping[str, str], keys: Iterable[str], until: datetime) -> list[Document]:
    """Returns the JSON patch that pauses these components. The same write records the deadline."""
    return _patch(labels, dict.fromkeys(sorted(keys), PAUSED) | {PAUSED_UNTIL: until.strftime(_TIME_FORMAT)})


def resuming_patch(labels: Mapping[str, str]) -> list[Document]:
    """Returns the JSON patch that ends our pause, which is empty if there is none.

    The driver manager appends its own value to ours, and later writes ours back. So this goes by the values alone.
    """
    paused = sorted(key for key in MONITORS | {FEATURE_DISCOVERY} if labels.get(key) == PAUSED)
    return _patch(labels, {**dict.fromkeys(paused, "true"), PAUSED_UNTIL: None})


def _patch(labels: Mapping[str, str], wanted: Mapping[str, str | None]) -> list[Document]:
    """The patch fails as a whole if another program has changed one of these labels since they were read."""
    patch: list[Document] = []
    for key, value in wanted.items():
        if labels.get(key) == value:
            continue
        path = f"/metadata/labels/{key.replace('/', '~1')}"
        if key in labels:
            patch.append({"op": "test", "path": path, "value": labels[key]})
        patch.append({"op": "remove", "path": path} if value is None else {"op": "add", "path": path, "value": value})
    return patch
