import asyncio
import contextvars
from collections import Counter

import pytest

from deviceapi.errors import Forbidden, Unavailable
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import (
    Controller,
    InformerFactory,
    InformerStatistics,
    Interceptor,
    ObjectKey,
    QueueStatistics,
    RateLimiter,
    Result,
    TerminalError,
    predicates,
)
from deviceapi_client.cluster import ClusterInformer
from deviceapi_fake import FakeClientset, FakeClock, expect_crashes
from deviceapi_fake._cluster_store import Key
from tests.support.helpers import Recorder, condition, create_in_cluster, plain_gpu, until

pytestmark = pytest.mark.usefixtures("loop_errors")


class Valve(Interceptor):
    """Holds back watch events while it is closed."""

    def __init__(self):
        self.open = asyncio.Event()
        self.open.set()

    async def stream(self, call, proceed):
        async for message in proceed(call):
            await self.open.wait()
            yield message


@pytest.fixture
def valve():
    return Valve()


@pytest.fixture
async def clientset(valve):
    objects = [plain_gpu("a"), plain_gpu("b")]
    async with FakeClientset(objects=objects, gpus=0, clock=FakeClock(frozen=True), interceptors=[valve]) as clientset:
        yield clientset


@pytest.fixture
async def informers(clientset):
    async with InformerFactory(clientset) as informers:
        yield informers


@pytest.fixture
def informer(informers):
    return informers.device_v1alpha1.gpus


@pytest.fixture
def gpus(clientset):
    return clientset.device_v1alpha1.gpus


class Runs(Counter):
    """A reconcile that counts its calls by name, and then does as told."""

    __hash__ = object.__hash__

    def __init__(self, then=None):
        super().__init__()
        self.then = then

    async def __call__(self, key):
        self[key.name] += 1
        return await self.then(key) if self.then else None


async def test_every_object_is_reconciled_at_the_start_and_on_each_change(clientset, gpus, informer):
    async with Controller(runs := Runs(), informer):
        await clientset.server.settle()
        await gpus.delete("a")
        await clientset.server.settle()
    assert runs == {"a": 2, "b": 1}


async def test_keys_run_side_by_side_but_one_never_twice_at_once(clientset, gpus, informer):
    may_end = asyncio.Event()

    async def block(_):
        await may_end.wait()

    async with Controller(runs := Runs(block), informer, workers=4):
        await until(lambda: runs.total() == 2)
        for uuid in "123":
            await gpus.patch("a", {"spec": {"uuid": uuid}})
        await until(lambda: informer.lister.get("a").spec.uuid == "3")
        assert runs == {"a": 1, "b": 1}
        may_end.set()
        await clientset.server.settle()
    assert runs == {"a": 2, "b": 1}


async def test_errors_are_retried_and_terminal_ones_are_not(clientset, informer, caplog):
    async def fail(key):
        raise ZeroDivisionError if key.name == "a" else TerminalError("hopeless")

    with expect_crashes(ZeroDivisionError):
        async with Controller(runs := Runs(fail), informer):
            for _ in range(3):
                await clientset.server.settle()
                clientset.clock.advance(60)
            await clientset.server.settle()
    assert runs == {"a": 4, "b": 1}
    assert "gave up on b: hopeless" in caplog.text


async def test_a_missing_right_is_logged_in_one_line(clientset, informer, caplog):
    async def fail(_):
        raise Forbidden('cannot patch resource "gpus"')

    with expect_crashes(Forbidden):
        async with Controller(fail, informer):
            await clientset.server.settle()
    assert 'failed on a, and will try again: cannot patch resource "gpus"' in caplog.text
    assert "Traceback" not in caplog.text


async def test_requeue_after_follows_the_clock(clientset, informer):
    async def later(key):
        return Result(requeue_after=60) if key.name == "a" else Result()

    async with Controller(runs := Runs(later), informer):
        for seconds, expected in ((0, 1), (59, 1), (1, 2)):
            clientset.clock.advance(seconds)
            await clientset.server.settle()
            assert runs == {"a": expected, "b": 1}


