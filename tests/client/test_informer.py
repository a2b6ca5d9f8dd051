import asyncio
import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceapi import errors
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Clientset, InformerFactory, Interceptor
from deviceapi_client._informers.cache import Cache, Form
from deviceapi_client._informers.handlers import _coalesced
from deviceapi_fake import expect_crashes
from tests.support.helpers import Recorder, condition, plain_gpu, statistic, until

pytestmark = [pytest.mark.device_server(gpus=0), pytest.mark.usefixtures("loop_errors")]


@pytest.fixture
async def informers(device_clientset):
    async with InformerFactory(device_clientset) as informers:
        yield informers


@pytest.fixture
async def informer(informers, device_server):
    informer = informers.device_v1alpha1.gpus
    await device_server.settle()
    return informer


def names(objects):
    return [obj.metadata.name for obj in objects]


async def test_handlers_get_each_change_with_the_old_and_the_last_state(device_server, gpus, informer):
    seen = []

    async def on_update(old, new):
        await asyncio.sleep(0)
        seen.append((old.spec.uuid, new.spec.uuid))

    informer.add_event_handler(
        on_add=lambda gpu: seen.append(gpu.spec.uuid), on_update=on_update, on_delete=seen.append
    )
    await gpus.create(plain_gpu("a", "1"))
    await gpus.patch("a", {"spec": {"uuid": "2"}})
    await gpus.delete("a")
    await device_server.settle()
    assert seen[:2] == ["1", ("1", "2")]
    assert type(seen[2]) is Gpu
    assert seen[2].spec.uuid == "2"
    assert informer.lister.get("a") is None


async def test_one_watch_serves_each_kind_and_selector(device_server, informers, informer):
    selected = informers.informer_for(Gpu, label_selector="pool=a")
    assert informers.informer_for(Gpu) is informer is not selected
    assert informers.informer_for(Gpu, label_selector="pool=a") is selected
    await device_server.settle()
    assert statistic(device_server, "watchers", "main") == 2


async def test_a_late_handler_catches_up_and_a_removed_one_hears_no_more(device_server, gpus, informer):
    await gpus.create(plain_gpu("a"))
    await device_server.settle()
    events = Recorder(informer)
    await events.registration.wait_for_sync()
    assert events == [("add", "a")]
    events.registration.remove()
    await gpus.delete("a")
    await device_server.settle()
    assert events == [("add", "a")]


@pytest.mark.parametrize("is_removed", [True, False])
async def test_waiting_for_handlers_that_will_never_sync_is_an_error_not_a_hang(folder, is_removed):
    async with Clientset(folder / "no-server") as clientset, InformerFactory(clientset) as informers:
        informer = informers.device_v1alpha1.gpus
        registration = informer.add_event_handler(on_add=print)
        waiting = asyncio.create_task(registration.wait_for_sync())
        if is_removed:
            registration.remove()
            await asyncio.wait([waiting])
    for wait in (waiting, informer.add_event_handler(on_add=print).wait_for_sync()):
        with pytest.raises(RuntimeError, match="before they had synced"):
            await wait


async def test_nobody_can_damage_the_cache(device_server, gpus, informer):
    def vandalise(gpu):
        gpu.status.conditions[0].status = "False"
        gpu.metadata.labels.clear()
        return ["x"]

    informer.add_indexer("vandal", vandalise)
    informer.add_event_handler(on_add=vandalise)
    informer.add_event_handler(on_add=(others := []).append)
    created = await gpus.create(plain_gpu("a", conditions=[condition("A", True)], pool="a"))
    await device_server.settle()
    for gpu in (informer.lister.get("a"), *informer.lister.list(), *informer.lister.by_index("vandal", "x")):
        vandalise(gpu)
    assert [informer.lister.get("a")] == others == [created]


async def test_listers_select_and_indexes_follow_changes(device_server, gpus, informer):
    await gpus.create(plain_gpu("b", "u", pool="x"))
    await device_server.settle()
    with expect_crashes(KeyError):
        informer.add_indexer("pool", lambda gpu: [gpu.metadata.labels["pool"]])
        for gpu in (plain_gpu("a", pool="x"), plain_gpu("c", pool="x"), plain_gpu("no-pool")):
            await gpus.create(gpu)
        await gpus.patch("c", {"metadata": {"labels": {"pool": "y"}}})
        await device_server.settle()
        lister = informer.lister
        assert names(lister.by_index("pool", "x")) == names(lister.list(label_selector="pool=x")) == ["a", "b"]
        assert names(lister.list(field_selector="spec.uuid=u")) == ["b"]
        await gpus.delete("c")
        await device_server.settle()
    assert lister.by_index("pool", "y") == []


async def test_reading_before_the_first_sync_is_an_error(informers):
    with pytest.raises(RuntimeError, match="wait_for_sync"):
        informers.device_v1alpha1.gpus.lister.list()


