"""What the chart renders. These need helm, and the lab's API server to judge the result."""

import json
import re
import shutil

import pytest
import yaml

from deviceapi_agent._burn_in.options import take_burn_in_policy
from deviceapi_agent._burn_in.policy import BurnInPolicy
from deviceapi_agent._flags import device_agent
from deviceapi_agent._repair.options import take_policy
from deviceapi_agent._repair.policy import Mode, Policy
from tests.e2e.configs import CONFIGS, MPS_CONFIG
from tests.e2e.lab import CHART, VERSION, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

CONFIG = {"map": {"a": {"version": "v1"}}}
CLIENT_LABEL = "nvidia.com/gpu.deploy.client"
DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
DEFAULT_LIMITS = [
    name for name in yaml.safe_load((CHART / "values.yaml").read_text())["repair"] if re.search("^max|Timeout$", name)
]
LARGE = {"limits": {"cpu": "1", "memory": "1Gi"}}
OUR_TOLERATION = {"key": "device.nvidia.com/unhealthy", "operator": "Exists", "effect": "NoSchedule"}
SMALL = {"requests": {"cpu": "5m", "memory": "70Mi"}}


def attempt(lab, values):
    return lab.attempt("helm", "template", "node-device-api", CHART, "-f", "-", input=json.dumps(values))


def template(lab, **values):
    done = attempt(lab, values)
    assert done.returncode == 0, done.stderr
    return by_kind(done.stdout)


def by_kind(text):
    """Of several, that with the last name, in whatever order they come."""
    objects = sorted(filter(None, yaml.safe_load_all(text)), key=lambda each: each["metadata"]["name"])
    return {each["kind"]: each for each in objects}


def pod_of(objects):
    return objects["DaemonSet"]["spec"]["template"]["spec"]


def annotations_of(workload):
    return workload["spec"]["template"]["metadata"]["annotations"]


def by_name(items):
    return {each["name"]: each for each in items}


