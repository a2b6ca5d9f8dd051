"""Kubernetes' own kinds in a manager's reconcilers and informers."""

import inspect
import re
from pathlib import Path

import pytest
from kubernetes.aio import client
from kubernetes.aio.client import CoreV1Api, V1ConfigMap, V1CSINode, V1Node, V1Pod, V1PodSpec

from deviceapi import errors
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Manager, ObjectKey
from deviceapi_client._kubernetes.kinds import KubernetesKind
from deviceapi_client._kubernetes.models import build_model
from deviceapi_client.cluster import pods_on
from deviceapi_fake import FakeCluster
from deviceapi_fake._cluster_store import Key


@pytest.fixture
async def cluster(loop_errors):
    async with FakeCluster(nodes=1, gpus=2) as cluster:
        yield cluster


@pytest.fixture
def store(cluster):
    return cluster._api.store  # noqa: SLF001


@pytest.fixture(params=["the fleet's", "a node's"])
def manager(request, cluster):
    return Manager("test", cluster=True) if request.param == "the fleet's" else Manager("test")


def label(store, key, value):
    store.patch(key, {"metadata": {"labels": {"mark": value}}}, of_status=False)


async def test_a_pods_change_reconciles_the_gpus_that_it_holds(cluster, store, manager):
    seen = []

    @manager.reconciler(Gpu, watches={V1Pod: manager.gpus_of})
    async def note(gpu):
        seen.append(gpu.status.hardware.index)

    await cluster.run_pod("ml/trainer", gpus=[1])
    async with manager:
        await cluster.settle()
        seen.clear()
        label(store, Key("pods", "ml", "trainer"), "changed")
        await cluster.settle()
        assert seen == [1]


async def test_a_pod_does_not_hold_the_gpus_of_an_earlier_pod_of_its_name(cluster, manager):
    gpus_of, pods = manager.gpus_of, manager.informers.informer_for(V1Pod)
    await cluster.run_pod("ml/trainer", gpus=2)
    async with manager:
        await cluster.settle()
        pod = pods.lister.get(ObjectKey("trainer", "ml"))
        assert sorted(gpu.spec.uuid for gpu in gpus_of(pod)) == sorted(cluster.nodes["node-0"].gpus)
        pod.metadata.uid = "another"
        assert gpus_of(pod) == []


async def test_a_pod_is_reconciled_when_its_gpu_fails_with_the_shared_client(cluster, store, manager):
    @manager.reconciler(V1Pod, label_selector="team=a", watches={Gpu: pods_on})
    async def mark(pod):
        if any(gpu.status.faults for gpu in manager.gpus_of(pod)):
            patch = {"metadata": {"annotations": {"gpu": "failed"}}}
            await CoreV1Api(await manager.api_client()).patch_namespaced_pod(pod.metadata.name, "ml", patch)

    for index, team in enumerate("ab"):
        await cluster.run_pod(f"ml/{team}", gpus=[index], labels={"team": team})
    async with manager:
        assert await manager.api_client() is await manager.api_client()
        for index in range(2):
            await cluster.nodes["node-0"].inject_xid(index, 48)
        await cluster.settle()
    assert [key.name for key, pod in store.all_of("pods", "ml").items() if "annotations" in pod["metadata"]] == ["a"]


async def test_an_owned_object_reconciles_its_owner_and_an_informer_narrows_a_watch(cluster, store):
    manager = Manager("test", cluster=True)
    settings = manager.informers.informer_for(V1ConfigMap, namespace="ops", field_selector="metadata.name=settings")
    seen = []

    @manager.reconciler(V1Node, owns=V1Pod, watches={settings: lambda _: ["node-0"]})
    async def note(node):
        seen.append(node.metadata.name)

    async def reconciled_after_creating(key, **metadata):
        seen.clear()
        store.create(key, {"metadata": {"name": key.name, **metadata}})
        await cluster.settle()
        return seen

    owner = {"apiVersion": "v1", "kind": "Node", "name": "node-0", "uid": "u"}
    async with manager:
        await cluster.settle()
        assert await reconciled_after_creating(Key("pods", "ml", "owned"), ownerReferences=[owner]) == ["node-0"]
        assert await reconciled_after_creating(Key("pods", "ml", "free")) == []
        assert await reconciled_after_creating(Key("configmaps", "ops", "settings")) == ["node-0"]
        assert await reconciled_after_creating(Key("configmaps", "ops", "other")) == []


async def test_a_finalizer_holds_a_pod_until_its_reconciler_has_cleaned_up(cluster, store):
    manager = Manager("test", cluster=True)
    cleaned = []

    @manager.reconciler(V1Pod, label_selector="team=a", finalizer="example.com/bill")
    async def bill(pod):
        if pod.metadata.deletion_timestamp:
            cleaned.append(pod.metadata.name)

    async with manager:
        for team in "ab":
            await cluster.run_pod(f"ml/{team}", labels={"team": team})
    for team in "ab":
        await cluster.delete_pod(f"ml/{team}")
    assert [key.name for key in store.all_of("pods", "ml")] == ["a"]
    async with manager:
        await cluster.settle()
    assert cleaned == ["a"]
    assert store.all_of("pods", "ml") == {}


