"""device-controller on a real API server: it works with exactly its rights, and they allow nothing else."""

import copy
import time

import pytest

from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import STRATEGIC_MERGE, Cluster
from deviceapi.internal.fleet.mirrors import NODE_LABEL
from deviceapi.internal.vocabulary import GPUS_READY, HEALTH_LABEL
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_controller._marks import mark_of_mirror, mark_of_node
from deviceapi_deploy import _controller
from tests.support.helpers import condition, ready, until
from tests.support.real_cluster import ACCOUNT, GPU_NODES, GPUS, LEASES, NAMESPACE, is_forbidden, works

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(300)]

NODE = "/api/v1/nodes/node-0"
OWN_LEASE = f"device-controller.{ACCOUNT}"


@pytest.fixture
async def cluster(real):
    for manifest in _controller.rights(ACCOUNT, NAMESPACE):
        await real.apply(manifest)
    return real


@pytest.fixture
async def kubeconfig(cluster):
    return await cluster.kubeconfig_of(f"{ACCOUNT}-controller", "controller")


@pytest.fixture
async def api(cluster, kubeconfig, node, gpus, name):
    """The controller's connection, once its policies are in force. The dead node-0 has a faulty and cordoned GPU."""
    await node.inject_xid(0, 48)
    await gpus.set_condition(name, condition("OperatorReady", False))
    await until(lambda: is_not_ready(cluster))
    await cluster.stop_agent("node-0", gracefully=False)
    await cluster.admin.patch(NODE, {"metadata": {"labels": {HEALTH_LABEL: "degraded"}}})
    async with Cluster(kubeconfig, None, "tests", Clock()) as api:
        await until(lambda: works(api.get(NODE)))
        await until(lambda: works(api.get(f"{LEASES}/gpus.node-0")))
        await until(lambda: is_forbidden(dry_run(api, f"{GPUS}/{name}/status", {"status": {"faults": None}})))
        await until(lambda: is_forbidden(dry_run(api, f"{NODE}/status", {"metadata": {"labels": {"a": "b"}}})))
        await until(lambda: is_forbidden(create_lease(api, {"name": "other"})))
        yield api


async def is_not_ready(cluster):
    return gpus_ready(await cluster.admin.get(NODE)).get("status") == "False"


def gpus_ready(node):
    return next((each for each in node["status"].get("conditions", ()) if each["type"] == GPUS_READY), {})


def dry_run(api, path, patch, type=""):
    type = type or f"application/{'json' if isinstance(patch, list) else 'merge'}-patch+json"
    return api.request("PATCH", path, patch, query={"dryRun": "All"}, content_type=type)


def create_lease(api, metadata):
    return api.request("POST", LEASES, {"metadata": metadata}, query={"dryRun": "All"})


async def test_the_program_marks_a_silent_node_within_a_minute(cluster, api, kubeconfig, processes, gpus, name):
    flags = f"--namespace={NAMESPACE}", f"--leader-lease={OWN_LEASE}"
    program = processes.start("device-controller", *flags, KUBECONFIG=kubeconfig)
    await program.logs("now leads")
    await cluster.admin.patch(f"{LEASES}/gpus.node-0", {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})
    began = time.monotonic()
    await until(lambda: "now Unknown" in program.log, timeout=60)
    print(f"Marked after {time.monotonic() - began:.1f} s:\n{program.log}")

    rows = await cluster.kubectl(
        "get", "gpus,gpunodes", "--no-headers", "--field-selector=status.summary.ready=Unknown"
    )
    assert rows.count("the agent of node-0 is silent") == 3
    assert "node-1" not in rows
    node = await cluster.admin.get(NODE)
    assert gpus_ready(node)["reason"] == "NodeSilent"
    assert node["metadata"]["labels"][HEALTH_LABEL] == "unknown"

    await cluster.start_agent("node-0")
    assert ready(await gpus.wait_for(name, condition="Ready", status="False", timeout=30)).reason != "NodeSilent"
    await until(lambda: is_not_ready(cluster))
    program.terminate()
    assert await program.ends() == 0
    assert "WARNING" not in program.log
    assert "ERROR" not in program.log