async def test_a_stuck_or_failing_handler_hurts_no_other_and_ends_at_the_truth(device_server, gpus, informer, caplog):
    unstuck, state = asyncio.Event(), {}

    async def remember(*states):
        await unstuck.wait()
        state[states[-1].metadata.name] = states[-1].spec.uuid

    stuck = informer.add_event_handler(
        on_add=remember, on_update=remember, on_delete=lambda gpu: state.pop(gpu.metadata.name), max_backlog=10
    )
    with expect_crashes(ZeroDivisionError):
        informer.add_event_handler(on_add=lambda _: 1 / 0)
        healthy = Recorder(informer)
        for name in "abc":
            await gpus.create(plain_gpu(name))
        for number in range(100):
            await gpus.patch("b", {"spec": {"uuid": str(number)}})
        await gpus.delete("a")
        await until(lambda: len(healthy) == 104)
        assert stuck.backlog <= 11
        unstuck.set()
        await device_server.settle()
    assert state == {"b": "99", "c": ""}
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [ZeroDivisionError] * 3


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(["put", "recreate", "delete"]))), st.integers(0, 8))
def test_a_coalesced_backlog_tells_a_consistent_story_with_the_true_ending(steps, delivered):
    changes = []
    cache = Cache(Form(lambda gpu: gpu, lambda gpu: gpu, lambda gpu: gpu), changes.append, lambda: None)
    for version, (name, action) in enumerate(steps):
        gpu = plain_gpu(name)
        old = cache.objects.get(gpu.key)
        gpu.metadata.resource_version, gpu.metadata.uid = (
            str(version),
            old.metadata.uid if old and action == "put" else str(version),
        )
        cache.delete(old or gpu) if action == "delete" else cache.put(gpu)
    known = {}
    for key, old, new in changes[:delivered] + _coalesced(changes[delivered:]):
        if new is None:
            assert known.pop(key).metadata.uid == old.metadata.uid
        else:
            assert known.get(key) is old
            assert old is None or old.metadata.uid == new.metadata.uid
            known[key] = new
    assert known == cache.objects


async def test_resync_hands_every_object_to_on_update_again(device_server, device_clientset, gpus):
    await gpus.create(plain_gpu("a"))
    async with InformerFactory(device_clientset, resync_period=600) as informers:
        events = Recorder(informers.device_v1alpha1.gpus)
        await device_server.settle()
        device_server.clock.advance(600)
        await device_server.settle()
    assert events == [("add", "a"), ("update", "a")]


async def test_a_dropped_watch_resumes_without_a_list(device_server, gpus, informer):
    events = Recorder(informer)
    with device_server.delaying_calls("watch"):
        device_server.drop_watches()
        await until(lambda: not informer.connected)
        await gpus.create(plain_gpu("a"))
        await gpus.delete("a")
    await device_server.settle()
    assert events == [("add", "a"), ("delete", "a")]
    assert informer.statistics().lists == 1


async def test_bookmarks_keep_a_quiet_selection_resumable(device_server, gpus, informers):
    informer = informers.informer_for(Gpu, label_selector="rare")
    await device_server.settle()
    unselected = await gpus.create(plain_gpu("a"))
    await device_server.settle()
    assert informer.resource_version == unselected.metadata.resource_version
    device_server.expire_history()
    device_server.drop_watches()
    await gpus.create(plain_gpu("b", rare="yes"))
    await device_server.settle()
    assert names(informer.lister.list()) == ["b"]
    assert informer.statistics().lists == 1


async def test_a_relist_gives_exact_changes_by_uid_and_nothing_for_the_rest(device_server, gpus, informer):
    for name in ("deleted", "recreated", "same", "updated"):
        await gpus.create(plain_gpu(name))
    events = Recorder(informer)
    await device_server.settle()
    events.clear()
    with device_server.delaying_calls("watch"):
        device_server.drop_watches()
        await until(lambda: not informer.connected)
        await gpus.delete("deleted")
        await gpus.delete("recreated")
        await gpus.create(plain_gpu("recreated"))
        await gpus.patch("updated", {"spec": {"uuid": "u"}})
        device_server.expire_history()
    await device_server.settle()
    assert events == [("delete", "deleted"), ("delete", "recreated"), ("add", "recreated"), ("update", "updated")]
    assert informer.statistics().lists == 2


async def test_expired_history_raises_in_a_raw_watch_and_is_survived_by_wait_for(device_server, gpus):
    version = (await gpus.create(plain_gpu("a"))).metadata.resource_version
    listed = asyncio.Event()
    with device_server.delaying_calls("watch"):
        waiting = asyncio.create_task(gpus.wait_for("a", lambda gpu: listed.set() or gpu.spec.uuid))
        await listed.wait()
        await gpus.patch("a", {"spec": {"uuid": "u"}})
        device_server.expire_history()
    assert (await waiting).spec.uuid == "u"
    with pytest.raises(errors.Expired, match="too old"):
        await gpus.watch(resource_version=version).__aenter__()


