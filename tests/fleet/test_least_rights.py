"""The cordon role only cordons, a request names its user, and an agent evicts only its own node's pods."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi.clock import Clock
from deviceapi.conditions import find_condition
from deviceapi.health import findings
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.cluster.evictions import evict_pod, evict_pod_of_any_node
from deviceapi_client import Clientset
from deviceapi_deploy import _agent as manifests
from tests.support.api_server import programs
from tests.support.commands import call_ctl
from tests.support.helpers import condition, until
from tests.support.processes import ROOT
from tests.support.real_cluster import ACCOUNT, GPUS, NAMESPACE, is_forbidden, path_of, works

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(300)]

WITH_REPAIR = manifests.rights(ACCOUNT, NAMESPACE, manifests.Options(repairs=True))
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"


def sets(type, status="False", **fields):
    return {"setCondition": {"type": type, "status": status, **fields}}


CORDONS = [
    sets("OperatorReady", reason="Cordoned", message="fan noise"),
    sets("ticket-7.OperatorReady", recommendedAction="NONE"),
    {"removeCondition": "OperatorReady"},
    {"removeCondition": "ticket-7.OperatorReady"},
]
OTHER_REQUESTS = [
    sets("FanReady"),
    sets("NoOperatorReady"),
    sets("OperatorReady.FanReady"),
    sets("OperatorReady", recommendedAction="RESTART_BM"),
    sets("ticket-7.OperatorReady", recommendedAction="COMPONENT_RESET"),
    sets("OperatorReady", "Unknown"),
    sets("OperatorReady", "True"),
    sets("FanWorn", "True", recommendedAction="COMPONENT_RESET"),
    sets("BurnInReady", "True"),
    sets("database.OperatorReady"),
    sets("device.nvidia.com/RepairRetry", "True"),
    sets("device.nvidia.com/RepairReady", detail="Reboot"),
    sets("device.nvidia.com/LinksAccepted", "True"),
    {"removeCondition": "FanReady"},
    {"removeCondition": "database.OperatorReady"},
    {"removeCondition": "device.nvidia.com/RepairReady"},
    {"removeCondition": "BurnInReady"},
    {"clear": {}},
]


@pytest.fixture
async def cluster(real):
    """It has repair's rights too, and its policies are in force."""
    for manifest in WITH_REPAIR:
        await real.apply(manifest)
    name = (await real.admin.get(GPUS))["items"][0]["metadata"]["name"]
    await until(lambda: is_forbidden(try_patch(real.admin, name, adding(CORDONS[0], "somebody else"))))
    return real


def user_of(role):
    return f"system:serviceaccount:{NAMESPACE}:{ACCOUNT}-{role}"


async def kubeconfig_of(cluster, role):
    kubeconfig = await cluster.kubeconfig_with_role(f"{ACCOUNT}-{role}")
    async with Cluster(kubeconfig, None, "tests", Clock()) as api:
        await until(lambda: works(api.get(GPUS)))
    return kubeconfig


@contextlib.asynccontextmanager
async def acting_as(cluster, role):
    async with Cluster(await kubeconfig_of(cluster, role), None, "tests", Clock()) as api:
        yield api


def adding(request, writer, id="new"):
    return [{"op": "add", "path": "/spec/requests/-", "value": {"id": id, "writer": writer, **request}}]


def try_patch(api, name, patch):
    type = f"application/{'json' if isinstance(patch, list) else 'merge'}-patch+json"
    return api.request("PATCH", f"{GPUS}/{name}", patch, query={"dryRun": "All"}, content_type=type)


@pytest.mark.parametrize(("role", "expected"), [("cordon", OTHER_REQUESTS), ("edit", []), ("repair", [])])
async def test_only_the_cordon_role_is_refused_what_is_no_cordon(cluster, name, role, expected):
    async with acting_as(cluster, role) as api:
        refused = [
            request
            for request in CORDONS + OTHER_REQUESTS
            if await is_forbidden(try_patch(api, name, adding(request, user_of(role))))
        ]
    assert refused == expected


async def test_an_action_in_the_wires_spelling_does_not_reach_the_node(cluster, local, name, uuid):
    async with acting_as(cluster, "cordon") as api:
        request = sets("OperatorReady", recommended_action="RESTART_BM")
        await api.patch(f"{GPUS}/{name}", adding(request, user_of("cordon")))
    (finding,) = findings(await local.wait_for(uuid, condition="Ready", status="False", timeout=30))
    assert not finding.calls_for_action
    assert not finding.affects_running_pods


