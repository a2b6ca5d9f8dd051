"""The fake cluster answers the `kubernetes` package as a real API server does."""

import pytest
from kubernetes.aio.client import BatchV1Api, CoreV1Api
from kubernetes.aio.watch import Watch

from deviceapi_client.cluster import connect

pytestmark = pytest.mark.device_cluster(nodes=2, gpus=1)


@pytest.fixture
async def core(device_cluster):
    async with connect(device_cluster.kubeconfig) as api:
        yield CoreV1Api(api)


@pytest.mark.parametrize("options", [{}, {"resource_version": "0"}], ids=["no version", "any version"])
async def test_a_watch_begins_with_the_existing_objects_and_ends_at_its_timeout(core, options):
    await core.create_namespaced_config_map("ml", {"metadata": {"name": "old"}})
    seen = []
    async with Watch().stream(core.list_namespaced_config_map, "ml", timeout_seconds=1, **options) as events:
        async for event in events:
            seen.append((event["type"], event["raw_object"]["metadata"].get("name")))
            if len(seen) == 1:
                await core.create_namespaced_config_map("ml", {"metadata": {"name": "new"}})
    assert seen == [("ADDED", "old"), ("ADDED", "new")]


async def test_nodes_are_selected_by_whether_they_are_cordoned(core):
    async def names(selector):
        return [node.metadata.name for node in (await core.list_node(field_selector=selector)).items]

    await core.patch_node("node-1", {"spec": {"unschedulable": True}})
    assert await names("spec.unschedulable=true") == ["node-1"]
    assert await names("spec.unschedulable=false") == ["node-0"]


async def test_a_jobs_generation_rises_only_with_its_spec(core):
    jobs = BatchV1Api(core.api_client)
    created = await jobs.create_namespaced_job("ml", {"metadata": {"name": "train"}, "spec": {"template": {}}})
    assert created.metadata.generation == 1
    labelled = await jobs.patch_namespaced_job("train", "ml", {"metadata": {"labels": {"team": "a"}}})
    assert labelled.metadata.generation == 1
    suspended = await jobs.patch_namespaced_job("train", "ml", {"spec": {"suspend": True}})
    assert suspended.metadata.generation == 2


async def test_an_object_is_collected_only_with_its_last_owner(core):
    async def names():
        return [each.metadata.name for each in (await core.list_namespaced_config_map("ml")).items]

    owners = []
    for name in ("a", "b"):
        owner = await core.create_namespaced_config_map("ml", {"metadata": {"name": name}})
        owners.append({"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": owner.metadata.uid})
    await core.create_namespaced_config_map("ml", {"metadata": {"name": "shared", "ownerReferences": owners}})
    await core.delete_namespaced_config_map("a", "ml")
    assert await names() == ["b", "shared"]
    await core.delete_namespaced_config_map("b", "ml")
    assert await names() == []


async def test_evicting_a_pod_that_has_ended_removes_it_at_once(device_cluster, core):
    await device_cluster.run_pod("ml/done", node="node-0")
    await core.patch_namespaced_pod_status("done", "ml", {"status": {"phase": "Succeeded"}})
    await device_cluster.settle()
    await core.create_namespaced_pod_eviction("done", "ml", {"metadata": {"name": "done"}})
    assert (await core.list_namespaced_pod("ml")).items == []


async def test_evicting_a_pod_that_has_no_node_removes_it_at_once(core):
    pod = {"metadata": {"name": "waiting"}, "spec": {"containers": [{"name": "main"}]}}
    await core.create_namespaced_pod("ml", pod)
    await core.create_namespaced_pod_eviction("waiting", "ml", {"metadata": {"name": "waiting"}})
    assert (await core.list_namespaced_pod("ml")).items == []


async def test_a_dry_run_returns_what_it_would_store_and_stores_nothing(core):
    stored = await core.create_namespaced_config_map("ml", {"metadata": {"name": "a"}, "data": {"size": "1"}})
    change = {"metadata": {"name": "a"}, "data": {"size": "2"}}
    assert (await core.patch_namespaced_config_map("a", "ml", change, dry_run="All")).data == {"size": "2"}
    assert (await core.replace_namespaced_config_map("a", "ml", change, dry_run="All")).data == {"size": "2"}
    assert await core.read_namespaced_config_map("a", "ml") == stored
