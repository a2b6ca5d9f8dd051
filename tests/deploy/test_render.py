from importlib.metadata import version
from pathlib import Path

import pytest

from deviceapi.errors import Invalid
from deviceapi_deploy._agent import Options as AgentOptions
from deviceapi_deploy._platform import Known
from deviceapi_deploy._policy import parse_policy
from deviceapi_deploy._render import Choices, render
from deviceapi_server.config.load import Sources, load
from deviceapi_server.config.settings import OPTIONS
from tests.deploy.helpers import by_name, sample_policy, variables

DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
OUR_TOLERATION = {"key": "device.nvidia.com/unhealthy", "operator": "Exists", "effect": "NoSchedule"}


def rendering(choices=None, **sections):
    return render(parse_policy(sample_policy(**sections)), choices or Choices())


def pod_of(result):
    return result.manifests[-1]["spec"]["template"]["spec"]


def test_the_sample_needs_no_warning_and_its_common_settings_apply():
    result = rendering()
    spec = result.manifests[-1]["spec"]

    assert result.warnings == []
    assert spec["updateStrategy"] == {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 2}}
    assert spec["template"]["metadata"] == {
        "labels": {
            "app.kubernetes.io/name": "node-device-api",
            "device.nvidia.com/component": "server",
            "team": "platform",
        },
        "annotations": {"example.com/owner": "Zoë", DEFAULT_CONTAINER: "nvidia-device-plugin"},
    }
    assert pod_of(result)["tolerations"] == [{"key": "dedicated", "operator": "Exists"}, OUR_TOLERATION]
    assert rendering(daemonsets={"updateStrategy": "OnDelete"}).manifests[-1]["spec"]["updateStrategy"] == {
        "type": "OnDelete"
    }


@pytest.mark.parametrize(
    ("tolerations", "is_covered"),
    [
        ([], False),
        ([OUR_TOLERATION | {"effect": "NoExecute"}], False),
        ([OUR_TOLERATION], True),
        ([{"operator": "Exists"}], True),
    ],
)
def test_our_pod_tolerates_the_agents_taint_and_a_policy_that_does_not_is_named(tolerations, is_covered):
    result = rendering(Choices(has_agent=True), daemonsets={"tolerations": tolerations})

    assert (pod_of(result)["tolerations"] == tolerations) == is_covered
    assert is_covered or OUR_TOLERATION in pod_of(result)["tolerations"]
    assert any("spec.daemonsets.tolerations lacks" in each for each in result.warnings) != is_covered


@pytest.mark.parametrize("cdi", [True, False])
def test_the_server_takes_the_variables_and_never_leaves_device_nodes_to_a_hook(cdi):
    pod = pod_of(rendering(cdi={"enabled": cdi}, devicePlugin={"config": None}))
    configuration = load(Sources({}, variables(pod["containers"][0])))
    settings = configuration.settings

    assert configuration.warnings == []
    assert settings.uses_cdi == cdi
    assert settings.pass_device_specs is True
    assert settings.bundled_auxiliaries == ["gdrcopy", "gds", "mofed"]
    mounted = {Path(each["mountPath"]) for each in pod["containers"][0]["volumeMounts"]}
    for path in (settings.bind_address, settings.read_only_bind_address, settings.datastore, settings.holders_socket):
        assert path.parent in mounted