@pytest.mark.device_server(gpus=8)
async def test_fifty_informers_ride_out_a_restart_and_hear_only_of_what_changed(device_server, gpus):
    async with contextlib.AsyncExitStack() as stack:
        clientset = await stack.enter_async_context(device_server.clientset())
        factories = [await stack.enter_async_context(InformerFactory(clientset)) for _ in range(50)]
        recorders = [Recorder(factory.device_v1alpha1.gpus) for factory in factories]
        await device_server.settle()
        await device_server.restart()
        await gpus.create(plain_gpu("new"))
        await device_server.settle()
        assert [events[8:] for events in recorders] == [[("add", "new")]] * 50
        assert {factory.device_v1alpha1.gpus.statistics().lists for factory in factories} == {1}


@pytest.mark.device_server("--datastore-endpoint=memory", gpus=0)
async def test_a_version_from_a_lost_store_is_never_mistaken_for_a_new_one(device_server, gpus, informer):
    await gpus.create(plain_gpu("before"))
    await device_server.settle()
    with device_server.delaying_calls("watch"):
        await device_server.restart()
        await until(lambda: not informer.connected)
        for number in range(10):
            await gpus.create(plain_gpu(f"after-{number}"))
    await device_server.settle()
    assert names(informer.lister.list()) == [f"after-{number}" for number in range(10)]


async def test_waiting_for_a_missing_server_says_why_once_and_ends_when_it_comes(device_server, informers, caplog):
    await device_server.stop()
    informer = informers.device_v1alpha1.gpus
    with pytest.raises(errors.DeadlineExceeded, match="no Device API server"):
        await informer.wait_for_sync(0.2)
    await device_server.start()
    await informer.wait_for_sync()
    assert caplog.text.count("no Device API server") == 1


async def test_a_watch_task_that_dies_fails_the_factorys_block(device_server):
    class Broken(Interceptor):
        def stream(self, call, proceed):
            raise ZeroDivisionError

    async def run():
        async with (
            Clientset(device_server.target, interceptors=[Broken()]) as clientset,
            InformerFactory(clientset) as informers,
        ):
            await informers.device_v1alpha1.gpus.wait_for_sync()
            await asyncio.Event().wait()

    with pytest.raises(ZeroDivisionError):
        await run()


async def test_a_failed_task_group_in_an_interceptor_does_not_end_the_informer(device_server, gpus):
    async def fail():
        raise ZeroDivisionError

    class Grouping(Interceptor):
        async def stream(self, call, proceed):
            async for message in proceed(call):
                with contextlib.suppress(ExceptionGroup):
                    async with asyncio.TaskGroup() as group:
                        group.create_task(fail())
                yield message

    async with device_server.clientset(interceptors=[Grouping()]) as clientset, InformerFactory(clientset) as informers:
        informer = informers.device_v1alpha1.gpus
        for name in "abc":
            await gpus.create(plain_gpu(name))
            await device_server.settle()
        assert names(informer.lister.list()) == ["a", "b", "c"]


async def test_leaving_the_factory_leaves_nothing_and_keeps_the_blocks_own_error(device_server, device_clientset, gpus):
    await gpus.list()
    before = len(asyncio.all_tasks())

    async def run():
        async with InformerFactory(device_clientset, resync_period=5) as informers:
            informers.device_v1alpha1.auxiliary_devices.add_event_handler(on_add=lambda _: asyncio.Event().wait())
            await informers.wait_for_sync()
            await gpus.get("missing")

    with pytest.raises(errors.NotFound):
        await run()
    await until(lambda: statistic(device_server, "watchers", "main") == 0 and len(asyncio.all_tasks()) <= before)


async def test_an_informer_of_a_built_in_kind_that_the_server_lacks_fails(device_server, device_clientset):
    device_server.fail_calls("list", errors.Unimplemented("no such service"))
    with pytest.raises(errors.Unimplemented, match=r"no such service$"):
        async with InformerFactory(device_clientset) as informers:
            await informers.device_v1alpha1.gpu_nodes.wait_for_sync()


@pytest.mark.parametrize("stall_timeout", [math.inf, 1e12])
async def test_a_stall_timeout_may_be_endless(device_server, device_clientset, gpus, stall_timeout):
    async with InformerFactory(device_clientset, stall_timeout=stall_timeout) as informers:
        events = Recorder(informers.device_v1alpha1.gpus)
        await device_server.settle()
        await gpus.create(plain_gpu("a"))
        await device_server.settle()
    assert events == [("add", "a")]