async def test_the_cordon_role_changes_no_metadata_and_no_waiting_request(cluster, admin, name):
    await cluster.stop_agent("node-0")
    waiting = [sets("OperatorReady", recommendedAction="RESTART_BM"), CORDONS[2], sets("FanReady")]
    for number, request in enumerate(waiting):
        await admin.patch(f"{GPUS}/{name}", adding(request, "admin", id=str(number)))
    me = user_of("cordon")
    async with acting_as(cluster, "cordon") as api:
        for patch in (
            {"metadata": {"labels": {"drain": "now"}}},
            {"metadata": {"annotations": {"note": "mine"}}},
            {"metadata": {"finalizers": ["example.com/stay"]}},
            {"metadata": {"ownerReferences": None}},
            {"spec": {"requests": None}},
            [{"op": "remove", "path": "/spec/requests/1"}],
            [{"op": "remove", "path": "/spec/requests/2"}, *adding(CORDONS[0], me)],
            [{"op": "move", "from": "/spec/requests/1", "path": "/spec/requests/0"}],
            [{"op": "replace", "path": "/spec/requests/2/setCondition/status", "value": "True"}],
            [{"op": "replace", "path": "/spec/requests/2/id", "value": "again"}],
        ):
            with pytest.raises(errors.Forbidden, match=f"which the role {ACCOUNT}-edit has"):
                await try_patch(api, name, patch)
        await try_patch(api, name, [{"op": "remove", "path": "/spec/requests/1"}, *adding(CORDONS[0], me)])
    async with acting_as(cluster, "edit") as api:
        await try_patch(api, name, {"metadata": {"labels": {"drain": "now"}}, "spec": {"requests": None}})


async def test_the_cordon_role_can_fill_a_silent_nodes_queue_and_replace_its_own_request(cluster, admin, name):
    await cluster.stop_agent("node-0")
    async with Clientset.for_cluster(kubeconfig=await kubeconfig_of(cluster, "cordon")) as clientset:
        gpus = clientset.device_v1alpha1.gpus
        for number in (*range(32), 0):
            cordon = condition(f"ticket-{number}.OperatorReady", False)
            cordon.message = "x" * 16384
            with pytest.raises(errors.DeadlineExceeded, match="stays pending"):
                await gpus.set_condition(name, cordon)
        with pytest.raises(errors.DeadlineExceeded, match="stays pending"):
            await gpus.remove_condition(name, "ticket-1.OperatorReady")
    requests = (await admin.get(f"{GPUS}/{name}"))["spec"]["requests"]
    assert len(requests) == 32
    assert requests[-1]["removeCondition"] == "ticket-1.OperatorReady"


async def test_a_request_that_does_not_name_its_user_is_told_how_to(cluster, admin, name):
    for writer in (None, "", "alice", "administrator", "alice via admin", "admin (alice)"):
        with pytest.raises(errors.Forbidden, match='give it "writer": "admin"'):
            await try_patch(admin, name, adding(CORDONS[0], writer))
    for writer in ("admin", "admin via a script"):
        await try_patch(admin, name, adding(CORDONS[0], writer))


async def test_device_ctl_cordons_under_the_cordon_role_and_the_history_names_the_user(cluster, local, node, uuid):
    kubeconfig = await kubeconfig_of(cluster, "cordon")
    await node.inject_xid(uuid, 48)
    for verb in ("cordon", "uncordon"):
        done = await call_ctl("--kubeconfig", kubeconfig, verb, uuid)
        assert done.returncode == 0, done.stderr
    refused = await call_ctl("--kubeconfig", kubeconfig, "clear", uuid)
    assert f"which the role {ACCOUNT}-edit has" in refused.stderr
    done = await call_ctl("--kubeconfig", await kubeconfig_of(cluster, "edit"), "clear", uuid)
    assert done.returncode == 0, done.stderr
    told = [(event.reason, event.writer.partition(" via device-ctl")[0]) for event in await local.events(uuid)]
    assert told[-3:] == [
        ("Cordoned", user_of("cordon")),
        ("ConditionRemoved", user_of("cordon")),
        ("Cleared", user_of("edit")),
    ]


@pytest.mark.parametrize("user", ['CORP\\größe "g"', f"https://issuer.example/{'a' * 300}#alice"], ids=["odd", "long"])
async def test_the_docs_kubectl_commands_and_the_sdk_name_any_user_in_full(cluster, local, name, uuid, tmp_path, user):
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": f"{ACCOUNT}-cordon"}
    binding = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": "odd"}}
    await cluster.apply(binding | {"roleRef": role, "subjects": [{"kind": "User", "name": user}]})
    config = json.loads(Path(cluster.kubeconfig).read_text())
    config["users"][0]["user"]["as"] = user
    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text(json.dumps(config))
    async with Clientset.for_cluster(kubeconfig=str(kubeconfig), user_agent="tester") as clientset:
        gpus = clientset.device_v1alpha1.gpus
        await until(lambda: works(gpus.get(name)))
        script = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/fleet.md").read_text(), re.M | re.S)[0]
        env = {"PATH": f"{programs()}:{os.defpath}", "HOME": str(tmp_path), "KUBECONFIG": str(kubeconfig), "GPU": name}
        await asyncio.to_thread(subprocess.run, ["sh", "-ec", script], env=env, check=True)
        cordoned = await gpus.set_condition(name, condition("own.OperatorReady", False))
    assert find_condition(cordoned, "own.OperatorReady").writer == f"{user} via tester"
    assert [event.writer for event in await local.events(uuid)][-3:] == [user, user, f"{user} via tester"]