def test_the_chart_sets_only_variables_that_something_reads():
    chart = Path(__file__).parents[2] / "deploy/chart"
    words = (chart / "templates/_helpers.tpl").read_text().split('"')
    known = {variable for option in OPTIONS.values() for variable in option.variables}

    assert {word for word in words if word.isidentifier() and word.isupper()} - known == {
        *("DEVICE_API_FAKE_GPUS", "DEVICE_API_FAKE_PROFILE"),
        *("NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_MIG_MONITOR_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
        *("SYS_ADMIN", "SYSLOG"),  # These are capabilities.
    }


@pytest.mark.parametrize("name", ["plugin.configs", "config", "state"])
def test_a_config_map_of_any_name_is_mounted_and_used(name):
    result = rendering(devicePlugin={"config": {"name": name, "default": "whole"}})
    pod = pod_of(result)
    server, manager = pod["containers"]

    assert len(by_name(pod["volumes"])) == len(pod["volumes"])
    assert by_name(pod["volumes"])["available-configs"]["configMap"] == {"name": name}
    assert variables(server)["CONFIG_FILE"] == variables(manager)["CONFIG_FILE_DST"]
    assert variables(manager)["DEFAULT_CONFIG"] == "whole"
    assert "ClusterRole" in [each["kind"] for each in result.manifests]


def test_without_a_config_map_the_pod_has_no_rights_in_the_cluster():
    result = rendering(devicePlugin={"config": None})

    assert [each["kind"] for each in result.manifests] == ["ServiceAccount", "ResourceQuota", "DaemonSet"]
    assert pod_of(result)["automountServiceAccountToken"] is False


def test_the_kubelets_root_moves_pod_resources_alone():
    def paths(choices):
        moved = {"kubeletRootDir": "/data/kubelet/", "rootFS": "/real", "driverInstallDir": "/opt/driver"}
        volumes = pod_of(rendering(choices, hostPaths=moved))["volumes"]
        return {each["name"]: each["hostPath"]["path"] for each in volumes if "hostPath" in each}

    assert {
        "pod-resources": "/data/kubelet/pod-resources",
        "device-plugins": "/var/lib/kubelet/device-plugins",
        "host-root": "/",  # The operator reports the driver's root as a path from here.
    }.items() <= paths(Choices()).items()
    assert paths(Choices(device_plugins_folder="/plugins"))["device-plugins"] == "/plugins"


@pytest.mark.parametrize(
    ("sections", "flags"),
    [
        ({}, []),
        ({"hostPaths": {"driverInstallDir": "/run/nvidia/driver"}}, []),
        (
            {"hostPaths": {"driverInstallDir": "/opt/driver"}, "driver": {"enabled": False}},
            ["--driver-root=/opt/driver"],
        ),
        ({"hostPaths": {"rootFS": "/real"}, "driver": {"enabled": False}}, ["--driver-root=/real"]),
    ],
)
def test_repair_is_told_only_of_a_driver_root_that_it_would_not_find(sections, flags):
    agent = pod_of(rendering(Choices(agent_options=AgentOptions(repairs=True)), **sections))["containers"][-1]

    assert [each for each in agent["args"] if each.startswith("--driver-root")] == flags


def test_no_container_asks_nvidias_runtime_for_a_gpu():
    older_default = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    result = rendering(cdi={"nriPluginEnabled": True}, devicePlugin={"env": older_default})
    template = result.manifests[-1]["spec"]["template"]
    containers = [*template["spec"]["initContainers"], *template["spec"]["containers"]]

    assert {variables(each)["NVIDIA_VISIBLE_DEVICES"] for each in containers} == {"void"}
    assert template["metadata"]["annotations"].keys() == {"example.com/owner", DEFAULT_CONTAINER}
    assert "NVIDIA_VISIBLE_DEVICES in spec.devicePlugin.env is ignored" in result.warnings[0]


def test_a_flag_has_nvidias_runtime_supply_the_driver_again():
    result = rendering(Choices(driver_from_runtime=True), cdi={"nriPluginEnabled": True})
    template = result.manifests[-1]["spec"]["template"]

    assert variables(template["spec"]["containers"][0])["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert template["metadata"]["annotations"].keys() == {
        "example.com/owner",
        DEFAULT_CONTAINER,
        "nvidia.cdi.k8s.io/container.nvidia-device-plugin",
    }


@pytest.mark.parametrize(
    ("annotations", "container"), [({}, "nvidia-device-plugin"), ({DEFAULT_CONTAINER: "device-agent"}, "device-agent")]
)
def test_kubectl_chooses_the_server_unless_the_policy_names_a_container(annotations, container):
    result = rendering(Choices(has_agent=True), daemonsets={"annotations": annotations})

    assert result.manifests[-1]["spec"]["template"]["metadata"]["annotations"][DEFAULT_CONTAINER] == container


@pytest.mark.parametrize(
    ("namespace", "priority_class", "covered"),
    [
        ("gpus", "", [["system-node-critical"]]),
        ("gpus", "system-cluster-critical", [["system-cluster-critical"]]),
        ("gpus", "high", []),
        ("kube-system", "", []),
    ],
)
def test_a_critical_priority_class_gets_the_quota_that_gke_asks_for(namespace, priority_class, covered):
    result = rendering(Choices(known=Known(namespace)), daemonsets={"priorityClassName": priority_class})
    quotas = [each["spec"] for each in result.manifests if each["kind"] == "ResourceQuota"]

    assert [each["scopeSelector"]["matchExpressions"][0]["values"] for each in quotas] == covered


@pytest.mark.parametrize("has_agent", [False, True])
def test_every_container_has_requests_and_no_limit(has_agent):
    pod = pod_of(rendering(Choices(has_agent=has_agent)))

    for container in (*pod["initContainers"], *pod["containers"]):
        assert container["resources"].keys() == {"requests"}, container["name"]
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}, container["name"]


