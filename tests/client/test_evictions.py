"""The SDK's `evict_holders`, on the fake API server."""

import logging
from datetime import timedelta
from http import HTTPStatus

import pytest

from deviceapi.health import affected_holders
from deviceapi_client.cluster import evict_holders
from deviceapi_fake._cluster_store import Key, Refusal
from tests.support.helpers import create_in_cluster

ON_A_NODE = {"nodeName": "fake-node"}


@pytest.fixture
def evict_all(core, gpus):
    async def evict_all(**options):
        """Returns each pod's outcome, by its name."""
        evictions = [await evict_holders(core.api_client, gpu, **options) for gpu in (await gpus.list()).items]
        return {each.name: each.outcome for of_a_gpu in evictions for each in of_a_gpu}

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


async def test_an_eviction_names_the_pods_uid_and_spares_a_namesake(
    device_server, device_kubelet, cluster_api, requested, evict_all
):
    for name, index, uid in (("holder", 0, "uid-of-holder"), ("namesake", 1, "uid-of-its-forerunner")):
        await device_kubelet.admit(name, device_ids=[device_server.gpus[index]], uid=uid)
        create_in_cluster(cluster_api, Key("pods", "default", name), {"uid": f"uid-of-{name}"}, spec=ON_A_NODE)

    assert await evict_all() == {"holder": "evicted", "namesake": "gone"}
    assert requested == [("holder", "uid-of-holder")]
    assert terminating(cluster_api) == ["holder"]


@pytest.mark.parametrize("dry_run", [False, True])
async def test_each_pod_has_its_outcome_and_none_holds_up_another(
    device_kubelet, cluster_api, evict_all, caplog, dry_run
):
    opt_out = {"labels": {"device.nvidia.com/evict": "false"}}
    pods = {
        "guarded": {"labels": {"one": "x"}},
        "guarded-twice": {"labels": {"one": "x", "two": "x"}},
        "opted-out": opt_out,
        "in-a-namespace": {},
        "static": {"annotations": {"kubernetes.io/config.mirror": "x"}},
        "ending": {"deletionTimestamp": "2030-01-01T00:00:00Z"},
        "plain": {},
    }
    create_in_cluster(cluster_api, Key("namespaces", "", "spared"), opt_out)
    for label in ("one", "two"):
        spec = {"minAvailable": 1, "selector": {"matchLabels": {label: "x"}}}
        create_in_cluster(cluster_api, Key("poddisruptionbudgets", "default", label), spec=spec)
    for name, metadata in pods.items():
        namespace = "spared" if name == "in-a-namespace" else "default"
        await device_kubelet.admit(name, namespace=namespace, uid=name)
        create_in_cluster(cluster_api, Key("pods", namespace, name), {"uid": name, **metadata}, spec=ON_A_NODE)

    with caplog.at_level(logging.INFO, "deviceapi_client"):
        assert await evict_all(dry_run=dry_run) == {
            "guarded": "blocked",
            "guarded-twice": "failed",
            "opted-out": "opted out",
            "in-a-namespace": "opted out",
            "static": "static",
            "ending": "terminating",
            "plain": "evictable" if dry_run else "evicted",
        }
    assert [key.name for key in cluster_api.evicted] == ([] if dry_run else ["plain"])
    assert "default/guarded: blocked: The disruption budget one" in caplog.text


async def test_nobody_is_evicted_while_the_kubelet_does_not_say_who_holds_the_gpu(
    device_server, device_kubelet, gpus, cluster_api, core
):
    await device_kubelet.admit("trainer", device_ids=[name := device_server.gpus[0]], uid="u")
    create_in_cluster(cluster_api, Key("pods", "default", "trainer"), {"uid": "u"}, spec=ON_A_NODE)
    gpu = await gpus.get(name)
    gpu.status.allocations_known = False
    assert [each.outcome for each in await evict_holders(core.api_client, gpu)] == ["unconfirmed"]
    assert terminating(cluster_api) == []


@pytest.mark.device_server("--mig-strategy=mixed", profile="a100-mig")
async def test_the_affected_holders_are_those_of_the_faulty_mig_device(
    device_server, device_kubelet, gpus, cluster_api, core
):
    devices = (await gpus.get(name := device_server.gpus[0])).status.hardware.mig_devices
    for pod, mig in zip(("hit", "neighbour"), devices, strict=False):
        await device_kubelet.admit(pod, {f"nvidia.com/mig-{mig.profile}": 1}, device_ids=[mig.uuid], uid=pod)
        create_in_cluster(cluster_api, Key("pods", "default", pod), {"uid": pod}, spec=ON_A_NODE)
    assert affected_holders(await gpus.get(name)) == []
    await device_server.inject_xid(0, 48, mig=0)
    gpu = await gpus.get(name)
    await evict_holders(core.api_client, gpu, holders=affected_holders(gpu))
    assert terminating(cluster_api) == ["hit"]


@pytest.mark.parametrize(("age", "node", "is_evicted"), [(60, "", True), (-60, "", False), (60, "another", False)])
async def test_a_holder_with_no_uid_is_the_pod_that_existed_when_it_was_confirmed(
    device_server, device_kubelet, gpus, cluster_api, core, age, node, is_evicted
):
    await device_kubelet.admit("trainer", device_ids=[name := device_server.gpus[0]])
    gpu = await gpus.get(name)
    gpu.status.allocations[0].pod_uid = ""
    spec = {"nodeName": node or gpu.status.hardware.node_name}
    created = device_server.clock.now() - timedelta(seconds=age)
    create_in_cluster(
        cluster_api, Key("pods", "default", "trainer"), {"creationTimestamp": created.isoformat()}, spec=spec
    )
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

    create_in_cluster(cluster_api, Key("pods", "default", "holder"), {"uid": "uid-of-holder"}, spec=ON_A_NODE)
    gpu = await admit_loader(device_server, device_kubelet, gpus)
    await device_kubelet.admit("holder", device_ids=[device_server.gpus[1]], uid="uid-of-holder")
    monkeypatch.setattr(cluster_api.store, "as_of", forbid)  # Only lists call it.

    await evict_all()

    assert terminating(cluster_api) == ["holder"]
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert gpu.status.allocations[0].pod_uid in warning
    assert "failed: pods is forbidden" in warning
