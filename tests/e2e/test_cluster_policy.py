"""From a ClusterPolicy to a running server, in our pod and in one of the operator's shape."""

import json
from pathlib import Path

import pytest
import yaml

from tests.e2e.configs import CONFIG_LABEL, CONFIGS, MPS_CONFIG
from tests.e2e.lab import GPU, GPUS_READY, IMAGE, NODE, ROOT, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image")]

NAMESPACE = "gpu-operator"
POLICY = ROOT / "tests/deploy/cluster-policy.yaml"
STAND_IN_TARGET = "unix:///var/lib/kubelet/device-plugins/device-api/device-api.sock"
CLIENT_LABEL = "nvidia.com/gpu.deploy.client"
DEVICES = {"/dev/nvidiactl", "/dev/nvidia-fs0", "/dev/gdrdrv"}

ANY_FIELDS = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}


def definition_of(kind, plural, group):
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": ANY_FIELDS}],
        },
    }


@pytest.fixture(autouse=True)
def what_the_operator_provides(lab):
    lab.ensure_namespace(NAMESPACE)
    lab.apply(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "runc"},
        *(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": CONFIGS}
            for name in ("plugin.configs", "configs")
        ),
        namespace=NAMESPACE,
    )
    lab.label_node(f"{CONFIG_LABEL}-", "nvidia.com/gpu.deploy.device-plugin=true")
    report = "mkdir -p $0 && cd $0 && echo NVIDIA_DRIVER_ROOT=/opt/driver >driver-ready && touch toolkit-ready"
    lab.run("sh", "-c", report, "/run/nvidia/validations")
    yield
    lab.label_node(f"{CLIENT_LABEL}-", "nvidia.com/gpu.present-")


def test_the_live_policy_is_applied_and_a_label_moves_the_node_over(lab):
    assert "has 0 ClusterPolicies" in lab.attempt("device-deploy", "apply").stderr
    lab.apply(definition_of("ClusterPolicy", "clusterpolicies", "nvidia.com"))
    eventually(lambda: bool(lab.run("kubectl", "apply", "-f", POLICY)))

    assert "daemonset/node-device-api applied (dry run)" in lab.run("device-deploy", "apply", "--dry-run")
    assert lab.get("daemonsets", "-n", NAMESPACE)["items"] == []

    lab.run("device-deploy", "apply")
    # What kubectl prints renders to just what was applied.
    printed = lab.run("kubectl", "get", "clusterpolicy", "-o", "yaml")
    manifests = lab.run("device-deploy", "render", "--cluster-policy", "-", input=printed)
    lab.run("kubectl", "apply", "--server-side", "--validate=strict", "-f", "-", input=manifests)
    daemon_set = lab.get("daemonset", "-n", NAMESPACE, "node-device-api")
    assert daemon_set["metadata"]["generation"] == daemon_set["status"]["observedGeneration"] == 1
    assert daemon_set["status"]["desiredNumberScheduled"] == 0

    lab.label_node("nvidia.com/gpu.deploy.device-plugin=false")
    server = lab.ready_pod("team=platform", NAMESPACE)
    eventually(lab.offered, (4, 4))
    assert "driver-root = /opt/driver" in lab.run("kubectl", "logs", "-n", NAMESPACE, server)
    lab.start_pod("trainer", {GPU: 1})
    assert lab.devices_in("trainer") >= DEVICES
    lab.label_node(f"{CONFIG_LABEL}=sliced")
    eventually(lab.offered, (9, 12))  # One GPU is held whole.

    # This DaemonSet was made before the node had the label, and still obeys it.
    lab.label_node(f"{CLIENT_LABEL}=paused-for-driver-upgrade")
    eventually(lambda: lab.pods(NAMESPACE), [])
    lab.label_node(f"{CLIENT_LABEL}=true")
    lab.ready_pod("team=platform", NAMESPACE)

    lab.run("device-deploy", "apply", "--agent")
    try:
        eventually(lambda: len(lab.get("gpus", "--field-selector=status.summary.ready=True")["items"]), 4)
        lab.label_node(f"{CONFIG_LABEL}=whole")
        eventually(lab.offered, (4, 4))
    finally:
        manifests = lab.run("device-deploy", "render", "--agent", "--cluster-policy", "-", input=printed)
        lab.run("kubectl", "delete", "--ignore-not-found", "-f", "-", input=manifests)


def test_what_the_cluster_shows_beats_the_policys_hints(lab):
    policy = yaml.safe_load(POLICY.read_bytes())
    policy["spec"] |= {
        "cdi": {"enabled": False},
        "operator": {"defaultRuntime": "crio", "use_ocp_driver_toolkit": True},
    }
    lab.label_node("nvidia.com/gpu.present=true", f"{CLIENT_LABEL}=true")

    applied = lab.run("device-deploy", "apply", "--cluster-policy", "-", input=json.dumps(policy))
    pod = lab.get("daemonset", "-n", NAMESPACE, "node-device-api")["spec"]["template"]["spec"]

    assert "role/node-device-api applied" not in applied.splitlines()
    assert pod["runtimeClassName"] == "nvidia"
    assert pod["nodeSelector"][CLIENT_LABEL] == "true"


