"""The agent's labels on the Node, and `device-labels`' NodeFeature."""

import pytest

from deviceapi import errors
from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Cluster
from deviceapi_deploy import _agent as manifests
from deviceapi_fake import FakeCluster
from deviceapi_fake._cluster_store import Key
from tests.support.helpers import until
from tests.support.processes import run_async
from tests.support.real_cluster import ACCOUNT, NAMESPACE, works

NODE = Key("nodes", "", "node-0")
PRODUCT, SMALL = "nvidia.com/gpu.product", "nvidia.com/mig-1g.5gb.count"
NFD = "nfd.node.kubernetes.io/feature-labels"


class LabellingCluster(FakeCluster):
    def _new_agent(self, node):
        return super()._new_agent(node, labels=True)

    def labels(self):
        return self._api.store.get(NODE)["metadata"].get("labels", {})

    async def edit(self, **metadata):
        self._api.store.patch(NODE, {"metadata": metadata}, of_status=False)
        await self.settle()

    def writes(self):
        return self._api.calls.count(("PATCH", "/api/v1/nodes/node-0"))


@pytest.fixture
async def cluster(loop_errors):
    async with LabellingCluster("--mig-strategy=mixed", nodes=1, gpus=1, profile="a100-mig") as cluster:
        # Its first write may lose a race with its Node condition, and `settle` does not wait out the pause.
        await until(lambda: PRODUCT in cluster.labels())
        yield cluster


async def test_they_follow_the_node_and_stay_while_its_server_is_away(cluster, node):
    await cluster.edit(labels={"pool": "a", "nvidia.com/gpu.present": "true"})
    assert cluster.labels()[SMALL] == "7"
    assert cluster.labels()[PRODUCT] == "NVIDIA-A100-SXM4-40GB"
    before = cluster.labels(), cluster.writes()
    await node.stop()
    await cluster.stop_agent("node-0")
    await cluster.start_agent("node-0")
    await node.hang_driver()
    await node.start()
    await node.resume_driver()
    await cluster.settle()
    assert (cluster.labels(), cluster.writes()) == before

    await node.set_mig_devices(0, ["3g.20gb"])
    await cluster.settle()
    assert SMALL not in cluster.labels()
    assert (
        cluster.labels().items()
        >= {"nvidia.com/mig-3g.20gb.count": "1", "pool": "a", "nvidia.com/gpu.present": "true"}.items()
    )


async def test_anothers_labels_stay_until_it_takes_them_away(cluster, node, caplog):
    await cluster.edit(labels={PRODUCT: "theirs"}, annotations={NFD: SMALL})
    await node.set_mig_devices(0, ["1g.5gb"])
    await cluster.settle()
    assert cluster.labels()[PRODUCT] == "theirs"
    assert cluster.labels()[SMALL] == "7"
    assert f"they stay: {PRODUCT}" in caplog.text

    await cluster.edit(labels={PRODUCT: None, SMALL: None}, annotations={NFD: None})
    assert cluster.labels()[PRODUCT] == "NVIDIA-A100-SXM4-40GB"
    assert cluster.labels()[SMALL] == "1"


@pytest.mark.parametrize("order", [("labels", "annotations"), ("annotations", "labels")])
async def test_it_takes_over_what_feature_discovery_left_behind_in_either_order(cluster, node, order):
    await cluster.edit(labels={PRODUCT: "theirs", SMALL: "7"}, annotations={NFD: f"{PRODUCT},{SMALL}"})
    removals = {"labels": {PRODUCT: None, SMALL: None}, "annotations": {NFD: None}}
    for part in order:
        await cluster.edit(**{part: removals[part]})
    assert cluster.labels()[PRODUCT] == "NVIDIA-A100-SXM4-40GB"
    assert cluster.labels()[SMALL] == "7"
    await node.set_mig_devices(0, ["3g.20gb"])
    await cluster.settle()
    assert SMALL not in cluster.labels()


@pytest.mark.e2e
async def test_an_agent_may_change_only_feature_labels_and_only_its_own_nodes(real):
    for manifest in manifests.rights(ACCOUNT, NAMESPACE, manifests.Options(labels=True)):
        await real.apply(manifest)
    async with real.nodes["node-0"].clientset() as clientset:
        (gpu_node,) = (await clientset.device_v1alpha1.gpu_nodes.list()).items
    ours = {"metadata": {"labels": gpu_node.status.labels, "annotations": {"device.nvidia.com/labels": "{}"}}}
    await real.admin.patch("/api/v1/nodes/node-0", {"metadata": {"labels": {"pool": "a"}}})
    async with Cluster(str(real.server.folder / "node-0.kubeconfig"), None, "tests", Clock()) as api:

        async def is_refused(patch, node="node-0"):
            try:
                await api.request(
                    "PATCH",
                    f"/api/v1/nodes/{node}",
                    patch,
                    query={"dryRun": "All"},
                    content_type="application/merge-patch+json",
                )
            except errors.Forbidden:
                return True
            return False

        await until(lambda: works(api.patch("/api/v1/nodes/node-0", ours)))
        await until(lambda: is_refused(ours, "node-1"))
        for labels in (
            {"pool": None},
            {"pool": "b"},
            {"nvidia.com/gpu.deploy.driver": "false"},
            {"nvidia.com/mig.config": "x"},
        ):
            assert await is_refused({"metadata": {"labels": labels}})
        assert await is_refused({"metadata": {"annotations": {"a": "b"}}})
        assert await is_refused({"spec": {"unschedulable": True}})
        assert not await is_refused({"metadata": {"labels": dict.fromkeys(gpu_node.status.labels)}})


@pytest.mark.e2e
async def test_device_labels_keeps_a_node_feature_that_its_pod_owns(real):
    async def label(*flags):
        common = "--oneshot", "--fail-on-init-error=false", f"--kubeconfig={real.kubeconfig}"
        return await run_async(
            "device-labels", *common, *flags, NODE_NAME="node-0", NAMESPACE=NAMESPACE, POD_NAME="gfd"
        )

    assert "the cluster has no NodeFeatures" in (await label()).stderr
    version = {"name": "v1alpha1", "served": True, "storage": True}
    version["schema"] = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    names = {"kind": "NodeFeature", "plural": "nodefeatures"}
    spec = {"group": "nfd.k8s-sigs.io", "scope": "Namespaced", "names": names, "versions": [version]}
    metadata = {"name": "nodefeatures.nfd.k8s-sigs.io"}
    await real.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": metadata,
            "spec": spec,
        }
    )
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "gfd", "uid": "1"}
    pod = {"serviceAccountName": ACCOUNT, "containers": [{"name": "a", "image": "a"}]}
    await real.apply(
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "gfd", "namespace": NAMESPACE, "ownerReferences": [owner]},
            "spec": pod,
        }
    )
    path = f"/apis/nfd.k8s-sigs.io/v1alpha1/namespaces/{NAMESPACE}/nodefeatures"
    await until(lambda: works(real.admin.get(path)))

    assert "Made the NodeFeature" in (await label()).stderr
    assert "Changed the NodeFeature" in (await label("--no-timestamp")).stderr
    assert "NodeFeature" not in (await label("--no-timestamp")).stderr
    feature = await real.admin.get(f"{path}/nvidia-features-for-node-0")
    assert feature["metadata"]["labels"] == {"nfd.node.kubernetes.io/node-name": "node-0"}
    assert [(each["kind"], each.get("controller")) for each in feature["metadata"]["ownerReferences"]] == [
        ("DaemonSet", True),
        ("Pod", None),
    ]
    assert "nvidia.com/gfd.timestamp" not in feature["spec"]["labels"]