async def test_a_reconcile_that_overstays_is_cancelled_and_retried(clientset, informer):
    async def hang_once(key):
        if runs[key.name] == 1:
            await asyncio.Event().wait()

    async with Controller(runs := Runs(hang_once), informer, timeout=0.01):
        await clientset.server.settle()
        clientset.clock.advance(1)
        await clientset.server.settle()
    assert runs == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("predicate", "passed"),
    [
        (predicates.generation_changed, [1, 0, 0, 0]),
        (predicates.labels_changed, [0, 1, 0, 0]),
        (predicates.condition_changed("A"), [0, 0, 1, 0]),
        (predicates.changed(lambda gpu: gpu.status), [0, 0, 1, 1]),
    ],
)
async def test_predicates_filter_updates(clientset, gpus, informer, predicate, passed):
    changes = (
        lambda: gpus.patch("a", {"spec": {"uuid": "u"}}),
        lambda: gpus.patch("a", {"metadata": {"labels": {"x": "y"}}}),
        lambda: gpus.set_condition("a", condition("A", True)),
        lambda: gpus.set_condition("a", condition("A", True, reason="Still")),
    )
    async with Controller(runs := Runs(), informer, predicates=[predicate]):
        await clientset.server.settle()
        for change, expected in zip(changes, passed, strict=True):
            runs.clear()
            await change()
            await clientset.server.settle()
            assert runs["a"] == expected


async def test_another_source_is_mapped_to_keys(clientset, informers, informer):
    controller = Controller(runs := Runs(), informer)
    controller.watch(informers.device_v1alpha1.auxiliary_devices, lambda _: [ObjectKey("b")])
    async with controller:
        await clientset.server.settle()
        await clientset.server.remove_device_node("/dev/gdrdrv")
        controller.enqueue("by-hand")
        await clientset.server.settle()
    assert runs == {"a": 1, "b": 2, "by-hand": 1}


async def test_stop_lets_a_running_reconcile_end_and_starts_no_other(informer):
    ended = []

    async def stop_midway(key):
        controller.stop()
        for _ in range(10):
            await asyncio.sleep(0)
        ended.append(key.name)

    controller = Controller(stop_midway, informer)
    await controller.run()
    assert ended == ["a"]


async def test_stop_cancels_what_outlasts_its_grace(informer):
    async def never_end(_):
        controller.stop(grace=0.01)
        await asyncio.Event().wait()

    controller = Controller(runs := Runs(never_end), informer)
    await controller.run()
    assert runs == {"a": 1}


async def test_a_keys_next_run_waits_until_the_cache_has_its_write(clientset, gpus, informer, valve, monkeypatch):
    monkeypatch.setattr("deviceapi_client._controllers.controller.CATCH_UP_SECONDS", 60)
    cached_at_each_run = []

    async def write_once(key):
        if key.name == "a":
            # Outside the reconcile's context, a lister shows the cache alone.
            cached_at_each_run.append(contextvars.Context().run(informer.lister.get, key).spec.uuid)
            if len(cached_at_each_run) == 1:
                valve.open.clear()
                await gpus.patch(key, {"spec": {"uuid": "written"}})
                return Result(requeue_after=0)
        return None

    async with Controller(write_once, informer) as controller:
        await until(
            lambda: controller.statistics().reconciles.get("requeue") and not controller.statistics().queue.ready
        )
        assert controller.statistics().queue.running == 1
        assert cached_at_each_run == [""]
        valve.open.set()
        await clientset.server.settle()
    assert cached_at_each_run[:2] == ["", "written"]


async def test_a_reconcile_reads_its_own_writes_however_late_the_watch_is(
    gpus, informers, informer, valve, monkeypatch
):
    monkeypatch.setattr("deviceapi_client._controllers.controller.CATCH_UP_SECONDS", 0.01)
    informer.add_indexer("uuid", lambda gpu: [gpu.spec.uuid])
    blank, views = informers.informer_for(Gpu, field_selector="spec.uuid="), []
    await informers.wait_for_sync()

    async def write_then_read(key):
        if not views:
            valve.open.clear()
            await gpus.patch("a", {"spec": {"uuid": "new"}})
            await gpus.delete("b")
            await gpus.create(plain_gpu("c"))
        listed = (informer.lister.list(), informer.lister.by_index("uuid", ""), blank.lister.list())
        views.append([informer.lister.get("a").spec.uuid, *([gpu.metadata.name for gpu in each] for each in listed)])

    async with Controller(write_then_read, informer):
        await until(lambda: len(views) == 2)
        assert informer.lister.get("a").spec.uuid == "", "outside a reconcile, a lister shows the cache alone"
    assert views == [["new", ["a", "c"], ["c"], ["c"]]] * 2


