"""A fake cluster whose agents repair, with kubelets, pods, and a stand-in for the commands that they run."""

import contextlib
import dataclasses
import tempfile
import uuid
from datetime import timedelta
from pathlib import Path

from deviceapi.conditions import find_condition
from deviceapi.internal.cluster.leases import holder_of
from deviceapi.internal.cluster.shares import Limit
from deviceapi.internal.fleet import repairs
from deviceapi.v1alpha1 import Condition
from deviceapi_agent._burn_in.policy import BurnInPolicy
from deviceapi_agent._commands.runner import Outcome
from deviceapi_agent._repair.policy import Mode, Policy
from deviceapi_fake import AdmissionError, FakeClock, FakeCluster
from deviceapi_fake._cluster_store import Key
from tests.support.helpers import inside
from tests.support.mig_layouts import MigLayouts
from tests.support.simulated_monitor import SimulatedMonitor

BURN_IN = "burn in"
MAKE_LAYOUT = "make layout"


@dataclasses.dataclass
class Run:
    kind: str
    node: str
    gpu: str
    began: float
    ends: float
    code: int | None
    was_held: bool
    had_the_driver_open: bool
    command: str = ""
    last_line: str = ""


class Commands:
    """One node's `CommandRunner`. Like their files, it outlives the node's agents."""

    def __init__(self, cluster, node):
        self._cluster, self._node, self._runs = cluster, node, {}

    def prepare(self):
        self._runs[id := uuid.uuid4().hex] = None
        return id

    def start(self, id, command, target, _seconds):
        gpu = target.spec.uuid
        cluster, server, now = self._cluster, self._cluster.nodes[self._node], self._cluster.clock.monotonic()
        kind = (
            BURN_IN
            if command == BURN_IN or "built_in" in command
            else MAKE_LAYOUT
            if "mig -cgi" in command
            else "reset"
        )
        seconds, code = cluster.plan(kind, gpu)
        if kind == "reset" and any(each.is_running for each in cluster.monitors if each.node == self._node):
            code = 255  # The driver refuses to reset a GPU that is open.
        is_held = any(gpu in held for node, held in cluster.admitted.values() if node == self._node)
        self._runs[id] = Run(kind, self._node, gpu, now, now + seconds, code, is_held, server.driver_is_open)
        self._runs[id].command = command
        self._runs[id].last_line = cluster.report_of(gpu) if kind == BURN_IN else ""
        cluster.runs.append(self._runs[id])
        if (kind, code) == ("reset", 0) and gpu not in cluster.incurable:
            inside(server).node.reset(gpu)
        if (kind, code) == ("reset", 0):
            cluster.layouts[self._node].lose(gpu)
        if (kind, code) == (MAKE_LAYOUT, 0):
            cluster.layouts[self._node].make_again(gpu)

    def outcome(self, id):
        if (run := self._runs.get(id)) is None:
            return Outcome(has_started=id not in self._runs)
        if (ago := self._cluster.clock.monotonic() - run.ends) < 0:
            return Outcome(is_running=True)
        return Outcome(code=run.code, ended=self._cluster.clock.now() - timedelta(seconds=ago), last_line=run.last_line)

    async def stop(self, id):
        if (run := self._runs.get(id)) and run.ends > self._cluster.clock.monotonic():
            run.ends, run.code = self._cluster.clock.monotonic(), 143

    def forget(self, id):
        self._runs.pop(id, None)

    def kill(self):
        """As the end of the agent's container does."""
        now = self._cluster.clock.monotonic()
        for run in (each for each in self._runs.values() if each and each.ends > now):
            run.ends, run.code = now, None


