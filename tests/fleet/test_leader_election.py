"""Leader election, on the fake API server. test_real_leaders.py has it on a real one, and beside client-go."""

import asyncio
import contextlib
import re
import time
import urllib.request

import pytest

from deviceapi import errors
from deviceapi_client import Manager
from deviceapi_fake import FakeCluster
from deviceapi_fake._cluster_store import Key
from tests.support.helpers import until

LEASE = Key("leases", "ops", "leader")


@pytest.fixture
async def cluster(loop_errors):
    async with FakeCluster(nodes=0) as cluster:
        yield cluster


@pytest.fixture
def store(cluster):
    return cluster._api.store  # noqa: SLF001


class Replica:
    """A manager in a task of its own, which notes when its work begins and ends."""

    def __init__(self, name, journal, **options):
        self.manager = Manager(name, cluster=True, leader_election="ops/leader", **options)
        self._started = asyncio.Event()
        self._must_stop = asyncio.Event()

        @self.manager.lifespan
        async def work():
            journal.append(f"{name} begins")
            try:
                yield
            finally:
                journal.append(f"{name} ends")

    async def start(self):
        self.task = asyncio.create_task(self._run())
        await self._started.wait()
        return self

    async def stop(self):
        self._must_stop.set()
        await self.task

    async def kill(self):
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)

    async def _run(self):
        async with self.manager:
            self._started.set()
            await self._must_stop.wait()


@pytest.fixture
def journal():
    return []


@pytest.fixture
async def start(cluster, journal):
    async with contextlib.AsyncExitStack() as stack:

        async def start(name, **options):
            replica = await Replica(name, journal, **options).start()
            stack.push_async_callback(replica.kill)
            await cluster.settle()
            return replica

        yield start


async def test_one_replica_works_and_a_clean_stop_hands_over_at_once(cluster, start, journal, store):
    first = await start("a", lease_duration=3600)
    second = await start("b", lease_duration=3600)
    assert [first.manager.is_leader, second.manager.is_leader] == [True, False]
    assert journal == ["a begins"]
    await first.stop()
    await cluster.settle()
    assert journal == ["a begins", "a ends", "b begins"]
    assert store.get(LEASE)["spec"]["leaseTransitions"] == 1


async def test_a_replica_that_waits_stops_without_touching_the_lease(start, journal, store):
    await start("a", lease_duration=3600)
    before = store.get(LEASE)
    await (await start("b")).stop()
    assert store.get(LEASE) == before
    assert journal == ["a begins"]


async def test_a_killed_leader_is_waited_for_by_its_own_duration(start, journal):
    began = time.monotonic()
    first = await start("a", lease_duration=2)
    await first.kill()
    await start("b", lease_duration=1)
    await until(lambda: "b begins" in journal)
    assert time.monotonic() - began >= 2


async def test_a_lease_that_looks_old_by_our_clock_is_still_respected(start, journal, store):
    spec = {"holderIdentity": "behind", "leaseDurationSeconds": 60, "renewTime": "2001-01-01T00:00:00.000000Z"}
    store.create(LEASE, {"metadata": {"name": LEASE.name}, "spec": spec})
    replica = await start("a")
    assert journal == []
    assert replica.manager.clientset.statistics().election.leader == "behind"


async def test_a_leader_that_cannot_renew_ends_its_work_and_says_why(cluster, start, journal):
    replica = await start("a", lease_duration=3)
    with cluster.api_failing(), pytest.raises(errors.Unavailable, match=r"not renewed for 2 s: .* answers 503"):
        await replica.task
    assert journal == ["a begins", "a ends"]
    assert not replica.manager.is_leader


async def test_a_leader_whose_lease_is_taken_ends_at_once(start, journal, store):
    replica = await start("a", lease_duration=3600)
    store.patch(LEASE, {"spec": {"holderIdentity": "usurper"}}, of_status=False)
    with pytest.raises(errors.Unavailable, match="now names usurper"):
        await replica.task
    assert journal == ["a begins", "a ends"]


async def test_deleting_the_lease_makes_no_second_leader(cluster, start, journal, store):
    await start("a", lease_duration=3600)
    await start("b", lease_duration=3600)
    holder = store.get(LEASE)["spec"]["holderIdentity"]
    store.delete(LEASE)
    await cluster.settle()
    assert store.get(LEASE)["spec"]["holderIdentity"] == holder
    assert journal == ["a begins"]


async def test_the_lease_is_kept_until_the_last_reconcile_has_ended(cluster, start, journal):
    first = await start("a", lease_duration=3600)
    await start("b", lease_duration=3600)
    is_working, may_end = asyncio.Event(), asyncio.Event()

    @first.manager.every(1000)
    async def slow():
        is_working.set()
        await may_end.wait()
        journal.append("its reconcile ends")

    await is_working.wait()
    stopping = asyncio.create_task(first.stop())
    await asyncio.sleep(0)
    may_end.set()
    await stopping
    await cluster.settle()
    assert journal == ["a begins", "its reconcile ends", "a ends", "b begins"]


async def test_stop_hands_over_at_once_even_inside_the_block(cluster, start, journal):
    first = await start("a", lease_duration=3600)
    await start("b", lease_duration=3600)
    first.manager.stop()
    await until(lambda: "b begins" in journal)


async def test_a_reconcile_that_had_to_be_cancelled_may_have_left_a_thread_so_the_lease_stays(start, store):
    replica = await start("a", lease_duration=3600, grace=0.01)
    is_working = asyncio.Event()

    @replica.manager.every(1000)
    async def hang():
        is_working.set()
        await asyncio.Event().wait()

    await is_working.wait()
    await replica.stop()
    assert store.get(LEASE)["spec"]["holderIdentity"]


async def test_a_jump_of_the_fake_clock_costs_no_leadership(cluster, start, journal):
    await start("a")
    await cluster.run_for(7200)
    assert journal == ["a begins"]


PROGRAM = """
import time
from deviceapi_client import Manager

address = "127.0.0.1:0"
manager = Manager("stuck", cluster=True, leader_election="ops/leader", lease_duration=3, metrics_bind_address=address)


@manager.every(0.05)
async def freeze_on_request():
    if (folder / "freeze").exists():
        time.sleep(1000)


manager.run()
"""


async def test_probes_show_who_leads_and_a_stuck_leader_dies_before_its_lease_expires(cluster_api, processes):
    def get(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as answer:
            return answer.read().decode()

    code = f"import pathlib; folder = pathlib.Path({str(processes.folder)!r}){PROGRAM}"
    program = processes.start("python", "-c", code, KUBECONFIG=cluster_api.kubeconfig)
    await program.logs("now leads")
    port = re.search(r"on port (\d+)", program.log)[1]
    assert 'device_api_client_leader{lease="ops/leader"} 1.0' in await asyncio.to_thread(get, "/metrics")
    assert "[+]leader election (this replica leads) ok" in await asyncio.to_thread(get, "/healthz")
    (processes.folder / "freeze").touch()
    assert await program.ends() == 1
    assert "in freeze_on_request" in program.log


@pytest.mark.parametrize("lease", ["leader", "ops/", "/leader", "ops/Leader", "a/b/c", True])
def test_a_lease_needs_a_namespace_and_a_name(lease):
    with pytest.raises(ValueError, match="leader_election"):
        Manager("a", leader_election=lease)
