"""Concurrent writers, readers, watchers and informers, with compaction and restarts, against the order of commits."""

import asyncio
import contextlib
import itertools
import random
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deviceapi import errors
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.owners import set_owner
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Clientset, InformerFactory
from deviceapi_fake import FakeServer
from tests.support.helpers import condition, inside, plain_gpu, until

pytestmark = pytest.mark.slow

VERBS = ("create", "create_owned", "delete", "update", "patch", "set_condition", "get", "hold", "let_go")
FINALIZER = "example.com/hold"
operation = st.tuples(st.sampled_from(VERBS), st.sampled_from("ab")) | st.sampled_from(
    [("compact", ""), ("drop_watches", "")]
)
rounds = st.lists(
    st.tuples(st.lists(st.lists(operation, max_size=6), min_size=2, max_size=4), st.booleans()), min_size=2, max_size=4
)


def version(gpu):
    return int(gpu.metadata.resource_version)


def marks(gpu):
    """Every write leaves a mark of its own, in one of three places."""
    return {*gpu.spec.uuid.split(), *gpu.metadata.labels, *(each.type for each in gpu.status.conditions)}


def is_orphan(gpu, by_uid):
    return any(owner.uid not in by_uid for owner in gpu.metadata.owner_references)


class Run:
    def __init__(self, server, gpus):
        self.server, self.gpus = server, gpus
        self.commits, self.acknowledged, self.deleted = [], {}, set()
        self.numbers = itertools.count()

    def record_commits(self):
        inside(self.server).running.store.tables[Gpu._kind].subscribe(
            lambda event: self.commits.append((event.deleted, Gpu.parse(event.data)))
        )

    def states_since(self, name, began):
        """What the object has been while a call ran. A linearizable call acts on one of these."""
        states = [
            (position, None if deleted else gpu)
            for position, (deleted, gpu) in enumerate(self.commits)
            if gpu.metadata.name == name
        ]
        earlier = [None] + [gpu for position, gpu in states if position < began]
        return [earlier[-1]] + [gpu for position, gpu in states if position >= began]

    async def perform(self, verb, name):
        mark, began, gpus = f"m{next(self.numbers)}", len(self.commits), self.gpus
        try:
            match verb:
                case "compact":
                    self.server.expire_history()
                case "drop_watches":
                    self.server.drop_watches()
                case "get":
                    assert await gpus.get(name) in self.states_since(name, began)
                case "delete":
                    await gpus.delete(name)
                    self.deleted |= {gpu.metadata.uid for gpu in self.states_since(name, began) if gpu}
                case "hold":
                    assert await gpus.add_finalizer(name, FINALIZER) in self.states_since(name, began)
                case "let_go":
                    await gpus.remove_finalizer(name, FINALIZER)
                case "create_owned":
                    set_owner(gpu := plain_gpu(f"of-{name}-{mark}", mark), await gpus.get(name))
                    self.acknowledged[mark] = await gpus.create(gpu)
                case "create":
                    self.acknowledged[mark] = await gpus.create(plain_gpu(name, mark))
                case "patch":
                    self.acknowledged[mark] = await gpus.patch(name, {"metadata": {"labels": {mark: ""}}})
                case "set_condition":
                    self.acknowledged[mark] = await gpus.set_condition(name, condition(mark, True))
                case "update":
                    gpu = await gpus.get(name)
                    gpu.spec.uuid += f" {mark}"
                    self.acknowledged[mark] = await gpus.update(gpu)
        except errors.NotFound:
            assert None in self.states_since(name, began)
        except errors.AlreadyExists:
            assert any(self.states_since(name, began))
        except errors.Invalid:
            assert verb == "hold"
            assert any(gpu and gpu.metadata.deletion_timestamp for gpu in self.states_since(name, began))
        except errors.Conflict:
            assert len(self.states_since(name, began)) > 1
        if mark in self.acknowledged:
            assert (False, self.acknowledged[mark]) in self.commits[began:]

    async def write(self, operations):
        for each in operations:
            await self.perform(*each)

    async def watch(self, stretches):
        """Each stretch is a list's version, and every event that followed it without an Expired."""
        while True:
            with contextlib.suppress(errors.Expired, errors.Unavailable):
                position = (await self.gpus.list()).metadata.resource_version
                stretches.append((int(position), seen := []))
                while True:
                    with contextlib.suppress(errors.Unavailable):
                        async with self.gpus.watch(resource_version=position) as events:
                            async for event in events:
                                seen.append((event.type == "DELETED", event.object))
                                position = events.resource_version
                    await asyncio.sleep(0.001)
            await asyncio.sleep(0.001)

    def check_commits(self):
        """Each commit is the state before it plus exactly one acknowledged write, or one step of a deletion."""
        versions = [version(gpu) for _, gpu in self.commits]
        assert versions == sorted(set(versions))
        state, applied = {}, []
        for deleted, gpu in self.commits:
            before = state.pop(gpu.metadata.uid, Gpu())
            was, now, new_marks = before.metadata, gpu.metadata, marks(gpu) - marks(before)
            assert marks(gpu) >= marks(before)
            applied += new_marks
            is_marked = now.deletion_timestamp != was.deletion_timestamp
            assert len(new_marks) + is_marked + (deleted or now.finalizers != was.finalizers) == 1
            if was.deletion_timestamp:
                assert not is_marked
                assert deleted or now.finalizers == was.finalizers
            elif deleted or is_marked:
                assert is_marked == bool(was.finalizers)
                assert now.uid in self.deleted or is_orphan(gpu, state)
            if not deleted:
                state[now.uid] = gpu
        assert sorted(applied) == sorted(self.acknowledged)
        assert not any(is_orphan(gpu, state) for gpu in state.values())


