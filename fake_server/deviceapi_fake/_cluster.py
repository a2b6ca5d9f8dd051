"""Several fake nodes, each with the real agent, around a stand-in for the cluster's API server."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from http import HTTPStatus
from typing import Any, Self

from deviceapi.errors import DeadlineExceeded
from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi.internal.runtime.openable import Openable
from deviceapi.internal.runtime.tasks import stop_task
from deviceapi_client import Clientset, Interceptor
from deviceapi_client._manager.reusable import StandIn, cluster_stand_ins
from deviceapi_fake._clock import FakeClock, seconds_to_next_timer, seconds_to_run
from deviceapi_fake._crashes import raise_if_crashed
from deviceapi_fake._isolation import choosing_cluster
from deviceapi_fake._kubelet import Admission, FakeKubelet
from deviceapi_fake._profiles import DEFAULT_PROFILE
from deviceapi_fake._server import FakeServer
from deviceapi_fake._settling import POLL_SECONDS, is_busy

try:
    from deviceapi_agent._agent import Agent
    from deviceapi_fake._cluster_api import ClusterApi
    from deviceapi_fake._cluster_definitions import define_kinds
    from deviceapi_fake._cluster_pods import RunningPods, key_named, requests_for
    from deviceapi_fake._cluster_store import Key
except ImportError as error:
    raise ImportError("FakeCluster needs an extra: pip install 'node-device-api[kubernetes]'") from error

_NAMESPACE = "gpus"
# `run_for` fires timers this close together in one step. Otherwise each node's timer would cost a whole `settle`.
_MIN_STEP_SECONDS = 0.05


class FakeCluster(Openable):
    """Runs on the test's own event loop inside `async with`. A `Manager(cluster=True)` then runs on it.

    Args:
        flags, gpus, profile: Of each node's `FakeServer`.
        nodes: How many, which are called node-0, node-1 and so on, or their names.
        clock: By default a new `FakeClock`, which they all share.
    """

    def __init__(
        self,
        *flags: str,
        nodes: int | Sequence[str] = 2,
        gpus: int | None = None,
        profile: str | os.PathLike[str] = DEFAULT_PROFILE,
        clock: FakeClock | None = None,
    ) -> None:
        self.clock = clock or FakeClock()
        names = [f"node-{number}" for number in range(nodes)] if isinstance(nodes, int) else nodes
        self.nodes = {
            name: FakeServer(*flags, f"--node-name={name}", gpus=gpus, profile=profile, clock=self.clock)
            for name in names
        }
        """Each node's `FakeServer`, by name. After using its controls, call this cluster's `settle`."""
        self.kubeconfig = ""
        """The path of a kubeconfig for this cluster while it is open, as for `device-ctl --kubeconfig`."""
        self._api = ClusterApi(self.clock)
        self._api.define_kinds = self._define_kinds
        self._pods = RunningPods(self._api.store, self.clock)
        self._kubelets = contextlib.AsyncExitStack()
        self._agents: dict[str, tuple[Agent, asyncio.Task[None], asyncio.Event]] = {}
        self._clientsets: list[Clientset] = []

    def clientset(self, *, user_agent: str = "", interceptors: Sequence[Interceptor] = ()) -> Clientset:
        """Returns an unopened cluster clientset, which uses `clock`, and which `settle` waits for."""
        if not self.kubeconfig:
            raise RuntimeError("the fake cluster is not running; use it inside 'async with'")
        clientset = Clientset.for_cluster(
            kubeconfig=self.kubeconfig, user_agent=user_agent, interceptors=interceptors, clock=self.clock
        )
        self._clientsets.append(clientset)
        return clientset

    @property
    def pods(self) -> list[str]:
        """The NAMESPACE/NAME of each pod of `run_pod` that has not ended, sorted."""
        return sorted(f"{key.namespace}/{key.name}" for key in self._pods.pods)

    @property
    def evicted(self) -> list[str]:
        """The NAMESPACE/NAME of each pod that has been evicted, in order, even if it has not ended yet."""
        return [f"{key.namespace}/{key.name}" for key in self._api.evicted]

    async def run_pod(
        self,
        name: str,
        *,
        node: str = "",
        gpus: int | Sequence[int | str] | Mapping[str, int] = 1,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        shutdown_seconds: float = 0,
    ) -> Admission:
        """Runs a ready Pod that holds GPUs, until it is evicted or deleted. Returns what its container got, settled.

        Args:
            name: `NAMESPACE/NAME`.
            node: It may be left out only if the cluster has one node.
            gpus: How many, or which by index or device ID, or how many of each resource.
            shutdown_seconds: How long on `clock` it keeps its GPUs once it is told to stop.
        """
        key = key_named("pods", name)
        if not node and len(self.nodes) == 1:
            (node,) = self.nodes
        if node not in self.nodes:
            raise ValueError(f"node must be one of {', '.join(self.nodes)}, not {node!r}")
        server = self.nodes[node]
        kubelet = await self._kubelet_of(server)
        requests, device_ids = requests_for(gpus, server.gpus, kubelet)
        metadata = {"labels": dict(labels or {}), "annotations": dict(annotations or {})}
        metadata = {part: values for part, values in metadata.items() if values}
        admission = await self._pods.run(key, kubelet, node, requests, device_ids, metadata, shutdown_seconds)
        await self.settle()
        return admission

    async def delete_pod(self, name: str) -> None:
        """Deletes a pod as kubectl would, whatever its disruption budget, and settles."""
        key = key_named("pods", name)
        if key not in self._api.store.objects:
            raise ValueError(f"there is no pod {name}")
        self._api.delete(key, {})
        await self.settle()

    async def add_disruption_budget(
        self,
        name: str,
        labels: Mapping[str, str],
        *,
        min_available: int | str | None = None,
        max_unavailable: int | str | None = None,
    ) -> None:
        """Makes a PodDisruptionBudget, called `NAMESPACE/NAME`, for that namespace's pods that have the labels."""
        if (min_available is None) == (max_unavailable is None):
            raise ValueError("give one of min_available and max_unavailable")
        key = key_named("poddisruptionbudgets", name)
        limit = {"maxUnavailable": max_unavailable} if min_available is None else {"minAvailable": min_available}
        spec = {"selector": {"matchLabels": dict(labels)}, **limit}
        self._api.store.create(key, {"metadata": {"name": key.name}, "spec": spec})
        await self.settle()

    async def _kubelet_of(self, server: FakeServer) -> FakeKubelet:
        """Returns the node's running kubelet. If there is none, it starts one, which lasts as long as the cluster."""
        simulation = server._simulation  # noqa: SLF001
        if running := [kubelet for kubelet in simulation.kubelets if kubelet.is_running]:
            return running[-1]
        simulation.cluster_kubelet = await self._kubelets.enter_async_context(server.kubelet())
        self._kubelets.callback(setattr, simulation, "cluster_kubelet", None)
        return simulation.cluster_kubelet

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        """Inside the block, a `Manager` and whatever follows $KUBECONFIG find this one of several open clusters."""
        with choosing_cluster(self.kubeconfig), cluster_stand_ins.choosing(self.kubeconfig):
            yield

    async def settle(self, timeout: float = 10) -> None:
        """Returns once nothing more would happen unless time passed. Raises `DeadlineExceeded`, naming what is busy."""
        deadline = asyncio.get_running_loop().time() + timeout
        while True:
            calls = len(self._api.calls)
            await self._until_done(deadline)
            self._define_kinds()
            revisions = self._revisions()
            for agent, _, _ in self._agents.values():
                agent.poll_now()
            await self._until_agents_idle(deadline)
            raise_if_crashed()
            if calls == len(self._api.calls) and revisions == self._revisions():
                return
            if asyncio.get_running_loop().time() > deadline:
                raise DeadlineExceeded("nothing settled: something keeps calling the cluster")

    def _define_kinds(self) -> None:
        servers = (node._simulation.server for node in self.nodes.values())  # noqa: SLF001
        define_kinds(self._api.store, (kind for server in servers if server for kind in server.catalog.kinds.values()))

    def _revisions(self) -> list[int | None]:
        servers = (node._simulation.server for node in self.nodes.values())  # noqa: SLF001
        return [server.store.revision if server else None for server in servers]

    async def _until_done(self, deadline: float) -> None:
        while True:
            for server in self.nodes.values():
                await server.settle(max(deadline - asyncio.get_running_loop().time(), 0))
            if not any(self._unfinished()):
                return
            await self._until_agents_idle(deadline)

    async def _until_agents_idle(self, deadline: float) -> None:
        while busy := list(self._unfinished()):
            if asyncio.get_running_loop().time() > deadline:
                raise DeadlineExceeded(f"nothing settled: {'; '.join(busy)}")
            if all(task.startswith("a watch") for task in busy):
                self._api.wake_watches()
            await asyncio.sleep(POLL_SECONDS)

    async def run_for(self, seconds: float | timedelta, *, timeout: float = 10) -> None:
        """Lets that much time pass on `clock`, and settles at every timer on the way, each within `timeout`."""
        span = seconds_to_run(seconds)
        await self.settle(timeout)
        end = self.clock.monotonic() + span
        while (left := end - self.clock.monotonic()) > 0:
            self.clock.advance(min(max(seconds_to_next_timer(self.clock), 0) + _MIN_STEP_SECONDS, left))
            await self.settle(timeout)

    async def stop_agent(self, node: str, *, gracefully: bool = True) -> None:
        """Stops a node's agent, and leaves its server running.

        The node is reported as silent at once or, without `gracefully`, when its Lease expires.
        """
        _, task, must_stop = self._agents.pop(node)
        if gracefully:
            must_stop.set()
        else:
            task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    async def start_agent(self, node: str) -> None:
        """Starts a node's agent again after `stop_agent`."""
        if node in self._agents:
            raise RuntimeError(f"the agent of {node} is already running")
        agent = self._new_agent(node)
        started = asyncio.Event()
        must_stop = asyncio.Event()

        async def run() -> None:
            async with agent.manager:
                started.set()
                await must_stop.wait()

        # The agent needs its own task, because a fixture and its test run in different ones.
        task = asyncio.create_task(run(), name=f"agent of {node}")
        task.add_done_callback(lambda _: started.set())
        self._agents[node] = agent, task, must_stop
        await started.wait()

    def _new_agent(self, node: str, **options: Any) -> Agent:
        return Agent(node, _NAMESPACE, target=self.nodes[node].target, kubeconfig=self.kubeconfig, **options)

    @contextlib.contextmanager
    def api_failing(self, status: int = HTTPStatus.SERVICE_UNAVAILABLE) -> Iterator[None]:
        """Ends every watch, and answers every call with that HTTP status until the block is left."""
        self._api.failing_with = status
        self._api.end_watches()
        try:
            yield
        finally:
            self._api.failing_with = None

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._api.serving())
            self.kubeconfig = self._api.kubeconfig
            for name, server in self.nodes.items():
                self._api.store.create(Key("nodes", "", name), {"metadata": {"name": name}, "spec": {}})
                server._simulation.cluster = self._api  # noqa: SLF001
                await stack.enter_async_context(server)
            await stack.enter_async_context(self._kubelets)
            stack.push_async_callback(self._pods.close)
            stack.push_async_callback(self._end_agents)
            for name in self.nodes:
                await self.start_agent(name)
            stand_in = StandIn(self.kubeconfig, self.clock, self._clientsets)
            cluster_stand_ins.append(stand_in)
            stack.callback(cluster_stand_ins.remove, stand_in)
            await self.settle()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._stack.aclose()
        finally:
            self.kubeconfig = ""

    async def _end_agents(self) -> None:
        while self._agents:
            _, (_, task, _) = self._agents.popitem()
            await stop_task(task)

    def _unfinished(self) -> Iterator[str]:
        """Yields a description of each watch and controller that still has work to do."""
        of_cluster = [each.statistics() for each in self._clientsets]
        simulations = (node._simulation for node in self.nodes.values())  # noqa: SLF001
        on_nodes = [each.statistics() for simulation in simulations for each in simulation.clientsets]
        of_agents = [agent.manager.clientset.statistics() for agent, _, _ in self._agents.values()]
        watchers = [each for statistics in of_cluster for each in statistics.informers]
        watchers += (each for statistics in on_nodes for each in statistics.informers if each.is_of_kubernetes)
        for election in (statistics.election for statistics in (*of_cluster, *on_nodes)):
            if election and election.is_busy:
                yield f"the election for {election.lease} is under way"
        yield from self._pods.unfinished()
        for agent, task, _ in self._agents.values():
            if task.done():
                task.result()  # This re-raises the error that ended the agent.
            reflectors = (reflector.statistics() for reflector in agent.caches.reflectors)
            # A failing watch is in back-off, so do not wait for it.
            watchers += (each for each in reflectors if not each.problem)
        for each in () if self._api.failing_with else watchers:
            if not each.connected or revision_of(each.resource_version) < self._api.store.version or each.backlog:
                yield f"a watch of {each.kind} is behind the cluster"
        for statistics in (*of_cluster, *on_nodes, *of_agents):
            yield from (f"{each.name} is still busy" for each in statistics.controllers if is_busy(each))
