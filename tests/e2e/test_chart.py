"""What the chart renders. These need helm, and the lab's API server to judge the result."""

import json
import re

import pytest
import yaml

from tests.e2e.lab import CHART, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

CONFIG = {"map": {"a": {"version": "v1"}}}


def attempt(lab, values):
    return lab.attempt("helm", "template", "node-device-api", CHART, "-f", "-", input=json.dumps(values))


def template(lab, **values):
    done = attempt(lab, values)
    assert done.returncode == 0, done.stderr
    return by_kind(done.stdout)


def by_kind(text):
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def pod_of(objects):
    return objects["DaemonSet"]["spec"]["template"]["spec"]


def by_name(items):
    return {each["name"]: each for each in items}


def variables(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


def test_the_chart_and_render_make_the_same_pod(shared_lab):
    plugin = {"image": "node-device-api:0.1.0", "imagePullPolicy": "IfNotPresent", "config": {"name": "configs"}}
    spec = {"devicePlugin": plugin, "cdi": {"enabled": False}, "gds": {"enabled": True}, "mig": {"strategy": "mixed"}}
    policy = json.dumps({"kind": "ClusterPolicy", "spec": spec})
    rendered = by_kind(shared_lab.run("device-deploy", "render", "--cluster-policy", "-", input=policy))
    charted = template(
        shared_lab,
        config={"name": "configs", "fallbackStrategies": ["empty"]},
        compatWithCPUManager=True,
        gdsEnabled=True,
        mofedEnabled=True,
        migStrategy="mixed",
        runtimeClassName="nvidia",
        nodeSelector={"nvidia.com/gpu.deploy.device-plugin": "false"},
    )

    # They differ in how they find the driver alone: the operator says where it is.
    finding_the_driver = {
        *("toolkit-validation", "DEVICE_API_DRIVER_REPORT"),
        *("validations", "host-root", "driver-install-dir", "driver-root"),
    }

    def essence(value):
        if isinstance(value, dict):
            return {key: essence(item) for key, item in value.items() if item not in ({}, [])}
        if isinstance(value, list) and all(isinstance(item, dict) and "name" in item for item in value):
            return {name: essence(item) for name, item in by_name(value).items() if name not in finding_the_driver}
        return value

    assert essence(pod_of(charted)) == essence(pod_of(rendered))
    assert charted.keys() == rendered.keys()
    assert charted["ClusterRole"]["rules"] == rendered["ClusterRole"]["rules"]


def test_by_default_the_server_has_no_capability_token_or_host_root(shared_lab):
    objects = template(shared_lab)
    pod = pod_of(objects)
    (server,) = pod["containers"]

    assert objects.keys() == {"DaemonSet", "ServiceAccount"}
    assert pod["automountServiceAccountToken"] is False
    assert server["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert "driver-root" not in by_name(pod["volumes"])
    assert variables(server)["PASS_DEVICE_SPECS"] == "true"
    assert "GDS_ENABLED" not in variables(server)


@pytest.mark.parametrize(
    ("values", "capabilities", "driver_root"),
    [
        ({"migStrategy": "single"}, ["SYS_ADMIN"], None),
        ({"config": {"map": {"a": "version: v1\nflags:\n  migStrategy: mixed\n"}}}, ["SYS_ADMIN"], None),
        ({"config": {"map": {"a": {"flags": {"plugin": {"deviceListStrategy": ["cdi-cri"]}}}}}}, None, "/"),
        ({"config": CONFIG}, None, None),
        ({"config": {"name": "mine"}}, ["SYS_ADMIN"], "/"),
        ({"config": {"name": "mine"}, "migStrategy": "none"}, None, "/"),
        ({"deviceListStrategy": ["envvar", "cdi-cri"], "nvidiaDriverRoot": "/opt/driver"}, None, "/opt/driver"),
        ({"fake": {"enabled": True}, "migStrategy": "mixed", "gdsEnabled": True}, None, None),
    ],
)
def test_rights_are_added_as_the_settings_need_them(shared_lab, values, capabilities, driver_root):
    pod = pod_of(template(shared_lab, **values))

    assert pod["containers"][0]["securityContext"]["capabilities"].get("add") == capabilities
    assert by_name(pod["volumes"]).get("driver-root", {}).get("hostPath", {}).get("path") == driver_root


def test_values_reach_the_pod_as_text_and_the_cluster_accepts_it(shared_lab):
    text = 'a: "b"\n{{ .c }} # é'
    objects = template(
        shared_lab,
        extraEnv=[{"name": "GDS_ENABLED", "value": text}],
        gdsEnabled=True,
        gdrcopyEnabled=False,
        socketGroup=1000680000,
        kubelet={"rootDir": "/data/my kubelet/"},
        config={"map": {"true": text}, "default": "true"},
        image={"tag": f"sha256:{'0' * 64}"},
    )
    shared_lab.run("kubectl", "apply", "--dry-run=server", "-f", "-", input="".join(map(json.dumps, objects.values())))
    server, manager = pod_of(objects)["containers"]
    volumes = by_name(pod_of(objects)["volumes"])

    assert [each["value"] for each in server["env"] if each["name"] == "GDS_ENABLED"] == [text]
    assert variables(server)["GDRCOPY_ENABLED"] == "false"
    assert variables(server)["DEVICE_API_SOCKET_GROUP"] == "1000680000"
    assert server["image"] == f"node-device-api@sha256:{'0' * 64}"
    assert (variables(manager)["DEFAULT_CONFIG"], objects["ConfigMap"]["data"]) == ("true", {"true": text})
    assert volumes["pod-resources"]["hostPath"]["path"] == "/data/my kubelet/pod-resources"
    assert volumes["device-plugins"]["hostPath"]["path"] == "/var/lib/kubelet/device-plugins"


def test_the_values_that_only_nvidias_other_programs_read_change_nothing(shared_lab):
    theirs = {
        "gfd": {"enabled": True},
        "nfd": {"master": {}},
        "mps": {"enableHostPID": True},
        "devicePlugin": {"enabled": True},
        "allowDefaultNamespace": False,
        "selectorLabelsOverride": {},
    }
    assert template(shared_lab, **theirs) == template(shared_lab)
    notes = shared_lab.run("helm", "install", "--dry-run", "gpus", CHART, "-f", "-", input=json.dumps(theirs))
    assert "The value gfd is ignored" in notes


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gdsEnable": True}, "gdsEnable"),
        ({"image": {"repository": "nvcr.io/nvidia/k8s-device-plugin"}}, "is NVIDIA's plugin"),
        ({"devicePlugin": {"enabled": False}}, "enabled"),
        ({"migStrategy": "both"}, "migStrategy"),
        ({"deviceListStrategy": "cdi"}, "deviceListStrategy"),
        ({"config": CONFIG | {"default": "b"}}, '"b" is not a key of config.map'),
        ({"config": CONFIG | {"name": "mine"}}, "keep one"),
        ({"metrics": {"enabled": False, "alerts": {"enabled": True}}}, "need metrics.enabled"),
    ],
)
def test_wrong_values_are_named(shared_lab, values, message):
    done = attempt(shared_lab, values)

    assert done.returncode == 1
    assert message in done.stderr


def test_alerts_use_metrics_and_labels_that_the_server_has(lab):
    objects = template(lab, metrics={"podMonitor": {"enabled": True}, "alerts": {"enabled": True}})
    (endpoint,) = objects["PodMonitor"]["spec"]["podMetricsEndpoints"]
    port = by_name(pod_of(objects)["containers"][0]["ports"])[endpoint["port"]]["containerPort"]
    scrape = ("busybox", "wget", "-qO-", f"http://127.0.0.1:{port}/metrics")
    with lab.background("device-fake-server", "--profile", "a100-mig", "--metrics-bind-address", f"127.0.0.1:{port}"):
        eventually(lambda: "device_api_gpu_condition{" in lab.run(*scrape))
        samples = lab.run(*scrape)

    for rule in objects["PrometheusRule"]["spec"]["groups"][0]["rules"]:
        name = re.match(r"\w+", rule["expr"])[0]
        sample = next(line for line in samples.splitlines() if line.startswith(f"{name}{{"))
        used = re.findall(r"(\w+)=\"", rule["expr"]) + re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        assert set(used) <= set(re.findall(r"(\w+)=\"", sample)), rule["alert"]
