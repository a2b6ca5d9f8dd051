"""device-controller on a fake cluster, whose clock lets Leases expire at once."""

import copy
import logging

import pytest
from prometheus_client import REGISTRY

from deviceapi import errors
from deviceapi.conditions import find_condition
from deviceapi.internal.fleet.mirrors import LEASE_SECONDS
from deviceapi.internal.vocabulary import GPUS_READY, HEALTH_LABEL
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Clientset
from deviceapi_controller import _metrics
from deviceapi_controller._kinds import MirroredKinds
from deviceapi_controller._manager import build_manager
from deviceapi_controller._marker import GRACE_SECONDS
from deviceapi_controller._marks import mark_of_mirror, mark_of_node
from deviceapi_controller._pace import Pace
from deviceapi_fake import FakeClock, FakeCluster
from deviceapi_fake._cluster_store import Key, Refusal
from tests.support.helpers import condition, ready

NODE = Key("nodes", "", "node-0")
LEASE = Key("leases", "gpus", "gpus.node-0")


@pytest.fixture
async def cluster(loop_errors):
    async with FakeCluster(gpus=1) as cluster:
        yield cluster


@pytest.fixture
def store(cluster):
    return cluster._api.store  # noqa: SLF001


@pytest.fixture
async def controller(cluster):
    async with build_manager("gpus") as manager:
        await cluster.settle()
        yield manager


async def pass_time(cluster, *steps):
    await cluster.settle()
    for seconds in steps:
        cluster.clock.advance(seconds)
        await cluster.settle()


def node_condition(store, node="node-0"):
    conditions = store.get(NODE._replace(name=node)).get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == GPUS_READY), None)


def mirrors(store, node="node-0"):
    """The Gpu and GpuNode of a node, as kubectl gets them."""
    kinds = ("gpus", "gpunodes")
    return [each for key, each in store.objects.items() if key.plural in kinds and key.name.split(".")[0] == node]


def shown(store, node="node-0"):
    return {mirror["status"]["summary"]["ready"] for mirror in mirrors(store, node)}


def marked(kind="Gpu"):
    return REGISTRY.get_sample_value("device_api_controller_marked_total", {"kind": kind}) or 0


async def test_the_counters_of_each_built_in_kind_are_there_before_their_first_count():
    _metrics.REFUSALS.clear()
    MirroredKinds(Clientset())
    for kind in ("Gpu", "GpuNode", "Nic", "Node"):
        assert REGISTRY.get_sample_value("device_api_controller_refusals_total", {"kind": kind}) == 0


def refuse_renewals(store, monkeypatch):
    patch = store.patch

    def refusing(key, *arguments, **options):
        if key == LEASE:
            raise Refusal(403, "Forbidden", "no Leases")
        return patch(key, *arguments, **options)

    monkeypatch.setattr(store, "patch", refusing)


async def test_a_dead_node_is_marked_within_a_minute_and_its_return_undoes_that(
    cluster, store, controller, node, gpus, name, caplog
):
    caplog.set_level(logging.INFO, "device-controller")
    await node.inject_xid(0, 79)
    await cluster.settle()
    await cluster.stop_agent("node-0", gracefully=False)
    taints = [{"key": "device.nvidia.com/unhealthy", "effect": "NoSchedule"}]
    store.patch(NODE, {"metadata": {"labels": {HEALTH_LABEL: "degraded"}}, "spec": {"taints": taints}}, of_status=False)
    await pass_time(cluster, LEASE_SECONDS + 1)
    assert "Unknown" not in shown(store)
    by_the_sdk = ready(await gpus.get(name))

    await pass_time(cluster, GRACE_SECONDS)
    assert shown(store) == {"Unknown"}
    assert {mirror["status"]["summary"]["health"] for mirror in mirrors(store)} == {"unknown"}
    conditions = store.get(Key("gpus", "", name))["status"]["conditions"]
    (by_kubectl,) = [each for each in conditions if each["type"] == "Ready"]
    assert (by_kubectl["reason"], by_kubectl["message"]) == (by_the_sdk.reason, by_the_sdk.message)
    assert ready(await gpus.get(name)).message.count("it was last False") <= 1
    assert node_condition(store)["status"] == "Unknown"
    assert node_condition(store)["reason"] == "NodeSilent"
    assert "it was last False" in node_condition(store)["message"]
    assert store.get(NODE)["metadata"]["labels"][HEALTH_LABEL] == "unknown"
    assert store.get(NODE)["spec"]["taints"] == taints
    assert "Unknown" not in shown(store, "node-1")
    assert "The agent of node-0 is silent, so these are now Unknown: 1 Node, 1 Gpu, 1 GpuNode" in caplog.text
    assert REGISTRY.get_sample_value("device_api_controller_silent_nodes") == 1

    count = marked()
    with pytest.raises(errors.DeadlineExceeded, match="stays pending"):
        await gpus.set_condition(name, condition("OperatorReady", False))
    await pass_time(cluster, LEASE_SECONDS)
    assert marked() == count

    await cluster.start_agent("node-0")
    await cluster.settle()
    assert "Unknown" not in shown(store)
    assert find_condition(await gpus.get(name), "OperatorReady").status == "False"
    assert node_condition(store)["status"] == "False"
    assert REGISTRY.get_sample_value("device_api_controller_silent_nodes") == 0