async def test_a_cluster_informer_follows_relists_and_drives_a_controller(informer, cluster_api, core):
    store = cluster_api.store
    kept, replaced, new = (Key("pods", "default", name) for name in ("kept", "replaced", "new"))
    create_in_cluster(cluster_api, kept, {"uid": "u1", "labels": {"gpu": "a"}})
    create_in_cluster(cluster_api, replaced, {"uid": "u1", "labels": {"gpu": "a"}})
    async with ClusterInformer(core.list_pod_for_all_namespaces) as pods:
        events = Recorder(pods)
        controller = Controller(runs := Runs(), informer).watch(
            pods, lambda pod: [ObjectKey(pod.metadata.labels["gpu"])]
        )
        async with controller:
            await until(lambda: runs == {"a": 1, "b": 1})
            create_in_cluster(cluster_api, new, {"labels": {"gpu": "b"}})
            await until(lambda: runs == {"a": 1, "b": 2})
            store.delete(replaced)
            create_in_cluster(cluster_api, replaced, {"uid": "u2", "labels": {"gpu": "a"}})
            store.delete(new)
            store.oldest_version = store.version  # The watch ends before it sends these, and cannot resume.
            cluster_api.end_watches()
            await until(lambda: len(events) == 6)
        assert events[3:] == [("delete", "new"), ("delete", "replaced"), ("add", "replaced")]
        assert [pod.metadata.uid for pod in pods.lister.list(label_selector="gpu=a")] == ["u1", "u2"]


async def test_a_failed_task_group_in_users_code_ends_neither_a_worker_nor_a_handler(clientset, informer):
    async def fail():
        raise ZeroDivisionError

    async def in_a_group(_):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    handled = Runs(in_a_group)
    with expect_crashes(ZeroDivisionError):
        informer.add_event_handler(on_add=lambda gpu: handled(gpu.key))
        async with Controller(runs := Runs(in_a_group), informer):
            await clientset.server.settle()
            clientset.clock.advance(1)
            await clientset.server.settle()
    assert runs == {"a": 2, "b": 2}
    assert handled == {"a": 1, "b": 1}


async def test_cluster_objects_alone_can_drive_a_controller(cluster_api, core):
    trainer = Key("pods", "ml", "trainer")
    create_in_cluster(cluster_api, trainer)
    keys = []

    async def reconcile(key):
        keys.append(str(key))

    async with (
        ClusterInformer(core.list_namespaced_pod, "ml") as pods,
        Controller(reconcile, pods) as controller,
    ):
        await until(lambda: keys == ["ml/trainer"])
        cluster_api.store.delete(trainer)
        await until(lambda: keys == ["ml/trainer"] * 2)
        controller.enqueue("other")
        await until(lambda: keys[2:] == ["ml/other"])
        (source,) = controller.statistics().sources
        assert source.kind == "namespaced_pod"
        assert source.namespace == "ml"
        assert source.connected is True
        assert source.objects == 0


async def test_a_controller_of_cluster_objects_follows_the_clientset_that_it_is_given(clientset, cluster_api, core):
    async def every_minute(_):
        return Result(requeue_after=60)

    create_in_cluster(cluster_api, Key("nodes", "", "n1"))
    async with (
        ClusterInformer(core.list_node) as nodes,
        Controller(runs := Runs(every_minute), nodes, clientset=clientset, name="nodes"),
    ):
        await clientset.server.settle()
        clientset.clock.advance(60)
        await clientset.server.settle()
        assert runs == {"n1": 2}
        assert [each.name for each in clientset.statistics().controllers] == ["nodes"]


async def test_keys_maps_the_first_sources_objects_to_other_keys(informer):
    async with Controller(runs := Runs(), informer, keys=lambda _: [ObjectKey("node")]) as controller:
        await until(lambda: controller.statistics().is_idle)
    assert runs == {"node": 1}


async def test_anything_with_a_sources_methods_can_drive_a_controller():
    class Fixed:
        async def wait_for_sync(self):
            pass

        def add_event_handler(self, *, on_add, on_update, on_delete):
            on_add(plain_gpu("only"))
            return self

        def remove(self):
            pass

        def statistics(self):
            return InformerStatistics(kind="fixed")

    async with Controller(runs := Runs(), Fixed()) as controller:
        await until(lambda: controller.statistics().is_idle)
    assert runs == {"only": 1}