def test_apply_warns_of_a_config_that_needs_an_mps_daemon(lab):
    data = CONFIGS | {"shared": MPS_CONFIG, "broken": "sharing: ["}
    lab.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "plugin.configs"}, "data": data},
        namespace=NAMESPACE,
    )

    done = lab.attempt("device-deploy", "apply", "--dry-run", "--cluster-policy", POLICY)
    (warning,) = (line for line in done.stderr.splitlines() if "MPS" in line)

    assert done.returncode == 0
    assert "the config 'shared' uses MPS" in warning
    assert "mps.daemon=true" in warning


def test_a_cluster_with_sccs_lets_our_account_use_the_privileged_one_alone(lab):
    def may_use(name):
        account = f"system:serviceaccount:{NAMESPACE}:node-device-api"
        question = ("can-i", "use", f"{sccs['metadata']['name']}/{name}", "-n", NAMESPACE, "--as", account)
        return lab.attempt("kubectl", "auth", *question).stdout.strip() == "yes"

    sccs = definition_of("SecurityContextConstraints", "securitycontextconstraints", "security.openshift.io")
    lab.apply(sccs)
    try:
        eventually(lambda: "security.openshift.io/v1" in lab.run("kubectl", "api-versions"))
        assert not may_use("privileged")
        lab.run("device-deploy", "apply", "--cluster-policy", POLICY)
        eventually(lambda: may_use("privileged"))
        assert not may_use("anyuid")
    finally:
        lab.run("kubectl", "delete", "-f", "-", input=json.dumps(sccs))


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("devicePlugin", {"config": {"name": "configs", "default": "halved"}}, "config.default: 'halved' is not a key"),
        ("daemonsets", {"tolerations": [{"operator": "Maybe"}]}, "tolerations[0].operator"),
    ],
)
def test_a_policy_that_cannot_work_leaves_nothing_behind(lab, section, change, message):
    lab.run("kubectl", "delete", "serviceaccount", "-n", NAMESPACE, "node-device-api", "--ignore-not-found")
    policy = yaml.safe_load(POLICY.read_bytes())
    policy["spec"][section] |= change

    done = lab.attempt("device-deploy", "apply", "--cluster-policy", "-", input=json.dumps(policy))

    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (1, True, False), done.stderr
    assert "node-device-api" not in lab.run("kubectl", "get", "daemonsets,serviceaccounts", "-n", NAMESPACE)


def test_the_image_stands_in_for_nvidias_in_the_operators_pod(lab):
    policy = POLICY.read_text(encoding="utf-8").replace("plugin.configs", "configs")
    rendered = yaml.safe_load_all(lab.run("device-deploy", "render", "--cluster-policy", "-", input=policy))
    lab.apply(*(each for each in rendered if each["kind"] != "DaemonSet"), namespace=NAMESPACE)
    shape = Path(__file__).with_name("operator-pod.yaml")
    daemon_set = lab.run("device-deploy", "transform", "--cluster-policy", "-", "--daemonset", shape, input=policy)
    lab.run("kubectl", "apply", "-f", "-", input=daemon_set)

    eventually(lab.offered, (4, 4))
    lab.start_pod("trainer", {GPU: 1})
    assert lab.devices_in("trainer") >= DEVICES
    gpu = lab.gpu_held_by("trainer", STAND_IN_TARGET)
    assert gpu["status"]["hardware"]["nodeName"] == NODE
    lab.run("device-ctl", "--target", STAND_IN_TARGET, "cordon", gpu["metadata"]["name"])
    eventually(lab.offered, (3, 4))

    # The socket and the state lie in the folder that a starting kubelet cleans.
    lab.control("restart-kubelet")
    assert len(lab.gpus(STAND_IN_TARGET)) == 4
    lab.run("kubectl", "delete", "pod", "-n", NAMESPACE, "-l", "app=stand-in")
    lab.ready_pod("app=stand-in", NAMESPACE)
    lab.label_node(f"{CONFIG_LABEL}=sliced")
    eventually(lab.offered, (9, 12))
    lab.run("kubectl", "delete", "pod", "trainer")  # It holds its GPU whole, so only the cordon is left.

    lab.label_node("nvidia.com/gpu.present=true")
    agent = lab.run("device-deploy", "agent", "-n", NAMESPACE, "--image", IMAGE)
    lab.run("kubectl", "apply", "--server-side", "--validate=strict", "-f", "-", input=agent)
    try:
        eventually(lambda: lab.node_condition(GPUS_READY), "False")
        eventually(lambda: "uncordoned" in lab.run("device-ctl", "--cluster", "uncordon", gpu["metadata"]["name"]))
        eventually(lab.offered, (12, 12))
        lab.run("kubectl", "delete", "daemonset", "-n", NAMESPACE, "device-agent", "--cascade=foreground")
        assert lab.node_condition(GPUS_READY) == "Unknown"
    finally:
        lab.run("kubectl", "delete", "--ignore-not-found", "-f", "-", input=agent)
