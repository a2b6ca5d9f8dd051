"""Keeps the `GpuNode` object up to date: the node's faults, the server's checks, and what it counts and offers."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.errors import NotFound, Unavailable
from deviceapi.health import Source, node_findings
from deviceapi.internal.codec.names import name_from
from deviceapi.internal.vocabulary import ADVISORY, READY
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import (
    GPU_NODE_KIND,
    Condition,
    GpuCount,
    GpuNode,
    GpuNodeStatus,
    KernelLogMark,
    KernelLogPosition,
    OfferedResource,
    PreparedClaim,
)
from deviceapi_server.api import conditions
from deviceapi_server.api.objects import Objects
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.node_conditions import clients_conditions
from deviceapi_server.node.model.publisher import Publisher
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part, Statistic
from deviceapi_server.system.triggers import Trigger

# The server's parts do not announce when a problem comes or goes, so they are polled.
POLL_SECONDS = 1.0
# A write of the GpuNode takes the Gpus' with it, and a new fault's must first wait for the kernel's line.
_AFTER_A_VERDICT_SECONDS = 0.1


class _Check(NamedTuple):
    condition: str
    reason: str
    makes_unready: bool
    is_advisory: bool = False
    """Whether its cause may be intended, so that `doctor` only warns."""


# Some checks leave the pod ready: the server then serves as well as it can, and an unready pod only holds up rollouts.
CHECKS = {
    "store": _Check("StoreReady", "DiskFailing", makes_unready=True),
    "database": _Check("DatabaseReady", "DatabaseDamaged", makes_unready=False),
    "sockets": _Check("SocketsReady", "SocketGone", makes_unready=True),
    "pod-sockets": _Check("PodSocketsReady", "CannotListen", makes_unready=False),
    "driver": _Check("DriverReady", "DriverUnavailable", makes_unready=True),
    "count": _Check("GpuCountReady", "GpusUnaccountedFor", makes_unready=True),
    "cdi": _Check("CDIReady", "SpecUnusable", makes_unready=True),
    "cdi-hook": _Check("CDIHookReady", "HostNotVisible", makes_unready=False),
    "kubelet": _Check("KubeletReady", "NotRegistered", makes_unready=True),
    "slices": _Check("SlicesReady", "SlicesNotCurrent", makes_unready=False),
    "offers": _Check("OffersReady", "GpusNotOffered", makes_unready=False),
    "gates": _Check("GatesReady", "GateNotOpened", makes_unready=False),
    "handover": _Check("HandoverReady", "KubeletNeedsRestart", makes_unready=False),
    "mig": _Check("MigMonitorReady", "NoMigRights", makes_unready=False),
    "kernel-log": _Check("KernelLogReady", "Unreadable", makes_unready=False),
    "nvswitch": _Check("NvSwitchReady", "FatalSxid", makes_unready=False),
    "nvswitch-firmware": _Check("NvSwitchFirmwareReady", "ProcessorFailed", makes_unready=False),
    "nics": _Check("NicsReady", "BadPorts", makes_unready=False, is_advisory=True),
    "kinds": _Check("KindsReady", "DescriptorRejected", makes_unready=False),
    "configuration": _Check("ConfigurationReady", "Rejected", makes_unready=False),
    "device-nodes": _Check("DeviceNodesReady", "DeviceNodesMissing", makes_unready=False),
    "claims": _Check("ClaimsReady", "ClaimSpecUnusable", makes_unready=False),
    "time-slices": _Check("TimeSlicesReady", "IntervalNotSet", makes_unready=False),
    "objects": _Check("ObjectsReady", "WriteRefused", makes_unready=False),
    "descriptors": _Check("FileDescriptorsReady", "OutOfFileDescriptors", makes_unready=False),
    "holders": _Check("HoldersReady", "HoldersUnknown", makes_unready=False, is_advisory=True),
    "settings": _Check("SettingsReady", "SettingsIgnored", makes_unready=False, is_advisory=True),
    "fallback": _Check("FallbackReady", "ConfigNotSaved", makes_unready=False, is_advisory=True),
}


def unready_checks(problems: Mapping[str, str]) -> list[str]:
    return [name for name, problem in problems.items() if problem and CHECKS[name].makes_unready]


class Offered(NamedTuple):
    """What the device plugin or the DRA driver offers to the kubelet now."""

    resources: Sequence[OfferedResource] = ()
    gpu_uuids: Collection[str] = ()
    claims: Sequence[PreparedClaim] = ()
    time_slice_intervals: Mapping[str, str] = {}


class NodeReport(Part):
    """Builds the one GpuNode's status from the server's parts, and writes it only when it changes."""

    def __init__(
        self,
        name: str,
        store: Store,
        publisher: Publisher,
        inventory: Inventory,
        clock: Clock,
        *,
        problems: Callable[[], Mapping[str, str]],
        offered: Callable[[], Offered],
        kernel_log_mark: Callable[[], KernelLogMark | None],
        labels: Callable[[], Mapping[str, str]],
    ) -> None:
        self._labels = labels
        self._name = name
        self._publisher = publisher
        self._inventory = inventory
        self._key = ObjectKey(name_from(name))  # --node-name need not be a valid name.
        self._problems = problems
        self._offered = offered
        self._kernel_log_mark = kernel_log_mark
        self._objects = Objects(GPU_NODE_KIND, store, clock, trusted=True)
        self._published: GpuNodeStatus | None = None
        self.trigger = Trigger()
        inventory.subscribe(lambda *_: self.trigger.timer.start(_AFTER_A_VERDICT_SECONDS))

    def status(self) -> GpuNodeStatus:
        problems = self._problems()
        offered = self._offered()
        count = GpuCount(served=len(self._inventory.records), offered=len(offered.gpu_uuids))
        if census := self._inventory.census:
            count.nvml = census.listed_by_nvml
            if census.on_the_bus is not None:
                count.pci_bus = len(census.on_the_bus)
        status = GpuNodeStatus(
            conditions=[*_conditions(problems), *self._inventory.node_conditions],
            gpu_count=count,
            resources=offered.resources,
            claims=offered.claims,
            time_slice_intervals=offered.time_slice_intervals,
            labels=self._labels(),
            kernel_log_mark=self._kernel_log_mark(),
        )
        status.MergeFrom(self._inventory.node_record.status())
        if status.kernel_log_mark.HasField("number"):
            next_line = status.kernel_log_mark.number + 1
            status.kernel_log.CopyFrom(KernelLogPosition(boot_id=status.boot_id, next_line=next_line))
        self._inventory.sum_up_node(status)
        return status

    def statistics(self) -> Iterator[Statistic]:
        yield Statistic(
            "check_ok",
            "Whether a check of the server passes",
            ("node", "check"),
            {(self._name, check): not problem for check, problem in self._problems().items()},
        )
        status = self.status()
        yield Statistic("node_health", "1 for the node's health", ("node", "health"), {(self._name, status.health): 1})
        yield Statistic(
            "node_cordoned",
            "Whether the whole node is cordoned, as for maintenance",
            ("node",),
            {(self._name,): any(finding.source is Source.CORDON for finding in node_findings(status))},
        )
        count = status.gpu_count
        accounts = {"served": count.served, "offered": count.offered}
        accounts |= {field.name: value for field, value in count.ListFields()}
        yield Statistic(
            "gpus",
            "GPUs, by each account",
            ("node", "account"),
            {(self._name, name): n for name, n in accounts.items()},
        )

    async def run(self) -> None:
        while True:
            await self.trigger.wait(POLL_SECONDS)
            self.publish()
            for other in self._objects.keys() - {self._key}:  # These are from before the node was renamed.
                with contextlib.suppress(Unavailable, NotFound):
                    await self._publisher.flush()  # The new object must have the clients' conditions first.
                    await self._objects.delete(other)

    def publish(self) -> None:
        status = self.status()
        if status != self._published:
            self._published = status
            self._publisher.publish(self._objects, self._key.name, self._write_into)

    def _write_into(self, node: GpuNode) -> None:
        assert self._published is not None
        status = GpuNodeStatus()
        status.CopyFrom(self._published)
        # A client may have written since, unless the object is new or an earlier release wrote it last.
        if node.status.health:
            conditions.remove(status.conditions, *(each.type for each in clients_conditions(status)))
            status.conditions.extend(clients_conditions(node.status))
            status.requests.extend(node.status.requests)
            self._inventory.sum_up_node(status)
        node.status.CopyFrom(status)


def _conditions(problems: Mapping[str, str]) -> Iterator[Condition]:
    if failing := unready_checks(problems):
        message = "; ".join(f"{name}: {problems[name]}" for name in failing)
        yield Condition(type=READY, status="False", reason=CHECKS[failing[0]].reason, message=message)
    else:
        yield Condition(type=READY, status="True", reason="Serving")
    for name, check in CHECKS.items():
        if name in problems:
            status, reason = ("False", check.reason) if problems[name] else ("True", "Passed")
            type = f"device.nvidia.com/{check.condition}"
            detail = ADVISORY if check.is_advisory and problems[name] else ""
            yield Condition(type=type, status=status, reason=reason, detail=detail, message=problems[name])