def variables(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


@pytest.mark.parametrize(
    "flags", [(), ("--labels",), ("--burn-in",), ("--repair", "--agent-flag=--reset-command=a $(B) $$")]
)
def test_the_chart_and_render_make_the_same_pod(shared_lab, flags):
    plugin = {"image": f"node-device-api:{VERSION}", "imagePullPolicy": "IfNotPresent", "config": {"name": "configs"}}
    spec = {"devicePlugin": plugin, "cdi": {"enabled": False}, "gds": {"enabled": True}, "mig": {"strategy": "mixed"}}
    spec["driver"] = {"enabled": False}
    policy = json.dumps({"kind": "ClusterPolicy", "spec": spec})
    rendered = by_kind(shared_lab.run("device-deploy", "render", *flags, "--cluster-policy", "-", input=policy))
    charted = template(
        shared_lab,
        labels={"enabled": "--labels" in flags},
        burnIn=dict.fromkeys(["every", "maxConcurrent", "maxAlikeFailures"]) | {"enabled": "--burn-in" in flags},
        repair=dict.fromkeys(DEFAULT_LIMITS) | {"enabled": "--repair" in flags, "resetCommand": "a $(B) $$"},
        config={"name": "configs", "fallbackStrategies": ["empty"]},
        compatWithCPUManager=True,
        gdsEnabled=True,
        mofedEnabled=True,
        migStrategy="mixed",
        runtimeClassName="nvidia",
        nodeSelector={"nvidia.com/gpu.deploy.device-plugin": "false"},
    )

    # They differ in how they find the driver alone: the operator says where it is.
    finding_the_driver = {"toolkit-validation", "DEVICE_API_DRIVER_REPORT", "validations"}

    def essence(value):
        if isinstance(value, dict):
            return {key: essence(item) for key, item in value.items() if item not in ({}, [])}
        if isinstance(value, list) and all(isinstance(item, dict) and "name" in item for item in value):
            return {name: essence(item) for name, item in by_name(value).items() if name not in finding_the_driver}
        return value

    assert essence(pod_of(charted)) == essence(pod_of(rendered))
    assert annotations_of(charted["DaemonSet"]) == annotations_of(rendered["DaemonSet"])
    assert charted.keys() - {"Job"} == rendered.keys()
    assert charted["ResourceQuota"]["spec"] == rendered["ResourceQuota"]["spec"]
    assert charted["ClusterRole"]["rules"] == rendered["ClusterRole"]["rules"]


def test_kubectl_chooses_each_pods_main_container_unless_the_values_name_one(shared_lab):
    values = {"config": CONFIG, "mps": {"daemon": True}, "agent": {"enabled": True}, "podAnnotations": {"team": "a"}}
    objects = filter(None, yaml.safe_load_all(attempt(shared_lab, values).stdout))
    workloads = [each for each in objects if each["kind"] in ("DaemonSet", "Deployment")]
    named = {DEFAULT_CONTAINER: "device-agent"}

    assert {each["metadata"]["name"]: annotations_of(each) for each in workloads} == {
        "node-device-api": {"team": "a", DEFAULT_CONTAINER: "nvidia-device-plugin"},
        "node-device-api-mps": {"team": "a", DEFAULT_CONTAINER: "mps-control-daemon"},
        "node-device-api-controller": {"team": "a"},
    }
    assert annotations_of(template(shared_lab, podAnnotations=named)["DaemonSet"]) == named


def test_by_default_the_server_has_one_capability_and_no_token_or_host_root(shared_lab):
    objects = template(shared_lab)
    pod = pod_of(objects)
    (server,) = pod["containers"]

    assert objects.keys() == {"DaemonSet", "ResourceQuota", "ServiceAccount"}
    assert pod["automountServiceAccountToken"] is False
    assert server["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["SYSLOG"]}
    assert "host-root" not in by_name(pod["volumes"])
    assert variables(server)["PASS_DEVICE_SPECS"] == "true"
    assert "GDS_ENABLED" not in variables(server)


@pytest.mark.parametrize(
    ("values", "capabilities", "host_folder"),
    [
        ({"migStrategy": "single"}, ["SYS_ADMIN", "SYSLOG"], None),
        ({"config": {"map": {"a": "version: v1\nflags:\n  migStrategy: mixed\n"}}}, ["SYS_ADMIN", "SYSLOG"], None),
        ({"config": {"map": {"a": {"flags": {"plugin": {"deviceListStrategy": ["cdi-cri"]}}}}}}, ["SYSLOG"], "/"),
        ({"config": CONFIG}, ["SYSLOG"], None),
        ({"config": {"name": "mine"}}, ["SYS_ADMIN", "SYSLOG"], "/"),
        ({"config": {"name": "mine"}, "migStrategy": "none"}, ["SYSLOG"], "/"),
        ({"deviceListStrategy": ["envvar", "cdi-cri"], "nvidiaDriverRoot": "/opt/driver"}, ["SYSLOG"], "/"),
        ({"gdsEnabled": True, "nvidiaDriverRoot": "/opt/driver"}, ["SYSLOG"], "/opt"),
        ({"fake": {"enabled": True}, "migStrategy": "mixed", "gdsEnabled": True}, None, None),
    ],
)
def test_rights_are_added_as_the_settings_need_them(shared_lab, values, capabilities, host_folder):
    pod = pod_of(template(shared_lab, **values))

    assert pod["containers"][0]["securityContext"]["capabilities"].get("add") == capabilities
    assert by_name(pod["volumes"]).get("host-root", {}).get("hostPath", {}).get("path") == host_folder


@pytest.mark.parametrize(
    ("values", "visible_devices"),
    [
        ({}, "all"),
        ({"repair": {"enabled": True, "dryRun": True}}, "all"),
        ({"repair": {"enabled": True}, "securityContext": {"runAsUser": 0}}, "all"),
        ({"repair": {"enabled": True}}, "void"),
        ({"privileged": True}, "void"),
        ({"kernelLog": True}, "all"),
        ({"compatWithCPUManager": True, "runtimeClassName": "nvidia"}, "void"),
        ({"securityContext": {"privileged": True}}, "void"),
    ],
)
def test_a_privileged_server_asks_nvidias_runtime_for_nothing(shared_lab, values, visible_devices):
    server = pod_of(template(shared_lab, **values))["containers"][0]
    is_on_its_own = visible_devices == "void"

    assert variables(server)["NVIDIA_VISIBLE_DEVICES"] == visible_devices
    assert server["securityContext"].get("privileged", False) == is_on_its_own
    assert ("host-root" in by_name(server["volumeMounts"])) == is_on_its_own


def test_without_the_kernels_log_the_server_has_no_capability(shared_lab):
    (server,) = pod_of(template(shared_lab, kernelLog=False))["containers"]

    assert server["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert variables(server)["DEVICE_API_KERNEL_LOG"] == "false"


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
    assert variables(manager)["DEFAULT_CONFIG"] == "true"
    assert objects["ConfigMap"]["data"] == {"true": text}
    assert volumes["pod-resources"]["hostPath"]["path"] == "/data/my kubelet/pod-resources"
    assert volumes["device-plugins"]["hostPath"]["path"] == "/var/lib/kubelet/device-plugins"


def test_the_values_that_only_nvidias_other_programs_read_change_nothing(shared_lab):
    theirs = {
        "gfd": {"enabled": True},
        "nfd": {"master": {}},
        "mps": {"enableHostPID": True, "enableHostNetwork": True},
        "devicePlugin": {"enabled": True, "mode": "auto"},
        "allowDefaultNamespace": False,
        "selectorLabelsOverride": {"name": "nvidia-device-plugin-ds"},
        "legacyDaemonsetAPI": False,
        "namespace": "kube-system",
        "noTimestamp": True,
        "sleepInterval": "60s",
        "enabled": True,
        "global": None,
    }
    assert template(shared_lab, **theirs) == template(shared_lab)
    notes = shared_lab.run("helm", "install", "--dry-run", "gpus", CHART, "-f", "-", input=json.dumps(theirs))
    assert "The value gfd is ignored" in notes
    assert "The value selectorLabelsOverride is ignored" in notes


def test_an_empty_affinity_is_warned_of(shared_lab):
    assert "runs on every node" in shared_lab.run("helm", "install", "--dry-run", "a", CHART, "--set", "affinity=null")


def test_values_may_be_null_or_empty_and_the_cluster_accepts_the_result(shared_lab):
    nulls = ["tolerations", "nodeSelector", "podAnnotations", "podLabels", "podSecurityContext", "securityContext"]
    nulls += ["resources", "updateStrategy", "priorityClassName", "imagePullSecrets", "nameOverride", "gfd", "nfd"]
    nulls += ["extraEnv", "extraArgs", "auxiliaryResources", "readinessGates", "configManager", "runtimeClassName"]
    empty = ["migStrategy", "deviceListStrategy", "deviceIDStrategy", "deviceDiscoveryStrategy", "nvidiaDriverRoot"]
    objects = template(
        shared_lab,
        **dict.fromkeys(nulls),
        **dict.fromkeys(empty, ""),
        image={"tag": None, "pullPolicy": None},
        config={"name": "mine", "map": None, "default": None, "fallbackStrategies": None},
    )
    shared_lab.run("kubectl", "apply", "--dry-run=server", "-f", "-", input="".join(map(json.dumps, objects.values())))
    server, manager = pod_of(objects)["containers"]

    assert pod_of(objects)["tolerations"] == [OUR_TOLERATION]
    assert variables(server) == variables(pod_of(template(shared_lab, config={"name": "mine"}))["containers"][0])
    assert variables(manager)["DEFAULT_CONFIG"] == variables(manager)["FALLBACK_STRATEGIES"] == ""


def test_a_namespace_of_digits_stays_text(shared_lab):
    features = {name: {"enabled": True} for name in ("labels", "repair", "burnIn", "dra")}
    done = attempt(shared_lab, features | {"namespaceOverride": "123"})
    objects = list(filter(None, yaml.safe_load_all(done.stdout)))
    places = [each["metadata"] for each in objects] + [one for each in objects for one in each.get("subjects", ())]

    assert {each["namespace"] for each in places if "namespace" in each} == {"123"}


def test_as_a_subchart_it_shares_no_helper_with_its_parent(shared_lab):
    parent = shared_lab.folder / "api"
    shared_lab.run("helm", "create", parent)
    shutil.copytree(CHART, parent / "charts/node-device-api")
    values = {"global": {"team": "ml"}, "node-device-api": {"enabled": True, "affinity": None}}
    printed = shared_lab.run("helm", "template", "node-device-api", parent, "-f", "-", input=json.dumps(values))

    assert by_kind(printed)["DaemonSet"] == template(shared_lab, affinity=None)["DaemonSet"]


@pytest.mark.parametrize(
    ("values", "labels", "runs"),
    [
        ({}, {}, False),
        ({}, {"nvidia.com/gpu.present": "true"}, True),
        ({}, {"feature.node.kubernetes.io/pci-10de.present": "true"}, True),
        ({}, {"feature.node.kubernetes.io/pci-0300_10de.present": "true"}, True),
        ({}, {"feature.node.kubernetes.io/pci-0302_10de.present": "true", CLIENT_LABEL: "true"}, True),
        ({}, {"nvidia.com/gpu.present": "true", CLIENT_LABEL: "paused-for-driver-upgrade"}, False),
        ({"nodeSelector": {"pool": "a"}}, {"pool": "a"}, True),
        ({"nodeSelector": {"pool": "a"}}, {"pool": "a", CLIENT_LABEL: "paused-for-mig-change"}, False),
        ({"affinity": None}, {}, True),
        ({"affinity": {}}, {}, True),
    ],
)
def test_the_nodes_that_get_a_pod(lab, values, labels, runs):
    def status():
        return lab.get("daemonset", "node-device-api")["status"]

    labels = {"nvidia.com/gpu.present": "false"} | labels
    lab.label_node(*(f"{label}={value}" for label, value in labels.items()))
    try:
        # With no service account the controller counts the node, but makes no pod.
        lab.apply(template(lab, **values)["DaemonSet"])
        eventually(lambda: status().get("observedGeneration"), 1)
        assert status()["desiredNumberScheduled"] == runs
    finally:
        lab.label_node(*(f"{label}-" for label in labels))


@pytest.mark.parametrize(
    ("values", "passed"),
    [
        ({"nvidiaDriverRoot": "/"}, "true"),
        ({"nvidiaDriverRoot": "/opt/driver"}, "true"),
        ({"extraArgs": ["--driver-root=/opt/driver"], "nvidiaDevRoot": "/"}, "true"),
        ({"extraArgs": ["--driver-root=/opt/driver"], "compatWithCPUManager": True}, "true"),
        ({"config": {"map": {"a": "flags:\n  nvidiaDriverRoot: /opt/driver\n"}}}, None),
        ({"config": {"map": {"a": 'flags:\n  nvidiaDriverRoot: "/"\n  containerDriverRoot: /driver-root\n'}}}, "true"),
        ({"extraEnv": [{"name": "NVIDIA_DRIVER_ROOT", "value": "/opt/driver"}]}, None),
        ({"extraArgs": ["--driver-root=/opt/driver"]}, None),
        ({"compatWithCPUManager": False}, "false"),
    ],
)
def test_device_specs_are_not_passed_unasked_from_a_root_that_the_server_cannot_see(shared_lab, values, passed):
    assert variables(pod_of(template(shared_lab, **values))["containers"][0]).get("PASS_DEVICE_SPECS") == passed


def test_of_the_kubelets_folders_only_that_of_device_plugins_must_exist(shared_lab):
    volumes = by_name(pod_of(template(shared_lab, config=CONFIG))["volumes"])
    types = {name: volume["hostPath"]["type"] for name, volume in volumes.items() if "hostPath" in volume}

    of_linux = ["host-usr", *(f"host-sys-{name}" for name in ("bus", "class", "devices", "module"))]
    assert [name for name, type in types.items() if type != "DirectoryOrCreate"] == ["device-plugins", *of_linux]


@pytest.mark.parametrize(
    ("own", "expected"), [(None, LARGE), (SMALL, SMALL), ({}, {"requests": {"cpu": "10m", "memory": "96Mi"}})]
)
def test_the_config_managers_have_the_servers_resources_unless_given_their_own(shared_lab, own, expected):
    pod = pod_of(template(shared_lab, config=CONFIG, resources=LARGE, configManager={"resources": own}))
    server, manager = pod["containers"]

    assert server["resources"] == LARGE
    assert manager["resources"] == pod["initContainers"][0]["resources"] == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gdsEnable": True}, "gdsEnable"),
        ({"image": {"repository": "nvcr.io/nvidia/k8s-device-plugin"}}, "is NVIDIA's plugin"),
        ({"devicePlugin": {"enabled": False}}, "enabled"),
        ({"kubelet": None}, "the value kubelet is missing"),
        ({"agent": None}, "the value agent is missing"),
        ({"burnIn": None}, "the value burnIn is missing"),
        ({"metrics": {"alerts": None}}, "the value metrics.alerts is missing"),
        ({"valuesFormat": 2}, "remove its lines 'valuesFormat' and 'kernelLog: false'"),
        ({"valuesFormat": "three"}, "valuesFormat is a value of an earlier chart"),
        ({"migStrategy": "both"}, "migStrategy"),
        ({"metrics": {"podMonitor": {"enabled": True}, "networkPolicy": {"enabled": True}}}, "keep Prometheus out"),
        ({"deviceListStrategy": "cdi"}, "deviceListStrategy"),
        ({"config": CONFIG | {"default": "b"}}, '"b" is not a key of config.map'),
        ({"config": CONFIG | {"name": "mine"}}, "keep one"),
        ({"metrics": {"enabled": False, "alerts": {"enabled": True}}}, "need metrics.enabled"),
        ({"metrics": {"enabled": False, "dcgm": True}}, "metrics.dcgm need metrics.enabled"),
    ],
)
def test_wrong_values_are_named(shared_lab, values, message):
    done = attempt(shared_lab, values)

    assert done.returncode == 1
    assert message in done.stderr


@pytest.mark.parametrize(
    ("metrics", "is_named"),
    [
        ({}, False),
        ({"holderNames": True}, True),
        ({"podMonitor": {"enabled": True}}, True),
        ({"podMonitor": {"enabled": True}, "holderNames": False}, False),
        ({"dcgm": True}, True),
        ({"dcgm": True, "holderNames": False}, False),
    ],
)
def test_the_metrics_name_holders_only_once_monitoring_is_asked_for(shared_lab, metrics, is_named):
    server = by_name(pod_of(template(shared_lab, metrics=metrics))["containers"])["nvidia-device-plugin"]
    assert (variables(server).get("DEVICE_API_METRICS_HOLDER_NAMES") == "true") == is_named


def test_dcgms_metrics_and_the_dashboard_are_off_until_asked_for(shared_lab):
    plain = template(shared_lab, metrics={"podMonitor": {"enabled": True}})
    assert "DEVICE_API_DCGM_METRICS" not in variables(pod_of(plain)["containers"][0])
    assert "honorLabels" not in plain["PodMonitor"]["spec"]["podMetricsEndpoints"][0]
    assert "ConfigMap" not in plain

    metrics = {"dcgm": True, "dashboard": {"enabled": True}, "podMonitor": {"enabled": True, "honorLabels": True}}
    objects = template(shared_lab, metrics=metrics)
    assert variables(pod_of(objects)["containers"][0])["DEVICE_API_DCGM_METRICS"] == "true"
    assert objects["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["honorLabels"] is True
    dashboard = objects["ConfigMap"]
    assert dashboard["metadata"]["name"] == "node-device-api-dashboard"
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert dashboard["data"] == {"node-device-api.json": (CHART / "dashboard.json").read_text()}
    shared_lab.run("kubectl", "apply", "--dry-run=server", "-f", "-", input=json.dumps(dashboard))


def test_the_network_policy_admits_only_those_named_and_never_shuts_prometheus_out(shared_lab):
    prometheus = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]
    assert "NetworkPolicy" not in template(shared_lab)
    closed = template(shared_lab, metrics={"networkPolicy": {"enabled": True}})["NetworkPolicy"]["spec"]
    assert (closed["policyTypes"], closed.get("ingress")) == (["Ingress"], None)
    policy = template(shared_lab, metrics={"networkPolicy": {"enabled": True, "from": prometheus}})["NetworkPolicy"]
    assert [rule["from"] for rule in policy["spec"]["ingress"]] == [prometheus]
    shared_lab.run("kubectl", "apply", "--dry-run=server", "-f", "-", input=json.dumps(policy))
    refused = attempt(shared_lab, {"metrics": {"networkPolicy": {"enabled": True}, "podMonitor": {"enabled": True}}})
    assert "would keep Prometheus out" in refused.stderr


def test_alerts_use_metrics_and_labels_that_the_server_has(lab, tmp_path):
    metrics = {"podMonitor": {"enabled": True}, "alerts": {"enabled": True}}
    objects = template(lab, metrics=metrics, repair={"enabled": True}, controller={"enabled": False})
    endpoints = {each["port"] for each in objects["PodMonitor"]["spec"]["podMetricsEndpoints"]}
    containers = by_name(pod_of(objects)["containers"])
    port = by_name(containers["nvidia-device-plugin"]["ports"])["metrics"]["containerPort"]
    scrape = ("busybox", "wget", "-qO-", f"http://127.0.0.1:{port}/metrics")
    (profile := tmp_path / "profile.yaml").write_text("{gpus: [{product: A100, mig: [3g.20gb]}], nics: [{gpu: 0}]}")
    with lab.background("device-fake-server", "--profile", profile, "--metrics-bind-address", f"127.0.0.1:{port}"):
        eventually(lambda: "device_api_gpu_condition{" in lab.run(*scrape))
        lab.run("device-fake-server", "inject", "nic", "mlx5_0", "state=Down")
        samples = lab.run(*scrape)

    for rule in objects["PrometheusRule"]["spec"]["groups"][0]["rules"]:
        name = re.search(r"device_api_\w+|^up\b", rule["expr"])[0]
        if name == "up":  # Prometheus makes this one, and labels it with the names of the container and the port.
            container, endpoint = re.search(r'container="(.*)", endpoint="(.*)"', rule["expr"]).groups()
            assert endpoint in endpoints & by_name(containers[container]["ports"]).keys()
            continue
        if name == "device_api_repair_stopped":  # The agent's, which test_repair.py scrapes.
            assert re.search('by="(tripped|paused)"', rule["expr"])
            continue
        sample = next(line for line in samples.splitlines() if line.startswith(f"{name}{{"))
        used = re.findall(r"(\w+)=\"", rule["expr"]) + re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        assert set(used) <= set(re.findall(r"(\w+)=\"", sample)), rule["alert"]


def test_the_charts_limits_of_repair_are_the_agents_own_and_a_dry_run_has_no_further_right(shared_lab):
    objects = template(shared_lab, repair={"enabled": True, "dryRun": True})
    agent = by_name(pod_of(objects)["containers"])["device-agent"]
    arguments = device_agent.make_context("device-agent", [*agent["args"], "--node-name=a", "--namespace=b"]).params
    assert take_policy(arguments) == Policy(mode=Mode.DRY_RUN)
    assert agent["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert "eviction" not in attempt(shared_lab, {"repair": {"enabled": True, "dryRun": True}}).stdout


def test_the_charts_limits_of_burn_in_are_the_agents_own_and_it_may_evict_nobody(shared_lab):
    def policy(**values):
        agent = by_name(pod_of(template(shared_lab, burnIn={"enabled": True} | values))["containers"])["device-agent"]
        context = device_agent.make_context("device-agent", [*agent["args"], "--node-name=a", "--namespace=b"])
        return take_burn_in_policy(context.params)

    assert policy() == BurnInPolicy(is_on=True)
    assert policy(every=0).burn_in_every == 0
    assert "eviction" not in attempt(shared_lab, {"burnIn": {"enabled": True}}).stdout
    refused = attempt(shared_lab, {"burnIn": {"enabled": True}, "fake": {"enabled": True}})
    assert "set repair.burnInCommand" in refused.stderr


def notes(lab, **values):
    printed = lab.run("helm", "install", "--dry-run=server", "gpus", CHART, "-f", "-", input=json.dumps(values))
    return printed.partition("\nNOTES:\n")[2]


def test_the_notes_give_the_command_that_shows_that_no_node_matches(lab, helm):
    printed = helm("install", CHART, "--create-namespace", nodeSelector={"pool": "none"})
    (command,) = re.findall(r"(kubectl get daemonset .*)\nIf DESIRED is 0", printed)
    header, row = (line.split() for line in lab.run(*command.split()).splitlines())

    assert row[header.index("DESIRED")] == "0"


@pytest.mark.parametrize("lacked", [{"controller"}, {"controller", "valuesFormat"}])
def test_reusing_an_earlier_charts_values_is_refused_with_the_flag_that_works(lab, helm, lacked):
    earlier = lab.folder / f"earlier-{len(lacked)}"
    earlier.mkdir()
    shutil.copy(CHART / "Chart.yaml", earlier)
    defaults = yaml.safe_load((CHART / "values.yaml").read_text()) | {"valuesFormat": 2}
    del defaults["metrics"]["networkPolicy"]
    (earlier / "values.yaml").write_text(json.dumps({key: defaults[key] for key in defaults.keys() - lacked}))
    helm("install", earlier, "--create-namespace")

    refused = lab.attempt("helm", "upgrade", "gpus", CHART, "-n", "gpus", "--reuse-values")

    (flag,) = re.findall(r"give helm upgrade (\S+) in place of --reuse-values", refused.stderr)
    helm("upgrade", CHART, flag, "--dry-run=server")


def test_mig_in_an_unprivileged_server_is_warned_of(shared_lab):
    assert "set privileged=true" in notes(shared_lab, migStrategy="mixed")
    assert "set privileged=true" not in notes(shared_lab, migStrategy="mixed", privileged=True)


@pytest.mark.parametrize(
    "values", [{"criticalPodQuota": False}, {"priorityClassName": "high"}, {"namespaceOverride": "kube-system"}]
)
def test_there_is_no_quota_where_none_is_needed_or_wanted(shared_lab, values):
    assert "ResourceQuota" not in template(shared_lab, **values)


def test_a_cluster_that_limits_critical_pods_as_gke_does_admits_ours(lab, helm):
    values = {"fake": {"enabled": True}, "priorityClassName": "system-cluster-critical"}
    helm("install", CHART, "--create-namespace", **values, criticalPodQuota=False)
    eventually(lambda: "insufficient quota" in lab.run("kubectl", "get", "events", "-n", "gpus"))

    helm("upgrade", CHART, **values)
    eventually(lambda: len(lab.pods("gpus")), 1)


def test_the_uninstall_job_fits_openshifts_restricted_scc(shared_lab):
    (container,) = template(shared_lab, agent={"enabled": True})["Job"]["spec"]["template"]["spec"]["containers"]

    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }


def test_every_pod_on_a_gpu_node_tolerates_the_agents_taint_beside_what_is_given(shared_lab):
    given = {"key": "dedicated", "operator": "Exists"}
    values = {"config": CONFIG, "mps": {"daemon": True}, "agent": {"enabled": True}, "tolerations": [given]}
    objects = filter(None, yaml.safe_load_all(attempt(shared_lab, values).stdout))
    pods = [each["spec"]["template"]["spec"] for each in objects if each["kind"] in ("DaemonSet", "Job")]

    assert [pod["tolerations"] for pod in pods] == [[given, OUR_TOLERATION]] * 3


def test_every_container_has_requests_and_no_limit(shared_lab):
    done = attempt(shared_lab, {"config": CONFIG, "mps": {"daemon": True}, "agent": {"enabled": True}})
    workloads = [each for each in yaml.safe_load_all(done.stdout) if each and each["kind"] in ("DaemonSet", "Job")]
    pods = [each["spec"]["template"]["spec"] for each in workloads]
    containers = [each for pod in pods for each in (*pod.get("initContainers", ()), *pod["containers"])]

    assert len(containers) == 8
    for container in containers:
        assert container["resources"].keys() == {"requests"}, container["name"]
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}, container["name"]


