"""A manager's budgets. Each manager here stands for another replica, or another node's agent."""

import asyncio
import contextlib
import random

import pytest
from kubernetes.aio.client import V1Pod

from deviceapi import errors
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_client import Manager
from deviceapi_fake import FakeClock, FakeCluster
from deviceapi_fake._cluster_store import Key, Refusal


@pytest.fixture
async def cluster(loop_errors):
    async with FakeCluster(nodes=0, clock=FakeClock(frozen=True)) as cluster:
        yield cluster


@pytest.fixture
async def new_budget(cluster):
    async with contextlib.AsyncExitStack() as stack:

        async def new_budget(name="drains", program="replica", leader_election="", **limits):
            manager = Manager(program, cluster=True, leader_election=leader_election)
            await stack.enter_async_context(manager.clientset)
            return manager.budget(name, **limits)

        yield new_budget


async def allowed(budget, names):
    return "".join([name for name in names if await budget.acquire(name)])


async def test_an_action_keeps_its_slot_across_replicas_until_it_is_released(new_budget):
    assert await allowed(await new_budget(at_once=2), "abc") == "ab"
    second = await new_budget(at_once=2)
    assert await allowed(second, "cab") == "ab"
    await second.release("a")
    assert await allowed(second, "cd") == "c"


async def test_asking_again_counts_nothing_but_acting_again_does(new_budget):
    budget = await new_budget(at_once=1, per_hour=2)
    for _ in range(2):
        assert await allowed(budget, "aaa") == "aaa"
        await budget.release("a")
    assert not await budget.acquire("a")


async def test_another_program_cannot_release_a_slot_and_another_replica_can(new_budget):
    first, replica, other = [await new_budget(program=name, at_once=1) for name in ("drainer", "drainer", "flasher")]
    await replica.release("a")
    assert await first.acquire("a")
    await other.release("a")
    assert not await other.acquire("a")
    await replica.release("a")
    assert not await first.is_under_way("a")


async def test_each_new_attempt_counts_and_keeps_the_one_slot(new_budget):
    budget = await new_budget(at_once=1, per_hour=2)
    assert [await budget.acquire("a", attempt=attempt) for attempt in "11223"] == [True] * 4 + [False]
    assert await budget.is_under_way("a")


async def test_the_hour_slides(cluster, new_budget):
    budget = await new_budget(per_hour=2)
    assert await allowed(budget, "a") == "a"
    cluster.clock.advance(1800)
    assert await allowed(budget, "ab") == "a"
    cluster.clock.advance(1798)
    assert await allowed(await new_budget(per_hour=2), "c") == ""
    cluster.clock.advance(3)
    assert await allowed(budget, "cd") == "c"


async def test_a_forgotten_action_ends_and_one_that_is_asked_for_does_not(cluster, new_budget):
    budget = await new_budget(at_once=2, timeout=100)
    assert await allowed(budget, "ab") == "ab"
    cluster.clock.advance(60)
    assert await budget.acquire("a")
    cluster.clock.advance(60)
    assert await allowed(budget, "cd") == "c"


async def test_actions_that_began_under_a_higher_limit_count_against_a_lower_one(new_budget):
    before = await new_budget(at_once=4)
    assert await allowed(before, "abcd") == "abcd"
    after = await new_budget(at_once=2)
    for name in "ab":
        await after.release(name)
    assert await allowed(after, "ecd") == "cd"


async def test_budgets_of_other_names_and_namespaces_are_apart(new_budget):
    for name in ("drains", "drains-0", "other/drains"):
        assert await allowed(await new_budget(name, at_once=1, per_hour=1), "ab") == "a"


@pytest.mark.parametrize("seed", range(3))
async def test_replicas_that_race_never_pass_either_limit(cluster, new_budget, seed):
    chance = random.Random(seed)
    under_way, begun, most = set(), [], []

    async def work(budget, number):
        for attempt in range(12):
            with contextlib.suppress(errors.Conflict):
                if await budget.acquire(name := f"{number}-{attempt}"):
                    under_way.add(name)
                    begun.append(name)
                    most.append(len(under_way))
                    for _ in range(chance.randrange(200)):
                        await asyncio.sleep(0)
                    under_way.remove(name)
                    await budget.release(name)
            cluster.clock.advance(31)

    budgets = [await new_budget(at_once=2, per_hour=9) for _ in range(5)]
    await asyncio.gather(*(work(budget, number) for number, budget in enumerate(budgets)))
    assert max(most) <= 2
    assert 2 < len(begun) <= 9


