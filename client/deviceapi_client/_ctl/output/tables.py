"""Formats objects as table rows. Control codes in text that clients wrote are escaped."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import click

from deviceapi.conditions import find_condition
from deviceapi.health import health_of
from deviceapi.internal.fleet.mirror_fields import ready_of
from deviceapi.internal.fleet.summaries import action_of, failing_checks, holders_of, is_mirrored, reason_of, some
from deviceapi.internal.runtime.text import printable, printable_json
from deviceapi.manifests import to_manifest
from deviceapi.objects import Object
from deviceapi.v1alpha1 import AuxiliaryDevice, Condition, Event, Gpu, GpuNode, Nic

_COLOURS = {"True": "green", "ok": "green", "False": "red", "FAIL": "red", "Unknown": "yellow", "warn": "yellow"}
_REASON_WIDTH = 60


class Table:
    """Prints aligned rows. Columns only ever widen, so that a watch's rows stay aligned with earlier ones."""

    def __init__(self, indent: str = "") -> None:
        self._indent = indent
        self._widths: dict[int, int] = {}

    def show(self, rows: Sequence[Sequence[object]]) -> None:
        texts = [[printable(str(cell)) or "-" for cell in row] for row in rows]
        for row in texts:
            for column, text in enumerate(row):
                self._widths[column] = max(self._widths.get(column, 0), len(text))
        for row in texts:
            cells = (_coloured(text) + " " * (self._widths[column] - len(text)) for column, text in enumerate(row))
            click.echo(self._indent + "  ".join(cells).rstrip())  # click drops the colour unless this is a terminal.


def _coloured(text: str) -> str:
    return click.style(text, fg=_COLOURS[text]) if text in _COLOURS and not os.environ.get("NO_COLOR") else text


def age(time: datetime | None) -> str:
    if time is None:
        return ""
    elapsed = max(int((datetime.now(UTC) - time).total_seconds()), 0)
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "m")):
        if elapsed >= 2 * size:
            return f"{elapsed // size}{unit}"
    return f"{elapsed}s"


def in_display_order(objects: Sequence[Any]) -> list[Any]:
    """Sorts discovered GPUs first, by node and index, and events by when they last happened."""
    if objects and isinstance(objects[0], Event):
        return sorted(objects, key=lambda event: int(event.metadata.resource_version))

    def sort_key(obj: Any) -> tuple[bool, str, int]:
        if isinstance(obj, Gpu) and obj.status.discovered:
            node = obj.status.hardware.node_name if is_mirrored(obj) else ""
            return False, node, obj.status.hardware.index
        return True, "", 0

    return sorted(objects, key=sort_key)


def row_of(obj: Any, *, wide: bool) -> dict[str, object]:
    if isinstance(obj, Gpu):
        return _gpu_row(obj, wide)
    if isinstance(obj, Event):
        return event_row(obj, wide=wide)
    row: dict[str, object] = {"NAMESPACE": obj.metadata.namespace} if obj._kind.namespaced else {}
    row["NAME"] = obj.metadata.name
    ready = (find_condition(obj, "Ready") if obj._kind.has_conditions else None) or Condition()
    if isinstance(obj, GpuNode):
        failing = [check for check in obj.status.conditions if check.status != "True" and check is not ready]
        resources = [f"{offer.name}={offer.healthy}/{offer.devices}" for offer in obj.status.resources]
        return row | {
            "READY": ready.status,
            "HEALTH": health_of(obj),
            "GPUS": obj.status.gpu_count.served,
            "OFFERED": obj.status.gpu_count.offered,
            "RESOURCES": ",".join(resources) if wide else some(resources),
            "FAILING": "; ".join(dict.fromkeys(check.message for check in failing)) if wide else failing_checks(obj),
        }
    if isinstance(obj, Nic):
        return row | _nic_columns(obj, ready, wide)
    if isinstance(obj, AuxiliaryDevice):
        nodes = obj.status.device_nodes
        return row | {
            "ENABLED": obj.spec.resource_name or ("yes" if obj.spec.enabled else "no"),
            "READY": ready.status,
            "DETAIL": ready.message or (" ".join(nodes) if wide else some(nodes)),
        }
    if obj._kind.columns:
        row |= _marked_columns(obj)
    return row | {
        "READY": "<deleting>" if obj.metadata.deletion_timestamp else ready_of(obj._kind, obj),
        "AGE": age(obj.metadata.creation_timestamp),
    }


def _marked_columns(obj: Object) -> dict[str, object]:
    """Returns the columns that `+genclient:column` asks for, as kubectl shows them."""
    manifest = to_manifest(obj)
    columns: dict[str, object] = {}
    for heading, path in obj._kind.columns:
        value: Any = manifest
        for name in path.removeprefix(".").split("."):
            value = value.get(name, "") if isinstance(value, dict) else ""
        columns[heading.upper()] = value if isinstance(value, str) else printable_json(value)
    return columns


def event_row(event: Event, *, wide: bool) -> dict[str, object]:
    node, dot, uuid = event.object_name.rpartition(".")
    name = event.object_name if wide or event.object_kind != "Gpu" else f"{node}{dot}{uuid[:12]}"
    return {
        "TIME": f"{event.time:%Y-%m-%dT%H:%M:%SZ}",
        "OBJECT": f"{event.object_kind.lower()}/{name}",
        "SEVERITY": event.severity,
        "REASON": event.reason,
        "COUNT": event.count,
        "READY": event.ready,
        "WRITER": event.writer,
        **({"SERIAL": event.serial, "PODS": ",".join(event.pods)} if wide else {}),
        "MESSAGE": event.message,
    }


def _gpu_row(gpu: Gpu, wide: bool) -> dict[str, object]:
    status = gpu.status
    hardware = gpu.status.hardware
    ready = find_condition(gpu, "Ready") or Condition()
    why = reason_of(gpu)
    pods = holders_of(gpu)
    row: dict[str, object] = {"NODE": hardware.node_name} if is_mirrored(gpu) else {}
    row |= {
        "INDEX": hardware.index if status.discovered else "",
        "NAME": gpu.spec.uuid if is_mirrored(gpu) else gpu.metadata.name,
        "READY": ready.status,
        "SINCE": age(ready.last_transition_time),
        "HOLDERS": ",".join(pods) if wide else some(pods),
        "ACTION": action_of(gpu),
    }
    if wide:
        row |= {
            "PRODUCT": hardware.product_name,
            "MEMORY": f"{hardware.memory_bytes >> 20}Mi" if hardware.memory_bytes else "",
            "PCI": hardware.pci_address,
            "NUMA": "" if hardware.numa_node is None else hardware.numa_node,
            "MIG": len(hardware.mig_devices) or "",
            "XIDS": ",".join(f"{record.code}x{record.count}" for record in status.xids),
        }
    return row | {"REASON": why if wide or len(why) <= _REASON_WIDTH else f"{why[: _REASON_WIDTH - 3]}..."}


def _nic_columns(nic: Nic, ready: Condition, wide: bool) -> dict[str, object]:
    status = nic.status
    near = status.near_gpus if wide else [uuid[:12] for uuid in status.near_gpus]
    return {
        "DEVICE": status.device,
        "ROLE": status.role,
        "LINK": status.link_layer,
        "STATE": status.state,
        "GBPS": f"{status.rate_gbps:g}" if status.rate_gbps else "",
        "GPUS": ",".join(near) if wide else some(near),
        "READY": ready.status,
        "REASON": ready.message if wide else ",".join(problem.reason for problem in status.problems) or ready.message,
    }


def reference(obj: Object) -> str:
    return f"{obj._kind.name.lower()}/{obj.metadata.name}"
