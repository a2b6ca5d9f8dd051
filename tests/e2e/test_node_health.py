"""What the real scheduler makes of the Node's label and taint."""

import json
import re

import pytest

from tests.e2e.lab import BUSYBOX, CHART, GPU, GPUS_READY, HEALTH_LABEL, NODE, ROOT, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image")]

VALUES = {"fake": {"enabled": True, "gpus": 4}, "deviceListStrategy": "cdi-cri", "agent": {"enabled": True}}
SERVER = "app.kubernetes.io/name=node-device-api"
LISTING, REMOVING = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/nodes.md").read_text(), re.M | re.S)

REPORT_A_LEAK = """
import asyncio, os
from deviceapi.v1alpha1 import Condition
from deviceapi_client import Clientset

async def main():
    async with Clientset() as clientset:
        leak = Condition(type="CoolingReady", status="False", reason="Leak", recommended_action="RESTART_BM")
        await clientset.device_v1alpha1.gpu_nodes.set_condition(os.environ["NODE_NAME"], leak)

asyncio.run(main())
"""


def pod_spec(gpus, **more):
    container = {"name": "main", "image": BUSYBOX, "resources": {"limits": {GPU: gpus}}}
    return {"containers": [container], "terminationGracePeriodSeconds": 0, **more}


def states(lab):
    """Each pod's phase, or why it has failed or is not scheduled."""
    found = []
    for status in (pod["status"] for pod in lab.pods()):
        unmet = [each["message"] for each in status.get("conditions", []) if each.get("reason") == "Unschedulable"]
        found.append(status.get("reason") or "".join(unmet) or status["phase"])
    return found


def waits_for(lab, text):
    eventually(lambda: [text in each for each in states(lab)], [True])


def test_a_replacement_pod_is_not_bound_while_the_node_still_counts_a_bad_gpu(lab, helm):
    labels = {"app": "worker"}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod_spec(4)}}
    with lab.default_status_period():
        helm("install", CHART, "--create-namespace", **VALUES)
        eventually(lab.health_label, "healthy")
        lab.apply({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "worker"}, "spec": spec})
        try:
            # The worker starts just after one of the kubelet's updates, so the next is seconds away. On a slow machine
            # it may still come before the replacement, which would prove nothing.
            for _ in range(3):
                eventually(lambda: states(lab), ["Running"])
                lab.run("sh", "-c", "device-fake-server inject xid 3 48 && kubectl delete pod -l app=worker --now")
                eventually(lab.offered, (3, 4))
                eventually(lab.taint, None, seconds=15)
                waits_for(lab, f"Insufficient {GPU}")
                events = lab.get("events")["items"]
                assert not [each for each in events if each["reason"] == "UnexpectedAdmissionError"]
                if any("untolerated taint" in each["message"] for each in events):
                    break
                lab.run("device-ctl", "clear", "3")
            else:
                pytest.fail("the kubelet's update always came before the replacement pod")
        finally:
            lab.run("kubectl", "delete", "replicaset", "worker")
        lab.start_pod("smaller", {GPU: 3})


def test_a_pod_that_asks_for_healthy_nodes_waits_while_a_port_is_down(lab, helm):
    config = json.dumps({"version": "v1", "health": {"checks": {"nicDown": {"for": "0s", "clearAfter": "0s"}}}})
    helm("install", CHART, "--create-namespace", **VALUES, config={"map": {"default": config}})
    eventually(lab.health_label, "healthy")
    lab.run("device-fake-server", "inject", "nic", "mlx5_0", "state=Down")
    eventually(lab.health_label, "degraded")
    lab.start_pod("any", {GPU: 1})
    lab.run("kubectl", "delete", "pod", "any")

    spec = pod_spec(1, nodeSelector={HEALTH_LABEL: "healthy"})
    lab.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "rank-0"}, "spec": spec})
    waits_for(lab, "didn't match Pod's node affinity/selector")
    lab.run("device-fake-server", "inject", "nic", "mlx5_0", "state=Active")
    eventually(lambda: states(lab), ["Running"], seconds=150)


def test_our_pod_returns_to_a_tainted_node_and_an_uninstall_leaves_nothing_on_it(lab, helm):
    def what_is_left():
        return lab.taint(), lab.health_label(), lab.node_condition(GPUS_READY)

    helm("install", CHART, "--create-namespace", **VALUES, tolerations=[])
    eventually(lab.health_label, "healthy")
    lab.run("python", "-c", REPORT_A_LEAK)
    eventually(what_is_left, ("Leak", "unhealthy", "False"))
    assert lab.run("sh", "-ec", LISTING) == f"{NODE}\n"

    lab.run("kubectl", "delete", "pod", "-n", "gpus", "-l", SERVER)
    assert lab.taint() == "Leak"
    eventually(what_is_left, ("Leak", "unhealthy", "False"))

    assert lab.is_refused_to_the_hook({"spec": {"unschedulable": True}})
    assert lab.is_refused_to_the_hook({"spec": {"taints": [{"key": "another", "effect": "NoExecute"}]}})
    assert lab.is_refused_to_the_hook({"metadata": {"labels": {HEALTH_LABEL: "healthy"}}})
    assert lab.is_refused_to_the_hook(
        {"status": {"conditions": [{"type": GPUS_READY, "status": "True"}]}}, "--subresource=status"
    )
    lab.run("helm", "uninstall", "gpus", "-n", "gpus")
    assert what_is_left() == (None, None, None)

    # The fault is still on the node. Without the hook, the documented commands do its work.
    helm("install", CHART, **VALUES)
    eventually(what_is_left, ("Leak", "unhealthy", "False"))
    lab.run("kubectl", "delete", "daemonset", "-n", "gpus", "-l", SERVER, "--cascade=foreground")
    assert what_is_left() == ("Leak", "unknown", "Unknown")
    lab.run("env", f"NODE={NODE}", "sh", "-ec", REMOVING)
    assert what_is_left() == (None, None, None)
