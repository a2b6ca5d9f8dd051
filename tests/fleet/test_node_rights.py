"""What the admission policies let an agent, and a person who may only cordon, do to a whole node."""

import pytest

from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.vocabulary import HEALTH_LABEL, UNHEALTHY_TAINT
from deviceapi_agent._reporting.node_health_label import LAST_HEALTH
from tests.support.helpers import condition, until
from tests.support.real_cluster import ACCOUNT, GPU_NODES, NAMESPACE, is_forbidden

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(300)]

OURS = {"key": UNHEALTHY_TAINT, "value": "Leak", "effect": "NoSchedule"}
THEIRS = {"key": "dedicated", "value": "ml", "effect": "NoSchedule"}


def is_refused(api, path, patch):
    type = "application/merge-patch+json"
    return is_forbidden(api.request("PATCH", path, patch, query={"dryRun": "All"}, content_type=type))


def metadata(**parts):
    return {"metadata": parts}


def taints(*each):
    return {"spec": {"taints": list(each)}}


async def test_an_agent_may_change_only_its_own_taint_and_label_on_its_own_node(real):
    own, other = "/api/v1/nodes/node-0", "/api/v1/nodes/node-1"
    await real.kubectl("delete", "clusterrolebinding", f"{ACCOUNT}-labeller", "--ignore-not-found")
    for path in (own, other):
        await real.admin.patch(path, taints(THEIRS) | metadata(labels={"pool": "a"}))
    async with Cluster(str(real.server.folder / "node-0.kubeconfig"), None, "tests", Clock()) as api:
        await until(lambda: is_refused(api, own, metadata(labels={"nvidia.com/gpu.product": "H100"})))
        for part, patch in (
            ("", taints(THEIRS, OURS)),
            ("/status", metadata(labels={HEALTH_LABEL: "unknown"}, annotations={LAST_HEALTH: "degraded"})),
        ):
            assert not await is_refused(api, own + part, patch)
            assert await is_refused(api, other + part, patch)
        for patch in (
            taints(),
            taints(OURS),
            taints(THEIRS | {"value": "web"}),
            taints(THEIRS, OURS | {"effect": "NoExecute"}),
            taints(THEIRS, OURS | {"key": "another"}),
            {"spec": {"unschedulable": True}},
            {"spec": {"providerID": "aws:///i-1"}},
            {"spec": {"podCIDR": "10.0.0.0/24"}},
        ):
            assert await is_refused(api, own, patch), patch
        for patch in (
            metadata(labels={"pool": None}),
            metadata(labels={"node-role.kubernetes.io/control-plane": ""}),
            metadata(labels={HEALTH_LABEL: "splendid"}),
            metadata(annotations={LAST_HEALTH: "splendid"}),
            metadata(annotations={"device.nvidia.com/labels": "{}"}),
            metadata(finalizers=["example.com/stay"]),
        ):
            assert await is_refused(api, own, patch), patch
            assert await is_refused(api, f"{own}/status", patch), patch


async def test_an_agent_taints_and_labels_its_node_with_its_own_rights(real):
    async def shows(label, *expected):
        node = await real.admin.get("/api/v1/nodes/node-0")
        return (node["metadata"].get("labels", {}).get(HEALTH_LABEL), node["spec"].get("taints", [])) == (
            label,
            [*expected],
        )

    await real.admin.patch("/api/v1/nodes/node-0", {"spec": {"taints": None}})
    await until(lambda: shows("healthy"))
    async with real.nodes["node-0"].clientset() as clientset:
        nodes = clientset.device_v1alpha1.gpu_nodes
        await nodes.set_condition("node-0", condition("CoolingReady", False, reason="Leak"))
        await until(lambda: shows("unhealthy", OURS))
        await nodes.remove_condition("node-0", "CoolingReady")
        await until(lambda: shows("unhealthy"))
    await real.stop_agent("node-0")
    assert await shows("unknown")


@pytest.mark.parametrize("role", ["cordon", "edit"])
async def test_the_role_cordon_can_only_cordon_a_whole_node(real, role):
    path = f"{GPU_NODES}/node-0"
    user = f"system:serviceaccount:{NAMESPACE}:{ACCOUNT}-{role}"
    cordon = {"type": "OperatorReady", "status": "False", "reason": "Cordoned"}

    def asking(**request):
        return {"spec": {"requests": [{"id": "1", "writer": user} | request]}}

    async def may_cordon():
        return not await is_refused(api, path, asking(setCondition=cordon))

    async with Cluster(await real.kubeconfig_with_role(f"{ACCOUNT}-{role}"), None, "tests", Clock()) as api:
        await until(may_cordon)
        await until(lambda: is_refused(api, path, asking(setCondition=cordon, writer="another")))
        assert not await is_refused(api, path, asking(removeCondition="OperatorReady"))
        assert await is_refused(api, f"{path}/status", {"status": {"health": "degraded"}})
        for patch in (
            asking(setCondition=cordon | {"recommendedAction": "RESTART_BM"}),
            asking(setCondition=cordon | {"type": "CoolingReady"}),
            asking(removeCondition="CoolingReady"),
            metadata(labels={"rack": "7"}),
        ):
            assert await is_refused(api, path, patch) == (role == "cordon"), patch
