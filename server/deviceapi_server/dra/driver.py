"""The DRA driver's top level, which runs its socket, its ResourceSlices and its claim records."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from deviceapi.errors import FailedPrecondition, Invalid, Unavailable
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.driver_upgrades import pausing_label
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.internal.vocabulary import SERVER_WRITER
from deviceapi.wire.device_v1alpha1 import GpuNodeStatus, OfferedResource, PreparedClaim
from deviceapi.wire.dra_v1 import ClaimName, GrantedDevice, HealthList
from deviceapi_server.config.settings import Settings
from deviceapi_server.dra.endpoint import Endpoint
from deviceapi_server.dra.health import health_of
from deviceapi_server.dra.node_watch import NodeWatch
from deviceapi_server.dra.offers import wanted_devices, why_out
from deviceapi_server.dra.pause import DriverPause
from deviceapi_server.dra.pools import Listed, Pools
from deviceapi_server.dra.preparer import Preparer
from deviceapi_server.dra.records import Records
from deviceapi_server.dra.service import DraService
from deviceapi_server.dra.slices import Slices, Wanted
from deviceapi_server.dra.time_slices import TimeSlices
from deviceapi_server.dra.wiring import Wiring
from deviceapi_server.node.health.signals import MIG_RIGHTS_REMEDY
from deviceapi_server.node.kinds.gpu_node import Offered
from deviceapi_server.node.model.claims import SLICE_SIZE
from deviceapi_server.node.model.view import NodeView
from deviceapi_server.node.provisioning.competing_plugins import describe_competitor, is_dra_driver
from deviceapi_server.system.parts import Part, Statistic, failing
from deviceapi_server.system.triggers import Trigger
from deviceapi_server.system.worker import Worker

log = logging.getLogger(__name__)

_SPEC_SECONDS = 5.0
STALE_SECONDS = 60.0
_URGENT_POLL_SECONDS = 3.0
_CREDENTIALS_SECONDS = 5.0


class DraDriver(Part):
    """Offers the node's devices through Dynamic Resource Allocation, in place of the device plugin.

    Only Prepare and the ResourceSlices need the cluster. Everything else keeps working while it is unreachable.
    """

    def __init__(self, settings: Settings, registry: Path, wiring: Wiring, stored: GpuNodeStatus) -> None:
        """`stored` has the claims and intervals that the server knew before this start."""
        self._settings = settings
        self._wiring = wiring
        self._inventory = wiring.inventory
        self._worker = Worker("claims")
        earlier = [claim for claim in stored.claims if claim.boot_id == wiring.boot_id]
        self._records = Records(wiring, settings.cdi_root, earlier, self._worker)
        self.pause = DriverPause(wiring, self._rewrite_slices)
        intervals = stored.time_slice_intervals if stored.boot_id == wiring.boot_id else {}
        self.time_slices = TimeSlices(wiring, lambda: self.claims, intervals, lambda: self.pause.is_active)
        self._records.on_change = self.time_slices.trigger.fire
        self._service = DraService(self._prepare, self._unprepare, self._health, wiring.recorder, wiring.clock)
        self.endpoint = Endpoint(
            registry, settings.holders_socket, self._service, wiring.competing_plugins, self._may_serve
        )
        self.slices: Slices | None = None
        self._preparer: Preparer | None = None
        self._pools: Pools | None = None
        self._login_errors = LogOnce(log, level=logging.ERROR)
        self.trigger = Trigger()
        self.sweep = Trigger(wiring.clock)
        self.listing = Trigger(wiring.clock)
        self.shared_claims = Trigger(wiring.clock)
        wiring.holders.on_listed_claims = self.listing.fire
        self._inventory.subscribe(self._on_view_change)

    def problems(self) -> dict[str, str]:
        if competitor := self._competitor:
            return {"kubelet": f"{describe_competitor(competitor)}; remove it from this node"}
        problems = {
            "kubelet": self.endpoint.problem,
            "slices": self.slices.problem if self.slices else self._cluster_problem,
        }
        if self._settings.dra_taints and self.slices and self.slices.uses_taints is False:
            problems["settings"] = "--dra-taints is ignored, since the cluster lacks the feature gate DRADeviceTaints"
        problems |= failing({"claims": [self._records.problem], "time-slices": [self.time_slices.problem]})
        return problems | ({"offers": _why_not_all_offered(self._pools)} if self._pools else {})

    @property
    def claims(self) -> list[PreparedClaim]:
        return list(self._records.by_uid.values())

    def offered(self) -> Offered:
        claims = self.claims
        view = self._inventory.view
        intervals = dict(self.time_slices.changed)
        if self._pools is None or self._competitor or self.pause.is_active:
            return Offered(claims=claims, time_slice_intervals=intervals)
        listed = list(self._pools.by_name.values())
        is_registered = not self.endpoint.problem
        in_service = [entry for entry in listed if not why_out(entry, view)]
        devices = Counter(entry.type for entry in listed)
        healthy = Counter(entry.type for entry in in_service)
        classes = [
            OfferedResource(
                name=f"{type}.nvidia.com", devices=devices[type], healthy=healthy[type], registered=is_registered
            )
            for type in sorted(devices)
        ]
        published = (
            {(pool, device["name"]) for pool, device in self.slices.published()}
            if self.slices and is_registered
            else set()
        )
        return Offered(
            classes,
            {entry.device.gpu_uuid for entry in in_service if entry.device and (entry.pool, entry.name) in published},
            claims,
            intervals,
        )

    def statistics(self) -> Iterator[Statistic]:
        node = self._settings.node
        slices = self.slices
        published = Counter[tuple[str, ...]]((node, pool) for pool, _ in (slices.published() if slices else ()))
        yield Statistic(
            "dra_slice_devices",
            "Devices that the cluster lists in a pool",
            ("node", "pool"),
            {(node, node): 0, **published},
        )
        writes = slices.writes if slices else 0
        yield Statistic("dra_slice_writes", "Writes of ResourceSlices", ("node",), {(node,): writes}, is_counter=True)
        yield Statistic(
            "dra_prepared_claims", "Claims that are prepared", ("node",), {(node,): len(self._records.by_uid)}
        )

    async def run(self) -> None:
        with self._worker:
            async with TaskScope() as tasks:
                tasks.spawn(self.endpoint.run(), "DRA socket")
                tasks.spawn(self.pause.run(), "driver pause")
                tasks.spawn(self.time_slices.run(), "time slices")
                tasks.spawn(self._run_cluster_tasks(), "DRA cluster")
                while True:
                    await self.trigger.wait(_SPEC_SECONDS)
                    if self._pools and not self._competitor:
                        await self._records.renew_specs()

    async def _run_cluster_tasks(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            cluster = await self._connect(stack)
            self._preparer = Preparer(cluster, self._wiring, self._records, self._current_pools, self._taint_for)
            node = NodeWatch(cluster, self._settings.node, self._on_node_change)
            self.slices = Slices(cluster, node, self._wanted, taints=self._settings.dra_taints)
            tasks = await stack.enter_async_context(TaskScope())
            tasks.spawn(node.reflector.run(), "Node")
            tasks.spawn(self.slices.run(), "slices")
            tasks.spawn(self._track_admin_claims(self._preparer), "listed claims")
            tasks.spawn(self._track_pods_of_shared_claims(self._preparer), "shared claims")
            while True:
                await self.sweep.wait(STALE_SECONDS)
                await self._preparer.drop_stale_records()

    def _on_node_change(self, node: NodeWatch) -> None:
        self.pause.follow(pausing_label(node.labels))
        self._rewrite_slices()

    def _rewrite_slices(self) -> None:
        if self.slices:
            self.slices.trigger.fire()

    async def _track_admin_claims(self, preparer: Preparer) -> None:
        while True:
            await self.listing.wait(STALE_SECONDS)
            await preparer.find_unrecorded_admins()

    async def _track_pods_of_shared_claims(self, preparer: Preparer) -> None:
        """Polls quickly only for a claim on a GPU that is out of service, whose pods repair may have to evict."""
        while True:
            verdicts = self._inventory.view.verdicts
            shared = (device for claim in self.claims if not claim.owner_uid for device in claim.devices)
            is_urgent = any(verdicts.get(device.gpu_uuid, {}).get(device.uuid) for device in shared)
            await self.shared_claims.wait(_URGENT_POLL_SECONDS if is_urgent else STALE_SECONDS)
            await preparer.refresh_pods()

    async def _connect(self, stack: contextlib.AsyncExitStack) -> Cluster:
        while True:
            try:
                return await stack.enter_async_context(
                    Cluster(self._settings.kubeconfig or None, None, SERVER_WRITER, self._wiring.clock)
                )
            except Invalid as error:
                self._login_errors.update([str(error)])
            await asyncio.sleep(_CREDENTIALS_SECONDS)

    @property
    def _cluster_problem(self) -> str:
        return self._login_errors.text or "the cluster has not been reached yet"

    @property
    def _competitor(self) -> Path | None:
        allocatable = self._inventory.view.allocatable
        return allocatable.competitor if allocatable else None

    def _may_serve(self) -> bool:
        """Returns whether our socket should be registered with the kubelet.

        Beside a competing device plugin it stays for as long as claims are prepared, because their pods cannot end
        without Unprepare.
        """
        if self._inventory.view.allocatable is None:  # The search for competing plugins has not run yet.
            return False
        competitor = self._competitor
        if competitor is None:
            return True
        return bool(self._records.by_uid) and not is_dra_driver(competitor)

    def _wanted(self) -> Wanted | None:
        """Returns the devices that the ResourceSlices should list, or None to leave the slices as they are."""
        if competitor := self._competitor:
            return None if is_dra_driver(competitor) else {}
        if self._pools is None or self.pause.is_active:
            # Slices from before a restart or reboot must not keep offering GPUs that the driver cannot see.
            return {} if self._inventory.view.allocatable else None
        return wanted_devices(self._pools, self._inventory.view, self._taint_for)

    def _taint_for(self, listed: Listed) -> str:
        """Returns the taint's reason for a device that is out of service.

        It is empty if no claim may have the device, not even one that tolerates the taint.
        """
        device = listed.device
        view = self._inventory.view
        if listed.is_share or not (self.slices and self.slices.uses_taints and device and view.allocatable):
            return ""
        record = self._inventory.records.get(device.gpu_uuid)
        if (
            record is None
            or record.releases
            or device.uuid in view.withheld
            or device.uuid not in view.allocatable.device_edits
        ):
            return ""
        return self._inventory.reason_out(device.gpu_uuid)

    def _on_view_change(self, old: NodeView, new: NodeView) -> None:
        if new.allocatable is not old.allocatable:
            self._pools = Pools(new.allocatable) if new.allocatable and new.allocatable.gpus is not None else None
            self.trigger.fire()
            self.endpoint.trigger.fire()
        self._rewrite_slices()
        if new.verdicts != old.verdicts:
            self.shared_claims.fire()
        self._service.health_changed()

    def _current_pools(self) -> Pools:
        if competitor := self._competitor:
            raise FailedPrecondition(describe_competitor(competitor))
        if self._pools is None or self.pause.is_active:
            raise Unavailable(self.pause.why or "the NVIDIA driver has not answered yet")
        return self._pools

    async def _prepare(self, claim: ClaimName) -> list[GrantedDevice]:
        if self._preparer is None:
            raise Unavailable(self._cluster_problem)
        devices = await self._preparer.prepare(claim)
        await self.time_slices.catch_up()
        return devices

    async def _unprepare(self, uid: str) -> None:
        await self._records.remove(uid)
        await self.time_slices.catch_up()

    def _health(self) -> HealthList:
        if self._pools is None:
            return HealthList()
        return health_of(self._pools, self._inventory, self._records.by_uid.values(), self._wiring.clock.now())


def _why_not_all_offered(pools: Pools) -> str:
    if pools.unnamed:
        return f"MIG devices have no DRA name while this process cannot read their placement; {MIG_RIGHTS_REMEDY}"
    if len(pools.gpus) > SLICE_SIZE:
        return f"a ResourceSlice holds only {SLICE_SIZE} of the node's {len(pools.gpus)} devices"
    offered = {assignment.gpu.uuid for assignment in pools.allocatable.assignments} | pools.allocatable.excluded
    empty = [str(gpu.hardware.index) for gpu in pools.allocatable.gpus or () if gpu.uuid not in offered]
    return f"not offered: GPU {', '.join(empty)} (in MIG mode, a GPU needs MIG devices)" if empty else ""
