import pytest

from deviceapi import errors
from deviceapi_client import Clientset, InformerFactory
from tests.support.helpers import Recorder, condition, statuses, summary, take, until
from tests.support.older_peers import FirstLayoutPeer, InMemoryPeer, Peer


@pytest.fixture
async def peer(request, folder):
    async with getattr(request, "param", Peer)(folder / "peer.sock") as peer:
        yield peer


@pytest.fixture
async def clientset(peer):
    async with Clientset(peer.target, user_agent="my-agent/1") as clientset:
        yield clientset


@pytest.fixture
def gpus(clientset):
    return clientset.device_v1alpha1.gpus


def cached(informer):
    return {gpu.metadata.name: gpu.spec.uuid for gpu in informer.lister.list()}


@pytest.mark.parametrize("peer", [Peer, InMemoryPeer, FirstLayoutPeer], indirect=True)
async def test_an_informer_converges_with_no_hot_loop(peer, clientset):
    peer.put("a", "1")
    peer.put("b", "1")
    async with InformerFactory(clientset) as informers:
        informer = informers.device_v1alpha1.gpus
        events = Recorder(informer)
        await until(lambda: informer.connected and peer.queues)
        peer.put("a", "2")
        peer.remove("b")
        peer.put("c", "1")
        await until(lambda: len(events) >= 5 and peer.calls["list"] >= 3)
        assert cached(informer) == {"a": "2", "c": "1"}
    assert sorted(events) == [("add", "a"), ("add", "b"), ("add", "c"), ("delete", "b"), ("update", "a")]
    assert peer.calls == {"list": 3, "watch": 1}


@pytest.mark.parametrize("peer", [InMemoryPeer], indirect=True)
async def test_an_informer_recovers_the_events_that_a_peer_silently_drops(peer, clientset):
    async with InformerFactory(clientset) as informers:
        informer = informers.device_v1alpha1.gpus
        await until(lambda: peer.calls["list"] == 3)
        for number in range(300):
            peer.put(f"g{number}")
        await until(lambda: len(cached(informer)) == 300)


async def test_a_peer_that_ignores_selectors_yields_only_what_matches(peer, gpus):
    peer.put("a", "in")
    peer.put("b", "out")
    listed = await gpus.list(field_selector="spec.uuid=in")
    assert [gpu.metadata.name for gpu in listed.items] == ["a"]
    async with gpus.watch(resource_version=listed.metadata.resource_version, field_selector="spec.uuid=in") as events:
        for name, uuid in (("b", "still out"), ("a", "out"), ("b", "in")):
            peer.put(name, uuid)
        seen = await take(events, 2)
    assert summary(seen) == [("DELETED", "a"), ("ADDED", "b")]
    assert {event.object.spec.uuid for event in seen} == {"in"}


async def test_unknown_event_types_are_skipped_and_an_error_ends_the_watch(peer, gpus):
    async with gpus.watch() as events:
        await until(lambda: peer.queues)
        peer.emit("SOMETHING_NEW", peer.schema.Gpu())
        peer.put("a")
        peer.emit("ERROR", peer.schema.Gpu())
        assert summary(await take(events, 1)) == [("ADDED", "a")]
        with pytest.raises(errors.Expired):
            await anext(events)


async def test_conditions_fall_back_to_read_modify_write_and_lose_no_rival(peer, gpus):
    peer.put("a")
    peer.before_write = lambda: peer.put("a", conditions=[{"type": "Rival", "status": "False"}])
    assert statuses(await gpus.set_condition("a", condition("Mine", True))) == {"Rival": "False", "Mine": "True"}
    assert statuses(await gpus.remove_condition("a", "Rival")) == {"Mine": "True"}
    with pytest.raises(errors.Conflict):
        await gpus.set_condition("a", condition("Mine", False), resource_version="1")


async def test_a_patch_falls_back_to_read_modify_write(peer, gpus):
    peer.put("a", "old")
    gpu = await gpus.patch("a", {"spec": {"uuid": "new"}, "status": {"conditions": [{"type": "A", "status": "True"}]}})
    assert gpu.spec.uuid == "new"
    assert statuses(gpu) == {"A": "True"}


async def test_delete_preconditions_hold_although_the_peer_ignores_them(peer, gpus):
    peer.put("a")
    with pytest.raises(errors.Conflict):
        await gpus.delete("a", uid="another")
    assert list(peer.objects) == ["a"]


@pytest.mark.parametrize("peer", [FirstLayoutPeer], indirect=True)
async def test_a_write_to_a_peer_that_only_reads_says_so(peer, gpus):
    peer.put("a")
    assert (await gpus.get("a")).metadata.name == "a"
    with pytest.raises(errors.Unimplemented, match="does not have update_status for Gpu"):
        await gpus.set_condition("a", condition("A", True))


async def test_calls_carry_the_user_agent(peer, gpus):
    await gpus.list()
    assert peer.metadata["user-agent"].startswith("my-agent/1 node-device-api")