class RepairCluster(FakeCluster):
    def __init__(self, *flags, nodes=1, gpus=2, profile="h100", other_nodes=lambda clock: {}, **policy):
        """`other_nodes` makes further servers by name, for nodes that are not like the rest."""
        super().__init__(
            "--mig-strategy=mixed", *flags, nodes=nodes, gpus=gpus, profile=profile, clock=FakeClock(frozen=True)
        )
        self.nodes |= other_nodes(self.clock)
        self.policy, self.burn_in = Policy(mode=Mode.ON), BurnInPolicy()
        self._change_policies(policy)
        self.report_of = lambda gpu: ""
        """What the built-in test prints."""
        self.commands = {node: Commands(self, node) for node in self.nodes}
        self.layouts = {node: MigLayouts(inside(server).node) for node, server in self.nodes.items()}
        self.plan = lambda kind, gpu: (0, 0)
        """How long a command takes, and its exit code."""
        self.interceptors = []
        self.monitors = []
        self.runs, self.incurable, self.hung_pods = [], set(), set()
        self.admitted, self.kubelets, self.clients = {}, {}, {}
        self.api, self.store = self._api, self._api.store
        self.store.create(Key("namespaces", "", "default"), {"metadata": {"name": "default"}})

    @property
    def evicted(self):
        """All of its pods are in one namespace."""
        return [name.removeprefix("default/") for name in super().evicted]

    def _change_policies(self, changes):
        limits = (name for name in changes if name.endswith(("_repairs", "_hour", "_burn_ins", "_failures")))
        changes = changes | {name: Limit.parse(changes[name]) for name in limits}
        of_burn_in = {name: changes.pop(name) for name in list(changes) if hasattr(self.burn_in, name)}
        self.policy = dataclasses.replace(self.policy, **changes)
        self.burn_in = dataclasses.replace(self.burn_in, **of_burn_in)

    def _new_agent(self, node):
        policy = dataclasses.replace(self.policy, reboot_sentinel=self.sentinel(node), host_proc=self.proc(node))
        agent = super()._new_agent(node, repair=policy, burn_in=self.burn_in, runner=self.commands[node])
        for interceptor in self.interceptors:
            agent.manager.clientset.add_interceptor(interceptor)
        return agent

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            await super().__aenter__()
            stack.push_async_callback(super().__aexit__)
            for name, server in self.nodes.items():
                self.kubelets[name] = await stack.enter_async_context(server.kubelet())
                self.clients[name] = (await stack.enter_async_context(server.clientset())).device_v1alpha1.gpus
            await self.settle()
            self._whole = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._whole.aclose()

    async def settle(self, timeout=60):
        """One call may cover the repairs of a whole node, which a busy machine does not finish in the usual 10 s."""
        await super().settle(timeout)

    def sentinel(self, node="node-0"):
        return self.folder / f"{node}.reboot-required"

    def proc(self, node="node-0"):
        return self.folder / f"{node}.proc"

    async def add_monitor(self, node="node-0", name="dcgm-exporter", **options):
        """Runs a `SimulatedMonitor`, which has all of the node's GPUs open."""
        minors = [gpu.status.hardware.minor_number for gpu in (await self.clients[node].list()).items]
        self.monitors.append(monitor := SimulatedMonitor(self, node, name, minors, **options))
        await self.settle()
        return monitor

    def node_labels(self, node="node-0"):
        return self.store.get(Key("nodes", "", node))["metadata"].get("labels", {})

    def label_node(self, labels, node="node-0"):
        self.store.patch(Key("nodes", "", node), {"metadata": {"labels": labels}}, of_status=False)

    async def admit(self, pod, device, node="node-0", *, resource="nvidia.com/gpu", init=False, **metadata):
        self.store.create(
            Key("pods", "default", pod), {"metadata": {"name": pod, **metadata}, "spec": {"nodeName": node}}
        )
        try:
            await self.kubelets[node].admit(pod, {resource: 1}, device_ids=[device], init=init)
        except AdmissionError:
            self.store.delete(Key("pods", "default", pod))
            raise
        hardware = inside(self.nodes[node]).node.gpus
        parents = {gpu for gpu in hardware if device in (gpu, *(mig.uuid for mig in hardware[gpu].mig_devices))}
        self.admitted[pod] = node, parents

    async def end(self, pod):
        self.store.delete(Key("pods", "default", pod))
        await self.kubelets[self.admitted.pop(pod)[0]].end(pod)

    async def let_pass(self, seconds, step=6):
        """Evicted pods end meanwhile."""
        await self.settle()
        for _ in range(int(seconds // step)):
            for monitor in self.monitors:
                monitor.follow_the_labels()
            self.clock.advance(step)
            await self.settle()
            ending = [
                pod
                for pod in self.admitted
                if "deletionTimestamp" in self.store.get(Key("pods", "default", pod))["metadata"]
            ]
            for pod in set(ending) - self.hung_pods:
                await self.end(pod)
                await self.settle()

    async def restart_agent(self, node="node-0", **policy):
        self._change_policies(policy)
        await self.stop_agent(node, gracefully=False)
        await self.start_agent(node)
        await self.settle()

    async def gpu(self, index=0, node="node-0"):
        return await self.clients[node].get(self.nodes[node].gpus[index])

    async def step(self, index=0, node="node-0"):
        return find_condition(await self.gpu(index, node), repairs.PROGRESS) or Condition()

    async def retry(self, index=0, node="node-0"):
        await self.clients[node].set_condition(
            self.nodes[node].gpus[index], Condition(type=repairs.RETRY, status="True")
        )

    def resets(self):
        return [run.gpu for run in self.runs if run.kind == "reset"]

    def brake(self):
        return self.store.get(Key("leases", "gpus", repairs.BRAKE))

    def slot_holders(self):
        slots = (
            each for key, each in self.store.all_of("leases", "gpus").items() if key.name.startswith("gpu-repair-")
        )
        return sorted(filter(None, (holder_of(slot, self.clock.now()) for slot in slots)))

    def annotate_brake(self, annotation, text):
        self.store.patch(
            Key("leases", "gpus", repairs.BRAKE), {"metadata": {"annotations": {annotation: text}}}, of_status=False
        )

    def events(self, kind):
        found = (each for key, each in self.store.objects.items() if key.plural == "events")
        return [each for each in found if each["involvedObject"]["kind"] == kind]