async def test_a_restart_costs_nothing_and_an_agent_that_returns_with_no_server_says_so(
    cluster, store, controller, node, gpus, name
):
    count = marked()
    await cluster.stop_agent("node-0")
    await pass_time(cluster, GRACE_SECONDS - 10)
    await cluster.start_agent("node-0")
    await pass_time(cluster, GRACE_SECONDS)
    assert marked() == count

    await cluster.stop_agent("node-0")
    await pass_time(cluster, GRACE_SECONDS)
    assert shown(store) == {"Unknown"}
    await node.stop()
    await cluster.start_agent("node-0")
    await pass_time(cluster, 20)
    assert ready(await gpus.get(name)).reason == "ServerDown"
    assert node_condition(store)["reason"] == "ServerDown"


async def test_a_missing_lease_counts_and_nothing_is_added_to_a_node(cluster, store):
    await cluster.stop_agent("node-0", gracefully=False)
    store.delete(LEASE)
    store.patch(NODE, {"metadata": {"labels": None}, "status": {"conditions": []}}, of_status=True)
    uninstalled = store.get(NODE)
    async with build_manager("gpus"):
        await pass_time(cluster, GRACE_SECONDS)
    assert shown(store) == {"Unknown"}
    assert store.get(NODE) == uninstalled


async def test_another_releases_node_is_left_alone(cluster, store):
    await cluster.stop_agent("node-0", gracefully=False)
    store.create(LEASE._replace(namespace="other"), {"metadata": store.get(LEASE)["metadata"], "spec": {}})
    async with build_manager("other"):
        await pass_time(cluster, LEASE_SECONDS + 1, GRACE_SECONDS)
    assert "Unknown" not in shown(store)
    assert node_condition(store)["status"] == "True"


async def test_what_an_agent_has_just_written_stands_and_one_with_no_lease_is_seldom_marked(
    cluster, store, controller, node, monkeypatch
):
    refuse_renewals(store, monkeypatch)
    count = marked()
    await pass_time(cluster, LEASE_SECONDS + 1, GRACE_SECONDS - 5)
    await node.inject_xid(0, 48)
    await pass_time(cluster, 5)
    assert marked() == count

    await pass_time(cluster, GRACE_SECONDS)
    assert marked() == count + 1
    assert "Unknown" not in shown(store)
    await pass_time(cluster, 140)
    assert marked() == count + 1
    await pass_time(cluster, 10, 290)
    assert marked() == count + 2

    await cluster.stop_agent("node-0", gracefully=False)
    await pass_time(cluster, 10)
    assert shown(store) == {"Unknown"}


async def test_it_asks_for_the_lease_before_it_writes(cluster, store, controller):
    await cluster.stop_agent("node-0", gracefully=False)
    await pass_time(cluster, LEASE_SECONDS + 1)
    # No watch hears of this renewal, as if the controller's cache lagged.
    store.objects[LEASE] = store.get(LEASE) | {"spec": store.get(LEASE._replace(name="gpus.node-1"))["spec"]}
    await pass_time(cluster, GRACE_SECONDS)
    assert "Unknown" not in shown(store)


async def test_a_mark_is_refused_once_its_object_has_changed_and_keeps_a_newer_agents_fields(
    cluster, store, admin, node, name
):
    gpu = copy.deepcopy(store.get(Key("gpus", "", name)))
    gpu["status"]["fromTheFuture"] = 1
    now = cluster.clock.now()
    marks = [mark_of_mirror(Gpu, gpu, "node-0", now), mark_of_node(store.get(NODE), now)]
    assert marks[0].patch[-1]["value"]["fromTheFuture"] == 1
    await node.inject_xid(0, 48)
    await cluster.settle()
    for mark in marks:
        with pytest.raises(errors.Conflict):
            await admin.patch(mark.path, mark.patch, mark.content_type)


async def test_requests_keep_to_their_pace_after_a_burst():
    clock = FakeClock(frozen=True)

    async def sleep(seconds):
        clock.advance(seconds)

    clock.sleep = sleep
    pace = Pace(50, clock)
    for _ in range(199):
        await pace.wait()
    assert clock.monotonic() == 0
    for _ in range(501):
        await pace.wait()
    assert clock.monotonic() == pytest.approx(10)
