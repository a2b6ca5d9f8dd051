"""What only a real API server can show: rights, the admission policy, and objects that it loses."""

import asyncio
import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import STRATEGIC_MERGE, Cluster
from deviceapi_client import Clientset, InformerFactory
from deviceapi_deploy import _agent as manifests
from tests.support.commands import call_ctl
from tests.support.helpers import condition, ready, unhealthy, until
from tests.support.real_cluster import ACCOUNT, GPU_NODES, GPUS, LEASES, NAMESPACE, is_forbidden, path_of, works

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(300)]

CORDON = condition("OperatorReady", False)


@pytest.fixture
def cluster(real):
    return real


async def test_one_nodes_token_is_refused_on_another_nodes_objects(cluster, name):
    def writes(api, node, gpu):
        def call(method, path, body=None, type="application/merge-patch+json"):
            type = "application/json" if method != "PATCH" else type
            return api.request(method, path, body, query={"dryRun": "All"}, content_type=type)

        new = {"apiVersion": "device.nvidia.com/v1alpha1", "kind": "Gpu", "metadata": {"name": f"{node}.gpu-new"}}
        event = {"metadata": {"name": "e"}, "involvedObject": {"kind": "Node", "name": node}, "source": {"host": node}}
        says = {"status": {"conditions": [{"type": "device.nvidia.com/GpusReady", "status": "False"}]}}
        yield call("POST", GPUS, new | {"spec": {"nodeName": node, "uuid": "GPU-new"}})
        yield call("PATCH", f"{GPUS}/{gpu}", {"metadata": {"labels": {"rack": "7"}}})
        yield call("PATCH", f"{GPUS}/{gpu}/status", {"status": {"summary": {"ready": "False"}}})
        yield call("DELETE", f"{GPUS}/{gpu}")
        yield call("PATCH", f"{GPU_NODES}/{node}/status", {"status": {"summary": {"ready": "True"}}})
        yield call("PATCH", f"{LEASES}/gpus.{node}", {"spec": {"holderIdentity": "other"}})
        yield call("PATCH", f"/api/v1/nodes/{node}/status", says, STRATEGIC_MERGE)
        yield call("POST", "/api/v1/namespaces/default/events", event)

    async def refusals(kubeconfig):
        async with Cluster(str(kubeconfig), None, "tests", Clock()) as api:
            return [await is_forbidden(call) for call in writes(api, "node-0", name)]

    async def all_are_refused(kubeconfig):
        return all(await refusals(kubeconfig))

    await until(lambda: all_are_refused(cluster.server.folder / "node-1.kubeconfig"))  # A new policy takes a moment.
    assert await all_are_refused(await cluster.kubeconfig_of(ACCOUNT, "unbound"))
    own = cluster.server.folder / "node-0.kubeconfig"
    assert not any(await refusals(own))
    async with Cluster(str(own), None, "tests", Clock()) as api:
        for patch in (
            {"metadata": {"labels": {"pool": "secret"}}},
            {"status": {"capacity": {"cpu": "99"}}},
            {"status": {"nodeInfo": {"kubeletVersion": "v9"}}},
            {"status": {"conditions": [{"type": "Ready", "status": "True"}]}},
        ):
            with pytest.raises(errors.Forbidden, match="may change only the condition"):
                await api.patch("/api/v1/nodes/node-0/status", patch, STRATEGIC_MERGE)


@pytest.mark.parametrize("role", ["view", "cordon"])
async def test_the_roles_for_people_allow_what_they_say(cluster, name, role):
    kubeconfig = await cluster.kubeconfig_with_role(f"{ACCOUNT}-{role}")
    async with (
        Clientset.for_cluster(kubeconfig=kubeconfig) as clientset,
        Cluster(kubeconfig, None, "t", Clock()) as api,
    ):
        gpus = clientset.device_v1alpha1.gpus
        await until(lambda: works(gpus.get(name)))
        await gpus.wait_for(name, condition="Ready", timeout=30)
        assert await gpus.events(name) == []
        assert await is_forbidden(gpus.set_condition(name, CORDON)) == (role == "view")
        assert await is_forbidden(api.patch(f"{GPUS}/{name}/status", {"status": {"conditions": []}}))
        assert await is_forbidden(gpus.record_event(name, reason="Drained", message="all"))


