"""Fifty nodes under all that can befall repair. The seed fixes what that is, and the `World` checks each action."""

import asyncio
import contextlib
from collections import Counter

import msgspec
import pytest

from deviceapi.conditions import find_condition
from deviceapi.internal.fleet import repairs
from deviceapi_agent._repair.ledger import ledger_of
from deviceapi_agent._repair.monitors.labels import PAUSED_UNTIL
from deviceapi_fake import FakeServer
from tests.support.helpers import inside, ready
from tests.support.repair_cluster import BURN_IN, RepairCluster
from tests.support.repair_world import World

SLOTS, REPAIRS_PER_HOUR, FAILURES_PER_HOUR = 6, 25, 8
ROUND_SECONDS = 30
KINDS = [48, 48, 119, 79, 56, "warning", "incurable", "hang", "full disk", "swap", "flapping"]


class RestlessCluster(RepairCluster):
    """A whole `settle` has fifty servers poll four times. What is checked here must hold at any moment anyway."""

    hung = ()

    async def settle(self, timeout=120):
        await asyncio.sleep(0.01)
        idle = asyncio.ensure_future(self._until_agents_idle(asyncio.get_running_loop().time() + timeout))
        while not idle.done():
            for node in self.hung:  # Otherwise a call to its driver would wait in real time.
                await inside(self.nodes[node]).catch_up()
            await asyncio.wait([idle], timeout=0.1)
        idle.result()


def other_nodes(clock):
    shapes = {"mig": (["--mig-strategy=mixed"], "a100-mig"), "dra": (["--dra"], "h100")}
    return {
        f"{shape}-{number}": FakeServer(*flags, f"--node-name={shape}-{number}", gpus=2, profile=profile, clock=clock)
        for shape, (flags, profile) in shapes.items()
        for number in range(8)
    }


def step_of(gpu):
    return condition.reason if (condition := find_condition(gpu, repairs.PROGRESS)) else ""


def layout_of(gpu):
    return sorted(mig.profile for mig in gpu.status.hardware.mig_devices)


def most_at_once(runs):
    return max(sum(other.began <= run.began < other.ends for other in runs) for run in runs)


async def all_gpus(cluster):
    return [gpu for client in cluster.clients.values() for gpu in await client.list()]


async def run_through_bad_times(cluster, world):
    await world.start_pods(50)
    for node, kind in (("mig-0", "one MIG device"), ("mig-1", "one MIG device"), ("mig-2", 48), ("dra-0", 48)):
        await world.start_pod(node, cluster.nodes[node].gpus[0])
        await world.break_gpu(kind, node, cluster.nodes[node].gpus[0])
    kinds = KINDS * 3
    world.random.shuffle(kinds)
    for number in range(len(kinds) // 3):
        with cluster.api_failing() if number in (3, 7) else contextlib.nullcontext():
            world.fail_calls(4)
            await world.start_pods(3)
            await world.flap()
            with world.full_disks:
                for kind in sorted(kinds[3 * number : 3 * number + 3], key=lambda kind: kind == "full disk"):
                    await world.break_gpu(kind)
                await world.kill_agents()
                await cluster.let_pass(ROUND_SECONDS, step=ROUND_SECONDS / 2)
        await world.act_as_kured_and_operator()


async def run_until_at_rest(cluster, world):
    """A warning may wait for long, in service."""
    for number in range(80):
        seconds = 2 * ROUND_SECONDS if number % 8 < 7 else 900  # The long steps let deadlines pass.
        await cluster.let_pass(seconds, step=seconds)
        await world.act_as_kured_and_operator()
        gpus = await all_gpus(cluster)
        at_work = [gpu for gpu in gpus if step_of(gpu) != "NeedsPerson" and ready(gpu).status == "False"]
        if not (at_work or cluster.slot_holders() or any(cluster.sentinel(node).exists() for node in cluster.nodes)):
            await cluster.let_pass(2 * ROUND_SECONDS, step=ROUND_SECONDS)
            return
    pytest.fail(f"still at work: {[(gpu.key, find_condition(gpu, repairs.PROGRESS), ready(gpu)) for gpu in at_work]}")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1, marks=pytest.mark.simulation),
        *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 6)),
    ],
)
async def test_fifty_nodes_harm_nobody_keep_every_limit_and_end_in_service_or_with_a_person(seed, loop_errors):
    limits = {"max_repairs_per_hour": REPAIRS_PER_HOUR, "max_failures_per_hour": FAILURES_PER_HOUR}
    policy = {"burn_in_command": BURN_IN, "max_concurrent_repairs": SLOTS, **limits}
    async with RestlessCluster(nodes=34, other_nodes=other_nodes, **policy) as cluster:
        for node in list(cluster.nodes)[::2]:
            await cluster.add_monitor(node)
        layouts = {gpu.key: layout_of(gpu) for gpu in await all_gpus(cluster)}
        world = World(cluster, seed)
        cluster.hung = world.hung
        await run_through_bad_times(cluster, world)
        await run_until_at_rest(cluster, world)
        gpus = await all_gpus(cluster)
        paused_nodes = [node for node in cluster.nodes if PAUSED_UNTIL in cluster.node_labels(node)]
        for node in world.hung:
            await cluster.nodes[node].resume_driver()

    # Nobody was harmed.
    resets = [run for run in cluster.runs if run.kind == "reset"]
    assert world.wrongs == []
    assert not [run for run in cluster.runs if run.was_held]
    assert not [run for run in resets if run.had_the_driver_open]
    assert paused_nodes == []
    assert all(monitor.is_running for monitor in cluster.monitors)

    # Only sound GPUs are in service, and as they were.
    in_service = [gpu for gpu in gpus if ready(gpu).status == "True"]
    assert not [gpu.key for gpu in in_service if gpu.spec.uuid in world.broken[gpu.spec.uuid] | world.taken_out]
    assert not [gpu.key for gpu in in_service if layout_of(gpu) != layouts.get(gpu.key, [])]

    # Every limit was kept, and the brake counted only nodes that acted.
    assert max(len(ledger_of(gpu).attempts) + len(ledger_of(gpu).fruitless_drains) for gpu in gpus) == 2
    assert max(world.attempts.values()) <= 2
    assert max(world.evictions.values()) <= 2
    assert 1 < most_at_once(cluster.runs) <= SLOTS
    for node in {run.node for run in cluster.runs}:
        assert most_at_once([run for run in cluster.runs if run.node == node]) <= 1
    for change in (change for change in cluster.store.history if change.key.name == repairs.BRAKE):
        annotations = change.new["metadata"].get("annotations", {})
        for annotation, limit in ((repairs.REPAIRS, REPAIRS_PER_HOUR), (repairs.FAILURES, FAILURES_PER_HOUR)):
            counted = msgspec.json.decode(annotations.get(annotation, "{}"))
            assert len(counted) <= limit
            assert counted.keys() <= world.acted

    # It was no quiet day.
    monitors_paused = sum(monitor.starts > 1 for monitor in cluster.monitors)
    assert min(len(cluster.evicted), monitors_paused, world.tally["reboots"], world.tally["failed calls"]) > 0
    print(f"{len(resets)} resets, {len(cluster.evicted)} evictions, {monitors_paused} monitors paused, {world.tally}")
    print(Counter(map(step_of, gpus)))
