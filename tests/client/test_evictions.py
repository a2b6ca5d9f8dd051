"""The SDK's `evict_holders`, on the fake API server."""

import logging
from datetime import timedelta
from http import HTTPStatus

import pytest

from deviceapi_client.cluster import evict_holders
from deviceapi_fake._cluster_store import Key, Refusal
from tests.support.helpers import create_in_cluster


@pytest.fixture
def evict_all(core, gpus):
    async def evict_all():
        for gpu in (await gpus.list()).items:
            await evict_holders(core.api_client, gpu)

    return evict_all


@pytest.fixture
def requested(cluster_api, monkeypatch):
    """The name and the uid precondition of each eviction that was requested."""
    found = []
    evict = cluster_api.evict

    def record(pod, uid):
        found.append((pod.name, uid))
        return evict(pod, uid)

    monkeypatch.setattr(cluster_api, "evict", record)
    return found


def terminating(cluster_api):
    return [key.name for key, pod in cluster_api.store.objects.items() if "deletionTimestamp" in pod["metadata"]]


@pytest.mark.parametrize("disruptions_allowed", [1, 0])
async def test_an_eviction_names_the_pods_uid_and_spares_a_namesake(
    device_server, device_kubelet, cluster_api, requested, evict_all, disruptions_allowed
):
    budget = {"spec": {"selector": {"matchLabels": {}}}, "status": {"disruptionsAllowed": disruptions_allowed}}
    create_in_cluster(cluster_api, Key("poddisruptionbudgets", "default", "all"), **budget)
    for name, index, uid in (("holder", 0, "uid-of-holder"), ("namesake", 1, "uid-of-its-forerunner")):
        await device_kubelet.admit(name, device_ids=[device_server.gpus[index]], uid=uid)
        create_in_cluster(cluster_api, Key("pods", "default", name), {"uid": f"uid-of-{name}"})

    await evict_all()

    assert requested == [("holder", "uid-of-holder")]
    assert terminating(cluster_api) == (["holder"] if disruptions_allowed else [])


@pytest.mark.parametrize(("age", "is_evicted"), [(60, True), (-60, False)])
async def test_a_holder_with_no_uid_is_the_pod_that_existed_when_it_was_confirmed(
    device_server, device_kubelet, gpus, cluster_api, core, age, is_evicted
):
    await device_kubelet.admit("trainer", device_ids=[name := device_server.gpus[0]])
    gpu = await gpus.get(name)
    gpu.status.allocations[0].pod_uid = ""
    created = device_server.clock.now() - timedelta(seconds=age)
    create_in_cluster(cluster_api, Key("pods", "default", "trainer"), {"creationTimestamp": created.isoformat()})
    await evict_holders(core.api_client, gpu)
    assert terminating(cluster_api) == ["trainer"] * is_evicted


async def admit_loader(device_server, device_kubelet, gpus):
    """Gives the first GPU to an init container, and returns the Gpu once it shows that holder."""
    await device_kubelet.admit("loader", namespace="ml", device_ids=[device_server.gpus[0]], init=True)
    device_server.clock.advance(6)
    await device_server.settle()
    gpu = await gpus.get(device_server.gpus[0])
    assert [held.pod for held in gpu.status.allocations] == [""]
    return gpu


@pytest.mark.parametrize("server_knows_the_nodes_name", [True, False])
async def test_a_pod_that_is_known_only_by_its_init_container_is_found_by_its_uid_and_evicted_once(
    device_server, device_kubelet, gpus, cluster_api, requested, evict_all, server_knows_the_nodes_name
):
    gpu = await admit_loader(device_server, device_kubelet, gpus)
    uid = gpu.status.allocations[0].pod_uid
    spec = {"nodeName": gpu.status.hardware.node_name if server_knows_the_nodes_name else "not-the-hosts-name"}
    create_in_cluster(cluster_api, Key("pods", "ml", "loader"), {"uid": uid}, spec=spec)
    create_in_cluster(cluster_api, Key("pods", "ml", "bystander"), spec=spec)

    await evict_all()
    await evict_all()

    assert requested == [("loader", uid)]
    assert terminating(cluster_api) == ["loader"]


async def test_without_the_right_to_list_pods_the_named_holders_go_and_the_log_says_what_is_missing(
    device_server, device_kubelet, gpus, cluster_api, evict_all, monkeypatch, caplog
):
    def forbid(_):
        raise Refusal(HTTPStatus.FORBIDDEN, "Forbidden", "pods is forbidden")

    create_in_cluster(cluster_api, Key("pods", "default", "holder"), {"uid": "uid-of-holder"})
    gpu = await admit_loader(device_server, device_kubelet, gpus)
    await device_kubelet.admit("holder", device_ids=[device_server.gpus[1]], uid="uid-of-holder")
    monkeypatch.setattr(cluster_api.store, "as_of", forbid)  # Only lists call it.

    await evict_all()

    assert terminating(cluster_api) == ["holder"]
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert gpu.status.allocations[0].pod_uid in warning
    assert "needs the right to list pods" in warning