async def test_the_events_role_bound_in_default_allows_record_event(cluster, name):
    kubeconfig = await cluster.kubeconfig_with_role(f"{ACCOUNT}-view")
    binding = f"--clusterrole={ACCOUNT}-events", f"--serviceaccount={NAMESPACE}:{ACCOUNT}-view"
    await cluster.kubectl("create", "rolebinding", "events", "-n", "default", *binding)
    try:
        async with Clientset.for_cluster(kubeconfig=kubeconfig) as clientset:
            gpus = clientset.device_v1alpha1.gpus
            await until(lambda: works(gpus.record_event(name, reason="Drained", message="all")))
            await gpus.record_event(name, reason="Drained", message="all")
    finally:
        await cluster.kubectl("delete", "rolebinding", "events", "-n", "default")
    assert re.search(r"Normal +Drained .*x2 .* all", await cluster.kubectl("describe", "gpu", name))


async def test_a_deleted_definition_loses_no_cordon_and_its_return_restores_all(cluster, fleet, gpus, name, caplog):
    await gpus.set_condition(name, CORDON)
    async with InformerFactory(fleet) as informers:
        lister = informers.device_v1alpha1.gpus.lister
        await informers.wait_for_sync()
        await cluster.admin.request("DELETE", path_of(manifests.definitions()[0]))
        await until(lambda: "the cluster has no gpus.device.nvidia.com; install the chart" in caplog.text)
        with pytest.raises(errors.Unavailable, match="device-deploy crds"):
            await gpus.list()
        await cluster.install()
        await until(lambda: sorted(ready(gpu).status for gpu in lister.list()) == ["False", *["True"] * 3], 100)


async def test_a_node_that_is_made_again_gets_its_objects_back_with_a_rotated_token(cluster, gpus, admin, name):
    await gpus.set_condition(name, CORDON)
    old_token = str(cluster.server.folder / "old.kubeconfig")
    (cluster.server.folder / "old.kubeconfig").write_bytes((cluster.server.folder / "node-0.kubeconfig").read_bytes())
    await admin.request("DELETE", "/api/v1/nodes/node-0")
    for path in (GPUS, GPU_NODES, LEASES):  # As the garbage collector would.
        await admin.request("DELETE", path, query={"labelSelector": "device.nvidia.com/node=node-0"})

    async def is_expired():
        async with Cluster(old_token, None, "tests", Clock()) as api:
            return not await works(api.get(GPUS))

    await until(is_expired)
    assert len((await gpus.list()).items) == 2
    await cluster.add_node("node-0")
    await gpus.wait_for(name, condition="Ready", status="False", timeout=100)
    node = await admin.get("/api/v1/nodes/node-0")
    assert (await admin.get(f"{GPUS}/{name}"))["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"]


async def test_the_node_works_on_while_the_api_server_is_frozen(cluster, gpus, node, name, uuid):
    async with node.kubelet() as kubelet:
        os.kill(cluster.server.pids[1], signal.SIGSTOP)
        try:
            await node.inject_xid(uuid, 48)
            await until(lambda: unhealthy(kubelet) == [uuid])
            await kubelet.admit("trainer")
            with pytest.raises(errors.DeadlineExceeded, match="did not answer, or was too busy"):
                await gpus.list(timeout=0.2)
        finally:
            os.kill(cluster.server.pids[1], signal.SIGCONT)
        await gpus.wait_for(name, condition="Ready", status="False", timeout=30)


async def test_a_missing_right_is_one_clear_line(cluster, gpus, node, name, caplog):
    role = next(each for each in manifests.rights(ACCOUNT, NAMESPACE) if each["kind"] == "ClusterRole")
    rules = [rule | {"resources": sorted({*rule["resources"]} - {"gpus/status"})} for rule in role["rules"]]
    await cluster.apply(role | {"rules": [rule for rule in rules if rule["resources"]]})
    async with Cluster(str(cluster.server.folder / "node-0.kubeconfig"), None, "tests", Clock()) as api:
        await until(lambda: is_forbidden(api.patch(f"{GPUS}/{name}/status", {})))
    for gpu in node.gpus:
        await node.inject_xid(gpu, 48)
    for _ in range(5):
        await node.run_for(10)
    (line,) = [record.message for record in caplog.records if record.name == "device-agent"]
    assert 'cannot patch resource "gpus/status"' in line
    await cluster.install()
    await node.run_for(30)
    await gpus.wait_for(name, condition="Ready", status="False", timeout=30)


