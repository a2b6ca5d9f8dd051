"""Puts the agent's parts together on a Manager."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any

from deviceapi.errors import ApiError, Invalid
from deviceapi.internal.cluster.config_switch import Switch
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE, gpu_name
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.internal.runtime.text import printable
from deviceapi_agent._commands.runner import CommandRunner
from deviceapi_agent._repair.policy import Mode, Policy
from deviceapi_agent._repair.repairer import Repairer
from deviceapi_agent._reporting.events import Events
from deviceapi_agent._reporting.lease import Lease
from deviceapi_agent._reporting.mirror import Mirror
from deviceapi_agent._reporting.node_condition import NodeCondition
from deviceapi_agent._reporting.node_labels import NodeLabels
from deviceapi_agent._reporting.requests import Requests
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.error_log import ClusterErrorLog, Reconcile
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_agent._sources.reflector import JsonReflector
from deviceapi_client import Controller, Informer, Manager, ObjectKey, Result

log = logging.getLogger("device-agent")

_GRACE_SECONDS = 2.0
_LAST_WORDS_SECONDS = 5.0
# Also how soon an edit of the ConfigMap is noticed, once the kubelet has delivered it.
_CONFIG_SECONDS = 10.0
_REQUEST_WORKERS = 8


class Agent:
    """No part waits for another's source: the config is switched with no server, and a dead server is reported."""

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
        jobs: CommandRunner | None = None,
    ) -> None:
        self._policy = repair or Policy()
        self._jobs = jobs or CommandRunner()
        self._has_metrics = bool(metrics_bind_address)
        self._node_name = node_name
        self._namespace = namespace
        self._kubeconfig = kubeconfig
        self._config = config
        self._keeps_labels = labels
        self._key = ObjectKey(node_name)
        self._config_problem = ""
        self.manager = Manager(
            EVENT_SOURCE, target=target, metrics_bind_address=metrics_bind_address, grace=_GRACE_SECONDS
        )
        self._controllers: list[Controller] = []
        self.manager.lifespan(self._in_the_cluster)

    def look_now(self) -> None:
        """Ends the pauses between its looks at the node, for a fake."""
        for controller in self._controllers:
            controller.enqueue(self._key)

    async def _in_the_cluster(self) -> AsyncIterator[None]:
        clock = self.manager.clientset.clock
        async with Cluster(self._kubeconfig, None, EVENT_SOURCE, clock) as cluster, TaskScope() as tasks:
            self._error_log = ClusterErrorLog(clock)
            self.caches = caches = ClusterCaches(cluster, self._node_name, self._namespace, self._error_log)
            local = LocalInformers(self.manager)
            mirror = Mirror(local, caches)
            condition = NodeCondition(local, caches)
            lease = Lease(caches, mirror, clock, self._policy.mode)
            events = Events(local, caches, lambda: mirror.has_passed)
            self._add("mirror the node", mirror, caches.followers, (local.gpus, local.gpu_nodes))
            self._add("set the Node's condition", condition, [caches.nodes], (local.gpus, local.gpu_nodes))
            for controller in (
                self._add("renew the Lease", lease, [caches.nodes]),
                self._add("send Events", events, [caches.nodes], (local.gpus, local.events)),
            ):
                mirror.on_pass.append(lambda each=controller: each.enqueue(self._key))  # type: ignore[misc]
            self._add_requests(local, caches)
            if self._keeps_labels:
                self._add("label the Node", NodeLabels(local, caches), [caches.nodes], [local.gpu_nodes])
            if self._config:
                self._add("switch the config", self._switch_config, [caches.nodes])
            repairer = self._add_repair(local, caches, events)
            for follower in caches.followers:
                tasks.spawn(follower.run(), "follower")
            with self._metrics_of(repairer):
                yield
            await asyncio.gather(_last_words(lease, condition), repairer.let_a_reset_end())

    def _add(
        self,
        work: str,
        reconcile: Reconcile,
        followers: Iterable[JsonReflector],
        informers: Iterable[Informer[Any]] = (),
    ) -> Controller:
        """Whatever has changed, the work is the node's."""
        first, *others = followers
        controller = Controller(self._for_the_node(work, reconcile), first, name=work, clientset=self.manager.clientset)
        for follower in others:
            controller.watch(follower, lambda _: [self._key])

        def enqueue(*_: object) -> None:
            controller.enqueue(self._key)

        for informer in informers:
            informer.add_event_handler(on_add=enqueue, on_update=enqueue, on_delete=enqueue)
        enqueue()
        self._controllers.append(controller)
        self.manager.add(controller)
        return controller

    def _for_the_node(self, work: str, reconcile: Reconcile) -> Reconcile:
        """A controller's first source also gives it the keys of its own objects, which are passed over."""
        patient = self._error_log.with_backoff(work, reconcile)

        async def for_the_node(key: ObjectKey) -> Result | None:
            return await patient(key) if key == self._key else None

        return for_the_node

    def _add_requests(self, local: LocalInformers, caches: ClusterCaches) -> None:
        work = "carry out requests"
        clientset = self.manager.clientset
        reconcile = self._error_log.with_backoff(work, Requests(local, caches, clientset.device_v1alpha1.gpus))
        controller = Controller(reconcile, caches.gpus, workers=_REQUEST_WORKERS, name=work, clientset=clientset)
        local.gpus.add_event_handler(on_add=lambda gpu: controller.enqueue(gpu_name(caches.name, gpu.metadata.name)))
        self.manager.add(controller)

    def _add_repair(self, local: LocalInformers, caches: ClusterCaches, events: Events) -> Repairer:
        """Its source is the server alone, so that what it has begun goes on with the cluster away."""
        clientset = self.manager.clientset
        work = "repair"
        gpus = clientset.device_v1alpha1.gpus
        repairer = Repairer(local, caches, gpus, self._policy, jobs=self._jobs, tell_pod=events.tell_pod)

        def enqueue(*_: object) -> None:
            controller.enqueue(self._key)

        controller = Controller(self._for_the_node(work, repairer), local.gpus, name=work)
        controller.watch(local.gpus, lambda _: [self._key])
        repairer.follower.add_event_handler(on_add=enqueue, on_update=enqueue, on_delete=enqueue)
        repairer.follower.on_connection = enqueue
        self.manager.add(controller)
        return repairer

    def _metrics_of(self, repairer: Repairer) -> contextlib.AbstractContextManager[None]:
        if self._policy.mode is Mode.OFF or not self._has_metrics:
            return contextlib.nullcontext()
        from deviceapi_agent._repair.metrics import exported  # An agent with no metrics does not pay for them.

        return exported(repairer, self._node_name)

    async def _switch_config(self, _: ObjectKey) -> Result:
        assert self._config
        switch, label = self._config
        if node := self.caches.node():
            try:
                switch.follow(node["metadata"].get("labels", {}).get(label, ""))
                self._config_problem = ""
            except Invalid as error:
                if str(error) != self._config_problem:
                    log.error("The running config stays: %s", printable(str(error)))
                self._config_problem = str(error)
        return Result(requeue_after=_CONFIG_SECONDS)


async def _last_words(lease: Lease, condition: NodeCondition) -> None:
    async def say(part: Lease | NodeCondition) -> None:
        try:
            async with asyncio.timeout(_LAST_WORDS_SECONDS):
                await part.give_up()
        except (ApiError, TimeoutError) as error:
            log.warning("Cannot tell the cluster that it stops: %s", printable(str(error)) or "it does not answer")

    await asyncio.gather(say(lease), say(condition))
