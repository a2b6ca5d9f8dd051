"""The chart's pod in fake mode, with the example agents' DaemonSets beside it."""

import json
import shutil

import pytest

from tests.e2e.configs import CONFIG_LABEL, CONFIGS
from tests.e2e.lab import CHART, GPU, IMAGE, ROOT, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image")]

SERVER = "app.kubernetes.io/name=node-device-api"
AUXILIARY_NODES = {"/dev/nvidia-fs0", "/dev/gdrdrv"}

WATCHER = """
import asyncio
from deviceapi.conditions import find_condition
from deviceapi_client import Clientset, InformerFactory

def show(old, new):
    if (status := find_condition(new, "Ready").status) != find_condition(old, "Ready").status:
        print(new.metadata.name, status)

async def main():
    async with Clientset() as clientset, InformerFactory(clientset) as informers:
        informers.device_v1alpha1.gpus.add_event_handler(on_update=show)
        await informers.device_v1alpha1.gpus.wait_for_sync()
        print("synced")
        await asyncio.Event().wait()

asyncio.run(main())
"""


def registrations(lab):
    return (lab.folder / "log/kubelet.log").read_text().count("Got registration request from device plugin")


@pytest.fixture
def install(lab):
    def install(**values):
        values = {"fake": {"enabled": True, "gpus": 4}, "deviceListStrategy": "cdi-cri", **values}
        lab.run("helm", "install", "gpus", CHART, "-n", "gpus", "--create-namespace", "-f-", input=json.dumps(values))
        server = lab.ready_pod(SERVER, "gpus")
        eventually(lab.offered, (4, 4))
        return server

    yield install
    lab.run("helm", "uninstall", "gpus", "-n", "gpus", "--ignore-not-found")


def test_faults_reach_the_node_and_outlive_restarts(lab, install):
    server = install(gdsEnabled=True, gdrcopyEnabled=True, socketGroup=2400)
    lab.label_node("nvidia.com/gpu.present=true")
    lab.ensure_namespace("gpu-agents")
    script = f"--from-file={ROOT}/examples/node_condition.py"
    lab.run("kubectl", "create", "configmap", "gpu-writer", "-n", "gpu-agents", script)
    lab.run("kubectl", "apply", "-f", ROOT / "deploy/examples")
    lab.start_pod("trainer", {GPU: 1})
    assert lab.devices_in("trainer") >= AUXILIARY_NODES
    gpu, trainer = lab.gpu_held_by("trainer"), lab.container_of("trainer")
    name, (holder,) = gpu["metadata"]["name"], gpu["status"]["allocations"]
    assert holder["namespace"] == "default"
    assert holder["container"] == "main"
    eventually(lambda: lab.node_condition("GPUsHealthy"), "True")

    reader = lab.ready_pod("app.kubernetes.io/name=gpu-reader", "default")
    eventually(lambda: name in lab.run("kubectl", "logs", reader))
    refusal = lab.attempt("kubectl", "exec", reader, "--", "device-ctl", "cordon", name)
    assert (refusal.returncode, "read-only" in refusal.stderr) == (7, True), refusal.stderr

    with lab.background("python", "-c", WATCHER) as watched:

        def verdicts():
            return [line.split()[1] for line in watched.read_text().splitlines() if line.startswith(name)]

        eventually(lambda: "synced" in watched.read_text())
        lab.run("device-fake-server", "inject", "xid", name, "48")
        eventually(lab.offered, (3, 4))
        eventually(lambda: lab.node_condition("GPUsHealthy"), "False")

        before = registrations(lab)
        lab.control("restart-kubelet")
        eventually(lambda: registrations(lab) > before)
        lab.start_pod("after-kubelet", {GPU: 1})
        assert lab.gpu_held_by("after-kubelet")["metadata"]["name"] != name

        lab.run("kubectl", "delete", "pod", "-n", "gpus", server)
        lab.ready_pod(SERVER, "gpus")
        eventually(lab.offered, (3, 4))
        assert lab.gpu_held_by("trainer")["status"]["faults"]
        assert lab.node_condition("GPUsHealthy") == "False"
        eventually(verdicts, ["False"])

        lab.run("device-ctl", "clear", name)
        eventually(lab.offered, (4, 4))
        eventually(lambda: lab.node_condition("GPUsHealthy"), "True")
        eventually(verdicts, ["False", "True"])

    assert lab.container_of("trainer") == trainer
    (writer,) = lab.pods("gpu-agents")
    assert writer["status"]["containerStatuses"][0]["restartCount"] == 0

    def reasons():
        events = lab.get("events")["items"]
        return sorted(each["reason"] for each in events if each["source"].get("component") == "gpu-node-condition")

    eventually(reasons, ["AllGPUsInService", "GPUOutOfService"])