async def test_a_replica_that_dies_between_counting_and_taking_its_slot_wastes_nothing(
    cluster, new_budget, monkeypatch
):
    store = cluster._api.store  # noqa: SLF001
    patch = store.patch

    def refuse_slots(key, *arguments, **options):
        if ".slot-" in key.name:
            raise Refusal(503, "", "gone")
        return patch(key, *arguments, **options)

    with monkeypatch.context() as patches, pytest.raises(errors.Unavailable):  # noqa: PT012
        patches.setattr(store, "patch", refuse_slots)
        await (await new_budget(at_once=3, per_hour=2)).acquire("a")
    assert await allowed(await new_budget(at_once=3, per_hour=2), "bcd") == "bc"


async def test_nothing_is_allowed_without_the_cluster(cluster, new_budget):
    budget = await new_budget(at_once=1)
    assert await budget.acquire("a")
    with cluster.api_failing(), pytest.raises(errors.Unavailable):
        await budget.acquire("a")


async def test_a_damaged_count_allows_nothing_and_is_named(cluster, new_budget):
    metadata = {"name": "drains.hourly", "annotations": {"device.nvidia.com/actions": "many"}}
    cluster._api.store.create(Key("leases", "default", "drains.hourly"), {"metadata": metadata})  # noqa: SLF001
    with pytest.raises(errors.Invalid, match=r"default/drains\.hourly is damaged"):
        await (await new_budget(per_hour=5)).acquire("a")


async def test_a_fleet_of_refusals_and_releases_costs_the_cluster_one_read(cluster, new_budget):
    budget = await new_budget(at_once=1, leader_election="ops/leader")
    assert await allowed(budget, "a") == "a"
    calls = cluster._api.calls  # noqa: SLF001
    before = len(calls)
    for number in range(1000):
        assert not await budget.acquire(f"faulty-{number}")
        await budget.release(f"sound-{number}")
    assert len(calls) - before == 1


async def test_shares_are_of_the_fleet_and_nodes_agents_share_a_budget():
    async with FakeCluster(nodes=2, gpus=4) as cluster:
        first, second = (Manager("agent", target=node.target) for node in cluster.nodes.values())
        async with first, second:
            assert await allowed(first.budget("half", at_once="50%"), "abc") == "abc"
            assert await allowed(second.budget("half", at_once="50%"), "abc") == "a"
            assert await allowed(first.budget("nodes", per_hour="99%", share_of=GpuNode), "ab") == "a"
            assert await allowed(first.budget("tiny", per_hour="0.1%"), "ab") == "a"
            assert await allowed(first.budget("none", per_hour="0%"), "ab") == ""


async def test_a_refused_reconciler_runs_again_when_there_is_room():
    manager = Manager("drainer", cluster=True)
    budget = manager.budget("drains", at_once=1, per_hour=2)
    begun = []

    @manager.reconciler(Gpu)
    async def begin(gpu):
        if gpu.key not in begun and await budget.acquire(gpu):
            begun.append(gpu.key)

    async with FakeCluster(nodes=1, gpus=3) as cluster, manager:
        await cluster.settle()
        for count in (2, 2):
            await budget.release(begun[-1])
            await cluster.settle()
            assert len(begun) == count
        cluster.clock.advance(3602)
        await cluster.settle()
        assert len(begun) == 3


async def test_a_gone_object_frees_its_slot_and_a_refusal_keeps_a_finalizer():
    manager = Manager("cleaner", cluster=True)
    budget = manager.budget("cleanups", at_once=1)
    cleaned = []

    @manager.reconciler(V1Pod, finalizer="example.com/clean")
    async def clean(pod):
        if await budget.acquire(pod) and pod.metadata.deletion_timestamp:
            cleaned.append(pod.metadata.name)

    async with FakeCluster(nodes=1, gpus=2) as cluster, manager:
        for name in ("first", "second"):
            await cluster.run_pod(name)
        await cluster.delete_pod("second")
        assert cleaned == []
        await cluster.delete_pod("first")
        assert list(dict.fromkeys(cleaned)) == ["first", "second"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "at_once, per_hour or both"),
        ({"at_once": 0.05}, "at_once"),
        ({"at_once": True}, "at_once"),
        ({"at_once": -1}, "at_once"),
        ({"per_hour": 1001}, "per_hour"),
        ({"per_hour": "101%"}, "per_hour"),
        ({"per_hour": "five"}, "per_hour"),
        ({"at_once": 1, "timeout": 0}, "timeout"),
        ({"at_once": 1, "share_of": "nodes"}, "share_of"),
        ({"at_once": 1, "name": "GPU drains"}, "name"),
    ],
)
def test_a_wrong_argument_is_named(arguments, named):
    with pytest.raises((TypeError, ValueError), match=named):
        Manager("a").budget(**{"name": "drains"} | arguments)


def test_one_name_has_one_set_of_limits():
    manager = Manager("a")
    assert manager.budget("drains", at_once=1) is manager.budget("drains", at_once=1)
    with pytest.raises(ValueError, match="other limits"):
        manager.budget("drains", at_once=2)