async def test_an_informer_outlasts_an_outage_and_a_relist_tells_of_no_unchanged_object(cluster, store):
    manager = Manager("test", cluster=True)
    informer, changes = manager.informers.informer_for(V1ConfigMap), []
    informer.add_event_handler(on_update=lambda _, new: changes.append(new.metadata.name))
    async with manager:
        await cluster.settle()
        for name in "ab":
            store.create(Key("configmaps", "ops", name), {"kind": "ConfigMap", "metadata": {"name": name}})
        await cluster.settle()
        with cluster.api_failing():
            await cluster.settle()
            label(store, Key("configmaps", "ops", "b"), "changed")
            label(store, Key("nodes", "", "node-0"), "changed")
            store.oldest_version = store.version
        await cluster.settle()
        assert changes == ["b"]
        assert informer.statistics().lists == 2


@pytest.mark.parametrize(("status", "error"), [(403, errors.Forbidden), (404, errors.Invalid)])
async def test_a_refusal_of_the_first_list_ends_the_manager(cluster_api, monkeypatch, status, error):
    monkeypatch.setenv("KUBECONFIG", cluster_api.kubeconfig)
    cluster_api.failing_with = status
    manager = Manager("test", cluster=True)
    pods = manager.informers.informer_for(V1Pod)

    async def run():
        async with manager:
            await pods.wait_for_sync()

    with pytest.raises(error):
        await run()


def test_every_kind_has_the_path_that_the_kubernetes_package_gives_it():
    paths = {}
    for file in Path(inspect.getfile(client)).parent.glob("api/*_api.py"):
        text = file.read_text()
        for method, model in re.findall(
            r"(list_\w+)_serialize\(\n(?: {12}.*\n)+ {8}\)\n\n.*\n +'200': \"(\w+)List\"", text
        ):
            path = re.compile(r"resource_path='(.*)'").search(text, text.index(f"def _{method}_serialize("))[1]
            paths.setdefault(model, set()).add(path.replace("{namespace}", "ns"))
    unknown = set()
    for model, wanted in paths.items():
        try:
            kind = KubernetesKind.of(type(model, (), {"openapi_types": {}}))
        except TypeError:
            unknown.add(model)
        else:
            assert {kind.path(), kind.path("ns")} == wanted, model
    assert len(paths) > 80
    # These cannot be watched, or are new and off by default.
    assert {name for name in unknown if "alpha" not in name} <= {
        "V1ComponentStatus",
        "V1StorageVersionMigration",
        "V1beta1StorageVersionMigration",
    }


def test_a_model_is_built_as_the_package_would_but_never_refused():
    probe = {"exec": {"command": ["true"]}, "httpGet": {"port": 80}}
    container = {"name": "main", "livenessProbe": probe, "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    metadata = {"name": "a", "creationTimestamp": "2026-01-01T00:00:00Z", "fieldOfTheFuture": 1}
    pod = {"metadata": metadata, "spec": {"containers": [container]}, "status": {"podIP": "10.0.0.1"}}
    assert build_model(V1Pod, pod) == V1Pod.from_dict(pod)
    assert build_model(V1CSINode, {"spec": {"drivers": None}}).spec.drivers is None


def plain(obj):
    pass


@pytest.mark.parametrize(
    ("slip", "named"),
    [
        (lambda manager: manager.reconciler(Gpu)(plain), "define plain with 'async def'"),
        (lambda manager: manager.every(5)(plain), "a timer must be"),
        (lambda manager: manager.lifespan(plain), "a lifespan must be"),
        (lambda manager: manager.reconciler(plain), "kind must be a kind"),
        (lambda manager: manager.reconciler("Gpu"), "kind must be a kind"),
        (lambda manager: manager.reconciler(V1PodSpec), "kind must be a kind"),
        (lambda manager: manager.reconciler(Gpu, owns="V1Pod"), "each of owns"),
        (lambda manager: manager.reconciler(Gpu, watches=[V1Pod]), "watches must map"),
        (lambda manager: manager.reconciler(Gpu, watches={"pods": plain}), "each key of watches"),
        (lambda manager: manager.reconciler(V1Pod, finalizer="a.com/b", field_selector="a=b"), "field_selector"),
        (lambda manager: manager.gpus_of("ml/trainer"), "pod must be a V1Pod"),
        (lambda _: pods_on(ObjectKey("a")), "gpu must be a Gpu"),
        (lambda _: Manager("a", grace="5s"), "grace must be"),
        (lambda manager: manager.add(plain), "controller must be"),
    ],
)
def test_a_wrong_argument_fails_at_once_and_is_named(slip, named):
    with pytest.raises((TypeError, ValueError), match=named):
        slip(Manager("test"))


async def test_run_inside_a_running_loop_says_what_to_use():
    with pytest.raises(RuntimeError, match="use 'async with manager:'"):
        Manager("test").run()
