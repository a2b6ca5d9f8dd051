"""Tenants' sockets and the documented Job, under a real kubelet."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml

from tests.e2e.lab import CHART, GPU, IMAGE, ROOT, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image")]

SERVER = "app.kubernetes.io/name=node-device-api"
REPORT = "from deviceapi_client.job import this_pod; pod = this_pod(); pod.report('NanLoss'); print(pod.device(0).uuid)"
LOOK = """
import asyncio, os
from deviceapi_client import Clientset

async def main():
    async with Clientset(os.environ["DEVICE_API_SHARED_TARGET"]) as clientset:
        for gpu in await clientset.device_v1alpha1.gpus.list():
            print(gpu.metadata.name, *(held.pod for held in gpu.status.allocations))

asyncio.run(main())
"""


@pytest.fixture
def install(lab, helm):
    def install(**values):
        values |= {"fake": {"enabled": True, "gpus": 4}, "shareApiWithPods": True, "deviceListStrategy": "cdi-cri"}
        helm("install", CHART, "--create-namespace", **values)
        lab.ready_pod(SERVER, "gpus")

    yield install
    lab.run("kubectl", "delete", "jobs,pods", "--all")  # Under DRA they cannot end without their driver.
    lab.run("kubectl", "delete", "pods,resourceclaimtemplates", "--all", "-n", "tenant")


def restricted_pod(name, *, dra):
    container = {
        "name": "main",
        "image": IMAGE,
        "command": ["sleep", "600"],
        "resources": {"claims": [{"name": "gpu"}]} if dra else {"limits": {GPU: 1}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "containers": [container],
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "one"}] if dra else [],
        "terminationGracePeriodSeconds": 0,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


@pytest.mark.parametrize("dra", [False, True], ids=["plugin", "dra"])
def test_two_restricted_pods_each_see_only_themselves(lab, install, dra):
    def inside(pod, script):
        return lab.run("kubectl", "exec", "-n", "tenant", pod, "--", "python", "-c", script).strip()

    def sockets():
        return lab.run("find", "/var/run/nvidia-device-api/tenants", "-type", "s").split()

    install(dra={"enabled": dra}, agent={"enabled": True}, controller={"enabled": False})
    lab.ensure_namespace("tenant")
    lab.run("kubectl", "label", "--overwrite", "namespace", "tenant", "pod-security.kubernetes.io/enforce=restricted")
    eventually(lambda: lab.get("serviceaccount", "default", "-n", "tenant")["kind"], "ServiceAccount")
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}
    template = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "one"}}
    template["spec"] = {"spec": {"devices": {"requests": [request]}}}
    lab.apply(template, restricted_pod("red", dra=dra), restricted_pod("blue", dra=dra), namespace="tenant")
    held = {pod: lab.gpu_held_by(pod)["metadata"]["name"] for pod in ("red", "blue")}
    for pod, gpu in held.items():
        eventually(lambda pod=pod: inside(pod, LOOK), f"{gpu} {pod}")

    lab.run("kubectl", "delete", "pod", "-n", "gpus", "-l", SERVER)
    lab.ready_pod(SERVER, "gpus")
    for pod, gpu in held.items():
        eventually(lambda pod=pod: inside(pod, LOOK), f"{gpu} {pod}")
    assert inside("red", REPORT) == held["red"]
    messages = "kubectl", "get", "events", "--field-selector=reason=JobReport", "-o=jsonpath={.items[*].message}"
    eventually(lambda: lab.run(*messages), "pod tenant/red reports NanLoss")

    before = len(sockets())
    lab.run("kubectl", "delete", "pod", "-n", "tenant", "red")
    eventually(lambda: len(sockets()), before - 1)
    assert inside("blue", LOOK) == f"{held['blue']} blue"


def documented_job():
    """Its image has no PyTorch, so the container gets this Python and this checkout, read-only."""
    guide = (ROOT / "docs/guides/guard-a-training-job.md").read_text()
    (text,) = re.findall(r"^```yaml\n(.*?)^```", guide, re.M | re.S)
    job = yaml.safe_load(text)
    spec = job["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    folders = {"python": sys.base_prefix, "venv": sys.prefix, "checkout": str(ROOT)}
    spec["volumes"] = [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]
    container["volumeMounts"] = [{"name": name, "mountPath": path, "readOnly": True} for name, path in folders.items()]
    container["image"] = IMAGE
    container["command"][-1:] = [str(ROOT / "examples/distributed_job.py"), "/tmp"]
    variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin", "GLOO_SOCKET_IFNAME": "lo"}
    container["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    return job


def test_a_hardware_fault_under_torchrun_uses_up_no_retry_and_another_failure_does(lab, install):
    def pods(phase):
        found = lab.get("pods", "-l", "job-name=train", f"--field-selector=status.phase={phase}")["items"]
        return [pod["metadata"]["name"] for pod in found]

    def training():
        eventually(lambda: len(pods("Running")), 1)
        (pod,) = pods("Running")
        eventually(lambda: "is at step 20" in lab.run("kubectl", "logs", pod), seconds=180)
        return pod

    pytest.importorskip("torch")
    install()
    lab.apply(documented_job())
    first = training()
    faulty = next(gpu["metadata"]["name"] for gpu in lab.gpus() if first in json.dumps(gpu))
    lab.run_beside_the_server("device-fake-server", "inject", "xid", faulty, "48")
    eventually(lambda: pods("Failed"), [first])
    assert lab.pod(first)["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 75

    second = training()
    assert lab.get("job", "train")["status"].get("failed", 0) == 0
    lab.run("kubectl", "exec", second, "--", "dash", "-c", "kill -TERM 1")
    eventually(lambda: lab.get("job", "train")["status"].get("failed"), 1)
