"""The `GpuNode`: the server's checks, its count of the GPUs, and what it offers."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.errors import NotFound, Unavailable
from deviceapi.internal.codec.names import name_from
from deviceapi.internal.vocabulary import READY
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import (
    GPU_NODE_KIND,
    Condition,
    GpuCount,
    GpuNode,
    GpuNodeStatus,
    OfferedResource,
    PreparedClaim,
)
from deviceapi_server.api.objects import Objects
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.publisher import Publisher
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part, Statistic
from deviceapi_server.system.triggers import Trigger

# The parts tell nobody when a problem comes or goes.
POLL_SECONDS = 1.0


class _Check(NamedTuple):
    condition: str
    reason: str
    makes_unready: bool


# Those that leave the pod ready are of a node that serves as well as it can. Unready, it would only hold up rollouts.
CHECKS = {
    "store": _Check("StoreReady", "DiskFailing", makes_unready=True),
    "sockets": _Check("SocketsReady", "SocketGone", makes_unready=True),
    "driver": _Check("DriverReady", "DriverUnavailable", makes_unready=True),
    "count": _Check("GpuCountReady", "GpusUnaccountedFor", makes_unready=True),
    "cdi": _Check("CDIReady", "SpecUnusable", makes_unready=True),
    "kubelet": _Check("KubeletReady", "NotRegistered", makes_unready=True),
    "slices": _Check("SlicesReady", "SlicesNotCurrent", makes_unready=False),
    "offers": _Check("OffersReady", "GpusNotOffered", makes_unready=False),
    "handover": _Check("HandoverReady", "KubeletNeedsRestart", makes_unready=False),
    "mig": _Check("MigMonitorReady", "NoMigRights", makes_unready=False),
    "kernel-log": _Check("KernelLogReady", "Unreadable", makes_unready=False),
    "nvswitch": _Check("NvSwitchReady", "FatalSxid", makes_unready=False),
    "kinds": _Check("KindsReady", "DescriptorRejected", makes_unready=False),
    "configuration": _Check("ConfigurationReady", "Rejected", makes_unready=False),
}


def unready_checks(problems: Mapping[str, str]) -> list[str]:
    return [name for name, problem in problems.items() if problem and CHECKS[name].makes_unready]


def stored_status(store: Store) -> GpuNodeStatus:
    """Under whichever name the node had."""
    table = store.tables[GPU_NODE_KIND]
    return GpuNode.FromString(next(reversed(table.objects.values()), b"")).status


class Offered(NamedTuple):
    resources: Sequence[OfferedResource] = ()
    gpu_uuids: Collection[str] = ()
    claims: Sequence[PreparedClaim] = ()


class NodeReport(Part):
    """Keeps the one GpuNode true, and writes it only when it changes."""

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
        from_the_log: Callable[[], GpuNodeStatus],
        labels: Callable[[], Mapping[str, str]],
    ) -> None:
        self._labels = labels
        self._name = name
        self._publisher = publisher
        self._inventory = inventory
        self._key = ObjectKey(name_from(name))  # --node-name need not be a valid name.
        self._problems = problems
        self._offered = offered
        self._from_the_log = from_the_log
        self._objects = Objects(GPU_NODE_KIND, store, clock, trusted=True)
        self._published: GpuNodeStatus | None = None
        self.trigger = Trigger()

    def status(self) -> GpuNodeStatus:
        problems = self._problems()
        offered = self._offered()
        count = GpuCount(served=len(self._inventory.records), offered=len(offered.gpu_uuids))
        if census := self._inventory.census:
            count.nvml = census.listed_by_nvml
            if census.on_the_bus is not None:
                count.pci_bus = len(census.on_the_bus)
        status = GpuNodeStatus(
            conditions=_conditions(problems), gpu_count=count, resources=offered.resources, labels=self._labels()
        )
        status.claims.extend(offered.claims)
        status.MergeFrom(self._from_the_log())
        return status

    def statistics(self) -> Iterator[Statistic]:
        yield Statistic(
            "check_ok",
            "Whether a check of the server passes",
            ("node", "check"),
            {(self._name, check): not problem for check, problem in self._problems().items()},
        )
        count = self.status().gpu_count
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
            for other in self._objects.keys() - {self._key}:  # From before the node was renamed.
                with contextlib.suppress(Unavailable, NotFound):
                    await self._objects.delete(other)

    def publish(self) -> None:
        status = self.status()
        if status != self._published:
            self._published = status
            self._publisher.publish(self._objects, self._key.name, self._write_into)

    def _write_into(self, node: GpuNode) -> None:
        assert self._published is not None
        node.status.CopyFrom(self._published)


def _conditions(problems: Mapping[str, str]) -> Iterator[Condition]:
    if failing := unready_checks(problems):
        message = "; ".join(f"{name}: {problems[name]}" for name in failing)
        yield Condition(type=READY, status="False", reason=CHECKS[failing[0]].reason, message=message)
    else:
        yield Condition(type=READY, status="True", reason="Serving")
    for name, check in CHECKS.items():
        if name in problems:
            status, reason = ("False", check.reason) if problems[name] else ("True", "Passed")
            yield Condition(
                type=f"device.nvidia.com/{check.condition}", status=status, reason=reason, message=problems[name]
            )