async def test_statistics_say_where_each_key_is(clientset, informer):
    may_end = asyncio.Event()

    async def fail_a_and_hold_b(key):
        if key.name == "a":
            raise ZeroDivisionError
        await may_end.wait()

    with expect_crashes(ZeroDivisionError):
        async with Controller(fail_a_and_hold_b, informer, rate_limiter=RateLimiter(base_delay=30)) as controller:
            await until(lambda: controller.statistics().queue == QueueStatistics(ready=0, running=1, delayed=1))
            controller.enqueue("c")
            busy = controller.statistics()
            may_end.set()
            await clientset.server.settle()
            rested = controller.statistics()
    assert busy.queue.ready == 1
    assert busy.is_idle is False
    assert busy.reconciles == {"error": 1}
    assert rested.is_idle is True
    assert rested.reconciles == {"error": 1, "success": 2}
    assert [(each.kind, each.objects, each.lists) for each in rested.sources] == [("Gpu", 2, 1)]


async def test_a_key_function_that_raises_is_retried_on_the_first_and_the_latest_state(clientset, gpus, informer):
    is_broken = False

    def by_uuid(gpu):
        if is_broken:
            raise OSError("busy")
        return [ObjectKey(f"uuid-{gpu.spec.uuid}")]

    with expect_crashes(OSError):
        async with Controller(runs := Runs(), informer, predicates=[lambda *_: False]).watch(informer, by_uuid):
            await clientset.server.settle()
            runs.clear()
            is_broken = True
            for uuid in "123":
                await gpus.patch("a", {"spec": {"uuid": uuid}})
                await clientset.server.settle()
                clientset.clock.advance(60)
            is_broken = False
            for _ in range(2):
                clientset.clock.advance(60)
                await clientset.server.settle()
    assert runs == {"uuid-": 1, "uuid-3": 1}


async def test_a_key_function_is_not_retried_once_its_controller_has_stopped(clientset, informer):
    calls = []

    def fail(gpu):
        calls.append(gpu.metadata.name)
        raise OSError("busy")

    with expect_crashes(OSError):
        async with Controller(Runs(), informer).watch(informer, fail):
            await clientset.server.settle()
        clientset.clock.advance(60)
    assert calls == ["a", "b"]


async def test_a_predicate_that_raises_has_passed_and_the_others_still_count(clientset, informer, caplog):
    def only_a(_, new):
        return new.metadata.name == "a"

    with expect_crashes(ZeroDivisionError):
        async with Controller(runs := Runs(), informer, predicates=[lambda *_: 1 / 0, only_a]):
            await clientset.server.settle()
    assert runs == {"a": 1}
    assert "ZeroDivisionError" in caplog.text


async def test_only_what_failed_in_an_outage_is_retried_when_the_server_returns(clientset, gpus, informer):
    async def reconcile(key):
        if key.name == "a":
            raise ZeroDivisionError
        if key.name == "b":
            return Result(requeue_after=60)
        try:
            await gpus.list()
        except Unavailable as error:
            raise error if key.name == "plain" else RuntimeError("no ticket") from None

    with expect_crashes(ZeroDivisionError, RuntimeError):
        async with Controller(runs := Runs(reconcile), informer) as controller:
            await clientset.server.settle()
            await clientset.server.stop()
            await until(lambda: informer.statistics().problem)
            controller.enqueue("plain")
            controller.enqueue("wrapped")
            await until(lambda: controller.statistics().reconciles["error"] == 3)
            await clientset.server.start()
            await clientset.server.settle()  # The clock is frozen, so no back-off runs out.
    assert runs == {"a": 1, "b": 1, "plain": 2, "wrapped": 2}


async def test_a_reconcile_does_not_see_the_missing_gpu_that_it_cleared_away(valve):
    seen = []
    async with FakeClientset(gpus=2, interceptors=[valve]) as clientset, InformerFactory(clientset) as informers:
        informer, (kept, gone) = informers.device_v1alpha1.gpus, clientset.server.gpus
        await clientset.server.inject_xid(kept, 48)
        await clientset.server.unplug_gpu(gone)
        await clientset.server.settle()

        async def clear_both(_):
            valve.open.clear()
            for name in (kept, gone):
                await clientset.device_v1alpha1.gpus.clear_fault(name)
            seen.extend((gpu.metadata.name, gpu.status.faults) for gpu in informer.lister.list())
            controller.stop()

        controller = Controller(clear_both, informer)
        await controller.run()
    assert seen == [(kept, [])]