async def play(rounds, folder):
    async with (
        FakeServer(f"--datastore-endpoint=sqlite://{folder}/state.db", gpus=0) as server,
        server.clientset() as clientset,
        InformerFactory(clientset) as informers,
        TaskScope() as tasks,
    ):
        run, stretches, handled = Run(server, clientset.device_v1alpha1.gpus), [], {}
        everything, selected = (
            informers.device_v1alpha1.gpus,
            informers.informer_for(Gpu, field_selector="metadata.name=a"),
        )
        everything.add_event_handler(
            on_add=lambda gpu: handled.update({gpu.key: gpu}),
            on_update=lambda _, gpu: handled.update({gpu.key: gpu}),
            on_delete=lambda gpu: handled.pop(gpu.key),
            max_backlog=2,
        )
        run.record_commits()
        for _ in range(2):
            tasks.spawn(run.watch(stretches), "watcher")
        for writers, restarts in rounds:
            await asyncio.gather(*map(run.write, writers))
            if restarts:
                await server.restart()
                run.record_commits()
                await until(lambda: lists(run.gpus))
        await server.settle()
        stored = (await run.gpus.list()).items
        assert everything.lister.list() == sorted(handled.values(), key=lambda gpu: gpu.key) == stored
        assert selected.lister.list() == [gpu for gpu in stored if gpu.metadata.name == "a"]
    run.check_commits()
    for start, seen in stretches:
        assert seen == [commit for commit in run.commits if version(commit[1]) > start][: len(seen)]


async def lists(gpus):
    with contextlib.suppress(errors.Unavailable):
        return await gpus.list() is not None


@settings(max_examples=30)
@given(rounds)
def test_writes_are_linearizable_and_nothing_is_lost_or_skipped(rounds):
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(play(rounds, folder))


@pytest.mark.parametrize("kills", [4, pytest.param(1000, marks=[pytest.mark.long, pytest.mark.timeout(7200)])])
async def test_sigkill_under_load_loses_no_acknowledged_write(processes, kills):
    dice, acknowledged, newest = random.Random(0), {f"w{number}": 0 for number in range(8)}, 0

    async def count_up(gpus, name, kill):
        nonlocal newest
        with contextlib.suppress(errors.Unavailable):
            while True:
                gpu = await gpus.update(plain_gpu(name, str(acknowledged[name] + 1)))
                acknowledged[name], newest = acknowledged[name] + 1, max(newest, version(gpu))
                kill()

    for life in range(kills + 1):
        server = await processes.fake("--gpus=1", "--kubelet-socket=")
        async with Clientset(processes.target) as clientset:
            gpus = clientset.device_v1alpha1.gpus
            for name in acknowledged:
                stored = int((await gpus.get(name) if life else await gpus.create(plain_gpu(name, "0"))).spec.uuid)
                assert stored - acknowledged[name] in (0, 1), "only the write in flight may have landed unacknowledged"
                acknowledged[name] = stored
            assert int((await gpus.list()).metadata.resource_version) >= newest
            countdown = itertools.count(dice.randint(1, 60), -1)
            await asyncio.gather(
                *(
                    count_up(gpus, name, lambda s=server, left=countdown: next(left) or s.kill())
                    for name in acknowledged
                )
            )
        await server.ends()
    assert not list(processes.folder.glob("*corrupt*"))
