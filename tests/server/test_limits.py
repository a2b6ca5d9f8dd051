import asyncio
import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deviceapi import errors
from deviceapi.objects import to_wire
from deviceapi.v1alpha1 import Gpu, GpuStatus, Hardware, MigDevice, ObjectMeta
from deviceapi.wire import device_v1alpha1 as wire
from deviceapi_client import Clientset
from deviceapi_fake import FakeClientset, FakeServer
from deviceapi_server.api import socket_quota
from tests.support.helpers import condition, inside, plain_gpu, summary, take, until

pytestmark = [pytest.mark.slow, pytest.mark.device_server(gpus=0)]


def nested(depth):
    return {"spec": nested(depth - 1)} if depth else 1


def dense(entries):
    return Gpu(metadata=ObjectMeta(name="a"), status=GpuStatus(hardware=Hardware(mig_devices=[MigDevice()] * entries)))


async def test_an_object_that_was_stored_with_too_many_entries_can_be_read_changed_and_shrunk(gpus, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("deviceapi_server.api.validation.MAX_ENTRIES", 20_000)
        await gpus.create(dense(12_000))
    await gpus.update(plain_gpu("a", "changed"))
    assert len((await gpus.update_status(dense(11_000))).status.hardware.mig_devices) == 11_000


async def test_large_patches_that_race_with_other_writes_lose_none(gpus):
    await gpus.create(plain_gpu("a", "x" * 20_000))
    patches = [gpus.patch("a", {"metadata": {"labels": {f"l{number}": ""}}}) for number in range(20)]
    await asyncio.gather(*patches, *(gpus.set_condition("a", condition(f"C{number}", True)) for number in range(20)))
    gpu = await gpus.get("a")
    assert len(gpu.metadata.labels) == len(gpu.status.conditions) == 20


async def test_past_a_limit_the_refusal_names_it(gpus):
    stored = await gpus.create(plain_gpu("a", "x" * 1000))
    doubling = [{"op": "copy", "from": "/spec", "path": f"/spec/{number}"} for number in range(100)]
    many_values = {"op": "add", "path": "/a", "value": [0] * 3000}
    deepening = [{"op": "copy", "from": "/a", "path": "/a" + "/spec" * 20}]
    for call, limit in (
        (lambda: gpus.update(plain_gpu("a", "x" * 300_000)), "the limit is 262144"),
        (lambda: gpus.update(plain_gpu("a", "x" * 5_000_000)), "4194304"),
        (
            lambda: gpus.update(plain_gpu("a", **{f"k{n}": "" for n in range(129)})),
            "labels: there would be 129; the limit is 128",
        ),
        (
            lambda: gpus.update_status(plain_gpu("a", conditions=[condition(f"C{n}", True) for n in range(129)])),
            "the limit is 128",
        ),
        (lambda: gpus.set_condition("a", condition("A", True, message="x" * 40_000)), "limit of 32768"),
        (lambda: gpus.set_condition("a", condition("A", True, reason="x" * 2000)), "limit of 1024"),
        (lambda: gpus.update_status(dense(10_001)), "limit of 10000 messages"),
        (lambda: gpus.list(label_selector=",".join(["a"] * 257)), "257 terms and values; the limit is 256"),
        (lambda: gpus.get("x" * 100_000), "1 to 253"),
        (lambda: gpus.patch("a", {"spec": {"uuid": "x" * 300_000}}), "the limit is 262144"),
        (lambda: gpus.patch("a", nested(40)), "limit of 32 levels"),
        (lambda: gpus.patch("a", doubling * 3), "the limit is 256"),
        (lambda: gpus.patch("a", doubling), "copies or moves past the limit of 524288 bytes"),
        (lambda: gpus.patch("a", [{"op": "add", "path": "/a", "value": [0] * 20_000}]), "limit of 10000 values"),
        (lambda: gpus.patch("a", [many_values, *[{"op": "copy", "from": "/a", "path": "/b"}] * 3]), "10000 values"),
        (lambda: gpus.patch("a", [{"op": "add", "path": "/a", "value": nested(20)}, *deepening]), "32 levels"),
    ):
        with pytest.raises(errors.Invalid, match=limit):
            await call()
    assert await gpus.get("a") == stored


async def test_a_kind_that_is_as_full_as_it_can_be_is_still_listed_and_watched(gpus):
    async def fill():
        for number in range(1000):
            await gpus.create(plain_gpu(f"g{number}", "x" * 260_000))

    with pytest.raises(errors.Forbidden, match="limit of 33554432 bytes"):
        await fill()
    count = len((await gpus.list()).items)
    async with gpus.watch() as events:
        assert len(await take(events, count)) == count == 129


async def test_the_number_of_objects_is_limited(gpus, monkeypatch):
    monkeypatch.setattr("deviceapi_server.store.transaction.MAX_OBJECTS", 5)
    outcomes = await asyncio.gather(*(gpus.create(plain_gpu(f"g{n}")) for n in range(8)), return_exceptions=True)
    assert [str(each) for each in outcomes if isinstance(each, errors.Forbidden)] == [
        "the limit of 5 Gpu objects is reached; delete some"
    ] * 3


async def test_a_time_that_no_client_could_read_is_refused(device_server):
    gpu = to_wire(plain_gpu("a", conditions=[condition("A", True)]))
    gpu.status.conditions[0].last_transition_time.seconds = 2**60
    with pytest.raises(errors.Invalid, match="not a valid Timestamp"):
        await inside(device_server).running.service.call(
            wire.GPU_KIND.rpcs["create"].path, wire.CreateGpuRequest(gpu=gpu).SerializeToString()
        )


async def test_the_read_only_socket_reads_refuses_writes_and_has_its_own_watcher_limit(folder, monkeypatch):
    monkeypatch.setattr(socket_quota, "READ_ONLY", socket_quota.READ_ONLY._replace(watchers=1))
    async with (
        FakeServer(f"--read-only-bind-address={folder}/ro/s", gpus=1) as server,
        server.clientset() as main,
        Clientset(folder / "ro/s") as reader,
    ):
        gpus, (name,) = reader.device_v1alpha1.gpus, server.gpus
        gpu = await gpus.get(name)
        for write in (
            gpus.create(plain_gpu("a")),
            gpus.update(gpu),
            gpus.patch(name, {}),
            gpus.clear_fault(name),
            gpus.delete(name),
        ):
            with pytest.raises(errors.Forbidden, match="read-only"):
                await write
        async with gpus.watch():
            with pytest.raises(errors.Unavailable, match="limit of 1 watchers"):
                await gpus.watch().__aenter__()
            async with main.device_v1alpha1.gpus.watch() as events:
                assert summary(await take(events, 1)) == [("ADDED", name)]


async def test_history_holds_10000_events_and_a_watcher_that_falls_off_it_is_told_and_delays_nobody(
    device_server, gpus
):
    service, path = inside(device_server).running.service, wire.GPU_KIND.rpcs["update"].path
    start = (await gpus.create(plain_gpu("a"))).metadata.resource_version

    async def write(numbers):
        for hundred in range(numbers.start, numbers.stop, 100):
            requests = (
                wire.UpdateGpuRequest(gpu=to_wire(plain_gpu("a", f"{n:02000}"))) for n in range(hundred, hundred + 100)
            )
            await asyncio.gather(*(service.call(path, request.SerializeToString()) for request in requests))

    async def read(events, seen):
        async for event in events:
            seen.append(int(event.object.spec.uuid))

    async with gpus.watch(resource_version=start) as stalled, gpus.watch(resource_version=start) as keeping_up:
        reading = asyncio.create_task(read(keeping_up, kept_up := []))
        await write(range(10_000))
        async with gpus.watch(resource_version=start) as late:
            assert int((await anext(late)).object.spec.uuid) == 0
        await write(range(10_000, 18_000))
        await until(lambda: len(kept_up) == 18_000)
        reading.cancel()
        with pytest.raises(errors.Expired):
            await read(stalled, before_the_end := [])
    assert kept_up == list(range(18_000))
    assert before_the_end == kept_up[: len(before_the_end)]


words = st.sampled_from(
    [
        "spec",
        "uuid",
        "status",
        "conditions",
        "metadata",
        "labels",
        "name",
        "type",
        "True",
        "hardware",
        "index",
        "0",
        "-",
        "",
        "\ud800",
        "lastTransitionTime",
    ]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
pointers = st.lists(words, max_size=4).map(lambda steps: "".join(f"/{step}" for step in steps)) | values
operations = st.fixed_dictionaries(
    {"op": st.sampled_from(["add", "remove", "replace", "move", "copy", "test"]) | values, "path": pointers},
    optional={"from": pointers, "value": values},
)
FULL = plain_gpu("a", "u", [condition("A", True)], type="x")


@pytest.fixture
def call():
    """Calls a socketless server from a property test, which cannot itself be async."""
    with asyncio.Runner() as runner:
        clientset = runner.run(FakeClientset(objects=[FULL], gpus=1).__aenter__())
        server = inside(clientset.server).running

        async def checked(verb, data):
            before, rpc = server.store.revision, wire.GPU_KIND.rpcs[verb]
            try:
                if rpc.streams:
                    async with contextlib.aclosing(server.service.stream(rpc.path, data)) as responses:
                        await anext(responses)
                else:
                    await server.service.call(rpc.path, data)
            except errors.ApiError as error:
                refusal = error
            else:
                Gpu._list_from_wire(
                    wire.GpuList(items=map(wire.Gpu.FromString, server.store.tables[wire.GPU_KIND].objects.values()))
                )
                return
            assert refusal.code != "INTERNAL", refusal
            assert server.store.revision == before

        yield lambda verb, data: runner.run(checked(verb, data))
        runner.run(clientset.__aexit__())


@settings(max_examples=1500)
@given(patch=st.lists(operations | values, max_size=3) | st.dictionaries(words, values, max_size=3) | values)
def test_any_patch_is_applied_whole_or_refused_cleanly(call, patch):
    call("patch", wire.PatchGpuRequest(name="a", patch=json.dumps(patch)).SerializeToString())


@settings(max_examples=1500)
@given(
    verb=st.sampled_from(sorted(wire.GPU_KIND.rpcs.keys() - {"watch", "delete"})),
    changes=st.lists(st.tuples(st.integers(0, 200), st.binary(max_size=3)), max_size=3),
)
def test_any_damaged_request_is_served_or_refused_cleanly(call, verb, changes):
    message = wire.GPU_KIND.rpcs[verb].request
    parts = {
        "name": "a",
        "gpu": to_wire(FULL),
        "namespace": "default",
        "condition": to_wire(FULL).status.conditions[0],
        "patch": "{}",
    }
    data = bytearray(
        message(
            **{name: part for name, part in parts.items() if name in message.DESCRIPTOR.fields_by_name}
        ).SerializeToString()
    )
    for position, replacement in changes:
        position %= len(data) + 1
        data[position : position + 1] = replacement
    call(verb, bytes(data))