def test_a_limit_below_the_default_request_gets_no_request():
    server = pod_of(rendering(devicePlugin={"resources": {"limits": {"memory": "100Mi"}}}))["containers"][0]

    assert server["resources"] == {"limits": {"memory": "100Mi"}, "requests": {"cpu": "50m"}}


@pytest.mark.parametrize(
    ("flags", "ports"),
    [
        ((), [9421]),
        (("--metrics-bind-address=:81",), [81]),
        (("--metrics-bind-address", ":82"), [82]),
        (("--metrics-bind-address=127.0.0.1:83",), []),
        (("--metrics-bind-address=",), []),
    ],
)
def test_the_agents_probes_follow_its_flags(flags, ports):
    agent = pod_of(rendering(Choices(has_agent=True, agent_options=AgentOptions(flags=flags))))["containers"][-1]

    assert [each["containerPort"] for each in agent.get("ports", ())] == ports
    assert ("livenessProbe" in agent) == bool(ports)


def test_it_keeps_off_the_nodes_of_the_operators_plugin():
    assert pod_of(rendering())["nodeSelector"] == {"nvidia.com/gpu.deploy.device-plugin": "false"}
    assert pod_of(rendering(devicePlugin={"enabled": False}))["nodeSelector"] == {"nvidia.com/gpu.present": "true"}
    assert pod_of(rendering(Choices(node_selector={"a": "b"})))["nodeSelector"] == {"a": "b"}


def test_a_missing_pod_resources_folder_does_not_stop_the_pod():
    assert by_name(pod_of(rendering())["volumes"])["pod-resources"]["hostPath"]["type"] == "DirectoryOrCreate"


def test_the_operator_waits_for_our_pod_where_it_is_known_to_set_its_client_label():
    known = Known(has_client_label=True)

    assert pod_of(rendering(Choices(known=known)))["nodeSelector"]["nvidia.com/gpu.deploy.client"] == "true"
    assert pod_of(rendering(Choices(node_selector={"a": "b"}, known=known)))["nodeSelector"] == {"a": "b"}


def test_on_openshift_our_account_alone_may_use_one_scc_and_the_user_is_told():
    result = rendering(operator={"use_ocp_driver_toolkit": True})
    objects = {each["kind"]: each for each in result.manifests}
    (rule,) = objects["Role"]["rules"]

    assert rule["resourceNames"] == ["privileged"]
    assert rule["verbs"] == ["use"]
    assert objects["RoleBinding"]["subjects"] == [
        {"kind": "ServiceAccount", "name": pod_of(result)["serviceAccountName"], "namespace": "gpu-operator"}
    ]
    assert objects["Role"]["metadata"]["namespace"] == objects["RoleBinding"]["metadata"]["namespace"] == "gpu-operator"
    assert "privileged SCC" in result.warnings[-1]


