"""One contract, on the socketless fake, on the fake server in memory, and on SQLite."""

import asyncio
from datetime import UTC, datetime

import pytest

from deviceapi import errors
from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import AuxiliaryDevice, Condition, Gpu, ObjectMeta
from deviceapi_client import ObjectKey, retry_on_conflict
from deviceapi_fake import FakeClientset, FakeServer
from tests.support.helpers import condition, plain_gpu, statuses, summary, take


@pytest.fixture(params=["no socket", "memory", "sqlite"])
async def clientset(request, folder, loop_errors):
    if request.param == "no socket":
        async with FakeClientset(gpus=0) as clientset:
            yield clientset
        return
    endpoint = "memory" if request.param == "memory" else f"sqlite://{folder}/state.db"
    async with FakeServer(f"--datastore-endpoint={endpoint}", gpus=0) as server, server.clientset() as clientset:
        yield clientset


@pytest.fixture
def gpus(clientset):
    return clientset.device_v1alpha1.gpus


async def test_create_gives_an_identity_and_get_returns_it(gpus):
    given = plain_gpu("gpu-0", "u", [condition("Ready", True)], pool="a")
    given.metadata.uid, given.metadata.generation = "mine", 7
    created = await gpus.create(given)
    metadata = created.metadata
    assert metadata.namespace == "default"
    assert metadata.generation == 1
    assert len(metadata.uid) == 36
    assert metadata.labels == {"pool": "a"}
    assert created.status.conditions[0].last_transition_time == metadata.creation_timestamp is not None
    assert await gpus.get("gpu-0") == await gpus.get(ObjectKey("gpu-0")) == created
    with pytest.raises(errors.AlreadyExists):
        await gpus.create(given)


async def test_every_verb_says_when_there_is_no_such_object(gpus):
    for call in (
        lambda: gpus.get("x"),
        lambda: gpus.update(plain_gpu("x")),
        lambda: gpus.update_status(plain_gpu("x")),
        lambda: gpus.patch("x", {}),
        lambda: gpus.set_condition("x", condition("A", True)),
        lambda: gpus.remove_condition("x", "A"),
        lambda: gpus.clear_fault("x"),
        lambda: gpus.delete("x"),
    ):
        with pytest.raises(errors.NotFound, match="Gpu 'x' not found"):
            await call()


async def test_update_and_update_status_each_keep_to_their_half(gpus):
    gpu = await gpus.create(plain_gpu("a", "old", pool="a"))
    gpu.spec.uuid, gpu.status.recommended_action, gpu.metadata.labels = "new", "ignored", {}
    gpu = await gpus.update(gpu)
    assert gpu.spec.uuid == "new"
    assert gpu.status.recommended_action == ""
    assert gpu.metadata.generation == 2
    assert gpu.metadata.labels == {}
    gpu.spec.uuid, gpu.status.recommended_action = "ignored", "NONE"
    gpu = await gpus.update_status(gpu)
    assert gpu.spec.uuid == "new"
    assert gpu.status.recommended_action == "NONE"
    assert gpu.metadata.generation == 2
    gpu.metadata.labels["pool"] = "b"
    assert (await gpus.update(gpu)).metadata.generation == 2


async def test_a_write_that_changes_nothing_makes_no_version_and_no_event(gpus):
    gpu = await gpus.create(plain_gpu("a", "u", [condition("A", True)], x="1", y="2", z="3"))
    async with gpus.watch(resource_version=gpu.metadata.resource_version) as events:
        assert await gpus.update(gpu) == await gpus.update_status(gpu) == await gpus.patch("a", {}) == gpu
        assert await gpus.set_condition("a", condition("A", True)) == await gpus.remove_condition("a", "B") == gpu
        await gpus.delete("a")
        assert summary(await take(events, 1)) == [("DELETED", "a")]


async def test_every_write_honours_a_stale_version(gpus):
    stale = await gpus.create(plain_gpu("a"))
    current, version = await gpus.patch("a", {"spec": {"uuid": "u"}}), stale.metadata.resource_version
    for call in (
        lambda: gpus.update(stale),
        lambda: gpus.update_status(stale),
        lambda: gpus.update(current, resource_version=version),
        lambda: gpus.patch("a", {}, resource_version=version),
        lambda: gpus.patch("a", {"metadata": {"resourceVersion": version}}),
        lambda: gpus.set_condition("a", condition("A", True), resource_version=version),
        lambda: gpus.remove_condition("a", "A", resource_version=version),
        lambda: gpus.clear_fault("a", resource_version=version),
        lambda: gpus.delete("a", resource_version=version),
        lambda: gpus.delete("a", uid="another"),
    ):
        with pytest.raises(errors.Conflict):
            await call()
    assert await gpus.get("a") == current
    assert (await gpus.update(stale, resource_version="")).spec.uuid == ""


