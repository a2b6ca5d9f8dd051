"""Says what must outlive a damaged database, and holds the GPUs when that cannot be recovered.

The hold is a named cordon, so it evicts nobody, and every tool and earlier release knows it. GPUs whose objects are
lost get it when they are discovered. Until then, an annotation of the GpuNode remembers that they must.
"""

import contextlib

from google.protobuf.message import DecodeError

from deviceapi.clock import Clock
from deviceapi.errors import NotFound, Unavailable
from deviceapi.health import gpu_findings, node_findings
from deviceapi.internal.codec.names import name_from
from deviceapi.internal.vocabulary import LOST_STATE_CORDON, OUR_PREFIX, SERVER_CONDITIONS, SERVER_WRITER, cordon_type
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import (
    GPU_KIND,
    GPU_NODE_KIND,
    NIC_KIND,
    Condition,
    Gpu,
    GpuNode,
    GpuStatus,
    Nic,
    NicHistory,
)
from deviceapi_server.api import conditions
from deviceapi_server.api.objects import Objects, give_identity
from deviceapi_server.node.health.readiness import set_conditions
from deviceapi_server.store.disk import Row
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Trigger

ANNOTATION = f"{OUR_PREFIX}state-lost"
_TYPE = cordon_type(LOST_STATE_CORDON)
_RELEASE_ALL = f"device-ctl clear --all --condition {_TYPE}"
_CAUSE_LENGTH = 200
_RETRY_SECONDS = 1.0


def verdict_of(row: Row) -> object | None:
    """Returns what keeps a discovered GPU or the node out of service, or what a port is judged by. Otherwise None."""
    # A salvaged row may not decode, or may hold a time that is out of range.
    with contextlib.suppress(DecodeError, ValueError, OverflowError):
        if row.resource == GPU_NODE_KIND.resource:
            node = GpuNode.FromString(row.data or b"")
            holds = [finding for finding in node_findings(node.status) if finding.is_out_of_service]
            return node.status.boot_id, _encoded_faults(node), holds, ANNOTATION in node.metadata.annotations
        if row.resource == GPU_KIND.resource and (gpu := Gpu.FromString(row.data or b"")).status.discovered:
            found = [finding for finding in gpu_findings(gpu.status) if finding.is_out_of_service]
            releases = [release.SerializeToString() for release in gpu.status.releases]
            # Repair counts its attempts in an annotation, and those must stay bounded.
            ours = {key: value for key, value in gpu.metadata.annotations.items() if key.startswith(OUR_PREFIX)}
            return gpu.status.boot_id, found, releases, list(gpu.status.monotonic_unwatched_times), ours
        if row.resource == NIC_KIND.resource:
            return _baseline_of(Nic.FromString(row.data or b"").status.history)
    return None


def _baseline_of(history: NicHistory) -> object:
    """Without these, a port that is down, slow or gone would pass for one that has always been so."""
    best = history.has_been_up, history.best_rate_gbps, history.best_pcie_width
    return best, history.is_fabric, history.accepted, history.firmware_line


def _encoded_faults(node: GpuNode) -> list[bytes]:
    return [fault.SerializeToString() for fault in node.status.faults]


def hold_rows(rows: list[Row], cause: str, *, node_name: str, clock: Clock) -> list[Row]:
    """Returns the salvaged rows with every discovered GPU cordoned, and the GpuNode annotated."""
    held = []
    node = GpuNode()
    for row in rows:
        if row.resource == GPU_NODE_KIND.resource:
            node = GpuNode.FromString(row.data or b"")
        elif row.resource == GPU_KIND.resource and (gpu := Gpu.FromString(row.data or b"")).status.discovered:
            conditions.put(gpu.status.conditions, _cordon())
            _sum_up_again(gpu.status, clock)
            held.append(row._replace(data=gpu.SerializeToString(deterministic=True)))
        else:
            held.append(row)
    key = ObjectKey(name_from(node_name))
    if node.metadata.name != key.name:
        give_identity(node, key, clock.now())
    node.metadata.annotations[ANNOTATION] = cause[:_CAUSE_LENGTH]
    return [*held, Row(GPU_NODE_KIND.resource, key, node.SerializeToString(deterministic=True))]


def _sum_up_again(status: GpuStatus, clock: Clock) -> None:
    before = GpuStatus(conditions=status.conditions).conditions
    servers = [condition for condition in before if condition.type in SERVER_CONDITIONS]
    set_conditions(status, servers, before)
    conditions.stamp((), status.conditions, clock.now())


def _cordon() -> Condition:
    message = (
        "the server's database was damaged, so a fault or a cordon of this GPU may be forgotten. "
        f"Cordon again any GPU that should stay out, and then run on the node: {_RELEASE_ALL}"
    )
    return Condition(type=_TYPE, status="False", reason="DatabaseDamaged", message=message, writer=SERVER_WRITER)


class LostStateHold(Part):
    """Cordons each GPU that is discovered after a loss, until an operator has released all that were held."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._gpus = Objects(GPU_KIND, store, clock, trusted=True)
        self._nodes = Objects(GPU_NODE_KIND, store, clock, trusted=True)
        causes = (node.metadata.annotations.get(ANNOTATION) for node in self._nodes.list())
        self._cause: str | None = next((cause for cause in causes if cause is not None), None)
        self._trigger = Trigger()
        self._gpus.subscribe(lambda _: self._trigger.fire() if self._cause is not None else None)

    def apply_to(self, gpu: Gpu) -> None:
        """Takes an object into which a GPU's record is about to be written."""
        if self._cause is not None and not gpu.status.discovered:
            conditions.put(gpu.status.conditions, _cordon())

    def problems(self) -> dict[str, str]:
        if self._cause is None or self._are_all_released():
            return {}
        return {
            "database": f"it was damaged ({self._cause}), and faults or cordons may be forgotten, so GPUs are held. "
            f"Cordon again any that should stay out, and then run on the node: {_RELEASE_ALL}"
        }

    async def run(self) -> None:
        while self._cause is not None:
            await self._trigger.wait(_RETRY_SECONDS)
            if self._are_all_released():
                with contextlib.suppress(Unavailable, NotFound):
                    for key in list(self._nodes.keys()):
                        await self._nodes.modify(key, _remove_annotation)
                    self._cause = None

    def _are_all_released(self) -> bool:
        discovered = [gpu for gpu in self._gpus.list() if gpu.status.discovered]
        return bool(discovered) and not any(conditions.find(gpu.status.conditions, _TYPE) for gpu in discovered)


def _remove_annotation(node: GpuNode) -> None:
    node.metadata.annotations.pop(ANNOTATION, None)
