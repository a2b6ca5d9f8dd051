"""The SDK against stand-ins for NVIDIA's servers."""

import pytest

from deviceapi import errors
from deviceapi_client import Clientset, InformerFactory
from tests.support.helpers import Recorder, condition, statuses, summary, take, until
from tests.support.nvidia_servers import FirstLayoutServer, InMemoryServer, SqliteServer


@pytest.fixture
async def server(request, folder):
    async with getattr(request, "param", SqliteServer)(folder / "server.sock") as server:
        yield server


@pytest.fixture
async def clientset(server):
    async with Clientset(server.target, user_agent="my-agent/1") as clientset:
        yield clientset


@pytest.fixture
def gpus(clientset):
    return clientset.device_v1alpha1.gpus


def cached(informer):
    return {gpu.metadata.name: gpu.spec.uuid for gpu in informer.lister.list()}


@pytest.mark.parametrize("server", [SqliteServer, InMemoryServer, FirstLayoutServer], indirect=True)
async def test_an_informer_converges_with_no_hot_loop(server, clientset):
    server.put("a", "1")
    server.put("b", "1")
    async with InformerFactory(clientset) as informers:
        informer = informers.device_v1alpha1.gpus
        events = Recorder(informer)
        await until(lambda: informer.connected and server.queues)
        server.put("a", "2")
        server.remove("b")
        server.put("c", "1")
        await until(lambda: len(events) >= 5 and server.calls["list"] >= 3)
        assert cached(informer) == {"a": "2", "c": "1"}
    assert sorted(events) == [("add", "a"), ("add", "b"), ("add", "c"), ("delete", "b"), ("update", "a")]
    assert server.calls == {"list": 3, "watch": 1}


@pytest.mark.parametrize("server", [InMemoryServer], indirect=True)
async def test_an_informer_recovers_the_events_that_a_server_silently_drops(server, clientset):
    async with InformerFactory(clientset) as informers:
        informer = informers.device_v1alpha1.gpus
        await until(lambda: server.calls["list"] == 3)
        for number in range(300):
            server.put(f"g{number}")
        await until(lambda: len(cached(informer)) == 300)


async def test_a_server_that_ignores_selectors_yields_only_what_matches(server, gpus):
    server.put("a", "in")
    server.put("b", "out")
    listed = await gpus.list(field_selector="spec.uuid=in")
    assert [gpu.metadata.name for gpu in listed.items] == ["a"]
    async with gpus.watch(resource_version=listed.metadata.resource_version, field_selector="spec.uuid=in") as events:
        for name, uuid in (("b", "still out"), ("a", "out"), ("b", "in")):
            server.put(name, uuid)
        seen = await take(events, 2)
    assert summary(seen) == [("DELETED", "a"), ("ADDED", "b")]
    assert {event.object.spec.uuid for event in seen} == {"in"}


async def test_unknown_event_types_are_skipped_and_an_error_ends_the_watch(server, gpus):
    async with gpus.watch() as events:
        await until(lambda: server.queues)
        server.emit("SOMETHING_NEW", server.schema.Gpu())
        server.put("a")
        server.emit("ERROR", server.schema.Gpu())
        assert summary(await take(events, 1)) == [("ADDED", "a")]
        with pytest.raises(errors.Expired):
            await anext(events)


async def test_conditions_fall_back_to_read_modify_write_and_lose_no_other_write(server, gpus):
    server.put("a")
    server.before_write = lambda: server.put("a", conditions=[{"type": "Rival", "status": "False"}])
    assert statuses(await gpus.set_condition("a", condition("Mine", True))) == {"Rival": "False", "Mine": "True"}
    assert statuses(await gpus.remove_condition("a", "Rival")) == {"Mine": "True"}
    with pytest.raises(errors.Conflict):
        await gpus.set_condition("a", condition("Mine", False), resource_version="1")


async def test_a_patch_falls_back_to_read_modify_write(server, gpus):
    server.put("a", "old")
    gpu = await gpus.patch("a", {"spec": {"uuid": "new"}, "status": {"conditions": [{"type": "A", "status": "True"}]}})
    assert gpu.spec.uuid == "new"
    assert statuses(gpu) == {"A": "True"}


async def test_delete_preconditions_hold_although_the_server_ignores_them(server, gpus):
    server.put("a")
    with pytest.raises(errors.Conflict):
        await gpus.delete("a", uid="another")
    assert list(server.objects) == ["a"]


@pytest.mark.parametrize("server", [FirstLayoutServer], indirect=True)
async def test_a_write_to_a_server_that_only_reads_says_so(server, gpus):
    server.put("a")
    assert (await gpus.get("a")).metadata.name == "a"
    with pytest.raises(errors.Unimplemented, match="does not have update_status for Gpu"):
        await gpus.set_condition("a", condition("A", True))


async def test_calls_carry_the_user_agent(server, gpus):
    await gpus.list()
    assert server.metadata["user-agent"].startswith("my-agent/1 node-device-api")
