"""The rest of NVIDIA's image, from our chart alone."""

import json
import re

import pytest
import yaml

from tests.e2e.configs import CONFIG_LABEL, CONFIGS
from tests.e2e.lab import BUSYBOX, CHART, GPU, NODE, ROOT, eventually
from tests.support.mps import install_stand_ins
from tests.support.nvml import VERSION, build_stub, gpu

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image")]

VALUES = {"fake": {"enabled": True, "gpus": 4}, "deviceListStrategy": "cdi-cri", "labels": {"enabled": True}}
(REMOVING,) = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/labels.md").read_text(), re.M | re.S)
PRODUCT = "nvidia.com/gpu.product"


@pytest.fixture(autouse=True)
def no_leftovers(lab):
    yield
    lab.run("kubectl", "delete", "daemonsets", "-n", "gpus", "--all", "--cascade=foreground")
    lab.run("env", f"NODE={NODE}", "sh", "-ec", REMOVING)
    assert label(lab, "nvidia.com/gpu.machine") is None


def label(lab, key):
    return lab.node()["metadata"]["labels"].get(key)


def test_a_pod_is_scheduled_by_its_gpus_product_and_keeps_it_when_the_config_changes(lab, helm):
    container = {"name": "main", "image": BUSYBOX, "resources": {"limits": {GPU: 1}}}
    spec = {
        "containers": [container],
        "terminationGracePeriodSeconds": 0,
        "nodeSelector": {PRODUCT: "NVIDIA-H100-80GB-HBM3"},
    }
    lab.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "choosy"}, "spec": spec})
    named = "flags: {perGpuResources: true}\nresources: {gpus: [{pattern: '*H100*', name: h100}]}"
    config = {"map": CONFIGS | {"named": named}, "default": "whole"}
    helm("install", CHART, "--create-namespace", **VALUES, config=config, excludeGpus=[3])
    eventually(lambda: lab.pod("choosy")["status"]["phase"], "Running")
    assert label(lab, "nvidia.com/gpu.count") == "3"
    assert lab.offered() == (3, 3)

    lab.label_node(f"{CONFIG_LABEL}=named")
    eventually(lambda: (label(lab, "nvidia.com/gpu.count"), label(lab, "nvidia.com/h100.count")), ("0", "3"))
    assert label(lab, PRODUCT) == "NVIDIA-H100-80GB-HBM3"
    eventually(lambda: lab.offered("nvidia.com/h100"), (2, 3))
    lab.run("kubectl", "delete", "pod", "choosy")
    eventually(lambda: lab.offered("nvidia.com/h100"), (3, 3))


def test_the_mps_daemon_gets_the_flags_that_it_shares_with_the_server_and_time_to_stop(lab):
    shared = ["--exclude-gpus=1", "-exclude-gpus", "2", "--per-gpu-resources"]
    arguments = ["--log-level", "debug", *shared, "--kernel-log", "false"]
    values = json.dumps({"config": {"name": "configs"}, "mps": {"daemon": True}, "extraArgs": arguments})
    text = lab.run("helm", "template", "gpus", CHART, "--show-only=templates/mps.yaml", "-f-", input=values)
    pod = yaml.safe_load(text)["spec"]["template"]["spec"]
    assert pod["containers"][0]["args"] == shared
    assert pod["terminationGracePeriodSeconds"] >= 2 * (11 + 16 * 11)


def test_the_label_brings_the_mps_daemon_which_follows_the_config_and_leaves_with_it(lab):
    def shared(replicas):
        return f"sharing: {{mps: {{resources: [{{name: gpu, replicas: {replicas}}}]}}}}"

    install_stand_ins(folder := lab.folder / "stand-ins", "/stand-ins")
    build_stub(folder).rename(folder / "libnvidia-ml.so.1")
    (folder / "node.json").write_text(json.dumps({"driver_version": VERSION, "cuda_version": 12_080, "gpus": [gpu(0)]}))
    config = {"map": CONFIGS | {"two": shared(2), "four": shared(4)}, "default": "whole"}
    values = json.dumps(VALUES | {"config": config, "mps": {"daemon": True}})
    text = lab.run(
        "helm", "template", "gpus", CHART, "-n", "gpus", "--kube-version=1.34", "--no-hooks", "-f-", input=values
    )
    objects = list(filter(None, yaml.safe_load_all(text)))
    # What NVIDIA's runtime would add.
    for pod in (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "DaemonSet"):
        pod["volumes"].append({"name": "stand-ins", "hostPath": {"path": str(folder)}})
        pod["containers"][0]["volumeMounts"].append({"name": "stand-ins", "mountPath": "/stand-ins"})
        variables = {
            "PATH": "/opt/venv/bin:/usr/bin:/stand-ins",
            "LD_LIBRARY_PATH": "/stand-ins",
            "NVML_STUB_NODE": "/stand-ins/node.json",
        }
        pod["containers"][0]["env"] += [{"name": name, "value": value} for name, value in variables.items()]
    lab.ensure_namespace("gpus")
    lab.apply(*objects, namespace="gpus")
    try:
        eventually(lambda: label(lab, "nvidia.com/mps.capable"), "false")
        lab.label_node(f"{CONFIG_LABEL}=two")
        lab.ready_pod("app.kubernetes.io/name=node-device-api-mps", "gpus")
        assert " /run/nvidia/mps/shm tmpfs " in lab.run("cat", "/proc/mounts")
        eventually(lab.offered, (8, 8))

        lab.label_node(f"{CONFIG_LABEL}=four")
        eventually(lambda: "set_default_active_thread_percentage 25" in (folder / "calls").read_text())
        lab.label_node(f"{CONFIG_LABEL}=whole")
        eventually(lambda: len(lab.daemon_pods()), 1)
        modes = [line.split()[-1] for line in (folder / "calls").read_text().splitlines() if line.startswith("-i")]
        assert modes == ["EXCLUSIVE_PROCESS", "DEFAULT"] * 2
    finally:
        print(lab.run("sh", "-c", "tail -n 30 /var/log/containers/*mps* || true"))
        lab.run("kubectl", "delete", "-n", "gpus", "-f-", input="\n".join(map(json.dumps, objects)))