def test_auxiliary_devices_go_to_pods_that_ask_and_the_label_switches_time_slicing(lab, install):
    lab.label_node(f"{CONFIG_LABEL}-")
    server = install(auxiliaryResources=["gds", "gdrcopy"], config={"map": CONFIGS, "default": "whole"})
    lab.start_pod("asks", {GPU: 1, "nvidia.com/gds": 1, "nvidia.com/gdrcopy": 1})
    lab.start_pod("does-not-ask", {GPU: 1})
    assert lab.devices_in("asks") >= {"/dev/nvidiactl", *AUXILIARY_NODES}
    assert lab.devices_in("does-not-ask") & {"/dev/nvidiactl", *AUXILIARY_NODES} == {"/dev/nvidiactl"}

    lab.label_node(f"{CONFIG_LABEL}=sliced")
    eventually(lab.offered, (6, 12))  # Two GPUs are held whole.
    lab.run("kubectl", "delete", "pods", "asks", "does-not-ask")
    eventually(lab.offered, (12, 12))

    lab.label_node(f"{CONFIG_LABEL}=misspelt")
    eventually(lambda: "'misspelt'" in lab.run("kubectl", "logs", "-n", "gpus", server, "-c", "config-manager"))
    assert lab.offered() == (12, 12)

    lab.label_node(f"{CONFIG_LABEL}-")
    eventually(lab.offered, (4, 4))
    containers = lab.pod(server, "gpus")["status"]["containerStatuses"]
    assert [each["restartCount"] for each in containers] == [0, 0]


def test_without_fake_mode_the_real_server_starts_and_asks_for_the_driver(lab):
    lab.label_node("nvidia.com/gpu.present=true")
    lab.ensure_namespace("gpus")
    lab.run("kubectl", "apply", "-f", "-", input=lab.run("helm", "template", "real", CHART, "-n", "gpus"))

    def log():
        return lab.run("kubectl", "logs", "-n", "gpus", "-l", SERVER)

    eventually(lambda: "device-apiserver: " in log())
    assert "NVML" in log()
    assert "Traceback" not in log()


def test_a_restricted_pod_saves_and_exits_when_its_gpu_fails_and_a_configmap_adds_a_kind(lab, install, tmp_path):
    lab.run(
        "device-codegen",
        shutil.copy(ROOT / "examples/new_kind/reservation.proto", tmp_path),
        "--out",
        tmp_path / "reservations",
    )
    lab.ensure_namespace("gpus")
    descriptors = f"--from-file={tmp_path}/reservations/reservations.kinds.json"
    lab.run("kubectl", "create", "configmap", "kinds", "-n", "gpus", descriptors)
    install(shareApiWithPods=True, gdsEnabled=True, kindDescriptors={"configMap": "kinds"})
    assert "No reservations found" in lab.attempt("device-ctl", "get", "reservations").stderr

    lab.ensure_namespace("tenant")
    lab.run("kubectl", "label", "namespace", "tenant", "pod-security.kubernetes.io/enforce=restricted")
    eventually(lambda: lab.get("serviceaccount", "default", "-n", "tenant")["kind"], "ServiceAccount")
    container = {
        "name": "main",
        "image": IMAGE,
        "command": ["python", "-c", (ROOT / "examples/training_job.py").read_text(), "/tmp/checkpoint"],
        "resources": {"limits": {GPU: 1}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    security = {"runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {"containers": [container], "securityContext": security, "restartPolicy": "Never"}
    lab.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "job"}, "spec": spec}, namespace="tenant")
    name = lab.gpu_held_by("job")["metadata"]["name"]
    eventually(lambda: lab.run("kubectl", "logs", "-n", "tenant", "job"), f"training on {name}; GDS: True\n")

    lab.run("kubectl", "delete", "pod", "-n", "gpus", "-l", SERVER)
    server = lab.ready_pod(SERVER, "gpus")
    lab.run("kubectl", "exec", "-n", "gpus", server, "--", "device-fake-server", "inject", "xid", name, "48")
    eventually(lambda: lab.pod("job", "tenant")["status"]["phase"], "Failed")
    assert lab.pod("job", "tenant")["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 75
    assert f"and stopped: {name}: Xid 48" in lab.run("kubectl", "logs", "-n", "tenant", "job")