@pytest.fixture
async def agent(cluster):
    """The connection of node-0's agent, once both policies on evictions are in force."""
    await cluster.admin.request("DELETE", PODS, query={"gracePeriodSeconds": "0"})
    probe = await add_pod(cluster, "probe", "node-1")
    async with Cluster(str(cluster.server.folder / "node-0.kubeconfig"), None, "tests", Clock()) as api:
        await until(lambda: is_refused_by("eviction-label", evict_pod_of_any_node(api, probe, dry_run=True)))
        await until(lambda: is_refused_by("eviction-node", evict_pod(api, probe, dry_run=True)))
        yield api
    await cluster.admin.request("DELETE", PODS, query={"gracePeriodSeconds": "0"})


async def add_pod(cluster, name, node):
    """Returns the metadata of a pod that is running and ready, if it has a node."""
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "none"}]}
    metadata = {"name": name, "namespace": NAMESPACE, "labels": {"app": name}}
    pod = await cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    if node:
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        await cluster.admin.patch(f"{PODS}/{name}/status", {"status": status})
    return pod["metadata"]


async def is_refused_by(policy, call):
    try:
        await call
    except errors.Forbidden as error:
        return f"'{ACCOUNT}-{policy}'" in str(error)
    return False


async def terminating(cluster):
    pods = [pod["metadata"] for pod in (await cluster.admin.get(PODS))["items"]]
    return [pod["name"] for pod in pods if "deletionTimestamp" in pod]


async def test_an_agent_evicts_only_its_own_nodes_pods(cluster, agent):
    own = await add_pod(cluster, "own", "node-0")
    for other in (await add_pod(cluster, "other", "node-1"), await add_pod(cluster, "unscheduled", "")):
        await until(lambda other=other: is_refused_by("eviction-node", evict_pod(agent, other, dry_run=True)))
        assert await is_refused_by("eviction-node", evict_pod(agent, other))
        assert await is_refused_by("eviction-label", evict_pod_of_any_node(agent, other))
    async with Cluster(await cluster.kubeconfig_of(ACCOUNT, "unbound"), None, "tests", Clock()) as unbound:
        with pytest.raises(errors.Forbidden, match="may evict only its own node's pods"):
            await evict_pod(unbound, own)
    assert await evict_pod(agent, own, dry_run=True)
    assert not await evict_pod(agent, own | {"uid": "an earlier pod's"})
    assert not await evict_pod(agent, own | {"name": "gone"})
    assert not await evict_pod(agent, own | {"namespace": "kube-public"})
    assert not await evict_pod(agent, own | {"namespace": "gone"})
    assert await terminating(cluster) == []
    assert await evict_pod(agent, own)
    assert await terminating(cluster) == ["own"]


async def test_other_users_evict_on_any_node(cluster, admin, agent):
    assert await evict_pod_of_any_node(admin, await add_pod(cluster, "first", "node-1"))
    assert await evict_pod(admin, await add_pod(cluster, "second", "node-1"))
    assert await terminating(cluster) == ["first", "second"]


async def test_a_disruption_budget_still_stops_an_agent(cluster, admin, agent):
    pod = await add_pod(cluster, "guarded", "node-0")
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    metadata = {"name": "guarded", "namespace": NAMESPACE}
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}
    await cluster.apply(budget)
    await admin.patch(f"{path_of(budget)}/status", {"status": {"observedGeneration": 1, "desiredHealthy": 1}})
    for dry_run in (True, False):
        with pytest.raises(errors.FailedPrecondition, match="budget guarded"):
            await evict_pod(agent, pod, dry_run=dry_run)


async def test_evictions_are_confined_after_a_reinstall_too(cluster, agent):
    """For some kinds of params, the API server's cache freezes once their last policy is removed."""
    earlier = await add_pod(cluster, "earlier", "node-1")
    policy_and_binding = [each for each in WITH_REPAIR if each["metadata"]["name"] == f"{ACCOUNT}-eviction-node"]
    for manifest in policy_and_binding:
        await cluster.admin.request("DELETE", path_of(manifest))
    await until(lambda: works(evict_pod(agent, earlier, dry_run=True)))
    for manifest in policy_and_binding:
        await cluster.apply(manifest)
    later = await add_pod(cluster, "later", "node-1")
    await until(lambda: is_refused_by("eviction-node", evict_pod(agent, later, dry_run=True)))
