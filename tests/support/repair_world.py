"""Does to a `RepairCluster` what hardware, users, kured and operators would, and checks repair against what is true."""

import contextlib
import itertools
import random
import uuid
from collections import Counter, defaultdict
from http import HTTPStatus

from deviceapi.errors import Unavailable
from deviceapi.internal.fleet import repairs
from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_fake import AdmissionError
from deviceapi_fake._cluster_store import Refusal
from deviceapi_fake._crashes import CLUSTER_OUTAGE
from tests.support.helpers import condition, inside
from tests.support.repair_cluster import MAKE_LAYOUT

FLAPPING = condition("MonitorReady", False, recommended_action="COMPONENT_RESET")


class World:
    """It keeps its own books on what is broken, and never asks the servers."""

    def __init__(self, cluster, seed):
        self.cluster, self.random = cluster, random.Random(seed)
        self.tally, self.wrongs = Counter(), []
        self.broken = defaultdict(set)
        """The faulty devices of each GPU: itself, or some of its MIG devices."""
        self.flapping = {}
        """The node of each GPU whose monitor cannot make up its mind, and whether it now says False."""
        self.hung, self.taken_out, self.acted = set(), set(), set()
        self.attempts, self.evictions = Counter(), Counter()
        self.full_disks = contextlib.ExitStack()
        self._devices = {}
        self._pod_numbers = itertools.count()
        self._failing_calls = 0
        cluster.plan = self._plan
        self._evict, cluster.api.evict = cluster.api.evict, self._checked_eviction
        self._answer, cluster.api._answer = cluster.api._answer, self._answer_or_fail  # noqa: SLF001

    def machine(self, node):
        return inside(self.cluster.nodes[node]).node

    def is_faulty(self, gpu):
        return gpu not in self.taken_out and bool(self.broken[gpu] or self.flapping.get(gpu, ("", False))[1])

    def _node_of(self, gpu):
        return next(name for name, server in self.cluster.nodes.items() if gpu in server.gpus)

    def _plan(self, kind, gpu):
        node = self._node_of(gpu)
        chance = random.Random(f"{gpu} {kind} {sum(run.gpu == gpu for run in self.cluster.runs)}")
        code = int(chance.random() < 0.15 and kind != MAKE_LAYOUT)
        if kind == "reset":
            self.acted.add(node)
            self.attempts[gpu] += 1
            self._expect(not self.cluster.api.failing_with, f"{gpu} was reset with the API server away")
            self._expect(gpu not in self.taken_out, f"{gpu} was reset, though it was taken out")
            is_open = any(each.is_running for each in self.cluster.monitors if each.node == node)
            self._expect(not is_open, f"{gpu} was reset while a monitor had it open")
            if not (code or gpu in self.cluster.incurable):
                self.broken[gpu].clear()
        return chance.choice([0, 20, 50]), code

    def _checked_eviction(self, key, uid):
        node, (gpu,) = self.cluster.admitted[key.name]
        held = self._devices[key.name]
        is_hit = bool({held, gpu} & self.broken[gpu]) or self.flapping.get(gpu, ("", False))[1]
        self._expect(is_hit and gpu not in self.taken_out, f"{key.name} was evicted from the sound {held}")
        self._expect(uid, f"{key.name} was evicted by its name alone")
        self._evict(key, uid)
        self.acted.add(node)
        self.evictions[gpu] += held == gpu

    async def _answer_or_fail(self, request, key, part):
        """Fails single calls, half of them only after they have taken effect."""
        if not (self._failing_calls and random.Random(len(self.cluster.api.calls)).random() < 0.05):
            return await self._answer(request, key, part)
        self._failing_calls -= 1
        self.tally["failed calls"] += 1
        if self._failing_calls % 2:
            await self._answer(request, key, part)
        raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "", f"{CLUSTER_OUTAGE} 503")

    def _expect(self, is_so, otherwise):
        if not is_so:
            self.wrongs.append(otherwise)

    def _any_gpu(self):
        node = self.random.choice([node for node in self.cluster.nodes if node not in self.hung])
        return node, self.random.choice([gpu for gpu in self.cluster.nodes[node].gpus if gpu not in self.taken_out])

    async def start_pod(self, node, gpu):
        migs = self.machine(node).gpus[gpu].mig_devices
        for mig in self.random.sample(list(migs), 2) if len(migs) > 1 else [None]:
            name = f"pod-{next(self._pod_numbers)}"
            self._devices[name] = mig.uuid if mig else gpu
            resource = f"nvidia.com/mig-{mig.profile}" if mig else "nvidia.com/gpu"
            with contextlib.suppress(AdmissionError):
                await self.cluster.admit(name, self._devices[name], node, resource=resource)

    async def start_pods(self, count):
        for _ in range(count):
            await self.start_pod(*self._any_gpu())

    async def break_gpu(self, kind, node="", gpu=""):
        node, gpu = (node, gpu) if node else self._any_gpu()
        server = self.cluster.nodes[node]
        migs = self.machine(node).gpus[gpu].mig_devices
        self.tally[kind] += 1
        if kind == "warning":
            await server.set_vitals(gpu, remap_pending=True)
        elif kind == "flapping":
            self.flapping.setdefault(gpu, (node, False))
        elif kind == "one MIG device" and migs:
            held = [number for number, mig in enumerate(migs) if mig.uuid in self._devices.values()] or [0]
            self.broken[gpu].add(migs[held[0]].uuid)
            await server.inject_xid(gpu, 95, mig=held[0])
        elif kind == "incurable":
            self.cluster.incurable.add(gpu)
            self.broken[gpu].add(gpu)
            await server.require_reset(gpu)
        else:
            self.broken[gpu].add(gpu)
            await server.inject_xid(gpu, kind if isinstance(kind, int) else 119)
        if kind == "hang":
            self.hung.add(node)
            await server.hang_driver()
        elif kind == "full disk":
            self.full_disks.enter_context(server.full_disk())
        elif kind == "swap":
            await self._reboot(node, swapping=gpu)

    async def flap(self):
        for gpu, (node, is_false) in self.flapping.items():
            gpus = self.cluster.clients[node]
            self.flapping[gpu] = node, True
            with contextlib.suppress(Unavailable):
                await (gpus.remove_condition(gpu, FLAPPING.type) if is_false else gpus.set_condition(gpu, FLAPPING))
                await self.cluster.settle()  # An eviction that was on its way is still a rightful one.
                self.flapping[gpu] = node, not is_false
            if not is_false:
                continue
            await self.start_pod(node, gpu)

    def fail_calls(self, count):
        self._failing_calls = count

    async def kill_agents(self):
        """With no settling first, so that it is in the middle of whatever the last faults began."""
        at_work = {run.node for run in self.cluster.runs[-2:]}
        for node in sorted(at_work | {self._any_gpu()[0] for _ in range(2)}):
            await self.cluster.stop_agent(node, gracefully=False)
            if random.Random(f"{node} {self.cluster.clock.monotonic()}").random() < 0.2:
                self.cluster.commands[node].kill()
            await self.cluster.start_agent(node)
            self.tally["kills"] += 1

    async def act_as_kured_and_operator(self):
        cluster = self.cluster
        asking = [node for node in cluster.nodes if cluster.sentinel(node).exists()]
        is_stopped = bool(repairs.stops_of(cluster.brake()))
        for node in [] if is_stopped else asking:
            tried = {run.gpu for run in cluster.runs if run.kind == "reset"} - self.taken_out
            has_cause = any(self.is_faulty(gpu) or gpu in tried for gpu in cluster.nodes[node].gpus)
            self._expect(has_cause, f"{node} asked for a reboot with no faulty GPU")
            self.acted.add(node)
            self.tally["reboots"] += 1
            await self._reboot(node)
        if is_stopped:
            self.tally["trips"] += 1
            cluster.annotate_brake(repairs.TRIPPED, None)

    async def _reboot(self, node, swapping=""):
        cluster, server = self.cluster, self.cluster.nodes[node]
        if cluster.sentinel(node).exists():
            self.acted.add(node)
        await cluster.stop_agent(node, gracefully=False)
        for pod in [pod for pod, (where, _) in cluster.admitted.items() if where == node]:
            await cluster.end(pod)
        cluster.commands[node].kill()
        cluster.sentinel(node).unlink(missing_ok=True)
        machine = self.machine(node)
        machine.resume()
        self.hung.discard(node)
        await server.stop()
        if swapping:
            self._put_in_a_new_gpu(machine, swapping)
        machine.reboot()
        cluster.layouts[node].make_again()  # NVIDIA's MIG manager does this.
        for gpu in server.gpus:
            self.broken[gpu].clear()
            if gpu in cluster.incurable and gpu not in self.taken_out:
                self.broken[gpu].add(gpu)
                machine.require_recovery(gpu)
        await server.start()
        await server.settle()
        await cluster.start_agent(node)

    def _put_in_a_new_gpu(self, machine, old):
        new = f"GPU-{uuid.UUID(int=self.random.getrandbits(128))}"
        hardware = Hardware.FromString(machine.gpus[old].SerializeToString())
        hardware.ClearField("mig_devices")
        hardware.mig_enabled = False
        machine.gpus = machine.gpus | {new: hardware}
        machine.vitals = machine.vitals | {new: machine.vitals[old]}
        machine.readings = machine.readings | {new: machine.readings[old]}
        machine.unplug(old)
        self.taken_out.add(old)
        self.flapping.pop(old, None)