async def test_it_can_only_turn_things_unknown(cluster, api, name):
    admin = cluster.admin
    migs = [{"uuid": "MIG-1", "healthy": True}]
    gpu = await admin.patch(f"{GPUS}/{name}/status", {"status": {"hardware": {"migDevices": migs}}})
    of_gpu = mark_of_mirror(Gpu, gpu, "node-0", admin.now())
    of_gpu_node = mark_of_mirror(GpuNode, await admin.get(f"{GPU_NODES}/node-0"), "node-0", admin.now())
    of_node = mark_of_node(await admin.get(NODE), admin.now())
    for mark in (of_gpu, of_gpu_node, of_node):
        await dry_run(api, mark.path, mark.patch, mark.content_type)
    # This Node was made with no fields, so the API server notes no writers of it.
    for mark in (of_gpu, of_gpu_node):
        assert 0 <= (admin.now() - mark.reported_at).total_seconds() < 120

    index = {each["type"]: number for number, each in enumerate(gpu["status"]["conditions"])}
    for mark, path, value in (
        (of_gpu, "summary/ready", "True"),
        (of_gpu, "summary/health", "healthy"),
        (of_gpu, "summary/leaseNamespace", "elsewhere"),
        (of_gpu, f"conditions/{index['Ready']}/status", "True"),
        (of_gpu, f"conditions/{index['Ready']}/status", "False"),
        (of_gpu, f"conditions/{index['OperatorReady']}/status", "True"),
        (of_gpu, f"conditions/{index['NVMLReady']}/recommendedAction", "RESTART_BM"),
        (of_gpu, f"conditions/{index['OperatorReady']}", None),
        (of_gpu, f"conditions/{index['Ready']}", None),
        (of_gpu, "conditions/-", {"type": "NewReady", "status": "Unknown", "reason": "NodeSilent"}),
        (of_gpu, "faults", None),
        (of_gpu, "allocationsKnown", True),
        (of_gpu, "hardware/productName", "another"),
        (of_gpu, "hardware/migDevices", migs),
        (of_gpu, "hardware/migDevices", None),
        (of_gpu, "requests", [{"id": "obeyed"}]),
        (of_gpu_node, "health", "healthy"),
    ):
        change = {"op": "remove" if value is None else "add", "path": f"/status/{path}", "value": value}
        assert await is_forbidden(dry_run(api, mark.path, [*mark.patch, change])), path

    unknown = of_node.patch["status"]["conditions"][0]
    for patch in (
        {"metadata": {"labels": {HEALTH_LABEL: "healthy"}}},
        {"metadata": {"labels": {HEALTH_LABEL: None}}},
        {"metadata": {"labels": {"other": "unknown"}}},
        {"metadata": {"annotations": {"other": "unknown"}}},
        {"metadata": {"finalizers": ["example.com/stay"]}},
        {"status": {"capacity": {"nvidia.com/gpu": "8"}}},
        {"status": {"conditions": [unknown | {"status": "True"}]}},
        {"status": {"conditions": [unknown | {"status": "False"}]}},
        {"status": {"conditions": [unknown | {"type": "Ready"}]}},
        {"status": {"conditions": [{"type": GPUS_READY, "$patch": "delete"}]}},
    ):
        assert await is_forbidden(dry_run(api, of_node.path, patch, STRATEGIC_MERGE)), patch

    await admin.patch(f"{NODE}/status", {"metadata": {"labels": None}, "status": {"conditions": None}})
    for part in ("metadata", "status"):
        patch = copy.deepcopy(of_node.patch)
        del patch["metadata"]["resourceVersion"]
        assert await is_forbidden(dry_run(api, of_node.path, {part: patch[part]}, STRATEGIC_MERGE)), part

    await create_lease(api, {"name": OWN_LEASE})
    assert await is_forbidden(create_lease(api, {"name": OWN_LEASE, "labels": {NODE_LABEL: "node-0"}}))
    assert await is_forbidden(create_lease(api, {"name": "gpus.node-7"}))
    assert await is_forbidden(dry_run(api, f"{LEASES}/gpus.node-0", {"spec": {"leaseDurationSeconds": 9999}}))
    assert await is_forbidden(dry_run(api, NODE, {"spec": {"unschedulable": True}}))
    assert await is_forbidden(dry_run(api, f"{GPUS}/{name}", {"spec": {"requests": None}}))
    for path in (NODE, f"{GPUS}/{name}", f"{LEASES}/gpus.node-0"):
        assert await is_forbidden(api.request("DELETE", path, query={"dryRun": "All"})), path
