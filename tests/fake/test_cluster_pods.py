"""The fake cluster's pods and disruption budgets."""

import pytest
from kubernetes.aio.client import ApiException, CoreV1Api, PolicyV1Api

from deviceapi_client.cluster import connect
from deviceapi_fake import AdmissionError

pytestmark = pytest.mark.device_cluster(nodes=1, gpus=4)
APP = {"app": "server"}


@pytest.fixture
async def core(device_cluster):
    async with connect(device_cluster.kubeconfig) as api:
        yield CoreV1Api(api)


async def evict(core, name):
    """Returns the HTTP status of a refusal, or None."""
    try:
        await core.create_namespaced_pod_eviction(name, "ml", {"metadata": {"name": name}})
    except ApiException as error:
        return error.status
    return None


async def holders(cluster):
    await cluster.settle()
    async with cluster.clientset() as clientset:
        gpus = (await clientset.device_v1alpha1.gpus.list()).items
    return sorted((gpu.status.hardware.index, held.pod) for gpu in gpus for held in gpu.status.allocations)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("", id="plugin"),
        pytest.param("--dra", id="dra", marks=pytest.mark.device_cluster("--dra", nodes=1, gpus=4)),
    ],
)
async def test_an_eviction_a_deletion_and_its_own_end_each_free_a_pods_gpus(device_cluster, core, flags):
    for index, name in enumerate(("evicted", "deleted", "done", "running")):
        await device_cluster.run_pod(f"ml/{name}", gpus=[index])
    await evict(core, "evicted")
    await core.delete_namespaced_pod("deleted", "ml")
    await core.patch_namespaced_pod_status("done", "ml", {"status": {"phase": "Succeeded"}})
    assert await holders(device_cluster) == [(3, "running")]
    assert [pod.metadata.name for pod in (await core.list_namespaced_pod("ml")).items] == ["done", "running"]
    assert device_cluster.pods == ["ml/running"]
    assert device_cluster.evicted == ["ml/evicted"]


async def test_a_pod_keeps_its_gpus_while_it_shuts_down_unless_it_is_forced(device_cluster, core):
    for index, name in enumerate(("slow", "forced")):
        await device_cluster.run_pod(f"ml/{name}", gpus=[index], shutdown_seconds=600)
        await device_cluster.delete_pod(f"ml/{name}")
    await core.delete_namespaced_pod("forced", "ml", grace_period_seconds=0)
    assert await holders(device_cluster) == [(0, "slow")]
    assert (await core.read_namespaced_pod("slow", "ml")).metadata.deletion_timestamp
    device_cluster.clock.advance(600)
    assert await holders(device_cluster) == []


@pytest.mark.parametrize("limit", [{"min_available": 2}, {"max_unavailable": 1}, {"min_available": "51%"}])
async def test_a_budget_allows_one_eviction_for_each_pod_to_spare(device_cluster, core, limit):
    for name in "abc":
        await device_cluster.run_pod(f"ml/{name}", labels=APP)
    await device_cluster.add_disruption_budget("ml/servers", APP, **limit)
    assert [await evict(core, name) for name in "ab"] == [None, 429]
    await device_cluster.settle()
    assert await evict(core, "b") == 429
    await device_cluster.run_pod("ml/replacement", labels=APP)
    assert [await evict(core, name) for name in "bc"] == [None, 429]


async def test_a_budget_selects_by_expressions_and_two_budgets_forbid_any_eviction(device_cluster, core):
    await device_cluster.run_pod("ml/server", labels=APP)
    await device_cluster.run_pod("ml/other", gpus=0)
    selector = {"matchExpressions": [{"key": "app", "operator": "Exists"}]}
    budget = {"metadata": {"name": "any-app"}, "spec": {"minAvailable": 1, "selector": selector}}
    await PolicyV1Api(core.api_client).create_namespaced_pod_disruption_budget("ml", budget)
    assert [await evict(core, name) for name in ("server", "other")] == [429, None]
    await device_cluster.add_disruption_budget("ml/second", APP, min_available=0)
    assert await evict(core, "server") == 500


async def test_a_pod_that_is_not_admitted_leaves_nothing_and_the_node_has_one_kubelet(device_cluster, core):
    await device_cluster.run_pod("ml/first", gpus=3)
    with pytest.raises(AdmissionError):
        await device_cluster.run_pod("ml/second", gpus=2)
    async with device_cluster.nodes["node-0"].kubelet() as kubelet:
        assert kubelet.allocatable() == 4
    await device_cluster.run_pod("ml/second")
    assert len(await holders(device_cluster)) == 4


@pytest.mark.device_cluster(nodes=2, gpus=1)
async def test_among_several_nodes_the_test_must_choose(device_cluster):
    with pytest.raises(ValueError, match="node must be one of node-0, node-1"):
        await device_cluster.run_pod("ml/trainer")
