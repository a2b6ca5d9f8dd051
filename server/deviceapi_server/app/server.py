"""Builds the server from its parts, and runs them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deviceapi.clock import Clock
from deviceapi.errors import Unavailable
from deviceapi.internal.codec.names import name_from
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.wire.device_v1alpha1 import GPU_KIND, GPU_NODE_KIND, Check, CheckList, GpuNodeStatus
from deviceapi_server.api import socket_quota
from deviceapi_server.api.binding import Binding
from deviceapi_server.api.catalog import Catalog
from deviceapi_server.api.objects import Objects
from deviceapi_server.api.service import BeforeCall, Service
from deviceapi_server.api.socket_quota import SocketQuota
from deviceapi_server.api.watches import Watches
from deviceapi_server.app.api_socket import ApiSocket
from deviceapi_server.app.configuration import ConfigKeeper
from deviceapi_server.app.machine import Machine
from deviceapi_server.app.reloader import Reloader
from deviceapi_server.config.settings import Settings
from deviceapi_server.dra.wiring import Wiring
from deviceapi_server.generated.device_v1alpha1 import AuxiliaryDeviceBinding, EventBinding
from deviceapi_server.history.pruner import EventPruner
from deviceapi_server.history.recorder import EventRecorder
from deviceapi_server.labels.labeller import Labeller
from deviceapi_server.node.holders.init_containers import InitContainers
from deviceapi_server.node.holders.tracker import HolderTracker
from deviceapi_server.node.kinds.burn_ins import BurnIns
from deviceapi_server.node.kinds.gate_watch import GateWatch
from deviceapi_server.node.kinds.gpu_node import CHECKS, NodeReport, Offered
from deviceapi_server.node.kinds.gpu_node_rules import GpuNodeRules
from deviceapi_server.node.kinds.gpu_rules import GpuRules
from deviceapi_server.node.kinds.idleness import MpsServers
from deviceapi_server.node.kinds.nic_rules import NicRules
from deviceapi_server.node.kinds.repairs import Repairs
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.nics import Nics
from deviceapi_server.node.model.node_record import stored_node_status
from deviceapi_server.node.model.publisher import Publisher
from deviceapi_server.node.model.service.presence import Presence
from deviceapi_server.node.monitors.dcgm import DcgmMetrics
from deviceapi_server.node.monitors.kernel_log import KernelLogMonitor
from deviceapi_server.node.monitors.nics import NicMonitor
from deviceapi_server.node.monitors.nvml import NvmlMonitor
from deviceapi_server.node.monitors.switch_errors import SwitchErrors
from deviceapi_server.node.monitors.vitals import VitalsMonitor
from deviceapi_server.node.provisioning.competing_plugins import CompetingPlugins
from deviceapi_server.node.provisioning.provisioner import Provisioner
from deviceapi_server.plugin.device_plugin import DevicePlugin
from deviceapi_server.plugin.mps import stop_idle_servers
from deviceapi_server.plugin.offers import check_fit
from deviceapi_server.plugin.registrar import Registrar
from deviceapi_server.plugin.resource import OnAllocate
from deviceapi_server.store.store import Store
from deviceapi_server.system.descriptors import DescriptorShortage, retry_on_fd_exhaustion
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.parts import Part, Recorder, Statistic, failing
from deviceapi_server.system.worker import Worker

if TYPE_CHECKING:
    from deviceapi_server.app.descriptor_folder import DescriptorFolder
    from deviceapi_server.dra.driver import DraDriver
    from deviceapi_server.tenants.sockets import TenantSockets

# The first list should show the GPUs, but a slow driver or disk must not keep clients out.
_FIRST_LOOK_SECONDS = 3.0
_LAST_WRITE_SECONDS = 0.3


class Server(Part):
    """Holds the parts, wired to each other. Its problems and statistics are the sum of theirs."""

    def __init__(
        self,
        config: ConfigKeeper,
        machine: Machine,
        store: Store,
        more_bindings: Sequence[Binding[Any]],
        *,
        driver_thread: Worker,
        files_thread: Worker,
        vitals_thread: Worker,
        clock: Clock,
        recorder: Recorder,
        before_call: BeforeCall | None,
    ) -> None:
        self.config = config
        self.store = store
        self.sockets: Sequence[ApiSocket] = ()
        self.publisher = Publisher()
        self.event_pruner = EventPruner(store, clock)
        self._event_recorder = EventRecorder(store, clock)
        database = config.settings.datastore
        presence = Presence(database, clock) if database else None
        gap = presence.gap if presence else None
        self.inventory = Inventory(store, self.publisher, config.settings, machine.boot_id, clock, gap=gap)
        self.inventory.subscribe(lambda _, view: config.save_if_proven(view))
        self._add_monitors(machine, driver_thread, vitals_thread, clock)
        self._add_holders(machine, clock)
        self._add_burn_ins(clock)
        self._add_tenants(machine, clock, recorder, before_call)
        self._add_allocation(machine, files_thread, clock, recorder)
        self._add_node_report(machine, files_thread, clock)
        self._add_api(more_bindings, clock, recorder, before_call)
        self.reloader = Reloader(
            config,
            self.inventory,
            monitor=self.monitor,
            vitals=self.vitals,
            holders=self.holders,
            provisioner=self.provisioner,
            plugin=self.plugin,
            descriptors=self.descriptors.trigger if self.descriptors else None,
        )
        self._shortage = DescriptorShortage(clock)
        # The checks are shown in this order.
        parts = (
            store,
            self.inventory.lost_state_hold,
            self.monitor,
            self.inventory,
            self.provisioner,
            self.plugin,
            self.dra,
            self.tenants,
            self.log_reader,
            self.switch_errors,
            self.nics,
            self.nic_monitor,
            config,
            self.descriptors,
            self.vitals,
            self._dcgm_metrics,
            self.holders,
            self.burn_ins,
            self._gate_watch,
            self.report,
            self.publisher,
            self.event_pruner,
            self.catalog,
            self.service,
            self.read_only_service,
            self.reloader,
            self._shortage,
            presence,
        )
        self._parts: list[Part] = [part for part in parts if part]

    def _add_monitors(self, machine: Machine, driver_thread: Worker, vitals_thread: Worker, clock: Clock) -> None:
        """Builds the parts that watch the hardware, and tell the inventory what they see."""
        self.monitor = NvmlMonitor(machine.driver, driver_thread, self.inventory, self.settings, clock)
        self.vitals = VitalsMonitor(self.monitor, vitals_thread, self.inventory, self.settings, clock)
        self._dcgm_metrics: DcgmMetrics | None = None
        if self.settings.dcgm_metrics:
            self._dcgm_metrics = DcgmMetrics(
                self.settings.node, self.monitor, self.vitals, vitals_thread, self.inventory
            )
        self.switch_errors = SwitchErrors(self.settings.node, self.inventory, clock)
        self.nics = Nics(self.store, self.publisher, self.inventory, lambda: self.settings, machine.boot_id, clock)
        self.nic_monitor = NicMonitor(machine.network, self.nics, clock)
        self.log_reader: KernelLogMonitor | None = None
        if machine.kernel_log:
            self.log_reader = KernelLogMonitor(
                machine.kernel_log,
                stored_node_status(self.store),
                machine.boot_id,
                self.inventory,
                self.monitor.xids,
                self.switch_errors,
                clock,
                publish_node=self._publish_node,
                record_nic_line=self.nics.record_line,
            )

    def _publish_node(self) -> None:
        self.report.publish()

    def _add_holders(self, machine: Machine, clock: Clock) -> None:
        init_containers = InitContainers(
            machine.kubelet,
            lambda: bool(self.plugin and self.plugin.resend_devices()),
            clock,
            is_checkpoint_abandoned=self.settings.dra,
        )
        self.holders = HolderTracker(machine.kubelet, init_containers, self.inventory, self.settings, clock)

    def _add_burn_ins(self, clock: Clock) -> None:
        self._mps_servers = MpsServers(self.inventory, self.holders, stop_idle_servers)
        self.burn_ins = BurnIns(
            self.inventory,
            self.publisher,
            self.holders,
            clock,
            monitor=self.monitor,
            vitals=self.vitals,
            mps_servers=self._mps_servers,
        )
        self._gate_watch = GateWatch(Objects(GPU_KIND, self.store, clock), self.inventory, clock)

    def _add_tenants(self, machine: Machine, clock: Clock, recorder: Recorder, before_call: BeforeCall | None) -> None:
        """Builds the pods' own sockets. The imports are deferred, so that they cost nothing when they are off."""
        self.tenants: TenantSockets | None = None
        if self.settings.share_api_with_pods:
            from deviceapi_server.tenants import private_api, reports, sockets

            job_reports = reports.Reports(self.inventory, self.holders, self._event_recorder.add_report, clock)
            backend = private_api.Backend(self.store, job_reports, self.vitals.readings, recorder, clock, before_call)
            self.tenants = sockets.TenantSockets(
                self.settings,
                backend,
                self.inventory,
                machine.kubelet,
                holders=self.holders,
                claims=lambda: self.dra.claims if self.dra else (),
            )

    async def _open_pods_sockets(self) -> None:
        if self.tenants:
            await self.tenants.refresh()

    def _add_allocation(self, machine: Machine, files_thread: Worker, clock: Clock, recorder: Recorder) -> None:
        """Builds the parts that give devices to pods, as a device plugin or as a DRA driver."""
        settings = self.settings
        inventory = self.inventory
        kubelet_socket = settings.plugin_kubelet
        competing_plugins = CompetingPlugins(machine.plugins_folder, machine.registry)
        self.provisioner = Provisioner(
            settings,
            machine.files_for,
            inventory,
            competing_plugins,
            files_thread,
            check_fit=check_fit if kubelet_socket else None,
            fall_back=self._fall_back,
            check_gpus=self._check_gpus,
        )
        self.plugin: DevicePlugin | None = None
        if kubelet_socket:
            # Operators restart the kubelet to have devices found again, since NVIDIA's plugin starts afresh then.
            registrar = Registrar(kubelet_socket, machine.kubelet, on_kubelet_restart=self.monitor.rediscover)
            on_allocate = OnAllocate(
                self.holders.note_allocation, self.burn_ins.make_way, self.tenants.grant if self.tenants else None
            )
            self.plugin = DevicePlugin(registrar, inventory, competing_plugins, recorder, on_allocate)
        self.dra: DraDriver | None = None
        if settings.dra:
            wiring = Wiring(
                inventory,
                self.holders,
                competing_plugins,
                recorder,
                clock,
                machine.boot_id,
                self._store_the_report,
                self._open_pods_sockets,
                self.burn_ins.make_way,
                self.monitor.pause,
                self._rediscover,
                machine.set_time_slice,
            )
            self.dra = _dra_driver(settings, machine.registry, wiring, stored_node_status(self.store))

    def _add_node_report(self, machine: Machine, files_thread: Worker, clock: Clock) -> None:
        """Builds the parts that publish the GpuNode."""
        allocator = self.plugin or self.dra
        self.labeller = Labeller(self.inventory, machine.host_labels, files_thread)
        self.report = NodeReport(
            self.settings.node,
            self.store,
            self.publisher,
            self.inventory,
            clock,
            problems=self.problems,
            offered=allocator.offered if allocator else Offered,
            kernel_log_mark=lambda: self.log_reader.mark if self.log_reader else None,
            labels=self.labeller.labels,
        )

    def _add_api(
        self, more_bindings: Sequence[Binding[Any]], clock: Clock, recorder: Recorder, before_call: BeforeCall | None
    ) -> None:
        """Builds the Device API's two services, and the catalog of the kinds that they serve."""
        repairs = Repairs(
            self.inventory,
            self.publisher,
            self.monitor,
            self.holders,
            clock,
            vitals=self.vitals,
            log_reader=self.log_reader,
            mps_servers=self._mps_servers,
            burn_ins=self.burn_ins,
            save_gpu_node=self._store_the_report,
        )
        gpu_rules = GpuRules(
            repairs,
            self.inventory.gates,
            clock=clock,
            burn_ins=self.burn_ins,
            gpus=Objects(GPU_KIND, self.store, clock),
            take_readings=self.vitals.readings,
            add_note=self._event_recorder.add_note,
        )
        self.watches = Watches(self.store)
        self.service = Service(SocketQuota(socket_quota.MAIN), recorder, before_call)
        self.read_only_service = Service(SocketQuota(socket_quota.READ_ONLY), recorder, before_call)
        self.catalog = Catalog(self.store, self.watches, [self.service, self.read_only_service], clock)
        node_rules = GpuNodeRules(self.inventory, Objects(GPU_NODE_KIND, self.store, clock))
        bindings: list[Binding[Any]] = [gpu_rules, node_rules, *more_bindings]
        for binding in bindings:
            self.catalog.serve(binding)
        for binding in (AuxiliaryDeviceBinding(), NicRules(self.nics, self.nic_monitor), EventBinding()):
            self.catalog.serve(binding, expires_conditions=False)
        folder = self.settings.kind_descriptors
        self.descriptors = _descriptor_folder(folder, self.catalog, self.store) if folder else None

    @property
    def settings(self) -> Settings:
        return self.config.settings

    def problems(self) -> dict[str, str]:
        """Maps each check to what is wrong, or to an empty string if it passes."""
        problems: dict[str, str] = {}
        for part in self._parts:
            for check, problem in part.problems().items():  # Several parts may have a share in one check.
                problems[check] = "; ".join(filter(None, (problems.get(check), problem)))
        if gone := [socket.problem for socket in self.sockets if socket.problem]:
            problems["sockets"] = "; ".join(gone)
        return problems

    async def before_statistics(self) -> None:
        await asyncio.gather(*(part.before_statistics() for part in self._parts))  # Their time limits must not add up.

    def statistics(self) -> Iterator[Statistic]:
        for part in self._parts:
            yield from part.statistics()

    def check_list(self) -> CheckList:
        # A person who asks gets the cause at once. The GpuNode shows it only once it has lasted.
        problems = self.problems() | failing({"holders": [self.holders.why_unknown]})
        checks = [
            Check(name=name, problem=problem, advisory=CHECKS[name].is_advisory) for name, problem in problems.items()
        ]
        return CheckList(checks=checks, node=self.report.status())

    async def _rediscover(self) -> None:
        await self.monitor.refresh()
        await self._check_gpus()
        await self.provisioner.refresh()

    async def _store_the_report(self) -> None:
        self.report.publish()
        await self.publisher.flush()

    def _fall_back(self, error: SetupError) -> Settings:
        """Returns the last good settings, if the first ones turn out not to fit the node."""
        settings = self.config.fall_back(error)
        self.monitor.reconfigure(settings)
        self.vitals.reconfigure(settings)
        return settings

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs every part. The store stops last, so that it takes the others' final changes."""
        await self.holders.assume_checkpoint_holders()  # This must come before any device is offered.
        async with TaskScope() as storing:
            storing.spawn(self.store.run(), "Store")
            try:
                async with TaskScope() as tasks:
                    for part in self._parts:
                        if part is not self.store:
                            tasks.spawn(retry_on_fd_exhaustion(part.run, self._shortage.note), type(part).__name__)
                    await self._take_first_look()
                    if self.tenants:
                        self.tenants.may_serve.set()
                    yield
            finally:
                await self._flush(_LAST_WRITE_SECONDS)

    async def _check_gpus(self) -> None:
        """Reads the vitals, the network ports and the kernel's log. None is waited for more than a few seconds."""
        await asyncio.gather(self.vitals.refresh(), self.nic_monitor.refresh())
        if self.log_reader:
            await self.log_reader.catch_up()

    async def _take_first_look(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_SECONDS):
                await self.monitor.has_tried.wait()
        if not self.inventory.is_known:  # Otherwise the provisioner has this done.
            await self._check_gpus()
        await self.provisioner.refresh()
        await self.labeller.read_host_labels()
        if self.descriptors:
            await self.descriptors.trigger.wait_until_idle(_FIRST_LOOK_SECONDS)
        self.report.publish()
        await self._flush(_FIRST_LOOK_SECONDS)
        if self.store.damage:
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(_FIRST_LOOK_SECONDS):
                    await self._event_recorder.add_damage(name_from(self.settings.node), self.store.damage)

    async def _flush(self, timeout: float) -> None:
        """Gives the store a while to take what the server knows."""
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(timeout):
                await self.publisher.flush()


def _descriptor_folder(folder: Path, catalog: Catalog, store: Store) -> "DescriptorFolder":
    """The import is deferred, since it brings YAML and protobuf's JSON with it."""
    from deviceapi_server.app.descriptor_folder import DescriptorFolder

    return DescriptorFolder(folder, catalog, store)


def _dra_driver(settings: Settings, registry: Path | None, wiring: Wiring, stored: GpuNodeStatus) -> "DraDriver":
    """The import is deferred, so that DRA costs nothing when it is off."""
    if find_spec("kubernetes") is None:
        raise SetupError("--dra needs an extra: pip install 'node-device-api[kubernetes]'")
    if registry is None:
        raise SetupError("--dra needs a kubelet; give --plugins-registry or --kubelet-socket")
    from deviceapi_server.dra.driver import DraDriver

    return DraDriver(settings, registry, wiring, stored)