def test_a_limit_below_the_default_request_gets_no_request(shared_lab):
    (server,) = pod_of(template(shared_lab, resources={"limits": {"memory": "100Mi"}}))["containers"]

    assert server["resources"] == {"limits": {"memory": "100Mi"}, "requests": {"cpu": "50m"}}


@pytest.mark.parametrize("config", [MPS_CONFIG, yaml.safe_load(MPS_CONFIG)])
def test_an_mps_config_with_no_daemon_is_named_with_the_value_to_set(shared_lab, config):
    configs = {"map": CONFIGS | {"shared": config, "broken": "sharing: ["}}
    printed = notes(shared_lab, config=configs)

    assert "these configs use MPS: shared." in printed
    assert "Set mps.daemon=true" in printed
    assert "Set labels.enabled=true" in notes(shared_lab, config=configs, mps={"daemon": True})
    assert "MPS" not in notes(shared_lab, config=configs, mps={"daemon": True}, labels={"enabled": True})


def test_an_mps_config_in_the_users_own_config_map_is_named_too(shared_lab):
    assert "MPS" not in notes(shared_lab, config={"name": "with-mps"})
    shared_lab.run("kubectl", "create", "configmap", "with-mps", f"--from-literal=shared={MPS_CONFIG}")

    assert "these configs use MPS: shared." in notes(shared_lab, config={"name": "with-mps"})