async def test_a_namespace_that_refuses_events_keeps_no_other_from_being_sent(cluster, gpus, admin, node, uuid):
    version, name = "admissionregistration.k8s.io/v1", {"name": "no-events"}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["events"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "request.namespace != 'gpus'"}],
    }
    binding = {"policyName": "no-events", "validationActions": ["Deny"]}
    for kind, spec in (("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)):
        await cluster.apply({"apiVersion": version, "kind": kind, "metadata": name, "spec": spec})
    spec = {"nodeName": "node-0", "containers": [{"name": "main", "image": "none"}]}
    await cluster.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "namespace": NAMESPACE}, "spec": spec}
    )
    probe = {"metadata": name, "involvedObject": {"namespace": NAMESPACE}}

    async def is_refused():
        return not await works(
            admin.request("POST", f"/api/v1/namespaces/{NAMESPACE}/events", probe, query={"dryRun": "All"})
        )

    await until(is_refused)
    async with node.kubelet() as kubelet:
        await kubelet.admit("p", 2, namespace=NAMESPACE)
        await node.inject_xid(uuid, 48)
        assert [event.xid for event in await until(lambda: gpus.events(uuid))] == [48]


async def test_an_agent_can_take_a_turn_and_trip_the_brake_but_not_act_for_another_or_resume(cluster):
    for manifest in manifests.rights(ACCOUNT, NAMESPACE, manifests.Options(repairs=True)):
        await cluster.apply(manifest)
    brake, turn = f"{LEASES}/gpu-repair", f"{LEASES}/gpu-repair-0"
    tripped, free = ({"metadata": {"annotations": {"device.nvidia.com/tripped": why}}} for why in ("why", None))
    first, second = (
        Cluster(str(cluster.server.folder / f"node-{n}.kubeconfig"), None, "tests", Clock()) for n in (0, 1)
    )
    async with first, second:
        await first.request("POST", LEASES, {"metadata": {"name": "gpu-repair"}})
        await second.patch(brake, tripped)
        await until(
            lambda: is_forbidden(
                first.request(
                    "PATCH", brake, free, query={"dryRun": "All"}, content_type="application/merge-patch+json"
                )
            )
        )
        await first.request(
            "POST", LEASES, {"metadata": {"name": "gpu-repair-0"}, "spec": {"holderIdentity": "node-0"}}
        )
        assert await is_forbidden(second.patch(turn, {"spec": {"holderIdentity": None}}))
        await first.patch(turn, {"spec": {"holderIdentity": None}})
        assert await is_forbidden(first.patch(turn, {"spec": {"holderIdentity": "node-1"}}))
        await second.patch(turn, {"spec": {"holderIdentity": "node-1"}})

    await cluster.add_account("on-call")
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": f"{ACCOUNT}-repair"}
    subjects = [{"kind": "ServiceAccount", "name": "on-call", "namespace": NAMESPACE}]
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "on-call"},
    }
    await cluster.apply(binding | {"roleRef": role, "subjects": subjects})
    kubeconfig = await cluster.kubeconfig_of("on-call", "on-call")
    for verb, told in (("resume", "It was tripped: why"), ("pause", "is paused"), ("status", "2 off")):
        done = await call_ctl("--kubeconfig", kubeconfig, "repair", verb)
        assert told in done.stdout, done.stderr


async def test_a_closed_connection_keeps_no_socket_though_the_api_server_is_frozen(real_api_server):
    def sockets():
        return {each.readlink() for each in Path("/proc/self/fd").iterdir() if each.is_socket()}

    def is_frozen():
        return all("T (stopped)" in each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/status"))

    before, pid = sockets(), real_api_server.pids[1]
    try:
        async with Cluster(real_api_server.kubeconfig("admin", real_api_server.admin_token), None, "t", Clock()) as api:
            version = (await api.get("/api/v1/nodes"))["metadata"]["resourceVersion"]
            async with contextlib.aclosing(api.watch("/api/v1/nodes", {}, version)) as events:
                await anext(events)
                await api.get("/version")
                assert len(sockets() - before) == 2
                os.kill(pid, signal.SIGSTOP)
                await until(is_frozen)
            with pytest.raises(errors.DeadlineExceeded):
                await api.get("/version", timeout=0.2)
        await asyncio.sleep(0)
        assert sockets() <= before
    finally:
        os.kill(pid, signal.SIGCONT)