async def test_the_uid_cannot_change(gpus):
    gpu = await gpus.create(plain_gpu("a"))
    gpu.metadata.uid = "another"
    with pytest.raises(errors.Invalid, match=r"metadata\.uid"):
        await gpus.update(gpu)


async def test_set_condition_keeps_the_transition_time_while_the_status_stays(gpus):
    await gpus.create(plain_gpu("a"))
    times = [
        find_condition(await gpus.set_condition("a", condition("A", status, reason=reason)), "A").last_transition_time
        for status, reason in ((True, "One"), (True, "Two"), (False, "Two"))
    ]
    assert times[0] == times[1] < times[2]


async def test_concurrent_writers_lose_nothing(gpus):
    await gpus.create(plain_gpu("a", "0"))

    async def increment():
        gpu = await gpus.get("a")
        gpu.spec.uuid = str(int(gpu.spec.uuid) + 1)
        await gpus.update(gpu)

    await asyncio.gather(*(gpus.set_condition("a", condition(f"C{n}", True)) for n in range(30)))
    await asyncio.gather(*(retry_on_conflict(increment) for _ in range(8)))
    gpu = await gpus.get("a")
    assert len(gpu.status.conditions) == 30
    assert gpu.spec.uuid == "8"


async def test_merge_and_json_patches(gpus):
    await gpus.create(plain_gpu("a", "u", old="1", kept="2"))
    gpu = await gpus.patch("a", {"metadata": {"labels": {"old": None, "new": "3"}}, "spec": {"uuid": "v"}})
    assert gpu.metadata.labels == {"kept": "2", "new": "3"}
    assert gpu.spec.uuid == "v"
    assert gpu.metadata.generation == 2
    gpu = await gpus.patch(
        "a",
        [
            {"op": "test", "path": "/metadata/generation", "value": 2},
            {"op": "add", "path": "/metadata/annotations/example.com~1note", "value": "hi"},
            {"op": "add", "path": "/status/conditions/-", "value": {"type": "A", "status": "True"}},
        ],
    )
    assert gpu.metadata.annotations == {"example.com/note": "hi"}
    assert statuses(gpu) == {"A": "True"}


@pytest.mark.parametrize(
    ("last_operation", "error"),
    [
        ({"op": "test", "path": "/spec/uuid", "value": "other"}, errors.Conflict),
        ({"op": "remove", "path": "/spec/nothing"}, errors.Invalid),
        ({"op": "add", "path": "/spec/nothing", "value": 1}, errors.Invalid),
        ({"op": "replace", "path": "/metadata/name", "value": "b"}, errors.Invalid),
    ],
)
async def test_a_patch_that_fails_applies_nothing(gpus, last_operation, error):
    gpu = await gpus.create(plain_gpu("a", "u"))
    with pytest.raises(error):
        await gpus.patch("a", [{"op": "replace", "path": "/spec/uuid", "value": "v"}, last_operation])
    assert await gpus.get("a") == gpu


async def test_invalid_objects_are_refused_with_the_field_and_the_rule(gpus):
    naive = datetime.now(UTC).replace(tzinfo=None)
    for gpu, message in (
        (Gpu(), r"metadata\.name: '' must be 1 to 253"),
        (plain_gpu("a/b"), r"metadata\.name: 'a/b'"),
        (Gpu(metadata=ObjectMeta(name="a", namespace="Not-DNS")), "DNS label"),
        (Gpu(metadata=ObjectMeta(name="a", namespace="other")), "not namespaced"),
        (plain_gpu("a", pool="no spaces"), r"metadata\.labels\[pool\]"),
        (plain_gpu("a", conditions=[condition("A", "yes")]), "'True', 'False' or 'Unknown'"),
        (plain_gpu("a", conditions=[condition("A", True)] * 2), "A is given twice"),
        (plain_gpu("a", conditions=[condition("", True)]), "a condition's type"),
        (plain_gpu("a", conditions=[condition("A", True, last_transition_time=naive)]), "no time zone"),
        (plain_gpu("a", uuid=5), "Gpu.spec.uuid must be of the type str"),
        ({"metadata": {"name": "a"}}, "obj must be a Gpu, not a dict"),
    ):
        with pytest.raises(errors.Invalid, match=message):
            await gpus.create(gpu)
    with pytest.raises(errors.Invalid, match="the text 'True'"):
        await gpus.set_condition("a", Condition(type="A", status=False))
    assert (await gpus.list()).items == []