def test_the_users_variables_win_and_the_probes_follow():
    def server(**env):
        listed = [{"name": name, "value": value} for name, value in env.items()]
        return pod_of(rendering(devicePlugin={"env": listed}))["containers"][0]

    assert server(NODE_NAME="mine")["env"][0] == {"name": "NODE_NAME", "value": "mine"}
    assert server(DEVICE_API_METRICS_BIND_ADDRESS=":81")["ports"] == [{"name": "metrics", "containerPort": 81}]
    assert "livenessProbe" not in server(DEVICE_API_METRICS_BIND_ADDRESS="")


def test_nvidias_image_is_never_run_in_our_pod():
    nvidias = {"repository": "registry.example/nvidia", "image": "k8s-device-plugin", "version": "v0.18.0"}
    default, chosen = (rendering(Choices(image=image), devicePlugin=nvidias) for image in ("", "mine:1"))

    our_image = f"node-device-api:{version('node-device-api')}"
    assert {each["image"] for each in pod_of(default)["containers"]} == {our_image}
    assert "--image" in default.warnings[0]
    assert {each["image"] for each in pod_of(chosen)["containers"]} == {"mine:1"}
    assert chosen.warnings == []


@pytest.mark.parametrize(
    ("sections", "warning"),
    [
        ({"devicePlugin": {"args": ["/bin/entrypoint.sh"]}}, "spec.devicePlugin.args is ignored"),
        ({"devicePlugin": {"nodeSelector": {}}}, "spec.devicePlugin.nodeSelector is ignored"),
        ({"devicePlugin": {"env": [{"name": "A", "valueFrom": {}}]}}, "spec.devicePlugin.env[0].valueFrom is ignored"),
        ({"devicePlugin": {"config": {"default": "a"}}}, "spec.devicePlugin.config.default is ignored"),
        ({"devicePlugin": {"imagePullPolicy": "always"}}, "spec.devicePlugin.imagePullPolicy is ignored"),
        ({"gdrCopy": {"enabled": True}}, "spec.gdrCopy is ignored: there is no such field; did you mean gdrcopy?"),
        ({"gds": {"enable": True}}, "spec.gds.enable is ignored: there is no such field; did you mean enabled?"),
        ({"daemonsets": {"labels": {"app": "x"}}}, "spec.daemonsets.labels.app is ignored"),
    ],
)
def test_what_is_ignored_is_named(sections, warning):
    (only,) = rendering(**sections).warnings

    assert only.startswith(warning)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"devicePlugin": {"env": [{"name": "A", "value": True}]}}, "spec.devicePlugin.env[0].value: must be text"),
        ({"devicePlugin": {"version": 1.1}}, "spec.devicePlugin.version: must be text, but YAML read it as 1.1"),
        ({"devicePlugin": {"version": ""}}, "spec.devicePlugin.version: is missing"),
        ({"devicePlugin": {"env": {"A": "b"}}}, "spec.devicePlugin.env: must be a valid list"),
        ({"devicePlugin": {"config": "mine"}}, "spec.devicePlugin.config: must be a mapping, not 'mine'"),
        ({"devicePlugin": {"resources": {"limits": {"memory": "1 GB"}}}}, "resources.limits.memory: '1 GB' must be"),
        ({"mig": {"strategy": "both"}}, "spec.mig.strategy: must be 'none', 'single', 'mixed'"),
        ({"gds": {"enabled": "maybe"}}, "spec.gds.enabled: must be a valid boolean"),
        ({"hostPaths": {"rootFS": "host"}}, "spec.hostPaths.rootFS: 'host' must be an absolute path"),
        ({"daemonsets": {"tolerations": [{"kee": "a"}]}}, "spec.daemonsets.tolerations[0].kee: is not a known field"),
        ({"daemonsets": {"rollingUpdate": {"maxUnavailable": "one"}}}, "rollingUpdate.maxUnavailable: 'one' must be"),
    ],
)
def test_a_malformed_policy_gets_the_fields_path(sections, message):
    with pytest.raises(Invalid) as refusal:
        rendering(**sections)

    assert message in str(refusal.value)
