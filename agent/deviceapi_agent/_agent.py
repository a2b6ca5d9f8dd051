"""Builds the node's agent: a Manager with one controller for each of its jobs."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any

from deviceapi.errors import ApiError
from deviceapi.internal.cluster.config_switch import Switch
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE, LEASE_SECONDS, RENEWAL_SECONDS, gpu_name
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.internal.runtime.text import printable
from deviceapi_agent._burn_in.policy import BurnInPolicy
from deviceapi_agent._burn_in.tester import Tester
from deviceapi_agent._commands.driver_root import DriverRoot
from deviceapi_agent._commands.runner import CommandRunner
from deviceapi_agent._repair.monitors.pause import MonitorPause
from deviceapi_agent._repair.policy import Mode, Policy
from deviceapi_agent._repair.repairer import Repairer
from deviceapi_agent._reporting.events import Events
from deviceapi_agent._reporting.gpu_mirrors import GpuMirrors
from deviceapi_agent._reporting.lease import Lease
from deviceapi_agent._reporting.node_labels import NodeLabels
from deviceapi_agent._reporting.node_status import NodeStatus
from deviceapi_agent._reporting.node_taint import NodeTaint
from deviceapi_agent._reporting.other_mirrors import OtherMirrors
from deviceapi_agent._reporting.requests import NodeRequests, Requests
from deviceapi_agent._sources.checks import CONFIG_SWITCH, AgentChecks
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.error_log import ClusterErrorLog, Reconcile
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_agent._sources.reflector import ReflectorSource
from deviceapi_agent._sources.served_kinds import ServedKinds
from deviceapi_client import Controller, Informer, Manager, ObjectKey, Result

log = logging.getLogger("device-agent")

_GRACE_SECONDS = 2.0
_SHUTDOWN_REPORT_SECONDS = 5.0
# How soon an edit of the ConfigMap is noticed, once the kubelet has delivered it.
_CONFIG_POLL_SECONDS = 10.0
_REQUEST_WORKERS = 8
# One step of a repair may wait for the driver several times, and for the eviction of each pod.
_REPAIR_HUNG_SECONDS = 900.0

_Holder = Lease | NodeStatus | NodeTaint | MonitorPause | Tester


class Agent:
    """Reports a node's GPUs to the cluster, carries out the cluster's requests, and may test and repair GPUs.

    No controller waits for another one's source. So the config is switched even if the server is down, and a dead
    server is reported.
    """

    def __init__(
        self,
        node_name: str,
        namespace: str,
        *,
        target: str | None = None,
        kubeconfig: str | None = None,
        metrics_bind_address: str = "",
        config: tuple[Switch, str] | None = None,
        labels: bool = False,
        repair: Policy | None = None,
        burn_in: BurnInPolicy | None = None,
        runner: CommandRunner | None = None,
    ) -> None:
        self._policy = repair or Policy()
        self._burn_in_policy = burn_in or BurnInPolicy()
        self._runner = runner or CommandRunner()
        self._has_metrics = bool(metrics_bind_address)
        self._node_name = node_name
        self._namespace = namespace
        self._kubeconfig = kubeconfig
        self._config = config
        self._keeps_labels = labels
        self._node_key = ObjectKey(node_name)
        self.manager = Manager(
            EVENT_SOURCE, target=target, metrics_bind_address=metrics_bind_address, grace=_GRACE_SECONDS
        )
        self._controllers: list[Controller] = []
        self.manager.lifespan(self._lifespan)

    def poll_now(self) -> None:
        """Runs the polling controllers at once, so that a fake need not wait for their timers."""
        for controller in self._controllers:
            controller.enqueue(self._node_key)

    async def _lifespan(self) -> AsyncIterator[None]:
        clock = self.manager.clientset.clock
        async with Cluster(self._kubeconfig, None, EVENT_SOURCE, clock) as cluster, TaskScope() as tasks:
            self._checks = AgentChecks(clock)
            self._error_log = ClusterErrorLog(clock, self._checks)
            caches = ClusterCaches(cluster, self._node_name, self._namespace, self._error_log)
            self.caches = caches
            local = LocalInformers(self.manager)
            mirror = GpuMirrors(local, caches, self._checks)
            kinds = ServedKinds(self.manager.clientset, local)
            others = OtherMirrors(self.manager.clientset, kinds, local, caches, self._checks, tasks)
            lease = Lease(caches, mirror, others.current_kinds, clock, self._policy.mode)
            events = Events(local, caches, self._checks, lambda: mirror.is_in_sync)
            tester = self._add_burn_in(local, caches)
            repairer = self._add_repair(local, caches, events, tester)
            brake = repairer.brake if self._policy.mode is Mode.ON else None
            taint = NodeTaint(local, caches, brake, repairer.shared_claims)
            # It is added first, so that its write is the first after a fault.
            tainting = self._add_node_controller("taint the Node", taint, [caches.nodes], (local.gpus, local.gpu_nodes))
            repairer.shared_claims.on_drain = functools.partial(tainting.enqueue, self._node_key)
            status = NodeStatus(local, caches)
            mirroring = self._add_node_controller(
                "mirror the node", mirror, caches.reflectors, (local.gpus, local.gpu_nodes)
            )
            renewing = self._add_status_and_lease(local, caches, status, lease, mirror)
            sending = self._add_node_controller("send Events", events, [caches.nodes], (local.gpus, local.events))
            mirror.on_sync += [functools.partial(each.enqueue, self._node_key) for each in (renewing, sending)]
            self._checks.on_change += [functools.partial(each.enqueue, self._node_key) for each in (mirroring, sending)]
            self._add_node_controller("ask the server for its kinds", kinds, [caches.nodes], [local.gpu_nodes])
            mirroring_others = self._add_node_controller("mirror other kinds", others, [caches.nodes, caches.gpu_nodes])
            kinds.on_change = others.on_change = functools.partial(mirroring_others.enqueue, self._node_key)
            others.on_sync = functools.partial(renewing.enqueue, self._node_key)
            self._add_requests(local, caches)
            if self._keeps_labels:
                self._add_node_controller(
                    "label the Node", NodeLabels(local, caches, self._checks), [caches.nodes], [local.gpu_nodes]
                )
            if self._config:
                self._add_node_controller("switch the config", self._switch_config, [caches.nodes])
            pause = repairer.monitor_pause
            resuming = self._add_node_controller("resume the monitors", pause, [caches.nodes])
            pause.on_unneeded = functools.partial(resuming.enqueue, self._node_key)
            for reflector in caches.reflectors:
                tasks.spawn(reflector.run(), "reflector")
            with self._metrics_of(repairer):
                yield
            repairer.suspend_reboot_request()
            await asyncio.gather(_report_shutdown(lease, status, taint, tester), repairer.wait_for_running_reset())
            await _report_shutdown(pause)

    def _add_node_controller(
        self,
        activity: str,
        reconcile: Reconcile,
        reflectors: Iterable[ReflectorSource],
        informers: Iterable[Informer[Any]] = (),
    ) -> Controller:
        """Adds a controller that maps every event of these sources to the node's key."""
        first, *others = reflectors
        reconcile = self._error_log.with_backoff(activity, reconcile)
        controller = Controller(
            reconcile, first, keys=self._to_node_key, name=activity, clientset=self.manager.clientset
        )
        for reflector in others:
            controller.watch(reflector, self._to_node_key)

        def enqueue(*_: object) -> None:
            controller.enqueue(self._node_key)

        for informer in informers:
            informer.add_event_handler(on_add=enqueue, on_update=enqueue, on_delete=enqueue)
        enqueue()
        self._controllers.append(controller)
        self.manager.add(controller)
        return controller

    def _to_node_key(self, _: object) -> list[ObjectKey]:
        return [self._node_key]

    def _add_status_and_lease(
        self, local: LocalInformers, caches: ClusterCaches, status: NodeStatus, lease: Lease, mirror: GpuMirrors
    ) -> Controller:
        """Returns the Lease's controller. The Node's status waits for it, to undo what was written of a silent node."""
        reporting = self._add_node_controller(
            "set the Node's condition", status, [caches.nodes], (local.gpus, local.gpu_nodes)
        )

        async def renew(key: ObjectKey) -> Result:
            is_renewable = caches.node() and mirror.is_current
            result = await lease(key)
            if is_renewable:  # Then it has been renewed now, or within its period.
                status.lease_holds_until = local.clock.monotonic() + LEASE_SECONDS - RENEWAL_SECONDS
                reporting.enqueue(key)
            return result

        return self._add_node_controller("renew the Lease", renew, [caches.nodes])

    def _add_requests(self, local: LocalInformers, caches: ClusterCaches) -> None:
        activity = "carry out requests"
        clientset = self.manager.clientset
        reconcile = self._error_log.with_backoff(activity, Requests(local, caches, clientset.device_v1alpha1.gpus))
        controller = Controller(
            reconcile,
            caches.gpus,
            keys=lambda name: [ObjectKey(name)],
            workers=_REQUEST_WORKERS,
            name=activity,
            clientset=clientset,
        )
        local.gpus.add_event_handler(on_add=lambda gpu: controller.enqueue(gpu_name(caches.name, gpu.metadata.name)))
        self.manager.add(controller)
        of_the_node = NodeRequests(local, caches, clientset.device_v1alpha1.gpu_nodes)
        self._add_node_controller("carry out requests for the node", of_the_node, [caches.gpu_nodes], [local.gpu_nodes])

    def _add_burn_in(self, local: LocalInformers, caches: ClusterCaches) -> Tester:
        """Adds the burn-in controller. Like repair's, it waits only for the server."""
        tester = Tester(
            local,
            caches,
            self._checks,
            self.manager.clientset.device_v1alpha1.gpus,
            self._burn_in_policy,
            runner=self._runner,
            driver_root=DriverRoot(self._policy.driver_root, self._policy.host_root),
            may_run_commands=self._policy.mode is Mode.ON,
        )
        controller = Controller(tester, local.gpus, keys=self._to_node_key, name="burn in")
        tester.on_report = functools.partial(controller.enqueue, self._node_key)
        self.manager.add(controller)
        return tester

    def _add_repair(self, local: LocalInformers, caches: ClusterCaches, events: Events, tester: Tester) -> Repairer:
        """Adds the repair controller. It waits only for the server, so a repair goes on while the cluster is down."""
        clientset = self.manager.clientset
        activity = "repair"
        gpus = clientset.device_v1alpha1.gpus
        repairer = Repairer(
            local, caches, gpus, self._policy, runner=self._runner, tester=tester, tell_pod=events.tell_pod
        )

        def enqueue(*_: object) -> None:
            controller.enqueue(self._node_key)

        reconcile = self._error_log.with_backoff(activity, repairer)
        controller = Controller(
            reconcile, local.gpus, keys=self._to_node_key, name=activity, hung_after=_REPAIR_HUNG_SECONDS
        )

        def on_brake(*_: object) -> None:
            enqueue()
            # A reflector says that it has connected just before its state shows that.
            asyncio.get_running_loop().call_soon(repairer.resume_reboot_request)

        repairer.brake_reflector.add_event_handler(on_add=on_brake, on_update=on_brake, on_delete=on_brake)
        repairer.brake_reflector.on_connection = on_brake
        self.manager.add(controller)
        return repairer

    def _metrics_of(self, repairer: Repairer) -> contextlib.AbstractContextManager[None]:
        if self._policy.mode is Mode.OFF or not self._has_metrics:
            return contextlib.nullcontext()
        # It is imported late, so that an agent with no metrics does not load prometheus_client.
        from deviceapi_agent._repair.metrics import exported

        return exported(repairer, self._node_name)

    async def _switch_config(self, _: ObjectKey) -> Result:
        assert self._config
        switch, label = self._config
        if node := self.caches.node():
            problem = switch.follow_or_log(node["metadata"].get("labels", {}).get(label, ""))
            self._checks.report(CONFIG_SWITCH, problem and f"the server keeps its current config: {problem}")
        return Result(requeue_after=_CONFIG_POLL_SECONDS)


async def _report_shutdown(*parts: _Holder) -> None:
    """Has each part give up what it holds in the cluster, so that no stale report or pause outlasts the agent."""

    async def report(part: _Holder) -> None:
        try:
            async with asyncio.timeout(_SHUTDOWN_REPORT_SECONDS):
                await part.give_up()
        except (ApiError, TimeoutError) as error:
            log.warning(
                "Cannot report the agent's shutdown: %s", printable(str(error)) or "the cluster does not answer"
            )

    await asyncio.gather(*map(report, parts))
