"""Fifty nodes under random faults, killed agents and outages. The seed fixes what befalls them."""

import asyncio
import contextlib
import itertools
import json
import random
from collections import Counter

import pytest

from deviceapi.conditions import find_condition
from deviceapi.internal.fleet import repairs
from deviceapi_fake import AdmissionError
from tests.support.helpers import inside, ready
from tests.support.repair_cluster import BURN_IN, RepairCluster

SLOTS, REPAIRS_PER_HOUR, FAILURES_PER_HOUR = 6, 30, 12
ROUND_SECONDS = 30


class RestlessCluster(RepairCluster):
    """A whole `settle` has fifty servers poll four times. What is checked here must hold at any moment anyway."""

    async def settle(self, timeout=60):
        await asyncio.sleep(0.01)
        await self._until_agents_idle(asyncio.get_running_loop().time() + timeout)


class World:
    """Does to the cluster what hardware, users, kured and operators would, and keeps its own books."""

    def __init__(self, cluster, seed):
        self.cluster, self.random = cluster, random.Random(seed)
        self.reboots, self.tally, self.wrongs = Counter(), Counter(), []
        self._pod_numbers = itertools.count()
        cluster.plan = self._plan
        self._evict, cluster.api.evict = cluster.api.evict, self._checked_eviction

    def _plan(self, kind, gpu):
        if kind == "reset" and self.cluster.api.failing_with:
            self.wrongs.append(f"{gpu} was reset with the API server away")
        chance = random.Random(f"{gpu} {kind} {sum(run.gpu == gpu for run in self.cluster.runs)}")
        return chance.choice([0, 20, 50]), int(chance.random() < 0.1)

    def _checked_eviction(self, key, uid):
        node, (gpu,) = self.cluster.admitted[key.name]
        if not inside(self.cluster.nodes[node]).running.inventory.records[gpu].faults:
            self.wrongs.append(f"{key.name} was evicted from the good {gpu}")
        return self._evict(key, uid)

    def _any_gpu(self):
        node = self.random.choice(list(self.cluster.nodes))
        return node, self.random.choice(self.cluster.nodes[node].gpus)

    async def start_pods(self, count):
        for node, gpu in [self._any_gpu() for _ in range(count)]:
            with contextlib.suppress(AdmissionError):
                await self.cluster.admit(f"pod-{next(self._pod_numbers)}", gpu, node)

    async def break_things(self):
        for _ in range(4):
            (node, gpu), kind = self._any_gpu(), self.random.choice([48, 48, 119, 79, 56, "warning", "incurable"])
            server = self.cluster.nodes[node]
            if kind == "incurable":
                self.cluster.incurable.add(gpu)
                await server.require_reset(gpu)
            elif kind == "warning":
                await server.set_vitals(gpu, remap_pending=True)
            else:
                await server.inject_xid(gpu, kind)
        for run in self.cluster.runs[-3:]:  # What was cured often comes back.
            if random.Random(f"{run.gpu} {run.began}").random() < 0.2:
                await self.cluster.nodes[run.node].inject_xid(run.gpu, 119)

    async def kill_agents(self):
        """With no settling first, so that it is in the middle of whatever the last faults began."""
        at_work = {run.node for run in self.cluster.runs[-2:]}
        for node in at_work | {self._any_gpu()[0] for _ in range(2)}:
            await self.cluster.stop_agent(node, gracefully=False)
            if random.Random(f"{node} {self.cluster.clock.monotonic()}").random() < 0.2:
                self.cluster.commands[node].kill()
            await self.cluster.start_agent(node)
            self.tally["kills"] += 1

    async def act_as_kured_and_operator(self):
        cluster = self.cluster
        for node in [node for node in cluster.nodes if cluster.sentinel(node).exists()]:
            for pod in [pod for pod, (where, _) in cluster.admitted.items() if where == node]:
                await cluster.end(pod)
            self.reboots.update(
                gpu.spec.uuid for gpu in (await cluster.clients[node].list()).items if _step(gpu) == "RebootRequested"
            )
            await cluster.stop_agent(node, gracefully=False)
            cluster.commands[node].kill()
            cluster.sentinel(node).unlink(missing_ok=True)
            await cluster.nodes[node].reboot()
            await cluster.start_agent(node)
        if repairs.stops_of(cluster.brake()):
            self.tally["trips"] += 1
            cluster.annotate_brake(repairs.TRIPPED, None)


def _step(gpu):
    return condition.reason if (condition := find_condition(gpu, repairs.PROGRESS)) else ""


def most_at_once(runs):
    return max(sum(other.began <= run.began < other.ends for other in runs) for run in runs)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1, marks=pytest.mark.simulation),
        *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 6)),
    ],
)
async def test_fifty_nodes_keep_every_budget_and_end_in_service_or_with_a_person(seed, loop_errors):
    limits = {"max_repairs_per_hour": REPAIRS_PER_HOUR, "max_failures_per_hour": FAILURES_PER_HOUR}
    async with RestlessCluster(nodes=50, burn_in_command=BURN_IN, max_concurrent_repairs=SLOTS, **limits) as cluster:
        world = World(cluster, seed)
        await world.start_pods(50)
        for number in range(10):
            with cluster.api_failing() if number in (3, 7) else contextlib.nullcontext():
                await world.start_pods(3)
                await world.break_things()
                await world.kill_agents()
                await cluster.let_pass(ROUND_SECONDS, step=ROUND_SECONDS)
            await world.act_as_kured_and_operator()

        for _ in range(60):
            await cluster.let_pass(2 * ROUND_SECONDS, step=2 * ROUND_SECONDS)
            await world.act_as_kured_and_operator()
            gpus = [gpu for client in cluster.clients.values() for gpu in (await client.list()).items]
            # A warning may wait for ever, in service.
            if all(
                _step(gpu) == "NeedsPerson" or (ready(gpu).status == "True" and not gpu.status.releases) for gpu in gpus
            ):
                break
        else:
            pytest.fail(f"still at work: {Counter(map(_step, gpus))}")

    resets = [run for run in cluster.runs if run.kind == "reset"]
    assert world.wrongs == []
    assert not [run for run in cluster.runs if run.was_held]
    assert not [run for run in resets if run.had_the_driver_open]
    assert not [gpu for gpu in gpus if gpu.status.releases or (gpu.status.faults and ready(gpu).status != "False")]
    assert max((Counter(run.gpu for run in resets) + world.reboots).values()) == 2
    assert 1 < most_at_once(cluster.runs) <= SLOTS
    for node in {run.node for run in cluster.runs}:
        assert most_at_once([run for run in cluster.runs if run.node == node]) <= 1
    brakes = [change.new for change in cluster.store.history if change.key.name == repairs.BRAKE]
    for annotation, limit in ((repairs.REPAIRS, REPAIRS_PER_HOUR), (repairs.FAILURES, FAILURES_PER_HOUR)):
        assert all(
            len(json.loads(each["metadata"].get("annotations", {}).get(annotation, "{}"))) <= limit for each in brakes
        )
    assert len(resets) <= REPAIRS_PER_HOUR * (world.tally["trips"] + 1)
    # It was no quiet day.
    assert min(len(cluster.evicted), len(world.reboots), world.tally["trips"]) > 0
    print(f"{len(resets)} resets, {len(cluster.evicted)} evictions, {len(world.reboots)} reboots, {world.tally}")