async def test_lists_are_ordered_and_selected(gpus):
    for name, pool in (("c", "x"), ("a", "x"), ("b", "y")):
        last = await gpus.create(plain_gpu(name, f"uuid-{name}", pool=pool))

    async def names(**selectors):
        return [gpu.metadata.name for gpu in (await gpus.list(**selectors)).items]

    assert await names() == ["a", "b", "c"]
    assert await names(label_selector="pool=x", field_selector="spec.uuid!=uuid-a") == ["c"]
    assert (await gpus.list()).metadata.resource_version == last.metadata.resource_version


@pytest.mark.parametrize("version", ["", "0"])
async def test_a_watch_with_no_version_begins_with_what_exists(gpus, version):
    await gpus.create(plain_gpu("a"))
    async with gpus.watch(resource_version=version) as events:
        await gpus.create(plain_gpu("b"))
        assert summary(await take(events, 2)) == [("ADDED", "a"), ("ADDED", "b")]


async def test_what_happens_between_a_list_and_its_watch_is_replayed_in_order(gpus):
    version = (await gpus.list()).metadata.resource_version
    await gpus.create(plain_gpu("a"))
    patched = await gpus.patch("a", {"spec": {"uuid": "last"}})
    await gpus.delete("a")
    async with gpus.watch(resource_version=version) as events:
        seen = await take(events, 3)
        assert summary(seen) == [("ADDED", "a"), ("MODIFIED", "a"), ("DELETED", "a")]
        assert seen[2].object.spec.uuid == "last"
        assert int(seen[2].object.metadata.resource_version) > int(patched.metadata.resource_version)
        assert events.resource_version == seen[2].object.metadata.resource_version


async def test_an_object_enters_and_leaves_a_selection_as_added_and_deleted(gpus):
    await gpus.create(plain_gpu("a", pool="out"))
    async with gpus.watch(label_selector="pool=in") as events:
        for pool, uuid in (("in", "1"), ("in", "2"), ("out", "3"), ("out", "4"), ("in", "5")):
            await gpus.patch("a", {"metadata": {"labels": {"pool": pool}}, "spec": {"uuid": uuid}})
        seen = [(event.type, event.object.spec.uuid) for event in await take(events, 4)]
    assert seen == [("ADDED", "1"), ("MODIFIED", "2"), ("DELETED", "2"), ("ADDED", "5")]


@pytest.mark.parametrize(
    ("version", "error"), [("5", errors.Expired), ("9" * 19, errors.Expired), ("x", errors.Invalid)]
)
async def test_a_watch_from_a_version_that_was_never_issued_is_refused(gpus, version, error):
    with pytest.raises(error):
        await gpus.watch(resource_version=version).__aenter__()


async def test_giving_up_on_one_event_does_not_end_the_watch(gpus):
    async with gpus.watch() as events:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.001)
        await gpus.create(plain_gpu("a"))
        assert summary(await take(events, 1)) == [("ADDED", "a")]


async def test_a_second_reader_of_a_watch_gets_an_error_rather_than_a_duplicate_or_a_cancellation(gpus):
    async with gpus.watch() as events:
        readers = asyncio.gather(anext(events), anext(events), return_exceptions=True)
        await gpus.create(plain_gpu("a"))
        assert sorted(type(each).__name__ for each in await readers) == ["RuntimeError", "WatchEvent"]
        left_behind = asyncio.create_task(anext(events))
        await gpus.list()
    with pytest.raises(RuntimeError, match="the watch was closed"):
        await left_behind


async def test_wait_for_returns_the_state_that_satisfied_it(gpus):
    waiting = asyncio.create_task(gpus.wait_for("a", lambda gpu: gpu.spec.uuid == "u", condition="A", status="False"))
    await gpus.create(plain_gpu("a", conditions=[condition("A", False)]))
    wanted = await gpus.patch("a", {"spec": {"uuid": "u"}})
    assert await waiting == wanted
    with pytest.raises(TimeoutError, match="Gpu 'a' did not reach A=True"):
        await gpus.wait_for("a", condition="A", timeout=0.01)


async def test_wait_for_ends_when_its_object_is_deleted(gpus):
    await gpus.create(plain_gpu("a"))
    seen = asyncio.Event()
    waiting = asyncio.create_task(gpus.wait_for("a", lambda _: seen.set()))
    await seen.wait()
    await gpus.delete("a")
    with pytest.raises(errors.NotFound, match="was deleted"):
        await waiting


async def test_a_kind_has_only_its_own_verbs(clientset):
    typed = clientset.device_v1alpha1.auxiliary_devices
    assert [device.metadata.name for device in (await typed.list()).items] == ["gdrcopy", "gds", "mofed"]
    assert not hasattr(typed, "delete")
    with pytest.raises(errors.Unimplemented, match="AuxiliaryDevice does not have the verb delete"):
        await clientset.resource(AuxiliaryDevice).delete("gds")
